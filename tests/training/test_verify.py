"""`--verify` passes a right layout and fails a wrong one."""

import pytest


@pytest.mark.parametrize("arguments", ["--tp 3 --dp 2 model=llama", "--tp 2 --pp 2 precision=bf16"])
def test_a_right_layout_passes_and_writes_no_run(shop, tmp_path, arguments):
    result = shop.command("recipe.yaml", "--verify", "--out", tmp_path / "run", *arguments.split())
    assert (result.returncode, result.stderr) == (0, "")
    assert "blocks.2.mlp_down.weight" in result.stdout
    assert ("differences in bf16" in result.stdout) == ("bf16" in arguments)
    assert "matches plain torch" in result.stdout
    assert not (tmp_path / "run").exists()


def test_a_model_too_large_for_one_process_is_shrunk(shop):
    result = shop.command("recipe.yaml", "--verify", "--tp", 2, "model=gpt3-175b", "tokenizer=gpt2")
    assert (result.returncode, result.stderr) == (0, "")
    assert "2 layers, width 64, 96 heads" in result.stdout


def test_a_missing_sum_of_tied_gradients_fails(shop):
    fault = "from mtnlg_train.deepspeed_pipeline import _OwnStage\n_OwnStage.get_tied_weights_and_groups = lambda _: []"
    result = shop.patched(fault, "--verify", "--pp", 2)
    assert result.returncode == 1
    assert "does not match plain torch" in result.stderr
    assert any("embedding.tokens.weight" in line and "MISMATCH" in line for line in result.stdout.splitlines())


def test_a_wrong_update_fails_though_the_gradients_are_right(shop):
    fault = "from mtnlg_train.optimizer import FlatOptimizer\nFlatOptimizer._adam = lambda _, g, *m: g * 1e-3"
    result = shop.patched(fault, "--verify")
    assert result.returncode == 1
    assert [line.split()[:2] for line in result.stdout.splitlines() if "MISMATCH" in line] == [["weight", "update"]]
