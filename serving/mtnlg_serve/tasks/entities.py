"""Token classification: the entities in texts of any length, with their character offsets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from mtnlg.text.bert_inputs import PairFormat
from mtnlg.text.entities import (
    OUTSIDE,
    Aggregation,
    Entity,
    TagWindow,
    add_tag,
    tag_windows,
    usual_aggregation,
    word_tags,
)
from mtnlg_serve.errors import as_bad_request
from mtnlg_serve.frontend.input_processor import InputProcessor
from mtnlg_serve.tasks import texts
from mtnlg_serve.tasks.rounds import Steps
from mtnlg_serve.tasks.schemas import ManyTexts, TaskReply, TaskRequest
from mtnlg_serve.tasks.tokenize import check_size, longest_piece

_MAX_ENTITIES = 1 << 16  # In a server's reply.
_ENTITIES_IN_A_PIECE = 1 << 12


class EntitiesRequest(TaskRequest):
    """Finds the entities in some texts, such as names and places."""

    texts: ManyTexts = Field(examples=[["Ada Lovelace was born in London."]])
    aggregation_strategy: Aggregation | None = Field(
        None, description="As in transformers. By default `first` for a vocabulary of word pieces, and else `simple`."
    )
    ignore_labels: list[Annotated[str, Field(max_length=1024)]] = Field([OUTSIDE], max_length=1024, fail_fast=True)


class FoundEntity(TaskReply):
    """`word` is `text[start:end]`, counting Unicode code points. `score` is the mean of its parts' probabilities."""

    entity_group: str = Field(description="Such as `PER`; with the strategy `none`, a token's label, such as `B-PER`.")
    score: float
    word: str
    start: int
    end: int


class TextEntities(TaskReply):
    entities: list[FoundEntity]


class EntitiesReply(TaskReply):
    """A result for each text."""

    results: list[TextEntities]


def entities(input_processor: InputProcessor, params: EntitiesRequest) -> Steps[EntitiesReply]:
    texts.check_count(input_processor, len(params.texts), "texts")
    texts.refuse_long(input_processor, params.texts, "texts")
    finder = _Finder(input_processor, params)
    for pending in texts.window_rounds(finder.windows()):
        yield from finder.read(pending)
    results, built = [], 0
    for text, found in zip(params.texts, finder.found, strict=True):
        results.append(TextEntities(entities=[]))
        for x in filter(finder.is_wanted, found):
            word, score = text[x.start : x.end], x.total / x.parts
            results[-1].entities.append(
                FoundEntity(entity_group=x.kind, score=score, word=word, start=x.start, end=x.end)
            )
            if (built := built + 1) % _ENTITIES_IN_A_PIECE == 0:
                yield []
    return EntitiesReply(results=results)


class _Finder:
    def __init__(self, input_processor: InputProcessor, params: EntitiesRequest) -> None:
        self._input_processor, self._texts, self._ignored = input_processor, params.texts, set(params.ignore_labels)
        self._format: PairFormat = texts.pair_format(input_processor, input_processor.context, "texts")
        self._aggregation = params.aggregation_strategy or usual_aggregation(self._format.tokenizer)
        self.found: list[list[Entity]] = [[] for _ in params.texts]  # Only a text's last may be one that is ignored.
        self._tokens = 0

    def is_wanted(self, entity: Entity) -> bool:
        return entity.kind not in self._ignored

    def windows(self) -> Iterator[tuple[tuple[int, TagWindow] | None, int]]:
        for index, text in enumerate(self._texts):
            yield None, len(text) // texts.CHARACTERS_PER_TOKEN
            with as_bad_request("texts"):
                for window in tag_windows(self._format, text, longest_piece(self._input_processor)):
                    yield (index, window), len(window.tokens) + 2

    def read(self, pending: list[tuple[int, TagWindow]]) -> Steps[None]:
        input_processor, labels = self._input_processor, self._input_processor.config.labels
        self._tokens += sum(window.own.stop - window.own.start for _, window in pending)
        texts.check_tokens(input_processor, self._tokens, "texts")
        pairs, first_row = [window.pair(self._format) for _, window in pending], 0
        logits = (yield from texts.run_encoder(input_processor, "tag", pairs, "texts")).reshape(-1, len(labels))
        for index, (tokens, own) in pending:
            found, rows = self.found[index], logits[first_row + 1 :][own]
            first_row += len(tokens) + 2
            for label, start, end, probability in word_tags(tokens[own], rows, self._aggregation):
                if self._aggregation == "none":
                    found.append(Entity(labels[label], start, end, probability))
                else:
                    add_tag(found, labels[label], start, end, probability)
                if len(found) > 1 and not self.is_wanted(found[-2]):
                    del found[-2]
        count = sum(len(found) - (not self.is_wanted(found[-1])) for found in self.found if found)
        check_size(input_processor, "texts", count, _MAX_ENTITIES, "entities or more")
