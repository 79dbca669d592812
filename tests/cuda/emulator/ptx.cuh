// The plain twin of kernels/ptx.cuh.
#pragma once

#ifdef PRODUCER_THREADS
#define __syncthreads() barrier_sync(1, THREADS)
#else
#define PRODUCER_THREADS 0
#endif

#define KERNEL(BLOCKS) void NAME(const Args args)
#define INLINE inline
#define UNROLL
#define ROLLED

inline u8* shared_memory() { return emulator::shared; }
inline void let_next_kernel_start() {}
inline void wait_for_inputs() { emulator::waited = true; }
inline void wait_for_routing() {}
inline void have_written(int) {}
inline void random_delay() {}
inline u32 fetch_and_count_arrival(u32* count, u32 most) { return atomicInc(count, most); }
inline void barrier_sync(u32 id, u32 threads) { emulator::named_barrier(id, threads, true); }
inline void barrier_arrive(u32 id, u32 threads) { emulator::named_barrier(id, threads, false); }
template <class T> T load_fresh(const T* from) { return *from; }

// A copy lands as late as it may, so a kernel that reads too early reads NaN.
inline void copy_async(void* to, const void* from) { emulator::start_copy(to, from); }
inline void stream_async(void* to, const void* from) { copy_async(to, from); }
template <int BYTES, int PITCH = 512> void stream_runs(void* to, const void* from, int lane) {
    for (int run = 0; run * 512 + lane * 16 < BYTES; run++)
        copy_async(static_cast<u8*>(to) + run * 512, static_cast<const u8*>(from) + run * PITCH);
}
inline void stream_words(u32 (&words)[4], const void* from) { __builtin_memcpy(words, from, sizeof words); }
template <class T> const T* opaque_global(const T* at) { return at; }
inline u8* opaque_shared(u8* at) { return at; }
inline void prefetch(const void*) {}
inline void commit_copies() { emulator::commit_copies(); }
template <int PENDING> void wait_for_copies() { emulator::land_copies(PENDING); }

inline float f16_to_float(u16 bits) { return emulator::every_f16[bits]; }
inline u32 f16_pair(float low, float high) { return emulator::to_f16(low) | emulator::to_f16(high) << 16; }

inline u32 bf16_pair(float low, float high) {
    const auto round = [](u32 bits) {
        return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
}

template <bool BF16> void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    const u32 pairs[6] = {a0, a2, a1, a3, b0, b1};
    emulator::Message own;  // four values of row g, four of row g + 8, and four of column g
    for (int i = 0; i < 12; i++) {
        const u16 bits = pairs[i / 2] >> i % 2 * 16;
        own.floats[i] = BF16 ? __uint_as_float(bits << 16) : f16_to_float(bits);
    }
    const emulator::Message* lanes = emulator::exchange(own);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int e = 0; e < 4; e++)
        for (int other = 0; other < 4; other++)
            for (int i = 0; i < 4; i++)
                sums[e] +=
                    lanes[4 * g + other].floats[e / 2 * 4 + i] * lanes[4 * (2 * t + e % 2) + other].floats[8 + i];
}

// A bulk copy lands at once, so one that starts too early overwrites what a later warp has yet to read.
inline void prepare_signal(u64* signal, u32 count) { *signal = count << 16; }
inline void signal(u64* signal) { emulator::signal(signal); }
inline void signal_after_copies(u64* at) { commit_copies(), wait_for_copies<0>(), signal(at); }
inline void fence_async_proxy() {}
template <int COUNT> void keep_registers() {}
template <int COUNT> void take_registers() {}
inline void copy_bulk(void* to, const void* from, u32 bytes, u64* signal) { emulator::copy_bulk(to, from, bytes, signal); }
inline void stream_bulk(void* to, const void* from, u32 bytes, u64* signal) { copy_bulk(to, from, bytes, signal); }
inline void wait_for_signal(u64* signal, u32 parity) { emulator::wait_for_signal(signal, parity); }
inline u8* aligned_shared_memory() { return emulator::shared + 1024; }

template <bool BF16, int N = 64>
void wgmma(float (*sums)[4], const u32 (&a)[4], const u8* lines, int first, int step) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int j = 0; j < N / 8; j++) {
        const u32* line = reinterpret_cast<const u32*>(lines + (first + j * 8 + g) * 128);
        mma<BF16>(sums[j], a[0], a[1], a[2], a[3], line[(2 * step ^ g) * 4 + t], line[((2 * step + 1) ^ g) * 4 + t]);
    }
}

// A descriptor is the pitch, above the offset in shared memory.
template <int PITCH> struct SharedOperand {
    u32 start;

    explicit SharedOperand(const u8* atom) : start(atom - emulator::shared) {}
    u64 descriptor(int offset) const { return u64(PITCH) << 32 | (start + offset); }
};

// The pair of values from `column` on. As on a card, the swizzle goes by the bits of the address.
inline u32 operand_pair(u64 descriptor, int row, int column) {
    const u32 address = u32(descriptor) + row / 8 * (descriptor >> 32) + row % 8 * 64 + column * 2;
    return *reinterpret_cast<const u32*>(emulator::shared + (address ^ (address >> 7 & 3) << 4));
}

