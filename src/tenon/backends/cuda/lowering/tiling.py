"""How the dense matmuls are tiled for one GPU, and the room that any matmul's block has."""

import functools
from dataclasses import dataclass, replace

from tenon.backends.cuda.lowering.tuning import TOKEN_TILES, Tuning
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.cuda.runtime.packed_bf16 import PACKED_UNIT_BYTES
from tenon.backends.cuda.runtime.weight_layouts import TILE_ROWS, WeightLayout
from tenon.backends.quant_formats import Codebook
from tenon.util.maths import ceil_div, next_power_of_two, round_up

# The warps and tokens of a block of matmul_wgmma.cu.
WGMMA_SHAPES = (8, 64), (12, 64), (16, 64), (8, 128), (12, 128), (8, 192)
SPLIT_K_TILES = 2048  # the most for which it can split K over blocks: each takes one of `Resident.arrivals`
WGMMA_SPARE_BYTES = 1024 + 128  # to align its ring, and for its signals
MAX_STAGES = 8
F32_THREADS, F32_TOKENS = 512, 16  # the most of a block of matmul_f32.cu
LONG_INPUT_COLUMNS = 24 << 10  # a longer token needs all of a block's registers on its way to shared memory.
SUMS_BYTES = 16 << 10  # a block takes more row blocks only while their sums fit in this
BATCH_SUMS_BYTES = 24 << 10  # or for eight tokens on Hopper, where two such blocks still share a multiprocessor
BULK_SUMS_BYTES = 96 << 10  # or for several tokens through packed weights, whose block has a multiprocessor to itself
HELD_BYTES = 96 << 10  # such a block keeps an input of up to this size in its registers, if it has eight warps or more
# Room for the shared memory that kernels declare themselves.
MATMUL_STATIC_BYTES = 1 << 10


@dataclass(frozen=True)
class MatmulTiling:
    """The constants of kernels/matmul.cu, which explains row blocks and passes."""

    warps: int
    row_tiles: int
    stages: int
    stage_steps: int
    in_flight: int
    producers: int  # warps that start bulk copies, if any
    held: bool
    max_row_blocks: int
    gemv: bool
    blocks_at_once: int
    shared_bytes: int
    unused_bytes: int  # see `claim_sm`
    grid: int


@dataclass(frozen=True)
class WgmmaTiling:
    """The constants of kernels/matmul_wgmma.cu."""

    warps: int
    tokens: int
    k_slices: int
    split_k: bool
    stages: int
    read_once: bool
    shared_bytes: int
    grid: int


@dataclass(frozen=True)
class F32Tiling:
    """The constants of kernels/matmul_f32.cu, and the registers that a thread needs for them."""

    threads: int
    rows: int
    tokens: int
    registers: int


def token_tile(tokens: int) -> int:
    return next((tile for tile in TOKEN_TILES if tokens <= tile), TOKEN_TILES[-1])


def matmul_warps(card: Card, tuning: Tuning, layout: WeightLayout, columns: int, tokens: int) -> int:
    """The warps of a block of matmul.cu, which are also its split-K slices."""
    units = layout.units(columns)
    limit = ring_limit(card, layout)
    warps = tuning.single_warps if tokens == 1 and not tuning.deterministic else tuning.batch_warps
    input_bytes = 2 * units * layout.unit_columns if tokens == 1 or tuning.deterministic else 0
    while warps > 4 and (warps >= 2 * units or input_bytes + SUMS_BYTES + 2 * warps * layout.unit_bytes > limit):
        warps //= 2
    gated_sums_bytes = 2 * TILE_ROWS * TOKEN_TILES[-1] * 4  # a warp's, for the most tokens
    is_cramped = warps * (gated_sums_bytes + layout.unit_bytes) > limit  # beside a large table, on a small card
    return min(warps, 4) if is_cramped and (tokens > 1 or tuning.deterministic) else warps


