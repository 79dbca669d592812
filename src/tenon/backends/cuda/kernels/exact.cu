// output = norm(input) times a small matrix, all in f32, for products that make choices.
// Block (x, y) has row x of the matrix, which it holds in registers before the input is ready, and token y.
#include "norm.cuh"

struct Args {
    void* output;
    const float* matrix;  // rows of MATRIX_STRIDE values, padded with zeros
    const void* input;
    const float* norm;  // if NORMED
};

KERNEL(1) {
    let_next_kernel_start();
    const i64 token = blockIdx.y;
    RowShare weights = load_row(F32, args.matrix + i64(blockIdx.x) * MATRIX_STRIDE);
    if constexpr (NORMED) {
        const RowShare norm = load_row(F32, args.norm);
        UNROLL for (int share = 0; share < ROW_SHARES; share++)
            UNROLL for (int i = 0; i < 8; i++) weights.of[share].at[i] *= norm.of[share].at[i];
    }
    wait_for_inputs();

    const RowShare input = load_row(Type(INPUT), row_at(Type(INPUT), args.input, token * INPUT_STRIDE));
    float sum = 0, squares = 0;
    UNROLL for (int share = 0; share < ROW_SHARES; share++)
        UNROLL for (int i = 0; i < 8; i++) {
            const float x = share_column(share) + i < COLUMNS ? input.of[share].at[i] : 0;
            sum += x * weights.of[share].at[i], squares += x * x;
        }
    sum = reduce_block(sum, Sum());
    if constexpr (NORMED) {
        __syncthreads();
        sum *= rsqrtf(reduce_block(squares, Sum()) * (1.0f / COLUMNS) + EPS);
    }
    if (threadIdx.x == 0) store_value(Type(OUTPUT), args.output, token * STRIDE + blockIdx.x, sum);
}
