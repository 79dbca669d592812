"""The ops that work within a row, alone and fused, and f32 matmuls, against the reference."""

import numpy as np
import pytest
from platforms import HOPPER, both_backends, cases, error, everywhere, random_f16, random_vector, rows_of

from tenon.backends.cuda.fusion import row_ops
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.device import Type
from tenon.core.chunk import Chunk, InputKind, TokenInput
from tenon.core.ir import ops
from tenon.core.ir.formula import clip, gelu_tanh, log, maximum, sigmoid, silu, softplus, sqrt, tanh, where
from tenon.core.ir.graph import Graph, Value
from tenon.formats.weight import Weight

TOKENS = 50
F32 = 2e-5  # the card's exponential, sine and division are good to a few parts in a million
F16 = 2 * 2**-10


def random_f32(rows, columns, seed, deviation=1.0):
    return Weight.of("f32", np.random.default_rng(seed).normal(0, deviation, (rows, columns)))


def rotation(pairs, **settings):
    return ops.Rope(tuple(np.float32(100.0 ** -(np.arange(pairs) / pairs)).tolist()), **settings)


def formulas(x, tokens):
    vector, by_head, scalar = random_vector(150, 1), random_vector(5, 2), random_vector(1, 3)
    first = ops.rowwise(lambda x, v, h: softplus(x) * v + tanh(x / 2) * h - gelu_tanh(-x), x, vector, by_head)
    by_row = ops.rowwise(lambda at, token: log(at + 1) + sqrt(token), ops.positions(tokens), tokens)
    narrow = ops.columns(x, 7, 37)
    return ops.rowwise(lambda a, r, n, s: clip(a, 1.5) * r + maximum(n, 0.1) * s, first, by_row, narrow, scalar)


def columns(x, tokens):
    doubled = ops.rowwise(lambda x: 2 * x, x)
    aligned = ops.columns(ops.columns(doubled, 16, 100), 32, 61)
    return ops.concat(ops.columns(x, 3, 10), aligned, ops.concat(*[ops.columns(x, 48, 50)] * 3), ops.total(doubled))


def norms_and_ropes(x, tokens):
    heads = ops.rms_norm(ops.rms_norm(x, random_vector(150, 1), 1e-5), random_vector(50, 2), 0.5)
    return ops.concat(
        ops.rope(heads, rotation(25, magnitude=1.2)),
        ops.rope(heads, rotation(8, after=14)),
        ops.rope(x, rotation(5, before=40, adjacent=True, stride=4)),
        ops.rope(x, rotation(3, before=1, after=3, shift=2)),
    )


def routing(x, tokens):
    ids = ops.topk(ops.add(x, random_vector(150, 1)), 6)
    routing_weights = ops.rowwise(
        lambda a, b: a * b, ops.softmax(ops.gather(x, ids)), ops.embed(ids, random_f32(150, 1, 2))
    )
    few = ops.topk(ops.columns(x, 0, 3), 3)
    return ops.concat(routing_weights, ops.gather(ops.softmax(x), ids), ops.embed(ids, random_f32(150, 5, 3)), few)


def hyper_connections(x, tokens):
    streams, logits = ops.columns(x, 0, 120), ops.columns(x, 120, 150)
    weighted_sum = ops.sinkhorn(ops.columns(logits, 8, 24), 4, 20, 1e-6)
    merged = ops.mix(ops.rowwise(sigmoid, ops.columns(logits, 0, 4)), streams, parts=4)
    mixed = ops.add(ops.mix(weighted_sum, streams, 4, transposed=True), ops.mix(ops.columns(logits, 4, 8), merged, 1))
    by_weight = ops.mix(ops.columns(logits, 0, 6), random_f32(3, 7, 1), parts=3)
    return ops.concat(
        mixed, by_weight, ops.mix(weighted_sum, streams, 4), ops.sinkhorn(ops.columns(x, 0, 9), 3, 1, 0.1)
    )


def wider_than_shared_memory(x, tokens):
    wide = ops.rowwise(lambda x, v: x * v, ops.concat(*[x] * 80), random_vector(12000, 1))
    return ops.add(ops.rms_norm(wide, random_vector(12000, 2), 1e-5), ops.total(ops.softmax(wide)))


def shared_between_blocks(x, tokens):
    return ops.rope(ops.rms_norm(ops.concat(*[x] * 40), random_vector(100, 1), 1e-5), rotation(50))


def too_many_for_one_kernel(x, tokens):
    for seed in range(40):
        x = ops.rms_norm(x, random_vector(150, seed), 1e-5)
    return x


