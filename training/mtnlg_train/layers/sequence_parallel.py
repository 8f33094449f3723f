"""Moves activations between tensor ranks. With sequence parallelism, each holds only some tokens between products."""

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

    def mine(self, whole: torch.Tensor) -> torch.Tensor:
        return self._padded(whole).narrow(0, self.group.rank * self.rows, self.rows) if self.divided else whole

    def gather(self, mine: torch.Tensor) -> torch.Tensor:
        return self.group.all_gather(mine).flatten(0, 1)[: self.tokens] if self.divided else mine

    def start_sum(self, partial: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Begin to add up every rank's `partial` for all tokens. The result waits for this rank's rows of the sum."""
        if self.group.size == 1:
            return lambda: partial
        assert isinstance(self.group, DistributedGroup)
        return self.group.start_sum(self._padded(partial) if self.divided else partial, scatter=self.divided)

    def scatter(self, whole: torch.Tensor) -> torch.Tensor:
        """`mine`, for autograd."""
        mine: torch.Tensor = _Scatter.apply(whole, self) if self.divided else whole
        return mine

    def unite(self, mine: torch.Tensor) -> torch.Tensor:
        """`gather`, for autograd, where every rank goes on to compute the same."""
        whole: torch.Tensor = _Unite.apply(mine, self) if self.divided else mine
        return whole


class _Unite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mine: torch.Tensor, split: SequenceParallel) -> torch.Tensor:
        ctx.split = split
        return split.gather(mine)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.split.mine(gradient), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, split: SequenceParallel) -> torch.Tensor:
        ctx.split = split
        return split.mine(whole).clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.split.gather(gradient), None
