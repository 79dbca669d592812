"""Lowers an f32 matmul of thousands of tokens, such as a router's, to kernels/matmul_bf16x3.cu."""

from tenon.backends.cuda.fusion.row_ops import F32Matmul
from tenon.backends.cuda.lowering.emitter import Emitter, norm_constants
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.util.maths import ceil_div, next_power_of_two

THREADS, TOKENS = 256, 64
BLOCK_ROWS = 32, 64, 96, 128
LEAST_FILL = 3 / 4  # of the multiprocessors. A block goes through whole rows, so with fewer, cuBLAS is faster.


def takes_bf16x3(emit: Emitter, fused: F32Matmul) -> bool:
    """Only on Hopper: the tensor cores of a consumer's card are not three times as fast as its f32 arithmetic."""
    card, tuning = emit.target.card, emit.target.tuning
    has_many = emit.rows(fused.output) > max(tuning.bf16x3_after_tokens, tuning.f32_kernel_tokens)
    return card.has_warpgroups and has_many and _blocks(emit, fused, BLOCK_ROWS[0]) >= LEAST_FILL * card.processors


def lower_bf16x3(emit: Emitter, fused: F32Matmul) -> None:
    source, output, tokens = emit.tensor(fused.source), emit.tensor(fused.output), emit.rows(fused.output)
    processors = emit.target.card.processors
    rows = min(BLOCK_ROWS, key=lambda rows: ceil_div(_blocks(emit, fused, rows), processors) * (TOKENS + rows))
    kernel = specialise(
        "matmul_bf16x3",
        THREADS,
        2 * (TOKENS + rows) * 64 * 4,
        **norm_constants(fused.norm),
        columns=fused.source.width,
        matrix_stride=padded(fused.source.width),
        width=fused.output.width,
        rows=rows,
        tokens=TOKENS,
        input=source.type,
        input_stride=source.stride,
        output=output.type,
        stride=output.stride,
    )
    arguments = output, emit.tensor(fused.table), source, emit.norm(fused.norm), tokens
    emit.call(kernel, (ceil_div(fused.output.width, rows), ceil_div(tokens, TOKENS)), arguments)


def _blocks(emit: Emitter, fused: F32Matmul, rows: int) -> int:
    """It goes by the power of two above a step's tokens, so that like steps share a kernel."""
    return ceil_div(next_power_of_two(emit.rows(fused.output)), TOKENS) * ceil_div(fused.output.width, rows)
