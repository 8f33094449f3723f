"""A job's work folder, which holds all that a task on any host needs to know."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.files import read_json_object
from mtnlg_data.curation.config import Config
from mtnlg_data.curation.filters.decontamination import Matcher
from mtnlg_data.curation.filters.quality import CLASSIFIER, Classifier
from mtnlg_data.curation.shards import map_array
from mtnlg_data.curation.stats import Stats
from mtnlg_data.manifest import TOKENIZER_FOLDER
from mtnlg_data.tokenizing import Encoder

PLAN, SHARDS = "plan.json", "shards.json"
NGRAMS = "ngrams.npy"  # The evaluation tasks' n-gram hashes.
COMMON = "common.npy"  # For each n-gram, whether it is too common to cut.
SHARD_STARTS = "firsts.npy"  # The number of each shard's first document.
SURVIVORS = "survivors.npy"  # For each document, the one that is kept among its duplicates.
EXACT = "exact.npy"  # For each document, whether it is an exact duplicate.


class Job:
    """Work comes in phases, and a phase in numbered items. An item is done once its result is written."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = read_json_object(folder / PLAN)
        self.config = Config.model_validate(self.plan["config"])
        self.staging = Path(self.plan["staging"])

    def __reduce__(self) -> tuple[type[Job], tuple[Path]]:
        return Job, (self.folder,)  # Ray sends it to every task.

    def file(self, phase: str, item: int, suffix: str) -> Path:
        return self.folder / phase / f"{item:06}.{suffix}"

    def result(self, phase: str, item: int) -> dict[str, Any]:
        return read_json_object(self.file(phase, item, "json"))

    def pending(self, phase: str, count: int) -> list[int]:
        done = set((self.folder / phase).glob("*.json"))
        return [item for item in range(count) if self.file(phase, item, "json") not in done]

    def failures(self) -> list[Path]:
        """In order of their items."""
        return sorted((self.folder / "failures").glob("*.txt"))

    def array(self, name: str) -> np.ndarray:
        return map_array(self.folder / name)

    @cached_property
    def shards(self) -> list[dict[str, int]]:
        """Each shard's `source`, and the read `item` and `part` that wrote it. Deduplication prefers earlier shards."""
        return list(read_json_object(self.folder / SHARDS)["shards"])

    def shards_of(self, source: int) -> list[int]:
        return [number for number, shard in enumerate(self.shards) if shard["source"] == source]

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(Tokenizer.load(self.folder / TOKENIZER_FOLDER))

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier.load(self.folder / CLASSIFIER)

    @cached_property
    def matcher(self) -> Matcher:
        assert self.config.decontaminate
        return Matcher(self.array(NGRAMS), self.config.decontaminate)

    def new_stats(self) -> Stats:
        """Statistics that count tokens, or characters if there is no tokenizer."""
        return Stats(self.encoder.tokens_lost) if self.config.tokenizer else Stats()
