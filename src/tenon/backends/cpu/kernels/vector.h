// Vectors, and the few operations on them that differ between instruction sets. Kernels use nothing else of the CPU.
//
// Needs LANES, and one of TARGET_AVX512, TARGET_AVX2 and TARGET_PORTABLE. No system header is included, which keeps a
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

INLINE vf fused(vf a, vf b, vf sum) { return a * b + sum; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }  // b, if either is NaN
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vi larger_int(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }
INLINE int any(vi mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

INLINE vf from_f16(vhalf half) {
  vu bits = __builtin_convertvector(half, vu), size = (bits & 0x7fff) << 13;
  vf value = choose(size >= 0x7c00 << 13, (vf)(size | 0x7f800000), (vf)size * 0x1p112f);
  return (vf)((vu)value | (bits & 0x8000) << 16);
}

// For values within f16's range. Rounds to the nearest, ties to even.
INLINE vhalf to_f16(vf x) {
  vu size = (vu)x & 0x7fffffff;
  vu subnormal = (vu)((vf)size + 0.5f) - 0x3f000000;
  vu normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  vu bits = (vu)choose((vf)size < 0x1p-14f, (vf)subnormal, (vf)normal);
  return __builtin_convertvector(bits | ((vu)x >> 16 & 0x8000), vhalf);
}

INLINE vi low_of_pair(vi x) { return (vi)((vu)x << 16) >> 16; }

// In each lane, adds the products of two signed 16-bit numbers.
INLINE vi dot2(vi sum, vi a, vi b) { return sum + low_of_pair(a) * low_of_pair(b) + (a >> 16) * (b >> 16); }

// In each lane, adds the products of four unsigned bytes and four signed bytes (which are never -128).
INLINE vi dot4(vi sum, vi codes, vi x) {
  vi even = (vi)((vpairs)(codes & 0x00ff00ff) * ((vpairs)((vu)x << 8) >> 8));
  vi odd = (vi)((vpairs)(codes >> 8 & 0x00ff00ff) * ((vpairs)x >> 8));
  return sum + low_of_pair(even) + (even >> 16) + low_of_pair(odd) + (odd >> 16);
}

// Replaces each byte, which is below 16, by its entry in a table that is repeated to a vector's length.
INLINE vi look_up(const u8 *table, vi codes) {
  VECTOR(u8, 4 * LANES) bytes = (VECTOR(u8, 4 * LANES))codes;
  for (int i = 0; i < 4 * LANES; i++) bytes[i] = table[bytes[i]];
  return (vi)bytes;
}

#else  // x86: the same functions, an instruction each

#define INSTRUCTION(type, name, mnemonic) \
  INLINE type name(type a, type b) { \
    type result; \
    __asm__(mnemonic " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b)); \
    return result; \
  }
#define ACCUMULATE(mnemonic, sum, a, b) __asm__(mnemonic " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))

INSTRUCTION(vf, larger, "vmaxps")
INSTRUCTION(vf, smaller, "vminps")
INSTRUCTION(vi, larger_int, "vpmaxsd")
INSTRUCTION(vi, shuffle_bytes, "vpshufb")

INLINE vi look_up(const u8 *table, vi codes) { return shuffle_bytes(*(const vi *)table, codes); }

INLINE vf fused(vf a, vf b, vf sum) {
  ACCUMULATE("vfmadd231ps", sum, a, b);
  return sum;
}

INLINE vf from_f16(vhalf half) {
  vf result;
  __asm__("vcvtph2ps %1, %0" : "=v"(result) : "v"(half));
  return result;
}

INLINE vhalf to_f16(vf x) {
  vhalf result;
  __asm__("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(x));
  return result;
}

#if TARGET_AVX512

INLINE vi dot2(vi sum, vi a, vi b) {
  ACCUMULATE("vpdpwssd", sum, a, b);
  return sum;
}

INLINE vi dot4(vi sum, vi codes, vi x) {
  ACCUMULATE("vpdpbusd", sum, codes, x);
  return sum;
}

INLINE int any(vi mask) {
  u16 lanes;
  __asm__("vpmovd2m %1, %0" : "=k"(lanes) : "v"(mask));
  return lanes != 0;
}

#else  // AVX2 has no dot4. It multiplies bytes into pairs of 16-bit sums, which saturate.

INSTRUCTION(vi, multiply_pairs, "vpmaddwd")
INSTRUCTION(vi, multiply_bytes, "vpmaddubsw")
INSTRUCTION(vi, times_sign_of, "vpsignb")

// Byte `index` of each lane, as both of the lane's 16-bit numbers.
INLINE vi byte_in_both_halves(vi x, int index) { return shuffle_bytes(x, (LANE_NUMBERS % 4 * 4 + index) * 0x10001 | (i32)0x80008000); }

INLINE vi dot2(vi sum, vi a, vi b) { return sum + multiply_pairs(a, b); }
INLINE int any(vi mask) { return __builtin_ia32_movmskps256((vf)mask) != 0; }

#endif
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
