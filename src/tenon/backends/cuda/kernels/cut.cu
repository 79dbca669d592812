// Finds where top-k and top-p cut a row's scores, with no sorting, and reports its likeliest tokens. A block has a row.
// Probabilities are summed as integers, so the order in which threads meet them cannot move a cut.
#include "sampling.cuh"

constexpr int OWN_STRANDS = ceil_div(STRANDS, THREADS), MAX_CANDIDATES = 4096;
constexpr float MASS_OF_TOP = 0x1p40f, NO_MASS_BELOW = -28;

template <class T, class Op> INLINE T reduce_again(T value, Op op) {
    __syncthreads();
    return reduce_block(value, op);
}

INLINE u32 larger_key(u32 a, u32 b) { return a > b ? a : b; }
INLINE u64 mass_of(u32 key) { return expf(value_of(key)) * MASS_OF_TOP; }

// The largest key for which `weight_from(key)`, summed over the block, is at least `goal`; 0 if there is none.
template <class T, class Weight> INLINE u32 search(T goal, Weight weight_from) {
    u32 key = 0;
    ROLLED for (u32 bit = 1u << 31; bit; bit /= 2)
        if (reduce_again(weight_from(key | bit), Sum()) >= goal) key |= bit;
    return key;
}

INLINE u32 find_cut(const Choice& choice, const float* scores, const Strand* strands, float top_score) {
    __shared__ u32 candidates[MAX_CANDIDATES], found;
    const auto scaled_key = [&](float score) { return key_of((score - top_score) / choice.temperature); };
    u32 tops[OWN_STRANDS];
    UNROLL for (int i = 0; i < OWN_STRANDS; i++) {
        const int strand = i * THREADS + threadIdx.x;
        tops[i] = strand < STRANDS ? scaled_key(strands[strand].top_score) : 0;
    }
    const auto for_keys_from = [&](u32 floor, auto action) {  // a warp reads those of its strands that reach the floor
        UNROLL for (int i = 0; i < OWN_STRANDS; i++)
            for (u32 lanes = __ballot_sync(ALL_LANES, tops[i] >= larger_key(floor, 1)); lanes; lanes &= lanes - 1) {
                const int first = (i * THREADS + warp_index() * 32 + __ffs(lanes) - 1) * STRAND + lane_index();
                float own[STRAND / 32];
                UNROLL for (int j = 0; j < STRAND / 32; j++) own[j] = scores[smaller(first + 32 * j, VOCAB - 1)];
                UNROLL for (int j = 0; j < STRAND / 32; j++)
                    if (const u32 key = scaled_key(own[j]); first + 32 * j < VOCAB && key >= floor) action(key);
            }
    };

    // A floor that the cut cannot be under. For top-k it is the k-th best of the strands' maxima. For top-p alone,
    // all the tokens under it cannot together weigh 1 - p.
    u32 floor = key_of(logf((1 - choice.top_p) / VOCAB) - 0.01f);
    if (choice.top_k)
        floor = search(u32(choice.top_k), [&](u32 from) {
            u32 count = 0;
            UNROLL for (int i = 0; i < OWN_STRANDS; i++) count += tops[i] >= from;
            return count;
        });
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for_keys_from(floor, [&](u32 key) {
        if (const u32 index = atomicAdd(&found, 1); index < MAX_CANDIDATES) candidates[index] = key;
    });
    __syncthreads();
    const auto sum_from = [&](u32 from, auto weigh) {  // of the candidates, or if they did not fit, of the row itself
        decltype(weigh(0)) sum = 0;
        if (found > MAX_CANDIDATES) for_keys_from(larger_key(from, floor), [&](u32 key) { sum += weigh(key); });
        else ROLLED for (u32 i = threadIdx.x; i < found; i += THREADS) sum += candidates[i] >= from ? weigh(candidates[i]) : 0;
        return sum;
    };

    u32 cut = 0;
    if (choice.top_k) cut = search(u32(choice.top_k), [&](u32 from) { return sum_from(from, [](u32) { return 1u; }); });
    if (choice.top_p < 1) {
        const auto weigh = [](u32 key) { return mass_of(key); };
        u64 mass = 0;
        if (choice.top_k) mass = sum_from(cut, weigh);
        else for_keys_from(key_of(NO_MASS_BELOW), [&](u32 key) { mass += weigh(key); });
        const u64 goal = Largest()(u64(double(reduce_again(mass, Sum())) * choice.top_p), u64(1));
        cut = larger_key(cut, search(goal, [&](u32 from) { return sum_from(larger_key(from, cut), weigh); }));
    }
    return cut;
}

