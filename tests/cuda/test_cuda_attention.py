"""The heads' norms, RoPE, the store and attention in all its forms, against the reference back end."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from platforms import HOPPER, cases, error, everywhere, random_f16, random_vector
from sequences import DRAFTED, LONG, RAGGED, TOKENS, lengths_of, model_of, sequences, worst_error

from tenon import TenonError
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.device import Card
from tenon.core.chunk import InputKind, TokenInput
from tenon.core.ir import ops
from tenon.core.ir.graph import MAIN_PASS, Pass
from tenon.core.kv_cache.spec import Paged
from tenon.formats.weight import Weight

F16 = 2**-8  # queries, keys, values and weights are each rounded to 11 bits, and the softmax magnifies the first two
FP8 = 2**-3  # the same with keys and values of 4 bits
CARD = Card("emulator", "sm_86", 12, 99 << 10)  # has enough processors for KV splits


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    normed: str = ""  # which of q, k and v
    rope: dict = field(default_factory=dict)
    sinks: bool = False
    extent: int = 0
    values: bool = True
    stride: int = 0  # of compressed rows
    first: int = 0
    mask: ops.Mask = ops.Mask.CAUSAL
    shared: bool = False  # a second layer reads the cache
    spans: bool = False  # each norm is of all the heads
    scaled: bool = False  # each token has a factor for its queries
    fp8: bool = False
    tuning: Tuning = field(default_factory=lambda: Tuning(split_pages=1))

    @property
    def bound(self):
        return FP8 if self.fp8 else F16


SHAPES = {
    "qwen3": Heads(8, 2, 128, normed="qk"),
    "smollm": Heads(9, 3, 64, rope={"adjacent": True}),
    "odd-window": Heads(3, 1, 18, window=45, normed="v", sinks=True, extent=20, rope={"before": 4, "after": 2}),
    "window-of-one": Heads(2, 2, 32, window=1),
    "large-group": Heads(11, 1, 80, window=100),
    "fp8": Heads(4, 2, 64, fp8=True, extent=50),
    "unfused": Heads(4, 2, 32, normed="qk", tuning=Tuning(fused=False)),
    "gpt-oss": Heads(16, 2, 64, window=128, sinks=True),
    "qwen3.5": Heads(6, 1, 256, normed="qk", rope={"after": 192}, first=1),
    "shared": Heads(4, 2, 40, window=70, normed="qkv", shared=True, first=37),
    "gemma4-global": Heads(8, 1, 512, normed="qkv", shared=True),
    "odd-wide": Heads(2, 2, 264, extent=9, fp8=True),
    "deepseek": Heads(64, 1, 512, 40, "qk", {"before": 448, "adjacent": True}, sinks=True, values=False, stride=4),
    "compressed": Heads(3, 1, 24, 20, "k", sinks=True, values=False, stride=2),
    "far-compressed": Heads(20, 2, 32, 8, values=False, stride=64, extent=5),
}
WITH_ROW_FACTORS = {
    "minimax": Heads(11, 1, 72, normed="qk", spans=True, rope={"after": 36}),
    "ministral": Heads(2, 1, 32, scaled=True),
    "scaled-and-normed": Heads(2, 2, 32, normed="qk", scaled=True),
    "scaled-and-spanned": Heads(36, 4, 64, normed="qk", spans=True, scaled=True),
}


def rotation(dim, before=0, after=0, **fields):
    rotary_dim = dim - before - after
    frequencies = (1e4 ** -(np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32)
    return ops.Rope(tuple(frequencies.tolist()), 1.1, before=before, after=after, **fields)


def attention(shape):
    dim, keys, rope = shape.dim, shape.kv_heads * shape.dim, rotation(shape.dim, **shape.rope)
    cache = Paged(shape.kv_heads, dim, shape.window, values=shape.values)
    compressed = Paged(1, dim, stride=shape.stride, values=False) if shape.stride else None
    widths = {"q": shape.heads * dim, "k": keys, "v": keys, "row": dim, "bias": shape.heads * shape.extent}
    tables = {name: random_f16(TOKENS, width, seed) for seed, (name, width) in enumerate(widths.items()) if width}
    scales = random_f16(TOKENS, 1, 9)
    norms = {name: random_vector(widths[name] if shape.spans else dim, seed) for seed, name in enumerate(shape.normed)}
    sinks = Weight.of("sinks", np.linspace(-1, 4, shape.heads)) if shape.sinks else None

    def forward(tokens):
        def part(name):
            x = ops.embed(tokens, tables[name])
            return ops.rms_norm(x, norms[name], 0.1 * (1 + "qkv".index(name))) if name in norms else x

        def attend(rope):
            q = ops.rowwise(lambda q, by: q * by, part("q"), ops.embed(tokens, scales)) if shape.scaled else part("q")
            q, bias = ops.rope(q, rope), part("bias") if shape.extent else None
            return ops.attend(q, cache, dim**-0.5, sinks, bias, compressed, mask=shape.mask, first=shape.first)

        ops.store(cache, ops.rope(part("k"), rope), part("v") if shape.values else None)
        if compressed:
            ops.store(compressed, ops.rope(part("row"), replace(rope, stride=shape.stride)))
        y = attend(rope)
        return ops.select_outputs(ops.add(y, attend(replace(rope, shift=1))) if shape.shared else y)

    return model_of(forward, [cache, compressed] if compressed else [cache], widths["q"])


def error_of(platform, shape, steps):
    return worst_error(platform, attention(shape), steps, fp8_cache=shape.fp8, tuning=shape.tuning, card=CARD)


@pytest.mark.parametrize(("platform", "name"), cases(*SHAPES, quick=["qwen3", "odd-window"]))
def test_ragged_steps(platform, name):
    steps = [(1, 0), (37, 2), (1, 1), (9, 1)] if (platform, name) == ("emulator", "deepseek") else RAGGED
    assert error_of(platform, SHAPES[name], steps) < SHAPES[name].bound


@pytest.mark.parametrize(
    ("platform", "name"), cases("odd-window", "qwen3.5", "shared", "compressed", "odd-wide", quick=["odd-window"])
)
def test_drafts_that_are_taken_back(platform, name):
    assert error_of(platform, SHAPES[name], DRAFTED) < SHAPES[name].bound


@pytest.mark.parametrize(("platform", "name"), cases("qwen3", "fp8", "gpt-oss", "gemma4-global", quick=["qwen3"]))
def test_steps_of_whole_pages_whose_chunks_are_not(platform, name):
    assert error_of(platform, SHAPES[name], [(5, 21, 0), (40, 1, 19), (1, 1, 1)]) < SHAPES[name].bound


@pytest.mark.parametrize(
    ("platform", "name"), cases(*WITH_ROW_FACTORS, quick=(), gpu_only=["ministral", "scaled-and-spanned"])
)
def test_a_scale_or_a_norm_of_all_the_heads_takes_no_launch(platform, name):
    shape, steps = WITH_ROW_FACTORS[name], [(5, 1), (30, 2), (1, 1)]
    with sequences(platform, attention(shape), lengths_of(steps), tuning=shape.tuning, card=CARD) as both:
        launches = both.cuda.lowering([both.chunk(0, 1)], both.cuda.choices).launches(0)
        assert "fused_row_ops" not in {launch.work.name for launch in launches}
        assert error(*both.follow(steps)) < F16


@pytest.mark.parametrize(("platform", "dim"), cases(32, 48, quick=(), gpu_only=[48]))
def test_attention_adds_the_biases_that_cublas_leaves(platform, dim, monkeypatch):
    monkeypatch.setattr("tenon.backends.cuda.lowering.launches.MAX_SMALL_STEP_ROWS", 16)
    table, cache, rope = random_f16(TOKENS, 64, 0), Paged(1, dim), rotation(dim)
    weights = [random_f16(heads * dim, 64, seed, 1 / 8) for seed, heads in enumerate((2, 1, 1), 1)]
    biases = [random_vector(weight.rows, seed) for seed, weight in enumerate(weights)]

    def forward(tokens):
        x = ops.embed(tokens, table)
        q, k, v = (ops.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))
        ops.store(cache, ops.rope(k, rope), v)
        return ops.select_outputs(ops.attend(ops.rope(q, rope), cache, dim**-0.5))

    steps, tuning = [(30, 2), (1, 31)], Tuning(mma_dense_tokens=8, wgmma_dense_tokens=0)
    with sequences(platform, model_of(forward, [cache], 2 * dim), lengths_of(steps), tuning=tuning, card=CARD) as both:
        launches = both.cuda.lowering([both.chunk(0, 32)], both.cuda.choices).launches(0)
        assert [getattr(launch.work, "name", "cublas") for launch in launches[:3]] == ["embed", "cublas", "store_kv"]
        assert error(*both.follow(steps)) < F16


@pytest.mark.parametrize(("platform", "name"), cases(*SHAPES, quick=[]))
def test_long_contexts_have_kv_splits(platform, name):
    prefills = [(700, 30, 1), (1, 1, 1)] if name == "deepseek" else LONG  # the reference is slow for so many heads
    steps = [*prefills, ((5, 2), (1, 0), (3, 3)), ((3, 3), 0, 0)]
    assert error_of(platform, replace(SHAPES[name], tuning=Tuning()), steps) < SHAPES[name].bound


@pytest.mark.parametrize(("platform", "name"), cases("fp8", "compressed", quick=()))
def test_short_runs_share_the_kv_splits_of_a_long_context(platform, name):
    assert error_of(platform, SHAPES[name], [(390, 3), (20, 12), (45, 0)]) < SHAPES[name].bound


@pytest.mark.parametrize(("platform", "name"), cases("smollm", "far-compressed", quick=()))
def test_drafts_share_the_kv_splits_of_a_long_context(platform, name):
    steps = [(400, 1), ((5, 2), (2, 2)), ((1, 0), 0), (1, 1)]
    assert error_of(platform, replace(SHAPES[name], window=None), steps) < F16


@pytest.mark.parametrize(("platform", "mask"), cases(ops.Mask.BIDIRECTIONAL, ops.Mask.SHARED, quick=()))
def test_spans_attend_both_ways(platform, mask):
    model = replace(
        attention(Heads(3, 1, 24, window=20, mask=mask, values=mask == ops.Mask.BIDIRECTIONAL)), max_drafts=5
    )
    with sequences(platform, model, [130, 40], tuning=Tuning(split_pages=1), card=CARD) as both:
        for chunks in (
            {
                0: both.chunk(0, 110, bidirectional=[range(3, 9), range(55, 100)]),
                1: both.chunk(0, 5, bidirectional=[range(1, 4)]),
            },
            {0: both.chunk(110, 5, bidirectional=[range(110, 115)]), 1: both.chunk(5, 3)},
            {0: both.chunk(112, 1, bidirectional=[range(90, 115)]), 1: both.chunk(8, 1)},
        ):
            assert error(*both.run(chunks)) < F16


@pytest.mark.parametrize(("platform", "dim"), cases(64, 72, quick=[72]))
def test_a_vision_encoder_attends_over_what_the_pass_before_stored(platform, dim):
    """Embeddings and M-RoPE positions come with the chunks, and the results are rows."""
    cache, width, total = Paged(2, dim), 2 * dim, 100 if platform == "emulator" else 4001
    rope = rotation(dim, axes=(0, 2, 1, 2) * (dim // 8))

    def store(tokens):
        x = ops.input_rows(tokens, 2 * width)
        ops.store(cache, ops.rope(ops.columns(x, 0, width), rope), ops.columns(x, width, 2 * width))
        return ops.columns(x, 1, 4)

    def attend(tokens):
        return ops.attend(ops.rope(ops.input_rows(tokens, width), rope), cache, dim**-0.5, mask=ops.Mask.BIDIRECTIONAL)

    def patches(start, stop, block, columns):
        rows = both.random.normal(size=(stop - start, columns)).astype(np.float32)
        inputs = [TokenInput(InputKind.EMBEDS, 0, rows), TokenInput(InputKind.POSITION_IDS, 1, 20 * rows[1:, :4])]
        return both.chunk(start, stop - start, bidirectional=[range(block)], inputs=inputs)

    with sequences(platform, model_of(store, [cache], 1, extra_passes={"attend": Pass(attend)}), [total, 7]) as both:
        for pass_name, columns in (MAIN_PASS, 2 * width), ("attend", width):
            for start, stop in (0, 1), (1, total // 2), (total // 2, total - 3), (total - 3, total):
                another = {1: patches(0, 7, 7, columns)} if start == 1 else {}
                assert error(*both.run(another | {0: patches(start, stop, total, columns)}, pass_name)) < F16


def indexed(heads, dim, chosen, attends, rope=None):
    """Small whole numbers make every score exact, and many of them equal."""
    random, window = np.random.default_rng(0), Paged(1, dim, 9, values=False)
    index, compressed = (Paged(1, dim, stride=2, values=False) for _ in range(2))
    queries, head_weights, keys = (
        Weight.of("table", random.integers(-2, 3, (TOKENS, width)).astype(np.float32))
        for width in (heads * dim, heads, dim)
    )

    def forward(tokens):
        q, k = ops.embed(tokens, queries), ops.embed(tokens, keys)
        for cache in (index, compressed, window) if attends else (index,):
            ops.store(cache, k)
        ids = ops.index_topk(ops.rope(q, rope) if rope else q, ops.embed(tokens, head_weights), index, chosen)
        return ops.select_outputs(
            ops.attend(q, window, 0.5 / dim**0.5, compressed=compressed, chosen=ids) if attends else ids
        )

    return model_of(forward, [index, compressed, window], heads * dim if attends else chosen)


@pytest.mark.parametrize(("platform", "sizes"), cases((3, 24, 5), (64, 128, 40), quick=[(3, 24, 5)]))
def test_the_indexer_chooses_the_same_rows(platform, sizes):
    steps = RAGGED if platform == "gpu" or sizes[0] == 3 else [(80, 1), (9, 2), (1, 1)]
    with sequences(platform, indexed(*sizes, attends=False), lengths_of(steps)) as both:
        np.testing.assert_array_equal(*both.follow(steps))


@pytest.mark.parametrize(("platform", "sizes"), cases((3, 24, 5), (64, 128, 5), quick=(), gpu_only=[(64, 128, 5)]))
def test_the_indexer_rotates_its_queries(platform, sizes):
    """The scores are then no whole numbers, so rounding may flip a few near-ties."""
    steps, rope = [(60, 1), (1, 1)], rotation(sizes[1], after=8)
    with sequences(platform, indexed(*sizes, attends=False, rope=rope), lengths_of(steps)) as both:
        got, expected = both.follow(steps)
    assert np.all(got == expected, axis=1).mean() > 0.95


@pytest.mark.parametrize(("platform", "chosen"), cases(5, 512, 2048, quick=(), gpu_only=[512]))
def test_the_indexer_splits_and_cuts_long_lists(platform, chosen):
    """The keys are stored by a pass of their own, which spares the emulator a choice for every token."""
    model = indexed(3, 24, chosen, attends=False)
    keys = Weight.of("keys", np.random.default_rng(2).integers(-2, 3, (TOKENS, 24)).astype(np.float32))

    def store(tokens):
        ops.store(model.states[0], x := ops.embed(tokens, keys))
        return ops.columns(x, 1, 2)

    with sequences(platform, replace(model, extra_passes={"store": Pass(store)}), [6200]) as both:
        for start in range(0, 6144, 2048):
            both.run({0: both.chunk(start, 2048)}, "store")
        for start, count in (6144, 1), (6145, 8):
            np.testing.assert_array_equal(*both.run({0: both.chunk(start, count)}))


@pytest.mark.parametrize(("platform", "sizes"), cases((3, 24, 5), (20, 32, 140), quick=()))
def test_attention_over_chosen_rows(platform, sizes):
    steps = [*DRAFTED, (200, 0, 0), (1, 1, 0), ((2, 1), 0, 0)] if sizes[2] > 100 else RAGGED
    assert worst_error(platform, indexed(*sizes, attends=True), steps, tuning=Tuning(split_pages=1), card=CARD) < F16


@pytest.mark.parametrize(("platform", "rows"), cases("compressed", "chosen", quick=(), gpu_only=["compressed"]))
def test_the_latent_flash_kernel_reads_a_second_cache(platform, rows):
    """In whole tiles, in the KV splits of a short prefill and of a decode, and with drafts."""
    shape = Heads(24, 1, 64, 20, "k", sinks=True, values=False, stride=2)
    model = attention(shape) if rows == "compressed" else indexed(3, 64, 140, attends=True)
    steps = [(300, 12), (1, 1), ((5, 2), (2, 2)), (7, 0), (1, 0)]
    card, tuning = replace(HOPPER, processors=16), Tuning(split_pages=1)
    with sequences(platform, replace(model, max_drafts=5), lengths_of(steps), tuning=tuning, card=card) as both:
        launches = both.cuda.lowering([both.chunk(0, 1)], both.cuda.choices).launches(0)
        assert "flash_latent_wgmma" in {launch.work.name for launch in launches}
        assert error(*both.follow(steps)) < F16


@everywhere
def test_a_window_takes_the_same_few_pages_at_any_position(platform):
    with sequences(platform, attention(SHAPES["odd-window"]), [1 << 16]) as both:
        assert both.cuda.layout.sequence_pages(1 << 16) == both.cuda.layout.sequence_pages(100) == 3
        both.run({0: both.chunk(64992, 58)})
        assert error(*both.run({0: both.chunk(65050, 1)})) < F16


@pytest.mark.parametrize("shape", [Heads(1, 1, 514), Heads(3, 1, 19, rope={"after": 1})])
def test_heads_that_the_kernels_cannot_take_are_refused(shape):
    with pytest.raises(TenonError, match=f"heads of {shape.dim} values"):
        error_of("emulator", shape, [(1, 1)])
