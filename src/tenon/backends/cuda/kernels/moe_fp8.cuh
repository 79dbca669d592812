// What the experts' FP8 GEMMs share. A work tile is one of moe_sort.cuh's groups, and a row block of its expert.
#pragma once
#include "fp8_gemm.cuh"
#include "moe.cuh"

struct Args {
    Fp8Rows output;
    const u8* matrix;
    Fp8Rows input;
    const Group* groups;
    const int* order;
    i64 most_groups;
    BiasTables bias_tables;
};

static_assert(WIDTH % (PACKED_OUTPUT ? 64 : 8) == 0);

// A token's slot, for `Fp8Epilogue`.
struct OutputSlot {
    static constexpr int OPERAND_COUNT = BIAS_TABLES;
    static constexpr bool PACKED = PACKED_OUTPUT;
    template <int N> struct BiasValues {
        Vector<float, N> of[larger(BIAS_TABLES, 1)];
    };

    const Args& args;
    int expert;
    bool exists;
    u32 index, first_column;

    template <int N> INLINE BiasValues<N> operands(int column) const {
        BiasValues<N> biases;
        const int at = smaller(expert, EXPERTS - 1) * WIDTH + column;
        UNROLL for (int i = 0; i < BIAS_TABLES; i++) biases.of[i] = load_values<N>(F32, args.bias_tables.at[i], at);
        return biases;
    }

    static INLINE void put(float* to, const Vector<float, 4>& values) { store_as(to, values); }
};

struct WorkTile {
    Group group;
    int row_block;

    // Past the end of the group, its last pair stands in.
    INLINE u32 pair(const Args& args, int token) const {
        return args.order[group.first + smaller(token, group.count - 1)];
    }

    INLINE u32 input_line(const Args& args, int token) const {
        const u32 own = pair(args, token);
        return (OWN_INPUTS ? own % TOP_K * UNITS * u32(args.input.rows) : 0) + own / TOP_K;
    }

    INLINE Panels panels(const Args& args) const {
        return {args.matrix + unit_offset(smaller(group.expert, EXPERTS - 1) * TILES, 0), EXPERTS * TILES, row_block};
    }

    // A lane's two pairs, which are best fetched before the main loop.
    INLINE Vector<u32, 2> own_pairs(const Args& args, int warp) const {
        return {pair(args, 16 * warp + lane_index() / 4), pair(args, 16 * warp + lane_index() / 4 + 8)};
    }

    INLINE void finish(const Args& args, const Fp8Sums& sums, int warp, const Vector<u32, 2>& pairs) const {
        finish_rows(sums, row_block, args.output, [&](int lower) {
            const bool exists = 16 * warp + lane_index() / 4 + 8 * lower < group.count;
            return OutputSlot{args, group.expert, exists, pairs.at[lower] / TOP_K, pairs.at[lower] % TOP_K * WIDTH};
        });
    }
};
