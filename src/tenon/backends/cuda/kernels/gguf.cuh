// Reads single fields out of the blocks that files hold. `i` is a value's index in its block.
// Python prints a number for each format, and which of them this FORMAT is.
#pragma once
#include "pack_weights.cuh"

// Field i of an array in which each RUN bytes hold RUN fields in their lowest BITS, the next RUN above, and so on.
template <int BITS, int RUN> INLINE u32 field(const u8* bytes, int i) {
    constexpr int IN_BYTE = 8 / BITS;
    return bytes[i / (RUN * IN_BYTE) * RUN + i % RUN] >> i / RUN % IN_BYTE * BITS & ((1 << BITS) - 1);
}

INLINE u32 half_at(const u8* bytes) { return bytes[0] | bytes[1] << 8; }

INLINE u32 read_code(const u8* block, int i) {
    const u8* const codes = block + FIELDS * FACTOR_BYTES;  // in a block that starts with its factors
    switch (FORMAT) {
        case FORMAT_Q8_0:
        case FORMAT_Q8_AFFINE:
        case FORMAT_Q8_ZERO: return codes[i] ^ 0x80;
        case FORMAT_Q4_0:
        case FORMAT_Q4_1:
        case FORMAT_Q4_K128:
        case FORMAT_IQ4_NL: return field<4, 16>(codes, i);
        case FORMAT_Q5_0:
        case FORMAT_Q5_1: return field<4, 16>(codes + 4, i) | field<1, 1>(codes, i) << 4;
        case FORMAT_Q6_AFFINE: return field<4, 16>(codes + 8, i) | field<2, 8>(codes, i) << 4;
        case FORMAT_Q2_K: return field<2, 32>(block + 16, i);
        case FORMAT_Q3_K: return field<2, 32>(block + 32, i) | field<1, 32>(block, i) << 2;
        case FORMAT_Q4_K: return field<4, 32>(block + 16, i);
        case FORMAT_Q5_K: return field<4, 32>(block + 48, i) | field<1, 32>(block + 16, i) << 4;
        case FORMAT_Q6_K: return field<4, 64>(block, i) | field<2, 32>(block + 128, i) << 4;
        case FORMAT_IQ4_XS: return field<4, 16>(block + 8, i);
        case FORMAT_MXFP4: return field<4, 16>(block + 1, i);
        case FORMAT_NVFP4_SCALED: return field<4, 1>(block + 8, i);
        default: return block[4 + i];
    }
}

// The block's own factor: its scale (`which` is 0) or its offset (1).
INLINE u32 read_factor(const u8* block, int which) {
    const u32 sign = which << 15;  // K-quants subtract their offsets
    switch (FORMAT) {
        case FORMAT_Q2_K: return half_at(block + 80 + 2 * which) ^ sign;
        case FORMAT_Q3_K: return half_at(block + 108);
        case FORMAT_Q4_K:
        case FORMAT_Q5_K: return half_at(block + 2 * which) ^ sign;
        case FORMAT_Q6_K: return half_at(block + 208);
        case FORMAT_MXFP4: return mxfp4_factor(block[0]);
        case FORMAT_FP8: return __float_as_uint(load_as<float>(block) * E4M3_FACTOR);
        case FORMAT_NVFP4_SCALED: return __float_as_uint(load_as<float>(block) * (E4M3_FACTOR / 2));
        default: return SCALE_TYPE == F32 ? load_as<u32>(block + 4 * which) : half_at(block + 2 * which);
    }
}

// In a two-level block, the small integer, or NVFP4's code, by which a group multiplies that factor.
INLINE int read_multiple(const u8* block, int group, int which) {
    switch (FORMAT) {
        case FORMAT_Q2_K: return block[group] >> 4 * which & 15;
        case FORMAT_Q3_K: return int(field<4, 8>(block + 96, group) | field<2, 4>(block + 104, group) << 4) - 32;
        case FORMAT_Q6_K: return static_cast<signed char>(block[192 + group]);
        case FORMAT_NVFP4_SCALED: return block[4 + group];
        case FORMAT_IQ4_XS: return int(field<4, 1>(block + 4, group) | field<2, 1>(block + 2, group) << 4) - 32;
        default:
            const u32 byte = block[4 + 4 * which + group % 4];
            return group < 4 ? byte & 63 : (block[8 + group] >> 4 * which & 15) | byte >> 6 << 4;
    }
}
