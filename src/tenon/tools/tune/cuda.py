"""The tuner's adapter for the CUDA back end. It times whole graphs only: a timer between kernels would part them."""

import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tenon.backends.cuda import choices, planning
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.choices import Choices
from tenon.backends.cuda.fusion.program import FusedOp
from tenon.backends.cuda.fusion.row_ops import Experts, Matmul
from tenon.backends.cuda.runtime.device import Device, Gemm, Launch, Type
from tenon.backends.cuda.runtime.kernel import SOURCES, Kernel
from tenon.backends.cuda.stateful.attention import Attention
from tenon.backends.tuned.keys import (
    EVERY_STEP,
    PREFILL,
    Choice,
    KernelKey,
    Parameters,
    Selection,
    bucket_of,
    placement_of,
)
from tenon.core.backend import PendingResults
from tenon.core.chunk import Chunk
from tenon.core.ir.graph import Model
from tenon.tools.tune import work
from tenon.tools.tune.adapter import BackendAdapter, Outline, Span, seconds_of, timed_pair
from tenon.tools.tune.ratio import Pair
from tenon.tools.tune.work import Ceilings, Work

SAMPLING = KernelKey("sample", "", "", "")
SPAN_SECONDS = 0.1
LEAST_SHARE = 0.02  # of a step; a smaller one is mostly the profile's noise
LEAST_SECONDS = 1e-6  # of a fused op, whatever that noise or PDL makes of it
PEAK_RUNS = 4
PEAK_REPEATS = 10
TENSOR = "16-bit"
# The parameters that planning.py reads. Lowering alone reads the others.
AT_LOADING = {"split_pages", "prefill_warps", "flash_mma_row_tiles", "packed_rows", "least_packed_bytes"}

CONTRACT = """\
A kernel is CUDA C++17 for NVRTC, with no system headers. Its grid, its threads, its shared memory and the fields of its
`Args` are set in Python, so keep to them. Do not change how the weights or the pages lie in memory: other kernels write
those. A kernel may start before the one ahead of it has ended, so keep its wait ahead of its first read of an input.

Sums may be reordered, but the logits must stay about as near the reference's as they are."""


