// Chooses the TOP_K compressed rows that a token will attend to. Block (x, y) has split x of the rows that row y sees.
//
// Scores go through a list in shared memory, which is cut down to its best whenever it is full, so nothing grows with
// the context. The list stays in the rows' order. The last block of a token then chooses from the splits' lists.
#include "kv_cache.cuh"
#include "norm_rope.cuh"

struct alignas(8) Candidate {
    u32 key;  // ordered as the scores are
    int row;
};

struct Args {
    float* output;
    const void* inputs[2];  // queries before any RoPE, and their heads' weights
    const float* frequencies;
    const u8* cache;
    const int* positions;
    const int* row_block_tables;  // -1 for padding
    const int* block_tables;
    Candidate* lists;  // [row, gridDim.x * TOP_K]
    u32* arrivals;     // of each row, zero between kernels
};

constexpr int HEAD_TILES = ceil_div(HEADS, 16), KEY_TILES = CHUNKS <= 4 ? 4 : 1;
constexpr int EACH = CAPACITY / THREADS, LEAST_ROWS = 512;
constexpr int HEADS_IN_FLIGHT = smaller(2 * HEAD_TILES, ceil_div(16, LANE_PAIRS));  // for each warp

struct Shared {
    Octet queries[2 * HEAD_TILES][CHUNKS][32];  // [8 heads][32 dimensions][lane]
    Candidate list[CAPACITY];
};
static_assert(sizeof(Shared) == SHARED_BYTES && CAPACITY % THREADS == 0 && TOP_K < CAPACITY && CAPACITY < 1 << 15);
static_assert(THREADS == 256);  // one for each value of a byte

// The sum of the values of the threads before this one.
INLINE int sum_before(int value) {
    __shared__ int of_warp[WARPS];
    int sum = sum_up_to_lane(value);
    __syncthreads();
    if (lane_index() == 31) of_warp[warp_index()] = sum;
    __syncthreads();
    for (int warp = 0; warp < warp_index(); warp++) sum += of_warp[warp];
    return sum - value;
}

// The least key among the best TOP_K, and how many with just that key are among them.
struct Threshold {
    u32 least = 0;
    int ties = TOP_K;

    // Finds them a byte at a time. `visit(take)` calls take(candidate, whether it exists) for each of a thread's.
    template <class Visit> INLINE explicit Threshold(Visit visit) {
        __shared__ int histogram[256], found[2];
        ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
            histogram[threadIdx.x] = 0;
            __syncthreads();
            visit([&](const Candidate& one, bool exists) {
                if (exists && (one.key ^ least) >> shift < 256)
                    atomicAdd(&histogram[255 - (one.key >> shift & 255)], 1);
            });
            __syncthreads();
            const int here = histogram[threadIdx.x], above = sum_before(here);
            if (above < ties && ties <= above + here) found[0] = 255 - threadIdx.x, found[1] = ties - above;
            __syncthreads();
            least |= u32(found[0]) << shift, ties = found[1];
        }
    }
};

// Leaves the best TOP_K of `count` at the start of the list. A tie goes to the earlier.
INLINE void keep_best(Candidate* list, int count) {
    __syncthreads();
    if (count <= TOP_K) return;
    Candidate own[EACH];
    const int owned = count - threadIdx.x * EACH;
    UNROLL for (int i = 0; i < EACH; i++) own[i] = i < owned ? list[threadIdx.x * EACH + i] : Candidate{};
    const auto [least, ties] = Threshold([&](auto take) {
        UNROLL for (int i = 0; i < EACH; i++) take(own[i], i < owned);
    });

    int counts = 0;  // of better keys, and in the upper half of equal ones
    UNROLL for (int i = 0; i < EACH; i++) counts += i >= owned ? 0 : own[i].key == least ? 1 << 16 : own[i].key > least;
    counts = sum_before(counts);
    int better = counts & 0xffff, equal = counts >> 16;
    UNROLL for (int i = 0; i < EACH; i++) {
        if (i >= owned || own[i].key < least) continue;
        if (own[i].key > least || equal < ties) list[better + smaller(equal, ties)] = own[i];
        better += own[i].key > least, equal += own[i].key == least;
    }
    __syncthreads();
}

