"""Qwen2 and Qwen2.5: Llama with biases on q, k and v. Qwen3: Llama with a norm on each q and k head."""

from functools import partial

from tenon.core.graph import Model
from tenon.errors import TenonError
from tenon.models import llama
from tenon.models.source import Config, Tensors


def qwen2(config: Config, tensors: Tensors) -> Model:
    return llama.decoder(config, tensors, partial(_window, config), qkv_bias=True)


def qwen3(config: Config, tensors: Tensors) -> Model:
    return llama.decoder(Config({"head_dim": 128} | config.settings), tensors, partial(_window, config), qk_norm=True)


def _window(config: Config, layer: int) -> int | None:
    if not config.flag("use_sliding_window") or "sliding_window" not in config:
        return None
    if "layer_types" in config:
        kinds = config.settings["layer_types"]
        if (
            not isinstance(kinds, list)
            or layer >= len(kinds)
            or kinds[layer] not in ("full_attention", "sliding_attention")
        ):
            raise TenonError("The model's layer_types must give full_attention or sliding_attention for each layer.")
        sliding = kinds[layer] == "sliding_attention"
    else:
        sliding = layer >= config.count("max_window_layers", 28, low=0)
    return config.count("sliding_window") if sliding else None
