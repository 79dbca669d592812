// Paged attention for one token, with split-KV (flash-decoding). It starts from the QKV projections, and so also does
// the heads' norms, RoPE, and the store to the KV cache.
//
// Each warp takes every WARPS-th page of the block's KV split. The token's own key and value never go through the
// cache, so the cached pages can be fetched before the projections are ready. The last block of a token to finish
// merges its splits, in their order.
//
// Without HAS_KEYS the layer reads what another has stored, and the token's own key is just the last cached one.
#include "attention_decode.cuh"

static_assert(SHARED_BYTES == WARPS * 2 * SIDE_BYTES && 8 * sizeof(Partial) <= 2 * SIDE_BYTES);

// The scores of head g for two of 8 keys, in dots[0] and dots[1]. The heads need only 8 of the operand's rows, so the
// others hold each octet's second half. Then one operand serves both `mma`s, which need not wait for each other.
template <class Keys> INLINE void score(float (&dots)[4], const Octet (&queries)[CHUNKS], Keys keys_of) {
    float first[4] = {}, second[4] = {};
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        const Octet &query = queries[chunk], keys = keys_of(chunk);
        mma<false>(first, query.at[0], query.at[2], query.at[1], query.at[3], keys.at[0], keys.at[1]);
        mma<false>(second, query.at[0], query.at[2], query.at[1], query.at[3], keys.at[2], keys.at[3]);
    }
    UNROLL for (int e = 0; e < 2; e++) dots[e] = first[e] + second[2 + e];
}

