// The grouped GEMM through the experts of many tokens, on Hopper's WGMMA instructions. Its sums have the order, and
// the bits, of moe_grouped_gemm.cu.
//
// Blocks are persistent. A work tile is one of moe_sort.cuh's groups, and two tiles of weights for each consumer warp:
// a tile of each part, or else two neighbours. The producer warpgroup gathers the group's inputs into a ring buffer,
// with the weights as they are stored. A consumer decodes the next chunk of weights in registers while the tensor
// cores multiply the last, for the smallest of GROUP_SIZES that holds the group. The largest is TOKENS.
//
// The input is in packed rows, as moe_pack.cu explains. If PACKED_OUTPUT, so is the output.
#include "gemm_pipeline.cuh"
#include "moe.cuh"

struct Args {
    void* output;
    const u8* matrix;
    const Octet* input;
    const Group* groups;
    const int* order;
    i64 most_groups;
    BiasTables bias_tables;
};

constexpr int PRODUCER_WARPS = 4, CONSUMER_WARPS = WARPS - PRODUCER_WARPS;
// The producer gives the consumers the registers that it can spare. It needs more for the rows of 16-bit weights.
constexpr int PRODUCER_REGISTERS = DENSE ? 88 : 56;
constexpr int CONSUMER_REGISTERS = CONSUMER_WARPS == 8 ? (504 - PRODUCER_REGISTERS) / 2 : 152;
constexpr int WARP_TILES = 2 / PARTS, BLOCK_TILES = CONSUMER_WARPS * WARP_TILES;  // of each part
constexpr int ROW_BLOCKS = ceil_div(TILES, BLOCK_TILES);
constexpr int LINES = ceil_div(COLUMNS, 64), UNIT_LINES = UNIT_COLUMNS / 64;  // of 128 bytes, in a packed row
constexpr bool READ_ONCE = CONSUMER_WARPS == 12;  // which are for so few tokens that an expert seldom has two groups
constexpr int TRANSPOSE_BYTES = 512;  // of shared memory, for each consumer warp
using Ring = GemmRing<2 * CONSUMER_WARPS>;
static_assert(CONSUMER_WARPS == 8 || (CONSUMER_WARPS == 12 && !DENSE));
static_assert(SHARED_BYTES >= 1024 + Ring::BYTES + CONSUMER_WARPS * TRANSPOSE_BYTES);
static_assert(!PACKED_OUTPUT || (WIDTH % 64 == 0 && OUTPUT != F32 && STRIDE == TOP_K * WIDTH));

// The last unit may be half padding, which is skipped.
INLINE int lines_in(int unit) { return LINES % UNIT_LINES && unit == UNITS - 1 ? 1 : UNIT_LINES; }

struct WorkTile {
    Group group;
    int row_block;

    INLINE int first_tile(int warp) const { return row_block * BLOCK_TILES + warp * WARP_TILES; }
    INLINE int units() const { return group.expert == ABSENT ? 0 : UNITS; }
};

template <class Action> INLINE void for_each_work_tile(const Args& args, Action action) {
    for_each_row_block<ROW_BLOCKS>(args.groups, args.most_groups, [&](const Group& group, int row_block) {
        action(WorkTile{group, row_block});
    });
}

struct Producer {
    static constexpr int OWN_TILES = 2 * CONSUMER_WARPS / PRODUCER_WARPS;
    static constexpr int OWN_TOKENS = TOKENS / 16;  // eight threads copy each line of every 16th token
    // A quantised unit is one run of bytes. Of a 16-bit one, each four rows need an address of their own.
    static constexpr int TILE_SOURCES = DENSE ? 4 : 1;

    const Args& args;
    Ring ring;
    // Where this thread reads the next unit.
    const Octet* inputs[OWN_TOKENS];
    const u8* weights[OWN_TILES * TILE_SOURCES];

    INLINE int first_token() const { return threadIdx.x % 128 / 8; }
    INLINE int first_tile() const { return (ring.warp - CONSUMER_WARPS) * OWN_TILES; }  // of a stage's

    // Past the end of the group or of the matrix, the last token or tile stands in.
    INLINE void find_sources(const WorkTile& work) {
        UNROLL for (int i = 0; i < OWN_TOKENS; i++) {
            const u32 pair = args.order[work.group.first + smaller(first_token() + 16 * i, work.group.count - 1)];
            const u64 row = OWN_INPUTS ? pair : pair / TOP_K;
            inputs[i] = opaque_global(args.input + row * (LINES * 8) + threadIdx.x % 8);
        }
        UNROLL for (int i = 0; i < OWN_TILES; i++) {
            const int in_part = smaller(work.first_tile(0) + first_tile() / PARTS + i / PARTS, TILES - 1);
            const int tile = tile_of(i % PARTS, work.group.expert, in_part);
            UNROLL for (int j = 0; j < TILE_SOURCES; j++)
                weights[i * TILE_SOURCES + j] = opaque_global(lane_source(args.matrix, tile, 0, 32 * j + lane_index()));
        }
    }

