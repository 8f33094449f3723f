"""Probe every setting, then run those that could be the best in interleaved rounds."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from genbench.results import Row, Table
from genbench.roofline import least_seconds
from genbench.settings import OURS, Setting
from genbench.workers import EngineError, Workers
from genbench.workloads import ALL_WORKLOADS

PROBE_SECONDS_AT_LIMIT = 0.25
CHEAP_PROBE_SECONDS = 2.0
COMPILING_SECONDS = 0.5
# Multiples of the best peer's probe time.
PROBE_CUTOFF = 1.5
CLOSE_PROBE = 2.0
PROBE_TIME_LIMIT = 3.0
# A long run is its own average, so a peer that is behind after one is not repeated.
LONG_RUN_SECONDS = 10
LONG_RUN_CUTOFF = 1.1


@dataclass
class Race:
    table: Table
    settings: list[Setting]
    workers: Workers
    run_all: bool
    progress: Callable[[str], None]

    def _entrants(self) -> list[tuple[Setting, Row]]:
        return [(setting, row) for setting, row in zip(self.settings, self.table.rows, strict=True) if not row.failure]

    @contextmanager
    def _recording_failure(self, row: Row) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            row.failure = str(error)
            self.progress(f"{row.name} failed: {error}")

    def _contends(self, setting: Setting, row: Row, workload: str) -> bool:
        if workload not in setting.workloads:
            return False
        if self.run_all or row.engine == OURS or workload not in row.probe_seconds:
            return True
        if self.table.probe_ratio(row, workload) > PROBE_CUTOFF:
            return False
        rate, best = row.median(workload), self.table.best_peer(workload)
        if not rate or not best or ALL_WORKLOADS[workload].counted_tokens / rate < LONG_RUN_SECONDS:
            return True
        return rate * LONG_RUN_CUTOFF >= (best.median(workload) or 0)

    def _probe(self, setting: Setting, row: Row, name: str, peaks: dict[str, float]) -> None:
        least = least_seconds(self.table.shape, self.table.precision, ALL_WORKLOADS[name], peaks)
        probe = ALL_WORKLOADS[name].probe(PROBE_SECONDS_AT_LIMIT / least)
        best = self.table.best_probe(name)
        # Filling a KV cache takes most of a decoding probe's time, and is not what it measures.
        time_limit = 0 if math.isinf(best) or probe.decode_only else PROBE_TIME_LIMIT * best
        seconds = self.workers.seconds(setting, probe, f"{name} probe", time_limit)
        # One hiccup or a first compilation must not decide, so a cheap or a close probe gets a second try.
        if seconds < CHEAP_PROBE_SECONDS or PROBE_CUTOFF * best < seconds < CLOSE_PROBE * best + COMPILING_SECONDS:
            seconds = min(seconds, self.workers.seconds(setting, probe, f"{name} second probe", time_limit))
        row.probe_seconds[name] = seconds
        if time_limit and seconds >= time_limit:
            row.probes_cut_short.append(name)
        self.progress(f"probe, {name}, {row.name}: {seconds:.2f} s")

    def probe(self, peaks: dict[str, float]) -> None:
        """Also the warm-up, which is why we are probed too: first, and so with no time limit."""
        for setting, row in self._entrants():
            with self._recording_failure(row):
                for name in self.table.workloads:
                    if name in setting.workloads:
                        self._probe(setting, row, name, peaks)
            for other_setting, other_row in self._entrants():
                if not any(self._contends(other_setting, other_row, name) for name in self.table.workloads):
                    self.workers.unload(other_setting)

    def round(self, number: int) -> None:
        for name in self.table.workloads:
            entrants = [(setting, row) for setting, row in self._entrants() if self._contends(setting, row, name)]
            # The order alternates, so that a drift in the machine's speed favours nobody.
            for setting, row in entrants if number % 2 else reversed(entrants):
                with self._recording_failure(row):
                    if setting.name not in self.workers.loaded:  # It made room for others, and starts cold.
                        self.workers.seconds(setting, ALL_WORKLOADS[name].probe(0), f"{name} warm-up")
                    seconds = self.workers.seconds(setting, ALL_WORKLOADS[name], f"{name} round {number}")
                    row.rates.setdefault(name, []).append(ALL_WORKLOADS[name].counted_tokens / seconds)
                    self.progress(f"round {number}, {name}, {row.name}: {row.rates[name][-1]:.1f} tokens/s")
