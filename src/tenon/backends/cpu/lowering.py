"""From a plan to phases: for each, a kernel's source and its operands. Layers that are alike get the same sources."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tenon.backends import passes
from tenon.backends.cpu import row_code
from tenon.backends.cpu.compiler import source
from tenon.backends.cpu.host_call import HostCall
from tenon.backends.cpu.layouts import ROW_MULTIPLE, Integers, layout_of
from tenon.backends.cpu.packing import Matrix, Vector
from tenon.backends.cpu.target import Target
from tenon.backends.passes import Buffer
from tenon.core.ir import ops
from tenon.core.ir.graph import MAIN_PASS, Model, Node, Plan, Value, trace
from tenon.core.kv_cache.spec import CacheSpec, ConvState, Paged
from tenon.errors import TenonError
from tenon.formats import views
from tenon.formats.weight import Weight
from tenon.util.maths import round_up

STEP_TOKENS, STEP_OUTPUTS = 258, 64
MAX_ROWS = 512  # of a step that has no long bidirectional span
MAX_SPAN_TOKENS = 8192  # as in kernels/step.h
SEGMENT_TOKENS = 256  # attention's keys are summed in segments of this length. Changing it changes the last bits.
SPLIT_ROWS = 4  # a step of more rows has enough attention tasks without splitting the keys
TEAM_HEADS = 16  # the most query heads in one attention task
ATTENTION_TILE = 6  # queries at a time
AMX_BLOCK = 32  # as in kernels/attend_amx.c
AMX_SHARING = 4  # with fewer queries to a KV head, a decode would lose too much by converting the keys


@dataclass(frozen=True)
class TensorRef:
    """Where a value is: in a buffer of the arena, from a byte offset on."""

    buffer: Buffer
    offset: int
    stride: int


@dataclass(frozen=True)
class SplitKvScratch:
    """Memory for the partial results of attention's KV splits, whose size depends on the context."""

    segment_bytes: int


MATMULS = ops.Linear, ops.Experts
Operand = TensorRef | Matrix | Vector | CacheSpec | SplitKvScratch | HostCall | None


@dataclass(frozen=True)
class Phase:
    """One kernel with its operands. The threads share its tasks, and all finish it before the next begins."""

    source: str
    operands: tuple[Operand, ...]
    streams: Matrix | None = None  # the weights that it reads whole, a panel for each task
    nodes: tuple[Node, ...] = ()  # the ops that it works for
    groups: TensorRef | None = None  # if it streams only some experts of those weights, their rows as they are sorted


@dataclass(frozen=True)
class Program:
    """One of a model's passes. If its result is logits, the last phase samples."""

    phases: list[Phase]
    result: Value
    tensor: TensorRef


def step_tokens(model: Model) -> int:
    """The most rows in a step. A bidirectional span, such as an image, has to fit beside the requests that decode."""
    if model.bidirectional_tokens > MAX_SPAN_TOKENS:
        raise TenonError(f"The CPU takes images of at most {MAX_SPAN_TOKENS} tokens. Lower the model's setting.")
    return max(STEP_TOKENS, model.bidirectional_tokens + STEP_OUTPUTS)


def lower(model: Model, target: Target, pass_name: str = MAIN_PASS, q8_cache: bool = False, rows: int = 0) -> Program:
    """Its buffers have room for `step_tokens` rows, or for `rows` if that is more."""
    plan = trace(model, pass_name)
    result = plan.nodes[-1].output
    passes.select_outputs_early(plan)
    _merge_matmuls(plan)
    plan.nodes = list(_with_preparations(plan.nodes, target))
    lowering = _Lowering(plan, target, max(step_tokens(model), rows), model.max_drafts, q8_cache)
    result = result if result in plan.views else plan.nodes[-1].output
    return Program(list(lowering.phases(result)), result, lowering.tensor(result))


