// Vectors. Kernels use nothing of the CPU but these, and the few operations on them in vector_*.h.
//
// Needs LANES, and TARGET_ with the name of one of target.py's. No system header is included, which keeps a
// compilation short. The compiler may not fuse or reorder float arithmetic, so the source fixes every rounding.
#pragma once

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

#ifndef TARGET_AVX2
#define TARGET_AVX2 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define ROLLED _Pragma("GCC unroll 1")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define INFINITY __builtin_inff()
#define copy_bytes __builtin_memcpy

// Any address may be read as one of these: *(vf *)pointer. A cast between two of one size keeps the bits.
#define VECTOR(type, count) type __attribute__((vector_size(sizeof(type) * (count)), aligned(1), may_alias))
typedef VECTOR(float, LANES) vf;
typedef VECTOR(i32, LANES) vi;
typedef VECTOR(u32, LANES) vu;
typedef VECTOR(i16, 2 * LANES) vpairs;  // two 16-bit numbers in each lane
typedef VECTOR(u16, LANES) vhalf;
typedef VECTOR(i8, LANES) vbyte;

typedef struct { u8 palette, first_row, reserved[14]; u16 row_bytes[16]; u8 rows[16]; } TileSettings;  // of AMX

#if LANES == 16
#define EACH_LANE(f, n) \
  f(0, n), f(1, n), f(2, n), f(3, n), f(4, n), f(5, n), f(6, n), f(7, n), \
  f(8, n), f(9, n), f(10, n), f(11, n), f(12, n), f(13, n), f(14, n), f(15, n)
#elif LANES == 8
#define EACH_LANE(f, n) f(0, n), f(1, n), f(2, n), f(3, n), f(4, n), f(5, n), f(6, n), f(7, n)
#else
#define EACH_LANE(f, n) f(0, n), f(1, n), f(2, n), f(3, n)
#endif
#define SAME(lane, n) (n)
#define PARTNER(lane, n) ((lane) ^ (n) % LANES)
#define LANE_NUMBERS ((vi){EACH_LANE(PARTNER, 0)})
#define SWAPPED(v, distance) __builtin_shufflevector(v, v, EACH_LANE(PARTNER, distance))

INLINE vf splat(float x) { return (vf){EACH_LANE(SAME, x)}; }
INLINE vi splat_int(i32 x) { return (vi){EACH_LANE(SAME, x)}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

INLINE vi splat_word(const void *address) {
  i32 word;
  copy_bytes(&word, address, 4);
  return splat_int(word);
}

#if TARGET_PORTABLE
#include "vector_portable.h"
#elif TARGET_NEON || TARGET_I8MM
#include "vector_arm.h"
#else
#include "vector_x86.h"
#endif

INLINE vf load_f16(const vhalf *address) {
// Zen 3 converts from memory without delaying multiplications, but not from a register.
#if TARGET_AVX2 || TARGET_AVX_VNNI
  vf result;
  __asm__("vcvtph2ps %1, %0" : "=v"(result) : "m"(*address));
  return result;
#else
  return from_f16(*address);
#endif
}

// Between numbers of 32 and of 8 bits. For AVX-512, GCC would move them one at a time.
#if LANES == 16 && !TARGET_PORTABLE
INLINE vbyte narrowed(vi x) {
  vbyte result;
  __asm__("vpmovdb %1, %0" : "=v"(result) : "v"(x));
  return result;
}
INLINE vi load_bytes(const vbyte *address) {
  vi result;
  __asm__("vpmovsxbd %1, %0" : "=v"(result) : "m"(*address));
  return result;
}
#else
INLINE vbyte narrowed(vi x) { return __builtin_convertvector(x, vbyte); }
INLINE vi load_bytes(const vbyte *address) { return __builtin_convertvector(*address, vi); }
#endif

// Combines all lanes in a fixed order, and leaves the result in every lane.
#define ACROSS_LANES(type, name, combine) \
  INLINE type name(type v) { \
    if (LANES > 8) v = combine(v, SWAPPED(v, 8)); \
    if (LANES > 4) v = combine(v, SWAPPED(v, 4)); \
    v = combine(v, SWAPPED(v, 2)); \
    return combine(v, SWAPPED(v, 1)); \
  }
#define PLUS(a, b) ((a) + (b))
ACROSS_LANES(vf, lanes_sum, PLUS)
ACROSS_LANES(vi, lanes_sum_int, PLUS)
ACROSS_LANES(vf, lanes_max, larger)
ACROSS_LANES(vi, lanes_max_int, larger_int)

// The first `count` lanes only, for rows that are not whole vectors. The others load as zero.
INLINE vf load_some(const float *values, int count) {
  if (count >= LANES) return *(const vf *)values;
  vf x = {0};
  copy_bytes(&x, values, 4 * count);
  return x;
}

INLINE void store_some(float *values, vf x, int count) {
  if (count >= LANES) *(vf *)values = x;
  else copy_bytes(values, &x, 4 * count);
}

INLINE void prefetch(const void *start, int bytes) {
  UNROLLED for (int line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)start + line);
}

// Into the second cache, for more than the first would hold.
INLINE void prefetch_far(const void *start, int bytes) {
  UNROLLED for (int line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)start + line, 0, 2);
}

// Takes lines from the other cores, many at once. Plain stores would wait for one line after another.
INLINE void prefetch_to_write(void *start, int bytes) {
  for (int line = 0; line < bytes; line += 64)
#if __x86_64__  // a processor that lacks it takes it for a no-op, but compilers need a flag for it
    __asm__ volatile("prefetchw (%0)" ::"r"((char *)start + line));
#else
    __builtin_prefetch((char *)start + line, 1);
#endif
}
