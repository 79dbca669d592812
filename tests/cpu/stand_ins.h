// AMX's instructions in plain C, as Intel's manual defines them. Where the processor would fault, these trap.
#pragma once
#include "vector.h"

// Each thread has its own in a processor, so the tests use one thread.
static TileSettings tile_shapes;
static union { i8 bytes[16][64]; i32 words[16][16]; float floats[16][16]; } tile_registers[8];

#define REQUIRE(condition) if (!(condition)) __builtin_trap()

static void configure_tiles(const void *settings) {
  copy_bytes(&tile_shapes, settings, 64);
  REQUIRE(tile_shapes.palette == 1 && !tile_shapes.first_row);
  for (int i = 0; i < 14; i++) REQUIRE(!tile_shapes.reserved[i]);
  for (int i = 0; i < 16; i++) {
    REQUIRE(tile_shapes.row_bytes[i] <= (i < 8 ? 64 : 0) && tile_shapes.rows[i] <= (i < 8 ? 16 : 0));
    REQUIRE(!tile_shapes.row_bytes[i] == !tile_shapes.rows[i]);
  }
  __builtin_memset(tile_registers, 0, sizeof tile_registers);
}

static void zero_tile(int tile) {
  REQUIRE(tile_shapes.palette && tile_shapes.rows[tile]);
  __builtin_memset(&tile_registers[tile], 0, sizeof tile_registers[tile]);
}

__attribute__((noinline)) static void move_tile(int tile, char *rows, i64 stride, int storing) {
  REQUIRE(tile_shapes.palette && tile_shapes.rows[tile] && tile_shapes.row_bytes[tile] % 4 == 0);
  for (int r = 0; r < tile_shapes.rows[tile]; r++)
    if (storing) copy_bytes(rows + r * stride, tile_registers[tile].bytes[r], tile_shapes.row_bytes[tile]);
    else copy_bytes(tile_registers[tile].bytes[r], rows + r * stride, tile_shapes.row_bytes[tile]);
}

__attribute__((noinline)) static void dot_tiles(int sums, int a, int b, int b_is_signed) {
  REQUIRE(tile_shapes.palette && sums != a && sums != b && a != b);
  REQUIRE(tile_shapes.rows[sums] == tile_shapes.rows[a] && tile_shapes.row_bytes[sums] == tile_shapes.row_bytes[b]);
  REQUIRE(tile_shapes.row_bytes[a] == 4 * tile_shapes.rows[b]);
  for (int m = 0; m < tile_shapes.rows[sums]; m++)
    for (int k = 0; k < tile_shapes.row_bytes[a]; k++)
      for (int n = 0; n < tile_shapes.row_bytes[sums] / 4; n++) {
        i8 code = tile_registers[b].bytes[k / 4][4 * n + k % 4];
        tile_registers[sums].words[m][n] += tile_registers[a].bytes[m][k] * (b_is_signed ? code : (u8)code);
      }
}

__attribute__((noinline)) static void dot_bf16_tiles(int sums, int a, int b) {
  REQUIRE(tile_shapes.palette && sums != a && sums != b && a != b);
  REQUIRE(tile_shapes.rows[sums] == tile_shapes.rows[a] && tile_shapes.rows[b] == 16);
  REQUIRE(tile_shapes.row_bytes[sums] == 64 && tile_shapes.row_bytes[a] == 64 && tile_shapes.row_bytes[b] == 64);
  for (int m = 0; m < tile_shapes.rows[sums]; m++) {
    vf even = {0}, odd = {0};
    for (int k = 0; k < 16; k++) {
      vu left = (vu)splat_int(tile_registers[a].words[m][k]), right = *(vu *)tile_registers[b].words[k];
      even += (vf)(left << 16) * (vf)(right << 16), odd += (vf)(left & 0xffff0000) * (vf)(right & 0xffff0000);
    }
    *(vf *)tile_registers[sums].floats[m] += even + odd;
  }
}

INLINE vi larger_pairs(vi a, vi b) { return (vi)choose((vi)((vpairs)a > (vpairs)b), (vf)a, (vf)b); }

#define CONFIGURE_TILES(settings) configure_tiles(&(settings))
#define RELEASE_TILES() (tile_shapes.palette = 0)
#define ZERO_TILE(tile) zero_tile(tile)
#define LOAD_TILE(tile, rows, stride) move_tile(tile, (char *)(rows), stride, 0)
#define STORE_TILE(tile, rows, stride) move_tile(tile, (char *)(rows), stride, 1)
#define DOT_UNSIGNED_TILE(sums, inputs, codes) dot_tiles(sums, inputs, codes, 0)
#define DOT_SIGNED_TILE(sums, inputs, codes) dot_tiles(sums, inputs, codes, 1)
#define DOT_BF16_TILE(sums, left, right) dot_bf16_tiles(sums, left, right)
