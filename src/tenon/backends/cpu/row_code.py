"""Prints a chain of ops that each work within a row as one kernel."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from tenon.backends.cpu.compiler import literal
from tenon.backends.cpu.layouts import Integers
from tenon.backends.cpu.packing import Vector
from tenon.core import ops
from tenon.core.formula import Formula
from tenon.core.graph import Node, Op, Value
from tenon.core.state import Paged
from tenon.formats.weight import Weight

OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
FUNCTIONS = {"negative": "-", "exp": "exponential"}


@dataclass(frozen=True)
class Quantize(Op):
    """Rounds the input of a product with quantised weights."""

    layout: Integers


@dataclass(frozen=True)
class Angles(Op):
    """A rotation's cosines and sines at the row's position. They are made once a step, for every layer."""

    frequencies: Weight
    magnitude: float


def statement(node: Node, address: Callable[[Value | Vector | Paged], str]) -> str:
    """The C for one op. `address` gives the expression for an operand's current row."""
    width = node.inputs[0].width if node.inputs else 0
    inputs = [f"(float *){address(value)}" for value in node.inputs]
    if isinstance(node.op, ops.Store):
        cache = node.op.cache
        return _call("store", "step", "row", address(cache), *inputs, cache.heads, cache.dim)
    output = f"(void *){address(node.output)}"
    match node.op:
        case ops.RmsNorm(weight, eps):
            weights = f"(float *){address(Vector(weight))}"
            return _call("rms_norm", output, *inputs, weights, width, weight.columns, float(eps))
        case Angles(weight, magnitude):
            frequencies = f"(float *){address(Vector(weight))}"
            return _call("rope_angles", output, frequencies, weight.columns, float(magnitude), "step->position[row]")
        case ops.Rope(frequencies, _, adjacent):
            return _call("rope", output, *inputs, width, len(frequencies), adjacent)
        case ops.Rowwise(formula, vectors):
            operands = [f"((vf *){x})[v]" for x in (*inputs, *(address(Vector(vector)) for vector in vectors))]
            loop = f"for (int v = 0; v < CEIL_DIV({width:d}, LANES); v++)"
            return f"{loop} ((vf *){output})[v] = {_expression(formula, operands)};"
        case ops.TakeRows():
            return _call("copy_bytes", output, *inputs, 4 * width)
        case Quantize(layout):
            return _call("quantize", output, *inputs, width, layout.span, layout.group, layout.zero, layout.minimum)
    raise NotImplementedError(node.op)


def kernel(statements: list[str], taken: bool, scratch_bytes: int) -> str:
    rows = "step->outputs" if taken else "step->rows"
    return "\n".join(
        [
            '#include "rows.h"',
            f"const i64 scratch_bytes = {scratch_bytes:d};",
            f"int count_tasks(const Step *step) {{ return row_tasks(step, {rows}); }}",
            "void run_task(const Step *step, char *const *operands, int task, void *scratch) {",
            f"  FOR_TASK_ROWS(row, {rows}) {{",
            *(f"    {line}" for line in statements),
            "  }",
            "}",
        ]
    )


def _call(function: str, *arguments: str | int | float) -> str:
    return f"{function}({', '.join(x if isinstance(x, str) else literal(x) for x in arguments)});"


def _expression(formula: Formula, operands: list[str]) -> str:
    if formula.kind == "input":
        return operands[int(formula.number)]
    if formula.kind == "constant":
        return f"constant({struct.unpack('I', struct.pack('f', formula.number))[0]:#x})"
    terms = [_expression(operand, operands) for operand in formula.operands]
    if formula.kind in OPERATORS:
        return f"({terms[0]} {OPERATORS[formula.kind]} {terms[1]})"
    return f"{FUNCTIONS[formula.kind]}({terms[0]})"