def f32_matmuls(x, tokens):
    """In f16, the scores would be off by a hundred times what the test allows."""
    normed = ops.rms_norm(x, random_vector(150, 1), 1e-5)
    scores = ops.rowwise(sigmoid, ops.linear(normed, random_f32(37, 150, 2, 0.1), random_vector(37, 3)))
    logits, gate = ops.linear(x, random_f32(20, 150, 4, 0.1)), ops.linear(x, random_f32(1, 150, 5, 0.1))
    return ops.concat(ops.gather(scores, ops.topk(scores, 4)), ops.gather(logits, ops.topk(logits, 2)), gate)


def ids_beyond_16_bits(x, tokens):
    table = Weight.of("ids", np.random.default_rng(0).integers(2049, 5000, (TOKENS, 3)).astype(np.float32))
    return ops.embed(ops.embed(tokens, table), random_f32(5000, 2, 1))


def a_packed_table_by_a_choice(x, tokens):
    return ops.embed(ops.topk(x, 1), random_f16(150, 7000, 1))


ROW_OPS = [
    formulas,
    columns,
    norms_and_ropes,
    routing,
    hyper_connections,
    wider_than_shared_memory,
    shared_between_blocks,
    too_many_for_one_kernel,
    f32_matmuls,
    ids_beyond_16_bits,
    a_packed_table_by_a_choice,
]
BY_NAME = {work.__name__: work for work in ROW_OPS}


def backends_of(platform, work, table=None, tuning=None):
    table = table or random_f16(TOKENS, 150, 0)

    def forward(tokens):
        result = work(ops.embed(tokens, table), tokens)
        return ops.select_outputs(
            ops.rowwise(lambda x, token: x + 0 * token, result, tokens)
        )  # so that no row is dropped

    return both_backends(platform, forward, [table], forward(Value(Graph(), 1)).width, tuning=tuning)


def results(backend, count, start=0):
    chunk = Chunk([token % TOKENS for token in range(3, 3 + count)], start, [0] * 8, count, ())
    return rows_of(backend, [chunk])


@pytest.mark.parametrize(("platform", "name"), cases(*BY_NAME, quick=["formulas", "routing", "f32_matmuls"]))
def test_each_op(platform, name):
    """The second step's f32 matmuls go to cuBLAS, narrow as they are."""
    with backends_of(platform, BY_NAME[name], tuning=Tuning(f32_kernel_outputs=0)) as (cuda, reference):
        for count, start in (1, 77), (19, 5):
            assert error(results(cuda, count, start), results(reference, count, start)) < F32


@pytest.mark.parametrize(("platform", "name"), cases("columns", "hyper_connections", quick=()))
def test_each_op_as_a_kernel_of_its_own(platform, name):
    with backends_of(platform, BY_NAME[name], tuning=Tuning(fused=False)) as (cuda, reference):
        assert error(results(cuda, 3), results(reference, 3)) < F32


@pytest.mark.parametrize(
    ("platform", "shape"), cases("150x101", "192x272", "2816x128", quick=(), gpu_only=["2816x128"])
)
def test_a_router_of_many_tokens_on_the_tensor_cores(platform, shape):
    """Columns and rows that fill no block, with a norm and without. bf16 alone would be off by 2^-9."""
    columns, width = map(int, shape.split("x"))
    table, count = random_f16(TOKENS, columns, 0, 300), 150 if platform == "emulator" else 2000

    def forward(tokens):
        x = ops.embed(tokens, table)
        inputs = x, ops.rms_norm(x, random_vector(columns, 1), 1e-5)
        scores = [ops.linear(y, random_f32(width, columns, 2, size)) for y, size in zip(inputs, (1, 300), strict=True)]
        return ops.concat(*scores, *(ops.gather(y, ops.topk(y, 1)) for y in scores))

    tuning = Tuning(bf16x3_after_tokens=64 if platform == "emulator" else 1024)
    with both_backends(platform, forward, [table], 2 * width + 2, tuning=tuning, card=HOPPER) as (cuda, reference):
        chunks = [Chunk([token % TOKENS for token in range(count)], 0, [0] * 64, count, ())]
        names = [getattr(x.work, "name", "") for x in cuda.lowering(chunks, cuda.choices).launches(0)]
        assert names.count("matmul_bf16x3") == 2
        assert error(rows_of(cuda, chunks), rows_of(reference, chunks)) < F32


