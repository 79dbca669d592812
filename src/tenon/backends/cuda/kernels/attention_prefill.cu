// Paged attention for a tile of consecutive tokens of one sequence, after store_kv.cu (FlashAttention-2,
// arXiv:2307.08691). It serves what the faster kernels of flash_attention.cuh do not: batch-invariant prefill, a token
// with its drafts, keys that are their own values, and heads too large for the other kernels.
//
// Block (x, y) has OWN_TOKENS tokens of tile y, and OWN_HEADS query heads of one KV head. Its queries are numbered
// [token, head], 16 to a warp, and the warps share each step of 32 keys through a ring buffer in shared memory. The
// steps are the visible pages, and then any compressed rows. SLICES warps may divide the dimensions of the same
// queries. Or TEAMS of warps may have the same queries, and take steps side by side.
// If SPLIT, y is one KV split for a few tokens, and merge_split_kv.cu follows; but if UNSPLIT, the first split takes
// all the steps. If FIXED_ORDER, the pages are taken in the order of fixed_splits.cuh.
#include "kv_pipeline.cuh"
#include "compressed_rows.cuh"
#include "fixed_splits.cuh"

using Args = PrefillArgs;

constexpr int HEAD_BLOCKS = GROUP / OWN_HEADS, BLOCKS_PER_KV_HEAD = HEAD_BLOCKS * ceil_div(TILE_TOKENS, OWN_TOKENS);
constexpr int OWN_CHUNKS = CHUNKS / SLICES;
constexpr int LEAST_STEPS = DIM > 256 && !PLAIN_ROWS ? 1 : 4;  // that are worth a split
constexpr int PAGES_AHEAD = 8;
using QkTile = Vector<float, 4>[4][32];
constexpr int TEAM_WARPS = WARPS / TEAMS, RING_STEPS = STAGES * TEAMS;
static_assert(SHARED_BYTES >= RING_STEPS * Stage::BYTES + (SLICES > 1) * WARPS * sizeof(QkTile));
static_assert(OWN_TOKENS * OWN_HEADS <= 16 * TEAM_WARPS / SLICES && (TEAMS == 1 || (SLICES == 1 && !FIXED_ORDER)));

INLINE Span seen_by(const Args& args, const Tile& tile, int token) {
    return visible_keys<MASK_TYPE>(args.spans, tile, token);
}

// Every warp of the block comes here. Those of one slice after another add up their scores, in the same order.
INLINE void add_slices(float (&qk)[4][4], bool skips) {
    QkTile* const of_warp = reinterpret_cast<QkTile*>(shared_memory() + STAGES * Stage::BYTES);
    UNROLL for (int i = 0; i < 4 && !skips; i++)
        of_warp[warp_index()][i][lane_index()] = {qk[i][0], qk[i][1], qk[i][2], qk[i][3]};
    __syncthreads();
    UNROLL for (int slice = 0; slice < SLICES && !skips; slice++)
        UNROLL for (int i = 0; i < 4; i++) {
            const auto part = of_warp[warp_index() / SLICES * SLICES + slice][i][lane_index()];
            UNROLL for (int e = 0; e < 4; e++) qk[i][e] = slice ? qk[i][e] + part.at[e] : part.at[e];
        }
}

// Every warp of the block comes here, and those of the first team take in the others' softmaxes.
INLINE void merge_teams(Softmax (&softmax)[2], float (&acc)[4 * OWN_CHUNKS][4]) {
    using Sums = Vector<float, 4>[1 + 4 * OWN_CHUNKS][32];
    static_assert((WARPS - TEAM_WARPS) * sizeof(Sums) <= SHARED_BYTES);
    Sums* const of_warp = reinterpret_cast<Sums*>(shared_memory());
    const int lane = lane_index(), warp = warp_index();
    __syncthreads();
    if (warp >= TEAM_WARPS) {
        Sums& own = of_warp[warp - TEAM_WARPS];
        own[0][lane] = {softmax[0].max_score, softmax[1].max_score, softmax[0].total, softmax[1].total};
        UNROLL for (int i = 0; i < 4 * OWN_CHUNKS; i++) own[1 + i][lane] = {acc[i][0], acc[i][1], acc[i][2], acc[i][3]};
    }
    __syncthreads();
    ROLLED for (int team = 1; team < TEAMS && warp < TEAM_WARPS; team++) {
        const Sums& other = of_warp[(team - 1) * TEAM_WARPS + warp];
        const auto theirs = other[0][lane];
        const Fold folds[2] = {{softmax[0].max_score, theirs.at[0]}, {softmax[1].max_score, theirs.at[1]}};
        UNROLL for (int half = 0; half < 2; half++)
            softmax[half].total = folds[half](softmax[half].total, theirs.at[2 + half]);
        UNROLL for (int i = 0; i < 4 * OWN_CHUNKS; i++) {
            const auto part = other[1 + i][lane];
            UNROLL for (int e = 0; e < 4; e++) acc[i][e] = folds[e / 2](acc[i][e], part.at[e]);
        }
    }
}

