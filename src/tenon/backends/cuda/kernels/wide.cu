// product.cu's work for many tokens, on Hopper's warpgroup instructions. The input is as arrange.cu leaves it.
//
// A job is TOKENS tokens and a tile for each warp, of one part after the other. A warp streams its weights through a
// ring of its own and decodes them in registers. The warps share a ring of inputs, and the last to leave a stage
// refills it. The units of a row are summed as by product.cu with STRANDS warps, so the bits are the same.
// If SPREAD, a job has only one of those strands, and the last warp to finish a tile adds them up.
#include "layout.cuh"
#include "operands.cuh"

constexpr int PAIRS = TOKENS / 4;  // of neighbouring outputs that a thread finishes
using Pair = Vector<float, 2>;

struct Args {
    void* output;
    const u8* matrix;
    const u8* input;
    Pair* waiting;  // sums: [warp, or if SPREAD [token block, tile], PARTS, SHARES, PAIRS, lane]
    u32* arrivals;  // if SPREAD: [token block, tile], zero between kernels
    i64 tokens;
    Operands operands;
};

constexpr int SLABS = TOKENS / 64, BANDS = ceil_div(PART_TILES, WARPS), SHARES = SPREAD ? STRANDS : 1;
constexpr int INPUT_BYTES = TOKENS * UNIT_COLUMNS * 2, WEIGHTS_AT = STAGES * INPUT_BYTES;
static_assert(SHARED_BYTES >= 1024 + WEIGHTS_AT + WARPS * STAGES * UNIT_BYTES && STAGES >= 2 && STRANDS <= UNITS);

struct Job {
    u32 share, token_block, band;

    INLINE Job(u32 number, u32 token_blocks)
        : share(number % SHARES), token_block(number / SHARES % token_blocks), band(number / SHARES / token_blocks) {}
    INLINE bool is_real() const { return band < BANDS; }
    INLINE int tile() const { return band * WARPS + warp_index(); }
};

// Goes through a block's units in the order in which they are multiplied.
struct Cursor {
    u32 token_blocks, number = blockIdx.x;
    Job job{number, token_blocks};
    u32 part = 0, unit = job.share;

    INLINE void advance() {
        if ((unit += STRANDS) < UNITS || (!SPREAD && (unit = unit % STRANDS + 1) < STRANDS)) return;
        if (++part == PARTS) part = 0, job = Job(number += gridDim.x, token_blocks);
        unit = job.share;
    }
};

// A lane has rows g and g + 8 of its tokens. It trades one with a neighbour, and then has two adjacent rows.
INLINE Pair pair_up(const float (&sums)[SLABS][8][4], int pair) {
    const float(&own)[4] = sums[pair / 16][pair / 2 % 8];
    const float upper = own[pair % 2], lower = own[2 + pair % 2];
    const bool odd = lane_index() & 4;
    const float other = __shfl_xor_sync(ALL_LANES, odd ? upper : lower, 4);
    return {odd ? other : upper, odd ? lower : other};
}

INLINE bool is_last_warp(u32* arrivals) {
    dawdle();
    __threadfence();
    __syncwarp();
    const u32 earlier = lane_index() == 0 ? atomicInc(arrivals, SHARES - 1) : 0;
    const bool last = __shfl_sync(ALL_LANES, earlier, 0) == SHARES - 1;
    if (last) __threadfence();
    return last;
}

INLINE void finish(const Args& args, const float (&sums)[SLABS][8][4], const Job& job, int part) {
    if (job.tile() >= PART_TILES) return;
    const int g = lane_index() / 4, column = job.tile() * 16 + g + g % 2 * 7;
    const int first_token = job.token_block * TOKENS + lane_index() % 4 * 2;
    const auto token_of = [&](int pair) { return first_token + pair / 2 * 8 + pair % 2; };
    const int slot = SPREAD ? job.token_block * PART_TILES + job.tile() : blockIdx.x * WARPS + warp_index();
    const auto waiting = [&](int part, int share, int pair) {
        return args.waiting + slot * (PARTS * SHARES * PAIRS * 32) + lane_index() + ((part * SHARES + share) * PAIRS + pair) * 32;
    };
    if (SPREAD || part < PARTS - 1)
        UNROLL for (int pair = 0; pair < PAIRS; pair++) *waiting(part, job.share, pair) = pair_up(sums, pair);
    if (part < PARTS - 1 || (SPREAD && !is_last_warp(args.arrivals + slot))) return;

    UNROLL for (int first = 0; first < PAIRS; first += 16) {  // loads are in flight together until a store comes
        Pair results[16];
        UNROLL for (int i = 0; i < 16; i++) {
            const int pair = first + i;
            const auto operands = load_operands<2>(args.operands, smaller(token_of(pair), args.tokens - 1), column);
            Pair parts[PARTS];
            UNROLL for (int k = 0; k < PARTS - !SPREAD; k++)
                UNROLL for (int share = 0; share < SHARES; share++) {
                    const u64 both = load_fresh(reinterpret_cast<const u64*>(waiting(k, share, pair)));
                    UNROLL for (int e = 0; e < 2; e++) {
                        const float sum = __uint_as_float(both >> 32 * e);
                        parts[k].at[e] = share ? parts[k].at[e] + sum : sum;
                    }
                }
            if (!SPREAD) parts[PARTS - 1] = pair_up(sums, pair);
            UNROLL for (int e = 0; e < 2; e++) {
                float values[PARTS + OPERANDS];
                UNROLL for (int k = 0; k < PARTS; k++) values[k] = parts[k].at[e];
                UNROLL for (int k = 0; k < OPERANDS; k++) values[PARTS + k] = operands.of[k].at[e];
                results[i].at[e] = formula(values);
            }
        }
        UNROLL for (int i = 0; i < 16; i++)
            if (token_of(first + i) < args.tokens)
                store_values(Type(OUTPUT), args.output, i64(token_of(first + i)) * STRIDE + column, results[i]);
    }
}

