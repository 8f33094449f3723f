"""The tensor ranks of one host, joined by shared memory."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator

import torch

from mtnlg.group import Reduction
from mtnlg_serve.backends.base import RankLink
from mtnlg_serve.backends.cpu.native import Kernels
from mtnlg_serve.backends.cpu.structs import Exchange, round_up

_HEADER_BYTES = 4096


class SharedMemoryGroup:
    """A `TensorGroup`. The kernels' own all-reduce uses the same slots, through `exchange`."""

    def __init__(self, kernels: Kernels, link: RankLink, slot_bytes: int) -> None:
        self.rank, self.size, self._kernels = link.rank, link.size, kernels
        slot_bytes = round_up(slot_bytes, _HEADER_BYTES)
        size = _HEADER_BYTES + 2 * link.size * slot_bytes
        os.ftruncate(link.shared_memory, size)  # Every rank asks for the same size.
        memory = torch.frombuffer(mmap.mmap(link.shared_memory, size), dtype=torch.uint8)
        self._slots = memory[_HEADER_BYTES:].view(2, link.size, slot_bytes)
        self._arrays = self._slots.numpy()  # Small copies cost far less through numpy.
        self.exchange = Exchange(
            memory.data_ptr(), self._slots.data_ptr(), slot_bytes, link.rank, link.size, kernels.spin_ns
        )

    def _swapped(self, flat: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each slot-sized part of `flat`, as every rank has it; valid until the next."""
        mine, size = flat.view(torch.uint8).numpy(), flat.element_size()
        for start in range(0, len(mine), self.exchange.slot_bytes):
            part = mine[start : start + self.exchange.slot_bytes]
            slots = self._arrays[self.exchange.writing, :, : len(part)]
            slots[self.rank] = part
            self._kernels.library.exchange_swap(ctypes.addressof(self.exchange))
            yield slice(start // size, (start + len(part)) // size), torch.from_numpy(slots).view(flat.dtype)

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction = "sum") -> None:
        flat = tensor.view(-1)
        for place, parts in self._swapped(flat):
            flat[place] = parts.sum(0) if reduction == "sum" else parts.amax(0)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        gathered = tensor.new_empty(self.size, tensor.numel())
        for place, parts in self._swapped(tensor.contiguous().view(-1)):
            gathered[:, place] = parts
        return gathered.view(self.size, *tensor.shape)
