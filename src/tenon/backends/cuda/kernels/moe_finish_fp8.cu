// Scales cuBLASLt's sums of bare FP8 codes, applies the formula, and puts the results in their slots.
// Block (x, y) has pair x of group y.
#include "moe.cuh"

struct Args {
    void* output;
    const u16* sums;  // in f16, and divided by SUM_SCALE
    const float *row_scales, *token_scales;
    const Group* groups;
    const int* order;
    BiasTables bias_tables;
};

static_assert(WIDTH % 16 == 0);

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    const Group group = args.groups[blockIdx.y];
    if (blockIdx.x >= group.count) return;
    const i64 pair = args.order[group.first + blockIdx.x], row = blockIdx.y * gridDim.x + blockIdx.x;
    const float token_scale = args.token_scales[row] * SUM_SCALE;
    _Pragma("unroll 2") for (int column = 8 * threadIdx.x; column < WIDTH; column += 8 * THREADS) {
        Vector<float, 8> sums[PARTS] = {}, scales[PARTS] = {}, results;
        UNROLL for (int part = 0; part < PARTS && group.expert != ABSENT; part++) {
            sums[part] = load_values<8>(F16, args.sums, (row * PARTS + part) * WIDTH + column);
            scales[part] = load_values<8>(F32, args.row_scales, (blockIdx.y * PARTS + part) * WIDTH + column);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            const auto scaled = [&](int part) { return sums[part].at[i] * scales[part].at[i] * token_scale; };
            results.at[i] = expert_output(scaled, load_biases(args.bias_tables, group.expert, column + i));
        }
        store_values(Type(OUTPUT), args.output, pair / TOP_K * STRIDE + pair % TOP_K * WIDTH + column, results);
    }
}
