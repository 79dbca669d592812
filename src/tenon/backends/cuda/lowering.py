"""Turns a program's stages into the launches for one bucket, and places their activations in the arena.

A product for a few tokens is one of our kernels. For many it is cuBLAS's, with the element-wise work after it.
"""

from tenon.backends.cuda.batch import Bucket
from tenon.backends.cuda.device import Gemm, Launch, Type
from tenon.backends.cuda.emitter import ROW_THREADS, Argument, Place, Stateful, norm_constants
from tenon.backends.cuda.experts import ExpertLowering
from tenon.backends.cuda.kernel import specialise
from tenon.backends.cuda.layouts import TILE_ROWS, layout_of, padded, tiles_for
from tenon.backends.cuda.resident import Resident
from tenon.backends.cuda.row_stages import IDENTITY, Chain, Embed, ExactProduct, Experts, Product, TakeRows
from tenon.backends.cuda.rows import RowEmitter
from tenon.backends.cuda.stages import Stage
from tenon.backends.cuda.target import Target
from tenon.backends.cuda.tiling import tile_product, token_tile
from tenon.backends.cuda.weights import tile_bytes
from tenon.backends.passes import plan_buffers

EXACT_THREADS = 512


class Lowering(RowEmitter):
    def __init__(self, target: Target, resident: Resident, bucket: Bucket) -> None:
        super().__init__(target, resident, bucket)
        result = target.program.result
        self._places[result] = Place(None, resident.result(result), stride=padded(result.width))
        self._experts = ExpertLowering(self)
        for stage in target.program.stages:
            if self.rows(stage.output):
                self._lower(stage)
        self.arena_bytes = plan_buffers(
            [[x.buffer for x in arguments if isinstance(x, Place) and x.buffer] for _, _, arguments in self._calls]
        )

    def launches(self, arena: int) -> list[Launch]:
        def address(x: Argument) -> int:
            return x if isinstance(x, int) else x.offset + (arena + x.buffer.offset if x.buffer else 0)

        launches = [Launch(work, grid, [address(x) for x in arguments]) for work, grid, arguments in self._calls]
        if self.bucket.outputs and self.target.program.result.taken:
            launches += self.resident.sampler.launches(self.bucket.outputs, self.section(self.sections.choices))
        return launches

    def _lower(self, stage: Stage) -> None:
        match stage:
            case Embed():
                self._embed(stage)
            case TakeRows() if not self.bucket.mixed and stage.output not in self._places:  # every row is taken
                self._places[stage.output] = self.place(stage.source)
            case TakeRows():
                self.map(stage.output, IDENTITY, [self.place(stage.source)], gathered=self.bucket.mixed)
            case Chain():
                self.chain(stage.nodes, stage.outputs)
            case ExactProduct():
                (self._own_exact if self.reads_source_itself(stage) else self._library_exact)(stage)
            case Product():
                tuning, dense = self.target.tuning, layout_of(stage.weights[0].format).dense
                own = self.rows(stage.output) <= (tuning.own_dense_tokens if dense else tuning.own_quantised_tokens)
                (self._own_product if own else self._library_product)(stage)
            case Experts():
                self._experts.lower(stage)
            case Stateful():
                stage.lower(self)

    def _embed(self, stage: Embed) -> None:
        table, output, ids = stage.table, self.place(stage.output), self.place(stage.ids) if stage.ids else None
        kernel = specialise(
            "embed", ROW_THREADS, **layout_of(table.format).constants(table.columns), half=self.half((table,)),
            output=output.type, stride=output.stride, rows=table.rows, ids_stride=ids.stride if ids else 0,
        )  # fmt: skip
        tokens = ids or self.section(self.sections.tokens)
        arguments = output, self.resident.matrices[table,], tokens, self.resident.sampler.chosen
        self.call(kernel, (self.rows(stage.output), 1), arguments)

    def _own_product(self, stage: Product) -> None:
        target, rows, output = self.target, self.rows(stage.output), self.place(stage.output)
        tokens, layout, columns = token_tile(rows), layout_of(stage.weights[0].format), stage.source.width
        (source, norm), part_tiles = self.input_of(stage), tiles_for(stage.output.width)
        operands, operand_constants = self.operands(stage.operands, stage.output.width)
        tiling = tile_product(target.card, target.tuning, layout, columns, stage.parts, part_tiles, tokens)
        kernel = specialise(
            "product", 32 * tiling.warps, tiling.shared_bytes, stage.formula,
            **layout.constants(columns), **operand_constants, **norm_constants(norm),
            half=self.half(stage.weights), tokens=tokens, parts=stage.parts, part_tiles=part_tiles,
            input=source.type, input_stride=source.stride, output=output.type, stride=output.stride,
            row_tiles=tiling.row_tiles, stages=tiling.stages, max_bands=tiling.max_bands,
        )  # fmt: skip
        matrix = self.resident.matrices[stage.weights]
        arguments: list[Argument] = [output, matrix, source, self.norm(norm), rows, *operands]
        self.call(kernel, (tiling.grid, -(-rows // tokens)), arguments)

    def _library_product(self, stage: Product) -> None:
        half, rows, (source, _) = self.half(stage.weights), self.rows(stage.output), self.input_of(stage)
        first_weight, width, products = stage.weights[0], padded(stage.output.width), self._products(stage, half)
        layout, columns = layout_of(first_weight.format), stage.source.width
        units, tiles = layout.units(columns), stage.parts * width // TILE_ROWS
        stride = units * layout.unit_columns
        slabs = 1 if layout.dense else -(-tiles * TILE_ROWS * stride * 2 // self.target.tuning.unpacked_bytes)
        slab_tiles = -(-tiles // (16 * slabs)) * 16  # cuBLAS likes multiples of 256 rows
        for first in range(0, tiles, slab_tiles):
            count = min(slab_tiles, tiles - first)
            matrix: Argument = self.resident.matrices[stage.weights] + first * tile_bytes(first_weight)
            if not layout.dense:
                packed, matrix = matrix, self.buffer(count * TILE_ROWS, stride, half)
                kernel = specialise("unpack", ROW_THREADS, **layout.constants(columns), half=half)
                self.call(kernel, (-(-units * 32 // ROW_THREADS), count), (matrix, packed))
            gemm = Gemm(rows, count * TILE_ROWS, columns, half, products.type, products.stride, stride, source.stride)
            self.call(gemm, (1, 1), (products.from_column(first * TILE_ROWS), matrix, source))
        self._finish(stage, products)

    def _own_exact(self, stage: ExactProduct) -> None:
        (source, norm), output, columns = self.input_of(stage), self.place(stage.output), stage.source.width
        kernel = specialise(
            "exact", min(max(1 << (columns // 16).bit_length(), 32), EXACT_THREADS),
            **norm_constants(norm), columns=columns, matrix_stride=padded(columns),
            input=source.type, input_stride=source.stride, output=output.type, stride=output.stride,
        )  # fmt: skip
        arguments = output, self.place(stage.table), source, self.norm(norm)
        self.call(kernel, (stage.output.width, self.rows(stage.output)), arguments)

    def _library_exact(self, stage: ExactProduct) -> None:
        (source, _), products, table = self.input_of(stage), self._products(stage, Type.F32), stage.table[0]
        gemm = Gemm(
            self.rows(stage.output), table.rows, stage.source.width, Type.F32, Type.F32,
            products.stride, table.columns, source.stride,
        )  # fmt: skip
        self.call(gemm, (1, 1), (products, self.place(stage.table), source))
        self._finish(stage, products)

    def _products(self, stage: Product, type: Type) -> Place:
        """Where cuBLAS puts the parts, side by side. It writes f32, or the `type` of what it multiplies."""
        output = self.place(stage.output)
        # What will be bf16 in a model of f16 products may be too large for f16 already.
        written = output.type if output.type == type else Type.F32
        if stage.formula == IDENTITY and written == output.type:
            return output
        return self.buffer(self.rows(stage.output), stage.parts * padded(stage.output.width), written)

    def _finish(self, stage: Product, products: Place) -> None:
        if products != self.place(stage.output):
            parts = [products.from_column(part * padded(stage.output.width)) for part in range(stage.parts)]
            self.map(stage.output, stage.formula, parts, stage.operands)
