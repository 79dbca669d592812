"""What the tuner may choose for each kind of fused op. A parameter is a field of `Tuning`, set for that op alone."""

from tenon.backends.cuda.lowering.fp8_tiling import PANEL_SHAPES
from tenon.backends.cuda.lowering.tiling import WGMMA_SHAPES
from tenon.backends.cuda.lowering.tuning import ANY
from tenon.backends.tuned.keys import BATCH, DECODE, EVERY_STEP, PREFILL, Parameter, Space

RING_BYTES = 32 << 10, 64 << 10, 96 << 10, 128 << 10
EXCLUSIVE_SM_WEIGHTS = 0, 64 << 10, 1 << 40  # always, by size, never
FEW_ROWS, MANY_ROWS = (DECODE, BATCH), (BATCH, PREFILL)

# The values of the fields that are not whole numbers. The parameter is an index into them.
LISTED: dict[str, tuple[object, ...]] = {
    "exclusive_sm_share": (0, 0.5, 1),
    "wgmma_shape": (None, *WGMMA_SHAPES),
    "fp8_panels": (None, *PANEL_SHAPES),
    "small_groups": ((4, 2, 4), (4, 2, 2), (4, 4, 4), (8, 2, 4)),
    "large_groups": ((8, 4, 4), (8, 4, 3), (8, 2, 4), (4, 4, 4)),
    "fused_ungrouped_load": (0, 0.5, 1),
}


def _listed(name: str, *buckets: str) -> dict[str, Parameter]:
    return {name: Parameter(tuple(range(len(LISTED[name]))), buckets)}


