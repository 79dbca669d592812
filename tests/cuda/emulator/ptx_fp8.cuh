// The plain twin of kernels/ptx_fp8.cuh. Blocks run one after the other, so there are no clusters.
#pragma once
#include <ptx.cuh>

inline u32 e4m3_bytes(float low, float high) {
    const auto round = [](float value) -> u32 {
        const float size = fminf(fabsf(value), 448);
        const u32 bits = __float_as_uint(size), sign = __float_as_uint(value) >> 31 << 7;
        if (value != value) return 0x7f;
        if (size < 0x1p-6f) return sign | u32(rintf(size * 512));
        return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
    };
    return round(low) | round(high) << 8;
}

inline float e4m3_value(u8 byte) { return f16_to_float(e4m3_to_f16_pair(byte)); }

// sums += a times the columns of b, whose bytes `b_at(column, inner index)` gives.
template <int N, class ByteAt> void multiply_e4m3(float (*sums)[4], const emulator::Message* lanes, ByteAt b_at) {
    static const auto values = [] {
        struct { float of[256]; } table;
        for (int byte = 0; byte < 256; byte++) table.of[byte] = e4m3_value(byte);
        return table;
    }();
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int k = 0; k < 32; k++) {
        const u8* a = reinterpret_cast<const u8*>(lanes + 4 * g + k % 16 / 4) + k / 16 * 8 + k % 4;
        for (int i = 0; i < N / 4; i++) {
            const float b = values.of[b_at(i / 2 * 8 + 2 * t + i % 2, k)];
            sums[i / 2][i % 2] += values.of[a[0]] * b, sums[i / 2][2 + i % 2] += values.of[a[4]] * b;
        }
    }
}

inline void mma_e4m3(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 words[6] = {a[0], a[1], a[2], a[3], b0, b1};
    emulator::Message own;
    __builtin_memcpy(&own, words, sizeof words);
    const emulator::Message* lanes = emulator::exchange(own);
    multiply_e4m3<8>(&sums, lanes, [&](int column, int k) {
        return reinterpret_cast<const u8*>(lanes + 4 * column + k % 16 / 4)[16 + k / 16 * 4 + k % 4];
    });
}

inline void copy_word_async(void* to, const void* from) { *static_cast<u32*>(to) = *static_cast<const u32*>(from); }

#define CLUSTERED_KERNEL(BLOCKS) \
    static_assert(BLOCKS == 1); \
    KERNEL(1)

void cluster_sync();
void signal_block(u64* signal, u32 rank);
inline void signal_after_bytes(u64* at, u32) { signal(at); }  // the copies that follow land before a thread yields

template <bool BOTH = false> void copy_counted(void* to, const void* from, u32 bytes, u64*) {
    u64 unused = 1 << 16;
    copy_bulk(to, from, bytes, &unused);
}

inline void add_in_memory(float* to, const float (&values)[4]) {
    for (int i = 0; i < 4; i++) to[i] += values[i];
}

inline bool is_elected() { return threadIdx.x % 32 == 0; }

template <int N> void wgmma_e4m3(float (*sums)[4], const u32 (&a)[4], const u8* lines, int step, bool adds) {
    emulator::Message own;
    __builtin_memcpy(&own, a, sizeof a);
    if (!adds) __builtin_memset(sums, 0, N / 8 * sizeof *sums);
    multiply_e4m3<N>(sums, emulator::exchange(own), [&](int row, int k) {
        const u32 address = lines - emulator::shared + row * 128 + 32 * step + k;
        return emulator::shared[address ^ (address >> 7 & 7) << 4];
    });
}
