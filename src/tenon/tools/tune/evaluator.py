"""The tests that every candidate goes through, whether a search or an editor made it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Concatenate

from tenon.backends.tuned.keys import Choice, ChoiceKey, KernelKey, Selection
from tenon.errors import TenonError
from tenon.tools.tune.accuracy import Accuracy
from tenon.tools.tune.benchmarker import Benchmarker
from tenon.tools.tune.profile import Profile
from tenon.tools.tune.ratio import Pair, Ratio, ratio_of
from tenon.tools.tune.worker import BUILD, CRASHED, WRONG, Answer, Arguments, Failure, Worker

# A kernel must be surely faster by more than where its code happens to lie could explain, and then so must whole steps.
KERNEL_BAR, KERNEL_CONFIDENCE, MAX_KERNEL_PAIRS = 1.01, 0.99, 600
STEP_CONFIDENCE, MAX_STEP_PAIRS = 0.95, 3000
FEWEST_PAIRS = 12  # about what bounds need
GLANCE_PAIRS, CLEAR_LOSS = 3, 0.9  # so few pairs are enough to rank a candidate, or to drop one that loses clearly
PATIENCE_SECONDS = 10.0
PATIENCE_STEPS = 40
BUILD_SECONDS = 300.0

AbPair = tuple[Selection, Selection]  # the baseline, the candidate


class Wrong(Failure):
    def __init__(self, accuracy: Accuracy, bucket: str) -> None:
        fault = "differ in their bits from the default kernels'" if accuracy.matches_reference else "are not right"
        super().__init__(WRONG, f"Its logits in {bucket} steps {fault}.")
        self.accuracy = accuracy


@contextlib.contextmanager
def _building() -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except TenonError as error:
        raise Failure(BUILD, str(error)) from None


class Evaluator:
    """Checks and times candidates in a worker. It first loads the model, and profiles it as it is."""

    def __init__(self, worker: Worker, clock: Callable[[], float] = time.monotonic) -> None:
        self.worker, self.clock = worker, clock
        started = clock()
        self.survey = worker.call(None, Benchmarker.survey)
        self._build_seconds = BUILD_SECONDS + 5 * (clock() - started)
        self.profiles = self.profile(self.survey.selection)
        self.step_seconds = {x: sum(line.seconds for line in profile.lines) for x, profile in self.profiles.items()}

    def profile(self, selection: Selection) -> dict[str, Profile]:
        return {one.workload.bucket: one for [one] in self.worker.call(None, Benchmarker.profiles, [selection])}

    def share_weights(self, ab_pair: AbPair) -> bool:
        return self.worker.call(None, Benchmarker.share_weights, ab_pair)

    def prepare(self, baseline: Selection, candidates: list[tuple[ChoiceKey, Choice]]) -> list[bool]:
        try:
            return self.worker.call(self._build_seconds, Benchmarker.prepare, baseline, candidates)
        except TenonError:  # `build` will find whose fault it is
            return [True] * len(candidates)

    def compile(self, candidates: list[tuple[Selection, str]], thorough: bool = False) -> None:
        try:
            self.worker.call(self._build_seconds, Benchmarker.compile, candidates, thorough)
        except Failure:
            return

    def load(self, ab_pair: AbPair) -> None:
        with _building():
            self.worker.call(None, Benchmarker.load, ab_pair)

    def build(self, selection: Selection, bucket: str, thorough: bool | None = None) -> None:
        with _building():
            self.worker.call(self._build_seconds, Benchmarker.build, selection, bucket, thorough)

    def examine(self, selection: Selection, bucket: str, thorough: bool = False) -> Accuracy:
        """Raises a Failure unless the selection builds, runs and is right."""
        if not self.worker.call(None, Benchmarker.learn_defaults, bucket, thorough).matches_reference:
            raise TenonError(
                "The default kernels do not agree with the reference on this model, so nothing can be judged. "
                "Check its weights with `tenon eval`, and please report it if they are sound."
            )
        if thorough:
            self.compile([(selection, bucket)], thorough)
        self.build(selection, bucket, thorough)
        accuracy = self._run(bucket, Benchmarker.check, selection, bucket, thorough)
        if not accuracy.matches_reference or (self.survey.exact and not accuracy.same_bits):
            self.worker.stop()  # it may have written anywhere
            raise Wrong(accuracy, bucket)
        return accuracy

    def glance(self, ab_pair: AbPair, kernel_key: KernelKey, bucket: str) -> float:
        """A rough ratio for one kernel, which proves nothing."""
        self.build(ab_pair[1], bucket)
        pairs: list[Pair] = []
        while len(pairs) < GLANCE_PAIRS:
            pairs += self._run(bucket, Benchmarker.kernel_pairs, ab_pair, kernel_key, bucket)
        return ratio_of(pairs, KERNEL_CONFIDENCE).median

    def ab_time_kernel(
        self, ab_pair: AbPair, kernel_key: KernelKey, bucket: str, until: float, hasty: bool = True
    ) -> Ratio:
        def measure() -> list[Pair]:
            return self._run(bucket, Benchmarker.kernel_pairs, ab_pair, kernel_key, bucket)

        return self._ab_time(measure, KERNEL_BAR, KERNEL_CONFIDENCE, MAX_KERNEL_PAIRS, until, hasty)

    def ab_time_steps(self, ab_pair: AbPair, bucket: str, until: float, bar: float = 1, hasty: bool = False) -> Ratio:
        def measure() -> list[Pair]:
            return self._run(bucket, Benchmarker.step_pairs, ab_pair, bucket)

        self.load(ab_pair)
        return self._ab_time(measure, bar, STEP_CONFIDENCE, MAX_STEP_PAIRS, until, hasty)

    def turns(self, buckets: list[str], end: float) -> Iterator[tuple[str, float]]:
        """Each bucket, and when its turn is over. Slow steps get longer, and what one leaves goes to the next."""
        weights = [self.step_seconds[bucket] ** 0.5 for bucket in buckets]
        for index, bucket in enumerate(buckets):
            yield bucket, self.clock() + (end - self.clock()) * weights[index] / sum(weights[index:])

    def _ab_time(
        self, measure: Callable[[], list[Pair]], bar: float, confidence: float, most: int, until: float, hasty: bool
    ) -> Ratio:
        """Times A against B until the ratio is clearly on one side of `bar`; if `hasty`, or until B looks slower."""
        pairs: list[Pair] = []
        while True:
            pairs += measure()
            ratio = ratio_of(pairs, confidence)
            looks_lost = (
                hasty
                and len(pairs) >= GLANCE_PAIRS
                and ratio.median < (bar if len(pairs) >= FEWEST_PAIRS else CLEAR_LOSS)
            )
            if ratio.is_above(bar) or ratio.is_below(bar) or looks_lost or len(pairs) >= most or self.clock() >= until:
                return ratio

    def _run(
        self,
        bucket: str,
        method: Callable[Concatenate[Benchmarker, Arguments], Answer],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Answer:
        patience = PATIENCE_SECONDS + PATIENCE_STEPS * self.step_seconds[bucket]
        try:
            return self.worker.call(patience, method, *arguments, **named)
        except Failure:
            raise
        except TenonError as error:  # a fault on a GPU, after which the process cannot use it
            self.worker.stop()
            raise Failure(CRASHED, str(error)) from None
