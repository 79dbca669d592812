"""Block drafters: DFlash, DFlash 2 and dense DSpark. One pass of a few Qwen3 layers drafts a whole block.

The block is the newest token followed by mask tokens. Its rows attend to each other, and to keys and values that every
step makes from some of the model's layers. No row knows what the row before it chose, so DFlash 2 and DSpark then go
through the block token by token, with a correction of low rank (see corrections.py).
"""

from collections.abc import Callable

from tenon.core.ir import ops
from tenon.core.ir.formula import Formula, where
from tenon.core.ir.graph import DraftModule, DraftRun, Model, Value
from tenon.core.kv_cache.spec import CacheSpec, ConvState
from tenon.errors import TenonError
from tenon.formats.weight import Weight
from tenon.models.common import layers, rotary
from tenon.models.common.source import Config, Tensors
from tenon.models.drafters import gemma
from tenon.models.drafters.corrections import Correction, candidate_selector, markov_head
from tenon.models.drafters.target import Target

MAX_DRAFTS = 31  # as for any drafter, so that a step has rows for a block
MAX_TAPS = 8  # of a convolution

Sublayer = Callable[[Value, Value], Value]  # (the normed residual, the tokens) -> what it adds


def attach_block_drafter(config: Config, tensors: Tensors, model: Model, max_drafts: int | None) -> Model:
    """Adds a block drafter. In DeepSeek's each row predicts the next token, and in the others a mask its own."""
    target, kind = Target(model, config, tensors), config.settings["model_type"]
    hidden, count = config.count("hidden_size"), config.count("num_hidden_layers")
    first_row = 0 if config.flag("sample_from_anchor", kind == "dspark") else 1  # that predicts a draft token
    drafts = config.count("block_size", low=1 + first_row, high=MAX_DRAFTS + first_row) - first_row
    drafts = max_drafts or drafts
    mask_token = config.count("mask_token_id", low=0, high=target.vocab - 1)
    taps = target.outputs_of(config.counts("target_layer_ids", _spread(count, target.layers), low=-1))
    project = layers.linear(tensors, "mtp.fc", len(taps) * target.width, hidden)
    context_norm = layers.rms_norm(config, tensors, "mtp.hidden_norm", hidden)
    states: list[CacheSpec] = []
    attentions = [_attention(config, tensors, index, states) for index in range(count)]
    row_before = _row_before(hidden, mask_token, states) if kind == "dflash2" else None
    blocks = [
        _block(config, tensors, f"mtp.layers.{i}", attention, row_before) for i, attention in enumerate(attentions)
    ]
    norm = layers.rms_norm(config, tensors, "mtp.norm", hidden)
    embed, lm_head = target.embedding(hidden), target.head(hidden)
    correction: Correction | None = None
    if kind == "dflash2":
        correction = candidate_selector(config, tensors, states)
    elif config.count("markov_rank", 0, low=0):
        correction = markov_head(config, tensors, states)

    def keep_context(outputs: list[Value], tokens: Value) -> None:
        context = context_norm(project(ops.concat(*outputs)))
        for attention in attentions:
            attention(context)  # for its keys and values: tracing drops the rest

    def draft_block(tokens: Value) -> Value:
        """Its keys and values lie where the model's next steps will put their own."""
        x = embed(tokens)
        for block in blocks:
            x = block(x, tokens)
        if correction:
            return correction.keep(y := norm(x), lm_head(y))
        return lm_head(norm(ops.select_outputs(x)))

    def runs(tokens: list[int]) -> list[DraftRun]:
        block = tokens[:1] + [mask_token] * (first_row + drafts - 1)
        if not correction:
            return [DraftRun("block", block, offset=0, bidirectional=True, outputs=drafts)]
        step = DraftRun("correct", tokens[-1:], offset=first_row + len(tokens) - 1)
        return [step] if len(tokens) > 1 else [DraftRun("block", block, offset=0, bidirectional=True), step]

    passes = {"block": draft_block, **({"correct": correction.logits} if correction else {})}
    module = DraftModule(kind, runs, correction.confidence if correction else None)
    return target.with_drafter(taps, keep_context, states, passes, module, drafts)


