"""The flash kernels of prefill attention, against the reference back end.

Queries, keys and values here are numbers that the cache holds exactly, even in FP8, so the bound is tight.
"""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from platforms import HOPPER, cases, error
from sequences import TOKENS, lengths_of, model_of, sequences

from tenon.backends.cuda.lowering.attention_tiling import NO_SPLITS, split_tiles
from tenon.backends.cuda.lowering.emitter import Emitter
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.device import Card
from tenon.core.ir import ops
from tenon.core.ir.graph import Pass
from tenon.core.kv_cache.spec import Paged
from tenon.formats.weight import Weight

BOUND = 2**-10  # only the softmax's weights are rounded, to 11 bits
H100 = Card("H100", "sm_90", 132, 227 << 10)


@dataclass(frozen=True)
class Layer:
    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    sinks: bool = False
    extent: int = 0
    first: int = 0
    mask: ops.Mask = ops.Mask.CAUSAL
    fp8: bool = False
    values: bool = True  # or else a key is its own
    deviation: float = 4  # of the scores. At 4, a later key often beats the earlier ones by enough for a rescale.


LAYERS = {
    "128": Layer(4, 1, 128),
    "128-fp8": Layer(7, 1, 128, fp8=True, first=1),
    "64-window": Layer(4, 2, 64, window=150, sinks=True),
    "64-fp8": Layer(2, 2, 64, fp8=True, sinks=True),
    "24-bias": Layer(3, 1, 24, extent=140, first=37),
    "72": Layer(2, 2, 72, window=33),
    "160-fp8": Layer(2, 1, 160, fp8=True, window=200),
    "192": Layer(2, 1, 192, extent=9),
    "256": Layer(8, 1, 256, first=1),
    "256-fp8": Layer(4, 2, 256, fp8=True),
    "320-fp8": Layer(2, 1, 320, fp8=True),
    "512": Layer(8, 1, 512),
    "many-heads": Layer(200, 1, 32),
    "latent-576": Layer(128, 1, 576, values=False),
    "latent-512": Layer(20, 1, 512, values=False, first=1),
    "latent-64": Layer(6, 2, 64, values=False, window=100, sinks=True, extent=9),
}
EVERY = [("wgmma", name) for name in LAYERS] + [
    ("mma", name) for name, x in LAYERS.items() if x.values and x.dim <= 256
]
LARGE = [("wgmma", "latent-576"), ("wgmma", "latent-512")]


def on_both_kernels(*names):
    return [(kernel, name) for kernel, name in EVERY if name in names]


def identify(value):
    return "-".join(value) if isinstance(value, tuple) else None


def e4m3_table(width, seed):
    values = np.random.default_rng(seed).normal(size=(TOKENS, width)).astype(np.float16)
    values = (values.view(np.uint16) & 0xFF80).view(np.float16)  # three bits of mantissa
    return Weight.of("table", np.where(abs(values) < 2**-6, 0, values).astype(np.float32))


def model_with(layer):
    """Its extra pass only stores, which makes a long context cheap for the reference."""
    cache = Paged(layer.kv_heads, layer.dim, layer.window, values=layer.values)
    widths = [layer.heads * layer.dim, *[layer.kv_heads * layer.dim] * 2, layer.heads * max(layer.extent, 1)]
    queries, keys, values, biases = (e4m3_table(width, seed) for seed, width in enumerate(widths))
    sinks = Weight.of("sinks", np.linspace(-1, 9, layer.heads)) if layer.sinks else None

    def store(tokens):
        ops.store(cache, key := ops.embed(tokens, keys), ops.embed(tokens, values) if layer.values else None)
        return key

    def forward(tokens):
        store(tokens)
        bias = ops.embed(tokens, biases) if layer.extent else None
        scale = layer.deviation * layer.dim**-0.5
        query = ops.embed(tokens, queries)
        return ops.select_outputs(ops.attend(query, cache, scale, sinks, bias, mask=layer.mask, first=layer.first))

    store_alone = Pass(lambda tokens: ops.columns(store(tokens), 1, 2))
    return model_of(forward, [cache], widths[0], extra_passes={"store": store_alone})


@pytest.fixture(autouse=True)
def as_an_earlier_layer(monkeypatch):
    """The models' one layer attends for every row, and not only for those that have outputs."""
    monkeypatch.setattr(Emitter, "only_outputs_read", lambda self, value: False)


def open_both(platform, kernel, layer, lengths, processors=HOPPER.processors):
    tuning, card = Tuning(wgmma_attention=kernel == "wgmma"), replace(HOPPER, processors=processors)
    return sequences(platform, model_with(layer), lengths, fp8_cache=layer.fp8, tuning=tuning, card=card)


def every_row(both, start, count, **fields):
    return replace(both.chunk(start, count, **fields), num_outputs=min(count, 200))


def kernels_of(both, chunk):
    lowering = both.cuda.lowering([chunk], both.cuda.choices)
    return {launch.work.name for launch in lowering.launches(0)}


def fill(both, tokens):
    for start in range(0, tokens, 2048):
        both.run({0: both.chunk(start, min(2048, tokens - start))}, "store")


