"""The ops that models are written in. Each is a function for models to call, and a record for back ends to read.

`backends/reference.py` defines what each one computes. Ids (of tokens, experts or rows) are values like any other.
The ops from `store` to `index_topk` are the only ones that look across tokens or touch the KV cache.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from tenon.core.chunk import InputKind
from tenon.core.ir.formula import Formula, capture
from tenon.core.ir.graph import Node, Op, Scope, Value
from tenon.core.kv_cache.spec import ConvState, Paged, RecurrentState
from tenon.formats.weight import Weight


def _check(holds: object, message: str = "the op's arguments do not fit each other") -> None:
    """Hooks and plugins call the ops too, and kernels trust their shapes, so no check may vanish under `python -O`."""
    if not holds:
        raise ValueError(message)


def emit(op: Op, *inputs: Value, width: int) -> Value:
    """Adds an op to its inputs' graph, and returns its output."""
    first = inputs[0]
    _check(all(x.outputs_only == first.outputs_only for x in inputs), "an op's inputs must have the same rows")
    output = type(first)(first.graph, width, first.outputs_only or isinstance(op, SelectOutputs))
    first.graph.add(Node(op, inputs, output))
    return output


class RowOp(Op):
    """A small op within one row. The fast back ends print neighbouring ones as one kernel."""

    scope = Scope.ROW
    fusible = True


@dataclass(frozen=True)
class Embed(Op):
    table: Weight
    scope = Scope.ROW


def embed(ids: Value, table: Weight) -> Value:
    """The table's row for each id, side by side. The ids are the step's tokens, or chosen experts."""
    return emit(Embed(table), ids, width=ids.width * table.columns)


@dataclass(frozen=True)
class Positions(RowOp):
    scope = Scope.POSITION
    free_to_reread = True


def positions(tokens: Value) -> Value:
    """Each token's position in its sequence."""
    return emit(Positions(), tokens, width=1)


@dataclass(frozen=True)
class InputRows(Op):
    replaces: bool  # False: the input is the tokens, and every one of them comes with a row
    kind: InputKind = InputKind.EMBEDS
    fusible = True
    tolerates_rounding = True


def input_rows(tokens: Value, width: int, kind: InputKind = InputKind.EMBEDS) -> Value:
    """The rows that come with the step's chunks, such as the input of an encoder's pass."""
    return emit(InputRows(False, kind), tokens, width=width)


def merge_embeds(x: Value) -> Value:
    """`x`, but for the tokens that come with a row of their own: what an encoder made of an image."""
    return emit(InputRows(True), x, width=x.width)


@dataclass(frozen=True)
class Linear(Op):
    weights: tuple[Weight, ...]  # one, until a pass merges the linears that share an input
    scope = Scope.ROW


def linear(x: Value, weight: Weight, bias: Weight | None = None) -> Value:
    """A matmul: `x` times the transpose of `weight`, which is [out, in] in any format."""
    _check(x.width == weight.columns, f"a matrix of {weight.columns} columns cannot take a width of {x.width}")
    given = x
    if order := weight.column_order:  # q, k and v share one gather, and so can still be merged
        earlier = (node.output for node in x.graph.nodes[-32:] if node.inputs == (x,) and node.op == Gather(order))
        x = next(earlier, None) or gather(x, order)
    y = emit(Linear((weight,)), x, width=weight.rows)
    y = y if bias is None else add(y, bias)
    return x.graph.at_linear(weight, given, y) if x.graph.at_linear else y


LORA_TILE = 16


@dataclass(frozen=True)
class Lora(Op):
    down: Weight  # [adapters, ranks, in]
    up: Weight  # [adapters, tiles of LORA_TILE outputs, rank * LORA_TILE]. The rank is a multiple of LORA_TILE too.
    firsts: Weight  # for each tile, where its `rank` inputs start among the `ranks`
    scope = Scope.ROW


def lora(x: Value, adapter: Value, matrices: Lora) -> Value:
    """What each row's adapter adds to the linears of `x`, side by side. An adapter of -1 gives zeros.

    No model calls this: `core/adapters.py` puts it after the linears.
    """
    return emit(matrices, x, adapter, width=matrices.up.shape[1] * LORA_TILE)


@dataclass(frozen=True)
class Experts(Op):
    weights: tuple[Weight, ...]  # each [experts, out, in]; one, until a pass merges those that share their inputs
    scope = Scope.ROW