class CudaAdapter(BackendAdapter):
    device = "cuda"
    exact = False
    folder = SOURCES
    contract = CONTRACT
    backend: CudaBackend

    def __init__(self, backend: CudaBackend, model: Model, open_device: Callable[[], Device]) -> None:
        self.backend = backend
        self._model = model
        self._open_device = open_device
        self.hardware = backend.hardware
        self.selection = backend.choices.selection
        self.weights = choices.graph_key(model)
        places: dict[KernelKey, list[int]] = {}
        for index, fused in enumerate(backend.targets[0].program.fused_ops):
            places.setdefault(choices.key_of(fused), []).append(index)
        self._repeated = {kernel_key: found[2] for kernel_key, found in places.items() if len(found) > 2}
        self._first_layers = max(self._repeated.values(), default=None)  # so many fused ops
        self._known: list[Choices] = []
        self._shares: dict[str, list[dict[KernelKey, float]]] = {}  # of each profile so far

    def at_loading(self, placement: Parameters) -> Parameters:
        return {name: value for name, value in placement.items() if name in AT_LOADING}

    def reopened(self, selection: Selection) -> BackendAdapter:
        old, device = self.backend, self._open_device()
        settings = {"fp8_activations": old.fp8_activations, "compiles_ahead": False}
        backend = type(old)(self._model, device, None, old.fp8_cache, None, selection, None, **settings)
        return CudaAdapter(backend, self._model, self._open_device)

    def outline(self, selection: Selection, chunks: list[Chunk], kernel_key: KernelKey | None = None) -> Outline:
        """Lowering is slow, and later layers repeat the first. So for a kernel of the layers it stops early."""
        is_in_layers = kernel_key == self.weights or kernel_key in self._repeated
        lowering = self.backend.lowering(
            chunks, self._choices(selection, fused_ops=self._first_layers if is_in_layers else None)
        )
        launches = lowering.launches(0)
        tuning, card = lowering.target.tuning, lowering.target.card
        packed = planning.packable_matrices([replace(x, tuning=tuning) for x in self.backend.targets])
        at_loading = tuning.pdl and card.is_hopper_or_later, tuning.split_pages, len(packed)
        return at_loading, *(x.grid for x in launches), *(x.work for x in launches if isinstance(x.work, Kernel | Gemm))

    def compile(self, outlines: Sequence[Outline]) -> None:
        self.backend.device.enter()
        self.backend.device.load([x for outline in outlines for x in outline if isinstance(x, Kernel)])

    def runner(self, selection: Selection, chunks: list[Chunk]) -> PendingResults:
        launch = self._launcher(self._choices(selection), chunks)
        return lambda: launch()()

    def timer(self, selection: Selection, chunks: list[Chunk]) -> Callable[[], float]:
        """A short step is queued behind another, as in generation. That hides Python's part, which is the noisy one."""
        if bucket_of(work.rows_of(chunks)) == PREFILL:
            return super().timer(selection, chunks)
        launch = self._launcher(self._choices(selection), chunks)

        def seconds() -> float:
            first, second = launch(), launch()
            first()
            return seconds_of(second)

        return seconds

    def _choices(self, selection: Selection, launches: int | None = None, fused_ops: int | None = None) -> Choices:
        """They name every parameter of the graph, as the back end's own may not be the defaults."""
        placement = Choice({**self.weights.defaults, **placement_of(selection)})
        return Choices(selection | {(self.weights, EVERY_STEP): placement}, launches, fused_ops)

    def _launcher(self, wanted: Choices, chunks: list[Chunk]) -> Callable[[], PendingResults]:
        """The back end knows its graphs by the identity of their choices."""
        chosen = next((x for x in self._known if vars(x) == vars(wanted)), wanted)
        if chosen is wanted:
            self._known.append(wanted)
        self.backend.capture(chunks, chosen)
        return lambda: self.backend.launch(chunks, choices=chosen)

    def spans(self, selection: Selection, chunks: list[Chunk]) -> list[Span]:
        """A fused op takes what a graph that ends after it takes longer than one that ends before it.

        Of fused ops that are alike, only the second is timed: that keeps the graphs short, and so their noise small.
        """
        lowering = self.backend.lowering(chunks, self._choices(selection, sys.maxsize))
        fused_ops = {fused: calls for fused, calls in lowering.calls_of.items() if calls}
        alike: dict[KernelKey, list[range]] = {}
        for fused, calls in fused_ops.items():
            alike.setdefault(choices.key_of(fused), []).append(calls)
        timed = {kernel_key: runs[:2][-1] for kernel_key, runs in alike.items()}
        timed[SAMPLING] = range(max(calls.stop for calls in fused_ops.values()), len(lowering.launches(0)))
        stops = {max(stop, 1) for calls in timed.values() for stop in (calls.start, calls.stop)}  # a graph has a launch
        whole = self.runner(selection, chunks)
        needed = {stop: 1 + sum(calls.stop < stop for calls in lowering.calls_of.values()) for stop in stops}
        parts = {stop: self._launcher(self._choices(selection, stop, needed[stop]), chunks) for stop in stops}
        least = dict.fromkeys(stops, math.inf)
        end = time.monotonic() + SPAN_SECONDS
        while math.inf in least.values() or time.monotonic() < end:
            for stop, launch in parts.items():
                whole()  # pushes the first layers' weights out of the cache
                started = time.perf_counter()
                launch()()
                least[stop] = min(least[stop], time.perf_counter() - started)
        seconds = {
            kernel_key: max(least[calls.stop] - least[max(calls.start, 1)], LEAST_SECONDS)
            for kernel_key, calls in timed.items()
        }
        spans = [
            Span(kernel_key := choices.key_of(fused), seconds[kernel_key], self._work(fused, chunks))
            for fused in fused_ops
        ]
        spans.append(Span(SAMPLING, seconds[SAMPLING], Work()))
        step_seconds = sum(span.seconds for span in spans)
        shares = {kernel_key: len(runs) * seconds[kernel_key] / step_seconds for kernel_key, runs in alike.items()}
        self._shares.setdefault(bucket_of(work.rows_of(chunks)), []).append(shares)
        return spans

    def kernel_pairs(
        self, ab_pair: tuple[Selection, Selection], kernel_key: KernelKey, chunks: list[Chunk], rng: random.Random
    ) -> list[Pair]:
        """Times whole steps, less the share that the other kernels had in the profile."""
        if (bucket := bucket_of(work.rows_of(chunks))) not in self._shares:
            self.spans(ab_pair[0], chunks)
        pair = timed_pair([self.timer(variant, chunks) for variant in ab_pair], rng)
        share = statistics.median(shares[kernel_key] for shares in self._shares[bucket])
        others = min(pair) * (1 - max(share, LEAST_SHARE))
        return [(pair[0] - others, pair[1] - others)]

    def stubs(self, kernel_key: KernelKey, choice: Choice, chunks: list[Chunk]) -> list[str]:
        selection = {(kernel_key, bucket_of(work.rows_of(chunks))): Choice(choice.parameters)}
        lowering = self.backend.lowering(chunks, Choices(selection, launches=sys.maxsize))
        launches = lowering.launches(0)
        own = [
            launches[at] for x, calls in lowering.calls_of.items() if choices.key_of(x) == kernel_key for at in calls
        ]
        texts = [f"// A grid of {x.grid}\n{x.work.source}" for x in own if isinstance(x.work, Kernel)]
        return list(dict.fromkeys(texts))

    def ceilings(self) -> Ceilings:
        """The peak bandwidth, and the arithmetic that cuBLAS reaches on a large square GEMM."""
        device = self.backend.device
        device.enter()
        size = 32 * device.card.processors
        matrices = [device.allocate(2 * size * size) for _ in range(3)]
        gemm = Launch(Gemm(size, size, size, Type.F16, Type.F16, size, size, size), (1, 1), matrices)
        seconds = device.best_seconds(gemm, PEAK_RUNS, PEAK_REPEATS)
        for matrix in matrices:
            device.free(matrix)
        return Ceilings(self.backend.read_ceiling(), {TENSOR: 2 * size**3 / seconds})

    def _work(self, fused: FusedOp, chunks: list[Chunk]) -> Work:
        match fused:
            case Matmul() | Experts():
                top_k = fused.ids.width if isinstance(fused, Experts) else 0
                return work.matmul(fused.weights, work.rows_of(chunks, fused.output.outputs_only), TENSOR, top_k)
            case Attention(cache=cache) if not fused.op.compressed:
                value_bytes = 1 if self.backend.fp8_cache and cache.values else 2
                return work.attention(cache, fused.query_heads, chunks, value_bytes, TENSOR)
        return Work()
