// Paged prefill attention on Hopper, after FlashAttention-3 (arXiv:2407.08608). See flash_attention.cuh too.
//
// Blocks are persistent, and their warpgroups are specialised. The producer copies a work tile's queries to shared
// memory, and then its keys and values, a block of keys at a time, through two rings of STAGES buffers. Each consumer
// has 64 queries. While it computes the softmax of one block, the tensor cores multiply the weights of the block before
// by their values. If a head is too large for a consumer's registers, SLICES consumers have the same queries, and
// divide the output's dimensions between them.
#include "flash_attention_wgmma.cuh"

constexpr int CONSUMERS = WARPS / 4 - 1;
constexpr int PAGE_ATOMS = 4 * CHUNKS;  // of a page's keys, or of its values
// The producer gives the consumers the registers that it can spare. It holds blocks of the FP8 cache in its own.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? (FP8 ? 56 : 32) : (FP8 ? 88 : 56);
constexpr int CONSUMER_REGISTERS = ((CONSUMERS == 3 ? 512 : 504) - PRODUCER_REGISTERS) / CONSUMERS;
static_assert(QUERIES * SLICES == 64 * CONSUMERS && 4 % BLOCK_PAGES == 0 && !PLAIN_ROWS && STAGES >= 2);

// Where a consumer has registers to spare for its queries, the tensor cores need not read them anew for each block.
constexpr bool HOLDS_QUERIES = !SPLIT && !EXTENT && !FP8 && PADDED_DIM == 128;

using BlockRing = Ring<STAGES, BLOCK_BYTES>;

struct Rings {
    static constexpr int SIGNALS_AT = QUERY_BYTES + 2 * STAGES * BLOCK_BYTES;
    static_assert(SHARED_BYTES >= 1024 + SIGNALS_AT + 16 * (1 + 2 * STAGES));

    Ring<1, QUERY_BYTES, HOLDS_QUERIES> queries;  // laid out like keys
    BlockRing keys, values;                       // pages side by side, as the f16 cache has them

    INLINE explicit Rings(u8* start) {
        u64* const signals = reinterpret_cast<u64*>(start + SIGNALS_AT);
        queries = {start, signals};
        keys = {start + QUERY_BYTES, signals + 2};
        values = {start + QUERY_BYTES + STAGES * BLOCK_BYTES, signals + 2 + 2 * STAGES};
    }
};

// Each of the producer's four warps copies a quarter of every block, which is a page or a part of one.
struct Producer {
    static constexpr int PAGE_PARTS = 4 / BLOCK_PAGES, PART_ATOMS = PAGE_ATOMS / PAGE_PARTS;
    using Fp8Part = Fp8Octet[PART_ATOMS];  // a lane has one octet of each atom

    const Args& args;
    Rings rings;
    int warp;

    INLINE u8* own_part(const BlockRing& ring) const { return ring.buffer() + warp * PART_ATOMS * ATOM_BYTES; }

    // Their buffer is free only near the end of the work tile before, which leaves no time for a trip to memory.
    INLINE void prefetch_queries(const WorkTile& work) const {
        constexpr int LINES = ceil_div(ROW_BYTES, 128);
        ROLLED for (int line = threadIdx.x; line < QUERIES * LINES; line += 128)
            prefetch(work.query_at(args, line / LINES) + line % LINES * 64);
    }

