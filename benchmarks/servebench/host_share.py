"""The host's share of a GPU's step: the overlapping engine and the cuda back end's Python, with a null device.

It leaves out what only a GPU can time: a graph's launch, a kernel's, and pinning a few kilobytes.
"""

import gc
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from mtnlg.config import ModelConfig
from mtnlg.parallel.groups import SingleRankGroup
from mtnlg.parallel.layout import heads_of
from mtnlg_serve.backends.base import BackendOptions, ForwardBatch
from mtnlg_serve.backends.cuda import logits
from mtnlg_serve.backends.cuda.input_buffers import InputBuffers
from mtnlg_serve.engine.messages import Request, SamplingParams
from mtnlg_serve.engine.overlap_engine import OverlappingEngine
from mtnlg_serve.engine.scheduler import SchedulerConfig
from mtnlg_serve.engine.step_budget import StepCosts

LLAMA_8B = ModelConfig(
    family="llama", layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, context=8192, vocab=128256
)
STREAMS, TOKENS, LIMIT_MS = 256, 1024, 2
SAMPLINGS: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "top-p": {"top_p": 0.9}}
PROMPTS = {"long prompts": TOKENS - 64, "short prompts": 400}  # The scheduler treats short calls apart.
_STEPS_IN_ROUND = 16  # Each stream takes a new block in one of them.
_OPTIONS = BackendOptions("bf16", None, 1, (), STREAMS * 128, 8192, max_sequences=STREAMS)


class NullBackend:
    group = device_group = SingleRankGroup()
    device, vocab, ids, description = torch.device("cpu"), LLAMA_8B.vocab, range(LLAMA_8B.vocab), "null"

    def __init__(self) -> None:
        self._buffers = InputBuffers(LLAMA_8B, heads_of(LLAMA_8B, 1, 0), _OPTIONS, self.device)
        self._values = torch.zeros(1).expand(STREAMS, self.vocab)

    def forward(self, batch: ForwardBatch) -> logits.CudaLogits:
        self._buffers.write(batch)
        return logits.CudaLogits(self._values[: len(batch.logits_indices)], self.ids)

    def copy_block(self, source: int, target: int) -> None:
        pass


def warm_engine(prompt_tokens: int, options: dict[str, Any]) -> OverlappingEngine:
    """Each stream is a call of its own, and they have reached about `TOKENS` tokens."""
    config = SchedulerConfig(_OPTIONS.num_blocks, _OPTIONS.step_tokens, STREAMS, True, StepCosts.of(LLAMA_8B, True))
    backend: Any = NullBackend()
    engine, sampling = OverlappingEngine(backend, config), SamplingParams(**options)
    for stream in range(STREAMS):
        prompt = [stream] * (prompt_tokens + stream % _STEPS_IN_ROUND)
        engine.add(Request(id=stream, prompt=prompt, sampling=sampling, max_tokens=4096, seed=stream, incremental=True))
    while len(running := engine.scheduler.running) < STREAMS or min(len(x.tokens) for x in running) < TOKENS:
        engine.step()
    return engine


def step_seconds(engine: OverlappingEngine) -> float:
    """Of this thread's CPU time, with a share of taking the outputs."""
    start = time.thread_time()
    for _ in range(_STEPS_IN_ROUND):
        engine.step()
    outputs = engine.take_outputs()
    seconds = time.thread_time() - start
    assert sum(len(output.tokens) for output in outputs) >= STREAMS * _STEPS_IN_ROUND
    return seconds / _STEPS_IN_ROUND


def measure(args: Namespace) -> Iterator[str]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The null device's copies would wake others.
    gc.freeze()  # As a worker does.
    with mock.patch.object(logits, "find_best", lambda values, first_id, queries: torch.ones(len(queries), 3)):
        for name, options in SAMPLINGS.items():
            for kind, prompt_tokens in PROMPTS.items():
                engine = warm_engine(prompt_tokens, options)
                rounds = [1000 * step_seconds(engine) for _ in range(args.rounds + 1)][1:]
                median, spread = statistics.median(rounds), f"{min(rounds):.2f} to {max(rounds):.2f}"
                verdict = f"{'under' if median < LIMIT_MS else 'OVER'} {LIMIT_MS} ms"
                yield f"{STREAMS} streams of {TOKENS:,}, {name}, {kind}: {median:.2f} ms a step ({spread}), {verdict}"
    gc.unfreeze()
    torch.set_num_threads(threads)
