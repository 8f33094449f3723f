"""Interleaved timing of a feature and its baseline."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from genbench.workloads import Workload
from mtnlg.loader import find_model
from mtnlg_serve import LLM

GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}


def plain_llm(args: Namespace, **settings: Any) -> LLM:
    """With no prefix cache or speculation, unless `settings` say so."""
    return LLM(args.model, quantize=args.quantize, **{"prefix_cache": False, "speculate": False} | settings)


def prompts_of(args: Namespace, workload: Workload, number: object) -> list[list[int]]:
    return workload.prompts(find_model(args.model).config.vocab, f"round {number}")


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    time.sleep(0.01)  # Until the last contestant's threads have stopped spinning.
    start = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - start, result


def compare(rounds: int, ours: Callable[[int], float], baseline: Callable[[int], float]) -> str:
    """How many times as fast `ours` is. Each gives the seconds of a round; round 0 only warms up."""
    pairs = []
    for number in range(rounds + 1):
        seconds = {each: each(number) for each in ([ours, baseline] if number % 2 else [baseline, ours])}
        pairs.append((seconds[ours], seconds[baseline]))
    ratios = [theirs / mine for mine, theirs in pairs[1:]]
    mine, theirs = (1000 * statistics.median(column) for column in zip(*pairs[1:], strict=True))
    ranked = sorted(ratios)
    spread = f"quartiles {ranked[rounds // 4]:.2f} and {ranked[-1 - rounds // 4]:.2f}"
    return f"{statistics.median(ratios):.2f}x as fast ({spread}); {mine:.1f} ms against {theirs:.1f} ms"
