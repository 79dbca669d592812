"""`shape:NAME`: a published model's true shape with random weights. Good for timing, and for nothing else."""

import functools
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.errors import TenonError
from tenon.formats.quantize import quantized
from tenon.formats.weight import Weight
from tenon.models.source import Tensors

KEYS = (
    "model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size", "vocab_size", "tie_word_embeddings", "max_position_embeddings", "rope_theta",
)  # fmt: skip
SHAPES = {
    "smollm2-135m": ("llama", 576, 30, 9, 3, 64, 1536, 49152, True, 8192, 1e5),
    "smollm2-360m": ("llama", 960, 32, 15, 5, 64, 2560, 49152, True, 8192, 1e5),
    "smollm2-1.7b": ("llama", 2048, 24, 32, 32, 64, 8192, 49152, True, 8192, 1.3e5),
    "llama-3.2-1b": ("llama", 2048, 16, 32, 8, 64, 8192, 128256, True, 131072, 5e5),
    "llama-3.1-8b": ("llama", 4096, 32, 32, 8, 128, 14336, 128256, False, 131072, 5e5),
    "qwen3-0.6b": ("qwen3", 1024, 28, 16, 8, 128, 3072, 151936, True, 40960, 1e6),
    "qwen3-1.7b": ("qwen3", 2048, 28, 16, 8, 128, 6144, 151936, True, 40960, 1e6),
    "qwen3-8b": ("qwen3", 4096, 36, 32, 8, 128, 12288, 151936, False, 40960, 1e6),
    "qwen3-32b": ("qwen3", 5120, 64, 64, 8, 128, 25600, 151936, False, 40960, 1e6),
}
POOL_VALUES = 1 << 21  # distinct random values; a matrix repeats them


def config_of(name: str) -> dict[str, Any]:
    if name.lower() not in SHAPES:
        raise TenonError(f"There is no shape called {name!r}. Choose from: {', '.join(SHAPES)}.")
    return dict(zip(KEYS, SHAPES[name.lower()], strict=True))


@dataclass(frozen=True, eq=False)
class RandomWeight(Weight):
    """Its bytes are `pool` over and over, from byte `first` on, so a device can make them without the host."""

    pool: NDArray[np.uint8]
    first: int


class RandomTensors(Tensors):
    def __init__(self, quant: str | None) -> None:
        super().__init__({}, quant)

    def _find(self, name: str, shape: tuple[int, ...], quant: str | None) -> Weight:
        seed = zlib.crc32(name.encode())
        if len(shape) == 1:
            return Weight.of(name, np.random.default_rng(seed).normal(1, 0.02, shape))
        sample = quantized(Weight(name, shape, "bf16", lambda start, stop: _pool("bf16")), quant or "bf16")
        pool, row_bytes = _pool(sample.format), sample.row_bytes
        first = seed % (POOL_VALUES // 256) * (len(pool) // (POOL_VALUES // 256))  # on a block's boundary

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            rolled = np.roll(pool, -(first + start * row_bytes))
            return np.resize(rolled, (stop - start, row_bytes))

        return RandomWeight(name, shape, sample.format, read, pool, first)


@functools.cache
def _pool(format: str) -> NDArray[np.uint8]:
    values = Weight.of("random", np.random.default_rng(0).normal(0, 0.02, (POOL_VALUES // 256, 256)))
    return quantized(values, format).read(0, values.rows).reshape(-1)
