"""The model, with Triton kernels for its quantized products, its rotary positions and its logits."""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

from mtnlg.model.attention import AttentionSpec, Batch, rope_frequencies
from mtnlg.model.linear import ModelContext
from mtnlg.model.meta_model import meta_model
from mtnlg.model.ops import Ops
from mtnlg.model.transformer import Model, TransformerLayer
from mtnlg.onnx.manifest import is_quantized
from mtnlg.parallel.layout import Stage
from mtnlg.weights.base import Weights
from mtnlg.weights.quantization import Quantization, QuantizedShard
from mtnlg_serve.backends.cuda.kernels.matmul import Matrix, matmul, pack
from mtnlg_serve.backends.cuda.kernels.rope_and_cache import rotate_in_place


def load_model(weights: Weights, quantize: Quantization | None, model_ctx: ModelContext, stage: Stage) -> Model:
    config, group, device = model_ctx.config, model_ctx.group, torch.device(model_ctx.device)
    model, emptied = meta_model(model_ctx, stage, lambda name: bool(quantize) and is_quantized(name))
    if quantize:
        for name, layer in emptied.items():
            matrix = pack(QuantizedShard(weights, name, group.size, group.rank, quantize), device)
            layer.ops = Ops(partial(_quantized_product, matrix))
    if config.positions == "rotary":
        angles = torch.arange(config.context)[:, None] * rope_frequencies(config)
        turns = torch.cat([angles.cos(), angles.sin()], dim=1).to(device)
        for block in model.blocks.values():
            assert isinstance(block, TransformerLayer)
            block.add_module("attention", _RotaryAttention(block.attention.spec, turns))
    if stage.last and not config.is_encoder and model_ctx.dtype != torch.float32:
        model.head.output.ops = Ops(_fp32_product)
    return model.load(weights).requires_grad_(False)


def _quantized_product(
    matrix: Matrix, inputs: torch.Tensor, _: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return matmul(inputs, matrix, bias, inputs.dtype)


def _fp32_product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """GPT-2's logits lie near -100, where bf16 has steps of 0.5."""
    return matmul(inputs, Matrix(weight), bias, torch.float32)


class _RotaryAttention(nn.Module):
    """`mtnlg.model.transformer.Attention`, with one kernel where its rotation takes about twenty."""

    def __init__(self, spec: AttentionSpec, turns: torch.Tensor) -> None:
        super().__init__()
        self.spec, self._turns = spec, turns

    def forward(self, qkv: torch.Tensor, batch: Batch) -> torch.Tensor:
        spec = self.spec
        heads = qkv.unflatten(1, (-1, spec.head_size))
        rotate_in_place(heads[:, : spec.heads + spec.kv_heads], batch.positions, self._turns)
        return batch.attend(spec, *heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)).flatten(1)
