"""A step's logits, reduced by the kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from struct import Struct
from typing import Any

import torch

from mtnlg_serve.backends.base import MassQuery, MassResult, SampleQuery, SampleResult
from mtnlg_serve.backends.cpu.native import Kernels, Program
from mtnlg_serve.backends.cpu.structs import Reduction, Rows

_DRAW, _BEST, _CUT, _MASS = Struct("qdQd"), Struct("ddq"), Struct("qdd"), Struct("dddq")


class CpuLogits:
    def __init__(self, kernels: Kernels, rows: Rows, values: torch.Tensor, first_id: int) -> None:
        self.count = 0  # The rows of the last step.
        self._values = values
        self._reduction = Reduction(rows, first_id)
        self._best = Program(kernels, [("find_best", self._reduction)])
        self._mass = Program(kernels, [("find_mass", self._reduction)])

    @property
    def values(self) -> torch.Tensor:
        return self._values[: self.count]

    def best(self, draws: Sequence[SampleQuery]) -> list[SampleResult]:
        return list(map(SampleResult._make, _BEST.iter_unpack(self._reduce(self._best, draws, _DRAW, _BEST))))

    def mass(self, cuts: Sequence[MassQuery]) -> list[MassResult]:
        return list(map(MassResult._make, _MASS.iter_unpack(self._reduce(self._mass, cuts, _CUT, _MASS))))

    def _reduce(self, program: Program, asked: Sequence[Any], question: Struct, answer: Struct) -> bytearray:
        answers = bytearray(len(asked) * answer.size)
        if not asked:
            return answers
        if not all(0 <= each.row < self.count for each in asked):
            raise IndexError(f"The last step has {self.count} rows of logits.")
        questions = bytearray().join([question.pack(*each) for each in asked])
        reduction = self._reduction
        reduction.count, reduction.questions, reduction.answers = len(asked), _address(questions), _address(answers)
        program.run()
        return answers


def _address(buffer: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
