"""What a step's work costs, and how much of it one step may have. The unit is one token's matmuls."""

from __future__ import annotations

from dataclasses import dataclass

from mtnlg.config import ModelConfig
from mtnlg.parallel.layout import layer_weights_used
from mtnlg_serve.engine.sequence import Sequence

TOKENS_PER_READ = 15  # Reading the weights takes a CPU about as long as the arithmetic for this many tokens.
_TOKENS_PER_READ_ON_GPU = 200
MAX_PROMPT_LOGPROB_ROWS = 128  # In a step. Each row is a whole vocabulary of logits.
MAX_DRAFT_TOKENS = 7  # For a sequence in a step.
_NEIGHBOURS_SHARE = 3  # Beside a short call, the long ones get this many times what the step costs without them.
_DEEPEST_STEP = 4  # Attention at deep context may make a step's prefill this many times as costly as at the start.
_EFFICIENT_CHUNK = 64


@dataclass(frozen=True)
class StepCosts:
    """Estimated from the model's sizes and never measured, so that all ranks agree."""

    step: float = TOKENS_PER_READ  # Of a step with nothing in it.
    attention: float = 0.0  # For a token, of each position before it.
    sequence: float = 0.0  # Of taking part in a step, with a row of logits.
    inspection: float = 0.0  # Of one more row, with its logprobs or its grammar's mask.

    @classmethod
    def of(cls, model: ModelConfig, on_gpu: bool) -> StepCosts:
        queries = model.heads * model.head_size
        token = sum(layer_weights_used(model, layer) for layer in range(model.layers))
        head = model.vocab * model.hidden / token
        # For a small model, Python's time outweighs the multiply-adds.
        microsecond = (1e8 if on_gpu else 5e4) / token
        return cls(
            step=(_TOKENS_PER_READ_ON_GPU if on_gpu else TOKENS_PER_READ) * (1 + head) + 150 * microsecond,
            attention=2 * model.layers * 2 * queries / token,  # Its two matmuls run at about half the others' speed.
            sequence=head + 10 * microsecond,
            inspection=head + (30 + model.vocab / 250) * microsecond,
        )

    def tokens(self, start: int, end: int) -> float:
        return (end - start) * (1 + self.attention * (start + end) / 2)

    def chunk(self, sequence: Sequence, count: int) -> float:
        """Of computing the sequence's next `count` tokens."""
        start = sequence.num_computed_tokens
        rows = sequence.is_inspected + max(count - sequence.num_unscored_tokens, 0)
        return self.sequence + self.tokens(start, start + count) + rows * self.inspection

    def decode(self, sequence: Sequence) -> float:
        """`chunk` for a sequence's last token, with less work."""
        rows = sequence.is_inspected + (sequence.score_position < sequence.prompt_length)
        return self.sequence + 1.0 + self.attention * (sequence.num_computed_tokens + 0.5) + rows * self.inspection


class StepBudget:
    """One step's tokens, rows of prompt logprobs, and cost."""

    def __init__(self, costs: StepCosts, step_tokens: int) -> None:
        self._costs, self._step_tokens = costs, step_tokens
        self.tokens, self._rows = step_tokens, MAX_PROMPT_LOGPROB_ROWS
        self._credit = 0.0
        self.is_shared = False

    def start(self, is_shared: bool) -> None:
        """A step `is_shared` if a short call waits on it. Such a step gives the others only a small allowance."""
        self.tokens, self._rows = self._step_tokens, MAX_PROMPT_LOGPROB_ROWS
        # One token may cost more than a step's allowance. Then later steps pay for it.
        debt = min(self._credit, 0) if self.is_shared else 0
        self._credit = debt + _NEIGHBOURS_SHARE * self._costs.step if is_shared else _DEEPEST_STEP * self._step_tokens
        self.is_shared = is_shared

    def spend_on_decodes(self, count: int, cost: float) -> None:
        """These go before all else. The longer they make a shared step, the more of the others it can bear."""
        self.tokens -= count
        if self.is_shared:
            self._credit += _NEIGHBOURS_SHARE * cost

    def has_room(self, is_light: bool) -> bool:
        used = self._step_tokens - self.tokens
        if self.is_shared:
            return self.tokens > 0 and (is_light or self._credit > 0 or not used)
        return self.tokens > 0 and (self._credit > 0 or used < _EFFICIENT_CHUNK)

    def affordable(self, sequence: Sequence, is_light: bool) -> int:
        """How many of the sequence's tokens fit, and at least one. Ask only if the step `has_room`."""
        costs, start, unscored = self._costs, sequence.num_computed_tokens, sequence.num_unscored_tokens
        count = min(sequence.num_uncomputed_tokens, self.tokens, unscored + self._rows)
        each = 1 + costs.attention * (start + count / 2)
        if not self.is_shared:
            count = min(count, max(int(self._credit / each), _EFFICIENT_CHUNK))
        elif not is_light:
            scored = max(self._credit - unscored * each, 0) / (each + costs.inspection)
            count = min(count, int(min(self._credit / each, unscored + scored)))
        return max(count, 1)

    def spend(self, sequence: Sequence, count: int, is_light: bool) -> float:
        """Returns the cost."""
        cost, start = self._costs.chunk(sequence, count), sequence.num_computed_tokens
        self.tokens -= count
        self._rows = max(self._rows - max(count - sequence.num_unscored_tokens, 0), 0)
        if not self.is_shared:
            self._credit -= self._costs.tokens(start, start + count)
        elif not is_light:
            self._credit -= cost
        return cost
