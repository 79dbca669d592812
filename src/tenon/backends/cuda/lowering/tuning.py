"""Every choice about the kernels that measuring can settle."""

from dataclasses import dataclass, replace

from tenon.backends.cuda.runtime.device import Card

TOKEN_TILES = 1, 8, 16, 32, 64  # matmul.cu has a kernel for each
ANY = 1 << 30  # number of tokens


@dataclass(frozen=True)
class Tuning:
    """The kernels' parameters. Each must be in spaces.py: in a space of the tuner's, or among the UNTUNED."""

    fused: bool = True
    deterministic: bool = False  # batch invariance: a token gets the same bits in any step
    pdl: bool = True  # programmatic dependent launch: from Hopper on, a kernel fetches weights while the last one runs
    fused_launch_rows: int = 16  # from Hopper on, a decoding step of up to this many rows has horizontal fusion
    fused_ungrouped_tokens: int = 4  # then this stands for `ungrouped_tokens`, since a top-k costs no launch
    fused_ungrouped_load: float = 0.5  # or twice as many, if an expert's mean load is no more than this
    small_matrix_bytes: int = 3_500_000  # a smaller matrix beside experts has `batch_warps`, to share their blocks
    staged_row_bytes: int = 72 << 10  # and row-wise ops start by copying so much of what they read to shared memory
    packed_rows: int = 16  # a step of up to this many rows can read bf16 matrices in 12 bits
    least_packed_bytes: int = 30 << 20  # a smaller matrix loses more by the unpacking than it saves in reading
    gemv_registers: int = 200  # one token's bf16 matrix waits in registers, if a thread needs no more than these
    # A matmul of up to these many tokens is matmul.cu. Above, it goes to cuBLAS, with any matrix dequantised first.
    mma_dense_tokens: int = 32
    mma_quantised_tokens: int = 64
    # But on Hopper it goes to matmul_wgmma.cu, up to these many. For quantised weights that takes over earlier.
    wgmma_dense_tokens: int = 64
    wgmma_quantised_tokens: int = 1024
    wgmma_after_quantised_tokens: int = 16
    wgmma_shape: tuple[int, int] | None = None  # one of WGMMA_SHAPES, instead of the one that fills the card best
    dequantised_bytes: int = 256 << 20  # how much of a matrix is dequantised for cuBLAS at a time
    # A matmul's warps fix the order of its sums, so a deterministic one has `batch_warps` for one token too.
    single_warps: int = 16
    batch_warps: int = 8
    dense_ring_bytes: int = 96 << 10  # of weights on their way to a block
    packed_ring_bytes: int = 200 << 10  # if bulk copies fill it, and the block has a multiprocessor to itself
    bulk_tokens: int = 16  # on Hopper, those fetch packed weights for up to so many tokens
    bulk_steps: int = 2  # for one token, they bring each warp this many units at a time
    bulk_flight_bytes: int = 96 << 10  # of bulk copies that are on their way to a block at once
    producer_warps: int = 4  # that start them
    quantised_ring_bytes: int = 64 << 10
    exclusive_sm_weights: int = 64 << 10  # a block that has more weights than this keeps its multiprocessor to itself
    exclusive_sm_share: float = 0.5  # as does, on Hopper, any of one token's if they need over this share of them
    roomy_bits: int = 6  # and then takes all its registers too, to decode weights of up to this many bits
    f32_kernel_tokens: int = 16  # f32 matmuls, which are routers, go to cuBLAS above this,
    f32_kernel_outputs: int = 4096  # if they also have more outputs than this in all,
    bf16x3_after_tokens: int = 1024  # and on Hopper, to matmul_bf16x3.cu above this
    ungrouped_tokens: int = 1  # up to here each token streams its own experts; more are sorted by expert
    expert_warps: int = 16
    expert_ring_bytes: int = 64 << 10
    # Sorted tokens go through an expert in groups. These are a block's (warps, tiles for each warp, stages) for groups
    # of up to 32, which are bound by memory, and for larger ones, which are bound by the tensor cores.
    small_groups: tuple[int, int, int] = 4, 2, 4
    large_groups: tuple[int, int, int] = 8, 4, 4
    group_slack: float = 2  # a group has room for this many times the mean load of an expert,
    low_bit_group_tokens: int = 64  # or at most this many, for formats of under 8 bits
    high_bit_group_tokens: int = 128  # and for the others, whose weights cost more to fetch again
    # On Hopper, groups go to moe_wgmma.cu above this mean load, or twice that for 16-bit weights,
    wgmma_expert_load: float = 16
    wgmma_expert_waves: float = 1  # if their work tiles fill the card this many times
    # FP8 weights get FP8 activations above so many tokens, and experts from this mean load on.
    fp8_activations: bool = False
    fp8_after_tokens: int = 64
    fp8_expert_load: float = 16
    fp8_attention_rows: int = 512  # above so many, attention rounds its own output to FP8
    fp8_cluster_rows: int = 4096  # from so many on, pairs of an FP8 matmul's blocks share their weights
    fp8_wgmma: bool = True  # without it, Hopper's FP8 matmuls are those of the other cards
    fp8_cublas: bool = False  # with it, any card's are those of a B200
    fp8_cublas_expert_load: float = 256  # stands for `fp8_expert_load` there, as each expert is copied first
    fp8_panels: tuple[int, int] | None = None  # one of PANEL_SHAPES, instead of the one that fills the card best
    vector_rows: int = 512  # above so many rows, row-wise kernels take four columns at a time
    decode_warps: int = 4  # of decode attention
    small_batch_decode_warps: int = 8  # the same in a step of up to 8 tokens, which cannot fill the card
    large_batch_decode_warps: int = 2  # and in one of 1,024 sequences or more, whose contexts have few pages each
    split_pages: int = 8  # the fewest pages that are worth a KV split
    wgmma_attention: bool = True  # without it, Hopper's prefill attention is that of the other cards
    flash_mma_row_tiles: int = 2  # of 16 queries, for each warp of flash_attention_mma.cu; heads of over 128 have one
    flash_mma_keys: int = 0  # in its blocks; with 0, as many as let two of those share a multiprocessor
    prefill_warps: int = 8  # of attention_prefill.cu
    prefill_stages: int = 3  # of its pipeline, and of flash_attention_wgmma.cu's
    prefill_splits: int = 16  # the most KV splits of a short prefill

    def edges(self) -> set[int]:
        """Token counts whose steps, between them, use every kernel. A size of MoE group serves a factor of two."""
        limits = self.mma_dense_tokens, self.mma_quantised_tokens, self.f32_kernel_tokens, self.ungrouped_tokens
        wgmma = self.wgmma_dense_tokens, self.wgmma_quantised_tokens, self.wgmma_after_quantised_tokens
        fused = [rows for rows in (2, 4) if rows <= self.fused_launch_rows]
        return {*TOKEN_TILES, *fused, 128, 256, 512, 1024, *(limit for limit in (*limits, *wgmma) if limit)}

    def for_card(self, card: Card) -> "Tuning":
        """This tuning with horizontal fusion and what goes with it, or without them before Hopper."""
        if not card.is_hopper_or_later:
            return replace(self, fused_launch_rows=0)
        fused = min(self.fused_ungrouped_tokens, self.fused_launch_rows) if self.ungrouped_tokens else 0
        return replace(self, ungrouped_tokens=max(self.ungrouped_tokens, fused))

    def for_batch_invariance(self) -> "Tuning":
        """This tuning with only those kernels whose sums have one order for any number of tokens."""
        return replace(
            self, wgmma_dense_tokens=ANY, wgmma_quantised_tokens=ANY, f32_kernel_tokens=ANY, ungrouped_tokens=0
        )
