// A causal convolution of each channel, then `formula`. Block (x, y) has some channels of run y, N to a thread.
// A chunk of one run leaves its last rows in the conv state at once. For the others a second launch does only that.
#include "conv_state.cuh"
#include "operands.cuh"

struct Args {
    void* output;
    const void* input;
    const float* taps;
    const Run* runs;
    StateParts conv_state;
    i64 is_second;  // then `runs` has each chunk's first
    Operands operands;
};

using Values = Vector<float, N>;
static_assert(WIDTH % N == 0);

KERNEL(1) {
    let_next_kernel_start();
    __shared__ Ring ring, checkpoint_ring;
    const Run run = args.runs[blockIdx.y];
    const int stop = run.position + run.tokens;
    const bool computes = !args.is_second, remembers = computes == (run.tokens == run.end - run.start);
    const int checkpoint = computes ? args.conv_state.checkpoint_at(run, stop) : 0;
    if (run.tokens && run.position - RING < run.start) ring.find(args.conv_state, run.table);
    if (checkpoint) checkpoint_ring.find(args.conv_state, checkpoint);
    const int channel = (blockIdx.x * THREADS + threadIdx.x) * N;
    const bool has_work = run.tokens && (computes || remembers) && channel < WIDTH;
    Values taps[TAPS];
    UNROLL for (int tap = 0; tap < TAPS && has_work; tap++)
        taps[tap] = load_as<Values>(args.taps + tap * WIDTH + channel);
    if (has_work && computes) warm_operands(args.operands, channel);
    UNROLL for (int back = 1; back < TAPS && has_work && computes; back++)
        if (run.position == run.start && run.start >= back) prefetch(ring.at(run.start - back) + channel);
    if (run.tokens || blockIdx.y == 0) wait_for_inputs();
    if (!has_work) return;
    const auto input_at = [&](int position) {
        return load_values<N>(Type(INPUT), args.input, run.row_of(position) * INPUT_STRIDE + channel);
    };
    const auto known_at = [&](int position) {
        if (position >= run.start) return input_at(position);
        return position < 0 ? Values{} : load_as<Values>(ring.at(position) + channel);
    };

    Values window[TAPS - 1 + BATCH];
    UNROLL for (int i = 0; computes && i < TAPS - 1; i++) window[i] = known_at(run.position + i + 1 - TAPS);
    ROLLED for (int first = run.position; computes && first < stop; first += BATCH) {
        OperandValues<N> operands[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int position = smaller(first + i, stop - 1);
            window[TAPS - 1 + i] = input_at(position);
            operands[i] = load_operands<N>(args.operands, run.row_of(position), channel);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            Values sums = {};
            UNROLL for (int e = 0; e < N; e++) {
                UNROLL for (int tap = 0; tap < TAPS; tap++) sums.at[e] += taps[tap].at[e] * window[i + tap].at[e];
                float in[1 + OPERANDS] = {sums.at[e]};
                UNROLL for (int j = 0; j < OPERANDS; j++) in[1 + j] = operands[i].of[j].at[e];
                sums.at[e] = formula(in);
            }
            if (first + i < stop)
                store_values(Type(OUTPUT), args.output, run.row_of(first + i) * STRIDE + channel, sums);
        }
        UNROLL for (int i = 0; i < TAPS - 1; i++) window[i] = window[i + BATCH];
    }

    ROLLED for (int position = larger(stop - RING, 0); checkpoint && position < stop; position++)
        store_as(checkpoint_ring.at(position) + channel, known_at(position));
    ROLLED for (int first = larger(run.start, run.end - RING); remembers && first < run.end; first += BATCH) {
        UNROLL for (int i = 0; i < BATCH; i++) window[i] = input_at(smaller(first + i, run.end - 1));
        UNROLL for (int i = 0; i < BATCH; i++)
            if (first + i < run.end) store_as(ring.at(first + i) + channel, window[i]);
    }
}
