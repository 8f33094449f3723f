"""A run that goes wrong says why, leaves no process and keeps its checkpoints."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

ENDLESS = ["steps=1e6", "save_every=1e6", "validate_every=1"]


@contextmanager
def running(shop, out, *arguments):
    """The launcher and its ranks, once the first step is done."""
    command = [sys.executable, "-m", "mtnlg_train", "recipe.yaml", "--out", out, *ENDLESS, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=shop.path, env=shop.environment, **pipes) as launcher:
        try:
            assert any(line.startswith("step") for line in launcher.stdout), launcher.stderr.read()
            yield launcher, sorted(psutil.Process(launcher.pid).children(), key=lambda rank: rank.pid)
        finally:
            launcher.kill()


def test_a_dead_rank_is_named_and_ends_the_run(shop, tmp_path):
    with running(shop, tmp_path, "--tp", "2", "--pp", "2") as (launcher, ranks):
        listening = [c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
        ranks[2].kill()
        _, errors = launcher.communicate()
    assert set(listening) <= {"127.0.0.1", "::1"}
    assert launcher.returncode == 1
    assert errors.startswith("mtnlg-train: error: Rank 2 was ended by signal 9")
    assert not any(rank.is_running() for rank in ranks)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_ranks_end_with_the_launcher_and_free_the_run(shop, tmp_path, stop, status):
    with running(shop, tmp_path, "--dp", "2") as (launcher, ranks):
        assert len(ranks) == 2
        assert "Another mtnlg-train is using" in shop.command("recipe.yaml", "--out", tmp_path).stderr
        launcher.send_signal(stop)
        _, errors = launcher.communicate()  # The pipes close only when the last rank has gone.
    assert launcher.returncode == status
    assert "Traceback" not in errors
    if stop == signal.SIGKILL:
        assert shop.train(tmp_path, "stop_at=1").column("step") == [1]


def test_nothing_is_compiled(shop, tmp_path):
    (tmp_path / "empty").mkdir()
    nowhere = {name: str(tmp_path / "empty") for name in ("PATH", "TORCH_EXTENSIONS_DIR")}
    assert shop.train(tmp_path / "run", "--tp 2 stop_at=1", **nowhere).steps == [1]
    assert not list((tmp_path / "empty").iterdir())


AFTER_STEP_2 = """
import torch
from mtnlg_train.trainer import Trainer
train = Trainer.train
def faulty(self, sequences, step, lr):
    result = train(self, sequences, step, lr)
    if step == 2 and self.grid.rank == 1:
        {}
    return result
Trainer.train = faulty
"""
FULL_DISK = "import os, unittest.mock as m; os.fsync = m.Mock(side_effect=OSError(28, 'No space left on device'))"


@pytest.mark.parametrize(
    ("fault", "precision", "message", "saved"),
    [
        ("self.parameters['head.norm.bias'].data[0] += 1", "bf16", "copies of the working weight of head.norm", [1]),
        ("self.parameters['blocks.0.qkv.bias'].data[0] = torch.inf", "fp32", "diverged at step 3", [1, 2]),
        ("self.parameters['blocks.0.qkv.bias'].data[0] = torch.inf", "bf16", "diverged at step 3", [1, 2]),
        (FULL_DISK, "fp32", "No space left on device", [1]),
        ("raise RuntimeError('out of luck')", "fp32", "Rank 1 failed: RuntimeError: out of luck", [1]),
        ("torch.empty(1 << 60, dtype=torch.uint8)", "fp32", "Rank 1 ran out of memory", [1]),
    ],
    ids=["copy", "infinity-fp32", "infinity-bf16", "disk", "exception", "memory"],
)
def test_a_fault_on_one_rank_stops_all_before_it_is_saved(shop, tmp_path, fault, precision, message, saved):
    result = shop.patched(AFTER_STEP_2.format(fault), "--out", tmp_path, "--tp", 2, f"precision={precision}")
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert ("Traceback" in result.stderr) == ("RuntimeError" in fault)
    assert shop.run_at(tmp_path).steps == saved


def test_a_terminal_gets_a_live_line(shop, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mtnlg_train", "recipe.yaml", "--out", tmp_path, "stop_at=2"]
    shown = b""
    with subprocess.Popen(command, cwd=shop.path, env=shop.environment, stdout=theirs) as launcher:
        os.close(theirs)
        with suppress(OSError):  # How a terminal says that the other side has closed.
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert launcher.returncode == 0
    assert b"\r\x1b[Kstep 1/2 [########........] loss" in shown


def test_ranks_that_hold_different_data_are_refused(shop, tmp_path):
    fault = """
import dataclasses, os
from mtnlg_train.job import Job
blend = Job.blend
def swapped(job):
    return blend(dataclasses.replace(job, datasets=job.datasets[::-1]) if os.environ.get("RANK") == "1" else job)
Job.blend = swapped
"""
    result = shop.patched(fault, "--out", tmp_path, "--dp", 2)
    assert result.returncode == 1
    assert "Ranks 0 and 1 disagree on the data" in result.stderr
