"""Loads one build of the C kernels, and owns the thread pool that runs it."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import Structure, c_char_p, c_int64, c_void_p
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg_serve.backends.cpu.structs import Format, Operation

# Long enough to bridge the Python between two steps. On shared cores a spinning thread only delays the one it awaits.
SPIN_NS_ON_OWN_CORES = 500_000

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "pool_create": (c_void_p, [c_int64, c_void_p, c_int64]),
    "pool_run": (None, [c_void_p, c_void_p, c_int64, c_void_p]),
    "pool_destroy": (None, [c_void_p]),
    "read_plan": (c_char_p, [c_void_p, c_void_p, c_int64]),
    "read_encoder_plan": (c_char_p, [c_void_p, c_void_p, c_int64]),
    "rank_barrier_wait": (None, [c_void_p]),
    "rotate_rows": (None, [c_void_p, c_int64, c_int64, c_void_p]),
    "format_input_bits": (c_int64, [c_int64]),
    "linear_scratch_bytes": (c_int64, []),
    "attention_scratch_bytes": (c_int64, [c_int64]),
    "kv_head_bytes": (c_int64, [c_int64, c_int64]),
    "fastest_cache_format": (c_int64, [c_int64]),
    "bidirectional_scratch_bytes": (c_int64, [c_int64, c_int64]),
}


class Kernels:
    def __init__(self, path: Path, threads: int, cores: Sequence[int] = ()) -> None:
        self.library = ctypes.CDLL(str(path))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.library, name)
            function.restype, function.argtypes = result, arguments
        own_cores = len(cores) >= threads
        self.threads, self.spin_ns = threads, SPIN_NS_ON_OWN_CORES if own_cores else 0
        affinity = (c_int64 * threads)(*(cores[:threads] if own_cores else [-1] * threads))
        self.pool = self.library.pool_create(threads, affinity, self.spin_ns)
        if not self.pool:
            raise MtnlgError(f"The system would not start {threads} threads. Ask for fewer with --threads.")
        weakref.finalize(self, _destroy_pool, self.library, self.pool, os.getpid()).atexit = False

    def input_bits(self, weights: Format) -> int:
        return int(self.library.format_input_bits(weights))


def _destroy_pool(library: ctypes.CDLL, pool: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has none of the threads.
        library.pool_destroy(pool)


_loaded: weakref.WeakValueDictionary[object, Kernels] = weakref.WeakValueDictionary()


def shared_kernels(path: Path, threads: int, cores: tuple[int, ...], rank: int) -> Kernels:
    """A model and its draft share one pool, since two would spin on each other's cores."""
    key = (os.getpid(), path, threads, cores, rank)
    kernels = _loaded[key] = _loaded.get(key) or Kernels(path, threads, cores)
    return kernels


class Program:
    """Kernel calls that run one after another in one native call."""

    def __init__(self, kernels: Kernels, calls: Sequence[tuple[str, Structure]]) -> None:
        self.kernels, self.calls = kernels, list(calls)
        self._operations = (Operation * len(calls))(
            *(
                Operation(ctypes.cast(getattr(kernels.library, name), c_void_p), ctypes.addressof(arguments))
                for name, arguments in calls
            )
        )

    def run(self, step: int | None = None) -> None:
        self.kernels.library.pool_run(self.kernels.pool, self._operations, len(self.calls), step)
