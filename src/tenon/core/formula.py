"""Element-wise arithmetic, captured as a tree so that a back end can evaluate it or print it as a kernel."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

NO_COMPARING = "a formula is traced, so Python cannot compare it: use where(x, yes, no), which tests for 0"
ONLY_OPERANDS = "a formula is made of numbers, and of the values and constants that ops.rowwise was given"


@dataclass(frozen=True)
class Formula:
    """`kind` is "input" (`number` is its index), "constant", or the NumPy function that is applied to `operands`."""

    kind: str
    operands: tuple[Formula, ...] = ()
    number: float = 0

    def __add__(self, other: Formula | float) -> Formula:
        return _apply("add", self, other)

    def __sub__(self, other: Formula | float) -> Formula:
        return _apply("subtract", self, other)

    def __mul__(self, other: Formula | float) -> Formula:
        return _apply("multiply", self, other)

    def __truediv__(self, other: Formula | float) -> Formula:
        return _apply("divide", self, other)

    def __neg__(self) -> Formula:
        return _apply("negative", self)

    def __rsub__(self, other: float) -> Formula:
        return _apply("subtract", other, self)

    def __rtruediv__(self, other: float) -> Formula:
        return _apply("divide", other, self)

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the arithmetic to us
    __radd__ = __add__
    __rmul__ = __mul__


def _apply(kind: str, *operands: Formula | float) -> Formula:
    assert not any(isinstance(x, bool) for x in operands), NO_COMPARING
    assert all(isinstance(x, Formula | numbers.Real) for x in operands), ONLY_OPERANDS
    return Formula(kind, tuple(x if isinstance(x, Formula) else Formula("constant", number=x) for x in operands))


def exp(x: Formula) -> Formula:
    return _apply("exp", x)


def log(x: Formula) -> Formula:
    return _apply("log", x)


def sqrt(x: Formula) -> Formula:
    return _apply("sqrt", x)


def tanh(x: Formula) -> Formula:
    return _apply("tanh", x)


def maximum(x: Formula, y: Formula | float) -> Formula:
    return _apply("maximum", x, y)


def minimum(x: Formula, y: Formula | float) -> Formula:
    return _apply("minimum", x, y)


def where(condition: Formula, yes: Formula | float, no: Formula | float) -> Formula:
    """`no` where the condition is 0."""
    return _apply("where", condition, yes, no)


def clip(x: Formula, limit: float) -> Formula:
    return minimum(maximum(x, -limit), limit)


def sigmoid(x: Formula) -> Formula:
    return 1 / (1 + exp(-x))


def softplus(x: Formula) -> Formula:
    return maximum(x, 0) + _apply("log1p", exp(minimum(x, -x)))


def gelu_tanh(x: Formula) -> Formula:
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh y) / 2 is sigmoid 2y


def silu(x: Formula) -> Formula:
    return x / (1 + exp(-x))
