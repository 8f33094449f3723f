"""Checks a recipe against the disk and the layout, and prepares all that the ranks need. Never imports torch."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.layout import Layout
from mtnlg.source import ModelSource
from mtnlg.tokenizer import Tokenizer
from mtnlg_data.blend import Blend
from mtnlg_data.sources import check_source, is_tokenized, prepare, train_vocabulary
from mtnlg_train.recipe import DataSource, Draft, NewVocabulary, Recipe
from mtnlg_train.run_folder import RunFolder, Saved
from mtnlg_train.start import Start, find_start, new_config, resumed_start


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    config: ModelConfig
    source: ModelSource | None  # None: random weights.
    tokenizer: Tokenizer
    datasets: tuple[Path, ...]
    run: RunFolder | None  # None: verify instead of training.
    saved: Saved | None

    @property
    def start_step(self) -> int:
        return self.saved.state.step if self.saved else 0

    @property
    def context(self) -> int:
        return self.recipe.context or self.config.context

    def blend(self) -> Blend:
        """The samples from `start_step` on."""
        recipe = self.recipe
        weights = [source.weight for source in recipe.data]
        blend = Blend(self.datasets, weights, self.context, recipe.seed, recipe.validation_fraction, self.config.vocab)
        if self.saved:
            blend.restore(self.saved.state.data)
        return blend


def plan_job(draft: Draft, run: RunFolder | None, torchrun_ranks: int | None = None) -> Job:
    values = draft.sound_values()
    saved = None
    with draft.checking("--out"):
        saved = run.newest() if run else None
    start = resumed_start(draft, values, saved) if saved else find_start(draft, values)
    if {"tp", "pp", "dp"} <= values.keys():
        values["dp"] = values["dp"] or max(1, (torchrun_ranks or 1) // (values["tp"] * values["pp"]))
    draft.mistakes += _layout_mistakes(values, start.config, torchrun_ranks)
    draft.mistakes += _setting_mistakes(values, start.config)
    _check_data(draft, values, start)
    draft.raise_mistakes()

    recipe = Recipe.model_validate(values)
    cache = Path(recipe.data_cache).expanduser() if recipe.data_cache else _default_cache()
    paths = [Path(source.path).expanduser() for source in recipe.data]
    if start.tokenizer is None and isinstance(recipe.tokenizer, NewVocabulary):
        start.tokenizer = train_vocabulary(paths, recipe.tokenizer.train, cache, recipe.data[0].text_key)
        start.config = new_config(draft, recipe.model, start.tokenizer.vocab_size, start.tokenizer)
    assert start.config and start.tokenizer
    datasets = tuple(
        prepare(path, start.tokenizer, cache, source.text_key) for path, source in zip(paths, recipe.data, strict=True)
    )
    job = Job(_filled_in(recipe, start.config), start.config, start.source, start.tokenizer, datasets, run, saved)
    with draft.checking("data"):
        job.blend()
    for dataset, source in zip(datasets, recipe.data, strict=True):  # The user knows the text, not its cached tokens.
        draft.mistakes = [mistake.replace(str(dataset), source.path) for mistake in draft.mistakes]
    draft.raise_mistakes()
    return job


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtnlg" / "data"


def _filled_in(recipe: Recipe, config: ModelConfig) -> Recipe:
    defaults = {"context": config.context, "min_lr": float(f"{recipe.lr / 10:g}"), "warmup_steps": recipe.steps // 20}
    return recipe.model_copy(update={key: value for key, value in defaults.items() if getattr(recipe, key) is None})


def _layout_mistakes(values: dict[str, Any], config: ModelConfig | None, torchrun_ranks: int | None) -> Iterator[str]:
    layout = Layout(values.get("tp", 1), values.get("pp", 1), values.get("dp") or 1)
    if config:
        yield from (f"{problem}." for problem in layout.problems(config))
    if torchrun_ranks not in (None, layout.ranks):
        yield (
            f"tp={layout.tp} x pp={layout.pp} x dp={layout.dp} is {layout.ranks} ranks, "
            f"but torchrun started {torchrun_ranks}. Make them equal."
        )
    if {"batch", "micro_batch"} <= values.keys() and values["batch"] % (unit := values["micro_batch"] * layout.dp):
        yield (
            f"batch: {values['batch']} is not a multiple of micro_batch x dp = {values['micro_batch']} x {layout.dp}. "
            f"Use {(values['batch'] // unit + 1) * unit}, or another micro_batch."
        )


def _setting_mistakes(values: dict[str, Any], config: ModelConfig | None) -> Iterator[str]:
    for key, limit in (("stop_at", "steps"), ("warmup_steps", "steps"), ("min_lr", "lr")):
        if values.get(key) and limit in values and values[key] > values[limit]:
            yield f"{key}: {values[key]} is more than {limit} ({values[limit]}). Lower it, or raise {limit}."
    if config and (values.get("context") or 0) > config.context:
        yield f"context: {values['context']} is more than the model's {config.context} positions. Lower it."
    if values.get("optimizer") == "sgd":
        for key in ("betas", "eps"):
            if values.get(key) not in (None, Recipe.model_fields[key].default):
                yield f"{key}: has no effect with optimizer: sgd. Remove it."


def _check_data(draft: Draft, values: dict[str, Any], start: Start) -> None:
    sources: dict[int, DataSource] = {number: item for number, item in enumerate(values.get("data", [])) if item}
    new_vocabulary = start.tokenizer is None and isinstance(values.get("tokenizer"), NewVocabulary)
    if sources and not any(source.weight for source in sources.values()):
        draft.mistakes.append("data: every weight is 0. Give at least one source a weight above 0.")
    if new_vocabulary and len({source.text_key for source in sources.values()}) > 1:
        draft.mistakes.append("data: training a vocabulary needs one text_key. Give all sources the same.")
    for number, source in sources.items():
        key, path = f"data.{number}", Path(source.path).expanduser()
        if problem := check_source(path, source.text_key):
            beside = draft.path.parent / path
            if not path.exists() and check_source(beside) is None:
                problem += f" Paths start from the working folder; did you mean {beside}?"
            draft.mistakes.append(f"{key}: {problem}")
        elif is_tokenized(path) and new_vocabulary:
            draft.mistakes.append(f"{key}: {path} is already tokenized. Name its tokenizer instead of training one.")
        elif is_tokenized(path) and start.tokenizer:
            with draft.checking(key):
                prepare(path, start.tokenizer, _default_cache())  # For a dataset, this only compares tokenizers.