    INLINE void copy_queries(const WorkTile& work) {
        rings.queries.wait_until_empty();
        ROLLED for (int query = warp * 8 + lane_index() / 4; query < QUERIES; query += 32) {
            const u16* const from = work.query_at(args, query) + lane_index() % 4 * 8;
            u8* const to = rings.queries.buffer() + query / 8 * ATOM_ROW_BYTES + swizzled(lane_index()) * 16;
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) copy_async(to + chunk * ATOM_BYTES, from + chunk * 32);
        }
        commit_copies();
        wait_for_copies<0>();
        rings.queries.publish();
    }

    INLINE void copy_f16(BlockRing& ring, const u8* from) {
        ring.wait_until_empty();
        if (lane_index() == 0) copy_bulk(own_part(ring), from, PART_ATOMS * ATOM_BYTES, ring.full());
        __syncwarp();
        ring.advance();
    }

    // Copies through registers, and zeroes the values outside `stored`, which counts from the page's first token.
    INLINE void copy_stored_f16_values(const u8* from, Span stored) {
        constexpr int AT_ONCE = PART_ATOMS % 4 || CONSUMERS == 3 ? 1 : 4;  // loads in flight
        const int token = swizzled(lane_index()) % 4 * 8;
        rings.values.wait_until_empty();
        u8* const to = own_part(rings.values);
        ROLLED for (int first = lane_index() * 16; first < PART_ATOMS * ATOM_BYTES; first += AT_ONCE * ATOM_BYTES) {
            Octet octets[AT_ONCE] = {};
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                if (token < stored.stop) octets[i] = load_as<Octet>(from + first + i * ATOM_BYTES);
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                store_as(to + first + i * ATOM_BYTES,
                         keep_stored(octets[i], stored.first - token, stored.stop - token));
        }
        rings.values.publish();
    }

    // Lane 4g + t loads octet t of row g of each atom.
    template <bool KEYS> INLINE void load_fp8(Fp8Part& part, const u8* from) const {
        UNROLL for (int atom = 0; atom < PART_ATOMS; atom++) {
            const u32 token = (warp % PAGE_PARTS * (4 / PAGE_PARTS) + atom / CHUNKS) * 8 + lane_index() / 4;
            const u32 octet = KEYS ? key_octet(token, lane_index() % 4) % 32 : lane_index();
            part[atom] = load_as<Fp8Octet>(from + octet * 8 + atom * (ATOM_BYTES / 2));
        }
    }

    // Stores what `load_fp8` gave as f16, with each octet passed through `finish`.
    template <class Finish> INLINE void widen_fp8(BlockRing& ring, const Fp8Part& part, Finish finish) {
        ring.wait_until_empty();
        u8* const to = own_part(ring) + swizzled(lane_index()) * 16;
        UNROLL for (int atom = 0; atom < PART_ATOMS; atom++)
            store_as(to + atom * ATOM_BYTES, finish(widened(part[atom])));
        ring.publish();
    }

    // Fills the ring's next buffer: from the f16 cache, or with what was `loaded` from the FP8 one.
    INLINE void copy_whole(BlockRing& ring, const u8* from, const Fp8Part& loaded) {
        if (FP8) widen_fp8(ring, loaded, [](const Octet& octet) { return octet; });
        else copy_f16(ring, from);
    }

    // `start` is the position of the page's first token.
    INLINE void copy_values(const WorkTile& work, int start, const u8* from, const Fp8Part& loaded) {
        if (!work.has_stale_values(start, PAGE_TOKENS)) return copy_whole(rings.values, from, loaded);
        const Span stored = {work.keys.first - start, work.keys.stop - start};
        if (!FP8) return copy_stored_f16_values(from, stored);
        const int token = lane_index() % 4 * 8;
        widen_fp8(rings.values, loaded,
                  [&](const Octet& octet) { return keep_stored(octet, stored.first - token, stored.stop - token); });
    }

    // Copies in the order in which the consumers need things: a block's values come after the next block's keys.
    // FP8 is loaded a step before it is widened, which hides the wait for it. The queries' buffer is the last to be
    // free, so they follow the first keys and values.
    INLINE void run(const WorkTile& work) {
        prefetch_queries(work);
        const int* const table = work.block_table(args);
        const int first_page = work.first_page(), last_page = work.stop_page() - 1, own_page = warp / PAGE_PARTS;
        const auto own_keys = [&](int page) {  // in the block from `page` on. Past the end, the last page stands in.
            const int number = table[smaller(page + own_page, last_page)];
            return args.cache + page_offset(number, work.kv_head) + warp % PAGE_PARTS * (SIDE_BYTES / PAGE_PARTS);
        };
        const u8 *keys = own_keys(first_page), *next_keys = own_keys(first_page + BLOCK_PAGES);
        Fp8Part fp8_keys, fp8_values;
        if (FP8) load_fp8<true>(fp8_keys, keys);
        copy_whole(rings.keys, keys, fp8_keys);
        if (FP8) load_fp8<true>(fp8_keys, next_keys);

        ROLLED for (int page = first_page; page <= last_page; page += BLOCK_PAGES) {
            const u8 *const values = keys + SIDE_BYTES, *const later_keys = own_keys(page + 2 * BLOCK_PAGES);
            if (FP8) load_fp8<false>(fp8_values, values);
            if (page + BLOCK_PAGES <= last_page) copy_whole(rings.keys, next_keys, fp8_keys);
            if (FP8) load_fp8<true>(fp8_keys, later_keys);
            copy_values(work, (page + own_page) * PAGE_TOKENS, values, fp8_values);
            if (page == first_page) copy_queries(work);
            keys = next_keys;
            next_keys = later_keys;
        }
    }
};

