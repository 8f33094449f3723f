"""The parts, in the order in which they start. Each imports what it drives only when it runs."""

import importlib
import re
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from itertools import cycle, product
from typing import Any

from gpucheck.host import ROOT, CheckFailed, Host
from gpucheck.runner import Part

_WIDTHS = ("llama-8b", "turing-nlg", "530b-rank")
_PRECISIONS = ("int4", "int8", "bf16", "fp16", "fp32")  # Those with the most kernels to compile start first.
_TEST_WORKERS = 4


def all_parts(host: Host) -> list[Part]:
    parts = [Part("tests", _run_tests, 240)]
    parts += [Part(f"zero-{stage}", _call("training.verify_and_resume", stage), 200) for stage in (1, 2, 3)]
    parts.append(Part("nccl", _call("collectives.check_in_a_graph"), 90))
    if host.gpus > 1:
        tp = min(host.gpus, 8)
        parts.append(Part("self-check/tp", _call("serving.self_check", "llama-8b", "bf16", tp=tp), 200))
        parts.append(Part("self-check/pp", _call("serving.self_check", "turing-nlg", "int4", tp=tp // 2, pp=2), 200))
    # The interpreter is slow, so a rehearsal takes each precision and each shape, but not each pair.
    pairs = zip(_PRECISIONS, cycle(_WIDTHS)) if host.is_toy else product(_PRECISIONS, _WIDTHS)
    for precision, width in [*pairs, ("bf16", "bert-large")]:
        run = _call("serving.self_check", width, precision)
        parts.append(Part(f"self-check/{width}/{precision}", run, 200, one_gpu=True))

    def timing(name: str, seconds: float, run: Callable[[Host], str], *needs: str) -> None:
        parts.append(Part(f"speed/{name}", run, seconds, is_timing=True, needs=tuple(f"speed/{x}" for x in needs)))

    timing("peaks", 15, _call("serving.measure_peaks"))
    timing("bf16", 70, _call("serving.time_bf16"), "peaks")
    for precision in ("int8", "int4"):
        timing(precision, 35, _call("serving.time_one_stream", precision, precision), "peaks", "bf16")
    if host.gpus > 1:
        timing("tp", 45, _call("serving.time_one_stream", "tp", "bf16", tp=tp), "peaks", "bf16")
    timing("training", 90, _call("training.time_training"), "peaks")
    return parts


def _call(path: str, *arguments: Any, **options: Any) -> Callable[[Host], str]:
    module, name = path.split(".")
    return lambda host: getattr(importlib.import_module(f"gpucheck.{module}"), name)(host, *arguments, **options)


def _run_tests(host: Host) -> str:
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not hub", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += [f"--basetemp={host.scratch / 'tests'}", "--continue-on-collection-errors", "-rfEs"]
    if find_spec("xdist") and not host.is_toy:  # Most of their time is Triton's compiler.
        command += ["--numprocesses", str(_TEST_WORKERS), "--verbose", "--verbose"]  # Names, in case time runs out.
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as tests:
        last = ""
        for last in tests.stdout:
            print(last, end="")
    found = last.strip("= \n")
    if tests.returncode or not re.search(r"\d+ skipped" if host.is_toy else r"\d+ passed", found):
        raise CheckFailed(found or f"pytest gave the status {tests.returncode}")
    return found
