// One head's share of a page, in f16: its keys as [dim][PAGE_TOKENS], then its values as [PAGE_TOKENS][dim].
// Both of attention's products then run down the rows of a matrix, with no sum across lanes.
#pragma once
#include "step.h"

#define PADDED(dim) (CEIL_DIV(dim, LANES) * LANES)
#define HEAD_HALVES(dim) (PAGE_TOKENS * ((dim) + PADDED(dim)))

INLINE u16 *keys_of(const Step *step, char *layer, i64 page, int head, int dim) {
  return (u16 *)(layer + page * step->page_bytes) + (i64)head * HEAD_HALVES(dim);
}

INLINE u16 *values_after(u16 *keys, int dim) { return keys + PAGE_TOKENS * dim; }
