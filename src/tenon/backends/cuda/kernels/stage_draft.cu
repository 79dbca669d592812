// Copies a queued draft pass's description from the host's memory, and moves it back by the draft tokens that the step
// before it rejected. A draft's first pass counts those, and keeps the last token that the step accepted.
#include "common.cuh"

struct Args {
    int* step;
    const int* staged;
    const int* is_position;  // for each word before the block tables
    i64 words, fixed_words;
    int* sampled_tokens;
    const int* verified;  // the step's draft tokens, or null if this is a later pass
    i64 verified_count;
    int *newest, *rejected;
};

KERNEL(1) {
    if (args.verified && warp_index() == 0) {
        const int i = lane_index();
        const bool is_right = i < args.verified_count && args.sampled_tokens[i] == larger(args.verified[i], 0);
        const int accepted = __ffs(__ballot_sync(ALL_LANES, !is_right)) - 1;
        if (i == 0) *args.newest = args.sampled_tokens[accepted], *args.rejected = args.verified_count - accepted;
    }
    __syncthreads();
    const int rejected = *args.rejected;
    for (int i = threadIdx.x; i < args.words; i += THREADS)
        args.step[i] = args.staged[i] - (i < args.fixed_words && args.is_position[i] ? rejected : 0);
}
