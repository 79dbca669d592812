// What the mixture-of-experts (MoE) matmul kernels share. Each token has TOP_K slots, and each slot has an expert's
// WIDTH outputs: formula(the input times each of PARTS matrices of that expert, its row of each of BIAS_TABLES tables
// of biases). With OWN_INPUTS a token has an input for each slot, side by side; otherwise one for all.
// An expert that is ABSENT has no matrices to read, and its matmuls give zero.
#pragma once
#include "moe_sort.cuh"
#include "weight_layout.cuh"

constexpr int TILES = ceil_div(WIDTH, 16);  // of one matrix of one expert

struct BiasTables {
    const float* at[larger(BIAS_TABLES, 1)];  // each [EXPERTS, WIDTH]
};

struct Biases {
    float of[larger(BIAS_TABLES, 1)];
};

INLINE int tile_of(int part, int expert, int tile) { return (part * EXPERTS + expert) * TILES + tile; }

INLINE Biases load_biases(const BiasTables& bias_tables, int expert, int column) {
    Biases biases;
    const int at = smaller(expert, EXPERTS - 1) * WIDTH + smaller(column, WIDTH - 1);
    UNROLL for (int i = 0; i < BIAS_TABLES; i++) biases.of[i] = bias_tables.at[i][at];
    return biases;
}

template <class Sum> INLINE float expert_output(Sum sum_of_part, const Biases& biases) {
    float values[PARTS + BIAS_TABLES];
    UNROLL for (int part = 0; part < PARTS; part++) values[part] = sum_of_part(part);
    UNROLL for (int i = 0; i < BIAS_TABLES; i++) values[PARTS + i] = biases.of[i];
    return formula(values);
}

// Eight values of an input that starts at index `start`, as 16 bits. They are zeros from COLUMNS on.
INLINE Octet input_octet(Type type, const void* input, i64 start, int column) {
    if (column >= COLUMNS) return {};
    if (COLUMNS % 8 == 0 && type == HALF) return load_as<Octet>(row_at(type, input, start + column));
    Vector<float, 8> values;
    if constexpr (COLUMNS % 8 == 0) {
        values = load_values<8>(type, input, start + column);
    } else {
        UNROLL for (int i = 0; i < 8; i++)
            values.at[i] = column + i < COLUMNS ? load_value(type, input, start + column + i) : 0;
    }
    Octet octet;
    UNROLL for (int i = 0; i < 4; i++) octet.at[i] = to_pair(Type(HALF), values.at[2 * i], values.at[2 * i + 1]);
    return octet;
}

// Calls action(group, row_block) for a persistent block's share of them. Neighbouring blocks have the same group, or
// the same expert, so they share their reads in the L2 cache. Each group's are rotated, as the last may be half empty.
template <int ROW_BLOCKS, class Action> INLINE void for_each_row_block(const Group* groups, u32 count, Action action) {
    const auto group_of = [&](u32 number) {
        return number / ROW_BLOCKS < count ? groups[number / ROW_BLOCKS] : Group{};
    };
    Group next = group_of(blockIdx.x);
    ROLLED for (u32 number = blockIdx.x, wave = 0;; number += gridDim.x, wave++) {
        const Group group = {uniform(next.expert), uniform(next.first), uniform(next.count)};
        if (group.count == 0) return;
        next = group_of(number + gridDim.x);
        const u32 rotation = gridDim.x % ROW_BLOCKS ? number / ROW_BLOCKS : wave;  // so that a block meets every one
        action(group, int((number + rotation) % ROW_BLOCKS));
        __syncwarp();  // which lets the compiler keep a ring's position in uniform registers
    }
}