def experts(x: Value, ids: Value, weight: Weight, bias: Weight | None = None) -> Value:
    """A matmul with each of a row's k distinct experts, side by side. `x` is one input for all, or one for each.

    An id of -1 stands for an expert that another process has, and gives zeros.
    """
    _check(len(weight.shape) == 3 and x.width in (weight.columns, ids.width * weight.columns))
    if order := weight.column_order:
        _check(order.rows == weight.shape[0])
        firsts = np.arange(ids.width * weight.columns) // weight.columns * weight.columns % x.width
        x = gather(x, add(embed(ids, order), Weight.of("each input's first column", firsts.astype(np.float32))))
    y = emit(Experts((weight,)), x, ids, width=ids.width * weight.shape[1])
    return y if bias is None else add(y, embed(ids, bias))


@dataclass(frozen=True)
class RmsNorm(RowOp):
    weight: Weight
    eps: float
    tolerates_rounding = True


def rms_norm(x: Value, weight: Weight, eps: float) -> Value:
    """RMSNorm of each run of `weight.columns` values by itself: the whole row, or each head of it."""
    _check(x.width % weight.columns == 0, f"runs of {weight.columns} do not fill a width of {x.width}")
    return emit(RmsNorm(weight, eps), x, width=x.width)


@dataclass(frozen=True)
class Rope(RowOp):
    frequencies: tuple[float, ...]  # radians per position for each pair of a head, as float32 values
    magnitude: float = 1.0  # multiplies cos and sin
    adjacent: bool = False  # pair i is (2i, 2i + 1) rather than (i, i + the number of pairs)
    before: int = 0  # values at the start of each head that are not rotated
    after: int = 0  # and at its end
    stride: int = 1  # the position is rounded down to a multiple of this
    shift: int = 0  # and then this is added
    axes: tuple[int, ...] = ()  # for a token that comes with M-RoPE position ids: the axis that each pair takes
    scope = Scope.POSITION
    tolerates_rounding = True

    @property
    def dim(self) -> int:
        return self.before + 2 * len(self.frequencies) + self.after


def rope(x: Value, rotation: Rope) -> Value:
    """Rotary position embedding: rotates each pair of each head by its frequency times the token's position."""
    _check(x.width % rotation.dim == 0 and len(rotation.axes) in (0, len(rotation.frequencies)))
    return emit(rotation, x, width=x.width)


@dataclass(frozen=True)
class Rowwise(RowOp):
    formula: Formula  # its inputs are the node's, then `vectors`
    vectors: tuple[Weight, ...]


def rowwise(fn: Callable[..., Formula], *operands: Value | Weight) -> Value:
    """Element-wise `fn` over operands. A weight is a vector that every row shares.

    An operand that is n times narrower than the widest has each value repeated n times: one for a row, or for a head.
    """
    _check(all(isinstance(x, Value | Weight) for x in operands), "each operand must be a value or an ops.constant")
    values = [x for x in operands if isinstance(x, Value)]
    vectors = [x for x in operands if isinstance(x, Weight)]
    widths = [x.width for x in values] + [x.columns for x in vectors]
    _check(values and all(x.rows == 1 for x in vectors), "the operands are values and vectors, and one is a value")
    _check(all(max(widths) % width == 0 for width in widths), f"the widths {widths} must divide the largest")
    order = [id(x) for x in (*values, *vectors)]
    formula = capture(fn, [order.index(id(x)) for x in operands])
    return emit(Rowwise(formula, tuple(vectors)), *values, width=max(widths))


def add(x: Value, y: Value | Weight) -> Value:
    """The element-wise sum, as for a residual or a bias."""
    return rowwise(lambda a, b: a + b, x, y)


@dataclass(frozen=True)
class Columns(RowOp):
    start: int
    free_to_reread = True


def columns(x: Value, start: int, stop: int) -> Value:
    """The slice `x[:, start:stop]`."""
    _check(0 <= start < stop <= x.width, f"a width of {x.width} has no columns from {start} to {stop}")
    return emit(Columns(start), x, width=stop - start)


@dataclass(frozen=True)
class Concat(RowOp):
    free_to_reread = True


def concat(*parts: Value) -> Value:
    """The columns of `parts`, side by side."""
    return emit(Concat(), *parts, width=sum(x.width for x in parts))


@dataclass(frozen=True)
class Total(RowOp):
    free_to_reread = True


def total(x: Value) -> Value:
    """The sum of each row, as one column."""
    return emit(Total(), x, width=1)


@dataclass(frozen=True)
class Softmax(RowOp):
    pass


def softmax(x: Value) -> Value:
    """The softmax of each row."""
    return emit(Softmax(), x, width=x.width)


@dataclass(frozen=True)
class TopK(RowOp):
    groups: int = 1
    free_to_reread = True


