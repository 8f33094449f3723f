"""What every protocol's replies are reduced to, so that a streamed one can equal a plain one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple


class Refused(Exception):
    """The server has blamed the request. Any other exception is the server's failure."""


class Part(NamedTuple):
    choice: int
    text: str
    logprobs: list[Any]
    finish_reason: Any


def joined(parts: Iterable[Part]) -> list[Part]:
    whole: dict[int, Part] = {}
    for choice, text, logprobs, finish_reason in parts:
        before = whole.get(choice, Part(choice, "", [], None))
        whole[choice] = Part(
            choice, before.text + text, before.logprobs + logprobs, finish_reason or before.finish_reason
        )
    if not whole or not all(part.finish_reason for part in whole.values()):
        raise RuntimeError("The reply has ended without a finish reason.")
    return sorted(whole.values())
