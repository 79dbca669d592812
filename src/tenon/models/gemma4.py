"""Gemma 4: Gemma 3's block, with wider heads in the global layers.

26B-A4B has experts beside each MLP. E2B and E4B give each layer an embedding of its own, and their later layers read
the keys and values of earlier ones.
"""

from collections.abc import Callable
from typing import Any

from tenon.core import ops
from tenon.core.graph import Model, Value
from tenon.core.layout import Paged
from tenon.errors import TenonError
from tenon.formats import views
from tenon.models import gemma3, layers, moe, rotary, shapes
from tenon.models.family import Family
from tenon.models.gguf_spelling import Gguf, layer_types
from tenon.models.source import Config, Tensors, Weights

LOCAL, GLOBAL = "sliding_attention", "full_attention"
DEFAULTS = {
    "head_dim": 256, "global_head_dim": 512, "sliding_window": 512, "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}  # fmt: skip
PER_LAYER_SETTINGS = "head_dim", "num_key_value_heads", "intermediate_size"


def gemma4(config: Config, tensors: Tensors) -> Model:
    config = config.with_defaults(**DEFAULTS)
    config.choice("use_bidirectional_attention", ["vision"], "vision")  # among an image's tokens only
    hidden, count = config.count("hidden_size"), config.count("num_hidden_layers")
    own_width = config.count("hidden_size_per_layer_input", low=0)
    first_reader = count - config.count("num_kv_shared_layers", 0, low=0)
    global_config, local_config = gemma3.rope_configs(config)
    caches: list[Paged] = []
    ropes: dict[tuple[int | None, int], ops.Rope] = {}

    def block(index: int) -> Callable[[Value, Value | None], Value]:
        name, writes = f"model.layers.{index}", index < first_reader
        # As in transformers, the last layer is global whatever the config says.
        window = layers.window(config, index, sliding=(index + 1) % 6 != 0) if index + 1 < count else None
        sizes = _layer_config(config, index, is_global=window is None)
        kind = window, sizes.count("head_dim")
        if kind not in ropes:
            ropes[kind] = rotary.rotation(
                local_config if window else global_config, tensors, kind[1], stored=not window
            )
        if writes:
            caches.append(Paged(sizes.count("num_key_value_heads"), kind[1], window))
        cache = next((cache for cache in reversed(caches) if (cache.window, cache.dim) == kind), None)
        if cache is None:
            raise TenonError(f"The model's num_kv_shared_layers leaves layer {index} no keys. Check its config.")
        attention = _attention(config, tensors, f"{name}.self_attn", cache, ropes[kind], writes)
        before_attention, after_attention, before_mlp, after_mlp = gemma3.sandwich_norms(config, tensors, name)
        widening = 2 if config.flag("use_double_wide_mlp") and not writes else 1
        mlp = gemma3.geglu(config, tensors, f"{name}.mlp", widening * sizes.count("intermediate_size"))
        with_experts = _experts_beside(config, tensors, name) if config.flag("enable_moe_block") else None
        take_in = _take_in(config, tensors, name, index) if own_width else None
        scalar = tensors.vector(f"{name}.layer_scalar", 1)

        def forward(x: Value, per_layer: Value | None) -> Value:
            x = ops.add(x, after_attention(attention(before_attention(x))))
            y = mlp(before_mlp(x))
            y = after_mlp(with_experts(x, y) if with_experts else y)
            if take_in and per_layer:
                x = ops.add(x, y)
                y = take_in(x, per_layer)
            return ops.rowwise(lambda x, y, scalar: (x + y) * scalar, x, y, scalar)

        return forward

    embed, head = gemma3.embedding_and_head(config, tensors)
    embed_per_layer = _per_layer_embedding(config, tensors) if own_width else None
    blocks = [block(index) for index in range(count)]
    norm = layers.rms_norm(config, tensors, "model.norm", hidden)

    def forward(tokens: Value) -> Value:
        x = embed(tokens)
        per_layer = embed_per_layer(tokens, x) if embed_per_layer else None
        for layer in blocks:
            x = layer(x, per_layer)
        return head(norm(ops.take_rows(x)))

    return Model(forward, caches, tensors.taken, config.count("vocab_size"), config.count("max_position_embeddings"))


def _layer_config(config: Config, index: int, is_global: bool) -> Config:
    """Published configs give the global layers' sizes once. transformers now lists each layer that differs."""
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


def _attention(config: Config, tensors: Tensors, name: str, cache: Paged, rope: ops.Rope, writes: bool) -> layers.Layer:
    hidden, dim, biased = config.count("hidden_size"), cache.dim, config.flag("attention_bias")
    queries, keys = layers.query_heads(config, cache.heads) * dim, cache.heads * dim
    query = layers.linear(tensors, f"{name}.q_proj", hidden, queries, biased)
    query_norm = layers.rms_norm(config, tensors, f"{name}.q_norm", dim)
    out = layers.linear(tensors, f"{name}.o_proj", queries, hidden, biased)
    if writes:
        key = layers.linear(tensors, f"{name}.k_proj", hidden, keys, biased)
        key_norm = layers.rms_norm(config, tensors, f"{name}.k_norm", dim)
        has_values = cache.window or not config.flag("attention_k_eq_v")
        value = layers.linear(tensors, f"{name}.v_proj", hidden, keys, biased) if has_values else None
        ones, eps = layers.constant(1, dim), layers.norm_eps(config)
    else:
        for unused in "k_proj", "v_proj", "k_norm":  # the published files have them all the same
            tensors.ignore(f"{name}.{unused}.weight")

    def forward(x: Value) -> Value:
        q = query(x)
        if writes:
            k = key(x)
            v = value(x) if value else k
            ops.store(cache, ops.rope(key_norm(k), rope), ops.rms_norm(v, ones, eps))
        return out(ops.attend(ops.rope(query_norm(q), rope), cache, scale=1.0))

    return forward


def _experts_beside(config: Config, tensors: Tensors, name: str) -> Callable[[Value, Value], Value]:
    """(the residual, the dense MLP's output) -> the sum of that and the experts' output, each normed."""
    hidden, count, eps = config.count("hidden_size"), config.count("num_experts"), layers.norm_eps(config)
    k = moe.experts_per_token(config, count, "top_k_experts")
    router_norm = views.mapped(tensors.vector(f"{name}.router.scale", hidden), lambda scale: scale * hidden**-0.5)
    router = tensors.exact(f"{name}.router.proj.weight", count, hidden)
    gains = tensors.vector(f"{name}.router.per_expert_scale", count)
    gains = views.transposed(views.stacked(gains.name, [gains]))  # a table with a row for each expert
    inner = config.count("moe_intermediate_size")
    experts = moe.experts(tensors, f"{name}.experts", count, hidden, inner, gemma3.gelu_gating)
    after_dense = layers.rms_norm(config, tensors, f"{name}.post_feedforward_layernorm_1", hidden)
    before = layers.rms_norm(config, tensors, f"{name}.pre_feedforward_layernorm_2", hidden)
    after = layers.rms_norm(config, tensors, f"{name}.post_feedforward_layernorm_2", hidden)

    def forward(x: Value, dense: Value) -> Value:
        ids, shares = moe.route(ops.linear(ops.rms_norm(x, router_norm, eps), router), k)
        shares = ops.rowwise(lambda share, gain: share * gain, shares, ops.embed(ids, gains))
        return ops.add(after_dense(dense), after(experts(before(x), ids, shares)))

    return forward


def _per_layer_embedding(config: Config, tensors: Tensors) -> Callable[[Value, Value], Value]:
    """(tokens, their embeddings) -> a short vector for each layer, side by side: part looked up, part projected."""
    hidden, vocab = config.count("hidden_size"), config.count("vocab_size")
    width, count = config.count("hidden_size_per_layer_input"), config.count("num_hidden_layers")
    config.choice("vocab_size_per_layer_input", [vocab], vocab)
    table = tensors.table("model.embed_tokens_per_layer.weight", vocab, count * width)
    project = layers.linear(tensors, "model.per_layer_model_projection", hidden, count * width)
    norm = tensors.vector("model.per_layer_projection_norm.weight", width)
    eps = layers.norm_eps(config) * hidden  # the same as dividing the norm's input by the root of `hidden`

    def forward(tokens: Value, x: Value) -> Value:
        projected, found = ops.rms_norm(project(x), norm, eps), ops.embed(tokens, table)
        return ops.rowwise(lambda a, b: (a + b * width**0.5) * 2**-0.5, projected, found)

    return forward


def _take_in(config: Config, tensors: Tensors, name: str, index: int) -> Callable[[Value, Value], Value]:
    """A small gated MLP whose up half is the layer's own embedding."""
    hidden, width = config.count("hidden_size"), config.count("hidden_size_per_layer_input")
    gate = layers.linear(tensors, f"{name}.per_layer_input_gate", hidden, width)
    down = layers.linear(tensors, f"{name}.per_layer_projection", width, hidden)
    norm = layers.rms_norm(config, tensors, f"{name}.post_per_layer_input_norm", hidden)

    def forward(x: Value, per_layer: Value) -> Value:
        own = ops.columns(per_layer, index * width, (index + 1) * width)
        return norm(down(ops.rowwise(gemma3.gelu_gating, gate(x), own)))

    return forward


def _respell(config: Config, weights: Weights) -> Weights:
    return moe.stack_experts(gemma3.text_model(config, weights))


def _adjust_gguf(config: Config, weights: Weights) -> tuple[Config, Weights]:
    """A size that differs by layer is a list. `rope_freqs` stops the pairs that do not turn in the global layers."""
    count, kinds = config.count("num_hidden_layers"), layer_types(config, "sliding_window_pattern", LOCAL)
    if "rope_freqs.weight" not in weights:
        raise TenonError("The checkpoint lacks the tensor rope_freqs.weight. Convert or download it again.")
    config.choice("local_rotary_dim", [config.count("head_dim")], config.count("head_dim"))
    config.choice("global_rotary_dim", [config.count("global_head_dim")], config.count("global_head_dim"))

    def sizes(layer: int) -> dict[str, Any]:
        lists = {key: value for key in PER_LAYER_SETTINGS if isinstance(value := config.settings.get(key), list)}
        own = {key: value[layer] for key, value in lists.items() if len(value) == count}
        return own if kinds[layer] == LOCAL else own | {"head_dim": config.count("global_head_dim")}

    first_global = next((layer for layer in range(count) if kinds[layer] == GLOBAL), count - 1)
    config = config.with_defaults(
        layer_types=kinds,
        per_layer_config={str(layer): sizes(layer) for layer in range(count)},
        rope_parameters={},
        hidden_size_per_layer_input=0,
        enable_moe_block=bool(config.settings.get("num_experts")),
        attention_k_eq_v=f"model.layers.{first_global}.self_attn.v_proj.weight" not in weights,
    )
    return config, moe.stack_experts(weights)


GGUF_SETTINGS = gemma3.GGUF_SETTINGS | {
    "attention.key_length": "global_head_dim",
    "attention.key_length_swa": "head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "rope.dimension_count": "global_rotary_dim",
    "rope.dimension_count_swa": "local_rotary_dim",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_used_count": "top_k_experts",
}
GGUF_TENSORS = gemma3.GGUF_TENSORS | {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps": "experts.gate_up_proj",
    "ffn_gate_exps": "experts.gate_proj",
    "ffn_up_exps": "experts.up_proj",
    "ffn_down_exps": "experts.down_proj",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}

SHAPE_KEYS = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_global_key_value_heads",
    "attention_k_eq_v", "intermediate_size", "sliding_window", "hidden_size_per_layer_input", "num_kv_shared_layers",
    "max_position_embeddings",
)  # fmt: skip
SHAPES = shapes.table(
    SHAPE_KEYS,
    {
        "gemma-4-e2b": (1536, 35, 8, 1, None, False, 6144, 512, 256, 20, 131072),
        "gemma-4-e4b": (2560, 42, 8, 2, None, False, 10240, 512, 256, 18, 131072),
        "gemma-4-26b-a4b": (2816, 30, 16, 8, 2, True, 2112, 1024, 0, 0, 262144),
        "gemma-4-31b": (5376, 60, 32, 16, 4, True, 21504, 1024, 0, 0, 262144),
    },
    model_type="gemma4",
    vocab_size=262144,
    final_logit_softcapping=30.0,
)
SHAPES["gemma-4-e2b"].update(use_double_wide_mlp=True, layer_types=([LOCAL] * 4 + [GLOBAL]) * 7)
SHAPES["gemma-4-26b-a4b"].update(enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704)

FAMILY = Family(
    {"gemma4": gemma4, "gemma4_text": gemma4},
    _respell,
    gguf={"gemma4": Gguf("gemma4", GGUF_SETTINGS, GGUF_TENSORS, _adjust_gguf)},
    shapes=SHAPES,
    draws={
        # Quiet sublayers do for the routing what a loud embedding does elsewhere, which here would swamp the logits.
        r"post_(attention|feedforward)_layernorm\.": shapes.Normal(mean=0.02, deviation=0.001),
        r"q_norm": shapes.Normal(mean=0.06, deviation=0.001),  # scores have no scale but this
    },
)
