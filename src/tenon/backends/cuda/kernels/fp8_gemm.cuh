// What the GEMMs of FP8 activations and FP8 weights share: a warp's sums, their scales, and the epilogue.
//
// A block multiplies TOKENS tokens by PANELS panels of PANEL_ROWS rows of weights: a panel of each part, or else
// neighbours. A stage in shared memory holds 128 columns of both. Its products are summed on the tensor cores, and then
// scaled and added in f32, as in DeepGEMM. What that costs depends on the weights' SCALING.
#pragma once
#include "fp8_activations.cuh"
#include "weight_layout.cuh"

// Which weights share a scale: 128 of a row, all of a row, or a block of 128 rows by 128 columns.
enum Scaling { BY_GROUP, BY_ROW, BY_BLOCK };

constexpr int PANEL_TILES = PANEL_ROWS / 16, PANEL_OCTETS = PANEL_ROWS / 8, STAGE_TILES = PANELS * PANEL_TILES;
constexpr int BLOCK_COLUMNS = PANELS / PARTS * PANEL_ROWS;  // of the output
constexpr int PART_TILES = ceil_div(WIDTH, 16), ROW_BLOCKS = ceil_div(WIDTH, BLOCK_COLUMNS);
constexpr int TILE_CODES = 16 * LINE_BYTES;
static_assert(CODEBOOK == E4M3 && PANELS % PARTS == 0 && PANEL_ROWS % 32 == 0);
static_assert(SCALING != BY_BLOCK || 128 % PANEL_ROWS == 0);
static_assert(OUTPUT != FP8_LINES || (BLOCK_COLUMNS % 128 == 0 && WIDTH % 128 == 0));

struct Stages {
    u8 inputs[STAGES][TOKENS * LINE_BYTES];
    u8 weights[STAGES][STAGE_TILES * TILE_CODES];
    float input_scales[STAGES][TOKENS];
    float weight_scales[STAGES][STAGE_TILES][16];  // of every SCALED_TILES-th tile, if `has_weight_scales`
};
constexpr int SCALED_TILES = SCALING == BY_BLOCK ? PANEL_TILES : 1;
INLINE bool has_weight_scales(int unit) { return SCALING != BY_ROW || unit == UNITS - 1; }

// A TEAM of threads that copies any TOKENS lines of the input to a stage, with their scales.
template <int TEAM> struct InputGather {
    static constexpr int STEP = TEAM / 8, OWN = TOKENS / STEP;  // eight threads copy every STEP-th token's line
    u32 member = threadIdx.x % TEAM, pieces[OWN], scale;

    // `line_of(i)` counts the lines before token i's first.
    template <class LineOf> INLINE explicit InputGather(LineOf line_of) : scale(line_of(member % TOKENS)) {
        UNROLL for (int i = 0; i < OWN; i++) {
            const u32 line = line_of(member / 8 + STEP * i);
            pieces[i] = line * 8 + (member ^ line) % 8;
        }
    }

    // Tokens well past `count` keep stale inputs, and their sums are dropped.
    INLINE void fetch(Stages& shared, int stage, const Fp8Rows& input, int unit, int count) const {
        u8* const to = opaque_shared(shared.inputs[stage] + member / 8 * LINE_BYTES + (member ^ member / 8) % 8 * 16);
        const Octet* const from = reinterpret_cast<const Octet*>(input.line(unit, 0));
        UNROLL for (int i = 0; i < OWN; i++)
            if (STEP * i < count) copy_async(to + STEP * i * LINE_BYTES, from + pieces[i]);
        if (member < TOKENS) copy_word_async(shared.input_scales[stage] + member, input.scale(unit, scale));
    }
};

// A warp's 16 tokens in a stage, as the first operand of four products.
INLINE void load_inputs(u32 (&inputs)[4][4], const Stages& shared, int stage, int warp) {
    const int lane = lane_index();
    const u8* const line = shared.inputs[stage] + (16 * warp + lane % 16) * LINE_BYTES;
    UNROLL for (int step = 0; step < 4; step++)
        load_matrices<false>(inputs[step], line + ((2 * step + lane / 16) ^ lane % 8) * 16);
}

// A block's panels. `matrix` is at the first part's first tile, and the next part starts `part_step` tiles on.
struct Panels {
    const u8* matrix;
    int part_step, row_block;

