"""mtnlg-plan, and the trainer's memory check."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.parallel.layout import chunks_of
from mtnlg.parallel.sharding import shard_of, sharding_table
from mtnlg.utils.gpus import GpuInfo
from mtnlg_train.config.recipe_file import find_recipe, read_recipe
from mtnlg_train.config.validation import recipe_layout_errors
from mtnlg_train.job import outline
from mtnlg_train.planner import check
from mtnlg_train.planner.cli import main
from mtnlg_train.planner.hardware import gpu_called
from mtnlg_train.planner.shapes import layers_by_rank, widths_of

BIN, GIB = Path(sys.executable).parent, 1 << 30


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status else json.loads(out) if "--json" in line else out

    return run


def as_the_trainer_reads(name, arguments):
    return outline(read_recipe(find_recipe(name), re.sub(r"--(\w+) ", r"\1=", arguments).split()))


def test_the_530b_plan_needs_no_torch_and_ranks_only_what_the_trainer_accepts():
    code = "import sys; sys.modules['torch'] = None; from mtnlg_train.planner.cli import main; main()"
    line = ["mt-nlg-530b", "--gpus", "2240", "--gpu", "a100-80gb", "--json"]
    plan = json.loads(subprocess.run([sys.executable, "-c", code, *line], capture_output=True, check=True).stdout)
    layout, ranking = plan["layout"], plan["ranking"]
    assert round(plan["parameters"] / 1e9, 1) == 529.6 and plan["checkpoint_bytes"] == 12 * plan["parameters"]
    assert (layout["tp"], layout["pp"], layout["dp"], layout["fits"], len(layout["memory"])) == (8, 35, 8, True, 35)
    middle = layout["memory"][17]
    assert middle["weights"] + middle["gradients"] + middle["optimizer"] == pytest.approx(
        (6 + 10 / 8) * 3 * 12 * 20480**2 / 8, rel=1e-3
    )
    without_ramp = 270e9 / layout["tokens_per_s"] / 86400
    assert without_ramp < layout["days"] < 1.05 * without_ramp
    assert (plan["serving"]["tp"], plan["serving"]["pp"]) == (8, 2)  # 1,059 GB of weights.
    times = [other["step_seconds"] for other in ranking]
    assert len(times) > 3 and times == sorted(times) and times[0] <= layout["step_seconds"]
    for other in ranking:
        recipe, config = as_the_trainer_reads("mt-nlg-530b", other["arguments"])
        assert (
            not recipe_layout_errors(recipe, config) and recipe.layout.ranks == 2240 and other["peak_bytes"] <= 80 * GIB
        )
        assert all(getattr(recipe, key) == other[key] for key in other.keys() & dict(recipe).keys())


def test_keys_on_the_command_line_hold_for_every_layout(run):
    plan = run("gpt-18.4b --gpus 64 --gpu h100 --tp 4 recompute=full batch=128 --json")
    assert {(other["tp"], other["recompute"]) for other in plan["ranking"]} == {(4, "full")}
    assert plan["layout"] == plan["ranking"][0] and plan["batch"] == 128 and plan["assumed"] == ["precision", "tokens"]


def test_a_bare_model_with_a_long_context_is_planned_at_one_that_it_is_trained_at(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe", "max_position_embeddings": 262144}))
    assumed, given = (run(f"{tmp_path} --gpus 8 --tp 8 steps=9 {more} --json") for more in ("", "context=16384"))
    assert (assumed["context"], assumed["assumed"]) == (8192, ["precision", "batch", "context"])
    assert (given["context"], given["assumed"]) == (16384, ["precision", "batch"])


def test_a_recipe_with_no_precision_is_planned_in_the_gpu_s_own(run):
    plans = [run(f"megatron-1.2b model=gpt2-124m --gpus 1 --gpu {gpu} --json") for gpu in ("h100", "v100", "cpu")]
    assert [plan["precision"] for plan in plans] == ["bf16", "fp16", "fp32"]


def test_a_described_gpu_equals_the_one_that_it_describes(run):
    def seconds(gpu):
        return run(f"gpt-7.5b --gpus 32 --tp 4 --pp 2 --gpu {gpu} --json")["layout"]["step_seconds"]

    assert seconds("memory=80,tflops=312,bandwidth=2039,link=300,network=200") == seconds("A100-80GB")
    assert seconds("h100") < seconds("a100") < seconds("a100,network=10") and seconds("a100") < seconds("v100")


def test_what_does_not_fit_is_told_what_would(run):
    text = run("gpt3-175b --gpus 2 --gpu a100-40gb")
    assert "DOES NOT FIT" in text and "predictions" in text
    gpus, arguments = re.search(r"One replica fits on (\d+): (.*)\.", text).groups()
    assert "it fits" in run(f"gpt3-175b --gpus {gpus} --gpu a100-40gb {arguments} offload=false")
    assert "cannot run as written: --gpus 384 is not a multiple" in run("mt-nlg-530b --gpus 384 --gpu h100")


def test_bert_pays_for_the_head_only_on_masked_tokens(run):
    def flops_a_token(plan):
        return plan["layout"]["model_flops_per_gpu"] * plan["gpus"] / plan["layout"]["tokens_per_s"]

    plan, tuning = run("bert-phase1 --gpus 64 --json"), run("bert-squad --gpus 1 model=bert-large steps=9 --json")
    layers = 24 * 12 * 1024**2
    assert (plan["parameters"], tuning["parameters"]) == (336_226_108, 334_094_338)  # As transformers counts them.
    assert plan["checkpoint_bytes"] == 12 * plan["parameters"] and plan["serving"]["cache_tokens"] == 0
    assert flops_a_token(plan) == pytest.approx(6 * (layers + 48 * 128 * 1024 + 0.15 * 1024 * (30522 + 1024)))
    assert flops_a_token(tuning) == pytest.approx(6 * (layers + 48 * 384 * 1024))


def test_a_model_folder_needs_no_weights(run, tmp_path):
    config = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 50257}))
    assert "124,439,808 parameters" in run(f"{tmp_path} --gpus 1")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("gpt3-175 --gpus 8", "Did you mean 'gpt3-175b'"),
        ("absent.yaml --gpus 8", "neither a file nor a shipped recipe"),
        ("gpt2-124m --gpus 8 --gpu a10080", "Did you mean 'a100-80gb'"),
        ("gpt2-124m --gpus 8 --gpu memory=24", "lacks tflops, bandwidth, link, network"),
        ("gpt2-124m --gpus 8 --gpu a100,memory=nan", "memory must be a number"),
        ("gpt2-124m --gpus 8 --gpu a100,link=0", "link must be a number"),
        ("mt-nlg-530b --gpus 280 --gpu v100", "precision=fp16"),
        ("gpt2-124m --gpus 8 --tp 3", "Use --gpus 6 or 9"),
        ("gpt2-124m --gpus 16 --pp 16", "more than the model's 12 layers"),
        ("gpt3-175b --gpus 16 --tp 16", "would cross hosts"),
        ("gpt2-124m --gpus 8 --pp 2 zero=3", "zero=1 with pp=2"),
        ("bert-classify --gpus 1 model=bert-base", "cannot count them. Add steps"),
        ("gpt2-124m --gpus 8 bach=4", "Did you mean 'batch'"),
        ("gpt2-124m --gpus 8 --gpu memory=9,tflops=9,bandwidth=9,link=9,network=9 precision=fp32", "fp32_tflops"),
    ],
)
def test_an_error_is_named(run, line, said):
    assert said in run(line, status=1)


@pytest.mark.parametrize("family", ["gpt", "llama"])
@pytest.mark.parametrize(("tp", "pp", "interleave"), [(1, 1, 1), (2, 3, 1), (3, 2, 2)])
def test_a_rank_holds_what_the_sharding_table_gives_it(family, tp, pp, interleave):
    config = ModelConfig(family=family, layers=5, hidden=48, heads=4, kv_heads=2, context=8, vocab=300)
    table = sharding_table(config)
    for pp_rank, layers in enumerate(layers_by_rank(config, pp, interleave)):
        stages = chunks_of(config, pp, interleave, pp_rank)
        held = {entry.tied_to or name for name, entry in table.items() if any(map(entry.held_by, stages))}
        counts = [sum(math.prod(shard_of(config, table[name], tp, n).shape) for name in held) for n in range(tp)]
        assert layers.parameters(widths_of(config, tp)) == max(counts)


def test_only_a_known_card_gets_a_data_sheet():
    names = ["Tesla V100-SXM2-16GB", "NVIDIA A100 80GB PCIe", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "RTX A1000"]
    assert [gpu and gpu.tflops for gpu in map(gpu_called, names)] == [125, 312, 989, None, None]


@pytest.mark.parametrize(
    ("name", "arguments", "ranks", "host", "gpu"),
    [
        ("gpt2-124m", "micro_batch=64", 1, 8 * GIB, None),
        ("gpt2-124m", "--dp 8", 8, 5 * GIB, None),
        ("megatron-8.3b", "--tp 1 --dp 8", 8, 900 * GIB, 40 * GIB),
        ("mt-nlg-530b", "--tp 8 --pp 1", 8, 9000 * GIB, 80 * GIB),
    ],
)
def test_the_checks_advice_passes_the_check(name, arguments, ranks, host, gpu):
    recipe, config = as_the_trainer_reads(name, arguments)
    with pytest.raises(MtnlgError, match=r"would not fit in memory.*memory_check=false") as refusal:
        check.require_fit(config, recipe, ranks, host, gpu)
    advice = re.search(r"It would fit.* with (.*?)\. This", str(refusal.value))[1]
    recipe, config = as_the_trainer_reads(name, f"{arguments} {advice}")
    assert not recipe_layout_errors(recipe, config)
    check.require_fit(config, recipe, min(ranks, recipe.layout.ranks), host, gpu)


def test_the_check_asks_the_gpus_unless_it_is_off(monkeypatch):
    recipe, config = as_the_trainer_reads("gpt2-124m", "--dp 2")
    monkeypatch.setattr(check, "probe_gpus", lambda: [GpuInfo("a", 80 * GIB, 80), GpuInfo("b", GIB, 80)])
    with pytest.raises(MtnlgError, match=r"a GPU has 1\.0 GiB"):
        check.check_memory(config, recipe, "cuda", 2)
    check.check_memory(config, recipe.model_copy(update={"memory_check": False}), "cuda", 2)


def test_the_trainer_refuses_before_it_launches(tmp_path):
    (tmp_path / "text.txt").write_text("A few words, over and over. " * 1000)
    (tmp_path / "job.yaml").write_text("{model: gpt-1008b, tokenizer: {train: 260}, data: text.txt, steps: 1}")
    command = [BIN / "mtnlg-train", "job.yaml", "data_cache=cache", "context=16", "validation_fraction=0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "would not fit in memory" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.glob("runs/*/metrics.jsonl"))
