"""How much to draft. From what steps have cost and how guesses have fared, it aims for the most tokens a second."""

from collections import deque

import numpy as np

FRESH_STEPS = 256  # an older timing is forgotten, and so gets measured again
PROBE_STEPS = 64  # a drafter that does not pay is still asked this often
FREE_SHARE = 0.02  # of a step: a drafter that costs less is always asked
GRADES = 8  # of a drafter's own odds
MEMORY = 0.98  # how much a guess still counts after the next one
HOPE = 2  # at first a drafter is believed, as if it had been tried so many times


class Timings:
    """Seconds by size: the median of the last three. Just one does not count, as a first run may do more."""

    def __init__(self) -> None:
        self._samples: dict[int, tuple[int, deque[float]]] = {}  # by size: the step of the latest, and the seconds
        self.known: dict[int, float] = {}

    def add(self, size: int, seconds: float, step: int) -> None:
        samples = self._samples[size][1] if size in self._samples else deque(maxlen=3)
        samples.append(seconds)
        self._samples[size] = step, samples
        if len(samples) > 1:
            self.known[size] = sorted(samples)[(len(samples) - 1) // 2]

    def forget_before(self, step: int) -> None:
        self._samples = {size: entry for size, entry in self._samples.items() if entry[0] >= step}
        self.known = {size: seconds for size, seconds in self.known.items() if size in self._samples}

    def estimate(self, sizes: range) -> list[float]:
        """Hopeful beyond the largest size that is known, so that larger ones get tried."""
        known = sorted(self.known.items()) or [(1, 0.0)]
        known.append((8 * known[-1][0], 1.5 * known[-1][1]))
        seconds: list[float] = np.interp(sizes, [x for x, _ in known], [y for _, y in known]).tolist()
        return seconds


class Record:
    """How often guesses were right, the latest counting most."""

    def __init__(self, belief: float) -> None:
        self._belief, self._right, self._tried = belief, 0.0, 0.0

    def add(self, right: bool) -> None:
        self._right, self._tried = self._right * MEMORY + right, self._tried * MEMORY + 1

    @property
    def rate(self) -> float:
        return (self._right + HOPE * self._belief) / (self._tried + HOPE)


class Pacer:
    def __init__(self, overlaps: bool) -> None:
        self._overlaps = overlaps  # then asking a drafter is never free, as the device has to wait for the host
        self._steps, self._rounds = Timings(), Timings()  # by rows; by requests
        self._overall, self._grades = Record(0.7), [Record((grade + 0.5) / GRADES) for grade in range(GRADES)]
        self._step = self._last_round = 0

    def is_due(self, requests: int) -> bool:
        """Whether to ask the drafter in this step. First it has to know what a step costs without."""
        if requests not in self._steps.known:
            return False
        cost = self._round_seconds(requests)
        is_free = cost < FREE_SHARE * self._steps.known[requests] and not self._overlaps
        if is_free or self._step - self._last_round >= PROBE_STEPS:
            return True
        return self._best(requests, [self._overall.rate] * requests, cost)[0] > self._best(requests, [], 0)[0]

    def is_worth_more(self, rows: int, spare: int, chances: list[float], open: list[list[float]], spent: float) -> bool:
        """Whether another round would pay. `open` has the chances of the drafts that could still grow."""
        hoped = [own[-1] * max(own[-1] / [1.0, *own][-2], self._overall.rate) for own in open]
        later = self._best(rows, _likeliest(chances + hoped, spare), spent + self._round_seconds(len(open)))
        return later[0] > self._best(rows, _likeliest(chances, spare), spent)[0]

    def choose(self, rows: int, spare: int, drafts: list[list[float]], spent: float) -> list[int]:
        """How many guesses of each draft to check. Chances only fall along a draft, so its first are its best."""
        ranked = sorted((-chance, index) for index, chances in enumerate(drafts) for chance in chances)[:spare]
        chosen = [index for _, index in ranked[: self._best(rows, [-chance for chance, _ in ranked], spent)[1]]]
        return [chosen.count(index) for index in range(len(drafts))]

    def chance(self, odds: float) -> float:
        return self._grade(odds).rate

    def score(self, guesses: list[tuple[float, bool]]) -> None:
        """The odds of a draft's guesses, and whether each was right. Having had none counts as a miss."""
        for odds, right in guesses:
            self._grade(odds).add(right)
            self._overall.add(right)
        if not guesses:
            self._overall.add(False)

    def time_round(self, requests: int, seconds: float) -> float:
        """Returns what such a round usually takes, since this one may have had a long prompt to catch up on."""
        self._rounds.add(requests, seconds, self._step)
        self._last_round = self._step
        return self._round_seconds(requests)

    def time_step(self, rows: int, seconds: float) -> None:
        self._steps.add(rows, seconds, self._step)
        self._step += 1
        if self._step % PROBE_STEPS == 0:
            self._steps.forget_before(self._step - FRESH_STEPS)
            self._rounds.forget_before(self._step - FRESH_STEPS)

    def _best(self, rows: int, chances: list[float], spent: float) -> tuple[float, int]:
        """(tokens a second, how many of the guesses to check for that), given their chances from the largest down."""
        seconds = self._steps.estimate(range(rows, rows + len(chances) + 1))
        tokens, slowest, best = float(rows), 0.0, (0.0, 0)
        for count, (chance, cost) in enumerate(zip([0.0, *chances], seconds, strict=True)):
            tokens, slowest = tokens + chance, max(slowest, cost, 1e-9)  # only noise makes more rows look quicker
            best = max(best, (tokens / (slowest + spent), count))
        return best

    def _round_seconds(self, requests: int) -> float:
        return self._rounds.estimate(range(requests, requests + 1))[0]

    def _grade(self, odds: float) -> Record:
        return self._grades[min(int(odds * GRADES), GRADES - 1) if 0 <= odds <= 1 else 0]


def _likeliest(chances: list[float], count: int) -> list[float]:
    return sorted(chances, reverse=True)[:count]
