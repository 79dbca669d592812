// Holds the integer dot products of a target against plain arithmetic, on the processor that is about to use them.
#include "vector.h"

// The number of wrong sums.
int check(void) {
  int wrong = 0;
  u32 state = 1;
  for (int round = 0; round < 64; round++) {
    union { vi vector; i8 bytes[4 * LANES]; u8 codes[4 * LANES]; i16 pairs[2 * LANES]; } a, b, start;
    for (int i = 0; i < 4 * LANES; i++) {
      state = state * 1664525 + 1013904223;
      a.codes[i] = state >> 24, b.bytes[i] = MAX((i8)(state >> 16), -127), start.bytes[i] = state >> 8;
    }
    vi of_bytes = dot4(start.vector, a.vector, b.vector), of_pairs = dot2(start.vector, a.vector, b.vector);
    for (int lane = 0; lane < LANES; lane++) {
      i32 bytes = start.vector[lane], pairs = bytes;
      for (int i = 4 * lane; i < 4 * lane + 4; i++) bytes += (SIGNED_BYTES ? a.bytes[i] : a.codes[i]) * b.bytes[i];
      for (int i = 2 * lane; i < 2 * lane + 2; i++) pairs += a.pairs[i] * b.pairs[i];
      wrong += (bytes != of_bytes[lane]) + (pairs != of_pairs[lane]);
#if TARGET_I8MM
      i32 eight = start.vector[lane];
      for (int i = 0; i < 8; i++) eight += a.bytes[lane % 2 * 8 + i] * b.bytes[lane / 2 * 8 + i];
      wrong += eight != dot8_of_pairs(start.vector, a.vector, b.vector)[lane];
#endif
    }
  }
  return wrong;
}
