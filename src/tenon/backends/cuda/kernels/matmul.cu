// A matmul with its prologue and epilogue: output = formula(norm(input) times each of PARTS matrices, operands).
//
// A block owns some tiles of 16 weight rows, for TOKENS tokens. It is split-K within the block: the warps take the
// units of a row in turn, and their sums are added in warp order. So the order of every sum depends on WARPS alone, and
// not on the batch, unless one token takes the faster path of gemv.cuh (GEMV).
// Each warp streams its units through a ring buffer of its own in shared memory, which it fills before the input is
// ready. If BULK, the block has one ring, whose stages hold STAGE_STEPS units for each warp.
#include "bulk_ring.cuh"
#include "gemv.cuh"
#include "grid_layout.cuh"
#include "norm.cuh"
#include "operands.cuh"
#include "packed_bf16.cuh"

struct Args {
    void* output;
    const u8* matrix;  // PARTS matrices of PART_TILES tiles, one after the other
    const void* input;
    const float* norm;  // if NORMED
    i64 tokens;
    const UnitHeader* headers;  // if PACKED
    Operands operands;
};

constexpr bool BULK = PRODUCER_THREADS > 0;
constexpr bool SINGLE = TOKENS == 1;  // then the block keeps the input in shared memory, and can normalise it itself
constexpr bool USES_GEMV_UNIT = GEMV && !PACKED;  // for 16-bit weights, both paths have the same sums
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);
// A warp works on ROW_TILES tiles in one pass. A row block is finished together: ROW_BLOCK_TILES tiles of each part.
constexpr int ROW_BLOCK_TILES = larger(ROW_TILES / PARTS, 1), ROW_BLOCK_PASSES = ROW_BLOCK_TILES * PARTS / ROW_TILES;
constexpr int ROW_BLOCKS = ceil_div(PART_TILES, ROW_BLOCK_TILES), MAX_PASSES = MAX_ROW_BLOCKS * ROW_BLOCK_PASSES;
constexpr int FETCHED_BYTES = PACKED ? PACKED_UNIT_BYTES : UNIT_BYTES;
constexpr int STAGE_BYTES = ROW_TILES * FETCHED_BYTES, RING_BYTES = WARPS * STAGES * STAGE_STEPS * STAGE_BYTES;
constexpr int STAGE_UNITS = WARPS * STAGE_STEPS, PASS_STAGES = ceil_div(UNITS, STAGE_UNITS);
constexpr int TILE_SUMS = 16 * TOKENS, SUMS_BYTES = MAX_ROW_BLOCKS * ROW_BLOCK_TILES * PARTS * WARPS * TILE_SUMS * 4;
constexpr bool SUMS_REUSE_RING = !SINGLE && MAX_PASSES == 1;
constexpr int SUMS_AT = SUMS_REUSE_RING ? 0 : RING_BYTES, INPUT_AT = larger(RING_BYTES, SUMS_AT + SUMS_BYTES);
static_assert(SHARED_BYTES >= INPUT_AT + (SINGLE ? 2 * PADDED_COLUMNS : 0));
static_assert(SINGLE || (!NORMED && !GEMV && INPUT == HALF));
static_assert((!PACKED || (DENSE && HALF == BF16)) && (BULK ? PACKED : STAGE_STEPS == 1));

constexpr int EACH = SINGLE ? 1 : 4;  // neighbouring outputs that a thread finishes together
// So many chunks of the input wait in registers. If it is HELD, those are all that the warp needs.
constexpr int AHEAD = HELD ? ceil_div(UNITS, WARPS) * CHUNKS : smaller(CHUNKS, larger(8 / TOKEN_TILES, 1));
constexpr int UNROLLED_STAGES = HELD ? PASS_STAGES : 1;

// Where a warp leaves its sums for one tile, [token, row]. The exclusive-or spreads a warp's stores over the banks.
INLINE float* sums_at(int tile, int warp, int token, int row) {
    float* sums = reinterpret_cast<float*>(shared_memory() + SUMS_AT);
    return sums + (tile * WARPS + warp) * TILE_SUMS + ((token * 16 + row) ^ token / 2 % 4 * 8);
}

INLINE void stage_input(const Args& args, const RowInRegisters& norm) {
    u16* staged = reinterpret_cast<u16*>(shared_memory() + INPUT_AT);
    RowInRegisters values = load_row(Type(INPUT), args.input);
    if constexpr (NORMED) normalise(values, norm);
    store_padded_row(Type(HALF), staged, values, PADDED_COLUMNS);
    __syncthreads();
}

