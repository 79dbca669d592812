// The threads that walk a step's phases.
//
// Each thread has a queue of tasks, and steals from the others' when its own is empty. A phase ends when its tasks are
// done, not when every thread has checked in, so a thread that the system has put aside holds nobody up unless it is in
// the middle of a task. Whoever finishes the last task starts the next phase.
#define EXPERTS 1  // the pool reads only the start of `Groups`
#include "moe_sort.h"
#include "system.h"

#define MAX_THREADS 256
#define SPIN_NS 30000      // a wait spins this long, as most end sooner than a sleeping thread could be woken,
#define YIELD_NS 1000000   // then offers its core to others, and after this long sleeps
#define MOVE_NS 2000000    // a thread changes its core at most this often
#define AHEAD_BYTES 262144 // how much of its next weights a waiting thread fetches: half of a small second cache

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define ADD(x, amount) __atomic_add_fetch(&(x), amount, __ATOMIC_SEQ_CST)

// `thread_pool.py` writes these.
// The next matmul has a task for each panel of a stream, and of each expert that was chosen.
typedef struct {
  const char *weights;
  const Groups *groups;  // if they are experts
  i64 streams, panels, panel_bytes;
} Upcoming;

typedef struct {
  int (*count_tasks)(const Step *, char *const *);
  void (*run_task)(const Step *, char *const *, int, void *);
  char *const *arg;
  Upcoming next;
} Phase;

// One word, so that a single compare-and-swap claims a task and tells which phase it is of.
typedef union {
  u64 word;
  struct { u64 front : 24, back : 24, phase : 16; };
} Queue;

typedef struct {
  _Alignas(128) u64 queue;
  _Alignas(128) struct Pool *pool;
  void *handle, *scratch;
  const char *ahead, *ahead_end;  // in the first stream
  i64 streams, stream_bytes, moved_at;
} Thread;

typedef struct Pool {
  _Alignas(128) i32 unfinished;  // tasks of the current phase
  _Alignas(128) i32 step_done, stopping, sleepers;
  _Alignas(128) const Phase *phase;
  i32 phases, started, cpu[MAX_THREADS];  // where each thread was last seen
  Monitor monitor;
  Thread thread[MAX_THREADS];  // the first is the caller
  Step step;
} Pool;

const i64 pool_bytes = sizeof(Pool);

static void wake_sleepers(Pool *pool) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);  // a sleeper counts itself and then looks for news; we do the reverse
  if (!LOAD(pool->sleepers)) return;
  monitor_lock(&pool->monitor);
  STORE(pool->sleepers, 0);
  monitor_unlock(&pool->monitor);
  monitor_broadcast(&pool->monitor);
  yield_core();  // one that woke on this core can then leave it
}

// Linux often wakes a thread on its waker's core, and may leave the two there for seconds while another core idles.
// So a worker that finds itself sharing one moves away. Nothing stays pinned.
static void keep_apart(Pool *pool, Thread *me) {
#if __linux__
  int sched_getcpu(void), sched_getaffinity(int, u64, u64 *), sched_setaffinity(int, u64, const u64 *);
  int own = me - pool->thread, cpu = sched_getcpu(), shared = 0;
  if (LOAD(pool->cpu[own]) != cpu) STORE(pool->cpu[own], cpu);
  for (int t = 0; t < own; t++) shared |= LOAD(pool->cpu[t]) == cpu;
  if (!shared || now() - me->moved_at < MOVE_NS) return;
  me->moved_at = now();
  u64 allowed[16], elsewhere[16];
  if (sched_getaffinity(0, sizeof allowed, allowed)) return;
  copy_bytes(elsewhere, allowed, sizeof allowed);
  for (int t = 0; t < pool->step.threads; t++) {
    u32 taken = LOAD(pool->cpu[t]);
    if (taken < 8 * sizeof allowed) elsewhere[taken / 64] &= ~(1ull << taken % 64);
  }
  if (!sched_setaffinity(0, sizeof elsewhere, elsewhere)) sched_setaffinity(0, sizeof allowed, allowed);
#endif
}

