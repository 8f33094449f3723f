"""Lowers one rank's traced graph to ONNX operators, with the driver's steps between them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from torch import fx

from mtnlg.model.linear import Linear, LMHead, RowParallelLinear, VocabParallelEmbedding
from mtnlg.model.support import ONNX
from mtnlg.model.trace import ModelGraph, module_of, op_of, refuse, source_of
from mtnlg.model.transformer import Activation, CoreAttention, Model, Norm, SplitQKV
from mtnlg.onnx.manifest import INPUTS, POSITIONS, SEGMENTS, Attend, DriverStep, Precision, Program
from mtnlg.onnx.weights import QuantizedMatrix, ShardFiles
from mtnlg.weights.quantization import INT4_GROUP
from mtnlg_convert.onnx.graph_builder import GraphBuilder


class Lowering:
    """Norms, activations, RoPE and logits are computed in fp32, and the rest in `dtype`."""

    def __init__(
        self, model: Model, dtype: Precision, shards: ShardFiles, quantized: Mapping[str, QuantizedMatrix]
    ) -> None:
        self._model, self._dtype, self._shards, self._quantized = model, dtype, shards, quantized
        self._config, self._group = model.model_ctx.config, model.model_ctx.group
        self._traced, self._builder = ModelGraph(model, ONNX), GraphBuilder()
        self._names: dict[fx.Node, str] = {}
        self._tuples: dict[fx.Node, list[str]] = {}

    def write(self, folder: Path, stem: str) -> Program:
        builder, stage = self._builder, self._model.stage
        inputs, *_, output = nodes = self._traced.nodes
        builder.declare(POSITIONS, "int32")
        self._names[inputs] = builder.declare(INPUTS, "int32") if stage.first else self._hidden(INPUTS)
        if self._config.positions == "rotary":
            pairs = (self._config.rotary_size or self._config.head_size) // 2
            cos_sin = tuple(builder.declare(name, "fp32", 1, pairs) for name in ("cos", "sin"))
            builder.add_driver_step(DriverStep(kind="turns", inputs=(POSITIONS,), outputs=cos_sin))
        for node in nodes:
            if op_of(node) in ("split_qkv", "rope"):
                self._tuples[node] = self._lower_to_tuple(node)
            elif node.op not in ("placeholder", "output"):
                if stage.last and node not in self._traced.needs_all_rows:
                    self._select_rows()
                self._names[node] = self._lower(node)
        result = self._names[source_of(output)]
        if stage.last:
            value = builder.value(result)
            result = builder.declare(builder.cast(result, value.dtype, "fp32"), "fp32", *value.shape)
        return builder.write(folder, stem, result)

    def _lower(self, node: fx.Node) -> str:
        module, inputs = module_of(node), [self._names[x] for x in node.all_input_nodes if x in self._names]
        match op_of(node):
            case "positions":
                return POSITIONS
            case "segments":
                return self._builder.declare(SEGMENTS, "int32")
            case "embedding":
                return self._lookup(inputs[0], module)
            case "norm":
                return self._norm(inputs[0], module)
            case "column_linear" | "row_linear" | "replicated_linear" | "lm_head":
                return self._linear(inputs[0], module)
            case "activation":
                return self._activation(inputs[0], module)
            case "query" | "key" | "value" | "rope_query" | "rope_key":
                return self._tuples[source_of(node)][cast(int, node.args[1])]
            case "attention" if len(inputs) == 3:
                return self._attention(inputs, module)
            case "add" if len(set(map(self._builder.value, inputs))) == 1:
                return self._like(inputs[0], self._builder.op("Add", *inputs))
            case "select_rows":
                return inputs[0]  # The rows were selected after the last attention.
        raise refuse(node, ONNX)

    def _lower_to_tuple(self, node: fx.Node) -> list[str]:
        inputs = [self._names[source] for source in node.all_input_nodes]
        if op_of(node) == "split_qkv":
            return self._split_qkv(inputs[0], module_of(node))
        if inputs[2:] != [POSITIONS]:  # The driver's cosines and sines are those of the batch's positions.
            raise refuse(node, ONNX)
        return [self._rope(heads) for heads in inputs[:2]]

    def _select_rows(self) -> None:
        """Keeps only the requested rows of every live value, at the first node that does not need all rows."""
        full = self._traced.needs_all_rows
        if not full.issuperset(self._names):
            return
        live = [node for node in self._names if not full.issuperset(node.users)]
        inputs = tuple(self._names[node] for node in live)
        outputs = tuple(self._like(name, f"wanted_{name}") for name in inputs)
        self._names.update(zip(live, outputs, strict=True))
        self._builder.add_driver_step(DriverStep(kind="select", inputs=inputs, outputs=outputs))

    def _hidden(self, name: str) -> str:
        return self._builder.declare(name, self._dtype, self._config.hidden)

    def _like(self, source: str, name: str) -> str:
        value = self._builder.value(source)
        return self._builder.declare(name, value.dtype, *value.shape)

    def _parameter(self, name: str, dtype: str | None = None) -> str:
        return self._builder.stored(dtype or self._dtype, self._shards.of(name, self._group.rank))

    def _all_reduce(self, partial: str) -> None:
        self._builder.add_driver_step(DriverStep(kind="sum", inputs=(self._hidden(partial),), outputs=()))

    def _lookup(self, ids: str, layer: VocabParallelEmbedding) -> str:
        builder, table = self._builder, self._parameter(f"{layer.name}.weight")
        if not layer.split:
            return self._hidden(builder.op("Gather", table, ids))
        first, last = (builder.constant("int32", [edge]) for edge in (layer.ids[0], layer.ids[-1]))
        nearest = builder.op("Min", builder.op("Max", ids, first), last)
        owned = builder.op("Unsqueeze", builder.op("Equal", ids, nearest), builder.constant("int64", [1]))
        rows = builder.op("Gather", table, builder.op("Sub", nearest, first))
        partial = builder.op("Where", owned, rows, builder.constant(self._dtype, 0.0))
        self._all_reduce(partial)
        return partial

    def _norm(self, hidden: str, layer: Norm) -> str:
        builder, value = self._builder, self._builder.value(hidden)
        exact, weight = builder.cast(hidden, value.dtype, "fp32"), self._parameter(f"{layer.name}.weight", "fp32")
        if layer.spec.centred:
            bias = self._parameter(f"{layer.name}.bias", "fp32")
            normed = builder.op("LayerNormalization", exact, weight, bias, epsilon=layer.spec.eps)
        else:
            squares = builder.op("Mul", exact, exact)
            mean_square = builder.op("ReduceMean", squares, builder.constant("int64", [len(value.shape)]))
            size = builder.op("Sqrt", builder.op("Add", mean_square, builder.constant("fp32", layer.spec.eps)))
            normed = builder.op("Mul", builder.op("Div", exact, size), weight)
        return self._like(hidden, builder.cast(normed, "fp32", value.dtype))

    def _linear(self, inputs: str, layer: Linear) -> str:
        builder, name = self._builder, f"{layer.name}.weight"
        if name in self._quantized:
            inputs, weight = self._dequantized(inputs, self._quantized[name])
        else:
            weight = self._parameter(name)
        # Pythia's logits lie near 820, where bf16 has steps of 4.
        dtype = "fp32" if isinstance(layer, LMHead) else self._dtype
        output = builder.op("Gemm", *(builder.cast(x, self._dtype, dtype) for x in (inputs, weight)), transB=1)
        if isinstance(layer, RowParallelLinear) and self._group.size > 1:
            self._all_reduce(output)
        if layer.bias is not None:
            output = builder.op("Add", output, builder.cast(self._parameter(f"{layer.name}.bias"), self._dtype, dtype))
        return builder.declare(output, dtype, len(layer.weight))

    def _dequantized(self, inputs: str, matrix: QuantizedMatrix) -> tuple[str, str]:
        """The inputs, padded to whole int4 groups as the matrix is, and the dequantized matrix."""
        builder, shard = self._builder, matrix.shard
        if extra := shard.width - shard.inputs:
            inputs = builder.op("Pad", inputs, builder.constant("int64", [0, shard.lead, 0, extra - shard.lead]))
        values, scales = builder.stored(shard.kind, [matrix.values]), builder.stored(self._dtype, [matrix.scales])
        grouping = {"axis": 1, "block_size": INT4_GROUP} if shard.kind == "int4" else {"axis": 0}
        return inputs, builder.op("DequantizeLinear", values, scales, **grouping)

    def _activation(self, inputs: str, layer: Activation) -> str:
        builder, value = self._builder, self._builder.value(inputs)
        exact, width = builder.cast(inputs, value.dtype, "fp32"), value.shape[-1] // (1 + layer.gated)
        gate, *up = builder.split(exact, [width, width]) if layer.gated else [exact]
        match layer.kind:
            case "gelu" | "gelu_tanh":
                output = builder.op("Gelu", gate, approximate="none" if layer.kind == "gelu" else "tanh")
            case "relu":
                output = builder.op("Relu", gate)
            case "silu":
                output = builder.op("Mul", gate, builder.op("Sigmoid", gate))
        if up:
            output = builder.op("Mul", output, *up)
        return builder.declare(builder.cast(output, "fp32", value.dtype), value.dtype, *value.shape[:-1], width)

    def _split_qkv(self, qkv: str, layer: SplitQKV) -> list[str]:
        builder, size, names = self._builder, layer.head_size, []
        for count, flat in zip(layer.heads, builder.split(qkv, [count * size for count in layer.heads]), strict=True):
            heads = builder.op("Reshape", flat, builder.constant("int64", [-1, count, size]))
            names.append(builder.declare(heads, self._dtype, count, size))
        return names

    def _attention(self, inputs: list[str], layer: CoreAttention) -> str:
        spec = layer.spec
        output = self._builder.declare(f"attention_{spec.layer}", self._dtype, spec.heads * spec.head_size)
        self._builder.add_driver_step(Attend(inputs=tuple(inputs), outputs=(output,), layer=spec.layer))
        return output

    def _rope(self, heads: str) -> str:
        builder = self._builder
        pairs = builder.value("cos").shape[-1]
        sizes = [size for size in (pairs, pairs, self._config.head_size - 2 * pairs) if size]
        first, second, *unrotated = builder.split(builder.cast(heads, self._dtype, "fp32"), sizes)
        rotated = (
            builder.op("Sub", builder.op("Mul", first, "cos"), builder.op("Mul", second, "sin")),
            builder.op("Add", builder.op("Mul", second, "cos"), builder.op("Mul", first, "sin")),
        )
        return self._like(heads, builder.cast(builder.op("Concat", *rotated, *unrotated, axis=-1), "fp32", self._dtype))
