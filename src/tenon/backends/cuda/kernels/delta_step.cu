// The gated delta rule, a token at a time. Block (x, y) has head x of the chunk that run y leads; a warp has a strip.
//
// Before the inputs are ready, the matrix is fetched into registers, and the tokens in its log are replayed. The drafts
// go to the log (see `RecurrentState`). For a chunk that delta_scan.cu will take, that replay is all.
// Each result goes through `formula`, such as a gate, and before that through its head's norm if RESULTS_NORMED.
#include "delta.cuh"
#include "operands.cuh"

struct Args {
    void* output;
    const Run* runs;
    StateParts state;
    Inputs inputs;
    const float* norm;  // if RESULTS_NORMED
    Operands operands;
};

struct alignas(16) TokenUpdate {
    float heads[2][PADDED_KEYS], values[16 * STRIPS], decays[DECAYS == 1 ? 1 : PADDED_KEYS], beta;
    OperandValues<1> operands[OPERANDS ? VALUE_DIM : 1];
    float results[RESULTS_NORMED ? VALUE_DIM : 1];
};

struct Log {
    int applied;  // by the matrix
    struct {
        float key[KEY_DIM], values[VALUE_DIM], decays[DECAYS], beta;
    } ring[larger(DRAFTS, 1)];
};

constexpr int BATCH = 8, PIECES = 4, ALL_PIECES = -1;
static_assert(WARPS == STRIPS);

// By one warp, which reads an update's QUERY, its KEY, its VALUE and operands, its DECAY and beta, or ALL_PIECES.
INLINE void read_update(TokenUpdate& update, int piece, const Args& args, i64 row, int head) {
    const Inputs& from = args.inputs;
    const auto reads = [&](int which) { return piece == which || piece == ALL_PIECES; };
    Head<QUERY> query;
    Head<KEY> key;
    if (reads(QUERY)) query.load(from, row, key_head_of(head));
    if (reads(KEY)) key.load(from, row, key_head_of(head));
    if (reads(VALUE)) {
        OperandValues<1> operands[ceil_div(STRIPS, 2)];
        UNROLL for (int first = 0; OPERANDS && first < VALUE_DIM; first += 32) {
            const int column = head * VALUE_DIM + smaller(first + lane_index(), VALUE_DIM - 1);
            operands[first / 32] = load_operands<1>(args.operands, row, column);
        }
        UNROLL for (int first = 0; first < 16 * STRIPS; first += 32) {
            const int i = first + lane_index();
            if (i < 16 * STRIPS) update.values[i] = i < VALUE_DIM ? from.load(VALUE, row, head * VALUE_DIM + i) : 0;
            if (OPERANDS && i < VALUE_DIM) update.operands[i] = operands[first / 32];
        }
    }
    if (reads(DECAY)) {
        const float beta = from.gate<BETA>(row, head);
        UNROLL for (int first = 0; first < DECAYS; first += 32) {
            const float decay = from.gate<DECAY>(row, head * DECAYS + smaller(first + lane_index(), DECAYS - 1));
            if (DECAYS > 1 || lane_index() == 0) update.decays[first + lane_index()] = decay;
        }
        if (lane_index() == 0) update.beta = beta;
    }
    if (reads(QUERY)) query.finish([&](int i, float value) { update.heads[QUERY][i] = value; });
    if (reads(KEY)) key.finish([&](int i, float value) { update.heads[KEY][i] = value; });
}

// Asks for the small weights, which would otherwise come from DRAM after the wait.
INLINE void warm_weights(const Inputs& from, int head) {
    UNROLL for (int which = 0; which < 2; which++) {
        if (NORMED[which] && threadIdx.x * 8 < KEY_DIM) prefetch(from.norms[which] + threadIdx.x * 8);
        const int width = which ? 1 : DECAYS;
        UNROLL for (int i = 0; i < VECTORS[which]; i++)
            if (threadIdx.x * 8 < width) prefetch(from.vectors[which][i] + head * width + threadIdx.x * 8);
    }
}

