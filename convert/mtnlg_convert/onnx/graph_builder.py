"""Collects ONNX operators in order, and cuts them into a graph wherever the driver has work to do."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import onnx
import xxhash
from onnx import TensorProto, helper

from mtnlg.onnx.manifest import INPUTS, POSITIONS, SEGMENTS, Attend, DriverStep, Program, Subgraph, Turns, Value
from mtnlg.onnx.weights import ExternalTensor

TYPES = {
    "fp32": TensorProto.FLOAT,
    "bf16": TensorProto.BFLOAT16,
    "fp16": TensorProto.FLOAT16,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "int4": TensorProto.INT4,
}
_OPSET, _IR_VERSION = 21, 10  # The first with int4 and with scales by group.


class GraphBuilder:
    """Values are referred to by name. Those that may cross from one piece to another must be declared."""

    def __init__(self) -> None:
        self._nodes_and_steps: list[onnx.NodeProto | Attend | Turns | DriverStep] = []
        self._values: dict[str, Value] = {}
        self._constants: dict[str, tuple[TensorProto, Sequence[ExternalTensor]]] = {}

    def declare(self, name: str, dtype: Any, *shape: int) -> str:
        self._values[name] = Value(dtype=dtype, shape=shape)
        return name

    def value(self, name: str) -> Value:
        return self._values[name]

    def add_driver_step(self, step: Attend | Turns | DriverStep) -> None:
        self._nodes_and_steps.append(step)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self._node(kind, inputs, 1, attributes)[0]

    def cast(self, name: str, source: str, target: str) -> str:
        return name if source == target else self.op("Cast", name, to=TYPES[target])

    def split(self, name: str, sizes: Sequence[int]) -> list[str]:
        """Along the last axis."""
        return self._node("Split", (name, self.constant("int64", list(sizes))), len(sizes), {"axis": -1})

    def _node(self, kind: str, inputs: Sequence[str], count: int, attributes: dict[str, Any]) -> list[str]:
        name = f"{kind.lower()}_{len(self._nodes_and_steps)}"
        outputs = [f"{name}_{index}" for index in range(count)] if count > 1 else [name]
        self._nodes_and_steps.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs

    def constant(self, dtype: str, content: float | list[int]) -> str:
        name = f"constant_{len(self._constants)}"
        values: list[float] = [*content] if isinstance(content, list) else [content]
        shape = [len(values)] if isinstance(content, list) else []
        self._constants[name] = helper.make_tensor(name, TYPES[dtype], shape, values), ()
        return name

    def stored(self, dtype: str, parts: Sequence[ExternalTensor]) -> str:
        """A constant whose bytes stay in their files: `parts`, joined along the first axis."""
        first = parts[0].stored
        if not all(a.path == b.path and a.offset + a.size == b.offset for a, b in pairwise(x.stored for x in parts)):
            return self.op("Concat", *(self.stored(dtype, [part]) for part in parts), axis=0)
        shape = [sum(part.stored.shape[0] for part in parts), *first.shape[1:]]
        if dtype == "int4":
            shape[-1] *= 2
        name = f"{first.key.removeprefix('weight/').partition('[')[0]}_{len(self._constants)}"
        tensor = TensorProto(name=name, data_type=TYPES[dtype], dims=shape, data_location=TensorProto.EXTERNAL)
        external = {"location": first.path.name, "offset": first.offset, "length": sum(x.stored.size for x in parts)}
        for key, content in external.items():
            tensor.external_data.add(key=key, value=str(content))
        self._constants[name] = tensor, parts
        return name

    def write(self, folder: Path, stem: str, result: str) -> Program:
        last_read = {result: len(self._nodes_and_steps)}
        for index, item in reversed(list(enumerate(self._nodes_and_steps))):
            for name in item.input if isinstance(item, onnx.NodeProto) else item.inputs:
                last_read.setdefault(name, index)
        steps: list[Any] = []
        end = pieces = 0
        for is_graph, group in groupby(self._nodes_and_steps, lambda item: isinstance(item, onnx.NodeProto)):
            items: list[Any] = list(group)
            end += len(items)
            if is_graph:
                outputs = [name for node in items for name in node.output if last_read.get(name, 0) >= end]
                steps.append(self._write_piece(folder / f"{stem}-{pieces:03d}.onnx", items, outputs))
                pieces += 1
            else:
                steps += items
        given = (name for name in (INPUTS, POSITIONS, SEGMENTS) if name in self._values)
        names = [*given, *(name for step in steps for name in step.outputs)]
        return Program(values={name: self._values[name] for name in names}, steps=tuple(steps), result=result)

    def _write_piece(self, path: Path, nodes: list[onnx.NodeProto], outputs: list[str]) -> Subgraph:
        made = {name for node in nodes for name in node.output}
        read = [name for name in dict.fromkeys(name for node in nodes for name in node.input) if name not in made]
        inputs = [name for name in read if name not in self._constants]
        constants = [self._constants[name] for name in read if name in self._constants]
        graph = helper.make_graph(
            nodes, path.stem, self._value_infos(inputs), self._value_infos(outputs), [tensor for tensor, _ in constants]
        )
        model = helper.make_model(
            graph, ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)], producer_name="mtnlg"
        )
        content = model.SerializeToString()
        path.write_bytes(content)
        return Subgraph(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            file=path.name,
            checksum=xxhash.xxh3_64_hexdigest(content),
            weights=tuple(part.weight for _, parts in constants for part in parts),
        )

    def _value_infos(self, names: list[str]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(name, TYPES[self._values[name].dtype], ["tokens", *self._values[name].shape])
            for name in names
        ]
