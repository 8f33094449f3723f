"""Under torchrun, the ranks' supervisors rendezvous and exchange heartbeats through its store, not the collectives."""

from __future__ import annotations

import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from mtnlg.errors import MtnlgError
from mtnlg.parallel.layout import ParallelLayout
from mtnlg.utils.host import interface_of
from mtnlg_train.supervisor.hang_diagnosis import Diagnosis, hang_message
from mtnlg_train.supervisor.heartbeat import StallTimer
from mtnlg_train.supervisor.processes import Failure, RankProcess, rank_name
from mtnlg_train.supervisor.rank_info import RENDEZVOUS_TIMEOUT, RankInfo, torchrun_store_address

_POLL_SECONDS = 0.5
_HEARTBEAT_TIMEOUT = 15.0
_POLLS_FOR_DIAGNOSES = 10
_POLLS_TO_LINGER = 3


class _Hello(NamedTuple):
    nonce: str
    host: str
    agent: str  # Which torchrun started it.
    startup_error: str


class Rendezvous(NamedTuple):
    store: dist.Store
    launch: str
    hosts: list[str]  # By rank.


def join_rendezvous(info: RankInfo, layout: ParallelLayout, startup_error: str) -> Rendezvous:
    """Agree on a name for this launch, or all raise one rank's `startup_error`.

    By default torchrun keeps its store through a restart, with the addresses of the ranks that died, and its hosts
    count restarts differently. So rank 0 makes a random name, and only an answer with the asker's nonce counts.
    """
    address, port = torchrun_store_address()
    hello = _Hello(uuid.uuid4().hex, socket.gethostname(), os.environ.get("GROUP_RANK", ""), startup_error)
    try:
        store, _, _ = next(dist.rendezvous("env://", info.rank, info.ranks, timeout=RENDEZVOUS_TIMEOUT))
        _choose_interface(address, port)
        launch = _lead(store, info, layout, hello) if info.rank == 0 else _follow(store, info, hello)
        hosts, startup_error = json.loads(store.get(f"{launch}/outcome"))
    except dist.DistError as error:
        raise MtnlgError(f"Rank {info.rank} could not join the rendezvous at {address}:{port}: {error}") from error
    if startup_error:
        time.sleep(_POLL_SECONDS * _POLLS_TO_LINGER * (info.ranks > 1))
        raise MtnlgError(startup_error)
    return Rendezvous(dist.PrefixStore(f"{launch}/watch", store), launch, hosts)


def _lead(store: dist.Store, info: RankInfo, layout: ParallelLayout, own: _Hello) -> str:
    launch = f"mtnlg/{own.nonce}"
    store.set("mtnlg/launch", launch)
    hellos, polls = [own], _polls(f"Rank 0 waited {RENDEZVOUS_TIMEOUT} for the other ranks to start.")
    for rank in range(1, info.ranks):
        while not store.check([f"{launch}/hello/{rank}"]):
            next(polls)
        hellos.append(_Hello(*json.loads(store.get(f"{launch}/hello/{rank}"))))
    errors = (hello.startup_error for hello in hellos if hello.startup_error)
    startup_error = next(errors, _tensor_group_error(hellos, layout))
    store.set(f"{launch}/outcome", json.dumps([[hello.host for hello in hellos], startup_error]))
    for hello in hellos:
        store.set(f"{launch}/answer/{hello.nonce}", "1")
    return launch


def _follow(store: dist.Store, info: RankInfo, own: _Hello) -> str:
    polls = _polls(f"Rank {info.rank} waited {RENDEZVOUS_TIMEOUT} for the other ranks to start.")
    while True:
        launch = store.get("mtnlg/launch").decode()
        store.set(f"{launch}/hello/{info.rank}", json.dumps(own))
        next(polls)
        if store.check([f"{launch}/answer/{own.nonce}"]):
            return launch


def _polls(error: str) -> Iterator[None]:
    """Sleeps for one poll interval at each `next`, and raises `error` when the rendezvous times out."""
    for _ in range(round(RENDEZVOUS_TIMEOUT.total_seconds() / _POLL_SECONDS)):
        time.sleep(_POLL_SECONDS)
        yield
    raise MtnlgError(f"{error} Read the other hosts' logs.")


def _tensor_group_error(hellos: Sequence[_Hello], layout: ParallelLayout) -> str:
    for first in range(0, layout.ranks, layout.tp):
        group = hellos[first : first + layout.tp]
        if len({(member.host, member.agent) for member in group}) > 1:
            return (
                f"tp={layout.tp} would spread the tensor group of ranks {first} to {first + layout.tp - 1} over "
                "several hosts, and every layer would wait for the network. Make --nproc-per-node a multiple of tp, "
                "and cross hosts with pp or dp."
            )
    return ""


