"""Dialects that write a tool's name, a separator, and the arguments as JSON: Kimi K2's and DeepSeek's. In Kimi's:

<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{"city": "Oslo"}<|tool_call_end|>

Two more tags go round all of a reply's calls.
"""

import re
from typing import ClassVar

from tenon.chat.dialects.json_calls import Invocation, dump, find_tool, read_arguments
from tenon.chat.dialects.lark import Lark, plain_name
from tenon.chat.dialects.partial import PartialJsonReader, Source, Steps
from tenon.chat.dialects.stream import JSON_ESCAPES
from tenon.chat.dialects.tagged import TaggedDialect
from tenon.chat.dialects.tools import Tool, Tools
from tenon.chat.messages import Message
from tenon.chat.structured.rules import either, literal


class NamedJsonDialect(TaggedDialect):
    think_padding = ("", "", "")
    beginnings = ("",)
    separator: ClassVar[str]
    name_pattern: ClassVar[str] = r"([^\s<]+)"

    def name_rule(self, tool: Tool) -> str:
        return literal(plain_name(tool))

    def body_rule(self, lark: Lark, tool: Tool) -> str:
        return f"{self.name_rule(tool)} {lark.syntax(self.separator)} {lark.arguments(tool)}"

    def read(self, body: str, tools: Tools) -> list[Invocation]:
        if not (head := re.match(self._head, body)):
            raise ValueError("no name")
        return read_arguments(body[head.end() :], find_tool(head[1], tools))

    def read_partial(self, source: Source, tools: Tools) -> Steps[None]:
        head = yield from source.expect(self._head)
        yield from PartialJsonReader(source).arguments(find_tool(head[1], tools))

    def calls_rule(self, lark: Lark, tools: list[Tool], parallel: bool) -> str:
        options = [self.body_rule(lark, tool) for tool in tools]
        call = lark.rule(f"{lark.syntax(self.call_open)} {either(options)} {lark.syntax(self.call_close or '')}")
        # The tags that may follow begin alike. With no other choice, llguidance would force that part in small tokens.
        return rf"({call} /\n/?){'+' if parallel else ''} {lark.syntax(self.wrappers[1])}"

    @property
    def _head(self) -> str:
        return rf"\s*{self.name_pattern}\s*{re.escape(self.separator)}"


class Kimi(NamedJsonDialect):
    name = "kimi"
    call_open, separator, call_close = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    wrappers = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
    other_tags = (*JSON_ESCAPES, separator)
    name_pattern = r"([^\s<]+?)(?::\d+)?"

    def name_rule(self, tool: Tool) -> str:
        return literal(f"functions.{plain_name(tool)}:") + " /[0-9]{1,4}/"

    def adapt(self, messages: list[Message], tools: list[Message] | None) -> list[Message]:
        """Gives calls the only ids that the model knows. Some templates number them within each message."""
        ids: dict[str, str] = {}
        count = 0
        for message in messages:
            count = 0 if "loop.index0|string" in self.source else count
            for call in message.get("tool_calls", []):
                ids[call["id"]] = f"functions.{call['function']['name']}:{count}"
                call["id"], count = ids[call["id"]], count + 1
            if message.get("tool_call_id") in ids:
                message["tool_call_id"] = ids[message["tool_call_id"]]
        return messages


class DeepSeekV3(NamedJsonDialect):
    name = "deepseek-v3"
    call_open, separator, call_close = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
    wrappers = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    other_tags = (*JSON_ESCAPES, separator)
    example_call = (
        f'{wrappers[0]}{call_open}the_function{separator}{{"an_argument": "its value"}}{call_close}{wrappers[1]}'
    )


class DeepSeekR1(DeepSeekV3):
    """That of R1 and of V3 before 3.1: the word "function", the separator, the name, and JSON in a code fence."""

    name = "deepseek-r1"
    fence_open, fence_close = "\n```json\n", "\n```"
    example_call = (
        f"{DeepSeekV3.wrappers[0]}{DeepSeekV3.call_open}function{DeepSeekV3.separator}the_function{fence_open}"
        f'{{"an_argument": "its value"}}{fence_close}{DeepSeekV3.call_close}{DeepSeekV3.wrappers[1]}'
    )

    def body_rule(self, lark: Lark, tool: Tool) -> str:
        head = lark.syntax(f"function{self.separator}")
        return (
            f"{head} {literal(plain_name(tool) + self.fence_open)} {lark.arguments(tool)} {literal(self.fence_close)}"
        )

    def read(self, body: str, tools: Tools) -> list[Invocation]:
        return super().read(body.rstrip().rstrip("`"), tools)

    def is_whole(self, body: str) -> bool:
        return super().is_whole(body.rstrip().rstrip("`"))

    def adapt(self, messages: list[Message], tools: list[Message] | None) -> list[Message]:
        """Writes calls into their messages' text, since the first templates garble all but a history's first ones."""
        for message in messages:
            if calls := "\n".join(self._written(call["function"]) for call in message.pop("tool_calls", [])):
                message["content"] += f"{self.wrappers[0]}{calls}{self.wrappers[1]}"
        return messages

    def _written(self, function: Message) -> str:
        arguments = dump(function["arguments"]).replace("</think>", r"<\/think>")  # the templates cut a text there
        body = f"function{self.separator}{function['name']}{self.fence_open}{arguments}{self.fence_close}"
        return f"{self.call_open}{body}{self.call_close}"

    @property
    def _head(self) -> str:
        return rf"\s*function\s*{re.escape(self.separator)}\s*([^\s<`{{]+)\s*(?:```(?:json)?)?"
