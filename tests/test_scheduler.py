"""The engine, the scheduler and the page pool, under seeded random loads on a fake back end."""

import copy
import itertools
import random
import sys

import numpy as np
import pytest
from fakes import Exacting, hashed_logits

from tenon.backends.reference import sample
from tenon.core.engine import Engine
from tenon.core.layout import PAGE_TOKENS, Layout
from tenon.core.request import Request
from tenon.core.sampling import Sampler, Sampling
from tenon.core.state import PagePool

VOCAB = 8
LAYOUTS = {
    "plain": Layout(),
    "windows": Layout(windows=(33, 33, 70)),
    "windows-alone": Layout(keeps_history=False, windows=(40,)),
    "slot": Layout(slot_pages=3),
    "slot-alone": Layout(keeps_history=False, slot_pages=2),
    "everything": Layout(windows=(16, 64), slot_pages=2),
}


class NoRepeats:
    """A constraint that depends on the last token."""

    last = 0

    def consume(self, token):
        self.last = token

    def mask(self):
        return np.array([0xFF ^ 1 << self.last], np.uint32)


def make_engine(pages, prefix_cache=True, layout=LAYOUTS["plain"], **limits):
    backend = Exacting(hashed_logits, layout, **limits)
    backend.allocate(pages, 1 << 20)
    return Engine(backend, pages, prefix_cache)


class Case:
    """A request, and what it must come to, worked out with no engine."""

    def __init__(self, prompt, new, settings=None, constrained=False, ends=(), scored=0):
        sampler = Sampler(settings or Sampling(), prompt, VOCAB, NoRepeats() if constrained else None) if new else None
        self.expected, twin = list(prompt), copy.deepcopy(sampler)
        for position in range(len(prompt), len(prompt) + new):
            self.expected.append(sample(hashed_logits(self.expected), twin, position)[0])
            twin.observe(self.expected[-1])
            if self.expected[-1] in ends:
                break
        self.rows = []
        self.request = Request(list(prompt), len(prompt) + new, sampler, frozenset(ends), None, scored, self._score)

    def _score(self, first, rows):
        assert first == len(self.rows)
        self.rows += rows.tolist()

    def check(self):
        request = self.request
        assert request.tokens == self.expected[: len(request.tokens)]
        assert self.rows == [hashed_logits(self.expected[: row + 1]).tolist() for row in range(len(self.rows))]
        if request.finish_reason != "cancelled":
            assert request.finish_reason in ("stop", "length")
            assert (len(request.tokens), len(self.rows)) == (len(self.expected), request.rows_to_score)


def random_case(rng, room, stems):
    prompt = (rng.choice(stems)[: rng.randrange(room)] + rng.choices(range(VOCAB), k=rng.randint(1, 9)))[: room - 1]
    kind = rng.choice(["plain"] * 4 + ["penalised", "constrained", "echo", "logits"])
    if kind == "logits":
        return Case(prompt, 0, scored=len(prompt))
    settings = Sampling(seed=rng.getrandbits(64), frequency_penalty=0.5 * (kind == "penalised"))
    new, ends = rng.randint(1, min(room - len(prompt), 50)), rng.choice([(), (), (3,)])
    return Case(prompt, new, settings, kind == "constrained", ends, (len(prompt) - 1) * (kind == "echo"))


def check_pool(engine):
    scheduler = engine.scheduler
    scheduler.pool.check(itertools.chain(scheduler.cache.pinned, *(one.tables.held() for one in scheduler.running)))
    assert not any(request.tables.held() for request in scheduler.waiting)


