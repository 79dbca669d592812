"""The plain sampler against cases worked by hand, and each device's sampler against the plain one."""

import copy
import dataclasses
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tiny
from internals import choices, prepared

import tenon
from tenon.backends.reference import adjusted, gumbel_noise, sample
from tenon.core.chunk import unpack_logprob
from tenon.core.sampling import MAX_RECENT, TOKEN_BYTES, Sampler, Sampling
from tenon.util.maths import round_up

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
VOCAB, PROMPT = 5003, [7, 4000, 7, 5002, 90]


def bit_mask(tokens, vocab):
    bits = np.zeros(round_up(vocab, 32), np.uint8)
    bits[tokens] = 1
    return np.packbits(bits, bitorder="little").view(np.uint32)


def assert_drawn_from(tokens, weights):
    """Pearson's test, with a bound that a true sampler exceeds less than once in 100,000 times."""
    counts, expected = np.bincount(tokens, minlength=len(weights)), len(tokens) * np.divide(weights, np.sum(weights))
    possible = expected > 0
    assert not counts[~possible].any()
    freedom = possible.sum() - 1
    assert (
        np.sum((counts - expected)[possible] ** 2 / expected[possible]) < freedom + 2 * (freedom * 11.6) ** 0.5 + 23.2
    )


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.71}, [0, 8, 0, 6, 3]),
        ({"top_p": 0.69}, [0, 4, 0, 3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),  # of what top-k leaves, the best two have 0.82
        ({"temperature": 0.5, "top_p": 0.8}, [0, 16, 0, 9, 0]),  # and after the temperature, 0.88
        ({"min_p": 0.3}, [0, 8, 0, 6, 3]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"logit_bias": {1: -np.inf, 2: np.log(4)}}, [10, 0, 20, 30, 15]),
        ({"logit_bias": {2: 10**400}}, [0, 0, 1, 0, 0]),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, dict) else "",
)
def test_each_setting_gives_its_distribution(settings, weights):
    sampler, logits = Sampler(Sampling(seed=1, **settings), [], 5), np.log(PROBABILITIES, dtype=np.float32)
    assert_drawn_from([sample(logits, sampler, position)[0] for position in range(1000)], weights)


def test_the_statistical_test_notices_a_wrong_temperature():
    with pytest.raises(AssertionError):
        test_each_setting_gives_its_distribution({"temperature": 0.7}, PROBABILITIES)


@pytest.mark.parametrize(
    ("settings", "logits", "choice"),
    [  # token 0 is in the prompt, token 1 twice in the reply, token 2 in neither
        ({"repetition_penalty": 2}, [3.9, 3.9, 2], 2),
        ({"repetition_penalty": 2}, [4.1, 3.9, 2], 0),
        ({"repetition_penalty": 2}, [-1.1, -1.1, -2], 2),
        ({"repetition_penalty": 2, "logit_bias": {1: 0.1}}, [3.9, 3.9, 2], 1),
        ({"presence_penalty": 1}, [2.1, 3, 2], 0),
        ({"presence_penalty": 1}, [2.1, 3.2, 2], 1),
        ({"frequency_penalty": 1}, [2.1, 4, 2], 0),
        ({"frequency_penalty": 1}, [2.1, 4.2, 2], 1),
    ],
)
def test_penalties(settings, logits, choice):
    sampler = Sampler(Sampling(temperature=0, **settings), [0], 3)
    sampler.observe(1)
    sampler.observe(1)
    assert sample(np.array(logits, np.float32), sampler, 3)[0] == choice


