// Attention for one token, straight from its projections: the heads' norms, RoPE, the store, and the softmax.
//
// Block (x, y) has up to 8 query heads of one KV head, and split y of some token's history. Each warp takes every
// WARPS-th page of that. The token's own key and value never go through the cache, so the history can be fetched
// before the projections are ready. The last block of a token to finish joins its splits, in their order.
//
// Without HAS_KEYS the layer reads what another has stored, and the token's own key is just the last of its history.
#include "attention.cuh"

// A softmax over part of the history, for one head.
struct Partial {
    float top, total, mixed[DIM];
};

struct Args {
    void* output;
    u8* cache;
    const Split* splits;
    const int* tables;
    Partial* partials;  // [split, HEADS]
    u32* arrivals;      // [split, gridDim.x], zero between kernels
    Projections projections;
    Extras extras;
};

constexpr int SHARES = ceil_div(GROUP, 8), OWN = smaller(GROUP, 8);  // blocks for a KV head, and query heads in each
constexpr int KEY = OWN, VALUE = OWN + 1;                            // rows of `heads`, after the queries
static_assert(SHARED_BYTES == WARPS * 2 * SIDE_BYTES && 8 * sizeof(Partial) <= 2 * SIDE_BYTES);
static_assert(!PLAIN_ROWS && (HAS_KEYS || STORED));

