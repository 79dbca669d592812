// The inputs of an element-wise `formula`, which Python prints. A vector that all rows share has a stride of 0.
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
    UNROLL for (int i = 0; i < OPERANDS; i++)
        values.of[i] = load_values<N>(Type(OPERAND_TYPES[i]), operands.at[i], row * OPERAND_STRIDES[i] + column);
    return values;
}
