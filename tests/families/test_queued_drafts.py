"""The engine's side of queued drafts, on the CPU with a plain twin of the GPU's queue."""

import dataclasses
import itertools

import pytest
import tiny
import torch_drafters as drafters
from internals import speculator_of
from scripted_drafts import always_draft
from test_separate_drafters import published

import tenon
from tenon.backends.cpu.backend import CpuBackend
from tenon.core.backend import DraftQueue
from tenon.core.sampling import Sampler

OPTIONS = {"temperature": 4, "top_k": 0, "top_p": 1, "seed": 1, "ignore_eos": True, "logprobs": 1}


class PlainQueue(DraftQueue):
    """Runs each pass at once."""

    def __init__(self, backend):
        self._launch, backend.launch = backend.launch, self._step
        self._tokens = []  # all that it has named

    def _step(self, chunks, pass_name):
        chunks = [dataclasses.replace(chunk, tokens=self.read(chunk.tokens)) for chunk in chunks]
        if pass_name == "main" and chunks[0].num_drafts and len(set(chunks[0].samplers)) == 1:
            chunks[0].samplers = [
                *itertools.accumulate(chunks[0].tokens[1:], Sampler.after, initial=chunks[0].samplers[0])
            ]
        results = self._launch(chunks, pass_name)()
        self._inputs, self._samples = chunks[0].tokens, [token for token, _ in results[0].samples]
        return lambda: results

    def _name(self, token):
        self._tokens.append(token)
        return -len(self._tokens)

    def start(self, verified):
        accepted = next((i for i in range(verified) if self._samples[i] != self._inputs[1 + i]), verified)
        self._rejected = verified - accepted
        return self._name(self._samples[accepted])

    def launch(self, chunk, pass_name):
        self._step([dataclasses.replace(chunk, start=chunk.start - self._rejected)], pass_name)
        return [self._name(token) for token in self._samples]

    def read(self, pending):
        return [self._tokens[~token] if token < 0 else token for token in pending]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [drafters.DSpark, drafters.Eagle3])
def test_replies_keep_their_bits_as_requests_come_and_go_and_fill_the_context(kind, tmp_path, monkeypatch):
    def replies(llm):
        stream = llm.stream(tiny.ids(20), max_tokens=76, presence_penalty=1, **OPTIONS)
        pieces = list(itertools.islice(stream, 4))
        beside = llm.generate(tiny.ids(9, seed=1), 4, **OPTIONS)
        lone = [*pieces, *stream][-1].completion
        return [lone, beside, llm.generate(tiny.ids(5), 12, min_tokens=12, **OPTIONS)]

    arguments = published(kind, tmp_path)[1] | {"device": "cpu", "context": 96, "draft_quant": None}
    with tenon.LLM(**arguments | {"draft": None}) as llm:
        expected = replies(llm)
    allocate = CpuBackend.allocate

    def with_a_queue(backend, *sizes):
        allocate(backend, *sizes)
        backend.draft_queue = PlainQueue(backend)

    monkeypatch.setattr(CpuBackend, "allocate", with_a_queue)
    with tenon.LLM(**arguments) as llm:
        always_draft(llm._runtime.engine)
        lengths = itertools.cycle([9, 9, 1, 0, 2, 9, 0, 0, 3])
        speculator_of(llm._runtime.engine).lengths.length = lambda most: min(next(lengths), most)
        got = replies(llm)
        assert len(llm._runtime.engine.backend.draft_queue._tokens) > 30
    assert [reply.logprobs for reply in got] == [reply.logprobs for reply in expected]
    assert 5 < got[0].accepted_tokens < got[0].drafted_tokens and got[2].drafted_tokens
