"""The same command again carries on from the newest checkpoint."""

import json
import shutil

import pytest
import torch
import yaml

import tiny
from mtnlg.checkpoint.runs import step_folder

ALL_THREE = "--tp 2 --pp 2 --dp 2"


def cut_back(run, destination, step):
    """A copy of `run` as a kill would leave it: later metrics, a torn line and an unfinished save."""
    shutil.copytree(run.path, destination)
    for later in run.steps[step:]:
        shutil.rmtree(step_folder(destination, later))
    staging = destination / "checkpoints" / f".step-{step + 1:08d}.partial"
    staging.mkdir()
    (staging / "pp009-tp009.safetensors").write_text("torn")
    with (destination / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 11, "lo')
    return destination


def require_bit_equal(run, expected):
    for key in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert run.column(key) == expected.column(key)
    for state in ("weight", "exp_avg", "exp_avg_sq"):
        ours, theirs = run.tensors(10, state), expected.tensors(10, state)
        assert all(torch.equal(ours[key], theirs[key]) for key in theirs)


@pytest.mark.parametrize("layout", [ALL_THREE, f"{ALL_THREE} precision=bf16"])
def test_resume_on_the_same_layout_is_bit_equal(shop, tmp_path, layout):
    whole = shop.finished(layout)
    resumed = shop.train(cut_back(whole, tmp_path / "run", 3), layout)
    assert "from step 3" in resumed.output
    require_bit_equal(resumed, whole)
    assert not list(resumed.path.rglob("pp009*"))


def test_stopping_early_leaves_the_curve_unchanged(shop, tmp_path):
    assert shop.train(tmp_path, "stop_at=7 save_every=5").steps == [5, 7]
    assert "already at step 7. Raise stop_at" in shop.train(tmp_path, "stop_at=7").output
    require_bit_equal(shop.train(tmp_path), shop.finished("tp=1"))
    positions = json.loads((step_folder(tmp_path, 10) / "manifest.json").read_text())["training"]["data"]["positions"]
    short = shop.blend().sources[0]
    assert positions[short.identity] > short.training_windows  # An epoch ended on the way.


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [(ALL_THREE, "--tp 3 micro_batch=4", "gpt2"), ("--tp 4 model=llama", "--pp 2 --dp 2 model=llama", "llama")],
)
def test_resume_on_another_layout_matches_plain_torch(shop, tmp_path, before, after, kind):
    resumed = shop.train(cut_back(shop.finished(before), tmp_path / "resumed", 5), after)
    assert "from step 5" in resumed.output
    shop.require_parity(resumed, kind)


def test_the_run_folder_records_settings_and_metrics(shop):
    run = shop.finished("--tp 2")
    recipe = yaml.safe_load((run.path / "recipe.yaml").read_text())
    assert (recipe["tp"], recipe["dp"], recipe["optimizer"], recipe["gradient_clipping"]) == (2, 1, "adamw", 0.5)
    assert [line["step"] for line in run.metrics if "validation_loss" in line] == [4, 8, 10]
    last = run.metrics[-1]
    assert (last["tokens"], last["validation_tokens"]) == (10 * 8 * 16, 5 * 16)
    assert last["validation_perplexity"] == pytest.approx(torch.tensor(last["validation_loss"]).exp().item(), rel=1e-5)
    assert last["tokens_per_s"] > 0
    assert f"step 10/10  loss {last['loss']:.4f}" in run.output
    assert "\x1b" not in run.output
    assert "already at step 10" in shop.command(run.path / "recipe.yaml").stdout


def test_a_version_1_run_folder_resumes(shop, tmp_path):
    """The fixture stopped at step 2; expected.json has the losses of an unbroken run by the release that wrote it."""
    shutil.copytree(tiny.ROOT / "tests" / "fixtures" / "run-v1", tmp_path, dirs_exist_ok=True)
    run = shop.train(tmp_path / "run", "tp=1 stop_at=4", recipe="run/recipe.yaml", cwd=tmp_path)
    assert "from step 2" in run.output
    assert run.column("loss") == pytest.approx(json.loads((tmp_path / "expected.json").read_text()), abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model=llama", "model: the run in"),
        ("tokenizer={train: 300}", "tokenizer: the run in"),
        ("optimizer=sgd", "began with adamw"),
        ("seed=8", "saved with seed 7"),
        ("context=8", "saved with context 16"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(shop, change, message):
    run = shop.finished("tp=1")
    recipe = (run.path / "recipe.yaml").read_text()
    result = shop.command("recipe.yaml", "--out", run.path, "steps=20", change)
    assert result.returncode == 1
    assert message in result.stderr
    assert (run.path / "recipe.yaml").read_text() == recipe


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format": "mtnlg-run", "version": 2}', "Upgrade mtnlg"),
        ("metrics.jsonl", "someone else's\n", "is not a run folder"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(shop, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    result = shop.command("recipe.yaml", "--out", tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, content)]


def test_a_mistyped_step_lists_those_that_exist(shop, tmp_path):
    missing = step_folder(shop.finished("tp=1").path, 11)
    result = shop.command("recipe.yaml", "--out", tmp_path / "run", f"model={missing}")
    assert result.returncode == 1
    assert "step-00000009, step-00000010" in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_that_lost_its_manifest_does_not_restart_the_run(shop, tmp_path):
    run = shutil.copytree(tiny.ROOT / "tests" / "fixtures" / "run-v1", tmp_path / "copy") / "run"
    metrics = (run / "metrics.jsonl").read_text()
    (step_folder(run, 2) / "manifest.json").unlink()
    result = shop.command("run/recipe.yaml", cwd=run.parent)
    assert result.returncode == 1
    assert "step-00000002 has no manifest.json" in result.stderr
    assert (run / "metrics.jsonl").read_text() == metrics


def test_a_runs_checkpoints_folder_is_not_taken_for_a_new_run(shop, tmp_path):
    run = shutil.copytree(tiny.ROOT / "tests" / "fixtures" / "run-v1", tmp_path / "copy") / "run"
    result = shop.command("run/recipe.yaml", "--out", "run/checkpoints", cwd=run.parent)
    assert result.returncode == 1
    assert "Name the run itself, run." in result.stderr
