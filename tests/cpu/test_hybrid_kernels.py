"""The kernels of sparse and hybrid models against the reference back end, on every instruction set."""

import numpy as np
import pytest
from probe import Probe, as_input, random, random_weight, rounded

from tenon.backends import reference
from tenon.core.chunk import Checkpoint
from tenon.core.ir import formula, ops
from tenon.core.kv_cache.spec import ConvState, Paged, RecurrentState
from tenon.formats.weight import Weight

pytestmark = pytest.mark.usefixtures("toolchain")


def split(x, *widths):
    ends = np.cumsum(widths).tolist()
    return [ops.columns(x, end - width, end) for end, width in zip(ends, widths, strict=True)]


def check(x, fn, width, states=(), atol=1e-5, rtol=1e-6):
    """Equal to the reference within rounding, and to itself bit for bit however the rows are chunked."""
    probe = Probe(x, fn, width, states, threads=3)
    y = probe.run()
    np.testing.assert_allclose(y, Probe(x, fn, width, states, threads=None).run(), atol=atol, rtol=rtol)
    for sizes in (1,), (3, 1, 31, 2, 4):
        np.testing.assert_array_equal(probe.run(sizes), y)
    if probe.state_slot:
        check_checkpoints(probe, y)


def check_checkpoints(probe, y):
    """One lies just after its chunk's start, and so has rows from before that."""
    probe.run(stop=31)
    chunk = probe.chunk(list(range(31, 70)), 31, 0)
    chunk.checkpoints = [*map(Checkpoint, (32, 64), probe.spare_slots)]
    probe.backend.launch([chunk])()
    for start, probe.state_slot in chunk.checkpoints:
        np.testing.assert_array_equal(probe.run(start=start), y[start:])


def in_f16(x):
    return x.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize(
    "format, outputs, each",
    [("mxfp4", 128, False), ("q4_k", 75, True), ("bf16", 75, False), ("fp8", 64, True), ("q8_0", 64, True)],
)
def test_experts(format, outputs, each):
    weight, width = random_weight(format, 7, outputs, 256), 768 if each else 256
    x, scores, bias = random(50, width), random(50, 7, seed=1), random(7, outputs)
    scores[:, 2], scores[:, 4] = 9, -9  # one expert has every row, and one has none

    def fn(x):
        x, scores = split(x, width, 7)
        return ops.experts(x, ops.topk(scores, 3), weight, Weight.of("bias", bias))

    probe, ids = Probe(np.hstack([x, scores]), fn, 3 * outputs), np.argsort(-scores)[:, :3]
    expected = reference.experts(as_input(x, format), ids, weight.values().reshape(weight.shape)) + bias[ids]
    np.testing.assert_allclose(probe.run(), expected.reshape(50, -1), atol=1e-5)
    np.testing.assert_array_equal(probe.run(sizes=range(1, 8)), probe.run())


def test_experts_that_another_process_has():
    weight, x, bias = random_weight("q8_0", 3, 64, 256), random(20, 256), random(3, 64)
    ids = np.array([[2, 0], [-1, 1], [0, -1], [-1, -1]] * 5)

    def fn(x):
        return ops.experts(*split(x, 256, 2), weight, Weight.of("bias", bias))

    probe = Probe(np.hstack([x, ids]).astype(np.float32), fn, 128)
    expected = reference.experts(rounded(x, 32), ids, weight.values().reshape(weight.shape)) + bias[ids]
    for sizes in (1,), (20,), (3,):
        np.testing.assert_allclose(probe.run(sizes), (expected * (ids >= 0)[..., None]).reshape(20, -1), atol=1e-5)


def test_routing():
    x = np.round(2 * random(40, 37))  # ties, also of 0 with -0
    x[0], x[1, :35] = np.nan, np.nan

    def fn(x):
        ids = ops.topk(x, 5)
        weights = ops.gather(ops.softmax(x), ids)
        return ops.concat(ids, ops.rowwise(lambda weight, total: weight / total, weights, ops.total(weights)))

    check(x, fn, 10, atol=0)
    check(x[:, :36], lambda x: ops.topk(x, 2, groups=3), 6, atol=0)


def test_functions():
    x = np.concatenate([-np.logspace(-8, 1.9, 300), np.logspace(-8, 1.9, 300)]).astype(np.float32).reshape(-1, 20)
    functions = [
        formula.tanh, formula.softplus, formula.sigmoid, formula.sqrt, formula.log,
        lambda x: 1 - formula.clip(x, 7), lambda x: formula.log(x - x),
    ]  # fmt: skip
    check(x, lambda x: ops.concat(*(ops.rowwise(fn, x) for fn in functions)), 140, atol=0, rtol=3e-6)


@pytest.mark.parametrize("dim", [32, 5])
def test_streams(dim):
    matrix, per_stream = Weight.of("matrix", random(4, 9)), Weight.of("per stream", random(4))

    def fn(x):
        logits, weights, streams = split(x, 16, 4, 4 * dim)
        weights_out = ops.sinkhorn(logits, 4, 20, 1e-6)
        mixed = ops.rowwise(lambda a, b, c: a * b + c, ops.mix(weights_out, streams, 4, True), weights, per_stream)
        return ops.concat(mixed, ops.mix(weights, streams, 4), ops.mix(logits, matrix, 4))

    check(random(9, 20 + 4 * dim), fn, 5 * dim + 36)


