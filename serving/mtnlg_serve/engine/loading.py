"""Builds one rank's engine: picks the back end and the types, and sizes the KV cache."""

from __future__ import annotations

from typing import Literal

import torch

from mtnlg.errors import MtnlgError
from mtnlg.sharding import stored_entries
from mtnlg_serve.backends.base import PAGE_SIZE, BackendOptions, RankLink
from mtnlg_serve.backends.choice import build_backend, choose_backend, may_have_gpu
from mtnlg_serve.engine.deployment import Deployment
from mtnlg_serve.engine.draft_model import ModelDrafter
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.messages import Ready
from mtnlg_serve.engine.pages import pages_for
from mtnlg_serve.engine.scheduler import Limits
from mtnlg_serve.engine.sizing import cache_tokens
from mtnlg_serve.engine.speculation import Speculator


def load_engine(deployment: Deployment, link: RankLink, draft_link: RankLink) -> tuple[Engine, Ready]:
    settings, source = deployment.settings, deployment.source
    has_gpu = may_have_gpu() and torch.cuda.is_available()
    choice = choose_backend(settings, has_gpu)
    on_gpu = has_gpu and choice.name == "torch"
    if on_gpu and settings.tp > (count := torch.cuda.device_count()):
        raise MtnlgError(f"--tp {settings.tp} needs a GPU for each rank, and there are {count}. Use a smaller --tp.")
    dtype = settings.dtype or _default_dtype(deployment)
    memory = deployment.memory
    if on_gpu:
        memory = settings.tp * min(torch.cuda.get_device_properties(rank).total_memory for rank in range(settings.tp))
    pages = pages_for(cache_tokens(deployment.configs, settings, dtype, memory, on_gpu))
    place = deployment.placements[link.rank]
    options = BackendOptions(
        dtype, settings.quantize, place.threads, place.cores, pages, settings.step_tokens, settings.kernels
    )
    backend = build_backend(choice, source, options, link)
    drafter = None
    if draft := deployment.draft:
        draft_backend = build_backend(choice, draft, options, draft_link)
        drafter = ModelDrafter(draft_backend, draft.config, source.config.vocab, settings.step_tokens)
    # Only the cpu back end rounds alike in any batch. Elsewhere, drafts chosen by the clock could tip a near tie.
    speculate = (choice.name == "cpu" or drafter is not None) if settings.speculate is None else settings.speculate
    limits = Limits(pages, settings.step_tokens, settings.max_sequences, settings.prefix_cache)
    engine = Engine(backend, limits, Speculator(backend.group, drafter) if speculate else None, source)
    ranks = f" on each of {settings.tp} ranks" if settings.tp > 1 else ""
    description = f"{backend.description}{ranks}, cache of {pages * PAGE_SIZE:,} tokens"
    return engine, Ready(description, min(source.config.context, pages * PAGE_SIZE), choice.warning)


def _default_dtype(deployment: Deployment) -> Literal["fp32", "bf16"]:
    if deployment.settings.quantize:
        return "bf16"
    weights = deployment.source.weights()
    matrices = (entry.name for entry in stored_entries(weights.config) if len(entry.shape) == 2)
    return "fp32" if all(weights.dtype(name).itemsize >= 4 for name in matrices) else "bf16"
