"""The command: its output, its files, its errors, and resuming."""

import codecs
import gzip
import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import yaml

from evaluation.sets import json_lines
from mtnlg_eval.model import MtnlgLM
from mtnlg_eval.plot import draw
from mtnlg_eval.runs import read_columns
from support import tiny
from support.servers import Server

pytestmark = pytest.mark.slow
FIXTURES = tiny.ROOT / "tests" / "fixtures"
CHOICES = [
    {"prompt": "{{7*7}} é", "choices": ["[1]", "12"], "answer": "12"},
    {"prompt": "5", "choices": ["a", "b"], "answer": 0},
]


def cells(output, *start):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.out.splitlines()]
    return next(row[len(start) :] for row in rows if tuple(row[: len(start)]) == start)


def test_the_table_has_errors_published_figures_protocols_and_caveats(workspace, command, tmp_path, monkeypatch):
    monkeypatch.setattr("mtnlg.utils.progress.LOG_SECONDS", 0)
    flags = ["--tasks", "piqa,wikitext", "--data", workspace.data, "--threads", 1]
    output = command(workspace.model, *flags, "--limit", 4, "--out", tmp_path / "new" / "fp32.json")
    found = json.loads((tmp_path / "new" / "fp32.json").read_text())
    piqa = found["results"]["piqa"]
    score = f"{100 * piqa['acc_norm']:.2f} ± {100 * piqa['acc_norm_stderr']:.2f} *"
    assert cells(output, "piqa", "acc_norm %") == ["0", score, "62.51", "82.0"]
    assert "piqa version 1.0; 4 items. * a random sample of 4 in 6; the data has 6 rows" in output.out
    assert f"per word, window 176, stride 176, {found['tasks']['wikitext']['tokens']:,} tokens scored" in output.out
    assert [record["id"] for record in found["items"]["piqa"]] != [0, 1, 2, 3]
    assert "piqa: 4 of 4" in output.err
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["fp32.json"]

    command(workspace.model, *flags, "--quantize", "int4", "--out", tmp_path / "new" / "int4.json")
    other = json.loads((tmp_path / "new" / "int4.json").read_text())["items"]["piqa"]
    pairs = [(record, other[record["id"]]) for record in found["items"]["piqa"]]
    shift = sum(sum(new["loglikelihoods"]) - sum(old["loglikelihoods"]) for old, new in pairs) / 8
    changed = sum(old["metrics"]["acc_norm"] != new["metrics"]["acc_norm"] for old, new in pairs)
    output = command("--compare", tmp_path / "new", "--plot", tmp_path / "plot.svg")
    assert cells(output, "piqa", "int4")[:3] == ["4", str(changed), f"{shift:+.3f}"]
    assert shift != 0
    assert "piqa, 0-shot" in (tmp_path / "plot.svg").read_text()


def test_only_a_whole_official_split_is_comparable(command):
    data = tiny.shared_data("SOURCES.md").parent
    lines = command("--check", "--tasks=winogrande,wikitext,wikitext-megatron,squad", "--data", data).out.splitlines()
    assert [";" in line for line in lines] == [False] * 4
    output = command("--check", "--tasks=piqa,winogrande,cnn_dailymail", "--shots=1", "--data", data).out
    for caveat in ("shots come from the other scored items", "from 640 examples", "has 198 rows"):
        assert caveat in output


def test_llama_cpp_s_hellaswag_gives_the_authors_prompts():
    from lm_eval.tasks.hellaswag.utils import preprocess

    from mtnlg_eval.tasks import publishers

    def prompt(row):
        return preprocess(f"{row['activity_label']}: {row['ctx_a']} {row['ctx_b'].capitalize()}"), row["label"]

    whole = set(map(prompt, publishers.hellaswag_text(tiny.shared_data("hellaswag/hellaswag_val_full.txt.gz"))))
    sample = publishers.hellaswag(tiny.shared_data("hellaswag/hellaswag_val_sample.jsonl"))
    assert [row for row in sample if prompt(row) not in whole] == []


