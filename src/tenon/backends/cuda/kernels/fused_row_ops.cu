// Ops that each work within a row, fused into one kernel. row_code.py prints `run_row_ops` from the parts that are
// here.
//
// A value is a function of its column, so most ops cost no barrier. One that is read twice is first kept in memory.
// Block (x, y) has row x. It writes every gridDim.y-th piece of the values that are not kept, and repeats the rest.
#include "fp8_activations.cuh"

struct Args {
    void* at[ARGUMENTS];
};

template <Type TYPE> struct Row {
    void* matrix;
    i64 start;

    // Knowing the alignment, the compiler joins the loads of neighbouring columns, unless the assembly that widens an
    // f16 stands between them. So each of those loads all four, and it keeps one load.
    INLINE float operator()(u32 i) const {
        if (TYPE != F16 || VECTOR == 1) return load_value(TYPE, __builtin_assume_aligned(matrix, 16), start + i);
        return f16_to_float(load_as<u64>(row_at(F16, matrix, start + i / 4 * 4)) >> i % 4 * 16);
    }

    INLINE void put(u32 i, float value) const { store_value(TYPE, matrix, start + i, value); }
    template <int N> INLINE void put(u32 i, const Vector<float, N>& values) const {
        store_values(TYPE, matrix, start + i, values);
    }
};

// How many neighbouring columns a thread takes at a time.
constexpr int vector_for(int width, int team) { return width % VECTOR == 0 && 2 * width >= VECTOR * team ? VECTOR : 1; }

// Calls put(i, N values of `get` from i on) until WIDTH is covered, as `member` of a TEAM of threads. Several loads are
// in flight at once.
template <int WIDTH, int TEAM = THREADS, int N = vector_for(WIDTH, TEAM), class Get, class Put>
INLINE void visit_vectors(Get get, Put put, u32 member = threadIdx.x, u32 piece = 0, u32 pieces = 1) {
    constexpr int COUNT = WIDTH / N, EACH = smaller(ceil_div(COUNT, TEAM), PIECE / THREADS / N);
    ROLLED for (u32 first = piece * EACH * TEAM + member; first < COUNT; first += pieces * EACH * TEAM) {
        Vector<float, N> values[EACH];
        UNROLL for (int j = 0; j < EACH; j++) {
            const u32 column = N * smaller(first + j * TEAM, COUNT - 1);
            UNROLL for (int i = 0; i < N; i++) values[j].at[i] = get(column + i);
        }
        UNROLL for (int j = 0; j < EACH; j++)
            if (first + j * TEAM < COUNT) put(N * (first + j * TEAM), values[j]);
    }
}

// The same, for put(i, get(i)).
template <int WIDTH, int TEAM = THREADS, class Get, class Put>
INLINE void visit(Get get, Put put, u32 member = threadIdx.x) {
    const auto put_each = [&](u32 i, const auto& values) { UNROLL for (float value : values.at) put(i++, value); };
    visit_vectors<WIDTH, TEAM>(get, put_each, member);
}

template <int WIDTH, class Get, Type TYPE> INLINE void write(const Row<TYPE>& to, Get get) {
    const auto put = [&](u32 i, const auto& values) { to.put(i, values); };
    visit_vectors<WIDTH>(get, put, threadIdx.x, blockIdx.y, gridDim.y);
}

template <int WIDTH, class Get> INLINE void write_fp8(const Fp8Rows& to, u32 row, Get get) {
    const auto put = [&](u32 i, const auto& values) { store_fp8(to, row, i, values, true); };
    visit_vectors<WIDTH, THREADS, 4>(get, put, threadIdx.x, blockIdx.y, gridDim.y);
}

template <int WIDTH, class Get> INLINE void keep(const Row<F32>& kept, Get get) {
    visit_vectors<WIDTH>(get, [&](u32 i, const auto& values) { kept.put(i, values); });
    __syncthreads();
}

