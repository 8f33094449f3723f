"""When one rank stalls, all stand still. This tells the one at fault from those that wait for it."""

from __future__ import annotations

import faulthandler
import linecache
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import IO, NamedTuple

_DUMP_SIGNAL = signal.SIGUSR2
_SECONDS_TO_DUMP = 2.0
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_WAITING_FILES = ("/torch/distributed/", "/deepspeed/comm/", "/threading.py")
_WAITING_CODE = re.compile(r"wait\(|all_reduce|all_gather|barrier|recv\(|synchronize|\.item\(|\.tolist\(")


class Suspicion(IntEnum):
    WAITING = 0
    BUSY = 1
    FROZEN = 2


class Finding(NamedTuple):
    suspicion: int
    rank: str  # Its name in a message.
    when: str
    cause: str


def offer_stacks(file: IO[bytes]) -> None:
    """In a rank. The handler is C, so it answers even from inside a collective or a kernel."""
    faulthandler.register(_DUMP_SIGNAL, file, all_threads=True)


def examine(pid: int, stacks: IO[bytes]) -> tuple[Suspicion, str]:
    """`stacks` is the file that the rank passed to `offer_stacks`."""
    with suppress(OSError):
        if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt":
            return Suspicion.FROZEN, "its process is suspended, as by SIGSTOP or a debugger"
        os.kill(pid, _DUMP_SIGNAL)
    threads = [_FRAME.findall(thread) for thread in _dump(stacks).split("\n\n")]
    if not threads[-1]:
        return Suspicion.FROZEN, "it does not answer a signal, as when a disk or a driver hangs"
    *others, main = threads
    for frames in (
        main,
        *(frames for frames in others if any(file.endswith("/checkpointer.py") for file, _, _ in frames)),
    ):
        file, line, _ = frames[0]
        if not any(part in file for part in _WAITING_FILES) and not _WAITING_CODE.search(
            linecache.getline(file, int(line))
        ):
            return Suspicion.BUSY, f"it is in {_place(frames)}"
    return Suspicion.WAITING, f"it waits in {_place([f for f in main if '/mtnlg' in f[0]] or main)}"


def verdict(findings: Sequence[Finding], seconds: float) -> str:
    # On a GPU, a rank waits at whatever line next needs a result, and looks busy. But many wait at the same one.
    crowds = Counter(finding.cause for finding in findings)
    worst = max(findings, key=lambda finding: (finding.suspicion, -crowds[finding.cause]))
    if worst.suspicion == Suspicion.WAITING:
        return (
            f"The run stalled {worst.when}, for {seconds:.0f} s, with every rank waiting for another; "
            f"as for {worst.rank.replace('Rank', 'rank')}, {worst.cause}. Check the network and the devices."
        )
    alike = crowds[worst.cause] - 1
    others = f" So did {alike} more." if alike else ""
    advice = " If it is only slow, raise stall_timeout." if worst.suspicion == Suspicion.BUSY else ""
    return f"{worst.rank} stalled {worst.when}, for {seconds:.0f} s: {worst.cause}.{others}{advice}"


def _dump(stacks: IO[bytes]) -> str:
    """The file, once it has stopped growing."""
    text, deadline = b"", time.monotonic() + _SECONDS_TO_DUMP
    while time.monotonic() < deadline:
        time.sleep(0.1)
        earlier, text = text, os.pread(stacks.fileno(), 1 << 20, 0)
        if text and text == earlier:
            break
    return text.decode(errors="replace")


def _place(frames: Sequence[tuple[str, str, str]]) -> str:
    file, line, function = frames[0]
    return f"{function} ({file}:{line})"
