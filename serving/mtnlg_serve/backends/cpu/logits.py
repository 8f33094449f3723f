"""Sampling from a step's logits, in the C kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from struct import Struct
from typing import Any, TypeVar

import numpy as np
import torch

from mtnlg_serve.backends.base import MassQuery, MassResult, SampleQuery, SampleResult
from mtnlg_serve.backends.cpu.native import Kernels, Program
from mtnlg_serve.backends.cpu.structs import Reduction, Rows

# The layouts of the structures of the same names in kernels/sampling.c.
RECORDS = {
    SampleQuery: Struct("qdQd"),
    SampleResult: Struct("ddq"),
    MassQuery: Struct("qdd"),
    MassResult: Struct("dddq"),
}
_Result = TypeVar("_Result", SampleResult, MassResult)


class CpuLogits:
    def __init__(self, kernels: Kernels, rows: Rows, values: torch.Tensor, first_id: int) -> None:
        self.count = 0  # The rows of the last step.
        self._values, self._array = values, values.numpy()
        self._reduction = Reduction(rows, first_id)
        self._best = Program(kernels, [("find_best", self._reduction)])
        self._mass = Program(kernels, [("find_mass", self._reduction)])

    @property
    def values(self) -> torch.Tensor:
        return self._values[: self.count]

    @property
    def array(self) -> np.ndarray:
        """`values` without a call into torch, which is slow once a step has flushed the CPU's caches."""
        return self._array[: self.count]

    def best(self, queries: Sequence[SampleQuery]) -> list[SampleResult]:
        return self._reduce(self._best, queries, RECORDS[SampleQuery], SampleResult)

    def mass(self, queries: Sequence[MassQuery]) -> list[MassResult]:
        return self._reduce(self._mass, queries, RECORDS[MassQuery], MassResult)

    def _reduce(self, program: Program, queries: Sequence[Any], layout: Struct, result: type[_Result]) -> list[_Result]:
        if not queries:
            return []
        if not all(0 <= query.row < self.count for query in queries):
            raise IndexError(f"The last step has {self.count} rows of logits.")
        packed = bytearray().join([layout.pack(*query) for query in queries])
        results = bytearray(len(queries) * RECORDS[result].size)
        reduction = self._reduction
        reduction.count, reduction.queries, reduction.results = len(queries), _address(packed), _address(results)
        program.run()
        return list(map(result._make, RECORDS[result].iter_unpack(results)))


def _address(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
