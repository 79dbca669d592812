// Every line of assembly in the back end. tests/cuda/emulator has a plain twin of this file, so that the kernels
// themselves run on a machine with no GPU.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// A block may have PRODUCER_THREADS beyond its THREADS, which only start copies, and are left out of its barrier.
#ifdef PRODUCER_THREADS
#define __syncthreads() barrier_sync(1, THREADS)
#else
#define PRODUCER_THREADS 0
#endif

// A kernel takes one `Args`, whose fields are 8 bytes each. BLOCKS of it should fit on one multiprocessor.
#define KERNEL(BLOCKS) \
    extern "C" __global__ void __launch_bounds__(THREADS + PRODUCER_THREADS, BLOCKS) NAME(const Args args)
#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

INLINE u8* shared_memory() {
    extern __shared__ __align__(128) u8 dynamic_shared[];
    return dynamic_shared;
}

INLINE u32 shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// A test defines RANDOM_DELAYS, to hold up a warp now and then wherever kernels or blocks wait for each other.
INLINE void random_delay() {
#ifdef RANDOM_DELAYS
    const u32 noise = (u32(clock()) + blockIdx.x * 40503 + blockIdx.y * 9973) * 2654435761u;
    if (noise >> 27 == 0) __nanosleep(noise >> 14);
#endif
}

// Programmatic dependent launch (PDL): from Hopper on, a kernel may start while the one before it still runs. Until
// `wait_for_inputs` it may read only what no kernel of this step writes, and may write nothing. At least one block of
// every kernel must wait, so that the end of a kernel implies the end of all before it.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    random_delay();
}

INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    random_delay();
}

// These do something only between the parts of a launch: see horizontal_fusion.cu.
INLINE void wait_for_routing() {}
INLINE void have_written(int argument) {}

// Adds one, or goes from `most` back to zero, and returns the count from before. This block then sees what each earlier
// one wrote before its last barrier.
INLINE u32 fetch_and_count_arrival(u32* count, u32 most) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(most) : "memory");
    return before;
}

// Starts a copy of 16 bytes from global to shared memory.
INLINE void copy_async(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
                 : "memory");
}

// CUDA 13's assembler makes an illegal instruction if it folds a uniform register into the address of a copy with a
// policy. Grids are flat, so the exclusive-or changes nothing, but the assembler cannot know that, and has no sum left.
INLINE u32 unfolded_address(const void* at) { return shared_address(at) ^ blockIdx.z; }

#define EVICT_FIRST ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
#define STREAM(TO, FROM) "cp.async.cg.shared.global.L2::cache_hint [" TO "], [" FROM "], 16, policy;"

// Like `copy_async`, for data that is read once, which should not push activations out of the L2 cache.
INLINE void stream_async(void* to, const void* from) {
    asm volatile("{" EVICT_FIRST STREAM("%0", "%1") "}" ::"r"(unfolded_address(to)), "l"(from) : "memory");
}

// A warp streams BYTES in runs of 512, which are PITCH apart at the source. The addresses are each lane's first.
template <int BYTES, int PITCH = 512, int RUN = 0> INLINE void stream_runs(void* to, const void* from, int lane) {
    const u32 wanted = BYTES - RUN * 512 >= 512 || lane < BYTES % 512 / 16;
    asm volatile("{.reg .pred wanted; setp.ne.u32 wanted, %2, 0;" EVICT_FIRST "@wanted " STREAM("%0+%3", "%1+%4") "}"
                 ::"r"(unfolded_address(to)), "l"(from), "r"(wanted), "n"(RUN * 512), "n"(RUN * PITCH) : "memory");
    if constexpr (RUN * 512 + 512 < BYTES) stream_runs<BYTES, PITCH, RUN + 1>(to, from, lane);
}

// Loads 16 bytes that are read once, to registers.
INLINE void stream_words(u32 (&words)[4], const void* from) {
    asm volatile("{" EVICT_FIRST "ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], policy;}"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from) : "memory");
}

// These hide how an address came about. Copies then add constants to it, rather than each wait to work out its own.
template <class T> INLINE const T* opaque_global(const T* at) {
    asm volatile("" : "+l"(at));
    return at;
}