def test_penalties_follow_a_long_reply_and_its_drafts():
    random = np.random.default_rng(0)
    logits, bias = random.normal(size=300).astype(np.float32), random.normal(size=300)
    settings = Sampling(
        repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25, logit_bias=dict(enumerate(bias))
    )
    prompt, reply = [5, 6, 7], random.integers(300, size=400).tolist()

    def expected(tokens):
        counts = np.bincount(tokens, minlength=300)
        penalty = np.where(np.isin(range(300), prompt + tokens), 1.3, 1)
        return np.where(logits > 0, logits / penalty, logits * penalty) + bias - 0.5 * (counts > 0) - 0.25 * counts

    sampler = Sampler(settings, prompt, 300)
    for length, token in enumerate(reply, 1):
        twin = sampler.after(299).after(299)
        assert adjusted(logits, twin) == pytest.approx(expected([*reply[: length - 1], 299, 299]), abs=1e-5)
        sampler.observe(token)
        assert len(sampler.recent) <= MAX_RECENT * TOKEN_BYTES  # all that is packed for each token
    assert adjusted(logits, sampler) == pytest.approx(expected(reply), abs=1e-5)


def test_a_mask_applies_before_top_k_and_beats_any_bias():
    sampler = Sampler(Sampling(top_k=2, logit_bias={1: np.inf}), [], 5)
    sampler.allowed = bit_mask([0, 2, 4], 5)
    logits = np.log(PROBABILITIES, dtype=np.float32)
    assert_drawn_from([sample(logits, sampler, position)[0] for position in range(500)], [2, 0, 0, 0, 3])


def test_noise_is_unrelated_between_neighbouring_seeds_positions_and_tokens():
    keys = [(0, 0), (0, 1), (1, 0), (1, 1), (2**32, 0), (2**32 + 1, 0), (2**63, 1)]
    noise = np.array([gumbel_noise(*key, 40001) for key in keys])
    correlations = np.corrcoef([*noise[:, 1:], noise[0, :-1]]) - np.eye(len(keys) + 1)
    assert np.abs(correlations).max() < 5 / 200  # five standard errors
    assert abs(noise.mean() - np.euler_gamma) < 0.01


@pytest.fixture(scope="module")
def llm(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    tiny.make("llama", vocab_size=VOCAB, num_hidden_layers=1).save_pretrained(folder)
    with tenon.LLM(folder, device=device) as llm:
        yield llm


SETTINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.2},
    {"temperature": 1e6},
    {"temperature": 1, "top_k": 1},
    {"temperature": 1, "top_k": 40},
    {"temperature": 2, "top_k": 3000},
    {"temperature": 1, "top_p": 0},
    {"temperature": 0.3, "top_p": 0.5},
    {"temperature": 1, "top_p": 0.95},
    {"temperature": 1, "min_p": 0.3},
    {"temperature": 0.7, "top_k": 200, "top_p": 0.6, "min_p": 0.05},
    {"temperature": 0, "repetition_penalty": 0.2},
    {"temperature": 0.5, "presence_penalty": -3, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"temperature": 1, "frequency_penalty": 0.7, "repetition_penalty": 1.1, "logit_bias": {2: 9, 40: 9.5, 700: 8}},
    {"temperature": 1, "logit_bias": {0: 8, VOCAB - 1: 8, 17: -np.inf}},
    {"temperature": 1, "top_k": 5, "logit_bias": dict.fromkeys(range(0, VOCAB, 2), -100)},
]


@pytest.mark.parametrize("allowed", [None, [VOCAB - 1], [3, 31, 32], list(range(1, VOCAB, 3))], ids=["all", 1, 3, 1668])
def test_a_device_chooses_as_the_plain_sampler_does(llm, allowed, monkeypatch):
    """All the settings share each step, so none may leak into its neighbour."""
    monkeypatch.setattr("tenon.core.sampling.MAX_RECENT", 5)
    mask = None if allowed is None else bit_mask(allowed, VOCAB)
    cases = [{"seed": 3**40 * n, "logprobs": n % 3 * 10, **settings} for n, settings in enumerate(SETTINGS)]
    handles = [prepared(llm, PROMPT, max_tokens=24, ignore_eos=True, **case) for case in cases]
    for handle in handles:
        handle._request.sampler.allowed = mask
    for case, out in zip(cases, llm._runtime.complete(handles), strict=True):
        sampler = Sampler(Sampling(**case), PROMPT, VOCAB)
        sampler.allowed = mask
        rows = llm.logits(PROMPT + out.token_ids)[len(PROMPT) - 1 : -1]
        for position, (row, token, got) in enumerate(zip(rows, out.token_ids, out.logprobs, strict=True), len(PROMPT)):
            choice, packed = sample(row, sampler, position)
            wanted = unpack_logprob(packed)
            assert token == got.token_id == choice, case
            assert got.logprob == pytest.approx(wanted.logprob, abs=2e-5)
            assert np.array(got.top) == pytest.approx(np.array(wanted.top), abs=2e-5)
            sampler.observe(token)


