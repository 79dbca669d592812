"""The ops that models are written in. Each is a function for models to call, and a record for back ends to read.

`backends/reference.py` defines what each one computes. Only `store` and `attend` look across tokens or touch state.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tenon.core.formula import Formula
from tenon.core.graph import Node, Op, Value
from tenon.core.state import Paged
from tenon.formats.weight import Weight


def _call(op: Op, *inputs: Value, width: int) -> Value:
    first = inputs[0]
    assert all(x.taken == first.taken for x in inputs), "an op's inputs must have the same rows"
    output = Value(first.graph, width, first.taken or isinstance(op, TakeRows))
    first.graph.add(Node(op, inputs, output))
    return output


@dataclass(frozen=True)
class Embed(Op):
    table: Weight


def embed(tokens: Value, table: Weight) -> Value:
    return _call(Embed(table), tokens, width=table.columns)


@dataclass(frozen=True)
class Linear(Op):
    weights: tuple[Weight, ...]  # one, until a pass merges the linears that share an input


def linear(x: Value, weight: Weight, bias: Weight | None = None) -> Value:
    """x times the transpose of `weight`, which is [out, in] in any format."""
    assert x.width == weight.columns
    y = _call(Linear((weight,)), x, width=weight.rows)
    return y if bias is None else add(y, bias)


@dataclass(frozen=True)
class RmsNorm(Op):
    weight: Weight
    eps: float


def rms_norm(x: Value, weight: Weight, eps: float) -> Value:
    """Normalises each run of `weight.columns` values by itself: the whole row, or each head of it."""
    assert x.width % weight.columns == 0
    return _call(RmsNorm(weight, eps), x, width=x.width)


@dataclass(frozen=True)
class Rope(Op):
    frequencies: tuple[float, ...]  # radians per position for each pair of a head, as float32 values
    magnitude: float = 1.0  # multiplies cos and sin
    adjacent: bool = False  # pair i is (2i, 2i + 1) rather than (i, i + half a head)


def rope(x: Value, rotation: Rope) -> Value:
    """Turns each pair of each head by its frequency times the token's position."""
    assert x.width % (2 * len(rotation.frequencies)) == 0
    return _call(rotation, x, width=x.width)


@dataclass(frozen=True)
class Rowwise(Op):
    formula: Formula  # its inputs are the node's, then `vectors`
    vectors: tuple[Weight, ...]


def rowwise(fn: Callable[..., Formula], *operands: Value | Weight) -> Value:
    """Element-wise `fn` over operands of one width. A weight is a vector that every row shares."""
    values = [x for x in operands if isinstance(x, Value)]
    vectors = [x for x in operands if isinstance(x, Weight)]
    assert len({x.width for x in values} | {x.columns for x in vectors}) == 1
    order: list[Value | Weight] = [*values, *vectors]
    formula = fn(*(Formula("input", number=order.index(x)) for x in operands))
    return _call(Rowwise(formula, tuple(vectors)), *values, width=values[0].width)


def add(x: Value, y: Value | Weight) -> Value:
    return rowwise(lambda a, b: a + b, x, y)


@dataclass(frozen=True)
class Store(Op):
    cache: Paged


def store(cache: Paged, keys: Value, values: Value) -> None:
    """Writes each token's keys and values at its position in its own sequence."""
    assert keys.width == values.width == cache.heads * cache.dim
    _call(Store(cache), keys, values, width=0)


@dataclass(frozen=True)
class Attend(Op):
    cache: Paged
    scale: float


def attend(queries: Value, cache: Paged, scale: float) -> Value:
    """Causal attention over what was stored, within the cache's window. Neighbouring query heads share a KV head."""
    assert queries.width % (cache.heads * cache.dim) == 0
    return _call(Attend(cache, scale), queries, width=queries.width)


@dataclass(frozen=True)
class TakeRows(Op):
    pass


def take_rows(x: Value) -> Value:
    """Keeps the rows whose logits are wanted: usually the last of each sequence."""
    return _call(TakeRows(), x, width=x.width)
