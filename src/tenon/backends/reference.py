"""The reference back end: each op in plain NumPy and float32, run as the model calls it.

It defines what the fast back ends must compute. `print(x.data)` and `breakpoint()` work inside a model.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.backends.codegen import to_float32
from tenon.core.backend import Backend, PendingResults
from tenon.core.chunk import NO_TOKEN, TOKEN_LOGPROB, Chunk, ChunkResult, InputKind, Sample
from tenon.core.ir import ops
from tenon.core.ir.formula import Formula
from tenon.core.ir.graph import MAIN_PASS, Graph, Model, Node, Value
from tenon.core.kv_cache.spec import PAGE_TOKENS, CacheLayout, ConvState, Paged, RecurrentState, lay_out
from tenon.core.sampling import ENTRY, Sampler
from tenon.errors import TenonError
from tenon.formats.weight import Weight
from tenon.util import machine

Array = NDArray[Any]


class ReferenceBackend(Backend):
    device_type = "reference"
    step_tokens = 256
    step_outputs = 64
    usual_tokens = 8192

    def __init__(self, model: Model, keep_weights: bool = True) -> None:
        """Without `keep_weights`, a weight is decoded to float32 each time that an op needs it."""
        self.model = model
        self.layout, self.page_bytes = lay_out(model.states, _paged_bytes, model.max_drafts, model.bidirectional_tokens)
        self.step_tokens = max(self.step_tokens, model.bidirectional_tokens + self.step_outputs)
        self.weights = _Decoded(keeps=keep_weights)
        if keep_weights:
            machine.require_memory(sum(4 * weight.rows * weight.columns for weight in model.weights))
            self.weights.update({weight: weight.values() for weight in model.weights})
        self.pages: Array = np.empty(0)

    def spare_bytes(self) -> int:
        return machine.spare_memory()

    def allocate(self, pages: int, context: int) -> None:
        self.pages = np.zeros((pages, self.page_bytes // 4), np.float32)

    def launch(self, chunks: list[Chunk], pass_name: str = MAIN_PASS) -> PendingResults:
        for source, destination in (copy for chunk in chunks for copy in chunk.page_copies):
            self.pages[destination] = self.pages[source]
        results = [self._run(chunk, pass_name) for chunk in chunks]
        return lambda: results

    def read_page(self, page: int, data: NDArray[np.uint8]) -> None:
        data[:] = self.pages[page].view(np.uint8)

    def write_page(self, page: int, data: NDArray[np.uint8]) -> None:
        self.pages[page].view(np.uint8)[:] = data

    def read_conv_state(self, state: ConvState, state_slot: Sequence[int], position: int) -> Array:
        memory = Memory(self.pages, self.layout, Chunk([], 0, [], 0, state_slot=state_slot))
        return memory.conv_row(state, position).copy()

    def _run(self, chunk: Chunk, pass_name: str) -> ChunkResult:
        graph = Eager(self.weights, Memory(self.pages, self.layout, chunk), chunk.num_outputs)
        tokens = np.array(chunk.tokens, np.float32)[:, None]
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            rows = self.model.passes[pass_name].forward(Value(graph, width=1, data=tokens)).data
        assert rows is not None
        if chunk.samplers:
            outputs = zip(rows, chunk.samplers_by_position(), strict=True)
            return ChunkResult([sample(row, sampler, position) for row, (position, sampler) in outputs])
        return ChunkResult(rows=rows[-chunk.num_outputs :] if chunk.num_outputs else None)

    def describe(self) -> dict[str, str]:
        return {"device": self.device_type, "kernels": "NumPy, float32"}

    def read_ceiling(self, working_set: int | None = None) -> float:
        raise TenonError("The reference back end is for checking, not for timing. Use another device.")

    def close(self) -> None:
        self.weights.clear()
        self.pages = np.empty(0)


class _Decoded(dict[Weight, Array]):
    """Weights as float32. One that is not here yet, such as a constant of the family's, is decoded when asked for."""

    def __init__(self, keeps: bool) -> None:
        self._keeps = keeps

    def __missing__(self, weight: Weight) -> Array:
        return self.setdefault(weight, weight.values()) if self._keeps else weight.values()


def _paged_bytes(cache: Paged) -> int:
    return 4 * cache.page_rows * cache.row_values


