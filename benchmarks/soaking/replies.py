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
    ending: Any


def joined(parts: Iterable[Part]) -> list[Part]:
    whole: dict[int, Part] = {}
    for choice, text, logprobs, ending in parts:
        before = whole.get(choice, Part(choice, "", [], None))
        whole[choice] = Part(choice, before.text + text, before.logprobs + logprobs, ending or before.ending)
    if not whole or not all(part.ending for part in whole.values()):
        raise RuntimeError("The reply has ended without a finish reason.")
    return sorted(whole.values())
