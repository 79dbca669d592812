"""Qwen2 and Qwen2.5: Llama with biases on q, k and v. Qwen3: Llama with a norm on each q and k head.

Qwen3-MoE is Qwen3 with a mixture of experts in place of the MLP.
"""

from collections.abc import Callable
from functools import partial

from tenon.core.ir import ops
from tenon.core.ir.graph import Model
from tenon.models import llama
from tenon.models.common import layers, moe, shapes
from tenon.models.common.family import Family, join_fp8
from tenon.models.common.gguf_mapping import Gguf
from tenon.models.common.source import Config, Tensors, Weights

RopeOf = Callable[[int], ops.Rope]


def qwen2(config: Config, tensors: Tensors) -> Model:
    return llama.decoder(config, tensors, partial(_window, config), qkv_bias=True)


def qwen3(config: Config, tensors: Tensors, rope_of: RopeOf | None = None) -> Model:
    config = config.with_defaults(head_dim=128)
    return llama.decoder(config, tensors, partial(_window, config), qk_norm=True, rope_of=rope_of)


def qwen3_moe(config: Config, tensors: Tensors, rope_of: RopeOf | None = None) -> Model:
    config = config.with_defaults(num_experts=config.settings.get("num_local_experts"))
    dense_layers, step = config.counts("mlp_only_layers", [], low=0), config.count("decoder_sparse_step", 1)
    window = config.count("sliding_window", 4096) if config.flag("use_sliding_window") else None

    def make_mlp(layer: int, name: str) -> layers.Layer:
        if layer in dense_layers or (layer + 1) % step:
            return layers.swiglu(config, tensors, name)
        return moe.softmax_mixture(config, tensors, name, renormalise=config.flag("norm_topk_prob"))

    return llama.decoder(config, tensors, lambda layer: window, qk_norm=True, make_mlp=make_mlp, rope_of=rope_of)


def _window(config: Config, layer: int) -> int | None:
    if not config.flag("use_sliding_window"):
        return None
    return layers.window(config, layer, sliding=layer >= config.count("max_window_layers", 28, low=0))


def _respell(config: Config, weights: Weights) -> Weights:
    return moe.stack_experts(join_fp8(config, weights))


def _adjust_moe_gguf(config: Config, weights: Weights) -> tuple[Config, Weights]:
    return config.with_defaults(norm_topk_prob=True), weights  # a GGUF does not say, and llama.cpp always does


def qwen3_sampling(config: Config, chat_template: str) -> dict[str, float]:
    """Qwen's settings for thinking, but for Instruct-2507 and Coder, whose templates never open a reasoning block."""
    generation_prompt = chat_template.rpartition("add_generation_prompt")[2]
    never_thinks = "<|im_start|>" in generation_prompt and "think" not in generation_prompt
    if not never_thinks or "enable_thinking" in chat_template:
        return {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
    instruct = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
    is_coder = "<function=" in chat_template
    return instruct | {"repetition_penalty": 1.05} if is_coder else instruct


QWEN2_SHAPES = {"qwen2.5-3b": (2048, 36, 16, 2, 128, 11008, 151936, True, 32768, 1e6)}
DENSE_SHAPES = {
    "qwen3-0.6b": (1024, 28, 16, 8, 128, 3072, 151936, True, 40960, 1e6),
    "qwen3-1.7b": (2048, 28, 16, 8, 128, 6144, 151936, True, 40960, 1e6),
    "qwen3-4b": (2560, 36, 32, 8, 128, 9728, 151936, True, 40960, 1e6),
    "qwen3-8b": (4096, 36, 32, 8, 128, 12288, 151936, False, 40960, 1e6),
    "qwen3-32b": (5120, 64, 64, 8, 128, 25600, 151936, False, 40960, 1e6),
}
MOE_SHAPES = {
    "qwen3-30b-a3b": (2048, 48, 32, 4, 128, 6144, 151936, False, 40960, 1e6, 768),
    "qwen3-235b-a22b": (4096, 94, 64, 4, 128, 12288, 151936, False, 40960, 1e6, 1536),
}

WINDOW_KEYS = "sliding_window", "max_window_layers"  # they count only with use_sliding_window

QWEN2_FAMILY = Family(
    {"qwen2": qwen2},
    gguf={"qwen2": Gguf("qwen2")},
    shapes=shapes.table(llama.SHAPE_KEYS, QWEN2_SHAPES, model_type="qwen2"),
    sampling={"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05},
    harmless=WINDOW_KEYS,
)
QWEN3_FAMILY = Family(
    {"qwen3": qwen3},
    gguf={"qwen3": Gguf("qwen3")},
    shapes=shapes.table(llama.SHAPE_KEYS, DENSE_SHAPES, model_type="qwen3"),
    sampling=qwen3_sampling,
    harmless=WINDOW_KEYS,
)
MOE_FAMILY = Family(
    {"qwen3_moe": qwen3_moe},
    _respell,
    gguf={"qwen3moe": Gguf("qwen3_moe", adjust=_adjust_moe_gguf)},
    shapes=shapes.table(
        (*llama.SHAPE_KEYS, "moe_intermediate_size"),
        MOE_SHAPES,
        model_type="qwen3_moe",
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    ),
    initializers={"embed_tokens": shapes.LOUD_EMBEDDING},
    sampling=qwen3_sampling,
    harmless=(*WINDOW_KEYS, "use_qk_norm", "num_local_experts"),
)
