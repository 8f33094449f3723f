"""The closed set of operations, in plain torch. The trainer and the cuda back end pass in faster subclasses.

The C kernels and the ONNX export compute each operation by its name. So do not change what one computes: add a step to
the model, or a new operation.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from mtnlg.config import ModelConfig
from mtnlg.model.attention import AttentionSpec, Batch, apply_rope, rope_frequencies
from mtnlg.parallel.groups import TensorGroup

LinearKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


class _ReduceFromTensorParallel(torch.autograd.Function):
    """All-reduce in the forward pass, identity in the backward pass."""

    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, group: TensorGroup) -> torch.Tensor:
        ctx.mark_dirty(partial)
        group.all_reduce(partial)
        return partial

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def all_reduce_sum(partial: torch.Tensor, group: TensorGroup) -> torch.Tensor:
    return _ReduceFromTensorParallel.apply(partial, group)


class Ops:
    def __init__(self, linear: LinearKernel = functional.linear) -> None:
        self.linear = linear

    def norm(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, eps: float, centred: bool
    ) -> torch.Tensor:
        if centred:
            return functional.layer_norm(hidden, weight.shape, weight, bias, eps)
        return functional.rms_norm(hidden, weight.shape, weight, eps)

    def activation(self, inputs: torch.Tensor, kind: str, gated: bool) -> torch.Tensor:
        if not gated:
            return _ACTIVATIONS[kind](inputs)
        gate, up = inputs.chunk(2, dim=-1)
        return _ACTIVATIONS[kind](gate) * up

    def split_qkv(self, qkv: torch.Tensor, heads: list[int], head_size: int) -> tuple[torch.Tensor, ...]:
        return qkv.unflatten(1, (-1, head_size)).split(heads, 1)

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, batch: Batch, spec: AttentionSpec
    ) -> torch.Tensor:
        return batch.attend(spec, query, key, value).flatten(1)

    def rope(
        self, query: torch.Tensor, key: torch.Tensor, positions: torch.Tensor, config: ModelConfig
    ) -> tuple[torch.Tensor, torch.Tensor]:
        angles = positions[:, None] * rope_frequencies(config, query.device)
        return apply_rope(query, angles), apply_rope(key, angles)

    def embedding(self, ids: torch.Tensor, weight: torch.Tensor, own: range | None, group: TensorGroup) -> torch.Tensor:
        """`own` is this rank's ids, if the table is sharded."""
        if own is None:
            return self.lookup(ids, weight)
        foreign = (ids < own.start) | (ids >= own.stop)
        rows = self.lookup((ids - own.start).masked_fill(foreign, 0), weight)
        return all_reduce_sum(rows.masked_fill(foreign[:, None], 0), group)

    def lookup(self, ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return functional.embedding(ids, weight)

    def column_linear(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, group: TensorGroup
    ) -> torch.Tensor:
        assert group.size == 1 or not inputs.requires_grad, "only the trainer's ops all-reduce this gradient"
        return self.linear(inputs, weight, bias)

    def lm_head(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, group: TensorGroup
    ) -> torch.Tensor:
        return self.column_linear(inputs, weight, bias, group)

    def row_linear(
        self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, group: TensorGroup
    ) -> torch.Tensor:
        if group.size == 1:
            return self.linear(inputs, weight, bias)
        total = all_reduce_sum(self.linear(inputs, weight, None), group)
        return total if bias is None else total + bias

    def replicated_linear(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.linear(inputs, weight, bias)

    # The rest do something only in the trainer's subclass.

    def dropout(self, hidden: torch.Tensor, batch: Batch, name: str) -> torch.Tensor:
        """Dropout on the output of layer `name`."""
        return hidden

    def run_layer(self, layer: torch.nn.Module, hidden: torch.Tensor, batch: Batch) -> torch.Tensor:
        return layer(hidden, batch)

    def scatter_tokens(self, hidden: torch.Tensor) -> torch.Tensor:
        """Where sequence parallelism begins."""
        return hidden

    def gather_tokens(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden
