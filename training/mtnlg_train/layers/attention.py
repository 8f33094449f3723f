"""Fused attention, which stores no scores: our C kernel on a CPU, and flash attention on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mtnlg.model.attention import AttentionSpec
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.layers.dropout import PlainBatch
from mtnlg_train.layers.matmul import arithmetic_type
from mtnlg_train.layers.microbatch import DecoderMicroBatch
from mtnlg_train.layers.native import NativeKernels, native_kernels


class FusedBatch(PlainBatch):
    def __init__(
        self, micro_batch: DecoderMicroBatch, recipe: Recipe, device: torch.device | str, training: bool
    ) -> None:
        super().__init__(micro_batch, recipe, device, training)
        self._recompute_scores = recipe.recompute == "selective"

    def attend(self, spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        first, dtype = self.first_visible(spec.window), query.dtype
        context: torch.Tensor
        if not self.attention_dropout and query.is_cpu and (kernels := native_kernels()):
            context = _NativeAttention.apply(query, key, value, first.int().contiguous(), spec.scale, kernels)
            return context
        heads = [x.to(arithmetic_type(dtype, x.device)) for x in (query, key, value)]
        if not self.attention_dropout:
            mask = self.visible(spec.window) if first.any() else None
            if mask is not None:  # On a GPU, the fused kernel that takes a mask has no GQA.
                heads[1:] = (x.repeat_interleave(spec.heads // spec.kv_heads, dim=1) for x in heads[1:])
            query, key, value = map(self.by_head, heads)
            context = functional.scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=key.shape != query.shape
            )
            return context.transpose(1, 2).flatten(0, 1).to(dtype)
        # A fused kernel would generate its own dropout masks, which differ from one layout to the next.
        if self._recompute_scores:
            context = checkpoint(super().attend, spec, *heads, use_reentrant=False, preserve_rng_state=False)
            return context.to(dtype)
        return super().attend(spec, *heads).to(dtype)


def _as_rows(heads: torch.Tensor) -> torch.Tensor:
    rows = heads.float() if heads.dtype == torch.float16 else heads
    return rows if rows[0].is_contiguous() else rows.contiguous()


class _NativeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        first: torch.Tensor,
        scale: float,
        kernels: NativeKernels,
    ) -> torch.Tensor:
        rows = [*map(_as_rows, (query, key, value))]
        output, logsumexp = rows[0].new_empty(query.shape), torch.empty(query.shape[:2].numel())
        kernels.attention([*rows, output], logsumexp, first, scale)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.first, ctx.scale, ctx.kernels = first, scale, kernels
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *inputs, logsumexp = ctx.saved_tensors
        rows = [*map(_as_rows, (*inputs, grad_output))]
        grads = [tensor.new_empty(tensor.shape) for tensor in rows[:3]]
        ctx.kernels.attention([*rows, *grads], logsumexp, ctx.first, ctx.scale)
        return *(tensor.to(grad_output.dtype) for tensor in grads), None, None, None
