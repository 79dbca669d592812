"""Paged attention and the store to the KV cache, with the norms and the RoPE of their heads.

    a decode             attention_decode.cu does it all
    a prefill            store_kv.cu, then flash_attention_wgmma.cu on Hopper and flash_attention_mma.cu elsewhere
    a short prefill      the same on KV splits, as its few tiles would leave the GPU idle, then merge_split_kv.cu
    a token with drafts  store_kv.cu, then attention_prefill.cu on KV splits, then merge_split_kv.cu

Heads that are too large for a warp, and keys that are their own values, take that last way for a decode too.
attention_prefill.cu also takes the prefills that neither flash kernel can, and those of a batch-invariant step. Such a
step has attention_decode_invariant.cu for its decodes, and no KV splits. On Hopper, flash_latent_wgmma.cu stands in for
the other prefill kernels where keys are their own values.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tenon.backends.cuda.fusion.program import Fuser, norm_weights
from tenon.backends.cuda.fusion.row_ops import IDENTITY, axes_of
from tenon.backends.cuda.lowering.attention_tiling import (
    NO_SPLITS,
    FlashTiling,
    TileSplits,
    pages_that_fit,
    split_tiles,
    tile_flash,
    tile_latent,
)
from tenon.backends.cuda.lowering.emitter import ROW_THREADS, Argument, Emitter, StatefulOp, TensorRef
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.device import Card, Type
from tenon.backends.cuda.runtime.kernel import Constant, specialise
from tenon.backends.cuda.runtime.kv_cache import MAX_WARP_HEAD_DIM, KVCachePool, padded_dim
from tenon.backends.cuda.runtime.weights import Stack
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import Node, Value
from tenon.core.kv_cache.spec import PAGE_TOKENS, Paged
from tenon.errors import TenonError
from tenon.formats.quant import fp8
from tenon.util.maths import ceil_div

MAX_HEAD_DIM = 2 * MAX_WARP_HEAD_DIM
MAX_LATENT_DIM = 576  # of keys that are their own values, which divide between three warps
WARP_QUERIES = 16  # of a warp of attention_prefill.cu
DECODE_HEADS = 8  # the query heads of a block of attention_decode.cu
OCTET_THREADS = 128
MERGE_BLOCKS = 2  # of merge_split_kv.cu for a multiprocessor, with latent rows
SMALL_PAGE_BYTES = 8 << 10  # of one KV head: with more, a block of two warps would spill registers
ROWS_FOR_A_PAGE_AHEAD, AHEAD_BYTES = 64, 16 << 10  # that a warp of decode attention prefetches at its start
MAX_SLICES, SLICE_BYTES = 4, 2048
TEAMS_WARPS, TEAMS_STAGES, TEAMS_RING_BYTES = 8, 2, 96 << 10  # of a block of attention_prefill.cu that has teams
SPAN_PAGES, FIXED_SPLITS = 8, 16  # as in kernels/fixed_splits.cuh
PRODUCT = ops.Rowwise(IDENTITY * Formula("input", number=1), ())


@dataclass(frozen=True)
class QkvInputs:
    """Attention's inputs before their norms and their RoPE. Each triple is queries, keys and values.

    A norm is of each head, or spans all of a token's heads.
    """

    sources: Sequence[Value | None]
    norms: Sequence[ops.RmsNorm | None]
    rope: ops.Rope | None
    query_scale: Value | None  # multiplies all of a token's queries, after their norm

    def values(self) -> list[Value]:
        return [source for source in self.sources if source]

    def small_weights(self) -> list[Stack | ops.Rope]:
        weights: list[Stack | ops.Rope] = [*norm_weights(*self.norms), *([self.rope] if self.rope else [])]
        return [*weights, (axes_of(self.rope),)] if self.rope and self.rope.axes else weights

    def constants(self, emit: Emitter, dim: int) -> dict[str, Constant]:
        tensors = [emit.tensor(source) if source else TensorRef(None, 0) for source in self.sources]
        return {
            "has_queries": self.sources[0] is not None,
            "has_keys": self.sources[1] is not None,
            "inputs": tuple(x.type for x in tensors),
            "input_strides": tuple(x.stride for x in tensors),
            "biased": tuple(x.bias != 0 for x in tensors),
            "normed": tuple(norm is not None and norm.weight.columns == dim for norm in self.norms),
            "spanned": tuple(norm is not None and norm.weight.columns != dim for norm in self.norms),
            "query_scale_stride": emit.tensor(self.query_scale).stride if self.query_scale else 0,
            "eps": tuple(float(norm.eps if norm else 0) for norm in self.norms),
            **rope_constants(self.rope),
            "mrope": bool(self.rope and self.rope.axes),
        }

    def arguments(self, emit: Emitter) -> list[Argument]:
        """The fields of `QkvInputs` in kernels/attention.cuh."""
        resident = emit.resident
        sources = [emit.tensor(source) if source else TensorRef(None, 0) for source in self.sources]
        query_scale = emit.tensor(self.query_scale) if self.query_scale else 0
        axes = emit.tensor((axes_of(self.rope),)) if self.rope and self.rope.axes else 0
        rope = (
            resident.frequencies.get(self.rope, 0),
            axes,
            emit.section(emit.sections.mrope_positions),
            resident.token_inputs,
        )
        return [*sources, *(x.bias for x in sources), *map(emit.norm, self.norms), query_scale, *rope]


@dataclass(frozen=True)
class PrefillBlock:
    """What a block of a prefill kernel takes of a tile's queries for one KV head."""

    tokens: int
    heads: int
    slices: int  # warps, or warpgroups, that divide a query's dimensions

    @property
    def warps(self) -> int:
        """The warps that attention_prefill.cu needs for this."""
        return ceil_div(self.tokens * self.heads, WARP_QUERIES) * self.slices


