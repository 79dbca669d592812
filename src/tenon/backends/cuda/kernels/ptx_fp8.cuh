// The assembly of the FP8 matmuls. Like ptx.cuh, it has a plain twin in tests/cuda/emulator.
#pragma once
#include <ptx.cuh>

// From Ada on. Two e4m3 numbers, rounded to even and clipped to 448.
INLINE u32 e4m3_bytes(float low, float high) {
    u16 bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    return bytes;
}

// From Ada on. sums[16, 8] += a[16, 32] b[32, 8], laid out as for `mma`, with four e4m3 numbers in place of a pair.
INLINE void mma_e4m3(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : FOUR(sums)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Like `copy_async`, for 4 bytes.
INLINE void copy_word_async(void* to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// The rest is Hopper's own. A cluster is BLOCKS neighbouring blocks, which can reach each other's shared memory.
#define CLUSTERED_KERNEL(BLOCKS) \
    extern "C" __global__ void __cluster_dims__(BLOCKS) __launch_bounds__(THREADS, 1) NAME(const Args args)

INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Gives the signal that lies at the same place in one of the cluster's blocks.
INLINE void signal_block(u64* signal, u32 rank) {
    asm volatile("{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [there];}"
                 ::"r"(shared_address(signal)), "r"(rank) : "memory");
}

// Gives a signal, which then also waits for so many bytes of `copy_counted`.
INLINE void signal_after_bytes(u64* signal, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(signal)), "r"(bytes) : "memory");
}

// One thread starts a copy from global memory to the shared memory of this block, or of BOTH of a cluster of two.
template <bool BOTH = false> INLINE void copy_counted(void* to, const void* from, u32 bytes, u64* signal) {
    if constexpr (BOTH)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1], %2, [%3], %4;"
                     ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(signal)), "h"(u16(3))
                     : "memory");
    else
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(signal)) : "memory");
}

// Adds to four neighbours in global memory, without waiting for them.
INLINE void add_in_memory(float* to, const float (&values)[4]) {
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};"
                 ::"l"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
}

// True in one lane of a warp. Unlike a test of the lane's index, it lets the compiler use uniform registers.
INLINE bool is_elected() {
    u32 elected;
    asm volatile("{.reg .pred one; elect.sync _|one, -1; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
    return elected;
}

// A warpgroup starts sums[64, N] = a[64, 32] times b[N, 32] transposed, plus the old sums if `adds`. `a` is as for
// `mma_e4m3`. A row of b is a line as for `wgmma`, of which 32 bytes from 32 `step` on are taken.
#define WGMMA_E4M3_IF(COLUMNS, OPERANDS, ADDS) \
    if constexpr (N == COLUMNS) \
        asm volatile("{.reg .pred adds; setp.ne.u32 adds, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #COLUMNS \
                     "k32.f32.e4m3.e4m3 {" NAMES_##COLUMNS "}, " OPERANDS ", adds, 1, 1;}" \
                     : SUMS_##COLUMNS(sums) : A_AND_B, "r"(u32(adds)))
template <int N> INLINE void wgmma_e4m3(float (*sums)[4], const u32 (&a)[4], const u8* lines, int step, bool adds) {
    static_assert(N % 32 == 0 && N <= 128);
    const u64 b = u64(1u << 30 | 64) << 32 | (0x10000 + (shared_address(lines) >> 4 & 0x3fff) + 2 * step);
    WGMMA_E4M3_IF(32, "{%16,%17,%18,%19}, %20", "%21");
    WGMMA_E4M3_IF(64, "{%32,%33,%34,%35}, %36", "%37");
    WGMMA_E4M3_IF(96, "{%48,%49,%50,%51}, %52", "%53");
    WGMMA_E4M3_IF(128, "{%64,%65,%66,%67}, %68", "%69");
}