// `pair_of_b(n, k)` has the inner indices k and k + 1 for column n of the sums.
template <int N, class Read> void wgmma_with(float (*sums)[4], const u32 (&a)[4], Read pair_of_b) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    emulator::Message own;
    __builtin_memcpy(&own, a, sizeof a);
    const emulator::Message* lanes = emulator::exchange(own);
    for (int column = 0; column < 16; column += 2)
        for (int e = 0; e < 4; e++) {
            const u32 left = reinterpret_cast<const u32*>(lanes + 4 * g + column % 8 / 2)[column / 8 * 2 + e / 2];
            const float low = f16_to_float(left), high = f16_to_float(left >> 16);
            for (int i = 0; i < N / 8; i++) {
                const u32 right = pair_of_b(8 * i + 2 * t + e % 2, column);
                sums[i][e] += low * f16_to_float(right) + high * f16_to_float(right >> 16);
            }
        }
}

template <int N> void wgmma_registers(float (*sums)[4], const u32 (&a)[4], u64 b) {
    wgmma_with<N>(sums, a, [&](int n, int k) { return operand_pair(b, n, k); });
}

template <int N> void wgmma_registers_anew(float (*sums)[4], const u32 (&a)[4], u64 b) {
    __builtin_memset(sums, 0, N / 8 * sizeof *sums);
    wgmma_registers<N>(sums, a, b);
}

template <int N> void wgmma_transposed(float (*sums)[4], const u32 (&a)[4], u64 b) {
    const auto at = [&](int k, int n) { return operand_pair(b + n / 32 * 512, k, n & 30) >> n % 2 * 16 & 0xffff; };
    wgmma_with<N>(sums, a, [&](int n, int k) { return at(k, n) | at(k + 1, n) << 16; });
}

template <int N, bool ADDS> void wgmma_shared(float (*sums)[4], u64 a, u64 b) {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    u32 pairs[4];
    for (int i = 0; i < 4; i++) pairs[i] = operand_pair(a, row + i % 2 * 8, column + i / 2 * 8);
    if (!ADDS) __builtin_memset(sums, 0, N / 8 * sizeof *sums);
    wgmma_registers<N>(sums, pairs, b);
}

inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int PENDING> void wgmma_wait() {}
template <class T, int N> void pin(T (&)[N][4]) {}

template <bool TRANSPOSED> void load_matrices(u32 (&pairs)[4], const void* row) {
    struct alignas(16) Row {
        u16 at[8];
    };
    emulator::Message own;
    const Row loaded = *static_cast<const Row*>(row);
    __builtin_memcpy(&own, &loaded, sizeof loaded);
    const emulator::Message* lanes = emulator::exchange(own);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto value = [&](int i, int e) -> u32 {
        return reinterpret_cast<const u16*>(lanes + 8 * i + (TRANSPOSED ? 2 * t + e : g))[TRANSPOSED ? g : 2 * t + e];
    };
    for (int i = 0; i < 4; i++) pairs[i] = value(i, 0) | value(i, 1) << 16;
}

inline void store_matrices_transposed(void* row, const u32 (&pairs)[4]) {
    emulator::Message own;
    __builtin_memcpy(&own, pairs, sizeof pairs);
    const emulator::Message* lanes = emulator::exchange(own);
    const int matrix = threadIdx.x % 32 / 8, r = threadIdx.x % 8;
    for (int g = 0; g < 8; g++)
        static_cast<u16*>(row)[g] = reinterpret_cast<const u16*>(lanes + 4 * g + r / 2)[2 * matrix + r % 2];
}

inline u32 pair_multiply_add(u32 a, u32 b, u32 c) {
    const auto half = [&](int shift) {
        return fmaf(f16_to_float(a >> shift), f16_to_float(b >> shift), f16_to_float(c >> shift));
    };
    return f16_pair(half(0), half(16));
}

inline u32 pair_subtract(u32 a, u32 b) { return pair_multiply_add(b, 0xbc00bc00, a); }
inline u32 pair_multiply(u32 a, u32 b) { return pair_multiply_add(a, b, 0x80008000); }
inline u32 pair_of(u32 pair, bool high) { return (high ? pair >> 16 : pair & 0xffff) * 0x10001; }
inline u32 and_or(u32 bits, u32 mask, u32 more) { return (bits & mask) | more; }
inline u32 blend(u32 mask, u32 within, u32 outside) { return (within & mask) | (outside & ~mask); }
inline u32 permute_bytes(u32 low, u32 high, u32 choice) {
    if (choice & 0x8888) __builtin_trap();
    return __byte_perm(low, high, choice);
}
inline float fast_exp2(float x) { return exp2f(x); }
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

inline u32 e4m3_to_f16_pair(u16 bytes) {
    const auto widen = [](u32 byte) {
        if ((byte & 0x7f) == 0x7f) return __builtin_nanf("");
        return f16_to_float((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256;
    };
    return f16_pair(widen(bytes & 0xff), widen(bytes >> 8));
}

inline u32 largest_in_warp(u32 value) {
    const emulator::Message* lanes = emulator::exchange({.word = value});
    for (int lane = 0; lane < 32; lane++) value = lanes[lane].word > value ? lanes[lane].word : value;
    return value;
}