@pytest.mark.parametrize(("named", "stop"), [(True, signal.SIGTERM), (False, signal.SIGINT)])
def test_an_interrupted_evaluation_carries_on(workspace, command, tmp_path, monkeypatch, named, stop):
    flags = [workspace.model, "--tasks=piqa,wic", "--data", workspace.data, "--threads=1"]
    flags += ["--out", tmp_path / "out.json"] * named
    asked, score_pairs, most = [], MtnlgLM.score_pairs, 100

    def counted(self, pairs):
        if len(asked) >= most:
            # What the signal would run. Sent for real to a command with no handler, it would end the tests.
            (signal.default_int_handler if stop == signal.SIGINT else signal.getsignal(stop))(stop, None)
        asked.extend(pairs)
        return score_pairs(self, pairs)

    monkeypatch.setattr(MtnlgLM, "score_pairs", counted)
    expected, everything = command(*flags).out, sorted(asked)
    most, asked[:] = 14, []
    command(*flags, status=128 + stop)
    (cache_file,) = (tmp_path if named else workspace.path / "cache").rglob("*.partial")
    with cache_file.open("a") as file:
        file.write('\n{"version": 1, "resp')  # As a kill would leave it.
    most = 0
    assert "carrying on" not in command(*flags, "--quantize=int8", status=128 + stop).err
    most = 100
    output = command(*flags)
    assert "wic: carrying on after 1 of 6 items" in output.err
    assert (output.out, sorted(asked)) == (expected, everything)
    assert not cache_file.exists()


def test_a_file_where_progress_would_be_kept_is_left_alone(workspace, command, tmp_path):
    (tmp_path / ".out.json.partial").write_text("mine")
    flags = ["--tasks=piqa", "--data", workspace.data, "--threads=1", "--out", tmp_path / "out.json"]
    assert "is in the way" in command(workspace.model, *flags, status=1).err
    assert (tmp_path / ".out.json.partial").read_text() == "mine"


