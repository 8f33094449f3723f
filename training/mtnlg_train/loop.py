"""The training loop."""

from __future__ import annotations

import math
import time

from mtnlg.checkpoint.runs import step_folder
from mtnlg.errors import MtnlgError
from mtnlg.sharding import parameter_count
from mtnlg_data.blend import Blend
from mtnlg_train.display import Progress, say
from mtnlg_train.grid import Grid
from mtnlg_train.job import Job
from mtnlg_train.run_folder import RunFolder, TrainingState
from mtnlg_train.saving import save_checkpoint
from mtnlg_train.schedule import learning_rate
from mtnlg_train.sequences import Sequences
from mtnlg_train.trainer import Trainer

_LARGEST_EXPONENT = 700  # exp() overflows beyond about 709.


def train(job: Job, run: RunFolder, grid: Grid) -> None:
    recipe, blend = job.recipe, job.blend()
    _require_same_start(job, blend, grid)
    trainer = Trainer(job, grid)
    if grid.leads:
        run.begin(recipe, job.start_step)
        say(_introduction(job, run, grid))
    progress = Progress(job.start_step, recipe.last_step)
    tokens = job.saved.state.tokens if job.saved else 0
    for step in range(job.start_step + 1, recipe.last_step + 1):
        tokens += recipe.batch * job.context
        metrics = {"step": step, **_take_step(job, trainer, blend, step), "tokens": tokens}
        if step % recipe.validate_every == 0 or step == recipe.last_step:
            metrics |= _validate(job, trainer, blend)
        saves = step % recipe.save_every == 0 or step == recipe.last_step
        if grid.leads:
            run.record(metrics, sync=saves)  # Before the save, so that no saved step lacks its line.
            progress.show(metrics)
        if saves:
            fixed = {"model": recipe.model, "tokenizer": recipe.tokenizer, "optimizer": recipe.optimizer}
            state = TrainingState.model_validate({"step": step, "tokens": tokens, "data": blend.state(), **fixed})
            save_checkpoint(trainer, step_folder(run.path, step), job.tokenizer, state)
            if grid.leads:
                say(f"Saved {step_folder(run.path, step)}")


def _take_step(job: Job, trainer: Trainer, blend: Blend, step: int) -> dict[str, float]:
    began, lr = time.perf_counter(), learning_rate(job.recipe, step)
    result = trainer.train(Sequences.read(blend, trainer.share_of(blend.next_batch(job.recipe.batch))), step, lr)
    if not math.isfinite(result.loss + result.gradient_norm):
        raise MtnlgError(
            f"Training diverged at step {step}: the loss or its gradient is not finite. This step was not saved. "
            "Lower lr or raise warmup_steps; the run resumes from its newest checkpoint."
        )
    speed = job.recipe.batch * job.context / (time.perf_counter() - began)
    return {"loss": result.loss, "grad_norm": result.gradient_norm, "lr": lr, "tokens_per_s": round(speed, 1)}


def _validate(job: Job, trainer: Trainer, blend: Blend) -> dict[str, float]:
    if not (samples := blend.validation(job.recipe.validation_samples)):
        return {}
    loss = trainer.evaluate(Sequences.read(blend, trainer.share_of(samples)))
    if not math.isfinite(loss):
        raise MtnlgError("Training diverged: the validation loss is not finite. This step was not saved. Lower lr.")
    return {
        "validation_loss": loss,
        "validation_perplexity": math.exp(min(loss, _LARGEST_EXPONENT)),
        "validation_tokens": len(samples) * job.context,
    }


def _require_same_start(job: Job, blend: Blend, grid: Grid) -> None:
    """Under torchrun, each rank has read the recipe, the data and the run folder for itself."""
    views = grid.gather(
        {
            "data": blend.state(),
            "newest checkpoint": job.start_step,
            "model": job.config.model_dump(mode="json"),
            "recipe": job.recipe.model_dump(mode="json", exclude={"model", "tokenizer", "data", "data_cache"}),
        }
    )
    for rank, view in enumerate(views):
        if different := [key for key in view if view[key] != views[0][key]]:
            raise MtnlgError(
                f"Ranks 0 and {rank} disagree on the {' and the '.join(different)}. "
                "Give every host the same command and data, and one shared run folder."
            )
    grid.barrier()


def _introduction(job: Job, run: RunFolder, grid: Grid) -> str:
    layout = grid.layout
    if job.saved:
        origin = f"Resuming {run.path} from step {job.start_step}"
    else:
        origin = f"Starting {run.path} from {job.recipe.model if job.source else 'random weights'}"
    return (
        f"{origin}: {parameter_count(job.config):,} parameters, {job.recipe.precision}, "
        f"tp={layout.tp} pp={layout.pp} dp={layout.dp} on {grid.device.type}, "
        f"{job.recipe.batch} x {job.context} tokens a step"
    )
