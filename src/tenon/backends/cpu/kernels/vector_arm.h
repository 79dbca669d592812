// vector_portable.h for ARM's NEON with dotprod. Its dot products take signed bytes on both sides.
#pragma once

INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }  // fmax would return a NaN in `a`
INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vi larger_int(vi a, vi b) { return (vi)choose(a > b, (vf)a, (vf)b); }

INLINE int any(vi mask) {
  __asm__("umaxv %s0, %0.4s" : "+w"(mask));
  return mask[0] != 0;
}

INLINE vf fused(vf a, vf b, vf sum) {
#if __has_builtin(__builtin_elementwise_fma)  // which may take a factor straight from a lane
  return __builtin_elementwise_fma(a, b, sum);
#else
  __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
#endif
}

INLINE vf from_f16(vhalf half) {
  vf result;
  __asm__("fcvtl %0.4s, %1.4h" : "=w"(result) : "w"(half));
  return result;
}

INLINE vhalf to_f16(vf x) {
  vhalf result;
  __asm__("fcvtn %0.4h, %1.4s" : "=w"(result) : "w"(x));
  return result;
}

INLINE vi look_up(const u8 *table, vi codes) {
  __asm__("tbl %0.16b, {%1.16b}, %0.16b" : "+w"(codes) : "w"(*(const vi *)table));
  return codes;
}

INLINE vi dot2(vi sum, vi a, vi b) {
  vi low, high;
  __asm__("smull %0.4s, %2.4h, %3.4h\nsmull2 %1.4s, %2.8h, %3.8h\naddp %0.4s, %0.4s, %1.4s"
          : "=&w"(low), "=&w"(high) : "w"(a), "w"(b));
  return sum + low;
}

INLINE vi dot4(vi sum, vi codes, vi x) {
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(x));
  return sum;
}

// The same, with one word of x in every lane.
INLINE vi dot4_by_word(vi sum, vi codes, vi x, int word) {
#define BY_WORD(n) \
  if (word == n) __asm__("sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(sum) : "w"(codes), "w"(x));
  BY_WORD(0) BY_WORD(1) BY_WORD(2) BY_WORD(3)
  return sum;
}

#if TARGET_I8MM
// Lane 2 i + j adds the products of the eight bytes in half i of x and in half j of the codes.
INLINE vi dot8_of_pairs(vi sum, vi codes, vi x) {
  __asm__("smmla %0.4s, %2.16b, %1.16b" : "+w"(sum) : "w"(codes), "w"(x));
  return sum;
}
#endif
