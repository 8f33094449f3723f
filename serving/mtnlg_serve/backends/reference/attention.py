"""Attention over a paged KV cache, in plain torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from mtnlg.model.attention import AttentionSpec, alibi_bias, causal_mask
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, ScheduledSeq


class _SeqGroup(NamedTuple):
    """Sequences with equally many new tokens and similar context lengths, which attend in one padded call."""

    tokens: torch.Tensor  # [seqs, length], indices into the step's tokens.
    slots: torch.Tensor  # [seqs, context], slots of the KV cache.


class PagedBatch:
    """One step's sequences. `cache` is [layers, 2, blocks * KV_BLOCK_SIZE, kv_heads, head_size]."""

    def __init__(self, seqs: Sequence[ScheduledSeq], cache: torch.Tensor, first_layer: int = 0) -> None:
        self._cache, self._first_layer = cache, first_layer
        positions: list[int] = []
        slot_mapping: list[int] = []
        by_shape = defaultdict(list)
        for seq in seqs:
            new = range(seq.start, seq.start + seq.length)
            by_shape[seq.length, new.stop.bit_length()].append((len(positions), seq))
            positions += new
            slot_mapping += (seq.block_table[at // KV_BLOCK_SIZE] * KV_BLOCK_SIZE + at % KV_BLOCK_SIZE for at in new)
        self.positions = torch.tensor(positions, device=cache.device)
        self._slot_mapping = torch.tensor(slot_mapping, device=cache.device)
        self._groups = [_seq_group(members, cache.device) for members in by_shape.values()]
        self._masks: dict[int | None, list[torch.Tensor]] = {}

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        keys, values = self._cache[spec.layer - self._first_layer]
        keys[self._slot_mapping], values[self._slot_mapping] = key, value
        if spec.window not in self._masks:
            self._masks[spec.window] = [self._mask(group, spec, query.dtype) for group in self._groups]
        output = query.new_empty(query.shape)
        for (tokens, slots), mask in zip(self._groups, self._masks[spec.window], strict=True):
            output[tokens] = functional.scaled_dot_product_attention(
                query[tokens].transpose(1, 2),
                keys[slots].transpose(1, 2),
                values[slots].transpose(1, 2),
                mask,
                scale=spec.scale,
                enable_gqa=spec.heads != spec.kv_heads,
            ).transpose(1, 2)
        return output

    def _mask(self, group: _SeqGroup, spec: AttentionSpec, dtype: torch.dtype) -> torch.Tensor:
        context = torch.arange(group.slots.shape[1], device=group.slots.device)
        positions = self.positions[group.tokens]
        mask = causal_mask(positions.flatten(), context, spec.window).unflatten(0, group.tokens.shape)[:, None]
        if not spec.alibi_slopes:
            return mask
        return alibi_bias(spec.alibi_slopes, positions[:, :, None] - context).to(dtype).masked_fill(~mask, -torch.inf)


def _seq_group(members: list[tuple[int, ScheduledSeq]], device: torch.device) -> _SeqGroup:
    firsts, seqs = zip(*members, strict=True)
    ends = torch.tensor([seq.start + seq.length for seq in seqs])
    width = max(len(seq.block_table) for seq in seqs)
    blocks = torch.tensor([[*seq.block_table, *[0] * (width - len(seq.block_table))] for seq in seqs])
    # Padding repeats the last real slot: an unwritten one may hold a NaN, which no mask would hide.
    positions = torch.arange(int(ends.max())).minimum(ends[:, None] - 1)
    slots = blocks.gather(1, positions // KV_BLOCK_SIZE) * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE
    tokens = torch.tensor(firsts)[:, None] + torch.arange(seqs[0].length)
    return _SeqGroup(tokens.to(device), slots.to(device))
