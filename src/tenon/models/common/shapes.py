"""`shape:NAME`: a published model's true shape with random weights. Good for timing, and for nothing else."""

import functools
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.formats.quant import fp8, nvfp4
from tenon.formats.quant.quantize import quantized
from tenon.formats.weight import Repetition, Weight
from tenon.models.common.source import Tensors

POOL_VALUES = 1 << 21  # distinct random values; a matrix repeats them
MXFP4_CODES_DEVIATION = 2.93
# Packing bf16 into 12 bits patches in the weights that are far below their neighbours. A normal distribution has fewer
# of those than trained weights do, and one more in so many makes up for that.
EXTRA_OUTLIER_PERIOD = 30_011


def table(keys: Sequence[str], rows: Mapping[str, Sequence[Any]], **common: Any) -> dict[str, dict[str, Any]]:
    """Configs from a table with a row for each."""
    return {name: common | dict(zip(keys, row, strict=True)) for name, row in rows.items()}


@dataclass(frozen=True)
class Normal:
    """Initialises a tensor from a normal distribution."""

    mean: float = 0
    deviation: float = 0.02
    format: str | None = None  # that of the published model, where `quant` should not change it


Initializer = Normal | Callable[[str, tuple[int, ...]], Weight]

# Every token of a sequence drifts towards one state in a deep random model, and would choose the same experts.
# An embedding that outweighs what the layers add keeps the tokens apart, so the experts get nearly equal loads.
LOUD_EMBEDDING = Normal(deviation=64)


class RandomTensors(Tensors):
    """Makes up each tensor that is asked for. By default, matrices and biases are near 0, and other vectors near 1."""

    def __init__(self, quant: str | None, initializers: Mapping[str, Initializer]) -> None:
        super().__init__({}, quant)
        self.initializers = initializers

    def has_any(self, prefix: str) -> bool:
        return True

    def _rounded(self, weight: Weight, quant: str | None) -> Weight:
        return self._find(weight.name, weight.shape, quant)

    def _find(self, name: str, shape: tuple[int, ...], quant: str | None) -> Weight:
        is_gain = len(shape) == 1 and not name.endswith("bias")
        matches = (initializer for pattern, initializer in self.initializers.items() if re.search(pattern, name))
        initializer = next(matches, Normal(mean=1 if is_gain else 0))
        if not isinstance(initializer, Normal):
            return initializer(name, shape)
        seed = zlib.crc32(name.encode())
        if len(shape) == 1:
            return Weight.of(name, np.random.default_rng(seed).normal(initializer.mean, initializer.deviation, shape))
        in_bf16 = Weight(name, shape, "bf16", lambda start, stop: _pool("bf16", initializer))
        format = initializer.format or quantized(in_bf16, quant or "bf16").format
        pool = _pool(format, initializer)
        first = seed % (POOL_VALUES // 256) * (len(pool) // (POOL_VALUES // 256))  # on a block's boundary

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            size = (stop - start) * weight.row_bytes
            offset = (first + start * weight.row_bytes) % len(pool)
            data = pool[offset : offset + size] if offset + size <= len(pool) else np.roll(pool, -offset)
            return np.resize(data, (stop - start, weight.row_bytes))

        weight = Weight(name, shape, format, read, Repetition(pool, first))
        return weight


@functools.cache
def _pool(format: str, initializer: Normal) -> NDArray[np.uint8]:
    rng = np.random.default_rng(0)
    if format == "mxfp4":  # random codes, under one scale
        blocks = rng.integers(0, 256, (POOL_VALUES // 32, 17), np.uint8)
        blocks[:, 0] = 127 + round(math.log2(initializer.deviation / MXFP4_CODES_DEVIATION))
        return blocks.reshape(-1)
    normal = rng.normal(initializer.mean, initializer.deviation, POOL_VALUES)
    if format == "bf16" and not initializer.mean:
        normal[::EXTRA_OUTLIER_PERIOD] *= 2**-24
    values = Weight.of("random", normal.reshape(-1, 256))
    if format == nvfp4.FORMAT:
        return nvfp4.encode(values.values()).reshape(-1)
    if format == "fp8":  # under one scale, so that a row has one wherever it starts
        return fp8.encode(values.values().reshape(1, -1)).reshape(-1)
    return (values if format == "f32" else quantized(values, format)).read(0, values.rows).reshape(-1)
