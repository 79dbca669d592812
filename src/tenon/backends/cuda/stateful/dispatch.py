"""Matches the ops that look across tokens, or beyond the device, to the fused ops of this package."""

from tenon.backends.cuda.fusion.program import Fuser
from tenon.backends.cuda.lowering.emitter import StatefulOp
from tenon.backends.cuda.stateful import attention, conv_state, delta_rule, epilogue, host_calls, indexer
from tenon.core.ir import ops
from tenon.core.ir.graph import Node


def match_stateful(fuser: Fuser, node: Node) -> StatefulOp | None:
    """The fused op that ends in `node`, if it looks across tokens or beyond the device."""
    match node.op:
        case ops.Attend():
            return attention.fuse_attention(fuser, node, node.op)
        case ops.Store(cache):
            return attention.fuse_store(fuser, node, cache)
        case ops.IndexTopK(cache):
            return indexer.fuse(fuser, node, cache)
        case ops.DeltaRule():
            return delta_rule.fuse(fuser, node, node.op)
        case ops.ShortConv():
            return conv_state.ShortConv(node.output, node.inputs[0], node.op)
        case ops.Compress():
            return conv_state.Compress(node.output, node.inputs, node.op)
        case ops.Recall():
            return conv_state.Recall(node.output, node.op)
        case ops.HostCall(change):
            return host_calls.HostCall(node.output, node.inputs[0], change)
        case host_calls.SelfLowering():
            return node.op.fuse(node.output, node.inputs)
    match epilogue.absorb_before(fuser, node, (ops.ShortConv, ops.DeltaRule)):
        case Node(op=ops.ShortConv() as conv, inputs=[source]), last:
            return conv_state.ShortConv(node.output, source, conv, last)
        case Node(op=ops.DeltaRule() as rule) as first, last:
            return delta_rule.fuse(fuser, first, rule, last)
    return None
