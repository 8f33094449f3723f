"""Who holds which page of the KV cache, and which pages can be found again by their tokens."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from mtnlg_serve.backends.base import PAGE_SIZE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def extend_digests(digests: list[bytes], tokens: list[int], pages: int) -> None:
    """Bring `digests` up to `pages` entries. Each stands for all tokens up to the end of its page."""
    for page in range(len(digests), pages):
        content = array("I", tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE]).tobytes()
        # Cryptographic, since a crafted collision would hand one client another's context.
        digests.append(hashlib.blake2b((digests[-1] if page else b"") + content, digest_size=16).digest())


class Pages:
    """A page is untouched, free, held, or kept: held by nobody, but still in the prefix cache."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._touched = 0
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._kept: OrderedDict[int, None] = OrderedDict()  # The longest unused first.
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    def allocate(self) -> int:
        # An untouched page costs no memory, so the free ones go first.
        if self._free:
            page = self._free.pop()
        elif self._touched < self.count:
            page = self._touched
            self._touched += 1
        else:
            page, _ = self._kept.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._kept.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix's end is evicted before its start, without which it is useless.
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._kept[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        found = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            found.append(page)
        return found

    def unheld(self, pages: list[int]) -> int:
        return sum(page not in self._holders for page in pages)

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless `held`, the pages of all sequences, agrees with the books."""
        if Counter(held) != self._holders:
            raise RuntimeError("The KV cache's reference counts differ from the pages that sequences hold.")
        if len(self._free) + len(self._kept) + len(self._holders) != self._touched:
            raise RuntimeError("A page of the KV cache is lost, or is in two places.")
        if len(self._page_of) != len(self._digest_of):
            raise RuntimeError("The prefix cache's two indices disagree.")
