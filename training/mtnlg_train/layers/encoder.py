"""An encoder's micro-batch, with its samples packed end to end, and the losses of its heads."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from mtnlg.model.attention import AttentionSpec, BidirectionalBatch
from mtnlg.model.relative_bias import bias_matrix
from mtnlg.model.transformer import EncoderHead
from mtnlg.utils.transfers import upload
from mtnlg_data.bert.sample import NO_TAG
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.layers.dropout import DropoutMasks
from mtnlg_train.layers.matmul import arithmetic_type
from mtnlg_train.layers.microbatch import EncoderMicroBatch


class EncoderBatch(DropoutMasks, BidirectionalBatch):
    def __init__(
        self, micro_batch: EncoderMicroBatch, segments: int, recipe: Recipe, device: torch.device | str, training: bool
    ) -> None:
        """`segments` is the model's number of token types."""
        lengths = [len(item.ids) for item in micro_batch.items]
        DropoutMasks.__init__(self, micro_batch.keys, lengths, recipe, device, training)
        self._items, self._recompute_scores = micro_batch.items, recipe.recompute == "selective"
        second = [(np.arange(len(item.ids)) >= item.boundary) & (segments > 1) for item in self._items]
        BidirectionalBatch.__init__(self, lengths, self._joined(second))
        self.ids = self._joined([item.ids for item in self._items])
        starts = np.cumsum([0, *self.lengths[:-1]])
        self.masked_rows = self._joined([start + item.masked for start, item in zip(starts, self._items, strict=True)])
        self.originals = torch.from_numpy(np.concatenate([item.originals for item in self._items]))  # On the host.

    def attend(
        self,
        spec: AttentionSpec,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        heads = [x.to(arithmetic_type(x.dtype, x.device)) for x in (query, key, value)]
        context: torch.Tensor
        if self._recompute_scores and (self.attention_dropout or bias is not None):
            context = checkpoint(self._attend, spec, bias, *heads, use_reentrant=False, preserve_rng_state=False)
        else:
            context = self._attend(spec, bias, *heads)
        return context.to(query.dtype)

    def target_loss(self, head: EncoderHead, states: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The fp32 sum of the losses of the samples' targets, and each sample's logits; none without such a head.

        A sample with no target gets weight 0, so that every rank computes gradients for the same parameters.
        """
        tasks = head.config.tasks
        if tasks == ("mask",):
            return states.new_zeros((), dtype=torch.float32), []
        if tasks == ("tag",):
            logits = head.tag(self.dropped(states, "head.tag", self.seeds)).float()
            tags = [item.tags if len(item.tags) else np.full(len(item.ids), NO_TAG) for item in self._items]
            loss = functional.cross_entropy(logits, self._joined(tags), ignore_index=NO_TAG, reduction="sum")
            return loss, list(logits.split(list(self.lengths)))
        blank = (0.0,) * (2 if "span" in tasks else 1)
        targets = upload(np.array([item.target or blank for item in self._items], np.float32), self.device)
        if "span" in tasks:
            each = list(head.span(states).float().split(list(self.lengths)))
            logits = pad_sequence(each, batch_first=True, padding_value=-torch.inf)
            losses = functional.cross_entropy(logits, targets.long(), reduction="none").mean(dim=1)
        else:
            pooled = head.pooled(states[self.first_rows])
            if "classify" in tasks and self.dropout:
                pooled = self.dropped(pooled, "head.pooler", self.seeds[self.first_rows])
            logits = (head.classify if "classify" in tasks else head.pair)(pooled).float()
            each = list(logits)
            if logits.shape[1] == 1:
                losses = (logits - targets)[:, 0].square()
            else:
                losses = functional.cross_entropy(logits, targets[:, 0].long(), reduction="none")
        return (losses * upload(np.array([bool(item.target) for item in self._items]), self.device)).sum(), each

    def _joined(self, arrays: list[np.ndarray]) -> torch.Tensor:
        return upload(np.concatenate(arrays, dtype=np.int64), self.device)

    def _runs(self) -> Iterator[tuple[int, slice]]:
        """Neighbouring samples of one length, which attend in one call."""
        start = 0
        for length, alike in groupby(self.lengths):
            yield length, slice(start, start := start + len(list(alike)))

    def _attend(self, spec: AttentionSpec, bias: torch.Tensor | None, *heads: torch.Tensor) -> torch.Tensor:
        runs, context = list(self._runs()), []
        sizes = [length * (run.stop - run.start) for length, run in runs]
        # Slicing instead would allocate a full-size gradient for each slice.
        for (length, run), *flat in zip(runs, *(x.split(sizes) for x in heads), strict=True):
            query, key, value = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in flat)
            mask = None if bias is None else bias_matrix(bias, length).to(query.dtype)
            if self.attention_dropout:
                scores = (query * spec.scale) @ key.mT
                weights = functional.softmax(scores if mask is None else scores + mask, -1, dtype=torch.float32)
                output = self.drop_attention(spec, weights, run).to(value.dtype) @ value
            else:
                output = functional.scaled_dot_product_attention(query, key, value, mask, scale=spec.scale)
            context.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(context)
