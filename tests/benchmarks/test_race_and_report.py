from pathlib import Path
from types import SimpleNamespace
from typing import Any

from genbench import report
from genbench.engines import Engine
from genbench.results import Row, Run, Table
from genbench.roofline import Shape
from genbench.settings import OURS, Setting
from genbench.speed import Race
from genbench.workers import EngineError
from genbench.workloads import Workload

SHAPE = Shape(layers=12, hidden=768, query_width=768, kv_width=768, mlp_weights=8 * 768**2, vocabulary=50257)
PEAKS = {"bandwidth": 25e9, "fp32": 1e11, "bf16": 1e11, "int8": 3e11}


class SteadyWorkers:
    """Engines with a fixed speed in tokens a second, or None for one that is broken."""

    def __init__(self, speeds: dict[str, float | None]) -> None:
        self.speeds, self.loaded = speeds, {}

    def seconds(self, setting: Setting, workload: Workload, seed: str, time_limit: float = 0) -> float:
        speed = self.speeds[setting.engine]
        if speed is None:
            raise EngineError("no such library")
        return min(workload.counted_tokens / speed, time_limit or float("inf"))

    def unload(self, setting: Setting) -> None:
        pass


def raced(speeds: dict[str, float | None], run_all: bool = False) -> Table:
    settings = [Setting(engine, "int8", {}) for engine in speeds]
    table = Table("model", "int8", SHAPE, ["single"], [Row(setting.engine, setting.name) for setting in settings])
    workers: Any = SteadyWorkers(speeds)
    race = Race(table, settings, workers, run_all, progress=lambda _: None)
    race.probe(PEAKS)
    for number in (1, 2, 3):
        race.round(number)
    return table


def rounds_run(table: Table) -> dict[str, int]:
    return {row.engine: len(row.rates.get("single", [])) for row in table.rows}


def test_only_peers_near_the_best_peer_run_in_full() -> None:
    speeds: dict[str, float | None] = {OURS: 1000, "slow": 60, "best": 100, "near": 70, "hopeless": 1}
    table = raced(speeds)
    assert rounds_run(table) == {OURS: 3, "slow": 0, "best": 3, "near": 3, "hopeless": 0}
    text = report.render_table(table, PEAKS)
    assert "| slow int8 | probe only (1.7x) |" in text
    assert "| hopeless int8 | probe only (≥3.0x) |" in text
    assert set(rounds_run(raced(speeds, run_all=True)).values()) == {3}


def test_we_run_in_full_however_slow() -> None:
    assert rounds_run(raced({OURS: 1, "best": 100})) == {OURS: 3, "best": 3}


def test_a_long_run_that_lost_clearly_is_not_repeated() -> None:
    assert rounds_run(raced({OURS: 9, "best": 10, "near": 9.5, "lost": 8})) == {
        OURS: 3,
        "best": 3,
        "near": 3,
        "lost": 1,
    }


def test_a_broken_peer_is_reported_with_its_reason() -> None:
    text = report.render_table(raced({OURS: 150, "broken": None, "best": 100}), PEAKS)
    assert "| broken int8 | failed |" in text
    assert "broken int8 failed: no such library" in text
    assert "**1.50x** best int8" in text


def test_cells_show_median_spread_share_and_quality() -> None:
    ours = Row(OURS, "ours", rates={"single": [90, 110, 100]}, perplexity=30.3)
    table = Table("model", "int8", SHAPE, ["single"], [ours], reference_perplexity=30)
    text = report.render_table(table, PEAKS)
    assert "| ours | 100 ±10% | 30.30 (+1.00%) |" in text
    assert f"| **ours / limit** | **{100 / table.limit('single', PEAKS):.0%}** |" in text


def test_a_passage_is_held_to_the_best_peer_of_any_precision_and_to_our_own_prefill() -> None:
    def table(precision, ours, peer):
        rows = [Row(OURS, "ours", {"prefill": [1000], "passage": [ours]})]
        rows.append(Row("peer", f"peer {precision}", {"passage": [peer]}))
        return Table("model", precision, SHAPE, ["prefill", "passage"], rows)

    text = report.render(Run("2026-01-01", "a CPU", 2, {}, PEAKS, [table("int8", 600, 200), table("bf16", 500, 400)]))
    assert "| **ours / best peer** | - | **3.00x** peer int8 |" in text
    assert "| **ours / best peer at int8 or bf16** |  | **1.50x** peer bf16 |" in text
    assert "| **ours / our prefill** |  | **60%** |" in text


def test_timing_the_decoding_leaves_out_what_each_call_spends_on_the_prompts(monkeypatch) -> None:
    clock = [0.0]

    class Uncached(Engine):
        log_probabilities = None

        def generate(self, prompts, new_tokens):
            clock[0] += 100 + 2 * new_tokens
            return [[0] * new_tokens for _ in prompts]

    monkeypatch.setattr("genbench.engines.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert Uncached().time_decoding([[1], [2]], [3, 4], steps=3) == {"seconds": 6, "result": [[0] * 3] * 2}


def test_saved_results_load_unchanged(tmp_path: Path) -> None:
    run = Run("2026-01-01", "a CPU", 2, {"peer": "1.0"}, PEAKS, [raced({OURS: 150, "broken": None, "best": 100})])
    run.save(tmp_path / "run.json")
    loaded = Run.load(tmp_path / "run.json")
    assert loaded == run
    assert "a CPU, 2 threads" in report.render(loaded)
