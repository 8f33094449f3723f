"""Runs the work that grows with a request off the event loop, in lanes by size, so small never waits for large."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import threading
from collections.abc import Callable
from queue import PriorityQueue
from typing import Any, TypeVar

from mtnlg.errors import MtnlgError
from mtnlg_serve.api.transport.budget import current_call
from mtnlg_serve.frontend.cancellation import ABANDONED, check_cancelled

INLINE_BYTES = 32 << 10  # Of a call's share. The work on so little is over sooner than a thread would wake.
INLINE_OUTPUT_BYTES = 256 << 10  # The same for the events of a stream, which are not tokenized.
_Result = TypeVar("_Result")


class _Lane:
    """Its threads are daemons, unlike those of `ThreadPoolExecutor`, so that no work can delay the server's exit."""

    def __init__(self, max_bytes: float, threads: int) -> None:
        self.max_bytes, self._unstarted = max_bytes, threads
        self.jobs: PriorityQueue[tuple[int, int, Callable[[], None]]] = PriorityQueue()
        self._arrivals = itertools.count()

    def submit(self, job: Callable[[], None]) -> None:
        """The oldest call goes first, so that one reply is sent before the next is built."""
        self.jobs.put((current_call().number, next(self._arrivals), job))
        if self._unstarted:
            self._unstarted -= 1
            threading.Thread(target=self._serve, name="mtnlg-lane", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self.jobs.get()[-1]()
            self.jobs.task_done()


_LANES = (_Lane(INLINE_BYTES, threads=4), _Lane(1 << 20, 1), _Lane(16 << 20, 1), _Lane(float("inf"), 1))


def has_work() -> bool:
    return any(lane.jobs.unfinished_tasks for lane in _LANES)


async def offload(work: Callable[[], _Result], size: int | None = None) -> _Result:
    """Runs `work` at once if `size` is small, else in a thread. The default is the size of the current call."""
    size = current_call().size if size is None else size
    return work() if size <= INLINE_BYTES else await in_thread(work, size)


async def in_thread(work: Callable[[], _Result], size: int | None = None) -> _Result:
    """For work that may be slow even in a small call. If this is cancelled, `work` ends at its next check."""
    size = current_call().size if size is None else size
    loop, abandoned, pending = asyncio.get_running_loop(), threading.Event(), [work]
    future: asyncio.Future[_Result] = loop.create_future()

    def settle(setter: Callable[[Any], None], outcome: Any) -> None:
        if not future.done():
            setter(outcome)

    def job() -> None:
        ABANDONED.set(abandoned)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            try:
                check_cancelled()
                result = pending.pop()()
            except BaseException as error:
                loop.call_soon_threadsafe(settle, future.set_exception, _as_exception(error))
            else:
                loop.call_soon_threadsafe(settle, future.set_result, result)

    next(lane for lane in _LANES if size <= lane.max_bytes).submit(lambda: contextvars.Context().run(job))
    try:
        return await future
    finally:
        abandoned.set()
        pending.clear()  # A job that is still queued must not keep its request in memory.


def _as_exception(error: BaseException) -> Exception:
    """A panic in a library written in Rust is none. Only a bug keeps its traceback, whose frames hold the request."""
    if isinstance(error, MtnlgError):
        error.__traceback__ = error.__context__ = None
    return error if isinstance(error, Exception) else RuntimeError(repr(error))
