"""Perplexity on real text. It does not depend on load, so the peers' values are kept on disk."""

import gzip
import hashlib
import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from genbench.paths import model_cache, model_folder
from genbench.results import Table
from genbench.settings import OURS, REFERENCE, TRANSFORMERS_BF16, Setting
from genbench.workers import EngineError, Workers

WINDOW, LONG_WINDOW = 512, 4096
Windows = list[list[int]]


def read_windows(model: str, text: Path, tokens: int, window: int) -> Windows:
    from tokenizers import Tokenizer

    with (gzip.open if text.suffix == ".gz" else open)(text, "rt", encoding="utf-8") as file:
        start = file.read(tokens * 16)  # Far more characters than a token has on average.
    tokenizer = Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
    ids = tokenizer.encode(start, add_special_tokens=False).ids[:tokens]
    return [ids[first : first + window] for first in range(0, len(ids) - 1, window)]


@dataclass
class Scorer:
    workers: Workers
    windows: Windows
    long_windows: Windows  # None of them, if the model's context is too short.
    versions: dict[str, str]
    progress: Callable[[str], None]
    reference: Setting = REFERENCE

    def _cache_file(self, setting: Setting, windows: Windows) -> Path:
        key = json.dumps([setting.name, setting.options, setting.env, self.versions.get(setting.engine), windows])
        return model_cache(self.workers.model) / f"perplexity-{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"

    def _perplexity(self, setting: Setting, windows: Windows, compute: bool) -> float | None:
        if (cache_file := self._cache_file(setting, windows)).exists():
            return json.loads(cache_file.read_text())["perplexity"]
        if not (windows and compute):
            return None
        values = [value for window in windows for value in self.workers.log_probabilities(setting, window)]
        perplexity = math.exp(-statistics.fmean(values))
        if setting.engine != OURS:
            cache_file.write_text(json.dumps({"setting": setting.name, "perplexity": perplexity}))
        self.progress(f"perplexity in windows of {len(windows[0]):,}, {setting.name}: {perplexity:.3f}")
        return perplexity

    def score(self, table: Table, settings: list[Setting], score_all: bool) -> None:
        """A peer that was only probed is not worth minutes of scoring, unless `score_all`."""
        by_variant = {(setting.engine, setting.variant): setting for setting in settings}
        wanted = [
            (by_variant[s.engine, s.quality_variant or s.variant], row)
            for s, row in zip(settings, table.rows, strict=True)
        ]
        # Where the CPU has no bf16 instructions, transformers would take hours over it.
        unraced = [] if table.workloads else [setting for setting in settings if setting != TRANSFORMERS_BF16]
        needed = {
            setting.name
            for setting, row in wanted
            if score_all or row.rates or row.engine == OURS or setting in unraced
        }
        try:
            table.reference_perplexity = self._perplexity(self.reference, self.windows, True)
            table.long_reference_perplexity = self._perplexity(self.reference, self.long_windows, True)
        except EngineError as error:
            table.quality_note += f" The fp32 reference failed: {error}"
        self.workers.unload(self.reference)
        for setting, row in wanted:
            if row.failure:
                continue
            try:
                row.perplexity = self._perplexity(setting, self.windows, setting.name in needed)
                row.perplexity_of = setting.name if row.perplexity and setting.name != row.name else None
                row.long_perplexity = self._perplexity(setting, self.long_windows, setting.name in needed)
            except EngineError as error:
                row.quality_failure = str(error)
            self.workers.unload(setting)
