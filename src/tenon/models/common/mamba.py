"""The Mamba-2 layer (Dao and Gu 2024), with settings named as Granite's, and its tensors in each kind of file."""

import math

import numpy as np

from tenon.core.ir import ops
from tenon.core.ir.formula import exp, silu, softplus
from tenon.core.ir.graph import Value
from tenon.core.kv_cache.spec import CacheSpec, ConvState, RecurrentState
from tenon.errors import TenonError
from tenon.formats import views
from tenon.models.common import layers, rotary
from tenon.models.common.gguf_mapping import log_of_rates
from tenon.models.common.source import Config, Tensors, Weights

NO_STEP_LIMIT = [0, math.inf], [0, 1e308], [0, {"__float__": "Infinity"}]  # as each writer of a config spells it
GGUF_SETTINGS = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
    "ssm.inner_size": "mamba_inner_size",
}
GGUF_TENSORS = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}


def mamba2(config: Config, tensors: Tensors, name: str, states: list[CacheSpec], norms_groups: bool) -> layers.Layer:
    """Each head keeps a decaying sum of its inputs x times B, and reads it with C. A group of heads shares B and C.

    That is the delta rule without its correction. The output is normed as a whole, or each group by itself.
    """
    config.choice("time_step_limit", NO_STEP_LIMIT, [0, math.inf])
    hidden, kernel = config.count("hidden_size"), config.count("mamba_d_conv", 4, low=2)
    heads, groups = config.count("mamba_n_heads"), config.count("mamba_n_groups", 1)
    inner, state_dim = config.count("mamba_inner_size"), config.count("mamba_d_state")
    if heads % groups or inner % heads or max(state_dim, inner // heads) > rotary.MAX_HEAD_DIM:
        raise TenonError(
            f"The model's {heads} Mamba heads must form {groups} equal groups and share {inner} values equally, and "
            f"a head's size and its state size can be at most {rotary.MAX_HEAD_DIM}. Check its config."
        )
    keys = groups * state_dim
    channels = inner + 2 * keys

    biased = config.flag("mamba_proj_bias")
    project = layers.linear(tensors, f"{name}.in_proj", hidden, inner + channels + heads, biased)
    taps = views.transposed(tensors.exact(f"{name}.conv1d.weight", channels, kernel))
    conv_bias = tensors.vector(f"{name}.conv1d.bias", channels) if config.flag("mamba_conv_bias", True) else None
    rate = views.mapped(tensors.vector(f"{name}.A_log", heads), np.exp)
    step_bias, skip = tensors.vector(f"{name}.dt_bias", heads), tensors.vector(f"{name}.D", heads)
    norm_weight, eps = tensors.vector(f"{name}.norm.weight", inner), layers.norm_eps(config)
    group_ones = layers.constant(1, inner // groups) if norms_groups and groups > 1 else None
    out = layers.linear(tensors, f"{name}.out_proj", inner, hidden, biased)
    conv_state = ConvState(channels, kernel - 1)
    recurrent_state = RecurrentState(heads, state_dim, inner // heads, corrects=False)
    states += [conv_state, recurrent_state]

    def norm(y: Value) -> Value:
        if group_ones:
            return ops.rowwise(lambda y, weight: y * weight, ops.rms_norm(y, group_ones, eps), norm_weight)
        return ops.rms_norm(y, norm_weight, eps)

    def forward(x: Value) -> Value:
        z, xbc, dt = _split(project(x), inner, channels, heads)
        xbc = ops.short_conv(xbc, conv_state, taps)
        xbc = ops.rowwise(lambda y, bias: silu(y + bias), xbc, conv_bias) if conv_bias else ops.rowwise(silu, xbc)
        x, b, c = _split(xbc, inner, keys, keys)
        decay = ops.rowwise(lambda dt, rate, bias: exp(-rate * softplus(dt + bias)), dt, rate, step_bias)
        step = ops.rowwise(lambda dt, bias: softplus(dt + bias), dt, step_bias)
        y = ops.delta_rule(c, b, x, decay, step, state=recurrent_state)
        y = ops.rowwise(lambda y, x, z, skip: (y + skip * x) * silu(z), y, x, z, skip)
        return out(layers.tapped_heads(norm(y), name))

    return forward


def _split(x: Value, *widths: int) -> list[Value]:
    return [ops.columns(x, sum(widths[:index]), sum(widths[: index + 1])) for index in range(len(widths))]


def from_folder(weights: Weights) -> Weights:
    """A folder's convolutions are [channels, 1, kernel]."""
    return {name: views.flattened(x) if name.endswith(".mamba.conv1d.weight") else x for name, x in weights.items()}


def from_gguf(weights: Weights) -> Weights:
    """A GGUF gives three vectors a second dimension. llama-quantize drops it again from the norm of a single group."""
    weights = dict(weights)
    for name, weight in weights.items():
        if name.endswith((".mamba.A_log", ".mamba.D", ".mamba.norm.weight")) and len(weight.shape) > 1:
            weights[name] = weight = views.flattened(weight)
        if name.endswith(".mamba.A_log"):
            weights[name] = log_of_rates(weight)
    return weights
