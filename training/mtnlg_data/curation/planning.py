"""Checks a config against the disk, and fills a new job's work folder."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.files import user_path
from mtnlg_data.curation.config import Config
from mtnlg_data.curation.filters.cleaning import check_languages
from mtnlg_data.curation.filters.decontamination import task_ngrams
from mtnlg_data.curation.filters.quality import CLASSIFIER, Classifier
from mtnlg_data.curation.filters.task_texts import task_texts
from mtnlg_data.curation.job import NGRAMS, PLAN
from mtnlg_data.curation.paths import find_files
from mtnlg_data.curation.reading import read_records
from mtnlg_data.curation.shards import write_array, write_json
from mtnlg_data.curation.web import main_text
from mtnlg_data.documents import in_batches
from mtnlg_data.manifest import TOKENIZER_FOLDER
from mtnlg_data.records.files import TABLE_SUFFIXES, plain_name, require_file
from mtnlg_data.tokenizing import require_end_token

_WORK_VERSION = 1
_TARGET_SHARDS = 64
_SMALLEST_SHARD, _LARGEST_SHARD = 1 << 20, 1 << 28  # In characters.
_SAMPLE_CHARACTERS = 12_000  # A text file of samples is divided into these, about all that the classifier reads.
# Keys outside the fingerprint, which may change when a job is resumed.
_UNHASHED_KEYS: Any = dict.fromkeys(("out", "executor", "workers", "ray", "slurm", "training_tokens"), True) | {
    "sources": {"__all__": {"weight"}}
}


class Inputs:
    """A config's files and tokenizer. `fingerprint` covers all that decides the documents in the output."""

    def __init__(self, config: Config, out: Path) -> None:
        self.config = config
        self.sources = [find_files(source.path, f"sources.{source.name}", out) for source in config.sources]
        self.samples: dict[str, list[Path]] = {}
        self.model: Path | None = None
        if (quality := config.quality) and quality.model:
            self.model = user_path(quality.model)
            require_file(self.model)
        elif quality:
            self.samples = {key: find_files(getattr(quality, key), f"quality.{key}", out) for key in ("good", "bad")}
        tasks = config.decontaminate.tasks if config.decontaminate else []
        self.tasks = find_files(tasks, "decontaminate.tasks", out, for_training=False)
        if config.language:
            check_languages(config.language)
        self.tokenizer = Tokenizer.load(config.tokenizer) if config.tokenizer else None
        self.vocabulary = self.tokenizer and {
            "tokenizer_fingerprint": self.tokenizer.fingerprint,
            "vocab_size": self.tokenizer.vocab_size,
            "eos_id": require_end_token(self.tokenizer),
        }
        groups = [*self.sources, *self.samples.values(), self.tasks, [self.model] if self.model else []]
        files = [[(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in group] for group in groups]
        described = [_WORK_VERSION, config.model_dump(exclude=_UNHASHED_KEYS), self.vocabulary, files]
        if any(plain_name(path).endswith(TABLE_SUFFIXES) for group in groups[:-2] for path in group):
            described.append("rows")  # Tables were once curated as text, and such a corpus is not this one.
        self.fingerprint: str = xxhash.xxh3_64_hexdigest(json.dumps(described).encode())

    def start_job(self, folder: Path, staging: Path) -> None:
        """The plan is written last, and marks the folder as ready."""
        if self.tokenizer:
            self.tokenizer.save(folder / TOKENIZER_FOLDER)
        if self.config.decontaminate:
            ngrams = task_ngrams((text for path in self.tasks for text in task_texts(path)), self.config.decontaminate)
            if not ngrams.size:
                shortest = self.config.decontaminate.lengths[0]
                raise MtnlgError(f"decontaminate.tasks holds no text of {shortest} words or more. Check the paths.")
            write_array(folder / NGRAMS, ngrams)
        if self.config.quality:
            (Classifier.load(self.model) if self.model else self._train()).save(folder / CLASSIFIER)
        total = sum(path.stat().st_size for paths in self.sources for path in paths)
        shard_size = min(max(total // _TARGET_SHARDS, _SMALLEST_SHARD), _LARGEST_SHARD)
        reads = [  # The read phase's items: each source's files, with small ones grouped.
            {"source": source, "files": list(map(str, files))}
            for source, paths in enumerate(self.sources)
            for files in in_batches(paths, lambda path: path.stat().st_size, shard_size)
        ]
        plan = {
            "version": _WORK_VERSION,
            "config": self.config.model_dump(),
            "working_folder": str(Path.cwd()),
            "staging": str(staging),
            "vocabulary": self.vocabulary,
            "shard_size": shard_size,
            "reads": reads,
        }
        write_json(folder / PLAN, plan)

    def _train(self) -> Classifier:
        # Imported here, as scikit-learn is slow to load.
        from mtnlg_data.curation.filters.quality_training import choose_samples, train_classifier

        assert self.config.quality
        limit, seed = self.config.quality.samples, self.config.seed
        return train_classifier(*(choose_samples(self._sample_texts(key), limit, seed) for key in ("good", "bad")))

    def _sample_texts(self, key: str) -> Iterator[str]:
        assert self.config.quality
        bad_records = 0
        for path in self.samples[key]:
            for record in read_records(path, self.config.quality.text_key, _SAMPLE_CHARACTERS, self.config.skip_bad):
                bad_records += record.kind == "bad"
                if record.kind in ("text", "html"):
                    text = main_text(record.text) if record.kind == "html" and self.config.extract else record.text
                    start = max(0, len(text) - self.config.max_characters) // 2
                    yield text[start : start + self.config.max_characters]
        if bad_records:
            print(f"Left out {bad_records:,} bad records of quality.{key}", file=sys.stderr)
