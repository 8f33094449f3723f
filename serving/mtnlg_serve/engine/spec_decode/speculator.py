"""Decides how many draft tokens to propose. The engine verifies them against sampled tokens, so no reply changes."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from mtnlg.parallel.groups import TensorGroup
from mtnlg_serve.engine.scheduler import Scheduler
from mtnlg_serve.engine.sequence import Sequence
from mtnlg_serve.engine.spec_decode.cost_model import CostModel, Timing
from mtnlg_serve.engine.spec_decode.draft_model import ModelDrafter
from mtnlg_serve.engine.spec_decode.ngram import NgramDrafter
from mtnlg_serve.engine.step_budget import MAX_DRAFT_TOKENS, TOKENS_PER_READ

_MARGIN = 0.05  # By which a draft token's acceptance probability must exceed its cost.
_PROBING_FRACTION = 0.01  # Of decoding time, for finding out whether an idle draft model would pay off again.


class Speculator:
    def __init__(
        self, group: TensorGroup, model: ModelDrafter | None = None, clock: Callable[[], float] = perf_counter
    ) -> None:
        self._ngrams, self._model, self._costs, self._clock = NgramDrafter(), model, CostModel(group), clock
        self._timing: tuple[int, int, int, float, float] | None = None
        self._started = 0.0
        self._last_paid = (0.0, 0.0)  # The drafting and decoding seconds when the draft model last seemed to pay.

    def propose(self, batch: list[Sequence], scheduler: Scheduler) -> None:
        """Give draft tokens to the sequences of a scheduled step, which then verifies them."""
        self._timing = None
        for sequence in batch:
            is_prefill = sequence.num_computed_tokens + 1 != len(sequence.tokens)
            if is_prefill:
                return  # The step is compute-bound, so verification would not be cheap.
        room = min(MAX_DRAFT_TOKENS, scheduler.token_budget // len(batch))
        if self._costs.needs_plain_step(len(batch)):
            room = 0
        min_chance = self._costs.token_cost(len(batch)) + _MARGIN
        drafted = 0
        for sequence in batch:
            if sequence.request.grammar:
                continue  # Its mask is known for one token only.
            known = len(sequence.tokens)
            draft_tokens = self._ngrams.propose(sequence, min(room, sequence.max_length - known - 1), min_chance)
            if draft_tokens and scheduler.allocate_slots(sequence, known + len(draft_tokens)):
                sequence.draft_tokens = draft_tokens
                drafted += len(draft_tokens)
        rounds, catch_up_seconds, draft_seconds = 0, 0.0, 0.0
        if self._model and (rounds := min(room, self._paying_rounds(self._model, min_chance))):
            worthwhile = (each for each in batch if self._repays_catching_up(each, self._model, min_chance))
            drafting = [each for each in worthwhile if _can_draft(each, rounds, self._model, scheduler)]
            started = self._clock()
            drafting = self._model.catch_up(drafting)
            rounds = rounds if drafting else 0
            caught_up = self._clock()
            self._model.propose(drafting, rounds)
            catch_up_seconds, draft_seconds = caught_up - started, self._clock() - caught_up
            drafted += rounds * len(drafting)
        self._timing = (len(batch), drafted, rounds, catch_up_seconds, draft_seconds)
        self._started = self._clock()

    def learn(self) -> None:
        """Call when the step's tokens are in their sequences."""
        if self._timing:
            self._costs.record(Timing(*self._timing, self._clock() - self._started))
            self._ngrams.learn()
            if self._model:
                self._model.learn()

    def _repays_catching_up(self, sequence: Sequence, model: ModelDrafter, min_chance: float) -> bool:
        """Whether the rest of the reply may save more than the draft model spends on its prefill."""
        round_cost, behind = self._costs.round_cost, sequence.num_computed_tokens - sequence.num_draft_computed_tokens
        probabilities = (model.acceptance**depth for depth in range(1, MAX_DRAFT_TOKENS + 1))
        saving = sum(max(probability - min_chance - round_cost, 0) for probability in probabilities)
        steps_left = (sequence.max_length - len(sequence.tokens)) * max(1 - model.acceptance, 1 / MAX_DRAFT_TOKENS)
        affordable = max(saving, _PROBING_FRACTION) * steps_left
        return behind <= TOKENS_PER_READ or affordable > round_cost * behind / TOKENS_PER_READ

    def _paying_rounds(self, model: ModelDrafter, min_chance: float) -> int:
        costs = self._costs
        threshold = min_chance + costs.round_cost
        if rounds := sum(model.acceptance**depth > threshold for depth in range(1, MAX_DRAFT_TOKENS + 1)):
            self._last_paid = (costs.drafting_seconds, costs.decoding_seconds)
            return rounds
        drafting, decoding = costs.drafting_seconds - self._last_paid[0], costs.decoding_seconds - self._last_paid[1]
        return int(drafting < _PROBING_FRACTION * decoding)


def _can_draft(sequence: Sequence, rounds: int, model: ModelDrafter, scheduler: Scheduler) -> bool:
    end = len(sequence.tokens) + rounds
    is_free = not (sequence.draft_tokens or sequence.request.grammar)
    return is_free and end < min(sequence.max_length, model.context) and scheduler.allocate_slots(sequence, end)
