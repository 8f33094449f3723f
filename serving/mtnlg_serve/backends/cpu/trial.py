"""A small case on which two builds of the kernels are compared before the server starts. It needs no torch."""

from __future__ import annotations

import ctypes
import mmap
import random
from array import array
from pathlib import Path

from mtnlg_serve.backends.cpu import structs
from mtnlg_serve.backends.cpu.native import Kernels, Program
from mtnlg_serve.backends.cpu.structs import STRIP, Format, Rows

_ROWS = 37  # A pair of AMX tiles, and part of a third.
_INPUTS = 320  # More than one panel.
_STRIPS = 3  # They serve as one head's queries, keys and values.


class _Memory:
    """Keeps its allocations alive."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def zeros(self, count: int) -> int:
        self._maps.append(mmap.mmap(-1, count))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._maps[-1]))

    def copy(self, values: bytes) -> int:
        address = self.zeros(len(values))
        self._maps[-1].write(values)
        return address

    def rows(self, width: int) -> Rows:
        return Rows(self.zeros(4 * _ROWS * width), width, width)


def _random_bytes(count: int, floats: bool) -> bytes:
    """They read as bf16 or fp32 values of either sign, from 0.5 to 2; or as int8 weights that suit every variant."""
    values = bytearray(random.Random(count).randbytes(count))
    if floats:
        values[1::2] = values[1::2].translate(b"\x3f\xbf" * 128)
    else:
        values = values.translate(bytes(72 + code % 113 for code in range(256)))  # Within short_sums.h's norm.
        values[1::4] = values[2::4]  # `portable` stores these two the other way round.
    return bytes(values)


def results_of(path: Path) -> list[list[float]]:
    """Of a matmul in bf16 and in int8, and of an encoder's attention to each one's outputs."""
    kernels, memory, outputs = Kernels(path, threads=1), _Memory(), _STRIPS * STRIP
    step = structs.Step(
        positions=memory.zeros(4 * _ROWS),
        sequence_lengths=memory.zeros(4 * _ROWS),
        runs=memory.zeros(structs.RUN_BYTES),
        max_tokens=_ROWS,
        context=_ROWS,
        vocabulary=1,
    )
    plan = array("i", [_ROWS, 0, *[0] * 2 * _ROWS, _ROWS])
    error = kernels.library.read_encoder_plan(ctypes.addressof(step), *plan.buffer_info())
    assert not error, error
    inputs = Rows(memory.copy(_random_bytes(4 * _ROWS * _INPUTS, floats=True)), _INPUTS, _INPUTS)
    panels = memory.zeros(8 * _ROWS * structs.PANEL_BYTES)
    scratch = memory.zeros(kernels.library.bidirectional_scratch_bytes(STRIP, _ROWS))
    results = []
    for kind, scale in ((Format.BF16, 0.05), (Format.INT8, 1e-4)):
        weights = memory.copy(_random_bytes(outputs * _INPUTS * kind.bits // 8, floats=kind == Format.BF16))
        scales = memory.copy(array("f", [scale] * outputs).tobytes())
        matrix, encoded = structs.Matrix(weights, scales, format=kind, inputs=_INPUTS), structs.Encoded(panels, kind)
        matmul = structs.Linear(
            matrix=matrix,
            bias=memory.zeros(4 * outputs),
            output_strips=_STRIPS,
            input=encoded,
            output=memory.rows(outputs),
            work=structs.Scratch(memory.zeros(kernels.library.linear_scratch_bytes())),
        )
        matmul.following = ctypes.addressof(matmul)
        attention = structs.Attention(
            qkv=matmul.output,
            output=memory.rows(STRIP),
            heads=1,
            head_size=STRIP,
            scale=STRIP**-0.5,
            format=kind,
            scratch=structs.Scratch(scratch),
        )
        prepare = structs.Prepare(input=inputs, matrix=matrix, output=encoded)
        calls = [("prepare", prepare), ("linear", matmul), ("attend_bidirectionally", attention)]
        Program(kernels, calls).run(ctypes.addressof(step))
        for rows in (matmul.output, attention.output):
            results.append(array("f", ctypes.string_at(rows.values, 4 * _ROWS * rows.width)).tolist())
    return results
