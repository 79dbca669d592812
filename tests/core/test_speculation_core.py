"""Drafting, verifying and accepting, on fake back ends that notice any trace of a rejected token."""

import copy
import dataclasses
import itertools
import random

import numpy as np
import pytest
from fakes import Exacting, hashed_logits
from internals import speculator_of
from scripted_drafts import Eager, script_drafts
from workloads import (
    LAYOUTS,
    VOCAB,
    Case,
    NoRepeats,
    check_pool,
    drain,
    make_engine,
    random_case,
    run_load,
    run_until_interrupted,
)

from tenon.core.chunk import Chunk
from tenon.core.ir.graph import Model
from tenon.core.request import Request
from tenon.core.sampling import Sampler, Sampling
from tenon.core.speculative.drafters import ModelDrafter, NgramDrafter
from tenon.core.speculative.speculator import Draft, Speculator
from tenon.util import suffixes

DRAFTS = 5


def mostly_right(history):
    return hashed_logits(history if sum(history) % 5 else history[1:])


def smaller_model(layout, pages, room, **limits):
    backend = Exacting(mostly_right, dataclasses.replace(layout, max_drafts=DRAFTS), **limits)
    backend.allocate(pages, room)
    return ModelDrafter("small", Model(None, [], [], VOCAB, room, max_drafts=DRAFTS), backend, pages, room, True)


def speculating(drafter, pages, room, layout=LAYOUTS["plain"], prefix_cache=True, **limits):
    speculator = Speculator(drafter, Eager(limits.get("overlaps", False)), VOCAB, room)
    engine = make_engine(pages, prefix_cache, dataclasses.replace(layout, max_drafts=DRAFTS), [speculator], **limits)
    engine.backend.context = room
    return engine


@pytest.mark.parametrize("kind", ["scripted", "model"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", LAYOUTS)
def test_random_loads_come_out_the_same_with_drafts(name, seed, kind):
    rng, layout = random.Random(f"{name} {seed}"), LAYOUTS[name]
    room = rng.choice([96, 200, 300])
    limits = {"step_tokens": rng.choice([17, 258]), "step_outputs": rng.choice([8, 64])}
    own_layout = rng.choice(list(LAYOUTS.values()))
    own_pages = int(own_layout.sequence_pages(room) * rng.choice([1, 3]))
    drafter = smaller_model(own_layout, own_pages, room, **limits) if kind == "model" else NgramDrafter(DRAFTS)
    pages = int(layout.sequence_pages(room) * rng.choice([1, 1.2, 2, 6]))
    engine = speculating(drafter, pages, room, layout, seed > 0, overlaps=seed % 2, **limits)
    stems, cases = [rng.choices(range(VOCAB), k=room) for _ in range(2)], []
    for _ in range(12):
        cases.append(random_case(rng, room, stems))
        stems.append(cases[-1].expected)
    if kind == "scripted":
        script_drafts(engine, stems, VOCAB)
    turns = iter(lambda: rng.random() < 0.8, None)  # plain steps in between, which may overlap
    speculator_of(engine).policy.is_due = lambda *_: next(turns)
    run_load(engine, rng, cases[::-1])
    engine.submit(Case([1, 2], 80).request)  # even a load that is nearly all prefill ends with some drafts
    drain(engine)
    figures = engine.stats()
    assert 0 < figures.accepted_tokens < figures.drafted_tokens
    if kind == "model":
        drafter.scheduler.pool.check([])
    else:
        assert not drafter._searches


@pytest.mark.parametrize("settings", [Sampling(seed=3), Sampling(seed=4, top_k=3, frequency_penalty=0.5)])
def test_a_drafter_that_equals_the_model_is_always_right_because_it_shares_the_noise(settings):
    drafter = smaller_model(LAYOUTS["plain"], 4, 128)
    drafter._backend.logits = hashed_logits
    engine, case = speculating(drafter, 4, 128), Case([1, 2, 3], 61, settings, constrained=True)
    engine.submit(case.request)
    drain(engine)
    case.check()
    assert case.request.accepted_tokens == case.request.drafted_tokens == 50
    assert len(engine.backend.steps) == 11


def test_a_smaller_model_reuses_its_own_prefix_cache():
    drafter = smaller_model(LAYOUTS["plain"], 16, 256)
    engine = speculating(drafter, 16, 256)
    for last in 1, 2:
        engine.submit(Case([3] * 100 + [last], 10).request)
        drain(engine)
    assert drafter.scheduler.cached_tokens == 96


def test_ctrl_c_at_any_point_of_a_drafting_step_corrupts_nothing():
    original = Case([1] * 29, 6)
    for point in itertools.count(step=3):
        drafter = smaller_model(LAYOUTS["slot"], 8, 64)
        engine, case = speculating(drafter, 12, 64, LAYOUTS["everything"]), copy.deepcopy(original)
        engine.submit(case.request)
        if not run_until_interrupted(engine, point):
            break
        engine.advance()
        drain(engine)
        check_pool(engine)
        drafter.scheduler.pool.check([])
        if case.request.finish_reason != "error":
            case.check()
    assert point > 200 and case.request.accepted_tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [3, 4, 9, 2]),  # the longer match, not the later one
        ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1, 2, 4]),  # the later of equals, and on into its own guesses
        ([7, 7], [7, 7, 7, 7]),
        ([0xD800, 200_000, 5, 0xD800], [200_000, 5, 0xD800, 200_000]),
        ([1, 2, 3], []),
        ([1], []),
    ],
)
def test_ngrams(text, expected):
    assert drafted(NgramDrafter(4), Request(text, 99), 4) == expected


