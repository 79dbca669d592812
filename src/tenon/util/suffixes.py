"""Suffix decoding: guesses how a sequence of tokens goes on from the places where it ended the same way before.

After Oliaro et al., "SuffixDecoding" (2024), but with no tree. Tokens are the characters of a str, which takes 2 or 4
bytes for each, needs no time to build, and is searched at about a token a nanosecond.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

SUFFIX_SIZES = 1, 2, 3, 4, 6, 12, 24
MAX_PLACES = 4  # of the longest suffix that get a vote, the latest first
# After an edit, a copy of some length usually goes on within a few tokens. A match there counts as that much longer.
LONG_COPY = 8
EDIT_TOKENS = 8
RESUME_BONUS = 4
MAX_EDITS = 8  # that are expected to be made again
END = chr(0x10FFFF)  # of an earlier reply. No vocabulary is so large.
CLIENT_TOKENS = 1 << 16  # of earlier replies that are kept for one client,
TOTAL_TOKENS = 1 << 22  # and for all of them


def text_of(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


class EarlierReplies:
    """The latest replies of the latest clients."""

    def __init__(self) -> None:
        self._texts: OrderedDict[Hashable, str] = OrderedDict()
        self.tokens = 0

    def of(self, client: Hashable) -> str:
        return self._texts.get(client, "")

    def add(self, client: Hashable, tokens: Sequence[int], prompt_tokens: int) -> None:
        """Keeps a reply, after the end of its prompt, by which its own start can be found."""
        before = self._texts.pop(client, "")
        reply = tokens[max(prompt_tokens - SUFFIX_SIZES[-1], 0) :]
        self._texts[client] = after = (before + text_of(reply) + END)[-CLIENT_TOKENS:]
        self.tokens += _cost(after) - _cost(before)
        while self.tokens > TOTAL_TOKENS and self._texts:
            self.tokens -= _cost(self._texts.popitem(last=False)[1])


def _cost(text: str) -> int:
    """A client's tokens, and its key and its entry in as many bytes."""
    return len(text) + 64 if text else 0


class Candidate(NamedTuple):
    """What followed at one place, and how many tokens before that are the same as before the draft."""

    following: str
    matched: int


class SuffixSearch:
    """Follows one request's tokens, and guesses up to `length` more."""

    def __init__(self, earlier_replies: str, length: int) -> None:
        self.tokens = 0  # of the request's, that it has seen
        self._text = earlier_replies
        self._length = length
        self._candidates: list[Candidate] = []
        self._source = self._matched = 0  # of the best candidate
        self._left_at = self._left_when = 0  # where the last long copy was left, and how long the text then was
        self._edits: dict[str, str] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        """Adds the tokens since the last draft, and finds the candidates for the next."""
        new, known = text_of(tokens), len(self._text)
        self._text = text = self._text + new
        self.tokens += len(new)
        copied = 0
        while self._matched and copied < len(new) and new[copied] == text[self._source + copied]:
            copied += 1
        if self._matched + copied >= LONG_COPY and copied < len(new):
            self._left_at, self._left_when = self._source + copied, known + copied
        places = self._places() | self._resumptions()
        if self._matched and copied == len(new):  # the copy that goes on may be longer than any suffix that is sought
            at = self._source + copied
            places[at] = max(places.get(at, 0), self._matched + copied)
        self._matched, self._source = max(zip(places.values(), places, strict=True), default=(0, 0))
        self._note_edit()
        self._candidates = [Candidate(self._following(at), matched) for at, matched in sorted(places.items())[::-1]]

    def guess(self, drafted: Sequence[int]) -> tuple[int, float] | None:
        """The token that the candidates vote for after `drafted`, and a confidence from 0 to 1."""
        so_far, index = text_of(drafted), len(drafted)
        votes: dict[str, float] = defaultdict(float)
        longest: dict[str, int] = defaultdict(int)
        for following, matched in self._candidates:
            if len(following) > index and following.startswith(so_far):
                votes[following[index]] += (matched + index) ** 2
                longest[following[index]] = max(longest[following[index]], matched + index)
        if not votes or (best := max(votes, key=votes.__getitem__)) == END:
            return None
        return ord(best), votes[best] / sum(votes.values()) * longest[best] / (longest[best] + 3)

    def _places(self) -> dict[int, int]:
        """Where suffixes of the text ended before, and their sizes: the latest of each, and a few of the longest."""
        text, places = self._text, {}
        stop, longest = len(text) - 1, 0
        for size in SUFFIX_SIZES:  # a longer one cannot have ended later, so all of these make one pass
            if (at := text.rfind(text[-size:], 0, stop)) < 0:
                break
            stop, longest = at + size, size
            places[stop] = size
        for _ in range(MAX_PLACES - 1 if longest else 0):
            if (at := text.rfind(text[-longest:], 0, stop - 1)) < 0:
                break
            stop = at + longest
            places[stop] = longest
        return places

    def _resumptions(self) -> dict[int, int]:
        """The place just past an edit, if the text ends as it did there."""
        text = self._text
        stop = min(self._left_at + EDIT_TOKENS, len(text) - 1)
        for size in reversed(SUFFIX_SIZES) if self._left_at else ():
            if (at := text.find(text[-size:], max(self._left_at - size, 0), stop)) >= 0:
                return {at + size: size + RESUME_BONUS}
        return {}

    def _note_edit(self) -> None:
        """If the last long copy has been taken up again, remembers what took the place of what, as in a renaming."""
        text, old_end, new_end = self._text, self._source, len(self._text)
        if not self._left_at or not self._left_at < old_end <= self._left_at + EDIT_TOKENS + self._length:
            return
        while old_end > self._left_at and new_end > self._left_when and text[old_end - 1] == text[new_end - 1]:
            old_end, new_end = old_end - 1, new_end - 1
        old, new = text[self._left_at : old_end], text[self._left_when : new_end]
        if len(text) - new_end >= 2 and 0 < len(old) <= EDIT_TOKENS and 0 < len(new) <= EDIT_TOKENS:
            self._edits = dict([*self._edits.items(), (old, new)][-MAX_EDITS:])

    def _following(self, at: int) -> str:
        following = self._text[at : at + self._length]
        if len(following) < self._length:  # a copy that reaches the end of the text repeats itself
            return (following * self._length)[: self._length]
        if at <= self._left_at + (len(self._text) - self._left_when) + EDIT_TOKENS:
            for old, new in self._edits.items():
                following = following.replace(old, new)
        return following
