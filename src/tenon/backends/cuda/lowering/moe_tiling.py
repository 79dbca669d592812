"""How the experts' grouped GEMM is tiled on Hopper, and for which steps it is the faster one."""

from dataclasses import dataclass

from tenon.backends.cuda.lowering.tiling import MAX_STAGES, WGMMA_SPARE_BYTES, Tuning
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.cuda.runtime.weight_layouts import layout_of, tiles_for
from tenon.backends.cuda.runtime.weights import Stack
from tenon.util.maths import ceil_div

PRODUCER_WARPS = 4
LEAST_STAGES = 3
SMALLER_GROUP_SIZES = 32, 64, 96, 128  # each is a copy of the kernel's main loop, which takes time to compile
LARGEST_GROUP, CRAMPED_LARGEST_GROUP = 160, 144  # above 128, so that a mean load of 128 seldom takes two groups
# Up to this load, decoding the weights takes longer than multiplying them, so smaller groups leave room for more warps.
LIGHT_LOAD, LIGHT_GROUP_SIZES = 16, (16, 24, 32, 48, 64)


@dataclass(frozen=True)
class MoeWgmmaTiling:
    """The constants of kernels/moe_wgmma.cu."""

    warps: int
    group_sizes: tuple[int, ...]
    stages: int
    shared_bytes: int
    row_blocks: int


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
    return (1 << (rows - 1).bit_length()) // 2 * top_k / weights[0].shape[0]
