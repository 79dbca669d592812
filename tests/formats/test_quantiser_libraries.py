"""Matrices that MLX and compressed-tensors quantise themselves, since our own writers could share our mistakes.

Each test is skipped unless its library is installed: `pip install mlx[cpu] compressed-tensors`.
"""

import numpy as np
import pytest
import torch
from test_quantised_safetensors import COMPRESSED, MLX, joined

VALUES = np.random.default_rng(0).normal(0, 0.02, (160, 384)).astype(np.float32)


@pytest.mark.parametrize("type", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_mlx(bits, type, tmp_path):
    mx = pytest.importorskip("mlx.core")
    values = np.vstack([VALUES, np.abs(VALUES), VALUES * 1e-4, VALUES * 1e-20])
    codes, *factors = mx.quantize(mx.array(values).astype(getattr(mx, type)), group_size=64, bits=bits)
    factors = [x.astype(mx.float32) for x in factors]
    expected = mx.dequantize(codes, *factors, group_size=64, bits=bits)
    scales, biases = (torch.tensor(np.array(x)).to(getattr(torch, type)) for x in factors)
    weight = joined(tmp_path, {"weight": codes, "scales": scales, "biases": biases}, MLX)
    np.testing.assert_array_equal(weight.values(), np.array(expected))


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16"]
)
def test_compressed_tensors(preset, tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors.base import compress_module, decompress_module

    module = torch.nn.Linear(384, 160, bias=False)
    module.weight.data = torch.tensor(VALUES)
    scheme = quantization.preset_name_to_scheme(preset.removesuffix("_ASYM"), ["Linear"])
    scheme.weights.symmetric = not preset.endswith("_ASYM")
    quantization.initialize_module_for_quantization(module, scheme)
    for name, tensor in module.named_parameters():  # in place of a calibration
        if name.endswith("scale") and preset.startswith("W"):
            tensor.data = (1 + torch.rand(tensor.shape)) / 200
        elif name.endswith("scale"):
            tensor.data = torch.randint(1, 8, tensor.shape) * 2.0 ** (8 if "global" in name else -7)
        elif name.endswith("zero_point"):
            tensor.data = (torch.randint(-8, 8, tensor.shape) * preset.endswith("ASYM")).to(tensor.dtype)
    compress_module(module)
    weight = joined(tmp_path, dict(module.state_dict()), COMPRESSED)
    decompress_module(module)
    rounding = 2**-6 if preset == "NVFP4A16" else 0  # the library decodes that in bf16
    np.testing.assert_allclose(weight.values(), module.weight.data.float().numpy(), rtol=rounding)