class Memory:
    """One sequence's KV cache and other state in the pool's pages, as a chunk finds and leaves them."""

    def __init__(self, pages: Array, layout: CacheLayout, chunk: Chunk) -> None:
        self.pages = pages
        self.locations = layout.offsets
        self.max_drafts = layout.max_drafts
        self.chunk = chunk
        self.checkpoints = dict(chunk.checkpoints)
        self.positions = np.arange(chunk.start, chunk.start + len(chunk.tokens))

    def inputs(self, kind: InputKind) -> list[tuple[slice, Array]]:
        """The rows of one kind that came with the chunk, each after the tokens that they are for."""
        return [(slice(x.first, x.first + len(x.rows)), x.rows) for x in self.chunk.inputs if x.kind == kind]

    def write(self, cache: Paged, rows: Array) -> None:
        """Stores a row for each of the chunk's tokens, or for each that closes a group of `cache.stride`."""
        closing = (self.positions + 1) % cache.stride == 0
        self.pages[self._rows(cache, self.positions[closing])] = rows[closing]

    def read(self, cache: Paged, first: int, last: int) -> tuple[Array, Array, Array]:
        """Of the rows from `first` to `last`: the position that wrote each, and keys and values [rows, heads, dim]."""
        written = np.arange(first + cache.stride - 1, last + 1, cache.stride)
        rows = self.pages[self._rows(cache, written)]
        rows = rows.reshape(len(written), 2 if cache.values else 1, cache.heads, cache.dim)
        return written, rows[:, 0], rows[:, -1]

    def part(self, state: ConvState | RecurrentState, index: int, checkpoint: Sequence[int] = ()) -> Array:
        """The floats of the state slot, or of a checkpoint's, from the start of a head's matrix or of a conv row."""
        page, offset = self.locations[state][index]
        return self.pages[(checkpoint or self.chunk.state_slot)[page], offset // 4 :]

    def conv_row(self, conv_state: ConvState, position: int, checkpoint: Sequence[int] = ()) -> Array:
        return self.part(conv_state, position % len(self.locations[conv_state]), checkpoint)[: conv_state.width]

    def extend(self, conv_state: ConvState, x: Array, back: int) -> Array:
        """`x` after the `back` rows before it, which are zeros before position 0. Then the conv state takes `x`."""
        earlier = range(self.chunk.start - back, self.chunk.start)
        rows = np.vstack([*(self.conv_row(conv_state, at) if at >= 0 else np.zeros_like(x[0]) for at in earlier), x])
        for position, row in enumerate(x, self.chunk.start):
            if checkpoint := self.checkpoints.get(position):
                for at in range(len(self.locations[conv_state])):
                    self.conv_row(conv_state, at, checkpoint)[:] = self.conv_row(conv_state, at)
            self.conv_row(conv_state, position)[:] = row
        return rows

    def _rows(self, cache: Paged, positions: Array) -> tuple[Array, Array]:
        [(table, offset)] = self.locations[cache]
        size = cache.row_values
        pages = np.array([self.chunk.block_table, *self.chunk.window_tables][table])[positions // PAGE_TOKENS]
        starts = offset // 4 + positions % PAGE_TOKENS // cache.stride * size
        return pages[:, None], starts[:, None] + np.arange(size)


class Eager(Graph):
    """Computes each op for one chunk, instead of recording it."""

    def __init__(self, weights: dict[Weight, Array], memory: Memory, outputs: int) -> None:
        super().__init__()
        self.weights = weights
        self.memory = memory
        self.outputs = outputs

    def add(self, node: Node) -> None:
        inputs: list[Any] = [value.data for value in node.inputs]
        x = inputs[0]
        width = node.output.width
        weights = self.weights
        memory = self.memory
        match node.op:
            case ops.Embed(table):
                y = weights[table][x.astype(int)]
            case ops.Positions():
                y = memory.positions
            case ops.InputRows(replaces, kind):
                y = x.copy() if replaces else np.full((len(x), width), np.nan)
                for span, values in memory.inputs(kind):
                    y[span] = values[:, :width]
            case ops.Linear([weight]):
                y = x @ weights[weight].T
            case ops.Experts([weight]):
                y = experts(x, inputs[1].astype(int), weights[weight].reshape(weight.shape))
            case ops.Lora(down, up, firsts):
                downs, ups = (weights[stack].reshape(stack.shape) for stack in (down, up))
                y = lora(x, inputs[1].astype(int), downs, ups, weights[firsts][0].astype(int))
            case ops.RmsNorm(weight, eps):
                y = rms_norm(x, weights[weight][0], eps)
            case ops.Rope() as rotation:
                positions = memory.positions // rotation.stride * rotation.stride + rotation.shift
                by_pair = np.outer(positions, np.ones(len(rotation.frequencies)))
                if rotation.axes:
                    for span, mrope_positions in memory.inputs(InputKind.POSITION_IDS):
                        by_pair[span] = mrope_positions[:, rotation.axes]
                y = rope(x, rotation, by_pair)
            case ops.Rowwise(formula, vectors):
                operands = inputs + [weights[vector] for vector in vectors]
                y = evaluate(formula, [np.repeat(one, width // one.shape[1], axis=1) for one in operands])
            case ops.Columns(start):
                y = x[:, start : start + width]
            case ops.Concat():
                y = np.hstack(inputs)
            case ops.Total():
                y = x.sum(axis=1)
            case ops.Softmax():
                y = np.exp(log_softmax(x))
            case ops.TopK(groups):
                size = x.shape[1] // groups
                ranked = np.argsort(-x.reshape(-1, groups, size), kind="stable").swapaxes(1, 2)
                y = (ranked[:, : width // groups] + size * np.arange(groups)).reshape(-1, width)
            case ops.Gather(order):
                y = np.take_along_axis(x, (weights[order] if order else inputs[1]).astype(int), axis=1)
            case ops.Mix(parts, transposed, matrix):
                y = mix(x, weights[matrix].reshape(1, -1) if matrix else inputs[1], parts, transposed)
            case ops.Sinkhorn(size, rounds, eps):
                y = sinkhorn(x.reshape(len(x), size, size), rounds, eps)
            case ops.Store(cache):
                return memory.write(cache, np.hstack(inputs))
            case ops.Attend() as op:
                y = self._attend(op, *inputs)
            case ops.ShortConv(conv_state, taps):
                rows = memory.extend(conv_state, x, taps.rows - 1)
                y = sum(tap * rows[at : at + len(x)] for at, tap in enumerate(weights[taps]))
            case ops.Recall(conv_state, back):
                y = np.array([memory.conv_row(conv_state, position - back) for position in memory.positions.tolist()])
            case ops.DeltaRule() as op:
                y = self._delta_rule(op, *inputs)
            case ops.Compress(conv_state, offsets, overlap):
                rows = memory.extend(conv_state, np.hstack(inputs), offsets.rows * (2 if overlap else 1) - 1)
                y = compress(rows, memory.positions, weights[offsets], overlap)
            case ops.IndexTopK(cache):
                written, keys, _ = memory.read(cache, 0, memory.chunk.end - 1)
                y = index_topk(x, inputs[1], keys[:, 0], written <= memory.positions[:, None], width)
            case ops.HostCall(change):
                change(y := x.copy())
            case ops.SelectOutputs():
                x = y = x[len(x) - self.outputs :]
            case _:
                raise NotImplementedError(node.op)
        node.output.data = y.astype(np.float32, copy=False).reshape(len(x), width)

    def _attend(self, op: ops.Attend, queries: Array, *more: Array) -> Array:
        """Every variant comes down to more keys, and to something added to their scores."""
        positions = self.memory.positions[:, None]
        heads = queries.shape[1] // op.cache.dim
        first, last = visible(op, self.memory.chunk)
        written, keys, values = self.memory.read(op.cache, first.min(), last.max())
        distance = positions - written
        added = np.zeros((heads, *distance.shape), np.float32)  # [heads, rows, keys]
        if op.biased:
            bias = np.pad(more[0].reshape(len(queries), heads, -1).transpose(1, 0, 2), ((0, 0), (0, 0), (0, 1)))
            added += np.take_along_axis(bias, np.clip(distance, 0, bias.shape[2] - 1)[None], axis=2)
        added[:, (written < first[:, None]) | (written > last[:, None])] = -np.inf

        def join(rows: Array, scores: Array) -> None:
            nonlocal keys, values, added
            rows = np.broadcast_to(rows, (len(rows), *keys.shape[1:]))
            keys = np.concatenate([keys, rows])
            values = np.concatenate([values, rows])
            added = np.concatenate([added, np.broadcast_to(scores, (heads, len(queries), len(rows)))], axis=2)

        if op.compressed:
            written, rows, _ = self.memory.read(op.compressed, 0, self.memory.chunk.end - 1)
            seen = written <= positions
            if len(more) > (1 if op.biased else 0):  # the indexer has chosen some rows
                seen &= (more[-1][:, :, None] == np.arange(len(rows))).any(axis=1)
            join(rows, np.where(seen, np.float32(0), np.float32(-np.inf)))
        if op.sinks:
            join(np.zeros((1, 1, op.cache.dim), np.float32), self.weights[op.sinks].reshape(heads, 1, 1))
        return attend(queries, keys, values, op.scale, added)

    def _delta_rule(self, op: ops.DeltaRule, q: Array, k: Array, v: Array, decay: Array, beta: Array) -> Array:
        """Each head's matrix takes in the tokens that are committed. The rest wait in its log: see `RecurrentState`."""
        state = op.state
        chunk = self.memory.chunk
        drafts = self.memory.max_drafts
        heads = state.parts
        size = state.part_values
        committed = chunk.committed_end
        q = q.reshape(len(q), -1, state.key_dim)
        k = k.reshape(len(k), -1, state.key_dim)
        v = v.reshape(len(v), heads, -1)
        decay = decay.reshape(len(v), heads, -1)
        y = np.empty_like(v)
        for head in range(heads):
            key_head = head % k.shape[1] if op.round_robin else head // (heads // k.shape[1])
            updates = np.column_stack([k[:, key_head], v[:, head], decay[:, head], beta[:, head]])
            stored, log = np.split(self.memory.part(state, head)[: size + state.log_values(drafts)], [size])
            waiting = log[1:].reshape(drafts, updates.shape[1])
            matrix = (stored.copy() if chunk.start else np.zeros_like(stored)).reshape(state.key_dim, -1)
            for position in range(int(log[0]) if drafts and chunk.start else chunk.start, chunk.end):
                if checkpoint := self.memory.checkpoints.get(position):
                    saved = self.memory.part(state, head, checkpoint)
                    saved[:size], saved[size : size + min(drafts, 1)] = matrix.ravel(), position
                row = position - chunk.start
                update = updates[row] if row >= 0 else waiting[position % drafts]
                key, value, decays, step = np.split(update, [state.key_dim, state.key_dim + state.value_dim, -1])
                delta_step(matrix, key, value, decays, step, state.corrects)
                if row >= 0:
                    y[row, head] = q[row, key_head] @ matrix
                if position + 1 == committed:
                    stored[:], log[:1] = matrix.ravel(), committed
                elif position >= committed:
                    waiting[position % drafts] = update
        return y


def visible(op: ops.Attend, chunk: Chunk) -> tuple[Array, Array]:
    """The first and the last position that each of a chunk's tokens sees."""
    positions = np.arange(chunk.start, chunk.end)
    anchor, last = positions.copy(), positions.copy()
    bidirectional = () if op.mask == ops.Mask.CAUSAL else chunk.bidirectional
    for span in bidirectional:
        inside = (span.start <= positions) & (positions < span.stop)
        last[inside] = span.stop - 1
        if op.mask == ops.Mask.SHARED:
            anchor[inside] = span.start
    if op.mask == ops.Mask.SYMMETRIC and op.cache.window:
        last = np.minimum(last, positions + op.cache.window - 1)
    first = np.maximum(anchor + 1 - op.cache.window, 0) if op.cache.window else np.zeros_like(positions)
    return np.maximum(first, np.minimum(op.first, positions)), last


def experts(x: Array, ids: Array, matrices: Array) -> Array:
    """The matmuls of a mixture of experts: [rows, k, outputs], with zeros for an id of -1."""
    (rows, k), (_, outputs, inputs) = ids.shape, matrices.shape
    x = np.broadcast_to(x.reshape(rows, x.shape[1] // inputs, inputs), (rows, k, inputs))
    y = np.zeros((rows, k, outputs), np.float32)
    for expert in np.unique(ids[ids >= 0]):
        y[ids == expert] = x[ids == expert] @ matrices[expert].T
    return y


def lora(x: Array, adapters: Array, down: Array, up: Array, firsts: Array) -> Array:
    narrow, y = experts(x, adapters, down)[:, 0], np.zeros((len(x), len(firsts), ops.LORA_TILE), np.float32)
    for adapter in set(adapters[:, 0]) - {-1}:
        rows, tiles = adapters[:, 0] == adapter, up[adapter].reshape(len(firsts), -1, ops.LORA_TILE)
        y[rows] = np.einsum("ntr,trc->ntc", narrow[rows][:, firsts[:, None] + np.arange(tiles.shape[1])], tiles)
    return y.reshape(len(x), len(firsts) * ops.LORA_TILE)


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    runs = x.reshape(-1, len(weight))
    normed: Array = runs / np.sqrt(np.mean(runs**2, axis=1, keepdims=True) + eps) * weight
    return normed.reshape(x.shape)


def rope(x: Array, rotation: ops.Rope, positions: Array) -> Array:
    """Rotary position embedding. `positions` is [rows, 1], or [rows, pairs] for M-RoPE."""
    angles = (positions.astype(np.float32) * np.array(rotation.frequencies, np.float32))[:, None]
    cos = np.cos(angles) * rotation.magnitude
    sin = np.sin(angles) * rotation.magnitude
    rotary = np.arange(rotation.before, rotation.dim - rotation.after)
    first, second = rotary.reshape(-1, 2).T if rotation.adjacent else rotary.reshape(2, -1)
    heads = x.reshape(len(x), x.shape[1] // rotation.dim, rotation.dim)
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
    rotated[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return rotated.reshape(x.shape)


def evaluate(formula: Formula, inputs: list[Array]) -> Any:
    """An element-wise formula, whose kinds are named after NumPy's functions."""
    if formula.kind == "input":
        return inputs[int(formula.number)]
    if formula.kind == "constant":
        return to_float32(formula.number)
    return getattr(np, formula.kind)(*(evaluate(operand, inputs) for operand in formula.operands))


def mix(weights: Array, x: Array, parts: int, transposed: bool) -> Array:
    rows, sums = len(weights), weights.shape[1] // parts
    weights = weights.reshape(rows, parts, sums).swapaxes(1, 2) if transposed else weights.reshape(rows, sums, parts)
    mixed: Array = weights @ x.reshape(len(x), parts, x.shape[1] // parts)
    return mixed


def sinkhorn(logits: Array, rounds: int, eps: float) -> Array:
    x: Array = np.exp(log_softmax(logits)) + eps
    x /= x.sum(axis=1, keepdims=True) + eps
    for _ in range(rounds - 1):
        x /= x.sum(axis=2, keepdims=True) + eps
        x /= x.sum(axis=1, keepdims=True) + eps
    return x


def attend(queries: Array, keys: Array, values: Array, scale: float, added: Array) -> Array:
    """Grouped-query attention.

    `keys` and `values` are [keys, KV heads, dim]. `added` is [query heads, rows, keys], and masks with -inf.
    """
    _, heads, dim = keys.shape
    grouped = queries.reshape(len(queries), heads, -1, dim).transpose(1, 2, 0, 3)  # [heads, group, rows, dim]
    scores = grouped @ keys.transpose(1, 2, 0)[:, None] * np.float32(scale)
    added = added.reshape(scores.shape)
    scores = np.where(added == -np.inf, added, scores + added)
    mixed: Array = np.exp(log_softmax(scores)) @ values.transpose(1, 0, 2)[:, None]
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)


def delta_step(matrix: Array, key: Array, value: Array, decays: Array, beta: Array, corrects: bool) -> None:
    """Updates one head's recurrent state with one token."""
    matrix *= decays[:, None]
    matrix += np.outer(key, beta * (value - key @ matrix if corrects else value))


def compress(rows: Array, positions: Array, offsets: Array, overlap: bool) -> Array:
    """Pools each group of tokens. `rows` has values then scores, from the first token that could be pooled."""
    group, width = offsets.shape
    dim, span = (width // 2, 2 * group) if overlap else (width, group)
    y = np.zeros((len(positions), dim), np.float32)
    for row in np.flatnonzero((positions + 1) % group == 0):
        pooled = rows[row : row + span].reshape(-1, group, 2, width)  # [the group before, this one]
        pooled = np.stack([pooled[:, :, 0], pooled[:, :, 1] + offsets])
        groups = [pooled[:, -1, :, -dim:]]
        if overlap and positions[row] >= group:
            groups.append(pooled[:, 0, :, :dim])
        values, scores = np.concatenate(groups, axis=1)
        y[row] = (np.exp(log_softmax(scores.T)) * values.T).sum(axis=1)
    return y


def index_topk(queries: Array, weights: Array, keys: Array, seen: Array, k: int) -> Array:
    scores = (weights[:, :, None] * np.maximum(queries.reshape(*weights.shape, -1) @ keys.T, 0)).sum(axis=1)
    chosen = np.full((len(queries), k), -1)
    for row, count in enumerate(seen.sum(axis=1)):
        chosen[row, : min(k, count)] = np.sort(np.argsort(-scores[row, :count], kind="stable")[:k])
    return chosen


def log_softmax(x: Array) -> Array:
    shifted: Array = x - x.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def sample(logits: Array, sampler: Sampler, position: int) -> Sample:
    """Chooses the token at `position`."""
    if not np.isfinite(logits).all():
        return NO_TOKEN, None
    token = draw(masked(adjusted(logits, sampler), sampler), sampler, position)
    return token, logprob_of(token, logits, sampler)


def adjusted(logits: Array, sampler: Sampler) -> Array:
    """The logits after penalties and biases."""
    settings = sampler.settings
    bias, counts = (dict(np.frombuffer(table, ENTRY).tolist()) for table in (sampler.bias, sampler.counts))
    for token in np.frombuffer(sampler.recent, np.int32).tolist():
        counts[token] = counts.get(token, 0) + 1
    scores = logits.copy()
    for token in bias.keys() | counts.keys():
        if 0 <= token < len(logits):
            penalty = np.float32(settings.repetition_penalty if token in counts else 1)
            cost = settings.presence_penalty + settings.frequency_penalty * counts[token] if counts.get(token) else 0
            logit, shift = logits[token], np.float32(bias.get(token, 0) - cost)
            scores[token] = (logit / penalty if logit > 0 else logit * penalty) + shift
    return scores


def masked(scores: Array, sampler: Sampler) -> Array:
    """The scores with -inf for each token that the grammar does not allow."""
    if sampler.allowed is None:
        return scores
    allowed = np.unpackbits(sampler.allowed.view(np.uint8), count=len(scores), bitorder="little")
    return np.where(allowed, scores, -np.inf)


def draw(scores: Array, sampler: Sampler, position: int) -> int:
    """Samples with top-k, top-p and min-p. Adding Gumbel noise and taking the largest is a draw from the softmax."""
    if sampler.temperature:
        scores = (scores - scores.max()) / np.float32(sampler.temperature)
        ranked = np.sort(scores)[::-1]
        ranked = ranked[ranked >= ranked[sampler.top_k - 1]]  # a top_k of 0 picks the last, and keeps all
        if (top_p := sampler.settings.top_p) < 1:
            mass = np.cumsum(np.exp(ranked, dtype=np.float64))
            ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
        kept = (scores >= ranked[-1]) & (np.exp(scores) >= sampler.settings.min_p)
        scores = np.where(kept, scores + gumbel_noise(sampler.seed, position, len(scores)), -np.inf)
    return int(scores.argmax())


def logprob_of(token: int, logits: Array, sampler: Sampler) -> bytes | None:
    if sampler.settings.logprobs is None:
        return None
    logprobs = log_softmax(logits)
    best = np.argsort(-logits, kind="stable")[: sampler.settings.logprobs]
    return b"".join(TOKEN_LOGPROB.pack(one, logprobs[one]) for one in (token, *best))


def gumbel_noise(seed: int, position: int, vocab: int) -> Array:
    """Noise that depends on (seed, position, token) alone, so batching, chunking and preemption change no draw."""

    def scramble(x: Array) -> Array:  # the 32-bit finaliser of MurmurHash3
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        mixed: Array = x ^ x >> 16
        return mixed

    low, high, at = (np.array([word], np.uint32) for word in (seed & 0xFFFFFFFF, seed >> 32, position))
    first = scramble(scramble(low + np.uint32(0x9E3779B9)) + at)
    second = scramble(scramble(high ^ first) + low)
    bits = scramble(scramble(np.arange(vocab, dtype=np.uint32) ^ first) + second)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    noise: Array = -np.log(-np.log(uniform))
    return noise
