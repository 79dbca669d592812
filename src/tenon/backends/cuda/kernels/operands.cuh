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
        if constexpr (ANY_REPEATS) {
            if (OPERAND_REPEATS[i] > 1) {
                UNROLL for (int j = 0; j < N; j++) {
                    const i64 index = row * OPERAND_STRIDES[i] + u32(column + j) / OPERAND_REPEATS[i];
                    values.of[i].at[j] = load_value(Type(OPERAND_TYPES[i]), operands.at[i], index);
                }
                continue;
            }
        }
        values.of[i] = load_values<N>(Type(OPERAND_TYPES[i]), operands.at[i], row * OPERAND_STRIDES[i] + column);
    }
    return values;
}

// Asks for those of a column's operands that are weights, which would otherwise come from DRAM after the wait.
INLINE void warm_operands(const Operands& operands, u32 column) {
    UNROLL for (int i = 0; i < OPERANDS; i++)
        if (!OPERAND_STRIDES[i]) prefetch(static_cast<const float*>(operands.at[i]) + column / OPERAND_REPEATS[i]);
}
