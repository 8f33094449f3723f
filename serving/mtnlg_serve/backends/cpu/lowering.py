"""Lowers the model's graph to kernel calls, fusing each norm, activation and residual add into a matmul."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from mtnlg.model.linear import Linear, RowParallelLinear, VocabParallelEmbedding
from mtnlg.model.rope import RopeSpec, rope_frequencies
from mtnlg.model.support import CPU
from mtnlg.model.trace import ModelGraph, module_of, only_user, op_of, source_of
from mtnlg.model.transformer import CoreAttention, Model
from mtnlg.parallel.sharding import sharding_table
from mtnlg.weights.base import Weights
from mtnlg_serve.backends.cpu import structs
from mtnlg_serve.backends.cpu.cache import Cache
from mtnlg_serve.backends.cpu.memory import Arena
from mtnlg_serve.backends.cpu.native import Kernels, Program
from mtnlg_serve.backends.cpu.packing import Packed, Packer
from mtnlg_serve.backends.cpu.patterns import require_known_patterns
from mtnlg_serve.backends.cpu.shm_all_reduce import SharedMemoryGroup
from mtnlg_serve.backends.cpu.structs import Encoded, Format, Rows, round_up

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Formats:
    floating: Format
    layers: Format  # Of the transformer layers' matrices.

    @property
    def head(self) -> Format:
        return min(self.layers, Format.INT8)  # At 4 bits, the head costs more quality than it saves time.


def _residual_add_after(node: fx.Node) -> fx.Node | None:
    """The operation that adds `node` to the residual stream."""
    user = only_user(node)
    return user if user and op_of(user) == "add" and node is user.all_input_nodes[1] else None


class Lowering:
    """`program` leaves the selected rows' logits, or an encoder's final states, in `output`.

    Before the last stage it leaves all rows' hidden states, and after the first it starts from those in `input`.
    It works on memory that lives as long as this does.
    """

    def __init__(
        self, model: Model, weights: Weights, formats: Formats, kernels: Kernels, cache: Cache | None, step_tokens: int
    ) -> None:
        self._model, self._formats, self._kernels, self._cache = model, formats, kernels, cache
        self._config, self._group, self._step_tokens = model.model_ctx.config, model.model_ctx.group, step_tokens
        self._graph = ModelGraph(model, CPU)
        require_known_patterns(self._graph.nodes)
        self._weight_memory, self._memory = Arena(), Arena()
        self._sparse_memory = Arena(huge_pages=False)  # For buffers of which a step uses only a few rows.
        self._packer = Packer(weights, self._group, kernels, self._weight_memory)
        self._memo: dict[Hashable, Any] = {}
        self._results: dict[fx.Node, Rows] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._producers: dict[fx.Node, structs.Linear] = {}
        self._lowered_early: set[fx.Node] = set()
        self._calls: list[tuple[str, ctypes.Structure]] = []
        if not model.stage.first:
            rows = self._results[self._graph.nodes[0]] = self._buffer("hidden", self._config.hidden)
            self.input = self._tensors[rows.values]
        for node in self._graph.nodes:
            self._lower(node)
        self.output_rows = self._results[source_of(self._graph.nodes[-1])]
        self.output = self._tensors[self.output_rows.values]
        matmuls = [arguments for name, arguments in self._calls if name == "linear"]
        for matmul, following in zip(matmuls, matmuls[1:] + matmuls[:1], strict=True):
            matmul.following = ctypes.addressof(following)
        self.program = Program(kernels, self._calls)
        del self._packer  # It holds the model's files open.

    def _lower(self, node: fx.Node) -> None:
        """The other operations of patterns.py are fused into one of these."""
        if node in self._lowered_early:
            return
        match op_of(node):
            case "embedding":
                self._lookup(node, module_of(node))
            case "column_linear" | "row_linear" | "lm_head":
                self._linear(node, module_of(node))
            case "attention":
                self._attention(node, module_of(node))
            case "norm" if not self._matmuls_of(node):
                self._last_norm(node)
            case "select_rows":
                self._results[node] = self._read(source_of(node), node)

    def _matmuls_of(self, node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if isinstance(module_of(user), Linear)]

    def _once(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        if key not in self._memo:
            self._memo[key] = make()
        value: _Value = self._memo[key]
        return value

    def _buffer(self, role: str, width: int, sparse: bool = False) -> Rows:
        """Layers share a buffer for each role, since each has finished with it before the next begins."""
        memory = self._sparse_memory if sparse else self._memory
        rows, tensor = self._once((role, width), lambda: memory.rows(self._step_tokens, width))
        self._tensors[rows.values] = tensor
        return rows

    def _scratch(self, role: str, size: int) -> structs.Scratch:
        return self._once((role, size), lambda: self._memory.scratch(self._kernels.threads, size))

    def _selected(self, node: fx.Node) -> bool:
        return self._model.stage.last and node not in self._graph.needs_all_rows

    def _read(self, source: fx.Node, user: fx.Node) -> Rows:
        rows = self._results[source]
        if self._selected(source) or not self._selected(user):
            return rows

        def select() -> Rows:
            selected = self._buffer(f"selected {source}", rows.width, sparse=True)
            self._calls.append(("select_rows", structs.Select(rows, selected)))
            return selected

        return self._once(source, select)

    def _destination(self, node: fx.Node, role: str, width: int) -> tuple[Rows, bool]:
        """Where `node` goes, and whether it is added to what is there: a residual add happens in place."""
        if user := _residual_add_after(node):
            self._results[user] = self._read(source_of(user), user)
            return self._results[user], True
        self._results[node] = self._buffer(role, width, sparse=self._selected(node))
        return self._results[node], False

    def _matrix(self, name: str, kind: Format, gated: bool = False) -> Packed:
        stored = sharding_table(self._config)[name].tied_to or name
        return self._once(stored, lambda: self._packer.matrix(stored, kind, gated))

    def _all_reduce(self, output: Rows, bias: int, accumulate: bool, selected: bool) -> Rows:
        """Appends an all-reduce, and returns where the call before it must write this rank's partial sum."""
        assert isinstance(self._group, SharedMemoryGroup)
        partial, reduce = self._group.next_all_reduce(output, bias, accumulate, selected)
        self._calls += [("all_reduce_wait", reduce), ("all_reduce_sum", reduce)]
        return partial

    def _zeros(self, length: int) -> int:
        return self._once(("zeros", length), lambda: self._memory.floats(round_up(length)).data_ptr())

    def _lookup(self, node: fx.Node, layer: VocabParallelEmbedding) -> None:
        source, name, width = source_of(node), f"{layer.name}.weight", self._config.hidden
        key = str(op_of(source))
        if key == "ids" and not self._config.is_encoder:
            matrix = self._matrix(name, self._formats.head).matrix
        else:
            matrix = self._packer.table(name, layer.ids, self._formats.floating)
        output, accumulate = self._destination(node, layer.name, width)
        lookup = structs.Lookup(matrix, layer.ids.start, len(layer.ids), structs.LOOKUP_KEYS[key])
        self._calls.append(("lookup", lookup))
        if layer.split:
            lookup.output = self._all_reduce(output, self._zeros(width), accumulate, selected=False)
        else:
            lookup.output, lookup.accumulate = output, accumulate

    def _read_before_add(self, add: fx.Node) -> None:
        """A residual add overwrites the residual stream, so an MLP parallel to attention must read that first."""
        for reader in source_of(add).users:
            for matmul in self._matmuls_of(reader) if reader > add else []:
                self._lower(matmul)
                self._lowered_early.add(matmul)

    def _linear(self, node: fx.Node, layer: Linear) -> None:
        if add := _residual_add_after(node):
            self._read_before_add(add)
        name, role, user = f"{layer.name}.weight", layer.name.rpartition(".")[2], only_user(node)
        activation = module_of(user) if user and op_of(user) == "activation" else None
        gated = bool(activation and activation.gated)
        kind = self._formats.layers if sharding_table(self._config)[name].quantized else self._formats.floating
        packed = self._matrix(name, self._formats.head if op_of(node) == "lm_head" else kind, gated)
        bias = self._packer.vector(f"{layer.name}.bias", packed.outputs, gated).data_ptr()
        matmul = structs.Linear(
            matrix=packed.matrix,
            bias=bias,
            output_strips=round_up(packed.outputs) // structs.STRIP,
            gated=gated,
            activation=structs.ACTIVATIONS[activation.kind if activation else None],
            selected=self._selected(node),
            input=self._encode(node, packed),
            work=self._scratch("linear", self._kernels.library.linear_scratch_bytes()),
        )
        result = user if user and activation else node
        output, accumulate = self._destination(result, role, packed.outputs)
        self._calls.append(("linear", matmul))
        if isinstance(layer, RowParallelLinear) and self._group.size > 1:
            matmul.bias = self._zeros(packed.outputs)
            matmul.output = self._all_reduce(output, bias, accumulate, self._selected(node))
        else:
            matmul.output, matmul.accumulate = output, accumulate
            self._producers[result] = matmul

    def _encode(self, node: fx.Node, packed: Packed) -> Encoded:
        """Arranges for the input of matmul `node` to be encoded: by the matmul before it, where that can."""
        kind, source = Format(packed.matrix.format), source_of(node)
        panels = -(-packed.matrix.inputs * self._kernels.input_bits(kind) // structs.PANEL_INPUT_BITS)
        size = (panels * self._step_tokens + structs.SPARE_PANELS) * structs.PANEL_BYTES
        producer = self._producers.get(source) if only_user(source) and not packed.lead else None
        if producer and producer.matrix.format != kind:
            producer = None
        # Inputs reuse one buffer, but a matmul that encodes needs a second to write to.
        memory = self._once(("encoded", size, bool(producer)), lambda: self._memory.bytes(size))
        shifts = self._memory.floats(self._step_tokens).data_ptr() if packed.matrix.centres else None
        encoded = Encoded(memory.data_ptr(), kind, shifts)
        if producer:
            producer.encoded_output = encoded
            return encoded
        prepare = structs.Prepare(selected=self._selected(node), lead=packed.lead, matrix=packed.matrix, output=encoded)
        if op_of(source) == "norm":
            self._add_norm(prepare, source, in_place=not only_user(source))
        else:
            prepare.input = self._read(source, node)
        if packed.lead:
            prepare.shifted = self._scratch("shifted", structs.ENCODED_ROWS * 4 * packed.matrix.inputs)
        self._calls.append(("prepare", prepare))
        return encoded

    def _add_norm(self, prepare: structs.Prepare, node: fx.Node, in_place: bool) -> None:
        """`in_place` keeps the result, as where a post-norm model's residual starts from it."""
        norm, width = module_of(node), self._config.hidden
        prepare.weight = self._packer.vector(f"{norm.name}.weight", width).data_ptr()
        prepare.bias = self._packer.vector(f"{norm.name}.bias", width).data_ptr()
        prepare.centred, prepare.epsilon, prepare.in_place = norm.spec.centred, norm.spec.eps, in_place
        prepare.input = rows = self._read(source_of(node), node)
        if in_place:
            self._results[node] = rows

    def _last_norm(self, node: fx.Node) -> None:
        prepare = structs.Prepare(
            selected=self._selected(node), matrix=structs.Matrix(inputs=round_up(self._config.hidden))
        )
        self._add_norm(prepare, node, in_place=True)
        self._calls.append(("prepare", prepare))

    def _rope_table(self) -> Rows:
        frequencies = self._memory.padded_copy(rope_frequencies(RopeSpec.of(self._config, 0)))
        cos_sin = self._buffer("cos_sin", self._config.rotary_size or self._config.head_size)
        self._calls.append(("compute_rope_table", structs.RopeTable(frequencies.data_ptr(), cos_sin)))
        return cos_sin

    def _attention(self, node: fx.Node, layer: CoreAttention) -> None:
        """Fused with the split of Q, K and V and with RoPE, which the kernels apply as they read each head."""
        query, _, value, _ = node.all_input_nodes
        spec, context = layer.spec, self._config.context
        self._results[node] = self._buffer("attention", spec.heads * spec.head_size)
        attention = structs.Attention(
            qkv=self._results[source_of(source_of(value))],
            output=self._results[node],
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            scale=spec.scale,
            window=min(spec.window or context, context),
            selected=all(map(self._selected, node.users)),
            cos_sin=self._once("cos_sin", self._rope_table) if op_of(query) == "rope_query" else Rows(),
        )
        if cache := self._cache:
            attention.format, attention.block_stride = cache.format, cache.block_stride
            attention.cache = cache.layer_address(spec.layer)
            scratch_bytes = self._kernels.library.attention_scratch_bytes(spec.head_size)
            self._calls += [("write_cache", attention), ("attend", attention)]
        else:
            attention.format = self._formats.layers
            scratch_bytes = self._kernels.library.bidirectional_scratch_bytes(spec.head_size, context)
            self._calls.append(("attend_bidirectionally", attention))
        attention.scratch = self._scratch("attention", scratch_bytes)
