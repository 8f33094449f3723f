"""Guesses tokens with a smaller model, which draws with the same noise as the large one and so often agrees."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg_serve.backends.base import Backend, ForwardBatch, ScheduledSeq
from mtnlg_serve.engine.sampling.sampler import draw_for
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.sequence import Sequence

_LEARNING_RATE = 0.05
_FIRST_ROUND_TOKENS = 24


class ModelDrafter:
    """Its cache has as many pages as the large model's, so each sequence's page numbers serve for both."""

    def __init__(self, backend: Backend, config: ModelConfig, target_vocab: int, step_tokens: int) -> None:
        self._backend, self._step_tokens, self.context = backend, step_tokens, config.context
        # The two may differ in unused rows. A wrong token here can only spoil a guess.
        self._last_id = min(config.vocab, target_vocab) - 1
        self.acceptance = 0.7
        self._guesses: list[tuple[Sequence, int, list[int]]] = []

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Read up to a step's worth of their tokens, so that no stream waits long. Gives those that are ready."""
        ready, budget = [], self._step_tokens
        for sequence in sequences:
            # A few tokens, such as an accepted draft, are cheaper to leave to the first round.
            few = min(_FIRST_ROUND_TOKENS, self._step_tokens // len(sequences)) - 1
            if budget and (behind := sequence.num_computed_tokens - sequence.num_draft_computed_tokens) > few:
                start, length = sequence.num_draft_computed_tokens, min(behind, budget)
                tokens = self._known(sequence.tokens[start : start + length])
                self._backend.forward(ForwardBatch(tokens, [ScheduledSeq(start, length, sequence.block_table)], []))
                sequence.num_draft_computed_tokens += length
                budget -= length
            if sequence.num_computed_tokens - sequence.num_draft_computed_tokens <= few:
                ready.append(sequence)
        return ready

    def propose(self, sequences: list[Sequence], rounds: int) -> None:
        """Give each sequence, which has the pages for it, a draft of `rounds` tokens."""
        for depth in range(rounds):
            tokens: list[int] = []
            seqs, rows = [], []
            for sequence in sequences:
                fresh = sequence.draft[-1:] or self._known(sequence.tokens[sequence.num_draft_computed_tokens :])
                seqs.append(ScheduledSeq(sequence.num_draft_computed_tokens, len(fresh), sequence.block_table))
                sequence.num_draft_computed_tokens += len(fresh)
                tokens += fresh
                rows.append(len(tokens) - 1)
            logits = ShardedLogits(self._backend, self._backend.forward(ForwardBatch(tokens, seqs, rows)))
            chosen = logits.best([draw_for(row, sequence, depth) for row, sequence in enumerate(sequences)])
            for sequence, best in zip(sequences, chosen, strict=True):
                sequence.draft.append(min(max(best.token, 0), self._last_id))
        self._guesses = [(sequence, len(sequence.tokens), sequence.draft) for sequence in sequences]

    def learn(self) -> None:
        """Compare the step's drafts with the tokens that came, and forget what was computed for wrong ones."""
        for sequence, end, draft in self._guesses:
            sequence.num_draft_computed_tokens = min(sequence.num_draft_computed_tokens, sequence.num_computed_tokens)
            for guess, token in zip(draft, sequence.tokens[end:], strict=False):
                self.acceptance += _LEARNING_RATE * ((guess == token) - self.acceptance)
        self._guesses = []

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._last_id) for token in tokens]
