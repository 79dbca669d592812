// What the dense FP8 matmuls share: their arguments, the order of their work tiles, and their rows of output.
#pragma once
#include "fp8_gemm.cuh"
#include "operands.cuh"

struct Args {
    Fp8Rows output;
    const u8* matrix;
    Fp8Rows input;
    i64 tokens;
    Operands operands;
};

constexpr int BAND = 2048 / TOKENS;  // token blocks

// A token, for `Fp8Epilogue`.
struct OutputRow {
    static constexpr int OPERAND_COUNT = OPERANDS, first_column = 0;
    static constexpr bool PACKED = false;
    const Args& args;
    u32 index;
    bool exists = index < args.tokens;

    template <int N> INLINE OperandValues<N> operands(int column) const {
        return load_operands<N>(args.operands, exists ? index : 0, column);
    }

    // If it ADDS, the output holds the residual already. That then never has to come to the multiprocessor.
    static INLINE void put(float* to, const Vector<float, 4>& values) {
        if constexpr (ADDS) add_in_memory(to, values.at);
        else store_as(to, values);
    }
};

struct WorkTile {
    u32 token_block, row_block;

    // Neighbouring numbers go through a band of token blocks, a row block at a time, so that both stay in the L2 cache.
    static INLINE WorkTile numbered(u32 number, u32 token_blocks) {
        const u32 first = number / (BAND * ROW_BLOCKS) * BAND, height = smaller(BAND, token_blocks - first);
        const u32 within = number - first * ROW_BLOCKS;
        return {first + within % height, within / height};
    }

    INLINE u32 first_token() const { return token_block * TOKENS; }
    INLINE Panels panels(const Args& args) const { return {args.matrix, PART_TILES, int(row_block)}; }

    INLINE void finish(const Args& args, const Fp8Sums& sums, int warp) const {
        const u32 upper = first_token() + 16 * warp + lane_index() / 4;
        finish_rows(sums, row_block, args.output, [&](u32 lower) { return OutputRow{args, upper + 8 * lower}; });
    }
};
