"""Attention over a paged KV cache, in plain torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from mtnlg.model.attention import AttentionSpec, causal_mask
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, ScheduledSeq


class _Bundle(NamedTuple):
    """Spans of one length and of similar context, which attend in one padded call."""

    tokens: torch.Tensor  # [spans, length], indices into the step's tokens.
    slots: torch.Tensor  # [spans, context], places in the cache.


class PagedBatch:
    """One step's spans. `cache` is [layers, 2, pages * PAGE_SIZE, kv_heads, head_size]."""

    def __init__(self, seqs: Sequence[ScheduledSeq], cache: torch.Tensor, first_layer: int = 0) -> None:
        self._cache, self._first_layer = cache, first_layer
        positions: list[int] = []
        written: list[int] = []
        alike = defaultdict(list)
        for seq in seqs:
            mine = range(seq.start, seq.start + seq.length)
            alike[seq.length, mine.stop.bit_length()].append((len(positions), seq))
            positions += mine
            written += (
                seq.block_table[position // KV_BLOCK_SIZE] * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE
                for position in mine
            )
        self.positions = torch.tensor(positions, device=cache.device)
        self._written = torch.tensor(written, device=cache.device)
        self._bundles = [_bundle(members, cache.device) for members in alike.values()]
        self._masks: dict[int | None, list[torch.Tensor]] = {}

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        keys, values = self._cache[spec.layer - self._first_layer]
        keys[self._written], values[self._written] = key, value
        if spec.window not in self._masks:
            self._masks[spec.window] = [self._mask(bundle, spec.window) for bundle in self._bundles]
        mixed = query.new_empty(query.shape)
        for (tokens, slots), mask in zip(self._bundles, self._masks[spec.window], strict=True):
            mixed[tokens] = functional.scaled_dot_product_attention(
                query[tokens].transpose(1, 2),
                keys[slots].transpose(1, 2),
                values[slots].transpose(1, 2),
                mask,
                scale=spec.scale,
                enable_gqa=spec.heads != spec.kv_heads,
            ).transpose(1, 2)
        return mixed

    def _mask(self, bundle: _Bundle, window: int | None) -> torch.Tensor:
        context = torch.arange(bundle.slots.shape[1], device=bundle.slots.device)
        mask = causal_mask(self.positions[bundle.tokens].flatten(), context, window)
        return mask.unflatten(0, bundle.tokens.shape)[:, None]


def _bundle(members: list[tuple[int, ScheduledSeq]], device: torch.device) -> _Bundle:
    firsts, seqs = zip(*members, strict=True)
    ends = torch.tensor([seq.start + seq.length for seq in seqs])
    width = max(len(seq.block_table) for seq in seqs)
    blocks = torch.tensor([[*seq.block_table, *[0] * (width - len(seq.block_table))] for seq in seqs])
    # Padding repeats the last real slot: an unwritten one may hold a NaN, which no mask would hide.
    positions = torch.arange(int(ends.max())).minimum(ends[:, None] - 1)
    slots = blocks.gather(1, positions // KV_BLOCK_SIZE) * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE
    tokens = torch.tensor(firsts)[:, None] + torch.arange(seqs[0].length)
    return _Bundle(tokens.to(device), slots.to(device))
