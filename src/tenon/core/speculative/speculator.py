"""Speculative decoding: a drafter proposes the next few tokens, and one step verifies them all.

A draft is only more tokens in a request's chunk. The model samples from each of them as it would have anyway, and
`Speculator._verify` keeps the samples whose inputs turned out right, so no drafter can change a reply. Nothing is
undone: the next chunk starts at the first wrong position and overwrites it. kv_cache/spec.py says how each kind of
cache allows that.
"""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from tenon.core.batch import Batch
from tenon.core.chunk import Chunk, ChunkResult
from tenon.core.engine import Engine, Extension
from tenon.core.ir.graph import MAX_DRAFT_ROWS
from tenon.core.kv_cache import snapshot_positions
from tenon.core.multimodal.inputs import attach_media
from tenon.core.request import Request
from tenon.core.sampling import Sampler
from tenon.core.scheduler import DRAFT_SHARE, Scheduler
from tenon.core.speculative.draft_length import FORCED, MIN_CHANCE_BESIDE_PREFILL, DraftLengthPolicy
from tenon.core.stats import EngineStats


class Proposal(NamedTuple):
    """A draft token, and the drafter's own estimate of the probability that it is right."""

    token: int
    confidence: float


@dataclass(eq=False)
class Draft:
    """One request's draft tokens for one step."""

    request: Request
    chunk: Chunk
    max_length: int
    samplers: list[Sampler]  # the request's, then what that would be after each proposal
    proposals: list[Proposal] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a proposal and all before it are accepted

    @property
    def tokens(self) -> list[int]:
        """The request's newest token, then the proposals."""
        return [self.chunk.tokens[0], *(proposal.token for proposal in self.proposals)]

    @property
    def forced(self) -> Proposal | None:
        """The next token, if the request's grammar allows no other."""
        token = self.samplers[-1].only_choice()
        return None if token is None else Proposal(token, FORCED)


class Drafter(ABC):
    """A way to propose tokens. drafters.py has three."""

    name: str
    max_drafts: int  # for a request in a step. Each draft has pages for so many.
    makes_blocks = False  # its first round makes a whole draft, and the others only hand that out

    @abstractmethod
    def propose(self, drafts: list[Draft]) -> list[Proposal | None]:
        """One more token for each draft, if it has an idea. The drafts are equally long so far."""

    @abstractmethod
    def on_finish(self, request: Request) -> None:
        """Drops what it keeps for a request that has ended."""

    @abstractmethod
    def reset(self) -> None:
        """Drops what it keeps for all requests, since a step was interrupted and none of that can be trusted."""

    def warm_up(self) -> None:  # noqa: B027
        """Warms up any back end of its own."""

    def close(self) -> None:  # noqa: B027
        """Gives back its memory and threads."""


