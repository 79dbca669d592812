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
    table = target.embedding(hidden)
    embedding_norm, feature_norm, mlp_norm = (
        layers.rms_norm(config, tensors, f"{name}.{norm}", hidden)
        for norm in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    )
    cache = layers.kv_cache(config, layers.window(config, 0, sliding=False))
    rope = rotary.rotation(config, tensors, cache.dim)
    has_qk_norm = f"{name}.self_attn.q_norm.weight" in tensors
    attention = layers.attention(
        config, tensors, f"{name}.self_attn", cache, rope, qk_norm=has_qk_norm, first=1, inputs=2 * hidden
    )
    mlp = layers.swiglu(config, tensors, f"{name}.mlp")
    norm = layers.rms_norm(config, tensors, "mtp.norm", hidden)
    lm_head = _head(config, tensors, target)
    norms_residual, norms_output = config.flag("norm_before_residual"), config.flag("norm_output")
    last_feature = ConvState(hidden, 1)

    def advance(feature: Value, tokens: Value) -> Value:
        normed = feature_norm(feature)
        attended = attention(ops.concat(embedding_norm(ops.embed(tokens, table)), normed))
        x = ops.add(normed if norms_residual else feature, attended)
        return ops.add(x, mlp(mlp_norm(x)))

    def keep_context(outputs: list[Value], tokens: Value) -> None:
        advance(ops.delay(feature_of(outputs), last_feature), tokens)  # for its keys and values: tracing drops the rest

    def draft(tokens: Value) -> Value:
        x = advance(ops.recall(tokens, last_feature, back=1), tokens)
        y = norm(x)
        ops.delay(y if norms_output else x, last_feature)
        return lm_head(ops.select_outputs(y))

    module = DraftModule("eagle3", lambda tokens: [DraftRun("draft", tokens[-1:], offset=len(tokens) - 1)])
    states: list[CacheSpec] = [cache, last_feature]
    return target.with_drafter(taps, keep_context, states, {"draft": draft}, module, max_drafts or DEFAULT_DRAFTS)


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
        whole = target.head(hidden)
        return lambda x: ops.linear(x, whole)
    head = tensors.matrix("mtp.lm_head.weight", count, hidden)
    ids = np.arange(count) + target.integers("mtp.d2t", count)
    if ids.min() < 0 or ids.max() >= target.vocab:
        raise TenonError("The drafter's d2t leads to tokens that the model does not have. Download it again.")
    rows, penalties = np.zeros(target.vocab, np.float32), np.full(target.vocab, IMPOSSIBLE, np.float32)
    rows[ids], penalties[ids] = np.arange(count), 0
    row_of_token, penalty = Weight.of("each token's row", rows), Weight.of("tokens without a row", penalties)
    return lambda x: ops.add(ops.gather(ops.linear(x, head), row_of_token), penalty)
