"""Turns a program's fused ops into the launches for one bucket, and plans their activations in the arena.

A matmul of a few tokens is matmul.cu. For many it is matmul_wgmma.cu, or cuBLAS with the epilogue after it.
FP8 weights have kernels of their own for many tokens.
"""

from collections.abc import Sequence
from dataclasses import replace

from tenon.backends.cuda.fusion.program import FusedOp
from tenon.backends.cuda.fusion.row_ops import (
    IDENTITY,
    Embed,
    Experts,
    F32Matmul,
    FusedRowOps,
    Lora,
    Matmul,
    SelectOutputs,
    width_of,
)
from tenon.backends.cuda.lowering.bf16x3 import lower_bf16x3, takes_bf16x3
from tenon.backends.cuda.lowering.emitter import (
    MAX_SMALL_STEP_ROWS,
    ROW_THREADS,
    Argument,
    StatefulOp,
    TensorRef,
    norm_constants,
)
from tenon.backends.cuda.lowering.fp8_matmul import lower_cublas_fp8_matmul, lower_fp8_matmul
from tenon.backends.cuda.lowering.fp8_tiling import takes_cublas_fp8
from tenon.backends.cuda.lowering.gemv_registers import fits_registers, lower_gemv_registers
from tenon.backends.cuda.lowering.horizontal_fusion import fuse_horizontally
from tenon.backends.cuda.lowering.lora import lower_lora
from tenon.backends.cuda.lowering.moe import MoeLowering
from tenon.backends.cuda.lowering.resident import Resident
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.lowering.tiling import (
    LONG_INPUT_COLUMNS,
    for_packable,
    matmul_warps,
    tile_f32_matmul,
    tile_matmul,
    tile_wgmma,
    token_tile,
)
from tenon.backends.cuda.runtime.batch import Bucket
from tenon.backends.cuda.runtime.device import Gemm, Launch, Type, Work
from tenon.backends.cuda.runtime.kernel import Kernel, specialise, strictly, with_producers, with_resources
from tenon.backends.cuda.runtime.weight_layouts import TILE_ROWS, layout_of, padded, tiles_for
from tenon.backends.cuda.runtime.weights import stack_bytes, tile_bytes
from tenon.backends.passes import plan_buffers
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import Value
from tenon.util.maths import ceil_div, round_up

RESIDUAL_ADDS = IDENTITY + Formula("input", number=1), Formula("input", number=1) + IDENTITY


