"""Describes a step to the kernels: its chunks, flattened into one array of 32-bit words that is sent before it.

A graph has its addresses and grids built in, so a step is padded to a bucket, and each bucket has its own places for
the sections of that array. Padding rows compute something harmless, and store nothing.
"""

import functools
import struct
from array import array
from dataclasses import dataclass

from tenon.core.sampling import MAX_LOGPROBS, Sampler
from tenon.core.state import PAGE_TOKENS, pages_for
from tenon.core.step import Chunk

CHOICE = struct.Struct("<4Q4i3f4x")  # these two are in kernels/sampling.cuh
ANSWER = struct.Struct(f"<if{MAX_LOGPROBS}i{MAX_LOGPROBS}f")
SHORT_CHUNK = 8  # up to this many tokens attend one by one, which lets a long history be split


@dataclass(frozen=True)
class Bucket:
    rows: int
    outputs: int  # 0: the step ends with its last attention
    mixed: bool  # False: every chunk is one token with one output


@dataclass(frozen=True)
class Geometry:
    """What the attention kernels need of the description."""

    tile_tokens: int  # the most in a tile
    spare_splits: int  # blocks that a step may spend on splitting histories, beyond one a token
    split_pages: int  # the fewest pages that are worth a split
    takes_rows: bool = False  # it reads what comes with the chunks


def round_up(count: int) -> int:
    """To 1, 2, 4, 8, then in steps that waste little time: few tokens cost about what their weights do."""
    if count <= 8:
        return 1 << (count - 1).bit_length() if count else 0
    step = 8 if count <= 32 else 16 if count <= 128 else 32 if count <= 512 else 128
    return -(-count // step) * step


def bucket_of(chunks: list[Chunk]) -> Bucket:
    rows, outputs = sum(len(chunk.tokens) for chunk in chunks), sum(chunk.outputs for chunk in chunks)
    if rows == outputs == len(chunks):
        return Bucket(round_up(rows), round_up(rows), mixed=False)
    outputs = max(outputs, len(chunks) - 1)  # `Sections` counts on there being at most one chunk more
    return Bucket(max(round_up(rows), 8), outputs if outputs <= 1 else max(1 << (outputs - 1).bit_length(), 8), True)


class Sections:
    """Where each section starts, in words. All start on 16 bytes."""

    def __init__(self, bucket: Bucket, geometry: Geometry) -> None:
        rows, outputs = -(-bucket.rows // 4) * 4, -(-bucket.outputs // 4) * 4
        self.split_tokens = bucket.outputs + SHORT_CHUNK if bucket.mixed else bucket.rows
        self.split_count = self.split_tokens + geometry.spare_splits
        # Each chunk may end in a partial tile.
        self.tile_count = bucket.rows // geometry.tile_tokens + bucket.outputs + 1 if bucket.mixed else 0
        self.choices = 0
        self.splits = self.choices + bucket.outputs * CHOICE.size // 4
        self.tiles = self.splits + 4 * self.split_count
        self.tokens = self.tiles + 4 * self.tile_count
        self.positions = self.tokens + rows
        self.pages = self.positions + rows
        self.taken = self.pages + rows
        self.live = self.taken + outputs  # how many rows, and how many outputs, are not padding
        # For each row, where its values start in `Resident.given`, or -1. Only for a pass that takes any.
        self.given = self.live + 4
        self.places = self.given + rows * geometry.takes_rows
        self.tables = self.places + rows * geometry.takes_rows


sections_of = functools.cache(Sections)


def describe(
    chunks: list[Chunk], bucket: Bucket, geometry: Geometry, earlier_outputs: list[int], choices: bytes
) -> "array[int]":
    """`earlier_outputs` has, for each chunk of the step before, the index of its output."""
    at = sections_of(bucket, geometry)
    tokens: list[int] = []
    positions: list[int] = []
    pages: list[int] = []
    taken: list[int] = []
    tables = array("i")
    singles: list[tuple[int, int, int]] = []  # (row, position, table)
    tiles: list[tuple[int, int, int, int]] = []  # (row, tokens, position, table)
    for chunk in chunks:
        row, table, count, start = len(tokens), len(tables), len(chunk.tokens), chunk.start
        tokens += [~earlier_outputs[~chunk.tokens[0]]] if chunk.tokens[0] < 0 else chunk.tokens
        tables.fromlist(chunk.pages[: pages_for(start + count)])
        if not bucket.mixed:
            positions.append(start)
            singles.append((row, start, table))
            continue
        positions += range(start, start + count)
        pages += [chunk.pages[position // PAGE_TOKENS] for position in positions[row:]]
        taken += range(row + count - chunk.outputs, row + count)
        if count <= min(SHORT_CHUNK, at.split_tokens - len(singles)):
            singles += [(row + i, start + i, table) for i in range(count)]
        else:
            step = geometry.tile_tokens
            tiles += [(row + i, min(step, count - i), start + i, table) for i in range(0, count, step)]
    assert len(tiles) <= at.tile_count
    tiles.sort(key=lambda tile: -tile[2])  # the longest histories start first

    words = array("i", choices.ljust(4 * at.tables, b"\0"))
    for first, values in (
        (at.splits, _split(singles, geometry)),
        (at.tiles, [word for tile in tiles for word in tile]),
        (at.tokens, tokens),
        (at.positions, positions),
        (at.pages, pages + [-1] * (bucket.rows - len(pages))),
        (at.taken, taken),
        (at.live, [len(tokens), len(taken) if bucket.mixed else len(tokens)]),
    ):
        words[first : first + len(values)] = array("i", values)
    return words + tables


def _split(singles: list[tuple[int, int, int]], geometry: Geometry) -> list[int]:
    """Cuts the tokens' histories into pieces of one length, so that a ragged batch keeps every block equally busy."""
    history = sum(position for _, position, _ in singles)
    length = max(geometry.split_pages * PAGE_TOKENS, -(-history // geometry.spare_splits))
    words: list[int] = []
    for row, position, table in singles:
        count = max(-(-position // length), 1)
        for index in range(count):
            words += row, position, table, index | count << 16
    return words


def pack_choice(sampler: Sampler, position: int, answer: int, adjustments: int, allowed: int) -> bytes:
    """The last three are addresses."""
    settings = sampler.settings
    logprobs = -1 if settings.logprobs is None else settings.logprobs
    return CHOICE.pack(
        answer, adjustments, allowed, sampler.seed, position, len(sampler.adjustments), sampler.top_k, logprobs,
        sampler.temperature, settings.top_p, settings.min_p,
    )  # fmt: skip