KERNEL(DIM <= 128 ? larger(12 / WARPS, 1) : 1) {
    let_next_kernel_start();
    __shared__ OwnHeads own;
    __shared__ float own_scores[OWN];
    Split split = args.splits[blockIdx.y];
    if (blockIdx.x + blockIdx.y == 0) OwnHeads::warm(args);
    // If STORED, an earlier kernel has written this step's tokens, and some of them may be in this one's context.
    if (split.count ? STORED : blockIdx.y == 0) wait_for_inputs();
    if (!split.count) return;
    const int lane = lane_index(), warp = warp_index(), first_head = first_own_head(), own_heads = count_own_heads();
    const int* const table =
        args.block_tables + layer_block_table(args.block_tables, split.table, args.extras.window_entry);

    const int first_key = first_visible(split.position, split.position), stop_key = split.position + !HAS_KEYS;
    const int oldest = first_key / PAGE_TOKENS, pages = ceil_div(stop_key, PAGE_TOKENS) - oldest;
    if (WINDOW) {  // the splits were counted for the whole context
        split.count = smaller(split.count, larger(ceil_div(pages, SPLIT_PAGES), 1));
        if (split.index >= split.count) return;
    }
    const int first_page = oldest + pages * split.index / split.count + warp;
    const int stop_page = oldest + pages * (split.index + 1) / split.count;
    u8 *const keys = shared_memory() + warp * 2 * SIDE_BYTES, *const values = keys + SIDE_BYTES;
    const auto number_of = [&](int page) { return page < stop_page ? table[page] : -1; };
    const auto fetch = [&](int page, int number, int side) {
        fetch_side(keys, args.cache, number, side, smaller(stop_key - page * PAGE_TOKENS, PAGE_TOKENS));
    };
    const int first_number = number_of(first_page), own_number = table[split.position / PAGE_TOKENS];
    int next_number = number_of(first_page + WARPS);
    int later_numbers[PAGES_AHEAD + 1];
    UNROLL for (int i = 0; i < PAGES_AHEAD; i++) later_numbers[i] = number_of(first_page + (1 + i) * WARPS);
    fetch(first_page, first_number, 0);
    fetch(first_page, first_number, 1);
    UNROLL for (int i = 0; i < PAGES_AHEAD; i++)  // into the L2 cache, so that the bus works through the prologue
        UNROLL for (int at = 0; at < 2 * SIDE_BYTES; at += 32 * 128)
            if (later_numbers[i] >= 0 && at + lane * 128 < 2 * SIDE_BYTES)
                prefetch(args.cache + page_offset(later_numbers[i], own_kv_head()) + at + lane * 128);
    own.prepare(args, split);
    if (!STORED) wait_for_inputs();
    own.finish(args, split);
    own.store(args, split, own_number);

    Octet queries[CHUNKS];
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) queries[chunk] = own.octets[lane / 4][chunk * 4 + lane % 4];
    if (HAS_KEYS && warp == larger(WARPS - 3, 0)) {  // the last warps have the fewest pages
        float dots[4];
        score(dots, queries, [&](int chunk) { return own.octets[8][chunk * 4 + lane % 4]; });
        if (const int head = lane / 4; lane % 4 == 0 && head < own_heads) {
            if (EXTENT) dots[0] += *args.extras.bias_of(split.row, first_head + head) * (1 / SCALE);
            own_scores[head] = dots[0] * SCORE_FACTOR;
        }
    }

    // The cached tokens. Scores are [head g, token].
    Softmax softmax;
    float acc[PADDED_DIM / 16][4] = {};
    ROLLED for (int page = first_page; page < stop_page; page += WARPS) {
        const int number = next_number, own_start = page * PAGE_TOKENS + lane % 4 * 8;
        const int first = first_key - own_start, count = stop_key - own_start;
        const bool is_edge = page * PAGE_TOKENS < first_key || (page + 1) * PAGE_TOKENS > stop_key;
        next_number = number_of(page + 2 * WARPS);
        Bias bias;
        if (EXTENT)
            bias.load(args.extras.bias_of(split.row, first_head + lane / 4 % own_heads), split.position - own_start);
        wait_for_copies<1>();
        __syncwarp();
        float qk[4][4], rescale;
        UNROLL for (int quarter = 0; quarter < 4; quarter++)
            score(qk[quarter], queries, [&](int chunk) { return load_page_keys(keys, quarter, chunk); });
        __syncwarp();
        fetch(page + WARPS, number, 0);

        if (EXTENT) bias.add_to(qk, 0);
        const Octet weights = softmax.add(qk, 0, is_edge, first, count, rescale);
        if (page > first_page && __any_sync(ALL_LANES, rescale != 1)) {
            const float rescales[2] = {__shfl_sync(ALL_LANES, rescale, lane % 4 * 8),
                                       __shfl_sync(ALL_LANES, rescale, lane % 4 * 8 + 4)};
            UNROLL for (int i = 0; i < PADDED_DIM / 16; i++)
                UNROLL for (int e = 0; e < 4; e++) acc[i][e] *= rescales[e % 2];
        }
        wait_for_copies<1>();
        __syncwarp();
        const auto add_values = [&](auto octet_at) {
            UNROLL for (int i = 0; i < PADDED_DIM / 16; i++)
                multiply_octets<F16>(acc[i], octet_at(2 * i), octet_at(2 * i + 1), weights);
        };
        if (is_edge) add_values([&](int i) { return keep_stored(load_page_values(values, i), first, count); });
        else add_values([&](int i) { return load_page_values(values, i); });
        __syncwarp();
        fetch(page + WARPS, number, 1);
    }

    // Each warp leaves its partials where its pages were.
    const auto partials_of = [](int warp) {
        return reinterpret_cast<Partial*>(shared_memory() + warp * 2 * SIDE_BYTES);
    };
    leave_partials(partials_of(warp), softmax, acc);
    __syncthreads();

    constexpr bool ROUNDS = OUTPUT == FP8_LINES;  // for which a warp must have a whole head
    const auto finish = [&](int i, const auto& values) {
        const int column = first_head * DIM + i;
        if constexpr (ROUNDS) store_fp8(args.extras.fp8_rows(args.output), split.row, column, values, true);
        else store_values(Type(OUTPUT), args.output, i64(split.row) * STRIDE + column, values);
    };
    Partial* const partials = args.partials + (blockIdx.y - split.index) * HEADS + first_head;  // [split, HEADS]
    constexpr int EACH = ROUNDS || (DIM % 4 == 0 && OWN * DIM > 2 * THREADS) ? 4 : 2;  // dimensions of a thread
    ROLLED for (int i = threadIdx.x * EACH; i < own_heads * DIM; i += THREADS * EACH) {
        const int head = i / DIM, dimension = i % DIM;
        const float own_score = HAS_KEYS && split.index == 0 ? own_scores[head] : minus_infinity();
        const float sink = SINKS && split.index == 0 ? own.sinks[head] : minus_infinity();
        float max_score = fmaxf(own_score, sink);
        UNROLL for (int other = 0; other < WARPS; other++)
            max_score = fmaxf(max_score, partials_of(other)[head].max_score);
        const float own_weight = fast_exp2(own_score - max_score);
        float total = own_weight + (SINKS ? fast_exp2(sink - max_score) : 0);
        Vector<float, EACH> sums = {};
        UNROLL for (int e = 0; e < EACH && HAS_KEYS; e++) sums.at[e] = own_weight * own.cached[1][dimension + e];
        UNROLL for (int other = 0; other < WARPS; other++) {
            const Partial& part = partials_of(other)[head];
            const float weight = fast_exp2(part.max_score - max_score);
            total += weight * part.total;
            UNROLL for (int e = 0; e < EACH; e++)
                sums.at[e] += weight * load_as<Vector<float, 2>>(part.acc + dimension + e / 2 * 2).at[e % 2];
        }
        if (split.count == 1) {
            UNROLL for (float& sum : sums.at) sum = __fdividef(sum, total);
            finish(i, sums);
        } else {
            Partial& part = partials[split.index * HEADS + head];
            UNROLL for (int e = 0; e < EACH; e++) part.acc[dimension + e] = sums.at[e];
            if (dimension == 0) part.max_score = max_score, part.total = total;
        }
    }
    if (split.count == 1 ||
        !is_last_block(args.arrivals + (blockIdx.y - split.index) * gridDim.x + blockIdx.x, split.count))
        return;

    // A thread merges pairs of dimensions, as fewer and wider loads make this wait shorter.
    constexpr int OWN_PAIRS = ROUNDS ? 2 : 1, AT_ONCE = 16 / OWN_PAIRS;
    ROLLED for (int item = threadIdx.x * OWN_PAIRS; item < own_heads * PAIRS; item += THREADS * OWN_PAIRS) {
        const int head = item / PAIRS, dimension = item % PAIRS * 2;
        MergedSoftmax all[2 * OWN_PAIRS];
        ROLLED for (int first = 0; first < split.count; first += AT_ONCE) {
            Vector<float, 2> sums[AT_ONCE], values[AT_ONCE][OWN_PAIRS];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const Partial& part = partials[smaller(first + i, split.count - 1) * HEADS + head];
                sums[i] = load_fresh_pair(&part.max_score);
                UNROLL for (int j = 0; j < OWN_PAIRS; j++) values[i][j] = load_fresh_pair(&part.acc[dimension + 2 * j]);
            }
            UNROLL for (int e = 0; e < 2 * OWN_PAIRS; e++)
                all[e].add<AT_ONCE>([&](int i, float& max_score, float& total, float& value) {
                    max_score = first + i < split.count ? sums[i].at[0] : minus_infinity();
                    total = sums[i].at[1], value = values[i][e / 2].at[e % 2];
                });
        }
        Vector<float, 2 * OWN_PAIRS> results;
        UNROLL for (int e = 0; e < 2 * OWN_PAIRS; e++) results.at[e] = __fdividef(all[e].acc, all[e].total);
        finish(head * DIM + dimension, results);
    }
}
