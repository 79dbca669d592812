"""How the experts' kernels are tiled for one GPU, and for which steps Hopper's own is the faster."""

from dataclasses import dataclass

from tenon.backends.cuda.lowering.tiling import MATMUL_STATIC_BYTES, MAX_STAGES, WGMMA_SPARE_BYTES, claim_sm, ring_limit
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.cuda.runtime.weight_layouts import TILE_ROWS, WeightLayout, layout_of, tiles_for
from tenon.backends.cuda.runtime.weights import Stack
from tenon.util.maths import ceil_div, next_power_of_two

GROUP_TOKENS = 16, 32, 64, 128  # moe_grouped_gemm.cu has a kernel for each
MAX_GROUP_SUMS = 128  # in a thread's registers
# The rest are moe_wgmma.cu's.
PRODUCER_WARPS = 4
LEAST_STAGES = 3
SMALLER_GROUP_SIZES = 32, 64, 96, 128  # each is a copy of the kernel's main loop, which takes time to compile
LARGEST_GROUP, CRAMPED_LARGEST_GROUP = 160, 144  # above 128, so that a mean load of 128 seldom takes two groups
# Up to this load, decoding the weights takes longer than multiplying them, so smaller groups leave room for more warps.
LIGHT_LOAD, LIGHT_GROUP_SIZES = 16, (16, 24, 32, 48, 64)


@dataclass(frozen=True)
class ExpertTiling:
    """The constants of kernels/moe_gemv.cu."""

    warps: int
    stages: int
    max_tiles: int
    shared_bytes: int
    unused_bytes: int
    grid: int


@dataclass(frozen=True)
class GroupTiling:
    """The constants of kernels/moe_grouped_gemm.cu."""

    tokens: int
    warps: int
    row_tiles: int
    stages: int
    read_once: bool
    blocks_at_once: int
    shared_bytes: int
    row_blocks: int


@dataclass(frozen=True)
class MoeWgmmaTiling:
    """The constants of kernels/moe_wgmma.cu."""

    warps: int
    group_sizes: tuple[int, ...]
    stages: int
    shared_bytes: int
    row_blocks: int


