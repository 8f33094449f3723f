"""Has glibc reuse the memory of large requests, and give it back before the front end outgrows its budget."""

from __future__ import annotations

import asyncio
import ctypes
import gc
import os
from functools import cache

from mtnlg_serve.api.transport.budget import WORK

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_KEPT_BYTES = 96 << 20  # Free, at the end of the heap.
_WORTH_TRIMMING = 16 << 20
_CORES_PER_ARENA = 4
_LOOK_SECONDS = 0.1
_PUT_OFF_SECONDS = 30  # The longest that a full collection waits for the large calls to end.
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


async def collect_between_calls() -> None:
    """A full collection holds the GIL while it walks every open request, so it waits until they are small."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1 << 30)
    try:
        while True:
            for _ in range(int(_PUT_OFF_SECONDS / _LOOK_SECONDS)):
                await asyncio.sleep(_LOOK_SECONDS)
                if WORK.used < _WORTH_TRIMMING:
                    break
            if gc.get_count()[2] > old:
                gc.collect()
    finally:
        gc.set_threshold(young, middle, old)


def resident_bytes() -> int:
    return int(os.pread(_statm(), 128, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")


@cache
def _statm() -> int:
    """It stays open, so that it can be read when the process is out of files."""
    return os.open("/proc/self/statm", os.O_RDONLY)
