"""Experts for one token and for many, against the reference back end."""

import sys
from dataclasses import replace

import numpy as np
import platforms
import pytest
from emulated import Emulator
from platforms import HOPPER, both_backends, cases, error, everywhere, random_f16, random_vector, rows_of, stored
from test_cuda_compile import CARDS, Listener, assert_they_fit, backend_of_shape
from test_cuda_matmul import BF16, F16, FORMATS, HALVES, logits, matrix

from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.lowering import moe
from tenon.backends.cuda.lowering.tuning import ANY, Tuning
from tenon.backends.cuda.runtime.batch import Bucket, bucket_size
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.quant_formats import QUANT_FORMATS
from tenon.core.chunk import Chunk
from tenon.core.ir import ops
from tenon.core.ir.formula import clip, minimum, sigmoid, silu
from tenon.core.ir.graph import Model
from tenon.formats.weight import Weight

TOKENS = 300
# Formats differ only in weight_layout.cuh, which the matmuls' tests emulate for every one.
EMULATED = "mxfp4", "nvfp4_scaled", "fp8", "bf16", "q4_k", "q6_k"
OTHERS = [format for format in FORMATS if format not in EMULATED]
MMA, WGMMA = replace(HALVES, wgmma_expert_load=ANY), replace(HALVES, wgmma_expert_load=0, wgmma_expert_waves=0)
VARIANTS = {
    "unfused": Tuning(fused=False),
    "ungrouped": Tuning(ungrouped_tokens=8, expert_warps=8, expert_ring_bytes=1),
    "large groups": replace(MMA, group_slack=100, low_bit_group_tokens=128, large_groups=(4, 2, 2)),
    "small groups": replace(MMA, group_slack=0, small_groups=(8, 4, 3)),
}


def stack(format, count, rows, columns, seed):
    return replace(matrix(format, count * rows, columns, seed), shape=(count, rows, columns))


def choices(count, k):
    """Each token's experts, from a table so that rounding cannot change them. The first is in demand, the last idle."""
    scores = np.random.default_rng(0).random((TOKENS, count)) + np.linspace(0, 0.7, count)
    scores[:, -1] = 9
    return Weight.of("choices", np.argsort(scores)[:, :k].astype(np.float32))


def mixture(format, width, inner, count=6, k=3, normed=False):
    """GPT-OSS's block, which has every kind of prologue and epilogue."""
    table, chosen = (
        matrix("bf16", TOKENS, width) if format == "bf16" else random_f16(TOKENS, width, 0),
        choices(count, k),
    )
    gate, up = (stack(format, count, inner, width, seed) for seed in (1, 2))
    down, norm = stack(format, count, width, inner, 3), random_vector(width, 4)
    biases = [random_f16(count, size, seed, 0.3) for seed, size in enumerate((inner, inner, width), 5)]

    def gating(gate, up):
        return silu(minimum(gate, 2)) * (clip(up, 2) + 1)

    def forward(tokens):
        x, ids = ops.select_outputs(ops.embed(tokens, table)), ops.select_outputs(ops.embed(tokens, chosen))
        h, routing_weights = ops.rms_norm(x, norm, 1e-5), ops.softmax(ops.gather(x, ids))
        gated = ops.rowwise(gating, ops.experts(h, ids, gate, biases[0]), ops.experts(h, ids, up, biases[1]))
        mixed = ops.mix(routing_weights, ops.experts(gated, ids, down, biases[2]), parts=k)
        mixed = ops.rms_norm(mixed, norm, 1e-5) if normed else mixed
        return ops.rowwise(lambda x, y, gain: x / 16 + y * sigmoid(gain), x, mixed, ops.columns(x, 0, 1))

    return forward, [table, chosen, gate, up, down, norm, *biases], width


def check(platform, model, counts, bound=F16, tuning=MMA, card=None):
    with both_backends(platform, *model, tuning=tuning, card=card) as (cuda, reference):
        expected = rows_of(reference, [Chunk(list(range(max(counts))), 0, [0] * 8, max(counts), ())])
        for count in counts:
            assert error(logits(cuda, range(count)), expected[:count]) < bound


@pytest.mark.parametrize(("platform", "format"), [*cases(*EMULATED, quick=["mxfp4"]), *cases(*OTHERS, quick=[])])
def test_a_mixture_in_every_format(platform, format):
    counts = [1, 5] if platform == "emulator" else [1, 2, 5, 13, 19, 40, 64, 100, 256]
    check(platform, mixture(format, 256, 256), counts, BF16 if format == "bf16" else F16)


@pytest.mark.parametrize(("platform", "format"), [*cases(*EMULATED, quick=()), *cases(*OTHERS, quick=[])])
def test_wgmma_in_every_format(platform, format):
    counts = [40] if platform == "emulator" else [2, 40, 100, 256]
    check(platform, mixture(format, 256, 256), counts, BF16 if format == "bf16" else F16, WGMMA, HOPPER)