    INLINE void fetch_weights(int unit) {
        u8* const to = ring.weights(first_tile());
        if constexpr (DENSE) {
            u8* const own = opaque_shared(to + dense_offset(lane_index() / 8, lane_index() % 8));
            UNROLL for (int i = 0; i < OWN_TILES * TILE_SOURCES; i++) copy_async(own + i * 512, weights[i]);
        } else {
            UNROLL for (int i = 0; i < OWN_TILES; i++)
                fetch_from<READ_ONCE>(to + i * UNIT_BYTES, weights[i], unit, lane_index());
        }
    }

    // Tokens well past the group's count keep stale inputs, and their sums are dropped. With 16-bit weights they are
    // copied all the same: a stage is too short for the assembler's way of skipping them.
    INLINE void gather_inputs(int count, int lines) {
        u8* const to = opaque_shared(ring.inputs() + first_token() * 128 + (threadIdx.x ^ first_token()) % 8 * 16);
        UNROLL for (int line = 0; line < UNIT_LINES; line++)
            UNROLL for (int i = 0; i < OWN_TOKENS; i++)
                if (DENSE || (line < lines && 16 * i < count))
                    copy_async(to + (line * TOKENS + 16 * i) * 128, inputs[i] + line * 8);
    }

    INLINE void run(const WorkTile& work) {
        find_sources(work);
        ROLLED for (int unit = 0; unit < work.units(); unit++, ring.advance()) {
            ring.wait_until_emptied();
            fetch_weights(unit);
            gather_inputs(work.group.count, lines_in(unit));
            signal_after_copies(ring.filled());
            UNROLL for (auto& from : inputs) from = opaque_global(from) + UNIT_LINES * 8;
            UNROLL for (auto& from : weights) from = opaque_global(from) + UNIT_STEP;
        }
    }
};

// `decode_operands` for MXFP4 with SMALL_SCALES. Those are below 2, so f16 holds their product with BARE_FACTOR, and
// one multiplication gives the bits of two. Choosing this anew for each stage costs all that it gains.
INLINE void decode_folded(u32 (*operands)[4], const u8* unit, int chunk) {
    const PlaneCodes codes(unit, chunk, lane_index());
    const u32 scales = pair_multiply(load_scales(unit, chunk, lane_index() / 4).at[0], 0x78007800);
    UNROLL for (int i = 0; i < 8; i++)
        operands[i / 4][i % 4] = pair_multiply(codes.bare(i % 2 * 4 + i / 2), pair_of(scales, i % 2));
}