def _merge_matmuls(plan: Plan) -> None:
    """Matmuls of one format that read the same values become one. Linears of other formats follow it at once."""

    def sibling_key(node: Node) -> Hashable | None:
        if isinstance(node.op, ops.Experts):
            return node.inputs, node.op.weights[0].format, node.op.weights[0].shape
        return (node.inputs[0], node.op.weights[0].format) if isinstance(node.op, ops.Linear) else None

    def stack_weights(siblings: list[Node]) -> None:
        matmuls = [x.op for x in siblings if isinstance(x.op, MATMULS)]
        siblings[0].op = replace(matmuls[0], weights=tuple(op.weights[0] for op in matmuls))

    nodes = passes.merge_projections(plan.nodes, sibling_key, stack_weights, plan.views, _padded)
    first_reader: dict[Value, Node] = {}
    for node in [node for node in nodes if isinstance(node.op, ops.Linear)]:
        first = first_reader.setdefault(node.inputs[0], node)
        if node is not first:
            nodes.remove(node)
            nodes.insert(nodes.index(first) + 1, node)
    plan.nodes = nodes


def _with_preparations(nodes: list[Node], target: Target) -> Iterator[Node]:
    """Adds the ops that only this back end has, and gives their results to the ops that need them."""
    tokens = nodes[0].inputs[0]
    for node in nodes:
        if isinstance(node.op, ops.Positions | ops.Recall) or (
            isinstance(node.op, ops.InputRows) and not node.op.replaces
        ):
            node.inputs = ()
    if any(tokens in node.inputs and not isinstance(node.op, ops.Embed) for node in nodes):
        yield Node(row_code.Tokens(), (), tokens)
    angles: dict[ops.Rope, Value] = {}
    rounded: dict[tuple[Value, Integers], Value] = {}
    for _, neighbours in itertools.groupby(nodes, lambda node: isinstance(node.op, MATMULS) and node.inputs[0]):
        group = list(neighbours)  # matmuls of one input: all their roundings join the row-wise kernel that made it
        for node in group:
            x, *more = node.inputs or [tokens]
            match node.op:
                case ops.Embed(table) if x is not tokens:
                    node.op = row_code.LookUp(table)
                case ops.Rope(frequencies, magnitude, stride=stride, shift=shift, axes=axes) as rotation:
                    if rotation not in angles:
                        angles[rotation] = Value(x.graph, 2 * len(frequencies))
                        table = Weight.of("frequencies", np.array(frequencies))
                        by_pair = Weight.of("axes", np.array(axes)) if axes else None
                        yield Node(row_code.Angles(table, magnitude, stride, shift, by_pair), (), angles[rotation])
                    node.inputs = (x, angles[rotation])
                case ops.Linear(weights) | ops.Experts(weights):
                    layout = layout_of(weights[0].format, target)
                    if isinstance(layout, Integers):
                        if (x, layout) not in rounded:
                            rounded[x, layout] = Value(x.graph, layout.input_bytes(x.width) // 4, x.outputs_only)
                            yield Node(row_code.Quantize(layout), (x,), rounded[x, layout])
                        node.inputs = (rounded[x, layout], *more)
        yield from group


class _Lowering:
    def __init__(self, plan: Plan, target: Target, step_tokens: int, drafts: int, q8_cache: bool) -> None:
        self.plan = plan
        self.target = target
        self.step_tokens = step_tokens
        self.drafts = drafts
        self.q8_cache = q8_cache
        self.readers = Counter(value for node in plan.nodes for value in node.inputs)
        self.tensors: dict[Value, TensorRef] = {}
        self.groups: dict[Value, TensorRef] = {}  # for experts' ids, the rows sorted by them
        # A router has few rows, and narrow panels let more threads share them.
        self._router_widths = {node.inputs[0].width for node in plan.nodes if isinstance(node.op, ops.TopK)}
        wide, rows = target.float_tile
        self._narrow_target = replace(target, float_tile=(min(wide, 2), rows), streams=1)

    def phases(self, result: Value) -> Iterator[Phase]:
        self.readers[result] += 1

        def fusion_key(node: Node) -> Node | bool:
            return node.output.outputs_only if node.op.fusible else node

        for _, group in itertools.groupby(self.plan.nodes, fusion_key):
            node, *rest = group
            if node.op.fusible:
                yield self._fused_row_ops([node, *rest])
            else:
                yield from (replace(phase, nodes=(node,)) for phase in self._kernels(node))
        if result.outputs_only:
            logits = self.tensor(result)
            yield Phase(source("sample.c", VOCAB=result.width, X_STRIDE=logits.stride), (logits,))

    def _kernels(self, node: Node) -> Iterator[Phase]:
        inputs = [self.tensor(value) for value in node.inputs]
        y = self.tensor(node.output)
        width = node.output.width
        x = inputs[0]
        strides = {"X_STRIDE": x.stride, "Y_STRIDE": y.stride}
        match node.op:
            case ops.Embed(table):
                matrix = Matrix((table,), self.target)
                text = source("embed.c", **matrix.layout.constants(self.target), COLUMNS=width, Y_STRIDE=y.stride)
                yield Phase(text, (matrix, y))
            case ops.Linear(weights):
                matrix = Matrix(weights, self._narrow_target if width in self._router_widths else self.target)
                text = self._matmul(
                    matrix, **strides, OUTPUTS_ONLY=node.output.outputs_only, EXPERTS=0, PANELS=matrix.panels
                )
                yield Phase(text, (matrix, x, y), streams=matrix)
            case ops.Experts(weights):
                yield from self._experts(Matrix(weights, self.target), node)
            case ops.Lora() as op:
                yield from self._lora(op, node)
            case ops.Attend() as op:
                yield from self._attend(op, node)
            case ops.HostCall(change):
                yield Phase(
                    source("host_call.c", **strides, WIDTH=width, OUTPUTS_ONLY=node.output.outputs_only),
                    (x, y, HostCall(change)),
                )
            case ops.ShortConv(conv_state, taps):
                text = source(
                    "short_conv.c", **strides, CHANNELS=width, TAPS=taps.rows, STATE_ROWS=conv_state.parts + self.drafts
                )
                yield Phase(text, (x, y, conv_state, Vector(taps)))
            case ops.Compress(conv_state, offsets, overlap):
                sizes = {
                    "CHANNELS": width,
                    "GROUP": offsets.rows,
                    "OVERLAP": overlap,
                    "STATE_ROWS": conv_state.parts + self.drafts,
                }
                text = source("compress.c", **strides, **sizes, SCORE_STRIDE=inputs[1].stride)
                yield Phase(text, (*inputs, y, conv_state, Vector(offsets)))
            case ops.DeltaRule(state, round_robin):
                names = "Q_STRIDE", "K_STRIDE", "V_STRIDE", "DECAY_STRIDE", "BETA_STRIDE", "Y_STRIDE"
                strides = {name: rows.stride for name, rows in zip(names, [*inputs, y], strict=True)}
                sizes = {"HEADS": state.parts, "KEY_DIM": state.key_dim, "VALUE_DIM": state.value_dim}
                sizes |= {"DECAYS": state.decays, "CORRECTS": state.corrects}
                key_heads = node.inputs[1].width // state.key_dim
                text = source(
                    "delta_rule.c", **strides, **sizes, KEY_HEADS=key_heads, TILED=round_robin, DRAFTS=self.drafts
                )
                yield Phase(text, (*inputs, y, state))
            case ops.IndexTopK(cache):
                sizes = {"HEADS": node.inputs[1].width, "DIM": cache.dim, "STRIDE": cache.stride, "CHOSEN": width}
                yield Phase(
                    source("index_topk.c", **strides, **sizes, WEIGHT_STRIDE=inputs[1].stride), (*inputs, y, cache)
                )
            case _:
                raise NotImplementedError(f"{type(node.op).__name__} is not fusible, and has no kernel of its own")

    def tensor(self, value: Value) -> TensorRef:
        if value in self.plan.views:
            whole, column = self.plan.views[value]
            return TensorRef(self.tensor(whole).buffer, 4 * column, _stride(whole))
        if value not in self.tensors:
            size = _stride(value) * (STEP_OUTPUTS if value.outputs_only else self.step_tokens)
            self.tensors[value] = TensorRef(Buffer(size), 0, _stride(value))
        return self.tensors[value]

    def _matmul(self, matrix: Matrix, **constants: int) -> str:
        return source(
            matrix.layout.matmul_file(matrix.target),
            **matrix.layout.constants(matrix.target),
            **constants,
            TILE=matrix.layout.tile(matrix.target)[1],
            STREAMS=matrix.target.streams,
            COLUMNS=matrix.columns,
            PANEL_BYTES=matrix.size // matrix.panels,
            PREFETCH_BYTES=self.target.prefetch_bytes,
        )

    def _experts(self, matrix: Matrix, node: Node) -> Iterator[Phase]:
        x, ids = node.inputs
        y = self.tensor(node.output)
        count, outputs, columns = matrix.weights[0].shape
        routing = {"OUTPUTS_ONLY": x.outputs_only, "EXPERTS": count, "CHOSEN": ids.width}
        if ids not in self.groups:
            self.groups[ids] = TensorRef(Buffer(round_up(4 * (2 + 3 * count + self.step_tokens * ids.width), 64)), 0, 0)
            text = source("moe_sort.c", **routing, X_STRIDE=self.tensor(ids).stride)
            yield Phase(text, (self.tensor(ids), self.groups[ids]))
        part_bytes = matrix.layout.input_bytes(columns)
        text = self._matmul(
            matrix,
            **routing,
            MATRICES=len(matrix.weights),
            MATRIX_OUTPUT_BYTES=4 * _padded(ids.width * outputs),
            PANELS=matrix.panels // count // len(matrix.weights),
            OUTPUTS=outputs,
            X_PART_BYTES=part_bytes if 4 * x.width > part_bytes else 0,
            X_STRIDE=self.tensor(x).stride,
            Y_STRIDE=y.stride,
        )
        # Threads can fetch a lone matrix's experts ahead. But a step with no outputs sorts none of those for them.
        streamed = matrix if len(matrix.weights) == 1 and not x.outputs_only else None
        yield Phase(text, (matrix, self.tensor(x), y, self.groups[ids]), streamed, groups=self.groups[ids])

    def _lora(self, op: ops.Lora, node: Node) -> Iterator[Phase]:
        x, adapters = map(self.tensor, node.inputs)
        _, ranks, columns = op.down.shape
        narrow, y = self.tensor(replace(node.output, width=ranks)), self.tensor(node.output)
        common = {"OUTPUTS_ONLY": node.output.outputs_only, "ADAPTER_STRIDE": adapters.stride}
        sizes = {"RANKS": ranks, "COLUMNS": columns, "PADDED": round_up(columns, ops.LORA_TILE)}
        text = source("lora_down.c", **common, **sizes, X_STRIDE=x.stride, Y_STRIDE=narrow.stride)
        yield Phase(text, (x, adapters, narrow, _in_f16(op.down)))
        sizes = {"RANK": op.up.columns // ops.LORA_TILE, "TILES": op.up.shape[1]}
        text = source("lora_up.c", **common, **sizes, X_STRIDE=narrow.stride, Y_STRIDE=y.stride)
        yield Phase(text, (narrow, adapters, y, _in_f16(op.up), Vector(op.firsts)))

    def _attend(self, op: ops.Attend, node: Node) -> Iterator[Phase]:
        cache = op.cache
        heads = node.output.width // op.cache.dim
        queries, *more = node.inputs
        bias = more.pop(0) if op.biased else None
        chosen = more.pop() if more else None
        x = self.tensor(queries)
        y = self.tensor(node.output)
        mix_bytes = round_up(4 * cache.dim, 64) + 64
        bias_rows, chosen_rows = (self.tensor(value) if value else None for value in (bias, chosen))
        scratch = SplitKvScratch(SPLIT_ROWS * heads * mix_bytes)
        sinks = Vector(op.sinks) if op.sinks else None
        sharing = heads // cache.heads
        for merging in (False,) if op.compressed else (False, True):
            uses_amx = not merging and self._attends_on_amx(node, cache.dim, sharing)
            text = source(
                "attend_amx.c" if uses_amx else "attend.c",
                **({} if uses_amx else {"WIDE": self.target.float_tile[0], "TILE": ATTENTION_TILE}),
                MERGING=merging,
                HEADS=heads,
                KV_HEADS=cache.heads,
                SHARING=sharing if sharing <= TEAM_HEADS else math.gcd(sharing, TEAM_HEADS),
                DIM=cache.dim,
                WINDOW=cache.window or 0,
                MASK_TYPE=int(op.mask),
                FIRST=op.first,
                PLAIN=not cache.values,
                Q8_0=self.q8_cache and cache.values,
                SCALE=float(op.scale),
                SINKS=sinks is not None,
                EXTENT=bias.width // heads if bias else 0,
                STRIDE=op.compressed.stride if op.compressed else 0,
                CHOSEN=chosen.width if chosen else 0,
                SEGMENT=SEGMENT_TOKENS,
                SPLIT_ROWS=SPLIT_ROWS,
                MIX_BYTES=mix_bytes,
                X_STRIDE=x.stride,
                Y_STRIDE=y.stride,
                BIAS_STRIDE=bias_rows.stride if bias_rows else 0,
                CHOSEN_STRIDE=chosen_rows.stride if chosen_rows else 0,
            )
            yield Phase(text, (x, cache, y, scratch, sinks, bias_rows, op.compressed, chosen_rows))

    def _attends_on_amx(self, node: Node, dim: int, sharing: int) -> bool:
        """Its weights in bf16 are good enough if the next matmul rounds its inputs to 8 bits anyway."""
        later = (x.op for x in self.plan.nodes[self.plan.nodes.index(node) :])
        formats = (op.weights[0].format for op in later if isinstance(op, MATMULS))
        is_rounded = isinstance(layout_of(next(formats, "f32"), self.target), Integers)
        return self.target.has_tiles and is_rounded and dim % AMX_BLOCK == 0 and sharing >= AMX_SHARING

    def _fused_row_ops(self, nodes: list[Node]) -> Phase:
        """Row-wise ops as one kernel. A value that only they read stays in the thread's scratch, not the arena."""
        outputs_only = nodes[0].output.outputs_only
        readers = Counter(value for node in nodes for value in node.inputs)
        local: dict[Value, int] = {}
        scratch_bytes = 0
        for node in nodes:
            if readers[node.output] == self.readers[node.output]:
                local[node.output] = scratch_bytes
                scratch_bytes += _stride(node.output)
        operands: dict[Operand, int] = {}

        def address(operand: Value | Vector | Paged | ConvState) -> str:
            if not isinstance(operand, Value):
                return f"operands[{operands.setdefault(operand, len(operands))}]"
            if operand in local:
                return f"((char *)scratch + {local[operand]})"
            tensor = self.tensor(operand)
            row = "row" if operand.outputs_only == outputs_only else "(i64)step->logits_indices[row]"
            return f"(operands[{operands.setdefault(tensor, len(operands))}] + {row} * {tensor.stride})"

        statements = [row_code.statement(node, address, self.drafts, self.q8_cache) for node in nodes]
        return Phase(row_code.kernel(statements, outputs_only, scratch_bytes), tuple(operands), nodes=tuple(nodes))


def _in_f16(weight: Weight) -> Vector:
    """A weight in plain rows of f16, padded to whole vectors. A `Vector` holds words, so each is a pair."""
    padding = -weight.columns % ops.LORA_TILE

    def pairs(values: views.Floats) -> views.Floats:
        return np.pad(values, ((0, 0), (0, padding))).astype(np.float16).view(np.float32)

    return Vector(views.mapped(weight, pairs, (weight.columns + padding) // 2))


def _padded(width: int) -> int:
    return round_up(width, ROW_MULTIPLE)


def _stride(value: Value) -> int:
    """A row's bytes: an odd number of cache lines, so that a tile's rows do not compete for one set of the cache."""
    return 4 * _padded(value.width) + 64
