"""Keeps masks by their grammar's state, which a reply comes to again and again, and other replies too."""

import copy
import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from tenon.chat.structured.cursor import Cursor, Reach
from tenon.chat.structured.regex_cursor import Automaton, RegexCursor
from tenon.chat.structured.values import Scalar, Value

MAX_BYTES = 32 << 20  # of masks
MAX_MASKS = 8192
_NOT_JSON = b"\r"  # free text may hold it, but no answer


class MaskCache:
    """The latest masks of one model's grammars. Only steps use it, and they run one at a time."""

    def __init__(self, tokens: Sequence[bytes], specials: Collection[int], of_byte: Mapping[int, int]) -> None:
        self.texts = [b"" if token in specials else text for token, text in enumerate(tokens)]
        self.of_byte = of_byte
        self.reach = Reach(max(map(len, tokens)), max(text.count(b",") for text in tokens))
        counts = Counter(text for text in tokens if len(text) == 1)
        self.spelt_one_way = {b"", *(text for text, count in counts.items() if count == 1)}
        self.masks: OrderedDict[Hashable, NDArray[np.uint32]] = OrderedDict()

    def keep(self, key: Hashable, mask: NDArray[np.uint32]) -> NDArray[np.uint32]:
        kept = self.masks[key] = mask.copy()
        if len(self.masks) > min(MAX_BYTES // mask.nbytes, MAX_MASKS):
            self.masks.popitem(last=False)
        return kept


class MaskReuse:
    """Follows one reply, to find its masks in the cache. Those of one `owner` serve no other, who could time them.

    An `Automaton` must be the whole grammar. Before a JSON `answer`, the grammar may allow opening brackets only in
    free text, such as reasoning.
    """

    def __init__(self, cache: MaskCache, owner: str, lark: str, answer: Value | Automaton) -> None:
        self.state: Hashable = None  # None if it has no name
        self._cache = cache
        self._grammar = hashlib.sha256(ascii((owner, lark)).encode()).digest()
        self._token = 0  # the last
        self._cursor: Cursor | RegexCursor | None = None
        self._awaited: Value | None = None  # an answer that will begin with a bracket
        if isinstance(answer, Automaton):
            self._cursor = RegexCursor(answer)
        elif not any(isinstance(one, Scalar) for one in answer.options):
            self._awaited = answer

    def copy(self) -> "MaskReuse":
        twin = copy.copy(self)
        twin._cursor = copy.copy(self._cursor)
        return twin

    def read(self, token: int, matcher: llguidance.LLMatcher) -> bool:
        """Takes the next token, and says whether the grammar is certainly where it was, so that `matcher` may skip it.

        Until a state has had a name, `matcher` must have consumed all the tokens before.
        """
        is_loop = False
        if self._cursor:
            is_loop = self._cursor.read(self._cache.texts[token])
        elif self._awaited:
            self._look_for(self._awaited, self._cache.texts[token], matcher)
        key = self._cursor.key() if self._cursor else None
        self.state, self._token = None if key is None else (self._grammar, key), token
        return is_loop

    def find(self) -> NDArray[np.uint32] | None:
        mask = self._cache.masks.get(self.state)
        return self._cache.masks.get((self.state, self._token)) if mask is None else mask

    def keep(self, mask: NDArray[np.uint32], matcher: llguidance.LLMatcher) -> NDArray[np.uint32]:
        """Takes the mask that `matcher` has just made, and returns it as `find` will."""
        if self.state is None or matcher.is_error():
            return mask
        is_certain = matcher.compute_ff_bytes() in self._cache.spelt_one_way  # forced text is spelt with the last token
        return self._cache.keep(self.state if is_certain else (self.state, self._token), mask)

    def _look_for(self, answer: Value, text: bytes, matcher: llguidance.LLMatcher) -> None:
        """Starts the cursor, if `text` holds the answer's first bracket."""
        of_byte = self._cache.of_byte
        for bracket in re.finditer(rb"[\[{]", text):
            trial = text[: bracket.end()] + _NOT_JSON
            if not of_byte.keys() >= {*trial}:
                self._awaited = None
                return
            if matcher.validate_tokens([of_byte[byte] for byte in trial]) < len(trial):
                self._cursor = Cursor(answer, self._cache.reach)
                self._cursor.read(text[bracket.start() :])
                return
