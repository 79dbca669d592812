// Brings weights as a file holds them into the device's layout.
#include "file_rows.cuh"
#include "gguf.cuh"

struct InBlock {
    const u8* block;
    int index;

    INLINE bool exists() const { return block; }
    INLINE float value(int i) const { return load_value(Type(SOURCE), block, i); }
    INLINE u32 code(int i) const { return read_code(block, index + i); }
    INLINE u32 factor(int which) const { return read_factor(block, which); }
    INLINE int multiple(int which) const { return read_multiple(block, index / GROUP, which); }
};

KERNEL(1) {
    const int unit = blockIdx.x * WARPS + warp_index();
    if (unit < UNITS) pack_unit(args.matrix, FileRows<InBlock>{args}, blockIdx.y, unit);
}
