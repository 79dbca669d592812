"""How attention is tiled for one GPU: the shape of a flash kernel's blocks, and the KV splits of a tile."""

from dataclasses import dataclass
from typing import NamedTuple

from tenon.backends.cuda.lowering.tiling import WGMMA_SPARE_BYTES
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.cuda.runtime.kv_cache import MAX_WARP_HEAD_DIM
from tenon.core.kv_cache.spec import PAGE_TOKENS
from tenon.util.maths import ceil_div

WARPGROUP_QUERIES = 64
MAX_WGMMA_STAGES, MAX_LATENT_STAGES = 3, 6  # the barriers of more would not fit in WGMMA_SPARE_BYTES
ATTENTION_STATIC_BYTES = 20 << 10  # room for the shared memory that the kernels declare themselves
BLOCK_RESERVED_BYTES = 1 << 10  # of a multiprocessor's shared memory, which the driver takes for each block
# The fewest keys that are worth a KV split: if it puts idle multiprocessors to work, and if it only evens out waves.
MIN_SPLIT_KEYS, MIN_WAVE_SPLIT_KEYS = 128, 1024
MAX_WAVE_SPLITS, MAX_SPLIT_WAVES = 4, 6  # each block of a split takes memory for its results
WAVE_SPLIT_COST = 0.04  # what each further split adds to the time, as a share of it


@dataclass(frozen=True)
class FlashTiling:
    """One of the kernels of kernels/flash_attention.cuh, and its constants."""

    kernel: str
    warps: int
    queries: int
    block_keys: int
    shared_bytes: int
    slices: int = 1
    stages: int = 1

    @property
    def wgmma(self) -> bool:
        return self.kernel.endswith("_wgmma")


class TileSplits(NamedTuple):
    """`TileSplits` in kernels/batch.cuh."""

    most: int
    least_keys: int


NO_SPLITS = TileSplits(most=0, least_keys=0)


def tile_flash(card: Card, tuning: Tuning, dim: int, fp8: bool) -> FlashTiling | None:
    """The block for heads that are padded to `dim` values, or None if the card has no flash kernel for them."""
    if card.has_warpgroups and tuning.wgmma_attention:
        return _tile_wgmma(card, tuning, dim, fp8)
    return _tile_mma(card, tuning, dim, value_bytes=1 if fp8 else 2) if dim <= MAX_WARP_HEAD_DIM else None


def tile_latent(card: Card, tuning: Tuning, dim: int) -> FlashTiling | None:
    """The same for keys that are their own values."""
    if not (card.has_warpgroups and tuning.wgmma_attention) or dim % 64:
        return None
    block_keys = PAGE_TOKENS
    handover_bytes = 2 * WARPGROUP_QUERIES * block_keys + 8 * 128
    beside_ring, stage_bytes = WGMMA_SPARE_BYTES + 2 * WARPGROUP_QUERIES * dim + handover_bytes, 2 * block_keys * dim
    stages = min((card.block_shared_bytes - beside_ring) // stage_bytes, MAX_LATENT_STAGES)
    shared_bytes = beside_ring + stages * stage_bytes
    return FlashTiling("flash_latent_wgmma", 16, WARPGROUP_QUERIES, block_keys, shared_bytes, slices=2, stages=stages)


def _tile_wgmma(card: Card, tuning: Tuning, dim: int, fp8: bool) -> FlashTiling:
    """A consumer's registers hold the outputs of its queries, and their scores and weights for a block of keys."""
    consumers = 3 if dim <= 64 else 2  # small heads spend as long on the softmax as on the matmuls
    slices = ceil_div(dim, MAX_WARP_HEAD_DIM)
    queries = WARPGROUP_QUERIES * consumers // slices
    is_cramped = consumers == 3 and fp8  # the producer takes registers too, to widen FP8
    block_keys = 128 if dim <= 128 and not is_cramped else 64 // slices
    beside_ring = WGMMA_SPARE_BYTES + 2 * queries * dim
    stage_bytes = 2 * 2 * block_keys * dim  # keys and values, in f16 whatever the cache has
    stages = min(tuning.prefill_stages, MAX_WGMMA_STAGES, (card.block_shared_bytes - beside_ring) // stage_bytes)
    return FlashTiling(
        kernel="flash_attention_wgmma",
        warps=4 * (1 + consumers),
        queries=queries,
        block_keys=block_keys,
        shared_bytes=beside_ring + stages * stage_bytes,
        slices=slices,
        stages=stages,
    )


def _tile_mma(card: Card, tuning: Tuning, dim: int, value_bytes: int) -> FlashTiling:
    """Two blocks should share a multiprocessor, so that one's softmax runs beside the other's matmuls."""
    warps = 4
    queries = warps * 16 * (tuning.flash_mma_row_tiles if dim <= 128 else 1)

    def shared_bytes(block_keys: int) -> int:
        return 2 * queries * dim + 2 * block_keys * dim * value_bytes

    def fits_twice(block_keys: int) -> bool:
        return 2 * shared_bytes(block_keys) + BLOCK_RESERVED_BYTES <= card.block_shared_bytes

    block_keys = tuning.flash_mma_keys or (32 if fits_twice(32) and not fits_twice(64) else 64)
    return FlashTiling("flash_attention_mma", warps, queries, block_keys, shared_bytes(block_keys))


def split_tiles(card: Card, tuning: Tuning, blocks: int, sees_everything: bool) -> TileSplits:
    """The KV splits for a step whose tiles make so many `blocks` of work without them.

    Few blocks are split until they fill the card. More can still leave most of their last wave idle, which matters
    after a long context: 150 blocks take two waves of 132, but cut in four they take five, each a quarter as long.
    """
    if 2 * blocks <= card.processors:
        most = min(card.processors // blocks, tuning.prefill_splits)
        return TileSplits(most, MIN_SPLIT_KEYS) if most > 1 else NO_SPLITS

    def duration(splits: int) -> float:
        return ceil_div(blocks * splits, card.processors) / splits * (1 + WAVE_SPLIT_COST * (splits - 1))

    limit = min(MAX_WAVE_SPLITS, MAX_SPLIT_WAVES * card.processors // blocks, tuning.prefill_splits)
    most = min(range(1, limit + 1), key=duration, default=1)
    pays = sees_everything and duration(most) < 0.9 * duration(1)
    return TileSplits(most, MIN_WAVE_SPLIT_KEYS) if pays else NO_SPLITS


def pages_that_fit(card: Card, head_page_bytes: int) -> int:
    """How many pages of one KV head fit in the shared memory of a block of attention."""
    return (card.block_shared_bytes - ATTENTION_STATIC_BYTES) // head_page_bytes