KERNEL(1) {
    let_next_kernel_start();
    __shared__ u64 arrived[STAGES];
    __shared__ u32 left[STAGES];
    const int lane = lane_index();
    const u32 token_blocks = ceil_div(args.tokens, TOKENS);
    u8 *const inputs = aligned_shared_memory(), *const ring = inputs + WEIGHTS_AT + warp_index() * STAGES * UNIT_BYTES;
    const auto fetch_weights = [&](const Cursor& at, int stage) {
        const int tile = at.part * PART_TILES + smaller(at.job.tile(), PART_TILES - 1);
        if (at.job.is_real()) fetch_unit<READ_ONCE>(ring + stage * UNIT_BYTES, args.matrix, tile, at.unit, lane);
        commit_copies();
    };
    const auto fetch_inputs = [&](const Cursor& at, int stage) {
        const u8* from = args.input + i64(at.job.token_block * UNITS + at.unit) * INPUT_BYTES;
        if (at.job.is_real()) copy_bulk(inputs + stage * INPUT_BYTES, from, INPUT_BYTES, arrived + stage);
    };
    if (threadIdx.x < STAGES) prepare_signal(arrived + threadIdx.x), left[threadIdx.x] = 0;
    __syncthreads();
    Cursor ahead{token_blocks}, first_inputs{token_blocks};
    ROLLED for (int stage = 0; stage < STAGES - 1; stage++, ahead.advance()) fetch_weights(ahead, stage);
    wait_for_inputs();
    ROLLED for (int stage = 0; stage < STAGES - 1 && threadIdx.x == 0; stage++, first_inputs.advance())
        fetch_inputs(first_inputs, stage);

    int stage = 0, before = STAGES - 1, parity = 0;
    const auto multiply_unit = [&](float(&sums)[SLABS][8][4]) {
        wait_for_copies<STAGES - 2>();
        __syncwarp();
        UNROLL for (int first = 0; first < CHUNKS; first += AT_ONCE) {
            u32 weights[2 * AT_ONCE][4];
            UNROLL for (int chunk = 0; chunk < AT_ONCE; chunk++) {
                const auto [upper, lower] = fetched_fragment(ring + stage * UNIT_BYTES, first + chunk, lane);
                UNROLL for (int i = 0; i < 8; i++) weights[2 * chunk + i / 4][i % 4] = (i % 2 ? lower : upper).at[i / 2];
            }
            if (first == 0) wait_for_signal(arrived + stage, parity);
            begin_group_products(weights);
            UNROLL for (int i = 0; i < 2 * AT_ONCE; i++)
                UNROLL for (int slab = 0; slab < SLABS; slab++) {
                    const int step = 2 * first + i, line = step / 4 * TOKENS + slab * 64;
                    group_mma<HALF == BF16>(sums[slab], weights[i], inputs + stage * INPUT_BYTES + line * 128, step % 4);
                }
            end_group_products();
            if (PENDING) wait_for_group_products<PENDING>();
            if (first == 0) {  // this warp has now left the stage before
                dawdle();
                const u32 earlier = lane == 0 ? atomicInc(left + before, WARPS - 1) : 0;
                fetch_weights(ahead, before);
                if (earlier == WARPS - 1) fetch_inputs(ahead, before);
                ahead.advance();
            }
            if (!PENDING) wait_for_group_products<0>();
        }
        before = stage;
        if (++stage == STAGES) stage = 0, parity ^= 1;
    };

    ROLLED for (u32 number = blockIdx.x; number < BANDS * SHARES * token_blocks; number += gridDim.x)
        ROLLED for (int part = 0; part < PARTS; part++) {
            float totals[SLABS][8][4] = {};
            ROLLED for (int strand = 0; strand < STRANDS / SHARES; strand++) {
                float sums[SLABS][8][4] = {};
                UNROLL for (int slab = 0; slab < SLABS; slab++) pin(sums[slab]);
                ROLLED for (int unit = strand + number % SHARES; unit < UNITS; unit += STRANDS) multiply_unit(sums);
                wait_for_group_products<0>();
                UNROLL for (int slab = 0; slab < SLABS; slab++) {
                    pin(sums[slab]);
                    UNROLL for (int i = 0; i < 32; i++) {
                        float& total = totals[slab][i / 4][i % 4];
                        total = STRANDS > SHARES ? total + sums[slab][i / 4][i % 4] : sums[slab][i / 4][i % 4];
                    }
                }
            }
            finish(args, totals, Job(number, token_blocks), part);
        }
}
