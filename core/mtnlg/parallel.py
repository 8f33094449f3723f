"""Column, row and vocabulary-parallel layers. Each takes its shape from the sharding table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from mtnlg.config import ModelConfig
from mtnlg.group import Alone, TensorGroup
from mtnlg.regions import index
from mtnlg.sharding import Shard, shard_of, sharding_table

LinearKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class Parts:
    """What a model is built from."""

    config: ModelConfig
    group: TensorGroup = field(default_factory=Alone)
    linear: LinearKernel = functional.linear
    dtype: torch.dtype = torch.float32
    device: torch.device | str = "cpu"

    def shard(self, name: str) -> Shard:
        return shard_of(self.config, sharding_table(self.config)[name], self.group.size, self.group.rank)

    def parameter(self, name: str) -> nn.Parameter:
        """This rank's share of `name`, not yet filled."""
        return nn.Parameter(torch.empty(self.shard(name).shape, dtype=self.dtype, device=self.device))

    def optional_parameter(self, name: str) -> nn.Parameter | None:
        return self.parameter(name) if name in sharding_table(self.config) else None


class _Enter(torch.autograd.Function):
    """Where every rank starts using the same input: their gradients add up."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: TensorGroup) -> torch.Tensor:
        ctx.group = group
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        ctx.group.all_reduce(total)
        return total, None


class _Leave(torch.autograd.Function):
    """Where the ranks' partial outputs add up."""

    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, group: TensorGroup) -> torch.Tensor:
        ctx.mark_dirty(partial)
        group.all_reduce(partial)
        return partial

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _ShareKV(torch.autograd.Function):
    """Gives each copy of a repeated KV head the sum of all its copies' gradients, so that they stay equal."""

    @staticmethod
    def forward(ctx: Any, fused: torch.Tensor, shard: Shard, rows: range, group: TensorGroup) -> torch.Tensor:
        ctx.shard, ctx.rows, ctx.group = shard, rows, group
        return fused

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        gradient = gradient.clone()
        totals = gradient.new_zeros(len(ctx.rows), *gradient.shape[1:])
        pairs = [
            (
                gradient[index(piece.local[:1])],
                totals.narrow(0, piece.region[0].start - ctx.rows.start, len(piece.local[0])),
            )
            for piece in ctx.shard.pieces[1:]
        ]
        for mine, total in pairs:
            total.copy_(mine)
        ctx.group.all_reduce(totals)
        for mine, total in pairs:
            mine.copy_(total)
        return gradient, None, None, None


class Linear(nn.Module):
    """The parameters that both kinds of parallel product hold. `name` is their prefix in the sharding table."""

    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        self.name, self.group, self.linear = name, parts.group, parts.linear
        self.weight = parts.parameter(f"{name}.weight")
        self.bias = parts.optional_parameter(f"{name}.bias")


class ColumnLinear(Linear):
    """Each rank computes some of the outputs from the whole input."""

    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__(parts, name)
        entry = sharding_table(parts.config)[f"{name}.weight"]
        self._shard = parts.shard(entry.name)
        repeats_kv = self.group.size > parts.config.kv_heads and entry.segments[-1].by == "kv"
        self._repeated_rows = range(entry.segments[0].size, entry.shape[0]) if repeats_kv else None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight: torch.Tensor = self.weight
        bias: torch.Tensor | None = self.bias
        if self.group.size > 1 and torch.is_grad_enabled():
            inputs = _Enter.apply(inputs, self.group)
            if self._repeated_rows:
                sharing = (self._shard, self._repeated_rows, self.group)
                weight = _ShareKV.apply(weight, *sharing)
                bias = None if bias is None else _ShareKV.apply(bias, *sharing)
        return self.linear(inputs, weight, bias)


class RowLinear(Linear):
    """Each rank multiplies its share of the input; the bias joins once, after the sum."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.group.size == 1:
            return self.linear(inputs, self.weight, self.bias)
        total: torch.Tensor = _Leave.apply(self.linear(inputs, self.weight, None), self.group)
        return total if self.bias is None else total + self.bias


class Lookup(nn.Module):
    """An embedding table. Where the sharding table splits it, each rank answers for its own ids."""

    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        self.name, self.group = name, parts.group
        self.weight = parts.parameter(f"{name}.weight")
        self.ids = parts.shard(f"{name}.weight").pieces[0].region[0]
        self.split = len(self.ids) < sharding_table(parts.config)[f"{name}.weight"].shape[0]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not self.split:
            return functional.embedding(ids, self.weight)
        foreign = (ids < self.ids.start) | (ids >= self.ids.stop)
        rows = functional.embedding((ids - self.ids.start).masked_fill(foreign, 0), self.weight)
        total: torch.Tensor = _Leave.apply(rows.masked_fill(foreign[:, None], 0), self.group)
        return total
