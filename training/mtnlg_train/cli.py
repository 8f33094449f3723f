"""The `mtnlg-train` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from mtnlg.command import positive_int, printable, run_command


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    run_command("mtnlg-train", lambda: _run(arguments))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mtnlg-train",
        description="Train a model with tensor, pipeline and data parallelism. The same command again resumes.",
        epilog="example: mtnlg-train gpt2-124m --tp 2 --pp 2 data=corpus.txt steps=1000",
        allow_abbrev=False,
    )
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="replaces a key of the recipe")
    parser.add_argument("--tp", type=positive_int, metavar="N", help="tensor-parallel size (default: 1)")
    parser.add_argument("--pp", type=positive_int, metavar="N", help="pipeline-parallel size (default: 1)")
    parser.add_argument(
        "--dp", type=positive_int, metavar="N", help="data-parallel size (default: 1, or what fills torchrun's ranks)"
    )
    parser.add_argument("--out", type=Path, metavar="RUN", help="the run folder (default: runs/ and the recipe's name)")
    parser.add_argument(
        "--verify", action="store_true", help="instead of training, compare a few steps with plain one-process torch"
    )
    return parser


def _run(arguments: argparse.Namespace) -> None:
    # Imported here so that --help is instant. None of these imports torch.
    from mtnlg_train.job import plan_job
    from mtnlg_train.launcher import launch, torchrun_place
    from mtnlg_train.recipe_file import find_recipe, read_recipe
    from mtnlg_train.run_folder import RunFolder, default_run_path

    path = find_recipe(arguments.recipe)
    sizes = [f"{name}={size}" for name in ("tp", "pp", "dp") if (size := getattr(arguments, name))]
    draft = read_recipe(path, [*arguments.overrides, *sizes])
    place = torchrun_place()
    run = None if arguments.verify else RunFolder((arguments.out or default_run_path(path)).expanduser())
    job = plan_job(draft, run, place.ranks if place else None)
    leads = place is None or place.rank == 0
    if run and job.start_step >= job.recipe.last_step:
        if leads:
            key = "steps" if job.start_step >= job.recipe.steps else "stop_at"
            print(printable(f"{run.path} is already at step {job.start_step}. Raise {key} to train further."))
        return
    with run.claimed(job.start_step) if run and leads else nullcontext():
        launch(job, place)
