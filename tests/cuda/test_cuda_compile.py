"""NVRTC compiles every kernel for every generation of card, and each fits that card. This needs no GPU."""

import itertools
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from emulated import Emulator
from test_cuda_state import NETS, delta_net

from tenon import TenonError, models
from tenon.backends.cpu import target as cpu_targets
from tenon.backends.cpu.packing import Matrix
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.lowering.attention_tiling import tile_flash
from tenon.backends.cuda.lowering.emitter import TensorRef
from tenon.backends.cuda.lowering.launches import Lowering
from tenon.backends.cuda.lowering.moe_tiling import tile_experts, tile_groups
from tenon.backends.cuda.lowering.tiling import MATMUL_STATIC_BYTES, tile_matmul
from tenon.backends.cuda.lowering.tuning import TOKEN_TILES, Tuning
from tenon.backends.cuda.offload.expert_cache import ExpertCache
from tenon.backends.cuda.offload.mailbox import await_kernel
from tenon.backends.cuda.offload.moving import copy_kernel, repack_kernel
from tenon.backends.cuda.runtime import libraries, nvrtc
from tenon.backends.cuda.runtime.batch import Bucket, bucket_size
from tenon.backends.cuda.runtime.device import Card, Type
from tenon.backends.cuda.runtime.draft_queue import STAGE_DRAFT
from tenon.backends.cuda.runtime.kernel import SOURCES, Kernel, specialise
from tenon.backends.cuda.runtime.small_scales import LARGE_SCALES
from tenon.backends.cuda.runtime.weight_layouts import DENSE, QUANTISED
from tenon.backends.quant_formats import QUANT_FORMATS, Codebook
from tenon.core.ir.formula import Formula, clip, where
from tenon.formats.weight import Weight
from tenon.models.common import shapes
from tenon.models.common.source import Config, Tensors
from tenon.util import kernel_cache, machine

CARDS = {
    "sm_80": Card("A100", "sm_80", 108, 163 << 10),
    "sm_86": Card("RTX 3090", "sm_86", 82, 99 << 10),
    "sm_89": Card("RTX 4090", "sm_89", 128, 99 << 10),
    "sm_90": Card("H100", "sm_90", 132, 227 << 10),
    "sm_100": Card("B200", "sm_100", 148, 227 << 10),
    "sm_120": Card("RTX 5090", "sm_120", 170, 99 << 10),
}
# For the long sweeps. Every source file is compiled for every card in any case.
GENERATIONS = "sm_86", "sm_90", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("sm_100", "sm_120"))
# The files that test_cuda_fp8_matmul.py, test_cuda_adapters.py and test_cuda_grid_formats.py compile.
ELSEWHERE = {path.stem for path in SOURCES.glob("*.cu") if re.search("fp8|lora|pack_grid", path.stem)}
LOOKUP_STRIDES = {"stride": 32, "ids_stride": 16, "routing_stride": 16, "input": 0, "input_stride": 2064}
LOOKUP_STRIDES |= {"sent_width": 2064, "sent_stride": 2064, "sent_ids_at": 2048}


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA back end is for Linux")


class Listener(Emulator):
    """Notes the kernels that a model asks for, and does nothing."""

    def allocate(self, size):
        return 256

    def free(self, address):
        pass

    def upload(self, address, data):
        pass

    def download(self, data, address):
        pass

    def run(self, launch):
        pass


class Shapes(Tensors):
    def _find(self, name, shape, quant):
        first = shapes.RandomTensors(None, {})._find(name, shape, None)
        return first if len(shape) == 1 else Weight(name, shape, self.quant, None, first.repetition)


def two_layers(format, **changes):
    """Of Qwen3-8B."""
    config, _ = models.random_sources("qwen3-8b", None)
    return models.build(Config({**config.settings, "num_hidden_layers": 2, **changes}), Shapes({}, format))


def kernels_of(architecture, format, fp8_cache=False, tuning=None, **changes):
    device = Listener(CARDS[architecture], memory=1 << 40)
    CudaBackend(two_layers(format, **changes), device, 1, fp8_cache, tuning)
    return sorted(device.loaded, key=lambda kernel: kernel.source)


def backend_of_shape(architecture, name, layers, quant=None, with_mtp=False):
    config, tensors = models.random_sources(name, quant)
    every = config.count("num_hidden_layers")
    layers = every if config.count("num_kv_shared_layers", 0, low=0) else min(layers, every)
    model = models.build(Config(config.settings | {"num_hidden_layers": layers}), tensors, with_mtp)
    return CudaBackend(model, Listener(CARDS[architecture], memory=1 << 40), 1, False)


