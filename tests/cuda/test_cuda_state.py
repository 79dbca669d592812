"""The ops that keep conv and recurrent state, and copies of pages, against the reference back end."""

from dataclasses import replace

import numpy as np
import pytest
from platforms import cases, error, everywhere, random_f16, random_vector
from sequences import DRAFTED, LONG, RAGGED, TOKENS, lengths_of, model_of, sequences, worst_error

from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.core.chunk import Checkpoint
from tenon.core.ir import ops
from tenon.core.ir.formula import exp, sigmoid, silu, softplus
from tenon.core.ir.graph import Pass
from tenon.core.kv_cache.spec import ConvState, Paged, RecurrentState
from tenon.formats.weight import Weight

F32 = 2**-16
F16 = 2**-8  # the chunked delta rule rounds its matmuls' inputs to 11 bits, several in a row


def convolution(width, taps, gated=False):
    table, conv_state = random_f16(TOKENS, width, 0), ConvState(width, taps - 1)
    weight = Weight.of("taps", np.random.default_rng(1).normal(size=(taps, width)))

    def forward(tokens):
        gate = ops.embed(tokens, random_f16(TOKENS, width, 3))
        x = ops.short_conv(ops.embed(tokens, table), conv_state, weight)
        if gated:
            return ops.select_outputs(ops.rowwise(lambda gate, x: silu(gate) * x, gate, x))
        return ops.select_outputs(ops.rowwise(lambda x, bias: silu(x + bias), x, random_vector(width, 2)))

    return model_of(forward, [conv_state], width)


@pytest.mark.parametrize(("platform", "sizes"), cases((520, 4), (131, 2), (8, 33), (24, 3, True), quick=[(520, 4)]))
def test_short_convolutions(platform, sizes):
    for steps in RAGGED, DRAFTED:
        assert worst_error(platform, convolution(*sizes), steps) < F32


def compressor(dim, group, overlap):
    width = dim * (1 + overlap)
    tables, conv_state = (
        [random_f16(TOKENS, width, seed, 2) for seed in range(2)],
        ConvState(2 * width, group * (1 + overlap) - 1),
    )
    offsets = Weight.of("offsets", np.random.default_rng(2).normal(size=(group, width)))

    def forward(tokens):
        return ops.select_outputs(
            ops.compress(*(ops.embed(tokens, table) for table in tables), conv_state, offsets, overlap)
        )

    return model_of(forward, [conv_state], dim)


@pytest.mark.parametrize(
    ("platform", "sizes"), cases((130, 4, True), (24, 128, False), (8, 2, False), quick=[(130, 4, True)])
)
def test_compressors(platform, sizes):
    for steps, drafts in (RAGGED, 0), (DRAFTED, 5):
        with sequences(platform, replace(compressor(*sizes), max_drafts=drafts), lengths_of(steps)) as both:
            got, expected = both.follow(steps)
        assert expected.any()
        np.testing.assert_allclose(got, expected, atol=F32)


def delta_net(key_heads, heads, key_dim, value_dim, tiled, decays=1, corrects=True, gain=1, normed=False):
    """Some heads forget nothing, and some everything. `gain` multiplies beta."""
    state, keys = RecurrentState(heads, key_dim, value_dim, decays, corrects), key_heads * key_dim
    tables = [
        random_f16(TOKENS, width, seed)
        for seed, width in enumerate([keys, keys, heads * value_dim, heads * decays, heads])
    ]
    norms = [Weight.of("norm", random_vector(key_dim, seed).values() / key_dim**0.5) for seed in range(2)]
    head_norm = random_vector(value_dim, 5)
    rates, bias = Weight.of("rates", np.geomspace(1e-3, 100, heads * decays)), random_vector(heads * decays, 3)

    def forward(tokens):
        q, k, v, a, b = (ops.embed(tokens, table) for table in tables)
        q, k = ops.rms_norm(q, norms[0], 0.1), ops.rms_norm(k, norms[1], 0.2)
        decay = ops.rowwise(lambda a, rate, bias: exp(-rate * softplus(a + bias)), a, rates, bias)
        beta = ops.rowwise(lambda b: gain * sigmoid(b), b)
        y = ops.delta_rule(q, k, v, decay, beta, state, tiled)
        if not corrects:  # Mamba-2's skip and gate
            y = ops.rowwise(lambda v, y, skip: (y + gain * skip * v) * sigmoid(v), v, y, random_vector(heads, 4))
        if normed:  # Qwen3.5's norm and gate
            y = ops.rowwise(lambda v, y: y * sigmoid(v), v, ops.rms_norm(y, head_norm, 0.3))
        return ops.select_outputs(y)

    return model_of(forward, [state], heads * value_dim)


NETS = {
    "odd": (2, 4, 12, 20, True, 1, True, 1, True),
    "whole": (1, 5, 32, 32, False),
    "qwen3.5": (1, 3, 128, 128, False, 1, True, 1, True),
    "odd mamba": (1, 10, 20, 24, False, 1, False),
    "nemotron": (2, 16, 128, 64, False, 1, False),
    "odd channels": (1, 2, 36, 20, False, 36),
    "glm": (2, 2, 128, 128, False, 128),
}
LARGE = ["nemotron", "glm"]


@pytest.mark.parametrize(("platform", "name"), cases(*NETS, quick=["odd"], gpu_only=LARGE))
def test_the_delta_rule_with_drafts_and_long_chunks(platform, name):
    assert worst_error(platform, delta_net(*NETS[name]), DRAFTED) < F16


