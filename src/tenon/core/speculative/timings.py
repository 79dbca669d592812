"""What steps cost, and whether drafts have been paying for themselves."""

import math
from collections import defaultdict, deque

import numpy as np

TIMING_DECAY = 0.9995  # a timing shrinks by this with each step, until its size looks worth trying again
LEAST_GROWTH = 1.05  # in time, from the largest size that was timed to twice that
RECENT_STEPS = 256  # so often a plain step is timed again, however well drafts pay
FRESH_STEPS = 512  # an older timing is dropped
SAMPLE_STEPS = 4  # a size whose time is well known is timed only so often
ESTIMATE_STEPS = 8  # an estimate serves so many, unless a new size has been timed
FIRST_CREDIT, MOST_CREDIT, MOST_DEBT = 4, 48, 2  # in plain steps
PROBE_SHARE = 0.0075  # of the time may go on a drafter that does not pay, to see whether it has started to
# Python's work round a drafter, from cold caches. Where steps do not overlap, it is lost in their times' noise.
ASKING_SECONDS = 3e-4
CREDIT_DECAY = 0.99  # with each step that drafts, so that old gains do not pay for a long run of small losses


class Timings:
    """Seconds by size. Noise mostly adds time, as does a first run, so low samples count, and never one alone."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=7))
        self.known: dict[int, tuple[float, int]] = {}  # (seconds, the step that measured them)
        self._estimates: list[float] = []
        self._estimated_at = -math.inf

    def add(self, size: int, seconds: float, step: int) -> None:
        samples = self._samples[size]
        if len(samples) == samples.maxlen and step - self.known[size][1] < SAMPLE_STEPS:
            return
        samples.append(seconds)
        if len(samples) > 1:
            lower_third = sorted(samples)[(len(samples) - 1) // 3]
            if step - self.known.get(size, (0, -math.inf))[1] > ESTIMATE_STEPS:
                self._estimated_at = -math.inf
            self.known[size] = min(seconds, lower_third), step

    def recent(self, size: int, step: int) -> float | None:
        seconds, measured_at = self.known.get(size, (None, -math.inf))
        return seconds if step - measured_at < RECENT_STEPS else None

    def estimate(self, step: int) -> list[float]:
        """Seconds by size, up to twice the largest known: those are worth a try. No size is slower than a larger."""
        if step - self._estimated_at >= ESTIMATE_STEPS:
            sizes = sorted(size for size, (_, then) in self.known.items() if step - then < FRESH_STEPS)
            least = math.inf
            seconds: list[float] = []
            for size in reversed(sizes):
                measured, then = self.known[size]
                least = min(least, measured)
                seconds.insert(0, least * TIMING_DECAY ** (step - then))
            self._estimates = _interpolated(sizes, seconds) if sizes else []
            self._estimated_at = step
        return self._estimates


def _interpolated(sizes: list[int], seconds: list[float]) -> list[float]:
    """Seconds for every size from 0. The trend from half the largest size is taken to hold until twice it."""
    largest = sizes[-1]
    at_half = float(np.interp(largest / 2, sizes, seconds))
    at_double = max(3 * seconds[-1] - 2 * at_half, LEAST_GROWTH * seconds[-1])
    estimates: list[float] = np.interp(range(2 * largest + 1), [*sizes, 2 * largest], [*seconds, at_double]).tolist()
    return estimates


class DraftCredit:
    """Decides which steps draft: all of them, until drafts have lost the time that they had saved.

    Where steps overlap, a plain one hides the host's work and one that drafts cannot, so the two kinds are timed apart.
    """

    def __init__(self, overlaps: bool) -> None:
        self.step = 0
        self.has_drafted = False  # in the last step
        self.timings = Timings()  # of steps that draft, by rows
        self._plain_timings = Timings() if overlaps else self.timings
        self._overlaps = overlaps
        self._credit: float = FIRST_CREDIT

    def is_due(self, rows: int) -> bool:
        """Whether the next step drafts. First it has to know what one costs without."""
        return self._credit > 0 and self._plain_timings.recent(rows, self.step) is not None

    def book_plain(self, rows: int, seconds: float) -> None:
        """Learns from a step without the drafter. The first has none to overlap with, which is the drafts' loss."""
        if not (self._overlaps and self.has_drafted):
            self._plain_timings.add(rows, seconds, self.step)
        elif plain := self._plain_timings.recent(rows, self.step):
            self._credit -= min(seconds / plain - 1, 1)
        self._end_step(has_drafted=False)

    def book_drafted(self, rows: int, verified: int, accepted: int, seconds: float, spent: float) -> None:
        """Learns from a step that took `seconds`, after its drafter had `spent` some, and books its usual time.

        Plain steps pay off a debt. A step adds at most twice what asking cost, so no miss silences a cheap drafter.
        """
        self.timings.add(rows + verified, seconds, self.step)
        plain = self._plain_timings.recent(rows, self.step)
        if plain and (usual := self.timings.recent(rows + verified, self.step)):
            spent += 0 if self._overlaps else ASKING_SECONDS
            asking = (max(self.timings.estimate(self.step)[rows], plain) + spent) / plain - 1
            saved = 1 + accepted / rows - (usual + spent) / plain
            least = max(min(self._credit, 0) - 2 * asking, -MOST_DEBT)
            self._credit = min(max(CREDIT_DECAY * self._credit + saved, least), MOST_CREDIT)
        self._end_step(has_drafted=True)

    def _end_step(self, has_drafted: bool) -> None:
        self._credit += PROBE_SHARE
        self.has_drafted = has_drafted
        self.step += 1
