"""Under torchrun, the processes that watch the ranks talk through its store, apart from the training collectives."""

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
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from mtnlg.errors import MtnlgError
from mtnlg.parallel.layout import ParallelLayout
from mtnlg_train.supervisor.hang_diagnosis import Finding, verdict
from mtnlg_train.supervisor.heartbeat import StallTimer
from mtnlg_train.supervisor.processes import Failure, Rank, rank_name
from mtnlg_train.supervisor.rank_info import TIME_TO_MEET, RankInfo, torchrun_store_address

_TURN_SECONDS = 0.5
_SECONDS_OF_SILENCE = 15.0
_TURNS_FOR_FINDINGS = 10
_TURNS_TO_LINGER = 3


class _Greeting(NamedTuple):
    nonce: str
    host: str
    agent: str  # Which torchrun started it.
    refusal: str


@dataclass(frozen=True)
class Meeting:
    store: dist.Store
    launch: str
    hosts: list[str]  # By rank.


def meet(place: RankInfo, layout: ParallelLayout, refusal: str) -> Meeting:
    """Agree on a name for this launch, or all raise one rank's `refusal`.

    By default torchrun keeps its store through a restart, with the addresses of the ranks that died, and its hosts
    count restarts differently. So rank 0 draws a name, and only an answer that bears the asker's nonce counts.
    """
    address, port = torchrun_store_address()
    greeting = _Greeting(uuid.uuid4().hex, socket.gethostname(), os.environ.get("GROUP_RANK", ""), refusal)
    try:
        store, _, _ = next(dist.rendezvous("env://", place.rank, place.ranks, timeout=TIME_TO_MEET))
        _choose_interface(address, port)
        launch = _welcome(store, place, layout, greeting) if place.rank == 0 else _greet(store, place, greeting)
        hosts, refusal = json.loads(store.get(f"{launch}/outcome"))
    except dist.DistError as error:
        raise MtnlgError(f"Rank {place.rank} could not meet the others at {address}:{port}: {error}") from error
    if refusal:
        time.sleep(_TURN_SECONDS * _TURNS_TO_LINGER * (place.ranks > 1))
        raise MtnlgError(refusal)
    return Meeting(dist.PrefixStore(f"{launch}/watch", store), launch, hosts)


def _welcome(store: dist.Store, place: RankInfo, layout: ParallelLayout, own: _Greeting) -> str:
    launch = f"mtnlg/{own.nonce}"
    store.set("mtnlg/launch", launch)
    greetings, patience = [own], _turns(f"Rank 0 waited {TIME_TO_MEET} for the other ranks to start.")
    for rank in range(1, place.ranks):
        while not store.check([f"{launch}/greeting/{rank}"]):
            next(patience)
        greetings.append(_Greeting(*json.loads(store.get(f"{launch}/greeting/{rank}"))))
    refusal = next((greeting.refusal for greeting in greetings if greeting.refusal), _split_group(greetings, layout))
    store.set(f"{launch}/outcome", json.dumps([[greeting.host for greeting in greetings], refusal]))
    for greeting in greetings:
        store.set(f"{launch}/answer/{greeting.nonce}", "1")
    return launch


def _greet(store: dist.Store, place: RankInfo, own: _Greeting) -> str:
    patience = _turns(f"Rank {place.rank} waited {TIME_TO_MEET} for the other ranks to start.")
    while True:
        launch = store.get("mtnlg/launch").decode()
        store.set(f"{launch}/greeting/{place.rank}", json.dumps(own))
        next(patience)
        if store.check([f"{launch}/answer/{own.nonce}"]):
            return launch


def _turns(complaint: str) -> Iterator[None]:
    for _ in range(round(TIME_TO_MEET.total_seconds() / _TURN_SECONDS)):
        time.sleep(_TURN_SECONDS)
        yield
    raise MtnlgError(f"{complaint} Read the other hosts' logs.")


def _split_group(greetings: Sequence[_Greeting], layout: ParallelLayout) -> str:
    for first in range(0, layout.ranks, layout.tp):
        group = greetings[first : first + layout.tp]
        if len({(member.host, member.agent) for member in group}) > 1:
            return (
                f"tp={layout.tp} would spread the tensor group of ranks {first} to {first + layout.tp - 1} over "
                "several hosts, and every layer would wait for the network. Make --nproc-per-node a multiple of tp, "
                "and cross hosts with pp or dp."
            )
    return ""


