"""The prefix cache: what a new request can take over from earlier ones, and what each leaves for later ones.

A full page is found by a hash of all the tokens up to its end. That is all that full attention needs. Sliding windows
and recurrent layers need more, which snapshots.py adds.
"""

from bisect import bisect_left
from collections.abc import Iterable

from tenon.core.kv_cache.block_table import Prefix
from tenon.core.kv_cache.pool import PagePool
from tenon.core.kv_cache.spec import PAGE_TOKENS, CacheLayout, pages_for
from tenon.core.request import Request

WORTH_WAITING_TOKENS = 256  # for a shorter prefix, a request does not wait until another has computed it


class PrefixCache:
    """Finds and publishes full pages. The pool keeps them, and evicts the least recently used."""

    takes_snapshots = False

    def __init__(self, pool: PagePool, layout: CacheLayout, enabled: bool = True) -> None:
        self.pool = pool
        self.layout = layout
        self.enabled = enabled
        self.pinned: list[int] = []  # pages that it holds itself, so that they cannot be evicted
        self.snapshots_taken = 0  # a total, for `Engine.stats`

    def find(self, request: Request) -> Prefix:
        """The longest prefix that `request` can go on from."""
        pages = self.usable_pages(request)
        if not self.layout.has_full_attention:
            return Prefix(pages * PAGE_TOKENS)
        found = self.cached_pages(request, pages)
        return Prefix(len(found) * PAGE_TOKENS, found)

    def cached_pages(self, request: Request, limit: int) -> list[int]:
        """The full-attention pages that it has of a request's first `limit`. It hashes little beyond the first miss."""
        found: list[int] = []
        stop = 0
        while len(found) == stop < limit:
            stop = min(2 * stop + 1, limit)
            found += self.pool.find(request.page_keys(stop)[len(found) : stop])
        return found

    def hash_ahead(self, request: Request) -> None:
        """Makes the keys that `publish` will need, while the device computes their pages."""
        if self.enabled:
            request.page_keys(min(request.computed, request.prompt_tokens) // PAGE_TOKENS)

    def publish(self, request: Request, computed: int) -> None:
        """Offers a request's full pages to later ones, now that `computed` tokens are really in them."""
        tables = request.tables
        if computed // PAGE_TOKENS <= tables.published:  # as after most steps
            return
        full_pages = min(computed, tables.capacity) // PAGE_TOKENS  # it has no capacity if it was preempted since
        if full_pages <= tables.published or not self.enabled:
            return
        if self.layout.has_full_attention:
            keys = request.page_keys(full_pages)
            for page in range(tables.published, full_pages):
                tables.full[page] = self.pool.publish(keys[page], tables.full[page])
        tables.published = full_pages

    def usable_pages(self, request: Request) -> int:
        """How many pages a request could skip. The cache holds no logits, so a token with an output is computed."""
        if not self.enabled:
            return 0
        if request.scoring and not request.scoring.is_done:
            return request.scoring.rows_done // PAGE_TOKENS
        return (len(request.tokens) - 1) // PAGE_TOKENS

    def will_have_more(self, request: Request, prefix: Prefix, running: list[Request]) -> bool:
        """Whether a running request will soon publish a longer prefix, which `request` had better wait for."""
        usable = self.usable_pages(request)
        least = pages_for(max(prefix.tokens + 1, WORTH_WAITING_TOKENS))
        if usable < least or not running:
            return False
        key = request.page_keys(least)[least - 1]
        for other in running:
            prompt_pages = other.prompt_tokens // PAGE_TOKENS
            if prompt_pages < max(least, other.tables.published) or other.page_keys(least)[least - 1] != key:
                continue
            shared_tokens = _shared_pages(request, other, min(usable, prompt_pages)) * PAGE_TOKENS
            if self.will_publish(other, shared_tokens, wanted_by=request):
                return True
        return False

    def will_publish(self, request: Request, position: int, wanted_by: Request) -> bool:
        """Whether a running request has yet to publish its prefix up to `position`, and is going to."""
        return request.tables.published * PAGE_TOKENS < position

    def unpin(self) -> None:
        self.pool.release(self.pinned)
        self.pinned = []

    # Only snapshots.py has anything to do in these.

    def pin_if_shared(self, request: Request, prefix: Prefix, others: Iterable[Request]) -> None:
        """Keeps a prefix from eviction if some of the `others` start from it too."""

    def on_start(self, request: Request, prefix: Prefix) -> None:
        """Learns that a request is about to go on from `prefix`."""

    def on_release(self, request: Request) -> None:
        """Learns that a request is about to lose its pages."""

    def release_pending(self, running: list[Request]) -> None:
        """Gives back the pages that it took for what is not published yet, since the pool is short."""


def _shared_pages(one: Request, other: Request, limit: int) -> int:
    """How many of their first `limit` pages are the same. A key covers all before it, so they can be bisected."""
    ours, theirs = one.page_keys(limit), other.page_keys(limit)
    return bisect_left(range(limit), True, key=lambda page: ours[page] != theirs[page])
