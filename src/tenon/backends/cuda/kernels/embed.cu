// Looks up each row's token. A negative token ~i stands for output i of the step before, which the host has not seen.
#include "layout.cuh"

struct Args {
    void* output;
    const u8* table;
    const int* tokens;
    const int* chosen;
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    int token = args.tokens[blockIdx.x];
    if (token < 0) token = larger(args.chosen[~token], 0);  // a failed choice is -1, and its request is about to end
    for (int column = threadIdx.x * 8; column < COLUMNS; column += THREADS * 8) {
        Vector<float, 8> values;
        if constexpr (DENSE) {
            values = load_values<8>(Type(HALF), args.table, i64(token) * PADDED_COLUMNS + column);
        } else {
            const u8* unit = args.table + unit_offset(token / 16, column / UNIT_COLUMNS);
            const Fragment both = decode<F16>(unit, column / 32 % CHUNKS, token % 8 * 4 + column / 8 % 4);
            UNROLL for (int i = 0; i < 8; i++)
                values.at[i] =
                    f16_to_float((token % 16 < 8 ? both.upper.at[i / 2] : both.lower.at[i / 2]) >> i % 2 * 16);
        }
        store_values(Type(OUTPUT), args.output, i64(blockIdx.x) * STRIDE + column, values);
    }
}
