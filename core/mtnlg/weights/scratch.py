"""A scratch buffer that is reused for each chunk of a large tensor."""

from __future__ import annotations

import math

import torch


class Scratch:
    """A new tensor for each chunk would fragment glibc's heap: a gigabyte is lost after a few hundred of 16 MB."""

    def __init__(self, size: int = 0, pinned: bool = False) -> None:
        # Unless it is pinned, an OS page costs nothing until it is first written.
        self._bytes = torch.empty(size, dtype=torch.uint8, pin_memory=pinned)

    def tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """A contiguous CPU tensor, which the next call overwrites."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._bytes):
            self._bytes = torch.empty(size, dtype=torch.uint8)
        return self._bytes[:size].view(dtype).view(shape)
