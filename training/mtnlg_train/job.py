"""Checks a recipe against the disk and the layout, and prepares all that the ranks need. Never imports torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.loader import ModelSource
from mtnlg.text.bert_inputs import PairFormat
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.files import cache_folder, user_path
from mtnlg_data.bert.finetuning import SupervisedSource
from mtnlg_data.bert.masked_lm import MaskedSource
from mtnlg_data.blend import Blend
from mtnlg_data.conversations import USUAL_KEYS, Keys
from mtnlg_data.dataset_cache import check_source, holds_examples, is_tokenized, prepare, train_vocabulary
from mtnlg_data.documents import require_file
from mtnlg_data.gpt_dataset import ExampleSource, Source
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_data.manifest import blend_members
from mtnlg_train.config.encoder_tasks import head_notes, open_examples, require_plain_text, with_heads
from mtnlg_train.config.lr_schedule import steps_to_reach
from mtnlg_train.config.recipe import DataSource, Draft, NewVocabulary, Recipe
from mtnlg_train.config.validation import layout_mistakes, schedule_mistakes, setting_mistakes
from mtnlg_train.eval_watcher import evaluation_mistakes
from mtnlg_train.job_model import Start, find_config, find_start, new_config, prepare_for_chat, resumed_start
from mtnlg_train.run.folder import RunFolder, Saved

_SCHEDULE_KEYS = {"context", "batch", "batch_ramp", "lr", "min_lr", "tokens"} | {
    f"{span}_{unit}" for span in ("warmup", "decay") for unit in ("steps", "tokens")
}


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    config: ModelConfig
    source: ModelSource | None  # None: random weights.
    tokenizer: Tokenizer
    datasets: tuple[Path, ...]
    run: RunFolder | None  # None: verify instead of training.
    saved: Saved | None
    notes: tuple[str, ...] = ()  # What the user should know about the data and the heads.
    examples: SupervisedSource | None = None  # With a task, in place of the datasets.

    @property
    def start_step(self) -> int:
        return self.saved.state.step if self.saved else 0

    @property
    def context(self) -> int:
        return self.recipe.context or self.config.context

    def resumed_from(self, saved: Saved) -> Job:
        """From another checkpoint of the run, which may lie another number of steps from its last token."""
        recipe = self.recipe.model_copy(update={"steps": _steps(self.recipe, saved, self.epoch())})
        return replace(self, recipe=recipe, saved=saved, source=saved.source)

    def epoch(self) -> int:
        """The training samples of the sources in use, where the recipe counts in them."""
        opened = zip(self.blend().sources, self.recipe.data, strict=False) if self.recipe.epochs else ()
        return sum(source.training_windows for source, named in opened if named.weight)

    def blend(self) -> Blend:
        """The samples from `start_step` on."""
        recipe = self.recipe
        weights = [1.0] if self.examples else [source.weight for source in recipe.data]
        blend = Blend(
            self._sources(),
            weights,
            self.context,
            recipe.seed,
            recipe.validation_fraction,
            self.config.vocab,
            packed=recipe.isolate_documents,
            skip_long={number for number, source in enumerate(recipe.data) if source.skip_long},
        )
        if self.saved:
            blend.restore(self.saved.state.data)
        return blend

    def _sources(self) -> list[Path | Source]:
        if self.examples:
            return [self.examples]
        if not self.config.is_encoder:
            return list(self.datasets)
        settings = self.context, self.recipe.validation_fraction, self.recipe.mask_fraction, "pair" in self.config.tasks
        return [MaskedSource(IndexedDataset(prefix), self.tokenizer, *settings) for prefix in self.datasets]


def plan_job(draft: Draft, run: RunFolder | None, torchrun_ranks: int | None = None) -> Job:
    values = draft.sound_values()
    with draft.checking("data"):
        if values.get("data") and all(values["data"]):
            values["data"] = _with_blends_opened(values["data"])
    saved = None
    with draft.checking("--out"):
        saved = run.newest() if run else None
    start = resumed_start(draft, values, saved) if saved else find_start(draft, values)
    _settle_dp(draft, values, torchrun_ranks)
    restarted = bool(torchrun_ranks and run and run.has_begun())  # A host may be lost before the first save.
    draft.mistakes += layout_mistakes(values, start.config, resuming=saved is not None or restarted)
    _check_settings(draft, values, start.config, saved)
    has_examples = _check_data(draft, values, start)
    if has_examples and "isolate_documents" not in draft.given:
        values["isolate_documents"] = True
    draft.mistakes += evaluation_mistakes(values)
    draft.raise_mistakes()

    recipe = Recipe.model_validate({"steps": 1} | values)  # Epochs become steps once the data is open.
    job = (
        _with_examples(draft, recipe, start, run, saved)
        if recipe.task
        else _with_text(draft, recipe, start, run, saved, has_examples)
    )
    if job.source:
        job = replace(job, notes=(*head_notes(job.source.config, job.config), *job.notes))
    if job.examples and job.examples.validation_examples and "validation_samples" not in draft.given:
        values["validation_samples"] = job.examples.validation_examples
    if recipe.epochs:
        _settle_schedule(draft, values, job.config, saved, job.epoch())
        draft.raise_mistakes()
    return replace(job, recipe=Recipe.model_validate(values))


def _with_examples(draft: Draft, recipe: Recipe, start: Start, run: RunFolder | None, saved: Saved | None) -> Job:
    assert start.config and start.tokenizer
    limit = recipe.validation_samples if "validation_samples" in draft.given else None
    with draft.checking("data"):
        layout = PairFormat(start.tokenizer, recipe.context or start.config.context)
        examples, labels = open_examples(recipe, start.config, layout, limit)
        config = with_heads(start.config, recipe.task, labels)
        job = Job(recipe, config, start.source, start.tokenizer, (), run, saved, (examples.summary,), examples)
        job.blend()  # A resumed run's settings must be those that it was saved with.
        # Other examples would carry on from the last task's weights, and could hold out what was trained on.
        if saved and (examples.identity not in saved.state.data["positions"] or labels != start.config.labels):
            raise MtnlgError(
                f"the run in {saved.run} began with other examples to train on, and cannot resume with these. "
                "Start a new run with --out, or change data and validation_data back."
            )
    draft.raise_mistakes()
    return job


def _with_text(
    draft: Draft, recipe: Recipe, start: Start, run: RunFolder | None, saved: Saved | None, has_examples: bool
) -> Job:
    assert start.config
    is_encoder = start.config.is_encoder
    cache = user_path(recipe.data_cache) if recipe.data_cache else cache_folder("data")
    paths = [user_path(source.path) for source in recipe.data]
    if start.tokenizer is None and isinstance(recipe.tokenizer, NewVocabulary):
        start.tokenizer = train_vocabulary(
            paths, recipe.tokenizer.train, cache, list(map(_keys, recipe.data)), is_encoder
        )
        start.config = new_config(draft, recipe.model, start.tokenizer.vocab_size, start.tokenizer)
    if has_examples:
        with draft.checking("tokenizer"):
            prepare_for_chat(start)
        draft.raise_mistakes()
    assert start.config and start.tokenizer
    datasets = tuple(
        prepare(path, start.tokenizer, cache, _keys(source)) for path, source in zip(paths, recipe.data, strict=True)
    )
    config = with_heads(start.config, None) if is_encoder else start.config
    job = Job(recipe, config, start.source, start.tokenizer, datasets, run, saved)
    with draft.checking("data"):
        notes = [
            f"{named.path}: {source.summary}"
            for named, source in zip(recipe.data, job.blend().sources, strict=True)
            if isinstance(source, ExampleSource | MaskedSource)
        ]
        job = replace(job, notes=tuple(notes))
    for dataset, source in zip(datasets, recipe.data, strict=True):  # The user knows the text, not its cached tokens.
        draft.mistakes = [mistake.replace(str(dataset), source.path) for mistake in draft.mistakes]
    draft.raise_mistakes()
    return job


def outline(draft: Draft) -> tuple[Recipe, ModelConfig]:
    """A recipe's settings and its model's shape, with no look at data or weights. `refusals` judges the layout."""
    values = draft.sound_values(optional={"data"})
    config = find_config(draft, values)
    _check_settings(draft, values, config, None)
    if values.get("epochs"):
        draft.mistakes.append("epochs: a plan does not open the data, so it cannot count them. Add steps=... instead.")
    draft.raise_mistakes()
    assert config
    recipe = Recipe.model_validate({"data": []} | values)
    labels = ("0", "1") if recipe.task in ("classify", "regress") else ()  # Too few to matter.
    return recipe, with_heads(config, recipe.task, labels) if config.is_encoder else config


def refusals(recipe: Recipe, config: ModelConfig) -> list[str]:
    """Why a new run could not use this recipe's layout."""
    return list(layout_mistakes(dict(recipe), config))


