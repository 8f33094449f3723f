"""Attention over a paged KV cache, in plain torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from mtnlg.model.attention import AttentionSpec, alibi_bias, causal_mask
from mtnlg.model.kv_cache import KV_BLOCK_SIZE, LayerPlace, blocks_for
from mtnlg_serve.backends.base import ScheduledSeq


class _AlikeSeqs(NamedTuple):
    """Sequences with equally many new tokens and similar context lengths, which attend in one padded call."""

    tokens: torch.Tensor  # [seqs, length], indices into the step's tokens.
    slots: torch.Tensor  # [groups, seqs, context], slots of the KV cache.
    mask: torch.Tensor


class PagedBatch:
    """One step's sequences. `cache` is [depth, 2, blocks * KV_BLOCK_SIZE, kv_heads, head_size]."""

    def __init__(
        self, seqs: Sequence[ScheduledSeq], cache: torch.Tensor, places: Mapping[int, LayerPlace], groups: int
    ) -> None:
        self._cache, self._places, self._groups = cache, places, groups
        positions: list[int] = []
        lengths: list[int] = []
        blocks: list[int] = []
        self._by_shape: defaultdict[tuple[int, int], list[tuple[int, ScheduledSeq]]] = defaultdict(list)
        for seq in seqs:
            new = range(seq.start, seq.start + seq.length)
            self._by_shape[seq.length, new.stop.bit_length()].append((len(positions), seq))
            positions += new
            lengths += [seq.sequence_length or new.stop] * seq.length
            blocks += (seq.block_table[at // KV_BLOCK_SIZE * groups + group] for at in new for group in range(groups))
        self.positions, self.sequence_lengths, new_blocks = (
            torch.tensor(numbers, dtype=torch.long, device=cache.device) for numbers in (positions, lengths, blocks)
        )
        self._slot_mapping = new_blocks.view(-1, groups).T * KV_BLOCK_SIZE + self.positions % KV_BLOCK_SIZE
        self._by_window: dict[int | None, list[_AlikeSeqs]] = {}

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        group, depth = self._places[spec.layer]
        keys, values = self._cache[depth]
        keys[self._slot_mapping[group]], values[self._slot_mapping[group]] = key, value
        if spec.window not in self._by_window:
            self._by_window[spec.window] = [self._alike(each, spec, query.dtype) for each in self._by_shape.values()]
        output = query.new_empty(query.shape)
        for tokens, slots, mask in self._by_window[spec.window]:
            output[tokens] = functional.scaled_dot_product_attention(
                query[tokens].transpose(1, 2),
                keys[slots[group]].transpose(1, 2),
                values[slots[group]].transpose(1, 2),
                mask,
                scale=spec.scale,
                enable_gqa=spec.heads != spec.kv_heads,
            ).transpose(1, 2)
        return output

    def _alike(self, members: list[tuple[int, ScheduledSeq]], spec: AttentionSpec, dtype: torch.dtype) -> _AlikeSeqs:
        firsts, seqs = zip(*members, strict=True)
        starts, new, device = (
            torch.tensor([[seq.start] for seq in seqs]),
            torch.arange(seqs[0].length),
            self._cache.device,
        )
        ends = starts + len(new)
        oldest = (starts + 1 - spec.window).clamp(min=0) if spec.window else torch.zeros_like(starts)
        context = oldest + torch.arange(int((ends - oldest).max()))
        width = self._groups * blocks_for(int(ends.max()))
        tables = torch.tensor([[*seq.block_table[:width], *[0] * (width - len(seq.block_table))] for seq in seqs])
        # Padding repeats the last real slot: an unwritten one may hold a NaN, which no mask would hide.
        read = context.minimum(ends - 1)
        blocks = (
            tables.view(len(seqs), -1, self._groups).permute(2, 0, 1).take_along_dim(read[None] // KV_BLOCK_SIZE, 2)
        )
        slots = blocks * KV_BLOCK_SIZE + read % KV_BLOCK_SIZE
        # Positions count from each sequence's oldest key here, so that all have the same keys.
        queries, keys = (starts - oldest + new).to(device), torch.arange(context.shape[1], device=device)
        mask = causal_mask(queries.flatten(), keys, spec.window).unflatten(0, queries.shape)[:, None]
        if spec.alibi_slopes:
            mask = alibi_bias(spec.alibi_slopes, queries[:, :, None] - keys).to(dtype).masked_fill(~mask, -torch.inf)
        return _AlikeSeqs((torch.tensor(firsts)[:, None] + new).to(device), slots.to(device), mask)