KERNEL(DIM <= 128 ? larger(12 / WARPS, 1) : 1) {
    let_next_kernel_start();
    __shared__ Turns turns;
    __shared__ float norms[2 + NORMED[2]][DIM], heads[OWN + 2][DIM], own_scores[OWN], sinks[OWN];
    __shared__ Octet query_octets[8][PADDED_DIM / 8];
    Split split = args.splits[blockIdx.y];
    // If STORED, an earlier kernel has written this step's tokens, and some of them may be this one's history.
    if (split.count ? STORED : blockIdx.y == 0) wait_for_inputs();
    if (!split.count) return;
    const Projections& from = args.projections;
    const int lane = lane_index(), warp = warp_index(), kv_head = blockIdx.x / SHARES, share = blockIdx.x % SHARES;
    const int first_head = kv_head * GROUP + share * 8, own_heads = smaller(GROUP - share * 8, OWN);
    const int* const table = args.tables + own_table(args.tables, split.table, args.extras.window_entry);

    const int first_key = first_visible(split.position, split.position), stop_key = split.position + !HAS_KEYS;
    const int oldest = first_key / PAGE_TOKENS, pages = ceil_div(stop_key, PAGE_TOKENS) - oldest;
    if (WINDOW) {  // the splits were counted for the whole history
        split.count = smaller(split.count, larger(ceil_div(pages, SPLIT_PAGES), 1));
        if (split.index >= split.count) return;
    }
    const int first_page = oldest + pages * split.index / split.count + warp;
    const int stop_page = oldest + pages * (split.index + 1) / split.count;
    u8 *const keys = shared_memory() + warp * 2 * SIDE_BYTES, *const values = keys + SIDE_BYTES;
    const auto number_of = [&](int page) { return page < stop_page ? table[page] : -1; };
    const auto fetch = [&](int number, int side) {
        if (number >= 0) {
            const u8* page = args.cache + page_offset(number, kv_head);
            UNROLL for (int at = side * SIDE_BYTES; at < (side + 1) * SIDE_BYTES; at += 512)
                stream_async(keys + at + lane * 16, page + at + lane * 16);
        }
        commit_copies();
    };
    const int first_number = number_of(first_page), own_number = table[split.position / PAGE_TOKENS];
    int next_number = number_of(first_page + WARPS);
    fetch(first_number, 0);
    fetch(first_number, 1);
    from.fill(turns, split.row, split.position);
    UNROLL for (int which = 0; which < 2 + NORMED[2]; which++)
        for (int i = threadIdx.x; NORMED[which] && i < DIM; i += THREADS) norms[which][i] = from.norms[which][i];
    for (int i = threadIdx.x; i < PADDED_DIM; i += THREADS) query_octets[i % 8][i / 8] = {};
    if (SINKS && threadIdx.x < own_heads) sinks[threadIdx.x] = args.extras.sinks[first_head + threadIdx.x] * LOG2_E;
    if (!STORED) wait_for_inputs();

    // The token's own heads. All loads are issued before the first is used.
    constexpr int QUERY_LOADS = ceil_div(OWN * DIM, THREADS), KEY_LOADS = ceil_div(DIM, THREADS);
    float loaded[QUERY_LOADS + 2 * KEY_LOADS];
    const auto for_own_values = [&](auto action) {
        UNROLL for (int load = 0; load < QUERY_LOADS + 2 * HAS_KEYS * KEY_LOADS; load++) {
            const int which = load < QUERY_LOADS ? 0 : 1 + (load - QUERY_LOADS) / KEY_LOADS;
            const int i = (which ? (load - QUERY_LOADS) % KEY_LOADS : load) * THREADS + threadIdx.x;
            if (i < (which ? DIM : own_heads * DIM)) action(loaded[load], which, i);
        }
    };
    for_own_values([&](float& value, int which, int i) {
        value = from.load(which, split.row, (which ? kv_head : first_head) * DIM + i);
    });
    for_own_values(
        [&](float value, int which, int i) { heads[(which ? OWN + which - 1 : 0) + i / DIM][i % DIM] = value; });
    __syncthreads();
    ROLLED for (int head = warp; head < OWN + 2 * HAS_KEYS; head += WARPS) {
        const bool is_query = head < OWN, is_key = head == KEY;
        if (is_query && head >= own_heads) continue;
        const bool stores = !STORED && !is_query && split.index == 0 && share == 0;
        const bool is_normed_value = NORMED[2] && head == VALUE;
        if (stores && is_key)
            clear_padding(args.cache + page_offset(own_number, kv_head), split.position % PAGE_TOKENS);
        finish_head(
            is_normed_value || (is_query ? NORMED[0] : is_key && NORMED[1]), norms[is_normed_value ? 2 : is_key],
            is_normed_value ? EPS[2] : is_key ? EPS[1] : EPS[0], TURNING && head != VALUE, turns,
            [&](int i) { return heads[head][i]; },
            [&](int i, float value) {
                heads[head][i] = is_query ? f16_to_float(f16_pair(value, 0)) : as_cached(value);
                if (is_query) store_value(F16, query_octets[head], i, value);
                if (stores)
                    store_cached(args.cache + page_offset(own_number, kv_head), !is_key, split.position % PAGE_TOKENS,
                                 i, value);
            });
    }
    __syncthreads();
    // The last warps have the fewest pages.
    ROLLED for (int head = WARPS - 1 - warp; HAS_KEYS && head < own_heads; head += WARPS) {
        float product = 0;
        for (int i = lane; i < DIM; i += 32) product += heads[head][i] * heads[KEY][i];
        product = reduce_lanes(product, Sum());
        if (EXTENT) product += *args.extras.bias_of(split.row, first_head + head) * (1 / SCALE);
        if (lane == 0) own_scores[head] = product * SCORE_FACTOR;
    }

    // The history. Scores are [head g, token]; the values are mixed transposed, [dimension, heads 2t and 2t + 1].
    Octet queries[CHUNKS];
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) queries[chunk] = query_octets[lane / 4][chunk * 4 + lane % 4];
    Softmax softmax;
    float mixed[PADDED_DIM / 16][4] = {};
    ROLLED for (int page = first_page; page < stop_page; page += WARPS) {
        const int number = next_number, own_start = page * PAGE_TOKENS + lane % 4 * 8;
        const int count = stop_key - own_start;
        next_number = number_of(page + 2 * WARPS);
        Bias bias;
        if (EXTENT)
            bias.load(args.extras.bias_of(split.row, first_head + lane / 4 % own_heads), split.position - own_start);
        wait_for_copies<1>();
        __syncwarp();
        float products[4][4] = {}, shrink;
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
            UNROLL for (int quarter = 0; quarter < 4; quarter++)
                multiply_octets<F16>(products[quarter], queries[chunk], {}, load_octet(keys, quarter * CHUNKS + chunk));
        __syncwarp();
        fetch(number, 0);

        if (EXTENT) bias.add_to(products, 0);
        const Octet weights = softmax.add(products, 0, true, first_key - own_start, count, shrink);
        const float shrinks[2] = {__shfl_sync(ALL_LANES, shrink, lane % 4 * 8),
                                  __shfl_sync(ALL_LANES, shrink, lane % 4 * 8 + 4)};
        wait_for_copies<1>();
        __syncwarp();
        UNROLL for (int i = 0; i < PADDED_DIM / 16; i++) {
            UNROLL for (int e = 0; e < 4; e++) mixed[i][e] *= shrinks[e % 2];
            const Octet upper = keep_stored(load_octet(values, 2 * i), first_key - own_start, count);
            const Octet lower = keep_stored(load_octet(values, 2 * i + 1), first_key - own_start, count);
            multiply_octets<F16>(mixed[i], upper, lower, weights);
        }
        __syncwarp();
        fetch(number, 1);
    }

    // Each warp leaves its partials where its pages were.
    const auto partials_of = [](int warp) {
        return reinterpret_cast<Partial*>(shared_memory() + warp * 2 * SIDE_BYTES);
    };
    const float total = reduce_lanes<4>(softmax.total, Sum());
    if (lane % 4 == 0) partials_of(warp)[lane / 4].top = softmax.top, partials_of(warp)[lane / 4].total = total;
    UNROLL for (int i = 0; i < PADDED_DIM / 16; i++)
        UNROLL for (int e = 0; e < 4; e++) {
            const int head = lane % 4 * 2 + e % 2, dimension = i * 16 + e / 2 * 8 + lane / 4;
            if (head < OWN && dimension < DIM) partials_of(warp)[head].mixed[dimension] = mixed[i][e] * CACHE_FACTOR;
        }
    __syncthreads();

    const auto finish = [&](int i, const Joined& all) {
        store_value(Type(OUTPUT), args.output, i64(split.row) * STRIDE + first_head * DIM + i,
                    __fdividef(all.mixed, all.total));
    };
    Partial* const partials = args.partials + (blockIdx.y - split.index) * HEADS + first_head;  // of the first split
    UNROLL for (int load = 0; load < QUERY_LOADS; load++) {
        const int i = load * THREADS + threadIdx.x, head = i / DIM, dimension = i % DIM;
        if (head >= own_heads) break;
        Joined all;
        if (HAS_KEYS && split.index == 0) all = {own_scores[head], 1, heads[VALUE][dimension]};
        if (SINKS && split.index == 0)
            all.add<1>([&](int, float& top, float& total, float& value) { top = sinks[head], total = 1, value = 0; });
        all.add<WARPS>([&](int other, float& top, float& total, float& value) {
            const Partial& part = partials_of(other)[head];
            top = part.top, total = part.total, value = part.mixed[dimension];
        });
        if (split.count == 1) {
            finish(i, all);
        } else {
            Partial& part = partials[split.index * HEADS + head];
            part.mixed[dimension] = all.mixed;
            if (dimension == 0) part.top = all.top, part.total = all.total;
        }
    }
    if (split.count == 1 ||
        !is_last_block(args.arrivals + (blockIdx.y - split.index) * gridDim.x + blockIdx.x, split.count))
        return;

    constexpr int AT_ONCE = DIM <= 128 || QUERY_LOADS <= 4 ? 8 : 4;  // splits, as far as there are registers
    Joined all[QUERY_LOADS];
    ROLLED for (int first = 0; first < split.count; first += AT_ONCE)
        UNROLL for (int load = 0; load < QUERY_LOADS; load++) {
            const int i = smaller(load * THREADS + threadIdx.x, own_heads * DIM - 1);
            all[load].add<AT_ONCE>([&](int other, float& top, float& total, float& value) {
                const Partial& part = partials[smaller(first + other, split.count - 1) * HEADS + i / DIM];
                top = load_fresh(&part.top), total = load_fresh(&part.total), value = load_fresh(&part.mixed[i % DIM]);
                if (first + other >= split.count) top = minus_infinity();
            });
        }
    UNROLL for (int load = 0; load < QUERY_LOADS; load++)
        if (load * THREADS + threadIdx.x < own_heads * DIM) finish(load * THREADS + threadIdx.x, all[load]);
}
