"""`load_model`: from an `EngineConfig` to a model with its drafter, hooks and chat template. No weight is read yet."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tenon import models
from tenon.backends.cuda.runtime import libraries
from tenon.chat.template import ChatTemplate
from tenon.config import DRAFT_CHOICES, EngineConfig, PathName
from tenon.core.kv_cache.spec import Paged
from tenon.errors import TenonError
from tenon.formats.files.adapter_files import AdapterNotModel
from tenon.load.adapters import AdapterSet, on_its_base
from tenon.load.hooks import HookSet
from tenon.load.plugins import Plugins, load_plugins
from tenon.load.pooling import Pooler, build_pooled, modules_of
from tenon.load.reading import PADDING_TOKENS, LoadedModel, ModelSource, build_model, read_source, with_assistant
from tenon.models.common.family import DRAFTER, Family
from tenon.models.drafters.family import DRAFTERS
from tenon.util.checks import require
from tenon.util.log import notice

NGRAM_DRAFTS, LONG_NGRAM_DRAFTS = 15, 31
MODEL_DRAFTS = 7
DRAFTER_FORMAT = "q8_0"  # of DFlash, EAGLE-3 and their like. With 4 bits, fewer drafts are right.


@dataclass(frozen=True)
class Models:
    """All that an engine is built from."""

    target: LoadedModel
    draft: LoadedModel | None  # a smaller model that drafts for the target
    hooks: HookSet
    adapters: AdapterSet
    template: ChatTemplate | None  # None if the target has no tokenizer
    plugins: Plugins
    pooler: Pooler | None = None  # for an embedder or a reranker


def load_model(config: EngineConfig) -> Models:
    """Finds or downloads the files, and checks that they, and the settings, fit each other."""
    plugins = load_plugins(config.plugins)
    config = plugins.added_to(config)
    own_adapter = None
    try:
        source = _read_target(config, plugins.families)
        if modules := modules_of(source):
            target, pooler = build_pooled(config, source, modules, plugins.families)
            no_hooks, no_adapters = HookSet(target.model, None, None), AdapterSet(source, target.model, 0, {}, None)
            return Models(target, None, no_hooks, no_adapters, None, plugins, pooler)
        source, target, draft = _load_with_drafter(source, config, plugins.families)
    except AdapterNotModel as adapter:
        own_adapter = str(config.model)
        with on_its_base(config, adapter.path) as config:
            source = _read_target(config, plugins.families)
            if modules_of(source):
                raise TenonError("An embedder or a reranker takes no adapter. Merge it into its base.") from None
            source, target, draft = _load_with_drafter(source, config, plugins.families)
        target = dataclasses.replace(target, name=own_adapter)
    hooks = HookSet(target.model, config.hooks, config.taps)
    adapters = AdapterSet(source, hooks.model, len(hooks.names), config.adapters or {}, own_adapter)
    if config.context is not None:
        require("context", config.context, 1, target.model.context, whole=True)
    return Models(target, draft, hooks, adapters, _chat_template(config, target, plugins), plugins)


def _chat_template(config: EngineConfig, target: LoadedModel, plugins: Plugins) -> ChatTemplate | None:
    if target.tokenizer is None:
        if config.chat_template is not None:
            raise TenonError(f"{target.name} has no tokenizer, so it cannot chat. Leave chat_template out.")
        if config.special_tokens is not None:
            raise TenonError(f"{target.name} has no tokenizer. Leave special_tokens out.")
        return None
    if config.special_tokens is not None:
        target.tokenizer.allow_special_tokens(config.special_tokens)
    return ChatTemplate(target.tokenizer, config.chat_template, plugins.dialect)


def _read_target(config: EngineConfig, families: Sequence[Family]) -> ModelSource:
    return read_source(
        config.model,
        config.quant,
        families,
        config.transforms,
        config.image_tokens,
        config.context,
        revision=config.revision,
        tokenizer=config.tokenizer,
    )


def _load_with_drafter(
    source: ModelSource, config: EngineConfig, families: Sequence[Family]
) -> tuple[ModelSource, LoadedModel, LoadedModel | None]:
    """The target, and a draft model if there is one. A KV cache that can roll drafts back is laid out differently."""
    if config.draft_quant and config.draft in (None, "auto", "own", "mtp", "ngram"):
        raise TenonError("draft_quant is set, but draft names no model. Name one, or leave draft_quant out.")
    source, target = _with_own_drafter(source, config, families)
    if config.draft == "ngram":
        return source, _with_max_drafts(target, config.draft_tokens or ngram_drafts(config, target)), None
    if config.draft is None or config.draft in ("auto", "own", "mtp"):
        if config.draft == "mtp" and not target.model.draft_module:
            raise TenonError(f"{source.name} has no drafter of its own. Choose draft='ngram', or a smaller model.")
        return source, target, None
    quant = None if config.draft_quant == "none" else config.draft_quant or config.quant
    other = _read_drafter(config.draft, quant, families)
    if other.family is DRAFTERS and not (config.draft_quant or config.quant):
        other.tensors.quant = DRAFTER_FORMAT
    if other.config.settings["model_type"] in models.ASSISTANTS:
        model = with_assistant(source, target.model, other, config.draft_tokens)
        return source, dataclasses.replace(target, model=model), None
    draft = build_model(other)
    _require_same_tokens(target, draft)
    max_drafts = config.draft_tokens or MODEL_DRAFTS
    return source, _with_max_drafts(target, max_drafts), _with_max_drafts(draft, max_drafts)


def runs_on_cpu(config: EngineConfig) -> bool:
    return config.device == "cpu" or (config.device == "auto" and not libraries.driver())


def ngram_drafts(config: EngineConfig, target: LoadedModel) -> int:
    """The most tokens that suffix decoding drafts.

    Long copies gain by long drafts. But a state slot grows with them, and a GPU reads packed weights for 16 rows.
    """
    is_paged = all(isinstance(state, Paged) for state in target.model.states)
    return LONG_NGRAM_DRAFTS if is_paged and runs_on_cpu(config) else NGRAM_DRAFTS


def _with_max_drafts(loaded: LoadedModel, max_drafts: int) -> LoadedModel:
    return dataclasses.replace(loaded, model=dataclasses.replace(loaded.model, max_drafts=max_drafts))


def _with_own_drafter(
    source: ModelSource, config: EngineConfig, families: Sequence[Family]
) -> tuple[ModelSource, LoadedModel]:
    """Builds the target with its checkpoint's MTP module, if that is wanted and sound."""
    # Random weights would never draft right, so a shape gets its drafter only on request.
    is_wanted = config.draft == "mtp" or (config.draft in ("auto", "own") and source.checkpoint is not None)
    has_module = source.tensors.has_any(DRAFTER)
    try:
        return source, build_model(source, is_wanted, config.draft_tokens)
    except TenonError as error:
        if not (is_wanted and has_module):
            raise
        fault = error
    source = _read_target(config, families)
    loaded = build_model(source)  # raises if the fault is the model's own
    if config.draft == "mtp":
        raise TenonError(f"{fault} To run the model without its drafter, choose draft=None.")
    notice(f"The checkpoint's drafter is left out. {fault}")
    return source, loaded