class Speculator(Extension):
    """Lengthens decoding requests' chunks with drafts, and accepts those that the model agrees with."""

    def __init__(self, drafter: Drafter, policy: DraftLengthPolicy, vocab: int, context: int) -> None:
        self.drafter = drafter
        self.policy = policy
        self._vocab = vocab
        self._context = context
        self._is_due = False  # whether the step under way asks the drafter
        self._asked: Batch | None = None  # that step's batch, if so. The one before may still be in flight.
        self._drafts: list[Draft] = []  # of that step
        self._spent = 0.0  # the seconds that its rounds usually take
        self._timed_from = 0.0  # a step is timed from the last one's results to its own, without the drafter's rounds
        self._drafted_tokens = self._accepted_tokens = 0

    def before_step(self, engine: Engine) -> bool:
        if not engine.backend.overlaps:  # the caller's time between steps is the same with drafts and without
            self._timed_from = time.perf_counter()
        scheduler = engine.scheduler
        running = len(scheduler.running)
        spare = _max_rows(scheduler) - running
        if any(len(request.tokens) - request.computed > 1 for request in scheduler.running):
            self._is_due = running > 1 and spare > 0 and self.policy.is_due_beside_prefill()
        else:
            self._is_due = running > 0 and spare > 0 and self.policy.is_due(running)
        scheduler.drafts = self.drafter.max_drafts if self._is_due else 0
        return self._is_due

    def before_launch(self, engine: Engine, batch: Batch) -> None:
        may_force = not engine.backend.overlaps and any(x.sampler and x.sampler.constraint for x in batch.requests)
        if (self._is_due or may_force) and (spare := self._spare_rows(engine.scheduler, batch)) > 0:
            self._drafts = self._start_drafts(engine.scheduler, batch, only_forced=not self._is_due)
            self._add_drafts(batch, spare)
        self._asked = batch if self._is_due else None

    def after_results(self, engine: Engine, batch: Batch, results: list[ChunkResult]) -> None:
        accepted = sum(self._verify(engine, draft, results[draft.request.batch_index]) for draft in self._drafts)
        rows, seconds = len(batch), self._lap()
        if batch and _only_decodes(batch):
            if batch is self._asked:
                self.policy.credit.book_drafted(rows, batch.num_tokens - rows, accepted, seconds, self._spent)
            elif not self._is_due:  # or its time would lack the next step's launch
                self.policy.credit.book_plain(batch.num_tokens, seconds)
        for draft in self._drafts:
            # Even the first proposal that was not verified can be held against the token that came.
            outcomes = zip(draft.proposals, draft.request.tokens[draft.chunk.start + 1 :], strict=False)
            self.policy.score([(proposal.confidence, proposal.token == token) for proposal, token in outcomes])
        self._drafts = []

    def on_finish(self, request: Request) -> None:
        self.drafter.on_finish(request)

    def reset(self) -> None:
        self._drafts = []
        self.drafter.reset()

    def add_stats(self, stats: EngineStats) -> None:
        stats.drafted_tokens = self._drafted_tokens
        stats.accepted_tokens = self._accepted_tokens

    def warm_up(self) -> None:
        self.drafter.warm_up()

    def close(self) -> None:
        self.drafter.close()

    def _lap(self) -> float:
        """The seconds since it was last called."""
        started, self._timed_from = self._timed_from, time.perf_counter()
        return self._timed_from - started

    def _spare_rows(self, scheduler: Scheduler, batch: Batch) -> int:
        """How many draft tokens a batch has room for."""
        outputs = _max_rows(scheduler) - sum(max(chunk.num_outputs, 1) for chunk in batch.chunks)
        if _only_decodes(batch):
            return outputs
        rows = batch.num_tokens
        left_free = max(int(rows * DRAFT_SHARE / (1 - DRAFT_SHARE)), self.drafter.max_drafts)
        return min(outputs, left_free, -rows % scheduler.step_tokens)

    def _start_drafts(self, scheduler: Scheduler, batch: Batch, only_forced: bool = False) -> list[Draft]:
        """An empty draft, with pages reserved, for each request that can have one."""
        drafts, most = [], self.drafter.max_drafts
        for request, chunk in batch:
            if len(chunk.tokens) > 1 or not chunk.samplers:  # a prefill, or a request that samples by itself
                continue
            if only_forced and chunk.samplers[0].only_choice() is None:
                continue
            if chunk.start < request.prompt_tokens or chunk.end + most > self._context:
                continue
            if chunk.page_copies:  # a drafter runs before them, and one may be what fills the request's state slot
                continue
            if request.hooks and request.hooks.watchers:  # they are shown only tokens that are certain
                continue
            length = min(_reserve(scheduler, request, most), request.max_length - chunk.end - 1)
            if length > 0:
                drafts.append(Draft(request, chunk, length, list(chunk.samplers)))
        return drafts

    def _add_drafts(self, batch: Batch, spare: int) -> None:
        """Asks the drafter, round by round while that pays, and puts the likeliest tokens in their chunks."""
        policy, rows, only_decodes = self.policy, len(batch), _only_decodes(batch)
        growing, seconds, before = self._drafts if self._is_due else [], 0.0, self._lap()
        while growing:
            asked, is_first = growing, not growing[0].proposals
            proposals = zip(asked, self.drafter.propose(asked), strict=True)
            growing = [draft for draft, own in proposals if own and self._extend(draft, draft.forced or own)]
            if is_first or not self.drafter.makes_blocks:
                seconds += policy.time_round(len(asked), self._lap(), is_first)
            if self.drafter.makes_blocks:
                continue
            chances = [chance for draft in self._drafts for chance in draft.chances]
            if not only_decodes:
                growing = [x for x in growing if x.chances[-1] >= MIN_CHANCE_BESIDE_PREFILL and len(chances) < spare]
            elif growing and not policy.is_worth_more(rows, spare, chances, [x.chances for x in growing], seconds):
                break
        self._timed_from -= before
        self._spent = seconds
        for draft in self._drafts:  # what a grammar forces needs no drafter
            while len(draft.proposals) < min(draft.max_length, spare) and (forced := draft.forced):
                if not self._extend(draft, forced):
                    break
        if not any(own := [draft.chances for draft in self._drafts]):
            return
        counts = policy.choose(rows, spare, own, seconds) if only_decodes else policy.choose_beside_prefill(spare, own)
        for draft, count in zip(self._drafts, counts, strict=True):
            self._lengthen(draft, count)

    def _lengthen(self, draft: Draft, count: int) -> None:
        """Puts a draft's first tokens in its chunk."""
        chunk = draft.chunk
        chunk.tokens = draft.tokens[: 1 + count]
        chunk.samplers = draft.samplers[: 1 + count]
        chunk.num_outputs = 1 + count
        chunk.num_drafts = count
        attach_media(draft.request.media, chunk)
        draft.request.drafted_tokens += count
        self._drafted_tokens += count

    def _extend(self, draft: Draft, proposal: Proposal) -> bool:
        """Adds a proposal if the model could go on from it, and says whether there is room for another."""
        if not 0 <= proposal.token < self._vocab or proposal.token in draft.request.end_ids:
            return False
        sampler = draft.samplers[-1].after(proposal.token)
        if sampler is None:
            return False
        draft.proposals.append(proposal)
        draft.samplers.append(sampler)
        so_far = draft.chances[-1] if draft.chances else 1.0
        draft.chances.append(so_far * self.policy.chance(proposal.confidence))
        return len(draft.proposals) < draft.max_length

    def _verify(self, engine: Engine, draft: Draft, result: ChunkResult) -> int:
        """Accepts further samples while the draft token before is the one that the model chose, and says how many."""
        request, accepted = draft.request, 0
        for draft_token, sample in zip(draft.chunk.tokens[1:], result.samples[1:], strict=True):
            if request.finish_reason or request.tokens[-1] != draft_token:
                break
            accepted += 1
            request.accepted_tokens += 1
            self._accepted_tokens += 1
            request.computed += 1
            engine.scheduler.prefix_cache.publish(request, request.computed)
            engine.accept(request, ChunkResult([sample]), request.computed)
        return accepted


def _reserve(scheduler: Scheduler, request: Request, count: int) -> int:
    """Reserves pages for `count` draft tokens, and says how many may be used: none past a snapshot."""
    if not scheduler.reserve(request, count):
        return 0
    start = request.computed
    if scheduler.prefix_cache.takes_snapshots:
        return min(snapshot_positions.between(request, start, start + count), default=start + count) - start
    return count


def _max_rows(scheduler: Scheduler) -> int:
    return min(scheduler.step_tokens, scheduler.step_outputs, MAX_DRAFT_ROWS)


def _only_decodes(batch: Batch) -> bool:
    return all(len(chunk.samplers) == len(chunk.tokens) for chunk in batch.chunks)
