"""Horizontal fusion: small kernels that need nothing of each other become the parts of one launch.

A step of a few rows spends more time between its kernels than in them. So a shared expert runs beside the router and
the routed experts, and row-wise ops, such as a top-k, are repeated in every block of the matmuls that read them. The
parts keep their own source and the order of their sums. See kernels/horizontal_fusion.cu.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from tenon.backends.cuda.lowering.emitter import Argument, TensorRef
from tenon.backends.cuda.runtime.device import Card, Work
from tenon.backends.cuda.runtime.kernel import SOURCES, Kernel, specialise
from tenon.backends.passes import Buffer
from tenon.backends.tuned.sources import INCLUDE, ONCE, shipped
from tenon.util.maths import round_up

Call = tuple[Work, tuple[int, int], Sequence[Argument]]

# These kernels write only buffers that no earlier call names, and all their threads wait for their inputs once.
READERS = {"matmul", "gemv_registers", "matmul_f32", "moe_gemv"}  # can take a prologue's results from shared memory
PARTS = READERS | {"moe_sort", "moe_grouped_gemm", "fused_row_ops", "elementwise"}
INPUT_ARGUMENT = 2  # of moe_gemv.cu
MAX_PARTS, MAX_THREADS, MAX_ARGUMENTS = 4, 1024, 64
REGISTERS = 1 << 16  # of a multiprocessor
MAX_STATIC_BYTES = 48 << 10  # of the shared memory that a kernel declares itself
SPARE_STATIC_BYTES = 1 << 10  # for each part, beyond what its `Kernel` says
MAX_PROLOGUE_BYTES = 64 << 10  # of activations that each block reads for its prologue
ALIGNMENT = 128


class Role(IntEnum):
    """The numbers are those of `Role` in the kernel."""

    INDEPENDENT = 0
    PROLOGUE = 1
    READER = 2
    ROUTED = 3


@dataclass(eq=False)
class _Part:
    kernel: Kernel
    grid: tuple[int, int]
    arguments: Sequence[Argument]
    reads: dict[Buffer, TensorRef]
    writes: dict[Buffer, TensorRef]

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    def needs(self, other: "_Part") -> bool:
        return not self.reads.keys().isdisjoint(other.writes)


class _Local(NamedTuple):
    """An argument that points into a prologue's result, whose row has `row_bytes`."""

    at: int  # in shared memory
    row_bytes: int


class _PrintedPart(NamedTuple):
    """What the fused kernel's source says about a part."""

    kernel: Kernel
    role: Role
    grid: tuple[int, int]
    shared_start: int
    arguments: tuple[int | _Local, ...]  # a number stands for that argument of the launch
    published: tuple[tuple[int, _Local], ...]  # a prologue's results, and the arguments that say where they go


def fuse_horizontally(calls: Sequence[Call], card: Card) -> list[Call]:
    """Moves each call to the earliest launch that can take it. No call passes one that cannot be a part."""
    fused: list[Call] = []
    launches: list[list[_Part]] = []  # since the last call that cannot be a part
    named: set[Buffer] = set()
    for call in calls:
        if part := _as_part(call, named):
            _place(part, launches, card)
        else:
            fused += [*map(_launch_of, launches), call]
            launches = []
        named.update(x.buffer for x in call[2] if isinstance(x, TensorRef) and x.buffer)
    return [*fused, *map(_launch_of, launches)]


def _as_part(call: Call, named: set[Buffer]) -> _Part | None:
    """A call with what it reads and writes, if it can be moved. `named` has the buffers of the earlier calls."""
    work, grid, arguments = call
    tensors = [x for x in arguments if isinstance(x, TensorRef) and x.stride]
    buffers = {x.buffer: x for x in tensors if x.buffer}
    writes = {buffer: x for buffer, x in buffers.items() if buffer not in named}
    if not isinstance(work, Kernel) or work.name not in PARTS or work.has_producers:
        return None
    if not writes or not all(x.buffer for x in tensors):
        return None
    return _Part(work, grid, arguments, {buffer: x for buffer, x in buffers.items() if buffer in named}, writes)


def _place(part: _Part, launches: list[list[_Part]], card: Card) -> None:
    first = max((index for index, parts in enumerate(launches) if any(map(part.needs, parts))), default=0)
    for parts in launches[first:]:
        if _can_share_launch([*parts, part], card):
            return parts.append(part)
    if launches and (prologue := _prologue_of(launches[-1])) and _can_hide_prologue(part, prologue, launches[-1], card):
        launches[-1:] = [prologue, part], [x for x in launches[-1] if x is not prologue]
    else:
        launches.append([part])


def _can_hide_prologue(part: _Part, prologue: _Part, last: list[_Part], card: Card) -> bool:
    """Whether a part that needs a launch of its own can go before the last, and have that one's prologue beside it."""
    return not any(map(part.needs, last)) and _can_share_launch([prologue, part], card)


def _can_share_launch(parts: list[_Part], card: Card) -> bool:
    needed = [x for x in parts if any(other.needs(x) for other in parts)]
    if len(parts) > MAX_PARTS or len(needed) > 1 or any(x.blocks > card.processors for x in parts):
        return False
    if needed and not _can_be_prologue(needed[0], [x for x in parts if x.needs(needed[0])]):
        return False
    threads = sum(x.kernel.threads for x in parts)
    static_bytes = sum(x.kernel.static_bytes + SPARE_STATIC_BYTES for x in parts)
    return (
        threads <= MAX_THREADS
        and threads * max(x.kernel.registers for x in parts) <= REGISTERS
        and static_bytes <= MAX_STATIC_BYTES
        and static_bytes + _shared_starts(parts)[1] <= card.block_shared_bytes
        and sum(len(x.arguments) for x in parts) <= MAX_ARGUMENTS
    )


