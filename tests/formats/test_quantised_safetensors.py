"""AWQ, GPTQ, compressed-tensors, ModelOpt and MLX: the values that their tensors stand for, and whole models."""

import json
import re
from functools import partial

import numpy as np
import pytest
import quantised_folders as write
import tiny
import torch
from every_family import LEAN_MODELS, MODELS
from family_suite import logits_of, read_folder
from loading import load
from test_split import split

from tenon import TenonError
from tenon.config import EngineConfig
from tenon.core.ir import ops
from tenon.core.ir.graph import trace
from tenon.formats.files.checkpoint import open_checkpoint
from tenon.formats.quant import methods
from tenon.formats.quant.quantize import quantized
from tenon.formats.quant.scales import join_fp8_scales
from tenon.load.model import load_model
from tenon.models.common.source import Tensors
from tenon.parallel.plans import plan_of_rank

GPTQ = {"quant_method": "gptq", "sym": True, "group_size": 128}
ASYMMETRIC = GPTQ | {"sym": False}
AWQ = {"quant_method": "awq", "version": "gemm", "group_size": 128}
COMPRESSED = {"quant_method": "compressed-tensors"}
MODELOPT = {"quant_method": "modelopt"}
MLX = {"quant_method": "mlx", "group_size": 64}
ACT_ORDER = partial(write.gptq, group=32, act_order=True)
FAMILIES = MODELS | LEAN_MODELS
PROJECTIONS = r"(_proj\w*|\.w\w+)(?<!kv_b_proj)\.weight$"

# name: (what writes a module, its quantization_config, the format that it becomes)
CASES = {
    "gptq": (write.gptq, GPTQ, "q4_0"),
    "gptq by row": (partial(write.gptq, group=None), GPTQ | {"group_size": -1}, "q4_0"),
    "gptq, last group short": (partial(write.gptq, group=256), GPTQ | {"group_size": 256}, "q4_0"),
    "gptq, zero points": (partial(write.gptq, symmetric=False), ASYMMETRIC, "q4_k128"),
    "gptq v2": (partial(write.gptq, symmetric=False, version=2), ASYMMETRIC | {"format": "gptq_v2"}, "q4_k128"),
    "gptq 2": (partial(write.gptq, bits=2, symmetric=False), ASYMMETRIC, "q4_k128"),
    "gptq 2, 64": (partial(write.gptq, bits=2, group=64, symmetric=False), ASYMMETRIC, "q4_0"),
    "gptq 3": (partial(write.gptq, bits=3), GPTQ, "q4_0"),
    "gptq 8": (partial(write.gptq, bits=8), GPTQ, "q8_0"),
    "gptq 8, zero points": (partial(write.gptq, bits=8, symmetric=False), ASYMMETRIC, "q8_zero"),
    "gptq act-order": (ACT_ORDER, GPTQ, "q4_0"),
    "awq": (write.awq, AWQ, "q4_k128"),
    "awq 64": (partial(write.awq, group=64), AWQ | {"group_size": 64}, "q5_0"),
    "w4a16": (write.pack_quantized, COMPRESSED, "q4_0"),
    "w4a16, all": (partial(write.pack_quantized, symmetric=False, act_order=True), COMPRESSED, "q4_k128"),
    "w4a16 16": (partial(write.pack_quantized, group=16), COMPRESSED, "f32"),
    "w8a16": (partial(write.pack_quantized, bits=8), COMPRESSED, "q8_0"),
    "w8a16, zero points": (partial(write.pack_quantized, bits=8, symmetric=False), COMPRESSED, "q8_zero"),
    "w8a8": (write.w8a8, COMPRESSED, "q8_0"),
    "w8a8, zero points": (partial(write.w8a8, symmetric=False), COMPRESSED, "q8_zero"),
    "fp8 by tensor": (write.fp8, MODELOPT, "fp8"),
    "fp8 by row": (partial(write.fp8, block=(1, 10**6)), COMPRESSED, "fp8"),
    "fp8 by block": (partial(write.fp8, block=(128, 128)), COMPRESSED, "fp8"),
    "fp8, Mistral's": (partial(write.fp8, part="weight_scale_inv"), {"quant_method": "fp8"}, "fp8"),
    "nvfp4": (write.nvfp4, MODELOPT, "nvfp4_scaled"),
    "nvfp4, packed": (partial(write.nvfp4, parts=("weight_packed", "weight_global_scale")), COMPRESSED, "nvfp4_scaled"),
    "mlx 3": (partial(write.mlx, bits=3), MLX, "q4_1"),
    "mlx 4": (write.mlx, MLX, "q4_1"),
    "mlx 5": (partial(write.mlx, bits=5), MLX, "q5_1"),
    "mlx 6": (partial(write.mlx, bits=6), MLX, "q6_affine"),
    "mlx 8": (partial(write.mlx, bits=8), MLX, "q8_affine"),
    "mlx 4, 16": (partial(write.mlx, group=16), MLX | {"group_size": 16}, "f32"),
}
CASES |= {
    f"{name}, {type}": (partial(make, scale_type=type), settings, format if format == "f32" else f"{format}_{type}")
    for name, (make, settings, format) in CASES.items()
    for type in ("bf16", "f32")
    if not format.startswith(("fp8", "nvfp4"))
}


