"""One rank's entry point: joins the process groups, then trains or verifies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from mtnlg.errors import MtnlgError
from mtnlg.parallel.layout import ParallelLayout
from mtnlg.parallel.sharding import parameter_count
from mtnlg_train.devices import claim_device
from mtnlg_train.job import Job
from mtnlg_train.loop import train
from mtnlg_train.parallel.process_groups import ProcessGroups
from mtnlg_train.supervisor.heartbeat import Deadlines
from mtnlg_train.supervisor.rank_info import NO_TIMEOUT, RENDEZVOUS_TIMEOUT, RankInfo, torchrun_store_address
from mtnlg_train.verify.compare import verify


def run_rank(job: Job, info: RankInfo) -> None:
    if job.run:
        Deadlines(info.heartbeat, job.recipe).starting()
    try:
        with process_groups(job.recipe.layout, info, NO_TIMEOUT if job.run else None) as groups:
            if job.run:
                train(job, job.run, groups, info.heartbeat)
            else:
                verify(job, groups)
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise MtnlgError(
            f"Rank {info.rank} ran out of memory, with a model of {parameter_count(job.config):,} parameters. "
            "Lower micro_batch or context, use a smaller model, or spread it over more GPUs or hosts."
        ) from error


@contextmanager
def process_groups(layout: ParallelLayout, info: RankInfo, timeout: timedelta | None = None) -> Iterator[ProcessGroups]:
    """After an error the groups stay open, so that the rank can report it before its peers fail.

    `timeout` is for every group, since ranks may wait in any of them for a slow disk.
    """
    device = claim_device(info.local_rank, info.local_ranks)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=_store(info), rank=info.rank, world_size=info.ranks, timeout=timeout)
    groups = ProcessGroups(layout, device, timeout)
    yield groups
    groups.barrier()
    dist.destroy_process_group()


def _store(info: RankInfo) -> dist.Store:
    if info.store:
        return dist.FileStore(info.store, info.ranks)
    store = dist.TCPStore(*torchrun_store_address(), timeout=RENDEZVOUS_TIMEOUT)
    return dist.PrefixStore(f"{info.launch}/ranks", store)