def _can_be_prologue(part: _Part, readers: list[_Part]) -> bool:
    """Whether row-wise ops are short, and each block of their readers has one row."""
    rows = part.grid[0]
    return (
        part.kernel.name == "fused_row_ops"
        and sum(map(_row_bytes, part.reads.values())) <= MAX_PROLOGUE_BYTES
        and all(x.kernel.name in READERS and x.grid[1] == rows for x in readers)
        and (rows == 1 or len(readers) == 1)
    )


def _prologue_of(parts: list[_Part]) -> _Part | None:
    return next((x for x in parts if any(other.needs(x) for other in parts)), None)


def _row_bytes(tensor: TensorRef) -> int:
    return tensor.stride * tensor.type.size


def _shared_starts(parts: list[_Part]) -> tuple[dict[_Part | Buffer, int], int]:
    """Where each part's shared memory starts, and each of the prologue's results; and where they all end."""
    sizes: dict[_Part | Buffer, int] = {x: x.kernel.shared_bytes - x.kernel.unused_bytes for x in parts}
    if prologue := _prologue_of(parts):
        sizes |= {buffer: _row_bytes(tensor) for buffer, tensor in prologue.writes.items()}
    *starts, end = itertools.accumulate((round_up(size, ALIGNMENT) for size in sizes.values()), initial=0)
    return dict(zip(sizes, starts, strict=True)), end


def _launch_of(parts: list[_Part]) -> Call:
    if len(parts) == 1:
        return parts[0].kernel, parts[0].grid, parts[0].arguments
    prologue = _prologue_of(parts)
    readers = [x for x in parts if prologue and x.needs(prologue)]
    starts, shared_bytes = _shared_starts(parts)
    arguments: list[Argument] = []
    printed = []
    for part in parts:
        numbered = dict(enumerate(part.arguments, len(arguments)))
        local = {
            index: _Local(starts[x.buffer] + x.offset, _row_bytes(x))
            for index, x in numbered.items()
            if prologue and isinstance(x, TensorRef) and x.buffer in prologue.writes
        }
        own = tuple(local.get(index, index) for index in numbered)
        if part is prologue:
            grid = max(x.grid for x in readers)
            printed.append(_PrintedPart(part.kernel, Role.PROLOGUE, grid, starts[part], own, tuple(local.items())))
        else:
            is_routed = part.kernel.name == "moe_gemv" and not isinstance(own[INPUT_ARGUMENT], _Local)
            role = Role.INDEPENDENT if part not in readers else Role.ROUTED if is_routed else Role.READER
            printed.append(_PrintedPart(part.kernel, role, part.grid, starts[part], own, ()))
        arguments += part.arguments
    last_read = _last_read(prologue, readers) if prologue else 0
    kernel = _kernel(tuple(printed), last_read, max(shared_bytes, *(x.kernel.shared_bytes for x in parts)))
    return kernel, (max(math.prod(x.grid) for x in printed), 1), arguments


def _last_read(prologue: _Part, readers: list[_Part]) -> int:
    """The argument for the last of a prologue's results that its readers need. It writes them in their order."""
    wanted = {buffer for reader in readers for buffer in reader.reads if buffer in prologue.writes}
    return max(index for index, x in enumerate(prologue.arguments) if isinstance(x, TensorRef) and x.buffer in wanted)


@functools.cache
def _kernel(parts: tuple[_PrintedPart, ...], last_read: int, shared_bytes: int) -> Kernel:
    namespaces = [
        f"namespace part{index} {{\nusing Own = Part<{index}>;\n{_standalone(part.kernel.source, index)}\n}}"
        for index, part in enumerate(parts)
    ]
    branches = [line for index, part in enumerate(parts) for line in _branch(index, part)]
    first_threads = tuple(itertools.accumulate((x.kernel.threads for x in parts), initial=0))
    kernel = specialise(
        "horizontal_fusion",
        first_threads[-1],
        shared_bytes,
        None,
        "\n".join([*namespaces, "INLINE void run_part(const Args& args, u32 first_of_warp) {", *branches, "}"]),
        parts=len(parts),
        last_read=last_read,
        prologue_threads=sum(x.kernel.threads for x in parts if x.role == Role.PROLOGUE),
        arguments=sum(len(x.arguments) for x in parts),
        roles=tuple(x.role for x in parts),
        first_threads=first_threads,
        part_blocks=tuple(math.prod(x.grid) for x in parts),
        part_widths=tuple(x.grid[0] for x in parts),
        shared_starts=tuple(x.shared_start for x in parts),
    )
    return replace(kernel, strict=any(x.kernel.strict for x in parts))


def _branch(index: int, part: _PrintedPart) -> list[str]:
    """The lines of `run_part` for one part."""
    own = f"Part<{index}>"
    words = [
        f"{own}::local({x.at}, {x.row_bytes})" if isinstance(x, _Local) else f"args.at[{x}]" for x in part.arguments
    ]
    lines = [f"part{index}::run(arguments_of<part{index}::Args>({', '.join(words)}));"]
    if part.role == Role.PROLOGUE:
        lines.append(f"{own}::synchronise();")
        lines += [f"{own}::publish(args.at[{argument}], {x.at}, {x.row_bytes});" for argument, x in part.published]
    return [f"    if ({own}::has(first_of_warp)) {{", *(f"        {line}" for line in [*lines, "return;"]), "    }"]


def _standalone(source: str, index: int) -> str:
    """A kernel's source with its includes written out, as each namespace needs them anew."""
    seen = set()

    def paste(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return INCLUDE.sub(paste, ONCE.sub("", shipped(SOURCES, match[1])))

    return INCLUDE.sub(paste, re.sub(r"#define NAME .*", "", source)).replace("PASTED_", f"PASTED_{index}_")
