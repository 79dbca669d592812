"""An engine on a simulated clock: its host and its device take the time that a `Machine` says."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

from fakes import Fake

from tenon.core.chunk import ChunkResult
from tenon.core.engine import Engine
from tenon.core.ir.graph import MAIN_PASS
from tenon.core.request import Request
from tenon.core.sampling import Sampler, Sampling
from tenon.core.speculative import speculator
from tenon.core.speculative.draft_length import DraftLengthPolicy
from tenon.core.speculative.drafters import NgramDrafter
from tenon.core.speculative.queued import QueuingSpeculator
from tenon.core.speculative.speculator import Drafter, Proposal, Speculator

VOCAB, CONTEXT = 50_000, 1 << 16
NOISE = [0.98, 0.99, 1, 1, 1.01, 1.03] * 8 + [3]


@dataclass(frozen=True)
class Machine:
    """Its times are in milliseconds."""

    step: Callable[[int, bool], float]  # on the device, by rows and whether some are drafts
    overlaps: bool = True
    between: float = 0.08  # on the host, from one step's results until the next is scheduled
    launch: float = 0.12
    chunk: float = 0.005  # more for each in a launch
    search: float = 0.05  # for a request's suffix
    guess: float = 0.03  # for each of its draft tokens


class Clocked(Fake):
    """Gives each request the text that its seed names."""

    def __init__(self, machine):
        super().__init__(None, overlaps=machine.overlaps)
        self.machine, self.texts = machine, []
        self.now = self._idle_at = 0.0
        self._rng = random.Random(0)

    def perf_counter(self):
        return self.now / 1000

    def occupy(self, milliseconds):
        """Queues work on the device, and says when it will be done."""
        self._idle_at = max(self._idle_at, self.now) + milliseconds
        return self._idle_at

    def launch(self, chunks, pass_name=MAIN_PASS):
        self.now += self.machine.launch + self.machine.chunk * len(chunks)
        usual = self.machine.step(sum(len(x.tokens) for x in chunks), any(x.num_drafts for x in chunks))
        done = self.occupy(usual * self._rng.choice(NOISE))
        self.last = chunks[0]
        results = [
            ChunkResult([(self.texts[sampler.seed][at], None) for at, sampler in chunk.samplers_by_position()])
            for chunk in chunks
        ]

        def wait():
            self.now = max(self.now, done)
            return results

        return wait

    def launch_sampling(self):
        pass


class Suffixes(NgramDrafter):
    """Suffix decoding itself, which takes the host's time."""

    def __init__(self, backend, max_drafts):
        super().__init__(max_drafts)
        self._backend = backend

    def propose(self, drafts):
        machine = self._backend.machine
        self._backend.now += len(drafts) * (machine.guess if drafts[0].proposals else machine.search)
        return super().propose(drafts)


class Guesser(Drafter):
    """A drafter on the device, and its own draft queue, in which a token's name is the token.

    A token is `right` with that probability. It takes `each` milliseconds, and a draft's first takes `first` more, and
    `behind` more for each token since the last draft.
    """

    name = "guesser"

    def __init__(self, backend, max_drafts, right, each, first, behind=0.0):
        self.max_drafts, self.right = max_drafts, right
        self._backend, self._each, self._first, self._behind = backend, each, first, behind
        self._seen = {}
        self._rng = random.Random(1)

    def _guess(self, request, position):
        return self._backend.texts[request.sampler.seed][position] ^ (self._rng.random() >= self.right)

    def _pass(self, draft):
        self._backend.now += self._backend.machine.launch
        return self._backend.occupy(self._each + (0 if draft.proposals else self._first))

    def propose(self, drafts):
        for draft in drafts:
            self._backend.occupy(self._behind * (draft.chunk.end - self._seen.get(draft.request, 0)))
            self._seen[draft.request] = draft.chunk.end
        self._backend.now = self._pass(drafts[0])
        return [Proposal(self._guess(x.request, x.chunk.end + len(x.proposals)), 0.6) for x in drafts]

    def start(self, verified):
        chunk = self._backend.last
        text = self._backend.texts[chunk.samplers[0].seed]
        self._position = chunk.committed_end
        while self._position < chunk.end and chunk.tokens[self._position - chunk.start] == text[self._position]:
            self._position += 1
        return text[self._position]

    def queue(self, draft, queue):
        for index in range(1, 1 + draft.max_length):
            self._pass(draft)
            draft.proposals.append(Proposal(self._guess(draft.request, self._position + index), 0))

    def read(self, pending):
        return pending

    def on_finish(self, request):
        pass

    def reset(self):
        pass


class Simulation:
    """`drafter` makes one from the back end. A `Guesser`'s drafts are queued if the machine overlaps its steps."""

    def __init__(self, machine, drafter):
        self.backend = backend = Clocked(machine)
        self.drafter, policy = drafter(backend), DraftLengthPolicy(machine.overlaps)
        if isinstance(self.drafter, Guesser) and machine.overlaps:
            self.speculator = QueuingSpeculator(self.drafter, policy, VOCAB, CONTEXT, self.drafter)
        else:
            self.speculator = Speculator(self.drafter, policy, VOCAB, CONTEXT)
        self.engine = Engine(backend, CONTEXT // 8, False, [self.speculator])

    def milliseconds(self, replies):
        """From the first token to the last, of requests that run together. Each is (all its tokens, its prompt's)."""
        backend, requests = self.backend, []
        for text, prompt_tokens in replies:
            sampler = Sampler(Sampling(seed=len(backend.texts)), [], VOCAB)
            backend.texts.append(text + [0] * 64)
            requests.append(Request(text[:prompt_tokens], len(text), sampler))
            self.engine.submit(requests[-1])
        with mock.patch.object(speculator, "time", backend):
            while len(requests[0].tokens) == requests[0].prompt_tokens:
                self._advance()
            started = backend.now
            while self.engine.busy:
                self._advance()
        assert [request.tokens for request in requests] == [text for text, _ in replies]
        return backend.now - started

    def _advance(self):
        self.backend.now += self.backend.machine.between
        self.engine.advance()
