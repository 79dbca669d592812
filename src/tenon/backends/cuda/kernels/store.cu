// Finishes a row's heads: its queries go to a buffer for attend_tile.cu, and its keys and values to the cache.
// Block (x, y) has row x. Where rows are few, SPREAD blocks share its heads.
#include "attention.cuh"

struct Args {
    u16* queries;  // [row, HEADS, PADDED_DIM], f16
    u8* cache;
    const int* positions;
    const int* row_tables;  // -1 for padding
    const int* tables;
    Projections projections;
    i64 window_entry;
};

KERNEL(1) {
    let_next_kernel_start();
    __shared__ Turns turns;
    const i64 row = blockIdx.x;
    const int position = args.positions[row], table = args.row_tables[row];
    const Projections& from = args.projections;
    const bool stores = HAS_KEYS && table >= 0 && (position + 1) % ROW_TOKENS == 0;
    const int page =
        stores ? args.tables[own_table(args.tables, table, args.window_entry) + position / PAGE_TOKENS] : 0;
    from.fill(turns, row, position);
    __syncthreads();
    wait_for_inputs();
    if (table < 0) return;

    constexpr int TEAM = SPREAD * WARPS;
    const int member = blockIdx.y % SPREAD * WARPS + warp_index();
    for (int head = member; HAS_QUERIES && head < HEADS; head += TEAM) {
        u16* query = args.queries + (row * HEADS + head) * PADDED_DIM;
        finish_head(
            NORMED[0], from.norms[0], EPS[0], TURNING, turns, [&](int i) { return from.load(0, row, head * DIM + i); },
            [&](int i, float value) { store_value(F16, query, i, value); });
        for (int i = DIM + lane_index(); DIM < PADDED_DIM && i < PADDED_DIM; i += 32) query[i] = 0;
    }
    for (int head = SPREAD > 1 ? TEAM - 1 - member : member; stores && head < KV_HEADS; head += TEAM) {
        u8* to = args.cache + page_offset(page, head);
        clear_padding(to, position % PAGE_TOKENS);
        UNROLL for (int which = 1; which < 3 - PLAIN_ROWS; which++)
            finish_head(
                NORMED[which], from.norms[which], EPS[which], TURNING && which == 1, turns,
                [&](int i) { return from.load(which, row, head * DIM + i); },
                [&](int i, float value) { store_cached(to, which == 2, position % PAGE_TOKENS, i, value); });
    }
}
