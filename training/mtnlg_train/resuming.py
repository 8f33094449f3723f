"""Finds, on all ranks together, the checkpoint to carry on from."""

from __future__ import annotations

import torch

from mtnlg.checkpoint.reader import Checkpoint
from mtnlg.errors import MtnlgError
from mtnlg_train.display import warn
from mtnlg_train.grid import Grid
from mtnlg_train.job import Job
from mtnlg_train.run_folder import RunFolder


def require_same_start(job: Job, run: RunFolder, grid: Grid) -> None:
    """Under torchrun, each rank has read the recipe, the data and the run folder for itself."""
    views = grid.gather(
        {
            "data": job.blend().state(),
            "run folder": run.holder(),
            "newest checkpoint": job.start_step,
            "model": job.config.model_dump(mode="json"),
            "recipe": job.recipe.model_dump(
                mode="json", exclude={"model", "tokenizer", "data", "data_cache", "validation_data"}
            ),
        }
    )
    for rank, view in enumerate(views):
        if different := [key for key in view if view[key] != views[0][key]]:
            raise MtnlgError(
                f"Ranks 0 and {rank} disagree on the {' and the '.join(different)}. "
                "Give every host the same command and data, and one shared run folder."
            )
    grid.barrier()


def from_newest_checkpoint(job: Job, run: RunFolder, grid: Grid) -> Job:
    """`job` from the newest checkpoint that verifies. Each rank checks a share of its bytes."""
    damaged: dict[int, str] = {}
    while True:
        newest = run.newest(damaged) if grid.leads else None
        if not (step := largest(grid, newest.state.step if newest else 0)):
            return job
        saved = newest or run.saved_at(step)
        try:
            Checkpoint(saved.source.folder).verify(grid.rank, grid.layout.ranks)
            problem = ""
        except MtnlgError as error:
            problem = str(error)
        problem = next(filter(None, grid.gather(problem)), "")
        if not largest(grid, bool(problem)):
            break
        damaged[step] = problem
    for later, problem in damaged.items() if grid.leads else ():
        cause = problem.rpartition(". ")[0]  # The rest is advice, which this follows.
        warn(f"{cause}. That checkpoint is now {run.set_aside(later)}, and the run goes back to step {step}.")
    return job.resumed_from(saved)


def largest(grid: Grid, value: int) -> int:
    """Of all the ranks' values."""
    found = torch.tensor(int(value), device=grid.device)
    grid.world.all_reduce(found, "max")
    return int(found)
