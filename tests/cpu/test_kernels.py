"""Each CPU kernel against its plain twin, on every instruction set that this processor has."""

import zlib
from dataclasses import replace

import numpy as np
import pytest
import tiny_gguf
from probe import Probe, as_input, random, random_weight, rounded

from tenon.backends import reference
from tenon.backends.cpu import target
from tenon.backends.cpu.layouts import LAYOUTS, Integers
from tenon.backends.grid_formats import GRID_FORMATS
from tenon.core.chunk import NO_TOKEN, unpack_logprob
from tenon.core.ir import formula, ops
from tenon.core.kv_cache.spec import Paged
from tenon.core.sampling import Sampler, Sampling
from tenon.formats.weight import Weight

pytestmark = pytest.mark.usefixtures("toolchain")
# Grid formats have tests of their own. Those with bf16 or f32 scales differ only in how these are loaded.
FORMATS = [format for format in LAYOUTS if format not in GRID_FORMATS and not format.endswith(("_bf16", "_f32"))]
SLOW = "q6_affine", "q8_affine", "q8_zero", "q4_k128_bf16", "q4_k128_f32", "q8_affine_bf16", "q8_zero_f32", "q5_0_f32"
CASES = [*(x for x in FORMATS if x not in SLOW), *(pytest.param(format, marks=pytest.mark.slow) for format in SLOW)]


@pytest.mark.parametrize("format", CASES)
def test_packing_loses_nothing(format):
    weight = random_weight(format, 77, 512)
    np.testing.assert_array_equal(Probe(weight, lambda x: x, 512).run(), weight.values())


@pytest.mark.parametrize("format", CASES)
def test_matmul(format):
    weight, x = random_weight(format, 77, 512), random(45, 512)
    x[0], x[1], x[2], x[3, 5] = 1, -1, 0, 300  # every input at the limit is what overflows a 16-bit sum
    probe = Probe(x, lambda x: ops.linear(x, weight), 77)
    y = probe.run()
    inputs = as_input(x, format)
    size = np.abs(inputs) @ np.abs(weight.values().T)
    assert (np.abs(y - inputs @ weight.values().T) <= 2e-6 * size).all()
    np.testing.assert_array_equal(probe.run(sizes=range(1, 10)), y)


