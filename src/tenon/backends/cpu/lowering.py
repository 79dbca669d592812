"""From a plan to phases: for each, a kernel's source and its operands. Layers that are alike get the same sources."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tenon.backends import passes
from tenon.backends.cpu import row_code
from tenon.backends.cpu.compiler import source
from tenon.backends.cpu.layouts import ROW_MULTIPLE, Integers, layout_of
from tenon.backends.cpu.memory import round_up
from tenon.backends.cpu.packing import Matrix, Vector
from tenon.backends.cpu.target import Target
from tenon.backends.passes import Buffer
from tenon.core import ops
from tenon.core.graph import Model, Node, Plan, Value, trace
from tenon.core.state import Paged
from tenon.formats.weight import Weight

STEP_TOKENS, STEP_OUTPUTS = 258, 64
SEGMENT_TOKENS = 256  # attention's keys are summed in segments of this length. Changing it changes the last bits.
SPLIT_ROWS = 4  # a step of more rows has enough attention tasks without splitting the keys
PREFETCH_BYTES = 8192  # how far ahead of itself a product asks for weights


@dataclass(frozen=True)
class Rows:
    """Where a value is: in a buffer of the arena, from a byte offset on."""

    buffer: Buffer
    offset: int
    stride: int


@dataclass(frozen=True)
class SplitRoom:
    """For attention's partial results, whose size depends on the context."""

    segment_bytes: int


Operand = Rows | Matrix | Vector | Paged | SplitRoom


@dataclass(frozen=True)
class Phase:
    source: str
    operands: tuple[Operand, ...]
    streams: Matrix | None = None  # the weights that it reads whole, a panel for each task


def lower(model: Model, target: Target) -> list[Phase]:
    """The last phase samples, and its operand is the logits."""
    plan = trace(model)
    passes.take_rows_early(plan)
    passes.merge_linears(plan, lambda rows: round_up(rows, ROW_MULTIPLE))
    plan.nodes = list(_with_preparations(plan.nodes, target))
    return list(_Lowering(plan, target).phases())


