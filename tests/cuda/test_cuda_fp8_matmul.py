"""Matmuls and experts with FP8 activations, against a NumPy twin that rounds where they do."""

import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from platforms import ADA, HOPPER, both_backends, cases, error, random_f16, random_vector, rows_of, stored
from test_cuda_compile import CARDS, ELSEWHERE, Listener, assert_they_fit
from test_cuda_experts import choices, stack

from tenon import models
from tenon.backends.cuda import backend
from tenon.backends.cuda.lowering.fp8_tiling import PANEL_SHAPES, has_fp8_wgmma, tile_fp8_experts, tile_fp8_matmul
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.batch import Bucket, bucket_size
from tenon.backends.cuda.runtime.fp8_scaling import Scaling
from tenon.backends.cuda.runtime.kernel import Kernel
from tenon.backends.reference import ReferenceBackend
from tenon.config import EngineConfig
from tenon.core.chunk import Chunk
from tenon.core.ir import ops
from tenon.core.ir.formula import silu
from tenon.core.ir.graph import Model
from tenon.core.kv_cache.spec import Paged
from tenon.formats.quant import fp8
from tenon.formats.weight import Weight
from tenon.load.engine import open_on_device
from tenon.models.common.source import Config

TOKENS = 300
# Leaving the rounding out, or doing it with other scales, moves the typical row by 0.02 and more.
TYPICAL_ROW, WORST_ROW = 2e-3, 2e-2
# Hopper sums FP8 products in about 14 bits. So a gated value this near the middle of two codes, relative to its size,
# may get either code, and one large value that does so moves its row as far as a fault would.
NEAR_TIE = 2**-8
FP8 = Tuning(fp8_activations=True, fp8_after_tokens=8, fp8_expert_load=0)
KERNELS = {"wgmma": FP8, "mma": replace(FP8, fp8_wgmma=False)}
SCALINGS = {"rows": Scaling.BY_ROW, "blocks": Scaling.BY_BLOCK, "groups": Scaling.BY_GROUP}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA back end is for Linux")


