// What Hopper's flash kernels share: rings of buffers between a persistent block's warpgroups, and the scores' WGMMAs.
#pragma once
#include "flash_attention.cuh"

constexpr int ATOM_BYTES = 512, ATOM_ROW_BYTES = CHUNKS * ATOM_BYTES;  // 8 rows by 32 values, and by a whole head
constexpr int QUERY_BYTES = QUERIES * ROW_BYTES, BLOCK_BYTES = BLOCK_KEYS * ROW_BYTES;
// The output's dimensions that a warpgroup has, and those in one WGMMA.
constexpr int OWN_DIM = PADDED_DIM / SLICES;
constexpr int OUTPUT_STEP = OWN_DIM % 128 == 0 ? 128 : OWN_DIM % 96 == 0 ? 96 : OWN_DIM % 64 == 0 ? 64 : 32;
using Output = float[OWN_DIM / 8][4];

// A warp's position in a ring of buffers. It takes `filling` signals to make one full, and `emptying` to make it
// empty again. A warp gives one, or if EVERY_LANE one for each, which racecheck needs to follow ordinary reads.
template <int SLOTS, int BYTES, bool EVERY_LANE = false> struct Ring {
    u8* buffers;
    u64* signals;
    u32 slot = 0, phase = 0;

    INLINE u8* buffer() const { return buffers + slot * BYTES; }
    INLINE u64* full() const { return signals + slot; }
    INLINE u64* empty() const { return signals + SLOTS + slot; }

    INLINE void initialise(int filling, int emptying) const {
        UNROLL for (int i = 0; i < SLOTS; i++) {
            prepare_signal(full() + i, EVERY_LANE ? 32 * filling : filling);
            prepare_signal(empty() + i, EVERY_LANE ? 32 * emptying : emptying);
        }
    }

    INLINE void wait_until_full() const { wait_for_signal(full(), phase); }

    INLINE void wait_until_empty() const {
        wait_for_signal(empty(), phase ^ 1);
        random_delay();
    }

    INLINE void advance() {
        if (++slot == SLOTS) slot = 0, phase ^= 1;
    }

    // By a producer's warp that has filled its part of the buffer without a bulk copy.
    INLINE void publish() {
        fence_async_proxy();
        __syncwarp();
        if (EVERY_LANE || lane_index() == 0) signal(full());
        advance();
    }

    // By a consumer's warp whose matmuls have read the buffer.
    INLINE void release() {
        random_delay();
        __syncwarp();
        if (EVERY_LANE || lane_index() == 0) signal(empty());
        advance();
    }
};

// Work tiles get shorter as their numbers grow, so they are dealt out back and forth, which evens out the loads.
// It also keeps the blocks in step, so that they share their reads of the keys in the L2 cache.
template <class Action> INLINE void for_each_work_tile(const Args& args, Action action) {
    u32 own = blockIdx.x;
    ROLLED for (u32 first = 0; first + own < args.work_tiles; first += gridDim.x, own = gridDim.x - 1 - own) {
        // Unused entries come last, and beside many decodes they are most.
        const u32 entry = (first + own) / (KV_HEADS * BLOCKS_PER_KV_HEAD);
        if (!SPLIT && !static_cast<const Tile*>(args.tiles)[entry].tokens) break;
        if (const WorkTile work(args, first + own); work.tile.tokens) action(work);
    }
}

// The order in which WGMMA leaves a block's scores.
struct NaturalOrder {
    static constexpr int LANE_KEYS = 2;
    static constexpr int key(int i, int e) { return 8 * i + e % 2; }
};

// Starts scores = 64 queries times a block of keys transposed. Both must have arrived.
INLINE void start_scores(Scores& scores, const u8* first_query, const u8* first_key) {
    const SharedOperand<ATOM_ROW_BYTES> queries(first_query), keys(first_key);
    pin(scores);
    wgmma_fence();
    wgmma_shared<BLOCK_KEYS, false>(scores, queries.descriptor(0), keys.descriptor(0));
    UNROLL for (int step = 1; step < PADDED_DIM / 16; step++) {
        const int offset = step / 2 * ATOM_BYTES + step % 2 * 32;
        wgmma_shared<BLOCK_KEYS, true>(scores, queries.descriptor(offset), keys.descriptor(offset));
    }
    wgmma_commit();
}

// A warp's 16 queries, as the first operands of the scores' WGMMAs.
struct HeldQueries {
    u32 steps[PADDED_DIM / 16][4];

    // `first` is the warpgroup's.
    INLINE explicit HeldQueries(const u8* first) {
        const int row = warp_index() % 4 * 16 + lane_index() % 16;
        UNROLL for (int step = 0; step < PADDED_DIM / 16; step++) {
            const int octet = swizzled(row % 8 * 4 + step % 2 * 2 + lane_index() / 16);
            load_matrices<false>(steps[step], first + row / 8 * ATOM_ROW_BYTES + step / 2 * ATOM_BYTES + octet * 16);
        }
    }
};

template <int N = BLOCK_KEYS> INLINE void start_scores(Scores& scores, HeldQueries& queries, const u8* first_key) {
    const SharedOperand<ATOM_ROW_BYTES> keys(first_key);
    pin(scores);
    wgmma_fence();
    wgmma_registers_anew<N>(scores, queries.steps[0], keys.descriptor(0));
    UNROLL for (int step = 1; step < PADDED_DIM / 16; step++)
        wgmma_registers<N>(scores, queries.steps[step], keys.descriptor(step / 2 * ATOM_BYTES + step % 2 * 32));
    wgmma_commit();
}
