"""Describes a step's batch to the kernels: its chunks, flattened into one array of 32-bit words.

A CUDA graph has its addresses and grids built in, so a batch is padded to a bucket, and each bucket has its own offsets
for the sections of that array. Padding rows compute something harmless, and store nothing. The records in the sections
are those of kernels/batch.cuh.
"""

import functools
import itertools
import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from tenon.core.chunk import Chunk, InputKind, Rows
from tenon.core.kv_cache.spec import PAGE_TOKENS, pages_for
from tenon.util.maths import ceil_div, next_power_of_two, round_up

SAMPLING_PARAMS = struct.Struct("<2Q4i6f4Q2i")  # `SamplingParams` in kernels/sampling.cuh
LARGE_BATCH = 1024  # sequences: for so many to fit, most must have short contexts
SHORT_CHUNK = 8  # up to this many tokens attend one by one, which lets a long context have KV splits
RUN_TOKENS = PAGE_TOKENS  # the most in a `Run`, which the kernels of conv and recurrent state take at a time
RUN_WORDS = 12
STEPWISE_TOKENS = 16  # up to this many go through the delta rule one by one

Decode = tuple[int, int, int]  # a token for decode attention: its row, its position, where its block table starts
Tile = tuple[int, int, int, int]  # its first row, its tokens, its position, where its block table starts
Section = tuple[int, list[int]]  # where it starts, and its words


@dataclass(frozen=True)
class Bucket:
    """The padded size of a batch. Each has a CUDA graph of its own."""

    rows: int
    outputs: int  # 0: the step ends with its last store to the KV cache
    mixed: bool  # False: a pure decode, in which every chunk is one token with one output
    drafted: bool = False  # mixed, but no chunk is longer than a token and its drafts

    @property
    def has_long_chunks(self) -> bool:
        return self.mixed and not self.drafted


