"""Resident memory, against the weights and the cache in use."""

import json
import re
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from genbench.paths import BENCHMARKS, REPO
from genbench.workloads import WORKLOADS
from mtnlg.loader import find_model
from mtnlg.model.kv_cache import kv_token_bytes
from mtnlg.parallel.sharding import stored_params
from servebench.engine import seconds_of
from servebench.timing import plain_llm

BATCH = WORKLOADS["batch"]


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def _in_fresh_process(args: Namespace) -> list[float]:
    """The runtime's size (after a tiny model, with this tokenizer), and the peaks after loading and after a batch."""
    with plain_llm(Namespace(model=REPO / "tests/fixtures/checkpoint-v1", quantize=args.quantize)) as tiny:
        tiny.generate([1], max_tokens=2)
    tokenizer = find_model(args.model).tokenizer()
    fixed = _megabytes("VmRSS")
    del tokenizer
    with plain_llm(args) as llm:
        loaded = _megabytes("VmHWM")
        seconds_of(args, llm, BATCH, 0)
        return [fixed, loaded, _megabytes("VmHWM")]


def measure(args: Namespace) -> Iterator[str]:
    config = find_model(args.model).config
    layer_bytes = {"int8": 1, "int4": 4.5 / 8}[args.quantize]
    matrices = [entry for entry in stored_params(config) if len(entry.shape) == 2]
    weights = sum(e.shape[0] * e.shape[1] * (layer_bytes if e.name.startswith("blocks") else 1) for e in matrices) / 1e6
    tokens = BATCH.requests * (BATCH.prompt_tokens + BATCH.new_tokens)
    cache = tokens * config.layers * kv_token_bytes(config, "bf16") / 1e6
    model = str(find_model(args.model).folder)
    command = [sys.executable, "-m", "servebench.memory", model, args.quantize]
    fixed, loaded, peak = json.loads(subprocess.check_output(command, cwd=BENCHMARKS))
    yield f"the runtime takes {fixed:.0f} MB"
    yield f"beyond that, while loading, {(loaded - fixed) / weights:.2f}x the {weights:.0f} MB of weights"
    yield f"in the batch workload, {(peak - fixed) / (weights + cache):.2f}x the weights and {cache:.0f} MB of cache"


if __name__ == "__main__":
    print(json.dumps(_in_fresh_process(Namespace(model=sys.argv[1], quantize=sys.argv[2]))))
