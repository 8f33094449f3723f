"""Runs pieces with onnx's own interpreter.

It keeps every value in its declared type. onnxruntime has no bf16 on a CPU, and widens fp16, which hides an overflow.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional

from mtnlg.onnx.driver import Buffers
from mtnlg.onnx.manifest import Subgraph
from mtnlg.weights.base import CHUNK_ELEMENTS

Array = np.ndarray[Any, Any]
_BF16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


class Gemm(OpRun):
    """Accumulates in fp32, as a GPU does. numpy's own 16-bit matmuls are a hundred times slower."""

    def _run(self, inputs: Array, weight: Array, **attributes: float) -> tuple[Array]:
        assert attributes == {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}, attributes
        wide, step = torch.from_numpy(inputs.astype(np.float32)), max(1, CHUNK_ELEMENTS // weight.shape[1])
        outputs = [functional.linear(wide, rows.float()) for rows in _tensor(weight).split(step)]
        return (torch.cat(outputs, 1).numpy().astype(inputs.dtype),)


class Gelu(OpRun):
    """onnx's own calls Python for each element."""

    def _run(self, inputs: Array, approximate: str) -> tuple[Array]:
        return (functional.gelu(torch.from_numpy(inputs), approximate=approximate).numpy(),)


class ReferenceRunner:
    """A `Runner` that holds a piece's weights only while the piece runs."""

    def __init__(self, folder: Path, buffers: Buffers) -> None:
        self._folder, self._arrays = folder, {name: _array(buffer) for name, buffer in buffers.items()}

    def run(self, piece: Subgraph, count: int) -> None:
        model = onnx.load(self._folder / piece.file, load_external_data=False)
        feeds = {tensor.name: self._constant(tensor) for tensor in model.graph.initializer}
        feeds |= {name: self._arrays[name][:count] for name in piece.inputs}
        del model.graph.initializer[:]
        with np.errstate(all="ignore"):  # An overflow shows in the results.
            results = ReferenceEvaluator(model, new_ops=[Gemm, Gelu]).run(list(piece.outputs), feeds)
        for name, result in zip(piece.outputs, results, strict=True):
            self._arrays[name][:count] = result

    def _constant(self, tensor: TensorProto) -> Array:
        if tensor.data_type == TensorProto.INT4 or not uses_external_data(tensor):
            return numpy_helper.to_array(tensor, str(self._folder))
        info, dtype = ExternalDataInfo(tensor), helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.asarray(np.memmap(self._folder / info.location, dtype, "c", info.offset or 0, tuple(tensor.dims)))


def _array(tensor: torch.Tensor) -> Array:
    return tensor.view(torch.int16).numpy().view(_BF16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def _tensor(array: Array) -> torch.Tensor:
    if array.dtype == _BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
