// Finds whether an MXFP4 matrix has a scale of 2 or more. A thread has eight scales.
#include "common.cuh"

struct Args {
    u32* found;  // is set to 1 if so
    const u8* matrix;
    i64 units;
};

constexpr int SCALE_BYTES = 128, OCTETS = SCALE_BYTES / 16;  // at the end of a unit

KERNEL(1) {
    const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x, unit = index / OCTETS;
    if (unit >= args.units) return;
    const Octet scales = load_as<Octet>(args.matrix + (unit + 1) * UNIT_BYTES - SCALE_BYTES + index % OCTETS * 16);
    if ((scales.at[0] | scales.at[1] | scales.at[2] | scales.at[3]) & 0x40004000) *args.found = 1;
}
