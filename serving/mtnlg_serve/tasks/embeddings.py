"""Embeddings, from an encoder or a decoder that pools, in the format of OpenAI's API."""

from __future__ import annotations

from base64 import b64encode
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, WithJsonSchema

from mtnlg.config import Pooling
from mtnlg.text.bert_inputs import Pair
from mtnlg.text.pieces import special_ids
from mtnlg_serve.errors import BadRequest, bad_field
from mtnlg_serve.frontend.fixed_fields import Empty, Ignored, On, Zero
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
    metadata: dict[str, Any] | None = Field(None, description="Likewise.")
    # vLLM's, which its clients send at their defaults.
    truncate_prompt_tokens: Literal[-1] | None = Field(None, description="The same as `truncate`.")
    normalize: bool | None = Field(None, description="It must be what the model does.")
    add_special_tokens: On = None
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"
    mm_processor_kwargs: Empty = None
    priority: Zero = None
    request_id: Ignored = None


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

    def embedding(index: int) -> Embedding:
        row = b64encode(found[index].astype("<f4").tobytes()).decode() if as_text else found[index].tolist()
        return Embedding(object="embedding", index=index, embedding=row, dropped_tokens=pairs[index].dropped)

    data: list[Embedding] = []
    for rows in texts.reply_pieces(*found.shape):
        if data:
            yield []
        data += map(embedding, rows)
    usage = EmbeddingsUsage(prompt_tokens=tokens, total_tokens=tokens)
    return EmbeddingsReply(object="list", model=params.model or "", data=data, usage=usage)


def vectors(input_processor: InputProcessor, params: EmbeddingsRequest) -> Steps[tuple[list[Pair], np.ndarray]]:
    """The tokenized inputs, and an embedding for each."""
    pooling = input_processor.config.pooling or Pooling()
    size = pooling.sizes(input_processor.config.hidden)[-1]
    if params.dimensions and params.dimensions > size:
        raise bad_field("dimensions", f"this model's embeddings have {size}. Ask for no more.")
    if params.normalize not in (None, pooling.normalize):
        raise bad_field(
            "normalize",
            f"this model's embeddings {'are' if pooling.normalize else 'are not'} normalized. Leave it out.",
        )
    is_batch = isinstance(params.input, list) and params.input and type(params.input[0]) is not int
    items = params.input if is_batch else [params.input]
    texts.check_count(input_processor, len(items), "input")
    numbers = len(items) * (params.dimensions or pooling.dimensions or size)
    texts.check_reply(input_processor, numbers // 4 if params.encoding_format == "base64" else numbers, "input")
    if all(isinstance(item, str) for item in items):
        pairs, unpooled = yield from _encode(input_processor, items, pooling, params.prompt_name)
    elif params.prompt_name is not None:
        raise bad_field("prompt_name", "token ids are taken as they stand. Send texts, or leave it out.")
    else:
        pairs, unpooled = _from_ids(input_processor, items, pooling), 0
    is_cut = params.truncate_prompt_tokens or input_processor.config.pooling
    if not (is_cut if params.truncate is None else params.truncate):
        texts.refuse_truncated(pairs, "input")
    if any(len(pair.ids) <= unpooled for pair in pairs):
        cause = "the model's prompt leaves" if unpooled else "an empty text has"
        raise bad_field("input", f"{cause} no token to pool. Give a longer text.")
    values = yield from texts.run_encoder(input_processor, "pool", pairs, "input", unpooled=unpooled)
    found = values.reshape(-1, size)[:, : params.dimensions]
    if pooling.normalize:
        found = found / np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-12)
    return pairs, np.ascontiguousarray(found[:, : params.dimensions or pooling.dimensions])


def _encode(
    input_processor: InputProcessor, items: list[str], pooling: Pooling, prompt_name: str | None
) -> Steps[tuple[list[Pair], int]]:
    """The inputs, and how many of each one's first tokens are a prompt that is not pooled."""
    reader, prompt = texts.Reader(input_processor, pooling, "input"), texts.find_prompt(pooling, prompt_name)
    *pairs, prompt_alone = reader.join((yield from reader.read([*items, ""], "input", prompt)))
    if pooling.include_prompt or not (prompt and prompt_alone.ids):
        return pairs, 0
    return pairs, len(prompt_alone.ids) - input_processor.tokenizer("input").is_special(prompt_alone.ids[-1])


def _from_ids(input_processor: InputProcessor, items: list[Any], pooling: Pooling) -> list[Pair]:
    if not all(isinstance(ids, list) and set(map(type, ids)) == {int} for ids in items):
        raise bad_field("input", "expected a text, a list of token ids, or a list of either, and no empty list.")
    texts.check_tokens(input_processor, sum(map(len, items)), "input")
    limit, pairs = min(pooling.max_tokens or input_processor.context, input_processor.context), []
    _check_ends(input_processor, items)
    for ids in items:
        input_processor.check_ids(ids, "input")
        kept = ids if len(ids) <= limit else ids[: limit - 1] + ids[-1:]
        pairs.append(Pair(kept, len(kept), len(ids) - len(kept)))
    return pairs


def _check_ends(input_processor: InputProcessor, items: list[list[int]]) -> None:
    """Another tokenizer's ids would give noise that looks like an embedding."""
    try:
        tokenizer = input_processor.tokenizer("input")
    except BadRequest:  # With no tokenizer, nothing says how a text starts.
        return
    if input_processor.config.is_encoder:
        ends = tokenizer.cls_id, tokenizer.sep_id
        first, last = ([end] if end is not None and None not in ends else [] for end in ends)
    else:
        first, last = special_ids(tokenizer.encode)
    for index, ids in enumerate(items):
        if ids[: len(first)] == first and ids[len(ids) - len(last) :] == last:
            continue
        usual = (f"{verb} with {', '.join(map(str, end))}" for verb, end in (("start", first), ("end", last)) if end)
        raise bad_field(
            "input",
            f"the ids of number {index} do not {' and '.join(usual)}, as this model's texts do, so "
            "they may be another tokenizer's. Send texts; in LangChain, set check_embedding_ctx_length=False.",
        )