def test_ngrams_resume_a_copy_after_an_edit():
    original, drafter = [*range(10, 20), 1, 2, 3, 4, 5, 6, 2, 7, 8], NgramDrafter(2)
    request = Request([*original, 10], 99)

    def guess_after(*news):
        request.tokens += news
        draft = Draft(request, Chunk(request.tokens[-1:], len(request.tokens) - 1, [], 1, ()), 2, [])
        guess = drafter.propose([draft])[0]
        return guess and guess[0]

    assert guess_after() == 11
    assert guess_after(*range(11, 20), 50) is None  # 50 replaces the 1
    assert guess_after(2) == 3  # although a 7 followed the latest 2


def drafted(drafter, request, count):
    draft = Draft(request, Chunk(request.tokens[-1:], len(request.tokens) - 1, [], 1, ()), count, [])
    while len(draft.proposals) < count and (guess := drafter.propose([draft])[0]):
        draft.proposals.append(guess)
    return draft.tokens[1:]


def test_ngrams_follow_the_majority_of_equal_matches():
    assert drafted(NgramDrafter(1), Request([1, 5, 10, 1, 5, 11, 1, 6, 12, 1], 99), 1) == [5]


def test_ngrams_stay_with_a_long_copy_through_a_passage_that_comes_twice():
    drafter, first, twice = NgramDrafter(2), [*range(10, 20)], [*range(30, 60)]
    request = Request([*first, *twice, 1, 2, *twice, 3, 4, *first], 999)
    drafted(drafter, request, 2)
    request.tokens += twice
    assert drafted(drafter, request, 2) == [1, 2]


def test_ngrams_expect_a_replacement_to_be_made_again():
    drafter, request = NgramDrafter(6), Request([*range(10, 20), 1, 20, 21, 22, 23, 1, 24, 25, 99, 10], 99)
    for news in [], [*range(11, 20), 2, 3], [20], [21]:
        request.tokens += news
        draft = drafted(drafter, request, 6)
    assert draft == [22, 23, 2, 3, 24, 25]


@pytest.mark.parametrize(("salt", "remembers", "expected"), [(b"a", True, [7, 8]), (b"b", True, []), (b"a", False, [])])
def test_earlier_replies_draft_only_for_their_own_client(salt, remembers, expected):
    drafter, earlier = NgramDrafter(4, remembers), Request([1, 2], 99, salt=b"a")
    earlier.tokens += 5, 6, 7, 8
    drafter.on_finish(earlier)
    assert drafted(drafter, Request([3, 5, 6], 99, salt=salt), 4) == expected


def test_earlier_replies_keep_within_their_bounds(monkeypatch):
    monkeypatch.setattr(suffixes, "CLIENT_TOKENS", 50)
    monkeypatch.setattr(suffixes, "TOTAL_TOKENS", 400)
    replies = suffixes.EarlierReplies()
    for number in range(200):
        replies.add(number // 10, [number] * 20, 1)
    assert [len(replies.of(client)) for client in range(20)] == [0] * 17 + [50] * 3
    assert replies.of(19).endswith(chr(199) * 20 + suffixes.END)


@pytest.mark.parametrize("overlaps", [False, True])
def test_drafts_go_on_beside_a_prefill_that_fills_its_steps(overlaps):
    drafter = smaller_model(LAYOUTS["plain"], 32, 512)
    drafter._backend.logits = hashed_logits
    engine = speculating(drafter, 32, 512, step_tokens=48, overlaps=overlaps)
    decoding, long = Case([1, 2], 60, Sampling(presence_penalty=1), constrained=True), Case([3] * 400, 2)
    engine.submit(decoding.request)
    engine.submit(long.request)
    drain(engine)
    decoding.check()
    long.check()
    mixed = [step for step in engine.backend.steps if len(step) == 2 and len(step[1].tokens) > 1 + DRAFTS]
    assert len(mixed) > 7 and all(step[0].num_drafts for step in mixed[2:-1])


class Counting(NoRepeats):
    """Forces the token after the last, but for every fourth."""

    def mask(self):
        return np.array([0xFF if self.last % 4 == 3 else 1 << self.last + 1], np.uint32)


@pytest.mark.parametrize("is_due", [False, True])
def test_what_a_grammar_forces_is_drafted_without_a_drafter(is_due):
    engine = speculating(NgramDrafter(DRAFTS), 8, 128)
    speculator_of(engine).policy.is_due = lambda *_: is_due
    speculator_of(engine).drafter.propose = lambda drafts: [None] * len(drafts)
    request = Request([1], 60, Sampler(Sampling(), [], VOCAB, Counting()))
    engine.submit(request)
    drain(engine)
    assert all(later == earlier + 1 for earlier, later in itertools.pairwise(request.tokens[1:]) if earlier % 4 != 3)
    assert request.accepted_tokens == request.drafted_tokens > 15
