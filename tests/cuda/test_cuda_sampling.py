"""The sampling kernels choose the reference's tokens from the same logits."""

import contextlib
import copy
import itertools
from unittest import mock

import numpy as np
import pytest
import tiny
from internals import prepared
from platforms import cases, everywhere, open_device, open_llm

from tenon.backends.cuda.runtime import sampling_data
from tenon.backends.cuda.runtime.batch import SAMPLING_PARAMS
from tenon.backends.cuda.runtime.sampler import DeviceSampler
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.reference import sample
from tenon.core.chunk import NO_TOKEN, Chunk, unpack_logprob
from tenon.core.sampling import Sampler, Sampling
from tenon.util.maths import round_up

SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"top_k": 1},
    {"top_k": 300, "temperature": 3},
    {"top_p": 0.5, "logprobs": 20},
    {"top_p": 0.0},
    {"min_p": 0.2, "logprobs": 0},
    {"temperature": 1e-4, "logprobs": 3},
    {"repetition_penalty": 1.7, "logit_bias": {3: 4.0, 5: -np.inf}, "top_k": 5},
]


@contextlib.contextmanager
def sampling(platform, logits):
    """A function that samples from these logits as a step does. With `pending`, that is an overlapped step."""
    rows, vocab = logits.shape
    with contextlib.closing(open_device(platform)) as device:
        sampler = DeviceSampler(device, vocab, rows)
        device.upload(sampler.logits, np.pad(logits, ((0, 0), (0, padded(vocab) - vocab)), constant_values=np.nan))
        address, chosen = device.allocate(rows * SAMPLING_PARAMS.size), np.empty(rows, np.int32)
        graph = device.capture(sampler.launches(rows, address), pdl=True)

        def step(samplers, pending=None):
            chunks = [Chunk([~row if pending else 0], 6 + row, [], 1, [one]) for row, one in enumerate(samplers)]
            device.upload(address, np.frombuffer(sampler.prepare(chunks, 1, list(range(rows))), np.uint8))
            graph.replay()
            for one, token in zip(samplers, pending, strict=True) if pending else ():
                one.observe(token)
                one.update_mask()
            sampler.launch_deferred(1)
            device.download(chosen, sampler.sampled_tokens)
            results = sampler.results(1)
            assert chosen.tolist() == [token for token, _ in results]
            return results

        yield step


def choose(platform, logits, samplers):
    with sampling(platform, logits) as step:
        return step(samplers)


def assert_as_reference(platform, logits, samplers):
    for row, (token, report) in enumerate(choose(platform, logits, samplers)):
        expected_token, expected = sample(logits[row], samplers[row], 7 + row)
        assert token == expected_token, samplers[row].settings
        assert (report is None) == (expected is None)
        if report:
            report, expected = unpack_logprob(report), unpack_logprob(expected)
            assert report.logprob == pytest.approx(expected.logprob, abs=1e-4)
            assert [token for token, _ in report.top] == [token for token, _ in expected.top]
            assert [value for _, value in report.top] == pytest.approx([value for _, value in expected.top], abs=1e-4)


