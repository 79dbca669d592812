"""The element-wise op after a convolution or a delta rule, which their kernels can do on the way out."""

from dataclasses import dataclass

from tenon.backends.cuda.fusion.patterns import substitute
from tenon.backends.cuda.fusion.program import Fuser, Operand
from tenon.backends.cuda.runtime.weights import Stack
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import Node, Value

MAX_OPERANDS = 3


@dataclass(frozen=True)
class Epilogue:
    """What `node` computes: formula(the result of the op before it, operands)."""

    node: Node
    formula: Formula
    operands: list[Operand]

    def values(self) -> list[Value]:
        return [x for x in self.operands if isinstance(x, Value)]

    def vectors(self) -> list[Stack]:
        return [x for x in self.operands if not isinstance(x, Value)]


def absorb_before(fuser: Fuser, node: Node, kinds: type | tuple[type, ...]) -> tuple[Node, Epilogue] | None:
    """Absorbs an op of these kinds, if `node` can be its epilogue.

    It must come straight before, or else its state would be written later than the model says.
    """
    if not isinstance(node.op, ops.Rowwise):
        return None
    first = next((x for x in node.inputs if isinstance(fuser.private(x), kinds)), None)
    if not first or first.width != node.output.width or fuser.nodes[fuser.nodes.index(node) - 1].output is not first:
        return None
    inputs: list[Operand] = [*node.inputs, *((vector,) for vector in node.op.vectors)]
    operands = [x for x in inputs if x is not first]
    if len(operands) > MAX_OPERANDS:
        return None
    fuser.absorb(first)
    formula = substitute(node.op.formula, [Formula("input", number=[first, *operands].index(x)) for x in inputs])
    return fuser.maker[first], Epilogue(node, formula, operands)
