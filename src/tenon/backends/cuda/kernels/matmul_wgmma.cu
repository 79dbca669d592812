// A warp-specialised GEMM on Hopper's WGMMA instructions: matmul.cu's work for many tokens. The input is as
// pack_activations.cu leaves it.
//
// A work tile is TOKENS tokens and a tile of weights for each of TILES consumer warps, of one part after the other.
// Those warps dequantise their weights in registers. Four producer warps keep a ring buffer in shared memory filled:
// one with inputs, and three with weights.
// A row's sum has K_SLICES split-K slices, in the order of matmul.cu with that many warps, so the bits are the same. If
// SPLIT_K, a work tile has only one slice, and the last warp to finish a tile adds the slices up.
#include "gemm_pipeline.cuh"
#include "operands.cuh"

constexpr int AT_ONCE = 2;         // chunks that are decoded, and then multiplied
constexpr int PAIRS = TOKENS / 4;  // of neighbouring outputs that a thread finishes
using Pair = Vector<float, 2>;

struct Args {
    void* output;
    const u8* matrix;
    const u8* input;
    Pair* partials;  // sums: [warp, or if SPLIT_K [token block, tile], PARTS, K_BLOCKS, PAIRS, lane]
    u32* arrivals;  // if SPLIT_K: [token block, tile], zero between kernels
    i64 tokens;
    Operands operands;
};

constexpr int TILES = WARPS - 4, ROW_BLOCKS = ceil_div(PART_TILES, TILES), SLABS = TOKENS / 64;
constexpr int K_BLOCKS = SPLIT_K ? K_SLICES : 1, PRODUCER_LANES = 3 * 32;
using Ring = GemmRing<TILES>;
static_assert(K_SLICES <= UNITS);
// With more than 64 tokens, the producers give most of their registers to the consumers.
constexpr int PRODUCER_REGISTERS = TILES == 8 ? 40 : 32, CONSUMER_REGISTERS = TILES == 8 ? 232 : 160;
static_assert(TOKENS == 64 || TILES == 8 || TILES == 12);

struct WorkTile {
    u32 k_block, token_block, row_block;

    INLINE WorkTile(u32 number, u32 token_blocks)
        : k_block(number % K_BLOCKS), token_block(number / K_BLOCKS % token_blocks),
          row_block(number / K_BLOCKS / token_blocks) {}
    INLINE int tile(int own) const { return row_block * TILES + own; }
};

// Calls action(work, part) for each of the block's work tiles.
template <class Action> INLINE void for_each_part(const Args& args, Action action) {
    const u32 token_blocks = ceil_div(args.tokens, TOKENS);
    ROLLED for (u32 number = blockIdx.x; number < ROW_BLOCKS * K_BLOCKS * token_blocks; number += gridDim.x)
        ROLLED for (int part = 0; part < PARTS; part++) action(WorkTile(number, token_blocks), part);
}

// Calls fill(work, part, unit) whenever a stage is free.
template <class Fill> INLINE void keep_filled(const Args& args, Ring& ring, Fill fill) {
    for_each_part(args, [&](const WorkTile& work, int part) {
        ROLLED for (int k_slice = 0; k_slice < K_SLICES / K_BLOCKS; k_slice++)
            ROLLED for (int unit = work.k_block + k_slice; unit < UNITS; unit += K_SLICES, ring.advance()) {
                ring.wait_until_emptied();
                fill(work, part, unit);
            }
    });
}

INLINE void fetch_inputs(const Args& args, Ring ring) {
    wait_for_inputs();
    keep_filled(args, ring, [&](const WorkTile& work, int, int unit) {
        const u8* from = args.input + i64(work.token_block * UNITS + unit) * Ring::INPUT_BYTES;
        if (lane_index() == 0) copy_bulk(ring.inputs(), from, Ring::INPUT_BYTES, ring.filled());
        __syncwarp();
    });
}

INLINE void fetch_weights(const Args& args, Ring ring) {
    const int first = ring.warp - TILES;
    keep_filled(args, ring, [&](const WorkTile& work, int part, int unit) {
        const u8* from = lane_source(args.matrix, part * PART_TILES + work.tile(first), unit, lane_index());
        UNROLL for (int later = 0; later < TILES; later += 3) {
            const int own = first + later;
            if ((TILES % 3 == 0 || own < TILES) && (PART_TILES % TILES == 0 || work.tile(own) < PART_TILES))
                fetch_from<READ_ONCE>(ring.weights(own), from + i64(later) * TILE_STEP, unit, lane_index());
        }
        signal_after_copies(ring.filled());
    });
    commit_copies();
    wait_for_copies<0>();
}

// A warp with no tile multiplies stale bytes, as the four of a warpgroup must stay together.
INLINE void multiply_unit(float (&sums)[SLABS][8][4], Ring& ring) {
    ring.wait_until_filled();
    UNROLL for (int first = 0; first < CHUNKS; first += AT_ONCE) {
        u32 weights[2 * AT_ONCE][4];
        UNROLL for (int chunk = 0; chunk < AT_ONCE; chunk++)
            decode_operands(weights + 2 * chunk, ring.weights(ring.warp), first + chunk);
        pin(weights);
        wgmma_fence();
        UNROLL for (int i = 0; i < 2 * AT_ONCE; i++)
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
                const int step = 2 * first + i, line = step / 4 * TOKENS + slab * 64;
                wgmma<HALF == BF16>(sums[slab], weights[i], ring.inputs(), line, step % 4);
            }
        wgmma_commit();
        wgmma_wait<0>();
    }
    release_stage(ring.emptied());
    ring.advance();
}

