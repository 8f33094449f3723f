"""Decides which tokens each step computes. It sees no tensors and no clock, so all ranks decide alike."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from mtnlg_serve.backends.base import PAGE_SIZE
from mtnlg_serve.engine.block_manager import Pages, extend_digests, pages_for
from mtnlg_serve.engine.messages import FinishReason, Request
from mtnlg_serve.engine.sequence import Sequence

_SCORED_ROWS = 128  # Of prompt logprobs in a step: each row is a whole vocabulary of logits.


@dataclass(frozen=True)
class Limits:
    pages: int
    step_tokens: int
    max_sequences: int
    prefix_cache: bool


class Scheduler:
    """First come, first served. When pages run out, the newest sequence gives up its own and computes them again."""

    def __init__(self, limits: Limits, copy_page: Callable[[int, int], None]) -> None:
        self._limits, self._copy_page = limits, copy_page
        self._places = min(limits.max_sequences, limits.step_tokens)  # So that every running sequence gets a token.
        self._pages = Pages(limits.pages)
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
    def pages(self) -> int:
        return self._pages.count

    @property
    def pages_used(self) -> int:
        """Not counting those that only the prefix cache keeps."""
        return self._pages.count - self._pages.available

    @property
    def must_preempt(self) -> bool:
        """Whether the next plan may take a sequence's pages, which must wait until no step is in flight."""
        lacking = (max(pages_for(each.computed + each.pending) - len(each.pages), 0) for each in self._running)
        return sum(lacking) > self._pages.available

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
        """The sequences of the next step, each with its `chunk` set and the pages for it."""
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
            while sequence in running and not self.grow(sequence, sequence.computed + sequence.pending):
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
        if tokens > len(sequence.pages) * PAGE_SIZE:
            missing = pages_for(tokens) - len(sequence.pages)
            if missing > self._pages.available:
                return False
            sequence.pages += [self._pages.allocate() for _ in range(missing)]
        return True

    def advance(self, sequence: Sequence) -> None:
        """Record that the sequence's chunk has been computed and scored."""
        sequence.computed += sequence.chunk
        if sequence.followers and sequence.computed >= len(sequence.request.prompt) - 1:
            followers, sequence.followers = sequence.followers, []
            for follower in followers:
                self._fork(sequence, follower)
        if sequence.needs_nothing:
            self.finish(sequence, "length")

    def audit(self) -> None:
        self._pages.audit(page for choices in self._open.values() for each in choices.values() for page in each.pages)

    def _assign(self, sequence: Sequence, budget: int) -> None:
        chunk = min(sequence.pending, budget)
        if sequence.scored < sequence.prompt_length:
            unscored = sequence.reusable - sequence.computed
            chunk = min(chunk, unscored + max(self._rows_left, 1))
            self._rows_left -= max(chunk - unscored, 0)
        sequence.chunk = chunk
        self.tokens_left -= chunk
        # Published before they are computed, so that a later sequence of this same step can already use them.
        full = (sequence.computed + chunk - sequence.awaited) // PAGE_SIZE
        if full > sequence.published and self._limits.prefix_cache:
            extend_digests(sequence.digests, sequence.tokens, full)
            for place in range(sequence.published, full):
                self._pages.publish(sequence.pages[place], sequence.digests[place])
            sequence.published = full

    def _admit(self, sequence: Sequence) -> bool:
        cached: list[int] = []
        if self._limits.prefix_cache:
            reusable = sequence.reusable // PAGE_SIZE
            extend_digests(sequence.digests, sequence.tokens, reusable)
            cached = self._pages.find(sequence.digests[:reusable])
        tokens = sequence.pending
        # Some room for the running sequences to grow, lest the newcomer be pre-empted at once.
        headroom = min(len(self._running), self._pages.count // 16)
        if pages_for(tokens) - len(cached) + self._pages.unheld(cached) + headroom > self._pages.available:
            return False
        sequence.pages = self._pages.share(cached)
        sequence.computed, sequence.published = len(cached) * PAGE_SIZE, len(cached)
        del self._waiting[sequence]
        self._running[sequence] = None
        return self.grow(sequence, tokens)

    def _fork(self, leader: Sequence, follower: Sequence) -> None:
        """Start `follower` at the prompt's last token, which gives it logits of its own."""
        if not self._is_open(follower):
            return
        follower.inherit_scores(leader)
        shared = len(leader.request.prompt) - 1
        full, rest = divmod(shared, PAGE_SIZE)
        if follower.needs_nothing:
            self.finish(follower, "length")
        elif len(self._running) < self._places and self._pages.available:
            follower.pages = [*self._pages.share(leader.pages[:full]), self._pages.allocate()]
            if rest:
                self._copy_page(leader.pages[full], follower.pages[full])
            follower.computed, follower.published = shared, full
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
        self._pages.release(sequence.pages)
        sequence.pages = []
        sequence.computed = sequence.draft_computed = sequence.published = 0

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
