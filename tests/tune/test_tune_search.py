"""The statistic and the search, on a pretended machine whose clock and noise are the test's own."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from tenon import TenonError
from tenon.backends.tuned import wisdom
from tenon.backends.tuned.keys import EVERY_STEP, Choice, KernelKey, Parameter, placement_of
from tenon.tools.tune.accuracy import Accuracy
from tenon.tools.tune.adapter import Span
from tenon.tools.tune.benchmarker import Survey
from tenon.tools.tune.evaluator import Evaluator
from tenon.tools.tune.profile import Profile
from tenon.tools.tune.ratio import ratio_of
from tenon.tools.tune.search import Search
from tenon.tools.tune.steps import Workload
from tenon.tools.tune.work import Work
from tenon.tools.tune.worker import CRASHED, HUNG, Failure

SPACE, DEFAULTS = {"TILE": Parameter((2, 4, 6, 8)), "AHEAD": Parameter((0, 1, 2))}, {"TILE": 4, "AHEAD": 0}
HOT, WARM, COLD = (KernelKey(name, "", "", "", space=SPACE, defaults=DEFAULTS) for name in ("hot", "warm", "cold"))
SECONDS = {HOT: 0.008, WARM: 0.002, COLD: 0.00001}
WEIGHTS = KernelKey("weights", "", "", "", space={"HUGE": Parameter((0, 1), (EVERY_STEP,))}, defaults={"HUGE": 1})
WORKLOADS = Workload(1, 1, 0), Workload(16, 1, 0), Workload(1, 256, 0)


class Noise:
    """As on a shared machine: the speed drifts, timings are interrupted, and the second of a pair is the warmer."""

    def __init__(self, seed):
        self.rng, self.drift = random.Random(seed), 1.0

    def pair(self, baseline, candidate):
        rng, seconds = self.rng, [baseline, candidate]
        for place, turn in enumerate(rng.sample((0, 1), 2)):
            self.drift = min(max(self.drift * rng.lognormvariate(0, 0.02), 0.5), 3)
            seconds[turn] *= self.drift * rng.lognormvariate(0, 0.04) * (1 - 0.05 * place)
            seconds[turn] *= rng.uniform(1, 6) if rng.random() < 0.1 else 1
        return tuple(seconds)


class Pretended:
    """A worker. `speed(kernel_key, bucket, parameters)` is how many times faster than the default a kernel is."""

    def __init__(self, speed, seed=0, in_steps=None, examined=lambda parameters, thorough: True):
        self.speed, self.in_steps, self.examined = speed, in_steps or speed, examined
        self.noise, self.now, self.timed, self.stops = Noise(seed), 0.0, [], 0
        self.buckets = []

    def call(self, patience, method, *arguments):
        return getattr(self, method.__name__)(*arguments)

    def stop(self):
        self.stops += 1

    def survey(self):
        selection = wisdom.select(wisdom.stored(), "pretended", [WEIGHTS, *SECONDS])
        return Survey("", "cpu", "pretended", True, Path(), "", selection, WEIGHTS)

    def profiles(self, selections):
        return [
            [Profile(work, [[Span(kernel_key, x, Work()) for kernel_key, x in SECONDS.items()]])] for work in WORKLOADS
        ]

    def learn_defaults(self, bucket, thorough):
        return Accuracy(True, True, 0, 0)

    def prepare(self, baseline, candidates):
        self.now += 0.25 * len(candidates)
        return [True] * len(candidates)

    def compile(self, candidates, thorough):
        pass

    def build(self, selection, bucket, thorough):
        pass

    def share_weights(self, ab_pair):
        return placement_of(ab_pair[0]) == placement_of(ab_pair[1])

    def load(self, ab_pair):
        pass

    def check(self, selection, bucket, thorough):
        return Accuracy(all(self.examined(x.parameters, thorough) for x in selection.values()), True, 0, 0)

    def kernel_pairs(self, ab_pair, kernel_key, bucket):
        self.buckets.append(bucket)
        self.timed.append((kernel_key, ab_pair[1][kernel_key, bucket].parameters))
        self.now += 0.1
        return [
            self.noise.pair(*(self._seconds(self.speed, x, kernel_key, bucket) for x in ab_pair)) for _ in range(30)
        ]

    def step_pairs(self, ab_pair, bucket):
        self.now += 0.1
        seconds = [
            sum(self._seconds(self.in_steps, variant, kernel_key, bucket) for kernel_key in SECONDS)
            / self.speed(WEIGHTS, bucket, WEIGHTS.defaults | placement_of(variant))
            for variant in ab_pair
        ]
        return [self.noise.pair(*seconds) for _ in range(15)]

    def _seconds(self, speed, selection, kernel_key, bucket):
        return SECONDS[kernel_key] / speed(
            kernel_key, bucket, DEFAULTS | selection.get((kernel_key, bucket), Choice()).parameters
        )


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("tenon.util.machine.cores", lambda: 2)


def search(worker, budget=300, tell=lambda news: None):
    one = Search(Evaluator(worker, lambda: worker.now), budget, tell, lambda: None)
    one.run()
    return one.findings


def kept():
    return {(entry.family, entry.rows): entry.parameters for entry in wisdom.stored()}


def hot_prefill(kernel_key, bucket, parameters):
    is_it = kernel_key is HOT and bucket == "prefill"
    return {2: 0.7, 4: 1, 6: 1.2, 8: 1.5}[parameters["TILE"]] * (1, 0.9, 1.2)[parameters["AHEAD"]] if is_it else 1


def test_bounds_worked_by_hand():
    """Eight heads in eight tosses have odds of 2^8 / 9, which is over 20 to 1; seven in seven have 16."""
    pairs = [(n, 1) for n in range(2, 10)]
    assert ratio_of(pairs[:7], 0.95).low is None
    ratio = ratio_of(pairs, 0.95)
    assert (ratio.low, ratio.median, ratio.high) == (2, 5.5, 9)


def test_the_bounds_hold_however_often_one_looks():
    noise, misses = Noise(1), 0
    for _ in range(200):
        pairs = [noise.pair(1.1, 1) for _ in range(100)]
        looks = (ratio_of(pairs[:count], 0.95) for count in range(4, 101, 4))
        misses += any(ratio.is_above(1.1) or ratio.is_below(1.1) for ratio in looks)
    assert misses <= 10
    assert ratio_of([noise.pair(1.1, 1) for _ in range(200)], 0.99).is_above(1.01)


@pytest.mark.parametrize("seed", range(10))
def test_noise_is_not_adopted(seed):
    findings = search(Pretended(lambda *_: 1, seed))
    assert findings.tried >= 31 and findings.exhausted and not kept()


def test_it_finds_the_best_for_one_kernel_and_bucket_and_starts_there_next_time():
    findings = search(worker := Pretended(hot_prefill))
    assert kept() == {("hot", "prefill"): {"TILE": 8, "AHEAD": 2}} and len(findings.adopted) == 1
    assert COLD not in {kernel_key for kernel_key, _ in worker.timed}
    assert not search(Pretended(hot_prefill)).adopted
    search(Pretended(lambda kernel_key, bucket, parameters: 1.5 ** len(parameters.items() & DEFAULTS.items())))
    assert not kept()


def test_many_cores_compile_for_several_kernels_at_once_and_idle_parameters_are_passed_over(monkeypatch):
    monkeypatch.setattr("tenon.util.machine.cores", lambda: 16)
    worker, batches = Pretended(hot_prefill), []

    def prepare(baseline, candidates):
        batches.append(len(candidates))
        return ["AHEAD" not in choice.parameters for _, choice in candidates]

    worker.prepare = prepare
    assert search(worker).exhausted and kept() == {("hot", "prefill"): {"TILE": 8}}
    assert max(batches) == 2 * 3 * 5 and not any("AHEAD" in parameters for _, parameters in worker.timed)


def test_gains_are_combined_and_carried_to_like_kernels_before_those_search_for_themselves(monkeypatch):
    monkeypatch.setitem(SECONDS, like := replace(HOT, shape="like"), 0.004)
    worker = Pretended(lambda key, bucket, x: hot_prefill(HOT if key is like else key, bucket, x))
    findings, best = search(worker), {"AHEAD": 2, "TILE": 8}
    assert [findings.adopted[key, "prefill"].parameters for key in (HOT, like)] == [best, best]
    timed = [(key, x) for (key, x), bucket in zip(worker.timed, worker.buckets, strict=True) if bucket == "prefill"]
    assert next(x for key, x in timed if key is like) == best == next(x for _, x in timed if len(x) > 1)


def test_partners_move_together_where_neither_would_alone(monkeypatch):
    def speed(kernel_key, bucket, x):
        return 1 if x == DEFAULTS or kernel_key is not HOT else 2 if x == {"TILE": 8, "AHEAD": 2} else 0.5

    assert not search(Pretended(speed)).adopted
    monkeypatch.setitem(SPACE, "TILE", replace(SPACE["TILE"], partner="AHEAD"))
    assert len(search(Pretended(speed)).adopted) == 3


def test_a_small_budget_goes_to_the_hottest_kernel_and_is_kept_to():
    findings = search(worker := Pretended(lambda *_: 1), budget=5)
    assert {kernel_key for kernel_key, _ in worker.timed} == {HOT} and not findings.exhausted
    assert worker.now < 5 + 1.5 + 0.2  # one batch of compilations may run over


def test_slow_steps_get_time_enough_for_bounds(monkeypatch):
    monkeypatch.setitem(SECONDS, HOT, 0.4)
    worker = Pretended(hot_prefill)

    def step_pairs(ab_pair, bucket):
        worker.now += 0.8
        return [(1.1, 1)]

    worker.step_pairs, news = step_pairs, []
    search(worker, budget=40, tell=news.append)
    assert kept() and not any("no bounds" in line for line in news[:-1])


@pytest.mark.parametrize("power", [0, -1])
def test_a_win_that_does_not_hold_in_whole_steps_is_not_kept(power):
    """Whole steps are judged with 95% confidence, so a tie can pass now and then. A loss cannot."""
    adopted = 0
    for seed in range(6 if power == 0 else 1):
        wisdom.WISDOM.forget()
        findings = search(Pretended(hot_prefill, seed, lambda *arguments: hot_prefill(*arguments) ** power), budget=25)
        assert findings.unproven or kept()
        adopted += bool(kept())
    assert adopted <= (power == 0)


def test_a_candidate_that_fails_costs_only_itself():
    def examined(parameters, thorough):
        if parameters.get("AHEAD"):
            raise Failure(CRASHED if parameters["AHEAD"] == 1 else HUNG, "So it did.")
        return parameters.get("TILE") != 8

    findings = search(worker := Pretended(hot_prefill, examined=examined))
    assert kept() == {("hot", "prefill"): {"TILE": 6}}
    assert findings.failures.keys() == {"crashed", "hung", "wrong"} and worker.stops == findings.failures["wrong"]


def test_winners_must_also_pass_the_thorough_check():
    findings = search(Pretended(hot_prefill, examined=lambda parameters, thorough: not thorough))
    assert findings.failures["wrong"] and not kept()


def test_nothing_is_judged_if_the_defaults_are_wrong():
    worker = Pretended(hot_prefill)
    worker.learn_defaults = lambda *_: Accuracy(True, False, 9, 9)
    with pytest.raises(TenonError, match="do not agree with the reference"):
        search(worker)


def test_an_interrupted_search_keeps_what_it_found():
    def tell(news):
        if news.endswith("adopted"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(Pretended(hot_prefill), tell=tell)
    assert kept() == {("hot", "prefill"): {"TILE": 8, "AHEAD": 2}}


@pytest.mark.parametrize(("in_prefill", "expected"), [(1.05, {("weights", "all"): {"HUGE": 0}}), (0.7, {})])
def test_a_placement_must_lose_in_no_bucket(in_prefill, expected):
    def speed(kernel_key, bucket, parameters):
        return {"prefill": in_prefill}.get(bucket, 1.5) if kernel_key is WEIGHTS and not parameters["HUGE"] else 1

    search(Pretended(speed))
    assert kept() == expected


def test_a_placement_that_lost_beside_poor_kernels_is_tried_again_beside_good_ones():
    worker = Pretended(hot_prefill)
    usual = worker.step_pairs

    def step_pairs(ab_pair, bucket):
        if worker.share_weights(ab_pair):
            return usual(ab_pair, bucket)
        return [(1.2 if (HOT, "prefill") in ab_pair[0] and placement_of(ab_pair[1]) else 0.8, 1)] * 15

    worker.step_pairs = step_pairs
    assert search(worker).exhausted and kept()["weights", "all"] == {"HUGE": 0}


def test_a_placement_that_is_faster_but_wrong_is_not_kept():
    def speed(kernel_key, bucket, parameters):
        return 1.5 if kernel_key is WEIGHTS and not parameters["HUGE"] else 1

    findings = search(Pretended(speed, examined=lambda parameters, thorough: "HUGE" not in parameters))
    assert findings.failures["wrong"] == 1 and not kept()


def test_a_placement_is_not_adopted_on_a_lucky_median():
    worker = Pretended(lambda *_: 1)

    def step_pairs(ab_pair, bucket):
        worker.now += 1
        return [(0.8, 1), (1, 1)] * 7 + [(1, 1)] if bucket == "prefill" else [(2, 1)] * 15

    worker.step_pairs = step_pairs
    search(worker, budget=100)
    assert not kept()