class Lowering(RowEmitter):
    """One pass of a model, lowered for one bucket."""

    def __init__(self, target: Target, resident: Resident, bucket: Bucket) -> None:
        tuning = target.tuning.for_card(target.card)
        target = replace(target, tuning=tuning.for_batch_invariance() if tuning.deterministic else tuning)
        super().__init__(target, resident, bucket)
        if target.tuning.deterministic:  # each kind of kernel would sum a norm in its own order
            self._wanted.clear()
        self._packed: dict[tuple[Value, ops.RmsNorm | None, Kernel], TensorRef] = {}
        result = target.program.result
        self._tensors[result] = TensorRef(None, resident.result(result), stride=padded(result.width))
        self._experts = MoeLowering(self)
        self._has_experts = any(isinstance(fused, Experts) for fused in target.program.fused_ops)
        for fused in target.program.fused_ops:
            if self.rows(fused.output):
                self._lower(fused)
        if self._fuses_launches():
            self._calls = fuse_horizontally(self._calls, target.card)
        self.arena_bytes = plan_buffers(
            [[x.buffer for x in arguments if isinstance(x, TensorRef) and x.buffer] for _, _, arguments in self._calls]
        )

    def _fuses_launches(self) -> bool:
        return self.bucket.rows <= self.target.tuning.fused_launch_rows and not self.bucket.has_long_chunks

    def launches(self, arena: int) -> list[Launch]:
        """The step's launches, for an arena at this address: one for each call, and then the sampler's."""

        def address(x: Argument) -> int:
            return x if isinstance(x, int) else x.offset + (arena + x.buffer.offset if x.buffer else 0)

        launches = [Launch(work, grid, [address(x) for x in arguments]) for work, grid, arguments in self._calls]
        if self.bucket.outputs and self.target.program.result.outputs_only:
            launches += self.resident.sampler.launches(self.bucket.outputs, self.section(self.sections.sampling_params))
        return launches

    def call(self, work: Work, grid: tuple[int, int], arguments: Sequence[Argument]) -> None:
        if self.target.tuning.deterministic:
            assert not isinstance(work, Gemm), "cuBLAS chooses the order of its sums by the number of tokens"
            work = strictly(work) if isinstance(work, Kernel) else work
        super().call(work, grid, arguments)

    def reads_source_itself(self, fused: Matmul | Experts) -> bool:
        if isinstance(fused, Experts) and self._seldom_share_experts(fused):
            return True
        return super().reads_source_itself(fused) or (type(fused) is Matmul and self._uses_wgmma(fused))

    def _seldom_share_experts(self, fused: Experts) -> bool:
        """Whether sorting a few tokens by expert would cost more than the reading that it saves."""
        rows, tuning = self.rows(fused.output), self.target.tuning
        is_sparse = rows * fused.ids.width <= tuning.fused_ungrouped_load * fused.weights[0].shape[0]
        return is_sparse and rows <= min(2 * tuning.ungrouped_tokens, tuning.fused_launch_rows)

    def _uses_mma(self, fused: Matmul) -> bool:
        tuning = self.target.tuning
        dense = layout_of(fused.weights[0].format).dense
        most = tuning.mma_dense_tokens if dense else tuning.mma_quantised_tokens
        return tuning.deterministic or self.rows(fused.output) <= most

    def _uses_cublas_fp8(self, fused: Matmul) -> bool:
        scaling = self.resident.scaling(fused.weights)
        return takes_cublas_fp8(self.target.card, self.target.tuning, scaling, self.rows(fused.output))

    def _uses_wgmma(self, fused: Matmul) -> bool:
        if self.takes_fp8(fused) or self._uses_cublas_fp8(fused):
            return False
        tuning = self.target.tuning
        dense = layout_of(fused.weights[0].format).dense
        few = tuning.mma_dense_tokens if dense else tuning.wgmma_after_quantised_tokens
        many = tuning.wgmma_dense_tokens if dense else tuning.wgmma_quantised_tokens
        return self.target.card.has_warpgroups and max(few, 1) < self.rows(fused.output) <= many

    def _lower(self, fused: FusedOp) -> None:
        match fused:
            case Embed():
                self._embed(fused)
            case SelectOutputs() if not self.bucket.mixed and fused.output not in self._tensors:  # every row is taken
                self._tensors[fused.output] = self.tensor(fused.source)
            case SelectOutputs():
                self.map(fused.output, IDENTITY, [self.tensor(fused.source)], gathered=self.bucket.mixed)
            case FusedRowOps():
                self.row_ops(fused.nodes, fused.outputs)
            case F32Matmul() if takes_bf16x3(self, fused):
                lower_bf16x3(self, fused)
            case F32Matmul() if self.reads_source_itself(fused):
                self._f32_matmul(fused)
            case F32Matmul():
                self._cublas_f32_matmul(fused)
            case Matmul() if self.takes_fp8(fused):
                lower_fp8_matmul(self, fused, self._spent_residual(fused))
            case Matmul() if self._uses_cublas_fp8(fused):
                lower_cublas_fp8_matmul(self, fused)
            case Matmul() if self._uses_wgmma(fused):
                self._wgmma_matmul(fused)
            case Matmul() if not self._has_experts and fits_registers(self, fused):  # too many to share a launch
                lower_gemv_registers(self, fused)
            case Matmul() if self._uses_mma(fused):
                self._mma_matmul(fused)
            case Matmul():
                self._cublas_matmul(fused)
            case Experts():
                self._experts.lower(fused)
            case Lora():
                lower_lora(self, fused)
            case StatefulOp():
                fused.lower(self)

    def _embed(self, fused: Embed) -> None:
        table = fused.table
        output = self.tensor(fused.output)
        headers = self.resident.unit_headers.get((table,), 0)
        ids = self.tensor(fused.ids) if fused.ids else None
        kernel = specialise(
            "embed",
            ROW_THREADS,
            **layout_of(table.format).constants(table.columns),
            half=self.half((table,)),
            output=output.type,
            stride=output.stride,
            rows=table.rows,
            packed=bool(headers),
            ids_stride=ids.stride if ids else 0,
        )
        tokens = ids or self.section(self.sections.tokens)
        arguments = output, self.resident.matrices[table,], tokens, self.resident.sampler.sampled_tokens, headers
        self.call(kernel, (self.rows(fused.output), 1), arguments)

    def _mma_matmul(self, fused: Matmul) -> None:
        target = self.target
        rows = self.rows(fused.output)
        output = self.tensor(fused.output)
        tokens = token_tile(rows)
        layout = layout_of(fused.weights[0].format)
        columns = fused.source.width
        part_tiles = tiles_for(fused.output.width)
        operands, operand_constants = self.operands(fused.operands, fused.output.width)
        headers = self.resident.unit_headers.get(fused.weights, 0)
        tuning = target.tuning
        if tuning.fused_launch_rows and self._has_experts and stack_bytes(fused.weights) < tuning.small_matrix_bytes:
            tuning = replace(tuning, single_warps=tuning.batch_warps)
        is_bf16 = layout.dense and self.half(fused.weights) == Type.BF16
        if is_bf16 and stack_bytes(fused.weights) >= tuning.least_packed_bytes:
            tuning = for_packable(target.card, tuning, fused.parts, part_tiles, tokens)
        tiling = tile_matmul(target.card, tuning, layout, columns, fused.parts, part_tiles, tokens, bool(headers))
        if target.tuning.deterministic and fused.norm and rows > 1:
            source = self._pack_activations(fused, tiling.warps, 0)
            norm = None
        else:
            source, norm = self.input_of(fused)
        kernel = specialise(
            "matmul",
            32 * tiling.warps,
            tiling.shared_bytes,
            fused.formula,
            **layout.constants(columns),
            **operand_constants,
            **norm_constants(norm),
            half=self.half(fused.weights),
            tokens=tokens,
            parts=fused.parts,
            part_tiles=part_tiles,
            input=source.type,
            input_stride=source.stride,
            output=output.type,
            stride=output.stride,
            row_tiles=tiling.row_tiles,
            stages=tiling.stages,
            stage_steps=tiling.stage_steps,
            in_flight=tiling.in_flight,
            held=tiling.held,
            max_row_blocks=tiling.max_row_blocks,
            gemv=tiling.gemv,
            blocks_at_once=tiling.blocks_at_once,
            packed=bool(headers),
        )
        registers = 64 if tiling.gemv and fused.source.width <= LONG_INPUT_COLUMNS else 128
        kernel = with_resources(kernel, tiling.unused_bytes, registers=registers)
        if tiling.producers:
            kernel = with_producers(kernel, tiling.producers)
        matrix = self.resident.matrices[fused.weights]
        arguments: list[Argument] = [output, matrix, source, self.norm(norm), rows, headers, *operands]
        self.call(kernel, (tiling.grid, ceil_div(rows, tokens)), arguments)

    def _wgmma_matmul(self, fused: Matmul) -> None:
        card = self.target.card
        tuning = self.target.tuning
        rows = self.rows(fused.output)
        layout = layout_of(fused.weights[0].format)
        columns = fused.source.width
        tiles = tiles_for(fused.output.width)
        tiling = tile_wgmma(card, tuning, layout, columns, fused.parts, tiles, rows)
        output = self.tensor(fused.output)
        source = self._pack_activations(fused, matmul_warps(card, tuning, layout, columns, rows), tiling.tokens)
        operands, operand_constants = self.operands(fused.operands, fused.output.width)
        kernel = specialise(
            "matmul_wgmma",
            32 * (tiling.warps + 4),
            tiling.shared_bytes,
            fused.formula,
            **layout.constants(columns),
            **operand_constants,
            half=self.half(fused.weights),
            tokens=tiling.tokens,
            parts=fused.parts,
            part_tiles=tiles,
            output=output.type,
            stride=output.stride,
            stages=tiling.stages,
            read_once=tiling.read_once,
            k_slices=tiling.k_slices,
            split_k=tiling.split_k,
        )
        slots = (
            tiles * ceil_div(rows, tiling.tokens) * tiling.k_slices if tiling.split_k else tiling.grid * tiling.warps
        )
        has_partials = tiling.split_k or fused.parts > 1
        partials = self.buffer(slots * fused.parts * tiling.tokens, TILE_ROWS, Type.F32) if has_partials else 0
        matrix = self.resident.matrices[fused.weights]
        arrivals = self.resident.arrivals
        self.call(kernel, (tiling.grid, 1), [output, matrix, source, partials, arrivals, rows, *operands])

    def _pack_activations(self, fused: Matmul, warps: int, tokens: int) -> TensorRef:
        """A matmul's input in 16 bits: for matmul_wgmma.cu's blocks of `tokens`, or in plain rows if that is 0.

        Its norm is summed as by a matmul of so many `warps`.
        """
        layout = layout_of(fused.weights[0].format)
        source = self.tensor(fused.source)
        rows = self.rows(fused.output)
        columns, half = fused.source.width, self.half(fused.weights)
        stride = layout.units(columns) * layout.unit_columns if tokens else padded(columns)
        # More blocks make a step of 64 sequences 2% faster with Q4_K weights, but 2% slower with bf16.
        split_row = bool(tokens) and not fused.norm and not layout.dense
        kernel = specialise(
            "pack_activations",
            32 * warps,
            **norm_constants(fused.norm),
            columns=columns,
            tokens=tokens,
            half=half,
            input=source.type,
            input_stride=source.stride,
            stride=stride,
            split_row=split_row,
        )
        if (key := (fused.source, fused.norm, kernel)) not in self._packed:
            self._packed[key] = self.buffer(round_up(rows, tokens) if tokens else rows, stride, half)
            blocks = ceil_div(stride, 8 * kernel.threads) if split_row else 1
            self.call(kernel, (rows, blocks), (self._packed[key], source, self.norm(fused.norm)))
        return self._packed[key]

    def _cublas_matmul(self, fused: Matmul) -> None:
        """A matmul on cuBLAS. A quantised matrix is dequantised for it first, a slab of rows at a time."""
        half = self.half(fused.weights)
        rows = self.rows(fused.output)
        source, _ = self.input_of(fused)
        first_weight = fused.weights[0]
        width = padded(fused.output.width)
        residual = self._spent_residual(fused)
        sums = residual or self._cublas_output(fused, half)
        layout = layout_of(first_weight.format)
        columns = fused.source.width
        units = layout.units(columns)
        tiles = fused.parts * width // TILE_ROWS
        stride = units * layout.unit_columns
        slabs = 1 if layout.dense else ceil_div(tiles * TILE_ROWS * stride * 2, self.target.tuning.dequantised_bytes)
        slab_tiles = ceil_div(tiles, 16 * slabs) * 16  # cuBLAS likes multiples of 256 rows
        for first in range(0, tiles, slab_tiles):
            count = min(slab_tiles, tiles - first)
            matrix: Argument = self.resident.matrices[fused.weights] + first * tile_bytes(first_weight)
            if not layout.dense:
                packed = matrix
                matrix = self.buffer(count * TILE_ROWS, stride, half)
                kernel = specialise("dequantize", ROW_THREADS, **layout.constants(columns), half=half)
                self.call(kernel, (ceil_div(units * 32, ROW_THREADS), count), (matrix, packed))
            gemm = Gemm(
                tokens=rows,
                rows=count * TILE_ROWS,
                columns=columns,
                half=half,
                output=sums.type,
                output_stride=sums.stride,
                matrix_stride=stride,
                input_stride=source.stride,
                adds=residual is not None,
            )
            self.call(gemm, (1, 1), (sums.from_column(first * TILE_ROWS), matrix, source))
        if residual:
            self.bind(fused.output, residual)
        self._epilogue(fused, sums)

    def _spent_residual(self, fused: Matmul) -> TensorRef | None:
        """The operand that a matmul is only added to, if no later op reads it. It can then be added to in place."""
        output, program = fused.output, self.target.program
        if fused.formula not in RESIDUAL_ADDS or fused.parts > 1 or output in self._tensors:
            return None
        tensor = self.tensor(fused.operands[0])
        if tensor != TensorRef(tensor.buffer, 0, Type.F32, output.width) or not tensor.buffer:
            return None
        later = program.fused_ops[program.fused_ops.index(fused) + 1 :]
        needed = (self._tensors.get(program.whole(value)[0]) for other in later for value in other.reads())
        is_whole = width_of(fused.operands[0]) == output.width and self._types.get(output, Type.F32) == Type.F32
        return tensor if is_whole and not any(x and x.buffer is tensor.buffer for x in needed) else None

    def _f32_matmul(self, fused: F32Matmul) -> None:
        source, norm = self.input_of(fused)
        output = self.tensor(fused.output)
        columns = fused.source.width
        count = self.rows(fused.output)
        tiling = tile_f32_matmul(self.target.card, self.target.tuning, columns, fused.output.width, count)
        threads, rows, tokens = tiling.threads, tiling.rows, tiling.tokens
        kernel = specialise(
            "matmul_f32",
            threads,
            **norm_constants(norm),
            columns=columns,
            matrix=Type.F32 if fused.small_table is fused.table else Type.BF16,
            matrix_stride=padded(columns),
            width=fused.output.width,
            rows=rows,
            tokens=tokens,
            input=source.type,
            input_stride=source.stride,
            output=output.type,
            stride=output.stride,
        )
        sums_bytes = 4 * tokens * (rows + 1) * threads // 32
        kernel = with_resources(kernel, static_bytes=sums_bytes, registers=tiling.registers)
        arguments = output, self.tensor(fused.small_table), source, self.norm(norm), count
        self.call(kernel, (ceil_div(fused.output.width, rows), ceil_div(count, tokens)), arguments)

    def _cublas_f32_matmul(self, fused: F32Matmul) -> None:
        source, _ = self.input_of(fused)
        sums = self._cublas_output(fused, Type.F32)
        table = fused.table[0]
        gemm = Gemm(
            tokens=self.rows(fused.output),
            rows=table.rows,
            columns=fused.source.width,
            half=Type.F32,
            output=Type.F32,
            output_stride=sums.stride,
            matrix_stride=table.columns,
            input_stride=source.stride,
        )
        self.call(gemm, (1, 1), (sums, self.tensor(fused.table), source))
        self._epilogue(fused, sums)

    def _cublas_output(self, fused: Matmul, type: Type) -> TensorRef:
        """Where cuBLAS puts the parts, side by side. It writes f32, or the `type` of what it multiplies."""
        output = self.tensor(fused.output)
        # What will be bf16 in a model of f16 matmuls may be too large for f16 already.
        written = output.type if output.type == type else Type.F32
        if fused.formula == IDENTITY and written == output.type:
            return output
        return self.buffer(self.rows(fused.output), fused.parts * padded(fused.output.width), written)

    def _leaves_bias_to_readers(self, fused: Matmul) -> bool:
        """Only in a large step, as the readers then need kernels of their own."""
        program, output = self.target.program, fused.output
        if self.rows(output) <= MAX_SMALL_STEP_ROWS or fused.formula not in RESIDUAL_ADDS or fused.parts > 1:
            return False
        [operand] = fused.operands
        is_bias = not isinstance(operand, Value) and width_of(operand) == output.width
        if not is_bias or program.whole(program.result)[0] is output:
            return False
        return all(
            isinstance(reader, StatefulOp) and reader.adds_bias(value)
            for reader in program.readers[output]
            for value in reader.reads()
            if program.whole(value)[0] is output
        )

    def _epilogue(self, fused: Matmul, sums: TensorRef) -> None:
        """Applies a matmul's formula to cuBLAS's `sums`, unless those are the output already."""
        if self._leaves_bias_to_readers(fused):
            self.bind(fused.output, replace(sums, bias=self.tensor(fused.operands[0]).offset))
        elif sums != self.tensor(fused.output):
            parts = [sums.from_column(part * padded(fused.output.width)) for part in range(fused.parts)]
            self.map(fused.output, fused.formula, parts, fused.operands)