@pytest.mark.parametrize(("platform", "shape"), cases("96x192", "54x75", "672x160", quick=["96x192"]))
def test_wgmma_with_groups_of_every_size(platform, shape):
    """The shapes have slots that are packed as they are written, rows of odd lengths, and half-empty row blocks."""
    width, inner = map(int, shape.split("x"))
    model = mixture("f16" if width % 32 else "mxfp4", width, inner, count=5, k=2)
    check(platform, model, [66, 256] if platform == "emulator" else [2, 50, 120, 170, 256], F16, WGMMA, HOPPER)


@pytest.mark.parametrize(("platform", "format"), cases("q4_0", quick=()))
def test_wgmma_decodes_to_bf16_before_a_norm(platform, format):
    check(platform, mixture(format, 128, 192, normed=True), [60], BF16, WGMMA, HOPPER)


@pytest.mark.parametrize(("platform", "format"), cases("q4_k", "mxfp4", "bf16", quick=()))
def test_wgmma_keeps_the_bits_of_a_deterministic_step(platform, format):
    results = []
    for tuning in MMA, WGMMA:
        fixed = replace(tuning, deterministic=True)
        with both_backends(platform, *mixture(format, 768, 256), tuning=fixed, card=HOPPER) as (cuda, _):
            results.append(logits(cuda, range(20 if platform == "emulator" else 256)))
    assert np.isfinite(results[0]).all()
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("platform", "scale"), cases(1, 2, quick=()))
def test_wgmma_folds_mxfp4_scales_only_if_all_are_below_2(platform, scale):
    table, chosen = random_f16(TOKENS, 160, 0), choices(3, 2)
    blocks = matrix("mxfp4", 3 * 48, 160, 1).read(0, 3 * 48).reshape(3, 48, 5, 17).copy()
    blocks[1, -1, -1, 0] = 127 + scale  # the codebook's values are doubled, so its scales are halved
    experts = replace(stored(blocks.reshape(3 * 48, -1), "mxfp4", 160), shape=(3, 48, 160))

    def forward(tokens):
        x, ids = ops.select_outputs(ops.embed(tokens, table)), ops.select_outputs(ops.embed(tokens, chosen))
        return ops.experts(x, ids, experts)

    with both_backends(platform, forward, [table, chosen, experts], 96, tuning=WGMMA, card=HOPPER) as (cuda, reference):
        assert bool(cuda._resident.small_scales) == (scale < 2 and cuda.device.card.has_warpgroups)
        assert error(logits(cuda, range(20)), logits(reference, range(20))) < F16


@pytest.mark.parametrize(("platform", "tuning"), cases(MMA, WGMMA, quick=[WGMMA]))
def test_slots_that_are_too_large_for_f16(platform, tuning):
    table, chosen = random_f16(TOKENS, 64, 0, 1000), choices(4, 2)
    down = replace(random_f16(4 * 32, 64, 1, 20), shape=(4, 32, 64))

    def forward(tokens):
        x, ids = ops.select_outputs(ops.embed(tokens, table)), ops.select_outputs(ops.embed(tokens, chosen))
        return ops.mix(ops.softmax(ids), ops.experts(x, ids, down), parts=2)

    with both_backends(platform, forward, [table, chosen, down], 32, tuning=tuning, card=HOPPER) as (cuda, reference):
        expected = logits(reference, range(8))
        assert np.abs(expected).max() > 4 * 65504
        assert error(logits(cuda, range(8)), expected) < F16


@pytest.mark.parametrize(("platform", "tuning"), cases(MMA, WGMMA, quick=()))
def test_a_sort_in_several_blocks(platform, tuning, monkeypatch):
    """The larger step is counted by a kernel of its own."""
    monkeypatch.setattr(moe, "SORT_BLOCK_PAIRS", 50)
    check(platform, mixture("q4_0", 32, 32), [40, 70], F16, tuning, HOPPER)


@pytest.mark.parametrize(("platform", "shape"), cases("54x75", "96x416", quick=["54x75"]))
def test_sizes_that_fill_no_tile_or_unit(platform, shape):
    width, inner = map(int, shape.split("x"))
    check(platform, mixture("f16" if width % 32 else "mxfp4", width, inner), [1, 3, 150])


@pytest.mark.parametrize(("platform", "variant"), cases(*VARIANTS, quick=()))
def test_each_tuning(platform, variant):
    check(platform, mixture("q4_0", 160, 224), [1, 3, 150], tuning=VARIANTS[variant])


@pytest.mark.parametrize(("platform", "shape"), cases("mxfp4 2880 2880 8 4", "bf16 2048 768 32 8", quick=[]))
def test_the_tilings_of_a_large_model(platform, shape):
    format, *sizes = shape.split()
    model = mixture(format, *map(int, sizes))
    check(platform, model, [1, 2, 8, 30, 64, 256], BF16 if format == "bf16" else F16, Tuning())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mxfp4", "q8_0"])
def test_the_tilings_of_a_large_card(format, monkeypatch):
    monkeypatch.setattr(platforms, "Emulator", lambda: Emulator(Card("H100", "sm_90", 132, 227 << 10)))
    check("emulator", mixture(format, 448, 448, count=4, k=2), [1, 70])


