// Attention for a run of tokens of one sequence, after store.cu (FlashAttention-2, arXiv:2307.08691).
// Block (x, y) has KV head x and tile y. Its queries are numbered [token, head of the group], 16 to a warp, and the
// warps share each page through a ring in shared memory.
#include "pages.cuh"

struct alignas(16) Tile {
    int row, tokens;  // no tokens: an unused tile
    int position;     // of the first
    int table;        // where the sequence's pages start in `tables`
};

struct Args {
    void* output;
    const u16* queries;
    const u8* cache;
    const Tile* tiles;
    const int* tables;
};

static_assert(SHARED_BYTES == STAGES * 2 * SIDE_BYTES && STAGES >= 2);

KERNEL(1) {
    let_next_kernel_start();
    const Tile tile = args.tiles[blockIdx.y];
    if (tile.tokens || blockIdx.y == 0) wait_for_inputs();
    if (!tile.tokens) return;
    const int kv_head = blockIdx.x, lane = lane_index(), warp = warp_index(), end = tile.position + tile.tokens;
    const int first_page = first_visible(tile.position) / PAGE_TOKENS, stop_page = ceil_div(end, PAGE_TOKENS);

    const auto stage_of = [&](u32 page) { return shared_memory() + page % STAGES * 2 * SIDE_BYTES; };
    const auto number_of = [&](int page) { return page < stop_page ? args.tables[tile.table + page] : -1; };
    const auto fetch = [&](int page, int number) {
        if (number >= 0) {
            const u8* from = args.cache + page_offset(number, kv_head);
            UNROLL for (int first = 0; first < 2 * SIDE_BYTES; first += THREADS * 16) {
                const int at = first + threadIdx.x * 16;
                if (at < 2 * SIDE_BYTES) copy_async(stage_of(page) + at, from + at);
            }
        }
        commit_copies();
    };
    UNROLL for (int i = 0; i < STAGES - 1; i++) fetch(first_page + i, number_of(first_page + i));
    int next_number = number_of(first_page + STAGES - 1);

    // A lane has two queries. Those past the tile's end repeat its last token, and are not stored.
    const auto query_of = [&](int half) { return warp * 16 + half * 8 + lane / 4; };
    const auto token_of = [&](int query) { return smaller(query / GROUP, tile.tokens - 1); };
    Octet queries[2][CHUNKS];
    UNROLL for (int half = 0; half < 2; half++) {
        const i64 head = i64(tile.row + token_of(query_of(half))) * HEADS + kv_head * GROUP + query_of(half) % GROUP;
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
            queries[half][chunk] = load_as<Octet>(args.queries + head * PADDED_DIM + chunk * 32 + lane % 4 * 8);
    }
    const int earliest = tile.position + token_of(warp * 16), latest = tile.position + token_of(warp * 16 + 15);
    const bool idle = warp * 16 >= tile.tokens * GROUP;

    Softmax softmax[2];
    float mixed[PADDED_DIM / 8][4] = {};
    for (int page = first_page; page < stop_page; page++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(page + STAGES - 1, next_number);
        next_number = number_of(page + STAGES);
        const int start = page * PAGE_TOKENS, own_start = start + lane % 4 * 8;
        if (idle || start > latest) continue;
        const u8 *keys = stage_of(page), *values = keys + SIDE_BYTES;

        float products[4][4] = {};
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
            UNROLL for (int quarter = 0; quarter < 4; quarter++)
                multiply_octets<F16>(products[quarter], queries[0][chunk], queries[1][chunk],
                                     load_octet(keys, quarter * CHUNKS + chunk));

        const bool masked = start + PAGE_TOKENS - 1 > earliest || start < first_visible(latest);
        Octet weights[2];
        float shrink[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const int position = tile.position + token_of(query_of(half));
            weights[half] = softmax[half].add(
                products, half, masked, first_visible(position) - own_start, position + 1 - own_start, shrink[half]);
        }
        if (__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1))
            UNROLL for (int i = 0; i < PADDED_DIM / 8; i++)
                UNROLL for (int e = 0; e < 4; e++) mixed[i][e] *= shrink[e / 2];

        if (start + PAGE_TOKENS <= end) {
            UNROLL for (int i = 0; i < PADDED_DIM / 8; i++)
                multiply_octets<F16>(mixed[i], weights[0], weights[1], load_octet(values, i));
        } else {  // the rest of the page is what some earlier sequence left there
            UNROLL for (int i = 0; i < PADDED_DIM / 8; i++)
                multiply_octets<F16>(mixed[i], weights[0], weights[1],
                                     keep_first(load_octet(values, i), end - own_start));
        }
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const float factor = __fdividef(CACHE_FACTOR, reduce_lanes<4>(softmax[half].total, Sum()));
        const int query = query_of(half);
        if (query >= tile.tokens * GROUP) continue;
        const i64 head = i64(tile.row + query / GROUP) * STRIDE + (kv_head * GROUP + query % GROUP) * DIM;
        UNROLL for (int i = 0; i < PADDED_DIM / 8; i++) {
            const int dimension = i * 8 + lane % 4 * 2;
            const Vector<float, 2> pair = {mixed[i][half * 2] * factor, mixed[i][half * 2 + 1] * factor};
            if (dimension < DIM) store_values(Type(OUTPUT), args.output, head + dimension, pair);
        }
    }
}
