"""Hang detection: how the front end tells a hung worker from a slow one, by its heartbeat and its use of CPU."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from pathlib import Path

from mtnlg.utils.supervision import HeartbeatCounter, StackDump, proc_stat

STACK_DUMP_SIGNAL = signal.SIGUSR1
_STACK_DUMP_SECONDS = 0.2


class HeartbeatMonitor:
    """The front end's view of one worker."""

    def __init__(self, pid: int, heartbeat_file: int, stack_file: int) -> None:
        self._pid, self._stack_dump = pid, StackDump(stack_file, STACK_DUMP_SIGNAL)
        self.heartbeat = HeartbeatCounter.shared(heartbeat_file)
        self._ticks = 0

    def has_slept(self) -> bool:
        """Whether every thread sleeps, having used next to no CPU since the last call.

        A thread that waits for a core (state R) or for a disk (D) is slow, and does not count as sleeping.
        """
        try:
            threads = [proc_stat(thread) for thread in Path(f"/proc/{self._pid}/task").iterdir()]
        except OSError:  # A thread has just ended.
            return False
        before, self._ticks = self._ticks, sum(int(fields[11]) + int(fields[12]) for fields in threads)
        return abs(self._ticks - before) <= 2 and all(fields[0] in "St" for fields in threads)  # gloo wakes on a timer.

    def location(self) -> str:
        """Its innermost Python frame, as words to follow "is stuck"; empty if it does not answer."""
        frames = self._stack_dump.request(self._pid, _STACK_DUMP_SECONDS)[-1]
        return f" in {frames[0]._replace(file=Path(frames[0].file).name)}" if frames else ""


def name_hung_ranks(monitors: Sequence[HeartbeatMonitor], other_hosts: Sequence[Sequence[int]]) -> str:
    """Names the ranks with the fewest heartbeats, since the others are only waiting for them.

    `other_hosts` has the heartbeat counts of each later host's ranks.
    """
    beats = [*(each.heartbeat.beats for each in monitors), *(count for counts in other_hosts for count in counts)]
    behind = [rank for rank, count in enumerate(beats) if count == min(beats)]
    local = len(monitors)
    locations = (monitors[rank].location() if rank < local else f" on host {rank // local}" for rank in behind)
    return " ".join(f"Rank {rank} is stuck{where}." for rank, where in zip(behind, locations, strict=True))
