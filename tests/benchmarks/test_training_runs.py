import subprocess
import sys

import pytest

from tiny import ROOT
from trainbench.runs import RunFailed, measure

CONTENDER = """
import json, os, time
peak = bytearray(b"x") * 300_000_000
del peak
if not os.fork():
    own = bytearray(b"x") * 200_000_000
    for step in (1, 2, 3, 4):
        print(json.dumps({"step": step, "tokens_per_s": step * 10}), flush=True)
time.sleep(100)
"""


def test_the_first_step_is_left_out_and_memory_counts_children_and_past_peaks(tmp_path):
    result = measure([sys.executable, "-c", CONTENDER], {}, tmp_path / "log", tmp_path / "log", steps=2)
    assert (result.speeds, result.speed) == ([20, 30], 25)
    assert result.memory == pytest.approx(510e6, rel=0.05)


def test_a_failed_run_shows_its_output(tmp_path):
    with pytest.raises(RunFailed, match="no such model"):
        measure([sys.executable, "-c", "exit('no such model')"], {}, tmp_path / "log", tmp_path / "log", steps=1)


def test_a_launcher_gives_a_table_of_efficiency():
    launcher = (
        f"{sys.executable} -m torch.distributed.run --standalone --nnodes {{hosts}} --nproc-per-node {{per_host}}"
    )
    options = ["--shapes", "tiny", "--steps", "1", "--layouts", "1,1,2", "--launcher", launcher]
    table = subprocess.check_output([sys.executable, ROOT / "benchmarks/train.py", *options], text=True)
    assert table.splitlines()[-1].startswith("| 1, 1, 2 | 2 | ")
