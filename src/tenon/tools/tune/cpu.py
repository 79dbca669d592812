"""The tuner's adapter for the CPU back end."""

import ctypes
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tenon.backends.cpu import choices, compiler, thread_pool
from tenon.backends.cpu.backend import CpuBackend
from tenon.backends.cpu.lowering import Phase
from tenon.backends.cpu.packing import Matrix
from tenon.backends.tuned.keys import Choice, KernelKey, Selection, bucket_of, placement_of
from tenon.core.backend import PendingResults
from tenon.core.chunk import Chunk
from tenon.core.ir import ops
from tenon.core.ir.graph import Model
from tenon.errors import TenonError
from tenon.tools.tune import work
from tenon.tools.tune.adapter import BackendAdapter, Outline, Span
from tenon.tools.tune.ratio import Pair
from tenon.tools.tune.work import Ceilings, Work

STAMP = compiler.source("stamp.c")
PEAK_TASKS, PEAK_ROUNDS, PEAK_SUMS, PEAK_RUNS = 16, 500_000, 12, 10  # the tasks are for each thread

CONTRACT = """\
A kernel is freestanding C (gnu11), with no system headers. It defines `count_tasks`, `run_task` and `scratch_bytes`, as
`step.h` declares them, and a matmul also `streams`. Any threads run its tasks, in any order. The comment at the top of
its files names its operands.

Its results must keep their very bits, at every row count. So do not reorder or fuse float arithmetic, and do not
change how the weights, the inputs or the KV cache lie in memory: other kernels write those. Integer sums may be
regrouped. Tiles, loop order, unrolling, prefetching and the division into tasks are yours to choose."""