// Asks for a vector of weights, which would otherwise come from DRAM in the middle of the kernel.
template <int WIDTH> INLINE void warm(const void* vector) {
    if (blockIdx.x == 0)
        for (int i = threadIdx.x * 8; i < WIDTH; i += THREADS * 8) prefetch(static_cast<const float*>(vector) + i);
}

// Starts to copy the first BYTES of a row to shared memory, where it is `at` that byte.
template <int BYTES, Type TYPE> INLINE Row<TYPE> stage(int at, const Row<TYPE>& row) {
    const u8* const from = static_cast<const u8*>(row_at(TYPE, row.matrix, row.start));
    UNROLL for (int first = 0; first < BYTES; first += 16 * THREADS)
        if (const int i = first + 16 * threadIdx.x; i < BYTES) copy_async(shared_memory() + at + i, from + i);
    return {shared_memory() + at, 0};
}

INLINE void wait_for_staged_rows() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
}

// Reduces a row. Each warp does so for itself, which needs no barrier.
template <int WIDTH, class Get, class Op> INLINE float reduce_row(Get get, Op op, float result) {
    visit<WIDTH, 32>(get, [&](u32, float value) { result = op(result, value); }, lane_index());
    return reduce_lanes(result, op);
}

template <int HEADS, int DIM, class Get> INLINE void norm_factors(const Row<F32>& factors, Get get, float eps) {
    constexpr int TEAM = HEADS == 1 ? THREADS : 32;
    _Pragma("unroll 4") for (int first = 0; first < HEADS; first += THREADS / TEAM) {
        const u32 head = first + threadIdx.x / TEAM;
        if (HEADS % (THREADS / TEAM) && head >= HEADS) break;
        float squares = 0;
        visit<DIM, TEAM>([&](u32 i) { return get(head * DIM + i); }, [&](u32, float x) { squares += x * x; },
                         threadIdx.x % TEAM);
        squares = HEADS == 1 ? reduce_block(squares, Sum()) : reduce_lanes(squares, Sum());
        if (threadIdx.x % TEAM == 0) factors.put(head, rsqrtf(squares * (1.0f / DIM) + eps));
    }
    __syncthreads();
}

// The cosine and the sine for each pair, in turn.
template <int PAIRS, class Position>
INLINE void fill_angles(const Row<F32>& angles, const Row<F32>& frequencies, Position position, float magnitude) {
    for (u32 pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
        const float angle = reduce_angle(__fmul_rn(position(pair), frequencies(pair)));
        angles.put(2 * pair, __cosf(angle) * magnitude);
        angles.put(2 * pair + 1, __sinf(angle) * magnitude);
    }
    __syncthreads();
}

template <int DIM, int BEFORE, int PAIRS, bool ADJACENT, class Get>
INLINE float rotated(Get get, const Row<F32>& angles, u32 i) {
    const u32 at = i % DIM - BEFORE;
    if (at >= 2 * PAIRS) return get(i);
    const u32 pair = ADJACENT ? at / 2 : at % PAIRS, apart = ADJACENT ? 1 : PAIRS;
    const bool second = ADJACENT ? at % 2 : at >= PAIRS;
    const float other = get(second ? i - apart : i + apart);
    return get(i) * angles(2 * pair) + (second ? other : -other) * angles(2 * pair + 1);
}

// Keys are ordered as the values are. That of NaN is the least, and none is 0.
INLINE u32 key_of(float value) {
    const u32 bits = __float_as_uint(__fadd_rn(value, 0));  // -0 becomes 0
    return value != value ? 1 : bits >> 31 ? ~bits : bits | 1u << 31;
}

// Calls put(rank, column) for the best K candidates. Each counts the ones that come before it.
template <int K, int TEAM, class Put> INLINE void rank_candidates(const u64* candidates, int count, Put put) {
    ROLLED for (int i = threadIdx.x % TEAM; i < count; i += TEAM) {
        const u64 own = candidates[i];
        int rank = 0;
        UNROLL for (int other = 0; other < K; other++) rank += candidates[other] > own;
        ROLLED for (int other = K; other < count; other++) rank += candidates[other] > own;
        if (rank < K) put(rank, ~u32(own));
    }
}

