"""Compares a BERT's pre-training run with two models that see no context, on the same masked held-out tokens.

    python benchmarks/unigram.py RUN

Run it from the folder in which the run was trained. It exits with 1 unless the run beats both.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_train.config.recipe_file import read_recipe
from mtnlg_train.job import plan_job
from mtnlg_train.layers.microbatch import EncoderMicroBatch, read_samples
from mtnlg_train.run.folder import METRICS, RECIPE, RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    job = plan_job(read_recipe(run / RECIPE), RunFolder(run))
    blend, vocab = job.blend(), job.tokenizer.vocab_size
    counts = np.ones(vocab)
    for prefix, weight in zip(job.datasets, job.weights, strict=True):
        # The held-out windows are counted too, which can only help the baselines.
        tokens = IndexedDataset(prefix).tokens
        counts += np.bincount(tokens, minlength=vocab) * weight / sum(job.weights) / len(tokens) * 1e6
    frequencies = counts / counts.sum()

    held_out = read_samples(blend, blend.validation(job.recipe.validation_samples))
    assert isinstance(held_out, EncoderMicroBatch)
    targets = np.concatenate([item.originals for item in held_out.items])
    shown = np.concatenate([item.ids[item.masked] for item in held_out.items])
    # A token that is not [MASK] is as likely to have been kept as to have been replaced at random.
    informed = frequencies[targets] * ((shown == targets) + 1 / vocab) / (frequencies[shown] + 1 / vocab)
    baselines = {
        "unigram": -np.log(frequencies[targets]).mean(),
        "unigram that sees the token in its own place": -np.log(
            np.where(shown == job.tokenizer.mask_id, frequencies[targets], informed)
        ).mean(),
    }

    last = json.loads((run / METRICS).read_text().splitlines()[-1])
    assert last["validation_tokens"] == len(targets)
    ours = last.get("validation_mask_loss", last["validation_loss"])
    print(f"Loss on {len(targets):,} masked held-out tokens:")
    for name, loss in (baselines | {f"the run, at step {last['step']}": ours}).items():
        print(f"  {loss:.3f}  {name}")
    sys.exit(int(ours >= min(baselines.values())))


if __name__ == "__main__":
    main()