SPACES: dict[str, Space] = {
    "matmul": {
        "single_warps": Parameter((4, 8, 16), (DECODE,)),
        "batch_warps": Parameter((4, 8, 16), (BATCH,)),
        "dense_ring_bytes": Parameter(RING_BYTES, FEW_ROWS),
        "quantised_ring_bytes": Parameter(RING_BYTES, FEW_ROWS),
        "exclusive_sm_weights": Parameter(EXCLUSIVE_SM_WEIGHTS, FEW_ROWS),
        **_listed("exclusive_sm_share", DECODE),
        "packed_ring_bytes": Parameter((64 << 10, 96 << 10, 150 << 10, 200 << 10), FEW_ROWS),
        "gemv_registers": Parameter((0, 128, 200), (DECODE,)),
        "small_matrix_bytes": Parameter((0, 3_500_000, 16_000_000), (DECODE,)),
        "bulk_tokens": Parameter((0, 1, 8, 16), FEW_ROWS),
        "bulk_steps": Parameter((1, 2, 4), (DECODE,)),
        "bulk_flight_bytes": Parameter((48 << 10, 72 << 10, 96 << 10, 200 << 10), FEW_ROWS),
        "producer_warps": Parameter((1, 2, 4), FEW_ROWS),
        "roomy_bits": Parameter((0, 6, 8), (DECODE,)),
        "mma_dense_tokens": Parameter((16, 32), (BATCH,)),
        "mma_quantised_tokens": Parameter((8, 32, 64), (BATCH,), partner="wgmma_after_quantised_tokens"),
        "wgmma_after_quantised_tokens": Parameter((8, 16, 32), (BATCH,)),
        "wgmma_dense_tokens": Parameter((64, ANY), (PREFILL,)),
        "wgmma_quantised_tokens": Parameter((64, 1024, ANY), (PREFILL,)),
        "dequantised_bytes": Parameter((16 << 20, 64 << 20, 256 << 20), (PREFILL,)),
        **_listed("wgmma_shape", *MANY_ROWS),
        **_listed("fp8_panels", PREFILL),
    },
    "experts": {
        "expert_ring_bytes": Parameter(RING_BYTES, (DECODE,)),
        "exclusive_sm_weights": Parameter(EXCLUSIVE_SM_WEIGHTS, (DECODE,)),
        "expert_warps": Parameter((8, 16), (DECODE,)),
        "wgmma_expert_load": Parameter((4, 16, 64, ANY), (PREFILL,)),
        "wgmma_expert_waves": Parameter((0, 1, 4), (PREFILL,)),
        **_listed("small_groups", *MANY_ROWS),
        **_listed("large_groups", PREFILL),
        "group_slack": Parameter((1, 2, 4), MANY_ROWS),
        "low_bit_group_tokens": Parameter((32, 64, 128), (PREFILL,)),
        "high_bit_group_tokens": Parameter((32, 64, 128), (PREFILL,)),
    },
    "attention": {
        "small_batch_decode_warps": Parameter((2, 4, 8), (DECODE,)),
        "decode_warps": Parameter((2, 4, 8), (BATCH,)),
        "prefill_stages": Parameter((2, 3, 4), (PREFILL,)),
        "flash_mma_keys": Parameter((0, 32, 64), (PREFILL,)),
        "prefill_splits": Parameter((1, 4, 16), (PREFILL,)),
    },
    # Not a fused op, but what all of them must agree on.
    "graph": {
        "pdl": Parameter((0, 1), (EVERY_STEP,)),
        "split_pages": Parameter((4, 8, 16), (EVERY_STEP,)),
        "fused_launch_rows": Parameter((0, 1, 16), (EVERY_STEP,)),
        "packed_rows": Parameter((0, 16), (EVERY_STEP,)),
        "least_packed_bytes": Parameter((8 << 20, 30 << 20), (EVERY_STEP,)),
        "staged_row_bytes": Parameter((0, 72 << 10), (EVERY_STEP,)),
        "vector_rows": Parameter((512, ANY), (EVERY_STEP,)),
        "ungrouped_tokens": Parameter((1, 16), (EVERY_STEP,)),
        "fused_ungrouped_tokens": Parameter((4, 8, 16), (EVERY_STEP,)),
        **_listed("fused_ungrouped_load", EVERY_STEP),
        "f32_kernel_tokens": Parameter((8, 16), (EVERY_STEP,)),
        "bf16x3_after_tokens": Parameter((1024, ANY), (EVERY_STEP,)),
        "prefill_warps": Parameter((4, 8), (EVERY_STEP,)),
        "flash_mma_row_tiles": Parameter((1, 2), (EVERY_STEP,)),
    },
}
# Every other field of `Tuning`, and why the tuner leaves it alone.
UNTUNED = {
    "it changes the results' precision, or what is promised of them": (
        "deterministic",
        "fp8_activations",
        "fp8_after_tokens",
        "fp8_expert_load",
        "fp8_attention_rows",
        "fp8_cublas_expert_load",
    ),
    "it lets tests reach the plain kernels, or another card's": (
        "fused",
        "fp8_wgmma",
        "fp8_cublas",
        "wgmma_attention",
        "f32_kernel_outputs",
    ),
    "none of the steps that the tuner times can show it": ("large_batch_decode_warps",),
    "it matters at the power limit, which short steps do not reach": ("fp8_cluster_rows",),
}
# The parameters that mean nothing for the other kind of weights.
DENSE_ONLY = {
    "dense_ring_bytes",
    "gemv_registers",
    "bulk_tokens",
    "bulk_steps",
    "bulk_flight_bytes",
    "producer_warps",
    "packed_ring_bytes",
    "mma_dense_tokens",
    "wgmma_dense_tokens",
}
QUANTISED_ONLY = {
    "quantised_ring_bytes",
    "roomy_bits",
    "mma_quantised_tokens",
    "wgmma_after_quantised_tokens",
    "wgmma_quantised_tokens",
    "dequantised_bytes",
    "fp8_panels",
}
# A kind's own kernels, which an editor may change.
FILES = {
    "matmul": ("matmul.cu", "gemv_registers.cu", "matmul_wgmma.cu"),
    "experts": ("moe_gemv.cu", "moe_grouped_gemm.cu", "moe_wgmma.cu"),
    "attention": (
        "attention_decode.cu",
        "attention_prefill.cu",
        "flash_attention_mma.cu",
        "flash_attention_wgmma.cu",
        "flash_latent_wgmma.cu",
    ),
}
