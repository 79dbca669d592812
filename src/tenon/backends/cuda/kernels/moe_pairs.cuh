// How the blocks of the sort by expert divide a step's (token, slot) pairs, and read their experts.
#pragma once
#include "moe_sort.cuh"

struct Pairs {
    const float* ids;
    int count, start, stop;  // of all, and this block's slice

    // `tokens` are the real ones: a bucket's padding chooses no experts.
    INLINE Pairs(const float* ids, int tokens) : ids(ids), count(tokens * TOP_K) {
        const int slice = ceil_div(count, gridDim.x);
        start = smaller(blockIdx.x * slice, count), stop = smaller(start + slice, count);
    }

    // Calls action(pair, expert) for the pairs from `from` up to `to`.
    template <class Action> INLINE void for_each(int from, int to, Action action) const {
        constexpr int EACH = 8;  // loads in flight
        for (int first = from + threadIdx.x; first < to; first += EACH * THREADS) {
            float own[EACH];
            UNROLL for (int j = 0; j < EACH; j++) {
                const u32 pair = smaller(first + j * THREADS, to - 1);
                own[j] = ids[pair / TOP_K * IDS_STRIDE + pair % TOP_K];
            }
            UNROLL for (int j = 0; j < EACH; j++)
                if (first + j * THREADS < to) action(first + j * THREADS, expert_with(own[j]));
        }
    }
};
