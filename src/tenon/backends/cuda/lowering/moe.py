"""Lowers mixtures of experts (MoE). One token is a GEMV through its experts; more are sorted for a grouped GEMM."""

from collections.abc import Callable
from dataclasses import replace

from tenon.backends.cuda.fusion.row_ops import IDENTITY, Experts, WeightedSum
from tenon.backends.cuda.lowering.emitter import ROW_THREADS, Argument, TensorRef, norm_constants
from tenon.backends.cuda.lowering.fp8_tiling import GROUP_SIZES, tile_fp8_experts
from tenon.backends.cuda.lowering.moe_cublas import Sorted, group_tokens, lower_cublas_experts, takes_cublas
from tenon.backends.cuda.lowering.moe_tiling import tile_experts, tile_groups, tile_moe_wgmma, wgmma_pays
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.kernel import Constant, function, specialise, with_resources
from tenon.backends.cuda.runtime.weight_layouts import layout_of, tiles_for
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import Node, Value
from tenon.formats.quant import fp8
from tenon.util.maths import ceil_div, round_up

SORT_THREADS, SORT_BLOCK_PAIRS, MAX_SORT_BLOCKS = 512, 2048, 32
MOST_RECOUNTING_BLOCKS = 4  # of a sort, that each count all its pairs: for more, a launch of moe_count.cu pays
PACKED_COLUMNS = 64  # a packed row has a multiple of these
# Slots wait for their weighted sum in 16 bits, divided by this. An output can be too large for f16 though no input is.
SLOT_SCALE = 32


