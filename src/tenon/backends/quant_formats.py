"""One record for each quantised format that has kernels. Each back end derives its layout in memory from it.

A weight is value(code) * scale + minimum. A span of columns shares an f16 scale, and an f16 minimum if the format has
them. In a two-level format, each group of a span multiplies those by small integers of its own. With
zero points, it is (code - zero point) * scale.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

from tenon.formats.quant.affine_blocks import BLOCKS


class Codebook(IntEnum):
    """How a code stands for a value. The numbers are those of `Codebook` in cuda/kernels/weight_layout.cuh."""

    LINEAR = 0  # code - zero
    IQ4 = 1  # GGUF's table of 16 values
    E2M1 = 2  # a float of 4 bits
    E4M3 = 3  # a float of 8 bits


@dataclass(frozen=True)
class QuantFormat:
    name: str  # of an integer format, that with f16 scales
    bits: int  # of a code
    zero: int = 0  # the code that stands for 0, in a linear codebook
    minimum: bool = False
    span: int = 32
    group: int = 32  # the fewest columns that share a scale
    scale_bits: int = 0  # of a group's integers, in a two-level format
    scale_zero: int = 0  # what is stored for a group's scale of 0
    codebook: Codebook = Codebook.LINEAR
    power_scale: bool = False  # the span's scale is a power of two, in one byte
    zero_points: bool = False  # a span has its zero point in place of a minimum
    scale_type: str = "f16"  # and that of the minimum

    @property
    def float_scales(self) -> bool:
        """Whether its codes are floats under a scale in f32. Any scales of its groups are then E4M3."""
        return self.codebook in (Codebook.E2M1, Codebook.E4M3) and self.scale_type == "f32"


QUANT_FORMATS = {
    format.name: format
    for format in (
        QuantFormat("q8_0", bits=8, zero=128),
        QuantFormat("q4_0", bits=4, zero=8),
        QuantFormat("q4_1", bits=4, minimum=True),
        QuantFormat("q5_0", bits=5, zero=16),
        QuantFormat("q5_1", bits=5, minimum=True),
        QuantFormat("q6_affine", bits=6, minimum=True),
        QuantFormat("q8_affine", bits=8, minimum=True),
        QuantFormat("q8_zero", bits=8, minimum=True, zero_points=True),
        QuantFormat("q2_k", bits=2, minimum=True, span=256, group=16, scale_bits=4),
        QuantFormat("q3_k", bits=3, zero=4, span=256, group=16, scale_bits=6, scale_zero=32),
        QuantFormat("q4_k", bits=4, minimum=True, span=256, scale_bits=6),
        QuantFormat("q4_k128", bits=4, minimum=True, span=128, group=128, zero_points=True),
        QuantFormat("q5_k", bits=5, minimum=True, span=256, scale_bits=6),
        QuantFormat("q6_k", bits=6, zero=32, span=256, group=16, scale_bits=8, scale_zero=128),
        QuantFormat("iq4_nl", bits=4, codebook=Codebook.IQ4),
        QuantFormat("iq4_xs", bits=4, span=256, scale_bits=6, scale_zero=32, codebook=Codebook.IQ4),
        QuantFormat("mxfp4", bits=4, codebook=Codebook.E2M1, power_scale=True),
        QuantFormat("fp8", bits=8, span=128, group=128, codebook=Codebook.E4M3, scale_type="f32"),
        QuantFormat("nvfp4_scaled", bits=4, span=64, group=16, codebook=Codebook.E2M1, scale_type="f32"),
    )
}
# Those, and the ones that integer checkpoints become if their scales are bf16 or f32.
EVERY_FORMAT = QUANT_FORMATS | {
    name: replace(QUANT_FORMATS[x.kind], scale_type=x.scale_type) for name, x in BLOCKS.items()
}
