"""Formats a plan as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from mtnlg_train.planner.memory import KINDS
from mtnlg_train.planner.search import argument
from mtnlg_train.planner.units import GIB, figure, flops, size

_MAX_LAYOUTS, _MAX_STAGES = 8, 6
_HEADINGS = {"as written": "As written", "fastest": "The fastest layout", "smallest": "The layout that needs least"}


def plan_text(plan: dict[str, Any]) -> str:
    parts = [_job(plan), _layout(plan)]
    if plan["gpu"]:
        parts += [_ranking(plan), _serving(plan)]
    return "\n\n".join([*("\n".join(lines) for lines in parts), _caveat(plan)])


def _job(plan: dict[str, Any]) -> Iterator[str]:
    model, gpu = plan["model"], plan["gpu"]
    active = f", {plan['active_parameters']:,} of them active" * (plan["active_parameters"] < plan["parameters"])
    yield (
        f"{plan['name']}: {plan['parameters']:,} parameters{active} "
        f"({model['layers']} layers, hidden {model['hidden']}, {model['heads']} heads)"
    )
    yield (
        f"{plan['gpus']:,} x {gpu['name'] if gpu else 'CPU rank'}, {plan['precision']}, "
        f"{plan['batch']:,} x {plan['context']:,} tokens a step, {plan['tokens']:,} tokens in {plan['steps']:,} steps"
    )
    if plan["assumed"]:
        yield f"With no recipe, this assumes the {_listed(plan['assumed'])}. Give your own as key=value."
    yield f"A checkpoint takes {size(plan['checkpoint_bytes'])}."
    for error in plan["problems"]:
        yield f"The recipe cannot run as written: {error}"


def _layout(plan: dict[str, Any]) -> Iterator[str]:
    layout, gpu = plan["layout"], plan["gpu"]
    keys = ("micro_batch", "recompute", "zero", "interleave", "sequence_parallel", "offload")
    settings = [argument(key, layout[key]) for key in keys[:3]]
    settings += [argument(key, layout[key]) for key in keys[3:] if str(layout[key]) not in ("1", "False")]
    yield f"{_HEADINGS[plan['chosen']]}: tp={layout['tp']} pp={layout['pp']} dp={layout['dp']} {' '.join(settings)}"
    verdict = ""
    if gpu:
        too_large = layout["peak_bytes"] > gpu["memory"] * GIB
        outcome = "fits" if layout["fits"] else "DOES NOT FIT" if too_large else "leaves TOO LITTLE to spare"
        verdict = f", of {size(gpu['memory'] * GIB)}: it {outcome}"
    yield f"  Memory     {size(layout['peak_bytes'])} on the fullest rank{verdict}"
    yield f"  Host       {size(layout['host_bytes'])} on the fullest host, during a save"
    if gpu:
        parts = [f"{name.replace('_', ' ')} {figure(part)}" for name, part in layout["seconds"].items() if part]
        yield f"  Step       {figure(layout['step_seconds'])} s: {', '.join(parts)}"
        if layout["pp"] > 1:
            yield f"  Bubble     {layout['bubble']:.1%} on top of {layout['micro_batches']:,} micro-batches' work"
        yield (
            f"  Speed      {figure(layout['tokens_per_s'])} tokens/s; {flops(layout['model_flops_per_gpu'])} a GPU, "
            f"{layout['utilisation']:.0%} of its peak"
        )
        days = layout["days"]
        yield f"  Training   {figure(days)} days" if days >= 1 else f"  Training   {figure(days * 24)} hours"
    yield ""
    yield from _memory(layout["memory"], layout["peak_bytes"])


def _memory(ranks: Sequence[dict[str, Any]], peak: int) -> Iterator[str]:
    unit, scale, digits = ("GiB", GIB, 1) if peak >= 2 * GIB else ("MiB", 1 << 20, 0)
    shown = ranks
    if len(ranks) > _MAX_STAGES:
        fullest = max(ranks, key=lambda rank: rank["total"])
        shown = [ranks[index] for index in sorted({0, 1, fullest["pp_rank"], len(ranks) // 2, len(ranks) - 1})]
    kinds = (*KINDS, "total")
    rows = [
        [str(rank["pp_rank"]), str(rank["blocks"]), *(f"{rank[kind] / scale:,.{digits}f}" for kind in kinds)]
        for rank in shown
    ]
    yield from _table(["pp rank", "blocks", *KINDS, f"total {unit}"], rows)
    if len(shown) < len(ranks):
        yield f"  --json lists all {len(ranks)} pipeline ranks."


def _ranking(plan: dict[str, Any]) -> Iterator[str]:
    ranking = plan["ranking"]
    if not ranking:
        yield f"No layout fits on {plan['gpus']:,} x {plan['gpu']['name']} with the keys given here."
        if replica := plan["smallest_replica"]:
            yield (
                f"One replica fits on {replica['tp'] * replica['pp']:,}: --tp {replica['tp']} --pp {replica['pp']} "
                f"micro_batch=1 recompute=full{' sequence_parallel=true' * replica['sequence_parallel']}."
            )
        return
    count = f" ({_MAX_LAYOUTS} of {len(ranking)})" if len(ranking) > _MAX_LAYOUTS else ""
    yield f"Layouts that fit, each with its fastest settings{count}:"
    rows = [
        [
            figure(layout["step_seconds"]),
            figure(layout["days"]),
            f"{layout['utilisation']:.0%}",
            f"{layout['bubble']:.0%}",
            f"{layout['peak_bytes'] / GIB:,.1f}",
        ]
        for layout in ranking[:_MAX_LAYOUTS]
    ]
    arguments = ["arguments for mtnlg-train", *(layout["arguments"] for layout in ranking)]
    lines = _table(["step, s", "days", "of peak", "bubble", "GiB"], rows)
    yield from (f"{line}  {text}" for line, text in zip(lines, arguments, strict=False))


def _serving(plan: dict[str, Any]) -> Iterator[str]:
    if not (serving := plan["serving"]):
        yield f"No layout of {plan['gpu']['name']} serves it: one layer is too large for a host."
        return
    count = serving["tp"] * serving["pp"]
    cache = f" and a cache of {serving['cache_tokens']:,} tokens" if serving["cache_tokens"] else ""
    yield (
        f"To serve it in 16 bits: {count:,} GPU{'s' * (count > 1)} (--tp {serving['tp']} --pp {serving['pp']}), with "
        f"{size(serving['weight_bytes'])} of weights on the fullest{cache}."
    )


def _caveat(plan: dict[str, Any]) -> str:
    if not plan["gpu"]:
        return "These are predictions. For a CPU, only memory is predicted."
    shown = [plan["layout"], *plan["ranking"][:_MAX_LAYOUTS]]
    text = "These are predictions. Times are calibrated on Megatron-LM's published A100 runs, not on this trainer."
    if any(layout["zero"] > 1 for layout in shown) and plan["gpus"] > plan["gpu"]["per_host"]:
        text += "\nThey are optimistic for zero=2 and zero=3 across many hosts."
    return text


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    for row in (head, *rows):
        yield "  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
