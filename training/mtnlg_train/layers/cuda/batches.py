"""A GPU's batches. Except in MPNet, their attention is flash attention: torch's where it can, and otherwise ours."""

from __future__ import annotations

from functools import cache, cached_property

import numpy as np
import torch
from torch.nn import functional

from mtnlg.model.attention import AttentionSpec
from mtnlg.utils.transfers import upload
from mtnlg_train.layers.attention import FusedBatch, FusedDropout, FusedEncoderBatch
from mtnlg_train.layers.cuda.dropout import dropout
from mtnlg_train.layers.cuda.flash import Documents, FlashAttention
from mtnlg_train.layers.dropout import Mask


class CudaBatch(FusedBatch):
    @cached_property
    def _documents(self) -> Documents:
        bounds = self.document_bounds.numpy()
        return _upload_documents(bounds, bounds[:-1] % self.length, True, self.device)

    def drop(self, values: torch.Tensor, mask: Mask) -> torch.Tensor:
        dropped: torch.Tensor = FusedDropout.apply(values, mask, dropout)
        return dropped

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        mask = self.attention_mask(spec)
        whole = len(self.document_bounds) == self.sequences + 1 and (spec.window or self.length) >= self.length
        if not (whole and _torch_has_flash(spec, query, mask)):
            return _attend(spec, query, key, value, self._documents, mask)
        query, key, value = map(self.by_head, (query, key, value))
        context = functional.scaled_dot_product_attention(  # It may choose cuDNN's, which is faster on an H100.
            query, key, value, is_causal=True, scale=spec.scale, enable_gqa=spec.heads != spec.kv_heads
        )
        return context.transpose(1, 2).flatten(0, 1)


class CudaEncoderBatch(FusedEncoderBatch):
    @cached_property
    def _documents(self) -> Documents:
        return _upload_documents(self._bounds, np.zeros(len(self.lengths)), False, self.device)

    def drop(self, values: torch.Tensor, mask: Mask) -> torch.Tensor:
        dropped: torch.Tensor = FusedDropout.apply(values, mask, dropout)
        return dropped

    def attend(
        self,
        spec: AttentionSpec,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if bias is not None:  # No flash kernel gives a trained bias its gradient.
            return super().attend(spec, query, key, value, bias)
        return _attend(spec, query, key, value, self._documents, self.attention_mask(spec))


def _upload_documents(bounds: np.ndarray, offsets: np.ndarray, causal: bool, device: torch.device) -> Documents:
    on_device = [upload(each.astype(np.int32), device) for each in (bounds, offsets)]
    return Documents(on_device[0], on_device[1], int(np.diff(bounds).max()), causal)


def _attend(
    spec: AttentionSpec,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    documents: Documents,
    mask: Mask | None,
) -> torch.Tensor:
    context: torch.Tensor
    if not _torch_has_flash(spec, query, mask):
        context = FlashAttention.apply(query, key, value, spec, documents, mask)
        return context
    # This is what `varlen_attn` calls. That function's arguments differ between the torch releases that we support.
    bounds, longest = documents.bounds, documents.longest
    window = {"window_size_left": min(spec.window, longest) - 1, "window_size_right": 0} if spec.window else {}
    context, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, bounds, bounds, longest, longest, 0.0, documents.causal, False, scale=spec.scale, **window
    )
    return context


def _torch_has_flash(spec: AttentionSpec, query: torch.Tensor, mask: Mask | None) -> bool:
    """Its own dropout would depend on the layout. Some GPUs lack its backward pass for heads between 192 and 256."""
    fits = spec.head_size % 8 == 0 and (spec.head_size <= 192 or spec.head_size == 256) and query.element_size() == 2
    return fits and mask is None and not spec.alibi_slopes and _runs_torch_flash(query.device)


@cache
def _runs_torch_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8 if device.type == "cuda" else device.type != "cpu"
