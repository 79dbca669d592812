"""A lone request's drafts, which are queued behind its steps, are those that it would get through the host."""

import itertools
from unittest import mock

import pytest
import test_cuda_engine
import tiny
from internals import prepared, speculator_of
from platforms import cases, open_llm
from scripted_drafts import always_draft
from test_cuda_sampling import Rising
from test_separate_drafters import MAIN_KINDS, published

from tenon.core.sampling import Sampler

SEPARATE = dict(zip(("dflash", "dflash2", "dense dspark", "eagle3"), MAIN_KINDS, strict=True))
OWN = "qwen3.5", "dspark", "inkling", "gemma-4"
# The drafter shares the model's noise, which at this temperature makes even a random one right most of the time.
OPTIONS = {"temperature": 4, "top_k": 0, "top_p": 1, "seed": 1, "ignore_eos": True, "logprobs": 1}


def arguments_of(name, folder):
    if name in SEPARATE:
        return published(SEPARATE[name], folder)[1] | {"draft_quant": None}
    return test_cuda_engine.drafting(name, folder)


def reply_and_drafts(llm, prompt, count):
    """A reply, and the draft tokens that were verified at each position."""
    speculator, drafts = speculator_of(llm._runtime.engine), {}
    verify = speculator._verify

    def watched(engine, draft, result):
        drafts[draft.chunk.start] = draft.chunk.tokens[1:]
        verify(engine, draft, result)

    with mock.patch.object(speculator, "_verify", watched):
        return llm.generate(prompt, count, **OPTIONS), drafts


EMULATED = pytest.param("emulator", "dflash", marks=[pytest.mark.slow, pytest.mark.exhaustive])


@pytest.mark.parametrize(("platform", "name"), [EMULATED, *cases(*SEPARATE, *OWN, quick=[])])
def test_queued_drafts_are_those_that_pass_through_the_host(platform, name, tmp_path):
    """The reply crosses pages, and a window's start does too. Batch invariance makes both take the same steps."""
    prompt, count = (tiny.ids(25), 12) if platform == "emulator" else (tiny.ids(55), 120)
    with open_llm(platform, deterministic=True, prefix_cache=False, **arguments_of(name, tmp_path)) as llm:
        engine = llm._runtime.engine
        always_draft(engine)
        with mock.patch.object(engine.backend, "launch", wraps=engine.backend.launch) as launch:
            reply, drafts = reply_and_drafts(llm, prompt, count)
        speculator_of(engine).is_lone = lambda requests: False
        expected, expected_drafts = reply_and_drafts(llm, prompt, count)
    assert {call.args[1] for call in launch.call_args_list} == {"main"}
    assert 0 < reply.accepted_tokens < reply.drafted_tokens
    assert reply.logprobs == expected.logprobs and drafts == expected_drafts


@pytest.mark.parametrize(("platform", "name"), [EMULATED, *cases("dflash", "qwen3.5", quick=[])])
def test_penalties_count_the_draft_tokens_that_the_host_has_not_seen(platform, name, tmp_path):
    """The bias leaves four tokens, so that every draft repeats some. On a card, the recent ones fill their table."""
    options = OPTIONS | {"logit_bias": dict.fromkeys(range(5, 9), 1000), "temperature": 1}
    options |= {"frequency_penalty": 1, "presence_penalty": 1, "max_tokens": 20 if platform == "emulator" else 300}
    with open_llm(platform, deterministic=True, **arguments_of(name, tmp_path)) as llm:
        always_draft(llm._runtime.engine)
        reply = llm.generate(tiny.ids(25), **options)
        speculator_of(llm._runtime.engine).lengths.length = lambda most: 0
        plain = llm.generate(tiny.ids(25), **options)
    assert reply.accepted_tokens and not plain.drafted_tokens and reply.logprobs == plain.logprobs


@pytest.mark.parametrize(("platform", "name"), cases("dflash", "dense dspark", "qwen3.5", quick=[]))
def test_lengths_may_change_and_other_requests_come_and_go(platform, name, tmp_path):
    """Without batch invariance drafts have kernels of their own. The hybrid passes a snapshot."""
    arguments, prompts = arguments_of(name, tmp_path), [tiny.ids(200), tiny.ids(9)]
    with open_llm(platform, **arguments) as llm:
        speculator, lengths = speculator_of(llm._runtime.engine), itertools.cycle([9, 9, 1, 0, 0, 2, 9, 0, 3])
        always_draft(llm._runtime.engine)
        speculator.lengths.length = lambda most: min(next(lengths), most)
        stream = llm.stream(prompts[0], max_tokens=100, **OPTIONS)
        for _ in range(20):
            next(stream)
        other = llm.generate(prompts[1], 8, **OPTIONS)
        replies = [[*stream][-1].completion, other]
    assert replies[0].accepted_tokens > 20
    test_cuda_engine.assert_follow_reference(arguments["model"], prompts, replies)


@pytest.mark.parametrize(("platform", "name"), [EMULATED, *cases("dflash", quick=[])])
def test_a_grammars_drafts_pass_through_the_host(platform, name, tmp_path):
    def reply(llm):
        request = (handle := prepared(llm, tiny.ids(5), max_tokens=12, **OPTIONS))._request
        request.sampler = Sampler(request.sampler.settings, [], tiny.VOCAB, Rising(tiny.VOCAB))
        return llm._runtime.complete([handle])[0]

    with open_llm(platform, deterministic=True, **arguments_of(name, tmp_path)) as llm:
        always_draft(llm._runtime.engine)
        drafted = reply(llm)
        speculator_of(llm._runtime.engine).policy.is_due = lambda rows: False
        plain = reply(llm)
    assert drafted.accepted_tokens and not plain.drafted_tokens and drafted.logprobs == plain.logprobs