@pytest.mark.parametrize(("platform", "is_bf16"), cases(True, False, quick=(), gpu_only=[False]))
def test_a_large_router_is_read_in_bf16_only_if_that_is_exact(platform, is_bf16, monkeypatch):
    monkeypatch.setattr(row_ops, "MAX_F32_VALUES", 1000)
    bits = random_f32(37, 150, 2).values().view(np.uint32)
    router = Weight.of("router", (bits >> 16 << 16 if is_bf16 else bits).view(np.float32))

    def work(x, tokens):
        scores = ops.linear(x, router)
        return ops.concat(scores, ops.topk(scores, 1))

    with backends_of(platform, work) as (cuda, reference):
        launches = cuda.lowering([Chunk([0], 0, [0], 1, ())], cuda.choices).launches(0)
        assert any(f"int MATRIX = {Type.BF16:d};" in launch.work.source for launch in launches) == is_bf16
        assert error(results(cuda, 3), results(reference, 3)) < F32


TOP_KS = (1, 70, 70), (1, 600, 600), (7, 5, 5), (2, 300, 3), (1, 290, 10), (8, 32, 2), (3, 70, 70), (1, 512, 32)


@pytest.mark.parametrize(("platform", "sizes"), cases(*TOP_KS, quick=TOP_KS[:1], gpu_only=TOP_KS[5:]))
def test_ties_go_to_the_lower_column_and_nan_comes_last(platform, sizes):
    groups, width, k = sizes
    values = np.random.default_rng(0).choice([np.nan, -np.inf, -1, -0.0, 0, 1, np.inf], (TOKENS, groups * width))
    table = Weight.of("ties", values)
    with backends_of(platform, lambda x, tokens: ops.topk(x, k, groups), table) as (cuda, reference):
        np.testing.assert_array_equal(results(cuda, 2), results(reference, 2))


@everywhere
def test_constants_that_are_not_finite(platform):
    constants = np.inf, -np.inf, np.nan, 1e39, -1e300

    def work(x, tokens):
        return ops.concat(*(ops.rowwise(lambda x, c=c: where(maximum(x, 0), x, c), x) for c in constants))

    with backends_of(platform, work) as (cuda, reference):
        expected = results(reference, 2)
        assert np.isposinf(expected).any() and np.isneginf(expected).any() and np.isnan(expected).any()
        np.testing.assert_array_equal(results(cuda, 2), expected)


@everywhere
def test_embeddings_and_positions_that_the_host_gives(platform):
    random = np.random.default_rng(0)
    rows, positions = (
        random.normal(size=(3, 150)).astype(np.float32),
        random.integers(90, size=(4, 3)).astype(np.float32),
    )
    chunks = [
        Chunk([1, 2], 9, [0], 2, ()),
        Chunk(
            [3] * 7,
            20,
            [0],
            7,
            (),
            inputs=[TokenInput(InputKind.EMBEDS, 1, rows), TokenInput(InputKind.POSITION_IDS, 2, positions)],
        ),
    ]
    rope = rotation(6, after=3, axes=(0, 1, 2, 2, 0, 1))
    with backends_of(platform, lambda x, tokens: ops.rope(ops.merge_embeds(x), rope)) as backends:
        assert error(*(rows_of(backend, chunks) for backend in backends)) < F32


@pytest.mark.parametrize(("platform", "count"), cases(1, 5, 40, quick=()))
def test_a_matmul_takes_in_views_and_repeated_operands(platform, count):
    def work(x, tokens):
        matmul = ops.linear(ops.columns(x, 16, 116), random_f16(60, 100, 1, 0.1))
        operands = ops.columns(x, 32, 92), ops.columns(x, 0, 5), ops.total(x), random_vector(1, 2)
        return ops.rowwise(lambda y, a, b, c, d: silu(y) * b + a * d + c / 10, matmul, *operands)

    with backends_of(platform, work) as (cuda, reference):
        assert error(results(cuda, count), results(reference, count)) < F16


@pytest.mark.parametrize(("platform", "width"), cases(1408, 6144, quick=(), gpu_only=[6144]))
def test_many_rows_are_read_and_written_in_vectors(platform, width):
    """With norms of the row and of heads, a weighted sum, and columns that start at no multiple of a vector."""
    table, gains = random_f16(TOKENS, width, 0), [random_vector(size, 1) for size in (width, 128)]

    def forward(tokens):
        x = ops.embed(tokens, table)
        y = ops.rms_norm(ops.add(x, ops.rms_norm(x, gains[0], 1e-5)), gains[1], 1e-5)
        return ops.concat(y, ops.mix(ops.columns(x, 0, 2), y, parts=2), ops.columns(y, 3, 643))

    with both_backends(platform, forward, [table, *gains], 1, tuning=Tuning(vector_rows=0)) as backends:
        got, expected = (rows_of(backend, [Chunk(list(range(9)), 0, [0], 9, ())]) for backend in backends)
    assert error(got, expected) < F32
