// Where a running graph and the host's threads meet, in the host's pinned memory. See offload/mailbox.py.
#pragma once
#include "common.cuh"

struct alignas(8) Mailbox {
    int job;     // the GPU sets it once the job's inputs are written, and the host clears it once its results are
    int closed;  // -1 once nobody will answer any more
};

// One thread calls this, after a barrier that follows the writing of the job's inputs. No rows are no job.
INLINE void post(Mailbox* mailbox, int job_for_one_row, int rows) {
    if (rows == 0) return;
    __threadfence_system();
    static_cast<volatile Mailbox*>(mailbox)->job = job_for_one_row + rows - 1;
}

// It reads both fields in one trip across the bus.
INLINE bool is_busy(const Mailbox* mailbox) {
    i64 both;
#ifdef __CUDA_ARCH__
    asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(both) : "l"(mailbox) : "memory");
#else
    both = __atomic_load_n(reinterpret_cast<const i64*>(mailbox), __ATOMIC_ACQUIRE);
#endif
    return both > 0;
}
