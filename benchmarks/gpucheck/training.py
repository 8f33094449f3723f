"""`mtnlg-train` as a user runs it: --verify, a save and a resume at each ZeRO stage, and a shipped recipe's speed."""

import json
import shutil
import statistics
from multiprocessing.process import BaseProcess
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from gpucheck.host import CheckFailed, Host
from gpucheck.runner import fork
from mtnlg.checkpoint.runs import step_folder
from mtnlg_train import cli

_DROPOUT = {"dropout": 0.1, "attention_dropout": 0.1}
# Each stage takes another path through attention, at a real head size: 96, 64 and 128. --verify shrinks none of them.
_RECIPES: dict[int, dict[str, Any]] = {
    1: {"model": {"family": "gpt", "hidden": 768, "heads": 8}, **_DROPOUT},
    2: {"model": {"family": "bert", "hidden": 512, "heads": 8}, **_DROPOUT},
    3: {
        "model": {"family": "llama", "hidden": 1024, "heads": 8, "kv_heads": 2, "window": 200},
        "isolate_documents": True,
    },
}
_TOY_MODEL = {"layers": 2, "hidden": 32, "context": 16}
_STEPS, _SAVED_STEP = 4, 2
_LOSS_LIMIT = 2e-3  # Attention's backward pass may add in any order. Lost moments or data would differ far more.
_WARM_UP_STEPS, _TIMED_STEPS, _SEQUENCES_A_GPU = 2, 3, 128


def verify_and_resume(host: Host, stage: int) -> str:
    folder, given = host.scratch / f"zero-{stage}", _RECIPES[stage]
    tp = 2 if host.gpus % 2 == 0 and (stage == 1 or host.gpus > 2) else 1
    pp = 2 if host.gpus % 4 == 0 and stage == 1 else 1
    dp = host.gpus // (tp * pp)
    recipe = given | _data(host, folder) | {"zero": stage, "tp": tp, "pp": pp, "dp": dp, "sequence_parallel": tp > 1}
    recipe["model"] = given["model"] | (_TOY_MODEL if host.is_toy else {"layers": 3, "context": 512})
    recipe |= {"steps": _STEPS, "save_every": _SAVED_STEP, "batch": 4 * dp, "micro_batch": 2, "lr": 1e-3}
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    run = folder / "run"

    def train(purpose: str, *flags: str) -> None:
        (launch := _launch(str(path), *flags)).join()
        if launch.exitcode:
            raise CheckFailed(f"mtnlg-train gave the status {launch.exitcode} when it was to {purpose}.")

    train("verify", "--verify")
    train("train and save", "--out", str(run))
    straight = _metrics(run)
    shutil.rmtree(step_folder(run, _STEPS))
    train("resume", "--out", str(run))
    resumed = _metrics(run)
    if resumed[:_SAVED_STEP] != straight[:_SAVED_STEP] or not step_folder(run, _STEPS).is_dir():
        raise CheckFailed(f"The second launch did not carry on from step {_SAVED_STEP}.")
    difference = max(abs(one["loss"] - other["loss"]) for one, other in zip(straight, resumed, strict=True))
    if not difference <= _LOSS_LIMIT:
        raise CheckFailed(f"After the resume the loss differs by {difference:.1e}, where {_LOSS_LIMIT:g} is allowed.")
    return f"{given['model']['family']} at tp={tp} pp={pp} dp={dp} matches torch; resumed within {difference:.0e}"


def time_training(host: Host) -> str:
    """The recipe as it is shipped, but for its data and a smaller batch. It is ended before its first save."""
    folder, steps = host.scratch / "training", _WARM_UP_STEPS + _TIMED_STEPS
    keys = _data(host, folder) | {"dp": host.gpus, "batch": host.gpus * (8 if host.is_toy else _SEQUENCES_A_GPU)}
    if host.is_toy:
        keys["model"] = _RECIPES[1]["model"] | _TOY_MODEL
    overrides = (f"{key}={json.dumps(value)}" for key, value in keys.items())
    launch = _launch("megatron-1.2b", *overrides, "--out", str(folder / "run"))
    while launch.is_alive() and len(_metrics(folder / "run")) < steps:
        launch.join(0.1)
    launch.kill()
    launch.join()
    if len(timed := _metrics(folder / "run")[_WARM_UP_STEPS:steps]) < _TIMED_STEPS:
        raise CheckFailed(f"mtnlg-train gave the status {launch.exitcode} before step {steps}.")
    if any(step.get("skipped") for step in timed):
        raise CheckFailed("A step was skipped, as its loss or its gradient was not finite.")
    flops, utilisation, tokens = (
        statistics.median(step[key] for step in timed) for key in ("model_flops_per_s", "utilisation", "tokens_per_s")
    )
    host.record("training FLOP/s a GPU", flops / host.gpus)
    host.record("training utilisation", utilisation)
    return f"{tokens:,.0f} tokens/s at dp={host.gpus}"


def _data(host: Host, folder: Path) -> dict[str, Any]:
    """Python's own documentation, a page to a document."""
    folder.mkdir()
    pages = [page[:400] if host.is_toy else page for _, page in sorted(topics.items())]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": page}) + "\n" for page in pages))
    paths = {"data": str(folder / "text.jsonl"), "data_cache": str(folder / "tokenized")}
    return paths | {"tokenizer": {"train": 333 if host.is_toy else 1001}, "validation_samples": 4, "tensorboard": False}


def _launch(*arguments: str) -> BaseProcess:
    print("$ mtnlg-train", *arguments)
    return fork(lambda: cli.main(arguments))


def _metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
