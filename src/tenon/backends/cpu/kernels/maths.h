// Elementary functions, to within about two units in the last place. Kernels link to no maths library.
#pragma once
#include "vector.h"

#define ROUNDER 0x1.8p23f  // adding this leaves the nearest integer in the low bits

INLINE vi nearest(vf x) { return (vi)((vu)(x + ROUNDER) - (vu)splat(ROUNDER)); }

// 0 below e^-87, so that no subnormal slows later arithmetic; e^88 at most.
INLINE vf exponential(vf x) {
  vi vanishes = x < -87.f;
  x = smaller(splat(88), larger(splat(-87), x));
  vf shifted = fused(x, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
  vf rest = fused(twos, splat(2.12194440e-4f), fused(twos, splat(-0.693359375f), x));  // ln 2, in two parts
  static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  vf sum = splat(1 / 5040.f);
  UNROLLED for (int i = 0; i < 7; i++) sum = fused(sum, rest, splat(taylor[i]));
  return choose(vanishes, splat(0), sum * (vf)(((vu)shifted + 127) << 23));
}

// For positive, normal numbers. With x = m 2^n and m near 1, log m = 2 atanh((m - 1) / (m + 1)).
INLINE vf logarithm(vf x) {
  vi twos = ((vi)x - (vi)splat(0.70710678f)) >> 23;
  vf m = (vf)((vu)x - ((vu)twos << 23)), z = (m - 1) / (m + 1), sum = splat(2 / 9.f);
  UNROLLED for (int odd = 7; odd > 0; odd -= 2) sum = fused(sum, z * z, splat(2.f / odd));
  return fused(to_float(twos), splat(0.69314718f), sum * z);
}

INLINE vf any_logarithm(vf x) {
  return choose(x == 0, splat(-INFINITY),
                choose((x > 0) & (x < INFINITY), logarithm(x), choose(x < 0, x * __builtin_nanf(""), x)));
}

// The quotient undoes the rounding of 1 + x.
INLINE vf logarithm_of_one_plus(vf x) { return choose(1 + x == 1, x, any_logarithm(1 + x) * (x / (1 + x - 1))); }

INLINE vf hyperbolic_tangent(vf x) {
  vf square = x * x, series = x + x * square * (-1 / 3.f + square * (2 / 15.f - square * (17 / 315.f)));
  return choose(square < 1 / 32.f, series, 1 - 2 / (exponential(2 * x) + 1));
}

INLINE vf square_root(vf x) {
  UNROLLED for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

INLINE vf maximum(vf x, vf limit) { return larger(limit, x); }  // in this order a NaN in x survives
INLINE vf minimum(vf x, vf limit) { return smaller(limit, x); }
INLINE vf where(vf condition, vf yes, vf no) { return choose(condition != 0, yes, no); }

// Larger for a larger score, and among equals for a lower index. NaN is the least, and -0 equals 0.
INLINE u64 rank_of(float score, u32 index) {
  u32 bits = ((vu)splat(score + 0.f))[0];
  return (u64)(score != score ? 0 : bits >> 31 ? ~bits : bits | 1u << 31) << 32 | (u32)~index;
}

INLINE void cosine_and_sine(double angle, float *cosine, float *sine) {
  double turns = angle * 0.15915494309189535;
  double x = (turns - (turns + 0x1.8p52 - 0x1.8p52)) * 3.141592653589793;  // half the angle, within a quarter turn
  double c = 1, s = 1;
  UNROLLED for (int n = 14; n > 0; n -= 2) {
    c = 1 - c * x * x * (1. / (n * (n - 1)));
    s = 1 - s * x * x * (1. / (n * (n + 1)));
  }
  s *= x;
  *cosine = c * c - s * s;
  *sine = 2 * s * c;
}
