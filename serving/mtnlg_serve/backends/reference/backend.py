"""Runs `mtnlg.model.Model`, or a network that stands in for it, on a step."""

from __future__ import annotations

import torch

from mtnlg.layout import Stage, heads_of, share, stage_of
from mtnlg.model import Model
from mtnlg.parallel import Parts
from mtnlg.source import ModelSource
from mtnlg_serve.backends.base import PAGE_SIZE, BackendOptions, Network, NetworkLoader, RankLink, Step
from mtnlg_serve.backends.groups import join_tensor_ranks
from mtnlg_serve.backends.reference.attention import PagedBatch
from mtnlg_serve.backends.reference.logits import TorchLogits

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class TorchBackend:
    def __init__(
        self,
        source: ModelSource,
        options: BackendOptions,
        link: RankLink,
        load_network: NetworkLoader | None = None,
        device: torch.device | None = None,
    ) -> None:
        def load_model(parts: Parts, stage: Stage) -> Network:
            return Model(parts, stage).load(source.weights()).requires_grad_(False)

        torch.set_num_threads(options.threads)
        config, dtype = source.config, DTYPES[options.dtype]
        device = device or (torch.device("cuda", link.local_rank) if torch.cuda.is_available() else torch.device("cpu"))
        self.device = device
        self.group, self.device_group = join_tensor_ranks(link, device)
        stage = stage_of(config, link.stages, link.stage)
        parts = Parts(config, self.device_group, dtype=dtype, device=device)
        self._network = (load_network or load_model)(parts, stage)
        self.ids = share(config.vocab, link.size, link.rank)
        kv_heads = len(heads_of(config, link.size, link.rank).kv)
        shape = (len(stage.blocks), 2, options.pages * PAGE_SIZE, kv_heads, config.head_size)
        self._cache, self._first_layer = torch.empty(shape, dtype=dtype, device=device), stage.blocks.start
        threads = f", {options.threads} thread{'s' * (options.threads > 1)}" if device.type == "cpu" else ""
        self.description = f"torch ({device.type}), {options.dtype}{threads}"

    def forward(self, step: Step, hidden: torch.Tensor | None = None) -> TorchLogits:
        return TorchLogits(self.hidden_states(step, hidden).float(), self.ids)

    @torch.no_grad()
    def hidden_states(self, step: Step, hidden: torch.Tensor | None = None) -> torch.Tensor:
        tokens, rows = (torch.tensor(x, dtype=torch.long, device=self._cache.device) for x in (step.tokens, step.rows))
        if step.carried:
            tokens[list(step.carried.places)] = step.carried.tokens
        batch = PagedBatch(step.spans, self._cache, self._first_layer)
        return self._network(tokens if hidden is None else hidden.to(self._cache), batch, rows)

    def copy_page(self, source: int, target: int) -> None:
        pages = self._cache.unflatten(2, (-1, PAGE_SIZE))
        pages[:, :, target] = pages[:, :, source]
