"""The arguments and flags that several commands share, each declared once."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tenon.cli.text_file import read_text
from tenon.errors import TenonError

if TYPE_CHECKING:
    from tenon.llm import LLM

MODEL_HELP = "A hub id, hub/id:Q4_K_M for one GGUF of a repository, a folder, or a .gguf file."
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i)?)?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """2GB is 2 * 1000**3 bytes, and 2GiB is 2 * 1024**3."""
    match = SIZE.fullmatch(text.strip())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size. Write it like 2GB, 500MB or 1.5GiB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def _flag(help: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="Model", **settings)


@dataclass(frozen=True)
class ModelFlags:
    """The arguments of `LLM`."""

    device: Annotated[str, _flag("auto, cpu or reference.", "NAME")] = "auto"
    quant: Annotated[str | None, _flag("Quantise on load: q8_0, q4_k, q4_0, ...", "FORMAT")] = None
    context: Annotated[int | None, _flag("The most tokens in a prompt and its reply together.", "N")] = None
    threads: Annotated[int | None, _flag("CPU threads. By default, one for each physical core.", "N")] = None
    cache_bytes: Annotated[int | None, _flag("Memory for keys and values: 2GB, say.", "SIZE", parser=parse_size)] = None
    prefix_cache: Annotated[bool, _flag("Reuse the work on a prompt's start.")] = True
    chat_template: Annotated[str | None, _flag("A Jinja chat template: its file, or its text.", "FILE|TEXT")] = None
    draft: Annotated[str, _flag("The drafter for speculative decoding: auto or none.", "NAME")] = "auto"
    tp: Annotated[int, _flag("Devices to split the model over. Only 1 is supported.", "N")] = 1

    def open(self, model: str) -> "LLM":
        from tenon.llm import LLM

        arguments = dataclasses.asdict(self)
        if self.draft.lower() == "none":
            arguments["draft"] = None
        if self.chat_template is not None:
            arguments["chat_template"] = _template_text(self.chat_template)
        return LLM(model, **arguments)


def _template_text(given: str) -> str:
    is_jinja = "{{" in given or "{%" in given
    if is_jinja and not os.path.exists(given):
        return given
    if not given:
        raise TenonError("--chat-template is empty. Give it a file, or the text of a Jinja template.")
    return read_text(Path(given))


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of flags as one parameter.

    Typer reads a command's flags from its signature, so it is shown one in which the fields are spread out.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)}
    spread = [parameter for name, parameter in parameters.items() if name not in groups]
    for group in groups.values():
        spread += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def gathered(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field: flags.pop(field) for field in inspect.signature(group).parameters})
        command(**flags)

    by_name = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in spread]
    gathered.__signature__ = inspect.Signature(by_name)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return gathered
