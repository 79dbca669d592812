// GGUF's blocks -> panels, with nothing lost. This is the only kernel that knows one GGUF type from another.
#include "panel_int.h"

enum { FACTOR_BYTES = sizeof(Factors) / LANES };

// A block with every integer in a byte of its own, and in the order of the columns.
typedef struct {
  u32 scale, minimum;
  u8 group_scales[32];  // the groups' scales, then their minimums
  u8 codes[SPAN];
} Block;

INLINE u16 half_at(const u8 *bytes) { return bytes[0] | bytes[1] << 8; }

// The scale and any minimum of a block that starts with them.
INLINE void read_factors(const u8 *bytes, Block *block) {
  copy_bytes(&block->scale, bytes, FACTOR_BYTES);
  if (MINIMUM) copy_bytes(&block->minimum, bytes + FACTOR_BYTES, FACTOR_BYTES);
}

// GGUF's usual packing: in each run of `run` bytes, the lowest `width` bits of all come first, then the next bits, and
// so on. Adds such fields to `count` integers, from bit `to` up.
INLINE void spread(u8 *restrict out, const u8 *restrict bytes, int count, int run, int width, int to) {
  int fields = 8 / width;
  UNROLLED for (int part = 0; part < count / run; part++)
    for (int i = 0; i < run; i++)
      out[part * run + i] |= (bytes[part / fields * run + i] >> part % fields * width & ((1 << width) - 1)) << to;
}

// Adds a fifth bit to 32 codes, from 32 bits in a row.
INLINE void spread_fifth_bits(u8 *codes, const u8 *bytes) {
  UNROLLED for (int part = 0; part < 4; part++) {
    u64 eight, own_bit = bytes[part] * 0x0101010101010101u & 0x8040201008040201u;
    copy_bytes(&eight, codes + 8 * part, 8);
    eight |= (own_bit + 0x7f7f7f7f7f7f7f7fu) >> 3 & 0x1010101010101010u;
    copy_bytes(codes + 8 * part, &eight, 8);
  }
}

#define NEGATED 0x8000  // K-quants subtract their minimum

INLINE void read_block(const u8 *restrict bytes, Block *restrict block) {
  u8 *codes = block->codes, *scales = block->group_scales;
#if FORMAT_Q8_0 || FORMAT_Q8_AFFINE || FORMAT_Q8_ZERO
  read_factors(bytes, block);
  for (int i = 0; i < 32; i++) codes[i] = bytes[BLOCK_BYTES - 32 + i] + ZERO;
#elif FORMAT_MXFP4
  read_factors(bytes, block);
  spread(codes, bytes + 1, 32, 16, 4, 0);
#elif FORMAT_Q4_0 || FORMAT_Q4_1 || FORMAT_Q5_0 || FORMAT_Q5_1 || FORMAT_Q6_AFFINE || FORMAT_IQ4_NL
  read_factors(bytes, block);
  spread(codes, bytes + BLOCK_BYTES - 16, 32, 16, 4, 0);
  if (BITS == 5) spread_fifth_bits(codes, bytes + BLOCK_BYTES - 20);
  if (BITS == 6) spread(codes, bytes + BLOCK_BYTES - 24, 32, 8, 2, 4);
#elif FORMAT_Q2_K
  spread(scales, bytes, 32, 16, 4, 0);
  spread(codes, bytes + 16, 256, 32, 2, 0);
  block->scale = half_at(bytes + 80), block->minimum = half_at(bytes + 82) ^ NEGATED;
#elif FORMAT_Q3_K
  spread(codes, bytes, 256, 32, 1, 2);
  spread(codes, bytes + 32, 256, 32, 2, 0);
  spread(scales, bytes + 96, 16, 8, 4, 0);
  spread(scales, bytes + 104, 16, 4, 2, 4);
  block->scale = half_at(bytes + 108);
#elif FORMAT_Q4_K || FORMAT_Q5_K
  block->scale = half_at(bytes), block->minimum = half_at(bytes + 2) ^ NEGATED;
  for (int i = 0; i < 4; i++) {
    u8 scale = bytes[4 + i], minimum = bytes[8 + i], rest = bytes[12 + i];
    scales[i] = scale & 63, scales[4 + i] = (rest & 15) | scale >> 6 << 4;
    scales[8 + i] = minimum & 63, scales[12 + i] = rest >> 4 | minimum >> 6 << 4;
  }
  spread(codes, bytes + BLOCK_BYTES - 128, 256, 32, 4, 0);
  if (BITS == 5) spread(codes, bytes + 16, 256, 32, 1, 4);
#elif FORMAT_Q4_K128  // the span's minimum is its scale negated, and each group multiplies that by the zero point
  read_factors(bytes, block);
  Factors zero_point = {0};
  copy_bytes(&zero_point, &block->minimum, FACTOR_BYTES);
  for (int i = 0; i < GROUPS; i++) scales[i] = 1, scales[GROUPS + i] = (int)load_factors(&zero_point)[0];
  block->minimum = block->scale ^ 1u << (8 * FACTOR_BYTES - 1);
  spread(codes, bytes + BLOCK_BYTES - 64, 128, 16, 4, 0);
#elif FORMAT_Q6_K
  spread(codes, bytes, 256, 64, 4, 0);
  spread(codes, bytes + 128, 256, 32, 2, 4);
  for (int i = 0; i < 16; i++) scales[i] = bytes[192 + i] + SCALE_ZERO;
  block->scale = half_at(bytes + 208);
#elif FORMAT_IQ4_XS
  block->scale = half_at(bytes);
  spread(scales, bytes + 2, 8, 1, 2, 4);
  spread(scales, bytes + 4, 8, 1, 4, 0);
  spread(codes, bytes + 8, 256, 16, 4, 0);
#else
#error no reader for this format
#endif
}

