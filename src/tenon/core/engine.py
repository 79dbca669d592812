"""The loop: schedule a batch, run it, record what came out. Start at `Engine.step`."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Sequence

from tenon.core.backend import Backend, PendingResults
from tenon.core.batch import Batch, ChunkPolicy
from tenon.core.chunk import NO_TOKEN, ChunkResult, Rows, Sample
from tenon.core.request import Request
from tenon.core.scheduler import Scheduler
from tenon.core.stats import EngineStats
from tenon.core.step_lock import StepLock
from tenon.errors import TenonError
from tenon.util.forking import watch_forks
from tenon.util.garbage import collector_paused
from tenon.util.interrupts import interrupts_held

FEW_CHUNKS = 16  # the device hardly notices the time that Python takes for so many
MANY_CHUNKS = 100  # make enough objects to set off collections, which walk through every request's tokens
INTERRUPTED = "This reply was interrupted half way through a token. Ask again."
LEFT_IN_PARENT = "Another thread asked for this reply before the fork, so it goes on in the parent. Ask again."


class Engine:
    """Has no thread of its own: whoever waits for a token calls `advance`, and that step serves every request.

    Any number of threads may do so. `submit` and `cancel` never wait for a step, so they are safe to call from
    anywhere, even from a finaliser that runs in the middle of one.
    """

    def __init__(self, backend: Backend, pages: int, prefix_cache: bool, extensions: Sequence[Extension] = ()) -> None:
        self.backend = backend
        self.extensions = extensions
        self.scheduler = Scheduler(backend, pages, prefix_cache, policies=extensions)
        self.step_lock = StepLock(backend.survives_fork)
        self._submitted: deque[Request] = deque()
        self._cancelled: deque[Request] = deque()
        self._open: dict[Request, None] = {}  # those that the scheduler has, oldest first
        self._in_flight: tuple[Batch, PendingResults] | None = None
        self._changing: Request | None = None  # the request that a token is being added to
        self._interrupted = False
        self._generated_tokens = 0
        watch_forks(self)

    def step(self) -> None:
        """Computes the next chunk of as many requests as fit, and gives each that has caught up its next token."""
        batch = self.scheduler.schedule()
        wait_for_results = self._launch(batch)
        self._record(batch, wait_for_results())
        self._end_step(batch)

    def step_overlapped(self) -> None:
        """Like `step`, but records the previous batch, while the device works on this one."""
        if any(request.sampler and request.sampler.needs_last_token for request in self.scheduler.running):
            self._record_in_flight()
        batch = self.scheduler.schedule()
        wait_for_results = self._launch(batch)
        self._record_in_flight()
        if batch:
            self.backend.launch_sampling()
            self._in_flight = batch, wait_for_results
        if len(batch) <= FEW_CHUNKS:
            for request in batch.requests:
                self.scheduler.prefix_cache.hash_ahead(request)
            if batch.is_long:  # or a new request would wait for two such steps
                self.backend.wait_until_nearly_done()
        self._end_step(batch)

    def _launch(self, batch: Batch) -> PendingResults:
        for extension in self.extensions:
            extension.before_launch(self, batch)
        if not batch:
            return lambda: []
        with interrupts_held() if batch.calls_python else contextlib.nullcontext():
            wait_for_results = self.backend.launch(batch.chunks, batch.pass_name)
        for extension in self.extensions:
            extension.after_launch(self)
        return wait_for_results

    def _record(self, batch: Batch, results: list[ChunkResult]) -> None:
        for (request, chunk), result in zip(batch, results, strict=True):
            if request.finish_reason:  # it ended meanwhile, and must not be scheduled again without its token
                self._finish(request, request.finish_reason)
            else:
                self.scheduler.prefix_cache.publish(request, chunk.committed_end)
                self.accept(request, result, chunk.end)
        for extension in self.extensions:
            extension.after_results(self, batch, results)
        self._update_masks(batch.requests)

    def _update_masks(self, requests: list[Request]) -> None:
        for request in requests:
            if request.sampler and request.sampler.constraint and not request.finish_reason:
                try:
                    request.sampler.update_mask()
                except TenonError as error:  # such as a grammar that proved too complex
                    request.set_error(error)
                    self._finish(request, "error")

    def accept(self, request: Request, result: ChunkResult, position: int) -> None:
        """Gives a request the output for its tokens up to `position`, and finishes it if that was its last."""
        self._changing = request
        reason = None
        try:
            if result.samples:
                reason = self._add_token(request, result.samples[0])
            elif result.rows is not None:
                reason = self._take_logits(request, result.rows, position)
        except TenonError as error:  # this request's own trouble, such as a logit processor that raised
            request.set_error(error)
            reason = "error"
        if reason:
            self._finish(request, reason)
        self._changing = None

    def _add_token(self, request: Request, sample: Sample) -> str | None:
        token, logprob = sample
        if token == NO_TOKEN:
            raise request.not_finite()
        self._generated_tokens += 1
        return request.add_token(token, logprob)

    def _take_logits(self, request: Request, logits: Rows, position: int) -> str | None:
        """Logits come back to Python for a prompt that is scored, and for a request that samples by itself."""
        if (scoring := request.scoring) and position <= scoring.rows:
            scoring.add(logits, position)
            return "length" if scoring.is_done and not request.sampler else None
        assert request.custom_sampler
        return self._add_token(request, request.custom_sampler(request.tokens, logits[0]))

    def fail(self, request: Request, message: str) -> None:
        """Ends a request with an error, between steps."""
        request.fail(message)
        self._finish(request, request.finish_reason or "error")

    def _finish(self, request: Request, reason: str) -> None:
        if request not in self._open:
            return
        if request.detokenizer:
            request.detokenizer.flush()
        request.finish_reason = reason  # after the text, so that whoever sees it also sees the whole reply
        del self._open[request]
        self.scheduler.remove(request)
        for extension in self.extensions:
            extension.on_finish(request)

    def _record_in_flight(self) -> None:
        if self._in_flight:
            batch, wait_for_results = self._in_flight
            self._record(batch, wait_for_results())
            self._in_flight = None

    def _end_step(self, batch: Batch) -> None:
        for extension in self.extensions:
            extension.after_step(self, batch)

    # What any thread may call.

    def submit(self, request: Request) -> None:
        request.thread = threading.get_ident()
        self._submitted.append(request)

    def cancel(self, request: Request) -> None:
        """Keeps a request out of all further steps, and frees its pages for the next."""
        if not request.finish_reason:
            request.finish_reason = "cancelled"
            self._cancelled.append(request)

    def advance(self) -> None:
        """Runs a step, or, if another thread is running one, waits a while for that."""
        with collector_paused() if len(self.scheduler.running) > MANY_CHUNKS else contextlib.nullcontext():
            self.step_lock.run_or_wait(self._next_step)

    @property
    def busy(self) -> bool:
        """Whether `advance` has anything to do, if only to free the pages of a cancelled request."""
        return bool(self._submitted or self._open or self._cancelled or self._in_flight)

    def stats(self) -> EngineStats:
        """The engine's figures. It never waits for a step, so while one runs they may disagree slightly."""
        scheduler, pool = self.scheduler, self.scheduler.pool
        stats = EngineStats(
            waiting=len(self._submitted) + len(scheduler.waiting),
            running=len(scheduler.running),
            pages=pool.size,
            held_pages=pool.size - pool.available,
            cached_pages=pool.idle,
            preemptions=scheduler.preemptions,
            snapshots=scheduler.prefix_cache.snapshots_taken,
            prompt_tokens=scheduler.prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            generated_tokens=self._generated_tokens,
        )
        for extension in self.extensions:
            extension.add_stats(stats)
        return stats

    def warm_up(self) -> None:
        """Before the first step: does whatever a first step of some size would otherwise wait for."""
        self.backend.warm_up()
        for extension in self.extensions:
            extension.warm_up()

    def close(self) -> None:
        """Waits for the step under way, and gives back the memory and the threads."""
        if self.step_lock.close():
            for extension in self.extensions:
                extension.close()
            self.backend.close()

    # Between steps.

    def _next_step(self) -> None:
        if self._interrupted:
            self._recover()
        self._interrupted = True
        self._take_submitted_and_cancelled()
        needs_last_tokens = [extension.before_step(self) for extension in self.extensions]
        if self.backend.overlaps and not any(needs_last_tokens):
            self.step_overlapped()
        else:
            self._record_in_flight()
            self.step()
        self._interrupted = False

    def _take_submitted_and_cancelled(self) -> None:
        while self._submitted:
            request = self._submitted[0]  # removed last, so that Ctrl-C cannot lose it
            if not request.finish_reason and request not in self._open:
                self._open[request] = None
                self.scheduler.add(request)
            self._submitted.popleft()
        while self._cancelled:
            request = self._cancelled.popleft()
            self._finish(request, request.finish_reason or "cancelled")

    def _recover(self) -> None:
        """Starts afresh after Ctrl-C or a fork cut a step short. Only a request caught half changed is lost."""
        if self._changing:
            self._changing.fail(INTERRUPTED)
        self._in_flight = self._changing = None
        self._open = {request: None for request in self._open if not request.finish_reason}
        self.scheduler.restart(list(self._open))
        for extension in self.extensions:
            extension.reset()
        self._update_masks(list(self._open))

    def after_fork(self) -> None:
        """Drops the requests of the threads that a child process does not have."""
        for request in [*self._open, *self._submitted]:
            if request.thread != threading.get_ident():
                request.fail(LEFT_IN_PARENT)
                self._cancelled.append(request)


class Extension(ChunkPolicy):
    """How a feature, such as drafts, hooks or images, attaches to the loop. It overrides what it needs."""

    def before_step(self, engine: Engine) -> bool:
        """Returns whether this step needs every request's last token in Python, which rules out overlapping it."""
        return False

    def before_launch(self, engine: Engine, batch: Batch) -> None:
        """May change a scheduled batch, which may be empty."""

    def after_launch(self, engine: Engine) -> None:
        """Does work that costs no time while the device is busy with a step."""

    def after_results(self, engine: Engine, batch: Batch, results: list[ChunkResult]) -> None:
        """Sees a batch's results, once the engine has accepted the first output of each chunk."""

    def after_step(self, engine: Engine, batch: Batch) -> None:
        """Does work between steps. `batch` is the one that was just launched."""

    def on_finish(self, request: Request) -> None:
        """Drops what it keeps for a request that has ended."""

    def reset(self) -> None:
        """Drops what it keeps for all requests, since a step was interrupted and none of that can be trusted."""

    def warm_up(self) -> None:
        """Warms up any back end of its own."""

    def add_stats(self, stats: EngineStats) -> None:
        """Fills in its own totals."""

    def close(self) -> None:
        """Gives back its memory and threads."""
