// Finishes a row's heads: its queries go to a buffer for the prefill kernel, and its keys and values to the KV cache.
// Block (x, y) has row x. Where rows are few, BLOCKS_PER_ROW blocks share its heads. With WHOLE_PAGES, rows come in
// 32s. With BY_OCTETS, a thread finishes two octets of a head, and otherwise a warp finishes a head. If INVARIANT,
// both give the same bits.
#include "attention.cuh"

struct Args {
    u16* queries;  // [row, HEADS, PADDED_DIM], f16
    u8* cache;
    const int* positions;
    const int* row_block_tables;  // -1 for padding
    const int* block_tables;
    QkvInputs qkv;
    i64 window_entry;
};

// A token's values lie far apart in a page. So 32 blocks store their rows' values together: each has some of the
// columns, and a lane has a row. That sums a norm in another order.
constexpr bool ACROSS = WHOLE_PAGES && HAS_KEYS && !PLAIN_ROWS && (!NORMED[2] || !INVARIANT) && DIM % 8 == 0;

static_assert(!BY_OCTETS || (ACROSS && HAS_QUERIES && !PARTIAL_ROTARY && DIM == PADDED_DIM && DIM <= 512));
constexpr int HEAD_LANES = BY_OCTETS ? DIM / 16 : 1;  // other heads may be wider than a warp's octets

struct Row {
    i64 index;
    int position, table, page = -1;  // which stays so if the row stores nothing

    INLINE Row(const Args& args, i64 index)
        : index(index), position(args.positions[index]), table(args.row_block_tables[index]) {
        if (HAS_KEYS && table >= 0 && (position + 1) % ROW_TOKENS == 0)
            page = args.block_tables[layer_block_table(args.block_tables, table, args.window_entry) +
                                     position / PAGE_TOKENS];
    }
};

INLINE void store_across(const Args& args, const Row& row) {
    const int first = (warp_index() * 32 + blockIdx.x % 32) * 8;
    for (int column = first; row.page >= 0 && column < KV_HEADS * DIM; column += WARPS * 32 * 8) {
        const auto values = args.qkv.projected<8>(2, row.index, column);
        u8* const to = args.cache + page_offset(row.page, column / DIM);
        UNROLL for (int i = 0; i < 8; i++)
            store_cached(to, true, row.position % PAGE_TOKENS, column % DIM + i, values.at[i]);
    }
}

// The same for values with a norm. A block has whole heads, and reads each twice.
INLINE void store_normed_across(const Args& args, const Row& row) {
    __shared__ float of_warp[ceil_div(KV_HEADS, 32)][WARPS][32];
    for (int head = blockIdx.x % 32; head < KV_HEADS; head += 32) {
        const auto load = [&](int column) { return args.qkv.projected<8>(2, row.index, head * DIM + column); };
        float own = 0, squares = 0;
        _Pragma("unroll 4") for (int column = warp_index() * 8; column < DIM; column += WARPS * 8)
            UNROLL for (float value : load(column).at) own += value * value;
        of_warp[head / 32][warp_index()][lane_index()] = own;
        __syncthreads();
        UNROLL for (int warp = 0; warp < WARPS; warp++) squares += of_warp[head / 32][warp][lane_index()];
        const float factor = rsqrtf(squares * (1.0f / DIM) + EPS[2]);
        u8* const to = args.cache + page_offset(row.page, head);
        _Pragma("unroll 2") for (int column = warp_index() * 8; row.page >= 0 && column < DIM; column += WARPS * 8) {
            const auto values = load(column), weights = load_values<8>(F32, args.qkv.norms[2], column);
            UNROLL for (int i = 0; i < 8; i++)
                store_cached(to, true, row.position % PAGE_TOKENS, column + i, values.at[i] * factor * weights.at[i]);
        }
    }
}

// The sum of a head's squares, in the order of `finish_head`, whose lane 8 (own % 4) + i has pair i of this one's.
INLINE float squares_as_by_a_warp(const float (&squares)[2][8]) {
    constexpr int QUAD = smaller(HEAD_LANES, 4);
    float sums[8] = {};
    UNROLL for (int first = 0; first < HEAD_LANES; first += QUAD) {
        const int from = lane_index() / HEAD_LANES * HEAD_LANES + first + lane_index() % QUAD;
        UNROLL for (int i = 0; i < 16; i++) sums[i / 2] += __shfl_sync(ALL_LANES, squares[i % 2][i / 2], from);
    }
    UNROLL for (float& sum : sums) sum = reduce_lanes<QUAD>(sum, Sum());
    UNROLL for (int step = 4; step; step /= 2)
        UNROLL for (int i = 0; i < step; i++) sums[i] += sums[i + step];
    return sums[0];
}