def tile_experts(
    card: Card,
    tuning: Tuning,
    layout: WeightLayout,
    columns: int,
    parts: int,
    tiles: int,
    top_k: int,
    weighted_sum: bool,
    own_inputs: bool,
) -> ExpertTiling:
    """The tiling of moe_gemv.cu."""
    slots = top_k if weighted_sum else 1
    units = layout.units(columns)
    warps = tuning.expert_warps
    beside_ring = (slots if own_inputs else 1) * 2 * units * layout.unit_columns + (2 * parts + 3) * warps * 64
    room = ring_limit(card, layout) - beside_ring
    while warps > max(slots - 1, 4) and (
        2 * warps * layout.unit_bytes > room or warps >= 2 * tiles * slots * parts * units
    ):
        warps //= 2

    # A thread finishes one output, which limits a block's tiles. The blocks fill the card evenly.
    most_tiles = 2 * warps // slots
    row_blocks_at_once = max(card.processors * slots // top_k, 1)
    row_blocks = min(ceil_div(tiles, most_tiles * row_blocks_at_once) * row_blocks_at_once, tiles)
    max_tiles = ceil_div(tiles, row_blocks)
    grid = row_blocks * top_k // slots

    strips = max_tiles * slots * parts
    while tuning.deterministic and warps >= max(2 * strips, 8):  # each has whole strips
        warps //= 2
    stage_bytes = warps * layout.unit_bytes
    stages = max(
        min(min(tuning.expert_ring_bytes, room) // stage_bytes, ceil_div(strips * units, warps), MAX_STAGES), 1
    )
    shared_bytes = stages * stage_bytes + beside_ring + layout.grid_bytes
    unused_bytes = claim_sm(card, tuning, shared_bytes, grid, strips * TILE_ROWS * columns)
    return ExpertTiling(
        warps=warps, stages=stages, max_tiles=max_tiles, shared_bytes=shared_bytes, unused_bytes=unused_bytes, grid=grid
    )


def tile_groups(card: Card, tuning: Tuning, layout: WeightLayout, parts: int, tiles: int, load: float) -> GroupTiling:
    """The tiling of moe_grouped_gemm.cu. `load` is the mean number of tokens for an expert."""
    most = tuning.low_bit_group_tokens if layout.low_bits < 8 else tuning.high_bit_group_tokens
    limit = ring_limit(card, layout)
    sizes = [size for size in GROUP_TOKENS if 3 * (2 * size * layout.unit_columns + 8 * layout.unit_bytes) <= limit]
    tokens = next((size for size in sizes if size >= min(tuning.group_slack * load, most)), sizes[-1])
    warps, row_tiles, stages = tuning.small_groups if tokens <= 32 else tuning.large_groups
    row_tiles = max(min(row_tiles, MAX_GROUP_SUMS * 2 // tokens), parts)

    def stage_bytes() -> int:
        return 2 * tokens * layout.unit_columns + warps * row_tiles * layout.unit_bytes

    def row_blocks() -> int:
        return ceil_div(tiles * parts, warps * row_tiles)

    # Smaller blocks, if there is no room for a pipeline, or if a fifth of the warps would have no tiles.
    while (
        3 * stage_bytes() > limit or row_blocks() * warps * row_tiles > 1.25 * tiles * parts
    ) and warps * row_tiles > 8:
        if row_tiles > 2:
            row_tiles //= 2
        else:
            warps //= 2
    stages = max(min(stages, limit // stage_bytes()), 2)
    limit_of_two = limit - MATMUL_STATIC_BYTES - layout.grid_bytes
    if 2 * 3 * stage_bytes() <= limit_of_two and row_tiles * tokens <= MAX_GROUP_SUMS:
        # With two blocks on a multiprocessor, one works while the other starts or ends.
        stages = min(stages, limit_of_two // (2 * stage_bytes()))
        blocks = 2
    else:
        blocks = 1
    return GroupTiling(
        tokens=tokens,
        warps=warps,
        row_tiles=row_tiles,
        stages=stages,
        read_once=load < tokens,
        blocks_at_once=blocks,
        shared_bytes=stages * stage_bytes() + layout.grid_bytes,
        row_blocks=row_blocks(),
    )


def tile_moe_wgmma(card: Card, weights: Stack, top_k: int, rows: int) -> MoeWgmmaTiling:
    """The tiling for stacks of experts that are multiplied together, such as gate and up."""
    layout = layout_of(weights[0].format)

    def tiling(consumer_warps: int, group_sizes: tuple[int, ...]) -> MoeWgmmaTiling:
        beside_ring = WGMMA_SPARE_BYTES + 512 * consumer_warps + layout.grid_bytes  # each warp transposes its outputs
        stage_bytes = 2 * group_sizes[-1] * layout.unit_columns + 2 * consumer_warps * layout.unit_bytes
        stages = min((card.block_shared_bytes - beside_ring) // stage_bytes, MAX_STAGES)
        return MoeWgmmaTiling(
            warps=consumer_warps + PRODUCER_WARPS,
            group_sizes=group_sizes,
            stages=stages,
            shared_bytes=beside_ring + stages * stage_bytes,
            row_blocks=ceil_div(len(weights) * tiles_for(weights[0].shape[1]), 2 * consumer_warps),
        )

    cramped = tiling(8, (*SMALLER_GROUP_SIZES, CRAMPED_LARGEST_GROUP))
    if layout.dense:  # the producer of 16-bit weights leaves the consumers fewer registers
        return cramped
    choices = [tiling(12, LIGHT_GROUP_SIZES)] if _load(weights, top_k, rows) <= LIGHT_LOAD else []
    choices.append(tiling(8, (*SMALLER_GROUP_SIZES, LARGEST_GROUP)))
    return next((choice for choice in choices if choice.stages >= LEAST_STAGES), cramped)


def wgmma_pays(card: Card, tuning: Tuning, weights: Stack, top_k: int, rows: int) -> bool:
    """Whether moe_wgmma.cu is faster than moe_grouped_gemm.cu for a step of so many rows."""
    tiling, load = tile_moe_wgmma(card, weights, top_k, rows), _load(weights, top_k, rows)
    least_load = tuning.wgmma_expert_load * (2 if layout_of(weights[0].format).dense else 1)
    if tiling.group_sizes == LIGHT_GROUP_SIZES:
        least_load /= 2
    work_tiles = weights[0].shape[0] * tiling.row_blocks * max(load / tiling.group_sizes[-1], 1)
    return load >= least_load and work_tiles >= tuning.wgmma_expert_waves * card.processors


def _load(weights: Stack, top_k: int, rows: int) -> float:
    """An expert's mean load at the power of two below the rows, so that `Tuning.edges` still shows every kernel."""
    return next_power_of_two(rows) // 2 * top_k / weights[0].shape[0]
