"""Drives many trainers in one launch of four ranks, and writes what each rank saw. test_zero.py judges it."""

import json
import math
import sys
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo

from mtnlg.parallel.layout import ParallelLayout, Stage
from mtnlg_train.config.recipe_file import read_recipe
from mtnlg_train.job import plan_job
from mtnlg_train.launcher import run_ranks
from mtnlg_train.layers.microbatch import DecoderMicroBatch
from mtnlg_train.parallel.process_groups import ProcessGroups
from mtnlg_train.supervisor.heartbeat import Heartbeat
from mtnlg_train.trainer import Trainer
from mtnlg_train.worker import process_groups

LR = 1e-3


def cut(sequences, length):
    columns = {name: getattr(sequences, name)[:, :length] for name in ("inputs", "targets", "documents")}
    return replace(sequences, **columns)


def probe(job, groups):
    trainer, blend = Trainer(job, groups), job.blend()
    first, second = (DecoderMicroBatch.read(blend, trainer.local_samples(blend.next_batch(8))) for _ in range(2))

    def state():
        return torch.cat([flat[:] for flat in trainer.states.values()])

    def evaluate(count, length):
        return trainer.score(
            cut(DecoderMicroBatch.read(blend, trainer.local_samples(blend.validation(count))), length)
        ).loss

    seen = {"first": asdict(trainer.train(first, lr=LR))}
    after_first = state()
    trainer.train(cut(second, 8), lr=LR)
    undisturbed = state()

    trainer.restore(None)
    seen["validation"] = [evaluate(5, 12), evaluate(1, 16)]
    trainer.train(first, lr=LR)
    seen["restored"] = torch.equal(state(), after_first)
    # In the last rank's replica of a norm, which at tp=2 does not count in the gradient's norm.
    poisoned = [trainer.parameters["head.norm.weight"]] if groups.rank == 3 else []
    hooks = [parameter.register_hook(lambda gradient: gradient + math.inf) for parameter in poisoned]
    seen["poisoned"] = asdict(trainer.train(second, lr=LR))
    seen["unchanged"] = torch.equal(state(), after_first)
    for hook in hooks:
        hook.remove()
    evaluate(3, 12)
    trainer.train(cut(second, 8), lr=LR)
    seen["drift"] = float((state() - undisturbed).norm() / (undisturbed - after_first).norm())
    seen["updates"], seen["digests"] = trainer.counters.updates, trainer.digests()
    return seen


def embedding_alone(config, pp, interleave, pp_rank):
    return (Stage(range(max(0, pp_rank - 1), pp_rank), first=pp_rank == 0, last=pp_rank == 3),)


def main(out, *cases):
    jobs = {case: plan_job(read_recipe(Path("recipe.yaml"), case.split()), None) for case in cases if case != "pp=4"}
    plain = plan_job(read_recipe(Path("recipe.yaml"), []), None)

    def work(rank_info):
        with process_groups(ParallelLayout(dp=4), rank_info) as world:
            groups = {
                layout: ProcessGroups(layout, world.device)
                for layout in dict.fromkeys(j.recipe.layout for j in jobs.values())
            }
            seen = {case: probe(job, groups[job.recipe.layout]) for case, job in jobs.items()}
            with mock.patch("mtnlg_train.trainer.chunks_of", embedding_alone):
                job = replace(plain, recipe=plain.recipe.model_copy(update={"pp": 4}))
                seen["pp=4"] = probe(job, ProcessGroups(job.recipe.layout, world.device))
            Path(out, f"{rank_info.rank}.json").write_text(json.dumps(seen))

    failure = run_ranks(work, [Heartbeat.shared() for _ in range(4)])
    assert failure is None, failure.trace + failure.message


if __name__ == "__main__":
    main(*sys.argv[1:])
