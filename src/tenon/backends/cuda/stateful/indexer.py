"""The indexer of sparse attention, which rotates its queries and chooses the rows that a token attends to."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenon.backends.cuda.fusion.program import Fuser
from tenon.backends.cuda.lowering.emitter import Emitter, StatefulOp
from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.kv_cache import padded_dim
from tenon.backends.cuda.stateful.attention import cache_constants, rope_constants
from tenon.core.ir import ops
from tenon.core.ir.graph import Node, Value
from tenon.core.kv_cache.spec import Paged
from tenon.util.maths import ceil_div, round_up

THREADS, MAX_SPLITS = 256, 32
NEW_CANDIDATES = 2048  # are scored between one pruning of the list and the next


@dataclass(eq=False)
class IndexTopK(StatefulOp):
    inputs: Sequence[Value]  # queries, and their heads' weights
    cache: Paged
    rope: ops.Rope | None

    def reads(self) -> Sequence[Value]:
        return self.inputs

    def small_weights(self) -> Sequence[ops.Rope]:
        return [self.rope] if self.rope else []

    def lower(self, emit: Emitter) -> None:
        pool = emit.resident.pool
        at = emit.sections
        rows = emit.bucket.rows
        output = emit.tensor(self.output)
        inputs = [emit.tensor(value) for value in self.inputs]
        heads, top_k = self.inputs[1].width, self.output.width
        capacity = round_up(top_k + NEW_CANDIDATES, THREADS)
        kernel = specialise(
            "index_topk",
            THREADS,
            2 * ceil_div(heads, 16) * 16 * padded_dim(self.cache) + 8 * capacity,
            **cache_constants(pool, self.cache),
            **rope_constants(self.rope),
            heads=heads,
            top_k=top_k,
            capacity=capacity,
            stride=output.stride,
            inputs=tuple(x.type for x in inputs),
            input_strides=tuple(x.stride for x in inputs),
        )
        splits = min(max(4 * emit.target.card.processors // rows, 1), MAX_SPLITS)
        lists = emit.buffer(rows * splits, 2 * top_k, Type.F32) if splits > 1 else 0
        sections = map(emit.section, (at.positions, at.row_block_tables, at.block_tables))
        frequencies = emit.resident.frequencies.get(self.rope, 0)
        arguments = output, *inputs, frequencies, pool.start(self.cache), *sections, lists, emit.resident.arrivals
        emit.call(kernel, (splits, rows), arguments)


def fuse(fuser: Fuser, node: Node, cache: Paged) -> IndexTopK:
    queries, head_weights = node.inputs
    if isinstance(rope := fuser.private(queries), ops.Rope) and rope.dim == cache.dim and not rope.axes:
        return IndexTopK(node.output, (fuser.absorb(queries), head_weights), cache, rope)
    return IndexTopK(node.output, node.inputs, cache, None)