def kernels_of_shape(*arguments):
    return sorted(backend_of_shape(*arguments)._device.loaded, key=lambda kernel: kernel.source)


def kernels_of_fused_step(architecture, name):
    backend = backend_of_shape(architecture, name, 2, "q4_0")
    target = replace(backend._targets[0], tuning=Tuning(fused_launch_rows=16))
    launches = Lowering(target, backend._resident, Bucket(1, 1, mixed=False)).launches(0)
    return [launch.work for launch in launches if launch.work.name == "horizontal_fusion"]


def one_of_each(kernels):
    return list({kernel.name: kernel for kernel in kernels}.values())


def compile_all(kernels, architecture):
    with ThreadPoolExecutor(machine.cores()) as pool:
        return list(pool.map(lambda kernel: nvrtc.compile_kernel(kernel, architecture), kernels))


def assert_they_fit(kernels, architecture):
    for kernel, (binary, log) in zip(kernels, compile_all(kernels, architecture), strict=True):
        static = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        (registers,) = map(int, re.findall(r"Used (\d+) registers", log))
        assert binary.startswith(b"\x7fELF") and "warning" not in log, log
        assert "Performance Loss" not in log, log  # the assembler says that if it has to serialise WGMMAs
        assert static + kernel.shared_bytes <= CARDS[architecture].block_shared_bytes, kernel.source
        assert registers * kernel.threads <= 1 << 16
        if kernel.name in ("gemv_registers", "moe_gemv", "moe_grouped_gemm", "moe_wgmma") or (
            kernel.name == "matmul" and re.search(r"int TOKENS = (1|8);", kernel.source)
        ):
            assert " 0 bytes spill stores" in log, kernel.source


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_every_source_file(architecture):
    experts = shapes.RandomTensors("q4_k", {}).matrix("experts", 4, 256, 4096)
    kernels = one_of_each(
        [
            *kernels_of_shape(architecture, "deepseek-v4-flash-6-layers", 3, None, True),
            *CudaBackend(delta_net(*NETS["glm"]), Listener(CARDS[architecture]), 1, False)._device.loaded,
            *kernels_of_shape(architecture, "qwen3.5-0.8b", 1),
            *kernels_of_shape(architecture, "qwen3-30b-a3b", 1),
            *kernels_of(architecture, "q4_k", tuning=Tuning(wgmma_quantised_tokens=0, wgmma_attention=False)),
            *kernels_of(architecture, "q4_k", tuning=Tuning(deterministic=True)),
            specialise("read_bandwidth", 256),
            copy_kernel(4096)[0],
            specialise("post_job", 32),
            STAGE_DRAFT,
            LARGE_SCALES,
            await_kernel(2048, TensorRef(None, 0, Type.F16, 2048), None),
            ExpertCache(256, 160, 8, share=0.3).lookup_kernel(8, **LOOKUP_STRIDES),
            specialise("pack_bf16", 256, task=1),
            *kernels_of_fused_step(architecture, "qwen3.5-35b-a3b"),
            specialise("moe_count", 512, experts=128, top_k=8, ids_stride=16),
            specialise("moe_mark", 256, experts=128, kept=9, top_k=4, ids_stride=16),
            repack_kernel(Matrix((experts,), cpu_targets.choose()), Type.F16)[0],
        ]
    )
    card = CARDS[architecture]
    of_hopper = {"matmul_wgmma", "flash_attention_wgmma", "flash_latent_wgmma", "moe_wgmma", "moe_pack"}
    absent = set() if card.has_warpgroups else of_hopper | {"matmul_bf16x3"}
    kernels = [kernel for kernel in kernels if kernel.name not in ELSEWHERE]
    absent |= set() if card.is_hopper_or_later else {"horizontal_fusion"}
    assert {kernel.name for kernel in kernels} == {path.stem for path in SOURCES.glob("*.cu")} - absent - ELSEWHERE
    assert_they_fit(kernels, architecture)


@pytest.mark.slow
def test_every_source_file_under_cuda_12(monkeypatch):
    older = libraries._find("nvrtc", 12) or pytest.skip("NVRTC 12 is not installed")
    monkeypatch.setattr(libraries, "toolkit", lambda name: older)
    assert nvrtc.version().startswith("12.")
    test_every_source_file("sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", GENERATIONS)