def fp8_matrix(scaling, shape, seed):
    """Its scales differ by up to four times."""
    random, (*experts, rows, columns) = np.random.default_rng(seed), shape
    codes = torch.tensor(random.normal(0, 64, shape)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    scales = (random.uniform(4, 16, (*experts, rows, columns // 128)) * 2.0**-13).astype(np.float32)
    if scaling == "rows":
        scales[:] = scales[..., :1]
    if scaling == "blocks":
        scales = scales[..., np.arange(rows) // 128 * 128, :]
    raw = np.hstack([scales.reshape(-1, 1).view(np.uint8), codes.reshape(-1, 128)])
    return replace(stored(raw.reshape(-1, columns // 128 * 132), "fp8", columns), shape=shape)


class Twin(NamedTuple):
    """The expected rows. For each, `flips` has what every near-tie would add to it by getting its other code."""

    rows: np.ndarray
    flips: list[np.ndarray] | None = None

    def nearest(self, token, got):
        """A token's row, with those flips that bring it nearer to `got`, each whole and at most once."""
        row, flips = self.rows[token], self.flips[token] if self.flips else []
        while len(flips):
            gains = 2 * flips @ (got - row) - (flips**2).sum(axis=1)
            if not gains.max() > 0:
                break
            row, flips = row + flips[gains.argmax()], np.delete(flips, gains.argmax(), axis=0)
        return row

    def matches(self, tokens, got):
        errors = [error(own, self.nearest(token, own)) for token, own in zip(tokens, got, strict=True)]
        print(f"{len(tokens)} rows: the median error is {np.median(errors):.5f}, the worst {np.max(errors):.5f}")
        return np.median(errors) < TYPICAL_ROW and np.max(errors) < WORST_ROW


def flips_of(gated, down, rounded):
    """For each row of `rounded(gated) @ down`, what each of its near-ties would add by getting its other code."""
    steps = rounded(gated, nudge=NEAR_TIE) + rounded(gated, nudge=-NEAR_TIE) - 2 * rounded(gated)
    return [row[row != 0, None] * down[row != 0] for row in steps]


def rounded(x, block=fp8.BLOCK, nudge=0):
    """As FP8 activations hold it, if each value were larger by the share `nudge` and the scales the same."""
    blocks = torch.tensor(x, dtype=torch.float32).reshape(-1, block)
    scales = blocks.abs().amax(1, keepdim=True).clamp(min=1e-20) / fp8.LARGEST
    return ((blocks / scales * (1 + nudge)).to(torch.float8_e4m3fn).float() * scales).numpy().reshape(x.shape)


def normed(x, norm):
    return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-5) * norm.values()


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def rounded_for_cublas(x, nudge=0):
    return rounded(x.astype(np.float16), x.shape[-1], nudge)


def unrounded(x, nudge=0):
    return x


def table_without_ties(norm, rounded):
    """Random rows of which no normed value is in the very middle of two codes, as many are that were f16 first."""
    rows = random_f16(2 * TOKENS, norm.columns, 0).values()
    h = normed(rows, norm)
    rows = rows[(rounded(h, nudge=1e-6) == rounded(h, nudge=-1e-6)).all(axis=1)][:TOKENS]
    return stored(rows.astype(np.float16).view(np.uint8), "f16", norm.columns)


def mlp(scaling, width, inner, rounded=rounded, fault=None):
    """A biased, gated block with its norm and residual; and its twin, whose gated values a `fault` may round."""
    gate, up = (fp8_matrix(scaling, (inner, width), seed) for seed in (1, 2))
    down, norm, bias = fp8_matrix(scaling, (width, inner), 3), random_vector(width, 4), random_vector(inner, 5)
    table = table_without_ties(norm, rounded)

    def forward(tokens):
        x = ops.embed(tokens, table)
        h = ops.rms_norm(x, norm, 1e-5)
        gated = ops.rowwise(lambda g, u: silu(g) * u, ops.linear(h, gate, bias), ops.linear(h, up))
        return ops.add(x, ops.linear(gated, down))

    x = table.values()
    h = rounded(normed(x, norm))
    gated = swiglu(h @ gate.values().T + bias.values(), h @ up.values().T)
    expected = Twin(x + (fault or rounded)(gated) @ down.values().T, flips_of(gated, down.values().T, rounded))
    return (forward, [table, gate, up, down, norm, bias], width), expected


def mixture(scaling, width, inner, count=4, k=2, rounded=rounded):
    """Experts with biases, of which some are absent; and their twin. Where `inner` fills no blocks, down is f16."""
    ids = choices(count, k).values()
    ids[5::7, 0] = -1
    table, chosen, norm = random_f16(TOKENS, width, 0), Weight.of("ids", ids), random_vector(width, 4)
    gate, up = (fp8_matrix(scaling, (count, inner, width), seed) for seed in (1, 2))
    down = stack("f16", count, width, inner, 3) if inner % fp8.BLOCK else fp8_matrix(scaling, (count, width, inner), 3)
    biases, for_down = random_f16(count, inner, 5), unrounded if inner % fp8.BLOCK else rounded

    def forward(tokens):
        x, ids = ops.embed(tokens, table), ops.embed(tokens, chosen)
        h = ops.rms_norm(x, norm, 1e-5)
        gated = ops.rowwise(lambda g, u: silu(g) * u, ops.experts(h, ids, gate, biases), ops.experts(h, ids, up))
        return ops.add(x, ops.mix(ops.columns(x, 0, k), ops.experts(gated, ids, down), parts=k))

    x = table.values()
    h, rows, flips = rounded(normed(x, norm)), x.copy(), [[] for _ in x]
    for expert in range(count):
        gates, ups, downs = (weight.values().reshape(weight.shape)[expert].T for weight in (gate, up, down))
        gated = swiglu(h @ gates + biases.values()[expert], h @ ups)
        routing_weights = (x[:, :k] * (ids == expert)).sum(axis=1, keepdims=True)
        rows += for_down(gated) @ downs * routing_weights
        for own, more, routing_weight in zip(flips, flips_of(gated, downs, for_down), routing_weights, strict=True):
            own.append(more * routing_weight)
    expected = Twin(rows, [np.vstack(own) for own in flips])
    return (forward, [table, chosen, gate, up, down, norm, biases], width), expected


def card_for(tuning):
    return HOPPER if tuning.fp8_wgmma else ADA


def check(platform, model, expected, tuning, counts):
    """Returns the scalings that the back end has found."""
    with both_backends(platform, *model, tuning=tuning, card=card_for(tuning)) as (cuda, _):
        if not cuda.device.card.has_fp8:
            pytest.skip("this GPU has no FP8")
        for count in counts:
            tokens = np.arange(count) % TOKENS
            got = rows_of(cuda, [Chunk(tokens.tolist(), 0, [0] * 64, count, ())])
            assert expected.matches(tokens, got), count
        return set(cuda._resident.scalings.values())


def counts_on(platform):
    return [70] if platform == "emulator" else [9, 130, 640, 2048]


@pytest.mark.parametrize("inner", [256, pytest.param(1408, marks=pytest.mark.slow)])
def test_the_twin_allows_for_short_sums_but_not_for_other_rounding(inner):
    random, tokens = np.random.default_rng(0), range(40)

    def rows_with(fault):
        return mlp("blocks", 256, inner, fault=fault)[1].rows[tokens]

    _, twin = mlp("blocks", 256, inner)
    assert twin.matches(tokens, rows_with(lambda x: rounded(x * random.normal(1, 2**-11, x.shape))))
    for fault in unrounded, lambda x: rounded(x, inner), lambda x: rounded(x, nudge=-0.02), lambda x: rounded(x) * 1.01:
        assert not twin.matches(tokens, rows_with(fault))


EVERY = [f"{kernel}-{scaling}" for kernel in KERNELS for scaling in SCALINGS]


@pytest.mark.parametrize(
    ("platform", "case"), cases(*EVERY, quick=(), gpu_only=set(EVERY) - {"wgmma-blocks", "mma-groups"})
)
def test_a_gated_block(platform, case):
    kernel, scaling = case.split("-")
    model, expected = mlp(scaling, 256, 256 if platform == "emulator" else 1408)
    assert check(platform, model, expected, KERNELS[kernel], counts_on(platform)) == {SCALINGS[scaling]}


@pytest.mark.gpu
def test_clusters_share_their_weights_with_any_scaling():
    for scaling in SCALINGS:
        check("gpu", *mlp(scaling, 256, 1408), replace(FP8, fp8_cluster_rows=512), [2048])


@pytest.mark.parametrize(("platform", "case"), cases(*EVERY, quick=(), gpu_only=set(EVERY) - {"wgmma-rows"}))
def test_a_mixture(platform, case):
    kernel, scaling = case.split("-")
    model, expected = mixture(scaling, 256 if platform == "emulator" else 640, 256)
    assert check(platform, model, expected, KERNELS[kernel], counts_on(platform)) == {SCALINGS[scaling]}


@pytest.mark.parametrize(("platform", "case"), cases(*EVERY, quick=(), gpu_only=set(EVERY) - {"wgmma-blocks"}))
def test_a_mixture_with_half_a_block_and_a_16_bit_down(platform, case):
    kernel, scaling = case.split("-")
    model, expected = mixture(scaling, 256 if platform == "emulator" else 640, 192)
    tuning = replace(KERNELS[kernel], wgmma_expert_load=0, wgmma_expert_waves=0)
    assert check(platform, model, expected, tuning, counts_on(platform)) == {SCALINGS[scaling]}


@pytest.mark.parametrize(
    ("platform", "panels"), cases(*PANEL_SHAPES, quick=(), gpu_only=set(PANEL_SHAPES) - {(2, 96)}), ids=str
)
def test_every_shape_of_block_on_a_width_that_fills_none(platform, panels):
    """The input comes from row-wise ops, which round it themselves, and the output is rounded to 16 bits."""
    table, norm, weight = random_f16(TOKENS, 384, 0), random_vector(64, 1), fp8_matrix("rows", (328, 384), 2)
    identity = stored(np.eye(328, dtype=np.float16).view(np.uint8), "f16", 328)

    def forward(tokens):
        return ops.linear(ops.linear(ops.rms_norm(ops.embed(tokens, table), norm, 1e-5), weight), identity)

    expected = rounded(normed(table.values().reshape(-1, 64), norm).reshape(-1, 384)) @ weight.values().T
    model = forward, [table, norm, weight, identity], 328
    check(platform, model, Twin(expected), replace(FP8, fp8_panels=panels), counts_on(platform))


@pytest.mark.parametrize(("platform", "kernel"), cases(*KERNELS, quick=["wgmma"], gpu_only=["mma"]))
def test_rows_of_zeros_and_of_any_size(platform, kernel):
    """A block of zeros has no scale to divide by, and an outlier must not cost the other blocks their precision."""
    values = random_f16(TOKENS, 256, 0).values()
    values[::3, :128], values[1::3, 130] = 0, 3e4
    table, weight = Weight.of("table", values), fp8_matrix("rows", (32, 256), 1)
    model = lambda tokens: ops.linear(ops.embed(tokens, table), weight), [table, weight], 32
    check(platform, model, Twin(rounded(values) @ weight.values().T), KERNELS[kernel], [30])


@pytest.mark.parametrize(
    ("platform", "case"), cases(*EVERY, quick=(), gpu_only=set(EVERY) - {"wgmma-groups", "mma-rows"})
)
def test_no_bit_of_a_scale_is_lost(platform, case):
    """Each token picks one column, and its one value is exact in FP8."""
    kernel, scaling = case.split("-")
    table, weight = Weight.of("table", fp8.LARGEST * np.eye(256)[::8]), fp8_matrix(scaling, (160, 256), 1)
    model = lambda tokens: ops.linear(ops.embed(tokens, table), weight), [table, weight], 160
    with both_backends(platform, *model, tuning=KERNELS[kernel], card=card_for(KERNELS[kernel])) as (cuda, _):
        if not cuda.device.card.has_fp8:
            pytest.skip("this GPU has no FP8")
        got = rows_of(cuda, [Chunk(list(range(32)), 0, [0], 32, ())])
    np.testing.assert_allclose(got, fp8.LARGEST * weight.values().T[::8], rtol=2**-21)


@pytest.mark.parametrize(("platform", "kernel"), cases(*KERNELS, quick=(), gpu_only=["mma"]))
def test_attention_rounds_its_output_and_hopper_adds_it_in_place(platform, kernel):
    """The steps have prefills, a decode beside a prefill, and decodes with KV splits and without."""
    cache, later, weight = Paged(1, 128), Paged(1, 64), fp8_matrix("rows", (64, 256), 0)
    q, k, v, x = tables = [random_f16(TOKENS, width, seed) for seed, width in enumerate((256, 128, 128, 64))]

    def attend(tokens):
        ops.store(cache, ops.embed(tokens, k), ops.embed(tokens, v))
        return ops.attend(ops.embed(tokens, q), cache, 128**-0.5)

    def forward(tokens):
        y = ops.add(ops.embed(tokens, x), ops.linear(attend(tokens), weight))
        ops.store(later, y, y)  # or only the outputs' rows would get here
        return ops.select_outputs(y)

    plain = ReferenceBackend(Model(attend, [cache], tables[:3], 256, 1 << 16))
    plain.allocate(8, 256)
    tuning = replace(KERNELS[kernel], fp8_after_tokens=1, fp8_attention_rows=0, split_pages=1)
    tuning, ends = replace(tuning, wgmma_attention=tuning.fp8_wgmma), [0, 0]
    with both_backends(platform, forward, [*tables, weight], 64, [cache, later], 8, False, tuning, HOPPER) as (cuda, _):
        if not cuda.device.card.has_fp8:
            pytest.skip("this GPU has no FP8")
        for counts in (70, 3), (1, 12), (1, 1):
            chunks = []
            for index, count in enumerate(counts):
                start, ends[index] = ends[index], ends[index] + count
                own = [100 * index + position for position in range(start, ends[index])]
                chunks.append(Chunk(own, start, list(range(4 * index, 4 * index + 4)), count, ()))
            sources = [launch.work.source for launch in cuda.lowering(chunks, cuda.choices).launches(0)]
            assert any("ADDS = 1" in source for source in sources) == has_fp8_wgmma(cuda.device.card, tuning)
            assert all("OUTPUT = 3" in source for source in sources if "attention" in source)
            heads, tokens = rows_of(plain, chunks), [token for chunk in chunks for token in chunk.tokens]
            matrix = weight.values().T
            expected = Twin(x.values()[tokens] + rounded(heads) @ matrix, flips_of(heads, matrix, rounded))
            assert expected.matches(range(len(tokens)), rows_of(cuda, chunks)), counts


@pytest.mark.parametrize(("platform", "scaling"), cases("rows", "blocks", quick=(), gpu_only=["blocks"]))
def test_cublas_has_a_scale_for_each_token_or_else_16_bits(platform, scaling):
    model, expected = mlp(scaling, 256, 384, rounded_for_cublas if scaling == "rows" else unrounded)
    check(platform, model, expected, replace(FP8, fp8_cublas=True), counts_on(platform))


@pytest.mark.parametrize(("platform", "scaling"), cases("rows", "blocks", quick=(), gpu_only=["blocks"]))
def test_cublas_takes_experts_in_slabs_of_groups(platform, scaling):
    model, expected = mixture(scaling, 256, 384, rounded=rounded_for_cublas if scaling == "rows" else unrounded)
    tuning = replace(FP8, fp8_cublas=True, fp8_cublas_expert_load=0, dequantised_bytes=1 << 20)
    check(platform, model, expected, tuning, counts_on(platform))


def llama_on(architecture, tuning):
    """Two layers, on a card that computes nothing."""
    config, tensors = models.random_sources("llama-3.1-8b", "fp8")
    model = models.build(Config(config.settings | {"num_hidden_layers": 2}), tensors)
    return backend.CudaBackend(model, Listener(CARDS[architecture], memory=1 << 40), 1, False, tuning)


def launched(cuda, rows):
    lowering = cuda._lowering(0, Bucket(rows, 1, mixed=True), cuda.choices)
    return [launch.work for launch in lowering.launches(0) if isinstance(launch.work, Kernel)]


@on_linux
def test_in_a_large_step_only_the_norms_round_for_a_matmul():
    cuda, gemm = llama_on("sm_90", Tuning(fp8_activations=True)), "matmul_fp8_wgmma"
    names = {rows: [kernel.name for kernel in launched(cuda, rows)] for rows in (64, 80, 2048)}
    others = [name for name in names[2048] if "attention" not in name and "kv" not in name]
    assert others[1:7] == ["elementwise", gemm, gemm, "elementwise", gemm, gemm]
    assert gemm in names[80] and gemm not in names[64]
    for rows in {bucket_size(count) for count in range(64, 2049, 16)}:
        assert cuda.device.loaded.issuperset(launched(cuda, rows))


@on_linux
@pytest.mark.parametrize(("architecture", "change"), [("sm_86", {}), ("sm_90", {"deterministic": True})])
def test_where_activations_stay_in_16_bits(architecture, change):
    assert not any("fp8" in kernel.name for kernel in llama_on(architecture, replace(FP8, **change)).device.loaded)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_shape_of_block_has_a_stage_to_fill_while_it_multiplies_another(card):
    tunings = [replace(tuning, fp8_panels=shape) for tuning in KERNELS.values() for shape in PANEL_SHAPES]
    tilings = [tile_fp8_matmul(card, tuning, Scaling.BY_ROW, 4096, 1, 4096, 2048, False) for tuning in tunings]
    for tiling in *tilings, tile_fp8_experts(card, FP8):
        assert tiling.stages >= 2 and tiling.shared_bytes <= card.block_shared_bytes


@on_linux
@pytest.mark.slow
def test_each_generation_compiles_its_kernels(monkeypatch):
    monkeypatch.setattr(Listener, "download", lambda self, data, address: data.fill(0))  # so each row has one scale
    monkeypatch.setattr(Listener, "run", lambda self, launch: self.loaded.add(launch.work))
    tuning, names = replace(FP8, fp8_panels=(2, 32), fp8_cublas_expert_load=0), set()
    for architecture in "sm_89", "sm_90", "sm_100", "sm_120":
        kernels = {}
        for (forward, weights, width), _ in mlp("rows", 256, 128), mixture("rows", 256, 128):
            device = Listener(CARDS[architecture], memory=1 << 40)
            backend.CudaBackend(Model(forward, [], weights, width, 1 << 16), device, 1, False, tuning)
            kernels |= {x.name: x for x in sorted(device.loaded, key=lambda x: -x.shared_bytes) if "fp8" in x.name}
        assert_they_fit(list(kernels.values()), architecture)
        names |= kernels.keys()
    assert names == {name for name in ELSEWHERE if "fp8" in name}


@on_linux
@pytest.mark.parametrize("wanted", [False, True])
def test_the_option_reaches_the_back_end(wanted, monkeypatch):
    monkeypatch.setattr("tenon.backends.cuda.runtime.driver.Gpu", lambda _: Listener(CARDS["sm_90"], memory=1 << 40))
    (forward, weights, width), _ = mlp("rows", 128, 128)
    config = EngineConfig("unread", "cuda", fp8_activations=wanted)
    cuda = open_on_device(config, Model(forward, [], weights, width, 1 << 16))
    assert any("fp8" in kernel.name for kernel in cuda.device.loaded) == wanted
    assert ("fp8" in cuda.describe()["kernels"]) == wanted
