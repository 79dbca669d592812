"""Multi-head latent attention (MLA), as in DeepSeek-V2's paper, and the sparse form of DeepSeek-V3.2.

A token's keys and values are linear in one latent vector, but for a short key with RoPE that all heads share. The cache
holds only those two, as one row. A matrix for each head takes its query into the space of that row, where the row is
both key and value, and another takes the result out again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tenon.core.ir import ops
from tenon.core.ir.formula import Formula, maximum, minimum, where
from tenon.core.ir.graph import Value
from tenon.core.kv_cache.spec import CacheSpec, ConvState, Paged
from tenon.errors import TenonError
from tenon.formats import views
from tenon.formats.quant.quantize import quantized
from tenon.formats.weight import Weight
from tenon.models.common import encoders, layers, moe, rotary
from tenon.models.common.source import Config, Tensors, Weights, put
from tenon.util.maths import ceil_div

MAX_HEADS = 1024
EVERY_POSITION = 2**30
MASKED = -3e4  # far below any score, yet small enough that a softmax of it alone is rounded to something finite
INDEX_NORM_EPS = 1e-6
ROUNDER = 1.5 * 2**23  # a float32 sum with this is a whole number
INDEXER_GGUF_SETTINGS = {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}
Floats = NDArray[np.float32]


@dataclass
class Shared:
    """What the layers of one forward pass hand on to each other."""

    head_ids: Value | None = None
    chosen: Value | None = None  # by the last indexer
    recent: Value | None = None  # the bias that leaves a token those of its latest keys that it sees besides


@dataclass(frozen=True)
class Sizes:
    heads: int
    latent: int
    plain: int  # of a query, before its part with RoPE
    rotary: int
    value: int

    @staticmethod
    def of(config: Config) -> "Sizes":
        lows = {"kv_lora_rank": 1, "qk_nope_head_dim": 1, "qk_rope_head_dim": 0, "v_head_dim": 1}
        heads = config.count("num_attention_heads", high=MAX_HEADS)
        return Sizes(heads, *(config.count(key, low=low, high=rotary.MAX_HEAD_DIM // 2) for key, low in lows.items()))

    @property
    def query(self) -> int:
        return self.plain + self.rotary

    @property
    def row(self) -> int:
        return self.latent + self.rotary


def attention(
    config: Config, tensors: Tensors, name: str, states: list[CacheSpec], has_indexer: bool = False, first: int = 0
) -> Callable[..., Value]:
    """Takes its input and the pass's `Shared`. Once a layer has had an indexer, a token sees only what that chose."""
    hidden, sizes, biased = config.count("hidden_size"), Sizes.of(config), config.flag("attention_bias")
    rank = config.count("q_lora_rank", low=1) if "q_lora_rank" in config or has_indexer else 0
    if rank:
        query_down = layers.linear(tensors, f"{name}.q_a_proj", hidden, rank, biased)
        query_norm = layers.rms_norm(config, tensors, f"{name}.q_a_layernorm", rank)
    query = layers.linear(
        tensors, f"{name}.{'q_b_proj' if rank else 'q_proj'}", rank or hidden, sizes.heads * sizes.query
    )
    key = layers.linear(tensors, f"{name}.kv_a_proj_with_mqa", hidden, sizes.row, biased)
    latent_norm = layers.rms_norm(config, tensors, f"{name}.kv_a_layernorm", sizes.latent)
    into_row = tensors.matrix(f"{name}.k_b_proj.weight", sizes.heads, sizes.row, sizes.query)
    from_row = tensors.matrix(f"{name}.v_b_proj.weight", sizes.heads, sizes.value, sizes.row)
    out = layers.linear(tensors, f"{name}.o_proj", sizes.heads * sizes.value, hidden, biased)
    rope = None
    if sizes.rotary:
        rope = rotary.rotation(config, tensors, sizes.rotary)
        rope = replace(rope, before=sizes.latent, adjacent=config.flag("rope_interleave", True))
    scale = sizes.query**-0.5 * _yarn_factor(config) ** 2
    states.append(cache := Paged(1, sizes.row, values=False))
    indexer = _indexer(config, tensors, f"{name}.indexer", states, rope) if has_indexer else None
    recent = cache
    if has_indexer and (pool := _pool_size(config)) > 1:
        states.append(recent := replace(cache, window=pool))
    every_head = moe.every_expert(sizes.heads)

    def forward(x: Value, shared: Shared | None = None) -> Value:
        shared = shared or Shared()
        ids = shared.head_ids = shared.head_ids or every_head(ops.positions(x))
        compressed, row = query_norm(query_down(x)) if rank else x, key(x)
        q = _rotated(ops.experts(query(compressed), ids, into_row), rope)
        if indexer:
            shared.chosen, shared.recent = indexer(x, compressed)
        if rope:
            row = ops.concat(latent_norm(ops.columns(row, 0, sizes.latent)), ops.columns(row, sizes.latent, sizes.row))
        row = ops.rope(row, rope) if rope else latent_norm(row)
        for one in dict.fromkeys([cache, recent]):
            ops.store(one, row)
        if shared.chosen:  # where there is no window, `first` leaves a token only its own key
            seen_from = 0 if recent.window else EVERY_POSITION
            y = ops.attend(q, recent, scale, None, shared.recent, cache, shared.chosen, first=seen_from)
        else:
            y = ops.attend(q, cache, scale, first=first)
        return out(layers.tapped_heads(ops.experts(y, ids, from_row), name))

    return forward


