"""Keeps copies bit-equal: norms and biases across tensor ranks, repeated KV heads, and a tied head across stages."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import xxhash

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.model.linear import ModelContext
from mtnlg.parallel import regions
from mtnlg.parallel.groups import DistributedGroup, Reduction
from mtnlg.parallel.sharding import HEAD_OUTPUT, TOKEN_EMBEDDING, ParamSpec, sharding_table
from mtnlg_train.parallel.flat_partition import Partition
from mtnlg_train.parallel.process_groups import ProcessGroups


def copied_rows(config: ModelConfig, entry: ParamSpec, tp: int) -> range:
    """The rows of `entry` that more than one tensor rank may hold."""
    if tp > 1 and entry.axis is None:
        return range(entry.shape[0])
    if tp > config.kv_heads and entry.segments[-1].by == "kv":
        return range(entry.segments[0].size, entry.shape[0])
    return range(0)


def tied_across_stages(config: ModelConfig, name: str, pp: int) -> bool:
    tied = config.tied_head and HEAD_OUTPUT in sharding_table(config)
    return pp > 1 and tied and name in (TOKEN_EMBEDDING, HEAD_OUTPUT)


@dataclass(frozen=True)
class _Exchange:
    group: DistributedGroup
    reduction: Reduction
    size: int
    places: list[tuple[slice, int]]  # A run of the flat gradient, and its offset in the exchanged buffer.


class ReplicatedGrads:
    """Gives all copies the same gradient bits, after the sum over data ranks.

    Of a `partial` parameter, each tensor rank has seen only some tokens, so the copies' gradients add up. The other
    copies' are equal but for rounding: with three or more data ranks, the order of their sum depends on an element's
    place in the flat buffer. Each then takes the largest of the results.
    """

    def __init__(
        self,
        model_ctx: ModelContext,
        names: Iterable[str],
        partial: Sequence[str],
        partition: Partition,
        groups: ProcessGroups,
    ) -> None:
        config, layout, table = model_ctx.config, groups.layout, sharding_table(model_ctx.config)
        self._device = groups.device
        self._exchanges: list[_Exchange] = []
        if layout.tp > 1:
            stage = DistributedGroup(groups.group_of(groups.ranks.flatten(1)))
            levelled = [name for name in names if name not in partial and layout.dp > 2]
            reductions: dict[Reduction, Sequence[str]] = {"sum": partial, "max": levelled}
            for reduction, chosen in reductions.items():
                size, origins = 0, {}
                for name in chosen:
                    rows, row = copied_rows(config, table[name], layout.tp), math.prod(table[name].shape[1:])
                    origins[name] = (rows, row, size)
                    size += len(rows) * row
                places = []
                for span in partition.spans():
                    rows, row, origin = origins.get(span.name, (range(0), 0, 0))
                    if (first_row := span.piece.region[0].start) in rows:
                        places.append((span.flat, origin + (first_row - rows.start) * row + span.first))
                if size:
                    self._exchanges.append(_Exchange(stage, reduction, size, places))
        if (
            layout.dp > 2
            and tied_across_stages(config, HEAD_OUTPUT, layout.pp)
            and (ends := groups.group_of(groups.ranks[[0, -1]].flatten(0, 1).T))
        ):
            places = [(s.flat, s.first) for s in partition.spans() if tied_across_stages(config, s.name, layout.pp)]
            size = math.prod(model_ctx.shard(HEAD_OUTPUT).shape)
            self._exchanges.append(_Exchange(DistributedGroup(ends), "max", size, places))

    def sync(self, gradient: torch.Tensor) -> None:
        for exchange in self._exchanges:
            nothing = 0.0 if exchange.reduction == "sum" else -math.inf
            buffer = gradient.new_full((exchange.size,), nothing, device=self._device)
            pairs = [(gradient[run], buffer[at : at + run.stop - run.start]) for run, at in exchange.places]
            for mine, shared in pairs:
                shared.copy_(mine).nan_to_num_(math.inf, math.inf, math.inf)  # A maximum could lose the others.
            exchange.group.all_reduce(buffer, exchange.reduction)
            for mine, shared in pairs:
                mine.copy_(shared)


def digests(model_ctx: ModelContext, name: str, kind: str, shard: torch.Tensor) -> dict[str, str]:
    """A hash of each piece of `shard`, under a label that its copies share."""
    stored = sharding_table(model_ctx.config)[name].tied_to or name
    return {
        f"{kind} of {stored}{regions.label(piece.region)}": xxhash.xxh3_64_hexdigest(
            shard.detach()[regions.index(piece.local)].cpu().contiguous().view(torch.uint8).numpy().data
        )
        for piece in model_ctx.shard(name).slices
    }


def require_equal_copies(digests_by_rank: Iterable[Mapping[str, str]]) -> None:
    first_seen: dict[str, tuple[int, str]] = {}
    for rank, found in enumerate(digests_by_rank):
        for label, digest in found.items():
            other, expected = first_seen.setdefault(label, (rank, digest))
            if digest != expected:
                raise MtnlgError(
                    f"Ranks {other} and {rank} hold different copies of the {label}, so this step was not saved. "
                    "Check the hardware, and run --verify. The same command resumes from the newest checkpoint."
                )
