"""A recipe resumes only the run that it describes, and a run keeps the meaning that it began with."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from mtnlg.checkpoint.runs import step_folder
from mtnlg.errors import MtnlgError
from mtnlg.loader import find_model
from mtnlg_data.indexed_dataset import DatasetWriter
from mtnlg_train import job_model
from mtnlg_train.config.recipe import Recipe
from mtnlg_train.config.recipe_file import read_recipe
from mtnlg_train.job import plan_job
from mtnlg_train.monitoring.report import write_report
from mtnlg_train.run import changes
from mtnlg_train.run.folder import RunFolder
from mtnlg_train.run.record import FIXED_KEYS, FREE_KEYS, LEARNING_KEYS
from support import tiny
from support.launches import finished

pytestmark = pytest.mark.slow
FIXTURES = tiny.ROOT / "tests" / "fixtures"


def plan(run, *overrides, recipe="recipe.yaml", allow=False):
    return plan_job(read_recipe(Path(recipe), overrides), run and RunFolder(Path(run)), allow_changes=allow)


def refusal(*arguments, **options):
    with pytest.raises(MtnlgError, match="holds a run that differs") as caught:
        plan(*arguments, **options)
    return str(caught.value)


@pytest.fixture
def run(shop, tmp_path, monkeypatch):
    """A finished run, with a copy of its recipe, data and first weights in the working folder."""
    for name in ("recipe.yaml", "short.txt", "long.jsonl"):
        shutil.copy(shop.path / name, tmp_path)
    shutil.copytree(shop.path / "gpt2", tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    return shop.finished("tp=1").path


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)


def test_every_recipe_key_is_classified_once():
    assert sorted([*FIXED_KEYS, *LEARNING_KEYS, *FREE_KEYS]) == sorted(Recipe.model_fields)


def test_another_experiment_is_refused_with_every_difference_even_when_the_run_has_ended(shop, run):
    Path("other.txt").write_text(tiny.TEXT[2000:4000], encoding="utf-8")
    assert refusal(run, "data.0.path=other.txt", "lr=0.002").splitlines()[1:] == [
        "  - lr: the run has 0.001, and the recipe 0.002",
        "  - data: other.txt is not in the run's data",
        "  - data: the run has short.txt, and the recipe does not",
        "Start a new run with --out, or add --allow-changes to train this one on with the changes.",
    ]
    assert "--allow-changes" in finished(shop, run, "lr=0.002", status=1).errors
    assert "already at step 10" in finished(shop, run, "lr=0.002 --allow-changes").output


@pytest.mark.parametrize(
    "change",
    [
        *("batch=4", "batch_ramp={start: 2, step: 2, tokens: 99}", "isolate_documents=true", "dropout=0.1"),
        *("attention_dropout=0.1", "min_lr=0", "warmup_steps=null", "warmup_tokens=9", "decay=linear"),
        *("decay_steps=50", "betas=[0.9, 0.95]", "eps=1e-9", "weight_decay=0", "gradient_clipping=2"),
        "data.0.weight=2",
    ],
)
def test_a_change_in_learning_needs_the_flag(run, change):
    key = change.partition("=")[0].partition(".")[0]
    assert f"  - {key}: " in refusal(run, change)
    assert any(note.startswith(f"Changed {key}: ") for note in plan(run, change, allow=True).notes)


@pytest.mark.parametrize("change", ["seed=8", "context=8", "special_tokens=<x>", "model=gpt2-124m", "optimizer=lamb"])
def test_what_cannot_change_is_listed_with_the_rest(run, change):
    message = refusal(run, change, "lr=0.002", allow=True)
    assert "  - lr: " in message and message.endswith(f"cannot change {change.partition('=')[0]}.")


def test_layout_length_saving_monitoring_and_moved_files_are_no_difference(run):
    Path("short.txt").rename("moved.txt")
    Path("gpt2").rename("base")
    data = "data=[{path: long.jsonl, weight: 2}, {path: moved.txt, weight: 6}]"
    free = "tokens=9000 tp=2 dp=3 micro_batch=1 precision=bf16 keep=1 validate_every=9 data_cache=other model=base"
    job = plan(run, data, *free.split())
    assert job.start_step == 10 and not any("Changed" in note for note in job.notes)


def test_an_edit_is_refused_and_with_the_flag_the_run_says_what_happens_to_the_order(run):
    Path("short.txt").write_text(tiny.TEXT[:900].replace(" the ", " a ", 1), encoding="utf-8")
    assert "data: short.txt has other content" in refusal(run, "steps=20")
    assert "Its order starts afresh" in plan(run, "steps=20", allow=True).notes[0]


def test_other_weights_under_the_models_name_are_a_difference(run):
    (weights,) = Path("gpt2").glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9000] + bytes(9000))
    assert "model: gpt2 holds other weights" in refusal(run)
    shutil.rmtree("gpt2")
    assert plan(run).start_step == 10


def test_one_token_among_millions_is_a_difference(run):
    def sources(name, token):
        with DatasetWriter(name, tiny.tokenizer().fingerprint, 301, tiny.tokenizer().eos_id) as writer:
            writer.extend([1] * 5000 + [token] + [1] * 2_000_000)
            writer.index_documents([writer.tokens])
        return plan(None, f"data={name}").record.sources

    old, new = sources("old", 1), sources("new", 2)
    assert old[0].identity == new[0].identity
    assert [item.text for item in changes.source_differences(old, new)] == [
        "new has other content than the run was trained on"
    ]


def test_a_hub_models_commit_is_recorded_and_may_be_pinned_later(run, monkeypatch):
    source = replace(find_model("gpt2"), commit="abc123" * 6)
    monkeypatch.setattr(job_model, "find_model", lambda name: source)
    record, saved = plan(None, "model=owner/name").record, RunFolder(run).newest()
    assert record.commit == source.commit
    saved = replace(saved, state=saved.state.model_copy(update={"record": record, "model": "owner/name"}))
    monkeypatch.setattr(RunFolder, "newest", lambda _: saved)
    assert plan(run, "model=owner/name@abc123a").record.commit == source.commit
    assert "  - model: " in refusal(run, "model=owner/name@def456")


@pytest.mark.parametrize("recipe", ["tune.yaml", "run/recipe.yaml"])
def test_a_version_2_run_resumes_and_a_default_that_follows_the_length_is_no_difference(stored, recipe):
    stored("run-v2")
    job = plan("run", "steps=400", "stop_at=null", recipe=recipe)
    assert (job.start_step, job.recipe.warmup_steps) == (2, 40 if recipe == "tune.yaml" else 2)
    assert "warmup_steps" in job.record.defaulted
    expected, blend = json.loads(Path("expected.json").read_text()), job.blend()
    assert blend.tokens(blend.next_batch(2) + blend.validation(2)).tolist() == expected
    assert "warmup_steps: the run has 2" in refusal("run", "warmup_steps=7", recipe=recipe)


@pytest.mark.slow
def test_a_version_1_run_keeps_its_weights_hold_out_and_defaults_through_every_resume(shop, stored, tmp_path):
    """expected.json is an unbroken run by the release that wrote the fixture, from the same recipe."""
    stored("tuning-v1")
    assert "lr: the run has 0.0003" in refusal("run", "lr=1e-4", recipe="tune.yaml")
    assert "big.txt has a share of 50% in the run" in refusal("run", "data.1.weight=3", recipe="tune.yaml")
    assert plan("run", "steps=400", recipe="tune.yaml").recipe.warmup_steps == 20
    here = f"os.chdir({str(tmp_path)!r})"
    for recipe, stop in (("tune.yaml", 4), ("run/recipe.yaml", 6), ("tune.yaml", 20)):
        resumed = finished(shop, tmp_path / "run", f"stop_at={stop}", here, recipe=recipe).run
    expected = json.loads(Path("expected.json").read_text())
    assert resumed.column("lr") == expected["lr"]
    assert resumed.column("loss") == pytest.approx(expected["loss"], abs=1e-5)
    assert resumed.metrics[-1]["validation_loss"] == pytest.approx(expected["validation_loss"], abs=1e-5)
    assert [source["weight"] for source in yaml.safe_load(Path("run/recipe.yaml").read_text())["data"]] == [1, 1]


@pytest.mark.parametrize(
    ("old", "new"),
    [('"step": 2', '"step": 1'), ('"tokens"', '"tokenz"'), ('"credits"', '"creditz"'), ('"seed"', '"s"')],
)
def test_a_damaged_manifest_without_a_checksum_is_passed_over(stored, old, new):
    stored("run-v1")
    whole, later = step_folder(Path("run"), 2), step_folder(Path("run"), 3)
    text = json.dumps(json.loads((whole / "manifest.json").read_text()))
    shutil.copytree(whole, later)
    (later / "manifest.json").write_text(text.replace(old, new).replace('"step": 2', '"step": 3'))
    damaged = {}
    assert RunFolder(Path("run")).newest(damaged).source.folder == whole
    assert "is damaged" in damaged[3]


def test_no_file_of_the_users_is_overwritten_unless_it_is_named(run, tmp_path):
    own = Path("report.html")
    own.write_text("mine")
    with pytest.raises(MtnlgError, match="is not a training report"):
        write_report([run, run])
    Path("recipe.yaml").unlink()
    with pytest.raises(MtnlgError, match=r"already holds report\.html"):
        RunFolder(tmp_path).newest()
    assert own.read_text() == "mine"
    assert write_report([run, run], own) == write_report([run, run]) == own
