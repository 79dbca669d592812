"""The prefix cache of a model that forgets: one with sliding windows, or with conv or recurrent state.

To go on from a position, such a model needs a snapshot as well as the full-attention pages: the window pages that
end there, and a copy of the state slot as it was exactly there. Each of those pages has a key of its own, and a
snapshot counts only while all of them are found.
"""

from collections import OrderedDict
from collections.abc import Iterable

from tenon.core.batch import ChunkPolicy
from tenon.core.chunk import Checkpoint, Chunk
from tenon.core.kv_cache import snapshot_positions as positions
from tenon.core.kv_cache.block_table import Prefix
from tenon.core.kv_cache.pool import PageKey, PagePool
from tenon.core.kv_cache.prefix import PrefixCache
from tenon.core.kv_cache.spec import PAGE_TOKENS, CacheLayout
from tenon.core.request import Request

ROLLING_SNAPSHOTS = 4  # of those at intervals outside a prompt's editable end, a request leaves only its latest
REMEMBERED_PAGES = 1 << 16
FIRST_OF_SLOT = -1  # in a snapshot's keys, window tables count up from 0, and the slot's pages down from this


class SnapshotCache(PrefixCache, ChunkPolicy):
    """A prefix cache that also takes snapshots as requests go by, and restores them."""

    takes_snapshots = True

    def __init__(self, pool: PagePool, layout: CacheLayout) -> None:
        super().__init__(pool, layout)
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # without full attention, this shows where prompts part

    def find(self, request: Request) -> Prefix:
        prefix = super().find(request)
        position, snapshot = self.last_snapshot(request, prefix.tokens)
        return Prefix(position, prefix.full[: position // PAGE_TOKENS], snapshot)

    def will_publish(self, request: Request, position: int, wanted_by: Request) -> bool:
        """Asks both requests for a snapshot there: if the running one is past it, the other goes on from its last."""
        request.branch_points.add(position)
        wanted_by.branch_points.add(position)
        return request.computed <= position or any(at <= position for at in request.tables.pending_snapshots)

    def pin_if_shared(self, request: Request, prefix: Prefix, others: Iterable[Request]) -> None:
        """Holds a snapshot that a crowd starts from, whose own state would otherwise push it out of a full pool."""
        pages = prefix.tokens // PAGE_TOKENS
        if self.pinned:  # that gives way only to the one that the youngest of the others starts from
            others = list(others)[-1:]
        keys = (other.page_keys(pages)[pages - 1] for other in others if len(other.tokens) >= prefix.tokens)
        if prefix.snapshot and request.page_keys(pages)[pages - 1] in keys:
            self.pool.hold(prefix.snapshot)
            self.unpin()
            self.pinned = prefix.snapshot

    def on_start(self, request: Request, prefix: Prefix) -> None:
        """Chooses a request's branch points. One is where it parts from all earlier prompts."""
        self.pool.touch(prefix.snapshot)
        request.branch_points |= positions.branch_points(request)
        if (parting := self._pages_seen_before(request) * PAGE_TOKENS) > prefix.tokens:
            request.branch_points.add(parting)

    def prepare_chunk(self, request: Request, chunk: Chunk) -> None:
        """Restores the state slot for a request's first chunk, and takes the snapshots that are due."""
        tables = request.tables
        if tables.slot_source:  # copies are made in order, so a later one may already reuse the source
            chunk.page_copies = list(zip(tables.slot_source, tables.state_slot, strict=True))
            self.pool.release(tables.slot_source)
            tables.slot_source = []
        if due := positions.between(request, chunk.start, chunk.end):
            chunk.checkpoints = tables.checkpoints = []
            self._take_snapshots(request, chunk, due)
            tables.checkpoints.sort()

    def publish(self, request: Request, computed: int) -> None:
        super().publish(request, computed)
        pending = request.tables.pending_snapshots
        while pending and (position := min(pending)) < computed:
            self._publish_snapshot(request, position, pending.pop(position))

    def release_pending(self, running: list[Request]) -> None:
        for request in running:
            request.tables.checkpoints.clear()  # its chunk may be in the batch that is about to reuse their pages
            while request.tables.pending_snapshots:
                self.pool.release(request.tables.pending_snapshots.popitem()[1])

    def on_release(self, request: Request) -> None:
        """Keeps the snapshots that may serve next: at branch points, and the last, for a turn after this reply."""
        if not request.tables.published:
            return
        for position in sorted(request.branch_points):
            self.pool.touch(self._find_snapshot(request, position))
        stable_end = positions.page_start(len(request.tokens) - positions.UNSTABLE_TOKENS)
        _, last = self.last_snapshot(request, min(request.tables.published * PAGE_TOKENS, stable_end))
        self.pool.touch(last)

    def _pages_seen_before(self, request: Request) -> int:
        """How many of a request's first pages some earlier prompt had too."""
        usable = self.usable_pages(request)
        if self.layout.has_full_attention:
            return len(self.cached_pages(request, usable))
        keys = request.page_keys(usable)[:usable]
        seen = next((pages for pages in range(usable, 0, -1) if keys[pages - 1] in self._seen), 0)
        self._seen.update(dict.fromkeys(keys))
        while len(self._seen) > REMEMBERED_PAGES:
            self._seen.popitem(last=False)
        return seen

    def _take_snapshots(self, request: Request, chunk: Chunk, due: list[int]) -> None:
        """Takes those that are not cached, while there is room: the branch points, then the others from the last back.

        All are held until the step is over, so of those others only one may be more than the cache can spare.
        """
        layout, branch_points = self.layout, request.branch_points
        holds_others = not branch_points.issuperset(request.tables.pending_snapshots)
        cost = layout.slot_pages + len(layout.windows) * positions.PROMPT_INTERVAL // PAGE_TOKENS  # windows overlap
        expendable = self.pool.expendable
        for position in sorted(due, key=lambda at: (0, at) if at in branch_points else (1, -at)):
            is_wanted = position in branch_points or not holds_others or cost <= expendable
            if is_wanted and layout.slot_pages <= self.pool.available and not self._find_snapshot(request, position):
                self._take_snapshot(request, chunk, position)
                holds_others |= position not in branch_points
                expendable -= cost

    def _take_snapshot(self, request: Request, chunk: Chunk, position: int) -> None:
        """Holds the state at `position` until `publish`."""
        tables, pool = request.tables, self.pool
        slot_copy = pool.take(len(tables.state_slot))
        if position == chunk.start:
            chunk.page_copies = [*chunk.page_copies, *zip(tables.state_slot, slot_copy, strict=True)]
        elif slot_copy:
            tables.checkpoints.append(Checkpoint(position, slot_copy))
        visible = zip(tables.windows, self.layout.visible(position // PAGE_TOKENS), strict=True)
        window_pages = [table[page] for table, pages in visible for page in pages]
        pool.hold(window_pages)
        tables.pending_snapshots[position] = window_pages + slot_copy

    def _publish_snapshot(self, request: Request, position: int, pages: list[int]) -> None:
        keys = self.snapshot_keys(request, position)
        low_priority = position not in request.branch_points
        self.pool.release([self.pool.publish(key, page, low_priority) for key, page in zip(keys, pages, strict=True)])
        self.snapshots_taken += 1
        rolling = request.tables.rolling_snapshots
        if low_priority and not positions.is_editable(request, position):
            rolling.append(position)
        if len(rolling) > ROLLING_SNAPSHOTS:
            oldest = set(self.snapshot_keys(request, rolling.popleft()))
            still_needed = self.snapshot_keys(request, rolling[0])  # windows overlap
            self.pool.evict_low_priority(oldest.difference(still_needed))

    def snapshot_keys(self, request: Request, position: int) -> list[PageKey]:
        """The keys of the pages of the snapshot at `position`."""
        page = position // PAGE_TOKENS
        keys = request.page_keys(page)
        visible = enumerate(self.layout.visible(page))
        window_keys: list[PageKey] = [(keys[earlier], table) for table, pages in visible for earlier in pages]
        return window_keys + [(keys[page - 1], FIRST_OF_SLOT - part) for part in range(self.layout.slot_pages)]

    def snapshot_mark(self, request: Request, position: int) -> PageKey:
        """One of the keys of the snapshot at `position`, which rules out most positions cheaply."""
        page = position // PAGE_TOKENS
        return request.page_keys(page)[page - 1], FIRST_OF_SLOT if self.layout.slot_pages else 0

    def _find_snapshot(self, request: Request, position: int) -> list[int]:
        """The pages of the snapshot at `position`, or none if any is missing."""
        if not self.pool.find([self.snapshot_mark(request, position)]):
            return []
        keys = self.snapshot_keys(request, position)
        pages = self.pool.find(keys)
        return pages if len(pages) == len(keys) else []

    def last_snapshot(self, request: Request, limit: int) -> tuple[int, list[int]]:
        """The position and the pages of the last snapshot up to `limit`."""
        for position in range(limit, 0, -PAGE_TOKENS):
            if pages := self._find_snapshot(request, position):
                return position, pages
        return 0, []
