"""Writes random matrices as each quantiser stores them, with the values that they stand for. It imports no Tenon.

Each writer takes a generator and a shape. It returns the tensors, by the last part of their names, and the values.
"""

import json
import re

import numpy as np
import safetensors.torch
import torch

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def pack(codes, bits):
    """The last axis as a stream of bits, the lowest first, in 32-bit words."""
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1).astype(np.uint8)
    stream = np.pad(stream, [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32)


def in_type(values, scale_type):
    if scale_type == "f16":
        return values.astype(np.float16)
    return torch.tensor(values).to({"bf16": torch.bfloat16, "f32": torch.float32}[scale_type])


def as_floats(tensor):
    return as_torch(tensor).float().numpy()


def integers(rng, shape, bits, group, symmetric, act_order=False, scale_type="f16"):
    """Codes, scales, zero points, each column's group, and the values. Some scales may be too small for f16."""
    columns = shape[-1]
    groups = np.arange(columns) // (group or columns)
    groups = rng.permutation(groups) if act_order else groups
    small = (*shape[:-1], groups.max() + 1)
    codes = rng.integers(0, 1 << bits, shape)
    zeros = np.full(small, 1 << bits - 1) if symmetric else rng.integers(0, 1 << bits, small)
    scales = rng.uniform(1, 4, small) / 2**bits / columns**0.5
    if scale_type != "f16":
        scales[..., ::7, :] *= 2.0 ** (bits - 16)
    scales = in_type(scales, scale_type)
    return (
        codes,
        scales,
        zeros,
        groups,
        (codes - zeros[..., groups]).astype(np.float32) * as_floats(scales)[..., groups],
    )


def gptq(rng, shape, bits=4, group=128, symmetric=True, act_order=False, version=1, scale_type="f16"):
    codes, scales, zeros, groups, values = integers(rng, shape, bits, group, symmetric, act_order, scale_type)
    packed_zeros = pack(zeros.T, bits)
    if version == 1:
        packed_zeros = pack(zeros.T - 1, 3) if bits == 3 else packed_zeros - pack(np.ones_like(zeros.T), bits)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": packed_zeros, "scales": scales.T}
    return tensors | {"g_idx": groups.astype(np.int32)}, values


def awq(rng, shape, group=128, scale_type="f16"):
    codes, scales, zeros, _, values = integers(rng, shape, 4, group, symmetric=False, scale_type=scale_type)
    shuffled = np.arange(shape[0]).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1)
    return {"qweight": pack(codes[shuffled].T, 4), "qzeros": pack(zeros[shuffled].T, 4), "scales": scales.T}, values


def pack_quantized(rng, shape, bits=4, group=128, symmetric=True, act_order=False, scale_type="f16"):
    codes, scales, zeros, groups, values = integers(rng, shape, bits, group, symmetric, act_order, scale_type)
    tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": np.array(shape)}
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).T
    return tensors | ({"weight_g_idx": groups.astype(np.int32)} if act_order else {}), values


def w8a8(rng, shape, symmetric=True, scale_type="f16"):
    codes, scales, zeros, _, values = integers(rng, shape, 8, None, symmetric, scale_type=scale_type)
    tensors = {"weight": (codes - 128).astype(np.int8), "weight_scale": scales, "input_scale": np.ones(1)}
    return tensors | ({} if symmetric else {"weight_zero_point": (zeros - 128).astype(np.int8)}), values


def e4m3(values):
    codes = torch.tensor(values).to(torch.float8_e4m3fn)
    return codes, codes.float().numpy()


def fp8(rng, shape, block=None, part="weight_scale"):
    """`block` is the rows and columns that share a scale; None is the whole matrix, and a scalar."""
    codes, values = e4m3(rng.normal(0, 50, shape))
    rows, columns = (np.arange(length) // size for length, size in zip(shape, block or shape, strict=True))
    scales = (rng.uniform(0.01, 0.03, (rows[-1] + 1, columns[-1] + 1)) / shape[1] ** 0.5).astype(np.float32)
    return {"weight": codes, part: scales if block else scales[0, 0]}, values * scales[rows][:, columns]


def nvfp4(rng, shape, parts=("weight", "weight_scale_2")):
    codes = rng.integers(0, 16, shape)
    inner, factors = e4m3(rng.uniform(1, 8, (shape[0], shape[1] // 16)))
    outer = np.float32(2.0 ** -rng.integers(7, 9))
    stored_outer = np.array([1 / outer]) if "global" in parts[1] else outer
    tensors = {parts[0]: pack(codes, 4).view(np.uint8), "weight_scale": inner, parts[1]: stored_outer}
    return tensors | {"input_scale": np.float32(1)}, FP4[codes] * factors.repeat(16, axis=1) * outer


def mlx(rng, shape, bits=4, group=64, scale_type="f16"):
    """Its groups need not have values of both signs. Scales have at most 16 bits, so a product needs no rounding."""
    codes, scales, _, groups, _ = integers(rng, shape, bits, group, symmetric=True, scale_type=scale_type)
    scales = in_type((as_floats(scales).view(np.uint32) & 0xFFFFFF00).view(np.float32), scale_type)
    biases = in_type(rng.uniform(-2.5, 0.5, scales.shape).round(2) / shape[-1] ** 0.5, scale_type)
    values = codes.astype(np.float32) * as_floats(scales)[..., groups] + as_floats(biases)[..., groups]
    return {"weight": pack(codes, bits).view(np.uint32), "scales": scales, "biases": biases}, values


def as_torch(tensor):
    return tensor.contiguous() if isinstance(tensor, torch.Tensor) else torch.from_numpy(np.array(tensor, order="C"))


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file({name: as_torch(x) for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def rewrite(folder, make, settings, pattern=r"(_proj\w*|\.w\d)\.weight$"):
    """Replaces a folder's matrices by quantised random ones. Returns it, and a folder with their values as floats."""
    config = json.loads((folder / "config.json").read_text())
    plain, packed = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for index, (name, tensor) in enumerate(sorted(plain.items())):
        if re.search(pattern, name) and tensor.ndim > 1 and tensor.shape[-2] % 8 == 0:
            parts, plain[name] = make(np.random.default_rng(index), tuple(tensor.shape))
            packed |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
        else:
            packed[name] = tensor
    assert len(packed) > len(plain)
    quantised = save(folder / "quantised", config | {"quantization_config": settings}, packed)
    return quantised, save(folder / "plain", config, plain)