// A consumer warp's share of a work tile, whose group has at most N tokens.
template <int N> struct WarpTile {
    const Args& args;
    const WorkTile& work;
    Ring& ring;
    u32 pairs[ceil_div(N, 32)];  // the group's, of which a lane has every 32nd
    Biases biases[2 * WARP_TILES];
    float sums[2][N / 8][4] = {};  // [tile and part, 8 tokens], as `mma` leaves them

    INLINE int first_column() const { return work.first_tile(ring.warp) * 16; }

    // Decodes a chunk of both tiles, and starts their WGMMAs.
    INLINE void start_chunk(int chunk) {
        u32 weights[4][4];
        UNROLL for (int i = 0; i < 2; i++)
            if constexpr (SMALL_SCALES) decode_folded(weights + 2 * i, ring.weights(2 * ring.warp + i), chunk);
            else decode_operands(weights + 2 * i, ring.weights(2 * ring.warp + i), chunk);
        pin(weights);
        wgmma_fence();
        UNROLL for (int step = 0; step < 2; step++)
            UNROLL for (int i = 0; i < 2; i++)
                wgmma<HALF == BF16, N>(sums[i], weights[2 * i + step], ring.inputs(), chunk / 2 * TOKENS,
                                       chunk % 2 * 2 + step);
        wgmma_commit();
    }

    // A unit's WGMMAs end with it, and the other warpgroup fills the gap. If they ran on into the next, the assembler
    // would keep their registers from every other N, run out, and serialise them all.
    INLINE void multiply() {
        UNROLL for (int i = 0; i < 2; i++) pin(sums[i]);
        ROLLED for (int unit = 0; unit < UNITS; unit++, ring.advance()) {
            ring.wait_until_filled();
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
                if (chunk == 2 * lines_in(unit)) break;
                start_chunk(chunk);
                if (chunk > 0) wgmma_wait<1>();
            }
            wgmma_wait<0>();
            release_stage(ring.emptied());
        }
        UNROLL for (int i = 0; i < 2; i++) pin(sums[i]);
    }

    // The output in column 8 octet + g of the warp's own, for token 8 tokens + 2t + e.
    INLINE float result(int octet, int tokens, int e) const {
        const auto sum_of_part = [&](int part) { return sums[octet / 2 * PARTS + part][tokens][octet % 2 * 2 + e]; };
        return expert_output(sum_of_part, biases[octet]);
    }

    // Where the slot of token first + later starts. `first` is a constant, and `later` does not cross a multiple of 32.
    INLINE i64 slot_of(int first, int later) const {
        const u32 pair = __shfl_sync(ALL_LANES, pairs[first / 32], first % 32 + later);
        if (STRIDE == TOP_K * WIDTH) return i64(pair) * WIDTH;
        return i64(pair / TOP_K) * STRIDE + pair % TOP_K * WIDTH;
    }

    // Stores values of any type, and rows of any width.
    INLINE void store_singly() const {
        UNROLL for (int i = 0; i < N / 4; i++) {
            const int first = i / 2 * 8, later = lane_index() % 4 * 2 + i % 2;
            const i64 slot = slot_of(first, later);
            UNROLL for (int octet = 0; octet < 2 * WARP_TILES; octet++) {
                const int column = first_column() + octet * 8 + lane_index() / 4;
                if (first + later < work.group.count && column < WIDTH)
                    store_value(Type(OUTPUT), args.output, slot + column, result(octet, i / 2, i % 2));
            }
        }
    }

    // Stores 16-bit values, transposed through shared memory, four matrices of 8 x 8 at a time. A lane then has
    // neighbouring columns of token g.
    INLINE void store_octets() const {
        constexpr int OCTETS = 2 * WARP_TILES, AT_ONCE = 8 * PARTS;  // of a token, and tokens
        const int g = lane_index() / 4, t = lane_index() % 4, column = first_column();
        u8* const buffer = ring.start + Ring::BYTES + ring.warp * TRANSPOSE_BYTES;
        const auto row_of = [&](int matrix, int token) { return buffer + (token * 4 + (matrix ^ token / 2)) * 16; };
        u8* const own_row = row_of(lane_index() / 8, lane_index() % 8);
        u16* const output = static_cast<u16*>(args.output);

        UNROLL for (int first = 0; first < N; first += AT_ONCE) {
            u32 matrices[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const int octet = i % OCTETS, tokens = smaller(first / 8 + i / OCTETS, N / 8 - 1);
                matrices[i] = to_pair(Type(OUTPUT), result(octet, tokens, 0), result(octet, tokens, 1));
            }
            __syncwarp();
            store_matrices_transposed(own_row, matrices);
            __syncwarp();
            if constexpr (PACKED_OUTPUT) {
                load_matrices<false>(matrices, own_row);
                UNROLL for (int i = 0; i < PARTS; i++) {
                    Vector<u32, OCTETS> words;
                    UNROLL for (int j = 0; j < OCTETS; j++) words.at[j] = matrices[i * OCTETS + j];
                    u16* const chunk = output + slot_of(first, 8 * i + g) + column / 32 * 32;
                    if (first + 8 * i + g < work.group.count) store_as(chunk + 8 * t + column % 32 / 4, words);
                }
            } else {
                const int later = t / OCTETS * 8 + g, own_column = column + t % OCTETS * 8;
                const Octet octet = load_as<Octet>(row_of(t, g));
                u16* const to = output + slot_of(first, later) + own_column;
                if (first + later < work.group.count && own_column < WIDTH) store_as(to, octet);
            }
        }
    }

    INLINE void run() {
        const Group& group = work.group;
        UNROLL for (int i = 0; i < ceil_div(N, 32); i++)
            pairs[i] = args.order[group.first + smaller(32 * i + lane_index(), group.count - 1)];
        UNROLL for (int octet = 0; octet < 2 * WARP_TILES; octet++)
            biases[octet] = load_biases(args.bias_tables, group.expert, first_column() + octet * 8 + lane_index() / 4);
        if (group.expert != ABSENT) multiply();
        if (first_column() >= WIDTH) return;
        if constexpr (OUTPUT != F32 && WIDTH % 8 == 0) store_octets();
        else store_singly();
    }
};

template <int SIZE = 0> INLINE void run_smallest_tile(const Args& args, const WorkTile& work, Ring& ring) {
    if constexpr (GROUP_SIZES[SIZE] < TOKENS)
        if (work.group.count > GROUP_SIZES[SIZE]) return run_smallest_tile<SIZE + 1>(args, work, ring);
    WarpTile<GROUP_SIZES[SIZE]>{args, work, ring}.run();
}

// A warpgroup with no tiles leaves the tensor cores to the other.
INLINE void consume(const Args& args, const WorkTile& work, Ring& ring) {
    if (work.first_tile(ring.warp / 4 * 4) < TILES) return run_smallest_tile(args, work, ring);
    ROLLED for (int unit = 0; unit < work.units(); unit++, ring.advance()) {
        ring.wait_until_filled();
        release_stage(ring.emptied());
    }
}

KERNEL(1) {
    let_next_kernel_start();
    Ring ring;
    ring.initialise(32 * PRODUCER_WARPS, CONSUMER_WARPS);
    wait_for_inputs();
    if (ring.warp >= CONSUMER_WARPS) {
        keep_registers<PRODUCER_REGISTERS>();
        Producer producer = {args, ring};
        for_each_work_tile(args, [&](const WorkTile& work) { producer.run(work); });
        commit_copies();
        wait_for_copies<0>();
    } else {
        take_registers<CONSUMER_REGISTERS>();
        for_each_work_tile(args, [&](const WorkTile& work) { consume(args, work, ring); });
    }
}