def test_partial_rope():
    rotations = [ops.Rope((0.5, 0.1, 0.0), after=14), ops.Rope((-0.3, -0.01), 1.1, True, before=16, stride=4)]
    check(random(70, 40), lambda x: ops.concat(*(ops.rope(x, rotation) for rotation in rotations)), 80)


@pytest.mark.parametrize("width", [21, 1100])
def test_short_conv(width):
    conv_state, taps = ConvState(width, 3), Weight.of("taps", random(4, width))
    check(random(70, width), lambda x: ops.short_conv(x, conv_state, taps), width, [conv_state])


@pytest.mark.parametrize("key_dim, value_dim, tiled", [(32, 128, False), (10, 21, True)])
def test_delta_rule(key_dim, value_dim, tiled):
    state, widths = RecurrentState(6, key_dim, value_dim), (2 * key_dim, 2 * key_dim, 6 * value_dim, 6, 6)
    x = random(150, sum(widths))
    x[:, : 4 * key_dim] *= key_dim**-0.5
    x[:, -12:] = np.random.default_rng(0).uniform(0.3, 1, (150, 12))
    check(x, lambda x: ops.delta_rule(*split(x, *widths), state, tiled), 6 * value_dim, [state])


@pytest.mark.slow
def test_a_decay_for_each_channel():
    state, widths = RecurrentState(2, 20, 24, decays=20), (40, 40, 48, 40, 2)
    x = random(80, sum(widths)) / 5
    x[:, -42:] = np.random.default_rng(0).uniform(0.3, 1, (80, 42))
    check(x, lambda x: ops.delta_rule(*split(x, *widths), state), 48, [state])


def test_the_rule_that_never_corrects_is_a_decayed_sum():
    state, widths = RecurrentState(2, 20, 24, corrects=False), (20, 20, 48, 2, 2)
    x = random(80, sum(widths)) / 4
    x[:, -4:] = np.random.default_rng(0).uniform(0.3, 1, (80, 4))

    def fn(x):
        return ops.delta_rule(*split(x, *widths), state)

    check(x, fn, 48, [state])
    q, k, v, decay, beta = np.split(x.astype(np.float64), np.cumsum(widths)[:-1], axis=1)
    logs = np.cumsum(np.log(decay), axis=0).T
    weights = np.tril(np.exp(logs[:, :, None] - logs[:, None]) * (q @ k.T)) * beta.T[:, None]
    expected = np.einsum("hij,jhv->ihv", weights, v.reshape(80, 2, 24))
    np.testing.assert_allclose(Probe(x, fn, 48, [state], threads=None).run(), expected.reshape(80, 48), atol=1e-5)


@pytest.mark.parametrize("dim, group, overlap", [(21, 4, True), (600, 4, True), (32, 128, False)])
def test_compress(dim, group, overlap):
    width = dim * (1 + overlap)
    conv_state, offsets = ConvState(2 * width, group * (1 + overlap) - 1), Weight.of("offsets", random(group, width))
    check(
        random(300, 2 * width),
        lambda x: ops.compress(*split(x, width, width), conv_state, offsets, overlap),
        dim,
        [conv_state],
    )


@pytest.mark.parametrize("window, extent", [(None, 300), (40, 40)])
def test_attention_with_sinks_and_bias(window, extent):
    cache, sinks = Paged(2, 16, window), Weight.of("sinks", 3 * random(4))

    def fn(x):
        q, k, v, bias = split(x, 64, 32, 32, 4 * extent)
        ops.store(cache, k, v)
        return ops.attend(q, cache, 0.3, sinks, bias)

    check(in_f16(random(600, 128 + 4 * extent)), fn, 64, [cache])


@pytest.mark.parametrize("heads, dim, stride", [(32, 32, 128), (3, 21, 2), (4, 16, None)])
def test_attention_where_keys_are_values(heads, dim, stride):
    cache, compressed = Paged(1, dim, 45, values=False), stride and Paged(1, dim, stride=stride, values=False)

    def fn(x):
        q, row, pooled = split(x, heads * dim, dim, dim)
        ops.store(cache, row)
        if compressed:
            ops.store(compressed, pooled)
        return ops.attend(q, cache, 0.3, compressed=compressed)

    check(in_f16(random(600, (heads + 2) * dim)), fn, heads * dim, [cache, compressed] if compressed else [cache])


@pytest.mark.parametrize("k", [7, 270])
def test_attention_to_chosen_rows(k):
    cache, compressed, index = Paged(1, 16, 45, values=False), *(Paged(1, n, None, 2, False) for n in (16, 10))
    widths = 48, 16, 16, 10, 200, 20
    x = in_f16(random(700, sum(widths)))
    x[:, 80:] = np.round(x[:, 80:])  # so that the index's scores are exact, and tie

    def fn(x):
        q, row, pooled, key, index_queries, head_weights = split(x, *widths)
        for state, rows in (cache, row), (compressed, pooled), (index, key):
            ops.store(state, rows)
        chosen = ops.index_topk(index_queries, head_weights, index, k)
        return ops.concat(chosen, ops.attend(q, cache, 0.3, compressed=compressed, chosen=chosen))

    check(x, fn, k + 48, [cache, compressed, index])


def test_token_ids_and_positions_are_values():
    def fn(x):
        tokens = x.graph.nodes[0].inputs[0]
        return ops.concat(x, ops.rowwise(lambda token: 2 * token, tokens), ops.positions(tokens))

    probe = Probe(random(9, 1), fn, 3)
    [result] = probe.backend.launch([probe.chunk([7, 3, 8], 2, 3)])()
    assert result.rows[:, 1:].tolist() == [[14, 2], [6, 3], [16, 4]]
