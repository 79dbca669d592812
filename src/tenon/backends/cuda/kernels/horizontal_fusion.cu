// Several kernels as the parts of one launch. Each part has some of a block's warps and of its shared memory, and no
// block waits for another. horizontal_fusion.py prints each part's own source in a namespace, where the names at the
// end of this file stand in for CUDA's, and then `run_part`.
//
// One part may be a prologue: row-wise ops that every block repeats for itself, with their results in shared memory.
// Its readers wait for its warps as well as for the kernel before. Each part has the barrier of its number plus one.
#include <ptx.cuh>
#include <ptx_fp8.cuh>  // outside the parts' namespaces, as a header in angle brackets is included only once

struct Args {
    const void* at[ARGUMENTS];  // counts too: the compiler knows that a pointer here is to global memory
};

struct Grid {
    u32 x, y;
};

enum Role { INDEPENDENT, PROLOGUE, READER, ROUTED };  // the last is a reader whose input is not the prologue's

// Goes off when the readers may start. Racecheck does not follow a barrier that the whole block meets in two places.
INLINE u64* prologue_signal() {
    __shared__ u64 word;
    return &word;
}

// A part's blocks are the launch's first, in rows of X. A prologue's row is that of its readers.
template <int PART> struct Part {
    static constexpr u32 FIRST = FIRST_THREADS[PART], COUNT = FIRST_THREADS[PART + 1] - FIRST;
    static constexpr u32 BLOCKS = PART_BLOCKS[PART], X = PART_WIDTHS[PART], Y = BLOCKS / X;
    static constexpr int ROLE = ROLES[PART], SHARED_START = SHARED_STARTS[PART];

    static INLINE bool has(u32 first_of_warp) { return first_of_warp - FIRST < COUNT && blockIdx.x < BLOCKS; }
    static INLINE u32 row() { return Y == 1 ? 0 : blockIdx.x / X; }

    static INLINE Grid grid() { return ROLE == PROLOGUE ? Grid{Y, 1} : Grid{X, Y}; }
    static INLINE Grid block() { return ROLE == PROLOGUE ? Grid{row(), 0} : Grid{blockIdx.x - row() * X, row()}; }
    static INLINE Grid thread() { return {(threadIdx.x - FIRST) & (COUNT & (COUNT - 1) ? ~0u : COUNT - 1), 0}; }
    static INLINE u8* shared() { return shared_memory() + SHARED_START; }
    static INLINE void synchronise() { barrier_sync(PART + 1, COUNT); }

    static INLINE void wait() {
        wait_for_inputs();
        if (ROLE == READER) wait_for_signal(prologue_signal(), 0);
    }

    static INLINE void wait_if_routed() {
        if (ROLE == ROUTED) wait_for_signal(prologue_signal(), 0);
    }

    // What stands in for the address of a prologue's result, whose row of `bytes` lies `at` that byte of shared memory.
    static INLINE u8* local(int at, int bytes) { return shared_memory() + at - i64(row()) * bytes; }

    // The readers start on the last result that they read. The prologue may go on, say from ids to routing weights.
    static INLINE void release_readers(int written) {
        if (ROLE != PROLOGUE || written != LAST_READ) return;
        random_delay();
        signal(prologue_signal());
    }

    // By the prologue. A row's first block writes a result out, for later kernels.
    static INLINE void publish(const void* address, int at, int bytes) {
        u64* const to = static_cast<u64*>(const_cast<void*>(address)) + row() * (bytes / 8);
        const u64* const from = reinterpret_cast<const u64*>(shared_memory() + at);
        if (blockIdx.x == row() * X)
            for (int i = thread().x; i < bytes / 8; i += COUNT) to[i] = from[i];
    }
};

// Makes a part's `Args` of a launch's words and of addresses in shared memory.
template <class Own, class... Words> INLINE Own arguments_of(Words... words) {
    const void* const all[sizeof(Own) / 8 + sizeof...(Words)] = {words...};
    Own own;
    memcpy(&own, all, sizeof own);
    return own;
}

INLINE void run_part(const Args& args, u32 first_of_warp);

KERNEL(1) {
    let_next_kernel_start();
    if constexpr (PROLOGUE_THREADS) {
        if (threadIdx.x == 0) prepare_signal(prologue_signal(), PROLOGUE_THREADS);
        __syncthreads();
    }
    run_part(args, __shfl_sync(0xffffffff, threadIdx.x, 0));  // the shuffle shows the compiler that a warp agrees
}

#undef KERNEL
#define KERNEL(BLOCKS) INLINE void run(const Args args)
#define threadIdx Own::thread()
#define blockIdx Own::block()
#define gridDim Own::grid()
#define shared_memory Own::shared
#define __syncthreads Own::synchronise
#define wait_for_inputs Own::wait
#define let_next_kernel_start random_delay
#define wait_for_routing Own::wait_if_routed
#define have_written Own::release_readers
