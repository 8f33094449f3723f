"""Locks a run folder against a second launch, from this host or another."""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils import locks
from mtnlg_train.console import say

_LOCK, _LEASE = ".lock", ".lease"


def held(folder: Path, owner: str) -> AbstractContextManager[None]:
    last = _owner_of(read_lease(folder))
    return locks.Lock(folder / _LOCK, folder / _LEASE, locks.Lease.new(owner), permanent=True).held(
        f"Another mtnlg-train is using {folder}{last}. Stop it, or choose another --out.",
        lambda: say(f"Waiting up to {locks.SECONDS_TO_EXPIRE:.0f} s to see whether the last launch{last} is alive"),
    )


def read_lease(folder: Path) -> locks.Lease | None:
    return locks.read_lease(folder / _LEASE)


def require_held(folder: Path, owner: str) -> None:
    """A launch that was suspended or cut off for long may have been replaced."""
    if (lease := read_lease(folder)) and lease.owner != owner:
        raise MtnlgError(f"Another mtnlg-train{_owner_of(lease)} has taken over {folder}, so this one stops.")


def _owner_of(lease: locks.Lease | None) -> str:
    return f" (process {lease.pid} on {lease.host})" if lease else ""
