"""Tensor-parallel collectives on activations. With sequence parallelism, a rank holds only some of the tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from mtnlg.parallel.groups import DistributedGroup, TensorGroup


@dataclass(frozen=True)
class SequenceParallel:
    """Every rank holds equally many rows; the last ones may be padding."""

    group: TensorGroup
    tokens: int
    divided: bool

    @property
    def rows(self) -> int:
        return -(-self.tokens // self.group.size) if self.divided else self.tokens

    def _padded(self, whole: torch.Tensor) -> torch.Tensor:
        missing = self.rows * self.group.size - self.tokens
        return functional.pad(whole, (0, 0, 0, missing)) if missing else whole

    def local(self, whole: torch.Tensor) -> torch.Tensor:
        return self._padded(whole).narrow(0, self.group.rank * self.rows, self.rows) if self.divided else whole

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        return self.group.all_gather(local).flatten(0, 1)[: self.tokens] if self.divided else local

    def start_gather(self, local: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Starts `gather`. Returns a function that waits for the result."""
        if not self.divided:
            return lambda: local
        assert isinstance(self.group, DistributedGroup)
        wait = self.group.start_gather(local)
        return lambda: wait().flatten(0, 1)[: self.tokens]

    def start_reduce(self, partial: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Starts an all-reduce, or if `divided` a reduce-scatter. Returns a function that waits for the result."""
        if self.group.size == 1:
            return lambda: partial
        assert isinstance(self.group, DistributedGroup)
        return self.group.start_reduce(self._padded(partial) if self.divided else partial, scatter=self.divided)

    def scatter(self, whole: torch.Tensor) -> torch.Tensor:
        """`local`, for autograd."""
        local: torch.Tensor = _Scatter.apply(whole, self) if self.divided else whole
        return local

    def all_gather(self, local: torch.Tensor) -> torch.Tensor:
        """`gather`, for autograd, where every rank goes on to compute the same."""
        whole: torch.Tensor = _AllGather.apply(local, self) if self.divided else local
        return whole


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, split: SequenceParallel) -> torch.Tensor:
        ctx.split = split
        return split.gather(local)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.split.local(grad_output), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, split: SequenceParallel) -> torch.Tensor:
        ctx.split = split
        return split.local(whole).clone()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.split.gather(grad_output), None
