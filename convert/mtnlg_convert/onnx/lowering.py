"""Lowers one rank's traced graph to ONNX operators, with the driver's steps between them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from torch import fx

from mtnlg.model.linear import Linear, LMHead, RowParallelLinear, VocabParallelEmbedding
from mtnlg.model.ops import NormSpec
from mtnlg.model.rope import RopeSpec
from mtnlg.model.support import ONNX
from mtnlg.model.trace import ModelGraph, module_of, op_of, refuse, source_of
from mtnlg.model.transformer import Activation, CoreAttention, Model, Norm, QKNorm, SplitQKV
from mtnlg.onnx.manifest import INPUTS, POSITIONS, SEGMENTS, Attend, DriverStep, Precision, Program, Turns
from mtnlg.onnx.weights import QuantizedMatrix, ShardFiles
from mtnlg.weights.schemes import INT4_GROUP
from mtnlg_convert.onnx.graph_builder import GraphBuilder

_LENGTHS = "sequence_lengths"  # Only the driver reads them, for longrope.


class Lowering:
    """Norms, multipliers, activations, RoPE and logits are computed in fp32, and the rest in `dtype`."""

    def __init__(
        self, model: Model, dtype: Precision, shards: ShardFiles, quantized: Mapping[str, QuantizedMatrix]
    ) -> None:
        self._model, self._dtype, self._shards, self._quantized = model, dtype, shards, quantized
        self._config, self._group = model.model_ctx.config, model.model_ctx.group
        self._traced, self._builder = ModelGraph(model, ONNX), GraphBuilder()
        self._names: dict[fx.Node, str] = {}
        self._tuples: dict[fx.Node, list[str]] = {}
        self._cos_sin: dict[RopeSpec, tuple[str, ...]] = {}

    def write(self, folder: Path, stem: str) -> Program:
        builder, stage = self._builder, self._model.stage
        inputs, *_, output = nodes = self._traced.nodes
        builder.declare(POSITIONS, "int32")
        self._names[inputs] = (
            builder.declare(INPUTS, "int32")
            if stage.first
            else builder.declare(INPUTS, self._dtype, self._config.hidden)
        )
        for layer in stage.layers:  # All first, so that they cut no piece in two.
            if (spec := RopeSpec.of(self._config, layer)) and spec not in self._cos_sin:
                cos_sin = tuple(builder.declare(f"{x}_{layer}", "fp32", 1, spec.size // 2) for x in ("cos", "sin"))
                builder.add_driver_step(Turns(inputs=(POSITIONS,), outputs=cos_sin, layer=layer))
                self._cos_sin[spec] = cos_sin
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
            case "sequence_lengths":
                return _LENGTHS
            case "segments":
                return self._builder.declare(SEGMENTS, "int32")
            case "embedding":
                return self._lookup(inputs[0], module)
            case "norm":
                return self._norm(inputs[0], module)
            case "qk_norm":
                return self._qk_norm(inputs[0], module)
            case "scale":
                factor = self._builder.constant("fp32", module.factor)
                return self._narrowed(inputs[0], self._builder.op("Mul", self._widened(inputs[0]), factor))
            case "column_linear" | "row_linear" | "replicated_linear" | "lm_head":
                return self._linear(inputs[0], module)
            case "activation":
                return self._activation(inputs[0], module)
            case "query" | "key" | "value" | "rope_query" | "rope_key":
                return self._tuples[source_of(node)][cast(int, node.args[1])]
            case "attention" | "biased_attention" if len(inputs) == 3:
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
        # The driver's cosines and sines are those of the batch's positions, and of the config's RoPE.
        spec = module_of(node).spec
        if inputs[2:] not in ([POSITIONS], [POSITIONS, _LENGTHS]) or spec not in self._cos_sin:
            raise refuse(node, ONNX)
        return [self._rope(heads, *self._cos_sin[spec]) for heads in inputs[:2]]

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

    def _like(self, source: str, name: str) -> str:
        value = self._builder.value(source)
        return self._builder.declare(name, value.dtype, *value.shape)

    def _widened(self, name: str) -> str:
        return self._builder.cast(name, self._builder.value(name).dtype, "fp32")

    def _narrowed(self, source: str, wide: str) -> str:
        """The result of a step in fp32 on `source`, in its type."""
        return self._like(source, self._builder.cast(wide, "fp32", self._builder.value(source).dtype))

    def _parameter(self, name: str, dtype: str | None = None) -> str:
        return self._builder.stored(dtype or self._dtype, self._shards.of(name, self._group.rank))

    def _all_reduce(self, partial: str, dtype: str, *shape: int) -> str:
        self._builder.add_driver_step(DriverStep(kind="sum", inputs=(partial,), outputs=()))
        return self._builder.declare(partial, dtype, *shape)

    def _lookup(self, ids: str, layer: VocabParallelEmbedding) -> str:
        builder, table, width = self._builder, self._parameter(f"{layer.name}.weight"), layer.weight.shape[1]
        if not layer.split:
            return builder.declare(builder.op("Gather", table, ids), self._dtype, width)
        first, last = (builder.constant("int32", [edge]) for edge in (layer.ids[0], layer.ids[-1]))
        nearest = builder.op("Min", builder.op("Max", ids, first), last)
        owned = builder.op("Unsqueeze", builder.op("Equal", ids, nearest), builder.constant("int64", [1]))
        rows = builder.op("Gather", table, builder.op("Sub", nearest, first))
        partial = builder.op("Where", owned, rows, builder.constant(self._dtype, 0.0))
        return self._all_reduce(partial, self._dtype, width)

    def _gamma(self, name: str, spec: NormSpec) -> str:
        builder, weight = self._builder, self._parameter(f"{name}.weight", "fp32")
        return builder.op("Add", weight, builder.constant("fp32", 1.0)) if spec.zero_centered_gamma else weight

    def _norm(self, hidden: str, layer: Norm | QKNorm) -> str:
        """Over the last axis."""
        builder, exact, gamma = self._builder, self._widened(hidden), self._gamma(layer.name, layer.spec)
        if layer.spec.centred:
            bias = self._parameter(f"{layer.name}.bias", "fp32")
            return self._narrowed(hidden, builder.op("LayerNormalization", exact, gamma, bias, epsilon=layer.spec.eps))
        last_axis = builder.constant("int64", [len(builder.value(hidden).shape)])
        mean_square = builder.op("ReduceMean", builder.op("Mul", exact, exact), last_axis)
        return self._narrowed(hidden, self._divide_by_rms(exact, mean_square, gamma, layer.spec))

    def _qk_norm(self, heads: str, layer: QKNorm) -> str:
        if layer.span is None:
            return self._norm(heads, layer)
        builder, exact = self._builder, self._widened(heads)
        squares = builder.op("ReduceSum", builder.op("Mul", exact, exact), builder.constant("int64", [1, 2]))
        mean_square = builder.op("Mul", squares, builder.constant("fp32", layer.span.counted / layer.span.features))
        if self._group.size > 1:
            self._all_reduce(mean_square, "fp32", 1, 1)
            exact = self._widened(heads)  # In the next piece, to which only the narrow heads pass.
        shape = builder.constant("int64", list(builder.value(heads).shape))
        gamma = builder.op("Reshape", self._gamma(layer.name, layer.spec), shape)
        return self._narrowed(heads, self._divide_by_rms(exact, mean_square, gamma, layer.spec))

    def _divide_by_rms(self, exact: str, mean_square: str, gamma: str, spec: NormSpec) -> str:
        builder = self._builder
        size = builder.op("Sqrt", builder.op("Add", mean_square, builder.constant("fp32", spec.eps)))
        return builder.op("Mul", builder.op("Div", exact, size), gamma)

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
            self._all_reduce(output, dtype, len(layer.weight))
        if layer.bias is not None:
            output = builder.op("Add", output, builder.cast(self._parameter(f"{layer.name}.bias"), self._dtype, dtype))
        return builder.declare(output, dtype, len(layer.weight))

    def _dequantized(self, inputs: str, matrix: QuantizedMatrix) -> tuple[str, str]:
        """The inputs, padded to whole int4 groups as the matrix is, and the dequantized matrix."""
        builder, shard = self._builder, matrix.shard
        if extra := shard.width - shard.inputs:
            inputs = builder.op("Pad", inputs, builder.constant("int64", [0, shard.lead, 0, extra - shard.lead]))
        values, scales = builder.stored("int4", [matrix.values]), builder.stored(self._dtype, [matrix.scales])
        return inputs, builder.op("DequantizeLinear", values, scales, axis=1, block_size=INT4_GROUP)

    def _activation(self, inputs: str, layer: Activation) -> str:
        builder, value = self._builder, self._builder.value(inputs)
        exact, width = self._widened(inputs), value.shape[-1] // (1 + layer.gated)
        gate, *up = builder.split(exact, [width, width]) if layer.gated else [exact]
        match layer.kind:
            case "gelu" | "gelu_tanh":
                output = builder.op("Gelu", gate, approximate="none" if layer.kind == "gelu" else "tanh")
            case "relu":
                output = builder.op("Relu", gate)
            case "relu2":
                output = builder.op("Mul", positive := builder.op("Relu", gate), positive)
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

    def _rope(self, heads: str, cos: str, sin: str) -> str:
        builder = self._builder
        pairs = builder.value(cos).shape[-1]
        sizes = [size for size in (pairs, pairs, self._config.head_size - 2 * pairs) if size]
        first, second, *unrotated = builder.split(self._widened(heads), sizes)
        rotated = (
            builder.op("Sub", builder.op("Mul", first, cos), builder.op("Mul", second, sin)),
            builder.op("Add", builder.op("Mul", second, cos), builder.op("Mul", first, sin)),
        )
        return self._narrowed(heads, builder.op("Concat", *rotated, *unrotated, axis=-1))
