"""Decides how many tokens to guess. A guess counts only if it equals the sampled token, so replies do not change."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from mtnlg.parallel.groups import TensorGroup
from mtnlg_serve.engine.scheduler import Scheduler
from mtnlg_serve.engine.sequence import Sequence
from mtnlg_serve.engine.spec_decode.cost_model import TOKENS_PER_READ, Costs, Timing
from mtnlg_serve.engine.spec_decode.draft_model import ModelDrafter
from mtnlg_serve.engine.spec_decode.ngram import NgramDrafter

_LONGEST_DRAFT = 7
_MARGIN = 0.05  # By which a draft token's chance must exceed its cost.
_PROBING_SHARE = 0.01  # Of decoding time, for finding out whether an idle draft model would pay again.


class Speculator:
    def __init__(
        self, group: TensorGroup, model: ModelDrafter | None = None, clock: Callable[[], float] = perf_counter
    ) -> None:
        self._ngrams, self._model, self._costs, self._clock = NgramDrafter(), model, Costs(group), clock
        self._timing: tuple[int, int, int, float, float] | None = None
        self._started = 0.0
        self._last_paid = (0.0, 0.0)  # The drafting and decoding seconds when the draft model last seemed to pay.

    def propose(self, batch: list[Sequence], scheduler: Scheduler) -> None:
        """Give drafts to the sequences of a planned step."""
        self._timing = None
        for sequence in batch:
            if sequence.num_computed_tokens + 1 != len(sequence.tokens):
                return  # A step with a prompt in it has no arithmetic to spare.
        room = min(_LONGEST_DRAFT, scheduler.tokens_left // len(batch))
        if self._costs.needs_plain_step(len(batch)):
            room = 0
        least_chance = self._costs.token_cost(len(batch)) + _MARGIN
        drafted = 0
        for sequence in batch:
            if sequence.request.grammar:
                continue  # Its mask is known for one token only.
            known = len(sequence.tokens)
            draft = self._ngrams.propose(sequence, min(room, sequence.limit - known - 1), least_chance)
            if draft and scheduler.grow(sequence, known + len(draft)):
                sequence.draft = draft
                drafted += len(draft)
        rounds, catch_up_seconds, draft_seconds = 0, 0.0, 0.0
        if self._model and (rounds := min(room, self._paying_rounds(self._model, least_chance))):
            worthwhile = (each for each in batch if self._repays_catching_up(each, self._model, least_chance))
            takers = [each for each in worthwhile if _can_take(each, rounds, self._model, scheduler)]
            started = self._clock()
            takers = self._model.catch_up(takers)
            rounds = rounds if takers else 0
            caught_up = self._clock()
            self._model.propose(takers, rounds)
            catch_up_seconds, draft_seconds = caught_up - started, self._clock() - caught_up
            drafted += rounds * len(takers)
        self._timing = (len(batch), drafted, rounds, catch_up_seconds, draft_seconds)
        self._started = self._clock()

    def learn(self) -> None:
        """Call when the step's tokens are in their sequences."""
        if self._timing:
            self._costs.record(Timing(*self._timing, self._clock() - self._started))
            self._ngrams.learn()
            if self._model:
                self._model.learn()

    def _repays_catching_up(self, sequence: Sequence, model: ModelDrafter, least_chance: float) -> bool:
        """Whether the rest of the reply may save more than the draft model spends on reading the prompt."""
        round_cost, behind = self._costs.round_cost, sequence.num_computed_tokens - sequence.num_draft_computed_tokens
        chances = (model.acceptance**depth for depth in range(1, _LONGEST_DRAFT + 1))
        saving = sum(max(chance - least_chance - round_cost, 0) for chance in chances)
        steps_left = (sequence.limit - len(sequence.tokens)) * max(1 - model.acceptance, 1 / _LONGEST_DRAFT)
        affordable = max(saving, _PROBING_SHARE) * steps_left
        return behind <= TOKENS_PER_READ or affordable > round_cost * behind / TOKENS_PER_READ

    def _paying_rounds(self, model: ModelDrafter, least_chance: float) -> int:
        costs = self._costs
        bar = least_chance + costs.round_cost
        if rounds := sum(model.acceptance**depth > bar for depth in range(1, _LONGEST_DRAFT + 1)):
            self._last_paid = (costs.drafting_seconds, costs.decoding_seconds)
            return rounds
        drafting, decoding = costs.drafting_seconds - self._last_paid[0], costs.decoding_seconds - self._last_paid[1]
        return int(drafting < _PROBING_SHARE * decoding)


def _can_take(sequence: Sequence, rounds: int, model: ModelDrafter, scheduler: Scheduler) -> bool:
    end = len(sequence.tokens) + rounds
    is_free = not (sequence.draft or sequence.request.grammar)
    return is_free and end < min(sequence.limit, model.context) and scheduler.grow(sequence, end)