@dataclass(frozen=True)
class PrefillWork:
    """What one launch of a prefill kernel goes through: the step's tiles, their KV splits, or the decodes' splits."""

    entries: int  # the address of the `Tile`s or the `Split`s of kernels/batch.cuh
    count: int  # of tiles, or of KV splits
    tokens: int  # the most that one has
    splits: TileSplits
    partials: TensorRef | None  # where KV splits leave their results


@dataclass(eq=False)
class Store(StatefulOp):
    """Norms and rotates keys and values, and stores them in the KV cache."""

    qkv: QkvInputs
    cache: Paged

    def reads(self) -> Sequence[Value]:
        return self.qkv.values()

    def rounds(self) -> Sequence[Value]:
        return self.qkv.values()

    def small_weights(self) -> Sequence[Stack | ops.Rope]:
        return self.qkv.small_weights()

    def adds_bias(self, value: Value) -> bool:
        return self.reads().count(value) == self.qkv.values().count(value)

    @property
    def query_heads(self) -> int:
        return self.output.width // self.cache.dim

    def lower(self, emit: Emitter) -> None:
        self._store(emit, queries=0)

    def _head_constants(self, emit: Emitter) -> dict[str, Constant]:
        """The constants of kernels/attention.cuh, but with no softmax."""
        softmax: dict[str, Constant] = {"scale": 1.0, "first": 0, "sinks": False, "extent": 0, "bias_stride": 0}
        heads = {"heads": self.query_heads, **self.qkv.constants(emit, self.cache.dim)}
        return cache_constants(emit.resident.pool, self.cache) | heads | softmax

    def _store(self, emit: Emitter, queries: Argument) -> None:
        """Emits store_kv.cu, which also finishes any queries into the buffer `queries`."""
        pool = emit.resident.pool
        at = emit.sections
        rows = emit.bucket.rows
        blocks_per_row = (
            1 if emit.bucket.has_long_chunks else ceil_div((self.query_heads + self.cache.heads) * 32, ROW_THREADS)
        )
        arguments = [
            queries,
            pool.start(self.cache),
            *map(emit.section, (at.positions, at.row_block_tables, at.block_tables)),
            *self.qkv.arguments(emit),
            pool.window_entry(self.cache),
        ]
        whole_pages = emit.bucket.has_long_chunks and rows % PAGE_TOKENS == 0
        by_octets = whole_pages and self._suits_octets(emit)
        kernel = specialise(
            "store_kv",
            OCTET_THREADS if by_octets else ROW_THREADS,
            **self._head_constants(emit),
            blocks_per_row=blocks_per_row,
            whole_pages=whole_pages,
            by_octets=by_octets,
            invariant=emit.target.tuning.deterministic,
        )
        emit.call(kernel, (rows, blocks_per_row), arguments)

    def _suits_octets(self, emit: Emitter) -> bool:
        """Whether store_kv.cu can finish these heads with wide loads and stores."""
        qkv, dim = self.qkv, self.cache.dim
        rotates_all = qkv.rope is None or 2 * len(qkv.rope.frequencies) == dim
        is_plain = all(qkv.sources) and rotates_all and dim in (32, 64, 128, 256, 512)
        return is_plain and not (qkv.norms[2] and emit.target.tuning.deterministic)


