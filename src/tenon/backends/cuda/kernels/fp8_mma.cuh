// The main loop of the FP8 GEMMs on cards without WGMMA. Each of a block's warps has 16 tokens, and all of them copy.
#pragma once
#include "fp8_gemm.cuh"

static_assert(TOKENS == 16 * WARPS && SHARED_BYTES >= sizeof(Stages));

INLINE void fetch_weights(Stages& shared, int stage, const Panels& panels, int unit) {
    UNROLL for (int first = 0; first < STAGE_TILES; first += THREADS / 128) {
        const int own = first + threadIdx.x / 128, piece = threadIdx.x % 128;
        const u8* const from = panels.tile(own) + unit * UNIT_STEP + piece * 16;
        copy_async(shared.weights[stage] + own * TILE_CODES + piece * 16, from);
        if (has_weight_scales(unit) && own % SCALED_TILES == 0 && piece < 4)
            copy_async(shared.weight_scales[stage][own] + piece * 4, from + scales_gap(unit) + ENTRIES_AT);
    }
}

INLINE void multiply_stage(Fp8Sums& sums, const Panels& panels, const Stages& shared, int stage) {
    const int lane = lane_index();
    u32 inputs[4][4];
    load_inputs(inputs, shared, stage, uniform_warp_index());
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        const auto factors = sums.factors(shared, stage, uniform_warp_index(), panel);
        UNROLL for (int tile = 0; tile < PANEL_TILES; tile++) {
            // The branch also keeps the assembler from starting so many tiles at once that it runs out of registers.
            if (tile % 4 == 0 && panels.in_part(panel * PANEL_TILES + tile) >= PART_TILES) break;
            const int row = panel * PANEL_ROWS + 16 * tile + lane / 16 * 8 + lane % 8;
            float products[2][4] = {};
            UNROLL for (int step = 0; step < 4; step++) {
                u32 weights[4];
                const int piece = (2 * step + lane / 8 % 2) ^ lane % 8;
                load_matrices<false>(weights, shared.weights[stage] + row * LINE_BYTES + piece * 16);
                UNROLL for (int i = 0; i < 2; i++)
                    mma_e4m3(products[i], inputs[step], weights[2 * i], weights[2 * i + 1]);
            }
            sums.add(shared, stage, panel, tile, products, factors);
        }
    }
}

// By the whole block, for the first `count` tokens that `line_of` names.
template <class LineOf>
INLINE void multiply(Fp8Sums& sums, const Panels& panels, const Fp8Rows& input, int count, LineOf line_of) {
    Stages& shared = *reinterpret_cast<Stages*>(shared_memory());
    const InputGather<THREADS> gather(line_of);
    const auto fetch = [&](int unit) {
        if (unit < UNITS) {
            fetch_weights(shared, unit % STAGES, panels, unit);
            gather.fetch(shared, unit % STAGES, input, unit, count);
        }
        commit_copies();
    };
    ROLLED for (int unit = 0; unit < STAGES - 1; unit++) fetch(unit);
    ROLLED for (int unit = 0; unit < UNITS; unit++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(unit + STAGES - 1);
        if (16 * uniform_warp_index() < count) multiply_stage(sums, panels, shared, unit % STAGES);
    }
    if constexpr (SCALING == BY_ROW) sums.scale_rows(shared, (UNITS - 1) % STAGES);
}
