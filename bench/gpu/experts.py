"""Times one layer's experts in a prefill, on Hopper's warpgroup instructions and on the kernel of the other cards.

    python -m bench.gpu.experts [--tokens 2048 8192] [--layers qwen3-30b-a3b:q4_0 ...]

The exit status is 1 if a layer is slower than the best published kernel for its shape and format.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

import numpy as np

from bench import recording
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.lowering.tuning import ANY, Tuning
from tenon.backends.cuda.runtime.device import Device, Launch
from tenon.backends.cuda.runtime.driver import Gpu
from tenon.core.chunk import Chunk
from tenon.core.ir import ops
from tenon.core.ir.formula import silu
from tenon.core.ir.graph import Model, Value
from tenon.core.kv_cache.spec import pages_for
from tenon.formats.weight import Weight
from tenon.models.common.shapes import Normal, RandomTensors

ROUNDS, REPEATS, MAX_TOKENS = 5, 8, 8192
METHOD = (
    "Microseconds for one layer's experts, with random weights and uniformly random routing: the sort, the packing of "
    "the inputs, gate and up with SwiGLU, down, and the weighted sum with the residual. A figure is the median of "
    f"{ROUNDS} rounds of {REPEATS} layers in a CUDA graph. The published figures were not measured here: they are the "
    "best of vLLM, SGLang and TensorRT-LLM on an H100, from ai-dynamo/aiconfigurator. FP8 inputs are rounded by the "
    "norm before them, which is not timed. Gemma 4's down projection fills no FP8 blocks, and is Q8_0 there."
)
# Experts, those that a token chooses, the model's width, and an expert's.
SHAPES = {
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "qwen3.5-35b-a3b": (256, 8, 2048, 512),
    "gemma-4-26b-a4b": (128, 8, 2816, 704),
}
PUBLISHED = {
    "gpt-oss-20b:mxfp4": {2048: 773, 8192: 2894},
    "qwen3-30b-a3b:bf16": {2048: 593, 8192: 1305},
    "qwen3.5-35b-a3b:bf16": {2048: 760, 8192: 1222},
    "gemma-4-26b-a4b:bf16": {2048: 736, 8192: 1839},
    "qwen3-30b-a3b:fp8": {2048: 414, 8192: 1118},
    "qwen3.5-35b-a3b:fp8": {2048: 422, 8192: 1073},
    "gemma-4-26b-a4b:fp8": {2048: 502, 8192: 1398},
}
LAYERS = [*PUBLISHED, *(f"{shape}:q4_0" for shape in SHAPES if shape != "gpt-oss-20b")]
DEFAULT = "Tenon"
VARIANTS = {
    DEFAULT: Tuning(fp8_activations=True),
    "Tenon, mma.sync": Tuning(wgmma_expert_load=ANY, fp8_activations=True, fp8_wgmma=False),
}


class LongSteps(CudaBackend):
    step_tokens = MAX_TOKENS


def one_layer(shape: str, format: str) -> Model:
    """A model that looks up its input and its experts, and adds their weighted sum to that input."""
    experts, top_k, width, inner = SHAPES[shape]
    tensors = RandomTensors(format, {}) if format == "fp8" else RandomTensors(None, {"": Normal(format=format)})
    random = np.random.default_rng(0)
    gate, up = (tensors.matrix(name, experts, inner, width) for name in ("gate", "up"))
    down = tensors.matrix("down", experts, width, inner)
    inputs = Weight.of("inputs", random.standard_normal((MAX_TOKENS, width), np.float32))
    choices = Weight.of("choices", np.argsort(random.random((MAX_TOKENS, experts)))[:, :top_k])
    norm = Weight.of("norm", np.ones(width))

    def forward(tokens: Value) -> Value:
        x, ids = ops.embed(tokens, inputs), ops.embed(tokens, choices)
        routing_weights, normed = ops.softmax(ops.gather(x, ids)), ops.rms_norm(x, norm, 1e-5)
        gated = ops.rowwise(lambda g, u: silu(g) * u, ops.experts(normed, ids, gate), ops.experts(normed, ids, up))
        return ops.add(x, ops.mix(routing_weights, ops.experts(gated, ids, down), parts=top_k))

    return Model(forward, [], [gate, up, down], 1, MAX_TOKENS)


def microseconds(device: Device, launches: Sequence[Launch]) -> float:
    graph, done, seconds = device.capture([*launches] * REPEATS, pdl=True), device.fence(), []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        graph.replay()
        done.record()
        done.wait()
        seconds.append(time.perf_counter() - started)
    graph.discard()
    return statistics.median(seconds[1:]) / REPEATS * 1e6


def experts_microseconds(backend: CudaBackend, tokens: int) -> float:
    """The time of a step, less that of its launches before the experts'."""
    chunks, device = [Chunk(list(range(tokens)), 0, [0] * pages_for(tokens), 0, ())], backend.device
    backend.launch(chunks)()  # which leaves the step's description on the device
    lowering = backend.lowering(chunks, backend.choices)
    arena = device.allocate(lowering.arena_bytes)
    launches = lowering.launches(arena)
    first = next(index for index, launch in enumerate(launches) if launch.work.name.startswith("moe_"))
    result = microseconds(device, launches) - microseconds(device, launches[:first])
    device.free(arena)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192], help=f"each at most {MAX_TOKENS}")
    parser.add_argument("--layers", nargs="+", default=LAYERS, metavar="SHAPE:FORMAT")
    recording.add_flag(parser)
    options = parser.parse_args()
    table, misses = recording.Recorder("gpu-experts", METHOD, options.record), []
    for layer in options.layers:
        model = one_layer(*layer.split(":"))
        with ExitStack() as stack:
            backends = {
                name: stack.enter_context(closing(LongSteps(model, Gpu(), None, False, tuning)))
                for name, tuning in VARIANTS.items()
            }
            for backend in backends.values():
                backend.allocate(pages_for(MAX_TOKENS), MAX_TOKENS)
            for tokens in options.tokens:
                times = {name: experts_microseconds(backend, tokens) for name, backend in backends.items()}
                row = f"{layer.replace(':', ' ')}, {tokens:,} tokens"
                if published := PUBLISHED.get(layer, {}).get(tokens):
                    times["best published"] = published
                    if times[DEFAULT] > published:
                        misses.append(f"{row} takes {times[DEFAULT]:,.0f} us, but {published:,} is published.")
                hardware = recording.gpu(backends[DEFAULT].device.card.name)
                table.add(row, hardware, {name: f"{own:,.0f}" for name, own in times.items()})
    print(table)
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
