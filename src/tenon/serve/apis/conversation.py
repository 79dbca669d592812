"""Builds the messages and tools that chat templates take, out of any API's blocks and items."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from tenon.serve.apis.attachments import KINDS, Item, attachment_of, content_from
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
            | {
                key: content_from(filter(None, turn[key]), "\n" if turn["role"] == "tool" else "\n\n")
                for key in ("content", "reasoning_content")
                if key in turn
            }
            for turn in self._turns
        ]

    def say(self, role: str, item: Item) -> None:
        self._turn(role)["content"].append(item)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id: str, items: list[Item]) -> None:
        self._turns.append({"role": "tool", "tool_call_id": id, "content": items})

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


def item_of(part: Fields, role: str) -> Item:
    kind = part.data.get("type")
    if not isinstance(kind, str) or kind not in KINDS:
        return text_of(part)
    if role != "user":
        part.refuse("type", f"is {kind!r}, which only a user's message or a tool's result can hold. Move that part.")
    return attachment_of(part, kind)


def refuse_part(part: Fields, kind: str) -> NoReturn:
    raise ApiError(
        f"{part.path} is of type {kind!r:.40}, which is not supported here. Remove that part, or send its text.",
        param=part.path,
    )


def result_of(holder: Fields, name: str) -> list[Item]:
    """A tool's result. What cannot be read is named, not refused: an agent could never get it out of its history."""
    items: list[Item] = []
    for part in parts_of(holder, name):
        kind, text = part.data.get("type"), part.data.get("text")
        if kind == "tool_reference":  # what a search among tools finds; the request then declares that tool
            text = f"The tool {part.data.get('tool_name')} is available."
        item: Item = text if isinstance(text, str) else f"[{kind!s:.40} omitted: it cannot be read]"
        if isinstance(kind, str) and kind in KINDS:
            with suppress(ApiError):
                item = attachment_of(part, kind)
        items.append(item)
    return items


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
