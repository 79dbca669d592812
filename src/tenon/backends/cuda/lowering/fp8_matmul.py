"""Lowers a matmul of FP8 activations and FP8 weights."""

from dataclasses import replace

from tenon.backends.cuda.fusion.patterns import substitute
from tenon.backends.cuda.fusion.row_ops import IDENTITY, Matmul
from tenon.backends.cuda.lowering.emitter import ROW_THREADS, TensorRef, norm_constants
from tenon.backends.cuda.lowering.fp8_tiling import TOKENS, has_fp8_wgmma, tile_fp8_matmul
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.runtime.device import Gemm, Type
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.weight_layouts import TILE_ROWS, layout_of, padded
from tenon.core.ir.formula import Formula
from tenon.util.maths import ceil_div


def lower_fp8_matmul(emit: RowEmitter, fused: Matmul, residual: TensorRef | None) -> None:
    """Hopper's kernel adds to a `residual` in place."""
    card, tuning, rows = emit.target.card, emit.target.tuning, emit.rows(fused.output)
    columns, width = fused.source.width, padded(fused.output.width)
    source, _ = emit.input_of(fused)
    if residual and has_fp8_wgmma(card, tuning):
        emit.bind(fused.output, residual)
    output = emit.output_for_readers(fused.output)
    adds = output is residual
    operands, operand_constants = emit.operands([] if adds else fused.operands, fused.output.width)
    scaling = emit.resident.scaling(fused.weights)
    fp8_output = output.type == Type.FP8_LINES
    tiling = tile_fp8_matmul(card, tuning, scaling, columns, fused.parts, width, rows, fp8_output)
    token_blocks = ceil_div(rows, TOKENS)
    cluster = 2 if tiling.wgmma and token_blocks * TOKENS >= tuning.fp8_cluster_rows and token_blocks % 2 == 0 else 1
    kernel = specialise(
        "matmul_fp8_wgmma" if tiling.wgmma else "matmul_fp8_mma",
        tiling.threads,
        tiling.shared_bytes,
        IDENTITY if adds else fused.formula,
        **layout_of(fused.weights[0].format).constants(columns),
        **tiling.constants(),
        **operand_constants,
        half=emit.half(fused.weights),
        scaling=scaling,
        parts=fused.parts,
        width=width,
        output=output.type,
        stride=output.stride,
        adds=adds,
        cluster=cluster,
    )
    blocks = token_blocks * tiling.row_blocks(fused.parts, width)
    if tiling.wgmma:
        blocks = min(blocks, card.processors // cluster * cluster)
    matrix = emit.resident.matrices[fused.weights]
    emit.call(kernel, (blocks, 1), [*output.with_scales(), matrix, *source.with_scales(), rows, *operands])


def lower_cublas_fp8_matmul(emit: RowEmitter, fused: Matmul) -> None:
    """cuBLASLt multiplies the bare codes, and the epilogue applies the scale of each row and each token."""
    rows, columns, parts = emit.rows(fused.output), fused.source.width, fused.parts
    width = padded(fused.output.width)
    source, _ = emit.input_of(fused)
    token_scales = replace(fused.output, width=1)
    inputs, scales = emit.scratch(rows * columns), emit.tensor(token_scales)
    kernel = specialise(
        "pack_fp8_tokens",
        ROW_THREADS,
        **norm_constants(None),
        columns=columns,
        input=source.type,
        input_stride=source.stride,
        scale_stride=scales.stride,
    )
    emit.call(kernel, (rows, 1), (inputs, scales, source))

    layout = layout_of(fused.weights[0].format)
    matrix, row_scales = emit.scratch(parts * width * columns), emit.scratch(4 * parts * width)
    kernel = specialise("unpack_fp8", 8 * TILE_ROWS, **layout.constants(columns), half=emit.half(fused.weights))
    grid = parts * width // TILE_ROWS, 1
    emit.call(kernel, grid, (matrix, row_scales, emit.resident.matrices[fused.weights]))

    sums = emit.buffer(rows, parts * width, Type.F32)
    gemm = Gemm(
        tokens=rows,
        rows=parts * width,
        columns=columns,
        half=Type.FP8_LINES,
        output=Type.F32,
        output_stride=sums.stride,
        matrix_stride=columns,
        input_stride=columns,
    )
    emit.call(gemm, (1, 1), (sums, matrix, inputs))

    first = [tensor.from_column(part * width) for tensor in (sums, row_scales) for part in range(parts)]
    *leaves, token_scale = (Formula("input", number=index) for index in range(len(first) + len(fused.operands) + 1))
    scaled = [leaves[part] * leaves[parts + part] * token_scale for part in range(parts)]
    formula = substitute(fused.formula, [*scaled, *leaves[len(first) :]])
    emit.map(fused.output, formula, first, [*fused.operands, token_scales])