def test_logprobs_are_a_plain_list_whatever_reads_them_first(llm):
    one, two, three, four = (llm.generate(PROMPT, 1, 0, logprobs=2) for _ in range(4))
    [fields] = dataclasses.asdict(one)["logprobs"]
    assert list(fields) == ["token_id", "logprob", "top"] and len(fields["top"]) == 2
    assert pickle.loads(pickle.dumps(two)).logprobs == [tenon.Logprob(**fields)] == copy.copy(three).logprobs
    assert four == one and four.logprobs is four.logprobs


def test_many_choices_take_a_large_bias_once(llm):
    bias = dict.fromkeys(range(VOCAB), -1.0)
    tracemalloc.start()
    try:
        handles = choices(llm, 128, PROMPT, logit_bias=bias, min_tokens=2, presence_penalty=1, max_tokens=3)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 32 * len(handles[0]._request.sampler.bias)


def test_replies_share_a_bias_but_owners_do_not(llm):
    def biases(**options):
        handles = llm._runtime.prepare(PROMPT, None, {"logit_bias": {1: 1, 2: -3.0}} | options, n=2)
        return [handle._request.sampler.bias for handle in handles]

    first, second, later, _ = *biases(), *biases()
    assert first is second is later is not biases(cache_salt="other")[0]
    with pytest.raises(tenon.TenonError, match="logit_bias"):
        biases(logit_bias={True: 1, 2: -3.0})


def test_a_device_draws_from_the_softmax(llm):
    outs = llm.generate([PROMPT] * 800, max_tokens=1, temperature=0.4, top_k=12, seed=range(800))
    logits = llm.logits(PROMPT)[-1].astype(float)
    assert_drawn_from([out.token_ids[0] for out in outs], np.exp(logits / 0.4) * (logits >= np.sort(logits)[-12]))


def test_seeds(llm):
    def reply(seed):
        return tuple(llm.generate(PROMPT, max_tokens=8, temperature=1, seed=seed, ignore_eos=True).token_ids)

    assert reply(5) == reply(np.int64(5)) and reply(-1) == reply(2**64 - 1)
    assert len({reply(seed) for seed in (0, 1, 2**32, -1, None, None)}) == 6


def test_the_choices_of_a_seeded_request_differ_and_repeat(llm):
    def replies(count, seed):
        handles = choices(llm, count, PROMPT, max_tokens=8, temperature=1, seed=seed, ignore_eos=True)
        return [tuple(out.token_ids) for out in llm._runtime.complete(handles)]

    assert replies(4, 5) == replies(4, np.int64(5))
    assert replies(4, 5)[:1] == replies(1, 5)
    assert set(Counter(replies(4, 5) + replies(4, 6)).values()) == {1}


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_cover_the_prompt_even_when_it_is_cached(llm, max_tokens):
    prompt = tiny.ids(300, seed=max_tokens, vocab=VOCAB)
    plain = llm.generate(prompt, max_tokens=2)
    assert plain.prompt_logprobs is None and llm.generate(prompt, max_tokens=1).cached_tokens == 288
    out = llm.generate(prompt, max_tokens=max_tokens, prompt_logprobs=2, logprobs=0)
    assert out.token_ids == plain.token_ids[:max_tokens] and len(out.logprobs) == max_tokens
    logits = llm.logits(prompt)[:-1].astype(float)
    truth = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    for entry, token, row in zip(out.prompt_logprobs, prompt[1:], truth, strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token], abs=2e-5))
        assert entry.top == [(best, pytest.approx(row[best], abs=2e-5)) for best in np.argsort(-row)[:2]]
    assert llm.generate([5], max_tokens=max_tokens, prompt_logprobs=0).prompt_logprobs == []