@dataclass(frozen=True)
class BatchSpec:
    """What one pass's kernels need to be told about a batch."""

    tile_tokens: int  # the most in a tile of prefill attention
    spare_splits: int  # the KV splits that a step may have, beyond one for each token
    split_pages: int  # the fewest pages that are worth a KV split
    has_full_attention: bool  # some layer keeps every token's keys and values
    windows: tuple[int, ...]  # the size of each sliding window
    slot_pages: int  # of a sequence's conv and recurrent state
    drafts: int  # the most draft tokens in a chunk
    has_bidirectional: bool  # some layer lets a span of tokens, such as an image, attend both ways
    input_widths: tuple[int, int, int]  # of what comes with a token, by `InputKind`; 0 if the pass ignores it
    gives_logits: bool  # False: the pass's result has a row for every token
    stepwise: bool = False  # every chunk takes the delta rule a token at a time

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether a sequence has just one block table, of which a chunk needs nothing past its own end."""
        return self.has_full_attention and not (self.windows or self.slot_pages or self.has_bidirectional)


def bucket_size(count: int) -> int:
    """Pads a count of tokens to 1, 2, 4 or 8, then in steps that waste little: few tokens cost what the weights do."""
    if count <= 8:
        return next_power_of_two(count) if count else 0
    for limit, step in (32, 8), (128, 16), (512, 32):
        if count <= limit:
            return round_up(count, step)
    return round_up(count, 128)


class Sections:
    """Where each section of a batch's description starts, in words, and how many records some of them hold.

    All start on 16 bytes, and those that a pass does not read are empty.
    """

    def __init__(self, bucket: Bucket, spec: BatchSpec) -> None:
        rows = round_up(bucket.rows, 4)
        chunks = bucket.outputs + 1 if bucket.mixed else bucket.outputs
        self.decode_tokens = chunks
        self.tile_count = 0
        self.run_count = self.leading_run_count = chunks if spec.slot_pages else 0
        self.chunked_run_count = 0  # of the runs that the delta rule takes whole. They come first.
        if bucket.has_long_chunks:  # each chunk may end in a partial tile, and start and end in a partial run
            self.decode_tokens = bucket.outputs + SHORT_CHUNK
            self.tile_count = bucket.rows // spec.tile_tokens + chunks
            if spec.slot_pages:
                self.run_count += bucket.rows // RUN_TOKENS + chunks
            if not spec.stepwise:
                self.chunked_run_count = min(self.run_count, 2 * bucket.rows // STEPWISE_TOKENS)
        # A large batch has smaller blocks of attention, so its few long contexts must be cut more finely.
        self.is_large_batch = bucket.outputs >= LARGE_BATCH and not spec.stepwise
        self.spare_splits = spec.spare_splits + (LARGE_BATCH // 2 if self.is_large_batch else 0)
        self.split_count = self.decode_tokens + self.spare_splits
        self.output_tile_count = min(self.tile_count, bucket.outputs)

        self.sampling_params = 0
        self.splits = self.sampling_params + bucket.outputs * SAMPLING_PARAMS.size // 4
        self.tiles = self.splits + 4 * self.split_count
        self.output_tiles = self.tiles + 4 * self.tile_count  # of the rows that have outputs, for the last layer
        self.runs = self.output_tiles + 4 * self.output_tile_count
        # The first run of each chunk. Without long chunks, those are all the runs.
        self.leading_runs = self.runs + (RUN_WORDS * self.run_count if bucket.has_long_chunks else 0)
        self.tokens = self.leading_runs + RUN_WORDS * self.leading_run_count
        self.positions = self.tokens + rows
        self.row_block_tables = self.positions + rows
        self.logits_indices = self.row_block_tables + rows
        self.real_rows = self.logits_indices + round_up(bucket.outputs, 4)  # how many rows are not padding
        self.real_outputs = self.real_rows + 1
        self.bidirectional_spans = self.real_rows + 4
        # These three have, for each row, where its values start in `Resident.token_inputs`, or -1.
        self.inputs_embeds = self.bidirectional_spans + (2 * rows if spec.has_bidirectional else 0)
        self.mrope_positions = self.inputs_embeds + (rows if spec.input_widths[InputKind.EMBEDS] else 0)
        self.hook_strengths = self.mrope_positions + (rows if spec.input_widths[InputKind.POSITION_IDS] else 0)
        self.block_tables = self.hook_strengths + (rows if spec.input_widths[InputKind.HOOK_STRENGTHS] else 0)
        self.channels = self.inputs_embeds, self.mrope_positions, self.hook_strengths


sections_of = functools.cache(Sections)


def most_words(largest: Bucket, spec: BatchSpec, context: int) -> int:
    """The most words that the description of any batch can have."""
    of_chunk = spec.slot_pages + sum(4 + pages_for(min(window, context)) for window in spec.windows)
    if spec.has_full_attention:
        of_chunk += pages_for(context)
    rows = largest.rows + (2 * context if spec.has_bidirectional else 0)
    of_rows = len(spec.windows) * pages_for(rows)
    at = sections_of(largest, spec)
    of_checkpoints = at.run_count * (1 + spec.slot_pages)
    return at.block_tables + (largest.outputs + 1) * of_chunk + of_rows + of_checkpoints


def describe(
    chunks: list[Chunk], bucket: Bucket, spec: BatchSpec, earlier_outputs: list[int], sampling_params: bytes
) -> "array[int]":
    """A batch's description. `earlier_outputs` has, for each chunk of the step before, the index of its output."""
    at = sections_of(bucket, spec)
    block_tables, tables = _block_tables(chunks, spec)
    tokens: list[int] = []
    for chunk in chunks:
        if (token := chunk.tokens[0]) < 0:  # still on the GPU: see `token_at` in kernels/common.cuh
            tokens.append(~earlier_outputs[~token])
        else:
            tokens += chunk.tokens
    if bucket.mixed:
        decodes, sections = _mixed_sections(chunks, bucket, spec, tables)
    else:
        positions = [chunk.start for chunk in chunks]
        decodes = list(zip(itertools.count(), positions, tables))
        sections = [(at.positions, positions), (at.row_block_tables, tables), (at.real_outputs, [len(tokens)])]
    # The longest contexts start first. With drafts, only the first few have room for partial results.
    decodes.sort(key=itemgetter(1), reverse=True)
    sections += [
        (at.splits, _kv_splits(decodes, spec.split_pages, at.spare_splits)),
        (at.tokens, tokens),
        (at.row_block_tables + len(tokens), [-1] * (bucket.rows - len(tokens))),
        (at.real_rows, [len(tokens)]),
    ]
    if spec.slot_pages:
        runs, leading_runs = _runs(chunks, bucket, spec, tables, block_tables)
        sections += (at.runs, runs), (at.leading_runs, leading_runs)
    if spec.has_bidirectional:
        sections.append((at.bidirectional_spans, _bidirectional_spans(chunks)))
    sections.append((at.block_tables, block_tables))
    words = array("i", sampling_params.ljust(4 * (at.block_tables + len(block_tables)), b"\0"))
    if bucket.mixed:
        _describe_rows(words, at, chunks, tables)
    for first, values in sections:
        struct.pack_into(f"{len(values)}i", words, 4 * first, *values)  # four times as fast as making an array
    return words


