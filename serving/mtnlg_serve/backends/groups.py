"""A worker's torch.distributed process groups. Every rank must ask for the same groups, in the same order."""

from __future__ import annotations

import functools
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from mtnlg.parallel.groups import DistributedGroup, SingleRankGroup, TensorGroup
from mtnlg_serve.backends.base import RankInfo

# Another rank may be building engines for hours. It is the ranks' supervisor that notices failures.
_TIMEOUT = timedelta(days=1)


def join_all_ranks(rank_info: RankInfo) -> TensorGroup:
    """The ranks of all stages, for tensors in host memory."""
    ranks = rank_info.size * rank_info.stages
    if ranks == 1:
        return SingleRankGroup()
    if not dist.is_initialized():
        if rank_info.interface == "lo":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # All ranks are on this host; no other should reach their ports.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, rank_info.interface)
        store: dist.Store
        if rank_info.rendezvous.startswith("/"):
            store = dist.FileStore(rank_info.rendezvous, ranks)
            store.set_timeout(_TIMEOUT)  # NCCL's ranks wait for each other in the store, not in their group.
        else:
            store = dist.PrefixStore(rank_info.rendezvous, torchrun_store(rank_info.global_rank == 0, _TIMEOUT))
        dist.init_process_group("gloo", store=store, rank=rank_info.global_rank, world_size=ranks, timeout=_TIMEOUT)
    return DistributedGroup()


def join_tensor_ranks(rank_info: RankInfo, device: torch.device) -> tuple[TensorGroup, TensorGroup]:
    """The group for the engine's tensors, which are in host memory, and the group for the model's."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if rank_info.size == 1:
        return SingleRankGroup(), SingleRankGroup()
    join_all_ranks(rank_info)
    backends = ("gloo", "gloo" if device.type == "cpu" else "nccl")
    on_host, on_device = (DistributedGroup(_tensor_ranks(rank_info.size, backend)) for backend in backends)
    on_device.all_reduce(torch.zeros(1, device=device))  # NCCL connects at first use. Let it fail before a long load.
    return on_host, on_device


def join_stages(rank_info: RankInfo, device: torch.device) -> dist.ProcessGroup | None:
    """A group of all ranks, for sending tensors that are on `device`."""
    join_all_ranks(rank_info)
    return None if device.type == "cpu" else dist.new_group(backend="nccl", timeout=_TIMEOUT)


def torchrun_store(is_first: bool, timeout: timedelta) -> dist.Store:
    serves = is_first and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, is_master=serves, timeout=timeout, wait_for_workers=False)


@functools.cache  # A draft model, or a parity check's reference, reuses it.
def _tensor_ranks(size: int, backend: str) -> dist.ProcessGroup:
    return dist.new_subgroups(size, backend=backend, timeout=_TIMEOUT)[0]
