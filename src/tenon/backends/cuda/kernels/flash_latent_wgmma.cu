// Attention on Hopper where a key is its own value, as in latent attention. See flash_attention.cuh too.
//
// Blocks are persistent, and a work tile has 64 queries. Their output fills the registers of two warpgroups, so a
// block's four warpgroups are stations on a line. The producer gathers rows into a ring, a block of keys at a time:
// first any compressed ones, and then the tile's own. The scorer takes them through the softmax. Each of the two adders
// multiplies its weights by half of the same rows' dimensions, which WGMMA reads transposed.
#include "flash_attention_wgmma.cuh"

constexpr int PRODUCER_REGISTERS = 40, SCORER_REGISTERS = 104, ADDER_REGISTERS = 184;
static_assert(WARPS == 16 && QUERIES == 64 && BLOCK_PAGES == 1 && SLICES == 2 && PADDED_DIM % 64 == 0 && PLAIN_ROWS);

// What each of the scorer's threads hands to the adders' threads that have its two queries.
union Handover {
    struct {
        Octet weights[BLOCK_KEYS / 16][128];
        Vector<float, 2> rescale[128];
    } block;
    struct {
        Vector<float, 2> max_score[128], total[128];
    } end;
};

// Threads read and write this buffer themselves. Each signals for its own part, which racecheck can follow.
struct Handovers : Ring<1, sizeof(Handover)> {
    INLINE void publish() { signal(full()), advance(); }
    INLINE void release() { random_delay(), signal(empty()), advance(); }
};

struct Rings {
    static constexpr int HANDOVER_AT = QUERY_BYTES + STAGES * BLOCK_BYTES, SIGNALS_AT = HANDOVER_AT + sizeof(Handover);
    static_assert(SHARED_BYTES >= 1024 + SIGNALS_AT + 16 * (2 + STAGES));

    Ring<1, QUERY_BYTES> queries;
    Ring<STAGES, BLOCK_BYTES> keys;
    Handovers handovers;

    INLINE explicit Rings(u8* start) {
        u64* const signals = reinterpret_cast<u64*>(start + SIGNALS_AT);
        queries = {start, signals};
        handovers = {{start + HANDOVER_AT, signals + 2}};
        keys = {start + QUERY_BYTES, signals + 4};
    }

    INLINE Handover& handover() const { return *reinterpret_cast<Handover*>(handovers.buffer()); }
};

// A work tile's blocks of keys.
struct Blocks {
    const WorkTile& work;
    int compressed, all;

    static INLINE int count(const Span& span) { return ceil_div(larger(span.stop - span.first, 0), BLOCK_KEYS); }

    INLINE explicit Blocks(const WorkTile& work)
        : work(work), compressed(count(work.rows)), all(compressed + count(work.keys)) {}

    INLINE bool is_compressed(int block) const { return COMPRESSED_TOKENS && block < compressed; }

    // The index of its first compressed row, or else the position of its first key.
    INLINE int start(int block) const {
        if (is_compressed(block)) return work.rows.first + block * BLOCK_KEYS;
        return work.keys.first + (block - compressed) * BLOCK_KEYS;
    }
};

// Fills a ring's next buffer with ROWS rows. Each of the producer's warps copies a quarter, and a lane finds one.
template <int ROWS, class AnyRing, class Find> INLINE void gather(AnyRing& ring, Find find) {
    constexpr int OWN_ROWS = ROWS / 4;
    const int lane = lane_index(), first = warp_index() * OWN_ROWS;
    const u64 found = u64(find(first + lane % OWN_ROWS));
    ring.wait_until_empty();
    UNROLL for (int i = 0; i < OWN_ROWS; i += 8) {
        const u8* const from = reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, found, i + lane / 4)) + lane % 4 * 16;
        u8* const to = opaque_shared(ring.buffer() + (first + i) / 8 * ATOM_ROW_BYTES + swizzled(lane) * 16);
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) copy_async(to + chunk * ATOM_BYTES, from + chunk * 64);
    }
    signal_after_copies(ring.full());
    ring.advance();
}

// Past the end the last row stands in, since what has not been stored may be NaN.
INLINE void produce(const Args& args, const WorkTile& work, Rings& rings) {
    const Blocks blocks(work);
    const int* const table = work.block_table(args);
    ROLLED for (int block = 0; block < blocks.all; block++) {
        gather<BLOCK_KEYS>(rings.keys, [&](int row) {
            const int index = blocks.start(block) + row;
            if (blocks.is_compressed(block))
                return compressed_row(args, work.tile, smaller(index, work.rows.stop - 1));
            const u32 position = smaller(index, work.keys.stop - 1);
            return args.cache + page_offset(table[position / PAGE_TOKENS], work.kv_head) +
                   position % PAGE_TOKENS * ROW_BYTES;
        });
        if (block == 0) gather<QUERIES>(rings.queries, [&](int query) { return work.query_at(args, query); });
    }
}