@pytest.mark.parametrize(("platform", "count"), cases(1, 9, quick=()))
def test_every_matrix_of_a_stack_with_an_input_of_its_own(platform, count):
    """As DeepSeek-V4 projects each group of heads."""
    table, groups, every = random_f16(TOKENS, 4 * 96, 0), stack("q8_0", 4, 40, 96, 1), Weight.of("ids", np.arange(4.0))

    def forward(tokens):
        ids = ops.rowwise(lambda token, id: 0 * token + id, tokens, every)
        return ops.select_outputs(ops.experts(ops.embed(tokens, table), ids, groups))

    check(platform, (forward, [table, groups], 160), [count])
    check(platform, (forward, [table, groups], 160), [count], F16, WGMMA, HOPPER)


@pytest.mark.parametrize(("platform", "tuning"), cases(MMA, WGMMA, quick=[MMA]))
def test_absent_experts_give_zeros(platform, tuning):
    """The first token has none that is present, and the third no other."""
    ids = choices(6, 3).values()
    ids[np.random.default_rng(0).random(ids.shape) < 0.5], ids[0], ids[2] = -1, -1, [0, 1, 2]
    table, chosen = random_f16(TOKENS, 64, 0), Weight.of("ids", ids)
    up, down = stack("q4_0", 6, 32, 64, 1), stack("q4_0", 6, 64, 32, 2)

    def forward(tokens):
        x, ids = ops.select_outputs(ops.embed(tokens, table)), ops.select_outputs(ops.embed(tokens, chosen))
        inner = ops.experts(x, ids, up)
        return ops.concat(x, inner, ops.mix(ops.columns(x, 0, 3), ops.experts(inner, ids, down), parts=3))

    with both_backends(platform, forward, [table, chosen, up, down], 224, tuning=tuning, card=HOPPER) as (
        cuda,
        reference,
    ):
        for tokens in [0], [1], [2], range(40):
            got = logits(cuda, tokens)
            assert error(got, logits(reference, tokens)) < F16
            np.testing.assert_array_equal((got[:, 64:160] == 0).reshape(-1, 3, 32).all(axis=2), ids[tokens] < 0)


@everywhere
@pytest.mark.parametrize(
    "change",
    [{"fused_launch_rows": 0}, pytest.param({"deterministic": True}, marks=pytest.mark.slow)],
    ids=["plain", "deterministic"],
)
def test_a_sorted_token_gets_the_same_bits_in_any_batch(platform, change):
    """With horizontal fusion, three tokens are sorted only in a deterministic step."""
    with both_backends(platform, *mixture("f16", 54, 75), tuning=replace(MMA, **change)) as (cuda, _):
        assert "moe_grouped_gemm" in {kernel.name for kernel in moe_kernels(cuda, 4, outputs=4)}
        np.testing.assert_array_equal(logits(cuda, [140, 2, 77]), logits(cuda, range(150))[[140, 2, 77]])


def moe_kernels(backend, rows, outputs=1):
    launches = backend._lowering(0, Bucket(rows, outputs, mixed=rows > outputs), backend.choices).launches(0)
    return [launch.work for launch in launches if getattr(launch.work, "name", "").startswith("moe_")]


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA back end is for Linux")
def test_which_steps_take_wgmma():
    """A layer packs its input once, as gate and up leave theirs packed. Loading has compiled every step's kernels."""
    backend = backend_of_shape("sm_90", "qwen3-30b-a3b", 2, "q4_0")
    names = {rows: [kernel.name for kernel in moe_kernels(backend, rows)] for rows in (128, 144, 2048)}
    assert "moe_wgmma" not in names[128]
    assert names[144][:4] == ["moe_pack", "moe_sort", "moe_wgmma", "moe_wgmma"]
    assert names[2048][:5] == ["moe_pack", "moe_count", "moe_sort", "moe_wgmma", "moe_wgmma"]
    for rows in {bucket_size(count) for count in range(8, 2048, 24)}:
        assert backend.device.loaded.issuperset(moe_kernels(backend, rows))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA back end is for Linux")
@pytest.mark.parametrize("format", ["bf16", *QUANT_FORMATS, "iq3_s"])
def test_wgmma_is_neither_serialised_nor_spilt_in_any_format(format):
    """The norm after the experts puts their down projection in bf16, whose decoding takes more registers."""
    forward, weights, width = mixture(format, 768, 256, normed=True)
    model = Model(forward, [], weights, width, 1 << 16)
    backend = CudaBackend(model, Listener(CARDS["sm_90"], memory=1 << 40), 1, False, WGMMA)
    kernels = [kernel for kernel in backend.device.loaded if kernel.name == "moe_wgmma"]
    large = [kernel for kernel in kernels if kernel.threads == 32 * 12]  # those for light loads have registers to spare
    assert len(large) == 2
    assert_they_fit(kernels if format == "q6_k" else large, "sm_90")
