"""DeepSeek's drafters for Gemma 4 have that family's global layers in place of Qwen3's."""

from collections.abc import Callable

from tenon.core.ir import ops
from tenon.core.ir.graph import Value
from tenon.core.kv_cache.spec import CacheSpec
from tenon.models.common import layers, rotary
from tenon.models.common.source import Config, Tensors
from tenon.models.gemma3.decoder import geglu, rope_configs, sandwich_norms
from tenon.models.gemma4 import decoder

MARK = "has_gemma_layers"  # a setting that only `with_defaults` adds


def with_defaults(config: Config) -> Config:
    own = {MARK: True, "input_embedding_scale": config.count("hidden_size") ** 0.5}
    return config.with_defaults(**decoder.DEFAULTS).with_changes(**own, layer_types=None, per_layer_config=None)


def attention(
    config: Config, tensors: Tensors, name: str, states: list[CacheSpec], mask: ops.Mask, first: int, inputs: int
) -> layers.Layer:
    cache = decoder.cache_of(config, config.count("num_hidden_layers") - 1)  # the last layer is always global
    states.append(cache)
    rope = rotary.rotation(rope_configs(config)[0], tensors, cache.dim)
    return decoder.attention(
        config, tensors, f"{name}.self_attn", cache, rope, stores_kv=True, mask=mask, first=first, inputs=inputs
    )


def block(config: Config, tensors: Tensors, name: str) -> tuple[layers.Layer, Callable[[Value, Value], Value]]:
    """A block's input norm, and what makes its output of the residual and the attention's output."""
    config.choice("enable_moe_block", [False], False)
    before_attention, after_attention, before_mlp, after_mlp = sandwich_norms(config, tensors, name)
    mlp = geglu(config, tensors, f"{name}.mlp", config.count("intermediate_size"))
    scalar = tensors.vector(f"{name}.layer_scalar", 1)

    def finish(x: Value, attended: Value) -> Value:
        x = ops.add(x, after_attention(attended))
        return ops.rowwise(lambda x, y, scalar: (x + y) * scalar, x, after_mlp(mlp(before_mlp(x))), scalar)

    return before_attention, finish
