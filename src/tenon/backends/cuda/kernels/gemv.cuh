// The inner loop of a GEMV: one token times a unit of weights that `fetch_unit` copied.
//
// Decoding each weight would take longer than fetching it. So the bare codes go to the tensor cores, as subnormal f16,
// and the scales are applied to each group's sum. The token needs only one of the operand's eight columns, so column 2c
// takes chunk c of it, and lane 4g + c is left with that chunk's sums. Column 2c + 1 serves a chunk's second group.
#pragma once
#include "weight_layout.cuh"

// Subnormal bf16 would vanish in the products. So there a code is added to 128, if it fits in the mantissa.
constexpr bool ADDED_CODES = HALF == BF16 && CODEBOOK == LINEAR && !HAS_GRID && LOW_BITS + HIGH_BITS <= 7;
constexpr bool SCALES_LAST = !DENSE && (HALF == F16 || ADDED_CODES);
constexpr int CODE_ZERO = ADDED_CODES ? 128 + ZERO : BARE_ZERO;
constexpr int CHUNK_GROUPS = GROUP < 32 ? 2 : 1;

INLINE void multiply_codes(float (&sums)[4], const u8* unit, const u8* input, int lane) {
    const int g = lane / 4, t = lane % 4;
    Octet x = {};
    if (CHUNK_GROUPS == 1 || g % 2 == t / 2) x = load_as<Octet>(input + g / 2 * 64 + t * 16);

    float dots[4] = {};
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
        float first[4] = {}, second[4] = {};  // their codes lie at different bits of their bytes
        if constexpr (ADDED_CODES) {
            const Fragment weights = PlaneCodes(unit, chunk, lane).added_to_128();
            multiply_octets<BF16>(first, weights.upper, weights.lower, x);
            UNROLL for (int e = 0; e < 4; e++)
                if (chunk == t) dots[e] = first[e];
            continue;
        }
        const BareCodes codes(unit, chunk, lane);
        mma<false>(first, codes.bare(0), codes.bare(4), codes.bare(1), codes.bare(5), x.at[0], x.at[1]);
        mma<false>(second, codes.bare(2), codes.bare(6), codes.bare(3), codes.bare(7), x.at[2], x.at[3]);
        UNROLL for (int e = 0; e < 4; e++)
            if (chunk == t) dots[e] = fmaf(second[e], 1.0f / (1 << BareCodes::bit_shift(2 + e / 2 * 4)), first[e]);
    }

    constexpr u32 ONE = ADDED_CODES ? 0x3f803f80 : 0x3c003c00;
    constexpr Octet ONES = {{ONE, ONE, ONE, ONE}};
    float inputs[4] = {};  // each group's sum
    if constexpr (OFFSET || CODE_ZERO) multiply_octets<Type(HALF)>(inputs, ONES, ONES, x);
    UNROLL for (int own = 0; own < CHUNK_GROUPS; own++) {
        const FloatScales fields(unit, (t * 32 + own * 16) / GROUP, g);
        UNROLL for (int lower = 0; lower < 2; lower++) {
            constexpr float SHIFT = 1.0f / (1 << SCALE_SHIFT);
            const float bare = dots[2 * lower + own] * ((ADDED_CODES ? 1 : BARE_FACTOR) * SHIFT);
            const float offset = fields.at[FIELDS - 1][lower], zero = ZERO_POINTS ? CODE_ZERO + offset : CODE_ZERO;
            const float values = ZERO_POINTS || CODE_ZERO ? bare - zero * SHIFT * inputs[own] : bare;
            sums[2 * lower] += fields.at[0][lower] * values;
            if (OFFSET && !ZERO_POINTS) sums[2 * lower] += offset * inputs[own];
        }
    }
}

// `input` is the unit's columns of the token, in shared memory. If INVARIANT, the bits are those of a batch.
template <bool INVARIANT = false> INLINE void gemv_unit(float (&sums)[4], const u8* unit, const u8* input, int lane) {
    if constexpr (SCALES_LAST && !INVARIANT) {
        multiply_codes(sums, unit, input, lane);
    } else {
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const Fragment weights = fetched_fragment(unit, chunk, lane);
            const Octet x = load_as<Octet>(input + chunk * 64 + lane % 4 * 16);
            multiply_octets<Type(HALF)>(sums, weights.upper, weights.lower, x);
        }
    }
}

// Ends a GEMV after its last unit. Lane 4g then has row g in sums[0], and row g + 8 in sums[2].
INLINE void gemv_finish(float (&sums)[4]) {
    if constexpr (SCALES_LAST) sums[0] = reduce_lanes<4>(sums[0], Sum()), sums[2] = reduce_lanes<4>(sums[2], Sum());
}
