"""Proposes draft tokens with a smaller model. It samples with the target model's noise, and so often agrees."""

from __future__ import annotations

from mtnlg.config import ModelConfig
from mtnlg_serve.backends.base import Backend, ForwardBatch, ScheduledSeq
from mtnlg_serve.engine.sampling.sampler import sample_query
from mtnlg_serve.engine.sampling.sharded_logits import ShardedLogits
from mtnlg_serve.engine.sequence import Sequence

_LEARNING_RATE = 0.05
_FIRST_ROUND_TOKENS = 24


def _scheduled(sequence: Sequence, start: int, length: int) -> ScheduledSeq:
    return ScheduledSeq(start, length, sequence.block_table, len(sequence.tokens))


class ModelDrafter:
    """Its KV cache has as many blocks as the target model's, so a sequence's block table serves for both."""

    def __init__(self, backend: Backend, config: ModelConfig, target_vocab: int, step_tokens: int) -> None:
        self._backend, self._step_tokens, self.context = backend, step_tokens, config.context
        # The two may differ in unused rows. A wrong token here can only spoil a draft.
        self._last_id = min(config.vocab, target_vocab) - 1
        self.acceptance = 0.7
        self._proposals: list[tuple[Sequence, int, list[int]]] = []

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Prefill the draft model, within one token budget so that no stream waits long. Returns those now ready."""
        ready, budget = [], self._step_tokens
        for sequence in sequences:
            # A few tokens, such as an accepted draft, are cheaper to leave to the first round.
            few = min(_FIRST_ROUND_TOKENS, self._step_tokens // len(sequences)) - 1
            if budget and (behind := sequence.num_computed_tokens - sequence.num_draft_computed_tokens) > few:
                start, length = sequence.num_draft_computed_tokens, min(behind, budget)
                tokens = self._clamp_ids(sequence.tokens[start : start + length])
                self._backend.forward(ForwardBatch(tokens, [_scheduled(sequence, start, length)], []))
                sequence.num_draft_computed_tokens += length
                budget -= length
            if sequence.num_computed_tokens - sequence.num_draft_computed_tokens <= few:
                ready.append(sequence)
        return ready

    def propose(self, sequences: list[Sequence], rounds: int) -> None:
        """Give each sequence, whose block table has room for them, `rounds` draft tokens."""
        for depth in range(rounds):
            tokens: list[int] = []
            seqs, rows = [], []
            for sequence in sequences:
                start = sequence.num_draft_computed_tokens
                fresh = sequence.draft_tokens[-1:] or self._clamp_ids(sequence.tokens[start:])
                seqs.append(_scheduled(sequence, start, len(fresh)))
                sequence.num_draft_computed_tokens += len(fresh)
                tokens += fresh
                rows.append(len(tokens) - 1)
            logits = ShardedLogits(self._backend, self._backend.forward(ForwardBatch(tokens, seqs, rows)))
            chosen = logits.best([sample_query(row, sequence, depth) for row, sequence in enumerate(sequences)])
            for sequence, best in zip(sequences, chosen, strict=True):
                sequence.draft_tokens.append(min(max(best.token, 0), self._last_id))
        self._proposals = [(sequence, len(sequence.tokens), sequence.draft_tokens) for sequence in sequences]

    def learn(self) -> None:
        """Update the acceptance rate, and roll the draft model's KV cache back over rejected tokens."""
        for sequence, end, draft_tokens in self._proposals:
            sequence.num_draft_computed_tokens = min(sequence.num_draft_computed_tokens, sequence.num_computed_tokens)
            for proposed, token in zip(draft_tokens, sequence.tokens[end:], strict=False):
                self.acceptance += _LEARNING_RATE * ((proposed == token) - self.acceptance)
        self._proposals = []

    def _clamp_ids(self, tokens: list[int]) -> list[int]:
        return [min(token, self._last_id) for token in tokens]