// A lane's values of 8 tokens in one chunk, from global memory.
INLINE Octet load_input(const Args& args, int token_tile, int unit, int chunk) {
    const int token = smaller(blockIdx.y * TOKENS + token_tile * 8 + lane_index() / 4, args.tokens - 1);
    const int column = unit * UNIT_COLUMNS + chunk * 32 + lane_index() % 4 * 8;
    if (COLUMNS % (WARPS * UNIT_COLUMNS) && column >= COLUMNS) return {};
    const Octet octet = load_as<Octet>(static_cast<const u16*>(args.input) + (token * INPUT_STRIDE + column));
    return COLUMNS % 8 ? keep_first(octet, COLUMNS - column) : octet;
}

using Bulk = BulkRing<STAGES, ROW_TILES, STAGE_UNITS, IN_FLIGHT>;

// Of one of a pass's tiles, in the warp's own `stage`, or in this `unit` of the block's.
INLINE Fragment fragment_of(const u8* stage, const Bulk& bulk, int tile, int unit, int chunk, int lane) {
    const u8* const own = stage + tile * FETCHED_BYTES;
    if constexpr (!PACKED) return fetched_fragment(own, chunk, lane);
    const auto octets = BULK ? bulk.octets(tile, unit, chunk, lane) : fetched_packed(own, chunk, lane);
    return {octets.at[0], octets.at[1]};
}

