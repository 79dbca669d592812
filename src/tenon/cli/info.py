"""`tenon info`: this machine, and what a model becomes on it."""

import dataclasses
import platform
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from tenon.cli import split, terminal
from tenon.cli.options import MODEL_HELP, AsJson, ModelFlags
from tenon.errors import TenonError
from tenon.report import size_text

if TYPE_CHECKING:
    from tenon.core.layout import State
    from tenon.llm import LLM


def info(
    flags: ModelFlags,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)] = None,
    as_json: AsJson = False,
) -> None:
    """Show the hardware. With a MODEL, load it and show its kernels and memory plan too."""
    if model is None and flags != ModelFlags():
        raise TenonError("These flags say how to load a model. Name a MODEL, or leave them out.")
    sections = {"machine": _machine()}
    if model is not None and flags.tp != 1:
        sections["ranks"] = split.describe_ranks(model, flags)
    elif model is not None:
        with flags.open(model) as llm:
            sections |= {"model": _model(llm), "kernels": llm._engine.backend.describe(), "memory": _memory(llm)}
    if as_json:
        terminal.show_json(sections)
        return
    for title, rows in sections.items():
        terminal.show_table(title.capitalize(), rows.items())


def _machine() -> dict[str, str]:
    from importlib.metadata import version

    from tenon import cache, machine
    from tenon.backends.cpu import target
    from tenon.backends.cuda import libraries

    return {
        "tenon": f"{version('tenon-llm')}, on Python {platform.python_version()}",
        "system": f"{platform.system()} {platform.machine()}",
        "cores": str(machine.cores()),
        **target.describe(),
        **libraries.describe(),
        "free memory": size_text(machine.free_memory()),
        "cache": str(cache.root()),
    }


def _model(llm: "LLM") -> dict[str, str]:
    from tenon.core.sampling import Sampling
    from tenon.models.senses import NOUNS

    loaded = llm._loaded
    model, tokenizer = loaded.model, loaded.tokenizer
    plain = dataclasses.asdict(Sampling())
    changed = [f"{name} {value:g}" for name, value in vars(loaded.sampling).items() if value != plain[name]]
    return {
        "name": loaded.name,
        "architecture": loaded.architecture,
        "layers' state": ", ".join(f"{count} {kind}" for kind, count in Counter(map(_kind, model.states)).items()),
        "parameters": f"{sum(weight.rows * weight.columns for weight in set(model.weights)):,}",
        "vocabulary": f"{model.vocab:,} tokens" + ("" if tokenizer else ", and no tokenizer"),
        "chat template": "yes" if tokenizer and tokenizer.chat_template else "none",
        "reads": ", ".join(["text", *(NOUNS[kind] for kind in loaded.senses.readers)]),
        "sampling": ", ".join(changed) or "temperature 1",
        "end tokens": ", ".join(map(str, sorted(loaded.end_ids))) or "none",
    }


def _kind(state: "State") -> str:
    from tenon.core.layout import Paged, Tail

    if not isinstance(state, Paged):
        return "tail" if isinstance(state, Tail) else "recurrent"
    return f"window of {state.window}" if state.window else "compressed" if state.stride > 1 else "full attention"


def _memory(llm: "LLM") -> dict[str, str]:
    from tenon.core.layout import PAGE_TOKENS

    model, pages, page_bytes = llm._loaded.model, llm._engine.scheduler.pool.size, llm._engine.backend.page_bytes
    layout = llm._engine.backend.layout
    fixed_pages = layout.fixed_pages(llm.context)
    sizes: Counter[str] = Counter()
    for weight in set(model.weights):
        sizes[weight.format] += weight.nbytes
    formats = ", ".join(f"{format} {size_text(size)}" for format, size in sizes.most_common())
    return {
        "weights": f"{size_text(sizes.total())} ({formats})",
        "state": f"up to {size_text(pages * page_bytes)}"
        + (", snapshots included" if layout.forgets else f", for {pages * PAGE_TOKENS:,} tokens"),
        "state a token": size_text(layout.keeps_history * page_bytes / PAGE_TOKENS),
        "more state a sequence": f"up to {size_text(fixed_pages * page_bytes)}" if fixed_pages else "none",
        "context": f"{llm.context:,} tokens"
        + (f", of the model's {model.context:,}" if llm.context < model.context else ""),
    }