@dataclass(eq=False)
class Attention(Store):
    """Attention with the KV store before it, unless it reads what another layer or pass has stored."""

    op: ops.Attend
    bias: Value | None
    chosen: Value | None

    def reads(self) -> Sequence[Value]:
        return [*self.qkv.values(), *(value for value in (self.qkv.query_scale, self.bias, self.chosen) if value)]

    def small_weights(self) -> Sequence[Stack | ops.Rope]:
        return [*self.qkv.small_weights(), *([(self.op.sinks,)] if self.op.sinks else [])]

    @property
    def group(self) -> int:
        """The query heads for each KV head."""
        return self.query_heads // self.cache.heads

    @property
    def suits_a_warp(self) -> bool:
        """Whether the decode kernels can take these heads, of which a warp holds one in its registers."""
        return self.cache.values and self.cache.dim <= MAX_WARP_HEAD_DIM

    def blocks_of_a_split(self, card: Card, tuning: Tuning) -> int:
        flash = None if self.cache.values else self.flash_tiling(card, tuning)
        queries = flash.queries if flash else WARP_QUERIES
        return self.cache.heads * (1 if self.suits_a_warp else ceil_div(self.group, queries))

    def flash_tiling(self, card: Card, tuning: Tuning, fp8: bool = False) -> FlashTiling | None:
        """The flash kernel for this layer's prefills, if one can take them. `fp8` changes none of its queries."""
        if tuning.deterministic or self.op.scale <= 0:
            return None
        dim = padded_dim(self.cache)
        return tile_flash(card, tuning, dim, fp8) if self.cache.values else tile_latent(card, tuning, dim)

    def tile_block(self, card: Card, tuning: Tuning) -> PrefillBlock:
        """The work of a block of whichever kernel takes this layer's prefills."""
        if not (flash := self.flash_tiling(card, tuning)):
            return self.prefill_block(tuning)
        return self._flash_block(flash)

    def _flash_block(self, flash: FlashTiling, split_tokens: int | None = None) -> PrefillBlock:
        """`split_tokens` is set if the block takes a decode's KV split of so many."""
        heads = self._packed_heads(flash.queries)
        if not (self.cache.values or self.chosen or split_tokens):  # which fills the block, whatever the group
            heads = math.gcd(self.group, flash.queries)
        tokens = 1 if self.chosen else min(flash.queries // heads, split_tokens or flash.queries)
        return PrefillBlock(tokens, heads, flash.slices)

    def _packed_heads(self, queries: int) -> int:
        """How many query heads of one KV head share a block that has room for `queries`."""
        return max(count for count in range(1, min(queries, self.group) + 1) if self.group % count == 0)

    def prefill_block(self, tuning: Tuning, split_tokens: int | None = None) -> PrefillBlock:
        """The work of a block of attention_prefill.cu. `split_tokens` is set if it takes a KV split of so many.

        A tile's block has all the queries that fit. A split's has few, so spare warps take slices of them.
        """
        most_dim = MAX_WARP_HEAD_DIM
        if self._has_fixed_order(tuning) and padded_dim(self.cache) % 64 == 0:
            most_dim //= 2  # fixed splits need a second set of accumulators
        least = 1 if self.cache.dim <= most_dim else 2 if self.cache.dim <= MAX_HEAD_DIM else 3
        queries = WARP_QUERIES * (1 if split_tokens == 1 else max(tuning.prefill_warps // least, 1))
        heads = self._packed_heads(queries)
        block = PrefillBlock(1 if self.chosen else min(queries // heads, split_tokens or queries), heads, least)
        while split_tokens and 2 * block.warps <= tuning.prefill_warps and block.slices < MAX_SLICES:
            if padded_dim(self.cache) % (128 * block.slices) or tuning.deterministic:
                break
            block = PrefillBlock(block.tokens, heads, 2 * block.slices)
        return block

    def _has_fixed_order(self, tuning: Tuning) -> bool:
        return tuning.deterministic and self.suits_a_warp

    def lower(self, emit: Emitter) -> None:
        bucket, batch_spec = emit.bucket, emit.target.batch_spec
        if not bucket.mixed and self.suits_a_warp:
            return self._decode(emit)
        queries = emit.buffer(bucket.rows, self.query_heads * padded_dim(self.cache), Type.F16)
        self._store(emit, queries)
        if not emit.is_read(self.output):  # in the last layer of a step that has no outputs
            return None
        if bucket.has_long_chunks:
            self._attend_tiles(emit, queries)
        if self.suits_a_warp and not bucket.drafted:
            return self._decode(emit)
        return self._attend_splits(emit, queries, tokens=1 + batch_spec.drafts if bucket.drafted else 1)

    def _tile_splits(self, emit: Emitter, rows: int) -> TileSplits:
        """The KV splits for tiles of so many rows. Each takes memory, so a step of many chunks has none."""
        card, tuning = emit.target.card, emit.target.tuning
        is_short = self.cache.window and self.cache.window <= 512 and not self.op.compressed
        if tuning.deterministic or is_short or emit.bucket.outputs > 8:
            return NO_SPLITS
        block = self.tile_block(card, tuning)
        blocks = self.query_heads // block.heads * ceil_div(rows, block.tokens)
        return split_tiles(card, tuning, blocks, sees_everything=not (self.cache.window or self.chosen))

    def _output(self, emit: Emitter) -> TensorRef:
        """In a large step, the flash and decode kernels round heads of 128 for an FP8 matmul themselves."""
        card, tuning, bucket = emit.target.card, emit.target.tuning, emit.bucket
        if bucket.rows <= tuning.fp8_attention_rows or self.cache.dim != fp8.BLOCK or not self.cache.values:
            return emit.tensor(self.output)
        is_merged = bucket.drafted or (bucket.mixed and self._tile_splits(emit, bucket.rows).most)
        can_round = self.flash_tiling(card, tuning) and not is_merged
        return emit.output_for_readers(self.output) if can_round else emit.tensor(self.output)

    def _constants(self, emit: Emitter) -> dict[str, Constant]:
        op, output = self.op, self._output(emit)
        return self._head_constants(emit) | {
            "scale": float(op.scale),
            "first": op.first,
            "sinks": op.sinks is not None,
            "extent": self.bias.width // self.query_heads if self.bias else 0,
            "bias_stride": emit.tensor(self.bias).stride if self.bias else 0,
            "output": output.type,
            "stride": output.stride,
        }

    def _extras(self, emit: Emitter) -> list[Argument]:
        """The fields of `Extras` in kernels/attention.cuh."""
        sinks = emit.tensor((self.op.sinks,)) if self.op.sinks else 0
        bias = emit.tensor(self.bias) if self.bias else 0
        _, output_scales, output_rows = self._output(emit).with_scales()
        return [emit.resident.pool.window_entry(self.cache), sinks, bias, output_scales, output_rows]

    def _decode(self, emit: Emitter) -> None:
        """Emits decode attention, for the tokens that attend one by one."""
        tuning = emit.target.tuning
        pool = emit.resident.pool
        at = emit.sections
        cache = self.cache
        page_bytes = pool.head_bytes(cache)
        stored = emit.bucket.mixed or self.qkv.sources[1] is None
        wanted = tuning.small_batch_decode_warps if emit.bucket.rows <= 8 else tuning.decode_warps
        if at.is_large_batch and page_bytes <= SMALL_PAGE_BYTES:
            wanted = tuning.large_batch_decode_warps
        constants = self._constants(emit) | {"stored": stored}
        if tuning.deterministic:
            warp_bytes = page_bytes + 4 * min(self.group, DECODE_HEADS) * (cache.dim + 2)
            warps = min(wanted, SPAN_PAGES, pages_that_fit(emit.target.card, warp_bytes))
            warps = 1 << (warps.bit_length() - 1)  # down to a power of two
            slices, parts = self.prefill_block(tuning).slices, FIXED_SPLITS
            kernel = specialise(
                "attention_decode_invariant", 32 * warps, warps * warp_bytes, **constants, slices=slices
            )
        else:
            warps = min(wanted, pages_that_fit(emit.target.card, page_bytes))
            parts = 1
            ahead = min(emit.bucket.rows // ROWS_FOR_A_PAGE_AHEAD, 2, AHEAD_BYTES // page_bytes)
            constants |= {"split_pages": tuning.split_pages, "pages_ahead": ahead}
            kernel = specialise("attention_decode", 32 * warps, warps * page_bytes, **constants)
        partials = emit.buffer(at.split_count * parts, self.query_heads * (cache.dim + 2), Type.F32)
        arguments = [
            self._output(emit),
            pool.start(cache),
            emit.section(at.splits),
            emit.section(at.block_tables),
            partials,
            emit.resident.arrivals,
            *self.qkv.arguments(emit),
            *self._extras(emit),
        ]
        grid = cache.heads * ceil_div(self.group, DECODE_HEADS), at.split_count
        emit.call(kernel, grid, arguments)

    def _attend_tiles(self, emit: Emitter, queries: TensorRef) -> None:
        """Emits attention for the step's prefills: in the last layer, only for their rows that have outputs."""
        at, tokens = emit.sections, emit.target.batch_spec.tile_tokens
        is_last = emit.only_outputs_read(self.output)
        tiles, tile_count = (at.output_tiles, at.output_tile_count) if is_last else (at.tiles, at.tile_count)
        splits = self._tile_splits(emit, min(emit.bucket.rows, tile_count * tokens))
        count = tile_count * max(splits.most, 1)
        partials = self._partials(emit, count * tokens) if splits.most else None
        work = PrefillWork(emit.section(tiles), count, tokens, splits, partials)
        if flash := self.flash_tiling(emit.target.card, emit.target.tuning, emit.resident.pool.is_fp8(self.cache)):
            self._flash(emit, queries, work, flash, self._flash_block(flash))
        else:
            self._prefill(emit, queries, work)
        if partials:
            self._merge(emit, work, count)

    def _attend_splits(self, emit: Emitter, queries: TensorRef, tokens: int) -> None:
        """Emits a prefill kernel on the decodes' KV splits, which have up to `tokens` tokens."""
        at = emit.sections
        # A context with several KV splits has at least one of them from the spare ones.
        count = min(at.split_count, 2 * emit.target.batch_spec.spare_splits) if emit.bucket.drafted else at.split_count
        partials = self._partials(emit, count * tokens)
        work = PrefillWork(emit.section(at.splits), at.split_count, tokens, NO_SPLITS, partials)
        if not self.cache.values and (flash := self.flash_tiling(emit.target.card, emit.target.tuning)):
            self._flash(emit, queries, work, flash, self._flash_block(flash, tokens))
        else:
            self._prefill(emit, queries, work)
        if not emit.target.tuning.deterministic:
            self._merge(emit, work, count)

    def _partials(self, emit: Emitter, rows: int) -> TensorRef:
        """A buffer of the `SplitPartial`s of kernels/attention.cuh."""
        return emit.buffer(rows, self.query_heads * (4 + self.cache.dim), Type.F32)

    def _merge(self, emit: Emitter, work: PrefillWork, count: int) -> None:
        """Emits merge_split_kv.cu, for the first `count` of the KV splits."""
        kernel = specialise("merge_split_kv", padded_dim(self.cache), **self._constants(emit), tile_tokens=work.tokens)
        arguments = self._output(emit), work.entries, work.partials or 0, *work.splits, count
        # Latent rows have so many heads and splits that a block for each, mostly idle, would take many waves.
        most = count if self.cache.values else ceil_div(MERGE_BLOCKS * emit.target.card.processors, self.query_heads)
        emit.call(kernel, (self.query_heads, min(count, most)), arguments)

    def _block_constants(self, emit: Emitter, work: PrefillWork, block: PrefillBlock) -> dict[str, Constant]:
        """The constants that all the prefill kernels have."""
        compressed = self.op.compressed
        return self._constants(emit) | {
            "split": work.partials is not None,
            "mask_type": self.op.mask,
            "tile_tokens": work.tokens,
            "own_tokens": block.tokens,
            "own_heads": block.heads,
            "slices": block.slices,
            "compressed_tokens": compressed.stride if compressed else 0,
            "compressed_page_bytes": emit.resident.pool.pitch(compressed) if compressed else 0,
            "chosen": self.chosen.width if self.chosen else 0,
            "chosen_stride": emit.tensor(self.chosen).stride if self.chosen else 0,
        }

    def _block_arguments(self, emit: Emitter, queries: TensorRef, work: PrefillWork) -> list[Argument]:
        """The fields of `PrefillArgs` in kernels/attention.cuh."""
        return [
            self._output(emit),
            queries,
            emit.resident.pool.start(self.cache),
            work.entries,
            emit.section(emit.sections.block_tables),
            *self._extras(emit),
            emit.section(emit.sections.bidirectional_spans),
            work.partials or 0,
            *work.splits,
            emit.resident.pool.start(self.op.compressed) if self.op.compressed else 0,
            emit.tensor(self.chosen) if self.chosen else 0,
        ]

    def _blocks_of_an_entry(self, work: PrefillWork, block: PrefillBlock) -> int:
        return self.query_heads // block.heads * ceil_div(work.tokens, block.tokens)

    def _flash(
        self, emit: Emitter, queries: TensorRef, work: PrefillWork, tiling: FlashTiling, block: PrefillBlock
    ) -> None:
        """Emits one of the kernels of kernels/flash_attention.cuh."""
        kernel = specialise(
            tiling.kernel,
            32 * tiling.warps,
            tiling.shared_bytes,
            **self._block_constants(emit, work, block),
            queries=tiling.queries,
            block_keys=tiling.block_keys,
            stages=tiling.stages,
        )
        work_tiles = work.count * self._blocks_of_an_entry(work, block)
        # Many KV splits turn out empty, so the GPU deals those out better than persistent blocks would.
        is_persistent = tiling.wgmma and not work.partials
        grid = min(work_tiles, emit.target.card.processors) if is_persistent else work_tiles
        emit.call(kernel, (grid, 1), [*self._block_arguments(emit, queries, work), work_tiles])

    def _prefill(self, emit: Emitter, queries: TensorRef, work: PrefillWork) -> None:
        """Emits attention_prefill.cu."""
        tuning = emit.target.tuning
        pool = emit.resident.pool
        cache = self.cache
        block = self.prefill_block(tuning, work.tokens if work.partials else None)
        stage_bytes = pool.head_bytes(cache) + (0 if cache.values else 16 * PAGE_TOKENS)  # plain rows are padded
        fitting = pages_that_fit(emit.target.card, stage_bytes)
        stages, teams = min(tuning.prefill_stages, fitting), 1
        if emit.bucket.drafted and self.suits_a_warp:  # whose few queries would leave most of a multiprocessor idle
            unsliced, pages = replace(block, slices=1), min(fitting, TEAMS_RING_BYTES // stage_bytes)
            if (most := min(TEAMS_WARPS // unsliced.warps, pages // TEAMS_STAGES)) > 1:
                block, stages, teams = unsliced, TEAMS_STAGES, most
        shared_bytes = teams * stages * stage_bytes + (block.warps * SLICE_BYTES if block.slices > 1 else 0)
        merge_bytes = (teams - 1) * block.warps * WARP_QUERIES * 4 * (padded_dim(cache) + 8)
        kernel = specialise(
            "attention_prefill",
            32 * block.warps * teams,
            max(shared_bytes, merge_bytes),
            **self._block_constants(emit, work, block),
            stages=stages,
            teams=teams,
            fixed_order=self._has_fixed_order(tuning),
            unsplit=tuning.deterministic,
        )
        emit.call(
            kernel, (self._blocks_of_an_entry(work, block), work.count), self._block_arguments(emit, queries, work)
        )


def cache_constants(pool: KVCachePool, cache: Paged) -> dict[str, Constant]:
    """The constants of kernels/kv_cache.cuh."""
    return {
        "dim": cache.dim,
        "padded_dim": padded_dim(cache),
        "kv_heads": cache.heads,
        "window": cache.window or 0,
        "fp8": pool.is_fp8(cache),
        "plain_rows": not cache.values,
        "row_tokens": cache.stride,
        "gap": pool.pitch(cache) - cache.heads * pool.head_bytes(cache),
    }


def rope_constants(rope: ops.Rope | None) -> dict[str, Constant]:
    """The constants of kernels/norm_rope.cuh."""
    rope = rope or ops.Rope(())
    return {
        "rotary_pairs": len(rope.frequencies),
        "before": rope.before,
        "adjacent": rope.adjacent,
        "magnitude": float(rope.magnitude),
        "rope_stride": rope.stride,
        "rope_shift": rope.shift,
    }


def fuse_store(fuser: Fuser, node: Node, cache: Paged) -> Store:
    return Store(node.output, _fuse_qkv(fuser, cache, None, *node.inputs), cache)


def fuse_attention(fuser: Fuser, node: Node, op: ops.Attend) -> Attention:
    queries, *more = node.inputs
    bias = more.pop(0) if op.biased else None
    chosen = more.pop() if more else None
    assert not (op.compressed and op.cache.values), "only plain rows can be read along with compressed ones"
    assert op.compressed or not chosen
    earlier = reversed(fuser.nodes[: fuser.nodes.index(node)])
    last = next((x for x in earlier if isinstance(x.op, ops.Store | ops.Attend) and x.op.cache is op.cache), None)
    stored: Sequence[Value] = ()
    if last and isinstance(last.op, ops.Store):
        fuser.absorbed.add(last)
        stored = last.inputs
    return Attention(node.output, _fuse_qkv(fuser, op.cache, queries, *stored), op.cache, op, bias, chosen)


def _fuse_qkv(
    fuser: Fuser, cache: Paged, queries: Value | None, keys: Value | None = None, values: Value | None = None
) -> QkvInputs:
    """Absorbs the RoPE, the scale of the queries and the norms that make attention's inputs."""
    most = MAX_HEAD_DIM if cache.values else MAX_LATENT_DIM
    if cache.dim > most or cache.dim % 2:
        raise TenonError(
            f"This model has heads of {cache.dim} values, but the GPU's kernels take an even number, "
            f"at most {most}. Use device='cpu'."
        )
    assert cache.stride == 1 or not cache.values
    ropes = {fuser.private(source) for source in (queries, keys) if source}
    rope = ropes.pop()
    if not ropes and isinstance(rope, ops.Rope) and rope.dim == cache.dim:
        queries, keys = (source and fuser.absorb(source) for source in (queries, keys))
    else:
        rope = None
    query_scale = None
    if queries and fuser.private(queries) == PRODUCT and fuser.maker[queries].inputs[1].width == 1:
        query_scale, queries = fuser.maker[queries].inputs[1], fuser.absorb(queries)
    bare = [_absorb_norm(fuser, x, cache.dim) if x else (None, None) for x in (queries, keys)]
    bare.append(fuser.absorb_norm(values, cache.dim) if values else (None, None))
    return QkvInputs([source for source, _ in bare], [norm for _, norm in bare], rope, query_scale)


def _absorb_norm(fuser: Fuser, value: Value, dim: int) -> tuple[Value, ops.RmsNorm | None]:
    """Absorbs a norm of each head, or else one of all the heads, which the kernels read eight values at a time."""
    bare, norm = fuser.absorb_norm(value, dim)
    return (bare, norm) if norm or value.width % 8 else fuser.absorb_norm(value, value.width)
