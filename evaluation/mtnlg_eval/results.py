"""The results file."""

from __future__ import annotations

import json
import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import atomic_write, read_json
from mtnlg.utils.text_files import read_text
from mtnlg_data.tables import Row

VERSION = 1
_START = re.compile(r'{\s*"(version|command)"')  # As written, or with sorted keys.


class ModelInfo(BaseModel):
    name: str
    description: str
    context: int
    step: int | None  # Of a training checkpoint.


class TaskInfo(BaseModel):
    """How a task was run. Each kind of task adds facts of its own."""

    model_config = ConfigDict(extra="allow")

    protocol: str
    metrics: list[str]
    shots: int
    data: str
    items: int
    total: int
    comparable: bool
    caveats: list[str]


class Results(BaseModel):
    version: int = VERSION
    model: ModelInfo
    seed: int
    command: str  # A hash of the options that affect the scores.
    results: dict[str, dict[str, float | None]]
    tasks: dict[str, TaskInfo]
    items: dict[str, list[Row]]

    def keep_other_tasks(self, earlier: Results) -> None:
        """Adds the tasks that only `earlier` has. Each says how it was scored."""
        for task in [name for name in earlier.tasks if name not in self.tasks]:
            provenance = {"description": earlier.model.description, "seed": earlier.seed}
            self.tasks[task] = TaskInfo(**provenance | earlier.tasks[task].model_dump())
            self.results[task], self.items[task] = earlier.results[task], earlier.items[task]

    def write(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(f"{json.dumps(self.model_dump())}\n".encode())


def read_results(path: Path) -> Results:
    content = read_json(path)
    if isinstance(content, dict) and isinstance(version := content.get("version"), int) and version > VERSION:
        raise MtnlgError(f"{path} has format version {version}, and this mtnlg reads up to {VERSION}. Upgrade mtnlg.")
    try:
        found = Results.model_validate(content)
    except ValidationError:
        found = None
    if not found or not found.results.keys() == found.tasks.keys() == found.items.keys():
        raise MtnlgError(f"{path} does not hold results. Name a file that mtnlg-eval --out wrote.")
    return found


def holds_other_data(path: Path) -> bool:
    """Whether it is a file with something in it other than results. It may be huge, so its start decides first."""
    if not path.exists() or not path.stat().st_size:
        return False
    try:
        return not (_START.match(read_text(path, 100)) and read_results(path))
    except MtnlgError:
        return True


def is_fraction(metric: str) -> bool:
    return not any(word in metric for word in ("perplexity", "bits", "loss"))
