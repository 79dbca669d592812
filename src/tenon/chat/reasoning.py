"""Separates a reply's reasoning, `<think>`...`</think>`, from its answer, while the reply is still arriving."""

import re
from enum import Enum, auto

OPEN, CLOSE = "<think>", "</think>"

# What comes between a message and the reply: a tag, a marker such as [/INST], or a last line such as "Assistant:".
_TURN_BOUNDARY = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]|\n[#\w ]{1,20}:\s*\Z")


class _Stage(Enum):
    START = auto()  # not yet known whether the reply opens with the tag
    BEFORE_REASONING = auto()
    REASONING = auto()
    BEFORE_CONTENT = auto()
    CONTENT = auto()


class ReasoningSplitter:
    """For one reply. Text that may yet prove to be a tag, or white space next to one, is held back until that is known.

    The joined results therefore do not depend on how the reply was cut into pieces.
    """

    def __init__(self, prompt_text: str) -> None:
        # An opening tag that a turn boundary follows was only quoted in a message.
        _, tag, after = prompt_text.rpartition(OPEN)
        self._prompt_opened = bool(tag) and not _TURN_BOUNDARY.search(after)
        self._stage = _Stage.START
        self._held = ""

    def push(self, text: str) -> tuple[str, str]:
        """Take the next piece of the reply. Returns what it adds to (the reasoning, the content)."""
        self._held += text
        reasoning = content = ""
        if self._stage is _Stage.START:
            self._look_for_opening()
        if self._stage is _Stage.BEFORE_REASONING:
            self._skip_space(then=_Stage.REASONING)
        if self._stage is _Stage.REASONING:
            reasoning = self._take_reasoning()
        if self._stage is _Stage.BEFORE_CONTENT:
            self._skip_space(then=_Stage.CONTENT)
        if self._stage is _Stage.CONTENT:
            content, self._held = self._held, ""
        return reasoning, content

    def finish(self) -> tuple[str, str]:
        """The reply has ended, so whatever was held back is no tag."""
        held, self._held = self._held, ""
        if self._stage is _Stage.REASONING:
            return held, ""
        return (held.lstrip(), "") if self._prompt_opened else ("", held)

    def _look_for_opening(self) -> None:
        start = self._held.lstrip()
        if start.startswith(OPEN):  # some models write it even when the prompt already has
            self._held, self._stage = start.removeprefix(OPEN), _Stage.BEFORE_REASONING
        elif not OPEN.startswith(start):
            self._stage = _Stage.BEFORE_REASONING if self._prompt_opened else _Stage.CONTENT

    def _skip_space(self, then: _Stage) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._stage = then

    def _take_reasoning(self) -> str:
        before, tag, after = self._held.partition(CLOSE)
        if tag:
            self._held, self._stage = after, _Stage.BEFORE_CONTENT
            return before.rstrip()
        partial_tag = next(CLOSE[:n] for n in reversed(range(len(CLOSE))) if before.endswith(CLOSE[:n]))
        reasoning = before.removesuffix(partial_tag).rstrip()
        self._held = before[len(reasoning) :]
        return reasoning