class MoeLowering:
    def __init__(self, emit: RowEmitter) -> None:
        self._emit = emit
        # Gate, up and down share one sort.
        self._sorted: dict[tuple[Value, int, tuple[int, ...]], Sorted] = {}
        self._counted: dict[tuple[Value, int], TensorRef] = {}
        # Inputs in packed rows: by their value, norm, type and columns.
        self._packed: dict[tuple[Value, ops.RmsNorm | None, Type, int], TensorRef] = {}

    def lower(self, fused: Experts) -> None:
        emit = self._emit
        if emit.reads_source_itself(fused):
            return self._gemv(fused, fused.weighted_sum)
        if emit.takes_fp8(fused):
            return self._summed(fused, self._fp8_gemm) if fused.weighted_sum else self._fp8(fused)
        if takes_cublas(emit, fused):
            if fused.weighted_sum:
                return self._summed(fused, self._cublas_gemm)
            return self._cublas_gemm(fused, fused.formula, emit.tensor(fused.slots))
        if self._uses_wgmma(fused):
            return self._summed(fused, self._wgmma_gemm) if fused.weighted_sum else self._wgmma(fused)
        if emit.rows(fused.output) == 1 and emit.target.tuning.deterministic:
            self._gemv(fused, None)
        else:
            self._grouped_gemm(fused)
        if fused.weighted_sum:
            emit.row_ops(fused.weighted_sum.nodes, [fused.output])

    def _gemv(self, fused: Experts, weighted_sum: WeightedSum | None) -> None:
        emit, (_, width, columns) = self._emit, fused.weights[0].shape
        source, norm = emit.input_of(fused)
        ids = emit.tensor(fused.ids)
        output = emit.tensor(fused.output if weighted_sum else fused.slots)
        routing_weights = emit.tensor(weighted_sum.routing_weights) if weighted_sum else TensorRef(None, 0)
        operands, operand_constants = emit.operands(weighted_sum.operands if weighted_sum else [], width)
        card = emit.target.card
        tiling = tile_experts(
            replace(card, processors=max(card.processors // emit.rows(fused.output), 1)),
            emit.target.tuning,
            layout_of(fused.weights[0].format),
            columns=columns,
            parts=len(fused.weights),
            tiles=tiles_for(width),
            top_k=fused.ids.width,
            weighted_sum=weighted_sum is not None,
            own_inputs=fused.source.width > columns,
        )
        kernel = specialise(
            "moe_gemv",
            32 * tiling.warps,
            tiling.shared_bytes,
            fused.formula,
            function("finish", weighted_sum.formula if weighted_sum else IDENTITY),
            **self._constants(fused, source, output),
            **operand_constants,
            **norm_constants(norm),
            input=source.type,
            ids_stride=ids.stride,
            weighted_sum=weighted_sum is not None,
            routing_stride=routing_weights.stride,
            stages=tiling.stages,
            max_tiles=tiling.max_tiles,
            invariant=emit.target.tuning.deterministic,
        )
        matrix = emit.resident.matrices[fused.weights]
        kernel = with_resources(kernel, tiling.unused_bytes)
        arguments = output, matrix, source, emit.norm(norm), ids, routing_weights, *self._bias_tables(fused), *operands
        emit.call(kernel, (tiling.grid, emit.rows(fused.output)), arguments)

    def _grouped_gemm(self, fused: Experts) -> None:
        emit, (experts, width, _) = self._emit, fused.weights[0].shape
        source, _ = emit.input_of(fused)
        output = emit.tensor(fused.slots)
        tiling = tile_groups(
            emit.target.card,
            emit.target.tuning,
            layout_of(fused.weights[0].format),
            parts=len(fused.weights),
            tiles=tiles_for(width),
            load=emit.rows(fused.ids) * fused.ids.width / experts,
        )
        groups, order, most_groups = self._sort(fused.ids, experts, (tiling.tokens,))
        kernel = specialise(
            "moe_grouped_gemm",
            32 * tiling.warps,
            tiling.shared_bytes,
            fused.formula,
            **self._constants(fused, source, output),
            tokens=tiling.tokens,
            row_tiles=tiling.row_tiles,
            stages=tiling.stages,
            read_once=tiling.read_once,
            blocks_at_once=tiling.blocks_at_once,
        )
        arguments = output, emit.resident.matrices[fused.weights], source, groups, order, *self._bias_tables(fused)
        emit.call(with_resources(kernel, registers=255), (tiling.row_blocks, most_groups), arguments)

    def _uses_wgmma(self, fused: Experts) -> bool:
        """Whether a layer's experts go to moe_wgmma.cu. Gate, up and down agree, so that they need no third kernel."""
        emit, target = self._emit, self._emit.target
        has_other_kernel = emit.reads_source_itself(fused) or emit.takes_fp8(fused) or takes_cublas(emit, fused)
        if not target.card.has_warpgroups or has_other_kernel:
            return False
        return all(
            wgmma_pays(target.card, target.tuning, x.weights, x.ids.width, emit.rows(x.ids))
            for x in target.program.readers[target.program.whole(fused.ids)[0]]
            if isinstance(x, Experts) and x.ids is fused.ids
        )

    def _wgmma(self, fused: Experts) -> None:
        output = self._emit.tensor(fused.slots)
        self._wgmma_gemm(fused, fused.formula, output, self._packs(fused))

    def _fp8(self, fused: Experts) -> None:
        emit, has_whole_lines = self._emit, fused.weights[0].shape[1] % fp8.BLOCK == 0
        output = emit.output_for_readers(fused.slots) if has_whole_lines else emit.tensor(fused.slots)
        self._fp8_gemm(fused, fused.formula, output, self._packs(fused))

    def _summed(self, fused: Experts, gemm: Callable[[Experts, Formula, TensorRef], None]) -> None:
        """Emits a grouped GEMM of many tokens, with the weighted sum after it."""
        emit, slots = self._emit, fused.slots
        assert fused.weighted_sum
        if emit.target.tuning.deterministic:  # smaller steps do not round their slots
            gemm(fused, fused.formula, emit.tensor(slots))
            emit.row_ops(fused.weighted_sum.nodes, [fused.output])
        else:
            scaled = replace(slots)
            emit.bind(scaled, emit.buffer(emit.rows(slots), slots.width, emit.half(fused.weights)))
            gemm(fused, fused.formula * (1 / SLOT_SCALE), emit.tensor(scaled))
            unscale = Node(ops.Rowwise(IDENTITY * SLOT_SCALE, ()), (scaled,), slots)
            emit.finish_with_row_ops(fused, [unscale, *fused.weighted_sum.nodes])

    def _wgmma_gemm(self, fused: Experts, formula: Formula, output: TensorRef, packed_output: bool = False) -> None:
        emit, experts = self._emit, fused.weights[0].shape[0]
        tiling = tile_moe_wgmma(emit.target.card, fused.weights, fused.ids.width, emit.rows(fused.ids))
        source = self._packed_input(fused)
        groups, order, most_groups = self._sort(fused.ids, experts, tiling.group_sizes)
        kernel = specialise(
            "moe_wgmma",
            32 * tiling.warps,
            tiling.shared_bytes,
            formula,
            **self._constants(fused, source, output),
            tokens=tiling.group_sizes[-1],
            group_sizes=tiling.group_sizes,
            stages=tiling.stages,
            packed_output=packed_output,
            small_scales=fused.weights in emit.resident.small_scales and emit.half(fused.weights) == Type.F16,
        )
        matrix = emit.resident.matrices[fused.weights]
        arguments = output, matrix, source, groups, order, most_groups, *self._bias_tables(fused)
        emit.call(kernel, (min(tiling.row_blocks * most_groups, emit.target.card.processors), 1), arguments)

    def _fp8_gemm(self, fused: Experts, formula: Formula, output: TensorRef, packed_output: bool = False) -> None:
        emit, (experts, width, _) = self._emit, fused.weights[0].shape
        tiling = tile_fp8_experts(emit.target.card, emit.target.tuning)
        source, _ = emit.input_of(fused)
        groups, order, most_groups = self._sort(fused.ids, experts, GROUP_SIZES)
        kernel = specialise(
            "moe_fp8_wgmma" if tiling.wgmma else "moe_fp8_mma",
            tiling.threads,
            tiling.shared_bytes,
            formula,
            **self._constants(fused, source, output),
            **tiling.constants(),
            scaling=emit.resident.scaling(fused.weights),
            packed_output=packed_output,
        )
        row_blocks = tiling.row_blocks(len(fused.weights), width)
        grid = (
            (min(row_blocks * most_groups, emit.target.card.processors), 1)
            if tiling.wgmma
            else (row_blocks, most_groups)
        )
        matrices = *output.with_scales(), emit.resident.matrices[fused.weights], *source.with_scales()
        emit.call(kernel, grid, (*matrices, groups, order, most_groups, *self._bias_tables(fused)))

    def _cublas_gemm(self, fused: Experts, formula: Formula, output: TensorRef) -> None:
        source, _ = self._emit.input_of(fused)
        pairs = self._sort(fused.ids, fused.weights[0].shape[0], (group_tokens(self._emit, fused),))
        constants = self._constants(fused, source, output)
        lower_cublas_experts(self._emit, fused, formula, source, output, pairs, constants, self._bias_tables(fused))

    def _packs(self, fused: Experts) -> bool:
        """Whether slots are to be written packed, as only moe_wgmma.cu reads them, each as a row. It notes if so."""
        emit, slots, width = self._emit, fused.slots, fused.weights[0].shape[1]
        readers = emit.target.program.readers[slots]
        packs = (
            width % PACKED_COLUMNS == 0
            and emit.tensor(slots).type != Type.F32  # so each reader rounds them to its own type, with no norm
            and all(
                isinstance(x, Experts) and x.source is slots and x.weights[0].columns == width and self._uses_wgmma(x)
                for x in readers
            )
        )
        if packs:
            self._packed[slots, None, emit.tensor(slots).type, width] = emit.tensor(slots)
        return packs

    def _packed_input(self, fused: Experts) -> TensorRef:
        """The input in the packed rows that kernels/moe_pack.cu explains."""
        emit, columns, half = self._emit, fused.weights[0].columns, self._emit.half(fused.weights)
        if (key := (fused.source, fused.norm, half, columns)) not in self._packed:
            source, _ = emit.input_of(fused)
            rows = emit.rows(fused.source) * fused.source.width // columns
            packed = self._packed[key] = emit.buffer(rows, round_up(columns, PACKED_COLUMNS), half)
            kernel = specialise("moe_pack", ROW_THREADS, 0, IDENTITY, **self._constants(fused, source, packed))
            emit.call(kernel, (ceil_div(rows * packed.stride, 8 * ROW_THREADS), 1), (packed, source, rows))
        return self._packed[key]

    def _sort(self, ids: Value, experts: int, sizes: tuple[int, ...]) -> Sorted:
        """Sorts (token, slot) pairs by expert, into groups for a kernel of these `sizes`."""
        if (key := (ids, experts, sizes)) not in self._sorted:
            emit, tensor = self._emit, self._emit.tensor(ids)
            pairs = emit.rows(ids) * ids.width
            touched = min(experts + 1, pairs)  # the absent ones are sorted as one more
            most_groups = touched + (pairs - touched) // sizes[-1]
            groups = emit.buffer(1, 4 * most_groups, Type.F32)
            order = emit.buffer(1, pairs, Type.F32)
            kernel = specialise(
                "moe_sort",
                SORT_THREADS,
                experts=experts,
                top_k=ids.width,
                ids_stride=tensor.stride,
                tokens=sizes[-1],
                group_sizes=sizes,
            )
            kernel = with_resources(kernel, static_bytes=8 * experts)
            blocks = min(ceil_div(pairs, SORT_BLOCK_PAIRS), MAX_SORT_BLOCKS)
            counts = self._slice_counts(ids, experts, blocks) if blocks > MOST_RECOUNTING_BLOCKS else 0
            emit.call(kernel, (blocks, 1), (groups, order, tensor, emit.real_rows(ids), most_groups, counts))
            self._sorted[key] = Sorted(groups, order, most_groups)
        return self._sorted[key]

    def _slice_counts(self, ids: Value, experts: int, slices: int) -> TensorRef:
        if (key := (ids, experts)) not in self._counted:
            emit, tensor = self._emit, self._emit.tensor(ids)
            counts = self._counted[key] = emit.buffer(1, slices * (experts + 1), Type.F32)
            kernel = specialise("moe_count", SORT_THREADS, experts=experts, top_k=ids.width, ids_stride=tensor.stride)
            emit.call(kernel, (slices, 1), (counts, tensor, emit.real_rows(ids)))
        return self._counted[key]

    def _constants(self, fused: Experts, source: TensorRef, output: TensorRef) -> dict[str, Constant]:
        """The constants of kernels/moe.cuh, with the strides of the input and the output."""
        experts, width, columns = fused.weights[0].shape
        return {
            **layout_of(fused.weights[0].format).constants(columns),
            "half": self._emit.half(fused.weights),
            "experts": experts,
            "top_k": fused.ids.width,
            "width": width,
            "parts": len(fused.weights),
            "bias_tables": len(fused.bias_tables),
            "own_inputs": fused.source.width > columns,
            "input_stride": source.stride,
            "output": output.type,
            "stride": output.stride,
        }

    def _bias_tables(self, fused: Experts) -> list[Argument]:
        return [self._emit.tensor((table,)) for table in fused.bias_tables] or [0]
