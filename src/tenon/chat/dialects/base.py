"""What every dialect offers: how to ask the model, how to read its reply, and how to constrain that reply."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar

from tenon.chat.dialects.events import Content, Event, Reasoning
from tenon.chat.dialects.lark import Lark
from tenon.chat.dialects.stream import Scanner, Segment, TextChannel
from tenon.chat.dialects.tools import Tool, Tools, read_tools
from tenon.chat.messages import Message
from tenon.core.detokenizer import Stops
from tenon.errors import TenonError
from tenon.formats.text.tokenizer import Tokenizer

_MAX_HELD_SPACE = 16  # characters: more than models leave before a call


@dataclass(frozen=True)
class ReplyConstraint:
    """What must follow the reasoning: calls of `tools`, or else the `answer`, or else any text if it is `free`."""

    tools: list[Tool]
    parallel: bool
    answer: str | None  # a rule
    free: bool
    may_think: bool


@dataclass(frozen=True)
class ReasoningTags:
    """How to follow one reply's reasoning, and how to end it early."""

    is_open: bool  # at the reply's start
    opener: str
    closer: str
    endings: tuple[str, ...]  # what to write to end it: the first time, and if the model starts to reason again
    opens_anywhere: bool  # or only before the answer


class Dialect(ABC):
    """One family's syntax for reasoning and tool calls: its reasoning parser, tool-call parser and grammars.

    It holds no state, so any number of threads may use one.
    """

    name: ClassVar[str]
    efforts: ClassVar[Mapping[str, object]] = {}  # level -> the template's value; if empty, the template's text tells
    example_call: ClassVar[str | None] = None  # for Tenon's own tool prompt, where the templates declare no tools

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        found = {marker for tag in self.tags() for _, marker in tokenizer.find_controls(tag)}
        self.markers = frozenset(found)  # control tokens whose text the parser must be shown
        self.writes_brackets = any({*"[{"} & {*tag} for tag in self.tags() if tag not in found)  # as text, in a tag
        self._marker_bytes = {tokenizer.controls[marker].id: marker.encode() for marker in found}
        self._control_texts = {control.id: text for text, control in tokenizer.controls.items()}

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to the text that the parser reads."""
        return self._marker_bytes.get(id) or self.tokenizer.token_bytes(id)

    def tail(self, prompt_ids: Sequence[int]) -> str:
        """The end of a prompt, from where the reply's turn begins: the `prompt_tail` of `parser` and `grammar`."""
        ids = prompt_ids[self._turn_start(prompt_ids) :]
        pieces = [self._control_texts.get(id, "").encode() or self.tokenizer.token_bytes(id) for id in ids]
        return b"".join(pieces).decode(errors="replace")

    def parser(self, prompt_tail: str, tools: object = None, stops: Sequence[str] = ()) -> "Parser":
        """A parser for one reply. Only calls of `tools`, an OpenAI-style list, are recognised. `stops` end its
        content."""
        return self.parser_factory(prompt_tail, tools, stops)()

    def parser_factory(self, prompt_tail: str, tools: object, stops: Sequence[str]) -> Callable[[], "Parser"]:
        """A function that makes a new parser at each call. The tools are read once, for all the replies to a prompt."""
        declared = read_tools(tools)

        def make_parser() -> Parser:
            parser = self._parser(prompt_tail, declared)
            if stops:
                parser.stop_at(stops)
            return parser

        return make_parser

    def grammar(
        self,
        prompt_tail: str,
        tools: object = None,
        tool_choice: object = None,
        parallel: bool | None = True,
        answer_grammar: str | None = None,
        think: bool | None = None,
    ) -> str | None:
        """Lark for a whole reply: free reasoning, then calls or the answer. None if nothing is constrained.

        `tool_choice` is "auto" (or None), "none", "required", or names a function as OpenAI does. `answer_grammar` is
        Lark with a `start` rule. `think=False` rules out reasoning where the end of the prompt does not show that.
        """
        allowed, forced = _choose(read_tools(tools), tool_choice)
        single = parallel is False or isinstance(tool_choice, Mapping)
        if not forced and answer_grammar is None:
            if not any(tool.strict or single for tool in allowed):
                return None
            allowed = [tool if tool.strict else Tool(tool.name, {"type": "object"}) for tool in allowed]
        lark = Lark(self.tokenizer)
        answer = None if forced or answer_grammar is None else lark.nested(answer_grammar)
        allowed = [tool.enforceable() for tool in allowed]
        constraint = ReplyConstraint(
            tools=allowed,
            parallel=not single,
            answer=answer,
            free=not forced and not answer,
            may_think=think is not False,
        )
        try:
            start = self._reply_rule(lark, prompt_tail, constraint)
        except RecursionError as error:
            raise TenonError("The parameters of a tool are nested too deeply. Flatten them.") from error
        return answer_grammar if start == answer else lark.source(start)

    def call_id(self) -> str:
        return "call_" + secrets.token_hex(12)

    def adapt(self, messages: list[Message], tools: list[Message] | None) -> list[Message]:
        """Reshapes a history into what this family's templates can render. It may change its arguments."""
        return messages

    @abstractmethod
    def skip_reasoning(self, prompt: str) -> str:
        """What to add to a prompt that was rendered with thinking off, if the template has no such switch."""

    @abstractmethod
    def reasoning_tags(self, prompt_tail: str, may_call: bool) -> ReasoningTags | None:
        """The tags of the reply to a prompt, or None if it will not reason."""

    @abstractmethod
    def prefill(self, prompt: str, reasoning: str, content: str) -> str:
        """What to add to a prompt so that the model continues a reply that has this beginning."""

    @abstractmethod
    def tags(self) -> Iterable[str]:
        """All the fixed text that the parser looks for."""

    @abstractmethod
    def _parser(self, prompt_tail: str, tools: Tools) -> "Parser": ...

    @abstractmethod
    def _reply_rule(self, lark: Lark, prompt_tail: str, constraint: ReplyConstraint) -> str: ...

    def _turn_start(self, ids: Sequence[int]) -> int:
        others = self._control_texts.keys() - self._marker_bytes.keys()
        return next((at for at in reversed(range(len(ids))) if ids[at] in others), 0)


