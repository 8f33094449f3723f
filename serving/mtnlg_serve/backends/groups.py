"""Joins a worker to the other ranks. Every rank must ask for the same groups, in the same order."""

from __future__ import annotations

import functools
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from mtnlg.parallel.groups import DistributedGroup, SingleRankGroup, TensorGroup
from mtnlg_serve.backends.base import RankInfo

# Another rank may be building engines for hours. It is the ranks' supervisor that notices failures.
_PATIENCE = timedelta(days=1)


def join_all_ranks(link: RankInfo) -> TensorGroup:
    """The ranks of all stages, for numbers in host memory."""
    ranks = link.size * link.stages
    if ranks == 1:
        return SingleRankGroup()
    if not dist.is_initialized():
        if link.interface == "lo":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # All ranks are on this host; no other should reach their ports.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, link.interface)
        store: dist.Store
        if link.rendezvous.startswith("/"):
            store = dist.FileStore(link.rendezvous, ranks)
            store.set_timeout(_PATIENCE)  # NCCL's ranks wait for each other in the store, not in their group.
        else:
            store = dist.PrefixStore(link.rendezvous, torchrun_store(link.global_rank == 0, _PATIENCE))
        dist.init_process_group("gloo", store=store, rank=link.global_rank, world_size=ranks, timeout=_PATIENCE)
    return DistributedGroup()


def join_tensor_ranks(link: RankInfo, device: torch.device) -> tuple[TensorGroup, TensorGroup]:
    """The group for the engine's numbers, which are in host memory, and the group for the model's."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if link.size == 1:
        return SingleRankGroup(), SingleRankGroup()
    join_all_ranks(link)
    backends = ("gloo", "gloo" if device.type == "cpu" else "nccl")
    on_host, on_device = (DistributedGroup(_tensor_ranks(link.size, backend)) for backend in backends)
    on_device.all_reduce(torch.zeros(1, device=device))  # NCCL connects at first use. Let it fail before a long load.
    return on_host, on_device


def join_stages(link: RankInfo, device: torch.device) -> dist.ProcessGroup | None:
    """A group of all ranks, for sending tensors that are on `device`."""
    join_all_ranks(link)
    return None if device.type == "cpu" else dist.new_group(backend="nccl", timeout=_PATIENCE)


def torchrun_store(is_first: bool, timeout: timedelta) -> dist.Store:
    serves = is_first and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, is_master=serves, timeout=timeout, wait_for_workers=False)


@functools.cache  # A draft model, or the reference of a check, finds it made.
def _tensor_ranks(size: int, backend: str) -> dist.ProcessGroup:
    mine: dist.ProcessGroup = dist.new_subgroups(size, backend=backend, timeout=_PATIENCE)[0]
    return mine
