"""A run folder: its version, the effective recipe, metrics.jsonl and checkpoints/."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from mtnlg.checkpoint.manifest import MANIFEST, read_manifest
from mtnlg.checkpoint.runs import CHECKPOINTS, saved_steps
from mtnlg.errors import MtnlgError
from mtnlg.files import discard_unfinished, read_json_object
from mtnlg.source import ModelSource
from mtnlg.validation import describe
from mtnlg_train.recipe import NewVocabulary, Recipe

VERSION = 1
MARKER, RECIPE, METRICS = "run.json", "recipe.yaml", "metrics.jsonl"
_FORMAT = "mtnlg-run"


class TrainingState(BaseModel):
    """What a checkpoint's manifest holds for the trainer."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    step: PositiveInt
    tokens: PositiveInt
    data: dict[str, Any]
    # The recipe keys that cannot change during a run.
    model: str | dict[str, Any]
    tokenizer: str | NewVocabulary | None
    optimizer: str


@dataclass(frozen=True)
class Saved:
    run: Path
    source: ModelSource
    state: TrainingState


def default_run_path(recipe: Path) -> Path:
    """A run's own recipe resumes that run."""
    is_effective_recipe = recipe.name == RECIPE and recipe.with_name(MARKER).is_file()
    return recipe.parent if is_effective_recipe else Path("runs") / recipe.stem


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def newest(self) -> Saved | None:
        """Where to resume; None for a new run."""
        self._check_is_ours()
        steps = saved_steps(self.path)
        self._check_none_is_passed_over(max(steps, default=0))
        if not steps:
            return None
        folder = steps[max(steps)]
        manifest = read_manifest(folder)
        try:
            state = TrainingState.model_validate(manifest.training or {})
        except ValidationError as error:
            raise MtnlgError(
                f"{folder} has no training position to resume from ({describe(error, 1)}). "
                "Move it out of the run, or name it as the model of a new run."
            ) from error
        return Saved(self.path, ModelSource(folder, "mtnlg", manifest.model), state)

    @contextmanager
    def claimed(self, step: int) -> Iterator[None]:
        """Keep other launches out of a run that stands at `step`. The lock ends with its owner."""
        self.path.mkdir(parents=True, exist_ok=True)
        busy = MtnlgError(f"Another mtnlg-train is using {self.path}. Wait for it, or choose another --out.")
        with (self.path / ".lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy from None
            if max(saved_steps(self.path), default=0) > step:
                raise busy
            yield

    def begin(self, recipe: Recipe, step: int) -> None:
        """Record the recipe, and drop what a stopped launch left beyond `step`."""
        self._replace(MARKER, json.dumps({"format": _FORMAT, "version": VERSION}) + "\n")
        self._replace(RECIPE, yaml.safe_dump(recipe.model_dump(mode="json", exclude_none=True), sort_keys=False))
        for staging in (self.path / CHECKPOINTS).glob(".step-*.partial"):
            discard_unfinished(staging.with_name(staging.stem.removeprefix(".")))
        with (self.path / METRICS).open("a+b") as metrics:
            metrics.seek(0)
            size = 0
            for line in metrics:
                if not line.endswith(b"\n") or _step_of(line) > step:
                    break
                size += len(line)
            metrics.truncate(size)

    def record(self, metrics: dict[str, float], sync: bool) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def _check_is_ours(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise MtnlgError(f"{self.path} is a file. Name a folder.")
        if self.path.name == CHECKPOINTS and self.path.with_name(MARKER).is_file():
            raise MtnlgError(f"{self.path} holds a run's checkpoints. Name the run itself, {self.path.parent}.")
        if (self.path / MARKER).exists():
            marker = read_json_object(self.path / MARKER)
            if marker.get("format") != _FORMAT:
                raise MtnlgError(f"{self.path / MARKER} was not written by mtnlg-train. Choose another folder.")
            if marker.get("version") != VERSION:
                raise MtnlgError(
                    f"{self.path} has format version {marker.get('version')!r}, and this mtnlg reads version "
                    f"{VERSION}. Upgrade mtnlg."
                )
        elif taken := [name for name in (RECIPE, METRICS, MANIFEST, "config.json") if (self.path / name).exists()]:
            raise MtnlgError(f"{self.path} is not a run folder, and already holds {taken[0]}. Choose another folder.")

    def _check_none_is_passed_over(self, newest: int) -> None:
        """A save never leaves a step without its manifest, but a copy can. Starting earlier would overwrite it."""
        for folder in sorted((self.path / CHECKPOINTS).glob("step-*")):
            number = folder.name.removeprefix("step-")
            if number.isdecimal() and int(number) > newest:
                instead = f"resume from step {newest}" if newest else "start the run afresh"
                raise MtnlgError(f"{folder} has no {MANIFEST}. Copy it again, or remove it to {instead}.")

    def _replace(self, name: str, text: str) -> None:
        partial = self.path / f".{name}.partial"
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)


def _step_of(line: bytes) -> int:
    """0 for a line that is not ours, which is then kept."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
