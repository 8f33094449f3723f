"""The prefix cache, tensor ranks, and how time grows with the load."""

import json
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from genbench.paths import model_folder
from genbench.roofline import Shape, step_cost
from genbench.workloads import WORKLOADS, Workload
from mtnlg_serve import LLM
from mtnlg_serve.backends.base import ForwardBatch, Logits
from servebench.timing import GREEDY, compare, plain_llm, prompts_of, timed


def seconds_of(args: Namespace, llm: LLM, workload: Workload, number: int) -> float:
    return timed(llm.generate, prompts_of(args, workload, number), max_tokens=workload.new_tokens, **GREEDY)[0]


def prefix_cache(args: Namespace) -> Iterator[str]:
    (shots,) = prompts_of(args, Workload(1, 900, 1), "shots")

    def first_token(llm: LLM, number: int) -> float:
        return timed(llm.generate, shots + prompts_of(args, Workload(1, 20, 1), number)[0], max_tokens=1)[0]

    def scoring(llm: LLM, calls: int, number: int) -> float:
        choices = prompts_of(args, Workload(4, 8, 1), number)
        return sum(timed(llm.score, shots, choices[call::calls])[0] for call in range(calls))

    with plain_llm(args, prefix_cache=True) as warm, plain_llm(args) as cold:
        result = compare(args.rounds, partial(first_token, warm), partial(first_token, cold))
        yield f"the first token after 900 shared and 20 new ones, against no cache: {result}"
        result = compare(args.rounds, partial(scoring, cold, 1), partial(scoring, cold, 4))
        yield f"4 choices after 900 tokens, against one at a time: {result}"


def ranks(args: Namespace) -> Iterator[str]:
    threads = max(2, len(os.sched_getaffinity(0)) // 2 * 2)
    with plain_llm(args, tp=2, threads=threads) as split, plain_llm(args, threads=threads) as whole:
        for name, workload in WORKLOADS.items():
            contestants = (partial(seconds_of, args, llm, workload) for llm in (split, whole))
            yield f"{name}, tp=2 against tp=1, on {threads} threads: {compare(args.rounds, *contestants)}"


def scaling(args: Namespace) -> Iterator[str]:
    shape = Shape.from_config(json.loads((model_folder(args.model) / "config.json").read_text()))
    with plain_llm(args) as llm:
        backend, passes = llm._client._engine.backend, []
        forward = backend.forward

        def timed_forward(step: ForwardBatch) -> Logits:
            start = time.perf_counter()
            logits = forward(step)
            passes.append(time.perf_counter() - start)
            return logits

        def token_seconds(context: int, number: int) -> float:
            seconds_of(args, llm, Workload(1, context, 17), number)
            return statistics.median(passes[-16:])

        def engine_seconds(requests: int, number: int) -> float:
            passes.clear()
            return seconds_of(args, llm, Workload(requests, 8, 8), number) - sum(passes)

        backend.forward = timed_forward
        short = min(llm.context - 17, 4000) // 10
        work = [step_cost(shape, args.quantize, 1, context, 1)[0] for context in (short, 10 * short)]
        result = compare(args.rounds, partial(token_seconds, short), partial(token_seconds, 10 * short))
        yield f"a token after {short} against {10 * short}, which reads {work[1] / work[0]:.2f}x the bytes: {result}"
        result = compare(args.rounds, partial(engine_seconds, 25), partial(engine_seconds, 250))
        yield f"all but the forward passes, for 25 requests against 250: {result}"
