"""Runs the neighbour against one server."""

from __future__ import annotations

import re
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

from soaking.neighbour import probe
from soaking.neighbour.cases import Case, Cases, in_order
from soaking.neighbour.clients import hold_connections
from soaking.neighbour.products import Products
from soaking.neighbour.routes import Route
from soaking.neighbour.verdict import Flight, Record
from soaking.server import Server

OPEN_FILES = 1024  # The server's limit, which is many systems' default.
_CONNECTIONS, _HOLDING_SECONDS = 1100, 2
_SETTLING_SECONDS, _IDLE_CPU_PERCENT = 10, 10


class Neighbour:
    def __init__(self, server: Server, routes: list[Route], seed: int, only: re.Pattern[str]) -> None:
        """`only` matches the names of the cases to send."""
        self._server, self._ids, self._only = server, count(), only
        sizes = server.info.context, server.info.vocab_size
        maker, products = Cases(*sizes), Products(*sizes)
        cases = [
            case for route in routes if route.plain is not None for case in (*maker.of(route), *products.of(route))
        ]
        self.covering, self.further = in_order([case for case in cases if only.search(str(case))], seed)

    @property
    def has_work(self) -> bool:
        return bool(self.covering or list(self._connection_cases()))

    def __str__(self) -> str:
        routes, cases = {case.route.name for case in self.covering}, len(self.covering) + len(self.further)
        return f"{len(self.covering):,} fields and products on {len(routes)} routes, with {cases:,} values in all"

    def run(self, clients: int, seconds: float, step_tokens: int) -> Record:
        """Sends `covering` however long that takes, and then `further` until `seconds` have passed."""
        server, deadline = self._server, time.monotonic() + seconds
        alone = {name: probe.seconds_alone(call) for name, call in probe.small_calls(server).items()}
        record = Record(alone, probe.full_step_seconds(server, step_tokens), server.front_end.memory_info().rss / 1e6)

        def fly(name: str, send: Callable[[str], str]) -> None:
            request_id, start = f"neighbour-{next(self._ids)}", time.monotonic()
            status = send(request_id)
            record.flights[request_id] = Flight(name, start, time.monotonic(), status)

        def send_case(until: float, case: Case) -> None:
            if server.alive and time.monotonic() < until:
                fly(str(case), partial(case.route.send, case.request(), case.manner))

        with probe.probing(server) as record.samples, ThreadPoolExecutor(clients) as pool:
            for name, hold in self._connection_cases():
                fly(name, lambda _, hold=hold: hold())
            sent = [pool.submit(send_case, float("inf"), case) for case in self.covering]
            sent += [pool.submit(send_case, deadline, case) for case in self.further]
            try:
                for each in sent:
                    each.result()
            finally:
                pool.shutdown(cancel_futures=True)
        record.busy_after = server.alive and not self._settles()
        record.log, record.exit_status = server.log_lines(), server.stop()
        return record

    def _connection_cases(self) -> Iterator[tuple[str, Callable[[], str]]]:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        for protocol, address in {"HTTP": self._server.http_address, "gRPC": self._server.grpc_address}.items():
            if self._only.search(name := f"{protocol}: {_CONNECTIONS:,} idle or half-sent connections"):
                yield name, partial(hold_connections, address, _CONNECTIONS, _HOLDING_SECONDS)

    def _settles(self) -> bool:
        """Whether the work of the clients that left has ended, in every process."""
        processes = [self._server.front_end, *self._server.front_end.children(recursive=True)]
        deadline = time.monotonic() + _SETTLING_SECONDS
        while time.monotonic() < deadline:
            if sum(process.cpu_percent(0.25) for process in processes) < _IDLE_CPU_PERCENT:
                return True
        return False
