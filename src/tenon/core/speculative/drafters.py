"""Three ways to draft: suffix decoding from earlier text, the model's own MTP module, or a draft model."""

import copy
import math

from tenon.core.backend import Backend, DraftQueue
from tenon.core.chunk import NO_TOKEN, Chunk, ChunkResult, unpack_logprob
from tenon.core.ir.graph import MAIN_PASS, MAX_DRAFT_ROWS, DraftModule, DraftRun, Model
from tenon.core.multimodal.inputs import attach_media
from tenon.core.request import Request
from tenon.core.scheduler import Scheduler
from tenon.core.speculative.speculator import Draft, Drafter, Proposal
from tenon.util.suffixes import EarlierReplies, SuffixSearch


class NgramDrafter(Drafter):
    """Suffix decoding: finds where the text ended as it does now, and proposes that it goes on as it did there.

    It looks in the request's own tokens, and if it `remembers`, in earlier replies with the same salt.
    """

    name = "ngram"

    def __init__(self, max_drafts: int, remembers: bool = True) -> None:
        self.max_drafts = max_drafts
        self._remembers = remembers
        self._earlier = EarlierReplies()
        self._searches: dict[Request, SuffixSearch] = {}

    def propose(self, drafts: list[Draft]) -> list[Proposal | None]:
        return [self._propose(draft, draft.request) for draft in drafts]

    def _propose(self, draft: Draft, request: Request) -> Proposal | None:
        if (search := self._searches.get(request)) is None:
            search = self._searches[request] = SuffixSearch(self._earlier.of(request.salt), self.max_drafts)
        if not draft.proposals:
            search.extend(request.tokens[search.tokens :])
        guess = search.guess(draft.tokens[1:])
        return guess and Proposal(*guess)

    def on_finish(self, request: Request) -> None:
        self._searches.pop(request, None)
        if self._remembers and len(request.tokens) > request.prompt_tokens:
            self._earlier.add(request.salt, request.tokens, request.prompt_tokens)

    def reset(self) -> None:
        self._searches = {}