// The inverse of `quad`, for one lane.
INLINE void write_quads(vu *vectors, int lane, const u8 *bytes, int quads, int bits) {
  int low = LOW_BITS(bits), high = bits - low;
  u32 words[8] = {0};
  UNROLLED for (int i = 0; i < quads; i++) {
    u32 four;
    copy_bytes(&four, bytes + 4 * i, 4);
    words[i * low / 8] |= (four & ((1u << low) - 1) * 0x01010101u) << i * low % 8;
    if (high)
      words[LOW_VECTORS(quads, bits) + i * high / 8] |=
          (four >> low & ((1u << high) - 1) * 0x01010101u) << i * high % 8;
  }
  UNROLLED for (int i = 0; i < VECTORS(quads, bits); i++) copy_bytes((char *)&vectors[i] + 4 * lane, &words[i], 4);
}

// Moves a unit's codes to their PAIRED places.
INLINE void pair_codes(vu *unit) {
  i32 words[LANES][UNIT / 4];
  UNROLLED for (int q = 0; q < UNIT / 4; q++)
    for (int lane = 0; lane < LANES; lane++)
      words[LANE_OF(q, lane)][QUAD_OF(q, lane)] = quad(unit, q, UNIT / 4, BITS)[lane];
  for (int lane = 0; lane < LANES; lane++) write_quads(unit, lane, (const u8 *)words[lane], UNIT / 4, BITS);
}

// `panels` is zeroed, and starts at the first of these rows.
void pack(const u8 *restrict source, i64 rows, i64 columns, Span *restrict panels) {
  i64 spans = columns / SPAN;
  for (i64 first = 0; first < rows; first += PANEL_ROWS)
    for (i64 s = 0; s < spans; s++, panels++) {
      for (int row = 0; row < MIN(PANEL_ROWS, rows - first); row++) {
        Block block = {0};
        read_block(source + ((first + row) * spans + s) * BLOCK_BYTES, &block);
        int w = row / LANES, lane = row % LANES;
        copy_bytes((char *)panels->scale + FACTOR_BYTES * row, &block.scale, FACTOR_BYTES);
#if MINIMUM
        copy_bytes((char *)panels->minimum + FACTOR_BYTES * row, &block.minimum, FACTOR_BYTES);
#endif
#if GROUPS > 1
        write_quads(panels->group_scales[w], lane, block.group_scales, SCALE_QUADS, SCALE_BITS);
#endif
        for (int unit = 0; unit < SPAN / UNIT; unit++)
          write_quads(panels->codes[unit][w], lane, block.codes + unit * UNIT, UNIT / 4, BITS);
      }
      for (int i = 0; PAIRED && i < SPAN / UNIT * WIDE; i++) pair_codes(panels->codes[i / WIDE][i % WIDE]);
    }
}

_Static_assert(sizeof(Span) == SPAN_BYTES * PANEL_ROWS, "layouts.py must agree on the size");
