"""The reference back end: each op in plain NumPy and float32, run as the model calls it.

It defines what the fast back ends must compute. `print(x.data)` and `breakpoint()` work inside a model.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon import machine
from tenon.core import ops
from tenon.core.formula import Formula
from tenon.core.graph import Graph, Model, Node, Value
from tenon.core.sampling import Sampler
from tenon.core.state import PAGE_TOKENS, Paged
from tenon.core.step import NO_TOKEN, Backend, Chunk, Logprob, Result
from tenon.errors import TenonError
from tenon.formats.weight import Weight

Array = NDArray[Any]


class ReferenceBackend(Backend):
    step_tokens, step_outputs, usual_tokens = 256, 64, 8192

    def __init__(self, model: Model) -> None:
        self.model = model
        self.page_bytes = sum(2 * PAGE_TOKENS * cache.heads * cache.dim * 4 for cache in model.states)
        machine.require_memory(sum(4 * weight.rows * weight.columns for weight in model.weights))
        self.weights = {weight: weight.values() for weight in model.weights}
        self.state: dict[Paged, Array] = {}  # [slot, keys or values, heads, dim]

    def spare_bytes(self) -> int:
        return machine.spare_memory()

    def allocate(self, pages: int, context: int) -> None:
        for cache in self.model.states:
            self.state[cache] = np.zeros((pages * PAGE_TOKENS, 2, cache.heads, cache.dim), np.float32)

    def launch(self, chunks: list[Chunk]) -> Callable[[], list[Result]]:
        results = [self._run(chunk) for chunk in chunks]
        return lambda: results

    def _run(self, chunk: Chunk) -> Result:
        with np.errstate(over="ignore", invalid="ignore"):
            logits = self.model.forward(Value(Eager(self.weights, self.state, chunk), width=1)).data
        assert logits is not None
        if chunk.sampler:
            return sample(logits[0], chunk.sampler, chunk.start + len(chunk.tokens))
        return logits if chunk.outputs else None

    def describe(self) -> dict[str, str]:
        return {"device": "reference", "kernels": "NumPy, float32"}

    def read_ceiling(self) -> float:
        raise TenonError("The reference back end is for checking, not for timing. Use another device.")

    def close(self) -> None:
        self.weights, self.state = {}, {}


class Eager(Graph):
    """Computes each op for one chunk, instead of recording it."""

    def __init__(self, weights: dict[Weight, Array], state: dict[Paged, Array], chunk: Chunk) -> None:
        self.weights, self.state, self.chunk = weights, state, chunk
        history = np.arange(chunk.start + len(chunk.tokens))
        self.positions = history[chunk.start :]
        self.slots = np.array(chunk.pages)[history // PAGE_TOKENS] * PAGE_TOKENS + history % PAGE_TOKENS

    def add(self, node: Node) -> None:
        inputs: list[Any] = [value.data for value in node.inputs]
        x = inputs[0]
        match node.op:
            case ops.Embed(table):
                y = self.weights[table][self.chunk.tokens]
            case ops.Linear([weight]):
                y = x @ self.weights[weight].T
            case ops.RmsNorm(weight, eps):
                y = rms_norm(x, self.weights[weight][0], eps)
            case ops.Rope() as rotation:
                y = rope(x, rotation, self.positions)
            case ops.Rowwise(formula, vectors):
                y = evaluate(formula, inputs + [self.weights[vector] for vector in vectors])
            case ops.Store(cache):
                rows = np.stack(inputs, axis=1).reshape(len(x), 2, cache.heads, cache.dim)
                self.state[cache][self.slots[self.chunk.start :]] = rows
                return
            case ops.Attend(cache, scale):
                stored = self.state[cache][self.slots]
                y = attend(x, stored[:, 0], stored[:, 1], self.positions, scale, cache.window)
            case ops.TakeRows():
                y = x[len(x) - self.chunk.outputs :]
            case _:
                raise NotImplementedError(node.op)
        node.output.data = y.astype(np.float32, copy=False)


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    runs = x.reshape(-1, len(weight))
    normed: Array = runs / np.sqrt(np.mean(runs**2, axis=1, keepdims=True) + eps) * weight
    return normed.reshape(x.shape)


def rope(x: Array, rotation: ops.Rope, positions: Array) -> Array:
    half = len(rotation.frequencies)
    angles = np.outer(positions.astype(np.float32), np.array(rotation.frequencies, np.float32))[:, None]
    cos, sin = np.cos(angles) * rotation.magnitude, np.sin(angles) * rotation.magnitude
    first, second = (
        (np.s_[..., 0::2], np.s_[..., 1::2]) if rotation.adjacent else (np.s_[..., :half], np.s_[..., half:])
    )
    heads = x.reshape(len(x), -1, 2 * half)
    turned = np.empty_like(heads)
    turned[first] = heads[first] * cos - heads[second] * sin
    turned[second] = heads[second] * cos + heads[first] * sin
    return turned.reshape(x.shape)


def evaluate(formula: Formula, inputs: list[Array]) -> Any:
    if formula.kind == "input":
        return inputs[int(formula.number)]
    if formula.kind == "constant":
        return np.float32(formula.number)
    return getattr(np, formula.kind)(*(evaluate(operand, inputs) for operand in formula.operands))


def attend(queries: Array, keys: Array, values: Array, positions: Array, scale: float, window: int | None) -> Array:
    """`keys` and `values` are [history, heads, dim], from position 0."""
    history, heads, dim = keys.shape
    grouped = queries.reshape(len(queries), heads, -1, dim).transpose(1, 2, 0, 3)  # [heads, group, rows, dim]
    scores = grouped @ keys.transpose(1, 2, 0)[:, None] * np.float32(scale)
    distance = positions[:, None] - np.arange(history)
    scores[..., (distance < 0) | (distance >= (window or history))] = -np.inf
    mixed: Array = np.exp(log_softmax(scores)) @ values.transpose(1, 0, 2)[:, None]
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)


def log_softmax(x: Array) -> Array:
    shifted: Array = x - x.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def sample(logits: Array, sampler: Sampler, position: int) -> tuple[int, Logprob | None]:
    """Chooses the token at `position`. Adding Gumbel noise and taking the largest is a draw from the softmax."""
    if not np.isfinite(logits).all():
        return NO_TOKEN, None
    settings, scores = sampler.settings, logits.copy()
    for token, (penalty, shift) in sampler.adjustments.items():
        scores[token] = (scores[token] / penalty if scores[token] > 0 else scores[token] * penalty) + shift
    if sampler.allowed is not None:
        scores[np.unpackbits(sampler.allowed.view(np.uint8), count=len(scores), bitorder="little") == 0] = -np.inf
    if sampler.temperature:
        scores = (scores - scores.max()) / np.float32(sampler.temperature)
        ranked = np.sort(scores)[::-1]
        ranked = ranked[ranked >= ranked[sampler.top_k - 1]]  # a top_k of 0 picks the last, and keeps all
        if settings.top_p < 1:
            mass = np.cumsum(np.exp(ranked, dtype=np.float64))
            ranked = ranked[: np.searchsorted(mass, settings.top_p * mass[-1]) + 1]
        kept = (scores >= ranked[-1]) & (np.exp(scores) >= settings.min_p)
        scores = np.where(kept, scores + gumbel_noise(sampler.seed, position, len(scores)), -np.inf)
    choice = int(scores.argmax())
    if settings.logprobs is None:
        return choice, None
    logprobs = log_softmax(logits)
    best = np.argsort(-logits, kind="stable")[: settings.logprobs]
    return choice, Logprob(choice, float(logprobs[choice]), [(int(token), float(logprobs[token])) for token in best])


def gumbel_noise(seed: int, position: int, vocab: int) -> Array:
    """A function of (seed, position, token) alone, so that batching, chunking and preemption cannot change a draw."""

    def mix(x: Array) -> Array:  # the 32-bit finaliser of MurmurHash3
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        mixed: Array = x ^ x >> 16
        return mixed

    low, high, at = (np.array([word], np.uint32) for word in (seed & 0xFFFFFFFF, seed >> 32, position))
    first = mix(mix(low + np.uint32(0x9E3779B9)) + at)
    second = mix(mix(high ^ first) + low)
    bits = mix(mix(np.arange(vocab, dtype=np.uint32) ^ first) + second)
    uniform = ((bits >> 9).astype(np.float32) + 0.5) / 2**23
    noise: Array = -np.log(-np.log(uniform))
    return noise