// By one warp, which calls put(rank, column). The K-th largest of its lanes' largest keys leaves a few candidates.
template <int WIDTH, int K, class Get, class Put> INLINE void warp_top_k(u64* candidates, Get get, Put put) {
    constexpr int EACH = ceil_div(WIDTH, 32);
    const int lane = lane_index();
    u32 keys[EACH], best = 0;
    UNROLL for (int j = 0; j < EACH; j++) {
        const u32 key = key_of(get(smaller(j * 32 + lane, WIDTH - 1)));
        keys[j] = j * 32 + lane < WIDTH ? key : 0;
        best = Largest()(best, keys[j]);
    }
    int better_lanes = 0;
    UNROLL for (int other = 0; other < smaller(WIDTH, 32); other++) {
        const u32 key = __shfl_sync(ALL_LANES, best, other);
        better_lanes += key > best || (EACH == 1 && key == best && other < lane);
    }
    if (EACH == 1) {  // then that is the rank
        if (better_lanes < K) put(better_lanes, lane);
        return;
    }
    const u32 least = K > 32 ? 1 : ~largest_in_warp(better_lanes < K ? ~best : 0);

    int count = 0;
    UNROLL for (int j = 0; j < EACH; j++) {
        const u32 chosen = __ballot_sync(ALL_LANES, keys[j] >= least), column = j * 32 + lane;
        if (keys[j] >= least) candidates[count + __popc(chosen & ((1u << lane) - 1))] = u64(keys[j]) << 32 | ~column;
        count += __popc(chosen);
    }
    __syncwarp();
    rank_candidates<K, 32>(candidates, count, put);
}

// The same by the whole block, in which WARPS neighbouring threads stand for a lane.
template <int WIDTH, int K, class Get, class Put> INLINE void shared_top_k(u64* candidates, Get get, Put put) {
    constexpr int EACH = ceil_div(WIDTH, THREADS);
    alignas(16) __shared__ u32 bests[32];
    __shared__ int count;
    u32 keys[EACH], best = 0;
    UNROLL for (int j = 0; j < EACH; j++) {
        const u32 key = key_of(get(smaller(j * THREADS + threadIdx.x, WIDTH - 1)));
        keys[j] = j * THREADS + threadIdx.x < WIDTH ? key : 0;
        best = Largest()(best, keys[j]);
    }
    best = reduce_lanes<WARPS>(best, Largest());
    if (threadIdx.x % WARPS == 0) bests[threadIdx.x / WARPS] = best;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    best = bests[lane_index()];
    int better[4] = {};
    UNROLL for (int other = 0; other < 32; other++) better[other % 4] += bests[other] > best;
    const u32 least = ~largest_in_warp(better[0] + better[1] + better[2] + better[3] < K ? ~best : 0);
    UNROLL for (int j = 0; j < EACH; j++)
        if (keys[j] >= least) candidates[atomicAdd(&count, 1)] = u64(keys[j]) << 32 | ~u32(j * THREADS + threadIdx.x);
    __syncthreads();
    rank_candidates<K, THREADS>(candidates, count, put);
}

// Each of a row's GROUPS of WIDTH columns goes to a warp, but for one that is wide enough for all.
template <int GROUPS, int WIDTH, int K, class Get> INLINE void top_k(const Row<F32>& ids, Get get) {
    constexpr bool IS_SHARED = GROUPS == 1 && K <= 32 && WARPS > 1 && WIDTH >= larger(THREADS, 128);
    __shared__ u64 candidates[GROUPS][WIDTH];
    if constexpr (IS_SHARED) shared_top_k<WIDTH, K>(candidates[0], get, [&](int rank, u32 i) { ids.put(rank, i); });
    UNROLL for (int first = 0; first < GROUPS && !IS_SHARED; first += WARPS) {
        if (first + warp_index() >= GROUPS) break;
        const u32 group = GROUPS == 1 ? 0 : first + warp_index();
        warp_top_k<WIDTH, K>(
            candidates[group], [&](u32 i) { return get(group * WIDTH + i); },
            [&](int rank, u32 column) { ids.put(rank * GROUPS + group, group * WIDTH + column); });
    }
    __syncthreads();
}