def topk(x: Value, k: int, groups: int = 1) -> Value:
    """The columns of the k largest values, best first. A tie goes to the lower column, and NaN counts as the least.

    A row may be equal `groups` of columns, which each have their own k: first each one's best, then its second best.
    """
    _check(groups > 0 and x.width % groups == 0 and 0 < k <= x.width // groups)
    return emit(TopK(groups), x, width=k * groups)


@dataclass(frozen=True)
class Gather(RowOp):
    order: Weight | None = None  # the ids, if they are the same for every row


def gather(x: Value, ids: Value | Weight) -> Value:
    """The values of each row at the columns that its `ids` name, such as the scores of the top-k experts."""
    if isinstance(ids, Weight):
        _check(ids.rows == 1 and 0 <= ids.values().min() <= ids.values().max() < x.width, "an id is not a column")
        return emit(Gather(ids), x, width=ids.columns)
    return emit(Gather(), x, ids, width=ids.width)


@dataclass(frozen=True)
class Mix(RowOp):
    parts: int
    transposed: bool
    matrix: Weight | None
    tolerates_rounding = True


def mix(weights: Value, x: Value | Weight, parts: int, transposed: bool = False) -> Value:
    """Weighted sums of the `parts` equal parts of `x`: a small matmul within a row, [m, parts] by [parts, d].

    `weights` is [parts, m] if `transposed`. A weight as `x` is [parts, d], and the same for every row.
    """
    size = x.width if isinstance(x, Value) else x.rows * x.columns
    _check(weights.width % parts == 0 and size % parts == 0)
    inputs, matrix = ((weights, x), None) if isinstance(x, Value) else ((weights,), x)
    return emit(Mix(parts, transposed, matrix), *inputs, width=weights.width // parts * size // parts)


@dataclass(frozen=True)
class Sinkhorn(RowOp):
    size: int
    rounds: int
    eps: float
    free_to_reread = True


def sinkhorn(x: Value, size: int, rounds: int, eps: float) -> Value:
    """Sinkhorn-Knopp, for mHC: logits [size, size] -> a matrix whose rows and columns each sum to nearly 1."""
    _check(x.width == size * size)
    return emit(Sinkhorn(size, rounds, eps), x, width=x.width)


@dataclass(frozen=True)
class Store(Op):
    cache: Paged
    writes_state = True
    fusible = True


def store(cache: Paged, keys: Value, values: Value | None = None) -> None:
    """Writes each token's keys and values to the KV cache. A cache with a stride keeps each group's last only."""
    inputs = (keys,) if values is None else (keys, values)
    _check(cache.values == (values is not None) and all(x.width == cache.heads * cache.dim for x in inputs))
    emit(Store(cache), *inputs, width=0)


class Mask(IntEnum):
    """The attention mask: what a token sees if it is in one of its chunk's bidirectional spans."""

    CAUSAL = 0  # no more than any other token
    BIDIRECTIONAL = 1  # also the rest of the span
    SHARED = 2  # all of the span, and the window of the span's first token
    SYMMETRIC = 3  # also the rest of the span, as far ahead as the window reaches back


@dataclass(frozen=True)
class Attend(Op):
    cache: Paged
    scale: float
    sinks: Weight | None = None
    compressed: Paged | None = None
    biased: bool = False  # the inputs are the queries, the bias if this is set, and the chosen rows if there are any
    mask: Mask = Mask.CAUSAL
    first: int = 0


def attend(
    queries: Value,
    cache: Paged,
    scale: float,
    sinks: Weight | None = None,
    bias: Value | None = None,
    compressed: Paged | None = None,
    chosen: Value | None = None,
    mask: Mask = Mask.CAUSAL,
    first: int = 0,
) -> Value:
    """Causal attention over what was stored, within the cache's window. Neighbouring query heads share a KV head.

    `sinks` gives each head one more score, which has no value. `bias` is [heads, extent], and is added to the scaled
    score of a key at each distance below the extent. The finished rows of `compressed`, or only the `chosen`, join the
    same softmax. Those are as `index_topk` gives them: as many ids as there are such rows or places, then -1s. Several
    layers may read one cache. The keys before position `first` are seen by no token but their own.
    """
    _check(queries.width % (cache.heads * cache.dim) == 0 and cache.stride == 1)
    _check(not compressed or (compressed.heads, compressed.dim, compressed.values) == (1, cache.dim, False))
    _check(mask == Mask.CAUSAL or (bias is None and compressed is None))
    inputs = [x for x in (queries, bias, chosen) if x is not None]
    return emit(Attend(cache, scale, sinks, compressed, bias is not None, mask, first), *inputs, width=queries.width)


@dataclass(frozen=True)
class ShortConv(Op):
    conv_state: ConvState
    taps: Weight
    writes_state = True


def short_conv(x: Value, conv_state: ConvState, taps: Weight) -> Value:
    """A causal depthwise convolution. `taps` is [n, width]; its last row is for the token itself."""
    _check(taps.columns == x.width == conv_state.width and conv_state.parts >= taps.rows - 1)
    return emit(ShortConv(conv_state, taps), x, width=x.width)


def delay(x: Value, conv_state: ConvState) -> Value:
    """Each token gets the row of the token before it. `conv_state` keeps the latest, for the next step or `recall`."""
    return short_conv(x, conv_state, _delaying_taps(x.width))


@functools.cache
def _delaying_taps(width: int) -> Weight:
    return Weight.of("delay", np.outer([1, 0], np.ones(width)))


@dataclass(frozen=True)
class Recall(Op):
    conv_state: ConvState
    back: int
    fusible = True


def recall(tokens: Value, conv_state: ConvState, back: int) -> Value:
    """The row that an earlier pass left in `conv_state`, for `back` positions before each token. It must be there."""
    return emit(Recall(conv_state, back), tokens, width=conv_state.width)


@dataclass(frozen=True)
class DeltaRule(Op):
    state: RecurrentState
    round_robin: bool
    writes_state = True


def delta_rule(
    q: Value, k: Value, v: Value, decay: Value, beta: Value, state: RecurrentState, round_robin: bool = False
) -> Value:
    """The gated delta rule. For each head: S *= decay; S += outer(k, beta (v - k S)); then q S.

    `state` says whether each row of S has its own decay, and whether k S is left out, which gives Mamba-2's scan.
    Neighbouring value heads share a key head; if `round_robin`, value head h takes key head h % their number.
    """
    _check(q.width == k.width and state.parts % (k.width // state.key_dim) == 0)
    _check(v.width == state.parts * state.value_dim and beta.width == state.parts)
    _check(decay.width == state.parts * state.decays and state.decays in (1, state.key_dim))
    return emit(DeltaRule(state, round_robin), q, k, v, decay, beta, width=v.width)


@dataclass(frozen=True)
class Compress(Op):
    conv_state: ConvState
    offsets: Weight
    overlap: bool
    writes_state = True


def compress(values: Value, scores: Value, conv_state: ConvState, offsets: Weight, overlap: bool) -> Value:
    """At the last token of each group, the mean of its values under a softmax of its scores, column by column.

    `offsets` is [tokens in a group, width], and is added to the scores. With `overlap`, the first halves of the group
    before are pooled with the second halves of this one. Other tokens give zeros.
    """
    _check(values.width == scores.width == offsets.columns == conv_state.width // 2)
    groups = 2 if overlap else 1
    _check(conv_state.parts >= offsets.rows * groups - 1)
    return emit(Compress(conv_state, offsets, overlap), values, scores, width=values.width // groups)


@dataclass(frozen=True)
class IndexTopK(Op):
    cache: Paged


def index_topk(queries: Value, head_weights: Value, cache: Paged, k: int) -> Value:
    """The indexer of sparse attention: the ids of the k finished rows that score best, in their order, then -1s.

    A row's score is the sum over the heads of head_weight * relu(query . key).
    """
    _check(cache.heads == 1 and not cache.values and queries.width == head_weights.width * cache.dim)
    return emit(IndexTopK(cache), queries, head_weights, width=k)


@dataclass(frozen=True)
class HostCall(Op):
    change: Callable[[NDArray[np.float32]], None]


def host_call(x: Value, change: Callable[[NDArray[np.float32]], None]) -> Value:
    """The step waits while Python changes all of its rows, in place. `change` must not raise."""
    return emit(HostCall(change), x, width=x.width)


class AllReduce(HostCall):
    """Replaces this rank's rows with the sum of all the ranks'. Rows that nothing needs may be left out."""

    scope = Scope.ROW


def all_reduce(x: Value, add_up: Callable[[NDArray[np.float32]], None]) -> Value:
    """The sum of `x` over the ranks. No model calls this: `parallel/sharding.py` puts it where a sum is split."""
    return emit(AllReduce(add_up), x, width=x.width)


def tap(x: Value, name: str) -> Value:
    """Gives `x` a name by which users can read or change it. It adds nothing to the plan: see hooks.py."""
    return x.graph.at_tap(name, x) if x.graph.at_tap else x


@dataclass(frozen=True)
class SelectOutputs(Op):
    fusible = True


def select_outputs(x: Value) -> Value:
    """Keeps the rows whose logits are wanted: usually the last of each sequence."""
    return emit(SelectOutputs(), x, width=x.width)