def all_joined(folder, tensors, settings):
    stored = open_checkpoint(write.save(folder, {}, {f"m.{part}": x for part, x in tensors.items()})).weights
    return join_fp8_scales(methods.joined(stored, settings))


def joined(folder, tensors, settings):
    """The one weight that a module's tensors make."""
    (weight,) = all_joined(folder, tensors, settings).values()
    return weight


@pytest.mark.parametrize("case", CASES)
def test_repacking_keeps_every_value(case, tmp_path):
    make, settings, format = CASES[case]
    tensors, values = make(np.random.default_rng(0), (160, 384))
    weight = joined(tmp_path, tensors, settings)
    assert (weight.format, weight.shape) == (format, values.shape)
    if weight.column_order:
        values = values[:, weight.column_order.values()[0].astype(int)]
    pieces = [weight.values(start, stop) for start, stop in ((0, 3), (3, 3), (3, 77), (77, 999))]
    np.testing.assert_array_equal(np.concatenate(pieces), values)


@pytest.mark.parametrize("case", ["gptq act-order", "awq", "w4a16, all", "w8a8", "fp8 by block", "nvfp4", "mlx 4"])
def test_each_missing_misshapen_or_mistyped_tensor_is_refused(case, tmp_path):
    make, settings, _ = CASES[case]
    tensors, _ = make(np.random.default_rng(0), (160, 384))
    for part in tensors.keys() - {"input_scale"}:
        tensor = write.as_torch(tensors[part]).reshape(-1, *tensors[part].shape[1:])
        others = {name: x for name, x in tensors.items() if name != part}
        damaged = [others | {part: x} for x in (torch.cat([tensor] * 5), tensor[:0], tensor.float() > 0)]
        if part.endswith(("zeros", "scale", "scales", "shape", "biases", "_2")):
            damaged.append(others)
        for changed in damaged:
            with pytest.raises(TenonError, match=r"\bm['.]"):
                taken = Tensors(all_joined(tmp_path, changed, settings), None)
                taken.matrix("m.weight", 160, 384)
                taken.finish()


@pytest.mark.parametrize(
    ("case", "part", "value", "message"),
    [
        ("gptq act-order", "g_idx", 12, "does not deal its columns"),
        ("gptq act-order", "g_idx", -5, "does not deal its columns"),
        ("gptq", "qzeros", 0, "off centre"),
        ("awq", "scales", np.nan, "NaN"),
        ("w8a8, f32", "weight_scale", 1e6, "huge"),
        ("mlx 4", "biases", np.inf, "NaN"),
        ("fp8 by row", "weight_scale", np.nan, "not finite"),
        ("nvfp4, packed", "weight_global_scale", 0, "weight_global_scale 0"),
        ("w4a16", "weight_shape", -1, "weight_shape"),
    ],
)
def test_a_damaged_value_is_refused(case, part, value, message, tmp_path):
    make, settings, _ = CASES[case]
    tensors, _ = make(np.random.default_rng(0), (160, 384))
    tensors[part][(0,) * tensors[part].ndim] = value
    with pytest.raises(TenonError, match=message):
        joined(tmp_path, tensors, settings).values()


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "bitsandbytes"},
        AWQ | {"version": "gemv"},
        GPTQ | {"checkpoint_format": "marlin"},
        COMPRESSED | {"transform_config": {"config_groups": {}}},
        COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}},
        MODELOPT | {"quant_algo": "W4A8_AWQ"},
    ],
)
def test_a_variant_that_would_be_misread_is_refused(settings):
    with pytest.raises(TenonError, match="the original, or a GGUF"):
        methods.require_supported(settings)


def saved(family, folder):
    FAMILIES[family]().save_pretrained(folder)
    return folder


def assert_same_logits(quantised, plain):
    ids = tiny.ids(20)
    np.testing.assert_allclose(logits_of(quantised, ids), logits_of(plain, ids), atol=1e-4)


