"""The front end's memory for the calls in progress, shared so that large calls leave room for smaller ones."""

from __future__ import annotations

from contextvars import ContextVar
from typing import ClassVar

from mtnlg_serve.errors import Overloaded

TOTAL_BYTES = 160 << 20
MAX_CALL_BYTES = 128 << 20
_FREE_SHARE = TOTAL_BYTES / MAX_CALL_BYTES - 1  # A call must leave this much of its own size free.
_ALWAYS_FITS = 32 << 10  # The limit on open calls bounds the sum of these.


class Share:
    """An estimate of the memory that one call holds. Within its `with` block it is `current_share()`."""

    _total: ClassVar[int] = 0

    def __init__(self) -> None:
        self.size = 0

    def __enter__(self) -> Share:
        self._token = _CURRENT.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.shrink(self.size)
        _CURRENT.reset(self._token)

    def grow(self, size: int) -> None:
        """Raises `Overloaded` if others hold too much. A call that is alone always fits."""
        own, others = self.size + size, Share._total - self.size
        if own > _ALWAYS_FITS and others + min(own, MAX_CALL_BYTES) * (1 + _FREE_SHARE) > TOTAL_BYTES + _ALWAYS_FITS:
            raise Overloaded("The server's memory for calls of this size is in use. Try again soon, or send less.")
        self.size += size
        Share._total += size

    def shrink(self, size: int) -> None:
        size = min(size, self.size)
        self.size -= size
        Share._total -= size


_CURRENT: ContextVar[Share] = ContextVar("share")


def current_share() -> Share:
    return _CURRENT.get()
