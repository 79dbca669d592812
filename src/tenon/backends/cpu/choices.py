"""The kernels as the tuner names them, and what its choices make of their sources."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace

from tenon.backends.cpu import compiler
from tenon.backends.cpu.compiler import KERNELS
from tenon.backends.cpu.layouts import layout_of
from tenon.backends.cpu.lowering import Phase
from tenon.backends.cpu.packing import Matrix
from tenon.backends.cpu.spaces import FIXED, SPACES
from tenon.backends.cpu.target import Target, processor_name
from tenon.backends.tuned import sources
from tenon.backends.tuned.keys import Choice, KernelKey, Selection, placement_of
from tenon.core.ir import ops
from tenon.core.ir.graph import Model
from tenon.util import machine

MAX_THREADS = 256  # as in kernels/thread_pool.c
CONSTANT = re.compile(r"^#define (\w+) (-?\d+)$", re.MULTILINE)


def hardware(target: Target, threads: int) -> str:
    """All that a measurement depends on besides the kernel, as stored wisdom names it."""
    found = compiler.find_compiler()
    name = "zig" if found.is_zig else os.path.basename(found.command[0])
    return f"{' '.join(processor_name().split())}, {target.name}, {threads} threads, {name}"


def keys_of(phases: Iterable[Phase]) -> dict[str, KernelKey]:
    """The tuner's key for each kernel, by its default source."""
    return {text: _kernel_key(phase) for text, phase in {phase.source: phase for phase in phases}.items()}


def chosen_source(text: str, choice: Choice) -> str:
    text = CONSTANT.sub(lambda line: f"#define {line[1]} {choice.parameters.get(line[1], int(line[2])):d}", text)
    return sources.with_edits(KERNELS, text, choice.files)


def weights_key(model: Model, target: Target) -> KernelKey:
    matrices = [weight for weight in model.weights if len(weight.shape) > 1]
    kinds = {layout_of(weight.format, target).kind for weight in matrices}
    widths = {"int": target.int_tile[0], "float": target.float_tile[0]}
    defaults = {"THREAD_PERCENT": 100, "HUGE_PAGES": 1}
    defaults |= {f"{kind.upper()}_WIDE": widths[kind] for kind in sorted(kinds)}
    if any(weight.format == "bf16" for weight in matrices):
        defaults["PACKS_BF16"] = int(target.packs_bf16)
    free = defaults.keys() - FIXED.get(target.name, ())
    return KernelKey(
        "weights",
        f"{sum(weight.nbytes for weight in matrices)} bytes",
        sources.short_digest(repr([defaults, [(weight.format, weight.shape) for weight in matrices]])),
        sources.digest(KERNELS, tuple(sorted(path.name for path in KERNELS.glob("linear*")))),
        space={name: parameter for name, parameter in SPACES["weights"].items() if name in free},
        defaults=defaults,
    )


def placement(target: Target, selection: Selection) -> tuple[Target, bool]:
    """The target with its panels as chosen, and whether the weights get huge pages."""
    chosen = placement_of(selection)

    def tile(default: tuple[int, int], name: str) -> tuple[int, int]:
        (usual, rows), wide = default, chosen.get(name, default[0])
        return wide, max(min(rows, rows * usual // wide), 2)  # a wider tile has registers for fewer rows

    tiles = tile(target.int_tile, "INT_WIDE"), tile(target.float_tile, "FLOAT_WIDE")
    packs_bf16 = bool(chosen.get("PACKS_BF16", target.packs_bf16))
    return replace(target, int_tile=tiles[0], float_tile=tiles[1], packs_bf16=packs_bf16), bool(
        chosen.get("HUGE_PAGES", 1)
    )


def thread_count(percent: int = 100) -> int:
    """Above 100 percent, threads go to any efficiency cores, and to each core's second processor."""
    processors = len(machine.allowed_cpus()) or os.cpu_count() or 1
    return min(max(machine.cores() * percent // 100, 1), processors, MAX_THREADS)


def _kernel_key(phase: Phase) -> KernelKey:
    files = sources.included(KERNELS, phase.source)
    family = files[0].partition(".")[0]
    constants = {x: int(value) for x, value in CONSTANT.findall(phase.source)}
    space = {name: parameter for name, parameter in SPACES.get(family, {}).items() if name in constants}
    # The tuner compares logits, so it could not tell a wrong sampler from a right one.
    editable = tuple(name for name in files if name != "step.h") if phase.nodes else ()
    digests = sources.short_digest(phase.source), sources.digest(KERNELS, files)
    defaults = {name: constants[name] for name in space}
    return KernelKey(family, _shape(phase, family, constants), *digests, editable, space, defaults)


def _shape(phase: Phase, family: str, constants: dict[str, int]) -> str:
    matrix = next((operand for operand in phase.operands if isinstance(operand, Matrix)), None)
    match [node.op for node in phase.nodes]:
        case row_ops if family == "rows":
            return " ".join(dict.fromkeys(type(op).__name__.lower() for op in row_ops))
        case [ops.Linear() | ops.Embed()] if matrix:
            return f"{matrix.layout.format} {matrix.rows}x{matrix.columns}"
        case [ops.Experts([weight, *_])] if matrix:
            count, rows, columns = weight.shape
            return f"{matrix.layout.format} {count}x{len(matrix.weights) * rows}x{columns}"
        case [ops.Attend(cache)]:
            window = f" window {cache.window}" if cache.window else ""
            heads = phase.nodes[0].output.width // cache.dim
            merge = " merge" if constants.get("MERGING") else ""
            return f"{heads}/{cache.heads}x{cache.dim}{window}{merge}"
    return str(phase.nodes[0].output.width) if phase.nodes else ""
