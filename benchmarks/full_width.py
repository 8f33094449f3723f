"""Reshards and serves one random layer of MT-NLG's width, and says whether each limit holds.

The reshard and the plain copy are interleaved. Both start with a cold page cache, and sync what they write.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal
from torch.nn import functional

from convert import copy_weights
from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.parallel import regions
from mtnlg.parallel.layout import ParallelLayout
from mtnlg.parallel.regions import Region
from mtnlg.parallel.sharding import HEAD_OUTPUT, TOKEN_EMBEDDING, ParamSpec, parameter_count
from mtnlg.presets import GPT2_TOKENIZER, PRESETS
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.cli import positive_int, run_command, unwind_on_termination
from mtnlg.weights.base import CHUNK_ELEMENTS, Weights
from mtnlg.weights.safetensors_io import as_integers
from mtnlg.weights.scratch import Scratch
from mtnlg_convert.streams import Streams
from mtnlg_convert.writers import write_checkpoint
from soaking.server import NAME, TIMEOUT, serving

MT_NLG = PRESETS["mt-nlg-530b"]
PROMPT, NEW_TOKENS = "Megatron and Turing were joined to train one very wide model, which", 16
MEMORY_LIMIT, TIME_LIMIT = 2 * 10**9, 2.0
ERROR_LIMIT = 0.1  # Of the logits' spread. A model that computes something else is off by more than 1.
# Unlike ru_maxrss, VmHWM does not start at the parent's size.
CONVERT_AND_TELL_PEAK = """
import atexit, pathlib
from mtnlg_convert.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    heads = f"each is {MT_NLG.head_size} wide; 8 or more, with fewer for a quick check (default: %(default)s)"
    add("--heads", type=positive_int, default=MT_NLG.heads, help=heads)
    add("--rounds", type=positive_int, default=3, help="of the copy and the reshard (default: %(default)s)")
    add("--scratch", type=Path, help="a folder on the disk to measure (default: the system's temporary folder)")
    return parser.parse_args()


