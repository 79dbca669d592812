"""Llama, and the models that share its code: SmolLM2, SmolLM3 and Mistral."""

from collections.abc import Callable, Sequence

from tenon.core.ir import ops
from tenon.core.ir.graph import Model
from tenon.core.kv_cache.spec import CacheSpec
from tenon.models.common import layers, rotary, shapes
from tenon.models.common.family import Family
from tenon.models.common.gguf_mapping import Gguf
from tenon.models.common.source import Config, Tensors, Weights

LLAMA3_VOCAB = 128256


def decoder(
    config: Config,
    tensors: Tensors,
    window_of: Callable[[int], int | None] = lambda layer: None,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    make_mlp: Callable[[int, str], layers.Layer] | None = None,
    rope_of: Callable[[int], ops.Rope | None] | None = None,
    extra: Sequence[layers.Layer] = (),
) -> Model:
    """Llama's decoder. By default each layer has a dense SwiGLU, and the RoPE that the config describes.

    `make_mlp` takes a layer's number and its MLP's name. `layers.decoder` explains `extra`.
    """
    if make_mlp is None:
        config.choice("num_experts", [0], 0)  # in a GGUF, Mixtral calls itself llama
    usual_rope = None if rope_of else rotary.rotation(config, tensors, layers.head_dim(config))
    tensors.ignore("rotary_emb.inv_freq")  # old checkpoints store what `rotation` computes
    caches: list[CacheSpec] = []

    def sublayers(index: int, name: str) -> tuple[layers.Layer, layers.Layer]:
        cache = layers.kv_cache(config, window_of(index))
        caches.append(cache)
        rope = rope_of(index) if rope_of else usual_rope
        attention = layers.attention(
            config, tensors, f"{name}.self_attn", cache, rope, qkv_bias=qkv_bias, qk_norm=qk_norm
        )
        mlp = make_mlp(index, f"{name}.mlp") if make_mlp else layers.swiglu(config, tensors, f"{name}.mlp")
        return attention, mlp

    return layers.decoder(config, tensors, sublayers, caches, extra=extra)


def mistral(config: Config, tensors: Tensors) -> Model:
    return decoder(config, tensors, lambda layer: layers.window(config, layer, sliding=True))


def smollm3(config: Config, tensors: Tensors) -> Model:
    """Llama with no RoPE in every fourth layer. Despite its name, `no_rope_layers` has a 1 for a layer with RoPE."""
    config.choice("use_sliding_window", [False], False)
    rope = rotary.rotation(config, tensors, layers.head_dim(config))
    interval = config.count("no_rope_layer_interval", 4)

    def rope_of(layer: int) -> ops.Rope | None:
        if "no_rope_layers" in config:
            return rope if config.choice_at("no_rope_layers", layer, [0, 1]) else None
        return rope if (layer + 1) % interval else None

    return decoder(config, tensors, rope_of=rope_of)


def with_adjacent_pairs(config: Config, weights: Weights) -> tuple[Config, Weights]:
    """A GGUF's `adjust`, for an architecture whose converter reorders the rows of q and k as Llama's does."""
    return config.with_changes(rope_adjacent_pairs=True), weights


def _sampling(config: Config, chat_template: str) -> dict[str, float]:
    """Meta's settings for Llama 3, which is known by its vocabulary. Many other makers share this architecture."""
    return {"temperature": 0.6, "top_p": 0.9} if config.count("vocab_size") == LLAMA3_VOCAB else {}


SHAPE_KEYS = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size",
    "vocab_size", "tie_word_embeddings", "max_position_embeddings", "rope_theta",
)  # fmt: skip
SHAPES = {
    "smollm2-135m": (576, 30, 9, 3, 64, 1536, 49152, True, 8192, 1e5),
    "smollm2-360m": (960, 32, 15, 5, 64, 2560, 49152, True, 8192, 1e5),
    "smollm2-1.7b": (2048, 24, 32, 32, 64, 8192, 49152, True, 8192, 1.3e5),
    "llama-3.2-1b": (2048, 16, 32, 8, 64, 8192, 128256, True, 131072, 5e5),
    "llama-3.2-3b": (3072, 28, 24, 8, 128, 8192, 128256, True, 131072, 5e5),
    "llama-3.1-8b": (4096, 32, 32, 8, 128, 14336, 128256, False, 131072, 5e5),
}

FAMILY = Family(
    {"llama": decoder, "mistral": mistral},
    gguf={"llama": Gguf("llama")},
    shapes=shapes.table(SHAPE_KEYS, SHAPES, model_type="llama"),
    sampling=_sampling,
)
SMOLLM3_FAMILY = Family(
    {"smollm3": smollm3},
    gguf={"smollm3": Gguf("smollm3", adjust=with_adjacent_pairs)},
    shapes=shapes.table(
        SHAPE_KEYS, {"smollm3-3b": (2048, 36, 16, 4, 128, 11008, 128256, True, 65536, 5e6)}, model_type="smollm3"
    ),
    sampling={"temperature": 0.6, "top_p": 0.95},
    harmless=("sliding_window", "max_window_layers"),
)