// The same for the rows of what all the splits kept. Each warp goes through its share of them several times.
INLINE void write_best(float* output, const Candidate* kept, int count) {
    constexpr int AT_ONCE = 16;
    const int share = ceil_div(count, WARPS), first = warp_index() * share, stop = smaller(first + share, count);
    const auto visit = [&](auto take) {
        ROLLED for (int start = first; start < stop; start += 32 * AT_ONCE) {
            const int own = start + lane_index();
            u64 loaded[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                loaded[i] = load_fresh(reinterpret_cast<const u64*>(kept) + smaller(own + 32 * i, stop - 1));
            UNROLL for (int i = 0; i < AT_ONCE; i++) take({u32(loaded[i]), int(loaded[i] >> 32)}, own + 32 * i < stop);
        }
    };
    const Threshold threshold(visit);
    const u32 least = threshold.least, earlier_lanes = (1u << lane_index()) - 1;
    int better = 0, equal = 0;
    visit([&](const Candidate& one, bool exists) {
        better += exists && one.key > least, equal += exists && one.key == least;
    });
    better = uniform(sum_before(better)), equal = uniform(sum_before(equal));
    visit([&](const Candidate& one, bool exists) {
        const u32 are_better = __ballot_sync(ALL_LANES, exists && one.key > least);
        const u32 are_equal = __ballot_sync(ALL_LANES, exists && one.key == least);
        const int ties = equal + __popc(are_equal & earlier_lanes);
        if (exists && (one.key > least || (one.key == least && ties < threshold.ties)))
            output[better + __popc(are_better & earlier_lanes) + smaller(ties, threshold.ties)] = one.row;
        better += __popc(are_better), equal += __popc(are_equal);
    });
}

KERNEL(2) {
    let_next_kernel_start();
    __shared__ float head_weights[16 * HEAD_TILES];
    __shared__ RopeAngles angles;
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const i64 row = blockIdx.y;
    const int table = args.row_block_tables[row], finished = table < 0 ? 0 : (args.positions[row] + 1) / ROW_TOKENS;
    const int splits = finished <= TOP_K ? 1 : smaller(gridDim.x, larger(finished / LEAST_ROWS, 1));
    const int lane = lane_index();
    if (blockIdx.x >= splits) return;
    if (finished > TOP_K) angles.fill(args.frequencies, args.positions[row], nullptr, nullptr);
    __syncthreads();
    wait_for_inputs();
    float* const output = args.output + row * STRIDE;
    if (finished <= TOP_K) {
        for (int i = threadIdx.x; i < TOP_K; i += THREADS) output[i] = i < finished ? i : -1;
        return;
    }

    const auto input = [&](int which, int column) {
        return load_value(Type(INPUTS[which]), args.inputs[which], row * INPUT_STRIDES[which] + column);
    };
    for (int head = threadIdx.x; head < 16 * HEAD_TILES; head += THREADS)
        head_weights[head] = head < HEADS ? input(1, head) : 0;
    ROLLED for (int first = warp_index(); first < 16 * HEAD_TILES; first += HEADS_IN_FLIGHT * WARPS) {
        HeadPairs loaded[HEADS_IN_FLIGHT];
        UNROLL for (int j = 0; j < HEADS_IN_FLIGHT; j++) {
            const int head = first + j * WARPS;
            loaded[j] = load_head([&](int i) { return head < HEADS ? input(0, head * DIM + i) : 0; });
        }
        UNROLL for (int j = 0; j < HEADS_IN_FLIGHT; j++) {
            const int head = first + j * WARPS;
            const auto put = [&](u32 i, float value) {
                store_value(F16, &shared.queries[head / 8][i / 32][head % 8 * 4 + i / 8 % 4], i % 8, value);
            };
            if (head >= 16 * HEAD_TILES) break;
            finish_pairs(false, nullptr, 0, 1, ROTARY_PAIRS, angles, loaded[j], put);
            for (int i = DIM + lane; i < PADDED_DIM; i += 32) put(i, 0);
        }
    }
    __syncthreads();

    const auto score = [&](Candidate* to, int first, int count) {
        ROLLED for (int at = warp_index() * 8 * KEY_TILES; at < count; at += WARPS * 8 * KEY_TILES) {
            Octet keys[KEY_TILES][CHUNKS];
            UNROLL for (int i = 0; i < KEY_TILES; i++) {
                const int index = first + smaller(at + i * 8 + lane / 4, count - 1);
                const u8* key = strided_row<ROW_TOKENS, HEAD_BYTES + GAP>(args.cache, args.block_tables + table, index);
                UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++)
                    keys[i][chunk] = load_as<Octet>(key + chunk * 64 + lane % 4 * 16);
            }
            float sums[KEY_TILES][2] = {};
            ROLLED for (int tile = 0; tile < HEAD_TILES; tile++) {
                float dots[KEY_TILES][4] = {};
                UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
                    const Octet upper = shared.queries[2 * tile][chunk][lane];
                    const Octet lower = shared.queries[2 * tile + 1][chunk][lane];
                    UNROLL for (int i = 0; i < KEY_TILES; i++)
                        multiply_octets<F16>(dots[i], upper, lower, keys[i][chunk]);
                }
                UNROLL for (int i = 0; i < KEY_TILES; i++)
                    UNROLL for (int e = 0; e < 4; e++)
                        sums[i][e % 2] += head_weights[tile * 16 + e / 2 * 8 + lane / 4] * fmaxf(dots[i][e], 0);
            }
            UNROLL for (int i = 0; i < 2 * KEY_TILES; i++) {
                float sum = sums[i / 2][i % 2];
                UNROLL for (int step = 4; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
                const u32 bits = __float_as_uint(sum);
                const int index = at + i / 2 * 8 + lane * 2 + i % 2;
                if (lane < 4 && index < count) to[index] = {bits >> 31 ? ~bits : bits | 1u << 31, first + index};
            }
        }
    };
    const int share = ceil_div(finished, splits), stop = smaller((blockIdx.x + 1) * share, finished);
    int held = 0;
    ROLLED for (int first = blockIdx.x * share; first < stop;) {
        const int count = smaller(CAPACITY - held, stop - first);
        score(shared.list + held, first, count);
        keep_best(shared.list, held + count);
        first += count, held = smaller(held + count, TOP_K);
    }
    if (splits == 1) {
        for (int i = threadIdx.x; i < TOP_K; i += THREADS) output[i] = shared.list[i].row;
        return;
    }

    Candidate* const kept = args.lists + row * gridDim.x * TOP_K;
    const int each = smaller(share, TOP_K), of_last = smaller(finished - (splits - 1) * share, TOP_K);
    for (int i = threadIdx.x; i < held; i += THREADS) kept[blockIdx.x * each + i] = shared.list[i];
    if (is_last_block(args.arrivals + row, splits)) write_best(output, kept, (splits - 1) * each + of_last);
}