@pytest.mark.parametrize(("platform", "fused"), cases(True, False, quick=()))
def test_the_delta_rule_without_a_log(platform, fused):
    assert worst_error(platform, delta_net(*NETS["whole"]), RAGGED, tuning=Tuning(fused=fused)) < F16


@pytest.mark.parametrize(("platform", "name"), cases("odd", "odd mamba", "odd channels", quick=["odd"]))
def test_short_chunks_go_through_the_delta_rule_in_f32(platform, name):
    steps = [tuple(min(x, 16) if type(x) is int else x for x in step) for step in DRAFTED]
    assert worst_error(platform, delta_net(*NETS[name]), steps) < F32


@pytest.mark.parametrize(("platform", "name"), cases(*NETS, quick=[]))
def test_the_delta_rule_does_not_drift(platform, name):
    assert worst_error(platform, delta_net(*NETS[name]), LONG) < F16


@pytest.mark.parametrize(("platform", "gain"), cases(1e-9, 1e9, quick=()))
def test_mamba_keeps_its_precision_far_outside_the_range_of_f16(platform, gain):
    assert worst_error(platform, delta_net(*NETS["odd mamba"], gain), [(70, 40), (40, 1)]) < F16


@everywhere
def test_a_later_pass_recalls_a_conv_state_and_the_host_reads_it(platform):
    table, conv_state = random_f16(TOKENS, 130, 0), ConvState(130, 2)
    model = model_of(
        lambda tokens: ops.select_outputs(ops.delay(ops.embed(tokens, table), conv_state)),
        [conv_state],
        130,
        max_drafts=3,
        extra_passes={"recall": Pass(lambda tokens: ops.select_outputs(ops.recall(tokens, conv_state, back=2)))},
    )
    with sequences(platform, model, [50, 50, 50]) as both:
        np.testing.assert_array_equal(*both.run({0: both.chunk(0, 40), 1: both.chunk(0, 3), 2: both.chunk(0, 9)}))
        for counts in (1, 1, 1), (2, 1, 2):
            chunks = {i: both.chunk(start, counts[i]) for i, start in enumerate([40, 3, 8])}
            np.testing.assert_array_equal(*both.run(chunks, "recall"))
        np.testing.assert_array_equal(
            *(x.backend.read_conv_state(conv_state, x.tables[0][0], 38) for x in both.holders)
        )


STATEFUL = {
    "convolution": (lambda: convolution(520, 4), None),
    "long convolution": (lambda: convolution(8, 40), None),
    "compressor": (lambda: compressor(130, 4, True), None),
    "wide compressor": (lambda: compressor(24, 128, False), None),
    "delta rule": (lambda: delta_net(*NETS["odd"]), None),
    "delta rule of qwen3.5": (lambda: delta_net(*NETS["qwen3.5"]), None),
    "delta rule of mamba": (lambda: delta_net(*NETS["odd mamba"]), None),
    "deterministic delta rule": (lambda: delta_net(*NETS["odd"]), Tuning(deterministic=True)),
}
LARGE_STATEFUL = ["long convolution", "wide compressor", "delta rule of qwen3.5"]


@pytest.mark.parametrize(
    ("platform", "name"),
    cases(*STATEFUL, quick=["convolution", "compressor", "delta rule"], gpu_only=LARGE_STATEFUL),
)
def test_a_sequence_goes_on_from_each_checkpoint_of_a_chunk(platform, name):
    """Sequence 0 leaves checkpoints in the others' slots: just after its chunk's start, far in, and in a short one."""
    make, tuning = STATEFUL[name]
    positions = {1: 32, 2: 96, 3: 128}
    with sequences(platform, replace(make(), max_drafts=5), [200] * 4, tuning=tuning) as both:
        both.run({0: both.chunk(0, 28)})
        both.run({0: both.chunk(28, 5, num_drafts=4)})
        for chunk in both.chunk(31, 95), both.chunk(126, 4):
            for holder in both.holders:
                inside = [i for i, position in positions.items() if chunk.start < position < chunk.end]
                checkpoints = [Checkpoint(positions[i], holder.tables[i][0]) for i in inside]
                holder.backend.launch([holder.with_pages(0, replace(chunk, checkpoints=checkpoints))])()
        got, expected = both.run({i: both.chunk(start, 40) for i, start in ({0: 130} | positions).items()})
    assert expected.any()
    np.testing.assert_allclose(got, expected, atol=(F16 if name.startswith("delta") else F32) * abs(expected).max())


@pytest.mark.parametrize(("platform", "kind"), cases("slot", "block-table", quick=["slot"]))
def test_copies_are_made_in_order_before_the_step(platform, kind):
    """Sequence 2 goes on from sequence 0's state, which reaches it by way of sequence 1's pages."""
    table, caches = random_f16(TOKENS, 32, 0), [Paged(1, 32), Paged(1, 32)]

    def attend(tokens):
        x = ops.embed(tokens, table)
        for cache in caches:
            ops.store(cache, x, x)
            x = ops.attend(x, cache, 0.1)
        return ops.select_outputs(x)

    model = replace(convolution(520, 4), max_drafts=5) if kind == "slot" else model_of(attend, caches, 32)
    with sequences(platform, model, [64] * 3) as both:
        both.run({0: both.chunk(0, 40)})
        chunk, results = both.chunk(40, 9), []
        for holder in both.holders:
            first, second, third = (tables[kind == "block-table"] for tables in holder.tables)
            copies = [*zip(first, second, strict=True), *zip(second, third, strict=True)]
            results += holder.backend.launch([holder.with_pages(2, replace(chunk, page_copies=copies))])()
        assert error(*(result.rows for result in results)) < F16
