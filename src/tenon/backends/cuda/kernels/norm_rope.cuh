// The work on one head of DIM values between its projection and attention: an RMS norm, then RoPE. Each is optional.
// The first ROTARY_PAIRS pairs are rotated, and they come after BEFORE values that are not.
#pragma once
#include "common.cuh"

constexpr int PAIRS = ceil_div(DIM, 2);
constexpr bool PARTIAL_ROTARY = ROTARY_PAIRS && 2 * ROTARY_PAIRS < DIM;

// The cosine and sine for each pair of a head, at one position.
struct RopeAngles {
    float cosine[PAIRS], sine[PAIRS];

    // By the whole block, with a barrier after it. If a token has M-RoPE positions, a pair takes that of its axis.
    INLINE void fill(const float* frequencies, int position, const float* mrope_positions, const float* axes) {
        position = position / ROPE_STRIDE * ROPE_STRIDE + ROPE_SHIFT;
        for (int pair = threadIdx.x; ROTARY_PAIRS && pair < ROTARY_PAIRS; pair += THREADS) {
            const float own_position = mrope_positions ? mrope_positions[int(axes[pair])] : position;
            const float angle = reduce_angle(__fmul_rn(own_position, frequencies[pair]));
            cosine[pair] = __cosf(angle) * MAGNITUDE;
            sine[pair] = __sinf(angle) * MAGNITUDE;
        }
    }
};

// Where one side of a pair lies. The values that are not rotated are paired up too.
INLINE int index_in_head(int pair, int side) {
    if (!PARTIAL_ROTARY) return ADJACENT ? 2 * pair + side : pair + side * PAIRS;
    if (pair < ROTARY_PAIRS) return BEFORE + (ADJACENT ? 2 * pair + side : pair + side * ROTARY_PAIRS);
    const int unrotated = 2 * (pair - ROTARY_PAIRS) + side;
    return unrotated < BEFORE ? unrotated : unrotated + 2 * ROTARY_PAIRS;
}

// A lane's pairs of a head that one warp holds.
constexpr int LANE_PAIRS = ceil_div(PAIRS, 32);
struct HeadPairs {
    float at[LANE_PAIRS][2];
};

template <class Get> INLINE HeadPairs load_head(Get get) {
    HeadPairs head;
    UNROLL for (int load = 0; load < LANE_PAIRS; load++)
        UNROLL for (int side = 0; side < 2; side++) {
            const int pair = load * 32 + lane_index(), i = index_in_head(pair, side);
            head.at[load][side] = pair < PAIRS && i < DIM ? get(i) : 0;
        }
    return head;
}

// By one warp: hands each finished value of a head to `put(i, value)`. No load has to wait for one of those stores.
// `scale` multiplies the head after its norm.
template <class Put>
INLINE void finish_pairs(bool normed, const float* norm, float eps, float scale, bool rotated, const RopeAngles& angles,
                         HeadPairs head, Put put) {
    const HeadPairs gains = load_head([&](int i) { return normed ? norm[i] : 1; });
    float squares = 0;
    UNROLL for (const auto& pair : head.at)
        UNROLL for (float value : pair) squares += value * value;
    const float factor = scale * (normed ? rsqrtf(reduce_lanes(squares, Sum()) * (1.0f / DIM) + eps) : 1);
    UNROLL for (int load = 0; load < LANE_PAIRS; load++) {
        const int pair = load * 32 + lane_index();
        const bool is_rotated = rotated && pair < ROTARY_PAIRS;
        const float a = head.at[load][0] * (factor * gains.at[load][0]);
        const float b = head.at[load][1] * (factor * gains.at[load][1]);
        head.at[load][0] = is_rotated ? a * angles.cosine[pair] - b * angles.sine[pair] : a;
        head.at[load][1] = is_rotated ? b * angles.cosine[pair] + a * angles.sine[pair] : b;
    }
    UNROLL for (int load = 0; load < LANE_PAIRS; load++)
        UNROLL for (int side = 0; side < 2; side++) {
            const int pair = load * 32 + lane_index(), i = index_in_head(pair, side);
            if (pair < PAIRS && i < DIM) put(i, head.at[load][side]);
        }
}

// The same for the head that `get(i)` reads.
template <class Get, class Put>
INLINE void finish_head(bool normed, const float* norm, float eps, float scale, bool rotated, const RopeAngles& angles,
                        Get get, Put put) {
    finish_pairs(normed, norm, eps, scale, rotated, angles, load_head(get), put);
}
