"""Packing, embeddings, matmuls and what is fused into them, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
import tiny_gguf
from platforms import HOPPER, both_backends, cases, error, everywhere, random_f16, random_vector, rows_of, stored

from tenon.backends.cuda.lowering.tiling import tile_wgmma
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.weight_layouts import layout_of
from tenon.backends.cuda.runtime.weights import stack_bytes
from tenon.core.chunk import Chunk
from tenon.core.ir import ops
from tenon.core.ir.formula import silu
from tenon.formats.quant import fp8, nvfp4

FORMATS = [*tiny_gguf.FAST, "fp8", nvfp4.FORMAT, "q4_k128"]
# Rounding to f16 moves a value by up to 2^-11 of itself, and to bf16 by 2^-8. These allow a few such roundings.
F16, BF16 = 2 * 2**-10, 2 * 2**-7
HALVES = Tuning(fp8_activations=False)
MMA = replace(HALVES, mma_dense_tokens=2048, mma_quantised_tokens=2048, wgmma_dense_tokens=0, wgmma_quantised_tokens=0)
CUBLAS = replace(MMA, mma_dense_tokens=1, mma_quantised_tokens=1, dequantised_bytes=64 << 20)
WGMMA = replace(HALVES, mma_dense_tokens=1, wgmma_after_quantised_tokens=1, wgmma_dense_tokens=2048)


def matrix(format, rows, columns, seed=0):
    if encoder := {"fp8": fp8, nvfp4.FORMAT: nvfp4}.get(format):
        values = np.random.default_rng(seed).normal(0, columns**-0.5, (rows, columns)).astype(np.float32)
        return stored(encoder.encode(values).reshape(rows, -1), format, columns)
    return stored(tiny_gguf.random_blocks(format, rows, columns, seed), format, columns)


def logits(backend, tokens):
    """Each token as a sequence of its own."""
    return rows_of(backend, [Chunk([token], 0, [0], 1, ()) for token in tokens])


def mlp(table, format, inner):
    """A biased, gated block with its norm and residual: every kind of prologue and epilogue that a matmul has."""
    width = table.columns
    gate, up, down = matrix(format, inner, width, 1), matrix(format, inner, width, 2), matrix(format, width, inner, 3)
    norm, gate_bias, down_bias = random_vector(width, 4), random_vector(inner, 5), random_vector(width, 6)

    def forward(tokens):
        x = ops.select_outputs(ops.embed(tokens, table))
        h = ops.rms_norm(x, norm, 1e-5)
        gated = ops.rowwise(lambda g, u: silu(g) * u, ops.linear(h, gate, gate_bias), ops.linear(h, up))
        return ops.add(x, ops.linear(gated, down, down_bias))

    return forward, [table, gate, up, down, norm, gate_bias, down_bias], width


@pytest.mark.parametrize(("platform", "format"), cases(*FORMATS, "f32", "iq3_s", "tq1_0"))
def test_every_weight_comes_back_from_the_device(platform, format):
    table = matrix(format, 37, 512)
    with both_backends(platform, lambda tokens: ops.select_outputs(ops.embed(tokens, table)), [table], 512) as (
        cuda,
        _,
    ):
        got, expected = logits(cuda, range(37)), table.values()
    assert (np.abs(got - expected) <= F16 * np.abs(expected).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize(("platform", "format"), cases("fp8", nvfp4.FORMAT, quick=()))
def test_f32_scales_keep_their_bits(platform, format):
    """One token gets a weight in f32. Several get it rounded once to f16, but for four of that type's least steps."""
    table, weight = stored(np.eye(256, dtype=np.float16).view(np.uint8), "f16", 256), matrix(format, 40, 256)
    model = lambda tokens: ops.linear(ops.select_outputs(ops.embed(tokens, table)), weight), [table, weight], 40
    expected = weight.values().T
    with both_backends(platform, *model, tuning=MMA) as (cuda, _):
        for token in 3, 90, 255:
            np.testing.assert_allclose(logits(cuda, [token])[0], expected[token], rtol=2**-22)
        errors = np.abs(logits(cuda, range(0, 256, 8)) - expected[::8])
    assert (errors <= np.abs(expected[::8].astype(np.float16) - expected[::8]) + 2**-22).all()


@pytest.mark.parametrize("format", FORMATS)
def test_formats_stay_about_their_size(format):
    weight = matrix(format, 16, 1024)
    assert stack_bytes((weight,)) <= (1.25 if format == "q2_k" else 1.06) * weight.nbytes


