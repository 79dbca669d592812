"""Decides what each step computes: continuous batching with chunked prefill.

There is one rule: a request's computed tokens catch up with its known tokens, in its turn, under a budget of tokens a
step. A prefill is a request that is far behind, a decode one that is behind by one, a prefix hit one that starts ahead,
and a preempted request one that was set back to zero. fair_share.py has the turns, and step_time.py sizes the budget.
"""

import functools
import math
from bisect import insort
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain

from tenon.core.backend import Backend
from tenon.core.batch import Batch, ChunkPolicy
from tenon.core.chunk import Chunk, pending_token
from tenon.core.fair_share import fair_order, share_tokens
from tenon.core.kv_cache.block_table import BlockTables, Prefix
from tenon.core.kv_cache.pool import PagePool
from tenon.core.kv_cache.prefix import PrefixCache
from tenon.core.kv_cache.snapshots import SnapshotCache
from tenon.core.kv_cache.spec import PAGE_TOKENS
from tenon.core.request import Request, Scoring
from tenon.core.step_time import SHARED_SECONDS

PATIENCE = 32  # once so many younger requests have ended before it, the oldest comes first, whatever its priority
MAX_SCORED_ROWS = 256  # in a step: their logits all come back to Python
MAX_EXPECTED_TOKENS = 1024  # a request starts only if all replies have room to grow by so many
EXPECTED_SHARE = 1 / 512  # or by this share of the pool, if that is fewer
DRAFT_SHARE = 1 / 8  # the most of a step that prefills leave free for drafts
MUCH_SHORTER = 4  # a request that is so many times shorter may start while a longer one cannot


