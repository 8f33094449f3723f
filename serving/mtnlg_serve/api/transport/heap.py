"""Has glibc reuse the memory of large requests, and give it back before the front end outgrows its budget."""

from __future__ import annotations

import asyncio
import ctypes
import os
from functools import cache

from mtnlg_serve.api.transport.budget import WORK

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_KEPT_BYTES = 96 << 20  # Free, at the end of the heap.
_WORTH_TRIMMING = 16 << 20
_CORES_PER_ARENA = 4
_LOOK_SECONDS = 0.1
_LIBC = ctypes.CDLL(None)


def tune_heap() -> None:
    """Copying a body into fresh pages takes six times as long as into used ones, and holds the GIL throughout."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        # Each arena keeps what its threads have freed. With too few, the tokenizer's threads wait for each other.
        _LIBC.mallopt(_M_ARENA_MAX, max(len(os.sched_getaffinity(0)) // _CORES_PER_ARENA, 1))


async def keep_trimmed() -> None:
    """Python's small objects lie outside the heap, so they cannot use its free memory. Runs until it is cancelled."""
    start = lowest = resident_bytes()
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        lowest = min(lowest, resident := resident_bytes())
        if resident > max(start + WORK.limit * 5 // 4, lowest + _WORTH_TRIMMING) and hasattr(_LIBC, "malloc_trim"):
            await asyncio.to_thread(_LIBC.malloc_trim, 0)
            lowest = resident_bytes()


def resident_bytes() -> int:
    return int(os.pread(_statm(), 128, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")


@cache
def _statm() -> int:
    """It stays open, so that it can be read when the process is out of files."""
    return os.open("/proc/self/statm", os.O_RDONLY)