@pytest.mark.parametrize(
    "family", [name if name == "qwen3-moe" else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_act_order_in_every_family(family, tmp_path):
    """Groups of 32 do not divide the tiny models' low-rank pairs or image towers. `kv_b_proj` has its own test."""
    matrices = r"^(?!.*visual).*(_proj\w*|\.w\w+)(?<!_b_proj)(?<!indexer\.wq_b)\.weight$"
    assert_same_logits(*write.rewrite(saved(family, tmp_path), ACT_ORDER, GPTQ, matrices))


@pytest.mark.slow
def test_act_order_in_the_matrix_that_latent_attention_rearranges(tmp_path):
    """It is held in Q8_0 afterwards, so it is compared with that rounding of the same values."""
    quantised, plain = write.rewrite(saved("deepseek-v3", tmp_path), ACT_ORDER, GPTQ, r"kv_b_proj\.weight$")
    ours, exact = (load_model(EngineConfig(folder, "reference")).target.model.weights for folder in (quantised, plain))
    pairs = [(one, other) for one, other in zip(ours, exact, strict=True) if "kv_b_proj" in one.name]
    assert pairs
    for one, other in pairs:
        np.testing.assert_array_equal(one.values(), quantized(other, "q8_0").values())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_modelopt_in_every_family(family, tmp_path):
    """Of the tiny models' matrices, those whose rows are whole blocks of NVFP4. `kv_b_proj` is rounded again."""
    folder = saved(family, tmp_path)
    names = [name for name, weight in open_checkpoint(folder).weights.items() if weight.columns % 64 == 0]
    matrices = "|".join(f"^{re.escape(name)}$" for name in names if re.search(PROJECTIONS, name))
    for make, algorithm in (write.nvfp4, "NVFP4"), (write.fp8, "FP8"):
        assert_same_logits(*write.rewrite(folder, make, MODELOPT | {"quant_algo": algorithm}, matrices))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "pattern", "settings"),
    [
        ("qwen3.5", r"(in_proj_qkv|[qkv]_proj|gate_proj|up_proj)\.weight$", MODELOPT | {"quant_algo": "NVFP4"}),
        ("deepseek-v4", r"\.experts\.\d+\.w[13]\.weight$", {"quant_method": "fp8", "moe_quant_algo": "NVFP4"}),
    ],
)
def test_nvfp4_conversions(family, pattern, settings, tmp_path):
    assert_same_logits(*write.rewrite(saved(family, tmp_path), write.nvfp4, settings, pattern))


@pytest.mark.parametrize(
    ("case", "file", "contents"),
    [
        ("fp8 by tensor", "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "FP8"}}),
        ("gptq by row", "quantize_config.json", {"bits": 4, "group_size": -1, "sym": True}),
    ],
)
def test_a_method_that_only_another_file_states(case, file, contents, tmp_path):
    quantised, plain = write.rewrite(saved("llama", tmp_path), CASES[case][0], None)
    (quantised / file).write_text(json.dumps(contents))
    assert_same_logits(quantised, plain)


def test_a_bias_that_the_model_lacks_may_only_be_zeros(tmp_path):
    quantised, plain = write.rewrite(saved("llama", tmp_path), ACT_ORDER, GPTQ)
    config, tensors = read_folder(quantised)
    name = "model.layers.0.mlp.down_proj.bias"
    assert_same_logits(write.save(tmp_path / "zeros", config, tensors | {name: torch.zeros(64)}), plain)
    with pytest.raises(TenonError, match=r"does not use.*down_proj\.bias"):
        load(write.save(tmp_path / "ones", config, tensors | {name: torch.ones(64)}))


def test_matrices_with_one_order_share_one_gather(tmp_path):
    quantised, _ = write.rewrite(
        saved("llama", tmp_path), lambda rng, shape: ACT_ORDER(np.random.default_rng(0), shape), GPTQ
    )
    nodes = trace(load(quantised, "q4_0").model).nodes
    assert sum(isinstance(node.op, ops.Gather) for node in nodes) == 3 * 4


@pytest.mark.parametrize(
    ("family", "device"),
    [
        ("llama", "reference"),
        pytest.param("llama", "cpu", marks=pytest.mark.slow),
        pytest.param("qwen3.5", "reference", marks=pytest.mark.slow),
    ],
)
def test_act_order_split_between_ranks(family, device, tmp_path):
    quantised, plain = write.rewrite(saved(family, tmp_path), ACT_ORDER, GPTQ)
    ids, whole = tiny.ids(20), load(quantised).model
    with split(quantised, device, 2) as llm:  # the CPU rounds a matmul's input to 8 bits
        assert tiny.mean_kl(logits_of(plain, ids), llm.logits(ids)) < (1e-8 if device == "reference" else 3e-3)
    assert plan_of_rank(whole, 0, 2).weight_bytes < 0.65 * sum(weight.nbytes for weight in whole.weights)
