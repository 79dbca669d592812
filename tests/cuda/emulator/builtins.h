// CUDA's built-in variables and functions, on the CPU. Blocks run one after the other, and threads are coroutines.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct Index {
    u32 x, y;
};
extern Index threadIdx, blockIdx, gridDim;

namespace emulator {
union Message {
    float floats[12];
    u64 word;
};

extern u8* shared;
extern bool waited;
extern float every_f16[1 << 16];
u32 to_f16(float value);
void barrier();
void named_barrier(u32 id, int threads, bool waits);
const Message* exchange(const Message& own);  // waits for the whole warp, and returns each lane's message
void start_copy(void* to, const void* from);
void signal(u64* signal);
void copy_bulk(void* to, const void* from, u32 bytes, u64* signal);
void wait_for_signal(u64* signal, u32 parity);
void commit_copies();
void land_copies(int pending);
}  // namespace emulator

#define __shared__ static
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define sqrtf __builtin_sqrtf
#define tanhf __builtin_tanhf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define ceilf __builtin_ceilf
#define rintf __builtin_rintf
#define isfinite __builtin_isfinite
#define __expf __builtin_expf
#define __cosf __builtin_cosf
#define __sinf __builtin_sinf
#define memcpy __builtin_memcpy
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

inline u32 __dp4a(u32 a, u32 b, u32 sum) {
    for (int bit = 0; bit < 32; bit += 8) sum += (a >> bit & 255) * (b >> bit & 255);
    return sum;
}

inline u32 __byte_perm(u32 low, u32 high, u32 choice) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= u32((u64(high) << 32 | low) >> (choice >> 4 * i & 7) * 8 & 255) << 8 * i;
    return result;
}

inline void __threadfence() {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __syncthreads() { emulator::barrier(); }
inline void __syncwarp() { emulator::exchange({}); }
template <class T, class U> T atomicAdd(T* at, U amount) { return (*at += amount) - amount; }

inline int __syncthreads_count(bool vote) {
    static int votes;
    emulator::barrier();
    if (threadIdx.x == 0) votes = 0;
    emulator::barrier();
    votes += vote;
    emulator::barrier();
    return votes;
}

inline u32 atomicInc(u32* at, u32 limit) {
    const u32 old = *at;
    *at = old >= limit ? 0 : old + 1;
    return old;
}

template <class T> T __shfl_sync(u32, T value, int lane) {
    emulator::Message own;
    __builtin_memcpy(&own, &value, sizeof value);
    __builtin_memcpy(&value, emulator::exchange(own) + lane, sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(u32 lanes, T value, int step) {
    return __shfl_sync(lanes, value, threadIdx.x % 32 ^ step);
}

inline u32 __ballot_sync(u32, bool vote) {
    const emulator::Message* lanes = emulator::exchange({.word = vote});
    u32 votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= lanes[lane].word << lane;
    return votes;
}

inline bool __any_sync(u32 lanes, bool vote) { return __ballot_sync(lanes, vote); }
