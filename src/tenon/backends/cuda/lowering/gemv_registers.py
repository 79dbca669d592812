"""Lowers one token's matmul with a small bf16 matrix to kernels/gemv_registers.cu."""

from tenon.backends.cuda.fusion.row_ops import Matmul
from tenon.backends.cuda.lowering.emitter import Argument, norm_constants
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.kernel import specialise, with_resources
from tenon.backends.cuda.runtime.weight_layouts import DENSE, layout_of, padded
from tenon.backends.cuda.runtime.weights import stack_bytes
from tenon.util.maths import ceil_div, round_up

WARPS, SPAN_COLUMNS = 8, 128
MAX_ROWS = 32  # of a block, since WARPS threads finish each
SPARE_REGISTERS = 24  # beside those for the weights and the input


def fits_registers(emit: RowEmitter, fused: Matmul) -> bool:
    """Only bf16 has the range for an input that is not normed yet. A matrix that may be packed must keep its sums."""
    tuning = emit.target.tuning
    is_bf16 = layout_of(fused.weights[0].format).dense and emit.half(fused.weights) == Type.BF16
    return (
        emit.rows(fused.output) == 1
        and is_bf16
        and not tuning.deterministic
        and stack_bytes(fused.weights) < tuning.least_packed_bytes
        and fused.source.width % 8 == 0
        and _block_rows(emit, fused) <= MAX_ROWS
        and _registers(emit, fused) <= tuning.gemv_registers
    )


def lower_gemv_registers(emit: RowEmitter, fused: Matmul) -> None:
    source, norm = emit.input_of(fused)
    output = emit.tensor(fused.output)
    operands, operand_constants = emit.operands(fused.operands, fused.output.width)
    rows, columns, width = _block_rows(emit, fused), fused.source.width, padded(fused.output.width)
    kernel = specialise(
        "gemv_registers",
        32 * WARPS,
        WARPS * (rows * fused.parts + 1) * 16,
        fused.formula,
        **operand_constants,
        **norm_constants(norm),
        columns=columns,
        matrix_stride=round_up(columns, DENSE.unit_columns),
        width=width,
        rows=rows,
        parts=fused.parts,
        input=source.type,
        output=output.type,
    )
    kernel = with_resources(kernel, registers=_registers(emit, fused))
    arguments: list[Argument] = [output, emit.resident.matrices[fused.weights], source, emit.norm(norm), *operands]
    emit.call(kernel, (ceil_div(width, rows), 1), arguments)


def _block_rows(emit: RowEmitter, fused: Matmul) -> int:
    return round_up(ceil_div(padded(fused.output.width), emit.target.card.processors), 2)


def _registers(emit: RowEmitter, fused: Matmul) -> int:
    """For each span, a thread has four of each pair of rows, four of the input and four of the norm."""
    spans = ceil_div(fused.source.width, WARPS * SPAN_COLUMNS)
    return spans * (2 * _block_rows(emit, fused) * fused.parts + 8) + SPARE_REGISTERS