def _mixed_sections(
    chunks: list[Chunk], bucket: Bucket, spec: BatchSpec, tables: list[int]
) -> tuple[list[Decode], list[Section]]:
    """The tokens that decode attention takes, and the sections for the other tokens and for the outputs."""
    at = sections_of(bucket, spec)
    logits_indices: list[int] = []
    decodes: list[Decode] = []
    tiles: list[Tile] = []
    output_tiles: list[Tile] = []
    row = 0
    for chunk, table in zip(chunks, tables, strict=True):
        count, start = len(chunk.tokens), chunk.start
        if spec.gives_logits:
            logits_indices += range(row + count - chunk.num_outputs, row + count)
        if bucket.drafted:
            decodes.append((row | (count - 1) << 16, start, table))
        elif count <= min(SHORT_CHUNK, at.decode_tokens - len(decodes)) and not chunk.bidirectional:
            decodes += [(row + i, start + i, table) for i in range(count)]
        else:
            step = spec.tile_tokens
            tiles += [(row + i, min(step, count - i), start + i, table) for i in range(0, count, step)]
            firsts = range(count - chunk.num_outputs, count, step) if spec.gives_logits else ()
            output_tiles += [(row + i, min(step, count - i), start + i, table) for i in firsts]
        row += count
    assert len(tiles) <= at.tile_count
    for some in tiles, output_tiles:
        some.sort(key=itemgetter(2), reverse=True)  # the longest contexts start first
    return decodes, [
        (at.tiles, [word for tile in tiles for word in tile]),
        (at.output_tiles, [word for tile in output_tiles for word in tile]),
        (at.logits_indices, logits_indices),
        (at.real_outputs, [len(logits_indices)]),
    ]


def _describe_rows(words: "array[int]", at: Sections, chunks: list[Chunk], tables: list[int]) -> None:
    """Writes each row's position and table, without a Python object for each."""
    view = np.frombuffer(words, np.int32)
    counts = np.array([len(chunk.tokens) for chunk in chunks])
    stops = counts.cumsum()
    rows = stops[-1]
    shifts = np.array([chunk.start for chunk in chunks]) + counts - stops
    view[at.positions : at.positions + rows] = shifts.repeat(counts) + np.arange(rows)
    view[at.row_block_tables : at.row_block_tables + rows] = np.array(tables).repeat(counts)