class Scheduler:
    """Nothing starves: any one request fits the pool, the first may take the pages of all, and each becomes first."""

    def __init__(self, backend: Backend, pages: int, prefix_cache: bool, policies: Sequence[ChunkPolicy] = ()) -> None:
        self.pool = PagePool(pages)
        self.layout = backend.layout
        self.step_tokens = backend.step_tokens
        self.prefill_step_tokens = backend.prefill_step_tokens
        self.step_outputs = backend.step_outputs
        self.step_time = backend.step_time
        self.prefix_cache = PrefixCache(self.pool, self.layout, prefix_cache)
        self._policies = list(policies)
        if prefix_cache and self.layout.forgets:
            self.prefix_cache = snapshots = SnapshotCache(self.pool, self.layout)
            self._policies.insert(0, snapshots)
        self.drafts = 0  # prefills leave room for so many more tokens of each decode, up to DRAFT_SHARE of the step
        self.running: list[Request] = []  # both in their turn
        self.waiting: list[Request] = []
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0  # totals, for `Engine.stats`
        self._turns: dict[Request, int] = {}  # of all requests, oldest first
        self._is_ordered = True  # no request has come or gone since the turns were given out
        self._overtakers = 0  # of the oldest request
        self._refused: dict[Request, int] = {}  # who did not fit, and in how many pages
        self._expected_tokens = min(int(pages * PAGE_TOKENS * EXPECTED_SHARE), MAX_EXPECTED_TOKENS)
        self._fixed_pages = functools.lru_cache(1 << 14)(self.layout.fixed_pages)

    def schedule(self) -> Batch:
        """Starts the waiting requests that fit, and gives each running one its share of the step's budget."""
        self._slide_windows()
        self._give_turns()
        self._admit()
        shares, seconds = self._shares()
        batch = Batch(is_long=seconds > SHARED_SECONDS)
        spare_outputs = min(self.step_outputs - len(shares), MAX_SCORED_ROWS - 1)
        for request in self.running:  # making room may shorten the list, but only past this request
            chunk = self._next_chunk(request, shares.get(request, 0), 1 + spare_outputs)
            if chunk and self._make_room(request, end := chunk.end):
                for policy in self._policies:
                    policy.prepare_chunk(request, chunk)
                batch.add(request, chunk)
                request.computed = end
                if chunk.num_outputs > 1:
                    spare_outputs -= chunk.num_outputs - 1
        return batch

    def _give_turns(self) -> None:
        if not self._is_ordered:
            order = fair_order(list(self._turns))
            self._turns.update(zip(order, range(len(order)), strict=True))
            if self._turns and self._overtakers >= PATIENCE:
                self._turns[next(iter(self._turns))] = -1
            self.running.sort(key=self._turns.__getitem__)
            self.waiting.sort(key=self._turns.__getitem__)
            self._is_ordered = True

    def _shares(self) -> tuple[dict[Request, int], float]:
        """Each running request's tokens in the largest step that is full and quick enough, and its prefills' time."""
        behind = {one: count for one in self.running if (count := len(one.tokens) - one.computed) > 1}
        decodes = [request for request in self.running if request not in behind]
        if not behind:
            return dict.fromkeys(decodes, 1), 0
        is_shared = len({request.call for request in self._turns}) > 1
        limit = self.step_time.prefill_limit([request.computed for request in decodes], is_shared)
        smaller = [size for size in self.step_time.smaller_steps if 2 * len(decodes) <= size < self.step_tokens]
        larger = range(2 * self.step_tokens, self.prefill_step_tokens + 1, self.step_tokens)
        least = len(decodes) + min(self.step_time.smaller_steps, default=0)  # or beside a full batch, prompts crawl
        usual = max(self.step_tokens, min(least, self.prefill_step_tokens))
        for size in reversed([*smaller, usual, *larger]):
            budget, most = size - len(decodes), max(size, usual) - len(decodes)
            budget -= min(self.drafts * len(decodes), int(budget * DRAFT_SHARE))
            shares = share_tokens(behind, budget, most, self._chunk_length)
            seconds = sum(self.step_time.prefill(request.computed, count) for request, count in shares.items())
            if seconds <= limit and (size <= usual or sum(shares.values()) == budget):
                break
        return dict.fromkeys(decodes, 1) | shares, seconds

    def _next_chunk(self, request: Request, share: int, outputs_left: int) -> Chunk | None:
        """The tokens by which a request catches up in this step. It samples if they are its last."""
        start, known, tables = request.computed, len(request.tokens), request.tables
        if start == known:  # its last token is still being sampled on the device: it can be named, but not read
            if request.sampler is None or known + 1 == request.max_length:
                return None
            return tables.chunk([pending_token(request.batch_index)], start, 1, [request.sampler])
        if not (count := share and self._chunk_length(request, share, share)):
            return None
        if request.scoring and start < request.scoring.rows:
            return _scoring_chunk(request, request.scoring, count, outputs_left)
        assert request.sampler
        tokens = request.tokens[start : start + count]
        if start + count < known:
            return tables.chunk(tokens, start, 0)
        return tables.chunk(tokens, start, 1, [] if request.custom_sampler else [request.sampler])

    def _chunk_length(self, request: Request, offer: int, most: int) -> int:
        """How many of the tokens on offer a request takes. What cannot be split may take more, up to `most`."""
        if request.scoring and request.computed < request.scoring.rows:
            offer = min(offer, max(request.scoring.rows_done - request.computed, 0) + MAX_SCORED_ROWS)
        elif request.sampler is None:
            return 0
        count = min(len(request.tokens) - request.computed, offer)
        if count > 1 and (windows := len(request.tables.windows)):
            pages = self.pool.available // 2 // windows  # only half, so that a long chunk does not empty the cache
            count = min(count, request.tables.capacity + pages * PAGE_TOKENS - request.computed)
        count = max(count, 1)
        for policy in self._policies:
            count = policy.limit_chunk(request, count, most)
        return count

    def _admit(self) -> None:
        """Starts waiting requests in their turn. A call starts no more than a step could take, so others may hit."""
        if not self.waiting:
            return
        backlogs: Counter[Hashable] = Counter()
        for request in self.running:
            backlogs[request.call] += len(request.tokens) - request.computed
        promised = sum(map(self.pages_to_come, self.running))
        most, longest = max(self.step_tokens, self.prefill_step_tokens), math.inf
        for request in list(self.waiting):
            if len(request.tokens) > longest or backlogs[request.call] >= most:
                continue
            preemptions = self.preemptions
            if not self._start(request, promised):
                longest = len(request.tokens) / MUCH_SHORTER
                continue
            backlogs[request.call] += len(request.tokens) - request.computed
            promised += self.pages_to_come(request)
            if self.preemptions > preemptions:
                promised = sum(map(self.pages_to_come, self.running))

    def _start(self, request: Request, promised: int) -> bool:
        """Starts a request from its longest cached prefix, if it fits, or would without those whose turn is later."""
        cache, running, turn = self.prefix_cache, self.running, self._turns[request]
        if running and self._refused.get(request) == self.pool.available:
            return False
        prefix = cache.find(request)
        if cache.will_have_more(request, prefix, running):
            return False
        cache.pin_if_shared(request, prefix, (one for one in chain(running, self.waiting[:2]) if one is not request))
        if not self._fits(request, prefix, promised):
            earlier = [one for one in running if self._turns[one] < turn]
            if earlier and (earlier == running or not self._fit_alone([*earlier, request])):
                self._refused[request] = self.pool.available
                return False
            while len(running) > len(earlier) and not self._fits(request, prefix, promised):
                promised -= self.pages_to_come(running[-1])
                self._preempt_last()
            if not self._fits(request, prefix, promised):
                cache.unpin()
            if not self._fits(request, prefix, promised):
                prefix = Prefix()  # its pages are in the way
            if running and not self._fits(request, prefix, promised):  # they hold more than expected, as for drafts
                self._refused[request] = self.pool.available
                return False
        if any(policy.holds_back(request, prefix) for policy in self._policies):
            return False
        cache.on_start(request, prefix)
        request.tables = BlockTables.open(self.pool, self.layout, prefix, len(request.tokens))
        request.computed = prefix.tokens
        if request.cached_tokens is None:
            request.cached_tokens = prefix.tokens
            self.prompt_tokens += request.prompt_tokens
            self.cached_tokens += prefix.tokens
        self.waiting.remove(request)
        insort(running, request, key=self._turns.__getitem__)
        return True

    def expected_length(self, request: Request) -> int:
        """The length that a request should have room to grow to."""
        length = len(request.tokens)
        return max(min(length + self._expected_tokens, request.max_length), length)

    def pages_to_come(self, request: Request) -> int:
        """How many more pages a running request is expected to take."""
        length, tables = self.expected_length(request), request.tables
        growth = max(self.layout.full_attention_pages(length) - len(tables.full), 0)
        return growth + self._fixed_pages(length) - self._fixed_pages(tables.capacity)

    def _fits(self, request: Request, prefix: Prefix, promised: int) -> bool:
        needed = self.layout.sequence_pages(self.expected_length(request) if self.running else len(request.tokens))
        if prefix.tokens:
            needed -= len(prefix.pages) - self.layout.slot_pages  # the state slot is copied, and the rest is shared
        return len(self.running) < self._places and needed + promised <= self.pool.available_beside(prefix.pages)

    def _fit_alone(self, requests: list[Request]) -> bool:
        pages = sum(self.layout.sequence_pages(self.expected_length(request)) for request in requests)
        return len(requests) <= self._places and pages <= self.pool.size

    @property
    def _places(self) -> int:
        """How many requests may run: each is sure of a token and an output in every step."""
        return min(self.step_outputs, self.step_tokens)

    def _make_room(self, request: Request, tokens: int) -> bool:
        """Grows a request to hold `tokens`, preempting the last in turn for pages. False if that was this one."""
        if tokens <= request.tables.capacity:
            return True
        needed = request.tables.pages_needed(self.layout, tokens)
        if needed > self.pool.available:
            self.prefix_cache.release_pending(self.running)
        while needed > self.pool.available:
            if len(self.running) == 1 and self.prefix_cache.pinned:
                self.prefix_cache.unpin()
                continue
            if self._preempt_last() is request:
                return False
        request.tables.grow(self.pool, self.layout, tokens)
        return True

    def _preempt_last(self) -> Request:
        victim = self.running.pop()
        self._release(victim)
        insort(self.waiting, victim, key=self._turns.__getitem__)
        self.preemptions += 1
        return victim

    def _slide_windows(self) -> None:
        if self.layout.windows:
            for request in self.running:
                request.tables.slide(self.pool, self.layout, request.computed // PAGE_TOKENS)

    def _release(self, request: Request) -> None:
        """Takes a request's pages away, and sets it back to zero. The prefix cache keeps the full ones."""
        self.prefix_cache.on_release(request)
        self.pool.release(request.tables.held())
        request.tables = BlockTables()
        request.computed = 0

    def add(self, request: Request) -> None:
        """Queues a new request."""
        self._turns[request] = len(self._turns)
        self.waiting.append(request)
        self._is_ordered = False

    def remove(self, request: Request) -> None:
        """Forgets a request that has ended."""
        self._overtakers = 0 if request is next(iter(self._turns)) else self._overtakers + 1
        del self._turns[request]
        self._is_ordered, self._refused = False, {}
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._release(request)
        if not self.running:
            self.prefix_cache.unpin()

    def reserve(self, request: Request, count: int) -> bool:
        """Gives a request pages for `count` more tokens, if that takes nothing from another."""
        tables, tokens = request.tables, request.computed + count
        if tokens > tables.capacity and tables.pages_needed(self.layout, tokens) <= self.pool.available:
            tables.grow(self.pool, self.layout, tokens)
        return tokens <= tables.capacity

    def restart(self, requests: list[Request]) -> None:
        """Forgets what was under way, and queues `requests` afresh. Cached pages survive, so little is lost."""
        self.pool.release_all()
        self.prefix_cache.pinned = []
        for request in requests:
            request.tables = BlockTables()
            request.computed = 0
        self.running, self.waiting = [], list(requests)
        self._turns, self._is_ordered = dict.fromkeys(requests, 0), False


def _scoring_chunk(request: Request, scoring: Scoring, count: int, outputs_left: int) -> Chunk:
    """A chunk whose every token is an output, but for those that were scored before a preemption."""
    start = request.computed
    first_output = max(start, scoring.rows_done)
    end = min(start + count, first_output + outputs_left, scoring.rows)
    return request.tables.chunk(request.tokens[start:end], start, max(end - first_output, 0))
