// The inputs of an element-wise `formula`, which Python prints. A vector that all rows share has a stride of 0.
// A narrower operand has each of its values repeated.
#pragma once
#include "common.cuh"

struct Operands {
    const void* at[larger(OPERANDS, 1)];
};

template <int N> struct OperandValues {
    Vector<float, N> of[larger(OPERANDS, 1)];
};

template <int N> INLINE OperandValues<N> load_operands(const Operands& operands, i64 row, int column) {
    OperandValues<N> values;
    UNROLL for (int i = 0; i < OPERANDS; i++) {
        const Type type = Type(OPERAND_TYPES[i]);
        const i64 start = row * OPERAND_STRIDES[i];
        if (OPERAND_REPEATS[i] == 1) {
            values.of[i] = load_values<N>(type, operands.at[i], start + column);
        } else {
            UNROLL for (int j = 0; j < N; j++)
                values.of[i].at[j] = load_value(type, operands.at[i], start + u32(column + j) / OPERAND_REPEATS[i]);
        }
    }
    return values;
}
