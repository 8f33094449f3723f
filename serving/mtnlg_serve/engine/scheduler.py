"""Decides which tokens each step computes. It sees no tensors and no clock, so all ranks decide alike."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from mtnlg_serve.backends.base import KV_BLOCK_SIZE
from mtnlg_serve.engine.block_manager import BlockManager, blocks_for, extend_block_hashes
from mtnlg_serve.engine.messages import FinishReason, Request
from mtnlg_serve.engine.sequence import Sequence

_SCORED_ROWS = 128  # Of prompt logprobs in a step: each row is a whole vocabulary of logits.


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    step_tokens: int
    max_sequences: int
    prefix_cache: bool


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives up its own and computes them again."""

    def __init__(self, limits: SchedulerConfig, copy_block: Callable[[int, int], None]) -> None:
        self._limits, self._copy_block = limits, copy_block
        self._places = min(limits.max_sequences, limits.step_tokens)  # So that every running sequence gets a token.
        self._block_manager = BlockManager(limits.num_blocks)
        self._open: dict[int, dict[int, Sequence]] = {}  # By request and choice.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._running: dict[Sequence, None] = {}  # The oldest first.
        self._rows_left = 0
        self.tokens_left = 0  # Of the step last planned.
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
        """Whether the next plan may take a sequence's pages, which must wait until no step is in flight."""
        lacking = (
            max(blocks_for(each.num_computed_tokens + each.pending) - len(each.block_table), 0)
            for each in self._running
        )
        return sum(lacking) > self._block_manager.available

    def is_open(self, request: int) -> bool:
        return request in self._open

    def add(self, request: Request) -> None:
        leader, *followers = choices = [Sequence(request, choice) for choice in range(request.choices)]
        self._open[request.id] = dict(enumerate(choices))
        if leader.needs_nothing:
            for sequence in choices:
                self.finish(sequence, "length")
        else:
            leader.followers = followers
            self._waiting[leader] = None

    def cancel(self, request: int, choice: int | None = None) -> None:
        """Drop a request, or one choice of it, if it is still open."""
        for sequence in list(self._open.get(request, {}).values()):
            if choice in (None, sequence.choice):
                self._remove(sequence)

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        self.finished.append(sequence)
        self._remove(sequence)

    def plan(self, most_decoding: int | None = None) -> list[Sequence]:
        """The sequences of the next step, each with its `num_scheduled_tokens` set and the pages for it."""
        self.tokens_left, self._rows_left = self._limits.step_tokens, _SCORED_ROWS
        batch: list[Sequence] = []
        running, preemptions = self._running, self.preemptions
        for sequence in list(running):
            if sequence.held:
                continue
            if most_decoding is not None and sequence.pending == 1:
                if not most_decoding:
                    continue
                most_decoding -= 1
            while sequence in running and not self.grow(sequence, sequence.num_computed_tokens + sequence.pending):
                self._preempt(next(reversed(running)))
            if sequence in running:
                batch.append(sequence)
                self._assign(sequence, self.tokens_left - (len(running) - len(batch)))
        while self._waiting and self.tokens_left and len(running) < self._places and self.preemptions == preemptions:
            sequence = next(iter(self._waiting))
            if not self._admit(sequence):
                break
            batch.append(sequence)
            self._assign(sequence, self.tokens_left)
        return batch

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give `sequence` pages for `tokens` tokens, if there are enough."""
        if tokens > len(sequence.block_table) * KV_BLOCK_SIZE:
            missing = blocks_for(tokens) - len(sequence.block_table)
            if missing > self._block_manager.available:
                return False
            sequence.block_table += [self._block_manager.allocate() for _ in range(missing)]
        return True

    def advance(self, sequence: Sequence) -> None:
        """Record that the sequence's chunk has been computed and scored."""
        sequence.num_computed_tokens += sequence.num_scheduled_tokens
        if sequence.followers and sequence.num_computed_tokens >= len(sequence.request.prompt) - 1:
            followers, sequence.followers = sequence.followers, []
            for follower in followers:
                self._fork(sequence, follower)
        if sequence.needs_nothing:
            self.finish(sequence, "length")

    def audit(self) -> None:
        self._block_manager.audit(
            block for choices in self._open.values() for each in choices.values() for block in each.block_table
        )

    def _assign(self, sequence: Sequence, budget: int) -> None:
        num_scheduled_tokens = min(sequence.pending, budget)
        if sequence.scored < sequence.prompt_length:
            unscored = sequence.reusable - sequence.num_computed_tokens
            num_scheduled_tokens = min(num_scheduled_tokens, unscored + max(self._rows_left, 1))
            self._rows_left -= max(num_scheduled_tokens - unscored, 0)
        sequence.num_scheduled_tokens = num_scheduled_tokens
        self.tokens_left -= num_scheduled_tokens
        # Published before they are computed, so that a later sequence of this same step can already use them.
        full = (sequence.num_computed_tokens + num_scheduled_tokens - sequence.awaited) // KV_BLOCK_SIZE
        if full > sequence.published and self._limits.prefix_cache:
            extend_block_hashes(sequence.block_hashes, sequence.tokens, full)
            for place in range(sequence.published, full):
                self._block_manager.publish(sequence.block_table[place], sequence.block_hashes[place])
            sequence.published = full

    def _admit(self, sequence: Sequence) -> bool:
        cached: list[int] = []
        if self._limits.prefix_cache:
            reusable = sequence.reusable // KV_BLOCK_SIZE
            extend_block_hashes(sequence.block_hashes, sequence.tokens, reusable)
            cached = self._block_manager.find(sequence.block_hashes[:reusable])
        tokens = sequence.pending
        # Some room for the running sequences to grow, lest the newcomer be pre-empted at once.
        headroom = min(len(self._running), self._block_manager.count // 16)
        if (
            blocks_for(tokens) - len(cached) + self._block_manager.unheld(cached) + headroom
            > self._block_manager.available
        ):
            return False
        sequence.block_table = self._block_manager.share(cached)
        sequence.num_computed_tokens, sequence.published = len(cached) * KV_BLOCK_SIZE, len(cached)
        del self._waiting[sequence]
        self._running[sequence] = None
        return self.grow(sequence, tokens)

    def _fork(self, leader: Sequence, follower: Sequence) -> None:
        """Start `follower` at the prompt's last token, which gives it logits of its own."""
        if not self._is_open(follower):
            return
        follower.inherit_scores(leader)
        shared = len(leader.request.prompt) - 1
        full, rest = divmod(shared, KV_BLOCK_SIZE)
        if follower.needs_nothing:
            self.finish(follower, "length")
        elif len(self._running) < self._places and self._block_manager.available:
            follower.block_table = [
                *self._block_manager.share(leader.block_table[:full]),
                self._block_manager.allocate(),
            ]
            if rest:
                self._copy_block(leader.block_table[full], follower.block_table[full])
            follower.num_computed_tokens, follower.published = shared, full
            self._running[follower] = None
        else:
            self._wait_first(follower)

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._release(sequence)
        self._wait_first(sequence)

    def _wait_first(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)

    def _release(self, sequence: Sequence) -> None:
        self._running.pop(sequence, None)
        self._block_manager.release(sequence.block_table)
        sequence.block_table = []
        sequence.num_computed_tokens = sequence.num_draft_computed_tokens = sequence.published = 0

    def _remove(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.pop(sequence, None)
        choices = self._open[sequence.request.id]
        del choices[sequence.choice]
        if not choices:
            del self._open[sequence.request.id]
        if orphans := [follower for follower in sequence.followers if self._is_open(follower)]:
            orphans[0].followers = orphans[1:]
            self._wait_first(orphans[0])
        sequence.followers = []

    def _is_open(self, sequence: Sequence) -> bool:
        return sequence.choice in self._open.get(sequence.request.id, ())
