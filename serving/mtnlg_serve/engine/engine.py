"""One step: plan it, run it, sample, and record the tokens."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from mtnlg.loader import ModelSource
from mtnlg.parallel.groups import TensorGroup
from mtnlg_serve.backends.base import Backend
from mtnlg_serve.engine.batch_builder import Plan, build_batch
from mtnlg_serve.engine.messages import EngineOutput, FinishReason, Logprob, Request
from mtnlg_serve.engine.sampling.sampler import Pick, logprobs, sample
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits, gather
from mtnlg_serve.engine.scheduler import Scheduler, SchedulerConfig
from mtnlg_serve.engine.sequence import Sequence
from mtnlg_serve.engine.spec_decode.speculator import Speculator

if TYPE_CHECKING:
    from mtnlg_serve.backends.pipeline_p2p import Pipe
    from mtnlg_serve.engine.sampling.grammar import Grammars


class Outcome(NamedTuple):
    """What a step's logits come to, as plain data."""

    scores: list[Logprob]  # For each scored row of its plan.
    tokens: list[int]  # This and the rest, for each pick.
    logprobs: list[Logprob | None]
    verdicts: list[FinishReason | None]


def agree(commands: int, group: TensorGroup, pipe: Pipe | None = None) -> int:
    """Given how many commands this rank has waiting, how many all ranks apply before the next step."""
    agreed = pipe.receive_count() if pipe and pipe.stage else int(min(gather(group, [[commands]])[0])[0])
    if pipe and pipe.stage < pipe.stages - 1:
        pipe.send_count(agreed)
    return agreed


class Engine:
    def __init__(
        self,
        backend: Backend,
        limits: SchedulerConfig,
        speculator: Speculator | None = None,
        source: ModelSource | None = None,
    ) -> None:
        """Requests with a grammar need `source`, whose tokenizer is read when the first of them comes."""
        self._source = source
        self._grammars: Grammars | None = None
        self.backend, self._limits, self._speculator = backend, limits, speculator
        self.reset()

    def reset(self) -> None:
        """Forget every request and the prefix cache, as after a step that was interrupted half-way."""
        self.scheduler = Scheduler(self._limits, self.backend.copy_block)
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

    def agree(self, commands: int) -> int:
        return agree(commands, self.backend.group)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request: int, choice: int | None = None) -> None:
        self.scheduler.cancel(request, choice)

    def audit(self) -> None:
        self.scheduler.audit()

    def take_updates(self) -> list[EngineOutput]:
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
        plan = build_batch(batch)
        self._record(plan, self._decide(ShardedLogits(self.backend, self.backend.forward(plan.step)), plan))
        if self._speculator:
            self._speculator.learn()

    def _decide(self, logits: ShardedLogits, plan: Plan) -> Outcome:
        """Changes nothing that the scheduler sees."""
        picks, wanted = plan.picks, [(row, token, each.sampling.top_logprobs) for row, each, token in plan.scored]
        scores = logprobs(logits, wanted) if wanted else []
        tokens = self._sample(logits, picks) if picks else []
        wanted = [
            (pick.row, max(token, 0), pick.sequence.sampling.top_logprobs)
            for pick, token in zip(picks, tokens, strict=True)
            if pick.sequence.sampling.logprobs
        ]
        found = dict(zip((row for row, _, _ in wanted), logprobs(logits, wanted), strict=True)) if wanted else {}
        return Outcome(scores, tokens, [found.get(row) for row, _, _ in picks], [each.verdict for _, each, _ in picks])

    def _sample(self, logits: ShardedLogits, picks: list[Pick]) -> list[int]:
        if not any(pick.sequence.request.grammar for pick in picks):
            return sample(logits, picks)
        if not self._grammars:
            from mtnlg_serve.engine.sampling.grammar import Grammars

            tokenizer = self._source and self._source.tokenizer()
            assert self._source and tokenizer, "a request with a grammar needs the model's tokenizer"
            self._grammars = Grammars(tokenizer, self._source.config.vocab, self.backend.group)
        with self._grammars.masking(logits, picks):
            tokens = sample(logits, picks)
        self._grammars.follow(picks, tokens)
        return tokens

    def _record(self, plan: Plan, outcome: Outcome) -> None:
        running = self.scheduler.running  # A sequence may have ended while the step was in flight.
        for (_, sequence, _), score in zip(plan.scored, outcome.scores, strict=True):
            sequence.prompt_logprobs.append(score)
            sequence.scored += 1
        for sequence in plan.batch:
            if sequence in running:
                self.scheduler.advance(sequence)
        holds = False
        for (_, sequence, depth), token, logprob, verdict in zip(plan.picks, *outcome[1:], strict=True):
            if (depth and not holds) or sequence not in running:
                continue
            sequence.verdict = verdict
            sequence.num_computed_tokens += (
                depth > 0
            )  # The draft token before this one was right, and so are its keys and values.
            holds = self._append(sequence, token, logprob) and sequence.draft[depth : depth + 1] == [token]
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
