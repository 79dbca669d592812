"""Each weight format's layout in device memory. Packing keeps every code and scale."""

import functools
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.kernel import Constant
from tenon.backends.grid_formats import GRID_FORMATS, GridFormat, grid_codes, packed_entries
from tenon.backends.quant_formats import EVERY_FORMAT, Codebook, QuantFormat
from tenon.util.maths import ceil_div

TILE_ROWS = 16
# The constants of kernels/grid_layout.cuh, for a layout that has no grid.
NO_GRID: dict[str, Constant] = {
    "grid_decoder": 0,
    "grid_bytes": 0,
    "lane_bytes": 0,
    "index_bits": 0,
    "octet_indices": 1,
    "grid_signs": 0,
    "scale_power": 0,
    "levels": (0, 0),
    "grid": (),
}


@dataclass(frozen=True)
class WeightLayout:
    """How a matrix lies in device memory. kernels/weight_layout.cuh says what the fields mean."""

    low_bits: int
    high_bits: int = 0
    group: int = 32
    zero: int = 0  # the code that stands for 0, in a linear codebook
    offset: bool = False
    two_level: bool = False
    codebook: Codebook = Codebook.LINEAR
    zero_points: bool = False
    scale_type: Type = Type.F16

    @property
    def dense(self) -> bool:
        return self.low_bits == 16

    @property
    def unit_columns(self) -> int:
        return 64 if self.dense else 128

    @property
    def unit_bytes(self) -> int:
        codes = TILE_ROWS * self.unit_columns * (self.low_bits + self.high_bits) // 8
        if self.dense:
            return codes
        groups = self.unit_columns // self.group
        factors = 2 if self.scale_type == Type.F32 else 1  # of a row, if it has two levels
        row_scales = groups + factors * self.scale_type.size if self.two_level else groups * self.scale_type.size
        return codes + TILE_ROWS * row_scales * (2 if self.offset else 1)

    @property
    def grid_bytes(self) -> int:
        """The shared memory that a matmul needs to decode these weights."""
        return 0

    def units(self, columns: int) -> int:
        return ceil_div(columns, self.unit_columns)

    def constants(self, columns: int) -> dict[str, Constant]:
        return {**vars(self), "unit_bytes": self.unit_bytes, "columns": columns, **NO_GRID}


class GridDecoder(IntEnum):
    """How a warp turns indices into weights. kernels/grid_codes.cuh has the same numbers, and describes each."""

    NIBBLES = 1
    PAIRS = 2
    HALF_PLAIN = 3


@dataclass(frozen=True, kw_only=True)
class GridLayout(WeightLayout):
    """The layout of a grid format: see kernels/grid_layout.cuh. It is tiled as codes of 4 bits are."""

    grid: GridFormat
    grid_decoder: GridDecoder

    @property
    def lane_bytes(self) -> int:
        """The size of 8 octets' indices and signs."""
        octet_bits = 8 // self.grid.entry_values * self.grid.index_bits + 8 * self.grid.signs
        return (octet_bits + 32) // 2 if self.grid_decoder == GridDecoder.HALF_PLAIN else octet_bits

    @property
    def unit_bytes(self) -> int:
        return 32 * self.lane_bytes + TILE_ROWS * (self.unit_columns // self.group // 2 + 2)

    @property
    def grid_bytes(self) -> int:
        return 4 << self.grid.index_bits if self.grid_decoder == GridDecoder.NIBBLES else 32 << 10

    def constants(self, columns: int) -> dict[str, Constant]:
        return super().constants(columns) | _grid_constants(self)


@functools.cache
def _grid_constants(layout: GridLayout) -> dict[str, Constant]:
    format, levels = layout.grid, [0, 0]
    integers = np.take(format.levels, grid_codes(format))
    if layout.grid_decoder == GridDecoder.NIBBLES:
        entries = packed_entries(grid_codes(format), places=tuple(range(0, 32, 4)))
        levels = (np.array(format.signed_levels(sign_bit=2)) + layout.zero).astype(np.uint8).view(np.int32).tolist()
    elif layout.grid_decoder == GridDecoder.PAIRS:
        tables = integers.astype(np.float16), integers.astype(np.uint8)  # the second is a GEMV's
        entries = tuple(word for table in tables for word in table.view(np.int32).ravel().tolist())
    else:
        entries = packed_entries(integers + layout.zero, places=(0, 8, 16, 24))
    return format.constants() | {
        "grid_decoder": layout.grid_decoder,
        "grid_bytes": layout.grid_bytes,
        "lane_bytes": layout.lane_bytes,
        "scale_power": 1 - format.divisor.bit_length(),
        "levels": tuple(levels),
        "grid": entries,
    }


DENSE = WeightLayout(16)


def _quantised_layout(format: QuantFormat) -> WeightLayout:
    low_bits = max(bits for bits in (2, 4, 8) if bits <= format.bits)
    return WeightLayout(
        low_bits=low_bits,
        high_bits=format.bits - low_bits,
        group=format.group,
        zero=format.zero,
        offset=format.minimum,
        two_level=format.span > format.group,
        codebook=format.codebook,
        zero_points=format.zero_points,
        scale_type=Type[format.scale_type.upper()],
    )


def _grid_layout(format: GridFormat) -> GridLayout:
    if format.index_bits == 8:
        return GridLayout(low_bits=4, group=format.group, grid=format, grid_decoder=GridDecoder.PAIRS)
    decoder = GridDecoder.NIBBLES if format.entry_values == 8 else GridDecoder.HALF_PLAIN
    return GridLayout(low_bits=4, group=format.group, zero=format.levels[-1], grid=format, grid_decoder=decoder)


QUANTISED = {name: _quantised_layout(format) for name, format in EVERY_FORMAT.items()}
QUANTISED |= {name: _grid_layout(format) for name, format in GRID_FORMATS.items()}


def layout_of(format: str) -> WeightLayout:
    """A format's layout. One with no kernel of its own is held as 16-bit values."""
    return QUANTISED.get(format, DENSE)


def tiles_for(rows: int) -> int:
    return ceil_div(rows, TILE_ROWS)


def padded(width: int) -> int:
    """A width in whole tiles. Matrices have whole tiles, so activations are padded to match."""
    return tiles_for(width) * TILE_ROWS
