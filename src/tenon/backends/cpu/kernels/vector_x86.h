// vector_portable.h for x86, an instruction each.
#pragma once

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
INSTRUCTION(vf, pick_lanes, "vpermps")  // the lowest bits of a's lanes choose among b's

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

INLINE int any(vi mask) {
#if LANES == 16
  u16 lanes;
  __asm__("vpmovd2m %1, %0" : "=k"(lanes) : "v"(mask));
  return lanes != 0;
#else
  return __builtin_ia32_movmskps256((vf)mask) != 0;
#endif
}

#if TARGET_AVX2  // It has no dot4: see linear_avx2.c.

INSTRUCTION(vi, multiply_pairs, "vpmaddwd")
INSTRUCTION(vi, multiply_bytes, "vpmaddubsw")
INSTRUCTION(vi, narrow_words, "vpackssdw")
INSTRUCTION(vi, narrow_pairs, "vpacksswb")

// All their numbers in order, a byte each.
INLINE vi to_bytes(vi a, vi b, vi c, vi d) {
  vi mixed = narrow_pairs(narrow_words(a, b), narrow_words(c, d));
  return __builtin_shufflevector(mixed, mixed, 0, 4, 1, 5, 2, 6, 3, 7);
}

INLINE vi dot2(vi sum, vi a, vi b) { return sum + multiply_pairs(a, b); }

// Byte `index` of each lane, as both of the lane's 16-bit numbers.
INLINE vi byte_in_both_halves(vi x, int index) {
  return shuffle_bytes(x, (LANE_NUMBERS % 4 * 4 + index) * 0x10001 | (i32)0x80008000);
}

#else

#if TARGET_AVX_VNNI
#define ENCODING "%{vex%} "  // without it, an assembler writes the instruction of the same name in AVX-512
#else
#define ENCODING
#endif

INLINE vi dot2(vi sum, vi a, vi b) {
  ACCUMULATE(ENCODING "vpdpwssd", sum, a, b);
  return sum;
}

INLINE vi dot4(vi sum, vi codes, vi x) {
  ACCUMULATE(ENCODING "vpdpbusd", sum, codes, x);
  return sum;
}

#endif

#if TARGET_AVX512_BF16

INLINE vhalf to_bf16(vf x) {
  vhalf result;
  __asm__("vcvtneps2bf16 %1, %0" : "=v"(result) : "v"(x));
  return result;
}

INLINE vf dot2_bf16(vf sum, vu a, vu b) {
  ACCUMULATE("vdpbf16ps", sum, a, b);
  return sum;
}

#endif

#if TARGET_AMX  // A tile register holds up to 16 rows of 64 bytes. `tile` is its number, as a literal.

INSTRUCTION(vi, larger_pairs, "vpmaxsw")

#define CONFIGURE_TILES(settings) __asm__ volatile("ldtilecfg %0" ::"m"(settings))
#define RELEASE_TILES() __asm__ volatile("tilerelease")
#define ZERO_TILE(tile) ({ __asm__ volatile("tilezero %%tmm" #tile ::); })
#define LOAD_TILE(tile, rows, stride) \
  ({ __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(rows), "r"((i64)(stride)) : "memory"); })
#define STORE_TILE(tile, rows, stride) \
  ({ __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(rows), "r"((i64)(stride)) : "memory"); })

// Row r of `sums` += dot4 of each row q of `codes` with word q of row r of `inputs`. The inputs are signed.
#define DOT_UNSIGNED_TILE(sums, inputs, codes) \
  ({ __asm__ volatile("tdpbsud %%tmm" #codes ", %%tmm" #inputs ", %%tmm" #sums ::); })
#define DOT_SIGNED_TILE(sums, inputs, codes) \
  ({ __asm__ volatile("tdpbssd %%tmm" #codes ", %%tmm" #inputs ", %%tmm" #sums ::); })
// The same with words that are pairs of bf16, and sums in f32.
#define DOT_BF16_TILE(sums, left, right) \
  ({ __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums ::); })

#endif