KERNEL(FIXED_ORDER && PADDED_DIM <= 64 && THREADS <= 256 ? 2 : 1) {
    let_next_kernel_start();
    Split split = SPLIT ? split_at(args.tiles, blockIdx.y, args.tile_splits) : Split{0, 0, 0, 0, 1};
    if (UNSPLIT) split.count = split.count && split.index == 0;
    Tile tile = SPLIT ? split.tile() : static_cast<const Tile*>(args.tiles)[blockIdx.y];
    const int skipped = blockIdx.x % BLOCKS_PER_KV_HEAD / HEAD_BLOCKS * OWN_TOKENS;
    if (BLOCKS_PER_KV_HEAD > HEAD_BLOCKS) {
        tile.row += skipped, tile.position += skipped;
        tile.tokens = smaller(larger(tile.tokens - skipped, 0), OWN_TOKENS);
    }
    if (!tile.tokens && blockIdx.y == 0) wait_for_inputs();
    if (!tile.tokens) return;
    const int kv_head = blockIdx.x / BLOCKS_PER_KV_HEAD;
    const int first_head = kv_head * GROUP + blockIdx.x % HEAD_BLOCKS * OWN_HEADS;
    const int lane = lane_index(), warp = warp_index(), team = TEAMS > 1 ? warp / TEAM_WARPS : 0;
    const int first_query = (warp - team * TEAM_WARPS) / SLICES * 16;
    const int first_chunk = warp % SLICES * OWN_CHUNKS;
    const int table = layer_block_table(args.block_tables, tile.table, args.extras.window_entry);

    const Span all = {seen_by(args, tile, 0).first, seen_by(args, tile, tile.tokens - 1).stop};
    const int stop_page = ceil_div(all.stop, PAGE_TOKENS), more_rows = compressed_rows(tile.position + tile.tokens - 1);
    int first_step = all.first / PAGE_TOKENS, stop_step = stop_page + ceil_div(more_rows, PAGE_TOKENS), splits = 1;
    if (SPLIT) {  // they were counted for the whole context
        const int steps = stop_step - first_step;
        splits = smaller(split.count, ceil_div(steps, LEAST_STEPS));
        if (split.index >= splits) return;
        stop_step = first_step + steps * (split.index + 1) / splits;
        first_step += steps * split.index / splits;
    }
    if constexpr (SPLIT && !PLAIN_ROWS) {  // into the L2 cache, while the kernels before this one end
        for (int step = first_step + warp; step < smaller(stop_step, first_step + PAGES_AHEAD); step += WARPS) {
            const u8* const page = args.cache + page_offset(args.block_tables[table + step], kv_head);
            for (int at = lane * 128; at < Stage::BYTES; at += 32 * 128) prefetch(page + at);
        }
        if (SINKS && threadIdx.x < OWN_HEADS) prefetch(args.extras.sinks + first_head + threadIdx.x);
    }
    wait_for_inputs();

    const auto stage_of = [&](u32 step) { return shared_memory() + step % RING_STEPS * Stage::BYTES; };
    const auto own_row = [&](int step) -> const u8* {
        const int position = step * PAGE_TOKENS + lane, index = position - stop_page * PAGE_TOKENS;
        if (all.first <= position && position < all.stop)
            return args.cache + page_offset(args.block_tables[table + step], kv_head) + lane * ROW_BYTES;
        return 0 <= index && index < more_rows ? compressed_row(args, tile, index) : nullptr;
    };
    PageWalk<1> at(first_step, stop_step, 0), ahead = at;
    const auto source_of = [&](int step) {  // of each in turn
        const int page = FIXED_ORDER ? ahead.page : step;
        if (FIXED_ORDER) ahead.advance(1);
        if constexpr (PLAIN_ROWS) return step < stop_step ? own_row(step) : nullptr;
        else return step < stop_step ? args.block_tables[table + page] : -1;
    };
    const auto fetch_step = [&](int step, auto source) {
        if constexpr (sizeof source == sizeof(int)) PageStage::fetch(stage_of(step), args.cache, kv_head, source);
        else if (step < stop_step) RowStage::fetch(stage_of(step), source);
    };
    decltype(source_of(0)) sources[TEAMS];
    const auto find = [&](int first) { UNROLL for (int i = 0; i < TEAMS; i++) sources[i] = source_of(first + i); };
    const auto fetch = [&](int first) {  // a step for each team, and finds the next ones
        UNROLL for (int i = 0; i < TEAMS; i++) fetch_step(first + i, sources[i]);
        commit_copies();
        find(first + TEAMS);
    };
    find(first_step);
    UNROLL for (int i = 0; i < STAGES - 1; i++) fetch(first_step + i * TEAMS);

    // A lane has two queries. Those past the tile's end repeat its last token, and are not stored.
    const auto query_of = [&](int half) { return first_query + half * 8 + lane / 4; };
    const auto token_of = [&](int query) { return smaller(query / OWN_HEADS, tile.tokens - 1); };
    const auto head_of = [&](int query) { return first_head + query % OWN_HEADS; };
    Octet queries[2][OWN_CHUNKS];
    Softmax softmax[2], of_splits[2];  // if FIXED_ORDER, of this fixed split and of the earlier ones, with whole totals
    UNROLL for (int half = 0; half < 2; half++) {
        const i64 head = i64(tile.row + token_of(query_of(half))) * HEADS + head_of(query_of(half));
        UNROLL for (int chunk = 0; chunk < OWN_CHUNKS; chunk++)
            queries[half][chunk] =
                load_as<Octet>(args.queries + head * PADDED_DIM + (first_chunk + chunk) * 32 + lane % 4 * 8);
        if (SINKS && split.index == 0 && team == 0)
            (FIXED_ORDER ? of_splits : softmax)[half] = {args.extras.sinks[head_of(query_of(half))] * LOG2_E,
                                                     float(FIXED_ORDER || lane % 4 == 0)};
    }
    const Span earliest = seen_by(args, tile, token_of(first_query));
    const Span latest = seen_by(args, tile, token_of(first_query + 15));
    const bool idle = first_query >= tile.tokens * OWN_HEADS;

    float acc[4 * OWN_CHUNKS][4] = {}, acc_of_splits[4 * OWN_CHUNKS][4] = {};
    const auto end_fixed_split = [&] {
        UNROLL for (int half = 0; half < 2; half++) {
            const Fold fold(of_splits[half].max_score, softmax[half].max_score);
            of_splits[half].total = fold(of_splits[half].total, softmax[half].total);
            softmax[half] = {};
            UNROLL for (int i = 0; i < 8 * OWN_CHUNKS; i++) {
                float &sum = acc_of_splits[i / 2][half * 2 + i % 2], &part = acc[i / 2][half * 2 + i % 2];
                sum = fold(sum, part), part = 0;
            }
        }
    };
    for (int first = first_step, fixed_split = 0; first < stop_step; first += TEAMS) {
        const int step = first + team, page = FIXED_ORDER ? at.page : step;
        if (FIXED_ORDER && at.fixed_split != fixed_split) end_fixed_split(), fixed_split = at.fixed_split;
        if (FIXED_ORDER) at.advance(1);
        wait_for_copies<larger(STAGES - 2, 0)>();
        __syncthreads();
        fetch(first + (STAGES - 1) * TEAMS);
        if (STAGES == 1) wait_for_copies<0>(), __syncthreads();  // wide heads on a card with little shared memory
        const bool is_compressed = COMPRESSED_TOKENS && step >= stop_page;
        const int start = (is_compressed ? step - stop_page : page) * PAGE_TOKENS, own_start = start + lane % 4 * 8;
        const bool skips = idle || (TEAMS > 1 && step >= stop_step) || (!is_compressed && start >= latest.stop);
        if (SLICES == 1 && skips) continue;
        const u8* const stage = stage_of(step);

        Bias bias[2];
        UNROLL for (int half = 0; EXTENT && half < 2; half++) {
            const int token = token_of(query_of(half));
            bias[half].load(args.extras.bias_of(tile.row + token, head_of(query_of(half))),
                            is_compressed ? -1 : tile.position + token - own_start);
        }
        float qk[4][4] = {};
        if (!skips) {
            UNROLL for (int chunk = 0; chunk < OWN_CHUNKS; chunk++)
                UNROLL for (int quarter = 0; quarter < 4; quarter++)
                    multiply_octets<F16>(qk[quarter], queries[0][chunk], queries[1][chunk],
                                         Stage::keys(stage, quarter, first_chunk + chunk));
        }
        if (SLICES > 1) add_slices(qk, skips);
        if (skips) continue;

        const bool masked = is_compressed || start + PAGE_TOKENS > earliest.stop || start < latest.first;
        Octet weights[2];
        float rescale[2], weight[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const int token = token_of(query_of(half));
            const Span own =
                is_compressed ? Span{0, compressed_rows(tile.position + token)} : seen_by(args, tile, token);
            if (EXTENT) bias[half].add_to(qk, half);
            Softmax of_page;
            weights[half] = (FIXED_ORDER ? of_page : softmax[half])
                                .add(qk, half, masked, own.first - own_start, own.stop - own_start, rescale[half]);
            if (!FIXED_ORDER) continue;
            const Fold fold(softmax[half].max_score, of_page.max_score);
            softmax[half].total = fold(softmax[half].total, reduce_lanes<4>(of_page.total, Sum()));
            rescale[half] = fold.rescale, weight[half] = fold.weight;
        }
        if (__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1))
            UNROLL for (int i = 0; i < 4 * OWN_CHUNKS; i++)
                UNROLL for (int e = 0; e < 4; e++) acc[i][e] *= rescale[e / 2];

        const auto accumulate = [&](int i, const Octet& values) {
            float part[4] = {};
            multiply_octets<F16>(FIXED_ORDER ? part : acc[i], weights[0], weights[1], values);
            UNROLL for (int e = 0; FIXED_ORDER && e < 4; e++) acc[i][e] = fmaf(part[e], weight[e / 2], acc[i][e]);
        };
        if (PLAIN_ROWS || (start + PAGE_TOKENS <= all.stop && (!FIRST || start >= all.first))) {
            UNROLL for (int i = 0; i < 4 * OWN_CHUNKS; i++) accumulate(i, Stage::values(stage, 4 * first_chunk + i));
        } else {  // the rest of the page is what some earlier sequence left there
            const int first = all.first - own_start, stop = all.stop - own_start;
            UNROLL for (int i = 0; i < 4 * OWN_CHUNKS; i++)
                accumulate(i, keep_stored(Stage::values(stage, 4 * first_chunk + i), first, stop));
        }
    }
    if (FIXED_ORDER) end_fixed_split();
    if constexpr (TEAMS > 1) merge_teams(softmax, acc);
    if (team) return;

    UNROLL for (int half = 0; half < 2; half++) {
        const float total = FIXED_ORDER ? of_splits[half].total : reduce_lanes<4>(softmax[half].total, Sum());
        const float factor = split.count > 1 ? 1 : __fdividef(1, total);
        const int query = query_of(half), token = query / OWN_HEADS;
        if (query >= tile.tokens * OWN_HEADS) continue;
        SplitPartial* const partial =
            args.partials + (blockIdx.y * TILE_TOKENS + skipped + token) * HEADS + head_of(query);
        if (split.count > 1 && first_chunk == 0 && lane % 4 == 0)
            partial->max_score = softmax[half].max_score, partial->total = total, partial->splits = splits;
        const i64 head = i64(tile.row + token) * STRIDE + head_of(query) * DIM;
        UNROLL for (int i = 0; i < 4 * OWN_CHUNKS; i++) {
            const int dimension = first_chunk * 32 + i * 8 + lane % 4 * 2;
            Vector<float, 2> pair;
            UNROLL for (int e = 0; e < 2; e++)
                pair.at[e] = FIXED_ORDER ? __fdividef(acc_of_splits[i][half * 2 + e], total)
                                     : acc[i][half * 2 + e] * factor;
            if (dimension < DIM && split.count > 1) store_as(partial->acc + dimension, pair);
            else if (dimension < DIM) store_values(Type(OUTPUT), args.output, head + dimension, pair);
        }
    }
}
