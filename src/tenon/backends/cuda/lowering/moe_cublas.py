"""Lowers experts in FP8 through cuBLASLt, for a card whose FP8 instructions our kernels lack.

Its batched GEMM wants matrices of one size, evenly spaced, and only the device knows the routing. So each of the sort's
groups is padded to the same size and gets a copy of its expert, and there are as many as any routing could need.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tenon.backends.cuda.fusion.precision import LARGEST_F16
from tenon.backends.cuda.fusion.row_ops import Experts
from tenon.backends.cuda.lowering.emitter import Argument, TensorRef, norm_constants
from tenon.backends.cuda.lowering.fp8_tiling import TOKENS, takes_cublas_fp8
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.runtime.device import Gemm, Type
from tenon.backends.cuda.runtime.kernel import Constant, specialise
from tenon.backends.cuda.runtime.weight_layouts import TILE_ROWS
from tenon.core.ir.formula import Formula
from tenon.formats.quant import fp8
from tenon.util.maths import ceil_div, next_power_of_two, round_up

GROUP_WORDS = 4  # `Group` in kernels/moe_sort.cuh
# A group has room for this share of an expert's mean load. Larger ones have more padding, and smaller ones more copies.
GROUP_SHARE = 1 / 2


class Sorted(NamedTuple):
    """What kernels/moe_sort.cu makes."""

    groups: TensorRef
    order: TensorRef
    most_groups: int


def takes_cublas(emit: RowEmitter, fused: Experts) -> bool:
    """Whether cuBLASLt can take these experts, and their load repays the copies."""
    card, tuning = emit.target.card, emit.target.tuning
    return (
        takes_cublas_fp8(card, tuning, emit.resident.scaling(fused.weights), emit.rows(fused.output))
        and fused.weights[0].shape[1] % TILE_ROWS == 0
        and _load(emit, fused) / 2 >= tuning.fp8_cublas_expert_load
    )


def group_tokens(emit: RowEmitter, fused: Experts) -> int:
    return round_up(math.ceil(GROUP_SHARE * _load(emit, fused)), TOKENS)


def lower_cublas_experts(
    emit: RowEmitter,
    fused: Experts,
    formula: Formula,
    source: TensorRef,
    output: TensorRef,
    pairs: Sorted,
    constants: Mapping[str, Constant],
    bias_tables: Sequence[Argument],
) -> None:
    """Takes a slab of groups at a time. `constants` are those of kernels/moe.cuh."""
    _, width, columns = fused.weights[0].shape
    rows, tokens = len(fused.weights) * width, group_tokens(emit, fused)
    sum_scale = next_power_of_two(ceil_div(fp8.LARGEST**2 * columns, LARGEST_F16))  # with which no sum can overflow
    unpack = specialise("moe_unpack_fp8", 8 * TILE_ROWS, 0, formula, **constants)
    pack = specialise("moe_pack_fp8", _threads(columns), **constants, **norm_constants(None), input=source.type)
    finish = specialise("moe_finish_fp8", _threads(rows), 0, formula, **constants, sum_scale=sum_scale)
    gemm = Gemm(
        tokens=tokens,
        rows=rows,
        columns=columns,
        half=Type.FP8_LINES,
        output=Type.F16,
        output_stride=rows,
        matrix_stride=columns,
        input_stride=columns,
        factor=1 / sum_scale,
    )
    sizes = rows * columns, 4 * rows, tokens * columns, 4 * tokens, 2 * tokens * rows  # for each group
    slabs = ceil_div(pairs.most_groups * sum(sizes), emit.target.tuning.dequantised_bytes)
    slab_groups = ceil_div(pairs.most_groups, slabs)
    matrices, row_scales, inputs, token_scales, sums = (emit.scratch(slab_groups * size) for size in sizes)
    for first in range(0, pairs.most_groups, slab_groups):
        count, groups = min(slab_groups, pairs.most_groups - first), pairs.groups.from_column(GROUP_WORDS * first)
        matrix = emit.resident.matrices[fused.weights]
        emit.call(unpack, (rows // TILE_ROWS, count), (matrices, row_scales, matrix, groups))
        emit.call(pack, (tokens, count), (inputs, token_scales, source, groups, pairs.order))
        emit.call(replace(gemm, batch=count), (1, 1), (sums, matrices, inputs))
        emit.call(finish, (tokens, count), (output, sums, row_scales, token_scales, groups, pairs.order, *bias_tables))


def _threads(values: int) -> int:
    """For a row of so many. Each thread has several loads in flight."""
    return max(next_power_of_two(ceil_div(values, 32)), 32)


def _load(emit: RowEmitter, fused: Experts) -> float:
    """An expert's mean load. It goes by the next power of two of the rows, so that like steps share their kernels."""
    return next_power_of_two(emit.rows(fused.output)) * fused.ids.width / fused.weights[0].shape[0]
