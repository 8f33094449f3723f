"""The server's engine on random weights: its self-check at real widths, and its speed."""

import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from io import StringIO
from itertools import count
from typing import Any, NamedTuple

from genbench import gpu
from genbench.roofline import Shape, step_cost
from gpucheck.host import CheckFailed, Host
from gpucheck.runner import CHECK_THREADS
from gpucheck.shapes import shape
from mtnlg.config import ModelConfig
from mtnlg.loader import ModelSource
from mtnlg.parity import cases
from mtnlg_serve.backends.base import GRAPH_TOKENS
from mtnlg_serve.engine.messages import Request, SamplingParams
from mtnlg_serve.executor.deployment import plan_deployment
from mtnlg_serve.executor.engine_client import EngineClient, InprocClient, MultiprocClient
from mtnlg_serve.executor.self_check import check_engine
from mtnlg_serve.settings import read_settings


class _Load(NamedTuple):
    prompt: int
    new_tokens: int
    long_prompt: int
    streams: int
    rounds: int  # The best counts. The first also compiles kernels.


_REAL, _TOY = _Load(128, 128, 8192, 256, 3), _Load(2, 3, 8, 2, 1)
_LONG_TEXT = GRAPH_TOKENS * 5 // 8  # Two are prefilled with no graph, and with matrices dequantized for cuBLAS.
_request_ids = count()


def self_check(host: Host, width: str, precision: str, tp: int = 1, pp: int = 1) -> str:
    """Two layers hold every kernel and every shape that the whole model has."""
    config = ModelConfig(**shape(width, host.is_toy, layers=pp if host.is_toy else 2))
    if is_long := width == "llama-8b" and tp * pp == 1:
        cases.GPU_LENGTH = _LONG_TEXT  # This process is the rank.
    # Several checks share a GPU, so none may take all of its memory.
    small = {"step_tokens": 2048 if is_long else 512, "threads": CHECK_THREADS * tp * pp}
    small |= {} if config.is_encoder else {"cache_tokens": 4096}
    with _engine(host, config, precision, True, tp=tp, pp=pp, **small) as client:
        try:
            with redirect_stdout(said := StringIO()):
                check_engine(client, config, _TOY.streams if host.is_toy else 16)
        finally:
            print(said.getvalue(), end="")
    return "; ".join(" ".join(line.split()) for line in said.getvalue().splitlines() if " error " in line)


def measure_peaks(host: Host) -> str:
    peaks = gpu.measure_peaks("cpu", 64) if host.is_toy else gpu.measure_peaks()
    host.record("peak bytes/s", peaks["bandwidth"])
    host.record("peak FLOP/s", peaks["bf16"])
    return f"{peaks['bandwidth'] / 1e9:,.0f} GB/s, {peaks['bf16'] / 1e12:,.0f} TFLOP/s"


def time_one_stream(host: Host, label: str, precision: str, tp: int = 1) -> str:
    with _engine(host, config := _llama(host), precision, tp=tp) as client:
        return _one_stream(host, client, config, label)


def time_bf16(host: Host) -> str:
    config, load = _llama(host), _TOY if host.is_toy else _REAL
    widths = config.heads * config.head_size, config.kv_heads * config.head_size, 3 * config.hidden * config.ffn
    sizes = Shape(config.layers, config.hidden, *widths, config.vocab)
    host.record("bytes a token", step_cost(sizes, "bf16", 1, load.prompt + load.new_tokens // 2, 1).read_bytes)
    with _engine(host, config, "bf16") as client:
        found = _one_stream(host, client, config, "bf16")
        seconds = min(_generate(client, config, 1, load.long_prompt, 3)[0] for _ in range(load.rounds))
        _, matmuls, attention = step_cost(sizes, "bf16", 1, 0, load.long_prompt)
        host.record("prefill FLOP/s", (matmuls + attention) / seconds)
        for name, sampling in {"greedy": {}, "top-p": {"temperature": 1.0, "top_p": 0.9}}.items():
            host.record(f"{name} tokens/s", _decode_rate(client, config, load, load.streams, **sampling))
    return f"{found}; a prompt of {load.long_prompt:,} in {seconds * 1e3:,.0f} ms"


def _llama(host: Host) -> ModelConfig:
    return ModelConfig(**shape("llama-8b", host.is_toy, **{"context": 16} if host.is_toy else {}))


@contextmanager
def _engine(
    host: Host, config: ModelConfig, precision: str, checked: bool = False, pp: int = 1, **settings: Any
) -> Iterator[EngineClient]:
    settings["quantize" if precision.startswith("int") else "dtype"] = precision
    if host.is_toy:
        settings["step_tokens"] = 16
        settings |= {} if config.is_encoder else {"cache_tokens": 64, "overlap": pp == 1}  # As on a GPU.
    source, began = ModelSource(host.scratch, "dummy", config), time.perf_counter()
    deployment = plan_deployment(source, read_settings(backend="cuda", pp=pp, **settings), self_check=checked)
    with closing((InprocClient if deployment.settings.ranks == 1 else MultiprocClient)(deployment)) as client:
        print(f"Loaded in {time.perf_counter() - began:.0f} s: {client.ready.description}")
        yield client


def _one_stream(host: Host, client: EngineClient, config: ModelConfig, label: str) -> str:
    rate = _decode_rate(client, config, _TOY if host.is_toy else _REAL, 1)
    host.record(f"{label} 1 stream tokens/s", rate)
    return f"1 stream at {rate:,.1f} tokens/s"


def _decode_rate(client: EngineClient, config: ModelConfig, load: _Load, streams: int, **sampling: float) -> float:
    rounds = range(load.rounds)
    return max(_generate(client, config, streams, load.prompt, load.new_tokens, **sampling)[1] for _ in rounds)


def _generate(
    client: EngineClient, config: ModelConfig, streams: int, prompt: int, new_tokens: int, **options: float
) -> tuple[float, float]:
    """The seconds until every stream has a token, and the tokens/s from then until the first of them ends."""
    sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **{"temperature": 0.0} | options)
    requests = []
    for number in (next(_request_ids) for _ in range(streams)):
        ids = random.Random(number).choices(range(config.vocab), k=prompt)  # Never in the prefix cache.
        fields = {"id": number, "seed": number, "prompt": ids, "sampling": sampling, "max_tokens": new_tokens}
        requests.append(Request(**fields, incremental=True))
    began, started, ended, tokens, marks = time.perf_counter(), set(), 0, 0, []
    client.add(requests)
    while ended < streams:
        for output in client.next_outputs():
            if output.finish_reason == "error":
                raise CheckFailed("The model gave logits that are not finite.")
            started.add(output.request)
            ended, tokens = ended + bool(output.finish_reason), tokens + len(output.tokens)
        if len(started) == streams and (not ended or len(marks) < 2):
            marks.append((time.perf_counter(), tokens))
    if tokens != streams * new_tokens or len(marks) < 2:
        raise CheckFailed(f"{streams} streams gave {tokens} tokens, in {len(marks)} outputs that could be timed.")
    (start, before), (stop, after) = marks[0], marks[-1]
    return start - began, (after - before) / (stop - start)
