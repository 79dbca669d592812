// Chooses a token from a row of logits, as `sample` in reference.py does, but without sorting. Operand: the logits.
#include "maths.h"
#include "step.h"

#define VECTORS CEIL_DIV(VOCAB, LANES)
#define NO_TOKEN -1
#define HOPELESS 20  // the noise spans less than this, so a score further below the best cannot win

typedef struct {
  vf scores[VECTORS];
  struct Candidate { vf gap, weight; } candidates[VECTORS];
} Scratch;
const i64 scratch_bytes = sizeof(Scratch);

INLINE vf logits_at(const float *logits, int v) {
  vf x = ((const vf *)logits)[v];
  if (VOCAB % LANES) x = choose(LANE_NUMBERS < VOCAB - v * LANES, x, splat(-INFINITY));
  return x;
}

static float largest_of(const vf *scores) {
  vf largest = splat(-INFINITY);
  for (int v = 0; v < VECTORS; v++) largest = larger(largest, scores[v]);
  return lanes_max(largest)[0];
}

static int first_equal(const vf *scores, float value) {
  for (int v = 0; v < VECTORS; v++)
    if (any(scores[v] == value))
      for (int lane = 0; lane < LANES; lane++)
        if (scores[v][lane] == value) return v * LANES + lane;
  return NO_TOKEN;
}

static float weight_within(const struct Candidate *candidates, int count, float gap) {
  vf sum = splat(0);
  for (int i = 0; i < count; i++) sum += choose(candidates[i].gap <= gap, candidates[i].weight, splat(0));
  return lanes_sum(sum)[0];
}

// The smallest gap below the best score within which the candidates weigh `wanted`. A bisection on the float's bits,
// which drops the vectors that no longer matter as it goes.
static float gap_holding(struct Candidate *candidates, int count, float wanted) {
  typedef union { float value; i32 bits; } Gap;
  Gap low = {.bits = -1}, high = {4};
  for (; high.value < INFINITY && weight_within(candidates, count, high.value) < wanted;
       high.value *= high.value < 16 ? 2 : high.value)
    low = high;
  for (int shrunk = 1; high.bits - low.bits > 1;) {
    if (shrunk) {
      int kept = 0;
      for (int i = 0; i < count; i++)
        if (any(candidates[i].gap <= high.value)) candidates[kept++] = candidates[i];
      count = kept;
    }
    Gap middle = {.bits = low.bits + (high.bits - low.bits) / 2};
    shrunk = weight_within(candidates, count, middle.value) >= wanted;
    *(shrunk ? &high : &low) = middle;
  }
  return high.value;
}

// How far below the best score, which is 0, a token may be under top-k, top-p and min-p.
static float widest_gap(Scratch *own, const Sampler *sampler) {
  float gap = INFINITY;
  if (sampler->top_k) {
    for (int v = 0; v < VECTORS; v++) own->candidates[v] = (struct Candidate){-own->scores[v], splat(1)};
    gap = gap_holding(own->candidates, VECTORS, sampler->top_k);
  }
  if (sampler->top_p < 1) {
    int count = 0;
    for (int v = 0; v < VECTORS; v++)
      if (any(-own->scores[v] <= gap))
        own->candidates[count++] = (struct Candidate){-own->scores[v], exponential(own->scores[v])};
    gap = gap_holding(own->candidates, count, sampler->top_p * weight_within(own->candidates, count, gap));
  }
  if (sampler->min_p > 1e-30f) gap = MIN(gap, -logarithm(splat(sampler->min_p))[0]);
  return gap;
}

