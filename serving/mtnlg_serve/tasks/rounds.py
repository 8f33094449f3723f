"""Feeds a task's requests to the engine a few at a time, so that a long text cannot fill the queue."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from mtnlg_serve.engine.messages import Request
from mtnlg_serve.frontend.output_processor import OutputChunk

ROUND_CHOICES = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Steps = Generator[list[Request], list[OutputChunk], _Result]


def batched(items: Iterable[_Item], count: int = ROUND_CHOICES) -> Iterator[list[_Item]]:
    """For a task that makes each round only when it is due, and keeps little of it."""
    remaining = iter(items)
    while batch := list(islice(remaining, count)):
        yield batch


def in_rounds(requests: Iterable[Request]) -> Steps[list[OutputChunk]]:
    """A chunk for each choice of each request, in order."""
    chunks: list[OutputChunk] = []
    batch: list[Request] = []
    for request in requests:
        if batch and sum(each.choices for each in batch) + request.choices > ROUND_CHOICES:
            chunks += yield batch
            batch = []
        batch.append(request)
    return chunks + (yield batch)
