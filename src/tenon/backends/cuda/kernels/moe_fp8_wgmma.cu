// The grouped GEMM of FP8 activations and FP8 experts, on Hopper's WGMMA instructions. Blocks are persistent, and the
// producer warpgroup gathers a group's inputs as it loads them.
#include "fp8_pipeline.cuh"
#include "moe_fp8.cuh"

constexpr int PRODUCER_WARPS = WARPS - CONSUMER_WARPS, GATHER_THREADS = 32 * PRODUCER_WARPS;
// Each of the producer's warps fetches so many tiles of each panel. One alone could not start the copies fast enough.
constexpr int WARP_TILES = PANEL_TILES / PRODUCER_WARPS;

INLINE void produce(const Args& args, const WorkTile& work, Fp8Ring& ring) {
    if (work.group.expert == ABSENT) return;
    const InputGather<GATHER_THREADS> gather([&](int token) { return work.input_line(args, token); });
    const Panels panels = work.panels(args);
    const int first_tile = (ring.warp - CONSUMER_WARPS) * WARP_TILES;
    const bool is_needed = !panels.is_half() || first_tile < PANEL_TILES / 2;
    ROLLED for (int unit = 0; unit < UNITS; unit++, ring.advance()) {
        ring.wait_until_emptied();
        gather.fetch(ring.shared, ring.stage, args.input, unit, work.group.count);
        if (is_elected()) {
            if (is_needed) ring.fetch_weights<WARP_TILES>(panels, unit, first_tile);
            else signal(ring.filled());
        }
        signal_after_copies(ring.filled());
    }
}

// A warpgroup with no tokens leaves the tensor cores to the other.
INLINE void consume(const Args& args, const WorkTile& work, Fp8Ring& ring) {
    const bool is_absent = work.group.expert == ABSENT;
    if (ring.warp / 4 * 64 < work.group.count) {
        const auto pairs = work.own_pairs(args, ring.warp);
        Fp8Sums sums;
        if (!is_absent && work.panels(args).is_half()) ring.multiply<PANEL_ROWS / 2>(sums);
        else if (!is_absent) ring.multiply(sums);
        work.finish(args, sums, ring.warp, pairs);
    } else if (!is_absent) {
        ring.skip();
    }
}

KERNEL(1) {
    let_next_kernel_start();
    Fp8Ring ring;
    ring.initialise(GATHER_THREADS + PRODUCER_WARPS);
    wait_for_inputs();
    if (ring.warp >= CONSUMER_WARPS) {
        keep_registers<PRODUCER_REGISTERS>();
        for_each_row_block<ROW_BLOCKS>(args.groups, args.most_groups, [&](const Group& group, int row_block) {
            produce(args, {group, row_block}, ring);
        });
        commit_copies();
        wait_for_copies<0>();
    } else {
        take_registers<CONSUMER_REGISTERS>();
        for_each_row_block<ROW_BLOCKS>(args.groups, args.most_groups, [&](const Group& group, int row_block) {
            consume(args, {group, row_block}, ring);
        });
    }
}
