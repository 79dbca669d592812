// A counting sort of (token, slot) pairs by expert. Their order within an expert is left to chance, as no result
// depends on it. Each block places a slice of the pairs. So that none waits for another, it first counts them all,
// unless they are so many that moe_count.cu has done that.
#include "moe_pairs.cuh"

struct Args {
    Group* groups;
    int* order;
    const float* ids;
    const int* tokens;
    i64 most_groups;
    const int* slice_counts;  // moe_count.cu's, or null
};

INLINE int groups_for(u32 count) { return (count + TOKENS - 1) / TOKENS; }

// The smallest of GROUP_SIZES, which rise to TOKENS, with which so many groups hold `count` pairs.
template <int SIZE = 0> INLINE int group_size(int count, int groups) {
    constexpr int size = GROUP_SIZES[SIZE];
    if constexpr (size < TOKENS)
        if (count > groups * size) return group_size<SIZE + 1>(count, groups);
    return size;
}

// Divides an expert's pairs into the fewest groups, as evenly as their sizes allow.
INLINE void write_groups(Group* groups, int expert, int first, int count) {
    for (int left = groups_for(count); left; left--) {
        const int size = smaller(group_size(count, left), count);
        *groups++ = {expert, first, size};
        first += size;
        count -= size;
    }
}

KERNEL(1) {
    let_next_kernel_start();
    __shared__ int counts[ABSENT + 1], next[ABSENT + 1], used;
    const Pairs pairs(args.ids, *args.tokens);
    for (int expert = threadIdx.x; expert <= ABSENT; expert += THREADS) counts[expert] = next[expert] = 0;
    __syncthreads();
    wait_for_inputs();

    if (args.slice_counts) {
        _Pragma("unroll 8") for (u32 i = threadIdx.x; i < gridDim.x * (ABSENT + 1); i += THREADS)
            atomicAdd((i / (ABSENT + 1) < blockIdx.x ? next : counts) + i % (ABSENT + 1), args.slice_counts[i]);
    } else {
        pairs.for_each(0, pairs.count, [&](int pair, int expert) {
            atomicAdd((pair < pairs.start ? next : counts) + expert, 1);
        });
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert <= ABSENT; expert += THREADS) counts[expert] += next[expert];
    __syncthreads();

    for (int expert = threadIdx.x; expert <= ABSENT; expert += THREADS) {
        int first = 0, group = 0;
        for (int other = 0; other < expert; other++) first += counts[other], group += groups_for(counts[other]);
        next[expert] += first;
        if (blockIdx.x == 0) write_groups(args.groups + group, expert, first, counts[expert]);
        if (expert == ABSENT) used = group + groups_for(counts[expert]);
    }
    __syncthreads();

    if (blockIdx.x == 0)
        for (int group = used + threadIdx.x; group < args.most_groups; group += THREADS) args.groups[group] = {};
    pairs.for_each(pairs.start, pairs.stop, [&](int pair, int expert) {
        args.order[atomicAdd(next + expert, 1)] = pair;
    });
}
