"""How heads and layers are split over tensor and pipeline ranks. Every split may be uneven."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.parallel.regions import shifted


def split_range(count: int, parts: int, index: int) -> range:
    """Part `index` of `count` things in `parts` runs; the first runs take the remainder."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


@dataclass(frozen=True)
class HeadShard:
    """One tensor rank's attention heads."""

    query: range
    kv: range
    owns_kv: bool  # False on the later ranks that replicate a KV head.


def heads_of(config: ModelConfig, tp: int, rank: int) -> HeadShard:
    """Whole GQA groups while tp <= kv_heads. Beyond that, several ranks split a group and replicate its KV head."""
    group_size = config.heads // config.kv_heads
    if tp <= config.kv_heads:
        kv = split_range(config.kv_heads, tp, rank)
        return HeadShard(range(kv.start * group_size, kv.stop * group_size), kv, owns_kv=True)
    group = next(g for g in range(config.kv_heads) if rank in split_range(tp, config.kv_heads, g))
    ranks = split_range(tp, config.kv_heads, group)
    query = shifted(split_range(group_size, len(ranks), rank - ranks.start), group * group_size)
    return HeadShard(query, range(group, group + 1), owns_kv=rank == ranks.start)


@dataclass(frozen=True)
class Stage:
    """One pipeline stage's layers. The first stage also holds the embedding, and the last the head."""

    layers: range
    first: bool
    last: bool


def stage_of(config: ModelConfig, pp: int = 1, index: int = 0) -> Stage:
    return Stage(split_range(config.layers, pp, index), first=index == 0, last=index == pp - 1)


def layer_cost(config: ModelConfig) -> int:
    """Multiply-adds for one token in one layer, at the model's full context."""
    query, kv = config.heads * config.head_size, config.kv_heads * config.head_size
    ffn = config.experts_per_token * (config.expert_ffn or config.ffn) or config.ffn
    return config.hidden * (2 * query + 2 * kv + (2 + config.gated) * ffn) + config.context * query


@lru_cache(maxsize=256)
def balanced_stages(config: ModelConfig, pp: int = 1, interleave: int = 1) -> tuple[Stage, ...]:
    """Training's `pp` x `interleave` stages, in order, which leave the busiest rank the least work.

    Each has a layer, except that the last may hold the head alone.
    """
    count, per_layer = pp * interleave, layer_cost(config)
    sizes = [1] * (count - 1) + [0]
    head = config.vocab * config.hidden
    if config.is_encoder:  # Only about a seventh of the tokens are masked, and the other heads cost next to nothing.
        head = head // 7 * ("mask" in config.tasks)
    costs = [per_layer] * (count - 1) + [head]
    for _ in range(config.layers - count + 1):
        # Ties go to later ranks, which hold fewer activations at a time.
        rank = min(reversed(range(pp)), key=lambda rank: sum(costs[rank::pp]))
        index = min(range(rank, count, pp), key=costs.__getitem__)
        sizes[index] += 1
        costs[index] += per_layer
    bounds = pairwise(accumulate(sizes, initial=0))
    return tuple(Stage(range(*pair), first=index == 0, last=index == count - 1) for index, pair in enumerate(bounds))


def chunks_of(config: ModelConfig, pp: int, interleave: int, pp_rank: int) -> tuple[Stage, ...]:
    """The stages that one pipeline rank trains: every `pp`th."""
    return balanced_stages(config, pp, interleave)[pp_rank::pp]


@dataclass(frozen=True)
class ParallelLayout:
    """The sizes of tensor, pipeline and data parallelism."""

    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    def errors(self, config: ModelConfig) -> list[str]:
        """Every reason why `config` cannot be split this way."""
        found = [f"{name}={size} must be 1 or more" for name, size in vars(self).items() if size < 1]
        divided = {"heads": config.heads, "MLP columns": config.ffn, "tokens": config.vocab, "experts": config.experts}
        limit, what = min((count, what) for what, count in divided.items() if count)
        if self.tp > limit:
            found.append(f"tp={self.tp} is more than the model's {limit} {what}; use --tp {limit} or less")
        if self.pp > (layers := config.layers):
            found.append(f"pp={self.pp} is more than the model's {layers} layers; use --pp {layers} or less")
        return found

    def check(self, config: ModelConfig) -> None:
        if problems := self.errors(config):
            raise MtnlgError("; ".join(problems) + ".")
