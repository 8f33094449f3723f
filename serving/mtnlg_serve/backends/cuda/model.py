"""The model, with Triton kernels for its quantized matmuls, its RoPE and its logits."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from mtnlg.config import ModelConfig
from mtnlg.model.linear import ModelContext
from mtnlg.model.meta_model import meta_model
from mtnlg.model.ops import Ops
from mtnlg.model.rope import RopeSpec, rope_cos_sin
from mtnlg.model.transformer import Model
from mtnlg.parallel.groups import TensorGroup
from mtnlg.parallel.layout import Stage
from mtnlg.weights.base import Weights
from mtnlg.weights.quantization import Quantization, QuantizedShard
from mtnlg_serve.backends.cuda.kernels.matmul import Matrix, matmul, pack
from mtnlg_serve.backends.cuda.kernels.rope_and_cache import rope


def load_model(weights: Weights, quantize: Quantization | None, model_ctx: ModelContext, stage: Stage) -> Model:
    config, group, device = model_ctx.config, model_ctx.group, torch.device(model_ctx.device)
    model_ctx = replace(model_ctx, ops=_TritonOps(config, device))
    model, weightless = meta_model(model_ctx, stage, lambda name: bool(quantize) and weights.table[name].quantized)
    if quantize:
        for name, layer in weightless.items():
            matrix = pack(QuantizedShard(weights, name, group.size, group.rank, quantize), device)
            layer.ops = Ops(partial(_quantized_matmul, matrix))
    return model.load(weights).requires_grad_(False)


def _quantized_matmul(matrix: Matrix, inputs: torch.Tensor, _: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return matmul(inputs, matrix, bias, inputs.dtype)


class _TritonOps(Ops):
    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        super().__init__()
        specs = {RopeSpec.of(config, layer) for layer in range(config.layers)}
        positions = torch.arange(config.context)
        self._cos_sin = {spec: torch.cat(rope_cos_sin(spec, positions), dim=1).to(device) for spec in specs if spec}

    def rope(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        positions: torch.Tensor,
        sequence_lengths: torch.Tensor | None,
        spec: RopeSpec,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One kernel, where torch launches about twenty."""
        return rope(query, key, positions, self._cos_sin[spec])

    def lm_head(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, group: TensorGroup
    ) -> torch.Tensor:
        """Gives fp32: GPT-2's logits lie near -100, where bf16 has steps of 0.5."""
        if inputs.dtype == torch.float32:
            return super().lm_head(inputs, weight, bias, group)
        return matmul(inputs, Matrix(weight), bias, torch.float32)
