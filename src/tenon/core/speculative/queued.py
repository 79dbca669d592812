"""Drafts for a lone request that never wait for the host.

Its next draft is queued right behind each step, before anyone knows how many draft tokens that step accepts. While the
device drafts, the host reads the step's tokens and queues the next step, whose draft tokens are still pending. So the
device is never idle. The price is that a draft's length is chosen before its tokens' confidences are known.
"""

from itertools import accumulate

from tenon.core.backend import DraftQueue
from tenon.core.batch import Batch
from tenon.core.chunk import Chunk, ChunkResult
from tenon.core.engine import Engine
from tenon.core.request import Request
from tenon.core.speculative.draft_length import AcceptanceRate, DraftLengthPolicy
from tenon.core.speculative.drafters import ModuleDrafter
from tenon.core.speculative.speculator import Draft, Speculator
from tenon.core.speculative.timings import DraftCredit


class QueuedLengthPolicy:
    """Chooses the length of a queued draft for the most tokens a second."""

    def __init__(self) -> None:
        self._credit = DraftCredit(overlaps=True)  # a step's time includes its wait for its draft
        self._acceptance = AcceptanceRate(0.7)

    def length(self, most: int) -> int:
        """How many tokens to draft, if any."""
        if not self._credit.is_due(rows=1):
            return 0
        seconds = self._credit.timings.estimate(self._credit.step)[2:] or [1.0]
        tokens = accumulate(self._acceptance.value**count for count in range(1, 1 + most))
        return max(((1 + x) / y, count) for count, (x, y) in enumerate(zip(tokens, seconds, strict=False), 1))[1]

    def learn(self, drafted: int, accepted: int, seconds: float) -> None:
        if drafted:
            self._credit.book_drafted(1, drafted, accepted, seconds, spent=0)
        else:
            self._credit.book_plain(1, seconds)
        for index in range(min(accepted + 1, drafted)):
            self._acceptance.add(index < accepted)


class QueuingSpeculator(Speculator):
    """Queues a lone request's drafts, unless its sampler must see them. Others it drafts for as any `Speculator`."""

    drafter: ModuleDrafter

    def __init__(
        self, drafter: ModuleDrafter, policy: DraftLengthPolicy, vocab: int, context: int, queue: DraftQueue
    ) -> None:
        super().__init__(drafter, policy, vocab, context)
        self.lengths = QueuedLengthPolicy()
        self._queue = queue
        self._queued: Draft | None = None  # behind the last step
        self._lone: Batch | None = None  # the step under way, if it is a lone request's

    def is_lone(self, requests: list[Request]) -> bool:
        if len(requests) != 1 or not (sampler := (request := requests[0]).sampler):
            return False
        is_watched = request.hooks and request.hooks.watchers
        return not (sampler.must_observe or sampler.needs_last_token or request.media or is_watched)

    def before_step(self, engine: Engine) -> bool:
        if self.is_lone(engine.scheduler.running):
            self._is_due, engine.scheduler.drafts = False, 0
        else:
            super().before_step(engine)
        return self._is_due or self._queued is not None

    def before_launch(self, engine: Engine, batch: Batch) -> None:
        queued, self._queued = self._queued, None
        self._lone = batch if self.is_lone(batch.requests) and not self._is_due else None
        if not self._lone:
            return super().before_launch(engine, batch)
        if queued and queued.request is batch.requests[0]:
            self._drafts = self._start_drafts(engine.scheduler, batch)
            for draft in self._drafts:
                draft.proposals = queued.proposals[: min(draft.max_length, queued.max_length)]
                draft.samplers *= 1 + len(draft.proposals)
                self._lengthen(draft, len(draft.proposals))

    def after_launch(self, engine: Engine) -> None:
        """Drafts as if the step will accept every draft token. The queue moves the draft back by those it rejects."""
        if not self._lone or not self._lone.chunks[0].samplers:
            return
        [(request, chunk)], most = self._lone, self.drafter.max_drafts
        room = min(request.max_length - chunk.committed_end - 2, most)
        if room <= 0 or chunk.end + 1 + most > self._context or not (length := self.lengths.length(room)):
            return
        if engine.scheduler.reserve(request, chunk.num_drafts + 1 + most):
            newest = request.tables.chunk([self._queue.start(chunk.num_drafts)], chunk.end, 1)
            self._queued = Draft(request, newest, length, [chunk.samplers[0]])
            self.drafter.queue(self._queued, self._queue)

    def after_results(self, engine: Engine, batch: Batch, results: list[ChunkResult]) -> None:
        if not self._lone:
            return super().after_results(engine, batch, results)
        accepted = 0
        for draft in self._drafts:
            draft.chunk.tokens[1:] = self._queue.read(draft.chunk.tokens[1:])
            accepted = self._verify(engine, draft, results[0])
        self._drafts = []
        seconds = self._lap()  # a plain step's is not its usual time if a draft has been queued meanwhile
        if len(batch) == 1 and _decodes(chunk := batch.chunks[0]) and (chunk.num_drafts or not self._queued):
            self.lengths.learn(chunk.num_drafts, accepted, seconds)

    def reset(self) -> None:
        super().reset()
        self._queued = self._lone = None


def _decodes(chunk: Chunk) -> bool:
    return len(chunk.samplers) == len(chunk.tokens)
