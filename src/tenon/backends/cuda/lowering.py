"""Turns a program's stages into the launches for one bucket, and places their activations in the arena.

One token's product normalises its own input. For more tokens a kernel does that first, and for many the product is
cuBLAS's, with the element-wise work after it.
"""

from tenon.backends.cuda import fusion
from tenon.backends.cuda.batch import Bucket
from tenon.backends.cuda.device import Gemm, Launch
from tenon.backends.cuda.emitter import ROW_THREADS, Argument, Emitter, Place, norm_constants, rope_constants
from tenon.backends.cuda.fusion import IDENTITY
from tenon.backends.cuda.kernel import Constant, specialise
from tenon.backends.cuda.layouts import TILE_ROWS, layout_of, padded, tiles_for
from tenon.backends.cuda.resident import Resident
from tenon.backends.cuda.stages import Stage
from tenon.backends.cuda.stateful import Stateful
from tenon.backends.cuda.target import Target
from tenon.backends.cuda.tiling import tile_product, token_tile
from tenon.backends.cuda.weights import tile_bytes
from tenon.backends.passes import plan_buffers
from tenon.core import ops
from tenon.core.formula import Formula
from tenon.core.graph import Value


class Lowering(Emitter):
    def __init__(self, target: Target, resident: Resident, bucket: Bucket) -> None:
        super().__init__(target, resident, bucket)
        stages = target.program.stages
        self._places[stages[-1].output] = Place(None, resident.sampler.logits, stride=padded(stages[-1].output.width))
        self._inputs: dict[tuple[Value, ops.RmsNorm | None], Place] = {}  # of products, in 16 bits
        for stage, self._following in zip(stages, [*stages[1:], None], strict=True):
            if self.rows(stage.output):
                self._lower(stage)
        self.arena_bytes = plan_buffers(
            [[x.buffer for x in arguments if isinstance(x, Place) and x.buffer] for _, _, arguments in self._calls]
        )

    def launches(self, arena: int) -> list[Launch]:
        def address(x: Argument) -> int:
            return x if isinstance(x, int) else x.offset + (arena + x.buffer.offset if x.buffer else 0)

        launches = [Launch(work, grid, [address(x) for x in arguments]) for work, grid, arguments in self._calls]
        if self.bucket.outputs:
            launches += self.resident.sampler.launches(self.bucket.outputs, self.section(self.sections.choices))
        return launches

    def _lower(self, stage: Stage) -> None:
        match stage:
            case fusion.Embed():
                self._embed(stage)
            case fusion.Gather() if not self.bucket.mixed and stage.output not in self._places:  # every row is taken
                self._places[stage.output] = self.place(stage.source)
            case fusion.Gather():
                self._map(stage.output, IDENTITY, [self.place(stage.source)], gathered=self.bucket.mixed)
            case fusion.Map():
                self._map(stage.output, stage.formula, [self.place(operand) for operand in stage.operands])
            case fusion.PerHead():
                self._per_head(stage)
            case fusion.Product():
                tuning, dense = self.target.tuning, layout_of(stage.weights[0].format).dense
                own = self.rows(stage.output) <= (tuning.own_dense_tokens if dense else tuning.own_quantised_tokens)
                (self._own_product if own else self._library_product)(stage)
            case Stateful():
                stage.lower(self)

    def _embed(self, stage: fusion.Embed) -> None:
        table, output = stage.table, self.place(stage.output)
        layout = layout_of(table.format).constants(table.columns)
        kernel = specialise(
            "embed", ROW_THREADS, **layout, half=self.target.half, output=output.type, stride=output.stride
        )
        tokens = self.section(self.sections.tokens)
        arguments = output, self.resident.matrices[table,], tokens, self.resident.sampler.chosen
        self.call(kernel, (self.bucket.rows, 1), arguments)

    def _map(self, value: Value, formula: Formula, operands: list[Place], gathered: bool = False) -> None:
        """Computes `value`, and in the same kernel its norm, if the next stage is a product that will need it."""
        following, norm = self._following, None
        if isinstance(following, fusion.Product) and following.source is value and self.rows(value) > 1:
            norm = following.norm
        self._row_kernel(value, formula, operands, self.place(value), norm, gathered)

    def _row_kernel(
        self,
        value: Value,
        formula: Formula,
        operands: list[Place],
        output: Place | None,
        norm: ops.RmsNorm | None,
        gathered: bool = False,
    ) -> None:
        rows, columns = self.rows(value), value.width if norm else 8 * ROW_THREADS
        if norm:
            self._inputs[value, norm] = self.buffer(rows, value.width, self.target.half)
        kernel = specialise(
            "rows", ROW_THREADS, 0, formula, **_operand_constants(operands), **norm_constants(norm),
            width=value.width, columns=columns, stride=padded(value.width), half=self.target.half,
            kept=output is not None, output=output.type if output else 0, gathered=gathered,
        )  # fmt: skip
        normed, taken = self._inputs[value, norm] if norm else 0, self.section(self.sections.taken)
        arguments = output or 0, normed, self.norm(norm), taken, *operands
        self.call(kernel, (rows, -(-value.width // columns)), arguments)

    def _per_head(self, stage: fusion.PerHead) -> None:
        op, source, output = stage.op, self.place(stage.source), self.place(stage.output)
        norm, rope = (op, None) if isinstance(op, ops.RmsNorm) else (None, op)
        dim = op.weight.columns if isinstance(op, ops.RmsNorm) else 2 * len(op.frequencies)
        kernel = specialise(
            "heads", ROW_THREADS, **norm_constants(norm), **rope_constants(rope), dim=dim,
            heads=stage.output.width // dim, input=source.type, input_stride=source.stride,
            output=output.type, stride=output.stride,
        )  # fmt: skip
        frequencies, positions = self.resident.frequencies.get(rope, 0), self.section(self.sections.positions)
        arguments = output, source, self.norm(norm), frequencies, positions
        self.call(kernel, (self.rows(stage.output), 1), arguments)

    def _product_input(self, stage: fusion.Product) -> Place:
        """The source, normalised and in 16 bits."""
        value, half = stage.source, self.target.half
        source = self.place(value)
        if not stage.norm and source.type == half:
            return source
        if (value, stage.norm) not in self._inputs:
            copy = None if stage.norm else self.buffer(self.rows(value), value.width, half)
            self._row_kernel(value, IDENTITY, [source], copy, stage.norm)
            if copy:
                self._inputs[value, None] = copy
        return self._inputs[value, stage.norm]

    def _own_product(self, stage: fusion.Product) -> None:
        target, rows, output = self.target, self.rows(stage.output), self.place(stage.output)
        tokens, layout, columns = token_tile(rows), layout_of(stage.weights[0].format), stage.source.width
        source, norm = (self.place(stage.source), stage.norm) if tokens == 1 else (self._product_input(stage), None)
        operands, part_tiles = [self.place(x) for x in stage.operands], tiles_for(stage.output.width)
        tiling = tile_product(target.card, target.tuning, layout, columns, stage.parts, part_tiles, tokens)
        kernel = specialise(
            "product", 32 * tiling.warps, tiling.shared_bytes, stage.formula,
            **layout.constants(columns), **_operand_constants(operands), **norm_constants(norm),
            half=target.half, tokens=tokens, parts=stage.parts, part_tiles=part_tiles,
            input=source.type, input_stride=source.stride, output=output.type, stride=output.stride,
            row_tiles=tiling.row_tiles, stages=tiling.stages, max_bands=tiling.max_bands,
        )  # fmt: skip
        matrix = self.resident.matrices[stage.weights]
        arguments: list[Argument] = [output, matrix, source, self.norm(norm), rows, *operands]
        self.call(kernel, (tiling.grid, -(-rows // tokens)), arguments)

    def _library_product(self, stage: fusion.Product) -> None:
        half, rows, output = self.target.half, self.rows(stage.output), self.place(stage.output)
        source, first_weight, width = self._product_input(stage), stage.weights[0], padded(stage.output.width)
        products = output if stage.formula == IDENTITY else self.buffer(rows, stage.parts * width, output.type)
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
        if products is not output:
            parts = [products.from_column(part * width) for part in range(stage.parts)]
            self._map(stage.output, stage.formula, parts + [self.place(x) for x in stage.operands])


def _operand_constants(operands: list[Place]) -> dict[str, Constant]:
    return {
        "operands": len(operands),
        "operand_types": tuple(x.type for x in operands),
        "operand_strides": tuple(x.stride for x in operands),
    }