def _spread(count: int, model_layers: int) -> list[int]:
    """The layers that a drafter of `count` layers reads if its config names none."""
    if count == 1:
        return [model_layers // 2]
    return [round(1 + index * (model_layers - 4) / (count - 1)) for index in range(count)]


def _attention(config: Config, tensors: Tensors, index: int, states: list[CacheSpec]) -> layers.Layer:
    """A layer's attention. One with a sliding window is causal within the block, unless the config says otherwise."""
    if gemma.MARK in config:
        hidden = config.count("hidden_size")
        return gemma.attention(config, tensors, f"mtp.layers.{index}", states, ops.Mask.BIDIRECTIONAL, 0, hidden)
    cache = layers.kv_cache(config, layers.window(config, index, sliding=False))
    rope = rotary.rotation(config, tensors, cache.dim)
    states.append(cache)
    is_causal = config.flag("is_causal", config.flag("causal", cache.window is not None))
    mask = ops.Mask.CAUSAL if is_causal else ops.Mask.BIDIRECTIONAL
    name = f"mtp.layers.{index}.self_attn"
    return layers.attention(config.with_changes(is_causal=True), tensors, name, cache, rope, qk_norm=True, mask=mask)


def _block(
    config: Config, tensors: Tensors, name: str, attention: layers.Layer, row_before: Sublayer | None
) -> Sublayer:
    """A transformer block. With `row_before`, each of its sublayers lies between two convolutions."""
    if gemma.MARK in config:
        norm, finish = gemma.block(config, tensors, name)
        return lambda x, tokens: finish(x, attention(norm(x)))
    hidden, mlp = config.count("hidden_size"), layers.swiglu(config, tensors, f"{name}.mlp")
    if row_before is None:
        plain = layers.block(config, tensors, name, attention, mlp)
        return lambda x, tokens: plain(x)
    attention_norm = layers.rms_norm(config, tensors, f"{name}.input_layernorm", hidden)
    mlp_norm = layers.rms_norm(config, tensors, f"{name}.post_attention_layernorm", hidden)
    convolved_attention = _convolved(config, tensors, f"{name}.attention_conv", attention, row_before)
    convolved_mlp = _convolved(config, tensors, f"{name}.mlp_conv", mlp, row_before)

    def forward(x: Value, tokens: Value) -> Value:
        x = ops.add(x, convolved_attention(attention_norm(x), tokens))
        return ops.add(x, convolved_mlp(mlp_norm(x), tokens))

    return forward


def _row_before(width: int, mask_token: int, states: list[CacheSpec]) -> Sublayer:
    """Gives each row of a block the row before it, and the first, which is the one that is no mask, zeros."""
    state = ConvState(width, 1)  # one serves every convolution, as what it keeps between chunks is never used
    states.append(state)

    def within_block(before: Formula, token: Formula) -> Formula:
        return where(token - mask_token, 0, before)

    return lambda x, tokens: ops.rowwise(within_block, ops.delay(x, state), tokens)


def _convolved(config: Config, tensors: Tensors, name: str, sublayer: layers.Layer, row_before: Sublayer) -> Sublayer:
    """A sublayer between two causal convolutions. A tap is its channel's base plus its group's share of the input."""
    hidden, taps = config.count("hidden_size"), config.count("conv_kernel_size", high=MAX_TAPS)
    groups, rest = divmod(hidden, config.count("conv_group_size"))
    if rest:
        raise TenonError("The drafter's conv_group_size must divide its hidden_size. Check its config.")
    bases = [Weight.of(name, row) for row in tensors.exact(f"{name}.base_kernel", 2, taps, hidden).values()]
    project = layers.linear(tensors, f"{name}.kernel_projection", hidden, 2 * taps * groups)

    def convolve(x: Value, tokens: Value, offsets: Value, first: int) -> Value:
        terms: list[Value] = []
        for tap in range(first, first + taps):
            x = row_before(x, tokens) if terms else x
            own = ops.columns(offsets, tap * groups, (tap + 1) * groups)
            terms.append(ops.rowwise(lambda x, offset, base: (base + offset) * x, x, own, bases[tap]))
        return ops.rowwise(lambda term, *others: sum(others, term), *terms)

    def forward(x: Value, tokens: Value) -> Value:
        offsets = project(x)
        return convolve(sublayer(convolve(x, tokens, offsets, 0)), tokens, offsets, taps)

    return forward
