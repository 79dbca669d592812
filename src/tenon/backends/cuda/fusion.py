"""Groups a plan's ops into stages, each of which one kernel can do for a single token.

A decoder layer becomes five: norm and QKV; attention with its norms, RoPE and store; the output projection and the
residual; norm, gate, up and activation; the down projection and the residual. Whatever fits no pattern is a stage by
itself, so fusion changes the speed of a model and never whether it runs.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tenon.backends.cuda import stateful
from tenon.backends.cuda.layouts import layout_of, padded
from tenon.backends.cuda.stages import Fuser, Operand, Program, Stage, norm_weights
from tenon.backends.cuda.weights import Stack
from tenon.core import ops
from tenon.core.formula import Formula
from tenon.core.graph import Node, Plan, Value
from tenon.formats.weight import Weight

IDENTITY = Formula("input", number=0)
MAX_PARTS = 2


@dataclass(eq=False)
class Embed(Stage):
    table: Weight

    def reads(self) -> Sequence[Value]:
        return ()

    def matrices(self) -> Sequence[Stack]:
        return [(self.table,)]


@dataclass(eq=False)
class Gather(Stage):
    source: Value
    copies = True

    def reads(self) -> Sequence[Value]:
        return [self.source]


@dataclass(eq=False)
class Map(Stage):
    formula: Formula
    operands: list[Operand]

    def reads(self) -> Sequence[Value]:
        return [x for x in self.operands if isinstance(x, Value)]

    def small_weights(self) -> Sequence[Stack]:
        return [x for x in self.operands if not isinstance(x, Value)]


@dataclass(eq=False)
class PerHead(Stage):
    source: Value
    op: ops.RmsNorm | ops.Rope

    def reads(self) -> Sequence[Value]:
        return [self.source]

    def small_weights(self) -> Sequence[Stack | ops.Rope]:
        return [self.op] if isinstance(self.op, ops.Rope) else norm_weights(self.op)


@dataclass(eq=False)
class Product(Stage):
    """formula(norm(source) times each part, then the operands). The parts lie in `weights` one after the other."""

    source: Value
    norm: ops.RmsNorm | None
    weights: Stack
    parts: int
    formula: Formula
    operands: list[Operand]

    def reads(self) -> Sequence[Value]:
        return [self.source, *(x for x in self.operands if isinstance(x, Value))]

    def rounds(self) -> Sequence[Value]:
        return [] if self.norm or self.source in self.operands else [self.source]

    def small_weights(self) -> Sequence[Stack]:
        return norm_weights(self.norm) + [x for x in self.operands if not isinstance(x, Value)]

    def matrices(self) -> Sequence[Stack]:
        return [self.weights]


def fuse(plan: Plan, enabled: bool = True) -> Program:
    fuser = _Fuser(plan, enabled)
    stages = []
    for node in reversed(plan.nodes):
        if node not in fuser.absorbed:
            stages.append(fuser.stage(node))
    program = Program(stages[::-1])
    if enabled:
        _stack_siblings(program)
    return program


class _Fuser(Fuser):
    def stage(self, node: Node) -> Stage:
        match node.op:
            case ops.Embed(table):
                return Embed(node.output, table)
            case ops.TakeRows():
                return Gather(node.output, node.inputs[0])
            case ops.RmsNorm() | ops.Rope():
                return PerHead(node.output, node.inputs[0], node.op)
            case ops.Linear(weights):
                return Product(node.output, *self._normed(node.inputs[0]), weights, 1, IDENTITY, [])
            case ops.Rowwise():
                return self._elementwise(node)
        return stateful.stage(self, node)

    def _normed(self, value: Value) -> tuple[Value, ops.RmsNorm | None]:
        op = self.maker[value].op
        only_products = all(isinstance(user.op, ops.Linear) for user in self.users[value])
        if self.enabled and only_products and isinstance(op, ops.RmsNorm) and op.weight.columns == value.width:
            return self.absorb(value), op
        return value, None

    def _elementwise(self, node: Node) -> Stage:
        leaves: list[Operand] = []
        formula = self._inline(node, leaves)
        linears = {x: op for x in leaves if isinstance(x, Value) and isinstance(op := self.private(x), ops.Linear)}
        kinds = {x: (self.maker[x].inputs[0], layout_of(op.weights[0].format)) for x, op in linears.items()}
        parts = [x for x in kinds if kinds[x] == next(iter(kinds.values()))][:MAX_PARTS]
        if not parts:
            return Map(node.output, formula, leaves)
        operands = [leaf for leaf in leaves if leaf not in parts]
        order = [*parts, *operands]
        formula = _substitute(formula, [Formula("input", number=order.index(leaf)) for leaf in leaves])
        (source,) = {self.absorb(part) for part in parts}
        weights = tuple(weight for part in parts for weight in linears[part].weights)
        return Product(node.output, *self._normed(source), weights, len(parts), formula, operands)

    def _inline(self, node: Node, leaves: list[Operand]) -> Formula:
        """The formula of an element-wise op and of those that feed it alone. Its inputs are added to `leaves`."""
        assert isinstance(node.op, ops.Rowwise)
        operands: list[Operand] = [*node.inputs, *((vector,) for vector in node.op.vectors)]
        inputs = []
        for operand in operands:
            if isinstance(operand, Value) and isinstance(self.private(operand), ops.Rowwise):
                self.absorb(operand)
                inputs.append(self._inline(self.maker[operand], leaves))
                continue
            if operand not in leaves:
                leaves.append(operand)
            inputs.append(Formula("input", number=leaves.index(operand)))
        return _substitute(node.op.formula, inputs)


def _substitute(formula: Formula, inputs: list[Formula]) -> Formula:
    if formula.kind == "input":
        return inputs[int(formula.number)]
    return Formula(formula.kind, tuple(_substitute(operand, inputs) for operand in formula.operands), formula.number)


def _stack_siblings(program: Program) -> None:
    """Products that differ only in their weights and biases (q, k and v) become one, with the outputs side by side."""
    families: dict[object, list[Product]] = defaultdict(list)
    for stage in program.stages:
        if isinstance(stage, Product) and stage.parts == 1 and not any(isinstance(x, Value) for x in stage.operands):
            families[stage.source, stage.norm, layout_of(stage.weights[0].format), stage.formula].append(stage)
    for first, *others in families.values():
        if not others:
            continue
        siblings, stacked = [first, *others], Value(first.output.graph, 0, first.output.taken)
        for sibling in siblings:
            program.views[sibling.output] = stacked, stacked.width
            stacked.width += padded(sibling.output.width)
        columns = zip(*(sibling.operands for sibling in siblings), strict=True)
        first.operands = [sum((x for x in vectors if not isinstance(x, Value)), ()) for vectors in columns]
        first.weights = sum((sibling.weights for sibling in siblings), ())
        first.output = stacked
        program.stages = [stage for stage in program.stages if stage not in others]
