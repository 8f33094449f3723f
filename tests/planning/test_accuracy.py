"""The planner against published runs, the papers' formulas and a measured run."""

from pathlib import Path

import pytest

import planned_memory
from mtnlg.presets import PRESETS
from mtnlg_train.planner.flops import model_flops_per_token
from mtnlg_train.planner.hardware import GPUS
from mtnlg_train.planner.timing import FITTED, step_time
from mtnlg_train.recipe import Recipe
from published_runs import CALIBRATION, HELD_OUT, ZERO_3, calibrate, median_error, table

MANUAL = Path(__file__).parents[2] / "docs" / "planning.md"


def test_three_runs_fix_the_constants_and_the_others_come_out_right():
    assert len(CALIBRATION) == 3 and len({*CALIBRATION, *HELD_OUT}) == 27
    assert calibrate() == FITTED
    assert median_error(HELD_OUT) < 0.1
    assert median_error([run for run in HELD_OUT if run.tp > 1 and run.pp > 1 and run.gpus > run.tp * run.pp]) < 0.1


def test_the_manual_lists_every_error():
    manual = MANUAL.read_text()
    for runs in (CALIBRATION, HELD_OUT, ZERO_3):
        assert table(runs) in manual, "Paste the output of benchmarks/published_runs.py."
    assert all(f"median error is {median_error(runs):.1%}" in manual for runs in (HELD_OUT, ZERO_3))


@pytest.mark.parametrize("interleave", [1, 3])
def test_flops_and_the_bubble_follow_the_papers(interleave):
    config = PRESETS["gpt-529.6b"]
    layers, h, s = config.layers, config.hidden, config.context
    flops = 72 * layers * h**2 * (1 + s / (6 * h) + config.vocab / (12 * layers * h))
    assert model_flops_per_token(config, s) == pytest.approx(flops, rel=1e-12)
    recipe = Recipe(model="-", data=[], steps=1, tp=8, pp=35, batch=280, interleave=interleave, precision="bf16")
    time = step_time(config, recipe, GPUS["a100-80gb"])
    assert time.bubble / time.busy == pytest.approx(34 / (interleave * 280), rel=0.08)  # The head is one rank's extra.


def test_a_real_run_needs_the_predicted_memory(tmp_path):
    ((measured, predicted, runtime),) = planned_memory.compare("model.layers=6 context=128 batch=1", tmp_path)
    assert runtime < measured / 3
    assert predicted == pytest.approx(measured, rel=0.15)
