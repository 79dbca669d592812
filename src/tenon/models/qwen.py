"""Qwen2 and Qwen2.5: Llama with biases on q, k and v. Qwen3: Llama with a norm on each q and k head."""

from functools import partial

from tenon.core.graph import Model
from tenon.models import layers, llama
from tenon.models.source import Config, Tensors


def qwen2(config: Config, tensors: Tensors) -> Model:
    return llama.decoder(config, tensors, partial(_window, config), qkv_bias=True)


def qwen3(config: Config, tensors: Tensors) -> Model:
    return llama.decoder(Config({"head_dim": 128} | config.settings), tensors, partial(_window, config), qk_norm=True)


def _window(config: Config, layer: int) -> int | None:
    if not config.flag("use_sliding_window"):
        return None
    return layers.window(config, layer, sliding=layer >= config.count("max_window_layers", 28, low=0))
