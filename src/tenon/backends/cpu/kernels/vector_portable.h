// The operations that differ between instruction sets, in plain C. This file says what each does.
#pragma once

INLINE vf fused(vf a, vf b, vf sum) { return a * b + sum; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }  // b, if either is NaN
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vi larger_int(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }

INLINE int any(vi mask) {
  i32 seen = 0;
  UNROLLED for (int lane = 0; lane < LANES; lane++) seen |= mask[lane];
  return seen != 0;
}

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

// To the nearest, and a tie to the even one.
INLINE vhalf to_bf16(vf x) {
  vu bits = (vu)choose(x == x, x, splat(__builtin_nanf("")));
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, vhalf);
}

// Each lane adds two products of bf16 numbers: the upper halves' first.
INLINE vf dot2_bf16(vf sum, vu a, vu b) {
  return fused((vf)(a << 16), (vf)(b << 16), fused((vf)(a & 0xffff0000), (vf)(b & 0xffff0000), sum));
}
