"""Decides what each step computes.

There is one rule: a request's computed tokens catch up with its known tokens, oldest request first, under a budget
of tokens a step. A prefill is a request that is far behind, a decode one that is behind by one, a prefix hit one that
starts ahead, and a preempted request one that was set back to zero.
"""

from collections import deque

from tenon.core.layout import Layout
from tenon.core.request import Request
from tenon.core.state import PAGE_TOKENS, PagePool, pages_for
from tenon.core.step import Chunk

Batch = list[tuple[Request, Chunk]]


class Scheduler:
    """Nothing starves: any one request fits the pool, and the oldest may take the pages of all the others."""

    def __init__(self, pool: PagePool, layout: Layout, step_tokens: int, step_outputs: int, prefix_cache: bool) -> None:
        self.pool, self.layout = pool, layout
        self.prefix_cache = prefix_cache and not layout.windows and not layout.slot_pages
        self.step_tokens, self.step_outputs = step_tokens, step_outputs
        self.running: list[Request] = []  # oldest first; all are older than those that wait
        self.waiting: deque[Request] = deque()
        self.preemptions = self.prompt_tokens = self.cached_tokens = 0  # totals, for `Engine.figures`

    def schedule(self) -> Batch:
        batch: Batch = []
        tokens_left, outputs_left = self.step_tokens, self.step_outputs
        preemptions, turn = self.preemptions, 0
        while tokens_left and outputs_left:
            # A step that had to preempt admits nobody: the pages would only be taken away again.
            if turn == len(self.running) and not (self.preemptions == preemptions and self._admit()):
                break
            request = self.running[turn]
            turn += 1
            chunk = self._next_chunk(request, tokens_left, outputs_left)
            if chunk and self._make_room(request, chunk.start + len(chunk.tokens)):
                chunk.windows, chunk.slot = request.windows, request.slot
                request.computed += len(chunk.tokens)
                request.place = len(batch)
                batch.append((request, chunk))
                tokens_left -= len(chunk.tokens)
                outputs_left -= chunk.outputs
            turn = min(turn, len(self.running))  # it may have preempted itself
        return batch

    def publish(self, request: Request, computed: int) -> None:
        """Offers the prefix cache the pages that are full, now that `computed` tokens' state really exists."""
        full = min(computed // PAGE_TOKENS, len(request.pages))
        if full > request.published and self.prefix_cache:
            for index, key in enumerate(request.keys(request.published, full), request.published):
                self.pool.publish(key, request.pages[index])
            request.published = full

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._set_back(request)

    def restart(self, requests: list[Request]) -> None:
        """Forgets what was under way, and queues `requests` afresh. Cached pages survive, so little is lost."""
        self.pool.release_all()
        for request in requests:
            request.pages, request.computed, request.published = [], 0, 0
            request.windows, request.slot = [], []
        self.running, self.waiting = [], deque(requests)

    def _next_chunk(self, request: Request, tokens_left: int, outputs_left: int) -> Chunk | None:
        start, known = request.computed, len(request.tokens)
        if start < request.rows_to_score:
            first_output = max(start, request.rows_scored)
            end = min(start + tokens_left, first_output + outputs_left, request.rows_to_score)
            return Chunk(request.tokens[start:end], start, request.pages, max(end - first_output, 0), None)
        if request.sampler is None:
            return None
        if start == known:  # its next token is being chosen on the device, and can be named but not read
            is_last = known + 1 == request.limit
            return None if is_last else Chunk([~request.place], start, request.pages, 1, request.sampler)
        tokens = request.tokens[start : start + tokens_left]
        caught_up = start + len(tokens) == known
        return Chunk(tokens, start, request.pages, int(caught_up), request.sampler if caught_up else None)

    def _admit(self) -> bool:
        """Starts the oldest waiting request, if there are pages for all its known tokens."""
        if not self.waiting or len(self.running) == self.step_outputs:
            return False
        request, hits = self.waiting[0], []
        if self.prefix_cache:  # it holds state but no logits, so a row whose logits are wanted must be computed
            wanted = request.rows_scored if request.rows_scored < request.rows_to_score else len(request.tokens) - 1
            hits = self.pool.find(request.keys(0, wanted // PAGE_TOKENS))
        length, layout = pages_for(len(request.tokens)), self.layout
        pages = self.pool.acquire(hits, length * (1 + len(layout.windows)) + layout.slot_pages - len(hits))
        if pages is None:
            return False
        request.slot = [pages.pop() for _ in range(layout.slot_pages)]
        request.windows = [[pages.pop() for _ in range(length)] for _ in layout.windows]
        request.pages, request.published, request.computed = pages, len(hits), len(hits) * PAGE_TOKENS
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
            self.prompt_tokens += request.prompt_tokens
            self.cached_tokens += request.computed
        self.running.append(self.waiting.popleft())
        return True

    def _make_room(self, request: Request, tokens: int) -> bool:
        """Grows a request to hold `tokens`, preempting the youngest for pages. False if that was this one."""
        while len(request.pages) * PAGE_TOKENS < tokens:
            if pages := self.pool.acquire([], 1 + len(request.windows)):
                for table, page in zip([request.pages, *request.windows], pages, strict=True):
                    table.append(page)
                continue
            victim = self.running.pop()
            self._set_back(victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1
            if victim is request:
                return False
        return True

    def _set_back(self, request: Request) -> None:
        for pages in request.pages, request.slot, *request.windows:
            self.pool.release(pages)
        request.windows, request.slot = [], []
        request.pages, request.computed, request.published = [], 0, 0