    // Whether the matrix ends within the first half of every panel.
    INLINE bool is_half() const {
        return PANELS == PARTS && PANEL_ROWS == 128 && 0 < WIDTH % 128 && WIDTH % 128 <= 64 &&
               row_block == ROW_BLOCKS - 1;
    }

    // Where one of a stage's tiles lies in its part.
    INLINE int in_part(int own) const {
        return row_block * (BLOCK_COLUMNS / 16) + own / PANEL_TILES / PARTS * PANEL_TILES + own % PANEL_TILES;
    }

    // The first unit of one of a stage's tiles. Past the end of the matrix, the last tile stands in.
    INLINE const u8* tile(int own) const {
        const int kept = WIDTH % BLOCK_COLUMNS ? smaller(in_part(own), PART_TILES - 1) : in_part(own);
        return matrix + unit_offset(own / PANEL_TILES % PARTS * part_step + kept, 0);
    }
};

// The sums of a warp's 16 tokens: for each 8 rows of each panel, as `mma` leaves them.
struct Fp8Sums {
    float at[PANELS][PANEL_OCTETS][4] = {};

    // What multiplies a panel's products in a stage: for tokens g and g + 8, all but the scales of groups.
    // A weight's scale is stored for the 16-bit kernels, which read its code as E4M3_FACTOR times smaller.
    static INLINE Vector<float, 2> factors(const Stages& shared, int stage, int warp, int panel) {
        const float* const tokens = shared.input_scales[stage] + 16 * warp + lane_index() / 4;
        const float block = SCALING == BY_BLOCK ? shared.weight_scales[stage][panel * PANEL_TILES][0] : 1;
        const float factor = block * (1 / E4M3_FACTOR);
        return {tokens[0] * factor, tokens[8] * factor};
    }

    // The scales of a tile's rows, in the order of a lane's eight sums.
    static INLINE Vector<float, 8> row_scales(const Stages& shared, int stage, int panel, int tile) {
        const float* const own = shared.weight_scales[stage][panel * PANEL_TILES + tile];
        const auto stored = load_as<Vector<float, 4>>(own + lane_index() % 4 * 4);
        Vector<float, 8> scales;
        UNROLL for (int i = 0; i < 8; i++) scales.at[i] = stored.at[i % 2 * 2 + i / 4];
        return scales;
    }

    // Adds a stage's products for one tile of a panel. Only BY_GROUP reads the stage.
    INLINE void add(const Stages& shared, int stage, int panel, int tile, const float (*products)[4],
                    const Vector<float, 2>& factors) {
        Vector<float, 8> scales;
        if constexpr (SCALING == BY_GROUP) scales = row_scales(shared, stage, panel, tile);
        UNROLL for (int i = 0; i < 8; i++) {
            const float product = products[i / 4][i % 4] * (SCALING == BY_GROUP ? scales.at[i] : 1);
            at[panel][2 * tile + i / 4][i % 4] += product * factors.at[i % 4 / 2];
        }
    }

    // If BY_ROW, after the last stage.
    INLINE void scale_rows(const Stages& shared, int stage) {
        UNROLL for (int own = 0; own < STAGE_TILES; own++) {
            const int panel = own / PANEL_TILES, tile = own % PANEL_TILES;
            const auto scales = row_scales(shared, stage, panel, tile);
            UNROLL for (int i = 0; i < 8; i++) at[panel][2 * tile + i / 4][i % 4] *= scales.at[i];
        }
    }

    // Of token g + 8 `lower`, in columns 2t and 2t + 1 of one of the block's octets of output.
    INLINE Vector<float, 2> pair(int part, int octet, int lower) const {
        const float(&own)[4] = at[octet / PANEL_OCTETS * PARTS + part][octet % PANEL_OCTETS];
        return {own[2 * lower], own[2 * lower + 1]};
    }
};

