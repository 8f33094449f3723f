"""A one-shot all-reduce for small messages: each rank reads the others' memory and adds, in one kernel."""

from __future__ import annotations

import os
import socket
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from mtnlg.parallel.groups import DistributedGroup, Reduction, TensorGroup, gather_json

# Each rank reads all of every other's message, so NCCL wins sooner with more ranks. These are the bytes of them all.
_MAX_BYTES = 2 << 20
_DTYPES = (torch.bfloat16, torch.float32)  # torch's kernel has no fp16.
_ALIGNMENT = 16


class OneShotGroup(DistributedGroup):
    """Leaves to NCCL what torch's kernel does not take. Both add in the same order on every rank."""

    def __init__(self, group: dist.ProcessGroup, buffer: torch.Tensor) -> None:
        super().__init__(group)
        self._name, self._buffers = group.group_name, {dtype: buffer.view(dtype) for dtype in _DTYPES}

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction = "sum") -> None:
        buffer, count = self._buffers.get(tensor.dtype), tensor.numel()
        is_aligned = not (tensor.nbytes % _ALIGNMENT or tensor.storage_offset())
        if reduction == "sum" and buffer is not None and count <= len(buffer) and is_aligned:
            flat = tensor.view(-1)
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(buffer[:count], flat, "sum", self._name, flat)
        else:
            super().all_reduce(tensor, reduction)


def with_one_shot(on_host: TensorGroup, on_device: TensorGroup, device: torch.device) -> TensorGroup:
    """`on_device`, with the one-shot all-reduce if it works on every rank. All of them must call this."""
    if not isinstance(on_device, DistributedGroup) or on_device.process_group is None or device.type != "cuda":
        return on_device

    def on_all(success: bool) -> bool:
        return all(gather_json(on_host, success, to_all=True))

    places = gather_json(on_host, [socket.gethostname(), device.index], to_all=True)
    if not on_all(_reaches_all(places, device)):
        return on_device
    # Each step waits for the other ranks, so none may begin it unless all do.
    if not on_all((buffer := _allocate(on_device.process_group, device)) is not None) or buffer is None:
        return on_device
    if not on_all(_connect(buffer, on_device.process_group)):
        return on_device
    group = OneShotGroup(on_device.process_group, buffer)
    group.all_reduce(probe := torch.full((_ALIGNMENT,), group.rank + 1.0, device=device))
    return group if on_all(bool((probe == sum(range(group.size + 1))).all())) else on_device


def _reaches_all(places: list[tuple[str, int]], device: torch.device) -> bool:
    hosts, gpus = zip(*places, strict=True)
    if len(set(hosts)) > 1 or len(set(gpus)) < len(gpus) or os.environ.get("NCCL_P2P_DISABLE") == "1":
        return False
    return all(gpu == device.index or torch.cuda.can_device_access_peer(device.index, gpu) for gpu in gpus)


@cache  # A draft model shares it.
def _allocate(group: dist.ProcessGroup, device: torch.device) -> torch.Tensor | None:
    size = _MAX_BYTES // group.size() // _ALIGNMENT * _ALIGNMENT
    try:
        return _symmetric_memory.empty(size, dtype=torch.uint8, device=device)
    except RuntimeError:  # The driver, or a container, may forbid memory that processes share.
        return None


def _connect(buffer: torch.Tensor, group: dist.ProcessGroup) -> bool:
    try:
        _symmetric_memory.rendezvous(buffer, group)
    except RuntimeError:
        return False
    return True