// The best tokens in turn: the best strand, then its best token that is left, then what that strand has next.
INLINE void report_best(const Choice& choice, const float* logits, const Workspace& work, float top_logit, float log_total) {
    u64 tops[OWN_STRANDS], last = ~u64(0);
    UNROLL for (int i = 0; i < OWN_STRANDS; i++) {
        const int strand = i * THREADS + threadIdx.x;
        tops[i] = strand < STRANDS ? rank_of(work.strands[strand].top_logit, strand * STRAND) : 0;
    }
    for (int place = 0; place < choice.logprobs; place++) {
        u64 top = 0;
        UNROLL for (int i = 0; i < OWN_STRANDS; i++) top = Largest()(top, tops[i]);
        const int strand = index_of(reduce_again(top, Largest())) / STRAND;
        const auto best_after = [&](u64 taken) {
            u64 best = 0;
            for (int token = strand * STRAND + threadIdx.x; token < smaller((strand + 1) * STRAND, VOCAB); token += THREADS)
                if (const u64 rank = rank_of(logits[token], token); rank < taken) best = Largest()(best, rank);
            return reduce_again(best, Largest());
        };
        last = best_after(last);
        const u64 next = best_after(last);
        UNROLL for (int i = 0; i < OWN_STRANDS; i++) tops[i] = i * THREADS + threadIdx.x == strand ? next : tops[i];
        if (threadIdx.x == 0) {
            choice.answer->top_tokens[place] = index_of(last);
            choice.answer->top_logprobs[place] = value_of(last >> 32) - top_logit - log_total;
        }
    }
}

KERNEL(1) {
    let_next_kernel_start();
    const i64 row = blockIdx.x;
    const Choice choice = args.choices[row];
    wait_for_inputs();
    if (!choice.answer) return;
    Workspace& work = args.workspaces[row];
    Strand strands[OWN_STRANDS];
    float top_logit = minus_infinity(), top_score = minus_infinity(), log_total = 0;
    UNROLL for (int i = 0; i < OWN_STRANDS; i++) {
        strands[i] = work.strands[smaller(i * THREADS + threadIdx.x, STRANDS - 1)];
        top_logit = fmaxf(top_logit, strands[i].top_logit), top_score = fmaxf(top_score, strands[i].top_score);
    }
    top_logit = reduce_block(top_logit, Largest());
    top_score = choice.adjusted() ? reduce_again(top_score, Largest()) : top_logit;

    u32 cut = 0;
    if (isfinite(top_logit) && choice.temperature > 0 && (choice.top_k || choice.top_p < 1))
        cut = find_cut(choice, (choice.adjusted() ? args.scores : args.logits) + row * STRIDE, work.strands, top_score);
    if (isfinite(top_logit) && choice.logprobs >= 0) {
        float total = 0;
        UNROLL for (int i = 0; i < OWN_STRANDS; i++)
            if (i * THREADS + threadIdx.x < STRANDS) total += strands[i].total * expf(strands[i].top_logit - top_logit);
        log_total = logf(reduce_again(total, Sum()));
        report_best(choice, args.logits + row * STRIDE, work, top_logit, log_total);
    }
    if (threadIdx.x == 0) work.top_score = top_score, work.top_logit = top_logit, work.log_total = log_total, work.cut = cut;
}
