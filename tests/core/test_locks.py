"""Locks hold where flock works, where it is local to each host, and where it is missing."""

import errno
import fcntl
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mtnlg.checkpoint.runs import in_use, keep_newest, saved_steps, step_folder
from mtnlg.errors import MtnlgError
from mtnlg.utils import locks
from mtnlg.utils.locks import Lease, locked, write_lease


@pytest.fixture(params=["flock", "local to a host", "ENOSYS"])
def file_system(request, monkeypatch):
    """Without a shared flock, each thread stands for a host."""

    def flock(*_):
        if request.param == "ENOSYS":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(locks, "_SECONDS_BETWEEN_POLLS", 0.005)
    monkeypatch.setattr(locks, "_SECONDS_BETWEEN_RENEWALS", 0.02)
    if request.param != "flock":
        monkeypatch.setattr(fcntl, "flock", flock)
        monkeypatch.setattr(locks, "_boot_id", lambda: str(threading.get_ident()))
    return request.param


def elsewhere(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def take(target):
    with locked(target, busy="In use.") as lock:
        return lock.is_lost()


def test_writers_that_start_together_take_turns(tmp_path, file_system):
    counter, start = tmp_path / "counter", threading.Barrier(6)
    counter.write_text("0")

    def add(_):
        for _ in range(5):
            start.wait()
            with locked(counter):
                count = int(counter.read_text())
                time.sleep(0.001)
                counter.write_text(str(count + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(6)))
    assert (counter.read_text(), list(tmp_path.iterdir())) == ("30", [counter])


def test_a_second_writer_is_refused_until_the_first_has_left(tmp_path, file_system):
    with locked(tmp_path / "a"):
        with pytest.raises(MtnlgError, match="In use"):
            elsewhere(take, tmp_path / "a")
        elsewhere(take, tmp_path / "b")
    elsewhere(take, tmp_path / "a")


def test_what_a_killed_owner_left_expires(tmp_path, file_system, monkeypatch):
    monkeypatch.setattr(locks, "SECONDS_TO_EXPIRE", 0.05)
    write_lease(tmp_path / ".a.lease", Lease("dead", "another host", 1, "another kernel", 7))
    (tmp_path / ".a.lease.guard").touch()
    assert (take(tmp_path / "a"), list(tmp_path.iterdir())) == (False, [])


def test_a_free_lock_and_a_dead_local_owner_cost_no_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "time", None)
    take(tmp_path / "a")
    write_lease(tmp_path / ".a.lease", Lease.new())
    take(tmp_path / "a")


def test_a_checkpoint_is_kept_while_it_is_read_and_no_longer(tmp_path, file_system, monkeypatch):
    for step in (1, 2, 3):
        step_folder(tmp_path, step).mkdir(parents=True)
        (step_folder(tmp_path, step) / "manifest.json").touch()
    write_lease(tmp_path / "checkpoints/.step-00000002.dead.reader", Lease("dead", "another host", 1, "another", 7))
    with in_use(step_folder(tmp_path, 1)):
        elsewhere(keep_newest, tmp_path, 1)
    assert list(saved_steps(tmp_path)) == [1, 2, 3]
    monkeypatch.setattr(locks, "SECONDS_TO_EXPIRE", 0)
    elsewhere(keep_newest, tmp_path, 1)
    assert list((tmp_path / "checkpoints").iterdir()) == [step_folder(tmp_path, 3)]


def test_a_full_disk_is_reported_with_the_name_of_the_target(tmp_path, monkeypatch):
    with pytest.raises(OSError) as writing, locked(tmp_path / "a"):
        Path("/dev/full").write_text("text")
    monkeypatch.setattr(locks, "write_lease", lambda *_: Path("/dev/full").write_text("lease"))
    with pytest.raises(OSError) as locking:
        take(tmp_path / "a")
    assert writing.value.filename == locking.value.filename == str(tmp_path / "a")
    assert not list(tmp_path.iterdir())
