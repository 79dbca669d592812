// Looks a short step's experts up in the GPU's cache of them, in one block with a thread for each expert.
//
// Of those that are missing, the most often used of late take the slots of the least recently used: as many as the bus
// can bring while the CPU runs the others, and at least one if it is in demand. The first FIXED slots never change.
// Then it posts the job of the others to the host.
#include "expert_moves.cuh"
#include "mailbox.cuh"

struct Args {
    float* routed;  // for each row: the slots or -1, and from column WEIGHTS_AT on, their routing weights or 0
    Move* fetches;
    CacheEntry* entries;
    float* sent;  // gets the inputs, with -1 for the id of each expert that the GPU runs
    Mailbox* mailbox;
    const void* inputs;
    const float* ids;
    const float* routing_weights;
    const int* tokens;  // how many are real
    i64 rows, most_fetches, bus_percent, first_job;
};

// The thread with the highest rank, or -1 if all are negative.
INLINE int highest(int rank) {
    __syncthreads();
    const int best = reduce_block(rank < 0 ? -1 : rank * THREADS + int(threadIdx.x), Largest{});
    return best < 0 ? -1 : best % THREADS;
}

KERNEL(1) {
    let_next_kernel_start();
    __shared__ int slots[THREADS], counts[THREADS];
    const int own = threadIdx.x;
    const CacheEntry entry = own < EXPERTS ? args.entries[own] : CacheEntry{-1};
    slots[own] = entry.slot, counts[own] = 0;
    __syncthreads();
    const int tokens = *args.tokens, pairs = tokens * TOP_K;
    wait_for_inputs();

    for (int row = 0; row < tokens; row++)
        for (int column = 4 * own; column < SENT_WIDTH; column += 4 * THREADS)
            store_values(F32, args.sent, row * SENT_STRIDE + column,
                         load_values<4>(Type(INPUT), args.inputs, row * INPUT_STRIDE + column));
    const auto expert_of = [&](int pair) {
        return to_index(args.ids[pair / TOP_K * IDS_STRIDE + pair % TOP_K], EXPERTS);
    };
    for (int pair = own; pair < pairs; pair += THREADS) atomicAdd(counts + expert_of(pair), 1);
    __syncthreads();
    const bool is_chosen = counts[own] > 0, is_missed = is_chosen && entry.slot < 0;
    const int uses = __popc(entry.history & ((1u << RECENT_STEPS) - 1));
    const int missed = reduce_block(is_missed ? 1 + (uses >= RECENT_USES ? 1 << 16 : 0) : 0, Sum{});
    const int quota = larger((missed % (1 << 16) + 1) * int(args.bus_percent) / 100, missed >> 16 > 0);

    if (own < args.most_fetches) args.fetches[own] = {-1, -1};
    for (int fetch = 0; fetch < smaller(quota, args.most_fetches); fetch++) {
        const int arriving = highest(is_chosen && slots[own] < 0 ? (uses + 1) * MAX_AGE - entry.age : -1);
        const int leaving = highest(!is_chosen && slots[own] >= FIXED ? entry.age : -1);
        if (arriving < 0 || leaving < 0) break;
        if (own == 0) {
            args.fetches[fetch] = {arriving, slots[leaving]};
            slots[arriving] = slots[leaving];
            slots[leaving] = -1;
        }
        __syncthreads();
    }

    if (own < EXPERTS) {
        const auto age = is_chosen ? 0 : smaller(entry.age + 1, MAX_AGE);
        args.entries[own] = {slots[own], age, entry.history << 1 | is_chosen};
    }
    for (int pair = own; pair < args.rows * TOP_K; pair += THREADS) {
        const int row = pair / TOP_K, column = pair % TOP_K, slot = pair < pairs ? slots[expert_of(pair)] : -1;
        float* const routed = args.routed + row * STRIDE + column;
        routed[0] = slot, routed[WEIGHTS_AT] = slot < 0 ? 0 : args.routing_weights[row * ROUTING_STRIDE + column];
        if (slot >= 0) args.sent[row * SENT_STRIDE + SENT_IDS_AT + column] = -1;
    }
    __syncthreads();
    if (own == 0) post(args.mailbox, args.first_job, tokens);
}
