"""Builds the plan for a request, as the plain data that `--json` prints."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.parallel.sharding import parameter_count
from mtnlg_train.config.lr_schedule import tokens_after
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.config.validation import recipe_layout_errors
from mtnlg_train.planner import search
from mtnlg_train.planner.flops import active_parameters, model_flops_per_token
from mtnlg_train.planner.hardware import Gpu
from mtnlg_train.planner.memory import checkpoint_bytes, host_bytes_needed, rank_memories
from mtnlg_train.planner.request import Request
from mtnlg_train.planner.serving import smallest_serving
from mtnlg_train.planner.shapes import layers_by_rank, widths_of
from mtnlg_train.planner.timing import micro_batches, step_time

VERSION = 1
_SECONDS_PER_DAY = 86400
_KEYS = (*search.SIZES, *search.CHOICES)


def make_plan(request: Request, gpu: Gpu | None, ranks: int) -> dict[str, Any]:
    """With no `gpu`, the memory of the ranks on a CPU."""
    config, recipe = request.config, request.recipe
    per_host = gpu.per_host if gpu else ranks
    written, errors = _as_written(request, ranks, per_host)
    if errors and not (gpu and any(_accepted(request, ranks, per_host))):
        raise MtnlgError(" ".join(errors))
    plan: dict[str, Any] = {
        "version": VERSION,
        "name": request.name,
        "parameters": parameter_count(config),
        "active_parameters": active_parameters(config),
        "model": {key: getattr(config, key) for key in ("family", "layers", "hidden", "heads", "vocab")},
        "gpus": ranks,
        "gpu": gpu and asdict(gpu),
        **{key: getattr(recipe, key) for key in ("precision", "batch", "context", "steps")},
        "tokens": tokens_after(recipe, recipe.steps),
        "assumed": list(request.assumed),
        "checkpoint_bytes": checkpoint_bytes(config, recipe),
        "problems": errors if request.is_recipe else [],
    }
    if gpu is None:
        return plan | {"chosen": "as written", "layout": _describe(request, written, None)}
    ranked = search.ranking(config, recipe, gpu, ranks, request.fixed)
    if request.is_recipe and not errors:
        chosen, shown = "as written", written
    elif ranked:
        chosen, shown = "fastest", ranked[0]
    else:
        chosen, shown = "smallest", _smallest(request, ranks, per_host)
    enough = None if ranked else search.fewest_gpus(config, recipe, gpu)
    serving = smallest_serving(config, gpu)
    return plan | {
        "chosen": chosen,
        "layout": _describe(request, shown, gpu),
        "ranking": [_describe(request, other, gpu) for other in ranked],
        "smallest_replica": enough and {key: getattr(enough, key) for key in _KEYS},
        "serving": serving and asdict(serving),
    }


def _as_written(request: Request, ranks: int, per_host: int) -> tuple[Recipe, list[str]]:
    """The layout that mtnlg-train would run on `ranks`, and why it would not."""
    recipe = request.recipe
    tp, pp = recipe.tp, recipe.pp
    written = recipe.model_copy(update={"dp": recipe.dp or max(1, ranks // (tp * pp))})
    errors = recipe_layout_errors(written, request.config)
    if recipe.dp and written.layout.ranks != ranks:
        errors.append(f"tp={tp} x pp={pp} x dp={recipe.dp} is {written.layout.ranks:,} ranks, not --gpus {ranks}.")
    elif written.layout.ranks != ranks:
        near = dict.fromkeys((written.layout.ranks, -(-ranks // (tp * pp)) * tp * pp))
        errors = [
            *(f"{error}." for error in written.layout.errors(request.config)),
            f"--gpus {ranks} is not a multiple of tp x pp = {tp} x {pp}. Use --gpus {' or '.join(map(str, near))}.",
        ]
    if not search.inside_a_host(tp, ranks, per_host):
        errors.append(f"tp={tp} would cross hosts of {per_host} GPUs. Use a tp that divides {per_host}.")
    return written, errors


def _accepted(request: Request, ranks: int, per_host: int) -> Iterator[Recipe]:
    for grid in search.grids(request.config, request.recipe, ranks, per_host, request.fixed):
        yield from search.variants(request.config, grid, request.fixed)


def _smallest(request: Request, ranks: int, per_host: int) -> Recipe:
    def peak(recipe: Recipe) -> int:
        return max(rank.total for rank in rank_memories(request.config, recipe, "cuda"))

    return min(_accepted(request, ranks, per_host), key=peak)


def _describe(request: Request, recipe: Recipe, gpu: Gpu | None) -> dict[str, Any]:
    config = request.config
    device, per_host = ("cuda", gpu.per_host) if gpu else ("cpu", recipe.layout.ranks)
    memories = list(rank_memories(config, recipe, device))
    by_rank = layers_by_rank(config, recipe.pp, recipe.interleave)
    peak = max(memory.total for memory in memories)
    arguments = [search.argument(key, getattr(recipe, key)) for key in search.SIZES]
    arguments += [change for change in search.changes(request.recipe, recipe) if not change.startswith("--")]
    arguments += [search.argument(key, getattr(recipe, key)) for key in search.CHOICES if key in request.fixed]
    described = {key: getattr(recipe, key) for key in _KEYS} | {
        "arguments": " ".join(arguments),
        "micro_batches": micro_batches(recipe),
        "peak_bytes": peak,
        "host_bytes": host_bytes_needed(memories, recipe, device, per_host),
        "memory": [
            {"pp_rank": rank, "blocks": held.layers, "parameters": held.parameters(widths_of(config, recipe.tp))}
            | asdict(memory)
            | {"total": memory.total}
            for rank, (held, memory) in enumerate(zip(by_rank, memories, strict=True))
        ],
    }
    if gpu is None:
        return described
    time, context = step_time(config, recipe, gpu), recipe.context or config.context
    speed = recipe.batch * context / time.total
    # Under a batch ramp, the early steps are shorter by their missing micro-batches only.
    full_steps = tokens_after(recipe, recipe.steps) / (recipe.batch * context)
    seconds = full_steps * time.busy + recipe.steps * (time.total - time.busy)
    flops = speed * model_flops_per_token(config, recipe) / recipe.layout.ranks
    return described | {
        "fits": peak <= gpu.usable_bytes,
        "step_seconds": time.total,
        "seconds": asdict(time),
        "bubble": time.bubble / time.busy,
        "tokens_per_s": speed,
        "model_flops_per_gpu": flops,
        "utilisation": flops / gpu.peak(recipe.precision),
        "days": seconds / _SECONDS_PER_DAY,
    }
