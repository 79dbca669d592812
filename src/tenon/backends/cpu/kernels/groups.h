// A step's (row, chosen expert) pairs, sorted by expert.
#pragma once
#include "step.h"

#define ROWS (TAKEN ? step->outputs : step->rows)

#if EXPERTS
typedef struct { i32 expert, first, members; } Group;

typedef struct {
  i32 count;  // of the experts that have members
  Group group[EXPERTS];
  i32 member[];  // row * CHOSEN + which of its choices
} Groups;
#endif