INLINE u8* opaque_shared(u8* at) {
    u32 address = shared_address(at);
    asm volatile("" : "+r"(address));
    return static_cast<u8*>(__cvta_shared_to_generic(address));
}

INLINE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's committed groups of copies, but for the last PENDING.
template <int PENDING> INLINE void wait_for_copies() {
    static_assert(PENDING >= 0, "too few stages");
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Reads what another block of this kernel wrote.
template <class T> INLINE T load_fresh(const T* from) { return __ldcg(from); }

// sums[16, 8] += a[16, 16] b[16, 8]. With g = lane / 4 and t = lane % 4, and a pair being two 16-bit values:
// a0 and a2 are row g and a1 and a3 row g + 8; b0 and b1 are column g; a0, a1 and b0 hold inner indices 2t and 2t + 1,
// and the others 8 more; sums are row g, then row g + 8, at columns 2t and 2t + 1.
template <bool BF16> INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    if constexpr (BF16)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
    else
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8i + r names row r of matrix i, and lane 4g + t
// gets of each the pair 2t and 2t + 1 of row g, or if TRANSPOSED, of column g.
template <bool TRANSPOSED> INLINE void load_matrices(u32 (&pairs)[4], const void* row) {
    const u32 address = shared_address(row);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(address));
}

// Named barriers, for `threads` threads of whole warps. Number 0 is that of `__syncthreads`.
INLINE void barrier_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

INLINE void barrier_arrive(u32 id, u32 threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// From here to `pin`, Hopper's own instructions. A signal is an mbarrier, and goes off after each `count` arrivals.
INLINE void prepare_signal(u64* signal, u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
                 ::"r"(shared_address(signal)), "r"(count) : "memory");
}

INLINE void signal(u64* signal) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(signal)) : "memory");
}

// When this thread's copies of 16 bytes have arrived.
INLINE void signal_after_copies(u64* signal) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(signal)) : "memory");
}

// One thread starts a copy from global to shared memory, which signals when it has arrived.
INLINE void copy_bulk(void* to, const void* from, u32 bytes, u64* signal) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(signal)) : "memory");
}

// The same for data that is read once.
INLINE void stream_bulk(void* to, const void* from, u32 bytes, u64* signal) {
    asm volatile("{" EVICT_FIRST "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], policy;}"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(signal)) : "memory");
}

// A warp waits for its first, third or fifth time if `parity` is 0. After some seconds the kernel fails.
INLINE void wait_for_signal(u64* signal, u32 parity) {
    asm volatile("{.reg .pred done, more; .reg .u32 tries; mov.u32 tries, 0;"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "again: vote.sync.all.pred done, done, -1; @done bra.uni over;"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 10000;"  // sleeps for up to 10 us
                 "add.u32 tries, tries, 1; setp.lt.u32 more, tries, 500000; @more bra.uni again; trap; over:}"
                 ::"r"(shared_address(signal)), "r"(parity) : "memory");
}

