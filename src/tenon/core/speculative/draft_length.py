"""Adaptive draft length. From steps' times and acceptance rates so far, it aims for the most tokens a second."""

import math
from collections import Counter
from itertools import accumulate

from tenon.core.speculative.timings import DraftCredit, Timings

MIN_CHANCE = 0.15  # a less likely token would gain less than the timings' noise
CONFIDENCE_BINS = 8
ACCEPTANCE_DECAY = 0.98  # how much a draft token still counts after the next one
FORCED = math.inf  # the confidence in a token where a grammar allows no other
# Beside a prefill no arithmetic is free: a draft token costs a row, and if it is right saves a row and a long wait.
MIN_CHANCE_BESIDE_PREFILL = 0.3
PRIOR_TRIALS = 2  # at first a drafter is believed, as if it had been tried so many times


class AcceptanceRate:
    """How often draft tokens were right, the latest counting most."""

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._accepted = self._tried = 0.0

    def add(self, accepted: bool) -> None:
        self._accepted = self._accepted * ACCEPTANCE_DECAY + int(accepted)
        self._tried = self._tried * ACCEPTANCE_DECAY + 1

    @property
    def value(self) -> float:
        return (self._accepted + PRIOR_TRIALS * self._prior) / (self._tried + PRIOR_TRIALS)


class DraftLengthPolicy:
    """Decides whether a step drafts, for how many rounds, and which draft tokens it verifies.

    In its methods, `rows` is a step's tokens without drafts, `spare` how many more would fit, and `spent` the seconds
    that drafting has taken in this step. A chance is the probability that a draft token is accepted.
    """

    def __init__(self, overlaps: bool) -> None:
        self._overlaps = overlaps  # then asking a drafter is never free, as the device has to wait for the host
        self.credit = DraftCredit(overlaps)
        self._round_timings = Timings(), Timings()  # by requests: of later rounds, and of the first, which may do all
        self._overall = AcceptanceRate(0.7)
        self._by_confidence = [AcceptanceRate((index + 0.5) / CONFIDENCE_BINS) for index in range(CONFIDENCE_BINS)]
        self._forced = AcceptanceRate(1.0)
        self._timing_step = -1  # asks the drafter in any case, to time it

    def is_due(self, rows: int) -> bool:
        """Whether to ask the drafter in this step."""
        return self.credit.is_due(rows) or self.credit.step == self._timing_step

    def is_due_beside_prefill(self) -> bool:
        """A round is short beside a prefill, but the device should wait for it only if drafts have been good."""
        return not self._overlaps or self._overall.value >= MIN_CHANCE_BESIDE_PREFILL

    def is_worth_more(
        self, rows: int, spare: int, chances: list[float], growing: list[list[float]], spent: float
    ) -> bool:
        """Whether more rounds would pay. `growing` has the chances of the drafts that could still get longer."""
        if all(own[-1] < MIN_CHANCE for own in growing):
            return False
        speed_now = self._best_speed(rows, spare, chances, spent)
        rates = [max(_last_rate(own), self._overall.value) for own in growing]
        round_seconds = self._round_seconds(len(growing), is_first=False)
        for rounds in 1, 2:  # the second, since a step's time may go up in stairs
            chances = chances + [own[-1] * rate**rounds for own, rate in zip(growing, rates, strict=True)]
            if self._best_speed(rows, spare, chances, spent + rounds * round_seconds) > speed_now:
                return True
        return False

    def choose(self, rows: int, spare: int, drafts: list[list[float]], spent: float) -> list[int]:
        """How many tokens of each draft to verify. Chances only fall along a draft, so its first are its best."""
        ranked = _ranked(drafts, MIN_CHANCE)[:spare]
        count = self._best(rows, [chance for chance, _ in ranked], spent)[1] if ranked else 0
        return _lengths(ranked[:count], len(drafts))

    def choose_beside_prefill(self, spare: int, drafts: list[list[float]]) -> list[int]:
        return _lengths(_ranked(drafts, MIN_CHANCE_BESIDE_PREFILL)[:spare], len(drafts))

    def chance(self, confidence: float) -> float:
        """How often this drafter has been right when it was so confident."""
        return self._rate_at(confidence).value

    def score(self, outcomes: list[tuple[float, bool]]) -> None:
        """Learns from a draft: each token's confidence, and whether it was right. An empty one counts as a miss."""
        for confidence, accepted in outcomes:
            self._rate_at(confidence).add(accepted)
            self._overall.add(accepted)
        if not outcomes:
            self._overall.add(False)

    def time_round(self, requests: int, seconds: float, is_first: bool) -> float:
        """Learns a round's time, and returns the usual one. After a pause, a drafter first has to catch up."""
        timings, step = self._round_timings[is_first], self.credit.step
        if self.credit.has_drafted or not is_first:
            timings.add(requests, seconds, step)
        elif timings.recent(requests, step) is None:
            self._timing_step = step + 1
        return self._round_seconds(requests, is_first)

    def _best_speed(self, rows: int, spare: int, chances: list[float], spent: float) -> float:
        return self._best(rows, sorted(chances, reverse=True)[:spare], spent)[0]

    def _best(self, rows: int, chances: list[float], spent: float) -> tuple[float, int]:
        """(tokens a second, how many draft tokens to verify for that), given their chances from the largest down."""
        seconds = self.credit.timings.estimate(self.credit.step)[rows:] or [0.0]
        outcomes = zip(accumulate(chances, initial=float(rows)), seconds, strict=False)
        return max((tokens / (cost + spent + 1e-9), count) for count, (tokens, cost) in enumerate(outcomes))

    def _round_seconds(self, requests: int, is_first: bool) -> float:
        """A round's usual time. One for more requests than were ever timed counts as free, so that it gets timed."""
        timings, step = self._round_timings[is_first], self.credit.step
        if recent := timings.recent(requests, step):
            return recent
        seconds = timings.estimate(step)
        return seconds[requests] if requests < len(seconds) else 0

    def _rate_at(self, confidence: float) -> AcceptanceRate:
        if confidence == FORCED:
            return self._forced
        index = min(int(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1) if 0 <= confidence <= 1 else 0
        return self._by_confidence[index]


def _ranked(drafts: list[list[float]], least: float) -> list[tuple[float, int]]:
    """(chance, the index of its draft) for each draft token whose chance is at `least` that, the likeliest first."""
    return sorted(((x, index) for index, chances in enumerate(drafts) for x in chances if x >= least), reverse=True)


def _lengths(chosen: list[tuple[float, int]], drafts: int) -> list[int]:
    counts = Counter(index for _, index in chosen)
    return [counts[index] for index in range(drafts)]


def _last_rate(chances: list[float]) -> float:
    """The chance of a draft's last token, given that all before it are accepted."""
    return chances[-1] / chances[-2] if len(chances) > 1 else chances[-1]