@pytest.mark.parametrize(("platform", "vocab"), cases(323, 5003, 151936, quick=[323]))
def test_every_setting(platform, vocab):
    random = np.random.default_rng(vocab)
    settings = SETTINGS * (24 if platform == "gpu" else 12 if vocab < 1000 else 3 if vocab < 10000 else 1)
    logits = (random.normal(size=(len(settings), vocab)) * random.choice([0.1, 1, 4], (len(settings), 1))).astype("f4")
    logits[::3] = np.round(logits[::3] * 4) / 4  # ties, which a threshold must keep together
    samplers = [
        Sampler(Sampling(seed=int(random.integers(1 << 62)) * 4, **one), np.argsort(-row)[:50:2].tolist(), vocab)
        for one, row in zip(settings, logits, strict=True)
    ]
    for index, sampler in enumerate(samplers):
        if index % 7 < 2:
            allowed = random.random(-(-vocab // 32) * 32) < (0.5, 0.01)[index % 7]
            allowed[vocab - 1] = True
            sampler.allowed = np.packbits(allowed, bitorder="little").view(np.uint32)
    assert_as_reference(platform, logits, samplers)


@everywhere
def test_overlapped_steps_follow_their_replies(platform, monkeypatch):
    """Tables and masks change and fill their memory, while some outputs are deferred and some are not."""
    monkeypatch.setattr("tenon.core.sampling.MAX_RECENT", 2)
    monkeypatch.setattr(sampling_data, "TABLE_BYTES", 64)
    monkeypatch.setattr(sampling_data, "MASK_BYTES", 2000)
    monkeypatch.setattr("tenon.backends.cuda.runtime.sampler.STEP_BYTES", 64)
    monkeypatch.setattr("tenon.backends.cuda.runtime.sampler.ENOUGH_BLOCKS", 10)  # so that each takes several spans
    random = np.random.default_rng(0)
    logits = random.normal(size=(5, 5003)).astype(np.float32)
    bias = {token: random.normal() for token in random.permutation(5003)[:3000].tolist()}
    best = np.argsort(-logits).tolist()
    samplers = [
        Sampler(Sampling(temperature=0, presence_penalty=2, logit_bias=bias), [], 5003),
        Sampler(Sampling(top_k=3), [], 5003, Rising(5003)),
        Sampler(Sampling(top_k=9, repetition_penalty=1.2, frequency_penalty=0.3), best[2][1:1022:2], 5003),
        Sampler(Sampling(top_k=9, logit_bias=bias), [], 5003),
        Sampler(Sampling(temperature=0), [], 5003, end_ids=best[4][:600], min_tokens=5),
    ]
    samplers[2].allowed = np.full(157, 0x7777_7777, np.uint32)
    with sampling(platform, logits) as step:
        tokens = [token for token, _ in step(samplers)]
        for _ in range(20):
            tokens = [token for token, _ in step(samplers, pending=tokens)]
            assert tokens == [sample(logits[row], one, 7 + row)[0] for row, one in enumerate(samplers)]
    assert tokens[4] == best[4][0]


@everywhere
def test_more_candidates_than_shared_memory_holds(platform):
    logits = np.random.default_rng(0).normal(0, 0.3, (8, 5003)).astype(np.float32)
    logits[4:] /= 1000  # nearly all in one bin of the histogram
    settings = [{"top_p": 0.3}, {"top_k": 2000}, {"top_k": 4500, "top_p": 0.2}, {"top_p": 0.9}] * 2
    assert_as_reference(
        platform, logits, [Sampler(Sampling(seed=i, **one), [], 5003) for i, one in enumerate(settings)]
    )


@everywhere
def test_logits_that_are_not_finite_choose_nothing(platform):
    logits = np.zeros((4, 323), np.float32)
    logits[[0, 1, 2], [5, 322, 100]] = np.nan, np.inf, -np.inf
    samplers = [Sampler(Sampling(temperature=row % 3, top_k=5, logprobs=2), [], 323) for row in range(4)]
    assert [token for token, _ in choose(platform, logits, samplers)] == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 0]


@pytest.mark.parametrize(("platform", "name"), cases("llama", quick=()))
def test_overlapping_changes_no_reply(platform, name, tmp_path):
    """Penalties and grammars leave the steps overlapped, and give the replies of steps that wait for each token."""
    tiny.make(name).save_pretrained(tmp_path)
    kinds = [{}, {"presence_penalty": 3, "logprobs": 2}, {"logit_bias": {3: 2}}, {"repetition_penalty": 2}, {}]
    with open_llm(platform, tmp_path, deterministic=True, prefix_cache=False) as llm:
        runtime = llm._runtime

        def replies():
            options = {"max_tokens": 10, "temperature": 1, "ignore_eos": True}
            handles = [prepared(llm, tiny.ids(3), seed=seed, **options, **one) for seed, one in enumerate(kinds)]
            settings = handles[-1]._request.sampler.settings
            handles[-1]._request.sampler = Sampler(settings, [], vocab, Rising(vocab))
            return [(reply.token_ids, reply.logprobs) for reply in runtime.complete(handles)]

        vocab, backend = runtime.loaded.model.vocab, runtime.engine.backend
        with mock.patch.object(backend, "launch", wraps=backend.launch) as launch:
            overlapped = replies()
        assert all(chunk.tokens[0] < 0 for call in launch.call_args_list[1:] for chunk in call.args[0])
        backend.overlaps = False
        assert replies() == overlapped
        assert all(0 < later - earlier <= 4 for earlier, later in itertools.pairwise(overlapped[-1][0]))


class Rising:
    """A constraint that allows the four tokens after the last."""

    def __init__(self, vocab):
        self.vocab, self.last = vocab, 0

    def consume(self, token):
        self.last = token

    def copy(self):
        return copy.copy(self)

    def mask(self):
        ahead = np.arange(round_up(self.vocab, 32)) - self.last
        return np.packbits((ahead > 0) & (ahead <= 4), bitorder="little").view(np.uint32)
