"""Runs from a checkout, on the host's own Python and torch. docs/gpu.md describes the parts and the report."""

import argparse
import importlib
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gpucheck.host import ROOT, Host

FOLDERS = ("core", "training", "convert", "serving", "evaluation", "benchmarks")
WHEELS = ROOT / ".gpu-wheels" / "python{}.{}".format(*sys.version_info)
_SECONDS_TO_EXIT = 10


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("parts", metavar="PART", nargs="*", help="a name or its start, such as speed or self-check/530b (default: all)")
    add("--report", type=Path, default=ROOT / "runs/gpu-check.md", help="(default: runs/gpu-check.md)")
    add("--minutes", type=float, default=8, help="for all the parts together (default: 8)")
    add("--toy", type=int, choices=[1, 2], help="rehearse on so many CPU ranks, at toy size in Triton's interpreter")
    return parser.parse_args()


def check(arguments: argparse.Namespace) -> int:
    began = time.monotonic()
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if arguments.toy:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "DS_ACCELERATOR": "cpu"}

    from mtnlg.errors import MtnlgError
    from mtnlg.utils.gpus import probe_gpus

    gpus = probe_gpus()
    if not gpus and not arguments.toy:
        print("gpu-check: nothing was checked, as torch finds no GPU on this host.")
        return 0

    from gpucheck.parts import all_parts
    from gpucheck.report import Report
    from gpucheck.runner import run_parts

    with tempfile.TemporaryDirectory(prefix="mtnlg-gpu-check-") as scratch:
        host = Host(arguments.toy or len(gpus), min(gpus, key=lambda gpu: gpu.memory, default=None), Path(scratch))
        parts = all_parts(host)
        for start in arguments.parts:
            if not any(part.name.startswith(start) for part in parts):
                raise MtnlgError(f"There is no part {start}. Choose from: {', '.join(part.name for part in parts)}.")
        chosen = [part for part in parts if part.name.startswith(tuple(arguments.parts) or "")]
        wanted = {*(part.name for part in chosen), *(name for part in chosen for name in part.needs)}
        parts = [part for part in parts if part.name in wanted]
        report = Report(arguments.report, host, [part.name for part in parts])
        # The parts are forked, and share these imports. On a GPU, DeepSpeed's would start CUDA too early.
        toy_imports = ("mtnlg_train.worker", "torch._dynamo", "mtnlg_serve.backends.cuda.backend")
        for module in ("torch", "mtnlg_serve.executor.build_engine", *toy_imports * host.is_toy):
            with suppress(Exception):  # The parts that need it will fail, and say why.
                importlib.import_module(module)
        run_parts(parts, host, report, began + 60 * arguments.minutes - _SECONDS_TO_EXIT, arguments.minutes / 8)
        print(f"\n{report.summary()}\nThe report, with each part's output, is {arguments.report}")
    return int(not report.passed)


if __name__ == "__main__":
    paths = [str(path) for path in (*(ROOT / folder for folder in FOLDERS), WHEELS) if path.is_dir()]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])

    from mtnlg.utils.cli import run_command, unwind_on_termination

    unwind_on_termination()
    run_command("gpu-check", lambda: check(parse()))