@pytest.mark.parametrize(
    ("platform", "case"),
    cases(*EVERY, quick=[("wgmma", "64-window"), ("wgmma", "128-fp8"), ("mma", "24-bias")], gpu_only=LARGE),
    ids=identify,
)
def test_ragged_prefills(platform, case):
    kernel, layer = case[0], LAYERS[case[1]]
    steps = [(41, 9), (20, 0)] if layer.heads * layer.dim > 2000 and platform == "emulator" else [(170, 9), (100, 33)]
    if platform == "gpu":
        steps += [(700, 129), (12, 500)]
    with open_both(platform, kernel, layer, lengths_of(steps)) as both:
        assert f"flash_{'attention' if layer.values else 'latent'}_{kernel}" in kernels_of(both, both.chunk(0, 40))
        assert error(*both.follow(steps)) < BOUND


@pytest.mark.parametrize(
    ("platform", "case"), cases(*on_both_kernels("128", "64-window", "256-fp8", "512"), quick=[]), ids=identify
)
def test_blocks_that_have_several_work_tiles(platform, case):
    layer = replace(LAYERS[case[1]], heads=32, kv_heads=8)
    with open_both(platform, case[0], layer, [1500, 300]) as both:
        assert error(*both.run({0: both.chunk(0, 1200), 1: every_row(both, 0, 190)})) < BOUND
        assert error(*both.run({0: every_row(both, 1200, 300), 1: both.chunk(190, 50)})) < BOUND


@pytest.mark.parametrize(
    ("platform", "case"),
    cases(
        *on_both_kernels("128", "64-fp8", "24-bias", "512", "latent-512"), quick=[("wgmma", "24-bias")], gpu_only=LARGE
    ),
    ids=identify,
)
def test_a_short_prefill_has_kv_splits(platform, case):
    with open_both(platform, case[0], LAYERS[case[1]], [600], processors=12) as both:
        fill(both, 555)
        chunk = replace(both.chunk(555, 21), num_outputs=8)
        assert "merge_split_kv" in kernels_of(both, chunk)
        assert error(*both.run({0: chunk})) < BOUND


@pytest.mark.parametrize(("platform", "kernel"), cases("wgmma", "mma", quick=(), gpu_only=["mma"]))
def test_the_last_layer_attends_only_for_outputs(platform, kernel, monkeypatch):
    monkeypatch.undo()
    with open_both(platform, kernel, Layer(4, 1, 32), [900, 100]) as both:
        fill(both, 300)
        chunk = replace(both.chunk(300, 500), num_outputs=1)
        launches = both.cuda.lowering([chunk], both.cuda.choices).launches(0)
        [flash] = [launch for launch in launches if launch.work.name.startswith("flash")]
        assert flash.arguments[-1] <= Tuning().prefill_splits  # its work tiles: the KV splits of one
        assert error(*both.run({0: chunk})) < BOUND
        ragged = {0: replace(both.chunk(800, 100), num_outputs=70), 1: both.chunk(0, 90)}
        assert error(*both.run(ragged)) < BOUND


@pytest.mark.parametrize(("platform", "kernel"), cases("wgmma", "mma", quick=()))
def test_kv_splits_even_out_the_last_wave(platform, kernel):
    """The step has a few more work tiles than the card has multiprocessors."""
    layer, tokens = (Layer(32, 8, 128), 610) if platform == "gpu" else (Layer(4, 1, 128), 90)
    with open_both(platform, kernel, layer, [5000], processors=2) as both:
        fill(both, 2100)
        chunk = replace(both.chunk(2100, tokens), num_outputs=8)
        assert "merge_split_kv" in kernels_of(both, chunk)
        assert error(*both.run({0: chunk})) < BOUND


@pytest.mark.parametrize(("platform", "kernel"), cases("wgmma", "mma", quick=()))
@pytest.mark.parametrize("mask", [ops.Mask.BIDIRECTIONAL, ops.Mask.SHARED])
def test_bidirectional_spans(platform, kernel, mask):
    with open_both(platform, kernel, Layer(2, 1, 32, window=40, mask=mask), [200]) as both:
        assert error(*both.run({0: every_row(both, 0, 200, bidirectional=[range(3, 9), range(20, 190)])})) < BOUND


@pytest.mark.parametrize(
    ("platform", "case"), cases(*on_both_kernels("128", "64-fp8", "256", "512", "latent-512"), quick=[]), ids=identify
)
@pytest.mark.parametrize("deviation", [1, 4])
def test_a_context_of_70_000_tokens(platform, case, deviation):
    with open_both(platform, case[0], replace(LAYERS[case[1]], deviation=deviation), [70_000]) as both:
        fill(both, 69_900)
        for chunk in both.chunk(69_900, 80), replace(both.chunk(69_980, 20), num_outputs=8):  # whole, and in KV splits
            worst = error(*both.run({0: chunk}))
            print(f"ERROR {case} {deviation} {worst:.1e}")
            assert worst < BOUND


def test_tiles_are_split_only_where_the_card_would_idle():
    def most(blocks, sees_everything=True):
        return split_tiles(H100, Tuning(), blocks, sees_everything).most

    assert [most(blocks) for blocks in (1, 8, 33, 66)] == [16, 16, 4, 2]
    assert [most(blocks) for blocks in (80, 150, 128, 264, 512, 5000)] == [3, 4, 0, 0, 0, 0]
    assert split_tiles(H100, Tuning(), 150, sees_everything=False) == NO_SPLITS
    assert split_tiles(H100, Tuning(prefill_splits=1), 8, sees_everything=True) == NO_SPLITS