def for_packable(card: Card, tuning: Tuning, parts: int, part_tiles: int, tokens: int) -> Tuning:
    """The tuning for a matrix that may be packed. It holds for both forms, since the warps fix the order of the sums.

    Bulk copies need as many warps for eight tokens as for one, to hide the latency of the input.
    """
    is_wide = tokens == 8 and _suits_bulk_copies(card, tuning, parts, part_tiles, tokens, tuning.single_warps)
    return replace(tuning, batch_warps=tuning.single_warps) if is_wide and not tuning.deterministic else tuning


def _suits_bulk_copies(card: Card, tuning: Tuning, parts: int, part_tiles: int, tokens: int, warps: int) -> bool:
    """Several tokens gain only if the blocks make one wave, for which their sums must fit."""
    sums_bytes = parts * ceil_div(part_tiles, card.processors) * warps * TILE_ROWS * tokens * 4
    return card.has_warpgroups and tokens <= tuning.bulk_tokens and (tokens == 1 or sums_bytes <= BULK_SUMS_BYTES)


def tile_matmul(
    card: Card,
    tuning: Tuning,
    layout: WeightLayout,
    columns: int,
    parts: int,
    part_tiles: int,
    tokens: int,
    packed: bool = False,
) -> MatmulTiling:
    """The tiling of matmul.cu. `tokens` is one of TOKEN_TILES."""
    units = layout.units(columns)
    limit = ring_limit(card, layout)
    # On Hopper, one token goes no slower a batch's way through Q8_0, and faster through a quantised matrix of several
    # waves, such as a head. gemv.cuh would spill registers there.
    has_waves = parts * part_tiles * tuning.single_warps * TILE_ROWS * 4 > card.processors * SUMS_BYTES
    has_bytes = layout.low_bits == 8 and layout.codebook == Codebook.LINEAR
    would_spill = card.has_warpgroups and not layout.dense and (has_waves or has_bytes)
    like_a_batch = tuning.deterministic or (tokens == 1 and would_spill)
    warps = matmul_warps(card, replace(tuning, deterministic=like_a_batch), layout, columns, tokens)
    gemv = tokens == 1 and not like_a_batch
    input_bytes = 2 * units * layout.unit_columns if tokens == 1 else 0
    tile_sums_bytes = warps * TILE_ROWS * tokens * 4
    held_bytes = 2 * tokens * round_up(units, warps) * layout.unit_columns
    can_hold = tokens > 1 and held_bytes <= HELD_BYTES and warps >= 8
    keeps_up = tokens != 8 or can_hold or warps >= 16  # or each stage would wait for its input
    bulk = packed and keeps_up and _suits_bulk_copies(card, tuning, parts, part_tiles, tokens, warps)
    held = bulk and can_hold

    # Each block reads all the input, so with many tokens a warp uses it on several tiles, if that leaves enough blocks.
    row_tiles = 1 if held else {1: 1, 8: 2}.get(tokens, 4)
    while row_tiles > 1 and (
        parts * part_tiles < 0.9 * row_tiles * card.processors
        or row_tiles * max(tile_sums_bytes, 2 * warps * layout.unit_bytes) > limit
    ):
        row_tiles //= 2
    row_block_tiles = max(row_tiles // parts, 1)
    row_blocks = ceil_div(part_tiles, row_block_tiles)
    row_block_passes = row_block_tiles * parts // row_tiles
    row_block_sums_bytes = row_block_tiles * parts * tile_sums_bytes

    # For few tokens the blocks fill the card evenly, and each goes through several row blocks.
    most_sums_bytes = BATCH_SUMS_BYTES if tokens == 8 and card.has_warpgroups else SUMS_BYTES
    if bulk and tokens > 1:
        most_sums_bytes = BULK_SUMS_BYTES
    most_row_blocks = max(most_sums_bytes // row_block_sums_bytes, 1)
    waves = ceil_div(row_blocks, card.processors * most_row_blocks)
    if waves > 3:  # a multiprocessor runs two or three of a head's blocks at once, and should do so to the end
        waves = round_up(waves, 6)
    grid = row_blocks if most_row_blocks == 1 else min(row_blocks, waves * card.processors)
    max_row_blocks = ceil_div(row_blocks, grid)

    sums_bytes = max_row_blocks * row_block_sums_bytes
    sums_reuse_ring = tokens > 1 and max_row_blocks * row_block_passes == 1
    beside_ring = input_bytes + (0 if sums_reuse_ring else sums_bytes)
    stage_steps = min(tuning.bulk_steps, ceil_div(units, warps)) if bulk and tokens == 1 and waves == 1 else 1
    stage_bytes = warps * stage_steps * row_tiles * (PACKED_UNIT_BYTES if packed else layout.unit_bytes)
    steps = max_row_blocks * row_block_passes * ceil_div(units, warps * stage_steps)
    ring_bytes = tuning.dense_ring_bytes if layout.dense else tuning.quantised_ring_bytes
    if bulk and waves == 1:
        ring_bytes = tuning.packed_ring_bytes
    elif layout.grid_bytes and tokens == 1:  # decoding sets the pace, and a longer ring only holds the input up
        ring_bytes = ring_bytes * 3 // 4
    wanted = max(ring_bytes // stage_bytes, 2)
    stages = max(min(wanted, steps, MAX_STAGES, (limit - beside_ring) // stage_bytes), 1)
    shared_bytes = max(stages * stage_bytes + beside_ring, sums_bytes) + layout.grid_bytes

    if tokens == 1 and card.has_warpgroups and grid > tuning.exclusive_sm_share * card.processors:
        tuning = replace(tuning, exclusive_sm_weights=0)
    unused_bytes = claim_sm(
        card, tuning, shared_bytes, grid, max_row_blocks * row_block_tiles * parts * TILE_ROWS * columns
    )
    # Room for two lets the next kernel start early. But decoding a large matrix does better with the registers.
    is_large = grid <= card.processors and 2 * (shared_bytes + unused_bytes) > card.block_shared_bytes
    is_roomy = is_large and (bulk or layout.low_bits + layout.high_bits <= tuning.roomy_bits)
    is_roomy |= columns > LONG_INPUT_COLUMNS
    at_once = 1 if tokens > 1 or is_roomy or not (layout.dense or card.has_warpgroups) else 2  # timed on Hopper only
    return MatmulTiling(
        warps=warps,
        row_tiles=row_tiles,
        stages=stages,
        stage_steps=stage_steps,
        in_flight=max(round(tuning.bulk_flight_bytes / stage_bytes), 2) if bulk else 0,
        producers=tuning.producer_warps if bulk else 0,
        held=held,
        max_row_blocks=max_row_blocks,
        gemv=gemv,
        blocks_at_once=at_once,
        shared_bytes=shared_bytes,
        unused_bytes=unused_bytes,
        grid=grid,
    )


@functools.lru_cache(maxsize=4096)  # every layer asks the same
def tile_wgmma(
    card: Card, tuning: Tuning, layout: WeightLayout, columns: int, parts: int, part_tiles: int, rows: int
) -> WgmmaTiling:
    """The tiling of matmul_wgmma.cu: the block's shape and the split-K of the least estimated time."""
    units, most_rows = layout.units(columns), min(next_power_of_two(rows), 2048)  # like steps share a kernel
    k_slices = min(matmul_warps(card, tuning, layout, columns, rows), units) if tuning.deterministic else 0

    def work_tiles(warps: int, tokens: int, k_blocks: int, rows: int) -> int:
        return ceil_div(part_tiles, warps) * ceil_div(rows, tokens) * k_blocks

    def microseconds(choice: tuple[int, int, int]) -> float:
        """Fitted on an H200, to 34 matmuls of 64 to 2,048 tokens."""
        warps, tokens, k_blocks = choice
        waves = ceil_div(work_tiles(warps, tokens, k_blocks, most_rows), card.processors)
        multiplying = (
            parts * ceil_div(units, k_blocks) * layout.unit_columns / 128 * (0.2 + warps * (tokens + 64) / 2400)
        )
        reading = parts * part_tiles * units * layout.unit_bytes / 4.2e6
        if k_blocks > 1:
            finishing = parts * warps * tokens * (3 + k_blocks / 2) / 1000 + 1
        else:
            finishing = parts * warps * tokens * 3 / 1000
        return max(waves * multiplying, reading) + waves * finishing

    choices = [
        (warps, tokens, k_blocks)
        for warps, tokens in ([tuning.wgmma_shape] if tuning.wgmma_shape else WGMMA_SHAPES)
        for k_blocks in ((1, k_slices) if k_slices else (1, 2, 3, 4, 6, 8))
        if k_blocks == 1 or (k_blocks <= units and work_tiles(1, tokens, 1, max(rows, most_rows)) <= SPLIT_K_TILES)
    ]
    warps, tokens, k_blocks = min(choices, key=microseconds)
    stage_bytes = 2 * tokens * layout.unit_columns + warps * layout.unit_bytes
    stages = min((ring_limit(card, layout) - WGMMA_SPARE_BYTES) // stage_bytes, MAX_STAGES)
    grid = min(work_tiles(warps, tokens, k_blocks, rows), card.processors)
    shared_bytes = stages * stage_bytes + WGMMA_SPARE_BYTES + layout.grid_bytes
    return WgmmaTiling(
        warps=warps,
        tokens=tokens,
        k_slices=k_slices or k_blocks,
        split_k=k_blocks > 1,
        stages=stages,
        read_once=most_rows <= tokens,
        shared_bytes=shared_bytes,
        grid=grid,
    )


def tile_f32_matmul(card: Card, tuning: Tuning, columns: int, width: int, tokens: int) -> F32Tiling:
    """The tiling of matmul_f32.cu. To share a launch, it must have no more blocks than the card has multiprocessors."""
    threads = min(max(1 << (columns // 16).bit_length(), 32), F32_THREADS)
    octets = ceil_div(columns, 8 * threads)  # of a row, in each thread's registers
    if tokens > F32_TOKENS:
        rows = 4 if octets <= 2 else 1
        is_narrow = ceil_div(width, rows) * ceil_div(next_power_of_two(tokens), F32_TOKENS // 2) <= card.processors
        return F32Tiling(threads, rows, F32_TOKENS // 2 if is_narrow else F32_TOKENS, registers=128)
    most_rows = {1: 8, 2: 4}.get(octets, 1) if tokens <= tuning.fused_launch_rows else 0
    fitting = [
        (rows, own)
        for rows in range(1, most_rows + 1)
        for own in (1, 2, 4, 8)
        if own < 2 * tokens and ceil_div(width, rows) * ceil_div(tokens, own) <= card.processors
    ]
    # A token costs more than a row, which is read before the kernel's inputs are ready.
    rows, own = min(fitting, key=lambda shape: shape[0] + 2 * shape[1], default=(1, 1))
    return F32Tiling(threads, rows, own, registers=64 if (rows + own) * octets <= 5 else 128)


def ring_limit(card: Card, layout: WeightLayout) -> int:
    """The shared memory that a matmul's block has for its weights, inputs and sums."""
    return card.block_shared_bytes - MATMUL_STATIC_BYTES - layout.grid_bytes


def claim_sm(card: Card, tuning: Tuning, shared_bytes: int, grid: int, block_weights: int) -> int:
    """The shared memory to ask for besides, so that a block with many weights has a multiprocessor (SM) to itself.

    Under PDL a kernel takes the first SMs that come free, and may get two blocks on one and none on another. Asking for
    over half of the shared memory rules that out.
    """
    is_exclusive = grid <= card.processors and block_weights > tuning.exclusive_sm_weights
    return max(card.block_shared_bytes // 2 + 512 - shared_bytes, 0) if is_exclusive else 0
