"""Every call of the cuda back end that needs a GPU. Under Triton's interpreter, the CPU stands in."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from mtnlg.errors import MtnlgError
from mtnlg_serve.backends.base import RankInfo

Replay = Callable[[], None]


def free_gpu_memory(rank_info: RankInfo) -> int:
    """Make this rank's GPU the current one, and give its free bytes."""
    if rank_info.local_rank >= (count := torch.cuda.device_count()):
        raise MtnlgError(
            f"Each rank needs a GPU of its own, and this host has {count}. Use a smaller --tp or --pp, or more hosts."
        )
    torch.cuda.set_device(rank_info.local_rank)
    gc.collect()  # A closed model's layers refer to each other, and would count as taken.
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(rank_info.local_rank)[0]


class Interpreter:
    """Stands in for `Gpu`. As with a CUDA graph, a replay sees only what the input buffers hold."""

    device, name = torch.device("cpu"), "interpreted on the CPU"

    def use(self) -> AbstractContextManager[None]:
        return nullcontext()

    def capture(self, run: Callable[[], None]) -> Replay:
        return run


class Gpu:
    def __init__(self, index: int) -> None:
        self.device, self.name = torch.device("cuda", index), torch.cuda.get_device_name(index)
        self._stream, self._pool = _stream_of(index), torch.cuda.graph_pool_handle()
        # cuBLAS has a workspace for each stream, and torch frees it with any graph that was captured there
        # (pytorch/pytorch#193402). So no other model's graphs may be captured on this one.
        self._capture_stream = torch.cuda.Stream(index)

    @contextmanager
    def use(self) -> Iterator[None]:
        """Queue on our stream. The caller's stream is left as it was, and sees the work in order with its own."""
        torch.cuda.set_device(self.device)
        callers = torch.cuda.current_stream()
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

    def capture(self, run: Callable[[], None]) -> Replay:
        """`run` must leave its results in buffers made beforehand: then all graphs can share their memory."""
        run()  # Compiling kernels and connecting NCCL's ranks cannot be captured.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._capture_stream, capture_error_mode="thread_local"):
            run()
        return graph.replay


@cache
def _stream_of(index: int) -> torch.cuda.Stream:
    """One for all models, since their split matmuls share counters. The default stream slows TensorRT."""
    return torch.cuda.Stream(index)
