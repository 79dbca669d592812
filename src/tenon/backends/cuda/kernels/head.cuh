// The work on one head of DIM values between its projection and attention: an RMS norm, then RoPE. Each is optional.
#pragma once
#include "common.cuh"

// The cosine and sine for each pair of a head, at one position.
struct Turns {
    float cosine[ceil_div(DIM, 2)], sine[ceil_div(DIM, 2)];

    // By the whole block. Needs a barrier after it.
    INLINE void fill(const float* frequencies, int position) {
        for (int pair = threadIdx.x; ROTATED && pair < DIM / 2; pair += THREADS) {
            // The fast sine is good near zero only, so whole turns are taken off first, with 2 pi in two parts.
            const float angle = __fmul_rn(position, frequencies[pair]), turns = rintf(angle * 0.15915494f);
            const float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
            cosine[pair] = __cosf(rest) * MAGNITUDE;
            sine[pair] = __sinf(rest) * MAGNITUDE;
        }
    }
};

// By one warp: reads the head through `get(i)`, and hands each finished value to `put(i, value)`.
template <class Get, class Put>
INLINE void finish_head(bool normed, const float* norm, float eps, bool rotated, const Turns& turns, Get get, Put put) {
    constexpr int PAIRS = ceil_div(DIM, 2), SHARES = ceil_div(PAIRS, 32);
    const auto index = [](int pair, int side) { return ADJACENT ? 2 * pair + side : pair + side * PAIRS; };
    float values[SHARES][2], squares = 0;
    UNROLL for (int share = 0; share < SHARES; share++)
        UNROLL for (int side = 0; side < 2; side++) {
            const int pair = share * 32 + lane_index();
            values[share][side] = pair < PAIRS && index(pair, side) < DIM ? get(index(pair, side)) : 0;
            squares += values[share][side] * values[share][side];
        }
    const float factor = normed ? rsqrtf(reduce_lanes(squares, Sum()) * (1.0f / DIM) + eps) : 1;
    UNROLL for (int share = 0; share < SHARES; share++) {
        const int pair = share * 32 + lane_index(), first = index(pair, 0), second = smaller(index(pair, 1), DIM - 1);
        if (pair >= PAIRS) break;
        const float a = values[share][0] * (normed ? factor * norm[first] : 1);
        const float b = values[share][1] * (normed ? factor * norm[second] : 1);
        put(first, rotated ? a * turns.cosine[pair] - b * turns.sine[pair] : a);
        if (index(pair, 1) < DIM) put(second, rotated ? b * turns.cosine[pair] + a * turns.sine[pair] : b);
    }
}
