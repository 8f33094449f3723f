"""Builds one rank's engine: picks the back end and the types, and sizes the KV cache."""

from __future__ import annotations

from typing import Literal

import torch

from mtnlg.errors import MtnlgError
from mtnlg.layout import heads_of
from mtnlg.sharding import parameter_count, stored_entries
from mtnlg_serve.backends.base import PAGE_SIZE, BackendOptions, RankLink
from mtnlg_serve.backends.choice import build_backend, choose_backend, may_have_gpu
from mtnlg_serve.engine.deployment import Deployment
from mtnlg_serve.engine.draft_model import ModelDrafter
from mtnlg_serve.engine.engine import Engine
from mtnlg_serve.engine.messages import Ready
from mtnlg_serve.engine.pages import pages_for
from mtnlg_serve.engine.scheduler import Limits
from mtnlg_serve.engine.speculation import Speculator

_BYTES = {"fp32": 4.0, "bf16": 2.0, "fp16": 2.0, "int8": 1.1, "int4": 0.6}
_USUAL_HOST_CACHE_BYTES = 4 << 30  # The prefix cache fills whatever it is given, in time.
_SMALLEST_DEFAULT_CACHE = 1024  # Tokens.


def load_engine(deployment: Deployment, link: RankLink, draft_link: RankLink) -> tuple[Engine, Ready]:
    settings, source = deployment.settings, deployment.source
    has_gpu = may_have_gpu() and torch.cuda.is_available()
    choice = choose_backend(settings, has_gpu)
    on_gpu = has_gpu and choice.name == "torch"
    if on_gpu and settings.tp > (count := torch.cuda.device_count()):
        raise MtnlgError(f"--tp {settings.tp} needs a GPU for each rank, and there are {count}. Use a smaller --tp.")
    dtype = settings.dtype or _default_dtype(deployment)
    pages = pages_for(_cache_tokens(deployment, dtype, on_gpu))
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
    engine = Engine(backend, limits, Speculator(backend.group, drafter) if speculate else None)
    ranks = f" on each of {settings.tp} ranks" if settings.tp > 1 else ""
    description = f"{backend.description}{ranks}, cache of {pages * PAGE_SIZE:,} tokens"
    return engine, Ready(description, min(source.config.context, pages * PAGE_SIZE), choice.warning)


def _default_dtype(deployment: Deployment) -> Literal["fp32", "bf16"]:
    if deployment.settings.quantize:
        return "bf16"
    weights = deployment.source.weights()
    matrices = (entry.name for entry in stored_entries(weights.config) if len(entry.shape) == 2)
    return "fp32" if all(weights.dtype(name).itemsize >= 4 for name in matrices) else "bf16"


def _cache_tokens(deployment: Deployment, dtype: str, on_gpu: bool) -> int:
    settings, context = deployment.settings, deployment.source.config.context
    configs = [source.config for source in (deployment.source, deployment.draft) if source]
    weight_bytes = sum(map(parameter_count, configs)) * _BYTES[settings.quantize or dtype]
    # The first rank has the most heads.
    widths = (c.layers * 2 * len(heads_of(c, settings.tp, 0).kv) * settings.tp * c.head_size for c in configs)
    token_bytes = sum(widths) * _BYTES[dtype]
    memory = deployment.memory
    if on_gpu:
        memory = settings.tp * min(torch.cuda.get_device_properties(rank).total_memory for rank in range(settings.tp))
    fitting = max(int((memory - weight_bytes) / token_bytes), 0)
    if settings.cache_tokens:
        if settings.cache_tokens > fitting:
            raise MtnlgError(
                f"A cache of {settings.cache_tokens:,} tokens takes {settings.cache_tokens * token_bytes / 2**30:.1f} "
                f"GiB, and the weights leave room for {fitting:,}. Use a smaller --cache-tokens."
            )
        return settings.cache_tokens
    wanted = settings.max_sequences * context
    if not on_gpu:
        wanted = min(wanted, max(context, int(_USUAL_HOST_CACHE_BYTES / token_bytes)))
    return max(min(wanted, fitting // 2), min(context, _SMALLEST_DEFAULT_CACHE))
