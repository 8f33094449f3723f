"""The tensor- and data-parallel process groups, built from one pp x dp x tp grid of ranks."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mtnlg.parallel.groups import DistributedGroup, gather_json
from mtnlg.parallel.layout import ParallelLayout


class ProcessGroups:
    """Ranks count along tp first, then dp, then pp, so that a tensor-parallel group stays inside a host."""

    def __init__(self, layout: ParallelLayout, device: torch.device, timeout: timedelta | None = None) -> None:
        self._timeout = timeout  # A subgroup does not inherit the world's.
        self.layout, self.device, self.rank = layout, device, dist.get_rank()
        self.ranks = torch.arange(layout.ranks).view(layout.pp, layout.dp, layout.tp)
        self.pp_rank, self.dp_rank, self.tp_rank = (self.ranks == self.rank).nonzero()[0].tolist()
        self.world = DistributedGroup()
        self.tensor_group = self.group_of(self.ranks.flatten(0, 1))
        self.data_group = self.group_of(self.ranks.transpose(1, 2).flatten(0, 1))
        self.tensor, self.data = DistributedGroup(self.tensor_group), DistributedGroup(self.data_group)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def group_of(self, members: torch.Tensor) -> dist.ProcessGroup | None:
        """Make a group of each row, and return this rank's. All ranks must call this together."""
        group: dist.ProcessGroup | None = dist.new_subgroups_by_enumeration(members.tolist(), self._timeout)[0]
        return group

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value` on the leader, and an empty list on the others."""
        return gather_json(self.world, value, self.device)

    def max(self, value: int) -> int:
        """The largest of all the ranks' values."""
        found = torch.tensor(int(value), device=self.device)
        self.world.all_reduce(found, "max")
        return int(found)

    def barrier(self) -> None:
        dist.barrier(device_ids=[self.device.index] if self.device.type == "cuda" else None)  # Or NCCL guesses.
