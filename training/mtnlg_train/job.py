"""Validates a recipe, tokenizes its data, and builds the `Job` that every rank runs. Never imports torch."""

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
from mtnlg_data.gpt_dataset import ExampleSource, Source
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_data.manifest import blend_members
from mtnlg_data.records.files import require_file
from mtnlg_train.config.encoder_tasks import head_notes, open_examples, require_plain_text, with_heads
from mtnlg_train.config.lr_schedule import steps_to_reach
from mtnlg_train.config.recipe import DataSource, NewVocabulary, RawRecipe, Recipe
from mtnlg_train.config.validation import layout_errors, schedule_errors, setting_errors
from mtnlg_train.eval_watcher import evaluation_errors
from mtnlg_train.job_model import InitialModel, find_config, initial_model, new_config, prepare_for_chat, resumed_model
from mtnlg_train.run.folder import RunFolder, Saved

_SCHEDULE_KEYS = {"context", "batch", "batch_ramp", "lr", "min_lr", "tokens"} | {
    f"{phase}_{unit}" for phase in ("warmup", "decay") for unit in ("steps", "tokens")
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
        """This job from another of its checkpoints. A length in tokens or epochs is converted to steps again."""
        recipe = self.recipe.model_copy(update={"steps": _steps(self.recipe, saved, self.epoch_samples())})
        return replace(self, recipe=recipe, saved=saved, source=saved.source)

    def epoch_samples(self) -> int:
        """The samples in one epoch, or 0 if the recipe does not count in epochs."""
        opened = zip(self.blend().sources, self.recipe.data, strict=False) if self.recipe.epochs else ()
        return sum(source.training_windows for source, named in opened if named.weight)

    def blend(self) -> Blend:
        """The data loader, positioned at `start_step`."""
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


def plan_job(raw: RawRecipe, run: RunFolder | None, torchrun_ranks: int | None = None) -> Job:
    values = raw.valid_values()
    with raw.checking("data"):
        if values.get("data") and all(values["data"]):
            values["data"] = _expand_blends(values["data"])
    saved = None
    with raw.checking("--out"):
        saved = run.newest() if run else None
    initial = resumed_model(raw, values, saved) if saved else initial_model(raw, values)
    _resolve_dp(raw, values, torchrun_ranks)
    restarted = bool(torchrun_ranks and run and run.has_begun())  # A host may be lost before the first save.
    raw.errors += layout_errors(values, initial.config, resuming=saved is not None or restarted)
    _check_settings(raw, values, initial.config, saved)
    has_chat = _check_data(raw, values, initial)
    if has_chat and "isolate_documents" not in raw.given:
        values["isolate_documents"] = True
    raw.errors += evaluation_errors(values)
    raw.raise_errors()

    recipe = Recipe.model_validate({"steps": 1} | values)  # Epochs become steps once the data is open.
    if recipe.task:
        job = _supervised_job(raw, recipe, initial, run, saved)
    else:
        job = _text_job(raw, recipe, initial, run, saved, has_chat)
    if job.source:
        job = replace(job, notes=(*head_notes(job.source.config, job.config), *job.notes))
    if job.examples and job.examples.validation_examples and "validation_samples" not in raw.given:
        values["validation_samples"] = job.examples.validation_examples
    if recipe.epochs:
        _resolve_schedule(raw, values, job.config, saved, job.epoch_samples())
        raw.raise_errors()
    return replace(job, recipe=Recipe.model_validate(values))


def _supervised_job(
    raw: RawRecipe, recipe: Recipe, initial: InitialModel, run: RunFolder | None, saved: Saved | None
) -> Job:
    assert initial.config and initial.tokenizer
    limit = recipe.validation_samples if "validation_samples" in raw.given else None
    with raw.checking("data"):
        pair_format = PairFormat(initial.tokenizer, recipe.context or initial.config.context)
        examples, labels = open_examples(recipe, initial.config, pair_format, limit)
        config = with_heads(initial.config, recipe.task, labels)
        job = Job(recipe, config, initial.source, initial.tokenizer, (), run, saved, (examples.summary,), examples)
        job.blend()  # Raises if the checkpoint was saved with other data settings.
        # Other examples would carry on from the last task's weights, and could hold out what was trained on.
        if saved and (examples.identity not in saved.state.data["positions"] or labels != initial.config.labels):
            raise MtnlgError(
                f"the run in {saved.run} began with other examples to train on, and cannot resume with these. "
                "Start a new run with --out, or change data and validation_data back."
            )
    raw.raise_errors()
    return job


def _text_job(
    raw: RawRecipe, recipe: Recipe, initial: InitialModel, run: RunFolder | None, saved: Saved | None, has_chat: bool
) -> Job:
    assert initial.config
    is_encoder = initial.config.is_encoder
    cache = user_path(recipe.data_cache) if recipe.data_cache else cache_folder("data")
    paths, keys = [user_path(source.path) for source in recipe.data], list(map(_keys, recipe.data))
    if initial.tokenizer is None and isinstance(recipe.tokenizer, NewVocabulary):
        initial.tokenizer = train_vocabulary(paths, recipe.tokenizer.train, cache, keys, is_encoder)
        initial.config = new_config(raw, recipe.model, initial.tokenizer.vocab_size, initial.tokenizer)
    if has_chat:
        with raw.checking("tokenizer"):
            prepare_for_chat(initial)
        raw.raise_errors()
    assert initial.config and initial.tokenizer
    datasets = tuple(prepare(path, initial.tokenizer, cache, key) for path, key in zip(paths, keys, strict=True))
    config = with_heads(initial.config, None) if is_encoder else initial.config
    job = Job(recipe, config, initial.source, initial.tokenizer, datasets, run, saved)
    with raw.checking("data"):
        notes = [
            f"{named.path}: {source.summary}"
            for named, source in zip(recipe.data, job.blend().sources, strict=True)
            if isinstance(source, ExampleSource | MaskedSource)
        ]
        job = replace(job, notes=tuple(notes))
    for dataset, source in zip(datasets, recipe.data, strict=True):  # The user knows the text, not its cached tokens.
        raw.errors = [error.replace(str(dataset), source.path) for error in raw.errors]
    raw.raise_errors()
    return job


def outline(raw: RawRecipe) -> tuple[Recipe, ModelConfig]:
    """A recipe and its model's config, without opening data or weights. The layout is not checked."""
    values = raw.valid_values(optional={"data"})
    config = find_config(raw, values)
    _check_settings(raw, values, config, None)
    if values.get("epochs"):
        raw.errors.append("epochs: a plan does not open the data, so it cannot count them. Add steps=... instead.")
    raw.raise_errors()
    assert config
    recipe = Recipe.model_validate({"data": []} | values)
    labels = ("0", "1") if recipe.task in ("classify", "regress") else ()  # The head's size is negligible.
    return recipe, with_heads(config, recipe.task, labels) if config.is_encoder else config


def _resolve_dp(raw: RawRecipe, values: dict[str, Any], ranks: int | None) -> None:
    if {"tp", "pp", "dp"} <= values.keys():
        tp, pp = values["tp"], values["pp"]
        dp = values["dp"] = values["dp"] or max(1, (ranks or 1) // (tp * pp))
        if ranks not in (None, tp * pp * dp):
            raw.errors.append(
                f"tp={tp} x pp={pp} x dp={dp} is {tp * pp * dp} ranks, but torchrun started {ranks}. Make them equal."
            )


def _check_settings(raw: RawRecipe, values: dict[str, Any], config: ModelConfig | None, saved: Saved | None) -> None:
    """Also fills in `values` where a key's default follows from others."""
    raw.errors += setting_errors(values, config)
    if config and values.keys() >= _SCHEDULE_KEYS and (values.get("steps") or values["tokens"]):
        _resolve_schedule(raw, values, config, saved)


def _resolve_schedule(
    raw: RawRecipe, values: dict[str, Any], config: ModelConfig, saved: Saved | None, epoch: int = 0
) -> None:
    """Fill in the schedule's derived keys, and check it."""
    values["context"] = values["context"] or config.context
    values["steps"] = _steps(Recipe.model_construct(**values), saved, epoch)
    if values["min_lr"] is None:
        values["min_lr"] = float(f"{values['lr'] / 10:g}")
    if values["warmup_steps"] is None and values["warmup_tokens"] is None:
        length = next((key for key in ("decay_steps", "decay_tokens", "tokens") if values[key]), "steps")
        values[f"warmup_{length.removeprefix('decay_')}"] = values[length] // 20
    raw.errors += schedule_errors(Recipe.model_construct(**values))


def _steps(recipe: Recipe, saved: Saved | None, epoch: int) -> int:
    step, tokens = (saved.state.step, saved.state.tokens) if saved else (0, 0)
    end = recipe.tokens or math.ceil(Fraction(str(recipe.epochs or 0)) * epoch) * (recipe.context or 0)
    return step + steps_to_reach(recipe, end, tokens) if end else recipe.steps


def _expand_blends(sources: list[DataSource]) -> list[DataSource]:
    return [
        source.model_copy(update={"path": path, "weight": weight})
        for source in sources
        for path, weight in blend_members(source.path, source.weight, alone=len(sources) == 1)
    ]


def _keys(source: DataSource) -> Keys:
    return Keys(source.text_key or USUAL_KEYS.text, source.messages_key, source.prompt_key, source.reply_key)


def _check_data(raw: RawRecipe, values: dict[str, Any], initial: InitialModel) -> bool:
    """Returns whether any source holds chat or prompt/reply examples."""
    sources: dict[int, DataSource] = {number: item for number, item in enumerate(values.get("data", [])) if item}
    new_vocabulary = initial.tokenizer is None and isinstance(values.get("tokenizer"), NewVocabulary)
    if sources and not any(source.weight for source in sources.values()):
        raw.errors.append("data: every weight is 0. Give at least one source a weight above 0.")
    has_chat, is_encoder = False, bool(initial.config and initial.config.is_encoder)
    if values.get("task", True):  # Labelled files are read later, once the rest of the recipe is valid.
        files = {f"data.{number}": source.path for number, source in sources.items()}
        for key, name in (files | {"validation_data": values.get("validation_data")}).items():
            if name:
                with raw.checking(key):
                    require_file(user_path(name))
        return False
    for number, source in sources.items():
        key, path = f"data.{number}", user_path(source.path)
        if error := check_source(path, _keys(source)):
            beside = raw.path.parent / path
            if not path.exists() and check_source(beside) is None:
                error += f" Paths start from the working folder; did you mean {beside}?"
            raw.errors.append(f"{key}: {error}")
            continue
        if is_encoder and not is_tokenized(path):
            with raw.checking(key):
                require_plain_text(path, source.text_key)
        if is_encoder and holds_examples(path, _keys(source)):
            raw.errors.append(f"{key}: {path} holds conversations, and BERT writes no replies. Give it text.")
        elif holds_examples(path, _keys(source)):
            has_chat = True
        elif source.skip_long:
            raw.errors.append(f"{key}.skip_long: has no effect, as {path} holds text, not examples. Remove it.")
        if is_tokenized(path) and new_vocabulary:
            raw.errors.append(f"{key}: {path} is already tokenized. Name its tokenizer instead of training one.")
        elif is_tokenized(path) and initial.tokenizer:
            with raw.checking(key):
                prepare(path, initial.tokenizer, cache_folder("data"))  # For a dataset, this only compares tokenizers.
    return has_chat
