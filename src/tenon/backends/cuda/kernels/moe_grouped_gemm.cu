// A grouped GEMM through the experts of many tokens. Block (x, y) has row block x, for group y of moe_sort.cuh's pairs.
//
// The group's inputs pass through shared memory, a unit's columns at a time. Each warp has ROW_TILES tiles of weights,
// dequantises each weight once, in registers, and uses it on every token. It sums each row from end to end by itself,
// so a token's result does not depend on the others.
#include "moe.cuh"
#include "grid_layout.cuh"

struct Args {
    void* output;
    const u8* matrix;
    const void* input;  // of type HALF
    const Group* groups;
    const int* order;
    BiasTables bias_tables;
};

constexpr int WARP_TILES = ROW_TILES / PARTS;  // of each part
constexpr int OCTETS = UNIT_COLUMNS / 8, COPIES = ceil_div(TOKENS * OCTETS, THREADS);
constexpr int INPUT_BYTES = TOKENS * OCTETS * 16, STAGE_BYTES = INPUT_BYTES + WARPS * ROW_TILES * UNIT_BYTES;
constexpr int UNROLLED_CHUNKS = CODEBOOK == E4M3 && TOKENS == 128 ? 2 : CHUNKS;  // more would spill on a B200
static_assert(SHARED_BYTES >= STAGES * STAGE_BYTES && STAGES >= 2 && ROW_TILES % PARTS == 0 && TOKENS % 16 == 0);

// Odd tokens have their chunks swapped, so that a fragment spreads over all banks.
INLINE int input_offset(int token, int octet) { return (token * OCTETS + (octet ^ token % 2 * 4)) * 16; }

// For TOKEN_TILES * 8 tokens. Those past the group's count have stale inputs, and their sums are dropped.
template <int TOKEN_TILES> INLINE void multiply(const Args& args, const Group& group, const int* pairs) {
    const int lane = lane_index(), first_tile = (blockIdx.x * WARPS + warp_index()) * WARP_TILES;
    const int weights_at = INPUT_BYTES + warp_index() * ROW_TILES * UNIT_BYTES;
    const bool has_tiles = first_tile < TILES;
    const u32 units = group.expert == ABSENT ? 0 : UNITS;

    const auto fetch_weights = [&](u32 unit) {
        u8* const to = shared_memory() + unit % STAGES * STAGE_BYTES + weights_at;
        if (unit >= units || !has_tiles) return;
        UNROLL for (int i = 0; i < ROW_TILES; i++) {
            const int tile = tile_of(i % PARTS, group.expert, smaller(first_tile + i / PARTS, TILES - 1));
            fetch_unit<READ_ONCE>(to + i * UNIT_BYTES, args.matrix, tile, unit, lane);
        }
    };
    fetch_weights(0);
    __syncthreads();  // for `pairs`

    int starts[COPIES];  // of the inputs that this thread copies from
    UNROLL for (int j = 0; j < COPIES; j++) {
        const int token = (j * THREADS + threadIdx.x) / OCTETS;
        const u32 pair = pairs[smaller(token, group.count - 1)];
        const int start = pair / TOP_K * INPUT_STRIDE + (OWN_INPUTS ? pair % TOP_K * COLUMNS : 0);
        starts[j] = token < group.count ? start : -1;
    }
    const auto fetch_inputs = [&](u32 unit) {
        const int octet = threadIdx.x % OCTETS, column = unit * UNIT_COLUMNS + octet * 8;
        UNROLL for (int j = 0; j < COPIES; j++) {
            if (unit >= units || starts[j] < 0) continue;
            u8* const to = shared_memory() + unit % STAGES * STAGE_BYTES +
                           input_offset((j * THREADS + threadIdx.x) / OCTETS, octet);
            if (COLUMNS % 8 == 0 && (COLUMNS % UNIT_COLUMNS == 0 || column < COLUMNS))
                copy_async(to, static_cast<const u16*>(args.input) + starts[j] + column);
            else
                store_as(to, input_octet(Type(HALF), args.input, starts[j], column));
        }
        commit_copies();
    };
    fetch_inputs(0);
    for (int unit = 1; unit < STAGES - 1; unit++) fetch_weights(unit), fetch_inputs(unit);

    float sums[ROW_TILES][TOKEN_TILES][4] = {};
    ROLLED for (u32 unit = 0; unit < units; unit++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // this unit has arrived, and everyone is done with the one whose stage is filled next
        fetch_weights(unit + STAGES - 1), fetch_inputs(unit + STAGES - 1);
        if (!has_tiles) continue;
        const u8* const stage = shared_memory() + unit % STAGES * STAGE_BYTES;
        _Pragma("unroll UNROLLED_CHUNKS") for (int chunk = 0; chunk < CHUNKS; chunk++) {
            Fragment weights[ROW_TILES];
            UNROLL for (int i = 0; i < ROW_TILES; i++)
                weights[i] = fetched_fragment(stage + weights_at + i * UNIT_BYTES, chunk, lane);
            UNROLL for (int j = 0; j < TOKEN_TILES; j++) {
                const u8* const tokens = stage + j * 8 * OCTETS * 16;
                const Octet input = load_as<Octet>(tokens + input_offset(lane / 4, chunk * 4 + lane % 4));
                UNROLL for (int i = 0; i < ROW_TILES; i++)
                    multiply_octets<Type(HALF)>(sums[i][j], weights[i].upper, weights[i].lower, input);
            }
        }
    }

    const auto column_of = [&](int i, int lower) { return (first_tile + i) * 16 + lower * 8 + lane / 4; };
    Biases biases[WARP_TILES][2];
    UNROLL for (int i = 0; i < 2 * WARP_TILES; i++)
        biases[i / 2][i % 2] = load_biases(args.bias_tables, group.expert, column_of(i / 2, i % 2));
    UNROLL for (int j = 0; j < 2 * TOKEN_TILES; j++) {
        const int token = j / 2 * 8 + lane % 4 * 2 + j % 2;
        if (token >= group.count) continue;
        const u32 pair = pairs[token];
        const i64 start = i64(pair / TOP_K) * STRIDE + pair % TOP_K * WIDTH;
        UNROLL for (int i = 0; i < 2 * WARP_TILES; i++) {
            const auto sum_of_part = [&](int part) { return sums[i / 2 * PARTS + part][j / 2][i % 2 * 2 + j % 2]; };
            const float result = expert_output(sum_of_part, biases[i / 2][i % 2]);
            const int column = column_of(i / 2, i % 2);
            if (column < WIDTH) store_value(Type(OUTPUT), args.output, start + column, result);
        }
    }
}

KERNEL(BLOCKS_AT_ONCE) {
    let_next_kernel_start();
    __shared__ int pairs[TOKENS];
    wait_for_inputs();
    const Group group = args.groups[blockIdx.y];
    if (group.count == 0) return;
    stage_grid();
    for (int token = threadIdx.x; token < group.count; token += THREADS) pairs[token] = args.order[group.first + token];
    // An expert's last group is seldom full.
    if (group.count > TOKENS / 2) multiply<TOKENS / 8>(args, group, pairs);
    else multiply<TOKENS / 16>(args, group, pairs);
}
