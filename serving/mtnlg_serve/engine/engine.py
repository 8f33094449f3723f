"""One step: plan it, run it, sample, and record the tokens."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from mtnlg.source import ModelSource
from mtnlg_serve.backends.base import Backend, Span, Step
from mtnlg_serve.engine.messages import Logprob, Request, Update
from mtnlg_serve.engine.sampler import Pick, logprobs, sample
from mtnlg_serve.engine.scheduler import Limits, Scheduler
from mtnlg_serve.engine.sequence import Sequence
from mtnlg_serve.engine.speculation import Speculator
from mtnlg_serve.engine.vocabulary import WholeLogits

if TYPE_CHECKING:
    from mtnlg_serve.engine.grammars import Grammars


class Engine:
    def __init__(
        self, backend: Backend, limits: Limits, speculator: Speculator | None = None, source: ModelSource | None = None
    ) -> None:
        """Requests with a grammar need `source`, whose tokenizer is read when the first of them comes."""
        self._source = source
        self._grammars: Grammars | None = None
        self.backend, self._limits, self._speculator = backend, limits, speculator
        self.reset()

    def reset(self) -> None:
        """Forget every request and the prefix cache, as after a step that was interrupted half-way."""
        self.scheduler = Scheduler(self._limits, self.backend.copy_page)
        self._gained: dict[Sequence, None] = {}
        self._has_first_token = False

    @property
    def idle(self) -> bool:
        return self.scheduler.idle

    @property
    def unreported(self) -> int:
        """How many streams have tokens waiting."""
        return len(self._gained)

    @property
    def urgent(self) -> bool:
        """Whether a first or a last token is waiting."""
        return self._has_first_token or bool(self.scheduler.finished)

    def add(self, request: Request) -> None:
        if request.grammar and not self._grammars:
            from mtnlg_serve.engine.grammars import Grammars

            tokenizer = self._source and self._source.tokenizer()
            assert self._source and tokenizer, "a request with a grammar needs the model's tokenizer"
            self._grammars = Grammars(tokenizer, self._source.config.vocab, self.backend.group)
        self.scheduler.add(request)

    def cancel(self, request: int, choice: int | None = None) -> None:
        self.scheduler.cancel(request, choice)

    def take_updates(self) -> list[Update]:
        self._gained.update(dict.fromkeys(self.scheduler.finished))
        updates = [sequence.take_update() for sequence in self._gained]
        self._gained.clear()
        self.scheduler.finished.clear()
        self._has_first_token = False
        return updates

    def step(self) -> None:
        batch = self.scheduler.plan()
        if self._speculator:
            self._speculator.propose(batch, self.scheduler)
        step, picks, scored = _lay_out(batch)
        logits = WholeLogits(self.backend, step)
        if scored:
            wanted = [(row, token, sequence.sampling.top_logprobs) for row, sequence, token in scored]
            for (_, sequence, _), logprob in zip(scored, logprobs(logits, wanted), strict=True):
                sequence.prompt_logprobs.append(logprob)
                sequence.scored += 1
        for sequence in batch:
            self.scheduler.advance(sequence)
        if picks:
            self._extend(logits, picks)
        if self._speculator:
            self._speculator.learn()

    def _extend(self, logits: WholeLogits, picks: list[Pick]) -> None:
        if self._grammars and any(pick.sequence.request.grammar for pick in picks):
            with self._grammars.masking(logits, picks):
                tokens = sample(logits, picks)
            self._grammars.follow(picks, tokens)
        else:
            tokens = sample(logits, picks)
        wanted = [
            (pick.row, max(token, 0), pick.sequence.sampling.top_logprobs)
            for pick, token in zip(picks, tokens, strict=True)
            if pick.sequence.sampling.logprobs
        ]
        found = dict(zip((row for row, _, _ in wanted), logprobs(logits, wanted), strict=True)) if wanted else {}
        holds = False
        for (row, sequence, depth), token in zip(picks, tokens, strict=True):
            if depth and not holds:
                continue
            sequence.computed += depth > 0  # The draft token before this one was right, and so are its keys and values.
            holds = self._append(sequence, token, found.get(row)) and sequence.draft[depth : depth + 1] == [token]
            if not holds and sequence.draft:
                sequence.draft = []

    def _append(self, sequence: Sequence, token: int, logprob: Logprob | None) -> bool:
        """Whether the sequence goes on."""
        if token < 0 or (logprob and math.isnan(logprob[0])):
            self.scheduler.finish(sequence, "grammar" if sequence.verdict == "grammar" else "error")
            return False
        sequence.tokens.append(token)
        if logprob:
            sequence.logprobs.append(logprob)
        if token in sequence.request.stop_ids or sequence.verdict:
            self.scheduler.finish(sequence, sequence.verdict or "stop")
        elif len(sequence.tokens) == sequence.limit:
            self.scheduler.finish(sequence, "length")
        elif sequence.request.incremental:
            self._gained[sequence] = None
            self._has_first_token |= len(sequence.tokens) == sequence.prompt_length + 1
        return sequence.finish_reason is None


def _lay_out(batch: list[Sequence]) -> tuple[Step, list[Pick], list[tuple[int, Sequence, int]]]:
    """The step, the rows to sample from, and each (row, sequence, prompt token) to score."""
    tokens: list[int] = []
    rows: list[int] = []
    spans, picks, scored = [], [], []
    for sequence in batch:
        start, end = sequence.computed, sequence.computed + sequence.chunk
        shift = len(tokens) - start - 1  # From a position to the index of the token that predicts it.
        tokens += sequence.tokens[start:end]
        if sequence.scored < sequence.prompt_length:
            for position in range(sequence.scored, min(end + 1, sequence.prompt_length)):
                scored.append((len(rows), sequence, sequence.tokens[position]))
                rows.append(shift + position)
        if end == len(sequence.tokens):
            tokens += sequence.draft
            for depth in range(len(sequence.draft) + 1):
                picks.append(Pick(len(rows), sequence, depth))
                rows.append(shift + end + depth)
        spans.append(Span(start, sequence.chunk + len(sequence.draft), sequence.pages))
    return Step(tokens, spans, rows), picks, scored
