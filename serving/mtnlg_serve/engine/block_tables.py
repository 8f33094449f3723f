"""Gives sequences their KV blocks: new ones, a parent's, or those of the prefix cache."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice

from mtnlg_serve.backends.base import KV_BLOCK_SIZE
from mtnlg_serve.engine.block_manager import BlockManager, blocks_for, extend_block_hashes
from mtnlg_serve.engine.sequence import Sequence


class BlockTables:
    """A prefill gets its blocks chunk by chunk. The rest are only promised, and short calls may borrow them."""

    def __init__(self, count: int, prefix_cache: bool, copy_block: Callable[[int, int], None]) -> None:
        self.blocks, self._prefix_cache, self._copy_block = BlockManager(count), prefix_cache, copy_block
        self._promised: dict[Sequence, int] = {}

    @property
    def num_promised(self) -> int:
        return sum(self._promised.values())

    def num_needed(self, sequence: Sequence) -> int:
        """How many of the available blocks a waiting sequence's prefill would take."""
        cached = self._cached_next(sequence)
        return blocks_for(sequence.num_uncomputed_tokens) - len(cached) + self.blocks.count_evictable(cached)

    def num_slots_within_reach(self, sequence: Sequence) -> int:
        return (len(sequence.block_table) + self.blocks.available) * KV_BLOCK_SIZE

    def can_extend_all(self, sequences: Iterable[Sequence]) -> bool:
        """Whether each can have a slot for its next token."""
        full = (each.num_computed_tokens >= len(each.block_table) * KV_BLOCK_SIZE for each in sequences)
        return sum(full) <= self.blocks.available

    def extend(self, sequence: Sequence, tokens: int) -> bool:
        """Make the sequence's block table cover `tokens` tokens, if enough blocks are available."""
        if tokens > len(sequence.block_table) * KV_BLOCK_SIZE:
            missing = blocks_for(tokens) - len(sequence.block_table)
            if missing > self.blocks.available:
                return False
            sequence.block_table += [self.blocks.allocate() for _ in range(missing)]
            self._promise_the_rest(sequence)
        return True

    def skip_cached(self, sequence: Sequence) -> int:
        """Move a prefill past what the prefix cache has of it by now. Returns the number of tokens skipped."""
        cached, start = self._cached_next(sequence), sequence.num_computed_tokens
        if not cached or self.blocks.count_evictable(cached) >= self.blocks.available:  # Its next token needs one.
            return 0
        kept = start // KV_BLOCK_SIZE
        self.blocks.release(sequence.block_table[kept:])
        sequence.block_table = sequence.block_table[:kept] + self.blocks.share(cached)
        sequence.num_cached_blocks = len(sequence.block_table)
        sequence.num_computed_tokens = len(sequence.block_table) * KV_BLOCK_SIZE
        self.extend(sequence, sequence.num_computed_tokens + 1)
        return sequence.num_computed_tokens - start

    def offer_to_cache(self, sequence: Sequence) -> None:
        """Scheduled blocks enter the prefix cache before they are computed, so that the rest of the step hits them."""
        known = sequence.num_computed_tokens + sequence.num_scheduled_tokens - sequence.num_output_placeholders
        if (full := known // KV_BLOCK_SIZE) > sequence.num_cached_blocks and self._prefix_cache:
            extend_block_hashes(sequence.block_hashes, sequence.tokens, full, sequence.sampling.cache_salt)
            for index in range(sequence.num_cached_blocks, full):
                self.blocks.cache_block(sequence.block_table[index], sequence.block_hashes[index])
            sequence.num_cached_blocks = full

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Start `child` at the prompt's last token, which gives it logits of its own. It takes one block."""
        shared = len(parent.request.prompt) - 1
        full, rest = divmod(shared, KV_BLOCK_SIZE)
        child.block_table = [*self.blocks.share(parent.block_table[:full]), self.blocks.allocate()]
        if rest:
            self._copy_block(parent.block_table[full], child.block_table[full])
        child.num_computed_tokens, child.num_cached_blocks = shared, full
        self._promise_the_rest(child)

    def release(self, sequence: Sequence) -> None:
        self._promised.pop(sequence, None)
        self.blocks.release(sequence.block_table)
        sequence.block_table = []
        sequence.num_computed_tokens = sequence.num_draft_computed_tokens = sequence.num_cached_blocks = 0

    def _promise_the_rest(self, sequence: Sequence) -> None:
        end = sequence.num_computed_tokens + sequence.num_uncomputed_tokens
        if (missing := blocks_for(end) - len(sequence.block_table)) > 0:
            self._promised[sequence] = missing
        else:
            self._promised.pop(sequence, None)

    def _cached_next(self, sequence: Sequence) -> list[int]:
        first, end = sequence.num_computed_tokens // KV_BLOCK_SIZE, sequence.max_cached_tokens // KV_BLOCK_SIZE
        if first >= end or not self._prefix_cache:
            return []
        extend_block_hashes(sequence.block_hashes, sequence.tokens, end, sequence.sampling.cache_salt)
        return self.blocks.find_cached_prefix(islice(sequence.block_hashes, first, end))
