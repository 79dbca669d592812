"""Quantised safetensors: which methods Tenon reads, and how a checkpoint's modules each become one plain `weight`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tenon.errors import TenonError
from tenon.formats import views
from tenon.formats.quant import affine, integer_modules, nvfp4, scales
from tenon.formats.quant.module_tensors import FLOATS, ModuleTensors
from tenon.formats.weight import Weight
from tenon.util.log import notice, size_text

Settings = Mapping[str, Any]  # a quantization_config
Weights = dict[str, Weight]

MLX = "mlx"
COMPRESSED_TENSORS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision", "dense",
)  # fmt: skip
MODELOPT = (
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MIXED_PRECISION",
)  # fmt: skip
# For each quant_method, the values that its settings may have where they are stated.
METHODS: dict[str, dict[str, tuple[object, ...]]] = {
    "awq": {"bits": (4,), "w_bit": (4,), "version": ("gemm", "GEMM"), "zero_point": (True,)},
    "gptq": {"bits": (2, 3, 4, 8), "checkpoint_format": ("gptq", "gptq_v2"), "format": ("gptq", "gptq_v2"),
             "is_marlin_format": (False,), "pack_dtype": ("int32",)},
    "compressed-tensors": {"format": COMPRESSED_TENSORS, "transform_config": ({},)},
    "modelopt": {"quant_algo": MODELOPT},
    MLX: {"mode": ("affine", "mxfp4", "nvfp4")},
    "fp8": {"fmt": ("e4m3", "float8_e4m3fn"), "weight_block_size": ([128, 128],)},
}  # fmt: skip

# These are for engines that round activations and the KV cache too. Tenon leaves those as they are.
ACTIVATION_SCALES = re.compile(
    r"\.((input|output)_(scale|zero_point|global_scale)|(self_attn|[kv]_proj)\.(q|k|v|kv)_(scale|zero_point))$"
    r"|[._]activation_scale$"
)
MLX_EXPERTS = re.compile(r"\.(switch_mlp|experts\.switch_glu)\.")


def require_supported(settings: Settings, own_methods: tuple[str, ...] = ()) -> None:
    """Refuses a quantization_config that Tenon cannot read. `own_methods` are those that the family reads itself."""
    method = settings.get("quant_method")
    if not isinstance(method, str) or (method not in METHODS and method not in own_methods):
        raise TenonError(
            f"Checkpoints quantised by {method!r:.80} are not supported. Tenon reads {', '.join(METHODS)}. "
            "Use one of those, the original, or a GGUF."
        )
    sparsity = settings.get("sparsity_config")
    stated = {**settings, "sparsity": sparsity.get("format") if isinstance(sparsity, Mapping) else None}
    for key, supported in (METHODS.get(method, {}) | {"sparsity": ("dense",)}).items():
        if stated.get(key) is not None and stated[key] not in supported:
            raise TenonError(
                f"This {method} checkpoint has the {key} {stated[key]!r:.80}, and Tenon reads only "
                f"{', '.join(map(repr, supported))}. Use another quantisation of the model, the original, or a GGUF."
            )


def joined(weights: Mapping[str, Weight], settings: Settings) -> Weights:
    """A checkpoint's tensors, with each quantised module's made one `weight`. Block FP8 is left to the family."""
    method = settings.get("quant_method")
    if method not in METHODS:
        return dict(weights)
    result = {name: weight for name, weight in weights.items() if not ACTIVATION_SCALES.search(name)}
    widened = 0
    for name, codes in list(result.items()):
        module_name, _, part = name.rpartition(".")
        module = ModuleTensors(result, module_name, method)
        if join := _reader(module, part, codes.format, settings):
            weight = join()
            if "weight" in module:
                raise module.damaged("has both a weight and packed codes")
            result[f"{module_name}.weight"] = weight
            widened += weight.nbytes if weight.format == affine.WIDENED else 0
    if widened > 0.05 * sum(weight.nbytes for weight in result.values()):
        notice(
            f"No kernel takes some of this checkpoint's codes as they are, so {size_text(widened)} of its weights are "
            "held in 32 bits. quant='f16' halves that, and quant='q8_0' halves it again."
        )
    if method == MLX:
        return {MLX_EXPERTS.sub(".experts.", name): weight for name, weight in result.items()}
    return result


def _reader(module: ModuleTensors, part: str, format: str, settings: Settings) -> Callable[[], Weight] | None:
    """What joins a module whose `part` is in `format`, if that part holds its codes."""
    method = settings["quant_method"]
    match part, format:
        case "qweight", _ if method == "awq":
            return lambda: integer_modules.awq(module, settings)
        case "qweight", _ if method == "gptq":
            return lambda: integer_modules.gptq(module, settings)
        case "weight", "u32" if method == MLX:
            return lambda: _mlx(module, settings)
        case "weight_packed", "u8":
            return lambda: _compressed_fp4(module)
        case "weight_packed", _:
            return lambda: integer_modules.packed(module)
        case "weight", "i8" if method == "compressed-tensors":
            return lambda: integer_modules.int8(module)
        case "weight", "f8_e4m3" if method != "fp8" or "weight_scale" in module:
            return lambda: _fp8(module)
        case "weight", "u8" if "weight_scale" in module:
            return lambda: _nvfp4(module, module.matrix("weight", ["u8"]), "weight_scale_2", divides=False)
    return None


def _fp8(module: ModuleTensors) -> Weight:
    codes, factors = module.matrix("weight", ["f8_e4m3"], may_be_stack=True), module.take("weight_scale", FLOATS)
    if len(factors.shape) == 4:  # ModelOpt's blocks are [rows, 1, columns, 1]
        factors = views.flattened(views.flattened(factors))
    return scales.joined_fp8(codes, factors)


def _compressed_fp4(module: ModuleTensors) -> Weight:
    codes = replace(module.matrix("weight_packed", ["u8"]), name=f"{module.name}.weight")
    if "weight_global_scale" in module:
        return _nvfp4(module, codes, "weight_global_scale", divides=True)
    return views.mxfp4(codes, module.take("weight_scale", ["u8", "f8_e8m0"]))


def _nvfp4(module: ModuleTensors, codes: Weight, outer_part: str, divides: bool) -> Weight:
    inner = module.take("weight_scale", ["f8_e4m3"], (codes.rows, 2 * codes.columns // nvfp4.GROUP))
    outer = module.take(outer_part, FLOATS)
    if outer.rows * outer.columns != 1:
        raise module.damaged(f"has a {outer_part} that is not one number")
    factor = float(outer.values()[0, 0])
    if not 0 <= factor < 1e38 or (divides and factor < 1e-38):
        raise module.damaged(f"has the {outer_part} {factor}")
    return scales.joined_nvfp4(codes, inner, Weight.of(outer.name, np.array([1 / factor if divides else factor])))


def _mlx(module: ModuleTensors, settings: Settings) -> Weight:
    """A module may have settings of its own, under its name."""
    own = settings.get(module.name)
    if isinstance(own, Mapping):
        settings = {"quant_method": MLX, "group_size": 64, **own}
        require_supported(settings)
    if settings.get("mode", "affine") == "affine":
        return integer_modules.mlx_affine(module, settings.get("group_size"))
    words = module.matrix("weight", ["u32"], may_be_stack=True)
    codes = replace(words, shape=(*words.shape[:-1], 4 * words.columns), format="u8")
    if settings["mode"] == "mxfp4":
        return views.mxfp4(codes, module.take("scales", ["u8"]))
    inner = module.take("scales", ["u8"], (*codes.shape[:-1], 2 * codes.columns // nvfp4.GROUP))
    return scales.joined_nvfp4(codes, inner, Weight.of("ones", np.ones(codes.rows // codes.shape[-2])))
