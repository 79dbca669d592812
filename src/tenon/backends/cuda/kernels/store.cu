// Finishes a row's heads: its queries go to a buffer for attend_tile.cu, and its keys and values to the cache.
#include "pages.cuh"

struct Args {
    u16* queries;  // [row, HEADS, PADDED_DIM], f16
    u8* cache;
    const int* positions;
    const int* pages;  // of each row; -1 for padding
    Projections projections;
};

KERNEL(1) {
    let_next_kernel_start();
    __shared__ Turns turns;
    const i64 row = blockIdx.x;
    const int position = args.positions[row], page = args.pages[row];
    const Projections& from = args.projections;
    turns.fill(from.frequencies, position);
    __syncthreads();
    wait_for_inputs();
    if (page < 0) return;

    for (int head = warp_index(); head < HEADS; head += WARPS) {
        u16* query = args.queries + (row * HEADS + head) * PADDED_DIM;
        finish_head(
            NORMED[0], from.norms[0], EPS[0], ROTATED, turns, [&](int i) { return from.load(0, row, head * DIM + i); },
            [&](int i, float value) { store_value(F16, query, i, value); });
        if (DIM + lane_index() < PADDED_DIM) query[DIM + lane_index()] = 0;
    }
    for (int head = warp_index(); head < KV_HEADS; head += WARPS) {
        u8* to = args.cache + page_offset(page, head);
        finish_head(
            NORMED[1], from.norms[1], EPS[1], ROTATED, turns, [&](int i) { return from.load(1, row, head * DIM + i); },
            [&](int i, float value) { store_cached(to, false, position % PAGE_TOKENS, i, value); });
        finish_head(
            false, nullptr, 0, false, turns, [&](int i) { return from.load(2, row, head * DIM + i); },
            [&](int i, float value) { store_cached(to, true, position % PAGE_TOKENS, i, value); });
    }
}