INLINE void read_logged_update(TokenUpdate& update, const Log& log, u32 position) {
    const auto& from = log.ring[position % larger(DRAFTS, 1)];
    UNROLL for (int i = lane_index(); i < PADDED_KEYS; i += 32) update.heads[KEY][i] = i < KEY_DIM ? from.key[i] : 0;
    UNROLL for (int i = lane_index(); i < 16 * STRIPS; i += 32) update.values[i] = i < VALUE_DIM ? from.values[i] : 0;
    for (int i = lane_index(); i < sizeof update.decays / 4; i += 32)
        update.decays[i] = i < DECAYS ? from.decays[i] : 0;
    if (lane_index() == 0) update.beta = from.beta;
}

// By the whole block.
INLINE void log_update(const TokenUpdate& update, Log& log, u32 position) {
    auto& to = log.ring[position % larger(DRAFTS, 1)];
    for (int i = threadIdx.x; i < KEY_DIM; i += THREADS) to.key[i] = update.heads[KEY][i];
    for (int i = threadIdx.x; i < VALUE_DIM; i += THREADS) to.values[i] = update.values[i];
    for (int i = threadIdx.x; i < DECAYS; i += THREADS) to.decays[i] = update.decays[i];
    if (threadIdx.x == 0) to.beta = update.beta;
}

INLINE Vector<float, 2> own_pair(const float* head, int tile) {
    return load_as<Vector<float, 2>>(head + tile * 8 + lane_index() % 4 * 2);
}

// A query or a key times the matrix, for this lane's two value dimensions.
INLINE Vector<float, 2> look_up(const Strip& strip, const float* head) {
    float sums[4] = {};
    UNROLL for (int tile = 0; tile < Strip::TILES; tile++) {
        const auto pair = own_pair(head, tile);
        UNROLL for (int e = 0; e < 4; e++) sums[e] += strip.at[tile][e] * pair.at[e % 2];
    }
    return {reduce_lanes<4>(sums[0] + sums[1], Sum()), reduce_lanes<4>(sums[2] + sums[3], Sum())};
}

INLINE void apply_update(Strip& strip, const TokenUpdate& update) {
    UNROLL for (int tile = 0; DECAYS > 1 && tile < Strip::TILES; tile++) {
        const auto pair = own_pair(update.decays, tile);
        UNROLL for (int e = 0; e < 4; e++) strip.at[tile][e] *= pair.at[e % 2];
    }
    const float decay = DECAYS == 1 ? update.decays[0] : 1;
    Vector<float, 2> change = CORRECTS ? look_up(strip, update.heads[KEY]) : Vector<float, 2>{};
    UNROLL for (int half = 0; half < 2; half++)
        change.at[half] = update.beta * (update.values[Strip::value_of(warp_index(), half)] - decay * change.at[half]);
    UNROLL for (int tile = 0; tile < Strip::TILES; tile++) {
        const auto pair = own_pair(update.heads[KEY], tile);
        UNROLL for (int e = 0; e < 4; e++)
            strip.at[tile][e] = fmaf(pair.at[e % 2], change.at[e / 2], strip.at[tile][e] * decay);
    }
}

INLINE void store_result(const Args& args, const TokenUpdate& update, i64 row, int value, float result) {
    float in[1 + OPERANDS] = {result};
    UNROLL for (int i = 0; i < OPERANDS; i++) in[1 + i] = update.operands[value].of[i].at[0];
    store_value(Type(OUTPUT), args.output, row * STRIDE + blockIdx.x * VALUE_DIM + value, formula(in));
}

// By one warp.
INLINE void store_normed(const Args& args, const TokenUpdate& update, i64 row, const float* gains) {
    float squares = 0;
    UNROLL for (int first = 0; first < VALUE_DIM; first += 32)
        if (const int i = first + lane_index(); i < VALUE_DIM) squares += update.results[i] * update.results[i];
    const float factor = rsqrtf(reduce_lanes(squares, Sum()) * (1.0f / VALUE_DIM) + RESULTS_EPS);
    UNROLL for (int first = 0; first < VALUE_DIM; first += 32)
        if (const int i = first + lane_index(); i < VALUE_DIM)
            store_result(args, update, row, i, update.results[i] * factor * gains[i]);
}