// Stores four 8 x 8 matrices to shared memory, as `load_matrices<true>` would load them.
INLINE void store_matrices_transposed(void* row, const u32 (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// Lets WGMMA see what this thread has written to shared memory.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// By four neighbouring warps. The block must start with as many registers as they keep and take together.
template <int COUNT> INLINE void keep_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// To 1024 bytes. Without the shuffle, the compiler would work the address out again at each use.
INLINE u8* aligned_shared_memory() {
    const u32 address = shared_address(shared_memory()) + 1023 & ~1023;
    return static_cast<u8*>(__cvta_shared_to_generic(__shfl_sync(0xffffffff, address, 0)));
}

// A K-major f16 operand of WGMMA in shared memory, in atoms of 8 rows by 64 bytes with the 64-byte swizzle.
// PITCH bytes lie between one atom and that of the next 8 rows.
template <int PITCH> struct SharedOperand {
    u32 start;  // the lower half of a descriptor

    INLINE explicit SharedOperand(const u8* atom) : start(0x10000 | shared_address(atom) >> 4 & 0x3fff) {}

    // Of the 16 columns that start `offset` bytes on.
    INLINE u64 descriptor(int offset) const { return u64(2u << 30 | PITCH >> 4) << 32 | (start + offset / 16); }
};

// A WGMMA is the work of a warpgroup, four neighbouring warps. Until it has been waited for, nothing else may touch
// its registers. These list the sums of one with so many columns.
#define FOUR(x) "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3])
#define SUMS_16(x) FOUR((x)[0]), FOUR((x)[1])
#define SUMS_24(x) SUMS_16(x), FOUR((x)[2])
#define SUMS_32(x) SUMS_16(x), SUMS_16(x + 2)
#define SUMS_48(x) SUMS_32(x), SUMS_16(x + 4)
#define SUMS_64(x) SUMS_48(x), SUMS_16(x + 6)
#define SUMS_80(x) SUMS_64(x), SUMS_16(x + 8)
#define SUMS_96(x) SUMS_80(x), SUMS_16(x + 10)
#define SUMS_112(x) SUMS_96(x), SUMS_16(x + 12)
#define SUMS_128(x) SUMS_112(x), SUMS_16(x + 14)
#define SUMS_144(x) SUMS_128(x), SUMS_16(x + 16)
#define SUMS_160(x) SUMS_144(x), SUMS_16(x + 18)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_24 NAMES_16 ",%8,%9,%10,%11"
#define NAMES_32 NAMES_24 ",%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WGMMA(COLUMNS, TYPE, OPERANDS, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE " {" NAMES_##COLUMNS "}, " \
                 OPERANDS ";" : SUMS_##COLUMNS(sums) : __VA_ARGS__)

// A warpgroup starts sums[64, N] = a[64, 16] times b[N, 16] transposed, plus the old sums if ADDS. `a` and `b` are
// descriptors of `SharedOperand`s. Each warp has 16 rows of the sums, as N / 8 `mma`s would leave them.
template <int N, bool ADDS> INLINE void wgmma_shared(float (*sums)[4], u64 a, u64 b) {
    static_assert(N == 32 || N == 64 || N == 128);
    if constexpr (N == 32) WGMMA(32, "f16", "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADDS)));
    if constexpr (N == 64) WGMMA(64, "f16", "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADDS)));
    if constexpr (N == 128) WGMMA(128, "f16", "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int(ADDS)));
}

// A warpgroup starts sums[64, N] += a[64, 16] times b[N, 16] transposed, with `a` in registers as for `mma`.
#define A_AND_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define WGMMA_IF(COLUMNS, OPERANDS) \
    if constexpr (N == COLUMNS && BF16) WGMMA(COLUMNS, "bf16", OPERANDS ", 1, 1, 1, 0", A_AND_B); \
    else if constexpr (N == COLUMNS) WGMMA(COLUMNS, "f16", OPERANDS ", 1, 1, 1, 0", A_AND_B)
template <int N, bool BF16 = false> INLINE void wgmma_registers(float (*sums)[4], const u32 (&a)[4], u64 b) {
    static_assert((N % 16 == 0 || N == 24) && N <= 160);
    WGMMA_IF(16, "{%8,%9,%10,%11}, %12");
    WGMMA_IF(24, "{%12,%13,%14,%15}, %16");
    WGMMA_IF(32, "{%16,%17,%18,%19}, %20");
    WGMMA_IF(48, "{%24,%25,%26,%27}, %28");
    WGMMA_IF(64, "{%32,%33,%34,%35}, %36");
    WGMMA_IF(80, "{%40,%41,%42,%43}, %44");
    WGMMA_IF(96, "{%48,%49,%50,%51}, %52");
    WGMMA_IF(112, "{%56,%57,%58,%59}, %60");
    WGMMA_IF(128, "{%64,%65,%66,%67}, %68");
    WGMMA_IF(144, "{%72,%73,%74,%75}, %76");
    WGMMA_IF(160, "{%80,%81,%82,%83}, %84");
}

// The same in f16, without the old sums.
template <int N> INLINE void wgmma_registers_anew(float (*sums)[4], const u32 (&a)[4], u64 b) {
    static_assert(N == 128);
    WGMMA(128, "f16", "{%64,%65,%66,%67}, %68, 0, 1, 1, 0", A_AND_B);
}

// `wgmma_registers` in f16 for b[16, N], which starts at an atom. The atoms of its further columns lie next to that one.
template <int N> INLINE void wgmma_transposed(float (*sums)[4], const u32 (&a)[4], u64 b) {
    static_assert(N % 32 == 0 && N <= 128);
    b += (512 / 16 - 1) << 16;
    if constexpr (N == 32) WGMMA(32, "f16", "{%16,%17,%18,%19}, %20, 1, 1, 1, 1", A_AND_B);
    if constexpr (N == 64) WGMMA(64, "f16", "{%32,%33,%34,%35}, %36, 1, 1, 1, 1", A_AND_B);
    if constexpr (N == 96) WGMMA(96, "f16", "{%48,%49,%50,%51}, %52, 1, 1, 1, 1", A_AND_B);
    if constexpr (N == 128) WGMMA(128, "f16", "{%64,%65,%66,%67}, %68, 1, 1, 1, 1", A_AND_B);
}

// `wgmma_registers` for N tokens. A token is a line of 128 bytes, whose octet i lies at i ^ token % 8. Of it, 16
// values from 16 `step` on are taken. Line `first` is aligned to 1024 bytes.
template <bool BF16, int N = 64>
INLINE void wgmma(float (*sums)[4], const u32 (&a)[4], const u8* lines, int first, int step) {
    // The swizzle of 128 bytes, and 1024 bytes from eight tokens to the next.
    const u64 descriptor =
        u64(1u << 30 | 64) << 32 | (0x10000 + (shared_address(lines) >> 4 & 0x3fff) + 8 * first + 2 * step);
    wgmma_registers<N, BF16>(sums, a, descriptor);
}

// A group of WGMMAs goes between a fence and a commit. The wait is for all groups but the last PENDING.
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving the making or a use of a WGMMA's registers past this point.
template <int N> INLINE void pin(float (&sums)[N][4]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : FOUR(sums[i])::"memory");
}

template <int N> INLINE void pin(u32 (&a)[N][4]) {
    UNROLL for (int i = 0; i < 4 * N; i++) asm volatile("" : "+r"(a[i / 4][i % 4]));
}

INLINE float f16_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u32 f16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE u32 bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Arithmetic on pairs of f16.
INLINE u32 pair_subtract(u32 a, u32 b) {
    u32 result;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

INLINE u32 pair_multiply(u32 a, u32 b) {
    u32 result;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

INLINE u32 pair_multiply_add(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// One half of a pair, twice. Written like this, it costs no instruction.
INLINE u32 pair_of(u32 pair, bool high) {
    u32 result;
    if (high)
        asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}" : "=r"(result) : "r"(pair));
    else
        asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}" : "=r"(result) : "r"(pair));
    return result;
}

// (bits & mask) | more in one instruction; the compiler takes two when both are constants.
INLINE u32 and_or(u32 bits, u32 mask, u32 more) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(more));
    return result;
}

// Two e4m3 numbers as a pair of f16. Ampere has no instruction for that, so there their bits are moved into place.
INLINE u32 e4m3_to_f16_pair(u16 bytes) {
#if __CUDA_ARCH__ >= 890
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return pair;
#else
    const u32 spread = __byte_perm(bytes, 0, 0x1404), times_256 = 0x5c005c00;
    return pair_multiply(and_or(spread >> 1, 0x3f803f80, spread & 0x80008000), times_256);
#endif
}

INLINE u32 blend(u32 mask, u32 within, u32 outside) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(within), "r"(outside));
    return result;
}

// `__byte_perm` for a `choice` whose four nibbles are known to be below 8, which saves masking them.
INLINE u32 permute_bytes(u32 low, u32 high, u32 choice) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(choice));
    return result;
}

INLINE u32 largest_in_warp(u32 value) { return __reduce_max_sync(0xffffffff, value); }

// Unlike fmaxf and fminf, these do not hide a NaN.
INLINE float max_or_nan(float a, float b) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

INLINE float min_or_nan(float a, float b) {
    float result;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

INLINE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}
