"""Times a layer of each family at its true shape, against its floors and its baseline. Only a few layers are loaded.

python -m bench.gpu.layers [glm-4.7-flash ...]
"""

import argparse
import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import numpy as np

from bench import recording
from tenon import models
from tenon.backends import passes, step_costs
from tenon.backends.cuda import planning
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.choices import Choices
from tenon.backends.cuda.runtime.device import CudaGraph, Launch
from tenon.backends.cuda.runtime.driver import Gpu
from tenon.core.chunk import Chunk
from tenon.core.ir.graph import Model, trace
from tenon.core.kv_cache.spec import pages_for
from tenon.tools import benchmark
from tenon.tools.tune.cuda import TENSOR, CudaAdapter
from tenon.tools.tune.work import Ceilings

PROMPT, DEPTH, VOCAB, CONTEXT = 2048, 128, 1024, 1 << 15
DECODE_STEPS, DECODE_RUNS, PREFILL_RUNS = 8, 20, 3
METHOD = (
    "Microseconds for a layer, on average over a few with the model's own mix of kinds, with random weights: in a "
    f"decode step at depth {DEPTH}, and in a prefill of {PROMPT:,} tokens. Each is the best of several runs by the "
    "GPU's clock, less a step that has no layers. A decode's floor is its bytes at the card's read bandwidth. A "
    "prefill's is the longer of that and its matmuls and attention at cuBLAS's best rate. The baselines are of the "
    "families that the kernels were first tuned on. A shape's own has layers of the same kind and format, and of those "
    "the nearest bytes. Two of Nemotron's layers count as one."
)


class Kind(NamedTuple):
    """Shapes whose layers are alike, and how many layers of each are loaded."""

    quant: str
    baselines: dict[str, int]
    others: dict[str, int]


# Where a router is much of a layer's bytes, there are too many layers for the L2 cache to keep all of theirs.
KINDS = {
    "attention": Kind(
        "bf16",
        dict.fromkeys(("qwen3-1.7b", "llama-3.2-1b", "smollm2-1.7b", "qwen2.5-3b", "llama-3.2-3b", "qwen3-4b"), 16),
        dict.fromkeys(("granite-3.3-2b", "lfm2-1.2b", "smollm3-3b", "phi-4-mini", "qwen3-vl-4b", "ministral-3-3b"), 16),
    ),
    "attention, and norms after sublayers": Kind("bf16", {"gemma-3-4b": 12, "gemma-3-12b": 12}, {"gemma-4-12b": 12}),
    "recurrent": Kind("bf16", {"qwen3.5-0.8b": 12, "qwen3.5-4b": 12}, {"granite-4.0-h-micro": 10}),
    "attention and experts": Kind(
        "q4_0", {"qwen3-30b-a3b": 8, "qwen3-235b-a22b": 4}, {"lfm2-8b-a1b": 8, "glm-4.5-air": 4, "minimax-m2": 4}
    ),
    "recurrent and experts": Kind(
        "q4_0",
        {"qwen3.5-35b-a3b": 40},
        {"qwen3-next-80b-a3b": 32, "granite-4.0-h-tiny": 10, "nemotron-3-nano-30b-a3b": 14},
    ),
    "latent attention and experts": Kind(
        "q4_0",
        {"deepseek-v4-flash": 4},
        {"glm-4.7-flash": 8, "deepseek-v3": 3, "deepseek-v3.2": 3, "kimi-k2": 2, "glm-5": 3, "glm-5.3-flash": 4},
    ),
}
KIND_OF = {shape: kind for kind in KINDS.values() for shape in kind.baselines | kind.others}
# A vocabulary so small that the LM head hardly counts, and none of the first layers that are unlike all the rest.
CHANGES = {"vocab_size": VOCAB, "first_k_dense_replace": 0, "num_dense_layers": 0}
OWN_CHANGES = {"deepseek-v4-flash": {"compress_ratios": [4, 128, 4, 128], "num_hash_layers": 0}}
SUBLAYERS_ARE_LAYERS = {"nemotron-3-nano-30b-a3b"}


class Timing(NamedTuple):
    """Of all the layers that are loaded, in seconds."""

    prefill: float
    decode: float
    decode_bytes: float
    ceilings: Ceilings
    hardware: recording.Hardware


class TimedGpu(Gpu):
    """Notes the launches that it last captured, and times launches by the GPU's own clock."""

    captured: Sequence[Launch] = ()

    def capture(self, launches: Sequence[Launch], pdl: bool) -> CudaGraph:
        self.captured = launches
        return super().capture(launches, pdl)

    def seconds(self, launches: Sequence[Launch], runs: int) -> float:
        """The best of runs that are all queued at once, behind a first, so that none waits for the host."""
        graph = super().capture(launches, pdl=True)
        events = [self._make("cuEventCreate", 0) for _ in range(runs + 1)]
        for event in events:
            self._own(event, "cuEventDestroy_v2")
            graph.replay()
            self._call("cuEventRecord", event, self._stream)
        self._call("cuStreamSynchronize", self._stream)
        graph.discard()
        milliseconds = [ctypes.c_float() for _ in range(runs)]
        for elapsed, start, end in zip(milliseconds, events, events[1:], strict=False):
            self._call("cuEventElapsedTime", ctypes.byref(elapsed), start, end)
        return min(x.value for x in milliseconds) / 1e3


