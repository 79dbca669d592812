// What the two decode attention kernels share: a token's own heads, straight from their projections.
// Block (x, y) has up to 8 query heads of one KV head, and KV split y of some token.
#pragma once
#include "attention.cuh"

// A softmax over part of the context, for one head.
struct alignas(8) Partial {
    float max_score, total, acc[DIM];
};

struct Args {
    void* output;
    u8* cache;
    const Split* splits;
    const int* block_tables;
    Partial* partials;
    u32* arrivals;  // [split, gridDim.x], zero between kernels
    QkvInputs qkv;
    Extras extras;
};

constexpr int BLOCKS_PER_KV_HEAD = ceil_div(GROUP, 8);
constexpr int OWN = smaller(GROUP, 8);       // query heads in a block
constexpr int KEY = OWN, VALUE = OWN + 1;    // among a block's heads, after the queries
constexpr int QUERY_LOADS = ceil_div(OWN * DIM, THREADS);
static_assert(!PLAIN_ROWS && (HAS_KEYS || STORED));

INLINE int own_kv_head() { return blockIdx.x / BLOCKS_PER_KV_HEAD; }
INLINE int first_own_head() { return own_kv_head() * GROUP + blockIdx.x % BLOCKS_PER_KV_HEAD * 8; }
INLINE int count_own_heads() { return smaller(GROUP - blockIdx.x % BLOCKS_PER_KV_HEAD * 8, OWN); }

// A warp starts to copy the keys or the values of page `number`, unless that is -1. Of its keys, only the first
// `tokens` matter.
INLINE void fetch_side(u8* page, const u8* cache, int number, int side, int tokens = PAGE_TOKENS) {
    if (number >= 0) {
        const u8* from = cache + page_offset(number, own_kv_head());
        UNROLL for (int at = side * SIDE_BYTES; at < (side + 1) * SIDE_BYTES; at += 512)
            if (side || at < ceil_div(tokens, 8) * (SIDE_BYTES / 4))
                stream_async(page + at + lane_index() * 16, from + at + lane_index() * 16);
    }
    commit_copies();
}

// In shared memory. Its methods are for the whole block.
struct OwnHeads {
    Octet octets[9][PADDED_DIM / 8];  // of the queries, and then of the key
    RopeAngles angles;
    float norms[2 + NORMED[2]][DIM], sinks[OWN];
    alignas(16) float cached[2][DIM];  // the key and the value, as the cache would give them back

    // Asks for the weights of `prepare`, while the block is still finding its pages.
    static INLINE void warm(const Args& args) {
        const int i = threadIdx.x * 8;
        UNROLL for (int which = 0; which < 3; which++)
            if (NORMED[which] && i < DIM) prefetch(args.qkv.norms[which] + i);
        if (i < ROTARY_PAIRS) prefetch(args.qkv.frequencies + i);
        if (SINKS && i < HEADS) prefetch(args.extras.sinks + i);
    }

    // Loads what needs no input: the angles, the norms' weights and the sinks. All are on their way together.
    INLINE void prepare(const Args& args, const Split& split) {
        constexpr int EACH = ceil_div(DIM, THREADS);
        float gains[3][EACH];
        const auto for_gains = [&](auto action) {
            UNROLL for (int which = 0; which < 3; which++)
                UNROLL for (int j = 0; j < EACH && NORMED[which]; j++)
                    if (const int i = j * THREADS + threadIdx.x; i < DIM) action(gains[which][j], which, i);
        };
        for_gains([&](float& gain, int which, int i) { gain = args.qkv.norms[which][i]; });
        const bool has_sink = SINKS && threadIdx.x < count_own_heads();
        const float sink = has_sink ? args.extras.sinks[first_own_head() + threadIdx.x] : 0;
        if (SPANNED[0] && threadIdx.x * 32 < count_own_heads() * DIM)
            prefetch(args.qkv.norms[0] + first_own_head() * DIM + threadIdx.x * 32);
        if (SPANNED[1] && threadIdx.x * 32 < DIM) prefetch(args.qkv.norms[1] + own_kv_head() * DIM + threadIdx.x * 32);
        args.qkv.fill(angles, split.row, split.position);
        for_gains([&](float gain, int which, int i) { norms[which][i] = gain; });
        if (has_sink) sinks[threadIdx.x] = sink * LOG2_E;
        for (int i = threadIdx.x; i < 9 * PADDED_DIM / 8; i += THREADS) octets[i % 9][i / 9] = {};
        __syncthreads();
    }

