// What the flash kernels share: a block's work, and the online softmax of 16 queries.
//
// A work tile is OWN_TOKENS tokens of one of the step's tiles, with OWN_HEADS query heads of one KV head (GQA packing).
// Its queries are numbered [token, head], and it takes their keys in blocks of BLOCK_KEYS. If SPLIT, it has only one KV
// split of those keys, and merge_split_kv.cu follows.
#pragma once
#include "compressed_rows.cuh"

struct Args : PrefillArgs {
    i64 work_tiles;
};

constexpr int HEAD_BLOCKS = GROUP / OWN_HEADS, BLOCKS_PER_KV_HEAD = HEAD_BLOCKS * ceil_div(TILE_TOKENS, OWN_TOKENS);
constexpr int BLOCK_PAGES = BLOCK_KEYS / PAGE_TOKENS;
constexpr int LEAST_PAGES = 4;  // that are worth a split
static_assert(OWN_TOKENS * OWN_HEADS <= QUERIES && SCALE > 0);

// Work tiles are numbered [tile, KV split, KV head, tokens, query heads]. Tiles with more keys come first.
struct WorkTile {
    Tile tile;  // has no tokens if there is nothing to do
    int kv_head, first_head;
    Span keys, rows;    // that any of its queries sees: its own, and compressed ones
    int first_partial;  // in `Args::partials`, for head 0 of its first token
    int splits;         // that the tile's keys are worth
    bool is_first_split, is_partial;

    INLINE WorkTile(const Args& args, u32 number) {
        const u32 entry = number / (KV_HEADS * BLOCKS_PER_KV_HEAD), block = number % BLOCKS_PER_KV_HEAD;
        const Split split = SPLIT ? split_at(args.tiles, entry, args.tile_splits) : Split{0, 0, 0, 0, 1};
        const int skipped = block / HEAD_BLOCKS * OWN_TOKENS;
        tile = SPLIT ? split.tile() : static_cast<const Tile*>(args.tiles)[entry];
        tile.row += skipped;
        tile.position += skipped;
        tile.tokens = smaller(larger(tile.tokens - skipped, 0), OWN_TOKENS);
        kv_head = number / BLOCKS_PER_KV_HEAD % KV_HEADS;
        first_head = kv_head * GROUP + block % HEAD_BLOCKS * OWN_HEADS;
        first_partial = (entry * TILE_TOKENS + skipped) * HEADS;
        is_first_split = split.index == 0;
        is_partial = split.count > 1;
        if (!tile.tokens) return;

        keys = {seen_by(args, 0).first, seen_by(args, tile.tokens - 1).stop};
        rows = {0, compressed_rows(tile.position + tile.tokens - 1)};
        if (SPLIT) {  // the splits were counted for the whole context, of which a window sees less
            const int row_pages = ceil_div(rows.stop, PAGE_TOKENS), first = first_page() - row_pages;
            const int pages = stop_page() - first;
            splits = smaller(split.count, ceil_div(pages, LEAST_PAGES));
            if (split.index >= splits) tile.tokens = 0;
            const Span own = {pages * split.index / splits, pages * (split.index + 1) / splits};
            rows = {own.first * PAGE_TOKENS, smaller(rows.stop, own.stop * PAGE_TOKENS)};
            keys.first = larger(keys.first, (first + own.first) * PAGE_TOKENS);
            keys.stop = smaller(keys.stop, (first + own.stop) * PAGE_TOKENS);
        }
    }

    INLINE Span seen_by(const Args& args, int token) const { return visible_keys<MASK_TYPE>(args.spans, tile, token); }
    INLINE int first_page() const { return u32(keys.first) / PAGE_TOKENS; }
    INLINE int stop_page() const { return (u32(keys.stop) + PAGE_TOKENS - 1) / PAGE_TOKENS; }

    INLINE const int* block_table(const Args& args) const {
        return args.block_tables + layer_block_table(args.block_tables, tile.table, args.extras.window_entry);
    }

    // Queries past the tile's end repeat its last token, and are not stored.
    INLINE bool has(int query) const { return query < tile.tokens * OWN_HEADS; }
    INLINE int token_of(u32 query) const { return smaller(query / OWN_HEADS, tile.tokens - 1); }
    INLINE int head_of(u32 query) const { return first_head + query % OWN_HEADS; }