def _choose_interface(address: str, port: int) -> None:
    """gloo offers the address that the host's name resolves to. Where that is of no use, take the way to the store."""
    with suppress(OSError):
        if _interface_of(socket.gethostbyname(socket.gethostname())) not in (None, "lo"):
            return
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # This picks a route, and sends nothing.
            if interface := _interface_of(probe.getsockname()[0]):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _interface_of(address: str) -> str | None:
    return next((name for name, own in psutil.net_if_addrs().items() if any(a.address == address for a in own)), None)


class Peers:
    """Each watcher listens for the next one's beat, and the first alarm that anyone raises is everyone's message.

    The store is used only on a thread, because a call never returns once the network is cut.
    """

    seconds_to_find_first_cause = _SECONDS_OF_SILENCE + 5

    def __init__(self, meeting: Meeting, place: RankInfo, layout: ParallelLayout, child: Rank | None) -> None:
        self._store, self._hosts, self._place, self._child = meeting.store, meeting.hosts, place, child
        self._working = layout.ranks
        self._next = place.rank + 1 if place.rank + 1 < layout.ranks else 0
        self._turn, self._beat = 0, (-1, "while starting")
        self._contact, self._silence = StallTimer(), StallTimer()
        self._stalled_seconds = 0.0
        self._alarm: Failure | None = None
        self._own_alarm: Failure | None = None
        self._own_status: int | None = None
        self.status: int | None = None  # Set once some rank has ended in good order.
        self._leaving = threading.Event()

    @contextmanager
    def talking(self) -> Iterator[None]:
        thread = threading.Thread(target=self._talk, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._leaving.set()
            thread.join(_TURN_SECONDS * _TURNS_TO_LINGER)
            if self._place.rank == 0 and self._place.ranks > 1:  # The store may be its own, so it leaves last.
                self._linger()

    def failure(self) -> Failure | None:
        if self._alarm or self.status is not None:
            return self._alarm
        silence = self._silence.seconds(self._beat)
        if (no_contact := self._contact.seconds(self._turn)) > _SECONDS_OF_SILENCE:
            return Failure(
                f"{self._name(self._place.rank)} lost contact with the ranks' store {self._place.heartbeat.when}: "
                f"{self._name(0).replace('Rank', 'rank', 1)} or its host died, or the network is cut."
            )
        if silence - no_contact > _SECONDS_OF_SILENCE:
            return Failure(
                f"{self._name(self._next)} was last heard from {self._beat[1]}: it or its host died, or is cut off."
            )
        return None

    def inquire(self, seconds: float) -> None:
        self._stalled_seconds = seconds

    def announce(self, failure: Failure) -> Failure:
        """The first failure that anyone announced."""
        self._own_alarm = failure
        self._linger()
        return self._alarm or failure

    def announce_end(self, status: int) -> None:
        self._own_status = status
        if status:
            self._linger()

    def _linger(self) -> None:
        """The store may end with this process, or with its torchrun."""
        time.sleep(_TURN_SECONDS * _TURNS_TO_LINGER)

    def _name(self, rank: int) -> str:
        return rank_name(rank, self._hosts[rank])

    def _talk(self) -> None:
        inquiry = self._inquiry()
        with suppress(dist.DistError):  # `failure` notices that the turns have stopped.
            while not self._leaving.wait(_TURN_SECONDS):
                self._store.set(f"beat/{self._place.rank}", json.dumps([self._turn, self._place.heartbeat.when]))
                self._beat = self._read(f"beat/{self._next}") or self._beat
                next(inquiry, None)
                self._exchange_endings()
                self._turn += 1
            self._exchange_endings()

    def _exchange_endings(self) -> None:
        if self._own_alarm:
            self._store.compare_set("alarm", "", json.dumps(self._own_alarm))
        if self._own_status is not None:
            self._store.set("status", str(self._own_status))
        self._alarm = Failure(*fields) if (fields := self._read("alarm")) else None
        self.status = self._read("status")

    def _inquiry(self) -> Iterator[None]:
        """Advanced once a turn. The first watcher to see a stall hears every rank's finding, and gives the verdict."""
        me = str(self._place.rank)
        while not self._store.check(["judge"]):
            if self._stalled_seconds:
                self._store.compare_set("judge", "", me)
            yield
        if self._child:
            self._store.append("findings", json.dumps(self._child.finding()) + "\n")  # type: ignore[attr-defined]
        if self._store.get("judge").decode() != me:
            return
        for turn in itertools.count():
            findings = [Finding(*json.loads(line)) for line in self._store.get("findings").splitlines()]
            if len(findings) == self._working or turn == _TURNS_FOR_FINDINGS:
                self._own_alarm = Failure(verdict(findings, self._stalled_seconds))
                return
            yield

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None