def test_a_user_s_files_as_people_save_them(workspace, command, tmp_path):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in CHOICES)
    forms = {
        "a.jsonl": codecs.BOM_UTF8 + text.encode(),
        "b.jsonl.gz": gzip.compress(text.encode()),
        "c.txt": text.encode("utf-16"),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
    tasks = ",".join(str(tmp_path / name) for name in forms)
    command(workspace.model, "--threads=1", "--tasks", tasks, "--out", tmp_path / "out")
    first, *others = json.loads((tmp_path / "out").read_text())["items"].values()
    assert others == [first, first]
    assert first[0]["requests"] == [["{{7*7}} é", " [1]"], ["{{7*7}} é", " 12"]]
    assert [record["metrics"]["acc"] for record in first] == [first[0]["choice"] == 1, first[1]["choice"] == 0]


def test_answers_and_summaries_are_the_server_s_and_are_scored(workspace, command, tmp_path, model):
    asked = {"context": "The name is bound to it.", "question": "What is bound?"}
    (reply,) = model.engine.run_task("answer", [asked])
    (summary,) = model.engine.run_task("summarize", [{"text": "The name is bound."}])
    (line,) = model.complete([("Question: Why?\nAnswer:", {"until": ["\n"], "max_gen_toks": 32})])
    (tmp_path / "read.jsonl").write_text(
        json_lines([asked | {"answers": ["no", reply["answer"]]}, asked | {"answer": "no"}])
    )
    (tmp_path / "know.jsonl").write_text(json_lines([{"question": "Why?", "answer": line}]))
    (tmp_path / "cnn_dailymail").mkdir()
    rows = [{"article": "The name is bound.", "highlights": text} for text in (summary["summary"], "zebra")]
    (tmp_path / "cnn_dailymail" / "test.jsonl").write_text(json_lines(rows))
    flags = ["--tasks", f"{tmp_path}/read.jsonl,{tmp_path}/know.jsonl,cnn-dailymail", "--data", tmp_path]
    with Server(workspace.model, "--api-key", "secret") as server:
        assert "wants its API key" in command(server.url, *flags, status=1).err
        assert "does not answer like" in command(f"{server.url}/other", *flags, "--api-key=secret", status=1).err
        for target in ([workspace.model, "--threads=1"], [server.url, "--api-key=secret"]):
            command(*target, *flags, "--out", tmp_path / "out")
            results = json.loads((tmp_path / "out").read_text())["results"]
            assert results["read.jsonl"] == {"exact_match": 0.5, "exact_match_stderr": 0.5, "f1": 0.5, "f1_stderr": 0.5}
            assert (results["know.jsonl"]["exact_match"], results["cnn-dailymail"]["rouge1"]) == (1, 0.5)
            crowded = command(
                *target, "--tasks=squad,cnn-dailymail", "--data", workspace.data, "--shots=5", "--limit=2"
            )
            assert crowded.out.count("2 of the items had no room for all of their shots") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("MODEL --tasks piqqa", "Did you mean 'piqa'?"),
        ("MODEL --tasks piqa,hans --data .", "Get heuristics_evaluation_set.txt from HANS"),
        ("MODEL --tasks piqa --data nowhere", "nowhere is not a folder"),
        ("MODEL --tasks piqa", "could not get baber/piqa from the hub"),
        ("MODEL --tasks piqa --data DATA --shots 6", "5 shots at most"),
        ("MODEL --tasks wikitext --shots 1", "take no shots"),
        ("MODEL --stride 8", "Only wikitext-megatron"),
        ("MODEL --tasks wikitext-megatron --data DATA --stride 177", "would skip tokens"),
        ("MODEL --tasks mine.jsonl", "no file mine.jsonl"),
        ("MODEL --out .", "is not a file"),
        ("MODEL --tasks piqa --data DATA --out DATA/piqa/valid.jsonl", "would replace the data"),
        ("MODEL --tasks piqa --data DATA --out DATA/piqa/valid-labels.lst", "would replace the data"),
        ("MODEL --tasks piqa --data DATA --out MODEL/config.json", "would replace the data"),
        ("MODEL --out a.svg --plot ./a.svg", "Name two files"),
        ("MODEL --tokenizer MODEL", "has its own tokenizer"),
        ("MODEL --plot scores.txt", ".png"),
        ("MODEL --api-key k", "Only a server"),
        ("MODEL --data DATA --every-checkpoint", "no saved steps"),
        ("./absent --data DATA", "does not exist"),
        ("127.0.0.1:1 --data DATA", "write http://127.0.0.1:1"),
        ("URL --data DATA --tp 2", "has chosen its own tp"),
        ("URL --data DATA", "No reply from"),
        ("--compare absent.json", "no results at"),
        ("--compare MODEL/config.json", "does not hold results"),
    ],
)
def test_an_error_names_its_fix(workspace, command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        names = {
            "MODEL": workspace.model,
            "DATA": workspace.data,
            "URL": f"http://127.0.0.1:{not_listening.getsockname()[1]}",
        }
        for name, value in names.items():
            arguments = arguments.replace(name, str(value))
        assert message in command(*arguments.split(), status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--compare a.json --shots 1", "Drop --shots"),
        ("--check --out a.json", "Drop --out"),
        ("./absent --backend gpu", "invalid choice"),
    ],
)
def test_a_malformed_line_gives_2_as_in_the_other_commands(command, arguments, message):
    assert message in command(*arguments.split(), status=2).err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("mine.jsonl", b"", "is empty"),
        ("mine.jsonl", b'{"text": "a"}', "expected the keys"),
        ("mine.jsonl", json_lines(CHOICES).encode() + b'\n{"prompt": ', "line 4: not valid JSON"),
        ("mine.jsonl", json_lines([CHOICES[0], CHOICES[1] | {"answer": 2}]).encode(), "line 2: 'answer' should be"),
        ("mine.jsonl", b'{"choices": ["a", "b"], "answer": 0}', "line 1: it has no 'prompt'"),
        ("mine.jsonl", b'{"prompt": "a", "choices": [1, 2], "answer": 1}', "could be a choice or the number of one"),
        ("mine.jsonl", b'{"question": "\\ud800", "answer": "a"}', "line 1: 'question' has half of a surrogate pair"),
        ("mine.jsonl", b'{"question": "caf\xe9", "answer": "a"}', "line 1: not UTF-8"),
        ("piqa/valid.jsonl", gzip.compress(b"{}" * 99)[:-9], "damaged or cut short"),
        ("piqa/valid-labels.lst", b"0\n1\n", "has 2 labels"),
        ("piqa/valid-labels.lst", b"0\n2\n", "line 2: the label is '2'"),
    ],
)
def test_a_bad_file_is_named_with_its_line(workspace, command, tmp_path, name, content, message):
    shutil.copytree(workspace.data / "piqa", tmp_path / "piqa")
    (tmp_path / name).write_bytes(content)
    task = "piqa" if "/" in name else tmp_path / name
    assert message in command("--check", "--tasks", task, "--data", tmp_path, status=1).err


