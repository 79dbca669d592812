"""Gemma 4. Arguments look like JSON with bare keys, and a string is any text between two quote tokens.

<|channel>thought
REASONING<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>
"""

import json
import re
from typing import ClassVar

from tenon.chat.dialects.json_calls import Invocation, find_tool, read_arguments
from tenon.chat.dialects.lark import OBJECT_KEYWORDS, Lark, either, literal, plain_name
from tenon.chat.dialects.schema_rules import bounds, free_members, is_plain_string, key_rule, members, string_shape
from tenon.chat.dialects.stream import JSON_QUOTES, Quotes
from tenon.chat.dialects.tagged import TaggedDialect
from tenon.chat.dialects.tools import Schema, Tool, Tools, keywords
from tenon.chat.history import preambles_as_reasoning
from tenon.chat.messages import Message

QUOTE = '<|"|>'
_NAME = re.compile(r"\s*(?:call)?:([^{]*)")
_BARE_KEY = r'[^\s:,{}\[\]"<][^:,{}\[\]"<]*+'
_LEXEME = re.compile(
    rf'{re.escape(QUOTE)}(?P<text>.*?)(?:{re.escape(QUOTE)}|(?P<open>\Z))|"(?:[^"\\]++|\\.?)*+"?'
    rf"|(?P<word>{_BARE_KEY})(?P<colon>:?)",
    re.DOTALL,
)


class Gemma(TaggedDialect):
    name = "gemma"
    sorts_keys = True
    think_open, think_close = ("<|channel>thought", "<|channel>"), "<channel|>"
    think_padding = ("\n", "\n", "")
    call_open, call_close = "<|tool_call>", "<tool_call|>"
    beginnings = ("call:", ":")
    quotes: ClassVar[Quotes] = {QUOTE: (QUOTE,), **JSON_QUOTES}

    def adapt(self, messages: list[Message], tools: list[Message] | None) -> list[Message]:
        preambles_as_reasoning(messages)  # the template would put the text after the results, and end the turn there
        return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]

    def read(self, body: str, tools: Tools) -> list[Invocation]:
        if not (name := _NAME.match(body)):
            raise ValueError("no name")
        return read_arguments(_LEXEME.sub(_as_json, body[name.end() :]), find_tool(name[1], tools))

    def calls_rule(self, lark: Lark, tools: list[Tool], parallel: bool) -> str:
        options = [f"{literal(plain_name(tool))} {_Values(lark, tool).arguments()}" for tool in tools]
        call = lark.rule(f'"call:" {either(options)} {lark.syntax(self.call_close)}')
        return f"{call} ({lark.syntax(self.call_open)} {call})*" if parallel else call


def _as_json(match: re.Match[str]) -> str:
    if match["open"] is not None:
        raise ValueError("a string has no end")
    if match["text"] is not None:
        return json.dumps(match["text"])
    return json.dumps(match["word"].strip()) + ":" if match["colon"] else match[0]


class _Values:
    """Rules for one tool's values. What this syntax cannot be held to is written as JSON, which `read` also takes."""

    def __init__(self, lark: Lark, tool: Tool) -> None:
        self._lark, self._tool = lark, tool
        self._rules: dict[str, str] = {}  # by schema, which may refer to itself

    def arguments(self) -> str:
        return self._rule({"type": "object"} | self._tool.resolve(self._tool.parameters))

    def _rule(self, schema: object) -> str:
        key = repr(schema)
        if key not in self._rules:
            self._rules[key] = name = self._lark.new_name()
            self._lark.define(name, either(map(self._one, self._tool.alternatives(schema))))
        return self._rules[key]

    def _one(self, schema: Schema) -> str:
        lark, kind, used = self._lark, schema.get("type"), keywords(schema)
        if not used:
            return self._rule({"type": ["string", "number", "boolean", "null", "array", "object"]})
        if is_plain_string(schema):
            return f"{lark.syntax(QUOTE)} {lark.text(QUOTE, shape=string_shape(schema))}"
        if kind == "array" and used <= {"type", "items", "minItems", "maxItems"}:
            return self._array(schema)
        if kind == "object" and used <= OBJECT_KEYWORDS:
            return self._object(schema)
        return lark.value(schema, self._tool)

    def _array(self, schema: Schema) -> str:
        bounds(schema, "minItems", "maxItems")
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._rule(schema.get("items", {}))
        more = bounds({"least": max(least - 1, 0), "most": most and most - 1}, "least", "most")
        rest = "" if most == 1 else f'("," {item}){more}'
        return f'"[" ({item} {rest}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        lark = self._lark
        if (values := free_members(schema)) is not None:
            member = f"{key_rule(lark, '', ':')} {self._rule(values)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last key back: `first` is the keys from here on if none came before, `later` if one did.
        first = later = '""'
        for key, value, required in reversed(members(schema, lark.sort_keys)):
            member = f"{self._key(key)} {self._rule(value)}"
            first = lark.rule(f"{member} {later}" + ("" if required else f" | {first}"))
            later = lark.rule(f'("," {member}){"" if required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _key(self, key: str) -> str:
        bare = re.fullmatch(_BARE_KEY, key) and key == key.strip()
        return literal((key if bare else json.dumps(key)) + ":")
