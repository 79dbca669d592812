// output = norm(input) times a small matrix, all in f32, for a matmul such as a router's, where rounding could flip a
// top-k. A block has ROWS rows of the matrix, which it holds in registers before the input is ready, and TOKENS tokens.
// The order of its sums depends on neither.
#include "norm.cuh"

struct Args {
    void* output;
    const void* matrix;  // WIDTH rows of MATRIX_STRIDE values of the type MATRIX, padded with zeros
    const void* input;
    const float* norm;  // if NORMED
    i64 tokens;
};

KERNEL(1) {
    let_next_kernel_start();
    __shared__ float of_warp[TOKENS][ROWS + NORMED][WARPS];  // the last is the sum of the input's squares
    const int first_row = blockIdx.x * ROWS, first_token = blockIdx.y * TOKENS;
    const int tokens = smaller(TOKENS, args.tokens - first_token);
    RowInRegisters weights[ROWS];
    UNROLL for (int row = 0; row < ROWS; row++) {
        const i64 start = i64(smaller(first_row + row, WIDTH - 1)) * MATRIX_STRIDE;
        weights[row] = load_row(Type(MATRIX), row_at(Type(MATRIX), args.matrix, start));
    }
    if constexpr (NORMED) {
        const RowInRegisters norm = load_row(F32, args.norm);
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int i = 0; i < 8 * ROW_VECTORS; i++)
                weights[row].of[i / 8].at[i % 8] *= norm.of[i / 8].at[i % 8];
    }
    wait_for_inputs();

    // A few tokens' loads are in flight together. The last token stands in for those past the end.
    _Pragma("unroll 4") for (int token = 0; token < TOKENS; token++) {
        const i64 start = i64(first_token + smaller(token, tokens - 1)) * INPUT_STRIDE;
        const RowInRegisters input = load_row(Type(INPUT), row_at(Type(INPUT), args.input, start));
        UNROLL for (int row = 0; row < ROWS + NORMED; row++) {
            float sum = 0;
            UNROLL for (int i = 0; i < 8 * ROW_VECTORS; i++) {
                const float x = vector_column(i / 8) + i % 8 < COLUMNS ? input.of[i / 8].at[i % 8] : 0;
                sum = fmaf(x, row < ROWS ? weights[row % ROWS].of[i / 8].at[i % 8] : x, sum);
            }
            sum = reduce_lanes(sum, Sum());
            if (lane_index() == 0) of_warp[token][row][warp_index()] = sum;
        }
    }
    __syncthreads();

    for (int output = threadIdx.x; output < tokens * ROWS; output += THREADS) {
        const int token = output / ROWS, row = output % ROWS;
        const auto total = [&](int row) {
            float sum = 0;
            UNROLL for (int warp = 0; warp < WARPS; warp++) sum += of_warp[token][row][warp];
            return sum;
        };
        const float factor = NORMED ? rsqrtf(fmaf(total(ROWS + NORMED - 1), 1.0f / COLUMNS, EPS)) : 1;
        const i64 index = i64(first_token + token) * STRIDE + first_row + row;
        if (first_row + row < WIDTH) store_value(Type(OUTPUT), args.output, index, total(row) * factor);
    }
}
