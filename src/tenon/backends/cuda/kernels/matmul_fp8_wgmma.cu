// A matmul of FP8 activations and FP8 weights on Hopper's WGMMA instructions. Blocks are persistent.
//
// The card's power limits its clock here, and fetching takes much of that power. So in a CLUSTER of two, each block
// fetches half of the weights for both. That takes an even number of token blocks, for both to have the same rows.
#include "fp8_pipeline.cuh"
#include "matmul_fp8.cuh"

constexpr int PREFETCH_UNITS = 12;  // so long before a work tile ends, its epilogue's operands are prefetched

template <class Action> INLINE void for_each_work_tile(const Args& args, Action action) {
    const u32 token_blocks = ceil_div(args.tokens, TOKENS);
    ROLLED for (u32 number = blockIdx.x; number < token_blocks * ROW_BLOCKS; number += gridDim.x) {
        action(WorkTile::numbered(number, token_blocks));
        __syncwarp();  // which lets the compiler keep the ring's position in uniform registers
    }
}

// A warp calls fill(work, unit) whenever a stage is free.
template <class Fill> INLINE void keep_filled(const Args& args, Fp8Ring& ring, Fill fill) {
    for_each_work_tile(args, [&](const WorkTile& work) {
        ROLLED for (int unit = 0; unit < UNITS; unit++, ring.advance()) {
            ring.wait_until_emptied();
            fill(work, unit);
        }
    });
}

INLINE void fetch_inputs(const Args& args, const Fp8Ring& ring, const WorkTile& work, int unit) {
    const u32 first = work.first_token();
    signal_after_bytes(ring.filled(), TOKENS * (LINE_BYTES + 4));
    copy_counted(ring.shared.inputs[ring.stage], args.input.line(unit, first), TOKENS * LINE_BYTES, ring.filled());
    copy_counted(ring.shared.input_scales[ring.stage], args.input.scale(unit, first), 4 * TOKENS, ring.filled());
}

INLINE void prefetch_operands(const Args& args, const WorkTile& work) {
    UNROLL for (int i = 0; i < OPERANDS; i++) {
        if (OPERAND_STRIDES[i] == 0 || OPERAND_REPEATS[i] > 1) continue;
        const int lines = ceil_div(BLOCK_COLUMNS, 32);  // of each token, or twice that in 16 bits
        ROLLED for (int line = lane_index(); line < TOKENS * lines; line += 32) {
            const i64 token = work.first_token() + line / lines;
            const int column = work.row_block * BLOCK_COLUMNS + line % lines * 32;
            if (token < args.tokens && column < WIDTH)
                prefetch(row_at(Type(OPERAND_TYPES[i]), args.operands.at[i], token * OPERAND_STRIDES[i] + column));
        }
    }
}

// The producers of a cluster tell each other of a free stage by its `ready` signal, so consumers signal only at home.
INLINE void produce(const Args& args, Fp8Ring& ring, u64* ready) {
    if (ring.warp == CONSUMER_WARPS) {
        constexpr int OWN_TILES = PANEL_TILES / CLUSTER;
        const u32 rank = blockIdx.x % CLUSTER;
        keep_filled(args, ring, [&](const WorkTile& work, int unit) {
            if constexpr (CLUSTER > 1) {
                if (is_elected()) signal_block(ready + ring.stage, rank ^ 1);
                wait_for_signal(ready + ring.stage, ring.parity);
            }
            if (is_elected()) ring.fetch_weights<OWN_TILES, (CLUSTER > 1)>(work.panels(args), unit, rank * OWN_TILES);
        });
    } else if (ring.warp == CONSUMER_WARPS + 1) {
        wait_for_inputs();
        keep_filled(args, ring, [&](const WorkTile& work, int unit) {
            if (is_elected()) fetch_inputs(args, ring, work, unit);
            if (unit == larger(UNITS - PREFETCH_UNITS, 0)) prefetch_operands(args, work);
        });
    }
}

INLINE void consume(const Args& args, Fp8Ring& ring) {
    wait_for_inputs();
    for_each_work_tile(args, [&](const WorkTile& work) {
        Fp8Sums sums;
        ring.multiply(sums);
        work.finish(args, sums, ring.warp);
    });
}

CLUSTERED_KERNEL(CLUSTER) {
    let_next_kernel_start();
    __shared__ u64 ready[STAGES];
    Fp8Ring ring;
    if (CLUSTER > 1 && threadIdx.x < STAGES) prepare_signal(ready + threadIdx.x, 1);
    ring.initialise(2);
    if constexpr (CLUSTER > 1) cluster_sync();
    if (ring.warp >= CONSUMER_WARPS) {
        keep_registers<PRODUCER_REGISTERS>();
        produce(args, ring, ready);
        if constexpr (CLUSTER > 1) cluster_sync();  // so that no block ends with copies on their way to the other
    } else {
        take_registers<CONSUMER_REGISTERS>();
        consume(args, ring);
        if constexpr (CLUSTER > 1) cluster_sync();
    }
}
