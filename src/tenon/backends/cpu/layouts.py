"""Every weight format as parameters of two layouts in memory, so that two kernels multiply them all."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from tenon.backends.cpu.target import Target
from tenon.backends.grid_formats import GRID_FORMATS, GridFormat, grid_codes, packed_entries
from tenon.backends.quant_formats import EVERY_FORMAT, Codebook, QuantFormat
from tenon.formats.quant import blocks
from tenon.formats.quant.affine_blocks import SCALE_BYTES
from tenon.util.maths import ceil_div

Constants = dict[str, int | float | tuple[int, ...]]
ROW_MULTIPLE = 64  # a matrix is padded to this many rows, which is whole panels on every target


@dataclass(frozen=True)
class Floats:
    """The layout of weights that are multiplied as floats: see kernels/panel_float.h."""

    format: str
    rounded: bool = False  # its inputs are rounded to bf16: see kernels/linear_float.c
    kind = "float"
    pack_file = "pack_float.c"

    def row_bytes(self, columns: int) -> int:
        values, size = blocks.SIZES[self.format]
        return columns // values * size

    def input_bytes(self, columns: int) -> int:
        return 4 * columns

    def tile(self, target: Target) -> tuple[int, int]:
        return target.float_tile

    def matmul_file(self, target: Target) -> str:
        return "linear_float.c"

    def constants(self, target: Target) -> Constants:
        sizes = {"BLOCK": blocks.SIZES[self.format][0], "WIDE": target.float_tile[0]}
        return {f"FORMAT_{self.format.upper()}": 1, **sizes, "ROUNDED_INPUTS": self.rounded}


class PackedBf16(Floats):
    """bf16 in 12 bits a weight: see kernels/panel_bf16.h."""

    pack_file = "pack_bf16.c"

    def row_bytes(self, columns: int) -> int:
        return columns * 3 // 2 + columns // 1024 * 8 + 16

    def matmul_file(self, target: Target) -> str:
        return "linear_bf16.c"

    def constants(self, target: Target) -> Constants:
        return super().constants(target) | {"PACKED": 1, "ROW_MULTIPLE": ROW_MULTIPLE}


@dataclass(frozen=True)
class Integers:
    """weight = span's scale * group's scale * (code - zero) + span's minimum * group's minimum. See panel_int.h."""

    format: str
    bits: int  # of a code
    zero: int = 0
    minimum: bool = False
    span: int = 32  # columns that share an f16 scale. Inputs are rounded in the same spans.
    group: int = 32  # columns that share a small integer scale, where there are several in a span
    scale_bits: int = 0
    scale_zero: int = 0  # what is stored for a group's scale of 0
    table: tuple[int, ...] = ()  # if given, a code stands for its entry here
    power_scale: bool = False  # the span's scale is a power of two, in one byte
    zero_points: bool = False  # the minimum is the scale times a zero point
    scale_type: str = "f16"  # and that of the minimum
    centred: bool = False  # see kernels/linear_avx2.c for both
    flipped: bool = False
    kind = "int"
    pack_file = "pack_int.c"

    def row_bytes(self, columns: int) -> int:
        scale_quads = self.span // self.group // 4 * (2 if self.minimum else 1)
        low_bits = 8 if self.scale_bits == 8 else 4
        scale_words = sum(ceil_div(scale_quads * bits, 8) for bits in (low_bits, self.scale_bits - low_bits))
        factor_bytes = 1 if self.power_scale else SCALE_BYTES[self.scale_type] * (1 + self.minimum)
        span_bytes = factor_bytes + 4 * scale_words + self.span * self.bits // 8
        return columns // self.span * span_bytes

    def input_bytes(self, columns: int) -> int:
        """The bytes of a row of activations that was quantised for this layout: `Input` in kernels/input_int.h."""
        group_bytes = 4 if self.centred or self.flipped else 2
        sums_bytes = max(4, self.span // self.group * group_bytes)
        flipped_bytes = self.span * 5 // 4 if self.flipped else 0
        second_sum_bytes = 4 if self.zero and self.minimum else 0
        return columns // self.span * (self.span + 4 + sums_bytes + flipped_bytes + second_sum_bytes)

    def tile(self, target: Target) -> tuple[int, int]:
        return target.int_tile

    def matmul_file(self, target: Target) -> str:
        return target.int_matmul

    def constants(self, target: Target) -> Constants:
        table = tuple((value + self.zero) % 256 for value in self.table)
        return {
            f"FORMAT_{self.format.removesuffix(f'_{self.scale_type}').upper()}": 1,
            f"SCALES_{self.scale_type.upper()}": 1,
            "BLOCK_BYTES": blocks.SIZES[self.format][1],
            "SPAN_BYTES": self.row_bytes(self.span),
            "WIDE": target.int_tile[0],
            "BITS": self.bits,
            "ZERO": self.zero,
            "MINIMUM": self.minimum,
            "SPAN": self.span,
            "GROUP": self.group,
            "SCALE_BITS": self.scale_bits,
            "SCALE_ZERO": self.scale_zero,
            "POWER_SCALE": self.power_scale,
            "ZERO_POINTS": self.zero_points,
            **({"TABLE": table} if table else {}),
        }


@dataclass(frozen=True, kw_only=True)
class GridIndices(Integers):
    """A grid format, with the fields of the spans that its panels are expanded to. See kernels/panel_grid.h."""

    grid: GridFormat
    pack_file = "pack_grid.c"

    def row_bytes(self, columns: int) -> int:
        return self.grid.bits(columns) // 8 + 2 * columns // self.span

    def constants(self, target: Target) -> Constants:
        own = {name.upper(): value for name, value in self.grid.constants().items()}
        sizes = {"GRID_GROUP": self.grid.group, "DIVISOR": self.grid.divisor}
        return {**super().constants(target), **own, **sizes, **_grid_tables(self.grid)}


@functools.cache
def _grid_tables(format: GridFormat) -> Constants:
    """Each entry as the codes of a quad, with any second quad's in the high nibbles; and IQ2's as bytes too."""
    codes = grid_codes(format)
    tables: Constants = {"GRID": packed_entries(codes, places=(0, 8, 16, 24, 4, 12, 20, 28)[: format.entry_values])}
    if format.signs and format.entry_values == 8:
        tables["GRID_BYTES"] = packed_entries(np.take(format.levels, codes).reshape(-1, 4), places=(0, 8, 16, 24))
    return tables


Layout = Floats | Integers

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# For each codebook that is a table of integers: that table, and what is added to make its entries unsigned.
TABLES = {Codebook.IQ4: (NON_LINEAR, 128), Codebook.E2M1: (DOUBLED_FP4, 12)}


def _quantised_layout(name: str, format: QuantFormat) -> Layout:
    if format.float_scales:
        return Floats(name)
    table, zero = TABLES.get(format.codebook, ((), 128 if format.bits == 8 else format.zero))
    if format.zero_points and format.span > 32:  # each group has a scale of 1, and the zero point as its minimum
        format = replace(format, group=32, scale_bits=4)
    return Integers(
        name,
        format.bits,
        zero=zero,
        minimum=format.minimum,
        span=format.span,
        group=format.group,
        scale_bits=format.scale_bits,
        scale_zero=format.scale_zero,
        table=table,
        power_scale=format.power_scale,
        zero_points=format.zero_points,
        scale_type=format.scale_type,
    )


def _grid_layout(format: GridFormat) -> Layout:
    table, zero = format.signed_levels(sign_bit=3), format.levels[-1]
    return GridIndices(format.name, 4, zero=zero, span=256, group=format.group, scale_bits=8, table=table, grid=format)


LAYOUTS: dict[str, Layout] = {name: Floats(name) for name in ("f32", "f16", "bf16")}
LAYOUTS |= {name: _quantised_layout(name, format) for name, format in EVERY_FORMAT.items()}
LAYOUTS |= {name: _grid_layout(format) for name, format in GRID_FORMATS.items()}


def layout_of(format: str, target: Target) -> Layout:
    """A format's layout on a target. One with no kernel of its own is decoded at loading."""
    layout = LAYOUTS.get(format, LAYOUTS["f32" if format in blocks.PLAIN else "f16"])
    if layout.format == "bf16" and target.bf16_matmuls:
        return Floats("bf16", rounded=True)
    if isinstance(layout, Integers) and layout.zero == 128 and target.signed_bytes:
        return replace(layout, zero=0)
    if isinstance(layout, GridIndices) and target.name == "avx2":  # half of a group's products must fit in 16 bits
        group = next(size for size in (32, 16, 8) if size <= layout.group and size // 2 * layout.zero * 127 < 1 << 15)
        return replace(layout, centred=True, group=group)
    if isinstance(layout, Integers) and layout.zero and target.name == "avx2":
        return replace(layout, centred=layout.zero < 128, flipped=layout.zero == 128)
    return layout
