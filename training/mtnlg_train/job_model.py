"""Finds the model that a job starts from: its config, its weights and its tokenizer."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import CONFIG, read_config
from mtnlg.huggingface.generation import GENERATION_CONFIG
from mtnlg.loader import ModelSource, find_model
from mtnlg.presets import BERT_TOKENIZER, BERT_VOCABULARY, GPT2_TOKENIZER, GPT2_VOCABULARY, PRESETS
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils import hub
from mtnlg.utils.files import user_path
from mtnlg_data.chat_format import ChatFormat
from mtnlg_train.config.encoder_tasks import task_of
from mtnlg_train.config.recipe import Count, NewVocabulary, RawRecipe
from mtnlg_train.run.folder import Saved

_KNOWN_VOCABULARIES = {GPT2_TOKENIZER: GPT2_VOCABULARY, BERT_TOKENIZER: BERT_VOCABULARY}
_UNKNOWN_VOCABULARY = 1 << 20  # Lets the other sizes be checked when the tokenizer is invalid.


@dataclass
class InitialModel:
    """A field is None where the recipe's key for it is invalid."""

    config: ModelConfig | None = None
    source: ModelSource | None = None  # None: random weights.
    tokenizer: Tokenizer | None = None  # None too while it is yet to be trained.


def initial_model(raw: RawRecipe, values: dict[str, Any]) -> InitialModel:
    initial = InitialModel()
    model, named = values.get("model"), values.get("tokenizer")
    if isinstance(named, str):
        with raw.checking("tokenizer"):
            initial.tokenizer = Tokenizer.load(named)
    if isinstance(model, str) and model not in PRESETS:
        with raw.checking("model"), _suggesting_presets(model):
            initial.source = find_model(model)
        if initial.source is None:
            return initial
        with raw.checking("tokenizer"):
            initial.tokenizer = _pretrained_tokenizer(initial.source, initial.tokenizer, named)
    if model is not None and named is None and initial.tokenizer is None and "tokenizer" in values:
        raw.errors.append(
            f"tokenizer: missing, and the model brings none. Name one, such as {GPT2_TOKENIZER} or {BERT_TOKENIZER}, "
            "or train one on the data with {train: 8000}."
        )
    size = named.train if isinstance(named, NewVocabulary) else None
    size = initial.tokenizer.vocab_size if initial.tokenizer else size
    if model is not None:
        initial.config = initial.source.config if initial.source else new_config(raw, model, size, initial.tokenizer)
    if initial.config and size and size > initial.config.vocab:
        raw.errors.append(
            f"tokenizer: it has {size:,} tokens, but the model has room for {initial.config.vocab:,}. "
            "Use the model's own tokenizer, or a larger model.vocab."
        )
    return initial


def find_config(raw: RawRecipe, values: dict[str, Any]) -> ModelConfig | None:
    """The model's config alone. A tokenizer is opened only if nothing else gives the size of the vocabulary."""
    model, named = values.get("model"), values.get("tokenizer")
    if model is None:
        return None
    if isinstance(model, str) and model not in PRESETS:
        with raw.checking("model"), _suggesting_presets(model):
            if not user_path(model).exists() and hub.looks_like_hub_name(model):
                return read_config(hub.fetch(model, [CONFIG, GENERATION_CONFIG]))
            return find_model(model).config
        return None
    vocab = None
    if isinstance(model, dict) and "vocab" not in model:
        if isinstance(named, NewVocabulary):
            vocab = named.train
        elif named in _KNOWN_VOCABULARIES:
            vocab = _KNOWN_VOCABULARIES[named]
        elif named is not None:
            with raw.checking("tokenizer"):
                vocab = Tokenizer.load(named).vocab_size
        elif "tokenizer" in values:
            raw.errors.append("model.vocab: missing. Give it, or name a tokenizer.")
    return new_config(raw, model, vocab, None)


