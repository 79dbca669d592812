// What every kernel is told about a step, and what every kernel must define. Needs PAGE_TOKENS.
#pragma once
#include "vector.h"

#define MAX_ROWS (8192 + 64)  // the longest bidirectional span, and the decodes beside it
#define RUN_ROWS 24
#define MAX_LOGPROBS 20
#define INPUT_KINDS 3

// How one row of logits becomes a token. `thread_pool.py` writes these, and reads the SamplerOutputs.
typedef struct {
  u64 seed;
  const struct Entry { i64 token; double value; } *bias, *counts;  // as in core/sampling.py
  const i32 *recent;
  const u32 *allowed;  // a bit for each token, or null
  double presence_penalty, frequency_penalty;
  i32 bias_size, counts_size, recent_size;
  i32 output, position, top_k, logprobs;  // `output` is the row; `logprobs` is -1 if none are wanted
  float temperature, top_p, min_p, repetition_penalty;
} Sampler;

typedef struct {
  i32 token;
  float logprob;
  struct { i32 token; float logprob; } best[MAX_LOGPROBS];
} SamplerOutput;

// The step's consecutive tokens of one sequence.
typedef struct {
  i32 first_row, rows, start;
  const i32 *block_tables;  // where each table starts, then the tables: the state slot, full attention's, each window's
  i32 certain;       // the positions from this one on are drafts
  i32 checkpoint_count;
  const i32 *checkpoints;  // each is a position, and then block tables that have only a state slot
} Chunk;

// A part of a layer's KV cache or other state: which of the sequence's tables or slot pages, and how far into the page.
typedef struct { i64 index, offset; } Location;

typedef struct {
  i32 threads, rows, outputs, chunks, runs, samples;
  i32 longest;  // of the sequences, in tokens
  i32 spans;    // how many bidirectional spans its chunks have
  char *pages;
  i64 page_bytes;
  const Sampler *sampler;
  SamplerOutput *sampler_output;
  i32 token[MAX_ROWS], position[MAX_ROWS];  // for each row
  const i32 *block_tables[MAX_ROWS];               // for each row, its chunk's
  i32 span_first[MAX_ROWS], span_last[MAX_ROWS];  // for each row: its span's positions, or else its own
  const float *token_inputs[INPUT_KINDS][MAX_ROWS];     // for each row, or null
  i32 logits_indices[MAX_ROWS];             // for each output, its row
  Chunk chunk[MAX_ROWS], run[MAX_ROWS];     // the runs are the chunks, cut to RUN_ROWS
} Step;

// A layer's part of the page that holds `position`.
INLINE u16 *page_at(const Step *step, const i32 *block_tables, const Location *location, int position) {
  const i32 page = block_tables[block_tables[1 + location->index] + position / PAGE_TOKENS];
  return (u16 *)(step->pages + page * step->page_bytes + location->offset);
}

// A row of a conv state, or a head of a recurrent state.
INLINE float *part_of(const Step *step, const i32 *block_tables, const Location *locations, int part) {
  const i32 page = block_tables[block_tables[0] + locations[part].index];
  return (float *)(step->pages + page * step->page_bytes + locations[part].offset);
}

INLINE int checkpoint_words(const i32 *block_tables) { return 2 + block_tables[1] - block_tables[0]; }

// The block tables of the checkpoint that takes the state from before `position`, or null.
INLINE const i32 *checkpoint_at(const Chunk *chunk, int position) {
  for (int i = 0; position % PAGE_TOKENS == 0 && i < chunk->checkpoint_count; i++) {
    const i32 *checkpoint = chunk->checkpoints + i * checkpoint_words(chunk->block_tables);
    if (*checkpoint == position) return checkpoint + 1;
  }
  return 0;
}

#define ROW(operand, stride, row) ((float *)((operand) + (i64)(row) * (stride)))

// A kernel divides its work into tasks, which any threads run in any order. No result depends on the division.
// `arg` holds the addresses of its operands, and `scratch` is `scratch_bytes` of the thread's own. It lasts from one
// of the thread's tasks to the next, and its first eight bytes are zero at the first of a phase.
int count_tasks(const Step *step, char *const *arg);
void run_task(const Step *step, char *const *arg, int task, void *scratch);
extern const i64 scratch_bytes;

// For kernels that work a row at a time: a few rows are not worth handing to another core.
INLINE int row_tasks(const Step *step, int rows) { return MIN(CEIL_DIV(rows, 4), 2 * step->threads); }
#define FOR_TASK_ROWS(row, rows) \
  for (i64 tasks = row_tasks(step, rows), row = (rows) * task / tasks, end = (rows) * (task + 1) / tasks; row < end; \
       row++)
