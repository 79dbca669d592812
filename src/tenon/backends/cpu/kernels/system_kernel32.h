// system.h for Windows.
#pragma once

#define INFINITE 0xffffffff
#define EAGAIN 11

void *CreateThread(void *, u64, void *(*)(void *), void *, u32, u32 *);
u32 WaitForSingleObject(void *, u32);
int CloseHandle(void *), SwitchToThread(void), QueryPerformanceCounter(i64 *), QueryPerformanceFrequency(i64 *);
void Sleep(u32), AcquireSRWLockExclusive(void **), ReleaseSRWLockExclusive(void **), WakeAllConditionVariable(void **);
int SleepConditionVariableSRW(void **, void **, u32, u32);

INLINE i64 now(void) {
  i64 ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  return ticks / rate * 1000000000 + ticks % rate * 1000000000 / rate;
}

// Returns an error number.
INLINE int start_thread(void **handle, void *(*run)(void *), void *argument) {
  *handle = CreateThread(0, 0, run, argument, 0, 0);
  return *handle ? 0 : EAGAIN;
}
INLINE void join_thread(void *handle) { WaitForSingleObject(handle, INFINITE), CloseHandle(handle); }
INLINE void yield_core(void) { SwitchToThread(); }
INLINE void nap(int milliseconds) { Sleep(milliseconds); }

typedef struct { _Alignas(64) void *lock; void *condition; } Monitor;
INLINE void monitor_init(Monitor *m) { m->lock = m->condition = 0; }
INLINE void monitor_destroy(Monitor *m) {}
INLINE void monitor_lock(Monitor *m) { AcquireSRWLockExclusive(&m->lock); }
INLINE void monitor_unlock(Monitor *m) { ReleaseSRWLockExclusive(&m->lock); }
INLINE void monitor_wait(Monitor *m) { SleepConditionVariableSRW(&m->condition, &m->lock, INFINITE, 0); }
INLINE void monitor_broadcast(Monitor *m) { WakeAllConditionVariable(&m->condition); }
