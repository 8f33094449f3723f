"""Who holds which page of the KV cache, and which pages can be found again by their tokens."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from mtnlg_serve.backends.base import KV_BLOCK_SIZE


def blocks_for(tokens: int) -> int:
    return -(-tokens // KV_BLOCK_SIZE)


def extend_block_hashes(block_hashes: list[bytes], tokens: list[int], blocks: int) -> None:
    """Bring `block_hashes` up to `blocks` entries. Each stands for all tokens up to the end of its page."""
    for block in range(len(block_hashes), blocks):
        content = array("I", tokens[block * KV_BLOCK_SIZE : (block + 1) * KV_BLOCK_SIZE]).tobytes()
        # Cryptographic, since a crafted collision would hand one client another's context.
        block_hashes.append(hashlib.blake2b((block_hashes[-1] if block else b"") + content, digest_size=16).digest())


class BlockManager:
    """A page is untouched, free, held, or kept: held by nobody, but still in the prefix cache."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._touched = 0
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._kept: OrderedDict[int, None] = OrderedDict()  # The longest unused first.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    def allocate(self) -> int:
        # An untouched page costs no memory, so the free ones go first.
        if self._free:
            block = self._free.pop()
        elif self._touched < self.count:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._kept.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, blocks: list[int]) -> list[int]:
        for block in blocks:
            self._kept.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # A prefix's end is evicted before its start, without which it is useless.
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._hash_of:
                    self._kept[block] = None
                else:
                    self._free.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._block_of:
            self._block_of[block_hash], self._hash_of[block] = block, block_hash

    def find(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        found = []
        for block_hash in block_hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            found.append(block)
        return found

    def unheld(self, blocks: list[int]) -> int:
        return sum(block not in self._holders for block in blocks)

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless `held`, the pages of all sequences, agrees with the books."""
        if Counter(held) != self._holders:
            raise RuntimeError("The KV cache's reference counts differ from the pages that sequences hold.")
        if len(self._free) + len(self._kept) + len(self._holders) != self._touched:
            raise RuntimeError("A page of the KV cache is lost, or is in two places.")
        if len(self._block_of) != len(self._hash_of):
            raise RuntimeError("The prefix cache's two indices disagree.")
