"""Sizes the state pool and the context, from what the user asked for and what the machine has."""

from tenon.core.state import PAGE_TOKENS, pages_for
from tenon.core.step import Backend
from tenon.errors import TenonError
from tenon.report import notice, size_text


def plan_memory(backend: Backend, model_context: int, context: int | None, cache_bytes: int | None) -> tuple[int, int]:
    """(pages, context). One request of the full context always fits the pages."""
    spare, page_bytes = backend.spare_bytes(), backend.page_bytes
    if cache_bytes is not None and cache_bytes > spare:
        raise TenonError(
            f"cache_bytes is {size_text(cache_bytes)}, but only {size_text(spare)} of memory can be spared. Lower it."
        )
    room = spare if cache_bytes is None else cache_bytes
    limit, remedy = ("free memory", "Free some memory") if cache_bytes is None else ("cache_bytes", "Raise cache_bytes")
    tables, slot = 1 + len(backend.layout.windows), backend.layout.slot_pages
    needed = (pages_for(context or 1) * tables + slot) * page_bytes
    if needed > room:
        raise TenonError(
            f"The state for {context or PAGE_TOKENS} tokens takes {size_text(needed)}, but {limit} allows "
            f"{size_text(room)}. {remedy}{', or lower the context' if context else ''}."
        )
    pages = room // page_bytes
    if cache_bytes is None and backend.usual_tokens:
        pages = min(pages, pages_for(max(context or model_context, backend.usual_tokens)) * tables + 8 * slot)
    if context is None:
        context = min(model_context, (pages - slot) // tables * PAGE_TOKENS)
        if context < model_context:
            notice(f"The context is {context} tokens, not the model's {model_context}: {limit} allows no more.")
    return pages, context
