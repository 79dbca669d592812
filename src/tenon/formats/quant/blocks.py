"""The formats that weights are stored in, and their plain decoding."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from tenon.errors import TenonError
from tenon.formats.quant import affine_blocks, fp8, nvfp4


class _Sizes(dict[str, tuple[int, int]]):
    def __missing__(self, format: str) -> tuple[int, int]:
        """Asks the gguf package, which is slow to import, about the rarer GGUF types and those yet to come."""
        import gguf

        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
        return values, size


# The element types of safetensors. format: (values in a block, bytes in a block)
PLAIN = {
    "f64": (1, 8), "f32": (1, 4), "f16": (1, 2), "bf16": (1, 2), "c64": (1, 8), "bool": (1, 1),
    "i8": (1, 1), "i16": (1, 2), "i32": (1, 4), "i64": (1, 8),
    "u8": (1, 1), "u16": (1, 2), "u32": (1, 4), "u64": (1, 8),
    "f8_e4m3": (1, 1), "f8_e5m2": (1, 1), "f8_e8m0": (1, 1), "f8_e4m3fnuz": (1, 1), "f8_e5m2fnuz": (1, 1),
    "f6_e2m3": (4, 3), "f6_e3m2": (4, 3), "f4": (2, 1),
}  # fmt: skip

# Those, and the blocks that have kernels, in which a few values share a scale.
SIZES = _Sizes(PLAIN | {
    "q8_0": (32, 34), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24),
    "iq4_nl": (32, 18), "mxfp4": (32, 17),
    "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210),
    "iq4_xs": (256, 136), "iq3_s": (256, 110), "iq3_xxs": (256, 98),
    "iq2_s": (256, 82), "iq2_xs": (256, 74), "iq2_xxs": (256, 66), "iq1_m": (256, 56), "iq1_s": (256, 50),
    "fp8": (128, 132),  # not one of GGUF's: see fp8.py
    "nvfp4_scaled": (64, 40),  # nor is this: see nvfp4.py
})  # fmt: skip
_OWN_AFFINE = {format: block for format, block in affine_blocks.BLOCKS.items() if format not in SIZES}
SIZES.update({format: (block.values, block.size) for format, block in _OWN_AFFINE.items()})


def decode(raw: NDArray[np.uint8], format: str) -> NDArray[np.float32]:
    """The values of stored rows: [rows, row_bytes] -> [rows, columns]."""
    if format == "f32":
        return raw.view(np.float32)
    if format == "f16":
        halves = raw.view(np.uint16)  # `take` widens its indices to 64 bits, which is too much for a whole matrix
        return _every_f16().take(halves) if halves.size <= 1 << 20 else halves.view(np.float16).astype(np.float32)
    if format == "bf16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if format == "f64":
        return raw.view(np.float64).astype(np.float32)
    if format == "fp8":
        return fp8.decode(raw)
    if format == "nvfp4_scaled":
        return nvfp4.decode(raw)
    if format in _OWN_AFFINE:
        return _OWN_AFFINE[format].decode(raw)
    if format in PLAIN:  # integers and 8-bit floats mean nothing without scales, which other tensors hold
        raise _undecodable(format)
    if raw.size == 0:
        values, size = SIZES[format]
        return np.empty((*raw.shape[:-1], raw.shape[-1] // size * values), np.float32)
    import gguf  # slow to import, and the fast back ends do not need it

    try:
        return np.asarray(gguf.dequantize(raw, gguf.GGMLQuantizationType[format.upper()]), np.float32)
    except NotImplementedError:
        raise _undecodable(format) from None


@cache
def _every_f16() -> NDArray[np.float32]:
    """The value of every f16. Looking one up is twice as fast as NumPy's conversion."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _undecodable(format: str) -> TenonError:
    return TenonError(
        f"Tenon cannot decode weights stored as {format.upper()}. "
        "Use the model's BF16 or F16 checkpoint, or a GGUF of it in a common type such as Q8_0 or Q4_K_M."
    )