struct Consumer {
    const Args& args;
    Rings rings;
    int index;

    INLINE int first_query() const { return index / SLICES * 64; }
    INLINE const u8* own_queries() const { return rings.queries.buffer() + first_query() / 8 * ATOM_ROW_BYTES; }
    INLINE int first_dimension() const { return index % SLICES * OWN_DIM; }

    // Consumers start their matmuls in turn (ping-pong), so that one's softmax runs beside another's matmuls.
    INLINE void wait_for_turn() const { barrier_sync(1 + index, 2 * 128); }
    INLINE void pass_turn() const { barrier_arrive(1 + (index + 1) % CONSUMERS, 2 * 128); }

    // Starts output += weights times values.
    INLINE void start_output(Output& output, Weights& weights) const {
        const SharedOperand<ATOM_BYTES> values(rings.values.buffer() + first_dimension() / 8 * ATOM_BYTES);
        rings.values.wait_until_full();
        pin(weights);
        pin(output);
        wgmma_fence();
        UNROLL for (int step = 0; step < BLOCK_KEYS / 16; step++)
            UNROLL for (int dimension = 0; dimension < OWN_DIM; dimension += OUTPUT_STEP) {
                const int offset = (step / 2 * PAGE_ATOMS + dimension / 8) * ATOM_BYTES + step % 2 * 32;
                wgmma_registers<OUTPUT_STEP>(output + dimension / 8, weights[step], values.descriptor(offset));
            }
        wgmma_commit();
    }

    INLINE void finish_output(Output& output) {
        wgmma_wait<0>();
        pin(output);
        rings.values.release();
    }

    INLINE void run(const WorkTile& work) {
        OnlineSoftmax<NaturalOrder> softmax(args, work, first_query() + warp_index() % 4 * 16);
        Scores scores;
        Weights weights;
        Output output = {};
        int start = work.first_page() * PAGE_TOKENS;

        // Takes the finished scores through the softmax. It ends with the wait for the next keys, whose loop keeps the
        // assembler from moving `finish_output` ahead of the softmax.
        const auto take_scores = [&] {
            pin(scores);
            rings.keys.release();
            if (start + BLOCK_KEYS >= work.keys.stop) rings.queries.release();
            softmax.bias_and_mask(args, work, scores, start);
            softmax.update_max(scores);
            softmax.exponentiate(scores);
            pin(scores);
            start += BLOCK_KEYS;
            if (start < work.keys.stop) rings.keys.wait_until_full();
        };

        rings.queries.wait_until_full();
        auto queries = [&] {
            if constexpr (HOLDS_QUERIES) return HeldQueries(own_queries());
            else return own_queries();
        }();
        rings.keys.wait_until_full();
        wait_for_turn();
        start_scores(scores, queries, rings.keys.buffer());
        pass_turn();
        wgmma_wait<0>();
        take_scores();
        round_weights(weights, scores);

        ROLLED while (start < work.keys.stop) {
            wait_for_turn();
            start_scores(scores, queries, rings.keys.buffer());
            start_output(output, weights);  // for the block before
            pass_turn();
            wgmma_wait<1>();
            take_scores();
            finish_output(output);
            round_weights(weights, scores);
            softmax.rescale_output(output);
        }
        start_output(output, weights);
        finish_output(output);
        softmax.store(args, work, output, first_dimension());
    }
};

KERNEL(1) {
    let_next_kernel_start();
    if (SPLIT && blockIdx.x && !WorkTile(args, blockIdx.x).tile.tokens) return;  // it has that work tile alone
    const Rings rings(aligned_shared_memory());
    if (threadIdx.x == 0) {
        rings.queries.initialise(4, 4 * CONSUMERS);
        rings.keys.initialise(4, 4 * CONSUMERS);
        rings.values.initialise(4, 4 * CONSUMERS);
    }
    __syncthreads();
    wait_for_inputs();
    const int warp = uniform_warp_index();
    if (warp < 4) {
        keep_registers<PRODUCER_REGISTERS>();
        Producer producer = {args, rings, warp};
        for_each_work_tile(args, [&](const WorkTile& work) { producer.run(work); });
    } else {
        take_registers<CONSUMER_REGISTERS>();
        Consumer consumer = {args, rings, warp / 4 - 1};
        if (consumer.index == CONSUMERS - 1) consumer.pass_turn();
        for_each_work_tile(args, [&](const WorkTile& work) { consumer.run(work); });
        if (consumer.index == 0) consumer.wait_for_turn();  // so that no barrier is left half met
    }
}