def _rotated(x: Value, rope: ops.Rope | None) -> Value:
    return ops.rope(x, rope) if rope else x


def _yarn_factor(config: Config) -> float:
    """What YaRN's `mscale_all_dim` multiplies every value of a query and of a key by."""
    rope = rotary.settings(config)
    rate = rope.number("mscale_all_dim", 0, low=0) if rope.settings["rope_type"] != "default" else 0
    return 1 + 0.1 * rate * math.log(max(rope.number("factor", 1), 1))


def _pool_size(config: Config) -> int:
    """How many tokens the indexer scores as one."""
    return int(config.choice("index_kpool", [1, 2, 4, 8, 16, 32], 1))


def _indexer(
    config: Config, tensors: Tensors, name: str, states: list[CacheSpec], rope: ops.Rope | None
) -> Callable[[Value, Value], tuple[Value, Value]]:
    """A cheap attention, with keys of its own, that gives `Shared` its `chosen` and `recent`. RoPE starts each head."""
    hidden, sizes, pool = config.count("hidden_size"), Sizes.of(config), _pool_size(config)
    heads, k = config.count("index_n_heads", high=MAX_HEADS), config.count("index_topk", high=8192)
    dim = config.count("index_head_dim", low=max(sizes.rotary, 1), high=rotary.MAX_HEAD_DIM)
    if k % pool:
        raise TenonError(f"The model's index_topk must be a multiple of its index_kpool, {pool}. Check its config.")
    query = layers.linear(tensors, f"{name}.wq_b", config.count("q_lora_rank"), heads * dim)
    key = layers.linear(tensors, f"{name}.wk", hidden, dim)
    key_norm = encoders.layer_norm(tensors, f"{name}.k_norm", dim, INDEX_NORM_EPS)
    head_weights = tensors.exact(f"{name}.weights_proj.weight", heads, hidden)
    if rope:
        rope = replace(rope, before=0, after=dim - sizes.rotary, adjacent=config.flag("indexer_rope_interleave"))
    states.append(cache := Paged(1, dim, stride=pool, values=False))
    if pool > 1:
        pool_scores = tensors.exact(f"{name}.index_kpool_compress_gate", dim, hidden)
        offsets = tensors.exact(f"{name}.index_kpool_compress_ape", pool, dim)
        states.append(pending := ConvState(2 * dim, pool - 1))
        tokens_of = _tokens_of_pools(k, pool, sizes.heads)
    masks = layers.constant(MASKED, sizes.heads)

    def forward(x: Value, compressed_query: Value) -> tuple[Value, Value]:
        weights, keys = ops.linear(x, head_weights), _rotated(key_norm(key(x)), rope)
        ops.store(cache, ops.compress(keys, ops.linear(x, pool_scores), pending, offsets, False) if pool > 1 else keys)
        chosen = ops.index_topk(_rotated(query(compressed_query), rope), weights, cache, k // pool)
        if pool > 1:
            return tokens_of(chosen, ops.positions(x))
        return chosen, ops.rowwise(lambda position, mask: 0 * position + mask, ops.positions(x), masks)

    return forward


def _tokens_of_pools(k: int, pool: int, heads: int) -> Callable[[Value, Value], tuple[Value, Value]]:
    """(the chosen pools, positions) -> `chosen` and `recent`: those pools' tokens, and those of the unfinished pool.

    While a sequence has no more than k tokens, they are all in `chosen`.
    """
    places, distances = Weight.of("places", np.arange(k, dtype=np.float32)), np.arange(pool, dtype=np.float32)
    in_pool = Weight.of("places in a pool", np.tile(distances, k // pool))
    behind = Weight.of("distances", np.tile(distances, heads))

    def token(pool_id: Formula, position: Formula, place: Formula, offset: Formula) -> Formula:
        every_token = where(maximum(place - position, 0), -1, place)
        return where(maximum(position + 1 - k, 0), pool_id * pool + offset, every_token)

    def bias(position: Formula, distance: Formula) -> Formula:
        finished = (position + 1.5) * (1 / pool) - 0.5 + ROUNDER - ROUNDER
        unfinished = minimum(position + 1 - finished * pool, maximum(position + 1 - k, 0))
        return where(maximum(unfinished - distance, 0), 0, MASKED)

    return lambda pools, at: (ops.rowwise(token, pools, at, places, in_pool), ops.rowwise(bias, at, behind))


def with_row_matrices(config: Config, weights: Weights) -> Weights:
    """Makes `k_b_proj` and `v_b_proj` as `attention` wants them, of a `kv_b_proj` or of a GGUF's two halves."""
    sizes = Sizes.of(config)
    result: Weights = {}
    shapes = {
        "kv_b_proj": (sizes.heads * (sizes.plain + sizes.value), sizes.latent),
        "k_b_proj": (sizes.heads, sizes.latent, sizes.plain),
        "v_b_proj": (sizes.heads, sizes.value, sizes.latent),
    }
    for name, weight in weights.items():
        module, _, suffix = name.rpartition(".")
        layer, _, part = module.rpartition(".")
        if part not in shapes or suffix != "weight":
            put(result, name, weight)
            continue
        if weight.shape != shapes[part]:
            raise views.unfit(weight, f"should have the shape {list(shapes[part])}")
        if part != "v_b_proj":
            put(result, f"{layer}.k_b_proj.weight", _into_row(weight, sizes))
        if part != "k_b_proj":
            put(result, f"{layer}.v_b_proj.weight", _from_row(weight, sizes))
    return result


def _into_row(stored: Weight, sizes: Sizes) -> Weight:
    """The transpose of each head's matrix for keys, beside an identity that passes on the part with RoPE."""

    def matrix(own: Floats) -> Floats:
        result = np.zeros((sizes.row, sizes.query), np.float32)
        result[: sizes.latent, : sizes.plain] = own if len(stored.shape) == 3 else own[: sizes.plain].T
        result[sizes.latent :, sizes.plain :] = np.eye(sizes.rotary)
        return result

    return _by_head(stored, (sizes.heads, sizes.row, sizes.query), matrix)


def _from_row(stored: Weight, sizes: Sizes) -> Weight:
    """Each head's matrix for values, which ignores the part with RoPE."""
    shape = sizes.heads, sizes.value, sizes.row
    return _by_head(stored, shape, lambda own: np.pad(own[-sizes.value :], ((0, 0), (0, sizes.rotary))))


def _by_head(stored: Weight, shape: tuple[int, int, int], change: Callable[[Floats], Floats]) -> Weight:
    """A stack of what `change` makes of each head's rows. Blocks do not survive that, so they become finer ones."""
    if stored.shape == shape:  # a GGUF's, of a model without RoPE
        return stored
    stored_rows, rows = stored.rows // shape[0], shape[1]
    unsorted = np.argsort(stored.column_order.values().ravel()) if stored.column_order else slice(None)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        pieces = [np.empty((0, shape[2]), np.float32)]
        for head in range(start // rows, min(ceil_div(stop, rows), shape[0])):
            own = change(stored.values(head * stored_rows, (head + 1) * stored_rows)[:, unsorted])
            pieces.append(own[max(start - head * rows, 0) : stop - head * rows])
        return np.concatenate(pieces).view(np.uint8)

    exact = Weight(stored.name, shape, "f32", read)
    format = {"f16": "f16", "bf16": "bf16", "fp8": "bf16"}.get(stored.format, "q8_0")
    return exact if stored.format == "f32" else quantized(exact, format)
