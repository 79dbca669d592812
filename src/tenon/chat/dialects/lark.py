"""Writes a grammar in llguidance's dialect of Lark. Each method returns an expression to build further rules from.

llguidance first cuts text into lexemes, greedily and without going back. Free text would swallow the start of the
tag that ends it, so `text` makes the two one lexeme.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from tenon.chat.dialects.tools import Schema, Tool, keywords, properties
from tenon.errors import TenonError
from tenon.formats.tokenizer import Tokenizer

ANYTHING = "/(?s:.*)/"
# The opposite of this is plainly empty. That of ANYTHING is not, and llguidance would search a long string's lengths.
_ANY_BYTES = r"(~/[^\s\S]/)"
OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})

# With free white space a small model can write blank lines for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lark:
    def __init__(self, tokenizer: Tokenizer, sort_keys: bool = False) -> None:
        self.sort_keys = sort_keys  # a grammar fixes the order of keys, and some models learnt to sort theirs
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines]) + "\n"

    def rule(self, body: str, prefix: str = "rule") -> str:
        """A name in capitals makes it a lexeme."""
        if body not in self._names:
            self._names[body] = self.define(self.new_name(prefix), body)
        return self._names[body]

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}_{self._count}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def syntax(self, text: str) -> str:
        """The dialect's own fixed text, in which control tokens are recognised."""
        return " ".join(self._pieces(text))

    def text(self, until: str = "", without: Iterable[str] = (), shape: str = ANYTHING) -> str:
        """Text that matches `shape` and holds neither `until` nor any of `without`, and then `until`."""
        banned = " | ".join(literal(tag) for tag in dict.fromkeys((until, *without)) if tag)
        body = f"({shape} & ~({_ANY_BYTES} ({banned}) {_ANY_BYTES}))" if banned else shape
        pieces = self._pieces(until)
        if pieces and pieces[0].startswith('"'):
            body += " " + pieces.pop(0)
        return " ".join([self.rule(body, "TEXT"), *pieces])

    def nested(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def arguments(self, tool: Tool) -> str:
        """A tool's arguments as a JSON object."""
        schema = tool.parameters
        if is_closed(schema):
            schema = schema | {"additionalProperties": False}
        return self._json({"type": "object"} | schema, tool)

    def value(self, schema: Schema, tool: Tool) -> str:
        """A part of a tool's arguments as JSON."""
        moved = _move_references(schema)
        if moved != schema:
            moved["$defs"] = {"parameters": _move_references(tool.parameters)}
        return self._json(moved, tool)

    def _json(self, schema: Schema, tool: Tool) -> str:
        options = _JSON_STYLE | {"lenient": not tool.strict}  # lenient: skip the keywords that cannot be enforced
        try:
            text = json.dumps(schema | {"x-guidance": options}, allow_nan=False, sort_keys=self.sort_keys)
        except (ValueError, TypeError) as error:
            raise TenonError(f"The parameters of the tool {tool.name!r} are not JSON: {error}. Fix them.") from error
        return self.rule(f"%json {text}")

    def _pieces(self, text: str) -> list[str]:
        pieces, done = [], 0
        for start, marker in self._tokenizer.find_controls(text):
            if start >= done:
                pieces += [literal(text[done:start]), f"<[{self._tokenizer.controls[marker].id}]>"]
                done = start + len(marker)
        return [piece for piece in (*pieces, literal(text[done:])) if piece != '""']


def literal(text: str) -> str:
    """Exactly `text`, whatever it holds."""
    return json.dumps(text)


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(options) + ")"


def plain_name(tool: Tool) -> str:
    """For dialects that write a tool's name with no quoting."""
    if not re.fullmatch(r'[^\s<>\[\]{}"]+', tool.name):
        raise TenonError(
            f"This model cannot write the tool name {tool.name!r:.80}. Leave out spaces, brackets and quotes."
        )
    return tool.name


def is_closed(schema: Schema) -> bool:
    """Whether only the declared keys should be written. JSON Schema allows others by default, but no tool wants any."""
    required = schema.get("required", [])
    return (
        "properties" in schema
        and keywords(schema) <= OBJECT_KEYWORDS
        and schema.get("additionalProperties", False) is False
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties(schema) for key in required)
    )


def _move_references(value: Any) -> Any:
    """References start from the tool's parameters, which `Lark.value` puts under `$defs`."""
    if isinstance(value, list):
        return [_move_references(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _move_references(item) for key, item in value.items()}
    if isinstance(value.get("$ref"), str) and value["$ref"].startswith("#"):
        moved["$ref"] = "#/$defs/parameters" + value["$ref"][1:]
    if isinstance(value.get("$id"), str):
        del moved["$id"]
    return moved
