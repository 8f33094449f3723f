"""NCCL and the one-shot all-reduce in a CUDA graph. A server of one rank skips them, and so only this reaches them."""

import os
import time
from functools import partial

import torch
import torch.distributed as dist

from gpucheck.host import CheckFailed, Host
from gpucheck.runner import fork
from mtnlg.parallel.groups import DistributedGroup, TensorGroup
from mtnlg_serve.backends.cuda.all_reduce import with_one_shot
from mtnlg_serve.backends.cuda.device import Gpu, Interpreter

_SIZES = (4096, 4096 * 256)  # One token's hidden state, and a step's: NCCL has other protocols for each.
_REPLAYS = 3


def check_in_a_graph(host: Host) -> str:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = [fork(partial(_run_rank, host, rank)) for rank in range(host.gpus)]
    while any(rank.is_alive() for rank in ranks) and not any(rank.exitcode for rank in ranks):
        time.sleep(0.1)
    if failed := [index for index, rank in enumerate(ranks) if rank.exitcode]:
        for rank in ranks:
            rank.kill()
        raise CheckFailed(f"Rank {failed[0]} failed.")
    return f"all-reduce, all-gather and reduce-scatter are right in each replay; ranks: {host.gpus}"


def _run_rank(host: Host, rank: int) -> None:
    gpu, ranks = Interpreter() if host.is_toy else Gpu(rank), host.gpus
    if not host.is_toy:
        torch.cuda.set_device(gpu.device)
    store = dist.FileStore(str(host.scratch / "collectives"), ranks)
    dist.init_process_group("gloo" if host.is_toy else "nccl", store=store, rank=rank, world_size=ranks)
    group = with_one_shot(
        DistributedGroup(dist.new_group(backend="gloo")), DistributedGroup(dist.group.WORLD), gpu.device
    )
    print(f"Rank {rank} sums small messages with a {type(group).__name__}.", flush=True)
    for size in _SIZES:
        own, total, scattered, gathered = (torch.zeros(count * size, device=gpu.device) for count in (1, 1, 1, ranks))
        with gpu.use():
            replay = gpu.capture(partial(_collectives, group, own, total, scattered, gathered))
        for turn in range(_REPLAYS):
            inputs = (torch.arange(ranks * size).view(ranks, size) % 251 + turn).float()
            own.copy_(inputs[rank])
            replay()
            for found, expected in (
                (total, ranks * inputs.sum(0)),
                (gathered, inputs),
                (scattered, ranks * inputs[rank]),
            ):
                torch.testing.assert_close(found.cpu(), expected.flatten(), rtol=0, atol=0)
    dist.barrier()
    os._exit(0)  # Destroying a group can hang while a graph holds its communicator.


def _collectives(
    group: TensorGroup, own: torch.Tensor, total: torch.Tensor, scattered: torch.Tensor, gathered: torch.Tensor
) -> None:
    dist.all_reduce(total.copy_(own))
    group.all_reduce(total)
    dist.all_gather_into_tensor(gathered, own)
    dist.reduce_scatter_tensor(scattered, gathered.clone())