// Top-k of a row that is too long for one warp. Each thread knows the best that is left of every THREADS-th column, so
// after each round the block looks only through the winner's columns again.
template <int GROUPS, int WIDTH, int K, class Get> INLINE void block_top_k(const Row<F32>& ids, Get get_of_row) {
    const auto key_at = [](u32 i, float value) { return u64(key_of(value)) << 32 | ~i; };
    ROLLED for (int group = 0; group < GROUPS; group++) {
        const auto get = [&](u32 i) { return get_of_row(group * WIDTH + i); };
        u64 own = 0;
        visit_vectors<WIDTH, THREADS, 1>(
            get, [&](u32 i, const auto& one) { own = Largest()(own, key_at(i, one.at[0])); });
        ROLLED for (int rank = 0; rank < K; rank++) {
            const u64 taken = reduce_block(own, Largest());
            const u32 winner = ~u32(taken) % THREADS;
            if (threadIdx.x == 0) ids.put(rank * GROUPS + group, group * WIDTH + ~u32(taken));
            u64 next = 0;
            for (u32 i = winner + threadIdx.x * THREADS; i < WIDTH; i += THREADS * THREADS)
                if (const u64 key = key_at(i, get(i)); key < taken) next = Largest()(next, key);
            __syncthreads();
            next = reduce_block(next, Largest());
            if (threadIdx.x == winner) own = next;
            __syncthreads();
        }
    }
}

template <int PARTS, int SUMS, int DIM, bool TRANSPOSED, class Weights, class Get>
INLINE float mixed(Weights weights, Get get, u32 i) {
    const u32 sum = SUMS == 1 ? 0 : i / DIM, column = i - sum * DIM;
    float result = 0;
    UNROLL for (int part = 0; part < PARTS; part++)
        result += weights(TRANSPOSED ? part * SUMS + sum : sum * PARTS + part) * get(part * DIM + column);
    return result;
}

// One thread, in registers: the rounds depend on each other, and shuffles would take longer than the arithmetic.
template <int N, class Get> INLINE void sinkhorn(const Row<F32>& result, Get get, int rounds, float eps) {
    if (threadIdx.x == 0) {
        float x[N * N];
        const auto normalise = [&](int across, int along, float more) {
            UNROLL for (int line = 0; line < N; line++) {
                float sum = more;
                UNROLL for (int i = 0; i < N; i++) sum += x[line * across + i * along];
                const float factor = __fdividef(1, sum);
                UNROLL for (int i = 0; i < N; i++) x[line * across + i * along] *= factor;
            }
        };
        UNROLL for (int line = 0; line < N; line++) {
            float largest = minus_infinity();
            UNROLL for (int i = line * N; i < line * N + N; i++) largest = fmaxf(largest, x[i] = get(i));
            UNROLL for (int i = line * N; i < line * N + N; i++) x[i] = __expf(x[i] - largest);
        }
        normalise(N, 1, 0);
        UNROLL for (int i = 0; i < N * N; i++) x[i] += eps;
        normalise(1, N, eps);
        ROLLED for (int round = 1; round < rounds; round++) normalise(N, 1, eps), normalise(1, N, eps);
        UNROLL for (int i = 0; i < N * N; i++) result.put(i, x[i]);
    }
    __syncthreads();
}

INLINE void run_row_ops(const Args& args, i64 row);

KERNEL(VECTOR > 1 ? 1024 / THREADS : 2) {
    let_next_kernel_start();
    run_row_ops(args, blockIdx.x);
}
