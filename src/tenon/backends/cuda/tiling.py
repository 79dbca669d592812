"""How each kernel's work is cut up for one card. `Tuning` holds every choice that was made by measuring."""

from dataclasses import dataclass

from tenon.backends.cuda.device import Card
from tenon.backends.cuda.layouts import TILE_ROWS, Layout

TOKEN_TILES = 1, 8, 16, 32, 64  # a product has a kernel for each
MAX_STAGES = 8
SUMS_BYTES = 16 << 10  # a block takes more bands only while their sums fit in this
# Room for the shared memory that kernels declare themselves.
PRODUCT_STATIC_BYTES, ATTENTION_STATIC_BYTES = 1 << 10, 20 << 10


@dataclass(frozen=True)
class Tuning:
    fused: bool = True
    overlapped: bool = True  # from Hopper on, a kernel starts to fetch its weights while the one before it runs
    # Products with more tokens than these go to cuBLAS, a quantised matrix being written out in 16 bits first.
    own_dense_tokens: int = 32
    own_quantised_tokens: int = 64
    unpacked_bytes: int = 256 << 20  # how much of such a matrix is written out at a time
    # A product's warps fix the order of its sums: if these two are equal, a token gets the same bits in any batch.
    single_warps: int = 16
    batch_warps: int = 8
    dense_ring_bytes: int = 96 << 10  # of weights on their way to a block
    quantised_ring_bytes: int = 64 << 10
    lone_weights: int = 64 << 10  # a block that has more weights than this keeps its multiprocessor to itself
    token_warps: int = 4  # of attention for one token
    few_token_warps: int = 8  # the same in a step of up to 8 tokens, which cannot fill the card
    split_pages: int = 8  # the least history that is worth a block of its own
    tile_warps: int = 8  # of attention for a run of tokens
    tile_stages: int = 3


@dataclass(frozen=True)
class ProductTiling:
    """The constants of kernels/product.cu, which explains bands and passes."""

    warps: int
    row_tiles: int
    stages: int
    max_bands: int
    shared_bytes: int
    grid: int


def token_tile(tokens: int) -> int:
    return next((tile for tile in TOKEN_TILES if tokens <= tile), TOKEN_TILES[-1])


def tile_product(
    card: Card, tuning: Tuning, layout: Layout, columns: int, parts: int, part_tiles: int, tokens: int
) -> ProductTiling:
    """`tokens` is one of TOKEN_TILES."""
    units, limit = layout.units(columns), card.block_shared_bytes - PRODUCT_STATIC_BYTES
    warps = tuning.single_warps if tokens == 1 else tuning.batch_warps
    input_bytes = 2 * units * layout.unit_columns if tokens == 1 else 0
    while warps > 4 and (warps >= 2 * units or input_bytes + SUMS_BYTES + 2 * warps * layout.unit_bytes > limit):
        warps //= 2
    tile_sums_bytes = warps * TILE_ROWS * tokens * 4

    # Each block reads all the input, so with many tokens a warp uses it on several tiles, if that leaves enough blocks.
    row_tiles = 1 if tokens == 1 else 2 if tokens == 8 else 4
    while row_tiles > 1 and (
        parts * part_tiles < 0.9 * row_tiles * card.processors
        or row_tiles * max(tile_sums_bytes, 2 * warps * layout.unit_bytes) > limit
    ):
        row_tiles //= 2
    band_tiles = max(row_tiles // parts, 1)
    bands, band_passes = -(-part_tiles // band_tiles), band_tiles * parts // row_tiles
    band_sums_bytes = band_tiles * parts * tile_sums_bytes

    # For few tokens the blocks fill the card evenly, and each goes through several bands.
    most_bands = max(SUMS_BYTES // band_sums_bytes, 1)
    waves = -(-bands // (card.processors * most_bands))
    grid = bands if most_bands == 1 else min(bands, waves * card.processors)
    max_bands = -(-bands // grid)

    sums_bytes = max_bands * band_sums_bytes
    sums_reuse_ring = tokens > 1 and max_bands * band_passes == 1
    beside_ring = input_bytes + (0 if sums_reuse_ring else sums_bytes)
    stage_bytes, steps = warps * row_tiles * layout.unit_bytes, max_bands * band_passes * -(-units // warps)
    wanted = max((tuning.dense_ring_bytes if layout.dense else tuning.quantised_ring_bytes) // stage_bytes, 2)
    stages = max(min(wanted, steps, MAX_STAGES, (limit - beside_ring) // stage_bytes), 1)
    shared_bytes = max(stages * stage_bytes + beside_ring, sums_bytes)

    # A kernel that starts early takes the first places that come free, and may get two blocks on one multiprocessor
    # and none on another. Asking for over half of the shared memory rules that out.
    if grid <= card.processors and max_bands * band_tiles * parts * TILE_ROWS * columns > tuning.lone_weights:
        shared_bytes = max(shared_bytes, card.block_shared_bytes // 2 + 512)
    return ProductTiling(warps, row_tiles, stages, max_bands, shared_bytes, grid)


def pages_that_fit(card: Card, head_page_bytes: int) -> int:
    """In the shared memory of a block of attention."""
    return (card.block_shared_bytes - ATTENTION_STATIC_BYTES) // head_page_bytes