def _with_preparations(nodes: list[Node], target: Target) -> Iterator[Node]:
    """Adds the ops that only this back end has, and gives their results to the ops that need them."""
    angles: dict[ops.Rope, Value] = {}
    for _, neighbours in itertools.groupby(nodes, lambda node: isinstance(node.op, ops.Linear) and node.inputs[0]):
        group = list(neighbours)  # products of one input: all their roundings join the chain that made it
        for node in group:
            x = node.inputs[0]
            if isinstance(node.op, ops.Rope):
                if node.op not in angles:
                    angles[node.op] = Value(x.graph, 2 * len(node.op.frequencies))
                    frequencies = Weight.of("frequencies", np.array(node.op.frequencies))
                    yield Node(row_code.Angles(frequencies, node.op.magnitude), (), angles[node.op])
                node.inputs = (x, angles[node.op])
            elif isinstance(node.op, ops.Linear):
                layout = layout_of(node.op.weights[0].format, target)
                if isinstance(layout, Integers):
                    node.inputs = (Value(x.graph, layout.input_bytes(x.width) // 4, x.taken),)
                    yield Node(row_code.Quantize(layout), (x,), node.inputs[0])
        yield from group


class _Lowering:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.readers = Counter(value for node in plan.nodes for value in node.inputs)
        self.readers[plan.nodes[-1].output] += 1
        self.places: dict[Value, Rows] = {}

    def phases(self) -> Iterator[Phase]:
        def chain_key(node: Node) -> Node | bool:
            return node if isinstance(node.op, ops.Embed | ops.Linear | ops.Attend) else node.output.taken

        for _, group in itertools.groupby(self.plan.nodes, chain_key):
            node, *rest = group
            match node.op:
                case ops.Embed(table):
                    yield self._embed(Matrix((table,), self.target), self._place(node.output))
                case ops.Linear(weights):
                    yield self._linear(Matrix(weights, self.target), node)
                case ops.Attend(cache, scale):
                    yield from self._attend(cache, scale, node)
                case _:
                    yield self._chain([node, *rest])
        logits = self.plan.nodes[-1].output
        yield Phase(source("sample.c", VOCAB=logits.width, X_STRIDE=_stride(logits)), (self._place(logits),))

    def _place(self, value: Value) -> Rows:
        if value in self.plan.views:
            whole, column = self.plan.views[value]
            return Rows(self._place(whole).buffer, 4 * column, _stride(whole))
        if value not in self.places:
            size = _stride(value) * (STEP_OUTPUTS if value.taken else STEP_TOKENS)
            self.places[value] = Rows(Buffer(size), 0, _stride(value))
        return self.places[value]

    def _embed(self, table: Matrix, y: Rows) -> Phase:
        constants = table.layout.constants(self.target)
        return Phase(source("embed.c", **constants, COLUMNS=table.columns, Y_STRIDE=y.stride), (table, y))

    def _linear(self, matrix: Matrix, node: Node) -> Phase:
        x, y, layout = self._place(node.inputs[0]), self._place(node.output), matrix.layout
        text = source(
            f"linear_{layout.kind}.c",
            **layout.constants(self.target),
            TAKEN=node.output.taken,
            TILE=layout.tile(self.target)[1],
            COLUMNS=matrix.columns,
            PANELS=matrix.panels,
            PANEL_BYTES=matrix.size // matrix.panels,
            X_STRIDE=x.stride,
            Y_STRIDE=y.stride,
            PREFETCH_BYTES=PREFETCH_BYTES,
        )
        return Phase(text, (matrix, x, y), streams=matrix)

    def _attend(self, cache: Paged, scale: float, node: Node) -> Iterator[Phase]:
        x, y, heads = self._place(node.inputs[0]), self._place(node.output), node.output.width // cache.dim
        mix_bytes = round_up(4 * cache.dim, 64) + 64
        for merging in False, True:
            text = source(
                "attend.c",
                MERGING=merging,
                HEADS=heads,
                KV_HEADS=cache.heads,
                DIM=cache.dim,
                WINDOW=cache.window or 0,
                SCALE=float(scale),
                SEGMENT=SEGMENT_TOKENS,
                SPLIT_ROWS=SPLIT_ROWS,
                MIX_BYTES=mix_bytes,
                WIDE=self.target.float_tile[0],
                X_STRIDE=x.stride,
                Y_STRIDE=y.stride,
            )
            yield Phase(text, (x, cache, y, SplitRoom(SPLIT_ROWS * heads * mix_bytes)))

    def _chain(self, nodes: list[Node]) -> Phase:
        """A value that only this chain reads never reaches the arena: it stays in the thread's scratch."""
        taken, readers = nodes[0].output.taken, Counter(value for node in nodes for value in node.inputs)
        local: dict[Value, int] = {}
        scratch_bytes = 0
        for node in nodes:
            if readers[node.output] == self.readers[node.output]:
                local[node.output] = scratch_bytes
                scratch_bytes += _stride(node.output)
        operands: dict[Operand, int] = {}

        def address(operand: Value | Vector | Paged) -> str:
            if not isinstance(operand, Value):
                return f"operands[{operands.setdefault(operand, len(operands))}]"
            if operand in local:
                return f"((char *)scratch + {local[operand]})"
            place, row = self._place(operand), "row" if operand.taken == taken else "(i64)step->taken[row]"
            return f"(operands[{operands.setdefault(place, len(operands))}] + {row} * {place.stride})"

        statements = [row_code.statement(node, address) for node in nodes]
        return Phase(row_code.kernel(statements, taken, scratch_bytes), tuple(operands))


def _stride(value: Value) -> int:
    """An odd number of cache lines, so that the rows of a tile do not compete for one set of the cache."""
    return 4 * round_up(value.width, ROW_MULTIPLE) + 64
