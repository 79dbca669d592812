// The main loop of the FP8 GEMMs on Hopper. A producer warpgroup keeps a ring of fp8_gemm.cuh's stages filled, and two
// consumer warpgroups have 64 tokens each. While one scales its products, the other has the tensor cores.
#pragma once
#include "fp8_gemm.cuh"

constexpr int CONSUMER_WARPS = 8, PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
static_assert(WARPS == CONSUMER_WARPS + 4 && TOKENS == 16 * CONSUMER_WARPS && STAGES >= 2);

// A warp's position in the ring.
struct Fp8Ring {
    struct Shared : Stages {
        u64 filled[STAGES], emptied[STAGES];
    };
    static_assert(SHARED_BYTES >= 1024 + sizeof(Shared));

    int warp = uniform_warp_index();
    Shared& shared = *reinterpret_cast<Shared*>(aligned_shared_memory());
    u32 stage = 0, parity = 0;

    INLINE u64* filled() const { return shared.filled + stage; }

    // By the whole block.
    INLINE void initialise(int fill_signals) const {
        if (threadIdx.x < STAGES) {
            prepare_signal(shared.filled + threadIdx.x, fill_signals);
            prepare_signal(shared.emptied + threadIdx.x, 32 * CONSUMER_WARPS);
        }
        __syncthreads();
    }

    INLINE void wait_until_filled() const { wait_for_signal(filled(), parity); }

    INLINE void wait_until_emptied() const {
        wait_for_signal(shared.emptied + stage, parity ^ 1);
        random_delay();
    }

    INLINE void release() const {
        random_delay();
        signal(shared.emptied + stage);
    }

    INLINE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }

    // By one thread: of each panel, so many TILES from `first` on. If they are for BOTH blocks of a cluster, the other
    // block fetches the rest.
    template <int TILES = PANEL_TILES, bool BOTH = false>
    INLINE void fetch_weights(const Panels& panels, int unit, int first = 0) const {
        constexpr int SCALE_BYTES = sizeof shared.weight_scales[0][0];
        const auto scales_of = [&](int first, int tiles) {
            return has_weight_scales(unit) && first % SCALED_TILES == 0 ? ceil_div(tiles, SCALED_TILES) : 0;
        };
        const int coming = BOTH ? PANEL_TILES : TILES, scales = scales_of(BOTH ? 0 : first, coming);
        signal_after_bytes(filled(), PANELS * (coming * TILE_CODES + scales * SCALE_BYTES));
        UNROLL for (int i = 0; i < PANELS * TILES; i++) {
            const int own = i / TILES * PANEL_TILES + first + i % TILES;
            const u8* from = panels.tile(own) + unit * UNIT_STEP;
            copy_counted<BOTH>(shared.weights[stage] + own * TILE_CODES, from, TILE_CODES, filled());
        }
        if (scales_of(first, TILES))
            UNROLL for (int i = 0; i < PANELS * TILES; i += smaller(TILES, SCALED_TILES)) {
                const int own = i / TILES * PANEL_TILES + first + i % TILES;
                const u8* from = panels.tile(own) + unit * UNIT_STEP + scales_gap(unit) + ENTRIES_AT;
                copy_counted<BOTH>(shared.weight_scales[stage][own], from, SCALE_BYTES, filled());
            }
    }

    // By a consumer warp that has no share in a work tile.
    INLINE void skip() {
        ROLLED for (int unit = 0; unit < UNITS; unit++, advance()) {
            wait_until_filled();
            release();
        }
    }

    // Multiplies a stage by its `inputs`. Unless it is the LAST, the wait for the next stage hides behind its WGMMAs,
    // and the loading of that one's inputs behind its scaling.
    template <bool LAST, int OCTETS>
    INLINE void multiply_stage(Fp8Sums& sums, float (&products)[OCTETS][4], u32 (&inputs)[4][4]) {
        Fp8Ring next = *this;
        next.advance();
        pin(inputs);
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            const bool moves_on = panel == PANELS - 1 && !LAST;
            const u8* const lines = shared.weights[stage] + panel * PANEL_TILES * TILE_CODES;
            pin(products);
            wgmma_fence();
            UNROLL for (int step = 0; step < 4; step++)
                wgmma_e4m3<8 * OCTETS>(products, inputs[step], lines, step, step > 0);
            wgmma_commit();
            const auto factors = sums.factors(shared, stage, warp, panel);
            if (moves_on) next.wait_until_filled();
            wgmma_wait<0>();
            pin(products);
            if (moves_on && SCALING != BY_GROUP) release();
            if (moves_on) load_inputs(inputs, shared, next.stage, warp);
            UNROLL for (int tile = 0; tile < OCTETS / 2; tile++)
                sums.add(shared, stage, panel, tile, products + 2 * tile, factors);
            pin(sums.at[panel]);
        }
        if constexpr (LAST && SCALING == BY_ROW) sums.scale_rows(shared, stage);
        if (LAST || SCALING == BY_GROUP) release();
        advance();
    }

    // A consumer warp's share of a work tile, for the first ROWS of each panel.
    template <int ROWS = PANEL_ROWS> INLINE void multiply(Fp8Sums& sums) {
        float products[ROWS / 8][4];
        u32 inputs[4][4];
        wait_until_filled();
        load_inputs(inputs, shared, stage, warp);
        ROLLED for (int unit = 1; unit < UNITS; unit++) multiply_stage<false>(sums, products, inputs);
        multiply_stage<true>(sums, products, inputs);
    }
};