def drain(engine, most_steps=5000):
    for _ in range(most_steps):
        if not engine.busy:
            break
        engine.advance()
        check_pool(engine)
    figures = engine.figures()
    assert (engine.busy, figures.running, figures.waiting, figures.held_pages) == (False, 0, 0, 0)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_random_loads_lose_no_token_leak_no_page_and_starve_nobody(seed, overlaps):
    rng = random.Random(seed)
    pages = rng.choice([2, 3, 4, 7])
    limits = {"step_tokens": rng.choice([3, 17, 32, 200]), "step_outputs": rng.choice([1, 3, 16])}
    engine = make_engine(pages, rng.random() < 0.8, overlaps=overlaps, **limits)
    room = min(pages, 4) * PAGE_TOKENS
    stems = [rng.choices(range(VOCAB), k=room) for _ in range(2)]
    run_load(engine, rng, [random_case(rng, room, stems) for _ in range(14)])


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", LAYOUTS)
def test_random_loads_on_every_layout(name, seed, overlaps):
    rng, layout = random.Random(f"{name} {seed}"), LAYOUTS[name]
    room = rng.choice([96, 200, 420])
    pages = int(layout.sequence_pages(room) * rng.choice([1, 1.2, 2, 3, 6]))
    limits = {"step_tokens": rng.choice([17, 64, 258, 1000]), "step_outputs": rng.choice([3, 16, 64])}
    engine = make_engine(pages, rng.random() < 0.9, layout, overlaps=overlaps, **limits)
    stems, cases = [rng.choices(range(VOCAB), k=room) for _ in range(2)], []
    for _ in range(12):
        cases.append(random_case(rng, room, stems))
        cases[-1].request.last_message = rng.randrange(cases[-1].request.prompt_tokens)
        stems.append(cases[-1].expected)
    run_load(engine, rng, cases[::-1])


