"""The formats that weights are stored in, and their plain decoding."""

import numpy as np
from numpy.typing import NDArray

# format: (values in a block, bytes in a block)
SIZES = {
    "f32": (1, 4), "f16": (1, 2), "bf16": (1, 2),
    "q8_0": (32, 34), "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24),
    "iq4_nl": (32, 18), "mxfp4": (32, 17),
    "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210),
    "iq4_xs": (256, 136),
}  # fmt: skip


def decode(raw: NDArray[np.uint8], format: str) -> NDArray[np.float32]:
    """[rows, row_bytes] as stored -> [rows, columns]."""
    if format == "f32":
        return raw.view(np.float32)
    if format == "f16":
        return raw.view(np.float16).astype(np.float32)
    if format == "bf16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    import gguf  # slow to import, and the fast back ends do not need it

    return np.asarray(gguf.dequantize(raw, gguf.GGMLQuantizationType[format.upper()]), np.float32)
