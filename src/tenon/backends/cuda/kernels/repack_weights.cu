// Brings matrices of HEIGHT rows from the CPU's layout in the host's memory into the device's layout.
//
// Row y of the grid has move y. A block has STRIP columns of BLOCK_ROWS rows. It first copies those to shared memory,
// so that each byte crosses the bus once, and in a long run.
#include "cpu_grid_panels.cuh"
#include "expert_moves.cuh"

struct Args {
    u8* matrix;
    const u8* panels;
    const volatile Move* moves;  // null for a single matrix
    i64 first_row_block;
};

constexpr int STRIPS = ceil_div(COLUMNS, STRIP);
constexpr int ROW_BLOCKS = ceil_div(HEIGHT, BLOCK_ROWS), PANELS = BLOCK_ROWS / PANEL_ROWS;
constexpr int PANEL_BYTES = COLUMNS / SPAN * SPAN_BYTES * PANEL_ROWS;
constexpr int STRIP_BYTES = STRIP / SPAN * SPAN_BYTES * PANEL_ROWS;
constexpr int WORDS = (PANEL_BYTES | STRIP_BYTES) % 16 ? 1 : 4, PIECES = STRIP_BYTES / (4 * WORDS);
static_assert(SHARED_BYTES == PANELS * STRIP_BYTES);

struct Strip {
    INLINE InSpan at(u32 row, u32 column) const {
        if (row >= HEIGHT || column >= COLUMNS) return {};
        const u32 start = row % BLOCK_ROWS / PANEL_ROWS * STRIP_BYTES + column % STRIP / SPAN * SPAN_BYTES * PANEL_ROWS;
        return {shared_memory() + start, row % PANEL_ROWS, column % SPAN};
    }
};

struct GridStrip {
    INLINE InGridSpan at(u32 row, u32 column) const { return {Strip{}.at(row, column)}; }
};

INLINE void repack(const Args& args) {
    const int strip = blockIdx.x % STRIPS, row_block = args.first_row_block + blockIdx.x / STRIPS;
    const Move move = args.moves ? Move{args.moves[blockIdx.y].from, args.moves[blockIdx.y].to} : Move{};
    if (move.from < 0) return;

    const u8* const from =
        args.panels + i64(move.from * ROW_BLOCKS + row_block) * PANELS * PANEL_BYTES + strip * STRIP_BYTES;
    constexpr int EACH = ceil_div(PANELS * PIECES, THREADS);
    Vector<u32, WORDS> pieces[EACH] = {};
    UNROLL for (int j = 0; j < EACH; j++) {
        const u32 piece = j * THREADS + threadIdx.x, panel = piece / PIECES, at = piece % PIECES * 4 * WORDS;
        if (panel < PANELS && strip * STRIP_BYTES + at < PANEL_BYTES)
            pieces[j] = load_as<Vector<u32, WORDS>>(from + i64(panel) * PANEL_BYTES + at);
    }
    UNROLL for (int j = 0; j < EACH; j++)
        if (const int piece = j * THREADS + threadIdx.x; piece < PANELS * PIECES)
            store_as(shared_memory() + piece * 4 * WORDS, pieces[j]);
    __syncthreads();

    constexpr int STRIP_UNITS = STRIP / UNIT_COLUMNS;
    for (int item = warp_index(); item < BLOCK_ROWS / 16 * STRIP_UNITS; item += WARPS) {
        const int tile = row_block * (BLOCK_ROWS / 16) + item / STRIP_UNITS;
        const int unit = strip * STRIP_UNITS + item % STRIP_UNITS;
        if (tile >= TILES || unit >= UNITS) continue;
        u8* const matrix = args.matrix + unit_offset(move.to * TILES, 0);
        if constexpr (HAS_GRID)
            pack_grid_unit(matrix + unit_offset(tile, unit), GridStrip{}, 16 * tile, unit * UNIT_COLUMNS, lane_index());
        else pack_unit(matrix, Strip{}, tile, unit);
    }
}

// The matrices of an expert are fetched at once, to keep the bus busy. If it is not the LEADER, only others like it
// come between that and this kernel. The leader lets them start only when the moves are written.
KERNEL(1) {
    if (LEADER) wait_for_inputs();
    let_next_kernel_start();
    repack(args);
    if (!LEADER) wait_for_inputs();
}
