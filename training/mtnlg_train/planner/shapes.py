"""How much of a model one rank holds, from the sharding table and the trainer's own stages."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import Stage, chunks_of, heads_of, split_range
from mtnlg.parallel.sharding import HEAD_OUTPUT, shard_of, sharding_table


@dataclass(frozen=True)
class Widths:
    """Of the tensor rank that holds the most."""

    heads: int
    query: int
    kv: int
    ffn: int
    up: int
    vocab: int
    # Parameters.
    embedding: int
    block: int
    head: int
    tied: int  # Those of the head that a rank with the embedding does not hold again.
    largest: int  # Of one tensor.


@cache
def widths_of(config: ModelConfig, tp: int) -> Widths:
    rank = max(range(tp), key=lambda rank: len(heads_of(config, tp, rank).query))
    one_block = config.model_copy(update={"layers": 1})
    sizes = {name: math.prod(shard_of(config, e, tp, rank).shape) for name, e in sharding_table(one_block).items()}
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
        block=parts["blocks"],
        head=parts["head"],
        tied=sizes.get(HEAD_OUTPUT, 0) * config.tied_head,
        largest=max(sizes.values()),
    )


@dataclass(frozen=True)
class Holding:
    """One pipeline rank's layers."""

    chunks: tuple[int, ...]  # The blocks in each.
    first: bool
    last: bool

    @classmethod
    def of(cls, stages: tuple[Stage, ...]) -> Holding:
        return cls(tuple(len(stage.layers) for stage in stages), stages[0].first, stages[-1].last)

    @property
    def blocks(self) -> int:
        return sum(self.chunks)

    def parameters(self, widths: Widths) -> int:
        ends = self.first * widths.embedding + self.last * (widths.head - self.first * widths.tied)
        return self.blocks * widths.block + ends


@cache
def holdings(config: ModelConfig, pp: int, interleave: int) -> tuple[Holding, ...]:
    return tuple(Holding.of(chunks_of(config, pp, interleave, rank)) for rank in range(pp))
