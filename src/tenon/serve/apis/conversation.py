"""Builds the messages and tools that chat templates take, out of any API's blocks and items."""

from collections.abc import Iterator
from typing import NoReturn

from tenon.serve.errors import ApiError, Json
from tenon.serve.fields import Fields

TEXT_PARTS = "text", "input_text", "output_text"
VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class Conversation:
    """Neighbours of one role become one message, since many templates demand that roles alternate."""

    def __init__(self) -> None:
        self._turns: list[Json] = []  # with lists of texts, since joining them one by one would take quadratic time

    @property
    def messages(self) -> list[Json]:
        return [
            turn
            | {key: "\n\n".join(filter(None, turn[key])) for key in ("content", "reasoning_content") if key in turn}
            for turn in self._turns
        ]

    def say(self, role: str, text: str) -> None:
        self._turn(role)["content"].append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id: str, text: str) -> None:
        self._turns.append({"role": "tool", "tool_call_id": id, "content": [text]})

    def _turn(self, role: str) -> Json:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def parts_of(holder: Fields, name: str) -> Iterator[Fields]:
    """Content is a list of typed parts, or a string that stands for one part of text."""
    if holder.holds(name, list):
        return holder.each(name)
    text = holder.take(name, str, list)
    return iter([] if text is None else [Fields({"type": "text", "text": text}, holder.path_of(name))])


def content_of(message: Fields, role: str) -> Iterator[Fields]:
    """Only the model's own message may have none, as when it just calls a tool."""
    if "content" not in message and role != "assistant":
        message.refuse("content", "is missing. Put the message's text there.")
    return parts_of(message, "content")


def text_of(part: Fields) -> str:
    kind = part.need("type", str)
    if kind in TEXT_PARTS:
        return part.need("text", str)
    return part.need("refusal", str) if kind == "refusal" else refuse_part(part, kind)


def refuse_part(part: Fields, kind: str) -> NoReturn:
    raise ApiError(
        f"{part.path} is of type {kind!r:.40}, but this server reads only text, not images, audio or files. "
        "Remove that part.",
        param=part.path,
    )


def result_text(holder: Fields, name: str) -> str:
    """A tool's result. What is not text is named, not refused: an agent could never get it out of its history."""
    texts = []
    for part in parts_of(holder, name):
        kind, text = part.data.get("type"), part.data.get("text")
        if kind == "tool_reference":  # what a search among tools finds; the request then declares that tool
            text = f"The tool {part.data.get('tool_name')} is available."
        texts.append(text if isinstance(text, str) else f"[{kind!s:.40} omitted: only text can be read]")
    return "\n".join(texts)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """Templates take both a description and parameters for granted."""
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def forced_call(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def with_verbosity(messages: list[Json], fields: Fields) -> list[Json]:
    """Open models have no such dial, so they are told in words, at the end of the system message."""
    wish = VERBOSITY.get(fields.choice("verbosity", "low", "medium", "high") or "medium")
    if not wish:
        return messages
    if messages and messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{wish}"}, *messages[1:]]
    return [{"role": "system", "content": wish}, *messages]