INLINE vu mix(vu x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

static void add_noise(vf *scores, const Sampler *sampler, float gap) {
  vu low = (vu)splat_int(sampler->seed), high = (vu)splat_int(sampler->seed >> 32);
  vu first = mix(mix(low + 0x9e3779b9) + (u32)sampler->position), second = mix(mix(high ^ first) + low);
  for (int v = 0; v < VECTORS; v++) {
    vi kept = -scores[v] <= gap;
    vf noisy = splat(-INFINITY);
    if (any(kept)) {
      vu bits = mix(mix((vu)(LANE_NUMBERS + v * LANES) ^ first) + second);
      vf uniform = (to_float((vi)(bits >> 9)) + 0.5f) * 0x1p-23f;
      noisy = choose(kept, scores[v] - logarithm(-logarithm(uniform)), noisy);
    }
    scores[v] = noisy;
  }
}

static double value_in(const struct Entry *table, int size, int token) {
  int first = 0, stop = size;
  while (first < stop) {
    int middle = (first + stop) / 2;
    if (table[middle].token < token) first = middle + 1;
    else stop = middle;
  }
  return first < size && table[first].token == token ? table[first].value : 0;
}

static void penalise(float *scores, const float *logits, const Sampler *sampler, int token, double count) {
  if (token >= VOCAB) return;
  double cost = count ? sampler->presence_penalty + sampler->frequency_penalty * count : 0;
  float shift = value_in(sampler->bias, sampler->bias_size, token) - cost;
  float logit = logits[token], penalty = sampler->repetition_penalty;
  scores[token] = (logit > 0 ? logit / penalty : logit * penalty) + shift;
}

// Each loop writes whole scores, in place of those that the loop before gave the same tokens.
static void adjust(float *scores, const float *logits, const Sampler *sampler) {
  for (int i = 0; i < sampler->bias_size; i++) {
    struct Entry entry = sampler->bias[i];
    if ((u64)entry.token < VOCAB) scores[entry.token] = logits[entry.token] + (float)entry.value;
  }
  for (int i = 0; i < sampler->counts_size; i++)
    penalise(scores, logits, sampler, sampler->counts[i].token, sampler->counts[i].value);
  for (int i = 0; i < sampler->recent_size; i++) {
    int token = sampler->recent[i], times = 0;
    for (int other = 0; other < sampler->recent_size; other++) times += sampler->recent[other] == token;
    penalise(scores, logits, sampler, token, value_in(sampler->counts, sampler->counts_size, token) + times);
  }
}

static void report_logprobs(const float *logits, vf *scores, int wanted, SamplerOutput *choice) {
  for (int v = 0; v < VECTORS; v++) scores[v] = logits_at(logits, v);
  float largest = largest_of(scores);
  vf total = splat(0);
  for (int v = 0; v < VECTORS; v++) total += exponential(scores[v] - largest);
  float shift = logarithm(lanes_sum(total))[0];
  choice->logprob = logits[choice->token] - largest - shift;
  for (int rank = 0; rank < wanted; rank++) {
    int token = first_equal(scores, largest_of(scores));
    choice->best[rank].token = token, choice->best[rank].logprob = logits[token] - largest - shift;
    scores[token / LANES][token % LANES] = -INFINITY;
  }
}

int count_tasks(const Step *step, char *const *arg) { return step->samples; }

void run_task(const Step *step, char *const *arg, int task, void *scratch) {
  Scratch *own = scratch;
  const Sampler *sampler = &step->sampler[task];
  const float *logits = (const float *)(arg[0] + (i64)sampler->output * X_STRIDE);
  SamplerOutput *choice = &step->sampler_output[task];

  vi not_finite = {0};
  for (int v = 0; v < VECTORS; v++) {
    own->scores[v] = logits_at(logits, v);
    not_finite |= (((vi)own->scores[v] & 0x7f800000) == 0x7f800000) & (LANE_NUMBERS < VOCAB - v * LANES);
  }
  choice->token = NO_TOKEN;
  if (any(not_finite)) return;

  adjust((float *)own->scores, logits, sampler);
  if (sampler->allowed)
    for (int v = 0; v < VECTORS; v++) {
      vi bits = splat_int(sampler->allowed[v * LANES / 32] >> v * LANES % 32) & 1 << LANE_NUMBERS;
      own->scores[v] = choose(bits != 0, own->scores[v], splat(-INFINITY));
    }
  if (sampler->temperature) {
    float largest = largest_of(own->scores);
    for (int v = 0; v < VECTORS; v++) own->scores[v] = (own->scores[v] - largest) / sampler->temperature;
    float gap = widest_gap(own, sampler);
    add_noise(own->scores, sampler, MIN(gap, HOPELESS));
  }
  choice->token = first_equal(own->scores, largest_of(own->scores));
  if (sampler->logprobs >= 0 && choice->token != NO_TOKEN)
    report_logprobs(logits, own->scores, sampler->logprobs, choice);
}
