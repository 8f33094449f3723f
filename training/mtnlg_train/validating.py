"""Scores the held-out samples, each once, however the ranks divide them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mtnlg_data.blend import Blend, SampleId
from mtnlg_data.passages import PassageSource
from mtnlg_train.passages import read_samples
from mtnlg_train.trainer import Trainer

_LARGEST_EXPONENT = 700  # exp() overflows beyond about 709.


def validate(trainer: Trainer, blend: Blend, samples: Sequence[SampleId]) -> dict[str, float]:
    """Every rank gets the losses, and the leader also the task's metrics."""
    mine, config = trainer.share_of(samples), trainer.parts.config
    scores = trainer.score(read_samples(blend, mine))
    figures = {"loss": scores.loss} | named_terms(config.tasks, scores.terms)
    if scores.counts[0]:
        figures |= {"perplexity": math.exp(min(scores.terms[0], _LARGEST_EXPONENT)), "tokens": scores.counts[0]}
    sources = [source for source in blend.sources if isinstance(source, PassageSource)]
    if sources and math.isfinite(scores.loss):
        found = ((sample, scores.logits.get(blend.key(sample))) for sample in mine)
        verdicts = [sources[s.source].verdict(s.window, logits) for s, logits in found if logits is not None]
        if gathered := trainer.grid.gather(verdicts):
            figures |= sources[0].metrics([verdict for some in gathered for verdict in some])
    return {f"validation_{name}": value for name, value in figures.items()}


def named_terms(tasks: Sequence[str], terms: Sequence[float]) -> dict[str, float]:
    """The parts of a loss that has more than one."""
    return {f"{task}_loss": term for task, term in zip(tasks, terms, strict=True)} if len(tasks) > 1 else {}
