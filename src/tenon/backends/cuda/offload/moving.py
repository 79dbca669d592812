"""The launches that move weights: from the CPU's layout in the host's memory into the GPU's, or within the GPU."""

from tenon.backends.cpu import layouts as host_layouts
from tenon.backends.cpu.packing import Matrix
from tenon.backends.cuda.lowering.emitter import ROW_THREADS
from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.kernel import Kernel, specialise
from tenon.backends.cuda.runtime.weight_layouts import layout_of, tiles_for
from tenon.backends.cuda.runtime.weights import PLAIN
from tenon.formats.quant import blocks
from tenon.util.maths import ceil_div

BLOCK_ROWS = host_layouts.ROW_MULTIPLE
MOVE_BYTES = 8  # as in kernels/expert_moves.cuh


def copy_kernel(expert_bytes: int) -> tuple[Kernel, int]:
    """The kernel that copies experts within the GPU, and its blocks for each."""
    words = 1 if expert_bytes % 16 else 4
    kernel = specialise("copy_experts", ROW_THREADS, bytes=expert_bytes, words=words)
    return kernel, ceil_div(expert_bytes, 4 * words * ROW_THREADS)


def repack_kernel(matrix: Matrix, half: Type, leader: bool = True) -> tuple[Kernel, int]:
    """The kernel that brings a matrix of one weight from the CPU's layout into the GPU's, and its blocks an expert."""
    [weight] = matrix.weights
    layout = matrix.layout
    columns = matrix.columns
    height = weight.shape[-2]
    strip = 256 if isinstance(layout, host_layouts.Integers) else 128
    if isinstance(layout, host_layouts.Integers):
        integers = layout
    else:
        integers = host_layouts.Integers(layout.format, bits=0, span=blocks.SIZES[layout.format][0], group=1)
    kernel = specialise(
        "repack_weights",
        ROW_THREADS,
        BLOCK_ROWS * layout.row_bytes(strip),
        **layout_of(weight.format).constants(columns),
        leader=leader,
        half=half,
        height=height,
        tiles=tiles_for(height),
        block_rows=BLOCK_ROWS,
        strip=strip,
        lanes=matrix.target.lanes,
        panel_rows=matrix.rows // matrix.panels,
        paired=matrix.target.name == "i8mm",
        span=integers.span,
        span_bytes=layout.row_bytes(integers.span),
        source=PLAIN.get(layout.format, 0),
        code_bits=integers.bits,
        signed_codes=integers.bits == 8 and not integers.zero,
        scale_bits=integers.scale_bits,
        scale_zero=integers.scale_zero,
        power_scale=integers.power_scale,
    )
    return kernel, ceil_div(height, BLOCK_ROWS) * ceil_div(columns, strip)
