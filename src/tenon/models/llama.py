"""Llama, and the models that share its code: SmolLM2 and Mistral."""

from collections.abc import Callable

from tenon.core import ops
from tenon.core.graph import Model, Value
from tenon.core.state import Paged
from tenon.models import layers, rotary
from tenon.models.source import Config, Tensors


def decoder(
    config: Config,
    tensors: Tensors,
    window_of: Callable[[int], int | None] = lambda layer: None,
    qkv_bias: bool = False,
    qk_norm: bool = False,
) -> Model:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, dim = config.count("num_key_value_heads", heads), config.count("head_dim", hidden // heads)
    caches: list[Paged] = []

    def block(index: int) -> layers.Layer:
        name = f"model.layers.{index}"
        caches.append(Paged(kv_heads, dim, window_of(index)))
        attention_norm = layers.rms_norm(config, tensors, f"{name}.input_layernorm", hidden)
        attention = layers.attention(config, tensors, f"{name}.self_attn", caches[index], rope, qkv_bias, qk_norm)
        mlp_norm = layers.rms_norm(config, tensors, f"{name}.post_attention_layernorm", hidden)
        mlp = layers.swiglu(config, tensors, f"{name}.mlp")

        def forward(x: Value) -> Value:
            x = ops.add(x, attention(attention_norm(x)))
            return ops.add(x, mlp(mlp_norm(x)))

        return forward

    embed, head = layers.embedding_and_head(config, tensors)
    rope = rotary.rotation(config, tensors, dim)
    blocks = [block(index) for index in range(config.count("num_hidden_layers"))]
    norm = layers.rms_norm(config, tensors, "model.norm", hidden)
    tensors.ignore("rotary_emb.inv_freq")  # old checkpoints store what `rotation` computes

    def forward(tokens: Value) -> Value:
        x = embed(tokens)
        for layer in blocks:
            x = layer(x)
        return head(norm(ops.take_rows(x)))

    return Model(forward, caches, tensors.taken, config.count("vocab_size"), rotary.context_length(config))


def mistral(config: Config, tensors: Tensors) -> Model:
    return decoder(config, tensors, lambda layer: layers.window(config, layer, sliding=True))