class CpuAdapter(BackendAdapter):
    device = "cpu"
    exact = True
    folder = compiler.KERNELS
    contract = CONTRACT
    backend: CpuBackend

    def __init__(self, backend: CpuBackend, model: Model) -> None:
        self.backend = backend
        self._model = model
        self._phases = backend.programs[0].phases
        self.hardware = backend.hardware
        self.selection = backend.selection
        self.weights = _with_distinct_threads(choices.weights_key(model, backend.usual_target), backend.given_threads)
        self._kernel_keys = choices.keys_of(self._phases)
        self._stamp = compiler.load([STAMP], backend.target)[STAMP]

    def reopened(self, selection: Selection) -> BackendAdapter:
        return CpuAdapter(
            CpuBackend(self._model, self.backend.given_threads, selection, self.backend.q8_cache), self._model
        )

    def outline(self, selection: Selection, chunks: list[Chunk], kernel_key: KernelKey | None = None) -> Outline:
        bucket = bucket_of(work.rows_of(chunks))
        texts = [
            choices.chosen_source(x, selection.get((key, bucket), Choice())) for x, key in self._kernel_keys.items()
        ]
        return frozenset(placement_of(selection).items()), *texts

    def compile(self, outlines: Sequence[Outline]) -> None:
        compiler.load({x for outline in outlines for x in outline if isinstance(x, str)}, self.backend.target)

    def runner(self, selection: Selection, chunks: list[Chunk]) -> PendingResults:
        try:
            table = self.backend.table(zip(self._phases, self._libraries(selection, chunks), strict=True))
        except (AttributeError, ValueError) as error:  # how ctypes says that a name is missing
            raise TenonError(f"A kernel does not define all that it must: {error}. Put that back.") from None
        return lambda: self.backend.run(table, chunks)

    def spans(self, selection: Selection, chunks: list[Chunk]) -> list[Span]:
        seconds = self._seconds(self._libraries(selection, chunks), chunks)
        return [
            Span(self._kernel_keys[phase.source], its_seconds, _work(phase, self._kernel_keys[phase.source], chunks))
            for phase, its_seconds in zip(self._phases, seconds, strict=True)
        ]

    def kernel_pairs(
        self, ab_pair: tuple[Selection, Selection], kernel_key: KernelKey, chunks: list[Chunk], rng: random.Random
    ) -> list[Pair]:
        """Times two kernels in turns from layer to layer, as their bits are the same. One step gives many pairs."""
        libraries = [self._libraries(variant, chunks) for variant in ab_pair]
        indices = [index for index, phase in enumerate(self._phases) if self._kernel_keys[phase.source] == kernel_key]
        steps = 2 if len(indices) == 1 else 1
        turns = (turn for _ in range(steps * len(indices) // 2) for turn in rng.sample((0, 1), 2))
        times: tuple[list[float], list[float]] = [], []
        for _ in range(steps):
            whose = dict(zip(indices, turns, strict=False))
            seconds = self._seconds([libraries[whose.get(at, 0)][at] for at in range(len(self._phases))], chunks)
            for index, turn in whose.items():
                times[turn].append(seconds[index])
        return list(zip(*times, strict=True))

    def stubs(self, kernel_key: KernelKey, choice: Choice, chunks: list[Chunk]) -> list[str]:
        return [
            choices.chosen_source(text, Choice(choice.parameters))
            for text, x in self._kernel_keys.items()
            if x == kernel_key
        ]

    def ceilings(self) -> Ceilings:
        return Ceilings(self.backend.read_ceiling(), {"float": self._peak(False), "int8": self._peak(True)})

    def _libraries(self, selection: Selection, chunks: list[Chunk]) -> list[ctypes.CDLL]:
        by_source = self.backend.kernels(selection)[bucket_of(work.rows_of(chunks))]
        return [by_source[phase.source] for phase in self._phases]

    def _seconds(self, libraries: list[ctypes.CDLL], chunks: list[Chunk]) -> list[float]:
        stamps = np.zeros(len(libraries) + 1, np.int64)
        addresses = itertools.count(stamps.ctypes.data, stamps.itemsize)

        def add_stamp(table: thread_pool.PhaseTable) -> None:
            table.add(self._stamp, [next(addresses)])

        table = self.backend.table(zip(self._phases, libraries, strict=True), add_stamp)
        add_stamp(table)
        self.backend.run(table, chunks)
        seconds: list[float] = (np.diff(stamps) / 1e9).tolist()
        return seconds

    def _peak(self, integers: bool) -> float:
        target = self.backend.target
        tasks = PEAK_TASKS * self.backend.threads
        text = compiler.source("peak.c", INTEGERS=integers, TASKS=tasks, ROUNDS=PEAK_ROUNDS, SUMS=PEAK_SUMS)
        libraries = compiler.load([thread_pool.SOURCE, text], target)
        table = thread_pool.PhaseTable()
        table.add(libraries[text], [0])
        threads = thread_pool.ThreadPool(
            libraries[thread_pool.SOURCE], [libraries[text]], self.backend.threads, samples=0
        )
        seconds = []
        for _ in range(PEAK_RUNS):
            started = time.perf_counter()
            threads.run(table, [])
            seconds.append(time.perf_counter() - started)
        threads.stop()
        return 2 * tasks * PEAK_ROUNDS * PEAK_SUMS * target.lanes * (4 if integers else 1) / min(seconds)


def _with_distinct_threads(weights: KernelKey, given_threads: int | None) -> KernelKey:
    """The search tries one percentage for each thread count, and none if the user has chosen."""
    farthest_first = sorted(weights.space["THREAD_PERCENT"].values, key=lambda percent: -abs(percent - 100))
    by_count = {given_threads or choices.thread_count(percent): percent for percent in farthest_first}
    return replace(weights, searched={"THREAD_PERCENT": tuple(by_count.values())})


def _work(phase: Phase, kernel_key: KernelKey, chunks: list[Chunk]) -> Work:
    matrix = next((operand for operand in phase.operands if isinstance(operand, Matrix)), None)
    match phase.nodes:
        case [node] if matrix and isinstance(node.op, ops.Linear | ops.Experts):
            top_k = node.inputs[1].width if isinstance(node.op, ops.Experts) else 0
            arithmetic = "int8" if matrix.layout.kind == "int" else "float"
            return work.matmul(matrix.weights, work.rows_of(chunks, node.output.outputs_only), arithmetic, top_k)
        case [node] if (
            isinstance(node.op, ops.Attend) and not node.op.compressed and not kernel_key.shape.endswith("merge")
        ):
            return work.attention(node.op.cache, node.output.width // node.op.cache.dim, chunks, 2, "float")
    return Work()