def _settle_dp(draft: Draft, values: dict[str, Any], ranks: int | None) -> None:
    if {"tp", "pp", "dp"} <= values.keys():
        tp, pp = values["tp"], values["pp"]
        dp = values["dp"] = values["dp"] or max(1, (ranks or 1) // (tp * pp))
        if ranks not in (None, tp * pp * dp):
            draft.mistakes.append(
                f"tp={tp} x pp={pp} x dp={dp} is {tp * pp * dp} ranks, but torchrun started {ranks}. Make them equal."
            )


def _check_settings(draft: Draft, values: dict[str, Any], config: ModelConfig | None, saved: Saved | None) -> None:
    """Also fills in `values` where a key's default follows from others."""
    draft.mistakes += setting_mistakes(values, config)
    if config and values.keys() >= _SCHEDULE_KEYS and (values.get("steps") or values["tokens"]):
        _settle_schedule(draft, values, config, saved)


def _settle_schedule(
    draft: Draft, values: dict[str, Any], config: ModelConfig, saved: Saved | None, epoch: int = 0
) -> None:
    values |= _derived_values(values, config, saved, epoch)
    draft.mistakes += schedule_mistakes(Recipe.model_construct(**values))


def _derived_values(values: dict[str, Any], config: ModelConfig, saved: Saved | None, epoch: int) -> dict[str, Any]:
    derived: dict[str, Any] = {"context": values["context"] or config.context}
    derived["steps"] = _steps(Recipe.model_construct(**values | derived), saved, epoch)
    if values["min_lr"] is None:
        derived["min_lr"] = float(f"{values['lr'] / 10:g}")
    if values["warmup_steps"] is None and values["warmup_tokens"] is None:
        span = next((key for key in ("decay_steps", "decay_tokens", "tokens") if values[key]), "steps")
        derived[f"warmup_{span.removeprefix('decay_')}"] = (derived | values)[span] // 20
    return derived


def _steps(recipe: Recipe, saved: Saved | None, epoch: int) -> int:
    step, tokens = (saved.state.step, saved.state.tokens) if saved else (0, 0)
    end = recipe.tokens or math.ceil(Fraction(str(recipe.epochs or 0)) * epoch) * (recipe.context or 0)
    return step + steps_to_reach(recipe, end, tokens) if end else recipe.steps


def _with_blends_opened(sources: list[DataSource]) -> list[DataSource]:
    return [
        source.model_copy(update={"path": path, "weight": weight})
        for source in sources
        for path, weight in blend_members(source.path, source.weight, alone=len(sources) == 1)
    ]


def _keys(source: DataSource) -> Keys:
    return Keys(source.text_key or USUAL_KEYS.text, source.messages_key, source.prompt_key, source.reply_key)


def _check_data(draft: Draft, values: dict[str, Any], start: Start) -> bool:
    """Returns whether any source holds fine-tuning examples."""
    sources: dict[int, DataSource] = {number: item for number, item in enumerate(values.get("data", [])) if item}
    new_vocabulary = start.tokenizer is None and isinstance(values.get("tokenizer"), NewVocabulary)
    if sources and not any(source.weight for source in sources.values()):
        draft.mistakes.append("data: every weight is 0. Give at least one source a weight above 0.")
    has_examples, is_encoder = False, bool(start.config and start.config.is_encoder)
    if values.get("task", True):  # These are read whole, once all else is right.
        files = {f"data.{number}": source.path for number, source in sources.items()}
        for key, name in (files | {"validation_data": values.get("validation_data")}).items():
            if name:
                with draft.checking(key):
                    require_file(user_path(name))
        return False
    for number, source in sources.items():
        key, path = f"data.{number}", user_path(source.path)
        if problem := check_source(path, _keys(source)):
            beside = draft.path.parent / path
            if not path.exists() and check_source(beside) is None:
                problem += f" Paths start from the working folder; did you mean {beside}?"
            draft.mistakes.append(f"{key}: {problem}")
            continue
        if is_encoder and not is_tokenized(path):
            with draft.checking(key):
                require_plain_text(path, source.text_key)
        if is_encoder and holds_examples(path, _keys(source)):
            draft.mistakes.append(f"{key}: {path} holds conversations, and BERT writes no replies. Give it text.")
        elif holds_examples(path, _keys(source)):
            has_examples = True
        elif source.skip_long:
            draft.mistakes.append(f"{key}.skip_long: has no effect, as {path} holds text, not examples. Remove it.")
        if is_tokenized(path) and new_vocabulary:
            draft.mistakes.append(f"{key}: {path} is already tokenized. Name its tokenizer instead of training one.")
        elif is_tokenized(path) and start.tokenizer:
            with draft.checking(key):
                prepare(path, start.tokenizer, cache_folder("data"))  # For a dataset, this only compares tokenizers.
    return has_examples
