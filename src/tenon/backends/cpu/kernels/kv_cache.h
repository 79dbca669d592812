// A layer's part of a page of the KV cache, in f16 or in Q8_0.
//
// Each head has its keys as [dim][PAGE_TOKENS], then its values as [PAGE_TOKENS][dim]. Both of attention's matmuls
// then run down the rows of a matrix, with no sum across lanes. Where a key is its own value, the page just has rows
// of [heads][dim], and attention brings them into that form as it reads them.
//
// In Q8_0 those are bytes, and the head's f16 scales come first: a row of PAGE_TOKENS for each KEY_BLOCK dimensions of
// the keys, then one for the values. A key that is its own value stays f16.
#pragma once
#include "step.h"

#define PADDED(dim) (CEIL_DIV(dim, LANES) * LANES)
#define HEAD_HALVES(dim) (PAGE_TOKENS * ((dim) + PADDED(dim)))
#define KEY_BLOCK 32
#define Q8_SCALES(dim) (PAGE_TOKENS * (CEIL_DIV(dim, KEY_BLOCK) + 1))
#define Q8_HEAD_HALVES(dim) (Q8_SCALES(dim) + HEAD_HALVES(dim) / 2)

INLINE u16 *values_after(u16 *keys, int dim) { return keys + PAGE_TOKENS * dim; }

// Puts one vector of a token's key and value, from dimension `i` on.
INLINE void put_vectors(u16 *keys, int slot, int i, int dim, vhalf key, vhalf value) {
  UNROLLED for (int lane = 0; lane < LANES; lane++)
    if (dim % LANES == 0 || i + lane < dim) keys[(i + lane) * PAGE_TOKENS + slot] = key[lane];
  *(vhalf *)(values_after(keys, dim) + slot * PADDED(dim) + i) = value;
}

// Row `n` of a cache whose keys are its values.
INLINE vhalf *plain_row(const Step *step, const i32 *block_tables, const Location *location, int n, int stride,
                        int heads, int dim) {
  int position = (n + 1) * stride - 1;
  return (vhalf *)(page_at(step, block_tables, location, position) +
                   position % PAGE_TOKENS / stride * heads * PADDED(dim));
}
