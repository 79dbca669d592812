"""EAGLE-3: one layer that takes a feature and the token after it to the next feature, and a head for the usual tokens.

The model's own feature is a projection of some of its layers' outputs. As for an MTP module, its keys and values lie at
the position of the token that followed, so that none depends on a later token. That leaves position 0 without any.
"""

from collections.abc import Callable

import numpy as np

from tenon.core.ir import ops
from tenon.core.ir.graph import DraftModule, DraftRun, Model, Value
from tenon.core.kv_cache.spec import CacheSpec, ConvState
from tenon.errors import TenonError
from tenon.formats.weight import Weight
from tenon.models.common import layers, rotary
from tenon.models.common.source import Config, Tensors
from tenon.models.drafters import gemma
from tenon.models.drafters.corrections import IMPOSSIBLE
from tenon.models.drafters.target import Target

DEFAULT_DRAFTS = 7


def attach_eagle3(config: Config, tensors: Tensors, model: Model, max_drafts: int | None) -> Model:
    target = Target(model, config, tensors)
    config.choice("num_hidden_layers", [1], 1)
    config.choice("use_aux_hidden_state", [True], True)
    hidden, name = config.count("hidden_size"), "mtp.layers.0"
    taps = target.outputs_of(_tapped_layers(config, target.layers))
    feature_of = _projection(config, tensors, len(taps), target.width)
    embed = target.embedding(hidden)
    states: list[CacheSpec] = []
    if gemma.MARK in config:
        attention = gemma.attention(config, tensors, name, states, ops.Mask.CAUSAL, first=1, inputs=2 * hidden)
        embedding_norm, finish = gemma.block(config, tensors, name)
    else:
        attention = _attention(config, tensors, name, states)
        embedding_norm, finish = _block(config, tensors, name)
    feature_norm = layers.rms_norm(config, tensors, f"{name}.hidden_norm", hidden)
    norm = layers.rms_norm(config, tensors, "mtp.norm", hidden)
    lm_head = _head(config, tensors, target)
    norms_residual, norms_output = config.flag("norm_before_residual"), config.flag("norm_output")
    states.append(last_feature := ConvState(hidden, 1))

    def advance(feature: Value, tokens: Value) -> Value:
        normed = feature_norm(feature)
        attended = attention(ops.concat(embedding_norm(embed(tokens)), normed))
        return finish(normed if norms_residual else feature, attended)

    def keep_context(outputs: list[Value], tokens: Value) -> None:
        advance(ops.delay(feature_of(outputs), last_feature), tokens)  # for its keys and values: tracing drops the rest

    def draft(tokens: Value) -> Value:
        x = advance(ops.recall(tokens, last_feature, back=1), tokens)
        y = norm(x)
        ops.delay(y if norms_output else x, last_feature)
        return lm_head(ops.select_outputs(y))

    module = DraftModule("eagle3", lambda tokens: [DraftRun("draft", tokens[-1:], offset=len(tokens) - 1)])
    return target.with_drafter(taps, keep_context, states, {"draft": draft}, module, max_drafts or DEFAULT_DRAFTS)


def _attention(config: Config, tensors: Tensors, name: str, states: list[CacheSpec]) -> layers.Layer:
    states.append(cache := layers.kv_cache(config, layers.window(config, 0, sliding=False)))
    rope = rotary.rotation(config, tensors, cache.dim)
    name, inputs = f"{name}.self_attn", 2 * config.count("hidden_size")
    has_qk_norm = f"{name}.q_norm.weight" in tensors
    return layers.attention(config, tensors, name, cache, rope, qk_norm=has_qk_norm, first=1, inputs=inputs)


def _block(config: Config, tensors: Tensors, name: str) -> tuple[layers.Layer, Callable[[Value, Value], Value]]:
    """The block's input norm, and what makes its output of the residual and the attention's output."""
    input_norm, mlp_norm = (
        layers.rms_norm(config, tensors, f"{name}.{norm}", config.count("hidden_size"))
        for norm in ("input_layernorm", "post_attention_layernorm")
    )
    mlp = layers.swiglu(config, tensors, f"{name}.mlp")

    def finish(x: Value, attended: Value) -> Value:
        x = ops.add(x, attended)
        return ops.add(x, mlp(mlp_norm(x)))

    return input_norm, finish


def _tapped_layers(config: Config, model_layers: int) -> list[int]:
    """The layers whose outputs the drafter reads.

    DeepSeek's files name those, and so does an `eagle_config`. The default, and a list at the top of a config, name the
    layers whose inputs it reads.
    """
    key = "eagle_aux_hidden_state_layer_ids"
    if "target_layer_ids" in config:
        return config.counts("target_layer_ids", low=0)
    if key in config.section("eagle_config"):
        return config.section("eagle_config").counts(key, low=0)
    return [layer - 1 for layer in config.counts(key, [2, model_layers // 2, max(model_layers - 3, 0)], low=0)]


def _projection(config: Config, tensors: Tensors, count: int, width: int) -> Callable[[list[Value]], Value]:
    """From the outputs of `count` layers to a feature. They may be normed first, together or each by itself."""
    project = layers.linear(tensors, "mtp.fc", count * width, config.count("hidden_size"))
    together = (
        layers.rms_norm(config, tensors, "mtp.input_norm", count * width) if config.flag("norm_before_fc") else None
    )
    names = [f"mtp.fc_norm.{index}" for index in range(count) if config.flag("fc_norm")]
    norms = [layers.rms_norm(config, tensors, name, width) for name in names]

    def forward(outputs: list[Value]) -> Value:
        x = together(ops.concat(*outputs)) if together else ops.concat(*outputs)
        if norms:
            x = ops.concat(*(norm(ops.columns(x, i * width, (i + 1) * width)) for i, norm in enumerate(norms)))
        return project(x)

    return forward


def _head(config: Config, tensors: Tensors, target: Target) -> layers.Layer:
    """The LM head. A small one's row i is the model's token i + d2t[i], and the other tokens cannot be drafted."""
    hidden, count = config.count("hidden_size"), config.count("draft_vocab_size", target.vocab, high=target.vocab)
    tensors.ignore_all("mtp.t2d")  # which tokens d2t leads to
    if count == target.vocab:
        tensors.ignore_all("mtp.d2t")
        return target.head(hidden)
    head = tensors.matrix("mtp.lm_head.weight", count, hidden)
    ids = np.arange(count) + target.integers("mtp.d2t", count)
    if ids.min() < 0 or ids.max() >= target.vocab:
        raise TenonError("The drafter's d2t leads to tokens that the model does not have. Download it again.")
    rows, penalties = np.zeros(target.vocab, np.float32), np.full(target.vocab, IMPOSSIBLE, np.float32)
    rows[ids], penalties[ids] = np.arange(count), 0
    row_of_token, penalty = Weight.of("each token's row", rows), Weight.of("tokens without a row", penalties)
    return lambda x: ops.add(ops.gather(ops.linear(x, head), row_of_token), penalty)
