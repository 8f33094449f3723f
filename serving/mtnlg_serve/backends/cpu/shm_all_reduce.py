"""All-reduce and all-gather between the tensor ranks of one host, through shared memory."""

from __future__ import annotations

import ctypes
import mmap
import os
from itertools import chain, cycle

import torch

from mtnlg.parallel.groups import Reduction
from mtnlg_serve.backends.base import RankInfo
from mtnlg_serve.backends.cpu.native import Kernels
from mtnlg_serve.backends.cpu.structs import AllReduce, RankBarrier, Rows, round_up, row_stride

_BARRIER_BYTES = 4096
_MESSAGE_BYTES = 1 << 16


class SharedMemoryGroup:
    """A `TensorGroup`. Each rank writes its slot, all pass a barrier, and each reads every slot.

    Successive collectives use different slots, so a rank may write the next while a slower one still reads the last.
    """

    def __init__(self, kernels: Kernels, rank_info: RankInfo, rows: int, width: int) -> None:
        """`rows` and `width` are those of the partial sums that the kernels will all-reduce."""
        self.rank, self.size, self._library = rank_info.rank, rank_info.size, kernels.library
        self._width, self._partial_floats = width, round_up(rows * row_stride(width), 1024)
        messages_end = _BARRIER_BYTES + 2 * rank_info.size * _MESSAGE_BYTES
        size = messages_end + 3 * rank_info.size * 4 * self._partial_floats
        os.ftruncate(rank_info.shared_memory, size)  # Every rank asks for the same size.
        self._memory = mmap.mmap(rank_info.shared_memory, size)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._barrier, self._partials = RankBarrier(start, rank_info.size, kernels.spin_ns), start + messages_end
        slots = range(_BARRIER_BYTES, messages_end, _MESSAGE_BYTES)
        self._message_slots = cycle([slots[: rank_info.size], slots[rank_info.size :]])
        # The first all-reduce of a step has its own slots, since it follows the last of the step before.
        self._partial_slots = chain([2], cycle([0, 1]))

    def next_all_reduce(self, output: Rows, bias: int, accumulate: bool, selected: bool) -> tuple[Rows, AllReduce]:
        """Where this rank writes its partial sum for the step's next all-reduce, and that all-reduce's arguments."""
        first = next(self._partial_slots) * self.size
        first_rows, local = (
            Rows(self._partials + 4 * slot * self._partial_floats, self._width, row_stride(self._width))
            for slot in (first, first + self.rank)
        )
        return local, AllReduce(self._barrier, first_rows, self._partial_floats, output, bias, selected, accumulate)

    def gather_bytes(self, data: bytes) -> list[bytes]:
        size, memory = len(data), self._memory
        if size > _MESSAGE_BYTES:
            parts = [self.gather_bytes(data[at : at + _MESSAGE_BYTES]) for at in range(0, size, _MESSAGE_BYTES)]
            return [b"".join(chunks) for chunks in zip(*parts, strict=True)]
        slots = next(self._message_slots)
        memory[slots[self.rank] : slots[self.rank] + size] = data
        self._library.rank_barrier_wait(ctypes.addressof(self._barrier))
        return [memory[slot : slot + size] for slot in slots]

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = tensor.new_empty(self.size, *tensor.shape)
        if tensor.numel():
            local = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            gathered.view(-1).view(torch.uint8).numpy().data[:] = b"".join(self.gather_bytes(local))
        return gathered

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction = "sum") -> None:
        gathered = self.all_gather(tensor)
        tensor.copy_(gathered.sum(0) if reduction == "sum" else gathered.amax(0))
