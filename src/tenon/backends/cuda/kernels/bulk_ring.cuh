// A ring buffer of packed weights that a whole block shares. Its producer warps fill it with Hopper's bulk copies.
//
// A stage has UNITS neighbouring units of each of TILES tiles: their 12 lines as they lie, then their headers. Only
// IN_FLIGHT stages are on their way at a time. That keeps the bus busy, and more would only hold up the input's loads
// and the end of the kernel before, while the ring goes on filling during the wait for those.
#pragma once
#include "packed_bf16.cuh"

// Each warp has one, as its place in the ring.
template <int SLOTS, int TILES, int UNITS, int IN_FLIGHT> struct BulkRing {
    static constexpr int LINES = HEADER_AT / 128, PITCH = UNITS * 128, TILE_BYTES = UNITS * PACKED_UNIT_BYTES;
    static constexpr int COPIES = TILES * (LINES + 1), PRODUCERS = larger(PRODUCER_THREADS / 32, 1);
    enum State { FULL, EMPTY };
    u32 slot = 0, lap = 0;

    static INLINE u64* signal_of(State state, int slot) {
        __shared__ u64 words[2][SLOTS];
        return &words[state][slot];
    }

    // By the producers too.
    static INLINE void prepare() {
        if (const int slot = threadIdx.x - THREADS; slot >= 0 && slot < SLOTS)
            prepare_signal(signal_of(FULL, slot), COPIES), prepare_signal(signal_of(EMPTY, slot), THREADS);
        barrier_sync(0, THREADS + PRODUCER_THREADS);
    }

    INLINE u8* tile_at(int tile) const { return shared_memory() + (slot * TILES + tile) * TILE_BYTES; }

    INLINE void advance() {
        if (++slot == SLOTS) slot = 0, lap++;
    }

    // By each `producer`, since a copy takes a thread some 70 cycles to start. Fills the next stage with `count` units
    // from `first` on, of the tiles that `tile_of` names in a matrix of ROW_UNITS.
    template <int ROW_UNITS, class Tile>
    INLINE void fill(const u8* matrix, const UnitHeader* headers, Tile tile_of, u32 first, u32 count, int producer) {
        if (const int earlier = lap * SLOTS + slot - IN_FLIGHT; IN_FLIGHT < SLOTS && earlier >= 0)
            wait_for_signal(signal_of(FULL, earlier % SLOTS), earlier / SLOTS % 2);
        if (lap) wait_for_signal(signal_of(EMPTY, slot), (lap - 1) % 2);
        if (lane_index() == 0)
            UNROLL for (int round = 0; round < ceil_div(COPIES, PRODUCERS); round++) {
                const u32 copy = round * PRODUCERS + producer, own = TILES > 1 ? copy / (LINES + 1) : 0;
                const u32 line = copy - own * (LINES + 1), tile = tile_of(own);
                const void* from = matrix + (u64(tile * 16 + line) * ROW_UNITS + first) * 128;
                if (line == LINES) from = headers + (tile * ROW_UNITS + first);
                const u32 bytes = count * (line == LINES ? sizeof(UnitHeader) : 128);
                if (copy < COPIES) stream_bulk(tile_at(own) + line * PITCH, from, bytes, signal_of(FULL, slot));
            }
        __syncwarp();
        advance();
    }

    INLINE void wait() const { wait_for_signal(signal_of(FULL, slot), lap % 2); }

    INLINE Vector<Octet, 2> octets(int tile, int unit, int chunk, int lane) const {
        const u8* const start = tile_at(tile);
        const UnitHeader& header = reinterpret_cast<const UnitHeader*>(start + LINES * PITCH)[unit];
        const u8* const low = in_lines(start + unit * 128, PITCH, low_bytes_at(0, lane)) + chunk * 4 * PITCH;
        const u8* const codes = in_lines(start + unit * 128, PITCH, codes_at(0, lane)) + chunk * 2 * PITCH;
        return unpack_octets(load_as<Octet>(low), load_as<CodeWords>(codes), header, chunk, lane);
    }

    // Each lane signals for its own loads, which racecheck can follow.
    INLINE void release() {
        random_delay();
        signal(signal_of(EMPTY, slot));
        advance();
    }
};
