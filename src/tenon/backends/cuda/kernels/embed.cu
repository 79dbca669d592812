// Looks up each row's token, or if IDS_STRIDE is set, an id that an op has made.
#include "packed_bf16.cuh"
#include "weight_layout.cuh"

struct Args {
    void* output;
    const u8* table;
    const void* ids;
    const int* sampled_tokens;
    const UnitHeader* headers;  // if PACKED
};

KERNEL(1) {
    let_next_kernel_start();
    wait_for_inputs();
    const int token = IDS_STRIDE ? to_index(load_value(F32, args.ids, i64(blockIdx.x) * IDS_STRIDE), ROWS)
                                 : token_at(static_cast<const int*>(args.ids), args.sampled_tokens, blockIdx.x);
    for (int column = threadIdx.x * 8; column < COLUMNS; column += THREADS * 8) {
        Vector<float, 8> values;
        if constexpr (PACKED) {
            const int unit = column / UNIT_COLUMNS, lane = token % 8 * 4 + column / 8 % 4;
            const u8* start = args.table + (i64(token / 16 * 16) * PADDED_COLUMNS + unit * UNIT_COLUMNS) * 2;
            const UnitHeader& header = args.headers[token / 16 * UNITS + unit];
            const auto both = load_packed(start, 2 * PADDED_COLUMNS, header, column / 32 % CHUNKS, lane);
            const Octet own = token % 16 < 8 ? both.at[0] : both.at[1];
            UNROLL for (int i = 0; i < 8; i++) values.at[i] = to_float(BF16, own.at[i / 2] >> i % 2 * 16);
        } else if constexpr (DENSE) {
            values = load_values<8>(Type(HALF), args.table, i64(token) * PADDED_COLUMNS + column);
        } else {
            const u8* unit = args.table + unit_offset(token / 16, column / UNIT_COLUMNS);
            const int lane = token % 8 * 4 + column / 8 % 4;
            const Fragment both = decode<F16>(unit, column / 32 % CHUNKS, lane, scales_gap(column / UNIT_COLUMNS));
            UNROLL for (int i = 0; i < 8; i++)
                values.at[i] =
                    f16_to_float((token % 16 < 8 ? both.upper.at[i / 2] : both.lower.at[i / 2]) >> i % 2 * 16);
        }
        store_values(Type(OUTPUT), args.output, i64(blockIdx.x) * STRIDE + column, values);
    }
}
