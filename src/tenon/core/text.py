"""From tokens to text as they arrive, holding back what a later token could still change."""

import codecs
from collections.abc import Callable, Sequence


class TextStream:
    """`pieces` only grows. It never holds part of a character, nor any part of a stop string."""

    def __init__(self, token_bytes: Callable[[int], bytes], stops: Sequence[str], strip_space: bool = False) -> None:
        self.pieces: list[str] = []  # one for each token pushed, often empty, and one from `flush`
        self.stop_string: str | None = None  # the one that ended it
        self._token_bytes, self._stops, self._strip_space = token_bytes, stops, strip_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int) -> bool:
        """Takes the next token, and says whether it completed a stop string."""
        text = self._decoder.decode(self._token_bytes(token))
        if self._strip_space and text:
            text, self._strip_space = text.removeprefix(" "), False
        if not self._stops:
            self.pieces.append(text)
            return False
        text = self._held + text
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, start, self.stop_string = min(found)  # the first to be complete, however the text was cut into tokens
            self.pieces.append(text[:start])
            self._held = ""
            self._decoder.reset()
            return True
        safe = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
        self.pieces.append(text[:safe])
        self._held = text[safe:]
        return False

    def flush(self) -> None:
        """At the end: what only looked like the start of a stop string is text after all."""
        self.pieces.append(self._held + self._decoder.decode(b"", final=True))
        self._held = ""
