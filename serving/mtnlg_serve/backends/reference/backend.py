"""Runs `mtnlg.model.Model` on a step."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

from mtnlg.group import Alone, DistributedGroup, TensorGroup
from mtnlg.layout import heads_of
from mtnlg.model import Model
from mtnlg.parallel import Parts
from mtnlg.source import ModelSource
from mtnlg_serve.backends.base import PAGE_SIZE, BackendOptions, RankLink, Step
from mtnlg_serve.backends.reference.attention import PagedBatch
from mtnlg_serve.backends.reference.logits import TorchLogits

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class TorchBackend:
    def __init__(self, source: ModelSource, options: BackendOptions, link: RankLink) -> None:
        torch.set_num_threads(options.threads)
        config, dtype = source.config, _DTYPES[options.dtype]
        device = torch.device("cuda", link.rank) if torch.cuda.is_available() else torch.device("cpu")
        self.group, device_group = _join(link, device)
        self._model = Model(Parts(config, device_group, dtype=dtype, device=device)).load(source.weights())
        self._model.requires_grad_(False)
        self.ids = self._model.head.ids
        kv_heads = len(heads_of(config, link.size, link.rank).kv)
        shape = (config.layers, 2, options.pages * PAGE_SIZE, kv_heads, config.head_size)
        self._cache = torch.empty(shape, dtype=dtype, device=device)
        threads = f", {options.threads} thread{'s' * (options.threads > 1)}" if device.type == "cpu" else ""
        self.description = f"torch ({device.type}), {options.dtype}{threads}"

    @torch.no_grad()
    def forward(self, step: Step) -> TorchLogits:
        tokens, rows = (torch.tensor(x, dtype=torch.long, device=self._cache.device) for x in (step.tokens, step.rows))
        return TorchLogits(self._model(tokens, PagedBatch(step.spans, self._cache), rows).float(), self.ids)

    def copy_page(self, source: int, target: int) -> None:
        pages = self._cache.unflatten(2, (-1, PAGE_SIZE))
        pages[:, :, target] = pages[:, :, source]


def _join(link: RankLink, device: torch.device) -> tuple[TensorGroup, TensorGroup]:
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
