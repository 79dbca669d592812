"""Times prefill attention beside cuDNN and FlashAttention-2, which it takes from torch with CUDA.

    python -m bench.gpu.attention [--tokens 32000] [--heads 32/8x128 ...]

The exit status is 1 if, for heads of 128, the kernel for Hopper has less than 90% of cuDNN's rate, or the kernel for
the other cards less than 90% of FlashAttention-2's.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile

from bench import recording
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.driver import Gpu
from tenon.core.chunk import Chunk
from tenon.core.ir import ops
from tenon.core.ir.graph import Model, Value
from tenon.core.kv_cache.spec import Paged, pages_for
from tenon.formats.weight import Weight

ROUNDS, VOCABULARY, STEP_TOKENS = 7, 1024, 2048
METHOD = (
    "TFLOP/s of causal attention over one sequence of random f16 values. The peers take it in one call. Tenon takes it "
    f"in steps of {STEP_TOKENS:,} tokens from shuffled pages, and is charged for its attention kernels alone. All take "
    f"turns, torch's profiler times the kernels, and a figure is the median of {ROUNDS} rounds."
)
TARGET_DIM, TARGET_SHARE = 128, 0.9
MAX_PEER_DIM = 256
OWN_KERNELS = "flash_attention|attention_prefill|merge_split_kv"
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
# The tuning, and whether the cache is FP8. Without PDL, a kernel's time holds no wait for the one before it.
DEFAULT, FORCED_MMA = "Tenon", "Tenon, mma.sync"
VARIANTS = {
    DEFAULT: (Tuning(pdl=False), False),
    "Tenon, FP8 cache": (Tuning(pdl=False), True),
    FORCED_MMA: (Tuning(pdl=False, wgmma_attention=False), False),
    "Tenon, deterministic": (Tuning(pdl=False, deterministic=True), False),
}


def one_layer(heads: int, kv_heads: int, dim: int) -> Model:
    """A model that looks up its queries, keys and values, and attends. It selects no outputs, so every row counts."""
    random, cache = np.random.default_rng(0), Paged(kv_heads, dim)
    queries, keys, values = (
        Weight.of("table", random.standard_normal((VOCABULARY, count * dim), np.float32))
        for count in (heads, kv_heads, kv_heads)
    )

    def forward(tokens: Value) -> Value:
        ops.store(cache, ops.embed(tokens, keys), ops.embed(tokens, values))
        return ops.attend(ops.embed(tokens, queries), cache, dim**-0.5)

    return Model(forward, [cache], [], heads * dim, 1 << 20)


def own_prefill(backend: CudaBackend, count: int) -> Callable[[], object]:
    random = np.random.default_rng(1)
    tokens, pages = random.integers(VOCABULARY, size=count).tolist(), random.permutation(pages_for(count)).tolist()
    backend.allocate(len(pages), count)
    chunks = [Chunk(tokens[at : at + STEP_TOKENS], at, pages, 0, ()) for at in range(0, count, STEP_TOKENS)]
    return lambda: [backend.launch([chunk]) for chunk in chunks][-1]()


def peer_prefill(peer: SDPBackend, inputs: list[torch.Tensor]) -> None:
    with sdpa_kernel(peer):
        torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    torch.cuda.synchronize()


def kernel_seconds(prefill: Callable[[], object], names: str) -> float:
    """The time of those kernels of a prefill whose names match."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        prefill()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = [event for event in json.load(trace)["traceEvents"] if event.get("cat") == "kernel"]
    return sum(event["dur"] for event in events if re.match(names, event["name"])) / 1e6


def rates(heads: int, kv_heads: int, dim: int, tokens: int) -> dict[str, float]:
    """The median TFLOP/s of each variant and peer."""
    with ExitStack() as stack:
        prefills, model = {}, one_layer(heads, kv_heads, dim)
        for name, (tuning, fp8_cache) in VARIANTS.items():
            backend = stack.enter_context(closing(CudaBackend(model, Gpu(), None, fp8_cache, tuning)))
            prefills[name] = own_prefill(backend, tokens)
        if dim <= MAX_PEER_DIM:
            inputs = [torch.randn(1, count, tokens, dim, device="cuda").half() for count in (heads, kv_heads, kv_heads)]
            prefills |= {name: partial(peer_prefill, peer, inputs) for name, peer in PEERS.items()}
        for prefill in prefills.values():
            prefill()
        seconds = {name: [] for name in prefills}
        for _ in range(ROUNDS):
            for name, prefill in prefills.items():
                seconds[name].append(kernel_seconds(prefill, OWN_KERNELS if name in VARIANTS else ""))
    flop = 2 * heads * dim * tokens * (tokens + 1)
    return {name: flop / statistics.median(own) / 1e12 for name, own in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32_000)
    parser.add_argument(
        "--heads", nargs="+", default=["64/8x64", "32/8x128", "16/2x256", "16/2x512"], metavar="QUERY/KVxSIZE"
    )
    recording.add_flag(parser)
    options = parser.parse_args()
    table = recording.Recorder("gpu-attention", METHOD, options.record)
    hardware = recording.gpu(torch.cuda.get_device_name())
    misses = []
    for shape in options.heads:
        heads, kv_heads, dim = map(int, re.split("[/x]", shape))
        own = rates(heads, kv_heads, dim, options.tokens)
        figures = {name: f"{rate:.0f}" for name, rate in own.items()}
        table.add(f"{shape}, {options.tokens:,} tokens", hardware, figures)
        for name, peer in (DEFAULT, "cuDNN"), (FORCED_MMA, "FlashAttention-2"):
            if dim == TARGET_DIM and own[name] < TARGET_SHARE * own[peer]:
                misses.append(f"{name} has {own[name] / own[peer]:.0%} of the rate of {peer}, for {shape}.")
    print(table)
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