// Runs phases from `index` on until one has work to share, and deals that out.
static void start_phase(Pool *pool, Thread *me, int index) {
  const Step *step = &pool->step;
  for (; index < pool->phases; index++) {
    const Phase *phase = &pool->phase[index];
    i64 tasks = phase->count_tasks(step, phase->arg);
    *(i64 *)me->scratch = 0;
    if (tasks == 1) phase->run_task(step, phase->arg, 0, me->scratch);
    if (tasks <= 1) continue;
    STORE(pool->unfinished, tasks);
    for (int t = 0; t < step->threads; t++) {
      Queue share = {.front = tasks * t / step->threads, .back = tasks * (t + 1) / step->threads, .phase = index};
      STORE(pool->thread[t].queue, share.word);
    }
    break;
  }
  if (index == pool->phases) STORE(pool->step_done, 1);
  wake_sleepers(pool);
}

// An owner takes from the front and a thief from the back, so that the owner reads its weights in one stream.
static int claim(Thread *owner, int stealing, int *phase) {
  Queue seen = {LOAD(owner->queue)};
  while (seen.front < seen.back) {
    Queue rest = seen;
    int task = stealing ? --rest.back : rest.front++;
    if (__atomic_compare_exchange_n(&owner->queue, &seen.word, rest.word, 0, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
      *phase = rest.phase;
      return task;
    }
  }
  return -1;
}

// Finds the weights that the thread will be dealt first.
static void look_ahead(Thread *me, const Upcoming *next, int own, int threads) {
  i64 tasks = next->panels * (next->groups ? next->groups->count : 1);
  i64 first = tasks * own / threads, end = tasks * (own + 1) / threads;
  me->ahead_end = me->ahead = 0;
  if (first == end) return;
  const Group *groups = next->groups ? next->groups->group : 0;
  i64 expert = groups ? groups[first / next->panels].expert : 0, panel = first % next->panels;
  me->streams = next->streams, me->stream_bytes = next->panels * next->panel_bytes;
  me->ahead = next->weights + expert * me->streams * me->stream_bytes + panel * next->panel_bytes;
  i64 share_bytes = MIN(end - first, next->panels - panel) * next->panel_bytes;
  me->ahead_end = me->ahead + MIN(AHEAD_BYTES / me->streams, share_bytes);
}

static void work(Pool *pool, Thread *me) {
  int threads = pool->step.threads, own = me - pool->thread;
  for (;;) {
    keep_apart(pool, me);
    int done = 0, index = 0;
    *(i64 *)me->scratch = 0;
    for (int other = 0; other < threads; other++)
      for (int task; (task = claim(&pool->thread[(own + other) % threads], other, &index)) >= 0; done++)
        pool->phase[index].run_task(&pool->step, pool->phase[index].arg, task, me->scratch);
    if (!done) return;
    look_ahead(me, &pool->phase[index].next, own, threads);
    if (ADD(pool->unfinished, -done)) return;
    start_phase(pool, me, index + 1);
  }
}

static int has_news(Pool *pool, Thread *me) {
  Queue queue = {LOAD(me->queue)};
  return queue.front < queue.back || (me == pool->thread ? LOAD(pool->step_done) : LOAD(pool->stopping));
}

static void await_news(Pool *pool, Thread *me) {
  for (i64 spins = 1, since = 0, waited = 0; !has_news(pool, me); spins++) {
    if (me->ahead < me->ahead_end) {
      for (i64 stream = 0; stream < me->streams; stream++) prefetch(me->ahead + stream * me->stream_bytes, 128);
      me->ahead += 128;
    } else if (waited < SPIN_NS) {
#if __x86_64__
      __builtin_ia32_pause();
#endif
      if (spins % 64 == 0) waited = since ? now() - since : (since = now(), 0);
    } else if (waited < YIELD_NS) {
      yield_core();
      waited = now() - since;
    } else {
      monitor_lock(&pool->monitor);
      ADD(pool->sleepers, 1);
      if (!has_news(pool, me)) monitor_wait(&pool->monitor);
      monitor_unlock(&pool->monitor);
      since = waited = 0;
    }
  }
}

static void *serve(void *thread) {
  Thread *me = thread;
  for (Pool *pool = me->pool; !LOAD(pool->stopping); await_news(pool, me)) work(pool, me);
  return 0;
}

// `pool` is zeroed memory at first. Starts threads up to `end`, which inherit the caller's affinity mask. Returns an
// error number, after which the pool must still be stopped.
int start_pool(Pool *pool, int threads, char *scratch, i64 scratch_stride, int end) {
  if (!pool->started) pool->step.threads = threads, monitor_init(&pool->monitor);
  for (int t = pool->started; t < end; t++) {
    Thread *thread = &pool->thread[t];
    thread->pool = pool, thread->scratch = scratch + t * scratch_stride;
    int error = t ? start_thread(&thread->handle, serve, thread) : 0;
    if (error) return error;
    pool->started++;
  }
  return 0;
}

void stop_pool(Pool *pool) {
  STORE(pool->stopping, 1);
  wake_sleepers(pool);
  for (int t = 1; t < pool->started; t++) join_thread(pool->thread[t].handle);
  monitor_destroy(&pool->monitor);
}

// What `thread_pool.py` writes for each chunk.
// Its tokens, block tables, checkpoints, bidirectional spans and inputs follow.
typedef struct { i32 start, rows, outputs, drafts, table_words, checkpoints, spans, inputs; } Header;
typedef struct { i32 start, stop; } Span;
typedef struct { i32 kind, first, rows, width; u32 address[2]; } TokenInput;

static const i32 *read_chunk(Step *step, Chunk *chunk, const Header *header) {
  const i32 *tokens = (const i32 *)(header + 1), *block_tables = tokens + header->rows;
  const i32 start = header->start, rows = header->rows;
  const i32 *checkpoints = block_tables + header->table_words;
  const Span *spans = (const Span *)(checkpoints + header->checkpoints * checkpoint_words(block_tables));
  const TokenInput *input = (const TokenInput *)(spans + header->spans);
  step->longest = MAX(step->longest, start + rows), step->spans += header->spans;
  *chunk =
      (Chunk){step->rows, rows, start, block_tables, start + rows - header->drafts, header->checkpoints, checkpoints};
  for (int i = 0; i < rows; i++) {
    int row = step->rows++, position = start + i;
    step->token[row] = tokens[i], step->block_tables[row] = block_tables;
    step->position[row] = step->span_first[row] = step->span_last[row] = position;
    for (const Span *span = spans; span < spans + header->spans; span++)
      if (span->start <= position && position < span->stop)
        step->span_first[row] = span->start, step->span_last[row] = span->stop - 1;
    for (int kind = 0; kind < INPUT_KINDS; kind++) step->token_inputs[kind][row] = 0;
    if (i >= rows - header->outputs) step->logits_indices[step->outputs++] = row;
    if (i % RUN_ROWS == 0) step->run[step->runs++] = (Chunk){row, MIN(RUN_ROWS, rows - i), position, block_tables};
  }
  for (const TokenInput *end = input + header->inputs; input < end; input++) {
    const float *values = (const float *)(input->address[0] | (u64)input->address[1] << 32);
    for (i64 i = 0; i < input->rows; i++)
      step->token_inputs[input->kind][chunk->first_row + input->first + i] = values + i * input->width;
  }
  return (const i32 *)input;
}

static void read_chunks(Step *step, const i32 *message) {
  step->rows = step->outputs = step->runs = step->longest = step->spans = 0;
  step->chunks = *message++;
  for (int c = 0; c < step->chunks; c++) message = read_chunk(step, &step->chunk[c], (const Header *)message);
}

void set_pages(Pool *pool, char *pages, i64 page_bytes) {
  pool->step.pages = pages, pool->step.page_bytes = page_bytes;
}

void run_step(Pool *pool, const Phase *phase, int phases, const i32 *chunks, const Sampler *sampler, int samples,
              SamplerOutput *choice) {
  Step *step = &pool->step;
  read_chunks(step, chunks);
  step->sampler = sampler, step->samples = samples, step->sampler_output = choice;
  pool->phase = phase, pool->phases = phases;
  STORE(pool->step_done, 0);
  start_phase(pool, pool->thread, 0);
  for (; !LOAD(pool->step_done); await_news(pool, pool->thread)) work(pool, pool->thread);
}