def test_every_kernel_of_a_large_model(architecture):
    assert_they_fit(list({*kernels_of(architecture, "bf16"), *kernels_of(architecture, "q4_k")}), architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", GENERATIONS)
def test_every_format_and_the_largest_heads(architecture):
    kernels = set()
    for format in "f16", *QUANT_FORMATS:
        own = [kernel for kernel in kernels_of(architecture, format) if "int LOW_BITS" in kernel.source]
        kernels.update(one_of_each([k for k in own if k.name != "matmul" or "int TOKENS = 1;" in k.source]))
    for fp8_cache in False, True:
        own = kernels_of(architecture, "bf16", fp8_cache, head_dim=256, num_key_value_heads=2)
        kernels.update(kernel for kernel in own if "int KV_HEADS" in kernel.source)
    assert_they_fit(list(kernels), architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_flash_attention_for_every_size_of_head(architecture):
    kernels = set()
    for dim, fp8_cache in itertools.product((64, 128, 256, 512), (False, True)):
        own = kernels_of(architecture, "bf16", fp8_cache, head_dim=dim)
        kernels.update(kernel for kernel in own if kernel.name.startswith("flash_attention"))
    assert len(kernels) >= 6
    assert_they_fit(list(kernels), architecture)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_flash_attention_of_every_size_fits_shared_memory(card):
    for dim, fp8, stages in itertools.product(range(32, 513, 32), (False, True), (2, 3, 4)):
        tiling = tile_flash(card, Tuning(prefill_stages=stages), dim, fp8)
        assert bool(tiling) == (card.has_warpgroups or dim <= 256)
        assert not tiling or (tiling.shared_bytes <= card.block_shared_bytes and tiling.stages >= 1 + tiling.wgmma)


def kernels_of_every_shape(architecture):
    """Six layers have every kind that a model has."""
    kernels = {kernel for name in models.SHAPES for kernel in kernels_of_shape(architecture, name, 6)}
    return sorted(kernels, key=lambda kernel: (kernel.shared_bytes, len(kernel.source), kernel.source))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", GENERATIONS)
def test_every_published_shape(architecture):
    """They have over a thousand kernels. Of each variant, the one that asks for the most shared memory is compiled."""
    variants = {
        (kernel.name, *re.findall(r"int (?:DIM|TOKENS|WEIGHTED_SUM) = \d+|sinkhorn|top_k", kernel.source)): kernel
        for kernel in kernels_of_every_shape(architecture)
    }
    assert_they_fit(list(variants.values()), architecture)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("glm-4.7-flash", "store_kv"),
        pytest.param("glm-5", "store_kv|flash_latent|index_topk", marks=pytest.mark.slow),
        pytest.param("nemotron-3-nano-30b-a3b", "delta|short_conv", marks=pytest.mark.slow),
    ],
)
def test_latent_attention_and_mamba_at_their_true_sizes(name, wanted):
    """A latent row has 576 values, more than any head of the other families."""
    kernels = [kernel for kernel in kernels_of_shape("sm_90", name, 1) if re.match(wanted, kernel.name)]
    assert all(any(kernel.name.startswith(start) for kernel in kernels) for start in wanted.split("|"))
    assert_they_fit(kernels, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [pytest.param("sm_86", marks=pytest.mark.exhaustive), "sm_90"])
