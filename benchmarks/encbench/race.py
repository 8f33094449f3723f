"""Times the engines on the same texts, interleaved, and tabulates the results."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from encbench.sentences import Texts
from encbench.settings import BATCH_TOKENS, MIXED, REFERENCE, SINGLE, Contender
from genbench.settings import OURS
from genbench.workers import EngineError, Worker

PROBE_CUTOFF = 1.3  # After its probe, a setting runs on if it is within this factor of its engine's best.
TIME_LIMIT_FACTOR = 10  # A setting is stopped if its first text takes this many times the reference's time.
LEAST_COSINE = {"int8": 0.8, "bf16": 0.99, "fp32": 0.99999}  # Below this, an engine has computed something else.


@dataclass
class Entry:
    """One setting on one workload."""

    engine: str
    name: str
    precision: str
    workload: str
    batch_tokens: int = 0
    probe: float = float("inf")  # The seconds of a call, like each of `rounds`.
    rounds: list[float] = field(default_factory=list)
    cosine: float = 1  # Of the text that is furthest from the reference.
    arithmetic: str = ""
    failure: str = ""

    @property
    def pads(self) -> bool:
        return self.workload == MIXED and self.engine != OURS

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds) if self.rounds else self.probe


class Race:
    def __init__(
        self, model: str, threads: int, calls: dict[str, list[Texts]], progress: Callable[[str], None]
    ) -> None:
        self.model, self.threads, self.calls, self.progress = model, threads, calls, progress
        self.entries: list[Entry] = []
        self._workers: dict[str, Worker] = {}
        self._expected: dict[str, np.ndarray] = {}
        self._time_limit = 0.0

    def run(self, contenders: list[Contender], rounds: int) -> None:
        with closing(Worker(REFERENCE, self.model, self.threads)) as reference:
            reference.receive()
            for workload, calls in self.calls.items():
                result = time_calls(reference, calls, 0)
                self._expected[workload] = np.array(result["vectors"])
                if workload == SINGLE:
                    self._time_limit = TIME_LIMIT_FACTOR * statistics.median(result["seconds"])
        with ExitStack() as stack:
            for contender in contenders:
                self._probe(contender, stack)
            finalists = [entry for entry in self.entries if self._promising(entry)]
            for number in range(rounds):
                self.progress(f"round {number + 1}")
                for workload in self.calls:
                    for entry in finalists[:: -1 if number % 2 else 1]:
                        if entry.workload == workload:
                            entry.rounds.append(self._timed_call(entry, entry.batch_tokens))

    def _probe(self, contender: Contender, stack: ExitStack) -> None:
        setting = contender.setting
        self.progress(f"probing {setting.name}")
        entries = [Entry(setting.engine, setting.name, contender.precision, each) for each in contender.workloads]
        self.entries += entries
        try:
            self._workers[setting.name] = stack.enter_context(closing(Worker(setting, self.model, self.threads)))
            self._workers[setting.name].receive()
            first = time_calls(self._workers[setting.name], self.calls[SINGLE][:1], 0, wake=False)
            if (seconds := first["seconds"][0]) > self._time_limit:
                raise EngineError(f"took {seconds:.1f} s for one text; {first['arithmetic']}")
            for entry in entries:
                sizes = BATCH_TOKENS if entry.pads else BATCH_TOKENS[:1]
                for size in sizes:  # Untimed, since a peer compiles code for each shape that it meets.
                    self._timed_call(entry, size)
                entry.probe, entry.batch_tokens = min((self._timed_call(entry, size), size) for size in sizes)
        except EngineError as error:
            for entry in entries:
                entry.failure = str(error)

    def _promising(self, entry: Entry) -> bool:
        kind = (entry.engine, entry.precision, entry.workload)
        best = min(each.probe for each in self.entries if (each.engine, each.precision, each.workload) == kind)
        return not entry.failure and entry.probe <= PROBE_CUTOFF * best

    def _timed_call(self, entry: Entry, batch_tokens: int) -> float:
        result = time_calls(self._workers[entry.name], self.calls[entry.workload], batch_tokens)
        found, expected = np.array(result["vectors"]), self._expected[entry.workload]
        cosines = (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
        entry.cosine, entry.arithmetic = float(cosines.min()), result["arithmetic"]
        if not entry.cosine >= LEAST_COSINE[entry.precision]:
            raise EngineError(f"its results differ from the reference's, with a cosine of {entry.cosine:.4f}")
        return statistics.median(result["seconds"])


def time_calls(worker: Worker, calls: list[Texts], batch_tokens: int, wake: bool = True) -> dict:
    worker.send({"method": "time_calls", "arguments": [calls, batch_tokens, wake], "time_limit": 0})
    return worker.receive()["result"]


def render(entries: list[Entry]) -> str:
    lines = ["| Workload | Setting | ms a call | Range | Least cosine | Notes |", "|---|---|---:|---|---|---|"]
    for entry in sorted(entries, key=lambda each: (each.workload == MIXED, each.precision, each.seconds)):
        if entry.failure:
            lines.append(f"| {entry.workload} | {entry.name} | | | | {entry.failure} |")
            continue
        spread = f"{1e3 * min(entry.rounds):.1f}-{1e3 * max(entry.rounds):.1f}" if entry.rounds else "probe only"
        notes = "; ".join(filter(None, [f"batches of {entry.batch_tokens} tokens" * entry.pads, entry.arithmetic]))
        cells = [entry.workload, entry.name, f"{1e3 * entry.seconds:.1f}", spread, f"{entry.cosine:.5f}", notes]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *filter(None, (_verdict(entry, entries) for entry in entries))])


def _verdict(ours: Entry, entries: list[Entry]) -> str:
    # Without bf16 instructions, a peer may well be faster in fp32, and is then held to that.
    precisions = (ours.precision, "fp32") if ours.precision == "bf16" else (ours.precision,)
    peers = [each for each in entries if each.engine != OURS and each.rounds and each.workload == ours.workload]
    peers = [each for each in peers if each.precision in precisions]
    if ours.engine != OURS or not ours.rounds or not peers:
        return ""
    best = min(peers, key=lambda each: each.seconds)
    return f"- {ours.precision}, {ours.workload}: {best.seconds / ours.seconds:.2f}x the speed of {best.name}"
