"""Which models the CUDA back end has kernels for. It is asked before the GPU is touched."""

from collections import Counter

from tenon.core import ops
from tenon.core.graph import Model, Node, trace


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
        case ops.Rope(axes=axes) if axes:
            return "this form of Rope"
        case ops.Attend(sinks=None, compressed=None, biased=False, sight=ops.Sight.CAUSAL, first=0):
            return None
        case ops.Store(cache) if cache.values:
            return None
        case ops.Attend() | ops.Store():
            return f"this form of {type(node.op).__name__}"
        case ops.ShortConv() | ops.DeltaRule() | ops.Compress() | ops.IndexTopK() | ops.Recall() | ops.Given():
            return type(node.op).__name__
    return None
