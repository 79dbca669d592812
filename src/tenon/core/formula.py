"""Element-wise arithmetic, captured as a tree so that a back end can evaluate it or print it as a kernel."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Formula:
    """`kind` is "input" (`number` is its index), "constant", or the function that is applied to `operands`."""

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

    __radd__ = __add__
    __rmul__ = __mul__


def _apply(kind: str, *operands: Formula | float) -> Formula:
    return Formula(kind, tuple(x if isinstance(x, Formula) else Formula("constant", number=x) for x in operands))


def exp(x: Formula) -> Formula:
    return _apply("exp", x)


def silu(x: Formula) -> Formula:
    return x / (1 + exp(-x))
