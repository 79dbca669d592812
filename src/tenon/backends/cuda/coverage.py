"""Which models the CUDA back end has kernels for. It is asked before the GPU is touched."""

from collections import Counter

from tenon.core import ops
from tenon.core.formula import Formula
from tenon.core.graph import Model, Node, trace

FUNCTIONS = {"input", "constant", "add", "subtract", "multiply", "divide", "negative", "exp"}


def missing(model: Model) -> list[str]:
    """What the model uses that has no kernel."""
    nodes = trace(model).nodes
    lacking = {name for node in nodes if (name := _lack(node))}
    if max(Counter(node.op.cache for node in nodes if isinstance(node.op, ops.Attend)).values(), default=1) > 1:
        lacking.add("keys that layers share")
    if model.more_passes or not nodes[-1].output.taken:
        lacking.add("drafters' and towers' passes")
    return sorted(lacking)


def _lack(node: Node) -> str | None:
    match node.op:
        case ops.Linear() | ops.RmsNorm() | ops.TakeRows():
            return None
        case ops.Embed():
            return "Embed by expert" if node.inputs[0].width > 1 else None
        case ops.Rope(before=0, after=0, stride=1, shift=0, axes=()):
            return None
        case ops.Attend(sinks=None, compressed=None, biased=False, sight=ops.Sight.CAUSAL, first=0):
            return None
        case ops.Store(cache) if cache.values:
            return None
        case ops.Rowwise(formula, vectors):
            widths = {x.width for x in node.inputs} | {x.columns for x in vectors}
            if len(widths) == 1 and _functions(formula) <= FUNCTIONS:
                return None
    name = type(node.op).__name__
    return f"this form of {name}" if isinstance(node.op, ops.Rope | ops.Attend | ops.Store | ops.Rowwise) else name


def _functions(formula: Formula) -> set[str]:
    return {formula.kind}.union(*map(_functions, formula.operands))