def loaded_layers(shape: str) -> int:
    return (KIND_OF[shape].baselines | KIND_OF[shape].others)[shape]


def counted_layers(shape: str) -> int:
    return loaded_layers(shape) // (2 if shape in SUBLAYERS_ARE_LAYERS else 1)


@functools.cache
def cut_model(shape: str) -> Model:
    config, tensors = models.random_sources(shape, KIND_OF[shape].quant)
    changes = CHANGES | OWN_CHANGES.get(shape, {})
    return models.build(config.with_changes(num_hidden_layers=loaded_layers(shape), **changes), tensors)


def baseline_of(shape: str) -> str:
    """A baseline is its own."""

    def size(shape: str) -> float:
        return math.log(benchmark.weight_bytes(cut_model(shape)) / counted_layers(shape))

    return min(KIND_OF[shape].baselines, key=lambda baseline: abs(size(baseline) - size(shape)))


@contextlib.contextmanager
def opened(model: Model, gpu: TimedGpu) -> Iterator[CudaBackend]:
    """A back end that compiles only what it runs, and takes every token through the last layer too."""
    with (
        mock.patch.object(planning, "edge_buckets", return_value=[]),
        mock.patch.object(passes, "select_outputs_early"),
    ):
        backend = CudaBackend(model, gpu, None, False, selection={})
    with contextlib.closing(backend):
        backend.allocate(backend.layout.slot_pages + (1 + len(backend.layout.windows)) * pages_for(CONTEXT), CONTEXT)
        yield backend


def run_step(backend: CudaBackend, gpu: TimedGpu, start: int, count: int) -> Sequence[Launch]:
    """Runs random tokens of the one sequence that the cache holds. Returns the launches up to the LM head's."""
    slot, pages = backend.layout.slot_pages, pages_for(CONTEXT)
    firsts = [slot + index * pages for index in range(1 + len(backend.layout.windows))]
    table, *window_tables = (list(range(first, first + pages)) for first in firsts)
    tokens = np.random.default_rng(start).integers(VOCAB, size=count).tolist()
    backend.launch([Chunk(tokens, start, table, 1, [], window_tables, list(range(slot)))], choices=Choices({}))()
    names = [getattr(launch.work, "name", "") for launch in gpu.captured]
    return gpu.captured[: names.index("process_logits")]


def layers_seconds(gpu: TimedGpu, launches: Sequence[Launch], steps: int, runs: int) -> float:
    """What a step takes longer than its embedding and its LM head. One CUDA graph holds so many `steps`."""
    whole, ends = (gpu.seconds([*some] * steps, runs) for some in (launches, [launches[0], launches[-1]]))
    return (whole - ends) / steps


def measure(shape: str) -> Timing:
    with opened(model := cut_model(shape), gpu := TimedGpu()) as backend:
        weight_bytes = benchmark.weight_bytes(model, 1, True, backend.packed_weights)
        return Timing(  # the decode comes first, since a prefill's power can lower the clock for a while
            decode=layers_seconds(gpu, run_step(backend, gpu, DEPTH, 1), DECODE_STEPS, DECODE_RUNS),
            prefill=layers_seconds(gpu, run_step(backend, gpu, 0, PROMPT), 1, PREFILL_RUNS),
            decode_bytes=weight_bytes + benchmark.kv_bytes(model, backend, DEPTH, 1),
            ceilings=CudaAdapter(backend, model, Gpu).ceilings(),
            hardware=recording.hardware_of(backend.describe()),
        )


def figures_of(shape: str, timing: Timing, read: float, peak: float) -> dict[str, str]:
    prefill, decode, decode_floor = timing.prefill, timing.decode, timing.decode_bytes / read
    costs = step_costs.step_time(trace(cut_model(shape)), step_costs.Rates(peak, peak, peak, read), 2, ())
    prefill_floor = max(costs.weights, PROMPT * costs.token + PROMPT**2 / 2 * costs.pair)
    scale = 1e6 / counted_layers(shape)
    return {
        "prefill": f"{scale * prefill:,.0f}",
        "prefill's floor": f"{scale * prefill_floor:,.0f}",
        "decode": f"{scale * decode:.1f}",
        "its floor": f"{scale * decode_floor:.1f}",
        "beyond it": f"{scale * (decode - decode_floor):.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    others = [shape for kind in KINDS.values() for shape in kind.others]
    parser.add_argument("shapes", nargs="*", default=others, metavar="SHAPE", help=", ".join(KIND_OF))
    recording.add_flag(parser)
    options = parser.parse_args()
    baselines = {shape: baseline_of(shape) for shape in options.shapes}
    shapes = dict.fromkeys(shape for pair in baselines.items() for shape in reversed(pair))
    with contextlib.closing(Gpu()):  # so that the driver's context lasts from one model to the next
        timings = {shape: measure(shape) for shape in shapes}
    read = max(x.ceilings.bytes_a_second for x in timings.values())
    peak = max(x.ceilings.operations_a_second[TENSOR] for x in timings.values())
    figures = {shape: figures_of(shape, timing, read, peak) for shape, timing in timings.items()}
    table = recording.Recorder("gpu-layers", METHOD, options.record)
    for shape, own in figures.items():
        if shape in others:
            own["its baseline's"] = f"{figures[baselines[shape]]['beyond it']} ({baselines[shape]})"
        table.add(f"{shape} {KIND_OF[shape].quant}", timings[shape].hardware, own)
    print(table)


if __name__ == "__main__":
    main()
