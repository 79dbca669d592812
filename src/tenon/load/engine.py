"""`build_engine`: puts the weights on a device, divides the rest of its memory, and attaches the loop's extensions."""

import contextlib
import dataclasses

from tenon.backends import open_backend
from tenon.backends.budget import MIN_TOKENS, Budget
from tenon.config import EngineConfig
from tenon.core.backend import Backend
from tenon.core.engine import Engine, Extension
from tenon.core.ir.graph import Model
from tenon.core.kv_cache.sizing import plan_memory
from tenon.core.kv_cache.spec import RecurrentState
from tenon.core.multimodal.encoder import EncoderRunner
from tenon.core.pooling import WholeTexts
from tenon.core.speculative.draft_length import DraftLengthPolicy
from tenon.core.speculative.drafters import ModelDrafter, ModuleDrafter, NgramDrafter
from tenon.core.speculative.queued import QueuingSpeculator
from tenon.core.speculative.speculator import Drafter, Speculator
from tenon.errors import TenonError
from tenon.load.encoders import EncoderLoader, device_bytes
from tenon.load.model import Models, ngram_drafts, runs_on_cpu
from tenon.load.persistence import open_persistence
from tenon.load.reading import LoadedModel
from tenon.paging import growth

RECURRENT_DRAFTS = 7


def build_engine(config: EngineConfig, models: Models) -> tuple[Engine, int]:
    """The engine, and the context that its KV cache allows. On a rank other than 0, this follows rank 0 and exits."""
    model = models.target.model
    if whole_texts := bool(models.pooler and models.pooler.needs_whole_texts):  # then no text can share a prefix
        config = dataclasses.replace(config, prefix_cache=False)
    max_drafts = 0 if models.pooler else model.max_drafts or _default_drafts(config, models.target)
    if config.draft_tokens and not max_drafts:
        raise TenonError("draft_tokens is set, but there is no drafter. Choose one with draft, or leave it out.")
    encoder_bytes = sum(device_bytes(processor.encoder) for processor in models.target.modalities.processors.values())
    budget = Budget(config.gpu_memory, config.context, config.cache_bytes, later_bytes=encoder_bytes)
    with contextlib.ExitStack() as if_it_fails:
        backend = _open_target(config, models, budget, max_drafts)
        if_it_fails.callback(backend.close)
        reserved_bytes = encoder_bytes if backend.device_type == "cuda" else 0
        drafter: Drafter | None = None
        if models.draft:  # whole, on rank 0
            draft_config = dataclasses.replace(config, device=backend.device_type)
            draft_budget = dataclasses.replace(budget, large_steps=False)
            draft_backend = open_on_device(draft_config, models.draft.model, draft_budget)
            if_it_fails.callback(draft_backend.close)
            pages, context, drafter = _share_memory(config, model, backend, models.draft, draft_backend, reserved_bytes)
        else:
            pages, context = plan_memory(
                backend, model.context, config.context, config.cache_bytes, reserved_bytes=reserved_bytes
            )
            if model.draft_module:
                drafter = ModuleDrafter(model, model.draft_module, backend)
            elif model.max_drafts or backend.layout.max_drafts:
                drafter = NgramDrafter(max_drafts, remembers=config.prefix_cache)
        extensions = _make_pool(config, models, backend, pages, context)
        models.target.require_unchanged()
        if_it_fails.pop_all()

    if whole_texts:
        extensions.append(WholeTexts())
    if models.target.modalities.processors:
        extensions.append(EncoderRunner())
    if isinstance(drafter, ModuleDrafter) and backend.draft_queue:
        policy = DraftLengthPolicy(backend.overlaps)
        extensions.append(QueuingSpeculator(drafter, policy, model.vocab, context, backend.draft_queue))
    elif drafter:
        extensions.append(Speculator(drafter, DraftLengthPolicy(backend.overlaps), model.vocab, context))
    if models.hooks.extension:  # after those, since it needs a batch's final tokens
        extensions.append(models.hooks.extension)
    if models.adapters.extension:  # which adapts the pass that the hooks have chosen
        extensions.append(models.adapters.extension)
    return Engine(backend, pages, config.prefix_cache, extensions), context