@pytest.mark.parametrize(("platform", "format"), cases(*FORMATS, quick=["bf16", "q4_k"]))
def test_a_gated_block_in_every_format(platform, format):
    model = mlp(matrix(format, 300, 256), format, inner=768)
    counts = [1, 5, 19] if platform == "emulator" else [1, 2, 5, 8, 13, 19, 40, 64, 100, 256]
    for tuning in [MMA, CUBLAS] if platform == "emulator" else [MMA, CUBLAS, WGMMA]:
        with both_backends(platform, *model, tuning=tuning) as (cuda, reference):
            for count in counts[-1:] if tuning is CUBLAS else counts:
                tokens = range(count, 2 * count) if count < 150 else range(count)
                assert error(logits(cuda, tokens), logits(reference, tokens)) < (BF16 if format == "bf16" else F16)


@everywhere
@pytest.mark.parametrize("read_again", [False, True])
def test_cublas_adds_in_place_only_to_a_residual_that_is_spent(platform, read_again):
    table, first, second = (matrix("f16", 128, 128, seed) for seed in range(3))

    def forward(tokens):
        x = ops.select_outputs(ops.embed(tokens, table))
        y = ops.add(x, ops.linear(x, first))
        # A product of y with itself would be a square, whose matmul is in bf16.
        return ops.linear(ops.rowwise(lambda a, b: a + b, y, x if read_again else y), second)

    with both_backends(platform, forward, [table, first, second], 128, tuning=CUBLAS) as (cuda, reference):
        assert error(logits(cuda, range(19)), logits(reference, range(19))) < F16


@pytest.mark.parametrize(("platform", "shape"), cases("54x75", "576x1568", "96x4128", quick=["54x75"]))
def test_sizes_that_fill_no_tile(platform, shape):
    width, inner = map(int, shape.split("x"))
    model = mlp(random_f16(80, width, 0), "f16" if width % 32 else "q5_1", inner)
    with both_backends(platform, *model, tuning=MMA) as (cuda, reference):
        for count in 1, 3, 70:
            assert error(logits(cuda, range(count)), logits(reference, range(count))) < F16


@pytest.mark.parametrize(("platform", "shape"), cases("72x1096", "1024x3072", quick=(), gpu_only=["1024x3072"]))
def test_one_token_through_matrices_in_registers(platform, shape):
    width, inner = map(int, shape.split("x"))
    model = mlp(matrix("bf16", 8, width), "bf16", inner)
    with both_backends(platform, *model, card=replace(HOPPER, processors=50)) as (cuda, reference):
        launches = cuda.lowering([Chunk([7], 0, [0], 1, ())], cuda.choices).launches(0)
        assert [x.work.name for x in launches].count("gemv_registers") == 2
        assert error(logits(cuda, [7]), logits(reference, [7])) < BF16


@pytest.mark.parametrize(("platform", "format"), cases("bf16", "q4_k", "q6_k", quick=[]))
def test_the_tilings_of_a_large_model(platform, format):
    model = mlp(matrix(format, 300, 4096), format, inner=12288)
    expected = None
    for tuning, counts in (Tuning(), [1, 7, 16, 30, 64, 200]), (MMA, [30, 64]), (CUBLAS, [200]):
        with both_backends(platform, *model, tuning=tuning) as (cuda, plain):
            if expected is None:
                expected = rows_of(plain, [Chunk(list(range(200)), 0, [0] * 7, 200, ())])
            for count in counts:
                assert error(logits(cuda, range(count)), expected[:count]) < (BF16 if format == "bf16" else F16)


@pytest.mark.parametrize(("platform", "format"), cases("q4_k", "q8_0", quick=["q4_k"]))
def test_blocks_that_share_the_sum_of_a_row(platform, format):
    model, card = mlp(matrix(format, 300, 1280), format, inner=256), replace(HOPPER, processors=132)
    assert tile_wgmma(card, Tuning(), layout_of(format), 1280, 2, 16, 20).split_k
    with both_backends(platform, *model, card=card) as (cuda, reference):
        assert error(logits(cuda, range(20)), logits(reference, range(20))) < F16


@pytest.mark.parametrize(("platform", "format"), cases("q6_k", "q4_0", "q5_k", "q2_k", "q8_0", quick=["q6_k"]))
def test_quantised_weights_in_a_bf16_model(platform, format):
    """One token adds codes of up to 7 bits to 128, and decodes any others."""
    table, weight = matrix("bf16", 300, 256), matrix(format, 48, 256)

    def forward(tokens):
        return ops.linear(ops.select_outputs(ops.embed(tokens, table)), weight)

    with both_backends(platform, forward, [table, weight], 48) as (cuda, reference):
        assert "bf16" in cuda.describe()["kernels"]
        assert error(logits(cuda, [7]), logits(reference, [7])) < BF16