def resumed_model(raw: RawRecipe, values: dict[str, Any], saved: Saved) -> InitialModel:
    """The checkpoint's model. A recipe whose model, tokenizer, optimizer or task has changed is an error."""
    initial = InitialModel(saved.source.config, saved.source, saved.source.tokenizer())
    assert initial.tokenizer  # `RunFolder` has checked.
    same = {}
    if "model" in values and values["model"] != saved.state.model:
        model = values["model"]
        from_scratch = all(isinstance(x, dict) or x in PRESETS for x in (model, saved.state.model))
        config = new_config(raw, model, initial.tokenizer.vocab_size, initial.tokenizer) if from_scratch else None
        eos = {"eos_ids": saved.source.config.eos_ids}  # Fine-tuning may have added one.
        same["model"] = config is not None and config.model_copy(update=eos) == initial.config
    if (named := values.get("tokenizer")) not in (None, saved.state.tokenizer):
        with raw.checking("tokenizer"):
            other = Tokenizer.load(named) if isinstance(named, str) else None
            same["tokenizer"] = (
                other is not None
                and other.fingerprint == initial.tokenizer.fingerprint
                and other.chat_template in (None, initial.tokenizer.chat_template)
            )
    same["optimizer"] = values.get("optimizer", saved.state.optimizer) == saved.state.optimizer
    began = saved.state.model_dump(mode="json") | {"task": task_of(saved.source.config)}
    same["task"] = values.get("task", began["task"]) == began["task"]
    raw.errors += [
        f"{key}: the run in {saved.run} began with {began[key] or 'the default'}, and cannot resume with another. "
        "Change it back, or start a new run with --out."
        for key in same
        if not same[key]
    ]
    return initial


def prepare_for_chat(initial: InitialModel) -> None:
    """Add the chat template and its end-of-turn token, so that a server of the checkpoint stops after a reply."""
    assert initial.config and initial.tokenizer
    chat = ChatFormat(initial.tokenizer)
    eos_ids = (*(initial.config.eos_ids or [initial.tokenizer.eos_id]), chat.end_id)
    initial.config = initial.config.model_copy(update={"eos_ids": tuple(dict.fromkeys(eos_ids))})
    initial.tokenizer = chat.tokenizer


def new_config(
    raw: RawRecipe, model: str | dict[str, Any], vocab: int | None, tokenizer: Tokenizer | None
) -> ModelConfig | None:
    """A preset's or a mapping's model. The tokenizer supplies the special ids, and a mapping's default vocabulary."""
    fields: dict[str, Any] = {"vocab": vocab or _UNKNOWN_VOCABULARY}
    if tokenizer is not None:
        fields |= {"bos_id": tokenizer.bos_id, "eos_ids": () if tokenizer.eos_id is None else (tokenizer.eos_id,)}
    if isinstance(model, str):
        return PRESETS[model].model_copy(update=fields | {"vocab": PRESETS[model].vocab})
    for key, value in raw.refuse_unknown(model, ModelConfig, "model.").items():
        if isinstance(value, bool) and ModelConfig.model_fields[key].annotation is not bool:
            raw.typed(f"model.{key}", Count, value)  # pydantic would take true for 1.
        fields[key] = value
    return raw.typed("model", ModelConfig, fields)


@contextmanager
def _suggesting_presets(name: str) -> Iterator[None]:
    try:
        yield
    except MtnlgError as error:
        if near := difflib.get_close_matches(name, PRESETS, n=1):
            raise MtnlgError(f"{error} Did you mean the preset '{near[0]}'?") from error
        raise


def _pretrained_tokenizer(source: ModelSource, given: Tokenizer | None, named: object) -> Tokenizer | None:
    if isinstance(named, NewVocabulary):
        raise MtnlgError("a new vocabulary would not match the trained model's. Remove the key to use the model's own.")
    own = source.tokenizer()
    if own and given and own.fingerprint != given.fingerprint:
        raise MtnlgError(f"'{named}' is not the one that the model was trained with. Remove the key to use that.")
    return given or own