def open_on_device(config: EngineConfig, model: Model, budget: Budget | None = None) -> Backend:
    """A back end with the model's weights, and no KV cache yet."""
    return open_backend(
        config.device, model, config.threads, config.kv_dtype, config.deterministic, budget, config.fp8_activations
    )


def encoder_loader(config: EngineConfig, loaded: LoadedModel, device: str) -> EncoderLoader:
    """Loads each of a model's encoders when a request first needs it, on the device that the model has got."""
    encoder_config = dataclasses.replace(config, device=device, kv_dtype=None)
    return EncoderLoader(loaded.modalities, loaded.model, lambda encoder: open_on_device(encoder_config, encoder))


def _make_pool(config: EngineConfig, models: Models, backend: Backend, pages: int, context: int) -> list[Extension]:
    """Makes the KV cache, and returns the extensions that manage it. A size that the user gave is taken at once."""
    extensions: list[Extension] = []
    if config.cache_bytes is None and pages > growth.first_pages(backend):
        backend.reserve(pages, context)
        extensions.append(growth.PoolGrowth(backend, pages))
    else:
        backend.allocate(pages, context)
    if config.prefix_cache_dir is not None:
        extensions.append(open_persistence(config, models, backend))
    return extensions


def _default_drafts(config: EngineConfig, target: LoadedModel) -> int:
    """How many tokens suffix decoding drafts unasked. Only on the CPU, where drafts change no bit of a reply.

    Random weights would never draft right, and recurrent state needs memory for each token that it can roll back.
    """
    if config.draft != "auto" or target.checkpoint is None or not runs_on_cpu(config):
        return 0
    is_recurrent = any(isinstance(state, RecurrentState) for state in target.model.states)
    return config.draft_tokens or (RECURRENT_DRAFTS if is_recurrent else ngram_drafts(config, target))


def _open_target(config: EngineConfig, models: Models, budget: Budget, max_drafts: int) -> Backend:
    model = dataclasses.replace(models.adapters.model, max_drafts=max_drafts)
    if models.draft:  # the target's weights must leave room for it
        draft = models.draft.model
        draft = dataclasses.replace(draft, context=min(config.context or MIN_TOKENS, draft.context))
        budget = dataclasses.replace(budget, later_bytes=budget.later_bytes + device_bytes(draft))
    if config.tp == 1:
        return open_on_device(config, model, budget)
    from tenon.parallel.ranks import open_split

    return open_split(model, config, budget, models.target.require_unchanged)


def _share_memory(
    config: EngineConfig,
    model: Model,
    backend: Backend,
    draft: LoadedModel,
    draft_backend: Backend,
    reserved_bytes: int,
) -> tuple[int, int, Drafter]:
    """Divides the memory between two KV caches, by what one long sequence takes of each, and allocates the draft's.

    Returns the target's pages, the context, and the drafter.
    """
    longest = config.context or model.context
    target_bytes = _sequence_bytes(backend, longest)
    draft_bytes = _sequence_bytes(draft_backend, min(longest, draft.model.context))
    share = target_bytes / (target_bytes + draft_bytes)
    pages, context = plan_memory(
        backend, model.context, config.context, config.cache_bytes, share=share, reserved_bytes=reserved_bytes
    )
    draft_context = min(context, draft.model.context)
    draft_pages = int(pages * backend.page_bytes * (1 - share) / share) // draft_backend.page_bytes
    draft_pages = max(draft_pages, draft_backend.layout.sequence_pages(draft_context))
    draft_backend.allocate(draft_pages, draft_context)
    drafter = ModelDrafter(draft.name, draft.model, draft_backend, draft_pages, draft_context, config.prefix_cache)
    return pages, context, drafter


def _sequence_bytes(backend: Backend, tokens: int) -> int:
    return backend.layout.sequence_pages(tokens) * backend.page_bytes
