"""How the front end tells a stuck worker from a slow one, and finds out where it is."""

from __future__ import annotations

import faulthandler
import mmap
import os
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

_COUNT_BYTES = 8
_TELL_YOUR_STACK = signal.SIGUSR1
_FRAME = re.compile(r'File "(?:.*/)?(.+)", line (\d+) in (.+)')


class Heartbeat:
    """A worker's end of a nameless file: a count of the phases that it has begun and then, if asked for, its stack."""

    def __init__(self, file: int) -> None:
        os.write(file, bytes(_COUNT_BYTES))
        self._count = memoryview(mmap.mmap(file, _COUNT_BYTES)).cast("Q")
        faulthandler.register(_TELL_YOUR_STACK, file, all_threads=False)  # Answers even if the GIL is held.

    def beat(self) -> None:
        self._count[0] += 1


class HeartbeatMonitor:
    """The front end's view of one worker."""

    def __init__(self, pid: int, file: int) -> None:
        self._pid, self._file = pid, file
        self._ticks = 0

    def has_slept(self) -> bool:
        """Whether every thread sleeps, having used next to no CPU since the last call.

        A thread that waits for a core (state R) or for a disk (D) is slow, and does not count as sleeping.
        """
        try:
            threads = [_stat(thread) for thread in Path(f"/proc/{self._pid}/task").iterdir()]
        except OSError:  # A thread has just ended.
            return False
        before, self._ticks = self._ticks, sum(int(fields[11]) + int(fields[12]) for fields in threads)
        return abs(self._ticks - before) <= 2 and all(fields[0] in "St" for fields in threads)  # gloo wakes on a timer.

    def beats(self) -> int:
        return memoryview(os.pread(self._file, _COUNT_BYTES, 0).ljust(_COUNT_BYTES, b"\0")).cast("Q")[0]

    def place(self) -> str:
        """Its innermost Python frame, as words to follow its name; empty if it does not say."""
        os.kill(self._pid, _TELL_YOUR_STACK)
        for _ in range(20):
            time.sleep(0.01)
            if found := _FRAME.search(os.pread(self._file, 4096, _COUNT_BYTES).decode(errors="replace")):
                return f" in {found[3]} ({found[1]}:{found[2]})"
        return ""


def blame(monitors: Sequence[HeartbeatMonitor], other_hosts: Sequence[Sequence[int]] = ()) -> str:
    """Names the ranks that are furthest behind, since the others are only waiting for them.

    `other_hosts` has the beats of each later host's ranks.
    """
    beats = [*(monitor.beats() for monitor in monitors), *(count for counts in other_hosts for count in counts)]
    behind = [rank for rank, count in enumerate(beats) if count == min(beats)]
    places = (
        monitors[rank].place() if rank < len(monitors) else f" on host {rank // len(monitors)}" for rank in behind
    )
    return " ".join(f"Rank {rank} is stuck{place}." for rank, place in zip(behind, places, strict=True))


def _stat(thread: Path) -> list[str]:
    return (thread / "stat").read_text(errors="replace").rpartition(")")[2].split()