def _choose_interface(address: str, port: int) -> None:
    """gloo offers the address that the host's name resolves to. If that is loopback, use the route to the store."""
    with suppress(OSError):
        if interface_of(socket.gethostbyname(socket.gethostname())) not in (None, "lo"):
            return
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # This picks a route, and sends nothing.
            if interface := interface_of(probe.getsockname()[0]):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class PeerMonitor:
    """Each supervisor watches the next one's heartbeat, and all report the first failure that any of them publishes.

    The store is used only on a thread, because a call never returns once the network is cut.
    """

    seconds_to_find_first_cause = _HEARTBEAT_TIMEOUT + 5

    def __init__(
        self, rendezvous: Rendezvous, info: RankInfo, layout: ParallelLayout, child: RankProcess | None
    ) -> None:
        self._store, self._hosts, self._info, self._child = rendezvous.store, rendezvous.hosts, info, child
        self._working = layout.ranks
        self._next = info.rank + 1 if info.rank + 1 < layout.ranks else 0
        self._poll_count, self._beat = 0, (-1, "while starting")
        self._contact, self._silence = StallTimer(), StallTimer()
        self._stalled_seconds = 0.0
        self._failure: Failure | None = None
        self._own_failure: Failure | None = None
        self._own_status: int | None = None
        self.status: int | None = None  # Set once some rank has exited cleanly.
        self._stopping = threading.Event()

    @contextmanager
    def polling(self) -> Iterator[None]:
        thread = threading.Thread(target=self._poll_store, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            thread.join(_POLL_SECONDS * _POLLS_TO_LINGER)
            if self._info.rank == 0 and self._info.ranks > 1:  # The store may be its own, so it leaves last.
                self._linger()

    def failure(self) -> Failure | None:
        if self._failure or self.status is not None:
            return self._failure
        silence = self._silence.seconds(self._beat)
        if (no_contact := self._contact.seconds(self._poll_count)) > _HEARTBEAT_TIMEOUT:
            return Failure(
                f"{self._name(self._info.rank)} lost contact with the ranks' store {self._info.heartbeat.when}: "
                f"{self._name(0).replace('Rank', 'rank', 1)} or its host died, or the network is cut."
            )
        if silence - no_contact > _HEARTBEAT_TIMEOUT:
            return Failure(
                f"{self._name(self._next)} was last heard from {self._beat[1]}: it or its host died, or is cut off."
            )
        return None

    def report_hang(self, seconds: float) -> None:
        self._stalled_seconds = seconds

    def announce(self, failure: Failure) -> Failure:
        """The first failure that anyone announced."""
        self._own_failure = failure
        self._linger()
        return self._failure or failure

    def announce_end(self, status: int) -> None:
        self._own_status = status
        if status:
            self._linger()

    def _linger(self) -> None:
        """The store may end with this process, or with its torchrun."""
        time.sleep(_POLL_SECONDS * _POLLS_TO_LINGER)

    def _name(self, rank: int) -> str:
        return rank_name(rank, self._hosts[rank])

    def _poll_store(self) -> None:
        diagnosing = self._diagnose_hang()
        with suppress(dist.DistError):  # `failure` notices that polling has stopped.
            while not self._stopping.wait(_POLL_SECONDS):
                beat = [self._poll_count, self._info.heartbeat.when]
                self._store.set(f"heartbeat/{self._info.rank}", json.dumps(beat))
                self._beat = self._read(f"heartbeat/{self._next}") or self._beat
                next(diagnosing, None)
                self._sync_exit_state()
                self._poll_count += 1
            self._sync_exit_state()

    def _sync_exit_state(self) -> None:
        if self._own_failure:
            self._store.compare_set("failure", "", json.dumps(self._own_failure))
        if self._own_status is not None:
            self._store.set("status", str(self._own_status))
        self._failure = Failure(*fields) if (fields := self._read("failure")) else None
        self.status = self._read("status")

    def _diagnose_hang(self) -> Iterator[None]:
        """Advanced once a poll. The first supervisor to see a hang collects all diagnoses, and names the cause."""
        me = str(self._info.rank)
        while not self._store.check(["collector"]):
            if self._stalled_seconds:
                self._store.compare_set("collector", "", me)
            yield
        if self._child:
            self._store.append("diagnoses", json.dumps(self._child.diagnose()) + "\n")  # type: ignore[attr-defined]
        if self._store.get("collector").decode() != me:
            return
        for poll in itertools.count():
            diagnoses = [Diagnosis(*json.loads(line)) for line in self._store.get("diagnoses").splitlines()]
            if len(diagnoses) == self._working or poll == _POLLS_FOR_DIAGNOSES:
                self._own_failure = Failure(hang_message(diagnoses, self._stalled_seconds))
                return
            yield

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None
