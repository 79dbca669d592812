// A GEMV through one token's experts, at the speed of memory. Row y of the grid has token y.
//
// A block has some tiles of one slot. If WEIGHTED_SUM it has them of every slot, and its output is finish(the sum of
// the slots by their routing weights, operands). A strip is one tile of one matrix. The block's strips are laid end to
// end, and each warp streams an equal run of their units through a ring buffer of its own (stream-K), so no size of
// matrix leaves a warp idle. Sums are added in the order of the warps, then of the slots. But if INVARIANT, a run is
// whole strips, and the bits are those of moe_grouped_gemm.cu.
#include "moe.cuh"
#include "gemv.cuh"
#include "grid_layout.cuh"
#include "norm.cuh"
#include "operands.cuh"

struct Args {
    void* output;
    const u8* matrix;
    const void* input;
    const float* norm;  // if NORMED
    const float* ids;
    const float* routing_weights;  // if WEIGHTED_SUM
    BiasTables bias_tables;
    Operands operands;  // if WEIGHTED_SUM
};

INLINE float finish(const float* in);

constexpr int SLOTS = WEIGHTED_SUM ? TOP_K : 1, INPUTS = OWN_INPUTS ? SLOTS : 1;  // of a block
constexpr int INPUT_AT = WARPS * STAGES * UNIT_BYTES, SUMS_AT = INPUT_AT + INPUTS * 2 * PADDED_COLUMNS;
// Strips are numbered [tile, slot, part], and items [strip, unit]. A warp has a RUN of items.
constexpr int MAX_STRIPS = MAX_TILES * SLOTS * PARTS;
constexpr int RUN = INVARIANT ? ceil_div(MAX_STRIPS, WARPS) * UNITS : ceil_div(MAX_STRIPS * UNITS, WARPS);
static_assert(SHARED_BYTES >= SUMS_AT + (MAX_STRIPS + WARPS) * 64 + (WEIGHTED_SUM ? 4 * THREADS : 0));
static_assert(MAX_TILES * SLOTS * 16 <= THREADS && SLOTS <= 32 && !(NORMED && OWN_INPUTS));

// A warp's sums for one strip. Each next pair that occurs has a later strip or a later warp, so none collide.
INLINE float* sums_at(int strip, int warp) {
    return reinterpret_cast<float*>(shared_memory() + SUMS_AT) + (strip + warp) * 16;
}

// A thread's share of a block's inputs, on its way to shared memory.
struct Inputs {
    static constexpr int OCTETS = PADDED_COLUMNS / 8, EACH = ceil_div(INPUTS * OCTETS, THREADS);
    RowInRegisters norm, row;  // if NORMED
    Octet octets[EACH];        // if not

    INLINE void load(const Args& args, i64 start) {
        if constexpr (NORMED) row = load_row(Type(INPUT), row_at(Type(INPUT), args.input, start));
        UNROLL for (int j = 0; j < EACH && !NORMED; j++) {
            const u32 at = smaller(j * THREADS + threadIdx.x, INPUTS * OCTETS - 1);
            octets[j] = input_octet(Type(INPUT), args.input, start + at / OCTETS * COLUMNS, at % OCTETS * 8);
        }
    }

    INLINE void stage() {
        u8* const staged = shared_memory() + INPUT_AT;
        if constexpr (NORMED) {
            normalise(row, norm);
            store_padded_row(Type(HALF), staged, row, PADDED_COLUMNS);
        }
        UNROLL for (int j = 0; j < EACH && !NORMED; j++)
            if (const int at = j * THREADS + threadIdx.x; at < INPUTS * OCTETS) store_as(staged + at * 16, octets[j]);
        __syncthreads();
    }
};