class ModuleDrafter(Drafter):
    """Runs the passes of the model's draft module, on the request's own pages, which every step keeps up to date."""

    def __init__(self, model: Model, module: DraftModule, backend: Backend) -> None:
        self.name = module.name
        self.max_drafts = model.max_drafts
        self.makes_blocks = module.runs([0])[-1].outputs > 1
        self._module = module
        self._backend = backend
        self._vocab = model.vocab
        self._blocks: dict[Draft, list[Proposal | None]] = {}  # this step's drafts, if it `makes_blocks`

    def propose(self, drafts: list[Draft]) -> list[Proposal | None]:
        if not drafts[0].proposals:
            self._blocks = {}
        if drafts[0] in self._blocks:
            return [self._blocks[draft][len(draft.proposals)] for draft in drafts]
        together = max(min(self._backend.step_outputs, MAX_DRAFT_ROWS) // (1 + self.max_drafts), 1)
        proposals = []
        for first in range(0, len(drafts), together):
            proposals += self._propose(drafts[first : first + together])
        return proposals

    def _propose(self, drafts: list[Draft]) -> list[Proposal | None]:
        runs = [self._module.runs(draft.tokens) for draft in drafts]  # through the same passes for every draft
        for index, run in enumerate(runs[0]):
            chunks = [_chunk(draft, draft.request, own[index]) for draft, own in zip(drafts, runs, strict=True)]
            if index == len(runs[0]) - 1:  # only the last pass samples
                for draft, chunk in zip(drafts, chunks, strict=True):
                    _add_sampler(chunk, draft, self._vocab, run.outputs)
            results = self._backend.launch(chunks, run.pass_name)()
        if run.outputs > 1:
            for draft, result in zip(drafts, results, strict=True):
                self._blocks[draft] = [_proposal_of(ChunkResult([sample])) for sample in result.samples]
        return [self._proposal(chunk, result) for chunk, result in zip(chunks, results, strict=True)]

    def queue(self, draft: Draft, queue: DraftQueue) -> None:
        """Queues all of a draft's passes. Its proposals only name their tokens."""
        while len(draft.proposals) < draft.max_length:
            for run in (runs := self._module.runs(draft.tokens)):
                chunk = _chunk(draft, draft.request, run)
                if run is runs[-1]:
                    _add_sampler(chunk, draft, self._vocab, run.outputs)
                draft.proposals += [Proposal(token, 0) for token in queue.launch(chunk, run.pass_name)]

    def _proposal(self, chunk: Chunk, result: ChunkResult) -> Proposal | None:
        proposal = _proposal_of(result)
        if proposal and (state := self._module.confidence):
            row = self._backend.read_conv_state(state, chunk.state_slot, chunk.end - 1)
            return Proposal(proposal.token, float(row[0]))
        return proposal

    def on_finish(self, request: Request) -> None:
        """Does nothing: all that it keeps is in the request's pages."""

    def reset(self) -> None:
        """Does nothing: all that it keeps is in the requests' pages."""


class ModelDrafter(Drafter):
    """Runs a smaller model. Each request has a shadow in it, with a scheduler, pages and a prefix cache of its own.

    A shadow is told only of tokens that are certain, and only when a draft is wanted, so an idle drafter costs nothing.
    """

    def __init__(self, name: str, model: Model, backend: Backend, pages: int, context: int, prefix_cache: bool) -> None:
        self.name = name
        self.max_drafts = model.max_drafts
        self.scheduler = Scheduler(backend, pages, prefix_cache)
        self._backend = backend
        self._vocab = model.vocab
        self._context = context
        self._shadows: dict[Request, Request] = {}

    def propose(self, drafts: list[Draft]) -> list[Proposal | None]:
        results = self._continue(drafts) if drafts[0].proposals else self._catch_up(drafts)
        return [_proposal_of(results[draft]) if draft in results else None for draft in drafts]

    def _catch_up(self, drafts: list[Draft]) -> dict[Draft, ChunkResult]:
        """Runs one step on what the shadows have missed. A long prompt takes several before it has a first draft."""
        for shadow in self._shadows.values():
            shadow.sampler = None  # which keeps it out of the step
        draft_of: dict[Request, Draft] = {}
        for draft in drafts:
            if updated := self._updated_shadow(draft.request):
                updated.sampler = draft.samplers[0].for_drafter(self._vocab)
                draft_of[updated] = draft
        batch = self.scheduler.schedule()
        results = self._backend.launch(batch.chunks)() if batch else []
        for shadow, chunk in batch:
            self.scheduler.prefix_cache.publish(shadow, chunk.end)
        return {draft_of[shadow]: result for shadow, result in zip(batch.requests, results, strict=True)}

    def _updated_shadow(self, request: Request) -> Request | None:
        """The request's shadow with all its tokens, or None if the draft model cannot read them."""
        shadow = self._shadows.get(request)
        new_tokens = request.tokens[len(shadow.tokens) :] if shadow else request.tokens
        if len(request.tokens) + self.max_drafts > self._context or max(new_tokens) >= self._vocab:
            return None
        if shadow is None:
            shadow = self._shadows[request] = Request([], 0, salt=request.salt, last_message=request.last_message)
            shadow.prompt_tokens = request.prompt_tokens
            self.scheduler.add(shadow)
        shadow.tokens += new_tokens
        return shadow

    def _continue(self, drafts: list[Draft]) -> dict[Draft, ChunkResult]:
        """Runs one step on each draft's last proposal."""
        chunks = {}
        for draft in drafts:
            shadow, count = self._shadows[draft.request], len(draft.proposals)
            if draft.tokens[-1] < self._vocab and self.scheduler.reserve(shadow, count):
                chunks[draft] = _chunk(draft, shadow, DraftRun(MAIN_PASS, draft.tokens[-1:], offset=count))
                _add_sampler(chunks[draft], draft, self._vocab)
        if not chunks:
            return {}
        return dict(zip(chunks, self._backend.launch(list(chunks.values()))(), strict=True))

    def on_finish(self, request: Request) -> None:
        if shadow := self._shadows.pop(request, None):
            self.scheduler.remove(shadow)

    def reset(self) -> None:
        self._shadows = {}
        self.scheduler.restart([])

    def warm_up(self) -> None:
        self._backend.warm_up()

    def close(self) -> None:
        self._backend.close()


def _chunk(draft: Draft, owner: Request, run: DraftRun) -> Chunk:
    """A run on the pages of `owner`. The request's newest token is the last that is certain."""
    chunk = owner.tables.chunk(run.tokens, draft.chunk.start + run.offset, num_outputs=0)
    chunk.num_drafts = max(chunk.end - draft.chunk.end, 0)
    attach_media([item for item in owner.media if item.stop <= chunk.start], chunk)
    if run.bidirectional:
        chunk.bidirectional = [range(chunk.start, chunk.end)]
    return chunk


def _add_sampler(chunk: Chunk, draft: Draft, vocab: int, outputs: int = 1) -> None:
    """Samples with the noise that the model will use there, so a drafter that is nearly right draws the same token."""
    chunk.num_outputs = outputs
    first = later = draft.samplers[-1].for_drafter(vocab)
    if first.allowed is not None:
        later = copy.copy(first)
        later.allowed = None  # what a grammar allows there depends on tokens that are not chosen yet
    chunk.samplers = [first] + [later] * (outputs - 1)
    chunk.noise_offset = draft.chunk.end + len(draft.proposals) - (chunk.end - outputs)


def _proposal_of(result: ChunkResult) -> Proposal | None:
    if not result.samples:
        return None
    token, logprob = result.samples[0]
    return Proposal(token, math.exp(unpack_logprob(logprob).logprob)) if logprob and token != NO_TOKEN else None
