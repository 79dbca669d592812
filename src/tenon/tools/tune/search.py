"""Spends a budget on the declared spaces, most of it where a step's time is.

A kernel's turn is a race between all the choices that differ from its best in one parameter. They are compiled
together and timed briefly, and only the best is timed at length. Its next turn tries all the gains at once. The
slowest kernel of each family goes ahead, and the others start from what it has found. After a large gain, all
begins again.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tenon.backends.tuned import wisdom
from tenon.backends.tuned.keys import BUCKETS, EVERY_STEP, Choice, ChoiceKey, KernelKey, Selection
from tenon.tools.tune import candidates
from tenon.tools.tune.evaluator import FEWEST_PAIRS, KERNEL_BAR, AbPair, Evaluator
from tenon.tools.tune.profile import Profile
from tenon.tools.tune.ratio import Ratio
from tenon.tools.tune.worker import Failure
from tenon.util import machine

MIN_SHARE = 0.01  # of a step's time, for a kernel to be tuned
LEAST_GAIN = 0.002  # of a step's time, which a candidate must seem to save to be timed at length
FINALISTS = 2  # of a race, that may be timed at length
CANDIDATES_A_CORE = 4  # that are compiled together
# What kernels' wins must promise to save of a step: to time whole steps before the end, and to keep time for that.
WORTH_SETTLING, WORTH_WAITING = 0.03, 0.01
WORTH_REPEATING = 0.03  # what a pass over all the kernels must have gained for there to be another
# Shares of the budget: for the weights' placement, for one A/B timing of a kernel, of steps, and for the last ones,
PLACING, KERNEL_TIMING, STEP_TIMING, LAST_TIMINGS = 0.25, 0.02, 0.1, 0.2
BETWEEN_SETTLINGS = 0.3  # and that passes between the checks of whole steps, which are slow to build
PLACEMENT_BAR, PLACEMENT_LOSS = 1.03, 0.98  # two copies of the weights differ a little even if they are placed alike


@dataclass
class Findings:
    adopted: Selection = field(default_factory=dict)
    tried: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    unproven: int = 0  # kernels that won, but not by enough to show in whole steps
    exhausted: bool = False  # it ran out of candidates before it ran out of time


class Search:
    """A kernel's win is pending until whole steps are surely faster with it. Then it is written, and not before."""

    def __init__(
        self, evaluator: Evaluator, budget: float, tell: Callable[[str], None], tick: Callable[[], None]
    ) -> None:
        self._evaluator = evaluator
        self._budget = budget
        self._tell = tell
        self._tick = tick
        self._batch_size = CANDIDATES_A_CORE * machine.cores()
        self._end = evaluator.clock() + budget
        self.selection = dict(evaluator.survey.selection)
        self.findings = Findings()
        self._pending: dict[str, Selection] = {bucket: {} for bucket in (*BUCKETS, EVERY_STEP)}
        self._promise = dict.fromkeys(BUCKETS, 0.0)  # the share of a step that they should save
        self._asked = dict.fromkeys(BUCKETS, 0.0)  # the promise at the last timing of whole steps
        self._gain = 0.0  # the largest that was adopted in this pass
        self._seen: dict[ChoiceKey, list[Choice]] = {}
        self._shares: dict[ChoiceKey, float] = {}  # of a step's time, the largest first
        self._races: Counter[ChoiceKey] = Counter()
        self._combinations: Selection = {}  # of the gains in a kernel's last race
        self._suspects: set[ChoiceKey] = set()  # whose winners failed a check. Now each candidate has one first.

    def run(self) -> None:
        evaluator, survey = self._evaluator, self._evaluator.survey
        kernel_keys = [
            survey.weights,
            *(kernel_key for profile in evaluator.profiles.values() for kernel_key in profile.shares()),
        ]
        wisdom.drop_unusable(survey.hardware, kernel_keys)
        self._place_weights(evaluator.clock() + PLACING * self._budget)
        is_reloaded = not evaluator.share_weights((survey.selection, self.selection))
        self._rank_kernels(evaluator.profile(self.selection) if is_reloaded else evaluator.profiles)
        while True:
            self._gain = 0
            self._tune_kernels()
            self._settle_the_rest()
            if self._gain >= WORTH_REPEATING:  # what lost beside the slower kernels may win beside these
                self._seen.clear()
            self._place_weights(self._end)
            if self._gain < WORTH_REPEATING or evaluator.clock() >= self._end - LAST_TIMINGS * self._budget:
                return
            self._rank_kernels(evaluator.profile(self.selection))

    def _rank_kernels(self, profiles: dict[str, Profile]) -> None:
        shares = {(x, bucket): share for bucket, profile in profiles.items() for x, share in profile.shares().items()}
        self._shares = {
            key: shares[key]
            for key in sorted(shares, key=lambda key: -shares[key])
            if shares[key] >= MIN_SHARE and key[0].space and not self._choice(key).files
        }
        self._races.clear()
        self.findings.exhausted = False

    def _settle_the_rest(self) -> None:
        waiting = self._worth_waiting() or [bucket for bucket in BUCKETS if self._pending[bucket]]
        if self._evaluator.clock() < self._end:
            self._compile_checks(waiting)
            for bucket, until in self._evaluator.turns(waiting, self._end):
                self._settle(bucket, min(until, self._evaluator.clock() + LAST_TIMINGS * self._budget))
        for bucket in BUCKETS:
            self.findings.unproven += len(self._pending[bucket])
            self._clear(bucket)

    def _tune_kernels(self) -> None:
        clock = self._evaluator.clock
        settled_at = clock()
        while clock() < self._last_start():
            turns, suspects = self._next_turns(), len(self._suspects)
            for key, choices in self._prepared(turns).items():
                self._race(key, choices)
            if not turns or clock() > settled_at + BETWEEN_SETTLINGS * self._budget:
                settled_at = clock()
                due = [x for x in BUCKETS if self._promise[x] - self._asked[x] >= WORTH_SETTLING]
                self._compile_checks(due)
                for bucket in due:
                    seconds = max(STEP_TIMING * self._budget, self._timing_seconds(bucket))
                    self._settle(bucket, min(clock() + seconds, self._end))
            if not turns and suspects == len(self._suspects):  # a failed check makes new work
                self.findings.exhausted = True
                return

    def _next_turns(self) -> dict[ChoiceKey, list[Choice]]:
        """The likeliest wins: what is carried over or combined, and then the races with the most time at stake."""
        turns = {key: untried for key in self._shares if (untried := self._untried(key, self._suggestions(key)))}
        count = sum(map(len, turns.values()))
        races = {x: self._untried(x, candidates.neighbours(x, self._choice(x))) for x in self._shares if x not in turns}
        busy = turns.keys() | {key for key, untried in races.items() if untried}
        ready = [key for key in races if races[key] and (self._scout(key) == key or self._scout(key) not in busy)]
        for key in sorted(ready, key=lambda key: -self._stake(key)):
            if count < self._batch_size:
                turns[key] = races[key]
                count += len(races[key])
                self._races[key] += 1
        return turns

    def _scout(self, key: ChoiceKey) -> ChoiceKey:
        """The slowest kernel of the same family, in the same bucket."""
        return next(x for x in self._shares if (x[0].family, x[1]) == (key[0].family, key[1]))

    def _stake(self, key: ChoiceKey) -> float:
        """The share of a step that hangs on a kernel's next race. Each race leaves less to gain."""
        followers = [x for x in self._shares if key in (x, self._scout(x))]
        return sum(self._shares[x] for x in followers) / 4.0 ** self._races[key]

    def _suggestions(self, key: ChoiceKey) -> list[Choice]:
        """Its own gains combined, or else what has won for the scouts of its family, in any bucket."""
        if key in self._combinations:
            return [self._combinations[key]]
        scouts = {self._scout(x) for x in self._shares if x[0].family == key[0].family} - self._combinations.keys()
        found = [self._choice(x).parameters for x in self._shares if x in scouts]
        return [candidates.changed(key, self._choice(key), parameters) for parameters in found]

    def _untried(self, key: ChoiceKey, choices: list[Choice]) -> list[Choice]:
        known = [self._choice(key), *self._seen.get(key, [])]
        return [x for index, x in enumerate(choices) if x not in known and x not in choices[:index]]

    def _prepared(self, turns: dict[ChoiceKey, list[Choice]]) -> dict[ChoiceKey, list[Choice]]:
        """Compiles candidates, and returns those that change a step. The others count as tried."""
        flat = [(key, choice) for key, choices in turns.items() for choice in choices]
        baseline = self.selection | {key: x for pending in self._pending.values() for key, x in pending.items()}
        prepared: dict[ChoiceKey, list[Choice]] = {key: [] for key in turns}
        for (key, choice), is_new in zip(flat, self._evaluator.prepare(baseline, flat) if flat else [], strict=True):
            (prepared[key] if is_new else self._seen.setdefault(key, [])).append(choice)
        return prepared

    def _race(self, key: ChoiceKey, choices: list[Choice]) -> None:
        (kernel_key, bucket), evaluator, share = key, self._evaluator, self._shares[key]
        baseline, start = self._trial(bucket), self._choice(key)
        self._combinations.pop(key, None)
        gains: list[tuple[float, Choice]] = []
        for choice in choices:
            if evaluator.clock() >= self._last_start():
                break
            self._count(key, choice)
            with self._trying(f"{bucket}, {describe(kernel_key, choice)}"):
                if key in self._suspects:
                    evaluator.examine(baseline | {key: choice}, bucket)
                rough = evaluator.glance((baseline, baseline | {key: choice}), kernel_key, bucket)
                if rough > KERNEL_BAR and share * (1 - 1 / rough) >= LEAST_GAIN:
                    gains.append((rough, choice))
        best_first = [choice for _, choice in sorted(gains, key=lambda gain: -gain[0])]
        for place, choice in enumerate(best_first[:FINALISTS]):
            if self._wins(key, choice):
                for combination in self._untried(key, [candidates.combined(key, start, best_first[place:])]):
                    self._combinations[key] = combination
                return

    def _wins(self, key: ChoiceKey, choice: Choice) -> bool:
        """Times a candidate afresh, as the timings that singled it out were partly luck."""
        (kernel_key, bucket), evaluator = key, self._evaluator
        baseline = self._trial(bucket)
        seconds = max(KERNEL_TIMING * self._budget, 4 * evaluator.step_seconds[bucket])
        until = min(evaluator.clock() + seconds, self._end)
        with self._trying(title := f"{bucket}, {describe(kernel_key, choice)}"):
            ratio = evaluator.ab_time_kernel((baseline, baseline | {key: choice}), kernel_key, bucket, until)
            if ratio.is_above(KERNEL_BAR):
                self._seen[key].append(self._choice(key))
                self._pending[bucket][key] = choice
                self._promise[bucket] += self._shares[key] * (1 - 1 / ratio.median)
                self._tell(f"{title}: {ratio}")
                return True
        return False

    def _compile_checks(self, buckets: list[str]) -> None:
        if buckets:
            self._evaluator.compile([(self._trial(bucket), bucket) for bucket in buckets], thorough=True)

    def _settle(self, bucket: str, until: float) -> None:
        evaluator, pending = self._evaluator, self._pending[bucket]
        ab_pair = self.selection, self._trial(bucket)
        self._asked[bucket] = self._promise[bucket]
        try:
            evaluator.examine(ab_pair[1], bucket, thorough=True)
            ratio = evaluator.ab_time_steps(ab_pair, bucket, until)
        except Failure as failure:
            for key in pending.keys() - self._suspects:
                self._suspects.add(key)
                self._seen[key] = []
            self._clear(bucket)
            return self._failed(f"{bucket}, the winners together", failure)
        if ratio.is_above(1):
            self._adopt(pending)
            self._gain = max(self._gain, ratio.median - 1)
        elif ratio.is_below(1):
            self.findings.unproven += len(pending)
        if decided := ratio.is_above(1) or ratio.is_below(1):
            self._clear(bucket)
        outcome = "adopted" if ratio.is_above(1) else "dropped" if decided else "not proven"
        self._tell(f"{bucket}, whole steps: {ratio}, {outcome}")
        self._tick()

    def _place_weights(self, until: float) -> None:
        if any(choice.files for choice in self.selection.values()):  # edits hold for one placement only
            return
        evaluator = self._evaluator
        key = (self._evaluator.survey.weights, EVERY_STEP)
        needed = sum(map(self._timing_seconds, BUCKETS)) / 2  # a clear win is quicker

        def prepared(choices: list[Choice]) -> list[Choice]:
            has_time = evaluator.clock() + needed < until
            return self._prepared({key: self._untried(key, choices)})[key] if has_time else []

        choices = prepared(candidates.neighbours(key, self._choice(key)))
        while choices and evaluator.clock() + needed < until:
            before = self._choice(key)
            self._count(key, choice := choices.pop(0))
            with self._trying(describe(key[0], choice)):
                if ratios := self._placement_wins((self._trial(EVERY_STEP), self.selection | {key: choice})):
                    self._seen[key].append(before)
                    self._pending[EVERY_STEP][key] = choice
                    self._gain = max(self._gain, *(ratio.median - 1 for ratio in ratios.values()))
                    gains = ", ".join(f"{bucket} {ratio.median:.3f}x" for bucket, ratio in ratios.items())
                    self._tell(f"{describe(key[0], choice)}: {gains}")
                    choices = prepared([candidates.combined(key, before, [x, choice]) for x in choices])
        if winner := self._pending[EVERY_STEP]:
            with self._trying(title := describe(key[0], winner[key])):
                evaluator.compile([(self.selection | winner, bucket) for bucket in BUCKETS], thorough=True)
                for bucket in BUCKETS:
                    evaluator.examine(self.selection | winner, bucket, thorough=True)
                self._adopt(winner)
                self._seen = {key: self._seen[key]}  # kernels were timed under the old one
                self._tell(f"{title}: adopted")
            self._pending[EVERY_STEP] = {}

    def _placement_wins(self, ab_pair: AbPair) -> dict[str, Ratio] | None:
        """One placement serves every bucket, so it must surely win in one, and surely lose little in the others."""

        def ab_time(bucket: str, bar: float) -> Ratio:
            seconds = max(KERNEL_TIMING * self._budget, self._timing_seconds(bucket))
            until = self._evaluator.clock() + seconds
            return self._evaluator.ab_time_steps(ab_pair, bucket, until, bar, hasty=bar > 1)

        bar = KERNEL_BAR if self._evaluator.share_weights(ab_pair) else PLACEMENT_BAR
        self._evaluator.load(ab_pair)
        ratios = {}
        for bucket in BUCKETS:
            self._evaluator.build(ab_pair[1], bucket)
            ratios[bucket] = ab_time(bucket, bar)
            if ratios[bucket].median < PLACEMENT_LOSS:
                return None
        if not any(ratio.is_above(bar) for ratio in ratios.values()):
            return None
        unsure = [bucket for bucket in BUCKETS if not ratios[bucket].is_above(PLACEMENT_LOSS)]
        return ratios if all(ab_time(bucket, PLACEMENT_LOSS).is_above(PLACEMENT_LOSS) for bucket in unsure) else None

    def _last_start(self) -> float:
        needed = sum(map(self._timing_seconds, self._worth_waiting()))
        return self._end - (max(LAST_TIMINGS * self._budget, needed) if needed else 0)

    def _timing_seconds(self, bucket: str) -> float:
        """For a check, and for enough pairs of whole steps that one or two may be lost."""
        return 4 * FEWEST_PAIRS * self._evaluator.step_seconds[bucket]

    def _worth_waiting(self) -> list[str]:
        return [bucket for bucket in BUCKETS if self._promise[bucket] >= WORTH_WAITING]

    def _clear(self, bucket: str) -> None:
        self._pending[bucket] = {}
        self._promise[bucket] = 0
        self._asked[bucket] = 0

    def _trial(self, bucket: str) -> Selection:
        return self.selection | self._pending.get(bucket, {})

    def _choice(self, key: ChoiceKey) -> Choice:
        return self._trial(key[1]).get(key, Choice())

    def _count(self, key: ChoiceKey, choice: Choice) -> None:
        self._seen.setdefault(key, []).append(choice)
        self.findings.tried += 1
        self._tick()

    def _adopt(self, winners: Selection) -> None:
        wisdom.adopt(self._evaluator.survey.device, self._evaluator.survey.hardware, winners)
        self.selection = self.selection | winners
        self.findings.adopted |= winners

    @contextlib.contextmanager
    def _trying(self, title: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self._failed(title, failure)

    def _failed(self, title: str, failure: Failure) -> None:
        self.findings.failures[failure.kind] += 1
        self._tell(f"{title}: {failure.kind}. {failure.detail.splitlines()[0]}")


def describe(kernel_key: KernelKey, choice: Choice) -> str:
    return (
        f"{kernel_key.title}, {' '.join(f'{name}={value}' for name, value in choice.parameters.items()) or 'defaults'}"
    )
