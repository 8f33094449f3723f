"""Turns the graph of one rank's layers into ONNX operators, with the driver's steps between them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from pathlib import Path

from torch import fx

from mtnlg.model.attention import rope_frequencies
from mtnlg.model.linear import Linear, RowParallelLinear, VocabParallelEmbedding
from mtnlg.model.trace import LayerGraph, source_of
from mtnlg.model.transformer import Activation, Attention, Model, Norm
from mtnlg.onnx.manifest import INPUTS, POSITIONS, SEGMENTS, Attend, Exchange, Precision, Program
from mtnlg.onnx.weights import QuantizedMatrix, Shards
from mtnlg.parallel.sharding import HEAD_OUTPUT
from mtnlg.weights.quantization import INT4_GROUP
from mtnlg_convert.onnx.graph_builder import GraphBuilder


class Lowering:
    """Norms, activations, rotary positions and logits are computed in fp32, and the rest in `dtype`."""

    def __init__(
        self, model: Model, dtype: Precision, shards: Shards, quantized: Mapping[str, QuantizedMatrix]
    ) -> None:
        self._model, self._dtype, self._shards, self._quantized = model, dtype, shards, quantized
        self._config, self._group = model.model_ctx.config, model.model_ctx.group
        self._layers, self._graphs = LayerGraph(model), GraphBuilder()
        self._names: dict[fx.Node, str] = {}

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
            if node.op not in ("placeholder", "output"):
                if stage.last and node not in self._layers.needs_all_rows:
                    self._select_rows()
                self._names[node] = self._lower(node)
        result = self._names[source_of(output)]
        if stage.last:
            value = graphs.value(result)
            result = graphs.declare(graphs.cast(result, value.dtype, "fp32"), "fp32", *value.shape)
        return graphs.write(folder, stem, result)

    def _lower(self, node: fx.Node) -> str:
        if node.target is getattr and node.args[1] == "positions":
            return POSITIONS
        if node.target is getattr and node.args[1] == "segments":
            return self._graphs.declare(SEGMENTS, "int32")
        layer, source = self._layers.layer(node), self._names[source_of(node)]
        if isinstance(layer, VocabParallelEmbedding):
            return self._lookup(source, layer)
        if isinstance(layer, Norm):
            return self._norm(source, layer)
        if isinstance(layer, Linear):
            return self._linear(source, layer)
        if isinstance(layer, Activation):
            return self._activation(source, layer)
        if isinstance(layer, Attention):
            return self._attention(source, layer)
        if node.target is operator.add:
            return self._hidden(self._graphs.op("Add", *(self._names[term] for term in node.all_input_nodes)))
        if node.target is operator.getitem and node.args[1] is self._layers.nodes[2]:
            return source  # The rows were selected after the last attention.
        raise NotImplementedError(f"There are no ONNX operators for {node.format_node()}.")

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
        graphs = self._graphs
        exact, weight = graphs.cast(hidden, self._dtype, "fp32"), self._parameter(f"{layer.name}.weight", "fp32")
        if layer.centred:
            bias = self._parameter(f"{layer.name}.bias", "fp32")
            normed = graphs.op("LayerNormalization", exact, weight, bias, epsilon=layer.eps)
        else:
            power = graphs.op("ReduceMean", graphs.op("Mul", exact, exact), graphs.constant("int64", [1]))
            size = graphs.op("Sqrt", graphs.op("Add", power, graphs.constant("fp32", layer.eps)))
            normed = graphs.op("Mul", graphs.op("Div", exact, size), weight)
        return self._hidden(graphs.cast(normed, "fp32", self._dtype))

    def _linear(self, inputs: str, layer: Linear) -> str:
        graphs, name = self._graphs, f"{layer.name}.weight"
        if name in self._quantized:
            inputs, weight = self._dequantized(inputs, self._quantized[name])
        else:
            weight = self._parameter(name)
        if name == HEAD_OUTPUT:  # Pythia's logits lie near 820, where bf16 has steps of 4.
            exact = (graphs.cast(factor, self._dtype, "fp32") for factor in (inputs, weight))
            return graphs.declare(graphs.op("Gemm", *exact, transB=1), "fp32", len(layer.weight))
        output = graphs.op("Gemm", inputs, weight, transB=1)
        if isinstance(layer, RowParallelLinear) and self._group.size > 1:
            self._sum_over_ranks(output)
        if layer.bias is not None:
            output = graphs.op("Add", output, self._parameter(f"{layer.name}.bias"))
        return graphs.declare(output, self._dtype, len(layer.weight))

    def _dequantized(self, inputs: str, matrix: QuantizedMatrix) -> tuple[str, str]:
        """The inputs, widened as the matrix is to whole groups, and the matrix."""
        graphs, shard = self._graphs, matrix.shard
        if extra := shard.width - shard.inputs:
            inputs = graphs.op("Pad", inputs, graphs.constant("int64", [0, shard.lead, 0, extra - shard.lead]))
        values, scales = graphs.stored(shard.kind, [matrix.values]), graphs.stored(self._dtype, [matrix.scales])
        grouping = {"axis": 1, "block_size": INT4_GROUP} if shard.kind == "int4" else {"axis": 0}
        return inputs, graphs.op("DequantizeLinear", values, scales, **grouping)

    def _activation(self, inputs: str, layer: Activation) -> str:
        graphs = self._graphs
        width = graphs.value(inputs).shape[0] // (1 + layer.gated)
        exact = graphs.cast(inputs, self._dtype, "fp32")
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
        return graphs.declare(graphs.cast(output, "fp32", self._dtype), self._dtype, width)

    def _attention(self, qkv: str, layer: Attention) -> str:
        graphs, spec = self._graphs, layer.spec
        counts = (spec.heads, spec.kv_heads, spec.kv_heads)
        parts = []
        for index, flat in enumerate(graphs.split(qkv, [count * spec.head_size for count in counts])):
            heads = graphs.op("Reshape", flat, graphs.constant("int64", [-1, counts[index], spec.head_size]))
            if self._config.positions == "rotary" and index < 2:
                heads = self._rotated(heads)
            parts.append(graphs.declare(heads, self._dtype, counts[index], spec.head_size))
        mixed = graphs.declare(f"attention_{spec.layer}", self._dtype, spec.heads * spec.head_size)
        graphs.leave_to_driver(Attend(inputs=tuple(parts), outputs=(mixed,), layer=spec.layer))
        return mixed

    def _rotated(self, heads: str) -> str:
        graphs = self._graphs
        pairs = graphs.value("cos").shape[-1]
        sizes = [size for size in (pairs, pairs, self._config.head_size - 2 * pairs) if size]
        first, second, *unturned = graphs.split(graphs.cast(heads, self._dtype, "fp32"), sizes)
        turned = (
            graphs.op("Sub", graphs.op("Mul", first, "cos"), graphs.op("Mul", second, "sin")),
            graphs.op("Add", graphs.op("Mul", second, "cos"), graphs.op("Mul", first, "sin")),
        )
        return graphs.cast(graphs.op("Concat", *turned, *unturned, axis=-1), "fp32", self._dtype)