// The tensor cores make a block's scores during the softmax of the one before.
INLINE void score(const Args& args, const WorkTile& work, Rings& rings) {
    const Blocks blocks(work);
    const int thread = threadIdx.x % 128, first_query = thread / 32 * 16;
    OnlineSoftmax<NaturalOrder> softmax(args, work, first_query);
    const auto rows_seen_by = [&](int query) {
        return Span{0, compressed_rows(work.tile.position + work.token_of(query))};
    };
    const auto start_block = [&](Scores& scores) {
        rings.keys.wait_until_full();
        fence_async_proxy();
        start_scores(scores, rings.queries.buffer(), rings.keys.buffer());
        rings.keys.advance();
    };
    const auto finish_block = [&](Scores& scores, int block) {
        const int start = blocks.start(block);
        if (!blocks.is_compressed(block)) softmax.bias_and_mask(args, work, scores, start);
        else if (start + BLOCK_KEYS > rows_seen_by(first_query).stop)
            softmax.mask(scores, start + thread % 4 * NaturalOrder::LANE_KEYS,
                         {rows_seen_by(softmax.query(0)), rows_seen_by(softmax.query(1))});
        softmax.update_max(scores);
        softmax.exponentiate(scores);
        Weights weights;
        round_weights(weights, scores);
        rings.handovers.wait_until_empty();
        auto& to = rings.handover().block;
        UNROLL for (int i = 0; i < BLOCK_KEYS / 16; i++)
            to.weights[i][thread] = {weights[i][0], weights[i][1], weights[i][2], weights[i][3]};
        to.rescale[thread] = {softmax.rescale[0], softmax.rescale[1]};
        rings.handovers.publish();
    };

    Scores scores, next;
    rings.queries.wait_until_full();
    start_block(scores);
    wgmma_wait<0>();
    pin(scores);
    ROLLED for (int block = 0; block < blocks.all - 1; block++) {
        start_block(next);
        finish_block(scores, block);
        wgmma_wait<0>();
        pin(next);
        UNROLL for (int i = 0; i < BLOCK_KEYS / 2; i++) scores[i / 4][i % 4] = next[i / 4][i % 4];
    }
    rings.queries.release();
    finish_block(scores, blocks.all - 1);

    rings.handovers.wait_until_empty();
    rings.handover().end.max_score[thread] = {softmax.max_score[0], softmax.max_score[1]};
    rings.handover().end.total[thread] = {softmax.total[0], softmax.total[1]};
    rings.handovers.publish();
}

INLINE void add(const Args& args, const WorkTile& work, Rings& rings, int first_dimension) {
    const int thread = threadIdx.x % 128;
    OnlineSoftmax<NaturalOrder> softmax(args, work, thread / 32 * 16);
    Output output = {};
    ROLLED for (int left = Blocks(work).all; left; left--) {
        Weights weights;
        rings.handovers.wait_until_full();  // which shows that the block of keys has arrived too
        const auto& from = rings.handover().block;
        UNROLL for (int half = 0; half < 2; half++) softmax.rescale[half] = from.rescale[thread].at[half];
        UNROLL for (int i = 0; i < BLOCK_KEYS / 16; i++) {
            const Octet octet = from.weights[i][thread];
            UNROLL for (int e = 0; e < 4; e++) weights[i][e] = octet.at[e];
        }
        rings.handovers.release();
        softmax.rescale_output(output);

        const SharedOperand<ATOM_ROW_BYTES> values(rings.keys.buffer() + first_dimension / 32 * ATOM_BYTES);
        pin(weights);
        pin(output);
        wgmma_fence();
        UNROLL for (int step = 0; step < BLOCK_KEYS / 16; step++)
            UNROLL for (int dimension = 0; dimension < OWN_DIM; dimension += OUTPUT_STEP) {
                const int offset = 2 * step * ATOM_ROW_BYTES + dimension / 32 * ATOM_BYTES;
                wgmma_transposed<OUTPUT_STEP>(output + dimension / 8, weights[step], values.descriptor(offset));
            }
        wgmma_commit();
        wgmma_wait<0>();
        pin(output);
        rings.keys.release();
    }
    rings.handovers.wait_until_full();
    UNROLL for (int half = 0; half < 2; half++) {
        softmax.max_score[half] = rings.handover().end.max_score[thread].at[half];
        softmax.total[half] = rings.handover().end.total[thread].at[half];
    }
    rings.handovers.release();
    softmax.store(args, work, output, first_dimension);
}

KERNEL(1) {
    let_next_kernel_start();
    if (SPLIT && blockIdx.x && !WorkTile(args, blockIdx.x).tile.tokens) return;  // it has that work tile alone
    Rings rings(aligned_shared_memory());
    if (threadIdx.x == 0) {
        rings.queries.initialise(128, 4);
        rings.keys.initialise(128, 8);
        rings.handovers.initialise(128, 256);
    }
    __syncthreads();
    wait_for_inputs();
    const int warpgroup = uniform_warp_index() / 4;
    if (warpgroup == 0) {
        keep_registers<PRODUCER_REGISTERS>();
        for_each_work_tile(args, [&](const WorkTile& work) { produce(args, work, rings); });
        commit_copies();
        wait_for_copies<0>();
    } else if (warpgroup == 1) {
        keep_registers<SCORER_REGISTERS>();
        for_each_work_tile(args, [&](const WorkTile& work) { score(args, work, rings); });
    } else {
        take_registers<ADDER_REGISTERS>();
        for_each_work_tile(args, [&](const WorkTile& work) { add(args, work, rings, (warpgroup - 2) * OWN_DIM); });
    }
}
