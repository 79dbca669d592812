// A GEMV through a bf16 matrix so small that the card's registers hold all of it before the input is ready.
//
// A block has ROWS rows of each part, and its warps take their spans of 128 columns in turn. A warp loads a span of two
// rows at once, and that is an `mma`'s operand as it lies: lane 4g + t has octet t of chunk g % 4 in row g / 4. Column
// 2c of the other operand has the even words of the input's chunk c, and column 2c + 1 the odd ones.
// A norm's factor is applied to the sums, so that the block meets only once.
#include "operands.cuh"

struct Args {
    void* output;
    const u16* matrix;  // PARTS matrices of WIDTH rows, one after the other
    const void* input;
    const float* norm;  // if NORMED
    Operands operands;
};

constexpr int STEP = 128 * WARPS, SPANS = ceil_div(COLUMNS, STEP);  // of a warp
constexpr int PAIRS = ROWS * PARTS / 2;  // rows are numbered [row, part]
constexpr int SQUARES = 2 * PAIRS;  // the row of sums that holds those of the input's squares
static_assert(COLUMNS % 8 == 0 && PARTS <= 2 && ROWS % 2 == 0 && ROWS * WARPS <= THREADS);
static_assert(SHARED_BYTES >= WARPS * (SQUARES + 1) * 16);

// A warp's sums for the four chunks of a row.
INLINE float* sums_at(int warp, int row) {
    return reinterpret_cast<float*>(shared_memory()) + (warp * (SQUARES + 1) + row) * 4;
}

// By WARPS neighbouring lanes.
INLINE float total_of(int row) {
    const auto sums = load_as<Vector<float, 4>>(sums_at(lane_index() % WARPS, row));
    return reduce_lanes<WARPS>((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]), Sum());
}

INLINE bool is_inside(int span, int column) { return (span + 1) * STEP <= COLUMNS || span * STEP + column < COLUMNS; }

KERNEL(1) {
    let_next_kernel_start();
    const int lane = lane_index(), warp = uniform_warp_index(), g = lane / 4, t = lane % 4;
    const int first_row = smaller(blockIdx.x * ROWS, WIDTH - ROWS);  // the last block may repeat some rows
    const auto own_pair = [&](Type type, const void* row, int span, int second) {
        const int column = warp * 128 + g / 2 * 32 + t * 8 + second * 4 + g % 2 * 2;
        return is_inside(span, column) ? load_values<2>(type, row, span * STEP + column) : Vector<float, 2>{};
    };

    Vector<float, 2> gains[SPANS][2], values[SPANS][2];
    UNROLL for (int i = 0; i < 2 * SPANS && NORMED; i++) gains[i / 2][i % 2] = own_pair(F32, args.norm, i / 2, i % 2);
    const int row = first_row + lane / 16 * (PARTS == 2 ? WIDTH : 1), column = warp * 128 + lane % 16 * 8;
    const u16* const source = opaque_global(args.matrix + row * MATRIX_STRIDE + column);
    Octet weights[PAIRS][SPANS] = {};
    UNROLL for (int pair = 0; pair < PAIRS; pair++)
        UNROLL for (int span = 0; span < SPANS; span++)
            if (is_inside(span, column))
                stream_words(weights[pair][span].at, source + pair * 2 / PARTS * MATRIX_STRIDE + span * STEP);
    const int own = smaller(threadIdx.x / WARPS, ROWS - 1);  // the row that this thread finishes
    wait_for_inputs();

    UNROLL for (int i = 0; i < 2 * SPANS; i++) values[i / 2][i % 2] = own_pair(Type(INPUT), args.input, i / 2, i % 2);
    const auto operands = load_operands<1>(args.operands, 0, first_row + own);
    float squares = 0, sums[PAIRS][4] = {};
    UNROLL for (int span = 0; span < SPANS; span++) {
        u32 input[2];
        UNROLL for (int i = 0; i < 2; i++) {
            auto& x = values[span][i].at;
            UNROLL for (int e = 0; e < 2 && NORMED; e++) squares += x[e] * x[e], x[e] *= gains[span][i].at[e];
            input[i] = bf16_pair(x[0], x[1]);
        }
        UNROLL for (int pair = 0; pair < PAIRS; pair++) {
            const auto& words = weights[pair][span].at;
            mma<true>(sums[pair], words[0], words[1], words[2], words[3], input[0], input[1]);
        }
    }
    if constexpr (NORMED) squares = reduce_lanes<8>(squares, Sum());
    if (NORMED && lane % 8 == 0) sums_at(warp, SQUARES)[lane / 8] = squares;
    if (t == g % 4)
        UNROLL for (int pair = 0; pair < PAIRS; pair++)
            sums_at(warp, 2 * pair + g / 4)[t] = sums[pair][0] + sums[pair][3];
    __syncthreads();

    const float factor = NORMED ? rsqrtf(total_of(SQUARES) * (1.0f / COLUMNS) + EPS) : 1;
    float terms[PARTS + OPERANDS];
    UNROLL for (int part = 0; part < PARTS; part++) terms[part] = factor * total_of(own * PARTS + part);
    UNROLL for (int i = 0; i < OPERANDS; i++) terms[PARTS + i] = operands.of[i].at[0];
    if (threadIdx.x == own * WARPS && first_row + own >= blockIdx.x * ROWS)
        store_value(Type(OUTPUT), args.output, first_row + own, formula(terms));
}
