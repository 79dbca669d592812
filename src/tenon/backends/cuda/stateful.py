"""The stages that look across tokens: how each is fused, and how it is lowered."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from tenon.backends.cuda.device import Type
from tenon.backends.cuda.emitter import ROW_THREADS, Argument, Emitter, rope_constants
from tenon.backends.cuda.kernel import Constant, specialise
from tenon.backends.cuda.resident import head_page_bytes
from tenon.backends.cuda.stages import Fuser, Stage, norm_weights
from tenon.backends.cuda.tiling import pages_that_fit
from tenon.backends.cuda.weights import Stack
from tenon.core import ops
from tenon.core.graph import Node, Value


class Stateful(Stage):
    @abstractmethod
    def lower(self, emit: Emitter) -> None: ...


@dataclass(eq=False)
class Attention(Stateful):
    sources: tuple[Value, Value, Value]  # queries, keys and values, before the norms and the rotation
    norms: tuple[ops.RmsNorm | None, ops.RmsNorm | None]
    rope: ops.Rope | None
    op: ops.Attend

    def reads(self) -> Sequence[Value]:
        return self.sources

    def rounds(self) -> Sequence[Value]:
        return self.sources

    def small_weights(self) -> Sequence[Stack | ops.Rope]:
        return [*norm_weights(*self.norms), *([self.rope] if self.rope else [])]

    def lower(self, emit: Emitter) -> None:
        target, resident, bucket, at = emit.target, emit.resident, emit.bucket, emit.sections
        cache, output, sources = self.op.cache, emit.place(self.output), [emit.place(x) for x in self.sources]
        heads = self.output.width // cache.dim
        constants: dict[str, Constant] = {
            **rope_constants(self.rope),
            "dim": cache.dim, "heads": heads, "kv_heads": cache.heads, "window": cache.window or 0,
            "scale": float(self.op.scale), "fp8": target.fp8_cache, "output": output.type, "stride": output.stride,
            "inputs": tuple(x.type for x in sources), "input_strides": tuple(x.stride for x in sources),
            "normed": tuple(norm is not None for norm in self.norms),
            "eps": tuple(float(norm.eps if norm else 0) for norm in self.norms),
        }  # fmt: skip
        projections: list[Argument] = [*sources, *map(emit.norm, self.norms), resident.frequencies.get(self.rope, 0)]
        pages, tables = resident.caches.get(cache, 0), emit.section(at.tables)
        page_bytes, head_blocks = head_page_bytes(cache, target.fp8_cache), cache.heads * -(-heads // cache.heads // 8)
        tuning, fitting = target.tuning, pages_that_fit(target.card, page_bytes)
        stages = min(tuning.tile_stages, fitting)
        warps = min(tuning.few_token_warps if bucket.rows <= 8 else tuning.token_warps, fitting)
        arguments: Sequence[Argument]
        if bucket.mixed:
            queries = emit.buffer(bucket.rows, heads * -(-cache.dim // 32) * 32, Type.F16)
            arguments = queries, pages, emit.section(at.positions), emit.section(at.pages), *projections
            emit.call(specialise("store", ROW_THREADS, **constants), (bucket.rows, 1), arguments)
            kernel = specialise("attend_tile", 32 * tuning.tile_warps, stages * page_bytes, **constants, stages=stages)
            arguments = output, queries, pages, emit.section(at.tiles), tables
            emit.call(kernel, (cache.heads, at.tile_count), arguments)
        kernel = specialise("attend_token", 32 * warps, warps * page_bytes, **constants, stored=bucket.mixed)
        partials = emit.buffer(at.split_count, heads * (cache.dim + 2), Type.F32)
        arguments = output, pages, emit.section(at.splits), tables, partials, resident.arrivals, *projections
        emit.call(kernel, (head_blocks, at.split_count), arguments)


def stage(fuser: Fuser, node: Node) -> Stateful:
    match node.op:
        case ops.Attend():
            return _attention(fuser, node, node.op)
    raise NotImplementedError(node.op)


def _attention(fuser: Fuser, node: Node, op: ops.Attend) -> Stage:
    store = next(x for x in fuser.nodes if x.op == ops.Store(op.cache))
    fuser.absorbed.add(store)
    sources, dim = [node.inputs[0], store.inputs[0]], op.cache.dim
    rope, keys_rope = map(fuser.private, sources)
    if isinstance(rope, ops.Rope) and rope == keys_rope and 2 * len(rope.frequencies) == dim:
        sources = [fuser.absorb(source) for source in sources]
    else:
        rope = None
    norms: list[ops.RmsNorm | None] = [None, None]
    for index, source in enumerate(sources):
        if isinstance(norm := fuser.private(source), ops.RmsNorm) and norm.weight.columns == dim:
            sources[index], norms[index] = fuser.absorb(source), norm
    return Attention(node.output, (sources[0], sources[1], store.inputs[1]), (norms[0], norms[1]), rope, op)