def run_load(engine, rng, to_come):
    cases = []
    while to_come or engine.busy:
        while to_come and rng.random() < 0.3:
            cases.append(to_come.pop())
            engine.submit(cases[-1].request)
        if cases and rng.random() < 0.02:
            engine.cancel(rng.choice(cases).request)
        oldest = next((case.request for case in cases if not case.request.finish_reason), None)
        before = oldest and (len(oldest.tokens), oldest.computed)
        engine.advance()
        check_pool(engine)
        if oldest and not oldest.finish_reason:  # every step advances it, and each request is the oldest in its turn
            assert (len(oldest.tokens), oldest.computed) > before
    drain(engine)
    for case in cases:
        case.check()


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("name", "prefix_cache"), [("plain", False), ("plain", True), ("everything", True)])
def test_sixteen_long_generations_with_room_for_four(overlaps, name, prefix_cache):
    layout = LAYOUTS[name]
    engine = make_engine(4 * layout.sequence_pages(4 * PAGE_TOKENS), prefix_cache, layout, overlaps=overlaps)
    cases = [Case([n % VOCAB, n // VOCAB], 4 * PAGE_TOKENS - 2, Sampling(seed=n)) for n in range(16)]
    for case in cases:
        engine.submit(case.request)
    drain(engine)
    for case in cases:
        case.check()
    figures = engine.figures()
    assert figures.preemptions > 0
    assert (figures.prompt_tokens, figures.generated_tokens) == (16 * 2, 16 * (4 * PAGE_TOKENS - 2))


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_request_preempted_while_it_is_scored_gives_each_row_once(overlaps):
    engine = make_engine(5, False, overlaps=overlaps, step_outputs=4)
    cases = [Case([1] * 25, 30), Case([2, 5] * 60, 3, scored=119)]
    for case in cases:
        engine.submit(case.request)
    drain(engine)
    assert engine.figures().preemptions == 1
    for case in cases:
        case.check()


def test_a_prefix_hit_is_shared_and_not_computed_again():
    engine, prompt = make_engine(8), [n * n % VOCAB for n in range(3 * PAGE_TOKENS)]
    first, longer, same = Case(prompt, 20), Case([*prompt, 1], 2), Case(prompt, 2)
    engine.submit(first.request)
    engine.advance()
    engine.submit(longer.request)
    engine.submit(same.request)
    engine.advance()
    assert longer.request.tables.history[:3] == first.request.tables.history[:3]
    assert [len(chunk.tokens) for chunk in engine.backend.steps[-1]] == [1, 1, PAGE_TOKENS]
    assert [case.request.cached_tokens for case in (first, longer, same)] == [0, 96, 64]
    assert engine.figures().cached_tokens == 96 + 64


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_pages_that_a_reply_filled_are_cached_too(overlaps):
    engine, first = make_engine(4, overlaps=overlaps), Case([1, 2], 70)
    second = Case(first.expected, 1)
    for case in first, second:
        engine.submit(case.request)
        drain(engine)
        case.check()
    assert second.request.cached_tokens == 2 * PAGE_TOKENS


def test_the_same_page_after_another_beginning_is_no_hit():
    engine, page = make_engine(8), [5] * PAGE_TOKENS
    for opening in 1, 2:
        case = Case([opening] * PAGE_TOKENS + page + [0], 1)
        engine.submit(case.request)
        drain(engine)
        assert case.request.cached_tokens == 0


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pool = PagePool(4)
    for keys in [b"a1", b"a2"], [b"b1", b"b2"]:
        pages = pool.take(2)
        for key, page in zip(keys, pages, strict=True):
            pool.publish(key, page)
        pool.release(pages)
    pool.keep(pool.find([b"a1", b"a2"]))
    pool.check(pool.take(1))
    assert (len(pool.find([b"a1", b"a2"])), len(pool.find([b"b1", b"b2"]))) == (2, 1)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_cancelled_request_is_in_no_further_step(overlaps):
    engine = make_engine(2, overlaps=overlaps)
    running, queued = Case([1] * 40, 20), Case([2] * 40, 20)
    for case in running, queued:
        engine.submit(case.request)
    engine.advance()
    assert (engine.figures().running, engine.figures().waiting) == (1, 1)
    for case in running, queued:
        engine.cancel(case.request)
    drain(engine)
    assert len(engine.backend.steps) == 1


def test_an_overlapping_step_is_launched_before_its_token_is_known():
    engine, case = make_engine(2, overlaps=True), Case([1, 2], 5)
    engine.submit(case.request)
    drain(engine)
    case.check()
    assert [step[0].tokens for step in engine.backend.steps] == [[1, 2]] + [[~0]] * 4


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_cancellation_that_another_thread_has_only_begun_sends_no_unknown_token(overlaps):
    engine, case = make_engine(2, overlaps=overlaps), Case([1, 2], 9)
    engine.submit(case.request)
    engine.advance()
    case.request.finish_reason = "cancelled"  # the first half of `cancel`
    drain(engine)
    assert len(engine.backend.steps) <= 3


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(("name", "pages", "outputs"), [("plain", 2, 64), ("everything", 15, 1)])
def test_ctrl_c_at_any_point_of_a_step_corrupts_nothing(name, pages, outputs, overlaps):
    """Python delivers a signal when a function starts or a built-in returns. This tries each such point in turn."""
    originals = [Case([1] * 31, 3), Case([2] * 31, 3, constrained=True), Case([1] * 5, 1, scored=4)]
    if name == "everything":  # the first takes a snapshot, and the second starts from it
        originals = [Case([1] * 63, 2), Case([1] * 40, 1)]
    lost = 0
    for point in itertools.count():
        engine = make_engine(pages, layout=LAYOUTS[name], overlaps=overlaps, step_outputs=outputs)
        cases, points = copy.deepcopy(originals), itertools.count()
        for case in cases:
            engine.submit(case.request)

        def interrupt(frame, event, _, point=point, points=points):
            in_core = "core" in frame.f_code.co_filename and not frame.f_code.co_name.startswith("<")
            on_device = frame.f_back.f_code.co_name in ("sample", "_result")
            if in_core and not on_device and event in ("call", "c_return") and next(points) == point:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            while engine.busy:
                engine.advance()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        engine.advance()
        drain(engine)
        failed = [case for case in cases if case.request.finish_reason == "error"]
        assert len(failed) <= 1 and all("interrupted" in case.request.error for case in failed)
        lost += len(failed)
        for case in set(cases) - set(failed):
            case.check()
    assert (cases[1].request.cached_tokens > 0) == (name == "everything")
    assert point > 200 and lost < point / 3