    // The norms and RoPE. A warp has every WARPS-th head, and issues all its loads before it uses the first.
    INLINE void finish(const Args& args, const Split& split) {
        constexpr int ROUNDS = ceil_div(OWN + 2 * HAS_KEYS, WARPS);
        const int own_heads = count_own_heads(), warp = uniform_warp_index();
        const auto for_own_heads = [&](auto action) {  // which of queries, keys and values; the round; the head
            UNROLL for (int round = 0; round < ROUNDS; round++) {
                const int head = round * WARPS + warp;
                if (round * WARPS < OWN && head < own_heads) action(0, round, head);
                else if (HAS_KEYS && round == KEY / WARPS && head == KEY) action(1, round, KEY);
                else if (HAS_KEYS && round == VALUE / WARPS && head == VALUE) action(2, round, VALUE);
            }
        };
        HeadPairs loaded[ROUNDS];
        for_own_heads([&](int which, int round, int head) {
            const int first = (which ? own_kv_head() : first_own_head() + head) * DIM;
            loaded[round] = load_head([&](int i) { return args.qkv.load(which, split.row, first + i); });
        });
        const auto scales = args.qkv.scales(split.row);
        for_own_heads([&](int which, int round, int head) {
            const bool is_normed = which == 0 ? NORMED[0] : which == 1 ? NORMED[1] : NORMED[2];
            finish_pairs(is_normed, norms[is_normed ? which : 0], which == 0 ? EPS[0] : which == 1 ? EPS[1] : EPS[2],
                         scales.at[which], ROTARY_PAIRS && which < 2, angles, loaded[round], [&](int i, float value) {
                             if (which) cached[which - 1][i] = value = as_cached(value);
                             if (which < 2) store_value(F16, octets[which ? 8 : head], i, value);
                         });
        });
        __syncthreads();
    }

    // Stores the key and the value to page `number`. The last warps do, as they have the fewest pages.
    INLINE void store(const Args& args, const Split& split, int number) const {
        if (STORED || split.index || blockIdx.x % BLOCKS_PER_KV_HEAD) return;
        u8* const page = args.cache + page_offset(number, own_kv_head());
        const int token = split.position % PAGE_TOKENS;
        UNROLL for (int side = 0; side < 2; side++) {
            if (warp_index() != larger(WARPS - 1 - side, 0)) continue;
            if (side == 0) clear_padding(page, token);
            UNROLL for (int first = 0; first < DIM; first += 32)
                if (const int i = first + lane_index(); i < DIM) store_cached(page, side, token, i, cached[side][i]);
        }
    }
};

// A warp leaves its softmax for each head. The accumulator is transposed, [dimension, heads 2t and 2t + 1].
INLINE void leave_partials(Partial* partials, const Softmax& softmax, const float (&acc)[PADDED_DIM / 16][4]) {
    const int lane = lane_index();
    const float total = reduce_lanes<4>(softmax.total, Sum());
    if (lane % 4 == 0 && lane / 4 < OWN)
        partials[lane / 4].max_score = softmax.max_score, partials[lane / 4].total = total;
    UNROLL for (int i = 0; i < PADDED_DIM / 16; i++)
        UNROLL for (int e = 0; e < 4; e++) {
            const int head = lane % 4 * 2 + e % 2, dimension = i * 16 + e / 2 * 8 + lane / 4;
            if (head < OWN && dimension < DIM) partials[head].acc[dimension] = acc[i][e];
        }
}
