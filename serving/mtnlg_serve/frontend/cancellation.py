"""Lets work that runs in a thread notice that its client has left."""

from __future__ import annotations

from contextvars import ContextVar
from threading import Event

from mtnlg_serve.errors import Cancelled

ABANDONED: ContextVar[Event | None] = ContextVar("abandoned", default=None)


def check_cancelled() -> None:
    """Call it between the pieces of any work that grows with a request. Outside a server it does nothing."""
    if (abandoned := ABANDONED.get()) and abandoned.is_set():
        raise Cancelled("The client has gone.")
