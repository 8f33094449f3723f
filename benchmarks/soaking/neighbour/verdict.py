"""What must hold beside the neighbour. Each violation names the requests that were in flight."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from soaking.neighbour.clients import SUCCESS
from soaking.neighbour.probe import HEALTH, INTERVAL, MEMORY, Sample
from soaking.verdict import Check

HEALTH_SECONDS, SLOWDOWN, GROWTH_MB = 0.25, 5, 300
_FAILURE = re.compile(r"5\d\d|INTERNAL|UNKNOWN|UNAVAILABLE|DATA_LOSS")
_LINGERING = 0.5  # Seconds after its client has left in which a request is still a suspect.


class Flight(NamedTuple):
    name: str
    start: float
    end: float
    status: str


@dataclass
class Record:
    alone: dict[str, float]  # The median seconds of each small call.
    step: float
    memory_before: float
    flights: dict[str, Flight] = field(default_factory=dict)  # By request id.
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    busy_after: bool = False
    log: list[str] = field(default_factory=list)
    exit_status: int = 0


def judge(record: Record) -> Iterator[Check]:
    def blamed(what: str, start: float, end: float) -> str:
        near = (x for x in record.flights.values() if x.start <= end and x.end + _LINGERING >= start)
        # Those that came during a stall are more likely its victims than its cause.
        longest = sorted(near, key=lambda each: (each.start > start + HEALTH_SECONDS, each.start - each.end))[:6]
        return "\n        ".join([what, *(f"{x.name} ({x.status} after {x.end - x.start:.2f} s)" for x in longest)])

    def described(samples: Iterable[Sample]) -> list[str]:
        return [
            blamed(
                f"{x.value} after {x.end - x.start:.3f} s; the event loop computed for {x.loop_seconds:.3f} s", *x[:2]
            )
            for x in sorted(samples, key=lambda each: each.start - each.end)[:20]
        ]

    health = record.samples[HEALTH]
    late = [each for each in health if each.end - each.start > HEALTH_SECONDS or each.value not in SUCCESS]
    finding = f"{len(late):,} of {len(health):,} failed or took over {HEALTH_SECONDS} s; the slowest took "
    yield Check(HEALTH, not late, finding + f"{max(x.end - x.start for x in health):.3f} s", described(late))

    for name, alone in record.alone.items():
        samples, bound = record.samples[name], SLOWDOWN * alone + record.step
        waits = _with_omitted([each.end - each.start for each in samples])
        middle, tail = np.percentile(waits, [50, 99])
        finding = f"median {1e3 * middle:.1f} ms, 99th percentile {1e3 * tail:.1f}, of {1e3 * bound:.1f} allowed "
        finding += f"({SLOWDOWN} x {1e3 * alone:.1f} alone + a step of {1e3 * record.step:.1f})"
        slow = [each for each in samples if each.end - each.start > bound and tail > bound]
        yield Check(name, not slow, finding, described(slow))
    small = [each for name in record.alone for each in record.samples[name]]
    refused = [each for each in small if each.value not in SUCCESS]
    yield Check("small calls", not refused, f"{len(refused):,} of {len(small):,} failed", described(refused))

    growths = [(float(each.value) - record.memory_before, each.start) for each in record.samples[MEMORY]]
    peak = max(growths)
    crossings = [after for before, after in pairwise(growths) if before[0] < GROWTH_MB <= after[0]]
    moments = dict.fromkeys([peak, *crossings] if peak[0] >= GROWTH_MB else [])
    details = [blamed(f"grown by {growth:.0f} MB", at - INTERVAL, at) for growth, at in moments]
    finding = (
        f"the front end grew by {peak[0]:.0f} MB at most, and {growths[-1][0]:.0f} at the end; {GROWTH_MB} allowed"
    )
    yield Check(MEMORY, peak[0] < GROWTH_MB, finding, details)

    # A stream that fails part-way, or a request whose client has left, has its status only in the log.
    events = [json.loads(line) if line.startswith('{"') else {"message": line} for line in record.log]
    statuses = [(each.get("id"), str(each.get("status"))) for each in events]
    statuses += [(key, flight.status) for key, flight in record.flights.items()]
    failed = {key: status for key, status in statuses if _FAILURE.fullmatch(status)}
    names = {key: flight.name for key, flight in record.flights.items()}
    counts = Counter(flight.status for flight in record.flights.values())
    finding = ", ".join(f"{status}: {count:,}" for status, count in counts.most_common())
    yield Check("statuses", not failed, finding, [f"{status}: {names.get(key, key)}" for key, status in failed.items()])

    yield Check("leaving", not record.busy_after, f"the server is {'busy' if record.busy_after else 'idle'} afterwards")

    errors = [each for each in events if each.get("level") not in ("info", "warning") or "Traceback" in str(each)]
    details = [f"{names.get(each.get('id'), '')} {str(each)[-600:]}".lstrip() for each in errors]
    finding = f"{len(errors):,} errors in its log, and status {record.exit_status} on SIGTERM"
    yield Check("server", not (errors or record.exit_status), finding, details)


def _with_omitted(waits: list[float]) -> np.ndarray:
    """The probe sends nothing while it waits, so a stall is one sample. This adds the calls that were due."""
    return np.concatenate([np.arange(wait, 0, -INTERVAL) for wait in waits])
