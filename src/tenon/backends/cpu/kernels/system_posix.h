// system.h for Linux and macOS. The process's own C library supplies these functions.
#pragma once

#if __APPLE__
#define MONOTONIC_CLOCK 8  // CLOCK_UPTIME_RAW, as CLOCK_MONOTONIC counts whole microseconds there
#else
#define MONOTONIC_CLOCK 1
#endif

typedef struct { _Alignas(64) char opaque[128]; } Opaque;
typedef struct { long seconds, nanoseconds; } Time;
int pthread_create(void **, const void *, void *(*)(void *), void *), pthread_join(void *, void **);
int pthread_mutex_init(Opaque *, const void *), pthread_mutex_lock(Opaque *), pthread_mutex_unlock(Opaque *);
int pthread_cond_init(Opaque *, const void *), pthread_cond_wait(Opaque *, Opaque *), pthread_cond_broadcast(Opaque *);
int pthread_mutex_destroy(Opaque *), pthread_cond_destroy(Opaque *);
int sched_yield(void), clock_gettime(int, Time *), usleep(unsigned);

INLINE i64 now(void) {
  Time time;
  clock_gettime(MONOTONIC_CLOCK, &time);
  return time.seconds * 1000000000 + time.nanoseconds;
}

// Returns an error number.
INLINE int start_thread(void **handle, void *(*run)(void *), void *argument) {
  return pthread_create(handle, 0, run, argument);
}
INLINE void join_thread(void *handle) { pthread_join(handle, 0); }
INLINE void yield_core(void) { sched_yield(); }
INLINE void nap(int milliseconds) { usleep(1000 * milliseconds); }

typedef struct { Opaque mutex, condition; } Monitor;
INLINE void monitor_init(Monitor *m) { pthread_mutex_init(&m->mutex, 0), pthread_cond_init(&m->condition, 0); }
INLINE void monitor_destroy(Monitor *m) { pthread_cond_destroy(&m->condition), pthread_mutex_destroy(&m->mutex); }
INLINE void monitor_lock(Monitor *m) { pthread_mutex_lock(&m->mutex); }
INLINE void monitor_unlock(Monitor *m) { pthread_mutex_unlock(&m->mutex); }
INLINE void monitor_wait(Monitor *m) { pthread_cond_wait(&m->condition, &m->mutex); }
INLINE void monitor_broadcast(Monitor *m) { pthread_cond_broadcast(&m->condition); }
