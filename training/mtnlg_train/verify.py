"""`--verify`: a few steps in the asked layout and in plain torch, side by side."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from mtnlg import regions
from mtnlg.errors import MtnlgError
from mtnlg.sharding import Entry, parameter_count, stored_entries
from mtnlg_train.display import say
from mtnlg_train.grid import Grid
from mtnlg_train.job import Job
from mtnlg_train.reference import Reference
from mtnlg_train.schedule import learning_rate
from mtnlg_train.trainer import Sequences, Trainer

_STEPS = 3
_LARGEST_WHOLE_MODEL = 200_000_000  # Parameters. The leader holds a whole copy, at 20 bytes each, beside its own part.
_LIMITS = {"fp32": (1e-4, 1e-3), "bf16": (0.1, 0.25)}  # For the loss, and relative for gradients.
_LOSS, _NORM = "loss", "gradient norm"


def verify(asked: Job, grid: Grid) -> None:
    job = affordable(asked)
    recipe, blend, steps = job.recipe, job.blend(), min(_STEPS, job.recipe.steps)
    if grid.leads:
        say(_introduction(asked, job, steps))
    trainer = Trainer(job, grid)
    reference = Reference(job, grid.device) if grid.leads else None
    gradient = torch.empty_like(trainer.optimizer.master)
    trainer.optimizer.gradient_hooks.append(gradient.copy_)
    worst: dict[str, float] = {}

    def note(name: str, difference: float) -> None:
        worst[name] = max(worst.get(name, 0.0), math.inf if math.isnan(difference) else difference)

    for step in range(1, steps + 1):
        samples, lr = blend.next_batch(recipe.batch), learning_rate(recipe, step)
        gradient.fill_(math.nan)
        ours = trainer.train(Sequences.read(blend, trainer.share_of(samples)), step, lr)
        expected: dict[str, torch.Tensor] = {}
        if reference:
            theirs, expected = reference.train(Sequences.read(blend, samples), lr)
            say(f"step {step}  loss {ours.loss:.6f}  plain torch {theirs.loss:.6f}")
            note(_LOSS, abs(ours.loss - theirs.loss))
            note(_NORM, _relative(abs(ours.gradient_norm - theirs.gradient_norm), theirs.gradient_norm))
        for entry in stored_entries(job.config):
            whole = _assembled(trainer, entry, gradient)
            if (wanted := expected.get(entry.name)) is not None:
                note(entry.name, _relative((whole - wanted).norm().item(), wanted.norm().item()))
    if grid.leads:
        _judge(worst, *_LIMITS[recipe.precision])


def affordable(job: Job) -> Job:
    """`job` with only enough micro-batches to fill the pipeline, and with a shrunk model if it is too large."""
    recipe, config = job.recipe, job.config
    changes = {"batch": min(recipe.batch, recipe.micro_batch * recipe.layout.dp * (recipe.pp + 1))}
    if parameter_count(config) > _LARGEST_WHOLE_MODEL:
        # The heads, the vocabulary and the family's parts stay, as they decide how the model is split.
        sizes = {"layers": recipe.pp + 1, "hidden": 64, "head_size": 8, "ffn": max(256, recipe.tp), "context": 128}
        config = config.model_copy(update={key: min(size, getattr(config, key)) for key, size in sizes.items()})
        changes["context"] = min(job.context, config.context)
        job = replace(job, config=config, source=None)
    return replace(job, recipe=recipe.model_copy(update=changes))


def _assembled(trainer: Trainer, entry: Entry, gradient: torch.Tensor) -> torch.Tensor:
    whole = gradient.new_zeros(entry.shape)
    if entry.name in trainer.parameters:
        shard = trainer.partition.read(entry.name, gradient)
        for piece in trainer.parts.shard(entry.name).pieces:
            if piece.primary and trainer.grid.dp_rank == 0:
                whole[regions.index(piece.region)] = shard[regions.index(piece.local)]
    trainer.grid.world.all_reduce(whole)
    return whole


def _relative(difference: float, size: float) -> float:
    return difference / max(size, torch.finfo(torch.float32).tiny)


def _introduction(asked: Job, job: Job, steps: int) -> str:
    layout, config = job.recipe.layout, job.config
    text = (
        f"Comparing tp={layout.tp} pp={layout.pp} dp={layout.dp} in {job.recipe.precision} with plain fp32 torch, "
        f"over {steps} steps of {job.recipe.batch} x {job.context} tokens."
    )
    if config != asked.config:
        text += (
            f"\n{parameter_count(asked.config):,} parameters are too many for one process, so this is a shrunk copy "
            f"with random weights: {config.layers} layers, width {config.hidden}, {config.heads} heads."
        )
    return text


def _judge(worst: dict[str, float], loss_limit: float, gradient_limit: float) -> None:
    failed = [name for name, value in worst.items() if value > (loss_limit if name == _LOSS else gradient_limit)]
    width = max(map(len, worst))
    say(f"Largest differences (limits: {loss_limit:g} in the loss, {gradient_limit:g} relative in each gradient)")
    for name, value in worst.items():
        say(f"  {name:<{width}}  {value:.1e}{'  MISMATCH' * (name in failed)}")
    if failed:
        raise MtnlgError(
            f"This layout does not match plain torch in {len(failed)} of {len(worst)} comparisons, first in "
            f"{failed[0]}. Do not train with it; verify one of tp, pp and dp at a time, in fp32, to find the cause."
        )
    say("This layout matches plain torch.")
