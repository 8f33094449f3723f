"""A cross-encoder's ranking of documents for a query, in the format that Cohere, Jina and vLLM share."""

from __future__ import annotations

import secrets
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, WithJsonSchema

from mtnlg.config import CrossEncoder
from mtnlg_serve.errors import bad_field
from mtnlg_serve.frontend.fixed_fields import Empty, Ignored, Off, On
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.classify import ACTIVATIONS
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import MAX_TEXTS, TaskReply, TaskRequest

_TEXT = {"type": "string"}
_DOCUMENT = {"anyOf": [_TEXT, {"type": "object", "properties": {"text": _TEXT}, "required": ["text"]}]}
_PLAIN_CLASSIFIER = CrossEncoder(activation="sigmoid")  # As sentence-transformers loads one that it did not save.


class RerankRequest(TaskRequest):
    """Orders documents by how well each answers a query."""

    query: str
    documents: Annotated[list[Any], WithJsonSchema({"type": "array", "items": _DOCUMENT, "maxItems": MAX_TEXTS})]
    top_n: int = Field(0, ge=0, description="How many of the best to return; 0 returns all.")
    return_documents: bool = True
    truncate: bool = Field(True, description="Cut a pair that the model cannot read, instead of refusing it.")
    truncate_prompt_tokens: int = Field(-1, ge=-1, description="Cut each pair to so many tokens; -1: to the model's.")
    truncation_side: Literal["left", "right"] | None = Field(None, description="By default, the model's.")
    max_tokens_per_query: int | None = Field(None, ge=1)
    max_tokens_per_doc: int | None = Field(None, ge=1)
    rank_fields: list[Literal["text"]] = Field(["text"], max_length=1)
    max_chunks_per_doc: int = Field(1, ge=1, le=1)
    priority: int | None = Field(None, description="It has no effect: calls take turns.")
    user: str | None = Field(None, description="A label for the client's own records.")
    # Jina's and vLLM's, which their clients send at their defaults.
    return_embeddings: Off = None
    activation: On = None
    use_activation: On = None
    mm_processor_kwargs: Empty = None
    request_id: Ignored = None


class RankedText(TaskReply):
    text: str


class Ranked(TaskReply):
    """`index` is the document's place in the request."""

    index: int
    relevance_score: float
    document: RankedText | None = None
    dropped_tokens: int


class RerankUsage(TaskReply):
    prompt_tokens: int
    total_tokens: int


class RerankReply(TaskReply):
    """The most relevant document is first."""

    id: str
    model: str
    results: list[Ranked]
    usage: RerankUsage


def rerank(input_processor: InputProcessor, params: RerankRequest) -> Steps[RerankReply]:
    texts.check_count(input_processor, len(params.documents), "documents")
    documents = list(map(_text, params.documents, range(len(params.documents))))
    settings = input_processor.config.cross_encoder or _PLAIN_CLASSIFIER
    if params.truncation_side:
        settings = settings.model_copy(update={"truncate_left": params.truncation_side == "left"})
    limit = input_processor.context
    if params.truncate_prompt_tokens > 0:
        limit = min(limit, params.truncate_prompt_tokens)
    reader = texts.Reader(input_processor, settings, "documents", limit)
    (query,) = yield from reader.read([params.query], "query", texts.find_prompt(settings), params.max_tokens_per_query)
    seconds = yield from reader.read(documents, "documents", most=params.max_tokens_per_doc)
    pairs = reader.join([query] * len(seconds), seconds)
    if not params.truncate:
        asked = (query.unread + second.unread for second in seconds)  # The request's own cuts are no cause to refuse.
        unasked = [pair._replace(dropped=pair.dropped - cut) for pair, cut in zip(pairs, asked, strict=True)]
        texts.refuse_truncated(unasked, "documents")
    logits = yield from texts.run_encoder(input_processor, "classify", pairs, "documents")
    scores = ACTIVATIONS[settings.activation](logits.astype(np.float64))
    results = []
    for index in np.argsort(-logits, kind="stable")[: params.top_n or None].tolist():
        document = {"document": RankedText(text=documents[index])} if params.return_documents else {}
        score, dropped = float(scores[index]), pairs[index].dropped
        results.append(Ranked(index=index, relevance_score=score, dropped_tokens=dropped, **document))
    tokens = sum(len(pair.ids) for pair in pairs)
    usage = RerankUsage(prompt_tokens=tokens, total_tokens=tokens)
    return RerankReply(id=f"rerank-{secrets.token_hex(12)}", model=params.model or "", results=results, usage=usage)


def _text(document: Any, index: int) -> str:
    text = document.get("text") if isinstance(document, dict) else document
    if not isinstance(text, str):
        raise bad_field("documents", f"number {index} has no text. Give a string, or an object with one as `text`.")
    return text
