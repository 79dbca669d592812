// A ring buffer of packed weights that a whole block shares, and that Hopper's bulk copies fill. Those cost next to no
// instructions, and many more bytes of them can be on their way than of the lanes' own copies.
//
// A stage has UNITS neighbouring units of each of TILES tiles: their 12 lines as they lie, then their headers.
#pragma once
#include "packed_bf16.cuh"

template <int SLOTS, int TILES, int UNITS> struct BulkRing {
    static constexpr int LINES = HEADER_AT / 128, PITCH = UNITS * 128, TILE_BYTES = UNITS * PACKED_UNIT_BYTES;
    static constexpr int COPIES = TILES * (LINES + 1);
    u32 slot = 0, parity = 0;

    static INLINE u64* arrival(int slot) {
        __shared__ u64 words[SLOTS];
        return words + slot;
    }

    static INLINE u8* tile_at(int slot, int tile) { return shared_memory() + (slot * TILES + tile) * TILE_BYTES; }

    static INLINE void prepare() {
        if (threadIdx.x < SLOTS) prepare_signal(arrival(threadIdx.x), COPIES);
        __syncthreads();
    }

    // Starts to copy `count` units from `first` on, of the tiles that `tile_of` names in a matrix of ROW_UNITS. A copy
    // takes a thread some 70 cycles to start, so the warps share them out.
    template <int ROW_UNITS, class Tile>
    static INLINE void fetch(int slot, const u8* matrix, const UnitHeader* headers, Tile tile_of, u32 first, u32 count,
                             int warp) {
        UNROLL for (int round = 0; round < ceil_div(COPIES, WARPS); round++) {
            const u32 copy = round * WARPS + warp, own = TILES > 1 ? copy / (LINES + 1) : 0;
            const u32 line = copy - own * (LINES + 1), tile = tile_of(own);
            const void* from = matrix + (u64(tile * 16 + line) * ROW_UNITS + first) * 128;
            if (line == LINES) from = headers + (tile * ROW_UNITS + first);
            const u32 bytes = count * (line == LINES ? sizeof(UnitHeader) : 128);
            if (copy < COPIES && lane_index() == 0)
                stream_bulk(tile_at(slot, own) + line * PITCH, from, bytes, arrival(slot));
        }
    }

    INLINE void wait() const { wait_for_signal(arrival(slot), parity); }

    INLINE Vector<Octet, 2> octets(int tile, int unit, int chunk, int lane) const {
        const u8* const start = tile_at(slot, tile);
        const UnitHeader& header = reinterpret_cast<const UnitHeader*>(start + LINES * PITCH)[unit];
        const u8* const low = in_lines(start + unit * 128, PITCH, low_bytes_at(0, lane)) + chunk * 4 * PITCH;
        const u8* const codes = in_lines(start + unit * 128, PITCH, codes_at(0, lane)) + chunk * 2 * PITCH;
        return unpack_octets(load_as<Octet>(low), load_as<CodeWords>(codes), header, chunk, lane);
    }

    INLINE void advance() {
        if (++slot == SLOTS) slot = 0, parity ^= 1;
    }
};
