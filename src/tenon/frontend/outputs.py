"""What the public calls return: a whole reply, or its pieces as they are made."""

from dataclasses import dataclass, field
from typing import Any, Self

from tenon.core.chunk import Logprob, unpack_logprob

# As OpenAI writes it: {"id": ..., "type": "function", "function": {"name": ..., "arguments": JSON text}}
ToolCall = dict[str, Any]


class _Logprobs:
    """An attribute that may be given packed logprobs, and makes their objects when it is first read."""

    def __get__(self, owner: object, _: type | None = None) -> list[Logprob] | None:
        fields = {} if owner is None else vars(owner)
        if (logprobs := fields.get("logprobs")) and isinstance(logprobs[0], bytes):
            fields["logprobs"] = [unpack_logprob(packed) for packed in logprobs]
        return fields.get("logprobs")

    def __set__(self, owner: object, logprobs: list[Logprob] | list[bytes] | None) -> None:
        vars(owner)["logprobs"] = logprobs


@dataclass(frozen=True)
class Completion:
    """A whole reply."""

    text: str  # without the reasoning, the tool calls, the end token or the stop string
    token_ids: list[int]  # every token that was generated, the end token too
    finish_reason: str  # "stop": an end token or a stop string; "length": max_tokens or the context; "tool_calls"
    prompt_tokens: int
    cached_tokens: int  # how many of the prompt's tokens came from the prefix cache
    logprobs: _Logprobs = _Logprobs()  # one for each of `token_ids`, if asked for
    prompt_logprobs: list[Logprob] | None = None  # one for each of the prompt's tokens but the first, if asked for
    reasoning: str | None = None
    reasoning_tokens: int = 0  # how many of `token_ids` it took to reach the end of the reasoning
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended the reply, if one did
    # How many draft tokens the model verified, and accepted. They vary with timing, whereas the reply does not.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True)
class ToolCallDelta:
    """The next part of a tool call's arguments. The deltas of one call, joined, are its arguments.

    A short call has one delta. A long one that is cut off, or cannot be read, never gets its closing brace.
    """

    index: int  # how many calls of the reply began before this one, finished or not
    id: str
    name: str
    arguments: str


class Piece(str):
    """The next part of a reply's text, which may be empty, with what came along with it."""

    token_ids: list[int]
    reasoning: str = ""
    tool_calls: list[ToolCall]  # each comes whole, and once
    tool_call_deltas: list[ToolCallDelta]  # the same calls while they are written, for those who cannot wait
    logprobs = _Logprobs()
    completion: Completion | None = None  # on the last piece: the whole reply

    def __new__(cls, text: str, token_ids: list[int] | None = None) -> Self:
        piece = str.__new__(cls, text)
        piece.token_ids = token_ids or []
        piece.tool_calls = []
        piece.tool_call_deltas = []
        return piece

    @property
    def text(self) -> str:
        return str(self)

    @property
    def finish_reason(self) -> str | None:
        return self.completion.finish_reason if self.completion else None