// Finishes one of a lane's two tokens. A `Row` says whether it `exists`, and has the `index` of its row of the output
// and the `first_column` there. Its `operands<N>(column)` are the formula's inputs after the parts. If it is
// PACKED, it is written as moe_pack.cu would leave it.
template <class Row> struct Fp8Epilogue {
    const Fp8Sums& sums;
    const Row& row;
    int lower, first_column;

    template <int N, class Operands>
    static INLINE Vector<float, N> evaluate(const Vector<float, N> (&parts)[PARTS], const Operands& operands) {
        Vector<float, N> results;
        UNROLL for (int i = 0; i < N; i++) {
            float values[PARTS + Row::OPERAND_COUNT];
            UNROLL for (int k = 0; k < PARTS; k++) values[k] = parts[k].at[i];
            UNROLL for (int k = 0; k < Row::OPERAND_COUNT; k++) values[PARTS + k] = operands.of[k].at[i];
            results.at[i] = formula(values);
        }
        return results;
    }

    static INLINE bool is_inside(int column) { return WIDTH % BLOCK_COLUMNS == 0 || column < WIDTH; }

    INLINE i64 place(int column) const { return i64(row.index) * STRIDE + row.first_column + column; }

    template <int N> INLINE auto operands_at(int column) const {
        return row.template operands<N>(is_inside(column) ? column : 0);
    }

    INLINE Vector<float, 2> result(int octet) const {
        Vector<float, 2> parts[PARTS];
        UNROLL for (int k = 0; k < PARTS; k++) parts[k] = sums.pair(k, octet, lower);
        return evaluate(parts, operands_at<2>(first_column + 8 * octet + lane_index() % 4 * 2));
    }

    // Neighbouring lanes trade pairs, so that each has four columns of a tile. All loads come before the first store.
    INLINE void store_f32(void* output) const {
        constexpr int TILES = BLOCK_COLUMNS / 16;
        const bool odd = lane_index() % 2;
        const int column = first_column + odd * 8 + lane_index() % 4 / 2 * 4;
        Vector<float, 4> results[TILES];
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            Vector<float, 4> parts[PARTS];
            UNROLL for (int i = 0; i < 2 * PARTS; i++) {
                const float left = sums.pair(i / 2, 2 * tile, lower).at[i % 2];
                const float right = sums.pair(i / 2, 2 * tile + 1, lower).at[i % 2];
                const float other = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
                parts[i / 2].at[i % 2] = odd ? other : left, parts[i / 2].at[2 + i % 2] = odd ? right : other;
            }
            results[tile] = evaluate(parts, operands_at<4>(column + 16 * tile));
        }
        UNROLL for (int tile = 0; tile < TILES; tile++)
            if (row.exists && is_inside(column + 16 * tile))
                Row::put(static_cast<float*>(output) + place(column) + 16 * tile, results[tile]);
    }

    INLINE void store_halves(void* output) const {
        Octet octets[BLOCK_COLUMNS / 32];
        UNROLL for (int octet = 0; octet < BLOCK_COLUMNS / 8; octet++) {
            const auto pair = result(octet);
            octets[octet / 4].at[octet % 4] = to_pair(Type(OUTPUT), pair.at[0], pair.at[1]);
        }
        UNROLL for (int chunk = 0; chunk < BLOCK_COLUMNS / 32; chunk++) {
            const Octet octet = Row::PACKED ? octets[chunk] : transpose_words(octets[chunk]);
            const int column = first_column + 32 * chunk + lane_index() % 4 * 8;
            if (row.exists && is_inside(column)) store_as(static_cast<u16*>(output) + place(column), octet);
        }
    }

    // Rounds 128 columns, from an octet on.
    INLINE void store_line(const Fp8Rows& output, int first) const {
        const int column = first_column + 8 * first, unit = (row.first_column + column) / 128;
        const auto pair_at = [&](int i) { return result(first + i); };
        store_fp8_line(output, row.index, unit, pair_at, row.exists && is_inside(column));
    }

    // Of an output in another type, `codes` is the address.
    INLINE void store(const Fp8Rows& output) const {
        if constexpr (OUTPUT == FP8_LINES) {
            UNROLL for (int first = 0; first < BLOCK_COLUMNS / 8; first += 16) store_line(output, first);
        } else if constexpr (OUTPUT == F32) {
            store_f32(output.codes);
        } else {
            store_halves(output.codes);
        }
    }
};

// `row_of(lower)` describes the warp's token g + 8 `lower`.
template <class RowOf>
INLINE void finish_rows(const Fp8Sums& sums, int row_block, const Fp8Rows& output, RowOf row_of) {
    UNROLL for (int lower = 0; lower < 2; lower++) {
        const auto row = row_of(lower);
        Fp8Epilogue<decltype(row)>{sums, row, lower, row_block * BLOCK_COLUMNS}.store(output);
    }
}
