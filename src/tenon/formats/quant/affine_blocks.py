"""Blocks for integer checkpoints: GGUF's Q4_0 and its like, with more kinds of codes, and with scales of any type.

A value is scale * (code - zero point) + bias. A block has its scale, then its bias or its zero point in the same type,
and then its codes. Without either, the middle code stands for 0.

Codes of 8 bits are stored less 128. Of narrower ones, each 16 bytes have the low nibbles of 32: byte i those of codes i
and i + 16. Ahead of them are any fifth bits in their order, or 8 bytes with two high bits of every eighth code.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

SCALE_BYTES = {"f16": 2, "bf16": 2, "f32": 4}


@dataclass(frozen=True)
class AffineBlock:
    kind: str  # its name with f16 scales
    bits: int
    has_bias: bool = False
    has_zero_point: bool = False
    values: int = 32
    scale_type: str = "f16"

    @property
    def format(self) -> str:
        return self.kind if self.scale_type == "f16" else f"{self.kind}_{self.scale_type}"

    @property
    def factor_bytes(self) -> int:
        return (1 + self.has_bias + self.has_zero_point) * SCALE_BYTES[self.scale_type]

    @property
    def size(self) -> int:
        return self.factor_bytes + self.values * self.bits // 8

    def encode(self, factors: Floats, codes: Bytes) -> Bytes:
        """From [blocks, 1 or 2] factors, which their type must hold, and [blocks, values] unsigned codes."""
        if self.scale_type == "bf16":
            fields = [(factors.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)]
        else:
            fields = [factors.astype(f"f{SCALE_BYTES[self.scale_type]}").view(np.uint8)]
        if self.bits == 8:
            return np.hstack([*fields, codes ^ 128])
        if self.bits == 5:
            fields.append(np.packbits(codes >> 4, bitorder="little").reshape(-1, 4))
        elif self.bits == 6:
            high = (codes >> 4).view(np.uint64)
            fields.append((high[:, :1] | high[:, 1:2] << 2 | high[:, 2:3] << 4 | high[:, 3:] << 6).view(np.uint8))
        low = (codes & 15).view(np.uint64).reshape(-1, 4)
        packed = np.stack([low[:, i] | low[:, i + 2] << 4 for i in (0, 1)], axis=1)
        return np.hstack([*fields, packed.view(np.uint8).reshape(len(codes), -1)])

    def decode(self, raw: Bytes) -> Floats:
        """[rows, row_bytes] -> [rows, columns]"""
        blocks = raw.reshape(-1, self.size)
        stored = np.ascontiguousarray(blocks[:, : self.factor_bytes])
        if self.scale_type == "bf16":
            factors = np.left_shift(stored.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        else:
            factors = stored.view(f"f{SCALE_BYTES[self.scale_type]}").astype(np.float32)
        scales, seconds, codes = factors[:, :1], factors[:, 1:], self._codes(blocks[:, self.factor_bytes :])
        if self.has_bias:
            values: Floats = codes * scales + seconds
        else:
            values = (codes - (seconds if self.has_zero_point else np.float32(1 << self.bits - 1))) * scales
        return values.reshape(*raw.shape[:-1], raw.shape[-1] // self.size * self.values)

    def _codes(self, stored: Bytes) -> Bytes:
        if self.bits == 8:
            return np.bitwise_xor(stored, np.uint8(128))
        high, low = stored[:, : -self.values // 2], stored[:, -self.values // 2 :].reshape(-1, 16)
        codes: Bytes = np.hstack([low & 15, low >> 4]).reshape(-1, self.values)
        if self.bits == 5:
            codes |= np.unpackbits(high, axis=1, bitorder="little") << 4
        elif self.bits == 6:
            codes |= np.hstack([high >> bit & 3 for bit in (0, 2, 4, 6)]) << 4
        return codes


KINDS = (  # from the smallest to the largest
    AffineBlock("q4_k128", 4, has_zero_point=True, values=128),  # the CPU multiplies it as it does Q4_K
    AffineBlock("q4_0", 4),
    AffineBlock("q4_1", 4, has_bias=True),
    AffineBlock("q5_0", 5),
    AffineBlock("q5_1", 5, has_bias=True),
    AffineBlock("q6_affine", 6, has_bias=True),
    AffineBlock("q8_0", 8),
    AffineBlock("q8_affine", 8, has_bias=True),
    AffineBlock("q8_zero", 8, has_zero_point=True),
)
BLOCKS = {x.format: x for x in (replace(kind, scale_type=type) for type in SCALE_BYTES for kind in KINDS)}
