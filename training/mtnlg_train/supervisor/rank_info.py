"""A rank's numbers and its rendezvous settings, as this launcher or torchrun gives them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from datetime import timedelta

from mtnlg.errors import MtnlgError
from mtnlg_train.supervisor.heartbeat import Heartbeat

RENDEZVOUS_TIMEOUT = timedelta(minutes=30)  # Another host may still be tokenizing.
NO_TIMEOUT = timedelta(days=30)  # The supervisors detect hangs, by heartbeat.


@dataclass(frozen=True)
class RankInfo:
    """One rank's number among all ranks, and among those of its host."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    store: str | None = None  # The rendezvous file; None for torchrun's store.
    launch: str = ""  # Sets this launch's keys in torchrun's store apart from those of the one before.
    heartbeat: Heartbeat = field(default_factory=Heartbeat.shared, compare=False)


def torchrun_rank_info() -> RankInfo | None:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if not all(name in os.environ for name in names[:3]):
        return None
    values = [os.environ.get(name, "1") for name in names]
    if not all(value.isdecimal() for value in values):
        raise MtnlgError(f"{', '.join(names)} must be whole numbers, as torchrun sets them. Unset them otherwise.")
    rank, ranks, local_rank, local_ranks = map(int, values)
    return RankInfo(rank, ranks, local_rank, local_ranks)


def torchrun_restarts() -> int:
    """Its --max-restarts."""
    count = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "")
    return int(count) if count.isdecimal() else 0


def torchrun_store_address() -> tuple[str, int]:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "")
    if not host or not port.isdecimal():
        raise MtnlgError("RANK is set, but not MASTER_ADDR and MASTER_PORT. Start with torchrun, or unset RANK.")
    return host, int(port)
