"""Prints ops that each work within a row as one fused kernel."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tenon.backends.codegen import FormulaPrinter
from tenon.backends.cpu.compiler import literal
from tenon.backends.cpu.layouts import Integers
from tenon.backends.cpu.packing import Vector
from tenon.core.chunk import InputKind
from tenon.core.ir import ops
from tenon.core.ir.graph import Node, Op, Scope, Value
from tenon.core.kv_cache.spec import ConvState, Paged
from tenon.formats.weight import Weight

PRINTER = FormulaPrinter(
    float_from_bits="constant",
    functions={
        "divide": "({} / {})",
        "exp": "exponential({})",
        "log": "any_logarithm({})",
        "log1p": "logarithm_of_one_plus({})",
        "sqrt": "square_root({})",
        "tanh": "hyperbolic_tangent({})",
        "maximum": "maximum({}, {})",
        "minimum": "minimum({}, {})",
        "where": "where({}, {}, {})",
    },
)


@dataclass(frozen=True)
class Quantize(ops.RowOp):
    """Rounds the input of a matmul with quantised weights."""

    layout: Integers


@dataclass(frozen=True)
class Angles(ops.RowOp):
    """A rotation's cosines and sines at the row's position. They are made once a step, for every layer."""

    frequencies: Weight
    magnitude: float
    stride: int
    shift: int
    axes: Weight | None
    scope = Scope.POSITION


@dataclass(frozen=True)
class Tokens(Op):
    """The step's token ids as a value, for ops that take any."""

    fusible = True


@dataclass(frozen=True)
class LookUp(ops.RowOp):
    """An embedding by ids that a router chose. Its table is small, and kept as plain rows."""

    table: Weight


def statement(
    node: Node, address: Callable[[Value | Vector | Paged | ConvState], str], drafts: int, q8_cache: bool
) -> str:
    """The C for one op. `address` gives the expression for an operand's current row."""

    def floats(operand: Value | Weight) -> str:
        return f"((float *){address(Vector(operand) if isinstance(operand, Weight) else operand)})"

    inputs = [floats(value) for value in node.inputs]
    widths = [value.width for value in node.inputs]
    y, width = floats(node.output), node.output.width
    match node.op:
        case Tokens():
            return f"{y}[0] = step->token[row];"
        case ops.Positions():
            return f"{y}[0] = step->position[row];"
        case LookUp(table):
            return _call("look_up_rows", y, *inputs, floats(table), *widths, table.columns)
        case ops.RmsNorm(weight, eps):
            return _call("rms_norm", y, *inputs, floats(weight), width, weight.columns, float(eps))
        case ops.InputRows(replaces, kind):
            own = f"step->token_inputs[{kind:d}][row]"
            return _call("copy_bytes", y, f"{own} ? {own} : {inputs[0]}" if replaces else own, 4 * width)
        case ops.Recall(conv_state, back):
            part = f"(step->position[row] - {back:d}) % {conv_state.parts + drafts:d}"
            return _call(
                "copy_bytes",
                y,
                f"part_of(step, step->block_tables[row], (Location *){address(conv_state)}, {part})",
                4 * width,
            )
        case Angles(frequencies, magnitude, stride, shift, axes):
            position = f"step->position[row] / {stride:d} * {stride:d} + {shift:d}"
            mrope = (f"step->token_inputs[{InputKind.POSITION_IDS:d}][row]", floats(axes)) if axes else ("0", "0")
            sizes = frequencies.columns, float(magnitude)
            return _call("rope_angles", y, floats(frequencies), *sizes, position, *mrope)
        case ops.Rope(pairs, _, adjacent, before, after):
            return _call("rope", y, *inputs, width, len(pairs), adjacent, before, after)
        case ops.Rowwise(formula, vectors):
            sized = zip([*inputs, *map(floats, vectors)], [*widths, *(x.columns for x in vectors)], strict=True)
            operands = [f"repeated({x}, v, {width // size:d})" for x, size in sized]
            loop = f"for (int v = 0; v < CEIL_DIV({width:d}, LANES); v++)"
            return f"{loop} ((vf *){y})[v] = {PRINTER.expression(formula, operands.__getitem__)};"
        case ops.Columns(start):
            return _call("copy_bytes", y, f"{inputs[0]} + {start:d}", 4 * width)
        case ops.Concat():
            parts = zip(itertools.accumulate(widths, initial=0), inputs, widths, strict=False)
            return " ".join(_call("copy_bytes", f"{y} + {start:d}", x, 4 * size) for start, x, size in parts)
        case ops.Total():
            return f"{y}[0] = {_call('total', *inputs, *widths)}"
        case ops.Softmax():
            return _call("softmax", y, *inputs, width)
        case ops.TopK(groups):
            return _call("top_k", y, *inputs, groups, widths[0] // groups, width // groups, f"(u64[{width:d}]){{0}}")
        case ops.Gather(order):
            return _call("gather", y, *inputs, *([floats(order)] if order else []), width)
        case ops.Mix(count, transposed, matrix):
            sums = widths[0] // count
            return _call(
                "mix", y, *inputs, *([floats(matrix)] if matrix else []), sums, count, width // sums, transposed
            )
        case ops.Sinkhorn(size, rounds, eps):
            return _call("sinkhorn", y, *inputs, size, rounds, float(eps))
        case ops.Store(cache):
            common: list[str | int] = ["step", "row", f"(Location *){address(cache)}", *inputs, cache.heads, cache.dim]
            if not cache.values:
                return _call("store_plain", *common, cache.stride)
            return _call("store_q8_0" if q8_cache else "store", *common)
        case ops.SelectOutputs():
            return _call("copy_bytes", y, *inputs, 4 * width)
        case Quantize(layout):
            return _call(
                "quantize", f"(char *){y}", *inputs, *widths, layout.span, layout.group, layout.zero, layout.minimum
            )
    raise NotImplementedError(node.op)


def kernel(statements: list[str], outputs_only: bool, scratch_bytes: int) -> str:
    rows = "step->outputs" if outputs_only else "step->rows"
    return "\n".join(
        [
            '#include "rows.h"',
            f"const i64 scratch_bytes = {scratch_bytes:d};",
            f"int count_tasks(const Step *step, char *const *operands) {{ return row_tasks(step, {rows}); }}",
            "void run_task(const Step *step, char *const *operands, int task, void *scratch) {",
            f"  FOR_TASK_ROWS(row, {rows}) {{",
            *(f"    {line}" for line in statements),
            "  }",
            "}",
        ]
    )


def _call(function: str, *arguments: str | int | float) -> str:
    return f"{function}({', '.join(x if isinstance(x, str) else literal(x) for x in arguments)});"
