"""An encoder's embeddings, in the format of OpenAI's API."""

from __future__ import annotations

from base64 import b64encode
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, WithJsonSchema

from mtnlg.config import Pooling
from mtnlg.text.bert_inputs import Pair
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import MAX_TEXTS, TaskReply, TaskRequest, Truncate

_ONE = [{"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1}]
_INPUT = {"anyOf": [*_ONE, *({"type": "array", "items": one, "minItems": 1, "maxItems": MAX_TEXTS} for one in _ONE)]}


class EmbeddingsRequest(TaskRequest):
    """Turns texts into vectors."""

    input: Annotated[Any, WithJsonSchema(_INPUT)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, description="Keep only the first so many.")
    truncate: Truncate = None
    prompt_name: str | None = Field(None, description="The model's prompt to put before each text, such as `query`.")
    user: str | None = Field(None, description="A label for the client's own records.")


class Embedding(TaskReply):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = Field(description="As base64, it holds little-endian 32-bit floats.")
    dropped_tokens: int


class EmbeddingsUsage(TaskReply):
    prompt_tokens: int
    total_tokens: int


class EmbeddingsReply(TaskReply):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingsUsage


def embeddings(input_processor: InputProcessor, params: EmbeddingsRequest) -> Steps[EmbeddingsReply]:
    pairs, found = yield from vectors(input_processor, params)
    as_text, tokens = params.encoding_format == "base64", sum(len(pair.ids) for pair in pairs)
    rows = (b64encode(row.astype("<f4").tobytes()).decode() if as_text else row.tolist() for row in found)
    data = [
        Embedding(object="embedding", index=index, embedding=row, dropped_tokens=pair.dropped)
        for index, (pair, row) in enumerate(zip(pairs, rows, strict=True))
    ]
    usage = EmbeddingsUsage(prompt_tokens=tokens, total_tokens=tokens)
    return EmbeddingsReply(object="list", model=params.model or "", data=data, usage=usage)


def vectors(input_processor: InputProcessor, params: EmbeddingsRequest) -> Steps[tuple[list[Pair], np.ndarray]]:
    """The tokenized inputs, and an embedding for each."""
    pooling = input_processor.config.pooling or Pooling()
    size = pooling.sizes(input_processor.config.hidden)[-1]
    if params.dimensions and params.dimensions > size:
        raise bad_field("dimensions", f"this model's embeddings have {size}. Ask for no more.")
    pairs, unpooled = _encode(input_processor, params, pooling)
    if not (input_processor.config.pooling if params.truncate is None else params.truncate):
        texts.refuse_truncated(pairs, "input")
    if any(len(pair.ids) <= unpooled for pair in pairs):
        raise bad_field("input", "the model's prompt leaves no token to pool. Give a longer text.")
    values = yield from texts.run_encoder(input_processor, "pool", pairs, "input", unpooled=unpooled)
    found = values.reshape(-1, size)[:, : params.dimensions]
    if pooling.normalize:
        found = found / np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-12)
    return pairs, np.ascontiguousarray(found[:, : params.dimensions or pooling.dimensions])


def _encode(input_processor: InputProcessor, params: EmbeddingsRequest, pooling: Pooling) -> tuple[list[Pair], int]:
    """The inputs, and how many of each one's first tokens are a prompt that is not pooled."""
    given, limit = params.input, min(pooling.max_tokens or input_processor.context, input_processor.context)

    def is_ids(item: Any) -> bool:
        return isinstance(item, list) and set(map(type, item)) == {int}

    items = given if isinstance(given, list) and given and not is_ids(given) else [given]
    texts.check_count(input_processor, len(items), "input")
    if all(isinstance(item, str) for item in items):
        *pairs, prompt = texts.encode(input_processor, limit, "input", [*items, ""], None, pooling, params.prompt_name)
        is_left_out = not pooling.include_prompt and texts.find_prompt(pooling, params.prompt_name)
        return pairs, len(prompt.ids) - 1 if is_left_out else 0
    if params.prompt_name is not None:
        raise bad_field("prompt_name", "token ids are taken as they stand. Send texts, or leave it out.")
    if not all(map(is_ids, items)):
        raise bad_field("input", "expected a text, a list of token ids, or a list of either, and no empty list.")
    # Truncation keeps the last id, which should be [SEP].
    kept = (ids if len(ids) <= limit else ids[: limit - 1] + ids[-1:] for ids in items)
    return [Pair(ids, len(ids), len(whole) - len(ids)) for ids, whole in zip(kept, items, strict=True)], 0
