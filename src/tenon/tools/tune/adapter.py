"""What the tuner asks of a back end. `cpu.py` and `cuda.py` are the two adapters."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tenon.backends.tuned.keys import Choice, KernelKey, Parameters, Selection
from tenon.core.backend import Backend, PendingResults
from tenon.core.chunk import Chunk
from tenon.tools.tune.ratio import Pair
from tenon.tools.tune.work import Ceilings, Work

Outline = tuple[Hashable, ...]


@dataclass(frozen=True)
class Span:
    """One run of a kernel within a step."""

    kernel_key: KernelKey
    seconds: float
    work: Work


class BackendAdapter(ABC):
    """Runs a loaded model's steps with any selection whose placement of the weights is the back end's own."""

    device: str
    exact: bool  # a candidate must give the very same bits
    folder: Path  # of the kernels' files
    contract: str  # what an editor must know of any kernel
    backend: Backend
    hardware: str
    selection: Selection  # that the back end was opened with
    weights: KernelKey  # what is chosen once, at loading

    def at_loading(self, placement: Parameters) -> Parameters:
        """The part of a placement that needs a copy of the model of its own."""
        return placement

    @abstractmethod
    def reopened(self, selection: Selection) -> "BackendAdapter":
        """A second copy of the model, placed as `selection` says."""

    @abstractmethod
    def outline(self, selection: Selection, chunks: list[Chunk], kernel_key: KernelKey | None = None) -> Outline:
        """The kernels of a step. Selections with equal outlines run alike, whatever their placements.

        It may leave out those that a change to `kernel_key` would not touch.
        """

    @abstractmethod
    def compile(self, outlines: Sequence[Outline]) -> None:
        """Compiles the kernels of several steps at once, which is quicker than one by one."""

    @abstractmethod
    def runner(self, selection: Selection, chunks: list[Chunk]) -> PendingResults:
        """Does all that can be done ahead, and returns the function that runs the step to its end."""

    def timer(self, selection: Selection, chunks: list[Chunk]) -> Callable[[], float]:
        """Like `runner`, but its function returns the step's seconds."""
        run = self.runner(selection, chunks)
        return lambda: seconds_of(run)

    @abstractmethod
    def spans(self, selection: Selection, chunks: list[Chunk]) -> list[Span]:
        """Runs the step with a timer on each kernel."""

    @abstractmethod
    def kernel_pairs(
        self, ab_pair: tuple[Selection, Selection], kernel_key: KernelKey, chunks: list[Chunk], rng: random.Random
    ) -> list[Pair]:
        """Times the one kernel in which a baseline and a candidate differ, within whole steps, in random order."""

    @abstractmethod
    def stubs(self, kernel_key: KernelKey, choice: Choice, chunks: list[Chunk]) -> list[str]:
        """What the compiler is given for a kernel in this step: its constants, and the line that includes its file."""

    @abstractmethod
    def ceilings(self) -> Ceilings: ...


def seconds_of(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def timed_pair(timers: Sequence[Callable[[], float]], rng: random.Random) -> Pair:
    seconds = {turn: timers[turn]() for turn in rng.sample((0, 1), 2)}
    return seconds[0], seconds[1]
