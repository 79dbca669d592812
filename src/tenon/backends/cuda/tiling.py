"""How each kernel's work is cut up for one card. `Tuning` holds every choice that was made by measuring."""

from dataclasses import dataclass

from tenon.backends.cuda.device import Card
from tenon.backends.cuda.layouts import Layout

TOKEN_TILES = 1, 8, 16, 32, 64  # a product has a kernel for each
STATIC_BYTES = 1024  # room for the shared memory that a product declares itself


@dataclass(frozen=True)
class Tuning:
    fused: bool = True
    overlapped: bool = True  # from Hopper on, a kernel starts to fetch its weights while the one before it runs
    # Products with more tokens than these go to cuBLAS, a quantised matrix being written out in 16 bits first.
    own_dense_tokens: int = 16
    own_quantised_tokens: int = 256
    single_warps: int = 16  # of a product for one token
    single_blocks: int = 1  # on each multiprocessor
    batch_warps: int = 8
    batch_blocks: int = 2
    ring_bytes: int = 96 << 10  # of weights on their way to a multiprocessor, for one kernel
    prefetched_bytes: int = 0  # the same again, to the L2 cache
    late_start: int = 0
    token_warps: int = 4  # of attention for one token
    few_token_warps: int = 4  # the same, when the step has too few tokens to fill the card
    split_pages: int = 8  # the least history that is worth a block of its own
    token_prefetch: bool = True
    tile_warps: int = 8  # of attention for a run of tokens
    tile_blocks: int = 2
    unpacked_bytes: int = 256 << 20  # how much of a quantised matrix is written out at a time


@dataclass(frozen=True)
class ProductTiling:
    """The constants of kernels/product.cu."""

    warps: int
    blocks: int
    row_tiles: int
    stages: int
    max_bands: int
    prefetched: int
    shared_bytes: int
    grid: int


def token_tile(tokens: int) -> int:
    return next((tile for tile in TOKEN_TILES if tokens <= tile), TOKEN_TILES[-1])


def tile_product(
    card: Card, tuning: Tuning, layout: Layout, columns: int, parts: int, part_tiles: int, tokens: int
) -> ProductTiling:
    """`tokens` is one of TOKEN_TILES."""
    units, limit = layout.units(columns), card.block_shared_bytes - STATIC_BYTES
    warps = tuning.single_warps if tokens == 1 else tuning.batch_warps
    while warps > 4 and warps >= 2 * units:
        warps //= 2
    resident = tuning.single_blocks if tokens == 1 else tuning.batch_blocks if tokens <= 16 else 1

    # Each block reads all the input, so with many tokens a warp uses it on several tiles, if that leaves enough blocks.
    row_tiles = 1 if tokens == 1 else 2 if tokens == 8 else 4
    while row_tiles > 1 and (
        parts * part_tiles < 0.9 * row_tiles * resident * card.processors
        or max(row_tiles, parts) * warps * max(64 * tokens, 2 * layout.unit_bytes) > limit // resident
    ):
        row_tiles //= 2
    band_tiles = max(row_tiles // parts, 1)
    bands, band_passes = -(-part_tiles // band_tiles), band_tiles * parts // row_tiles
    band_bytes = band_tiles * parts * warps * 64 * tokens

    # For few tokens the blocks fill the card evenly, and each goes through several bands.
    most_bands = max((16 << 10) // band_bytes, 1)
    slots = resident * card.processors
    grid = bands if most_bands == 1 else min(bands, slots * -(-bands // (slots * most_bands)))
    max_bands = -(-bands // grid)

    input_bytes = 2 * units * layout.unit_columns if tokens == 1 else 0
    sums_bytes = max_bands * band_bytes
    sums_reuse_ring = tokens > 1 and max_bands * band_passes == 1
    beside_ring = input_bytes + (0 if sums_reuse_ring else sums_bytes)
    stage_bytes, items = warps * row_tiles * layout.unit_bytes, max_bands * band_passes * -(-units // warps)
    # Where kernels overlap, each may take half of a multiprocessor's shared memory.
    share = limit if tokens > 16 or card.architecture < "sm_9" else min(limit, max(limit // 2, 100 << 10))
    room = min((tuning.ring_bytes if tokens <= 16 else limit) // resident, share // resident - beside_ring)
    stages = min(max(room // stage_bytes, 1), items, 8)
    prefetched = min(tuning.prefetched_bytes // (resident * stage_bytes), items - stages)
    shared_bytes = max(stages * stage_bytes + beside_ring, sums_bytes)
    blocks = 2 * resident if tokens <= 8 and tokens * warps * resident <= 16 else resident
    return ProductTiling(warps, blocks, row_tiles, stages, max_bands, prefetched, shared_bytes, grid)


@dataclass(frozen=True)
class AttentionTiling:
    token_warps: int
    tile_warps: int
    tile_stages: int


def tile_attention(card: Card, tuning: Tuning, page_bytes: int, few_tokens: bool) -> AttentionTiling:
    """`page_bytes` is one head's keys and values in one page."""
    pages = (card.block_shared_bytes - (20 << 10)) // page_bytes  # the rest is for a token's own heads
    warps = tuning.few_token_warps if few_tokens else tuning.token_warps
    return AttentionTiling(min(warps, pages), tuning.tile_warps, min(3, pages))
