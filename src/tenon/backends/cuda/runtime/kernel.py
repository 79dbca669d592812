"""A kernel is a file of kernels/, specialised by constants that are printed ahead of it.

Only numbers are printed, so no text from a model's files can reach the compiler.
"""

import functools
import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path

from tenon.backends.codegen import FormulaPrinter
from tenon.core.ir.formula import Formula

SOURCES = Path(__file__).parent.parent / "kernels"

PRINTER = FormulaPrinter(
    float_from_bits="__uint_as_float",
    functions={
        "divide": "__fdividef({}, {})",
        "exp": "__expf({})",
        "log": "logf({})",
        "log1p": "log1pf({})",
        "sqrt": "sqrtf({})",
        "tanh": "tanhf({})",
        "maximum": "max_or_nan({}, {})",
        "minimum": "min_or_nan({}, {})",
        "where": "({} != 0 ? {} : {})",
    },
)

Constant = int | float | tuple[int, ...] | tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel's source and its block's resources. `specialise` makes them, and gives equal ones one identity."""

    name: str
    source: str
    threads: int
    shared_bytes: int  # dynamic shared memory; the compiler adds what the kernel declares itself
    strict: bool = False  # the compiler may not contract to FMA, which it would do differently in each kernel
    # What horizontal fusion has to know.
    unused_bytes: int = 0  # the end of `shared_bytes`, which only keeps other blocks off the multiprocessor
    static_bytes: int = 0  # the shared memory that printed code declares
    registers: int = 64  # with fewer for each thread, it would spill
    has_producers: bool = False


@functools.cache
def with_resources(kernel: Kernel, unused_bytes: int = 0, static_bytes: int = 0, registers: int = 64) -> Kernel:
    """The same kernel, with `unused_bytes` more of shared memory, and with its other needs noted."""
    shared_bytes = kernel.shared_bytes + unused_bytes
    return replace(
        kernel, shared_bytes=shared_bytes, unused_bytes=unused_bytes, static_bytes=static_bytes, registers=registers
    )


@functools.cache
def with_producers(kernel: Kernel, warps: int) -> Kernel:
    """The same kernel with so many more warps, as PRODUCER_THREADS."""
    source = f"#define PRODUCER_THREADS {32 * warps}\n{kernel.source}"
    return replace(kernel, source=source, threads=kernel.threads + 32 * warps, has_producers=True)


@functools.cache
def strictly(kernel: Kernel) -> Kernel:
    """The same kernel without FMA contraction, as batch invariance needs."""
    return replace(kernel, strict=True)


@functools.cache
def specialise(
    name: str,
    threads: int,
    shared_bytes: int = 0,
    formula: Formula | None = None,
    code: str = "",
    /,
    **constants: Constant,
) -> Kernel:
    """The kernel of kernels/`name`.cu, with its constants printed in capitals ahead of it.

    A `formula` becomes a function of that name. `code` follows the file, and defines what that only declares.
    """
    constants = {"threads": threads, "shared_bytes": shared_bytes, **constants}
    lines = [f"#define NAME {name}", *(_declaration(key.upper(), value) for key, value in constants.items())]
    if formula:
        lines += ['#include "common.cuh"', function("formula", formula)]
    return Kernel(name, "\n".join([*lines, f'#include "{name}.cu"', code, ""]), threads, shared_bytes)


def function(name: str, formula: Formula) -> str:
    """The CUDA source of a function that evaluates a formula."""
    return f"inline float {name}(const float* in) {{ return {expression(formula)}; }}"


def _declaration(name: str, value: Constant) -> str:
    items = (value or (0,)) if isinstance(value, tuple) else (value,)  # C has no empty arrays
    is_float = isinstance(items[0], float)
    literals = ", ".join(literal(item) if is_float else str(int(item)) for item in items)
    kind = "float" if is_float else "int"
    if isinstance(value, tuple):
        return f"constexpr {kind} {name}[] = {{{literals}}};"
    return f"constexpr {kind} {name} = {literals};"


def expression(formula: Formula) -> str:
    """The CUDA expression for a formula whose inputs are in an array called `in`."""
    return PRINTER.expression(formula, lambda index: f"in[{index}]")


def literal(value: float) -> str:
    assert math.isfinite(value)
    (single,) = struct.unpack("f", struct.pack("f", value))
    return f"{single!r}f"
