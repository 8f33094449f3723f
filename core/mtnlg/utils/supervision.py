"""What the trainer and the server both use to watch a child process: a heartbeat, a stack dump and its exit status."""

from __future__ import annotations

import ctypes
import faulthandler
import mmap
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_DUMP_POLLS = 20
_LIKELY_CAUSES: dict[int, str] = {
    signal.SIGKILL: ", which is also what happens when memory runs out",
    signal.SIGBUS: ", as happens when a dataset or a model's file is cut short while in use, or its disk fails",
}


class HeartbeatCounter(ctypes.Structure):
    """A count in shared memory, which a child raises as it makes progress. A subclass may add fields."""

    _fields_: ClassVar[Any] = (("beats", ctypes.c_uint64),)

    @classmethod
    def shared(cls, file: int = -1) -> Self:
        """Shared with forked children, and with any process that passes the same `file`."""
        if file >= 0:
            os.ftruncate(file, ctypes.sizeof(cls))
        return cls.from_buffer(mmap.mmap(file, ctypes.sizeof(cls)))

    def beat(self) -> None:
        self.beats += 1


class Frame(NamedTuple):
    file: str
    line: str
    function: str

    def __str__(self) -> str:
        return f"{self.function} ({self.file}:{self.line})"


class StackDump(NamedTuple):
    """A child writes its Python stacks to `file` on a signal. The handler is C, so it works inside a collective too."""

    file: int
    signal: int

    def enable(self, all_threads: bool) -> None:
        """Call in the child."""
        faulthandler.register(self.signal, self.file, all_threads)

    def request(self, pid: int, timeout: float) -> list[list[Frame]]:
        """Each thread's frames, innermost first. The main thread is last, and has none if the child does not answer."""
        with suppress(OSError):
            os.kill(pid, self.signal)
        dump = b""
        for _ in range(_DUMP_POLLS):  # Until the file stops growing.
            time.sleep(timeout / _DUMP_POLLS)
            before, dump = dump, os.pread(self.file, 1 << 20, 0)
            if dump and dump == before:
                break
        threads = dump.decode(errors="replace").split("\n\n")
        return [[Frame(*found) for found in _FRAME.findall(thread)] for thread in threads]


def proc_stat(folder: Path) -> list[str]:
    """The fields of a process's or a thread's `stat` in /proc, from its state on."""
    return (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()


def exit_message(name: str, status: int, when: str = "") -> str:
    """`status` is negative for a signal, as `subprocess` and `multiprocessing` give it."""
    cause = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else ""
    return f"{name} {cause or f'exited with status {status}'} {when}".rstrip() + f"{_LIKELY_CAUSES.get(-status, '')}."