KERNEL(BLOCKS_AT_ONCE) {
    let_next_kernel_start();
    const int lane = pinned(lane_index()) % 32, warp = uniform_warp_index();
    // The last blocks start last, where the kernel before was slowest, so they are the ones with less to do.
    const int least = ROW_BLOCKS / gridDim.x, with_more = ROW_BLOCKS - least * gridDim.x;
    const int first_row_block = blockIdx.x * least + smaller(blockIdx.x, with_more);
    const int row_blocks = least + (blockIdx.x < with_more);
    const int first_tile = first_row_block * ROW_BLOCK_TILES, passes = row_blocks * ROW_BLOCK_PASSES;
    u8* const ring = shared_memory() + warp * STAGES * STAGE_BYTES;
    Bulk bulk;

    // The block's tiles alternate between the parts.
    const auto tile_of = [&](u32 pass, u32 i) -> u32 {
        const u32 own = pass * ROW_TILES + i, in_part = first_tile + own / PARTS;
        return own % PARTS * PART_TILES + (PART_TILES % ROW_BLOCK_TILES ? smaller(in_part, PART_TILES - 1) : in_part);
    };
    if constexpr (BULK) {
        Bulk::prepare();
        if (warp >= WARPS) {
            ROLLED for (u32 item = 0; item < passes * PASS_STAGES; item++) {
                const u32 pass = item / PASS_STAGES, first = item % PASS_STAGES * STAGE_UNITS;
                const u32 count = UNITS % STAGE_UNITS ? smaller(STAGE_UNITS, UNITS - first) : STAGE_UNITS;
                const auto own_tile = [&](u32 i) { return tile_of(pass, i); };
                bulk.fill<UNITS>(args.matrix, args.headers, own_tile, first, count, warp - WARPS);
            }
            return;
        }
    }

    // A warp fetches its own stage of a pass, or of a later one if it has too few.
    const u8* const source = opaque_global(lane_source(args.matrix, 0, warp, lane));
    const auto fetch = [&](u8* stage, u32 pass, u32 index) {
        pass += index / PASS_STAGES, index %= PASS_STAGES;
        if (pass < passes && (UNITS % WARPS == 0 || index * WARPS + warp < UNITS))
            UNROLL for (int i = 0; i < ROW_TILES; i++) {
                const u32 tile = tile_of(pass, i);
                const u8* const from = source + u64(tile) * TILE_STEP + index * (WARPS * UNIT_STEP);
                const UnitHeader* const header = args.headers + (tile * UNITS + index * WARPS + warp);
                if constexpr (PACKED) fetch_packed<2 * PADDED_COLUMNS>(stage + i * FETCHED_BYTES, from, header, lane);
                else fetch_from(stage + i * FETCHED_BYTES, from, index * WARPS + warp, lane);
            }
        commit_copies();
    };
    const GridShare<GEMV && SCALES_LAST> grid;
    RowInRegisters norm;
    if constexpr (NORMED) norm = load_row(F32, args.norm);
    UNROLL for (int index = 0; index < STAGES && !BULK; index++) fetch(ring + index * STAGE_BYTES, 0, index);
    stage_grid(grid);
    wait_for_inputs();

    // The outputs, numbered [tile, token, row]. A thread's first operands are loaded now, to arrive during the sums.
    const int outputs = smaller(row_blocks * ROW_BLOCK_TILES, PART_TILES - first_tile) * TILE_SUMS;
    const auto token_of = [&](int output) { return int(blockIdx.y) * TOKENS + output / 16 % TOKENS; };
    const auto column_of = [&](int output) { return (first_tile + output / TILE_SUMS) * 16 + output % 16; };
    const auto operands_of = [&](int output) {
        const bool real = output < outputs && token_of(output) < args.tokens;
        return real ? load_operands<EACH>(args.operands, token_of(output), column_of(output)) : OperandValues<EACH>{};
    };
    auto next_operands = operands_of(threadIdx.x * EACH);

    Octet inputs[AHEAD][TOKEN_TILES];
    if constexpr (SINGLE) {
        stage_input(args, norm);
    } else {
        UNROLL for (int chunk = 0; chunk < AHEAD; chunk++)
            UNROLL for (int j = 0; j < TOKEN_TILES; j++)
                inputs[chunk][j] = load_input(args, j, chunk / CHUNKS * WARPS + warp, chunk % CHUNKS);
    }

    u8* stage = ring;
    ROLLED for (int pass = 0; pass < passes; pass++) {
        float sums[ROW_TILES][TOKEN_TILES][4] = {};
        _Pragma("unroll UNROLLED_STAGES") for (int index = 0; index < PASS_STAGES; index++) {
            if constexpr (BULK) bulk.wait();
            else wait_for_copies<STAGES - 1>(), __syncwarp();
            UNROLL for (int step = 0; step < STAGE_STEPS; step++) {
                const int in_stage = step * WARPS + warp, unit = index * STAGE_UNITS + in_stage;
                const int next_unit = unit + WARPS < UNITS ? unit + WARPS : warp;
                if (UNITS % STAGE_UNITS && unit >= UNITS) break;
                if (USES_GEMV_UNIT)
                    gemv_unit(sums[0][0], stage, shared_memory() + INPUT_AT + unit * 2 * UNIT_COLUMNS, lane);
                UNROLL for (int chunk = 0; chunk < CHUNKS && !USES_GEMV_UNIT; chunk++) {
                    Fragment weights[ROW_TILES];
                    UNROLL for (int i = 0; i < ROW_TILES; i++)
                        weights[i] = fragment_of(stage, bulk, i, in_stage, chunk, lane);
                    UNROLL for (int j = 0; j < TOKEN_TILES; j++) {
                        Octet& input = inputs[((HELD ? index * STAGE_STEPS + step : 0) * CHUNKS + chunk) % AHEAD][j];
                        if (SINGLE)
                            input = load_as<Octet>(shared_memory() + INPUT_AT + (unit * CHUNKS + chunk) * 64 +
                                                   lane % 4 * 16);
                        UNROLL for (int i = 0; i < ROW_TILES; i++)
                            multiply_octets<Type(HALF)>(sums[i][j], weights[i].upper, weights[i].lower, input);
                        if (!SINGLE && !HELD)
                            input = load_input(args, j, chunk + AHEAD < CHUNKS ? unit : next_unit,
                                               (chunk + AHEAD) % CHUNKS);
                    }
                }
            }
            __syncwarp();
            if constexpr (BULK) bulk.release();
            else if (MAX_PASSES * PASS_STAGES > STAGES) fetch(stage, pass, index + STAGES);
            else commit_copies();
            stage = stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES;
        }
        if (USES_GEMV_UNIT) gemv_finish(sums[0][0]);
        if (SUMS_REUSE_RING) __syncthreads();
        UNROLL for (int i = 0; i < ROW_TILES; i++)
            UNROLL for (int j = 0; j < TOKEN_TILES; j++)
                UNROLL for (int e = 0; e < 4; e++) {
                    const int token = j * 8 + lane % 4 * 2 + e % 2;
                    if (token < TOKENS)
                        *sums_at(pass * ROW_TILES + i, warp, token, lane / 4 + e / 2 * 8) = sums[i][j][e];
                }
    }
    __syncthreads();

    ROLLED for (int output = threadIdx.x * EACH; output < outputs; output += THREADS * EACH) {
        const auto operands = next_operands;
        next_operands = operands_of(output + THREADS * EACH);
        float values[EACH][PARTS + OPERANDS] = {};
        UNROLL for (int part = 0; part < PARTS; part++)
            UNROLL for (int other = 0; other < WARPS; other++) {
                const float* from =
                    sums_at(output / TILE_SUMS * PARTS + part, other, output / 16 % TOKENS, output % 16);
                const auto sums = load_as<Vector<float, EACH>>(from);
                UNROLL for (int i = 0; i < EACH; i++) values[i][part] += sums.at[i];
            }
        Vector<float, EACH> results;
        UNROLL for (int i = 0; i < EACH; i++) {
            UNROLL for (int operand = 0; operand < OPERANDS; operand++)
                values[i][PARTS + operand] = operands.of[operand].at[i];
            results.at[i] = formula(values[i]);
        }
        if (token_of(output) < args.tokens)
            store_values(Type(OUTPUT), args.output, i64(token_of(output)) * STRIDE + column_of(output), results);
    }
}