def test_no_specialisation_draws_a_warning(architecture, monkeypatch):
    """A warning may depend on the constants. The compiler's front end alone is quick enough to read them all."""
    monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "--fdevice-syntax-only"))
    kernels = set(kernels_of_every_shape(architecture))
    for format, deterministic in itertools.product(("bf16", "q4_k"), (False, True)):
        kernels.update(kernels_of(architecture, format, tuning=Tuning(deterministic=deterministic)))
    assert not {log for _, log in compile_all(kernels, architecture) if "warning" in log}


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_matmuls_of_every_size_fit_shared_memory(card):
    for layout in DENSE, *QUANTISED.values():
        for hidden, inner in (64, 160), (576, 1536), (1024, 3072), (4096, 14336), (5120, 27648), (8192, 29568):
            for columns, parts, rows in (
                (hidden, 2, inner),
                (inner, 1, hidden),
                (hidden, 1, hidden),
                (hidden, 1, 262144),
            ):
                for tokens in TOKEN_TILES:
                    tiling = tile_matmul(card, Tuning(), layout, columns, parts, rows // 16, tokens)
                    assert tiling.shared_bytes + MATMUL_STATIC_BYTES <= card.block_shared_bytes


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_experts_of_every_size_fit_shared_memory(card):
    sizes = (64, 32, 3), (2880, 2880, 4), (2048, 512, 10), (4096, 1536, 8), (7168, 3072, 6), (4096, 12288, 2)
    for layout, (hidden, inner, k) in itertools.product([DENSE, *QUANTISED.values()], sizes):
        for columns, parts, rows in (hidden, 2, inner), (inner, 1, hidden):
            down = parts == 1
            tilings = [tile_groups(card, Tuning(), layout, parts, rows // 16, load) for load in (1, 16, 32, 256)]
            tilings.append(tile_experts(card, Tuning(), layout, columns, parts, rows // 16, k, down, down))
            assert max(tiling.shared_bytes for tiling in tilings) + MATMUL_STATIC_BYTES <= card.block_shared_bytes


@pytest.mark.parametrize(("name", "quant"), [("qwen3-8b", None), ("qwen3-8b", "q8_0"), ("qwen3-30b-a3b", "q8_0")])
def test_no_step_needs_a_kernel_that_loading_did_not_compile(name, quant):
    backend = backend_of_shape("sm_90", name, 2, quant)
    device = backend._device
    sizes = sorted({bucket_size(count) for count in range(1, backend.step_tokens + 1)})
    buckets = [Bucket(size, size, False) for size in sizes if size <= backend.step_outputs]
    buckets += [Bucket(size, outputs, True) for size in sizes[3:] for outputs in (0, 1, 8, 16, 32, 64, 128, 256)]
    for bucket in buckets:
        launches = Lowering(backend._targets[0], backend._resident, bucket).launches(0)
        assert {launch.work for launch in launches if isinstance(launch.work, Kernel)} <= device.loaded


def test_a_layer_is_five_kernels_for_one_token():
    backend = CudaBackend(two_layers("q4_k"), Listener(CARDS["sm_90"], memory=1 << 40), 1, fp8_cache=False)
    launches = Lowering(backend._targets[0], backend._resident, Bucket(1, 1, False)).launches(0)
    layer = ["matmul", "attention_decode", "matmul", "matmul", "matmul"]
    assert [launch.work.name for launch in launches] == [
        "embed",
        *layer,
        *layer,
        "matmul",
        "process_logits",
        "top_k_top_p",
        "sample",
    ]


def test_a_layer_with_experts_is_six():
    backend = backend_of_shape("sm_90", "gpt-oss-20b", 2)
    launches = Lowering(backend._targets[0], backend._resident, Bucket(1, 1, False)).launches(0)
    layer = ["matmul", "attention_decode", "matmul", "matmul_f32", "horizontal_fusion", "moe_gemv"]
    assert [launch.work.name for launch in launches] == [
        "embed",
        *layer,
        *layer,
        "matmul",
        "process_logits",
        "top_k_top_p",
        "sample",
    ]


@pytest.mark.parametrize(("enum", "file"), [(Type, "common.cuh"), (Codebook, "weight_layout.cuh")])
def test_the_kernels_number_an_enum_as_python_does(enum, file):
    names = re.search(rf"enum {enum.__name__} {{ (.*) }};", (SOURCES / file).read_text())[1].split(", ")
    assert dict(enumerate(names)) == {member.value: member.name for member in enum}


def test_heads_that_are_too_large_are_refused():
    with pytest.raises(TenonError, match="heads of 640"):
        kernels_of("sm_90", "bf16", head_dim=640)


def test_binaries_are_cached_and_damage_is_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_CACHE", str(tmp_path))
    kernel = specialise("read_bandwidth", 64)
    first = nvrtc.binaries([kernel], "sm_86")
    (entry,) = kernel_cache.entries()
    entry.path.write_bytes(b"damaged")
    assert nvrtc.binaries([kernel], "sm_86") == first
    monkeypatch.setattr(nvrtc, "compile_kernel", None)
    assert nvrtc.binaries([kernel], "sm_86") == first


def test_constants_that_are_not_finite():
    x = Formula("input", number=0)
    formula = where(x, clip(x, float("inf")), float("nan")) + 1e39
    sizes = {"width": 64, "taps": 2, "ring": 1, "n": 1, "batch": 1, "input_stride": 64, "stride": 64}
    operands = {"operands": 0, "operand_types": (), "operand_strides": (), "operand_repeats": (), "any_repeats": False}
    kernel = specialise("short_conv", 64, 0, formula, **sizes, **operands, input=Type.F32, output=Type.F32)
    assert_they_fit([kernel], "sm_90")


def test_a_card_that_nvrtc_does_not_know():
    with pytest.raises(TenonError, match="than this GPU, upgrade it"):
        nvrtc.compile_kernel(specialise("read_bandwidth", 64), "sm_990")
