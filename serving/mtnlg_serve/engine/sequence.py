"""One choice of one request, as it moves through the engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

import xxhash

from mtnlg_serve.engine.messages import EngineOutput, FinishReason, Logprob, Request

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from mtnlg_serve.engine.sampling.penalties import Penalties

_COLDEST = 1e-5  # Below this, dividing by the temperature loses more than the noise adds.


class Sequence:
    def __init__(self, request: Request, choice: int) -> None:
        self.request, self.choice, self.sampling = request, choice, request.sampling
        self.tokens = request.prompt + (request.endings[choice] if request.endings else [])
        self.prompt_length = len(self.tokens)
        self.limit = self.prompt_length + request.max_tokens
        self.finish_reason: FinishReason | None = None

        self.block_table: list[int] = []
        self.num_computed_tokens = 0  # Tokens whose keys and values are in `block_table`.
        self.num_scheduled_tokens = 0  # Tokens that the step in progress adds to those.
        self.awaited = 0  # 1 while its next token is drawn, but still on the device.
        self.held = False  # Whether it has to wait for a step in flight.
        self.block_hashes: list[bytes] = []  # The prefix cache's key for each full page.
        self.published = 0  # Pages offered to the prefix cache.
        self.followers: list[Sequence] = []  # Other choices, waiting for this one to compute their prompt.

        sampling = self.sampling
        self.temperature = sampling.temperature if sampling.temperature >= _COLDEST and sampling.top_k != 1 else 0.0
        self.truncated = self.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)
        self.penalized = bool(
            sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
            or sampling.logit_bias
        )
        self.penalties: Penalties | None = None
        self.matcher: LLMatcher | None = None  # The reply's place in its grammar, which outlasts pre-emption.
        self.verdict: FinishReason | None = None  # Set when the grammar ends the reply.
        self._stream = xxhash.xxh3_64_intdigest(choice.to_bytes(8, "little"), request.seed % 2**64)

        self.draft: list[int] = []  # Guesses at the next tokens, which the step in progress checks.
        self.num_draft_computed_tokens = 0  # Like `num_computed_tokens`, for the draft model.
        self.spelling = ""  # The tokens as characters, for the n-gram search.

        self.scored = self.prompt_length if request.score_from is None else request.score_from  # The next to score.
        self.prompt_logprobs: list[Logprob] = []
        self.logprobs: list[Logprob] = []
        self._reported = self.prompt_length

    @property
    def pending(self) -> int:
        """Tokens that have yet to go through the model. With nothing to generate, the last never does."""
        return min(len(self.tokens) + self.awaited, self.limit - 1) - self.num_computed_tokens

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from a cache: those whose logits are not wanted."""
        return (self.scored if self.scored < self.prompt_length else len(self.tokens)) - 1

    @property
    def needs_nothing(self) -> bool:
        return self.limit == self.prompt_length and self.scored >= self.prompt_length

    def key(self, position: int) -> int:
        """The key of the noise for the token at `position`; the same however the engine gets there."""
        return xxhash.xxh3_64_intdigest(position.to_bytes(8, "little"), self._stream)

    def inherit_scores(self, leader: Sequence) -> None:
        shared = max(0, len(self.request.prompt) - self.scored)
        self.prompt_logprobs = leader.prompt_logprobs[:shared]
        self.scored += shared

    def take_update(self) -> EngineOutput:
        first = self._reported == self.prompt_length
        tokens, logprobs = self.tokens[self._reported :], self.logprobs
        self._reported, self.logprobs = len(self.tokens), []
        scores = self.prompt_logprobs if first else []
        return EngineOutput(self.request.id, self.choice, tokens, logprobs, scores, self.finish_reason)