class Parser(ABC):
    """Parses a reply as it arrives. The events, joined, do not depend on how it was cut into pieces."""

    def __init__(self, dialect: Dialect, tools: Tools, tags: Iterable[str]) -> None:
        self._tools = tools
        self._call_id = dialect.call_id
        self._scanner = Scanner(tags)
        self._events: list[Event] = []
        self._reasoning = TextChannel(Reasoning, self._events)
        self._content = TextChannel(Content, self._events)
        self._reasoning.trim_start = True
        self._stops: Stops | None = None

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the content, if one has. No event follows it."""
        return self._stops.found if self._stops else None

    def stop_at(self, stops: Sequence[str]) -> None:
        """Sets the stop strings. They apply to content alone: not to reasoning, tags, headers or calls."""
        self._stops = Stops(stops)
        self._content.max_held_space = _MAX_HELD_SPACE  # or blank lines without end would never meet their stop

    def stops_with(self, text: str) -> bool:
        """Takes the text as `push` does, and says only whether the reply has met a stop string."""
        self.push(text)
        return self.stop_string is not None

    def push(self, text: str) -> list[Event]:
        """Takes the reply's next text, and returns the events that are now certain."""
        for segment in self._scanner.push(text):
            self._take(segment)
        return self._drain()

    def finish(self, cut: bool = False) -> list[Event]:
        """Returns the last events of a reply. If a limit `cut` it short, an unfinished call is not repaired."""
        for segment in self._scanner.push("", last=True):
            self._take(segment)
        self._finish(cut)
        return self._drain(last=True)

    @abstractmethod
    def _take(self, segment: Segment) -> None: ...

    @abstractmethod
    def _finish(self, cut: bool) -> None: ...

    def _drain(self, last: bool = False) -> list[Event]:
        events = self._events.copy() if len(self._events) < 2 else _joined(self._events)
        self._events.clear()
        return _before_stop(events, self._stops, last) if self._stops else events


def _joined(events: list[Event]) -> list[Event]:
    """The events, with each run of content or of reasoning as one."""
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        same: list[Any] = list(group)
        joined += [kind("".join(event.text for event in same))] if kind is Content or kind is Reasoning else same
    return joined


def _before_stop(events: list[Event], stops: Stops, last: bool) -> list[Event]:
    """The events up to a stop string. Content that may yet become one is held back."""
    kept: list[Event] = []
    for event in events:
        if stops.found:
            break
        if not isinstance(event, Content):
            kept += [Content(held), event] if (held := stops.flush()) else [event]
        elif text := stops.push(event.text):
            kept.append(event if text == event.text else Content(text))
    if last and (held := stops.flush()):
        kept.append(Content(held))
    return kept


def _choose(tools: Tools, choice: object) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return ([] if choice == "none" else list(tools.values())), False
    if choice == "required":
        if not tools:
            raise TenonError("tool_choice is 'required', but there are no tools. Declare one, or leave it out.")
        return list(tools.values()), True
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str):
        raise TenonError(
            "tool_choice must be 'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}, "
            f"not {choice!r:.80}."
        )
    if name not in tools:
        raise TenonError(f"tool_choice names {name!r:.80}, which is not among the tools. Declare it there.")
    return [tools[name]], True
