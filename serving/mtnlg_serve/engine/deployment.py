"""Everything about a model and a machine that can be settled, or refused, without torch."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

from mtnlg.config import ModelConfig
from mtnlg.errors import MtnlgError
from mtnlg.layout import Layout
from mtnlg.source import ModelSource, find_model
from mtnlg_serve.backends.choice import choose_backend, may_have_gpu
from mtnlg_serve.engine.machine import Placement, inspect_machine, place_ranks
from mtnlg_serve.engine.sizing import cache_tokens
from mtnlg_serve.settings import Settings


class Deployment(BaseModel):
    """Made once and given to every rank, so that all of them come to the same engine."""

    settings: Settings
    source: ModelSource
    draft: ModelSource | None
    placements: list[Placement]
    memory: int

    @property
    def configs(self) -> list[ModelConfig]:
        return [source.config for source in (self.source, self.draft) if source]


def plan_deployment(model: str | Path, settings: Settings) -> Deployment:
    if settings.backend or not may_have_gpu():
        choose_backend(settings, gpu=False)  # For its errors; the ranks, which can ask torch, choose again.
    source = find_model(model)
    Layout(settings.tp).check(source.config)
    draft = None if settings.draft_model is None else _find_draft(settings.draft_model, source, settings.tp)
    machine = inspect_machine()
    placements = place_ranks(machine, settings.tp, settings.threads)
    deployment = Deployment(settings=settings, source=source, draft=draft, placements=placements, memory=machine.memory)
    if settings.backend == "cpu" or not may_have_gpu():
        # For its errors. The ranks look again, once they know the weights' own type.
        cache_tokens(deployment.configs, settings, settings.dtype or "bf16", machine.memory, on_gpu=False)
    return deployment


def _find_draft(name: str, source: ModelSource, tp: int) -> ModelSource:
    draft = find_model(name)
    if problems := Layout(tp).problems(draft.config):
        raise MtnlgError(f"The draft model is split over the same ranks, and {problems[0]}.")
    ours, theirs = source.tokenizer(), draft.tokenizer()
    if ours and theirs:
        # Chat and base models of a family differ in a few special tokens, which costs only a few guesses.
        sample = range(0, min(ours.vocab_size, theirs.vocab_size), 7)
        agree = sum(ours.token_bytes(token) == theirs.token_bytes(token) for token in sample) > 0.95 * len(sample)
    else:
        agree = draft.config.vocab == source.config.vocab
    if not agree:
        raise MtnlgError(f"The draft model {name} has another vocabulary. Choose a smaller model of the same family.")
    return draft
