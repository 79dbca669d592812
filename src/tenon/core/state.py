"""What a sequence remembers. Layers declare their state; the pool hands out pages of it, and keeps them for reuse."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable

from tenon.core.layout import PAGE_TOKENS as PAGE_TOKENS
from tenon.core.layout import Paged as Paged


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def page_key(previous: bytes, tokens: list[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's key, by all that came before them."""
    return hashlib.sha256(previous + array("I", tokens).tobytes()).digest()


class PagePool:
    """Page numbers, and the prefix cache over them. The memory itself is the back end's.

    A page is in one of three conditions: held by one or more requests; idle, that is, held by none but still
    findable by its key; or free. A page gets a key only when it is full, and is never written again, so requests
    share it without copying.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._free = list(reversed(range(size)))  # a stack, so that memory which was touched once is used again first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached pages for the longest run of `keys` from the start."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def acquire(self, shared: list[int], fresh: int) -> list[int] | None:
        """Holds the `shared` pages and `fresh` more, or nothing if there are too few."""
        if fresh + sum(page in self._idle for page in shared) > self.available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._free.pop() if self._free else self._evict() for _ in range(fresh)]
        self._holders.update(pages)
        return pages

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # a sequence's end is evicted before its start, which more prompts share
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def publish(self, key: bytes, page: int) -> None:
        """Makes a computed page findable. If another request computed the same page first, that one stays."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release_all(self) -> None:
        """Rebuilds the pool from the keys alone, which are true even if an update was interrupted half way."""
        self._key_of = {page: key for key, page in self._page_of.items()}
        self._holders.clear()
        self._idle = OrderedDict.fromkeys(reversed(self._key_of))
        self._free = [page for page in reversed(range(self.size)) if page not in self._key_of]

    def check(self, held: Iterable[int]) -> None:
        """The pool's invariants, given every page of every request."""
        assert self._holders == Counter(held)
        assert sorted([*self._holders, *self._idle, *self._free]) == list(range(self.size))
        assert self._key_of == {page: key for key, page in self._page_of.items()}
        assert self._idle.keys() <= self._key_of.keys() and self._key_of.keys().isdisjoint(self._free)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
