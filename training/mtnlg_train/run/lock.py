"""Locks a run folder against a second launch, from this host or another.

A file lock ends with its owner, but some shared file systems keep locks to each host. So the owner also keeps
rewriting a lease. No clocks are compared: a lease that changes is in use, and one that stays the same has expired.
"""

from __future__ import annotations

import itertools
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from mtnlg.checkpoint.runs import try_lock
from mtnlg.errors import MtnlgError
from mtnlg_train.console import say

_LOCK, _LEASE = ".lock", ".lease"
_LEASE_BYTES = 512  # Rewritten in place, which works on a full disk.
_SECONDS_BETWEEN_RENEWALS = 0.5
_SECONDS_TO_LAPSE = 20.0


class Lease(NamedTuple):
    owner: str
    host: str
    pid: int
    kernel: str
    renewals: int | None  # None once it has been released.


@contextmanager
def held(folder: Path, owner: str) -> Iterator[None]:
    with (folder / _LOCK).open("ab") as lock:
        _wait_until_free(folder, lock)
        lease = Lease(owner, socket.gethostname(), os.getpid(), _boot_id(), 0)
        _write(folder, lease)
        leaving = threading.Event()
        renewer = threading.Thread(target=_renew, args=(folder, lease, leaving), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            leaving.set()
            renewer.join(_SECONDS_TO_LAPSE)


def read_lease(folder: Path) -> Lease | None:
    try:
        return Lease(**json.loads((folder / _LEASE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def require_held(folder: Path, owner: str) -> None:
    """A launch that was suspended or cut off for long may have been replaced."""
    if (lease := read_lease(folder)) and lease.owner != owner:
        raise MtnlgError(f"Another mtnlg-train{_owner_of(lease)} has taken over {folder}, so this one stops.")


def _wait_until_free(folder: Path, lock: IO[bytes]) -> None:
    first = read_lease(folder)
    for attempt in range(round(_SECONDS_TO_LAPSE / _SECONDS_BETWEEN_RENEWALS)):
        locked, lease = try_lock(lock), read_lease(folder)
        released = lease is None or lease.renewals is None
        if locked is not False and (released or (locked and lease and lease.kernel == _boot_id())):
            return
        if lease != first and not released:
            break
        if attempt == 4:
            say(f"Waiting up to {_SECONDS_TO_LAPSE:.0f} s to see whether the last launch{_owner_of(lease)} is alive")
        time.sleep(_SECONDS_BETWEEN_RENEWALS)
    else:
        if locked is not False:
            return
    raise MtnlgError(f"Another mtnlg-train is using {folder}{_owner_of(lease)}. Stop it, or choose another --out.")


def _renew(folder: Path, lease: Lease, leaving: threading.Event) -> None:
    for count in itertools.count(1):
        left = leaving.wait(_SECONDS_BETWEEN_RENEWALS)
        with suppress(OSError, MtnlgError):  # The leader meets these too, and reports them.
            require_held(folder, lease.owner)
            _write(folder, lease._replace(renewals=None if left else count))
        if left:
            return


def _write(folder: Path, lease: Lease) -> None:
    """Opened anew each time, because NFS shows a write to other hosts only once the file is closed."""
    with os.fdopen(os.open(folder / _LEASE, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(json.dumps(lease._asdict()).encode().ljust(_LEASE_BYTES))


def _boot_id() -> str:
    """If the owner ran under this same kernel, the file lock alone tells whether it is alive."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _owner_of(lease: Lease | None) -> str:
    return f" (process {lease.pid} on {lease.host})" if lease else ""