def _read_drafter(name: PathName, quant: str | None, families: Sequence[Family]) -> ModelSource:
    try:
        source = read_source(name, quant, families)
        if modules_of(source):
            raise TenonError(f"{source.name} is an embedder or a reranker.")
        return source
    except TenonError as error:
        raise TenonError(f"The draft cannot be loaded. {error} It can be {DRAFT_CHOICES}.") from None


def _require_same_tokens(target: LoadedModel, draft: LoadedModel) -> None:
    remedy = "Choose a draft model with the same tokenizer, or draft='ngram'."
    target_vocab, draft_vocab = target.model.vocab, draft.model.vocab
    if abs(target_vocab - draft_vocab) > (PADDING_TOKENS if target.tokenizer and draft.tokenizer else 0):
        raise TenonError(f"{draft.name} has {draft_vocab} tokens, but {target.name} has {target_vocab}. {remedy}")
    if target.tokenizer and draft.tokenizer:
        for token in range(min(target_vocab, draft_vocab)):
            ours, theirs = target.tokenizer.token_bytes(token), draft.tokenizer.token_bytes(token)
            if ours and theirs and ours != theirs:  # a control token has no bytes, and may be another's spare id
                raise TenonError(f"Token {token} is {theirs!r:.40} in {draft.name}, but {ours!r:.40} here. {remedy}")
