"""Scoring speed beside lm-evaluation-harness's transformers back end, on the same requests at the same precision.

Each side is timed from the harness's text requests to their scores, after loading and a warm-up on other items.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import positive_int, run_command

WORKLOADS = {"piqa": (5, 32), "race-h": (0, 10)}  # Shots, and items by default.
PROBE_TOKENS = 4096
FP32_TOLERANCE = 1e-3
TORCH_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass
class Work:
    seconds: float = 0.0
    tokens: int = 0  # Through the layers.
    rows: int = 0  # Of logits.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="openai-community/gpt2", help="a Hugging Face folder or name (default: %(default)s)")
    add("--data", type=Path, help="as for mtnlg-eval (default: the hub)")
    add("--dtype", choices=list(TORCH_TYPES), default="fp32", help="of both sides (default: %(default)s)")
    add("--threads", type=positive_int, help="of both sides (default: one for each core)")
    add("--limit", type=positive_int, help="items of each task (default: 32 of PiQA and 10 of RACE-h)")
    add("--json", type=Path, help="also write the figures here")
    return parser.parse_args()


@contextmanager
def counting(peer: Any) -> Iterator[Work]:
    """Times its body, and counts what either side computes in it; of ours, only on the cpu back end."""
    from mtnlg_serve.backends.cpu.backend import CpuBackend

    work, forward, call = Work(), CpuBackend.forward, peer._model_call

    def ours(backend: CpuBackend, step: Any, *rest: Any) -> Any:
        work.tokens, work.rows = work.tokens + len(step.tokens), work.rows + len(step.logits_indices)
        return forward(backend, step, *rest)

    def theirs(inputs: Any) -> Any:
        work.tokens, work.rows = work.tokens + inputs.numel(), work.rows + inputs.numel()
        return call(inputs)

    with mock.patch.object(CpuBackend, "forward", ours), mock.patch.object(peer, "_model_call", theirs):
        started = time.perf_counter()
        yield work
        work.seconds = time.perf_counter() - started


def length(peer: Any, request: Any) -> int:
    return min(len(peer.tok_encode("".join(request.args))) - 1, peer.max_length)


def best_batch_size(peer: Any, requests: list[Any]) -> tuple[int, dict[int, float]]:
    """By tokens a second, padding included, on requests of middling length. It doubles while that might pay."""
    ordered = sorted(requests, key=lambda request: length(peer, request))
    middle = len(ordered) // 2
    speeds: dict[int, float] = {}
    size = 1
    while size <= len(ordered) and (size <= 4 or speeds[size // 2] > 0.97 * max(speeds.values())):
        count = max(size, min(PROBE_TOKENS // length(peer, ordered[middle]), len(ordered)) // size * size)
        peer.batch_size_per_gpu = size
        with counting(peer) as work:
            peer.loglikelihood(ordered[middle - count // 2 :][:count], disable_tqdm=True)
        speeds[size] = work.tokens / work.seconds
        size *= 2
    return max(speeds, key=speeds.__getitem__), speeds


def errors_against_fp64(peer: Any, requests: list[Any], ours: list[Any], theirs: list[Any]) -> list[dict[str, float]]:
    """Where the two differ by over the tolerance, each one's error against the peer in fp64."""
    apart = [(r, a, b) for r, (a, _), (b, _) in zip(requests, ours, theirs, strict=True) if abs(a - b) > FP32_TOLERANCE]
    peer.model.double()
    exact = [peer.loglikelihood([request], disable_tqdm=True)[0][0] for request, _, _ in apart]
    peer.model.float()
    return [{"mtnlg": a - x, "transformers": b - x} for (_, a, b), x in zip(apart, exact, strict=True)]


def compare(ours: Any, peer: Any, name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    from lm_eval.api.instance import Instance

    from mtnlg_eval.evaluation import build_evaluator
    from mtnlg_eval.tasks.base import Options
    from mtnlg_eval.tasks.catalog import TASKS
    from mtnlg_eval.tasks.data import load_data

    shots, items = WORKLOADS[name][0], arguments.limit or WORKLOADS[name][1]
    ((task, data),) = load_data([TASKS[name]], arguments.data, shots)
    sampled = build_evaluator(task, data, Options(shots=shots, limit=items + 1), ours).items
    warm_up, *timed = ([Instance("loglikelihood", {}, pair, 0) for pair in item.request] for item in sampled)
    requests = [request for item in timed for request in item]
    for side in (ours, peer):
        side.loglikelihood(warm_up, disable_tqdm=True)
    peer.batch_size_per_gpu, speeds = best_batch_size(peer, requests)
    with counting(peer) as our_work:
        our_scores = ours.loglikelihood(requests, disable_tqdm=True)
    with counting(peer) as their_work:
        their_scores = peer.loglikelihood(requests, disable_tqdm=True)
    # A whole task has more requests of each length than a sample, so the peer's padding is not held against it.
    unpadded = min(1.0, sum(length(peer, request) for request in requests) / their_work.tokens)
    return {
        "task": f"{name}, {shots}-shot",
        "items": len(timed),
        "mtnlg": vars(our_work),
        "transformers": vars(their_work),
        "batch_size": peer.batch_size_per_gpu,
        "probed_tokens_per_s": speeds,
        "padding": 1 - unpadded,
        "speed_up": their_work.seconds * unpadded / our_work.seconds,
        "largest_difference": max(abs(a - b) for (a, _), (b, _) in zip(our_scores, their_scores, strict=True)),
        "disputes": errors_against_fp64(peer, requests, our_scores, their_scores) if arguments.dtype == "fp32" else [],
    }


def show(found: dict[str, Any]) -> None:
    probes = ", ".join(f"{size}: {speed:,.0f}" for size, speed in found["probed_tokens_per_s"].items())
    print(f"\n{found['task']}, {found['items']} items. The peer's tokens/s by batch size: {probes}")
    for side in ("mtnlg", "transformers"):
        print("  {:<13}{seconds:8.2f} s {tokens:9,} tokens {rows:9,} rows of logits".format(side, **found[side]))
    print(
        f"  {found['speed_up']:.2f}x against batch size {found['batch_size']}, without its {found['padding']:.0%} of "
        f"padding. Log-likelihoods differ by at most {found['largest_difference']:.1e}.",
        flush=True,
    )
    for errors in found["disputes"]:
        print("  Against fp64, mtnlg is off by {mtnlg:+.1e} and transformers by {transformers:+.1e}.".format(**errors))


def main(arguments: argparse.Namespace) -> None:
    import torch
    from lm_eval.models.huggingface import HFLM

    from mtnlg.loader import find_model
    from mtnlg_eval.model import MtnlgLM

    folder, threads = str(find_model(arguments.model).folder), arguments.threads or torch.get_num_threads()
    with closing(MtnlgLM(folder, dtype=arguments.dtype, threads=threads)) as ours:
        peer = HFLM(folder, dtype=TORCH_TYPES[arguments.dtype], device="cuda" if torch.cuda.is_available() else "cpu")
        torch.set_num_threads(threads)
        print(f"{arguments.model}: {ours.engine.description}; transformers on {peer.device}, {threads} threads")
        results = []
        for name in WORKLOADS:
            results.append(compare(ours, peer, name, arguments))
            show(results[-1])
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))
    if any(abs(errors["mtnlg"]) > FP32_TOLERANCE for found in results for errors in found["disputes"]):
        raise MtnlgError("Our scores are wrong by more than 0.001, so the times cannot be compared.")


if __name__ == "__main__":
    parsed = parse_arguments()
    run_command("evaluate", lambda: main(parsed))
