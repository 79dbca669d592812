"""Turns a program's stages into the launches for one bucket, and places their activations in the arena.

One token's product normalises its own input. For more tokens a kernel does that first, and for many the product is
cuBLAS's, with the element-wise work after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenon.backends.cuda import fusion
from tenon.backends.cuda.batch import Bucket, Geometry, sections_of
from tenon.backends.cuda.device import Card, Gemm, Launch, Type
from tenon.backends.cuda.fusion import IDENTITY, Operand, Program
from tenon.backends.cuda.kernel import Constant, Kernel, specialise
from tenon.backends.cuda.layouts import TILE_ROWS, layout_of, padded, tiles_for
from tenon.backends.cuda.resident import Resident, head_page_bytes
from tenon.backends.cuda.tiling import Tuning, pages_that_fit, tile_product, token_tile
from tenon.backends.cuda.weights import tile_bytes
from tenon.backends.passes import Buffer, plan_buffers
from tenon.core import ops
from tenon.core.formula import Formula
from tenon.core.graph import Value

ALIGNMENT = 256
ROW_THREADS = 256


@dataclass(frozen=True)
class Target:
    """What lowering needs to know besides the bucket."""

    program: Program
    card: Card
    tuning: Tuning
    geometry: Geometry
    half: Type
    fp8_cache: bool


@dataclass(frozen=True)
class Place:
    """Where a matrix of activations lies: in a buffer of the arena, or else at a fixed address."""

    buffer: Buffer | None
    offset: int
    type: Type = Type.F32
    stride: int = 0  # in values; 0 for a vector that all rows share

    def from_column(self, column: int) -> "Place":
        return replace(self, offset=self.offset + column * self.type.size)


Argument = int | Place


class Lowering:
    def __init__(self, target: Target, resident: Resident, bucket: Bucket) -> None:
        self._target, self._resident, self._bucket = target, resident, bucket
        self._sections = sections_of(bucket, target.geometry)
        self._calls: list[tuple[Kernel | Gemm, tuple[int, int], Sequence[Argument]]] = []
        stages = target.program.stages
        self._places = {stages[-1].output: Place(None, resident.sampler.logits, stride=padded(stages[-1].output.width))}
        self._inputs: dict[tuple[Value, ops.RmsNorm | None], Place] = {}  # of products, in 16 bits
        self._halves = _half_values(target.program)
        for stage, self._following in zip(stages, [*stages[1:], None], strict=True):
            if self._rows(stage.output):
                self._lower(stage)
        self.arena_bytes = plan_buffers(
            [[x.buffer for x in arguments if isinstance(x, Place) and x.buffer] for _, _, arguments in self._calls]
        )

    def launches(self, arena: int) -> list[Launch]:
        def address(x: Argument) -> int:
            return x if isinstance(x, int) else x.offset + (arena + x.buffer.offset if x.buffer else 0)

        launches = [Launch(work, grid, [address(x) for x in arguments]) for work, grid, arguments in self._calls]
        if self._bucket.outputs:
            launches += self._resident.sampler.launches(self._bucket.outputs, self._section(self._sections.choices))
        return launches

    def _lower(self, stage: fusion.Stage) -> None:
        match stage:
            case fusion.Embed():
                self._embed(stage)
            case fusion.Gather() if not self._bucket.mixed and stage.output not in self._places:  # every row is taken
                self._places[stage.output] = self._place(stage.source)
            case fusion.Gather():
                self._map(stage.output, IDENTITY, [self._place(stage.source)], gathered=self._bucket.mixed)
            case fusion.Map():
                self._map(stage.output, stage.formula, [self._place(operand) for operand in stage.operands])
            case fusion.PerHead():
                self._per_head(stage)
            case fusion.Product():
                tuning, dense = self._target.tuning, layout_of(stage.weights[0].format).dense
                own = self._rows(stage.output) <= (tuning.own_dense_tokens if dense else tuning.own_quantised_tokens)
                (self._own_product if own else self._library_product)(stage)
            case fusion.Attention():
                self._attention(stage)

    def _rows(self, value: Value) -> int:
        return self._bucket.outputs if value.taken else self._bucket.rows

    def _section(self, word: int) -> int:
        return self._resident.step + 4 * word

    def _buffer(self, rows: int, width: int, type: Type) -> Place:
        return Place(Buffer(-(-rows * padded(width) * type.size // ALIGNMENT) * ALIGNMENT), 0, type, padded(width))

    def _place(self, operand: Operand) -> Place:
        if not isinstance(operand, Value):
            return Place(None, self._resident.vectors[operand])
        if operand in self._target.program.views:
            whole, column = self._target.program.views[operand]
            return self._place(whole).from_column(column)
        if operand not in self._places:
            type = self._target.half if operand in self._halves else Type.F32
            self._places[operand] = self._buffer(self._rows(operand), operand.width, type)
        return self._places[operand]

    def _norm(self, norm: ops.RmsNorm | None) -> int:
        return self._resident.vectors[norm.weight,] if norm else 0

    def _embed(self, stage: fusion.Embed) -> None:
        table, output = stage.table, self._place(stage.output)
        layout = layout_of(table.format).constants(table.columns)
        kernel = specialise(
            "embed", ROW_THREADS, **layout, half=self._target.half, output=output.type, stride=output.stride
        )
        tokens = self._section(self._sections.tokens)
        arguments = output, self._resident.matrices[table,], tokens, self._resident.sampler.chosen
        self._calls.append((kernel, (self._bucket.rows, 1), arguments))

    def _map(self, value: Value, formula: Formula, operands: list[Place], gathered: bool = False) -> None:
        """Computes `value`, and in the same kernel its norm, if the next stage is a product that will need it."""
        following, norm = self._following, None
        if isinstance(following, fusion.Product) and following.source is value and self._rows(value) > 1:
            norm = following.norm
        self._row_kernel(value, formula, operands, self._place(value), norm, gathered)

    def _row_kernel(
        self,
        value: Value,
        formula: Formula,
        operands: list[Place],
        output: Place | None,
        norm: ops.RmsNorm | None,
        gathered: bool = False,
    ) -> None:
        rows, columns = self._rows(value), value.width if norm else 8 * ROW_THREADS
        if norm:
            self._inputs[value, norm] = self._buffer(rows, value.width, self._target.half)
        kernel = specialise(
            "rows", ROW_THREADS, 0, formula, **_operand_constants(operands), **_norm_constants(norm),
            width=value.width, columns=columns, stride=padded(value.width), half=self._target.half,
            kept=output is not None, output=output.type if output else 0, gathered=gathered,
        )  # fmt: skip
        normed, taken = self._inputs[value, norm] if norm else 0, self._section(self._sections.taken)
        arguments = output or 0, normed, self._norm(norm), taken, *operands
        self._calls.append((kernel, (rows, -(-value.width // columns)), arguments))

    def _per_head(self, stage: fusion.PerHead) -> None:
        op, source, output = stage.op, self._place(stage.source), self._place(stage.output)
        norm, rope = (op, None) if isinstance(op, ops.RmsNorm) else (None, op)
        dim = op.weight.columns if isinstance(op, ops.RmsNorm) else 2 * len(op.frequencies)
        kernel = specialise(
            "heads", ROW_THREADS, **_norm_constants(norm), **_rope_constants(rope), dim=dim,
            heads=stage.output.width // dim, input=source.type, input_stride=source.stride,
            output=output.type, stride=output.stride,
        )  # fmt: skip
        frequencies, positions = self._resident.frequencies.get(rope, 0), self._section(self._sections.positions)
        arguments = output, source, self._norm(norm), frequencies, positions
        self._calls.append((kernel, (self._rows(stage.output), 1), arguments))

    def _product_input(self, stage: fusion.Product) -> Place:
        """The source, normalised and in 16 bits."""
        value, half = stage.source, self._target.half
        source = self._place(value)
        if not stage.norm and source.type == half:
            return source
        if (value, stage.norm) not in self._inputs:
            copy = None if stage.norm else self._buffer(self._rows(value), value.width, half)
            self._row_kernel(value, IDENTITY, [source], copy, stage.norm)
            if copy:
                self._inputs[value, None] = copy
        return self._inputs[value, stage.norm]

    def _own_product(self, stage: fusion.Product) -> None:
        target, rows, output = self._target, self._rows(stage.output), self._place(stage.output)
        tokens, layout, columns = token_tile(rows), layout_of(stage.weights[0].format), stage.source.width
        source, norm = (self._place(stage.source), stage.norm) if tokens == 1 else (self._product_input(stage), None)
        operands, part_tiles = [self._place(x) for x in stage.operands], tiles_for(stage.output.width)
        tiling = tile_product(target.card, target.tuning, layout, columns, stage.parts, part_tiles, tokens)
        kernel = specialise(
            "product", 32 * tiling.warps, tiling.shared_bytes, stage.formula,
            **layout.constants(columns), **_operand_constants(operands), **_norm_constants(norm),
            half=target.half, tokens=tokens, parts=stage.parts, part_tiles=part_tiles,
            input=source.type, input_stride=source.stride, output=output.type, stride=output.stride,
            row_tiles=tiling.row_tiles, stages=tiling.stages, max_bands=tiling.max_bands,
        )  # fmt: skip
        matrix = self._resident.matrices[stage.weights]
        arguments: list[Argument] = [output, matrix, source, self._norm(norm), rows, *operands]
        self._calls.append((kernel, (tiling.grid, -(-rows // tokens)), arguments))

    def _library_product(self, stage: fusion.Product) -> None:
        half, rows, output = self._target.half, self._rows(stage.output), self._place(stage.output)
        source, first_weight, width = self._product_input(stage), stage.weights[0], padded(stage.output.width)
        products = output if stage.formula == IDENTITY else self._buffer(rows, stage.parts * width, output.type)
        layout, columns = layout_of(first_weight.format), stage.source.width
        units, tiles = layout.units(columns), stage.parts * width // TILE_ROWS
        stride = units * layout.unit_columns
        slabs = 1 if layout.dense else -(-tiles * TILE_ROWS * stride * 2 // self._target.tuning.unpacked_bytes)
        slab_tiles = -(-tiles // (16 * slabs)) * 16  # cuBLAS likes multiples of 256 rows
        for first in range(0, tiles, slab_tiles):
            count = min(slab_tiles, tiles - first)
            matrix: Argument = self._resident.matrices[stage.weights] + first * tile_bytes(first_weight)
            if not layout.dense:
                packed, matrix = matrix, self._buffer(count * TILE_ROWS, stride, half)
                kernel = specialise("unpack", ROW_THREADS, **layout.constants(columns), half=half)
                self._calls.append((kernel, (-(-units * 32 // ROW_THREADS), count), (matrix, packed)))
            gemm = Gemm(rows, count * TILE_ROWS, columns, half, products.type, products.stride, stride, source.stride)
            self._calls.append((gemm, (1, 1), (products.from_column(first * TILE_ROWS), matrix, source)))
        if products is not output:
            parts = [products.from_column(part * width) for part in range(stage.parts)]
            self._map(stage.output, stage.formula, parts + [self._place(x) for x in stage.operands])

    def _attention(self, stage: fusion.Attention) -> None:
        target, resident, bucket, at = self._target, self._resident, self._bucket, self._sections
        cache, output, sources = stage.op.cache, self._place(stage.output), [self._place(x) for x in stage.sources]
        heads = stage.output.width // cache.dim
        constants: dict[str, Constant] = {
            **_rope_constants(stage.rope),
            "dim": cache.dim, "heads": heads, "kv_heads": cache.heads, "window": cache.window or 0,
            "scale": float(stage.op.scale), "fp8": target.fp8_cache, "output": output.type, "stride": output.stride,
            "inputs": tuple(x.type for x in sources), "input_strides": tuple(x.stride for x in sources),
            "normed": tuple(norm is not None for norm in stage.norms),
            "eps": tuple(float(norm.eps if norm else 0) for norm in stage.norms),
        }  # fmt: skip
        projections: list[Argument] = [*sources, *map(self._norm, stage.norms), resident.frequencies.get(stage.rope, 0)]
        pages, tables = resident.caches.get(cache, 0), self._section(at.tables)
        page_bytes, head_blocks = head_page_bytes(cache, target.fp8_cache), cache.heads * -(-heads // cache.heads // 8)
        tuning, fitting = target.tuning, pages_that_fit(target.card, page_bytes)
        stages = min(tuning.tile_stages, fitting)
        warps = min(tuning.few_token_warps if bucket.rows <= 8 else tuning.token_warps, fitting)
        arguments: Sequence[Argument]
        if bucket.mixed:
            queries = self._buffer(bucket.rows, heads * -(-cache.dim // 32) * 32, Type.F16)
            arguments = queries, pages, self._section(at.positions), self._section(at.pages), *projections
            self._calls.append((specialise("store", ROW_THREADS, **constants), (bucket.rows, 1), arguments))
            kernel = specialise("attend_tile", 32 * tuning.tile_warps, stages * page_bytes, **constants, stages=stages)
            arguments = output, queries, pages, self._section(at.tiles), tables
            self._calls.append((kernel, (cache.heads, at.tile_count), arguments))
        kernel = specialise("attend_token", 32 * warps, warps * page_bytes, **constants, stored=bucket.mixed)
        partials = self._buffer(at.split_count, heads * (cache.dim + 2), Type.F32)
        arguments = output, pages, self._section(at.splits), tables, partials, resident.arrivals, *projections
        self._calls.append((kernel, (head_blocks, at.split_count), arguments))


def _half_values(program: Program) -> set[Value]:
    """The values that are rounded to 16 bits by whatever reads them, and so may as well be stored like that."""
    rounded: set[Value] = set()
    exact: set[Operand] = set()

    def whole(value: Value) -> Value:
        return program.views[value][0] if value in program.views else value

    for stage in reversed(program.stages):
        match stage:
            case fusion.Product():
                (exact if stage.norm else rounded).add(whole(stage.source))
                exact.update(whole(x) for x in stage.operands if isinstance(x, Value))
            case fusion.Attention():
                rounded.update(map(whole, stage.sources))
            case fusion.Gather():
                (exact if stage.output in exact else rounded).add(whole(stage.source))
            case fusion.PerHead():
                exact.add(whole(stage.source))
            case fusion.Map():
                exact.update(whole(x) for x in stage.operands if isinstance(x, Value))
    return rounded - exact


def _operand_constants(operands: list[Place]) -> dict[str, Constant]:
    return {
        "operands": len(operands),
        "operand_types": tuple(x.type for x in operands),
        "operand_strides": tuple(x.stride for x in operands),
    }


def _norm_constants(norm: ops.RmsNorm | None) -> dict[str, Constant]:
    return {"normed": norm is not None, "eps": float(norm.eps if norm else 0)}


def _rope_constants(rope: ops.Rope | None) -> dict[str, Constant]:
    magnitude, adjacent = (rope.magnitude, rope.adjacent) if rope else (1, False)
    return {"rotated": rope is not None, "magnitude": float(magnitude), "adjacent": adjacent}