KERNEL(KEY_DIM * VALUE_DIM <= 128 * 128 && KEY_DIM <= 128 ? 2 : 1) {
    let_next_kernel_start();
    __shared__ TokenUpdate updates[BATCH];
    __shared__ float gains[RESULTS_NORMED ? VALUE_DIM : 1];
    const Run run = args.runs[blockIdx.y];
    if (blockIdx.y == 0) warm_weights(args.inputs, blockIdx.x);
    if (blockIdx.y == 0 && threadIdx.x * 8 < VALUE_DIM)
        warm_operands(args.operands, blockIdx.x * VALUE_DIM + threadIdx.x * 8);
    if (!run.leads()) {
        if (blockIdx.y == 0) wait_for_inputs();
        return;
    }
    const int head = blockIdx.x, warp = warp_index();
    float* const matrix = args.state.at(run.table, head);  // which no earlier kernel of the step writes
    Log& log = *reinterpret_cast<Log*>(matrix + KEY_DIM * VALUE_DIM);
    Strip strip;
    if (run.start && run.stepwise) strip.load(matrix, warp);
    const int oldest = larger(run.start - DRAFTS, 0);  // that the log can hold
    const int applied = DRAFTS && run.start ? smaller(larger(log.applied, oldest), run.start) : run.start;
    const int stop = run.stepwise ? run.end : run.start, certain = run.stepwise ? run.certain : run.start;
    if (!run.stepwise && applied < stop) strip.load(matrix, warp);
    if (RESULTS_NORMED && threadIdx.x < VALUE_DIM) gains[threadIdx.x] = args.norm[threadIdx.x];

    ROLLED for (int first = applied, count; first < stop; first += count) {
        const bool is_logged = DRAFTS && first < run.start;
        count = smaller((is_logged ? run.start : stop) - first, BATCH);
        if (is_logged) {
            ROLLED for (int i = warp; i < count; i += WARPS) read_logged_update(updates[i], log, first + i);
        } else if (wait_for_inputs(); DRAFTS && count * PIECES > WARPS) {
            ROLLED for (int i = warp; i < count; i += WARPS)
                read_update(updates[i], ALL_PIECES, args, run.row_of(first + i), head);
        } else {
            ROLLED for (int item = warp; item < count * PIECES; item += WARPS)
                read_update(updates[item / PIECES], item % PIECES, args, run.row_of(first + item / PIECES), head);
        }
        __syncthreads();
        ROLLED for (int position = first; position < first + count; position++) {
            TokenUpdate& update = updates[position - first];
            apply_update(strip, update);
            if (position + 1 == certain) strip.store(matrix, warp);
            if (const int checkpoint = args.state.checkpoint_at(run, position + 1))
                strip.store_checkpoint(args.state.at(checkpoint, head), warp, position + 1);
            if (DRAFTS && position < run.start) continue;
            if (DRAFTS && position >= certain) log_update(update, log, position);
            const auto results = look_up(strip, update.heads[QUERY]);
            const int half = lane_index() % 4, value = Strip::value_of(warp, half);
            if (half < 2 && value < VALUE_DIM) {
                const float result = half ? results.at[1] : results.at[0];
                if (RESULTS_NORMED) update.results[value] = result;
                else store_result(args, update, run.row_of(position), value, result);
            }
        }
        __syncthreads();
        if (RESULTS_NORMED && !is_logged) {
            ROLLED for (int i = warp; i < count; i += WARPS)
                store_normed(args, updates[i], run.row_of(first + i), gains);
            if (first + count < stop) __syncthreads();
        }
    }
    if (stop == run.start) wait_for_inputs();
    if (DRAFTS) __syncthreads();  // all have read it, even if there was nothing to do
    if (DRAFTS && threadIdx.x == 0) log.applied = larger(run.certain, applied);
}
