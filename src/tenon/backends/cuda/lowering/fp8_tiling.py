"""Which matmuls round their activations to FP8, and how their kernels are tiled. kernels/fp8_gemm.cuh has the terms."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from tenon.backends.cuda.fusion.row_ops import Experts, Matmul
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.lowering.tiling import WGMMA_SPARE_BYTES
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.cuda.runtime.fp8_scaling import Scaling
from tenon.backends.cuda.runtime.kernel import Constant
from tenon.backends.cuda.runtime.weight_layouts import tiles_for
from tenon.backends.cuda.runtime.weights import Stack
from tenon.formats.quant import fp8
from tenon.util.maths import ceil_div, next_power_of_two

TOKENS = 128  # of a block
GROUP_SIZES = 64, TOKENS  # a warpgroup with none of an expert's tokens rests
# A block's panels, and their rows.
PANEL_SHAPES = (2, 128), (2, 96), (1, 128), (2, 64), (1, 96), (1, 64), (2, 32), (1, 32)
MAX_STAGES = 8
TILED_STEPS = range(TOKENS, 2048 + 1, TOKENS)  # each has the tiling that fills the card; larger steps have the last's


@dataclass(frozen=True)
class Fp8Tiling:
    wgmma: bool
    panels: int
    panel_rows: int
    stages: int

    @property
    def threads(self) -> int:
        return 2 * TOKENS + 128 * self.wgmma

    @property
    def shared_bytes(self) -> int:
        return self.stages * _stage_bytes(self.panels * self.panel_rows) + WGMMA_SPARE_BYTES * self.wgmma

    def row_blocks(self, parts: int, width: int) -> int:
        return ceil_div(parts * width, self.panels * self.panel_rows)

    def constants(self) -> dict[str, Constant]:
        return {**vars(self), "tokens": TOKENS}


def has_fp8_arithmetic(card: Card, tuning: Tuning) -> bool:
    """Batch invariance rules it out, as a step of few tokens keeps 16-bit activations."""
    return card.has_fp8 and tuning.fp8_activations and not tuning.deterministic


def has_fp8_wgmma(card: Card, tuning: Tuning) -> bool:
    return card.has_warpgroups and tuning.fp8_wgmma


def takes_fp8(card: Card, tuning: Tuning, fused: Matmul | Experts, rows: int) -> bool:
    """Whether a matmul of so many rows goes to our FP8 kernels. One of a few is bound by memory.

    Experts go by the power of two below the rows, so that the steps of `Tuning.edges` still show every kernel.
    """
    if not (has_fp8_arithmetic(card, tuning) and _is_fp8(fused) and rows > tuning.fp8_after_tokens):
        return False
    if _leaves_fp8_to_cublas(card, tuning):
        return False
    if isinstance(fused, Experts):
        experts, width, _ = fused.weights[0].shape
        return width % 8 == 0 and next_power_of_two(rows) // 2 * fused.ids.width / experts >= tuning.fp8_expert_load
    return True


def takes_cublas_fp8(card: Card, tuning: Tuning, scaling: Scaling, rows: int) -> bool:
    """Whether a matmul goes to cuBLASLt in FP8. Only Hopper's has scales for blocks, and none has them for groups."""
    return _leaves_fp8_to_cublas(card, tuning) and scaling == Scaling.BY_ROW and rows > tuning.fp8_after_tokens


def fp8_part_tiles(targets: Iterable[Target]) -> dict[Stack, int]:
    """The matrices that may be multiplied in FP8, and the tiles in each of their parts or experts."""
    return {
        fused.weights: tiles_for(fused.output.width if isinstance(fused, Matmul) else fused.weights[0].shape[1])
        for target in targets
        for fused in target.program.fused_ops
        if isinstance(fused, Matmul | Experts) and _is_fp8(fused) and has_fp8_arithmetic(target.card, target.tuning)
    }


def tile_fp8_experts(card: Card, tuning: Tuning) -> Fp8Tiling:
    return _tiling(card, tuning, *PANEL_SHAPES[0])


@functools.lru_cache(maxsize=4096)  # every layer asks the same
def tile_fp8_matmul(
    card: Card, tuning: Tuning, scaling: Scaling, columns: int, parts: int, width: int, rows: int, fp8_output: bool
) -> Fp8Tiling:
    """The tiling of the least estimated time."""
    token_blocks = ceil_div(min(rows, TILED_STEPS[-1]), TOKENS)

    def cycles(tiling: Fp8Tiling) -> float:
        height = tiling.panels * tiling.panel_rows
        waves = ceil_div(token_blocks * tiling.row_blocks(parts, width), card.processors)
        stage = max(4 * height + 100 * tiling.panels, 2.4 * (height + TOKENS))
        return waves * (stage * columns / fp8.BLOCK + 12 * height + 500)

    shapes = [
        (panels, panel_rows)
        for panels, panel_rows in PANEL_SHAPES
        if panels % parts == 0
        and (scaling != Scaling.BY_BLOCK or fp8.BLOCK % panel_rows == 0)
        and (not fp8_output or panels * panel_rows % (parts * fp8.BLOCK) == 0)
    ]
    shapes = [tuning.fp8_panels] if tuning.fp8_panels in shapes else shapes
    return min((_tiling(card, tuning, *shape) for shape in shapes), key=cycles)


def _leaves_fp8_to_cublas(card: Card, tuning: Tuning) -> bool:
    """A B200 and its kin have FP8 only in instructions of their own. For mma.sync, they would widen it to f16."""
    return card.architecture.startswith(("sm_10", "sm_11")) or tuning.fp8_cublas


def _tiling(card: Card, tuning: Tuning, panels: int, panel_rows: int) -> Fp8Tiling:
    wgmma = has_fp8_wgmma(card, tuning)
    room = card.block_shared_bytes - WGMMA_SPARE_BYTES * wgmma  # 99 kB hold just two of the largest stages
    return Fp8Tiling(wgmma, panels, panel_rows, min(room // _stage_bytes(panels * panel_rows), MAX_STAGES))


def _stage_bytes(weight_rows: int) -> int:
    return (TOKENS + weight_rows) * (fp8.BLOCK + 4)


def _is_fp8(fused: Matmul | Experts) -> bool:
    return bool(fused.matrices()) and fused.weights[0].format == "fp8"
