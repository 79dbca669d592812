// What every kernel is told about a step, and what every kernel must define. Needs PAGE_TOKENS.
#pragma once
#include "vector.h"

#define MAX_ROWS 512
#define RUN_ROWS 24
#define MAX_LOGPROBS 20

// How one row of logits becomes a token. `pool.py` writes these, and reads the Choices.
typedef struct {
  u64 seed;
  const struct Adjustment { i32 token; float penalty, shift; } *adjustments;
  const u32 *allowed;  // a bit for each token, or null
  i32 adjusted, output, position, top_k, logprobs;  // `output` is the row; `logprobs` is -1 if none are wanted
  float temperature, top_p, min_p;
} Sampler;

typedef struct {
  i32 token;
  float logprob;
  struct { i32 token; float logprob; } best[MAX_LOGPROBS];
} Choice;

// Up to RUN_ROWS consecutive tokens of one sequence.
typedef struct {
  i32 first_row, rows, start;
  const i32 *pages;
} Run;

typedef struct {
  i32 threads, rows, outputs, runs, samples;
  i32 longest;  // of the sequences, in tokens
  i64 page_bytes;
  const Sampler *sampler;
  Choice *choice;
  i32 token[MAX_ROWS], position[MAX_ROWS], page[MAX_ROWS];  // for each row
  i32 taken[MAX_ROWS];                                      // for each output, its row
  Run run[MAX_ROWS];
} Step;

// A kernel cuts its work into tasks, which any threads run in any order. No result depends on the cut.
// `arg` holds the addresses of its operands, and `scratch` is `scratch_bytes` of the thread's own.
int count_tasks(const Step *step);
void run_task(const Step *step, char *const *arg, int task, void *scratch);
extern const i64 scratch_bytes;

// For kernels that work a row at a time: a few rows are not worth handing to another core.
INLINE int row_tasks(const Step *step, int rows) { return MIN(CEIL_DIV(rows, 4), 2 * step->threads); }
#define FOR_TASK_ROWS(row, rows) \
  for (i64 tasks = row_tasks(step, rows), row = (rows) * task / tasks, end = (rows) * (task + 1) / tasks; row < end; row++)
