"""What a run measured, as saved with --json."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from genbench.roofline import Shape, least_seconds
from genbench.settings import OURS
from genbench.workloads import ALL_WORKLOADS


@dataclass
class Row:
    engine: str
    name: str
    rates: dict[str, list[float]] = field(default_factory=dict)  # Tokens a second in each round, by workload.
    probe_seconds: dict[str, float] = field(default_factory=dict)
    probes_cut_short: list[str] = field(default_factory=list)
    failure: str | None = None
    perplexity: float | None = None
    long_perplexity: float | None = None
    perplexity_of: str | None = None  # The setting that was scored, where it stands in for this one.
    quality_failure: str | None = None

    def median(self, workload: str) -> float | None:
        return statistics.median(self.rates[workload]) if self.rates.get(workload) else None


@dataclass
class Table:
    model: str
    precision: str
    shape: Shape
    workloads: list[str]
    rows: list[Row]
    reference_perplexity: float | None = None
    quality_note: str = ""
    long_reference_perplexity: float | None = None

    @property
    def ours(self) -> Row:
        """With its defaults."""
        return self.all_ours[0]

    @property
    def all_ours(self) -> list[Row]:
        return [row for row in self.rows if row.engine == OURS]

    @property
    def peers(self) -> list[Row]:
        return [row for row in self.rows if row.engine != OURS]

    def best_peer(self, workload: str) -> Row | None:
        measured = [row for row in self.peers if row.median(workload)]
        return max(measured, key=lambda row: row.median(workload) or 0, default=None)

    def best_probe(self, workload: str) -> float:
        """Seconds of the fastest probe among the peers that still work."""
        working = [peer for peer in self.peers if not peer.failure]
        return min((peer.probe_seconds.get(workload, math.inf) for peer in working), default=math.inf)

    def probe_ratio(self, row: Row, workload: str) -> float:
        return row.probe_seconds[workload] / self.best_probe(workload)

    def limit(self, workload: str, peaks: dict[str, float]) -> float:
        return ALL_WORKLOADS[workload].counted_tokens / least_seconds(
            self.shape, self.precision, ALL_WORKLOADS[workload], peaks
        )


@dataclass
class Run:
    date: str
    cpu: str
    threads: int
    versions: dict[str, str]
    peaks: dict[str, float] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)

    def save(self, path: Path) -> None:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        saved = json.loads(path.read_text())
        tables = [
            Table(**table | {"shape": Shape(**table["shape"]), "rows": [Row(**row) for row in table["rows"]]})
            for table in saved["tables"]
        ]
        return cls(**saved | {"tables": tables})