// A lane has rows g and g + 8 of its tokens. It trades one with a neighbour, and then has two adjacent rows.
INLINE Pair pair_up(const float (&sums)[SLABS][8][4], int pair) {
    const float(&own)[4] = sums[pair / 16][pair / 2 % 8];
    const float upper = own[pair % 2], lower = own[2 + pair % 2];
    const bool odd = lane_index() & 4;
    const float other = __shfl_xor_sync(ALL_LANES, odd ? upper : lower, 4);
    return {odd ? other : upper, odd ? lower : other};
}

INLINE bool is_last_warp(u32* arrivals) {
    random_delay();
    __threadfence();
    __syncwarp();
    const u32 earlier = lane_index() == 0 ? atomicInc(arrivals, K_BLOCKS - 1) : 0;
    const bool last = __shfl_sync(ALL_LANES, earlier, 0) == K_BLOCKS - 1;
    if (last) __threadfence();
    return last;
}

INLINE void finish(const Args& args, const float (&sums)[SLABS][8][4], const WorkTile& work, int part) {
    const int tile = work.tile(uniform_warp_index());
    if (tile >= PART_TILES) return;
    const int g = lane_index() / 4, column = tile * 16 + g + g % 2 * 7;
    const int first_token = work.token_block * TOKENS + lane_index() % 4 * 2;
    const auto token_of = [&](int pair) { return first_token + pair / 2 * 8 + pair % 2; };
    const int slot = SPLIT_K ? work.token_block * PART_TILES + tile : blockIdx.x * TILES + warp_index();
    const auto partials = [&](int part, int k_block, int pair) {
        Pair* const own = args.partials + slot * (PARTS * K_BLOCKS * PAIRS * 32) + lane_index();
        return own + ((part * K_BLOCKS + k_block) * PAIRS + pair) * 32;
    };
    if (SPLIT_K || part < PARTS - 1)
        UNROLL for (int pair = 0; pair < PAIRS; pair++) *partials(part, work.k_block, pair) = pair_up(sums, pair);
    if (part < PARTS - 1 || (SPLIT_K && !is_last_warp(args.arrivals + slot))) return;

    UNROLL for (int first = 0; first < PAIRS; first += 16) {  // loads are in flight together until a store comes
        Pair results[16];
        UNROLL for (int i = 0; i < 16; i++) {
            const int pair = first + i;
            const auto operands = load_operands<2>(args.operands, smaller(token_of(pair), args.tokens - 1), column);
            Pair parts[PARTS];
            UNROLL for (int k = 0; k < PARTS - !SPLIT_K; k++)
                UNROLL for (int k_block = 0; k_block < K_BLOCKS; k_block++) {
                    const Pair own = load_fresh_pair(partials(k, k_block, pair));
                    UNROLL for (int e = 0; e < 2; e++)
                        parts[k].at[e] = k_block ? parts[k].at[e] + own.at[e] : own.at[e];
                }
            if (!SPLIT_K) parts[PARTS - 1] = pair_up(sums, pair);
            UNROLL for (int e = 0; e < 2; e++) {
                float values[PARTS + OPERANDS];
                UNROLL for (int k = 0; k < PARTS; k++) values[k] = parts[k].at[e];
                UNROLL for (int k = 0; k < OPERANDS; k++) values[PARTS + k] = operands.of[k].at[e];
                results[i].at[e] = formula(values);
            }
        }
        UNROLL for (int i = 0; i < 16; i++)
            if (token_of(first + i) < args.tokens)
                store_values(Type(OUTPUT), args.output, i64(token_of(first + i)) * STRIDE + column, results[i]);
    }
}

INLINE void multiply(const Args& args, Ring ring) {
    wait_for_inputs();
    for_each_part(args, [&](const WorkTile& work, int part) {
        float totals[SLABS][8][4] = {};
        ROLLED for (int k_slice = 0; k_slice < K_SLICES / K_BLOCKS; k_slice++) {
            float sums[SLABS][8][4] = {};
            UNROLL for (int slab = 0; slab < SLABS; slab++) pin(sums[slab]);
            ROLLED for (int unit = work.k_block + k_slice; unit < UNITS; unit += K_SLICES) multiply_unit(sums, ring);
            UNROLL for (int slab = 0; slab < SLABS; slab++) {
                pin(sums[slab]);
                UNROLL for (int i = 0; i < 32; i++) {
                    float& total = totals[slab][i / 4][i % 4];
                    total = K_SLICES > K_BLOCKS ? total + sums[slab][i / 4][i % 4] : sums[slab][i / 4][i % 4];
                }
            }
        }
        finish(args, totals, work, part);
    });
}

KERNEL(1) {
    let_next_kernel_start();
    const Ring ring;
    ring.initialise(PRODUCER_LANES + 1, TILES);
    if (ring.warp >= TILES) {
        if constexpr (TOKENS > 64) keep_registers<PRODUCER_REGISTERS>();
        if (ring.warp == TILES + 3) fetch_inputs(args, ring);
        else fetch_weights(args, ring);
    } else {
        if constexpr (TOKENS > 64) take_registers<CONSUMER_REGISTERS>();
        multiply(args, ring);
    }
}
