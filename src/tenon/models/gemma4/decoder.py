"""Gemma 4's forward pass: Gemma 3's block, with wider heads in the global layers.

26B-A4B has experts beside each MLP. E2B and E4B give each layer an embedding of its own, and their later layers read
the KV cache of earlier ones. The assistant is made of the same blocks.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.core.ir import ops
from tenon.core.ir.graph import Model, Value
from tenon.core.kv_cache.spec import Paged
from tenon.errors import TenonError
from tenon.formats import views
from tenon.formats.quant.quantize import rearranged
from tenon.formats.weight import Weight
from tenon.models.common import layers, moe, rotary
from tenon.models.common.multimodal import MediaTokens
from tenon.models.common.source import Config, Tensors
from tenon.models.gemma3.decoder import embedding_and_head, geglu, gelu_gating, rope_configs, sandwich_norms

LOCAL, GLOBAL = "sliding_attention", "full_attention"
DEFAULTS = {
    "head_dim": 256, "global_head_dim": 512, "sliding_window": 512, "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}  # fmt: skip
PER_LAYER_SETTINGS = "head_dim", "num_key_value_heads", "intermediate_size"

Block = Callable[[Value, Value | None], Value]  # the residual, and the embeddings of all the layers if there are any


def gemma4(config: Config, tensors: Tensors, media: MediaTokens | None = None) -> Model:
    config = config.with_defaults(**DEFAULTS)
    config.choice("use_bidirectional_attention", ["vision"], "vision")  # among an image's tokens, in local layers
    is_bidirectional = media is not None and "use_bidirectional_attention" in config
    local_mask = ops.Mask.BIDIRECTIONAL if is_bidirectional else ops.Mask.CAUSAL
    hidden = config.count("hidden_size")
    has_per_layer = config.count("hidden_size_per_layer_input", low=0) > 0
    kv_layers = config.count("num_hidden_layers") - config.count("num_kv_shared_layers", 0, low=0)
    caches: list[Paged] = []
    embed, lm_head = embedding_and_head(config, tensors)
    embed_per_layer = _per_layer_embedding(config, tensors, media) if has_per_layer else None
    blocks = make_blocks(config, tensors, caches, kv_layers, local_mask=local_mask)
    norm = layers.rms_norm(config, tensors, "model.norm", hidden)

    def body(x: Value, tokens: Value) -> Value:
        per_layer = embed_per_layer(tokens, x) if embed_per_layer else None
        return layers.run_blocks(blocks, x, per_layer)

    forward = layers.Decoder(embed, body, norm, lm_head)
    return Model(forward, caches, tensors.taken, config.count("vocab_size"), config.count("max_position_embeddings"))


def make_blocks(
    config: Config,
    tensors: Tensors,
    caches: list[Paged],
    kv_layers: int,
    *,
    shift: int = 0,
    local_mask: ops.Mask = ops.Mask.CAUSAL,
) -> list[Block]:
    """A config's blocks. Each of the first `kv_layers` adds to `caches`, and the others read the last of their kind.

    `shift` is added to RoPE's positions, and `local_mask` is that of the sliding-window layers.
    """
    global_config, local_config = rope_configs(config)
    ropes: dict[tuple[int | None, int], ops.Rope] = {}
    blocks = []
    for index in range(config.count("num_hidden_layers")):
        own = cache_of(config, index)
        kind = own.window, own.dim
        if kind not in ropes:
            rope_config = local_config if own.window else global_config
            rope = rotary.rotation(rope_config, tensors, own.dim, use_stored=not own.window)
            ropes[kind] = dataclasses.replace(rope, shift=shift)
        stores_kv = index < kv_layers
        if stores_kv:
            caches.append(own)
        cache = next((cache for cache in reversed(caches) if (cache.window, cache.dim) == kind), None)
        if cache is None:
            raise TenonError(f"The model's num_kv_shared_layers leaves layer {index} no keys. Check its config.")
        name = f"model.layers.{index}.self_attn"
        mask = local_mask if cache.window else ops.Mask.CAUSAL
        attend = attention(config, tensors, name, cache, ropes[kind], stores_kv=stores_kv, mask=mask)
        blocks.append(_block(config, tensors, index, attend, is_global=not cache.window, stores_kv=stores_kv))
    return blocks


def cache_of(config: Config, index: int) -> Paged:
    """The keys and values that a layer expects. As in transformers, the last is global whatever the config says."""
    is_last = index + 1 == config.count("num_hidden_layers")
    window = None if is_last else layers.window(config, index, sliding=(index + 1) % 6 != 0)
    sizes = _layer_config(config, index, is_global=window is None)
    return Paged(sizes.count("num_key_value_heads"), sizes.count("head_dim"), window)


def _block(
    config: Config, tensors: Tensors, index: int, attention: layers.Layer, *, is_global: bool, stores_kv: bool
) -> Block:
    name = f"model.layers.{index}"
    inner = _layer_config(config, index, is_global).count("intermediate_size")
    before_attention, after_attention, before_mlp, after_mlp = sandwich_norms(config, tensors, name)
    widening = 2 if config.flag("use_double_wide_mlp") and not stores_kv else 1
    mlp = geglu(config, tensors, f"{name}.mlp", widening * inner)
    with_experts = _experts_beside(config, tensors, name) if config.flag("enable_moe_block") else None
    has_per_layer = config.count("hidden_size_per_layer_input", low=0) > 0
    per_layer_mlp = _per_layer_mlp(config, tensors, name, index) if has_per_layer else None
    scalar = tensors.vector(f"{name}.layer_scalar", 1)

    def forward(x: Value, per_layer: Value | None) -> Value:
        x = ops.add(x, layers.tapped(after_attention(attention(before_attention(x))), name, "attention"))
        y = mlp(before_mlp(x))
        y = layers.tapped(after_mlp(with_experts(x, y) if with_experts else y), name, "mlp")
        if per_layer_mlp and per_layer:
            x = ops.add(x, y)
            y = per_layer_mlp(x, per_layer)
        return ops.rowwise(lambda x, y, scalar: (x + y) * scalar, x, y, scalar)

    return forward


def _layer_config(config: Config, index: int, is_global: bool) -> Config:
    """One layer's config. Releases give the global layers' sizes once, and transformers lists each that differs."""
    changes: dict[str, Any] = {}
    if "per_layer_config" in config:
        listed = config.section("per_layer_config")
        for key in listed.settings:
            if key.lstrip("0") == str(index).lstrip("0"):
                changes = listed.section(key).settings
        for key in changes:
            Config({"per_layer_config": key}).choice("per_layer_config", PER_LAYER_SETTINGS, None)
    elif is_global:
        changes["head_dim"] = config.count("global_head_dim")
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            changes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return Config(config.settings | changes)


def attention(
    config: Config,
    tensors: Tensors,
    name: str,
    cache: Paged,
    rope: ops.Rope,
    *,
    stores_kv: bool,
    mask: ops.Mask,
    first: int = 0,
    inputs: int | None = None,
) -> layers.Layer:
    """`first` and `inputs` are as for `layers.attention`."""
    hidden, dim = config.count("hidden_size"), cache.dim
    biased = config.flag("attention_bias")
    queries, keys = layers.query_heads(config, cache.heads) * dim, cache.heads * dim
    query = layers.linear(tensors, f"{name}.q_proj", inputs or hidden, queries, biased)
    query_norm = layers.rms_norm(config, tensors, f"{name}.q_norm", dim)
    out = layers.linear(tensors, f"{name}.o_proj", queries, hidden, biased)
    if stores_kv:
        key = layers.linear(tensors, f"{name}.k_proj", inputs or hidden, keys, biased)
        key_norm = layers.rms_norm(config, tensors, f"{name}.k_norm", dim)
        has_values = cache.window or not config.flag("attention_k_eq_v")
        value = layers.linear(tensors, f"{name}.v_proj", inputs or hidden, keys, biased) if has_values else None
        ones, eps = layers.constant(1, dim), layers.norm_eps(config)
    else:
        for unused in "k_proj", "v_proj", "k_norm":  # the published files have them all the same
            tensors.ignore(f"{name}.{unused}.weight")

    def forward(x: Value) -> Value:
        q = query(x)
        if stores_kv:
            k = key(x)
            v = value(x) if value else k
            ops.store(cache, ops.rope(key_norm(k), rope), ops.rms_norm(v, ones, eps))
        y = ops.attend(ops.rope(query_norm(q), rope), cache, scale=1.0, mask=mask, first=first)
        return out(layers.tapped_heads(y, name))

    return forward


def _experts_beside(config: Config, tensors: Tensors, name: str) -> Callable[[Value, Value], Value]:
    """The MoE part: (the residual, the dense MLP's output) -> that output plus the experts', each normed."""
    hidden, count = config.count("hidden_size"), config.count("num_experts")
    eps = layers.norm_eps(config)
    k = moe.experts_per_token(config, count, "top_k_experts")
    router_norm = views.mapped(tensors.vector(f"{name}.router.scale", hidden), lambda scale: scale * hidden**-0.5)
    router = tensors.exact(f"{name}.router.proj.weight", count, hidden)
    gains = tensors.vector(f"{name}.router.per_expert_scale", count)
    gains = views.transposed(views.stacked(gains.name, [gains]))  # a table with a row for each expert
    inner = config.count("moe_intermediate_size")
    experts = moe.experts(tensors, f"{name}.experts", count, hidden, inner, gelu_gating)
    after_dense = layers.rms_norm(config, tensors, f"{name}.post_feedforward_layernorm_1", hidden)
    before = layers.rms_norm(config, tensors, f"{name}.pre_feedforward_layernorm_2", hidden)
    after = layers.rms_norm(config, tensors, f"{name}.post_feedforward_layernorm_2", hidden)

    def forward(x: Value, dense: Value) -> Value:
        ids, routing_weights = moe.route(ops.linear(ops.rms_norm(x, router_norm, eps), router), k)
        routing_weights = ops.rowwise(lambda weight, gain: weight * gain, routing_weights, ops.embed(ids, gains))
        return ops.add(after_dense(dense), after(experts(before(x), ids, routing_weights)))

    return forward


def _per_layer_embedding(
    config: Config, tensors: Tensors, media: MediaTokens | None
) -> Callable[[Value, Value], Value]:
    """Per-layer embeddings: (tokens, their embeddings) -> a short vector for each layer, looked up and projected."""
    hidden, vocab = config.count("hidden_size"), config.count("vocab_size")
    width, count = config.count("hidden_size_per_layer_input"), config.count("num_hidden_layers")
    config.choice("vocab_size_per_layer_input", [vocab], vocab)
    table = tensors.table("model.embed_tokens_per_layer.weight", vocab, count * width)
    if media and media.placeholder_ids:
        padding = config.count("pad_token_id", 0, low=0, high=vocab - 1)
        table = tensors.taken[-1] = rearranged(table, lambda x: _with_row_of(x, padding, media.placeholder_ids))
    project = layers.linear(tensors, "model.per_layer_model_projection", hidden, count * width)
    norm = tensors.vector("model.per_layer_projection_norm.weight", width)
    eps = layers.norm_eps(config) * hidden  # the same as dividing the norm's input by the root of `hidden`

    def forward(tokens: Value, x: Value) -> Value:
        projected, found = ops.rms_norm(project(x), norm, eps), ops.embed(tokens, table)
        return ops.rowwise(lambda a, b: (a + b * width**0.5) * 2**-0.5, projected, found)

    return forward


def _with_row_of(table: Weight, padding: int, placeholders: Sequence[int]) -> Weight:
    """`table` with the padding token's row for each placeholder, which is what an image's tokens look up."""

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        rows = table.read(start, stop)
        if own := [token - start for token in placeholders if start <= token < start + len(rows)]:
            rows = rows.copy()
            rows[own] = table.read(padding, padding + 1)
        return rows

    return Weight(table.name, table.shape, table.format, read)


def _per_layer_mlp(config: Config, tensors: Tensors, name: str, index: int) -> Callable[[Value, Value], Value]:
    """A small gated MLP whose up half is the layer's own embedding."""
    hidden, width = config.count("hidden_size"), config.count("hidden_size_per_layer_input")
    gate = layers.linear(tensors, f"{name}.per_layer_input_gate", hidden, width)
    down = layers.linear(tensors, f"{name}.per_layer_projection", width, hidden)
    norm = layers.rms_norm(config, tensors, f"{name}.post_per_layer_input_norm", hidden)

    def forward(x: Value, per_layer: Value) -> Value:
        own = ops.columns(per_layer, index * width, (index + 1) * width)
        return norm(down(ops.rowwise(gelu_gating, gate(x), own)))

    return forward