def _block_tables(chunks: list[Chunk], spec: BatchSpec) -> tuple[list[int], list[int]]:
    """All the chunks' block tables, and where each one's full-attention table starts."""
    block_tables: list[int] = []
    if not spec.is_plain:
        return block_tables, [_add_block_tables(block_tables, chunk, spec) for chunk in chunks]
    tables = []
    for chunk in chunks:
        tables.append(len(block_tables))
        block_tables += chunk.block_table[: (chunk.start + len(chunk.tokens) - 1) // PAGE_TOKENS + 1]
    return block_tables, tables


def _add_block_tables(block_tables: list[int], chunk: Chunk, spec: BatchSpec) -> int:
    """Appends a chunk's state slot and block tables, and returns where its full-attention table starts.

    Of a sliding window's table, only the pages that the chunk's tokens can see are sent.
    """
    start, end = chunk.start, chunk.end
    if spec.has_bidirectional:
        for span in chunk.bidirectional:
            start, end = min(start, span.start), max(end, span.stop)
    stop = pages_for(end)
    block_tables.extend(chunk.state_slot)
    table = len(block_tables) + len(spec.windows)
    pages = chunk.block_table[:stop] if spec.has_full_attention else []
    for window, own in zip(spec.windows, chunk.window_tables, strict=True):
        first = max(start + 1 - window, 0) // PAGE_TOKENS
        block_tables.append(table + len(pages) - first)
        pages += own[first:stop]
    block_tables += pages
    return table


def _kv_splits(decodes: list[Decode], split_pages: int, spare_splits: int) -> list[int]:
    """The `Split` records. All have one length, so that a ragged batch keeps every block equally busy."""
    cached_tokens = sum(map(itemgetter(1), decodes))
    length = max(split_pages * PAGE_TOKENS, ceil_div(cached_tokens, spare_splits))
    words: list[int] = []
    for row, position, table in decodes:
        if position <= length:
            words += row, position, table, 1 << 16
            continue
        count = ceil_div(position, length)
        for index in range(count):
            words += row, position, table, index | count << 16
    return words


def _runs(
    chunks: list[Chunk], bucket: Bucket, spec: BatchSpec, tables: list[int], block_tables: list[int]
) -> tuple[list[int], list[int]]:
    """The `Run` records, if chunks may be long, and each chunk's first. Those that the delta rule takes whole lead."""
    is_long = bucket.has_long_chunks
    rows = itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
    stepwise = [not is_long or spec.stepwise or len(x.tokens) <= STEPWISE_TOKENS or x.num_drafts > 0 for x in chunks]
    runs: list[int] = []
    leading_runs: list[int] = []
    for is_stepwise, row, table, chunk in sorted(zip(stepwise, rows, tables, chunks, strict=False)):
        start, end, first = chunk.start, chunk.end, len(runs)
        cuts = range(round_up(start + 1, RUN_TOKENS), end, RUN_TOKENS) if is_long else ()
        checkpoints = _add_checkpoints(block_tables, chunk, cuts, spec) if chunk.checkpoints else 0
        of_chunk = start, end, chunk.committed_end, is_stepwise, checkpoints, first // RUN_WORDS, 0, 0
        for position, stop in itertools.pairwise([start, *cuts, end]):
            runs += row + position - start, stop - position, position, table, *of_chunk
        leading_runs += runs[first : first + RUN_WORDS]
    return runs if is_long else [], leading_runs


def _add_checkpoints(block_tables: list[int], chunk: Chunk, cuts: Sequence[int], spec: BatchSpec) -> int:
    """Appends a chunk's checkpoints, and then the `table` of the one at each cut, or 0. Returns where those start."""
    tables = {}
    for position, state_slot in chunk.checkpoints:
        block_tables.extend(state_slot)
        tables[position] = len(block_tables) + len(spec.windows)
    block_tables.extend(tables.get(cut, 0) for cut in cuts)
    return len(block_tables) - len(cuts)


def _bidirectional_spans(chunks: list[Chunk]) -> list[int]:
    """For each row, the first position and the stop of its bidirectional span, or of the row alone."""
    words: list[int] = []
    for chunk in chunks:
        own = [0, 0] * len(chunk.tokens)
        own[::2], own[1::2] = range(chunk.start, chunk.end), range(chunk.start + 1, chunk.end + 1)
        for span in chunk.bidirectional:
            first = max(span.start - chunk.start, 0)
            stop = max(min(span.stop, chunk.end) - chunk.start, 0)
            own[2 * first : 2 * stop] = [span.start, span.stop] * (stop - first)
        words += own
    return words


def index_token_inputs(chunks: list[Chunk], bucket: Bucket, spec: BatchSpec, words: "array[int]") -> list[Rows]:
    """Collects what comes with the tokens, such as image embeddings, and notes in `words` where each row's starts."""
    at = sections_of(bucket, spec)
    words[at.inputs_embeds : at.block_tables] = array("i", [-1]) * (at.block_tables - at.inputs_embeds)
    parts = []
    used = row = 0
    for chunk in chunks:
        for channel, first, rows in chunk.inputs:
            if width := spec.input_widths[channel]:
                start = at.channels[channel] + row + first
                words[start : start + len(rows)] = array("i", range(used, used + len(rows) * width, width))
                parts.append(np.ascontiguousarray(rows[:, :width], np.float32).reshape(len(rows) * width))
                used += len(rows) * width
        row += len(chunk.tokens)
    return parts