    INLINE const u16* query_at(const Args& args, int query) const {
        return args.queries + (i64(tile.row + token_of(query)) * HEADS + head_of(query)) * PADDED_DIM;
    }

    // Whether some of `count` values from `start` on may be what an earlier sequence left in the page. Their weights
    // are zero, but they have to be cleared all the same, as zero times NaN is NaN.
    INLINE bool has_stale_values(int start, int count) const {
        return start + count > keys.stop || (FIRST && start < keys.first);
    }
};

using Scores = float[BLOCK_KEYS / 8][4];  // of 16 queries for a block of keys, as `mma`s leave them
using Weights = u32[BLOCK_KEYS / 16][4];  // their exponentials in f16, as `mma`s take them

// The softmax of 16 of a work tile's queries, block of keys after block. Lane 4g + t has queries g and g + 8, which are
// its two `half`s. Its score [i][e] is for key `KeyOrder::key(i, e) + t * KeyOrder::LANE_KEYS` of the block.
template <class KeyOrder> struct OnlineSoftmax {
    // `max_score` follows the largest score only once that is so far above it, so the output is seldom rescaled (as in
    // FlashAttention-4). Weights then reach 2^8, which f16 holds.
    static constexpr float RESCALE_THRESHOLD = 8;

    int first_query;
    Span seen[2], seen_by_all;
    float max_score[2] = {NO_SCORE, NO_SCORE}, rescale[2];
    float total[2] = {};  // this lane's part of it

    INLINE OnlineSoftmax(const Args& args, const WorkTile& work, int first_query) : first_query(first_query) {
        const auto seen_by = [&](int query) {
            const Span all = work.seen_by(args, work.token_of(query));
            return Span{all.first, SPLIT ? smaller(all.stop, work.keys.stop) : all.stop};
        };
        seen_by_all = {seen_by(first_query + 15).first, seen_by(first_query).stop};
        UNROLL for (int half = 0; half < 2; half++) {
            seen[half] = seen_by(query(half));
            if (SINKS && work.is_first_split) {
                max_score[half] = args.extras.sinks[work.head_of(query(half))] * LOG2_E;
                total[half] = lane_index() % 4 == 0;
            }
        }
    }

    INLINE int query(int half) const { return first_query + half * 8 + lane_index() / 4; }

    // Adds any bias to the scores of the keys from `start` on, and masks them. Most blocks need neither.
    INLINE void bias_and_mask(const Args& args, const WorkTile& work, Scores& scores, int start) const {
        const int own_start = start + lane_index() % 4 * KeyOrder::LANE_KEYS;
        if (EXTENT && work.tile.position - (start + BLOCK_KEYS) < EXTENT) add_bias(args, work, scores, own_start);
        if (start + BLOCK_KEYS > seen_by_all.stop || ((WINDOW || FIRST) && start < seen_by_all.first))
            mask(scores, own_start, seen);
    }

    INLINE void update_max(const Scores& scores) {
        UNROLL for (int half = 0; half < 2; half++) {
            float largest = scores[0][2 * half];
            UNROLL for (int i = 1; i < BLOCK_KEYS / 4; i++) largest = fmaxf(largest, scores[i / 2][2 * half + i % 2]);
            largest = reduce_lanes<4>(largest, Largest()) * SCORE_FACTOR;
            const float new_max = largest > max_score[half] + RESCALE_THRESHOLD ? largest : max_score[half];
            rescale[half] = fast_exp2(max_score[half] - new_max);
            max_score[half] = new_max;
            total[half] *= rescale[half];
        }
    }

    INLINE void exponentiate(Scores& scores) {
        UNROLL for (int i = 0; i < BLOCK_KEYS / 8; i++)
            UNROLL for (int e = 0; e < 4; e++) {
                scores[i][e] = fast_exp2(fmaf(scores[i][e], SCORE_FACTOR, -max_score[e / 2]));
                total[e / 2] += scores[i][e];
            }
    }

    // Brings the output of the earlier blocks into line with the last `update_max`.
    template <int N> INLINE void rescale_output(float (&output)[N][4]) const {
        if (!__any_sync(ALL_LANES, rescale[0] != 1 || rescale[1] != 1)) return;
        UNROLL for (int i = 0; i < N; i++)
            UNROLL for (int e = 0; e < 4; e++) output[i][e] *= rescale[e / 2];
    }

    // Normalises the output, which has the dimensions from `first_dimension` on, or leaves it to be merged.
    template <int N>
    INLINE void store(const Args& args, const WorkTile& work, const float (&output)[N][4], int first_dimension) const {
        const bool is_partial = SPLIT && work.is_partial;
        UNROLL for (int half = 0; half < 2; half++) {
            const float sum = reduce_lanes<4>(total[half], Sum()), factor = is_partial ? 1 : __fdividef(1, sum);
            const int token = work.token_of(query(half)), head = work.head_of(query(half));
            const auto pair_at = [&](int i) -> Vector<float, 2> {
                return {output[i][2 * half] * factor, output[i][2 * half + 1] * factor};
            };
            const i64 row = work.tile.row + token, first = row * STRIDE + head * DIM;
            if constexpr (OUTPUT == FP8_LINES) {
                static_assert(!SPLIT && 8 * N == 128);
                store_fp8_line(args.extras.fp8_rows(args.output), row, head, pair_at, work.has(query(half)));
                continue;
            }
            if constexpr (!SPLIT && OUTPUT != F32 && DIM == PADDED_DIM) {  // in whole sectors
                u16* const own = static_cast<u16*>(args.output) + first + first_dimension + lane_index() % 4 * 8;
                UNROLL for (int chunk = 0; chunk < N / 4; chunk++) {
                    Octet octet;
                    UNROLL for (int i = 0; i < 4; i++)
                        octet.at[i] = to_pair(Type(OUTPUT), pair_at(4 * chunk + i).at[0], pair_at(4 * chunk + i).at[1]);
                    octet = transpose_words(octet);
                    if (work.has(query(half))) store_as(own + 32 * chunk, octet);
                }
                continue;
            }
            if (!work.has(query(half))) continue;
            SplitPartial* const partial = args.partials + work.first_partial + token * HEADS + head;
            if (is_partial && first_dimension == 0 && lane_index() % 4 == 0)
                partial->max_score = max_score[half], partial->total = sum, partial->splits = work.splits;
            UNROLL for (int i = 0; i < N; i++) {
                const int dimension = first_dimension + i * 8 + lane_index() % 4 * 2;
                if (DIM < PADDED_DIM && dimension >= DIM) break;
                if (is_partial) store_as(partial->acc + dimension, pair_at(i));
                else store_values(Type(OUTPUT), args.output, first + dimension, pair_at(i));
            }
        }
    }

    static INLINE void mask(Scores& scores, int own_start, const Span (&seen)[2]) {
        UNROLL for (int i = 0; i < BLOCK_KEYS / 8; i++)
            UNROLL for (int e = 0; e < 4; e++) {
                const int key = KeyOrder::key(i, e);
                if (key >= seen[e / 2].stop - own_start || ((WINDOW || FIRST) && key < seen[e / 2].first - own_start))
                    scores[i][e] = minus_infinity();
            }
    }

    INLINE void add_bias(const Args& args, const WorkTile& work, Scores& scores, int own_start) const {
        UNROLL for (int half = 0; half < 2; half++) {
            const int token = work.token_of(query(half));
            const float* const bias = args.extras.bias_of(work.tile.row + token, work.head_of(query(half)));
            UNROLL for (int i = 0; i < BLOCK_KEYS / 4; i++) {
                const int distance = work.tile.position + token - own_start - KeyOrder::key(i / 2, i % 2);
                if (0 <= distance && distance < EXTENT) scores[i / 2][2 * half + i % 2] += bias[distance] * (1 / SCALE);
            }
        }
    }
};

INLINE void round_weights(Weights& weights, const Scores& scores) {
    UNROLL for (int i = 0; i < BLOCK_KEYS / 4; i++)
        weights[i / 4][i % 4] = f16_pair(scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
}
