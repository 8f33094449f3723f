import json
import subprocess
import sys

import pytest

from support.tiny import ROOT, save_hf_model


def benchmark(*arguments):
    command = [sys.executable, ROOT / "benchmarks" / "generate.py", "--gpu", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


def test_without_a_gpu_it_skips_with_a_reason():
    done = benchmark()
    assert (done.returncode, done.stdout) == (0, "Skipped: --gpu needs an NVIDIA GPU, and torch finds none.\n")
    assert "openvino cannot be measured with --gpu" in benchmark("--peers", "openvino").stderr


@pytest.mark.gpu
def test_on_a_gpu_it_measures_us_and_transformers(tmp_path):
    save_hf_model(tmp_path / "model", n_positions=256)
    chosen = ["--precision", "bf16", "--peers", "transformers", "--workloads", "single", "--rounds", 1, "--no-quality"]
    done = benchmark("--model", tmp_path / "model", *chosen, "--json", tmp_path / "run.json")
    assert done.returncode == 0, done.stderr
    rows = json.loads((tmp_path / "run.json").read_text())["tables"][0]["rows"]
    assert [row["name"] for row in rows if row["rates"]] == ["mtnlg cuda bf16", "transformers cuda bf16"]
