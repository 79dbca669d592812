"""Integer codes with a scale for each group of columns, as AWQ, GPTQ and their like store them, in our own blocks.

A value is scale * (code - zero point), or in MLX scale * code + bias. Nothing is rounded: the smallest format that
holds every code is chosen, and a group's scale keeps its type, and is repeated for each of its blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.errors import TenonError
from tenon.formats.quant import blocks
from tenon.formats.quant.affine_blocks import BLOCKS, AffineBlock
from tenon.formats.weight import Weight

Bytes = NDArray[np.uint8]
ReadRows = Callable[[int, int], NDArray[Any]]  # (start, stop) -> [rows, ...]

WIDENED = "f32"  # for groups that are not whole blocks
# Above any real checkpoint's, and within what a GPU's f16 holds: see its kernels/weight_layout.cuh.
LARGEST_SCALE, LARGEST_BIAS = 63, 65504
BATCH_VALUES = 1 << 19  # repacked at a time, so that they stay in the processor's cache


@dataclass(frozen=True)
class Affine:
    """One matrix, or a stack of them. With neither `zeros` nor `biases`, the middle code stands for 0."""

    name: str
    shape: tuple[int, ...]
    bits: int
    group: int  # columns that share a scale; the last group may have fewer
    scale_type: str  # the format that the checkpoint has its scales and biases in
    codes: ReadRows  # unsigned, a byte for each column
    scales: ReadRows  # float32, one for each group
    zeros: ReadRows | None = None  # the same, in bytes
    biases: ReadRows | None = None  # float32


def repacked(affine: Affine) -> Weight:
    """A weight with the values of `affine`, which repacks its rows as they are read."""
    block = _block_for(affine)
    format = block.format if block else WIDENED
    rows = int(np.prod(affine.shape[:-1]))
    values, size = blocks.SIZES[format]
    row_bytes = affine.shape[-1] // values * size
    step = max(BATCH_VALUES // affine.shape[-1], 64)

    def read(start: int, stop: int) -> Bytes:
        stop = min(stop, rows)
        result = np.empty((stop - start, row_bytes), np.uint8)
        for first in range(start, stop, step):
            last = min(first + step, stop)
            result[first - start : last - start] = _blocks(affine, block, first, last).reshape(last - first, -1)
        return result

    return Weight(affine.name, affine.shape, format, read)


def unpacked(raw: Bytes, bits: int) -> Bytes:
    """The fields of `bits` bits in each row of bytes, lowest first. A field may lie across two bytes."""
    if bits == 8:
        return raw
    if bits == 4:
        wide = raw.astype(np.uint16, order="C")
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    padded = np.pad(raw, ((0, 0), (0, -raw.shape[1] % bits))).reshape(len(raw), -1, bits)  # each `bits` bytes hold 8
    words = np.pad(padded, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)[..., 0]
    fields = [(words >> index * bits).astype(np.uint8) & (1 << bits) - 1 for index in range(8)]
    return np.stack(fields, axis=-1).reshape(len(raw), -1)[:, : raw.shape[1] * 8 // bits]


def _block_for(affine: Affine) -> AffineBlock | None:
    def holds(block: AffineBlock) -> bool:
        if affine.shape[-1] % block.values or affine.group % block.values or block.has_bias != bool(affine.biases):
            return False
        if block.has_zero_point:
            return bool(affine.zeros) and block.bits >= affine.bits
        return block.bits >= affine.bits + bool(affine.zeros)  # a code less its zero point has a sign

    return next((block for block in BLOCKS.values() if block.scale_type == affine.scale_type and holds(block)), None)


def _blocks(affine: Affine, block: AffineBlock | None, start: int, stop: int) -> Bytes:
    size = block.values if block else 1

    def by_block(groups: NDArray[Any]) -> NDArray[Any]:
        """A group's value for each of its blocks."""
        return np.repeat(groups, affine.group // size, axis=1)[:, : affine.shape[-1] // size].reshape(-1, 1)

    codes = np.ascontiguousarray(affine.codes(start, stop)).reshape(-1, size)
    scales = by_block(_checked(affine, affine.scales(start, stop), LARGEST_SCALE))
    if affine.biases:
        biases = by_block(_checked(affine, affine.biases(start, stop), LARGEST_BIAS))
        return block.encode(np.hstack([scales, biases]), codes) if block else (codes * scales + biases).view(np.uint8)
    zeros = by_block(affine.zeros(start, stop)) if affine.zeros else np.uint8(1 << affine.bits - 1)
    if not block:
        widened: Bytes = ((codes.astype(np.float32) - zeros) * scales).view(np.uint8)
        return widened
    if block.has_zero_point:
        return block.encode(np.hstack([scales, zeros]), codes)
    return block.encode(scales, codes + np.subtract(np.uint8(1 << block.bits - 1), zeros))


def _checked(affine: Affine, factors: NDArray[np.float32], largest: int) -> NDArray[np.float32]:
    if not (np.abs(factors) <= largest).all():
        raise TenonError(
            f"The tensor {affine.name!r:.120} has a scale that is NaN or huge. The checkpoint is probably damaged: "
            "download it again."
        )
    return factors
