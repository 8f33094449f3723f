"""The shapes on one rank, from the sharding table and the trainer's own pipeline stages."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import Stage, chunks_of, heads_of, split_range
from mtnlg.parallel.sharding import HEAD_OUTPUT, shard_of, sharding_table
from mtnlg_train.config.recipe import Recipe


@dataclass(frozen=True)
class Widths:
    """The sizes of the largest tensor-parallel shard."""

    heads: int
    query: int
    kv: int
    ffn: int
    up: int
    vocab: int
    # Parameter counts.
    embedding: int
    layer: int
    head: int
    tied: int  # The head's parameters that are tied to the embedding.
    largest: int  # Of one tensor.

    def matmuls(self, hidden: int) -> list[tuple[int, int]]:
        """The input and output features of a layer's matmuls: QKV, attention output, MLP up and MLP down."""
        return [(hidden, self.query + 2 * self.kv), (self.query, hidden), (hidden, self.up), (self.ffn, hidden)]


@cache
def widths_of(config: ModelConfig, tp: int) -> Widths:
    rank = max(range(tp), key=lambda rank: len(heads_of(config, tp, rank).query))
    one_layer = config.model_copy(update={"layers": 1})
    sizes = {name: math.prod(shard_of(config, e, tp, rank).shape) for name, e in sharding_table(one_layer).items()}
    parts: Counter[str] = Counter()
    for name, size in sizes.items():
        parts[name.partition(".")[0]] += size
    heads, ffn = heads_of(config, tp, rank), len(split_range(config.ffn, tp, rank))
    return Widths(
        heads=len(heads.query),
        query=len(heads.query) * config.head_size,
        kv=len(heads.kv) * config.head_size,
        ffn=ffn,
        up=ffn * (1 + config.gated),
        vocab=len(split_range(config.vocab, tp, rank)),
        embedding=parts["embedding"],
        layer=parts["blocks"],
        head=parts["head"],
        tied=sizes.get(HEAD_OUTPUT, 0) * config.tied_head,
        largest=max(sizes.values()),
    )


@dataclass(frozen=True)
class RankLayers:
    """One pipeline rank's layers."""

    chunks: tuple[int, ...]  # The number of layers in each model chunk.
    first: bool
    last: bool

    @classmethod
    def of(cls, stages: tuple[Stage, ...]) -> RankLayers:
        return cls(tuple(len(stage.layers) for stage in stages), stages[0].first, stages[-1].last)

    @property
    def layers(self) -> int:
        return sum(self.chunks)

    def parameters(self, widths: Widths) -> int:
        ends = self.first * widths.embedding + self.last * (widths.head - self.first * widths.tied)
        return self.layers * widths.layer + ends


@cache
def layers_by_rank(config: ModelConfig, pp: int, interleave: int) -> tuple[RankLayers, ...]:
    return tuple(RankLayers.of(chunks_of(config, pp, interleave, rank)) for rank in range(pp))


class MicroBatchShape:
    """What the memory and the time of one micro-batch both depend on."""

    def __init__(self, config: ModelConfig, recipe: Recipe) -> None:
        self.config, self.recipe, self.widths = config, recipe, widths_of(config, recipe.tp)
        self.context = recipe.context or config.context
        self.tokens = recipe.micro_batch * self.context
        self.element = 4 if recipe.precision == "fp32" else 2  # Bytes.
        self.sequence_shards = recipe.tp if recipe.sequence_parallel else 1
