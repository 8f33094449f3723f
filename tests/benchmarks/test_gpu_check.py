"""`make gpu-check`, rehearsed on the CPU."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from gpucheck.shapes import shape
from mtnlg.config import ModelConfig
from mtnlg.parallel import regions
from mtnlg.parallel.sharding import shard_of
from mtnlg.weights.dummy import DummyWeights
from support.tiny import ROOT

BAREST_HOST = ("torch", "triton", "transformers", "pytest")
FAILING_PARTS = """
import os, pathlib, re, sys, time
from gpucheck.host import Host
from gpucheck.report import Report
from gpucheck.runner import Part, run_parts

folder = pathlib.Path(sys.argv[1])
def stuck(host):
    host.record("peak bytes/s", 7e9)
    time.sleep(600)
def read(host):
    return str(re.findall(r"^. (\\w+) . (FAILED|out of time)", (folder / "report.md").read_text(), re.MULTILINE))
runs = {"raises": lambda _: 1 / 0, "crashes": lambda _: os.abort(), "hangs": stuck, "reads": read}
parts = [Part(name, run, 500 if name == "reads" else 0, is_timing=True) for name, run in runs.items()]
report = Report(folder / "report.md", host := Host(1, None, folder), list(runs))
run_parts(parts, host, report, time.monotonic() + 505, 1)
sys.exit(not report.passed)
"""


def make(python, arguments="", **environment):
    command = ["make", "--silent", "gpu-check", f"GPU_PYTHON={python}", f"ARGS={arguments}"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    return subprocess.run(command, cwd=ROOT, env=inherited | environment, capture_output=True, text=True)


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def bare_python(folder):
    """An environment of links to just the barest host's packages and those that `make gpu-wheels` packs."""
    lines = (ROOT / "benchmarks/gpucheck/wheels.txt").read_text().splitlines()
    packed = {Requirement(line).name for line in lines if not line.startswith("#")}
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for name in packed | with_dependencies([*BAREST_HOST, "pydantic"]):
        package = metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    return folder / "bin/python"


@pytest.mark.slow
def test_every_part_runs_at_toy_size_on_the_barest_host(tmp_path):
    python, report = bare_python(tmp_path / "host"), tmp_path / "report.md"
    for hidden in ("mtnlg", "starlette", "grpc", "onnx", "openai", "tensorboardX"):
        assert subprocess.run([python, "-I", "-c", f"import {hidden}"], capture_output=True).returncode
    done = make(python, f"--toy 1 --minutes 60 --report {report}")
    text = report.read_text() if report.exists() else done.stderr
    assert done.returncode == 0, text
    passed = re.findall(r"^\| (\S+) \| passed \|", text, re.MULTILINE)
    assert {"tests", "nccl", "zero-1", "zero-2", "zero-3"} < set(passed)
    checked = {word for name in passed if name.startswith("self-check/") for word in name.split("/")}
    assert {"llama-8b", "turing-nlg", "530b-rank", "bf16", "fp16", "fp32", "int8", "int4"} < checked
    assert all(0 < float(error) < 0.15 for error in re.findall(r"Layers error (\S+),", text))
    assert text.count("This layout matches plain torch.") == text.count("Resuming") == 3
    targets = re.findall(r"^\| [^|]+ \| [\d,.]+[%x] \| ([\d.]+[%x]) \|", text, re.MULTILINE)
    assert targets == ["75%", "1.60x", "2.30x", "55%", "90%", "45%"]


def test_with_no_gpu_it_says_so_in_one_line():
    done = make(sys.executable)
    assert (done.returncode, done.stdout.count("\n"), done.stderr) == (0, 1, "") and "no GPU" in done.stdout


@pytest.mark.slow
def test_a_part_that_fails_or_hangs_does_not_stop_the_rest_and_is_reported_at_once(tmp_path):
    path = os.pathsep.join(str(ROOT / folder) for folder in ("benchmarks", "core"))
    command = [sys.executable, "-c", FAILING_PARTS, tmp_path]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    text = (tmp_path / "report.md").read_text()
    assert done.returncode == 1 and "1 of 4 parts passed" in text, done.stderr
    assert "[('raises', 'FAILED'), ('crashes', 'FAILED'), ('hangs', 'out of time')]" in text
    assert "ZeroDivisionError" in text and "in stuck" in text and "| 7 GB/s |" in text


def test_dummy_weights_are_the_same_in_any_box_and_on_any_layout():
    config = ModelConfig(**shape("turing-nlg", is_toy=True))
    weights = DummyWeights(config)
    for name, spec in weights.table.items():
        whole, shard = DummyWeights(config).read(name), shard_of(config, spec, 2, 1)
        weights.read_shard(name, 2, 1, own := torch.empty(shard.shape))
        assert whole.std() > 0 and len(whole.unique(dim=0)) > len(whole) // 4
        for item in shard.slices:
            assert torch.equal(own[regions.index(item.local)], whole[regions.index(item.region)].float())
