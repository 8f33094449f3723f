"""The shapes on one rank, from the sharding table and the trainer's own pipeline stages."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import Stage, chunks_of, heads_of, split_range
from mtnlg.parallel.sharding import HEAD_OUTPUT, has_attention_norm, shard_of, sharding_table
from mtnlg_train.config.recipe import Recipe


class LayerKind(NamedTuple):
    """All that the layers of one model can differ in, as far as their costs go."""

    has_experts: bool
    window: int | None
    has_attention_norm: bool


@cache
def layer_kinds(config: ModelConfig) -> tuple[LayerKind, ...]:
    return tuple(
        LayerKind(config.has_experts(layer), config.attention_window(layer), has_attention_norm(config, layer))
        for layer in range(config.layers)
    )


class Matmul(NamedTuple):
    inputs: int
    outputs: int
    copies: int = 1  # Of the matrix: one for each of the rank's experts.
    share: float = 1.0  # The part of the tokens that each copy sees, if the load is even.


@dataclass(frozen=True)
class LayerWidths:
    parameters: int
    matmuls: tuple[Matmul, ...]  # QKV, attention output, any router, MLP up and MLP down.
    routes: float  # How many of this rank's experts a token goes to; 0 without experts.
    # For each token, over all of those experts.
    ffn: float
    up: float


@dataclass(frozen=True)
class Widths:
    """The sizes of the largest tensor-parallel shard."""

    heads: int
    query: int
    kv: int
    vocab: int
    layers: Mapping[LayerKind, LayerWidths]
    # Parameter counts.
    embedding: int
    head: int
    tied: int  # The head's parameters that are tied to the embedding.
    largest: int  # Of one tensor.


@cache
def widths_of(config: ModelConfig, tp: int) -> Widths:
    # The first rank has the most of everything but, where KV heads are replicated, of query heads.
    rank = max(range(tp), key=lambda rank: len(heads_of(config, tp, rank).query))
    examples = {kind: layer for layer, kind in enumerate(layer_kinds(config))}
    wanted = ("embedding.", "head.", *(f"blocks.{layer}." for layer in examples.values()))
    specs = [spec for name, spec in sharding_table(config).items() if name.startswith(wanted)]
    by_rank = [{spec.name: math.prod(shard_of(config, spec, tp, each).shape) for spec in specs} for each in {0, rank}]

    def parameters(prefix: str) -> int:
        return max(sum(size for name, size in sizes.items() if name.startswith(prefix)) for sizes in by_rank)

    heads, hidden = heads_of(config, tp, rank), config.hidden
    query, kv = len(heads.query) * config.head_size, len(heads.kv) * config.head_size

    def layer_widths(layer: int) -> LayerWidths:
        matmuls = [Matmul(hidden, query + 2 * kv), Matmul(query, hidden)]
        ffn, copies, share = len(split_range(config.ffn, tp, 0)), 1, 1.0
        if config.has_experts(layer):
            ffn, copies = config.expert_width, len(split_range(config.experts, tp, 0))
            share = config.experts_per_token / config.experts
            matmuls.append(Matmul(hidden, config.experts))
        up, rows = ffn * (1 + config.gated), copies * share
        matmuls += [Matmul(hidden, up, copies, share), Matmul(ffn, hidden, copies, share)]
        routes = rows * config.has_experts(layer)
        return LayerWidths(parameters(f"blocks.{layer}."), tuple(matmuls), routes, rows * ffn, rows * up)

    return Widths(
        heads=len(heads.query),
        query=query,
        kv=kv,
        vocab=len(split_range(config.vocab, tp, 0)),
        layers={kind: layer_widths(layer) for kind, layer in examples.items()},
        embedding=parameters("embedding."),
        head=parameters("head."),
        tied=parameters(HEAD_OUTPUT) * config.tied_head,
        largest=max(max(sizes.values()) for sizes in by_rank),
    )


@dataclass(frozen=True)
class RankLayers:
    """One pipeline rank's layers."""

    chunks: tuple[tuple[tuple[LayerKind, int], ...], ...]  # In each model chunk, how many there are of each kind.
    first: bool
    last: bool

    @classmethod
    def of(cls, config: ModelConfig, stages: tuple[Stage, ...]) -> RankLayers:
        counts = (Counter(layer_kinds(config)[stage.layers.start : stage.layers.stop]) for stage in stages)
        return cls(tuple(tuple(count.items()) for count in counts), stages[0].first, stages[-1].last)

    @property
    def layers(self) -> int:
        return sum(count for chunk in self.chunks for _, count in chunk)

    def by_chunk(self, costs: Mapping[LayerKind, float]) -> list[float]:
        return [sum(costs[kind] * count for kind, count in chunk) for chunk in self.chunks]

    def parameters(self, widths: Widths) -> int:
        ends = self.first * widths.embedding + self.last * (widths.head - self.first * widths.tied)
        return ends + sum(widths.layers[kind].parameters * count for chunk in self.chunks for kind, count in chunk)


@cache
def layers_by_rank(config: ModelConfig, pp: int, interleave: int) -> tuple[RankLayers, ...]:
    return tuple(RankLayers.of(config, chunks_of(config, pp, interleave, rank)) for rank in range(pp))


class MicroBatchShape:
    """What the memory and the time of one micro-batch both depend on."""

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        self.config, self.recipe, self.widths = config, recipe, widths_of(config, recipe.tp)
        self.context = recipe.context or config.context
        self.tokens = recipe.micro_batch * self.context
        self.element = 4 if recipe.precision == "fp32" else 2  # Bytes.
        self.sequence_shards = recipe.tp if recipe.sequence_parallel else 1
        # A layer's norms over the residual stream.
        self.norms = 2 * (config.input_norms + config.output_norms)
