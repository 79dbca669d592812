"""Brings weights to the device. Rows travel as the file holds them, and a kernel packs them on arrival."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenon.backends.cpu.quantizing import native_readers, progress_label
from tenon.backends.cuda.runtime.device import Device, Launch, Type
from tenon.backends.cuda.runtime.kernel import Kernel, specialise
from tenon.backends.cuda.runtime.weight_layouts import QUANTISED, TILE_ROWS, GridLayout, layout_of, tiles_for
from tenon.backends.quant_formats import EVERY_FORMAT, QUANT_FORMATS
from tenon.errors import TenonError
from tenon.formats.quant import blocks
from tenon.formats.weight import Weight
from tenon.util.log import notice, progress, size_text
from tenon.util.maths import ceil_div

Stack = tuple[Weight, ...]  # weights that lie one after the other, each (and each expert) padded to whole tiles

PLAIN = {"f32": Type.F32, "f16": Type.F16, "bf16": Type.BF16}
FORMAT_NUMBERS = {name: number for number, name in enumerate(QUANT_FORMATS)}  # printed for kernels/gguf.cuh
PIECE_BYTES = 8 << 20
PIECE_TILES = 4096
PACK_WARPS = 4


class _Piece(NamedTuple):
    weight: Weight
    rows: range
    half: Type
    matrix: int  # the address of the whole weight


def half_type(matrices: Sequence[Stack]) -> Type:
    """The 16-bit type of a model's matmuls. f16 is the more exact, so bf16 serves only the models made of it."""
    votes = sum(w.rows * w.columns * (1 if w.format == "bf16" else -1) for stack in matrices for w in stack)
    return Type.BF16 if votes > 0 else Type.F16


def tile_bytes(weight: Weight) -> int:
    layout = layout_of(weight.format)
    return layout.units(weight.columns) * layout.unit_bytes


def stack_bytes(stack: Stack) -> int:
    return sum(_tiles_before(weight, weight.rows) * tile_bytes(weight) for weight in stack)


def pack_kernel(weight: Weight, half: Type) -> Kernel:
    format = weight.format if _packable(weight) else "f32"
    block_values, block_bytes = blocks.SIZES[format]
    layout = layout_of(format)
    own = {"half": half, "block_values": block_values, "block_bytes": block_bytes}
    constants = layout.constants(weight.columns) | own
    if isinstance(layout, GridLayout):
        return specialise("pack_grid", 32 * PACK_WARPS, **constants)
    return specialise(
        "pack_weights",
        32 * PACK_WARPS,
        **constants,
        format=FORMAT_NUMBERS[EVERY_FORMAT[format].name] if format in EVERY_FORMAT else len(FORMAT_NUMBERS),
        **{f"format_{name}": number for name, number in FORMAT_NUMBERS.items()},
        source=PLAIN.get(format, 0),
    )


def upload_vector(device: Device, stack: Stack) -> int:
    """Uploads small weights as f32, with their rows back to back, and returns their address."""
    values = np.concatenate([np.pad(w.values().ravel(), (0, -w.rows * w.columns % TILE_ROWS)) for w in stack])
    address = device.allocate(values.nbytes)
    device.upload(address, values)
    return address


def upload_matrices(device: Device, stacks: Mapping[Stack, Type], threads: int) -> dict[Stack, int]:
    """Uploads and packs matrices, and returns their addresses. `stacks` has the 16-bit type of each one's matmuls."""
    weights = [weight for stack in stacks for weight in stack]
    needed = sum(map(stack_bytes, stacks))
    free = device.free_bytes()
    if needed > free:
        raise TenonError(
            f"This model needs {size_text(needed)} of GPU memory, but {size_text(free)} is free. Close other programs "
            "that use the GPU, give other open LLMs a cache_bytes, use a smaller model or format (such as "
            "quant='q4_k'), or use device='cpu'."
        )
    if rare := [weight for weight in weights if not _packable(weight)]:
        notice(
            f"There is no GPU kernel for {', '.join(sorted({weight.format.upper() for weight in rare}))}, so those "
            f"weights take {size_text(stack_bytes(tuple(rare)))} as 16-bit values."
        )
    device.load([pack_kernel(weight, half) for stack, half in stacks.items() for weight in stack])
    addresses = {stack: device.allocate(stack_bytes(stack)) for stack in stacks}
    pieces = [
        _Piece(weight, rows, stacks[stack], address + stack_bytes(stack[:index]))
        for stack, address in addresses.items()
        for index, weight in enumerate(stack)
        for rows in _piece_ranges(weight)
    ]
    staging = device.allocate(max([PIECE_BYTES, *(TILE_ROWS * 4 * weight.columns for weight in weights)]))
    staged = None
    with progress(progress_label(weights), len(pieces)) as advance:
        for (weight, rows, half, matrix), data in zip(pieces, _read_ahead(pieces, threads), strict=True):
            if data is not staged:
                device.upload(staging, staged := data)
            address = matrix + _tiles_before(weight, rows.start) * tile_bytes(weight)
            first = weight.repetition.offset + rows.start * weight.row_bytes if weight.repetition else 0
            grid = ceil_div(layout_of(weight.format).units(weight.columns), PACK_WARPS), tiles_for(len(rows))
            device.run(Launch(pack_kernel(weight, half), grid, (address, staging, len(rows), first, data.nbytes)))
            advance(1)
    device.free(staging)
    return addresses


def _packable(weight: Weight) -> bool:
    return weight.format in QUANTISED or weight.format in PLAIN


def _tiles_before(weight: Weight, row: int) -> int:
    matrices, rest = divmod(row, _matrix_rows(weight))
    return matrices * tiles_for(_matrix_rows(weight)) + tiles_for(rest)


def _matrix_rows(weight: Weight) -> int:
    """The rows of each matrix of a weight. Experts that need no padding can go as one matrix."""
    return weight.shape[1] if len(weight.shape) == 3 and weight.shape[1] % TILE_ROWS else weight.rows


def _piece_ranges(weight: Weight) -> list[range]:
    size, step = _matrix_rows(weight), _piece_rows(weight)
    matrices = [range(first, first + size) for first in range(0, weight.rows, size)]
    return [rows[start : start + step] for rows in matrices for start in range(0, size, step)]


def _piece_rows(weight: Weight) -> int:
    if weight.repetition:
        return PIECE_TILES * TILE_ROWS
    row_bytes = weight.row_bytes if _packable(weight) else 4 * weight.columns
    return min(max(PIECE_BYTES // (TILE_ROWS * row_bytes), 1), PIECE_TILES) * TILE_ROWS


def _read_ahead(pieces: Sequence[_Piece], threads: int) -> Iterator[NDArray[Any]]:
    """Each piece's bytes in turn. Reading, and quantising on load, run a few pieces ahead on other threads."""
    quantizers = native_readers({piece.weight for piece in pieces})

    def read(weight: Weight, rows: range) -> NDArray[Any]:
        if weight.repetition:
            return weight.repetition.pattern
        reader: Callable[[int, int], NDArray[Any]] = weight.read if _packable(weight) else weight.values
        return quantizers.get(weight, reader)(rows.start, rows.stop)

    pending: deque[Future[NDArray[Any]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            pending.append(pool.submit(read, piece.weight, piece.rows))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