@pytest.mark.parametrize("format", [x for x in FORMATS if isinstance(LAYOUTS[x], Integers) and x != "q8_zero"])
def test_largest_codes_do_not_overflow(format):
    raw = tiny_gguf.random_blocks(format, 77, 512)
    blocks = raw.reshape(77, 512 // LAYOUTS[format].span, -1)
    at = tiny_gguf.SCALE_AT.get(format, 0)
    floats = slice(at, at + (1 if format == "mxfp4" else 4 if LAYOUTS[format].minimum else 2))
    scales = blocks[..., floats].copy()
    for row, byte in enumerate([0xFF, 0x00, 0x80, 0x7F, 0x77]):
        blocks[row] = byte
    blocks[..., floats] = scales
    weight, x = Weight(format, (77, 512), format, lambda start, stop: raw[start:stop]), np.ones((49, 512), np.float32)
    x[1:] = np.tile(1 - 2 * (np.arange(48)[:, None] >> np.arange(4) & 1), 128)  # every pattern of four signs
    values = weight.values().astype(np.float64)
    probe = Probe(x, lambda x: ops.linear(x, weight), 77)
    for sizes in (49,), (6,), (1, 2):
        assert (np.abs(probe.run(sizes) - x @ values.T) <= 1e-5 * np.abs(values).sum(axis=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("format, streams, wide", [("q8_0", 1, 1), ("q8_0", 8, 2), ("q6_k", 2, 2), ("bf16", 2, 4)])
def test_streams_and_widths_keep_the_bits(monkeypatch, format, streams, wide):
    weight, x, usual = random_weight(format, 128, 512), random(45, 512), target.choose()
    expected = Probe(x, lambda x: ops.linear(x, weight), 128).run()
    tile = (
        {"float_tile": (wide, 3)} if format == "bf16" else {} if "amx" in usual.int_matmul else {"int_tile": (wide, 3)}
    )
    monkeypatch.setattr(target, "choose", lambda: replace(usual, streams=streams, **tile))
    probe = Probe(x, lambda x: ops.linear(x, weight), 128)
    for sizes in (1, 7, 37), (45,):
        np.testing.assert_array_equal(probe.run(sizes), expected)


def test_smallest_power_scales():
    raw = tiny_gguf.random_blocks("mxfp4", 77, 512)
    raw[:4, ::17] = np.arange(4)[:, None]
    weight = Weight("mxfp4", (77, 512), "mxfp4", lambda start, stop: raw[start:stop])
    np.testing.assert_array_equal(Probe(weight, lambda x: x, 512).run(), weight.values())


def test_every_finite_f16():
    halves = np.arange(1 << 16, dtype=np.uint16)
    raw = halves[np.isfinite(halves.view(np.float16))].view(np.uint8).reshape(-1, 1024)
    weight = Weight("f16", (len(raw), 512), "f16", lambda start, stop: raw[start:stop])
    np.testing.assert_array_equal(Probe(weight, lambda x: x, 512).run(), weight.values())


def test_a_format_with_no_kernel_is_decoded_with_a_notice(caplog):
    weight = random_weight("tq1_0", 77, 512)
    np.testing.assert_array_equal(Probe(weight, lambda x: x, 512).run(), weight.values().astype(np.float16))
    assert "TQ1_0" in caplog.text and "131 kB" in caplog.text


def test_siblings_of_different_formats_and_odd_sizes():
    a, b, c = (random_weight(format, 75, 256, seed=seed) for seed, format in enumerate(["q4_k", "f16", "q4_k"]))
    x = random(9, 256)

    def fn(x):
        return ops.rowwise(lambda a, b, c: a * b - c, *(ops.linear(x, weight) for weight in (a, b, c)))

    expected = (rounded(x, 256) @ a.values().T) * (x @ b.values().T) - rounded(x, 256) @ c.values().T
    np.testing.assert_allclose(Probe(x, fn, 75).run(), expected, atol=2e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_rounding_does_not_hide_a_damaged_input(bad):
    weight, x = random_weight("q8_0", 77, 512), random(2, 512)
    x[0, 37] = bad
    y = Probe(x, lambda x: ops.linear(x, weight), 77).run()
    assert not np.isfinite(y[0]).any() and np.isfinite(y[1]).all()


@pytest.mark.parametrize("width, size", [(128, 128), (54, 18)])
def test_rms_norm(width, size):
    x, weight = random(9, width) * np.logspace(-4, 4, 9, dtype=np.float32)[:, None], random(size, seed=1)
    y = Probe(x, lambda x: ops.rms_norm(x, Weight.of("norm", weight), 1e-5), width).run()
    np.testing.assert_allclose(y, reference.rms_norm(x, weight, 1e-5), rtol=1e-6)


def test_rowwise():
    x, bias = np.linspace(-120, 120, 75 * 64, dtype=np.float32).reshape(64, 75), random(75)
    y = Probe(x, lambda x: ops.rowwise(lambda x, b: formula.silu(x) * 0.3 / b, x, Weight.of("b", bias)), 75).run()
    np.testing.assert_allclose(y, x / (1 + np.exp(-x.astype(np.float64))) * 0.3 / bias, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("pairs, adjacent", [(32, False), (9, True)])
def test_rope(pairs, adjacent):
    frequencies = (300 * 1e6 ** -np.linspace(0, 1, pairs)).astype(np.float32)  # as a million positions would turn
    rotation, x = ops.Rope(tuple(frequencies.tolist()), 1.2, adjacent), random(4000, 4 * pairs)
    y = Probe(x, lambda x: ops.rope(x, rotation), 4 * pairs).run()
    np.testing.assert_allclose(y, reference.rope(x, rotation, np.arange(4000)[:, None]), atol=2e-6)


def attention_probe(x, heads, cache, threads):
    """Queries, keys and values are columns of x, which matmuls with parts of the identity pick out exactly."""
    ends = np.cumsum([heads, cache.heads]) * cache.dim
    pickers = [Weight.of("picker", part) for part in np.split(np.eye(x.shape[1]), ends)]

    def fn(x):
        q, k, v = (ops.linear(x, picker) for picker in pickers)
        ops.store(cache, k, v)
        return ops.attend(q, cache, 0.3)

    return Probe(x, fn, heads * cache.dim, [cache], threads), np.split(x, ends, axis=1)


@pytest.mark.parametrize(
    "heads, kv_heads, dim, window", [(6, 2, 64, None), (2, 2, 18, 45), (7, 1, 128, 300), (1, 1, 16, 256), (2, 1, 80, 1)]
)
def test_attention(heads, kv_heads, dim, window):
    cache, x = Paged(kv_heads, dim, window), random(800, (heads + 2 * kv_heads) * dim)
    probe, (q, k, v) = attention_probe(x, heads, cache, threads=1)
    k, v = (part.astype(np.float16).astype(np.float32).reshape(-1, kv_heads, dim) for part in (k, v))
    y = probe.run()
    distance = np.arange(800)[:, None] - np.arange(800)
    mask = np.where((distance >= 0) & (distance < (window or 800)), np.float32(0), np.float32(-np.inf))
    np.testing.assert_allclose(y, reference.attend(q, k, v, 0.3, np.tile(mask, (heads, 1, 1))), atol=2e-5)

    probe, _ = attention_probe(x, heads, cache, threads=3)  # few rows and several threads: the keys are split
    for sizes in (1,), (3,), (4, 1, 31, 2):
        np.testing.assert_array_equal(probe.run(sizes), y)


def test_keys_and_values_round_as_numpy_rounds():
    x = random(300, 48) * np.logspace(-9, 4, 300, dtype=np.float32)[:, None]
    x[0, 32:] = 1 + np.arange(16) * 2.0**-11  # every other one is a tie
    x[1, 32:] = 1e9
    probe, (_, _, v) = attention_probe(x, 1, Paged(1, 16, window=1), threads=1)
    np.testing.assert_array_equal(probe.run(), np.clip(v, -65504, 65504).astype(np.float16))


def test_what_a_damaged_sequence_left_in_a_page_harms_nobody():
    x = random(64, 48)
    x[32:] = np.nan
    probe, _ = attention_probe(x, 1, Paged(1, 16, window=1), threads=1)
    clean = probe.run(sizes=(5,), stop=20)
    probe.backend.launch([probe.chunk(list(range(32, 64)), 0, 0)])()
    np.testing.assert_array_equal(probe.run(sizes=(5,), stop=20), clean)


SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.05},
    {"temperature": 50, "top_k": 7},
    {"top_k": 1},
    {"top_p": 0.0},
    {"temperature": 3, "top_p": 0.4},
    {"temperature": 3, "min_p": 0.3},
    {"temperature": 4, "top_k": 40, "top_p": 0.7, "min_p": 0.05},
    {"repetition_penalty": 1.7, "logit_bias": {5: 6.0, 1002: 7.0, 9: -np.inf}},
]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_sampling(settings, masked):
    logits = 3 * random(60, 1003)
    logits[30:] = np.round(logits[30:])  # many ties
    probe, rng = Probe(logits, lambda x: x, 1003), np.random.default_rng(zlib.crc32(str(settings).encode()))
    chunks = []
    for row in range(60):
        sampling = Sampling(**settings, seed=int(rng.integers(2**64, dtype=np.uint64)), logprobs=[None, 0, 20][row % 3])
        sampler = Sampler(sampling, logits[row].argsort()[-5:].tolist(), 1003)
        if masked:  # down to fewer tokens than top_k
            allowed = rng.permutation(1003) <= row**1.5
            sampler.allowed = np.packbits(np.pad(allowed, (0, 21)), bitorder="little").view(np.uint32)
        chunks.append(probe.chunk([row], row, 1, sampler))
    for chunk, result in zip(chunks, probe.backend.launch(chunks)(), strict=True):
        [(token, logprob)] = result.samples
        expected, expected_logprob = reference.sample(logits[chunk.start], chunk.samplers[0], chunk.start + 1)
        assert token == expected
        assert (logprob is None) == (expected_logprob is None)
        if logprob:
            logprob, expected_logprob = unpack_logprob(logprob), unpack_logprob(expected_logprob)
            assert logprob.logprob == pytest.approx(expected_logprob.logprob, abs=1e-5)
            np.testing.assert_allclose(logprob.top, expected_logprob.top, atol=1e-5)


def test_logits_that_are_not_finite_give_no_token():
    logits = random(4, 1003)
    logits[0, 0], logits[1, 1002], logits[2, 500] = np.nan, np.inf, -np.inf
    probe, sampler = Probe(logits, lambda x: x, 1003), Sampler(Sampling(temperature=0), [], 1003)
    results = probe.backend.launch([probe.chunk([row], 0, 1, sampler) for row in range(4)])()
    assert [token for result in results for token, _ in result.samples] == [NO_TOKEN] * 3 + [logits[3].argmax()]
