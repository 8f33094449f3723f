"""What a job starts from: the model's shape, its weights and its tokenizer."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.huggingface.config import CONFIG, GENERATION_CONFIG, read_config
from mtnlg.loader import ModelSource, find_model
from mtnlg.presets import BERT_TOKENIZER, BERT_VOCABULARY, GPT2_TOKENIZER, GPT2_VOCABULARY, PRESETS
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils import hub
from mtnlg.utils.files import user_path
from mtnlg_data.chat_format import ChatFormat
from mtnlg_train.config.encoder_tasks import task_of
from mtnlg_train.config.recipe import Count, Draft, NewVocabulary
from mtnlg_train.run.folder import Saved

_UNKNOWN_VOCABULARY = 1 << 20  # Lets the other sizes be checked when the tokenizer is at fault.


@dataclass
class Start:
    """A part is None where the recipe is wrong about it."""

    config: ModelConfig | None = None
    source: ModelSource | None = None  # None: random weights.
    tokenizer: Tokenizer | None = None  # None too while it is yet to be trained.


def find_start(draft: Draft, values: dict[str, Any]) -> Start:
    start = Start()
    model, named = values.get("model"), values.get("tokenizer")
    if isinstance(named, str):
        with draft.checking("tokenizer"):
            start.tokenizer = Tokenizer.load(named)
    if isinstance(model, str) and model not in PRESETS:
        with draft.checking("model"), _suggesting_presets(model):
            start.source = find_model(model)
        if start.source is None:
            return start
        with draft.checking("tokenizer"):
            start.tokenizer = _pretrained_tokenizer(start.source, start.tokenizer, named)
    if model is not None and named is None and start.tokenizer is None and "tokenizer" in values:
        draft.mistakes.append(
            f"tokenizer: missing, and the model brings none. Name one, such as {GPT2_TOKENIZER} or {BERT_TOKENIZER}, "
            "or train one on the data with {train: 8000}."
        )
    size = named.train if isinstance(named, NewVocabulary) else None
    size = start.tokenizer.vocab_size if start.tokenizer else size
    if model is not None:
        start.config = start.source.config if start.source else new_config(draft, model, size, start.tokenizer)
    if start.config and size and size > start.config.vocab:
        draft.mistakes.append(
            f"tokenizer: it has {size:,} tokens, but the model has room for {start.config.vocab:,}. "
            "Use the model's own tokenizer, or a larger model.vocab."
        )
    return start


def find_config(draft: Draft, values: dict[str, Any]) -> ModelConfig | None:
    """The model's shape alone. A tokenizer is opened only if nothing else gives the size of the vocabulary."""
    model, named = values.get("model"), values.get("tokenizer")
    if model is None:
        return None
    if isinstance(model, str) and model not in PRESETS:
        with draft.checking("model"), _suggesting_presets(model):
            if not user_path(model).exists() and hub.looks_like_hub_name(model):
                return read_config(hub.fetch(model, [CONFIG, GENERATION_CONFIG]))
            return find_model(model).config
        return None
    vocab = None
    if isinstance(model, dict) and "vocab" not in model:
        if isinstance(named, NewVocabulary):
            vocab = named.train
        elif named == GPT2_TOKENIZER:
            vocab = GPT2_VOCABULARY
        elif named == BERT_TOKENIZER:
            vocab = BERT_VOCABULARY
        elif named is not None:
            with draft.checking("tokenizer"):
                vocab = Tokenizer.load(named).vocab_size
        elif "tokenizer" in values:
            draft.mistakes.append("model.vocab: missing. Give it, or name a tokenizer.")
    return new_config(draft, model, vocab, None)


def resumed_start(draft: Draft, values: dict[str, Any], saved: Saved) -> Start:
    """The run's newest checkpoint. What the run began from is looked at only if the recipe now names another."""
    start = Start(saved.source.config, saved.source, saved.source.tokenizer())
    if start.tokenizer is None:
        raise MtnlgError(f"{saved.source.folder} has lost its tokenizer. Copy it again.")
    same = {}
    if "model" in values and values["model"] != saved.state.model:
        model = values["model"]
        from_scratch = all(isinstance(x, dict) or x in PRESETS for x in (model, saved.state.model))
        config = new_config(draft, model, start.tokenizer.vocab_size, start.tokenizer) if from_scratch else None
        ends = {"eos_ids": saved.source.config.eos_ids}  # Fine-tuning may have added one.
        same["model"] = config is not None and config.model_copy(update=ends) == start.config
    if (named := values.get("tokenizer")) not in (None, saved.state.tokenizer):
        with draft.checking("tokenizer"):
            other = Tokenizer.load(named) if isinstance(named, str) else None
            same["tokenizer"] = (
                other is not None
                and other.fingerprint == start.tokenizer.fingerprint
                and other.chat_template in (None, start.tokenizer.chat_template)
            )
    same["optimizer"] = values.get("optimizer", saved.state.optimizer) == saved.state.optimizer
    began = saved.state.model_dump(mode="json") | {"task": task_of(saved.source.config)}
    same["task"] = values.get("task", began["task"]) == began["task"]
    draft.mistakes += [
        f"{key}: the run in {saved.run} began with {began[key] or 'the default'}, and cannot resume with another. "
        "Change it back, or start a new run with --out."
        for key in same
        if not same[key]
    ]
    return start


def prepare_for_chat(start: Start) -> None:
    """Checkpoints then carry the template of the examples, and a server stops where their replies end."""
    assert start.config and start.tokenizer
    chat = ChatFormat(start.tokenizer)
    ends = (*(start.config.eos_ids or [start.tokenizer.eos_id]), chat.end_id)
    start.config = start.config.model_copy(update={"eos_ids": tuple(dict.fromkeys(ends))})
    start.tokenizer = chat.tokenizer


def new_config(
    draft: Draft, model: str | dict[str, Any], vocab: int | None, tokenizer: Tokenizer | None
) -> ModelConfig | None:
    """A preset's or a mapping's model. The tokenizer supplies the special ids, and a mapping's default vocabulary."""
    fields: dict[str, Any] = {"vocab": vocab or _UNKNOWN_VOCABULARY}
    if tokenizer is not None:
        fields |= {"bos_id": tokenizer.bos_id, "eos_ids": () if tokenizer.eos_id is None else (tokenizer.eos_id,)}
    if isinstance(model, str):
        return PRESETS[model].model_copy(update=fields | {"vocab": PRESETS[model].vocab})
    for key, value in draft.refuse_unknown(model, ModelConfig, "model.").items():
        if isinstance(value, bool) and ModelConfig.model_fields[key].annotation is not bool:
            draft.typed(f"model.{key}", Count, value)  # pydantic would take true for 1.
        fields[key] = value
    config: ModelConfig | None = draft.typed("model", ModelConfig, fields)
    return config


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