KERNEL(1) {
    let_next_kernel_start();
    const int lane = pinned(lane_index()) % 32, warp = uniform_warp_index();
    const i64 token = blockIdx.y;
    const u32 first_slot = WEIGHTED_SUM ? 0 : blockIdx.x % TOP_K;
    const u32 row_block = blockIdx.x / (TOP_K / SLOTS), row_blocks = gridDim.x / (TOP_K / SLOTS);
    const u32 first_tile = row_block * TILES / row_blocks, tiles = (row_block + 1) * TILES / row_blocks - first_tile;
    const u32 first = warp * RUN, end = smaller(first + RUN, tiles * SLOTS * PARTS * UNITS);
    u8* const ring = shared_memory() + warp * STAGES * UNIT_BYTES;
    Inputs inputs;
    if constexpr (NORMED) inputs.norm = load_row(F32, args.norm);
    stage_grid<SCALES_LAST && !INVARIANT>();
    wait_for_inputs();
    // Loads arrive in order, so the inputs are asked for before the weights, and staged before anything else is loaded.
    inputs.load(args, token * INPUT_STRIDE + (OWN_INPUTS ? first_slot * COLUMNS : 0));
    wait_for_routing();

    const int chosen = expert_with(args.ids[token * IDS_STRIDE + first_slot + lane % SLOTS]);
    const auto expert_of = [&](int slot) { return __shfl_sync(ALL_LANES, chosen, slot); };
    // The warp fetches its items in order, so it has to work out where they lie only at the start of a strip.
    const u8* from;
    u32 present_end, strip_end = first;
    const auto fetch = [&](u8* stage, u32 item) {
        if (item == strip_end) {
            const u32 strip = item / UNITS;
            const int expert = expert_of(strip / PARTS % SLOTS);
            const int tile = tile_of(strip % PARTS, expert, first_tile + strip / (PARTS * SLOTS));
            from = lane_source(args.matrix, tile, item % UNITS, lane);
            strip_end = (strip + 1) * UNITS, present_end = expert == ABSENT ? 0 : end;
        }
        if (item < present_end) fetch_from(stage, from, item + UNITS - strip_end, lane);
        commit_copies();
        from += UNIT_STEP;
    };
    // Unrolled, the assembler would move the loads of the inputs past these copies.
    ROLLED for (int ahead = 0; ahead < STAGES; ahead++) fetch(ring + ahead * UNIT_BYTES, first + ahead);
    inputs.stage();

    // A thread finishes one output, numbered [tile, slot, row]. What it needs for that arrives during the sums.
    const u32 own = threadIdx.x / 16, slot = own % SLOTS, column = (first_tile + own / SLOTS) * 16 + threadIdx.x % 16;
    const bool finishes = own / SLOTS < tiles && column < WIDTH;
    const int own_expert = expert_of(slot);
    const Biases biases = load_biases(args.bias_tables, own_expert, column);
    const float routing_weight = WEIGHTED_SUM ? args.routing_weights[token * ROUTING_STRIDE + slot] : 0;
    const auto operands = load_operands<1>(args.operands, token, smaller(column, WIDTH - 1));

    u8* stage = ring;
    ROLLED for (u32 item = first, strip = first / UNITS; item < end; strip++) {
        const u32 stop = smaller(end, (strip + 1) * UNITS), unit = item - strip * UNITS;
        const u8* input = shared_memory() + INPUT_AT + (strip / PARTS % INPUTS * UNITS + unit) * 2 * UNIT_COLUMNS;
        float sums[4] = {};
        ROLLED for (; item < stop; item++, input += 2 * UNIT_COLUMNS) {
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            gemv_unit<INVARIANT>(sums, stage, input, lane);
            __syncwarp();
            if (RUN > STAGES) fetch(stage, item + STAGES);
            else commit_copies();
            stage = stage == ring + (STAGES - 1) * UNIT_BYTES ? ring : stage + UNIT_BYTES;
        }
        if (!INVARIANT) gemv_finish(sums);
        if (lane % 4 == 0) sums_at(strip, warp)[lane / 4] = sums[0], sums_at(strip, warp)[lane / 4 + 8] = sums[2];
    }
    __syncthreads();

    const auto sum_of_part = [&](int part) {
        const u32 strip = own * PARTS + part, earliest = strip * UNITS / RUN, last = (strip * UNITS + UNITS - 1) / RUN;
        float sum = 0;
        UNROLL for (int i = 0; i <= ceil_div(UNITS - 1, RUN); i++)
            if (earliest + i <= last) sum += sums_at(strip, earliest + i)[threadIdx.x % 16];
        return own_expert == ABSENT ? 0 : sum;  // that of stale bytes
    };
    float result = finishes ? expert_output(sum_of_part, biases) : 0;
    if constexpr (WEIGHTED_SUM) {
        float* const weighted = sums_at(MAX_STRIPS, WARPS);
        weighted[threadIdx.x] = routing_weight * result;
        __syncthreads();
        if (!finishes || slot) return;
        float values[1 + OPERANDS] = {};
        UNROLL for (int other = 0; other < SLOTS; other++) values[0] += weighted[threadIdx.x + 16 * other];
        UNROLL for (int operand = 0; operand < OPERANDS; operand++) values[1 + operand] = operands.of[operand].at[0];
        result = finish(values);
    }
    if (finishes) store_value(Type(OUTPUT), args.output, token * STRIDE + first_slot * WIDTH + column, result);
}
