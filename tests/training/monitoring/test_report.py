"""report.html, from run folders that the tests write, read back with the standard library's parser."""

import json
import math
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mtnlg.errors import MtnlgError
from mtnlg_train.monitoring.report import write_report

FIXTURES = Path(__file__).parents[2] / "fixtures"
HOSTILE = '<img src=x onerror="alert(1)">&amp;'
TAGS = {"html", "head", "meta", "link", "title", "style", "body", "h1", "h2", "section", "p", "br", "div", "span"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", "small", "details", "summary", "pre", "figure", "figcaption"}
TAGS |= {"svg", "g", "path", "text", "polyline", "polygon", "circle"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.elements, self.text = path.read_text(), [], ""
        self.feed(self.source)
        assert {tag for tag, _, _ in self.elements} <= TAGS
        assert not re.search(r"url\(|@import|://", self.source)
        assert not re.search(r"\b(nan|inf)\b", self.text + str(self.elements))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        plot = attributes.get("aria-label") or (self.elements[-1][2] if self.elements else None)
        self.elements.append((tag, attributes, plot))

    def handle_data(self, data):
        self.text += data

    def drawn(self, plot, kind):
        return [
            found for _, found, within in self.elements if within == plot and kind in found.get("class", "").split()
        ]

    def points(self, plot, kind="line"):
        return [[tuple(map(float, pair.split(","))) for pair in x["points"].split()] for x in self.drawn(plot, kind)]


def write_run(folder, lines, **files):
    (folder / "evaluations").mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def test_a_long_run_stays_small_and_keeps_a_spike_of_one_step(tmp_path):
    spikes = {"version": 1, "spikes": [{"step": 75_000, "loss": 8, "back_to": 74_000, "data": {}}]}
    run = write_run(tmp_path / "long", [], **{"spikes.json": spikes})
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, 300_001):
            skipped = step == 30_000 or 200_000 <= step < 205_000
            rest = '"skipped": true, "loss": null' if skipped else f'"loss": {9 if step == 150_000 else 3}'
            file.write(f'{{"step": {step}, {rest}}}\n')
    page = Page(write_report([run]))
    assert len(page.source) < 100_000
    ((band,), (line,)) = page.points("Loss", "band"), page.points("Loss")
    left, right, top = line[0][0], line[-1][0], min(band, key=lambda point: point[1])
    assert (top[0] - left) / (right - left) == pytest.approx(0.5, abs=0.01)
    assert top[1] < 20 < 200 < min(y for _, y in line)
    (rollback,) = page.drawn("Loss", "rollback")
    assert (float(rollback["d"][1:].split()[0]) - left) / (right - left) == pytest.approx(0.25, abs=0.01)
    assert 2 < len(page.drawn("Loss", "skip")) < 20
    assert "5,001 skipped steps: 30000, 200000," in page.text
    assert "1 roll-back: from step 75000 to 74000." in page.text


def test_the_command_compares_runs_and_keeps_their_text_as_text(tmp_path):
    def lines(offset):
        return [
            {"step": n, "loss": offset + 1 / n, "tokens_per_s": 100 * n, "validation_perplexity": offset + 50 / n}
            for n in (1, 2, 3)
        ]

    ranks = json.loads((FIXTURES / "monitoring-v1" / "ranks.json").read_text())
    ranks["peak_source"] = ranks["ranks"][0]["host"] = HOSTILE
    scores = {
        f"evaluations/step-{step:08d}.json": {"results": {HOSTILE: {"acc": acc, "acc_stderr": 0.0123, "bits": 0.5}}}
        for step, acc in ((1, 0.25), (3, 0.3256), (4, 0.999))
    }
    files = {"recipe.yaml": f"lr: 0.1\nseed: 1\ndata: '{HOSTILE}'\n", "ranks.json": ranks}
    write_run(tmp_path / HOSTILE, lines(1), **files, **scores)
    write_run(tmp_path / "b", lines(2), **{"recipe.yaml": "lr: 0.2\nseed: 1\n"})
    command = [sys.executable, "-X", "importtime", "-m", "mtnlg_train", "--report", HOSTILE, "b", "--out", "x/y.html"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "x/y.html" in done.stdout and " torch\n" not in done.stderr
    page = Page(tmp_path / "x/y.html")
    for plot in ("Loss", "Validation perplexity"):
        lower, higher = page.points(plot)
        assert lower[0][1] < lower[2][1] and all(a[1] > b[1] for a, b in zip(lower, higher, strict=True))
    assert len(page.points("Speed, tokens/s")) == 2 and len(page.points(f"{HOSTILE}: acc")[0]) == 2
    assert f"{HOSTILE} acc32.6% at step 3" in page.text and "bits0.5 at" in page.text
    assert "99.9" not in page.text and "stderr" not in page.text
    assert "lr0.10.2data" in page.text and "seed11" not in page.text


def test_stored_versions_are_read(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1" / "run", tmp_path / "run")
    assert "5.5008" in Page(write_report([run])).text
    shutil.copytree(FIXTURES / "monitoring-v1", run, dirs_exist_ok=True)
    text = Page(write_report([run])).text
    assert "412 MiB" in text and "80 GFLOP/s" in text


def test_a_large_job_lists_the_fullest_rank_of_each_stage(tmp_path):
    ranks = [{"rank": n, "host": f"host{n}.", "pp": n // 40, "peak_memory": n % 40 << 30} for n in range(80)]
    run = write_run(tmp_path / "run", [{"step": 1}], **{"ranks.json": {"version": 1, "ranks": ranks}})
    text = Page(write_report([run])).text
    assert "Of 80 ranks" in text and re.findall(r"host(\d+)\.", text) == ["39", "79"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_damage_is_named_and_the_rest_is_shown(tmp_path, encoding):
    files = {"ranks.json": {"version": 2}, "evaluations/step-00000001.json": "{", "recipe.yaml": "a: ["}
    run = write_run(tmp_path / "run", [], **files)
    lines = ['{"step": 1, "loss": 4}', "", "rubbish", '{"step": 2, "loss": NaN}', '{"step": 3, "loss": 2}', '{"st']
    (run / "metrics.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    page = Page(write_report([run, run], tmp_path / "both.html"))
    assert len(page.points("Loss")[0]) == 2
    for said in ("line 3 could not", "ranks.json has format version 2", "step-00000001.json cannot"):
        assert said in page.text


@pytest.mark.parametrize("values", [[], [0], [5], [-1, -1], [0, 1e-320], [1e-9, 1e299], [1, 1 + 1e-15], [math.inf]])
def test_any_values_stay_inside_the_plot(tmp_path, values):
    lines = [{"step": step, "loss": value, "lr": value} for step, value in enumerate(values, 1)]
    page = Page(write_report([write_run(tmp_path / "run", lines)]))
    points = [point for plot in ("Loss", "Learning rate") for line in page.points(plot) for point in line]
    assert len(points) == 2 * sum(map(math.isfinite, values))
    assert all(0 < x < 560 and 0 < y < 280 for x, y in points)


def test_a_wrong_path_is_refused_and_nothing_is_overwritten(tmp_path):
    run = write_run(tmp_path / "run", [{"step": 1}])
    with pytest.raises(MtnlgError, match=r"has no metrics\.jsonl"):
        write_report([run, tmp_path])
    with pytest.raises(MtnlgError, match=r"must name an \.html file"):
        write_report([run], run / "metrics.jsonl")
    assert (run / "metrics.jsonl").read_text() == '{"step": 1}\n'
