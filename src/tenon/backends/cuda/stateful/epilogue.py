"""The element-wise op after a convolution or a delta rule, which their kernels can do on the way out."""

from dataclasses import dataclass

from tenon.backends.cuda.fusion.patterns import substitute
from tenon.backends.cuda.fusion.program import Fuser, Operand, norm_weights
from tenon.backends.cuda.runtime.weights import Stack
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import Node, Value

MAX_OPERANDS = 3


@dataclass(frozen=True)
class Epilogue:
    """What `nodes` compute: formula(norm(the result of the op before them), operands)."""

    nodes: list[Node]
    norm: ops.RmsNorm | None  # of each head of a delta rule
    formula: Formula
    operands: list[Operand]

    def values(self) -> list[Value]:
        return [x for x in self.operands if isinstance(x, Value)]

    def vectors(self) -> list[Stack]:
        return [*norm_weights(self.norm), *(x for x in self.operands if not isinstance(x, Value))]


def absorb_before(fuser: Fuser, node: Node, kinds: type | tuple[type, ...]) -> tuple[Node, Epilogue] | None:
    """Absorbs an op of these kinds, if `node` can be its epilogue.

    It must come straight before, or else its state would be written later than the model says.
    """
    if not isinstance(node.op, ops.Rowwise):
        return None
    at = fuser.nodes.index(node) - 1
    if at < 0 or (first := fuser.nodes[at].output) not in node.inputs or first.width != node.output.width:
        return None
    norm = _norm_of_heads(fuser, first)
    result = fuser.nodes[at].inputs[0] if norm else first
    if not isinstance(fuser.private(result), kinds) or (norm and fuser.nodes[at - 1].output is not result):
        return None
    inputs: list[Operand] = [*node.inputs, *((vector,) for vector in node.op.vectors)]
    operands = [x for x in inputs if x is not first]
    if len(operands) > MAX_OPERANDS:
        return None
    fuser.absorb(first)
    fuser.absorb(result)
    formula = substitute(node.op.formula, [Formula("input", number=[first, *operands].index(x)) for x in inputs])
    return fuser.maker[result], Epilogue([fuser.maker[first], node] if norm else [node], norm, formula, operands)


def _norm_of_heads(fuser: Fuser, value: Value) -> ops.RmsNorm | None:
    """The norm that makes `value`, if it is of each head of a delta rule's result."""
    if not isinstance(norm := fuser.private(value), ops.RmsNorm):
        return None
    rule = fuser.private(fuser.maker[value].inputs[0])
    return norm if isinstance(rule, ops.DeltaRule) and norm.weight.columns == rule.state.value_dim else None
