// A step's pairs of a token and a slot, sorted by expert. A pair is numbered token * CHOSEN + slot.
#pragma once

// Up to TOKENS neighbours in that order, which have one expert. The groups after the last have a count of 0.
struct alignas(16) Group {
    int expert, first, count, unused;
};
