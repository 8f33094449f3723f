"""Continuous batching with chunked prefill, prefix caching and preemption.

Prefill and decode are not separate phases. Each step gives a sequence as many of its uncomputed tokens as the token
budget allows: a chunk of a prefill, or one token for a decode. It sees no tensors and no clock, so all ranks agree.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from mtnlg_serve.backends.base import KV_BLOCK_SIZE
from mtnlg_serve.engine.block_manager import BlockManager, blocks_for, extend_block_hashes
from mtnlg_serve.engine.messages import FinishReason, Request
from mtnlg_serve.engine.sequence import Sequence

_MAX_PROMPT_LOGPROB_ROWS = 128  # In a step. Each row is a whole vocabulary of logits.


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    step_tokens: int  # The token budget of a step.
    max_sequences: int
    prefix_cache: bool


class Scheduler:
    """First come, first served. When KV blocks run out, the newest sequence is preempted, and later recomputed."""

    def __init__(self, config: SchedulerConfig, copy_block: Callable[[int, int], None]) -> None:
        self._config, self._copy_block = config, copy_block
        self._max_running = min(config.max_sequences, config.step_tokens)  # So that each gets a token in every step.
        self._block_manager = BlockManager(config.num_blocks)
        self._open: dict[int, dict[int, Sequence]] = {}  # By request and choice.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # The oldest first.
        self._row_budget = 0
        self.token_budget = 0  # What the step last scheduled has left of it.
        self.finished: list[Sequence] = []  # For the engine to report and clear.
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def running(self) -> Collection[Sequence]:
        return self._running.keys()

    @property
    def num_blocks(self) -> int:
        return self._block_manager.count

    @property
    def num_used_blocks(self) -> int:
        """Not counting those that only the prefix cache keeps."""
        return self._block_manager.count - self._block_manager.available

    @property
    def must_preempt(self) -> bool:
        """Whether the next step may preempt a sequence, which must wait until no step is in flight."""
        missing = (
            max(blocks_for(each.num_computed_tokens + each.num_uncomputed_tokens) - len(each.block_table), 0)
            for each in self._running
        )
        return sum(missing) > self._block_manager.available

    def is_open(self, request: int) -> bool:
        return request in self._open

    def add(self, request: Request) -> None:
        parent, *children = choices = [Sequence(request, choice) for choice in range(request.choices)]
        self._open[request.id] = dict(enumerate(choices))
        if parent.has_no_work:
            for sequence in choices:
                self.finish(sequence, "length")
        else:
            parent.children = children
            self._waiting[parent] = None

    def cancel(self, request: int, choice: int | None = None) -> None:
        """Drop a request, or one choice of it, if it is still open."""
        for sequence in list(self._open.get(request, {}).values()):
            if choice in (None, sequence.choice):
                self._remove(sequence)

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        self.finished.append(sequence)
        self._remove(sequence)

    def schedule(self, max_decodes: int | None = None) -> list[Sequence]:
        """The next step's sequences, each with its `num_scheduled_tokens` set and a block table that covers them."""
        self.token_budget, self._row_budget = self._config.step_tokens, _MAX_PROMPT_LOGPROB_ROWS
        batch: list[Sequence] = []
        running, preemptions = self._running, self.preemptions
        for sequence in list(running):
            if sequence.awaits_output:
                continue
            if max_decodes is not None and sequence.num_uncomputed_tokens == 1:  # A decode.
                if not max_decodes:
                    continue
                max_decodes -= 1
            end = sequence.num_computed_tokens + sequence.num_uncomputed_tokens
            while sequence in running and not self.allocate_slots(sequence, end):
                self._preempt(next(reversed(running)))
            if sequence in running:
                batch.append(sequence)
                # A long prefill leaves a token for each later sequence, so that it stalls no decode.
                self._schedule_tokens(sequence, self.token_budget - (len(running) - len(batch)))
        while self._waiting and self.token_budget and len(running) < self._max_running:
            sequence = next(iter(self._waiting))
            if self.preemptions != preemptions or not self._admit(sequence):
                break
            batch.append(sequence)
            self._schedule_tokens(sequence, self.token_budget)
        return batch

    def allocate_slots(self, sequence: Sequence, tokens: int) -> bool:
        """Extend the sequence's block table to cover `tokens` tokens, if enough blocks are available."""
        if tokens > len(sequence.block_table) * KV_BLOCK_SIZE:
            missing = blocks_for(tokens) - len(sequence.block_table)
            if missing > self._block_manager.available:
                return False
            sequence.block_table += [self._block_manager.allocate() for _ in range(missing)]
        return True

    def advance(self, sequence: Sequence) -> None:
        """Record that the scheduled tokens are computed, and fork the other choices once the prompt is prefilled."""
        sequence.num_computed_tokens += sequence.num_scheduled_tokens
        if sequence.children and sequence.num_computed_tokens >= len(sequence.request.prompt) - 1:
            children, sequence.children = sequence.children, []
            for child in children:
                self._fork(sequence, child)
        if sequence.has_no_work:
            self.finish(sequence, "length")

    def audit(self) -> None:
        self._block_manager.audit(
            block for choices in self._open.values() for each in choices.values() for block in each.block_table
        )

    def _schedule_tokens(self, sequence: Sequence, budget: int) -> None:
        count = min(sequence.num_uncomputed_tokens, budget)
        if sequence.score_position < sequence.prompt_length:
            unscored = sequence.max_cached_tokens - sequence.num_computed_tokens
            count = min(count, unscored + max(self._row_budget, 1))
            self._row_budget -= max(count - unscored, 0)
        sequence.num_scheduled_tokens = count
        self.token_budget -= count
        # Blocks enter the prefix cache before they are computed, so that a later sequence of this step can hit them.
        full = (sequence.num_computed_tokens + count - sequence.num_output_placeholders) // KV_BLOCK_SIZE
        if full > sequence.num_cached_blocks and self._config.prefix_cache:
            extend_block_hashes(sequence.block_hashes, sequence.tokens, full)
            for index in range(sequence.num_cached_blocks, full):
                self._block_manager.cache_block(sequence.block_table[index], sequence.block_hashes[index])
            sequence.num_cached_blocks = full

    def _admit(self, sequence: Sequence) -> bool:
        cached: list[int] = []
        if self._config.prefix_cache:
            blocks = sequence.max_cached_tokens // KV_BLOCK_SIZE
            extend_block_hashes(sequence.block_hashes, sequence.tokens, blocks)
            cached = self._block_manager.find_cached_prefix(sequence.block_hashes[:blocks])
        tokens = sequence.num_uncomputed_tokens
        # Leave the running sequences room to grow, or the new one would be preempted at once.
        watermark = min(len(self._running), self._block_manager.count // 16)
        needed = blocks_for(tokens) - len(cached) + self._block_manager.count_evictable(cached)
        if needed + watermark > self._block_manager.available:
            return False
        sequence.block_table = self._block_manager.share(cached)
        sequence.num_computed_tokens, sequence.num_cached_blocks = len(cached) * KV_BLOCK_SIZE, len(cached)
        del self._waiting[sequence]
        self._running[sequence] = None
        return self.allocate_slots(sequence, tokens)

    def _fork(self, parent: Sequence, child: Sequence) -> None:
        """Start `child` at the prompt's last token, which gives it logits of its own."""
        if not self._is_open(child):
            return
        child.inherit_prompt_logprobs(parent)
        shared = len(parent.request.prompt) - 1
        full, rest = divmod(shared, KV_BLOCK_SIZE)
        if child.has_no_work:
            self.finish(child, "length")
        elif len(self._running) < self._max_running and self._block_manager.available:
            child.block_table = self._block_manager.share(parent.block_table[:full])
            child.block_table.append(self._block_manager.allocate())
            if rest:
                self._copy_block(parent.block_table[full], child.block_table[full])
            child.num_computed_tokens, child.num_cached_blocks = shared, full
            self._running[child] = None
        else:
            self._requeue_front(child)

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._release(sequence)
        self._requeue_front(sequence)

    def _requeue_front(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def _release(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)
        self._block_manager.release(sequence.block_table)
        sequence.block_table = []
        sequence.num_computed_tokens = sequence.num_draft_computed_tokens = sequence.num_cached_blocks = 0

    def _remove(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.pop(sequence, None)
        choices = self._open[sequence.request.id]
        del choices[sequence.choice]
        if not choices:
            del self._open[sequence.request.id]
        if orphans := [child for child in sequence.children if self._is_open(child)]:
            orphans[0].children = orphans[1:]
            self._requeue_front(orphans[0])
        sequence.children = []

    def _is_open(self, sequence: Sequence) -> bool:
        return sequence.choice in self._open.get(sequence.request.id, ())