class PooledWeights(Weights):
    """Each row is a run of one pool of noise, so making the model costs no more than copying it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        noise = torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))
        self._pool = as_integers((noise * config.init_std).bfloat16())

    def _dtype(self, entry: ParamSpec, state: str) -> torch.dtype:
        return torch.bfloat16

    def _fill(self, entry: ParamSpec, state: str, region: Region, out: torch.Tensor) -> None:
        rows, columns = region if len(region) == 2 else (range(1), region[0])
        for row, target in zip(rows, np.atleast_2d(as_integers(out)), strict=True):
            start = zlib.crc32(f"{entry.name}/{row}".encode()) % (len(self._pool) - entry.shape[-1])
            target[:] = self._pool[start + columns.start : start + columns.stop]
        if entry.init_mean:
            out += entry.init_mean


def reference_logits(weights: Weights, ids: list[int]) -> torch.Tensor:
    """The one layer in fp32, a few rows of each matrix at a time."""
    config, stored, widened = weights.config, Scratch(), Scratch()

    def linear(name: str, inputs: torch.Tensor) -> torch.Tensor:
        outputs = torch.empty(len(inputs), weights.table[f"{name}.weight"].shape[0])
        for rows in regions.row_chunks(regions.whole(weights.table[f"{name}.weight"].shape), CHUNK_ELEMENTS):
            part = weights.read(f"{name}.weight", rows, scratch=stored)
            outputs[:, regions.index(rows)[0]] = inputs @ widened.tensor(part.shape, torch.float32).copy_(part).T
        return outputs + weights.read(f"{name}.bias") if f"{name}.bias" in weights.table else outputs

    def norm(name: str, inputs: torch.Tensor) -> torch.Tensor:
        gain, bias = (weights.read(f"{name}.{kind}").float() for kind in ("weight", "bias"))
        return functional.layer_norm(inputs, gain.shape, gain, bias, config.norm_eps)

    columns = range(config.hidden)
    hidden = torch.cat([weights.read(TOKEN_EMBEDDING, (range(token, token + 1), columns)) for token in ids]).float()
    hidden += weights.read("embedding.positions.weight", (range(len(ids)), columns))
    qkv = linear("blocks.0.qkv", norm("blocks.0.attention_norm", hidden)).view(len(ids), 3, config.heads, -1)
    mixed = functional.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), is_causal=True)
    hidden += linear("blocks.0.attention_output", mixed.transpose(0, 1).flatten(1))
    expanded = linear("blocks.0.mlp_up", norm("blocks.0.mlp_norm", hidden))
    hidden += linear("blocks.0.mlp_down", functional.gelu(expanded, approximate="tanh"))
    return linear(HEAD_OUTPUT.removesuffix(".weight"), norm("head.norm", hidden))


def timed_from_disk(source: Path, out: Path, job: Callable[[], object]) -> float:
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    for path in source.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def measure_reshard(source: Path, out: Path, rounds: int) -> list[bool]:
    """Leaves the resharded model in `out`."""
    peaks, ratios = [], []

    def reshard() -> None:
        command = [sys.executable, "-c", CONVERT_AND_TELL_PEAK, str(source), str(out), "--tp", "4"]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if result.returncode:
            raise MtnlgError(f"mtnlg-convert ended with status {result.returncode}.")
        peaks.append(1024 * int(result.stdout.split()[-1]))

    for number in range(1, rounds + 1):
        copying = timed_from_disk(source, out, lambda: copy_weights(source, out))
        resharding = timed_from_disk(source, out, reshard)
        ratios.append(resharding / copying)
        print(f"Round {number}: copy {copying:.1f} s, tp=8 to tp=4 with its comparison {resharding:.1f} s", flush=True)
    ratio, peak = statistics.median(ratios), max(peaks)
    return [
        verdict(f"Time: {ratio:.2f}x the copy's, limit {TIME_LIMIT:g}x", ratio <= TIME_LIMIT),
        verdict(f"Peak memory: {decimal(peak)}, limit {decimal(MEMORY_LIMIT)}", peak < MEMORY_LIMIT),
    ]


def measure_serving(model: Path, ids: list[int], expected: torch.Tensor) -> list[bool]:
    start = time.perf_counter()
    with serving(str(model), ["--tp", "8", "--quantize", "int8"]) as server:
        print(f"mtnlg-serve --tp 8 --quantize int8 was ready in {time.perf_counter() - start:.0f} s", flush=True)

        def complete(**fields: object) -> dict:
            with closing(HTTPConnection(server.http_address, timeout=TIMEOUT)) as connection:
                body = json.dumps({"model": NAME, "prompt": ids} | fields)
                try:
                    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
                    if (reply := connection.getresponse()).status == 200:
                        return json.load(reply)
                    failure = f"The server answered {reply.status}: {reply.read().decode()}"
                except (OSError, HTTPException) as error:
                    failure = f"The server did not answer ({error!r})."
                raise MtnlgError("\n".join([failure, *server.log_errors()]))

        scored = complete(max_tokens=0, echo=True, logprobs=0)["choices"][0]["logprobs"]["token_logprobs"][1:]
        start = time.perf_counter()
        written = complete(max_tokens=NEW_TOKENS, ignore_eos=True, seed=0)["usage"]["completion_tokens"]
        rate, memory = written / (time.perf_counter() - start), sum(server.memory().values()) * 2**20
        server.stop()
    wanted = expected.log_softmax(1)[range(len(ids) - 1), ids[1:]]
    error = ((torch.tensor(scored) - wanted).square().mean().sqrt() / expected.std()).item()
    return [
        verdict(f"Generated {written} tokens at {rate:.1f} tokens/s, in {decimal(int(memory))}", written == NEW_TOKENS),
        verdict(f"Logprobs beside fp32: error {error:.3f} of the spread, limit {ERROR_LIMIT:g}", error <= ERROR_LIMIT),
    ]


def verdict(text: str, holds: bool) -> bool:
    print(f"{'ok' if holds else 'FAILED':<8}{text}", flush=True)
    return holds


def main() -> int:
    arguments = parse_arguments()
    hidden = arguments.heads * MT_NLG.head_size
    sizes = {"layers": 1, "heads": arguments.heads, "kv_heads": arguments.heads, "hidden": hidden, "ffn": 4 * hidden}
    config = MT_NLG.model_copy(update=sizes | {"init_std": (3 * hidden) ** -0.5})
    ParallelLayout(tp=8).check(config)
    size = 2 * parameter_count(config)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        if (free := shutil.disk_usage(name).free) < (needed := int(2.05 * size)):
            raise MtnlgError(f"This needs {decimal(needed)} of disk, and {decimal(free)} is free. Use --scratch.")
        source, out = Path(name) / "tp8", Path(name) / "tp4"
        print(f"One layer, {hidden:,} wide, with {config.heads} heads: {decimal(size)} in bf16", flush=True)
        weights, tokenizer = PooledWeights(config), Tokenizer.load(GPT2_TOKENIZER)
        write_checkpoint(source, Streams(weights, None, weights_only=True), ParallelLayout(tp=8), tokenizer)
        holds = measure_reshard(source, out, arguments.rounds)
        shutil.rmtree(source)
        ids = tokenizer.encode(PROMPT)
        holds += measure_serving(out, ids, reference_logits(weights, ids))
    return int(not all(holds))


if __name__ == "__main__":
    unwind_on_termination()
    run_command("benchmarks/full_width.py", main)