// Finishes 8 of a head's pairs, and hands both their octets to `put(octet, values)`. HEAD_LANES lanes share the head.
template <int WHICH, class Put>
INLINE void finish_octets(const QkvInputs& from, i64 row, int head, float scale, const RopeAngles& angles, Put put) {
    const int own = threadIdx.x % HEAD_LANES;
    const int octets[2] = {ADJACENT ? 2 * own : own, ADJACENT ? 2 * own + 1 : own + HEAD_LANES};
    Vector<float, 8> values[2];
    UNROLL for (int side = 0; side < 2; side++)
        values[side] = from.projected<8>(WHICH, row, head * DIM + octets[side] * 8);
    const auto at = [&](int i) -> float& { return values[i / 8].at[i % 8]; };
    const auto of_pair = [&](int pair, int side) -> float& { return at(ADJACENT ? 2 * pair + side : pair + 8 * side); };
    if (SPANNED[WHICH]) {
        UNROLL for (int side = 0; side < 2; side++) {
            const auto weights = load_values<8>(F32, from.norms[WHICH], head * DIM + octets[side] * 8);
            UNROLL for (int i = 0; i < 8; i++) values[side].at[i] *= weights.at[i];
        }
    }
    UNROLL for (int i = 0; i < 16 && !NORMED[WHICH]; i++) at(i) *= scale;
    if (NORMED[WHICH]) {
        float squares[2][8], sum = 0;
        UNROLL for (int i = 0; i < 16; i++) {
            const float value = of_pair(i / 2, i % 2);
            squares[i % 2][i / 2] = value * value, sum += value * value;
        }
        sum = INVARIANT ? squares_as_by_a_warp(squares) : reduce_lanes<HEAD_LANES>(sum, Sum());
        const float factor = scale * rsqrtf(sum * (1.0f / DIM) + EPS[WHICH]);
        UNROLL for (int side = 0; side < 2; side++) {
            const auto weights = load_values<8>(F32, from.norms[WHICH], octets[side] * 8);
            UNROLL for (int i = 0; i < 8; i++) values[side].at[i] *= factor * weights.at[i];
        }
    }
    UNROLL for (int pair = 0; ROTARY_PAIRS && pair < 8; pair++) {
        float &first = of_pair(pair, 0), &second = of_pair(pair, 1);
        const float a = first, b = second, cosine = angles.cosine[own * 8 + pair], sine = angles.sine[own * 8 + pair];
        first = a * cosine - b * sine, second = b * cosine + a * sine;
    }
    UNROLL for (int side = 0; side < 2; side++) put(octets[side], values[side]);
}

// The queries and the keys of a row. A warp's lanes stay together, so those past the last head repeat it.
INLINE void finish_by_octets(const Args& args, const Row& row, const float* scales, const RopeAngles& angles) {
    constexpr int WARP_HEADS = 32 / HEAD_LANES;
    constexpr int QUERY_TURNS = ceil_div(HEADS, WARP_HEADS), KEY_TURNS = ceil_div(KV_HEADS, WARP_HEADS);
    for (int turn = warp_index(); turn < QUERY_TURNS + KEY_TURNS; turn += WARPS) {
        const int head = (turn < QUERY_TURNS ? turn : turn - QUERY_TURNS) * WARP_HEADS + lane_index() / HEAD_LANES;
        const int own = smaller(head, (turn < QUERY_TURNS ? HEADS : KV_HEADS) - 1);
        if (turn < QUERY_TURNS)
            finish_octets<0>(args.qkv, row.index, own, scales[0], angles, [&](int octet, const auto& query) {
                if (head < HEADS) store_values(F16, args.queries, (row.index * HEADS + head) * DIM + octet * 8, query);
            });
        else
            finish_octets<1>(args.qkv, row.index, own, scales[1], angles, [&](int octet, const auto& key) {
                if (head < KV_HEADS)
                    store_key_octet(args.cache + page_offset(row.page, head), row.position % PAGE_TOKENS, octet, key);
            });
    }
}

KERNEL(1) {
    let_next_kernel_start();
    __shared__ RopeAngles angles;
    const Row own(args, blockIdx.x), of_lane(args, ACROSS ? blockIdx.x / 32 * 32 + lane_index() : blockIdx.x);
    const i64 row = own.index;
    const int position = own.position;
    const QkvInputs& from = args.qkv;
    UNROLL for (int which = 0; which < 3; which++)
        if (NORMED[which] && row == 0 && threadIdx.x * 8 < DIM) prefetch(from.norms[which] + threadIdx.x * 8);
    from.fill(angles, row, position);
    __syncthreads();
    wait_for_inputs();
    if (ACROSS && NORMED[2]) store_normed_across(args, of_lane);
    else if (ACROSS) store_across(args, of_lane);
    if (own.table < 0) return;
    const auto scales = from.scales(row);
    if (BY_OCTETS) return finish_by_octets(args, own, scales.at, angles);

    constexpr int TEAM = BLOCKS_PER_ROW * WARPS;
    const int member = blockIdx.y % BLOCKS_PER_ROW * WARPS + warp_index();
    for (int head = member; HAS_QUERIES && head < HEADS; head += TEAM) {
        u16* query = args.queries + (row * HEADS + head) * PADDED_DIM;
        finish_head(
            NORMED[0], from.norms[0], EPS[0], scales.at[0], ROTARY_PAIRS, angles,
            [&](int i) { return from.load(0, row, head * DIM + i); },
            [&](int i, float value) { store_value(F16, query, i, value); });
        for (int i = DIM + lane_index(); DIM < PADDED_DIM && i < PADDED_DIM; i += 32) query[i] = 0;
    }
    for (int head = BLOCKS_PER_ROW > 1 ? TEAM - 1 - member : member; own.page >= 0 && head < KV_HEADS; head += TEAM) {
        u8* to = args.cache + page_offset(own.page, head);
        clear_padding(to, position % PAGE_TOKENS);
        UNROLL for (int which = 1; which < (PLAIN_ROWS || ACROSS ? 2 : 3); which++)
            finish_head(
                NORMED[which], from.norms[which], EPS[which], scales.at[which], ROTARY_PAIRS && which == 1, angles,
                [&](int i) { return from.load(which, row, head * DIM + i); },
                [&](int i, float value) { store_cached(to, which == 2, position % PAGE_TOKENS, i, value); });
    }
}