def test_checking_waits_for_no_heavy_import(workspace):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from mtnlg_eval.cli import main; main()"
    ran = subprocess.run(
        [sys.executable, "-c", code, workspace.model, "--check", "--data", workspace.data], capture_output=True
    )
    assert ran.returncode == 0
    assert not {b"torch", b"datasets", b"lm_eval"} & set(ran.stdout.split())


def test_the_table_prints_in_an_ascii_locale():
    arguments = [sys.executable, "-m", "mtnlg_eval", "--compare", FIXTURES / "evaluation-v1.json"]
    assert b"62.51" in subprocess.check_output(arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_results_of_version_1_still_read_and_later_ones_are_refused(command, tmp_path):
    path = FIXTURES / "evaluation-v1.json"
    assert cells(command("--compare", path), "piqa", "acc_norm %")[1] == "100.00 ± 0.00 *"
    (tmp_path / "later.json").write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    assert "Upgrade mtnlg" in command("--compare", tmp_path / "later.json", status=1).err


def test_a_recipe_s_tasks_are_scored_on_each_checkpoint_and_reach_the_report(workspace, command, tmp_path, monkeypatch):
    def train(*overrides):
        arguments = [sys.executable, "-m", "mtnlg_train", "recipe.yaml", "--out", "run", *overrides]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(arguments, env=environment, capture_output=True, text=True)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(tiny.TEXT[:9000])
    recipe = {"model": workspace.model, "data": "text.txt", "context": 16, "steps": 2, "batch": 2, "micro_batch": 2}
    tasks = {"evaluate": ["piqa"], "evaluate_data": str(workspace.data), "evaluate_limit": 3}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | tasks | {"save_every": 1, "lr": 0.01}))
    refused = train("evaluate_data=.", "evaluate=[piqa,wic]")
    assert "evaluate: piqa has no data. Get valid.jsonl" in refused.stderr
    assert "evaluate: wic has no data" in refused.stderr
    assert not (tmp_path / "run").exists()

    trained = train()
    assert trained.returncode == 0, trained.stderr
    columns = read_columns([tmp_path / "run"])
    assert [(name, x.model.step) for name, x in columns.items()] == [("step-00000001", 1), ("step-00000002", 2)]
    first, second = (found.items["piqa"] for found in columns.values())
    assert len(first) == 3
    assert first[0]["loglikelihoods"] != second[0]["loglikelihoods"]
    assert "piqa (sample of 3)" in (tmp_path / "run" / "report.html").read_text()
    (axes,) = draw(columns).axes
    assert axes.lines[0].get_xydata().tolist() == [
        [found.model.step, 100 * found.results["piqa"]["acc_norm"]] for found in columns.values()
    ]

    kept, lost = sorted((tmp_path / "run" / "evaluations").iterdir())
    written = kept.stat().st_mtime_ns
    lost.unlink()
    output = command(
        "run", "--every-checkpoint", "--tasks=piqa", "--limit=3", "--data", workspace.data, "--plot=run.png"
    )
    assert cells(output, "Task", "Metric", "Shots")[:2] == ["Step 1", "Step 2"]
    assert kept.stat().st_mtime_ns == written
    assert json.loads(lost.read_text())["items"]["piqa"] == second
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    # Another task leaves the recipe's scores in place, and an edited file is scored again.
    for prompt in ("before", "after"):
        (tmp_path / "own.jsonl").write_text(json_lines([CHOICES[1] | {"prompt": prompt}]))
        command("run", "--every-checkpoint", "--tasks=own.jsonl", "--threads=1")
        items = json.loads(lost.read_text())["items"]
        assert (items["piqa"], items["own.jsonl"][0]["requests"][0][0]) == (second, prompt)

    # What a file held is kept aside if it is replaced: other scores of a task, or something that is not results.
    before = json.loads((lost.parent / "replaced" / "step-00000002.1.json").read_text())
    assert before["items"]["own.jsonl"][0]["requests"][0][0] == "before"
    lost.write_text("my notes")
    assert "is kept in" in command("run", "--every-checkpoint", "--tasks=own.jsonl", "--threads=1").err
    assert (lost.parent / "replaced" / "step-00000002.2.json").read_text() == "my notes"
