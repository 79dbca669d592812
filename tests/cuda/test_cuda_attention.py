"""The heads' norms, RoPE, the store and attention, against the reference back end."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from places import both_backends, cases, error, everywhere, random_f16, random_vector

from tenon.backends.cuda.tiling import Tuning
from tenon.core import ops
from tenon.core.state import Paged, pages_for
from tenon.core.step import Chunk

TOKENS = 200
F16 = 2**-8  # queries, keys, values and weights are each rounded to 11 bits, and the softmax magnifies the first two
FP8 = 2**-3  # the same with keys and values of 4 bits


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    normed: bool = False
    adjacent: bool = False
    fp8: bool = False
    tuning: Tuning = field(default_factory=lambda: Tuning(split_pages=1))


SHAPES = {
    "qwen3": Heads(8, 2, 128, normed=True),
    "smollm": Heads(9, 3, 64, adjacent=True),
    "odd-window": Heads(3, 1, 18, window=45),
    "window-of-one": Heads(2, 2, 32, window=1),
    "large-group": Heads(11, 1, 80, window=100),
    "wide": Heads(4, 2, 256, normed=True),
    "fp8": Heads(4, 2, 64, fp8=True),
    "unfused": Heads(4, 2, 32, normed=True, tuning=Tuning(fused=False)),
}


def attention(place, shape, pages, poisoned=False):
    cache = Paged(shape.kv_heads, shape.dim, shape.window)
    tables = [random_f16(TOKENS, n * shape.dim, seed) for seed, n in enumerate([shape.heads, *[shape.kv_heads] * 2])]
    if poisoned:
        for table in tables:
            table.read(0, 1)[:] = 0xFF  # token 0 is NaN
    norms = [random_vector(shape.dim, seed) for seed in range(2)]
    frequencies = (1e4 ** -(np.arange(0, shape.dim, 2) / shape.dim)).astype(np.float32)
    rope = ops.Rope(tuple(frequencies.tolist()), 1.1, shape.adjacent)

    def forward(tokens):
        q, k, v = (ops.embed(tokens, table) for table in tables)
        if shape.normed:
            q, k = ops.rms_norm(q, norms[0], 1e-6), ops.rms_norm(k, norms[1], 1e-5)
        q, k = ops.rope(q, rope), ops.rope(k, rope)
        ops.store(cache, k, v)
        return ops.take_rows(ops.attend(q, cache, shape.dim**-0.5))

    return both_backends(place, forward, tables + norms, tables[0].columns, [cache], pages, shape.fp8, shape.tuning)


def worst_error(backends, steps, seed=0):
    """`steps` gives, step by step, how many tokens each sequence adds. Their pages are shuffled together."""
    random, totals = np.random.default_rng(seed), np.sum(steps, axis=0)
    free = random.permutation(sum(pages_for(total) for total in totals)).tolist()
    pages = [[free.pop() for _ in range(pages_for(total))] for total in totals]
    errors = []
    for counts, starts in zip(steps, np.cumsum(steps, axis=0) - steps, strict=True):
        chunks = [
            Chunk(random.integers(1, TOKENS, count).tolist(), int(start), own, min(count, 60), (), windows=[own])
            for count, start, own in zip(counts, starts, pages, strict=True)
            if count
        ]
        got, expected = (np.concatenate(backend.launch(chunks)()) for backend in backends)
        errors.append(error(got, expected))
    return np.max(errors)


@pytest.mark.parametrize(("place", "name"), cases(*SHAPES, quick=["qwen3", "odd-window", "fp8", "unfused"]))
def test_ragged_steps(place, name):
    steps = [(1, 0, 0), (70, 31, 1), (1, 1, 1), (1, 1, 0), (90, 3, 12), (1, 0, 0), (5, 1, 40), (1, 1, 1)]
    with attention(place, SHAPES[name], pages=12) as backends:
        assert worst_error(backends, steps) < (FP8 if SHAPES[name].fp8 else F16)


@pytest.mark.parametrize(("place", "name"), cases("qwen3", "large-group", "fp8", quick=[]))
def test_long_histories_are_split(place, name):
    steps = [(2000, 30, 0), (1500, 0, 500), (2048, 0, 0), (1, 1, 1), (1, 0, 0), (4, 40, 1), (0, 0, 1)]
    with attention(place, replace(SHAPES[name], tuning=Tuning()), pages=200) as backends:
        assert worst_error(backends, steps) < (FP8 if SHAPES[name].fp8 else F16)


@everywhere
def test_what_an_earlier_sequence_left_in_a_page_is_never_read(place):
    with attention(place, SHAPES["odd-window"], pages=3, poisoned=True) as backends:
        assert np.isnan(backends[0].launch([Chunk([0] * 96, 0, [0, 1, 2], 1, ())])()[0]).all()
        assert worst_error(backends, [(20, 1), (1, 1), (15, 3), (1, 1)]) < F16
