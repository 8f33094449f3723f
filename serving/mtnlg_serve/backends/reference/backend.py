"""Runs `mtnlg.model.transformer.Model`, or a network that stands in for it, on a step."""

from __future__ import annotations

import torch

from mtnlg.loader import ModelSource
from mtnlg.parallel.layout import heads_of, split_range
from mtnlg_serve.backends.base import KV_BLOCK_SIZE, BackendOptions, ForwardBatch, NetworkLoader, RankInfo
from mtnlg_serve.backends.reference.attention import PagedBatch
from mtnlg_serve.backends.reference.logits import TorchLogits
from mtnlg_serve.backends.reference.rank import TorchRank


class TorchBackend(TorchRank):
    def __init__(
        self,
        source: ModelSource,
        options: BackendOptions,
        link: RankInfo,
        load_network: NetworkLoader | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(source, options, link, load_network, device)
        config, stage = source.config, self._stage
        self.ids = split_range(config.vocab, link.size, link.rank)
        kv_heads = len(heads_of(config, link.size, link.rank).kv)
        shape = (len(stage.layers), 2, options.num_blocks * KV_BLOCK_SIZE, kv_heads, config.head_size)
        self._cache = torch.empty(shape, dtype=self._dtype, device=self.device)

    def forward(self, step: ForwardBatch, hidden: torch.Tensor | None = None) -> TorchLogits:
        return TorchLogits(self.hidden_states(step, hidden).float(), self.ids)

    @torch.no_grad()
    def hidden_states(self, step: ForwardBatch, hidden: torch.Tensor | None = None) -> torch.Tensor:
        tokens, rows = (
            torch.tensor(x, dtype=torch.long, device=self._cache.device) for x in (step.tokens, step.logits_indices)
        )
        if step.pending_tokens:
            tokens[list(step.pending_tokens.places)] = step.pending_tokens.tokens
        batch = PagedBatch(step.seqs, self._cache, self._stage.layers.start)
        return self._network(tokens if hidden is None else hidden.to(self._cache), batch, rows)

    def copy_block(self, source: int, target: int) -> None:
        blocks = self._cache.unflatten(2, (-1, KV_BLOCK_SIZE))
        blocks[:, :, target] = blocks[:, :, source]
