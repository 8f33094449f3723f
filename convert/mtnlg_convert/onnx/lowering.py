"""Turns the graph of one rank's layers into ONNX operators, with the driver's steps between them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from torch import fx

from mtnlg.model.attention import rope_frequencies
from mtnlg.model.linear import Linear, LMHead, RowParallelLinear, VocabParallelEmbedding
from mtnlg.model.support import ONNX
from mtnlg.model.trace import ModelGraph, module_of, op_of, refuse, source_of
from mtnlg.model.transformer import Activation, CoreAttention, Model, Norm, SplitQKV
from mtnlg.onnx.manifest import INPUTS, POSITIONS, SEGMENTS, Attend, Exchange, Precision, Program
from mtnlg.onnx.weights import QuantizedMatrix, Shards
from mtnlg.weights.quantization import INT4_GROUP
from mtnlg_convert.onnx.graph_builder import GraphBuilder


class Lowering:
    """Norms, activations, rotary positions and logits are computed in fp32, and the rest in `dtype`."""

    def __init__(
        self, model: Model, dtype: Precision, shards: Shards, quantized: Mapping[str, QuantizedMatrix]
    ) -> None:
        self._model, self._dtype, self._shards, self._quantized = model, dtype, shards, quantized
        self._config, self._group = model.model_ctx.config, model.model_ctx.group
        self._layers, self._graphs = ModelGraph(model, ONNX), GraphBuilder()
        self._names: dict[fx.Node, str] = {}
        self._tuples: dict[fx.Node, list[str]] = {}

    def write(self, folder: Path, stem: str) -> Program:
        graphs, stage = self._graphs, self._model.stage
        inputs, *_, output = nodes = self._layers.nodes
        graphs.declare(POSITIONS, "int32")
        self._names[inputs] = graphs.declare(INPUTS, "int32") if stage.first else self._hidden(INPUTS)
        if self._config.positions == "rotary":
            turns = tuple(
                graphs.declare(name, "fp32", 1, len(rope_frequencies(self._config))) for name in ("cos", "sin")
            )
            graphs.leave_to_driver(Exchange(kind="turns", inputs=(POSITIONS,), outputs=turns))
        for node in nodes:
            if op_of(node) in ("split_qkv", "rope"):
                self._tuples[node] = self._lower_to_tuple(node)
            elif node.op not in ("placeholder", "output"):
                if stage.last and node not in self._layers.needs_all_rows:
                    self._select_rows()
                self._names[node] = self._lower(node)
        result = self._names[source_of(output)]
        if stage.last:
            value = graphs.value(result)
            result = graphs.declare(graphs.cast(result, value.dtype, "fp32"), "fp32", *value.shape)
        return graphs.write(folder, stem, result)

    def _lower(self, node: fx.Node) -> str:
        module, inputs = module_of(node), [self._names[x] for x in node.all_input_nodes if x in self._names]
        match op_of(node):
            case "positions":
                return POSITIONS
            case "segments":
                return self._graphs.declare(SEGMENTS, "int32")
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
            case "add" if len(set(map(self._graphs.value, inputs))) == 1:
                return self._like(inputs[0], self._graphs.op("Add", *inputs))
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
        """Narrows whatever is still needed, at the first layer that needs only the rows that are wanted."""
        full = self._layers.needs_all_rows
        if not full.issuperset(self._names):
            return
        live = [node for node in self._names if not full.issuperset(node.users)]
        inputs, values = zip(
            *((self._names[node], self._graphs.value(self._names[node])) for node in live), strict=True
        )
        for node, name, value in zip(live, inputs, values, strict=True):
            self._names[node] = self._graphs.declare(f"wanted_{name}", value.dtype, *value.shape)
        self._graphs.leave_to_driver(Exchange(kind="select", inputs=inputs, outputs=tuple(map(self._names.get, live))))

    def _hidden(self, name: str) -> str:
        return self._graphs.declare(name, self._dtype, self._config.hidden)

    def _like(self, source: str, name: str) -> str:
        value = self._graphs.value(source)
        return self._graphs.declare(name, value.dtype, *value.shape)

    def _parameter(self, name: str, dtype: str | None = None) -> str:
        return self._graphs.stored(dtype or self._dtype, self._shards.of(name, self._group.rank))

    def _sum_over_ranks(self, partial: str) -> None:
        self._graphs.leave_to_driver(Exchange(kind="sum", inputs=(self._hidden(partial),), outputs=()))

    def _lookup(self, ids: str, layer: VocabParallelEmbedding) -> str:
        graphs, table = self._graphs, self._parameter(f"{layer.name}.weight")
        if not layer.split:
            return self._hidden(graphs.op("Gather", table, ids))
        first, last = (graphs.constant("int32", [edge]) for edge in (layer.ids[0], layer.ids[-1]))
        nearest = graphs.op("Min", graphs.op("Max", ids, first), last)
        mine = graphs.op("Unsqueeze", graphs.op("Equal", ids, nearest), graphs.constant("int64", [1]))
        rows = graphs.op("Gather", table, graphs.op("Sub", nearest, first))
        partial = graphs.op("Where", mine, rows, graphs.constant(self._dtype, 0.0))
        self._sum_over_ranks(partial)
        return partial

    def _norm(self, hidden: str, layer: Norm) -> str:
        graphs, value = self._graphs, self._graphs.value(hidden)
        exact, weight = graphs.cast(hidden, value.dtype, "fp32"), self._parameter(f"{layer.name}.weight", "fp32")
        if layer.centred:
            bias = self._parameter(f"{layer.name}.bias", "fp32")
            normed = graphs.op("LayerNormalization", exact, weight, bias, epsilon=layer.eps)
        else:
            power = graphs.op(
                "ReduceMean", graphs.op("Mul", exact, exact), graphs.constant("int64", [len(value.shape)])
            )
            size = graphs.op("Sqrt", graphs.op("Add", power, graphs.constant("fp32", layer.eps)))
            normed = graphs.op("Mul", graphs.op("Div", exact, size), weight)
        return self._like(hidden, graphs.cast(normed, "fp32", value.dtype))

    def _linear(self, inputs: str, layer: Linear) -> str:
        graphs, name = self._graphs, f"{layer.name}.weight"
        if name in self._quantized:
            inputs, weight = self._dequantized(inputs, self._quantized[name])
        else:
            weight = self._parameter(name)
        dtype = (
            "fp32" if isinstance(layer, LMHead) else self._dtype
        )  # Pythia's logits lie near 820: steps of 4 in bf16.
        output = graphs.op("Gemm", *(graphs.cast(factor, self._dtype, dtype) for factor in (inputs, weight)), transB=1)
        if isinstance(layer, RowParallelLinear) and self._group.size > 1:
            self._sum_over_ranks(output)
        if layer.bias is not None:
            output = graphs.op("Add", output, graphs.cast(self._parameter(f"{layer.name}.bias"), self._dtype, dtype))
        return graphs.declare(output, dtype, len(layer.weight))

    def _dequantized(self, inputs: str, matrix: QuantizedMatrix) -> tuple[str, str]:
        """The inputs, widened as the matrix is to whole groups, and the matrix."""
        graphs, shard = self._graphs, matrix.shard
        if extra := shard.width - shard.inputs:
            inputs = graphs.op("Pad", inputs, graphs.constant("int64", [0, shard.lead, 0, extra - shard.lead]))
        values, scales = graphs.stored(shard.kind, [matrix.values]), graphs.stored(self._dtype, [matrix.scales])
        grouping = {"axis": 1, "block_size": INT4_GROUP} if shard.kind == "int4" else {"axis": 0}
        return inputs, graphs.op("DequantizeLinear", values, scales, **grouping)

    def _activation(self, inputs: str, layer: Activation) -> str:
        graphs, value = self._graphs, self._graphs.value(inputs)
        exact, width = graphs.cast(inputs, value.dtype, "fp32"), value.shape[-1] // (1 + layer.gated)
        gate, *up = graphs.split(exact, [width, width]) if layer.gated else [exact]
        match layer.kind:
            case "gelu" | "gelu_tanh":
                output = graphs.op("Gelu", gate, approximate="none" if layer.kind == "gelu" else "tanh")
            case "relu":
                output = graphs.op("Relu", gate)
            case "silu":
                output = graphs.op("Mul", gate, graphs.op("Sigmoid", gate))
        if up:
            output = graphs.op("Mul", output, *up)
        return graphs.declare(graphs.cast(output, "fp32", value.dtype), value.dtype, *value.shape[:-1], width)

    def _split_qkv(self, qkv: str, layer: SplitQKV) -> list[str]:
        graphs, size, names = self._graphs, layer.head_size, []
        for count, flat in zip(layer.heads, graphs.split(qkv, [count * size for count in layer.heads]), strict=True):
            heads = graphs.op("Reshape", flat, graphs.constant("int64", [-1, count, size]))
            names.append(graphs.declare(heads, self._dtype, count, size))
        return names

    def _attention(self, inputs: list[str], layer: CoreAttention) -> str:
        spec = layer.spec
        output = self._graphs.declare(f"attention_{spec.layer}", self._dtype, spec.heads * spec.head_size)
        self._graphs.leave_to_driver(Attend(inputs=tuple(inputs), outputs=(output,), layer=spec.layer))
        return output

    def _rope(self, heads: str) -> str:
        graphs = self._graphs
        pairs = graphs.value("cos").shape[-1]
        sizes = [size for size in (pairs, pairs, self._config.head_size - 2 * pairs) if size]
        first, second, *unturned = graphs.split(graphs.cast(heads, self._dtype, "fp32"), sizes)
        turned = (
            graphs.op("Sub", graphs.op("Mul", first, "cos"), graphs.op("Mul", second, "sin")),
            graphs.op("Add", graphs.op("Mul", second, "cos"), graphs.op("Mul", first, "sin")),
        )
        return self._like(heads, graphs.cast(graphs.op("Concat", *turned, *unturned, axis=-1), "fp32", self._dtype))
