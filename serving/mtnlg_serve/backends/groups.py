"""Joins a worker to the other ranks."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from mtnlg.group import Alone, DistributedGroup, TensorGroup
from mtnlg_serve.backends.base import RankLink


def join_tensor_ranks(link: RankLink, device: torch.device) -> tuple[TensorGroup, TensorGroup]:
    """The group for the engine's numbers, which are in host memory, and the group for the model's."""
    if link.size == 1:
        return Alone(), Alone()
    if not dist.is_initialized():  # A draft model finds it done.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # All ranks are on this host; no other should reach their ports.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = dist.FileStore(link.rendezvous, link.size)
        dist.init_process_group("gloo", store=store, rank=link.rank, world_size=link.size)
    if device.type == "cpu":
        return DistributedGroup(), DistributedGroup()
    torch.cuda.set_device(device)
    return DistributedGroup(), DistributedGroup(dist.new_group(backend="nccl"))
