// matmul_f32.cu's work for thousands of tokens, on the tensor cores. Each value is split into two of bf16, which
// between them keep 16 of its bits, and three of the four products are summed.
//
// Block (x, y) has the x-th ROWS rows of the matrix and the y-th TOKENS tokens. It goes through 64 columns at a time:
// the next are on their way to its registers while the last are multiplied from shared memory.
#include "common.cuh"

struct Args {
    void* output;
    const float* matrix;  // WIDTH rows of MATRIX_STRIDE values, padded with zeros
    const void* input;
    const float* norm;  // if NORMED
    i64 tokens;
};

constexpr int STEPS = ceil_div(COLUMNS, 64);
constexpr int OWN_TOKENS = TOKENS / 32, OWN_ROWS = ROWS / 32;  // of which a thread loads an octet
constexpr int AHEAD = ROWS == 32 ? 3 : 1;  // steps on their way. With more rows, one takes longer than its loads.
static_assert(WARPS == 8 && TOKENS == 64 && ROWS % 32 == 0);

// The tokens' lines and then the rows', each as its high and its low parts.
struct Stage {
    Octet lines[2][TOKENS + ROWS][8];

    INLINE Octet& at(int low, int line, int octet) { return lines[low][line][octet ^ line % 8]; }

    INLINE void put(int line, const Vector<float, 8>& values) {
        Octet high, low;
        UNROLL for (int i = 0; i < 4; i++) {
            const float even = values.at[2 * i], odd = values.at[2 * i + 1];
            high.at[i] = bf16_pair(even, odd);
            low.at[i] = bf16_pair(even - to_float(BF16, high.at[i]), odd - __uint_as_float(high.at[i] & 0xffff0000));
        }
        at(0, line, threadIdx.x % 8) = high, at(1, line, threadIdx.x % 8) = low;
    }
};
static_assert(SHARED_BYTES >= 2 * sizeof(Stage));

// A thread's part of one step. The last token and row stand in for those past the end.
struct Loaded {
    Vector<float, 8> inputs[OWN_TOKENS], weights[OWN_ROWS], gains;
    int first_column;

    // The order of the columns is free. With four from each half, a warp's loads are whole lines.
    INLINE int column(int i) const { return first_column + i / 4 * 32 + i % 4; }

    INLINE Vector<float, 8> load(Type type, const void* array, i64 start) const {
        Vector<float, 8> values;
        UNROLL for (int first = 0; first < 8; first += 4) {
            Vector<float, 4> own = {};
            if (COLUMNS % 64 == 0 || column(first) < COLUMNS) own = load_values<4>(type, array, start + column(first));
            UNROLL for (int i = 0; i < 4; i++) values.at[first + i] = own.at[i];
        }
        return values;
    }

    Loaded() = default;

    INLINE Loaded(const Args& args, int step) : first_column(step * 64 + threadIdx.x % 8 * 4) {
        UNROLL for (int i = 0; i < OWN_TOKENS; i++) {
            const i64 token = smaller(blockIdx.y * TOKENS + 32 * i + threadIdx.x / 8, args.tokens - 1);
            inputs[i] = load(Type(INPUT), args.input, token * INPUT_STRIDE);
        }
        UNROLL for (int i = 0; i < OWN_ROWS; i++) {
            const i64 row = smaller(blockIdx.x * ROWS + 32 * i + threadIdx.x / 8, WIDTH - 1);
            weights[i] = load(F32, args.matrix, row * MATRIX_STRIDE);
        }
        if (NORMED) gains = load(F32, args.norm, 0);
    }

    INLINE void store(Stage& stage, float (&squares)[OWN_TOKENS]) {
        UNROLL for (int own = 0; own < OWN_TOKENS; own++) {
            UNROLL for (int i = 0; i < 8; i++) {
                float& x = inputs[own].at[i];
                if (COLUMNS % 4 && column(i) >= COLUMNS) x = 0;
                else if (NORMED) squares[own] = fmaf(x, x, squares[own]), x *= gains.at[i];
            }
            stage.put(32 * own + threadIdx.x / 8, inputs[own]);
        }
        UNROLL for (int own = 0; own < OWN_ROWS; own++) stage.put(TOKENS + 32 * own + threadIdx.x / 8, weights[own]);
    }
};

// A warp's 32 tokens times its rows, over one stage.
INLINE void multiply(float (&sums)[2][OWN_ROWS][4], Stage& stage, int first_token, int first_row) {
    const int lane = lane_index(), token = first_token + lane % 16, row = TOKENS + first_row + lane % 8;
    UNROLL for (int octet = 0; octet < 8; octet += 2) {
        u32 x[2][2][4], w[OWN_ROWS][4];  // [low, 16 tokens], and a high and a low operand
        UNROLL for (int i = 0; i < 4; i++)
            load_matrices<false>(x[i / 2][i % 2], &stage.at(i / 2, token + i % 2 * 16, octet + lane / 16));
        UNROLL for (int j = 0; j < OWN_ROWS; j++)
            load_matrices<false>(w[j], &stage.at(lane / 16, row + 8 * j, octet + lane / 8 % 2));
        UNROLL for (int product = 0; product < 3; product++)
            UNROLL for (int i = 0; i < 2 * OWN_ROWS; i++) {
                const u32 *const a = x[product % 2][i % 2], *const b = w[i / 2] + product / 2 * 2;
                mma<true>(sums[i % 2][i / 2], a[0], a[1], a[2], a[3], b[0], b[1]);
            }
    }
}

KERNEL(1) {
    let_next_kernel_start();
    Stage* const stages = reinterpret_cast<Stage*>(shared_memory());
    // A warp has half of the tokens, and a quarter of the rows.
    const int g = lane_index() / 4, t = lane_index() % 4;
    const int first_token = warp_index() % 2 * 32, first_row = warp_index() / 2 * (ROWS / 4);
    float sums[2][OWN_ROWS][4] = {}, squares[OWN_TOKENS] = {};
    wait_for_inputs();

    // Blocks start at different columns, or all would ask the same part of the L2 cache for the same weights.
    const auto load = [&](u32 step) { return Loaded(args, (blockIdx.y + step) % STEPS); };
    Loaded loaded[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; i++) loaded[i] = load(i);
    ROLLED for (int first = 0; first < STEPS; first += AHEAD)
        UNROLL for (int i = 0; i < AHEAD; i++) {
            const int step = first + i;
            if (STEPS % AHEAD && step >= STEPS) break;
            Stage& stage = stages[step % 2];
            loaded[i].store(stage, squares);
            loaded[i] = load(step + AHEAD);
            __syncthreads();
            multiply(sums, stage, first_token, first_row);
        }

    __shared__ float factors[TOKENS];
    UNROLL for (int own = 0; own < OWN_TOKENS; own++) {
        const float total = reduce_lanes<8>(squares[own], Sum());
        if (threadIdx.x % 8 == 0)
            factors[32 * own + threadIdx.x / 8] = NORMED ? rsqrtf(fmaf(total, 1.0f / COLUMNS, EPS)) : 1;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int j = 0; j < OWN_ROWS; j++) {
            const int own = first_token + 8 * i + g, column = blockIdx.x * ROWS + first_row + 8 * j + 2 * t;
            const i64 token = blockIdx.y * TOKENS + own;
            const float* const pair = sums[i / 2][j] + i % 2 * 2;
            if (token < args.tokens && column < WIDTH)
                store_values<2>(Type(OUTPUT), args.output, token * STRIDE + column,
                                {pair[0] * factors[own], pair[1] * factors[own]});
        }
}
