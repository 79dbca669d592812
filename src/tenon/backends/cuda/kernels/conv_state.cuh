// A conv state (`ConvState`) is a ring of RING rows, which may lie in different pages of a sequence's state slot.
// Any run of a chunk may read it, so one launch can also write it only for a chunk that has no more than one.
#pragma once
#include "batch.cuh"

struct Ring {
    float* rows[RING];

    // By the whole block.
    INLINE void find(const StateParts& parts, int table) {
        for (int i = threadIdx.x; i < RING; i += THREADS) rows[i] = parts.at(table, i);
        __syncthreads();
    }

    INLINE float* at(u32 position) const { return rows[position % RING]; }
};
