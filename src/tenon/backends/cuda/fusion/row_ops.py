"""The fused ops that work within a token. patterns.py makes them, and lowering/ turns them into launches."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tenon.backends.cuda.fusion.program import FusedOp, Operand, norm_weights
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.cuda.runtime.weights import Stack
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import Node, Op, Value
from tenon.formats.weight import Weight

IDENTITY = Formula("input", number=0)
MAX_F32_VALUES = 1 << 19  # a larger router is worth a second copy, in bf16


@dataclass(frozen=True)
class Tokens(Op):
    """The step's token ids as a value, for ops that take any."""

    fusible = True
    free_to_reread = True


@dataclass(eq=False)
class Embed(FusedOp):
    """An embedding from a packed table."""

    table: Weight
    ids: Value | None  # None for the step's tokens

    def reads(self) -> Sequence[Value]:
        return [self.ids] if self.ids else []

    def matrices(self) -> Sequence[Stack]:
        return [(self.table,)]


@dataclass(eq=False)
class SelectOutputs(FusedOp):
    """Gathers the rows whose logits are wanted."""

    source: Value
    copies = True

    def reads(self) -> Sequence[Value]:
        return [self.source]


@dataclass(eq=False)
class FusedRowOps(FusedOp):
    """Any ops that each work within a row, in order, as one kernel. `output` is the last one's."""

    nodes: list[Node]
    outputs: list[Value] = field(default_factory=list)  # those that other fused ops read

    def reads(self) -> Sequence[Value]:
        return [value for node in self.nodes for value in node.inputs]

    def writes(self) -> Sequence[Value]:
        return [node.output for node in self.nodes]

    def small_weights(self) -> Sequence[Stack | ops.Rope]:
        return [item for node in self.nodes for item in _small_weights(node.op)]


@dataclass(eq=False)
class Matmul(FusedOp):
    """A matmul with its prologue and epilogue: formula(norm(source) times each part, then the operands).

    The parts, such as gate and up, lie in `weights` one after the other.
    """

    source: Value
    norm: ops.RmsNorm | None
    weights: Stack
    parts: int
    formula: Formula
    operands: list[Operand]

    def reads(self) -> Sequence[Value]:
        return [self.source, *_values(self.operands)]

    def rounds(self) -> Sequence[Value]:
        return [] if self.norm or self.source in self.operands else [self.source]

    def small_weights(self) -> Sequence[Stack]:
        return norm_weights(self.norm) + _vectors(self.operands)

    def matrices(self) -> Sequence[Stack]:
        return [self.weights]


class F32Matmul(Matmul):
    """A matmul in which nothing is rounded to 16 bits, such as a router's. It has no epilogue: a top-k follows it."""

    @functools.cached_property
    def table(self) -> Stack:
        """The weights in f32, padded to whole tiles."""
        columns = self.source.width
        parts = [
            np.pad(w.values(), ((0, padded(w.rows) - w.rows), (0, padded(columns) - columns))) for w in self.weights
        ]
        return (Weight.of(self.weights[0].name, np.vstack(parts)),)

    @functools.cached_property
    def small_table(self) -> Stack:
        """The same for a few tokens, which wait for its bytes: as pairs of bf16, if it is large and that is exact."""
        halves = self.table[0].values().view(np.uint16)
        if halves.size <= 2 * MAX_F32_VALUES or halves[:, ::2].any():
            return self.table
        return (Weight.of(self.weights[0].name, halves[:, 1::2].copy().view(np.float32)),)

    def rounds(self) -> Sequence[Value]:
        return []

    def small_weights(self) -> Sequence[Stack]:
        return [self.table, self.small_table, *super().small_weights()]

    def matrices(self) -> Sequence[Stack]:
        return []


@dataclass(eq=False)
class Lora(FusedOp):
    """What adapters add to the matmuls of norm(source). Those take it as an operand of their epilogue."""

    source: Value
    norm: ops.RmsNorm | None
    adapter: Value
    op: ops.Lora

    def reads(self) -> Sequence[Value]:
        return [self.source, self.adapter]

    def rounds(self) -> Sequence[Value]:
        return [] if self.norm else [self.source]

    def small_weights(self) -> Sequence[Stack]:
        return [(self.op.firsts,), *norm_weights(self.norm)]

    def matrices(self) -> Sequence[Stack]:
        return [(self.op.down,), (self.op.up,)]


@dataclass
class WeightedSum:
    """The end of an MoE layer, which `nodes` compute: formula(a token's slots by their routing weights, operands)."""

    routing_weights: Value
    formula: Formula
    operands: list[Operand]
    nodes: list[Node]


@dataclass(eq=False)
class Experts(FusedOp):
    """A matmul of an MoE layer. A token has a slot for each of its `ids`.

    A slot is formula(norm(source) times that expert of each weight, then its row of each table of biases).
    """

    slots: Value  # the output, unless there is a weighted sum
    source: Value
    norm: ops.RmsNorm | None
    ids: Value
    weights: Stack
    formula: Formula
    bias_tables: list[Weight]
    weighted_sum: WeightedSum | None = None

    def reads(self) -> Sequence[Value]:
        return [self.source, *self._others()]

    def rounds(self) -> Sequence[Value]:
        return [] if self.norm or self.source in self._others() else [self.source]

    def small_weights(self) -> Sequence[Stack]:
        vectors = _vectors(self.weighted_sum.operands) if self.weighted_sum else []
        return norm_weights(self.norm) + [(table,) for table in self.bias_tables] + vectors

    def matrices(self) -> Sequence[Stack]:
        return [self.weights]

    def _others(self) -> list[Value]:
        if not self.weighted_sum:
            return [self.ids]
        return [self.ids, self.weighted_sum.routing_weights, *_values(self.weighted_sum.operands)]


def width_of(operand: Operand) -> int:
    if isinstance(operand, Value):
        return operand.width
    return sum(padded(vector.columns) for vector in operand) if len(operand) > 1 else operand[0].columns


@functools.cache
def axes_of(rope: ops.Rope) -> Weight:
    return Weight.of("axes", np.array(rope.axes, np.float32))


def _values(operands: list[Operand]) -> list[Value]:
    return [x for x in operands if isinstance(x, Value)]


def _vectors(operands: list[Operand]) -> list[Stack]:
    return [x for x in operands if not isinstance(x, Value)]


def _small_weights(op: Op) -> Sequence[Stack | ops.Rope]:
    match op:
        case ops.Rope():
            return [op, (axes_of(op),)] if op.axes else [op]
        case ops.Rowwise(_, vectors):
            return [(vector,) for vector in vectors]
        case ops.RmsNorm(weight) | ops.Embed(weight) | ops.Mix(_, _, Weight() as weight):
            return [(weight,)]
        case ops.Gather(Weight() as order):
            return [(order,)]
    return []
