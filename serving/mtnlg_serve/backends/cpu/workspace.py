"""The kernel calls of a step as they are being listed, and the memory that they work in."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from mtnlg.parallel.groups import TensorGroup
from mtnlg_serve.backends.cpu import structs
from mtnlg_serve.backends.cpu.memory import Arena
from mtnlg_serve.backends.cpu.native import Kernels
from mtnlg_serve.backends.cpu.shm_all_reduce import SharedMemoryGroup
from mtnlg_serve.backends.cpu.structs import Format, Matrix, Rows, round_up

_Value = TypeVar("_Value")


class Workspace:
    """Layers share a buffer for each role, since each has finished with it before the next begins."""

    def __init__(self, kernels: Kernels, group: TensorGroup, step_tokens: int) -> None:
        self.kernels, self.group, self.step_tokens = kernels, group, step_tokens
        self.memory, self.calls = Arena(), list[tuple[str, ctypes.Structure]]()
        self._sparse_memory = Arena(huge_pages=False)  # For buffers of which a step uses only a few rows.
        self._memo: dict[Hashable, Any] = {}
        self._tensors: dict[int, torch.Tensor] = {}

    def once(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if key not in self._memo:
            self._memo[key] = make()
        value: _Value = self._memo[key]
        return value

    def buffer(self, role: Hashable, width: int, sparse: bool = False, per_token: int = 1) -> Rows:
        memory = self._sparse_memory if sparse else self.memory
        rows, tensor = self.once((role, width), lambda: memory.rows(self.step_tokens * per_token, width))
        self._tensors[rows.values] = tensor
        return rows

    def tensor_of(self, buffer: Rows) -> torch.Tensor:
        return self._tensors[buffer.values]

    def bytes(self, role: Hashable, size: int) -> int:
        return self.once((role, size), lambda: self.memory.bytes(size).data_ptr())

    def zeros(self, length: int) -> int:
        return self.bytes("zeros", 4 * round_up(length))

    def scratch(self, role: str, size: int) -> structs.Scratch:
        return self.once((role, size), lambda: self.memory.scratch(self.kernels.threads, size))

    def linear_scratch(self) -> structs.Scratch:
        return self.scratch("linear", self.kernels.library.linear_scratch_bytes())

    def panel_count(self, matrix: Matrix) -> int:
        """Of one encoded row of its inputs."""
        return int(-(-matrix.inputs * self.kernels.input_bits(Format(matrix.format)) // structs.PANEL_INPUT_BITS))

    def panels(self, role: Hashable, matrix: Matrix, per_token: int = 1) -> int:
        count = self.panel_count(matrix) * self.step_tokens * per_token + structs.SPARE_PANELS
        return self.bytes(role, count * structs.PANEL_BYTES)

    def all_reduce(self, output: Rows, accumulate: bool, selected: bool, bias: int | None = None) -> Rows:
        """Appends an all-reduce, and returns where the call before it must write this rank's partial sum."""
        assert isinstance(self.group, SharedMemoryGroup)
        partial, reduce = self.group.next_all_reduce(output, bias or self.zeros(output.width), accumulate, selected)
        self.calls += [("all_reduce_wait", reduce), ("all_reduce_sum", reduce)]
        return partial
