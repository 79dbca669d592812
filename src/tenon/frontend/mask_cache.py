"""Keeps the masks of JSON answers by their grammar's state, which other items and other replies come to again."""

import copy
import hashlib
import re
from collections import OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from tenon.chat.structured.cursor import Cursor, Key, Reach
from tenon.chat.structured.values import Scalar, Value

MAX_BYTES = 32 << 20  # of masks
MAX_MASKS = 8192
MAX_HITS = 128  # in a row. llguidance's lexer spends fuel on each token, and gets more only when it makes a mask.
_NOT_JSON = b"\r"  # free text may hold it, but no answer


class MaskCache:
    """The latest masks of one model's grammars. Only steps use it, and they run one at a time."""

    def __init__(self, tokens: Sequence[bytes], specials: Collection[int], of_byte: Mapping[int, int]) -> None:
        self.texts = [b"" if token in specials else text for token, text in enumerate(tokens)]
        self.of_byte = of_byte
        self.reach = Reach(max(map(len, tokens)), max(text.count(b",") for text in tokens))
        self.masks: OrderedDict[Hashable, NDArray[np.uint32]] = OrderedDict()

    def keep(self, key: Hashable, mask: NDArray[np.uint32]) -> None:
        self.masks[key] = mask.copy()
        if len(self.masks) > min(MAX_BYTES // mask.nbytes, MAX_MASKS):
            self.masks.popitem(last=False)


class MaskReuse:
    """Follows one reply, to find its masks in the cache. Those of one `owner` serve no other, who could time them.

    Before the `answer`, the grammar may allow opening brackets only in free text, such as reasoning.
    """

    def __init__(self, cache: MaskCache, owner: str, lark: str, answer: Value) -> None:
        self._cache = cache
        self._grammar = hashlib.sha256(ascii((owner, lark)).encode()).digest()
        self._answer = answer if not any(isinstance(one, Scalar) for one in answer.options) else None  # until it begins
        self._cursor: Cursor | None = None
        self._key: Key | None = None
        self._token = 0  # the last
        self._hits = 0

    def copy(self) -> "MaskReuse":
        twin = copy.copy(self)
        twin._cursor = copy.copy(self._cursor)
        return twin

    def mask_after(self, token: int, matcher: llguidance.LLMatcher) -> NDArray[np.uint32] | None:
        """Takes a token that `matcher` is about to consume, and returns the next mask if that is known."""
        text, masks = self._cache.texts[token], self._cache.masks
        if self._cursor:
            self._cursor.read(text)
        elif self._answer:
            self._look_for(self._answer, text, matcher)
        key = self._key = self._cursor.key() if self._cursor else None
        self._token = token
        self._hits += 1
        if key is None or self._hits > MAX_HITS:
            return None
        mask = masks.get((self._grammar, key))
        return masks.get((self._grammar, key, token)) if mask is None else mask

    def keep(self, mask: NDArray[np.uint32], matcher: llguidance.LLMatcher) -> None:
        """Takes the mask that `matcher` has just made."""
        self._hits = 0
        if self._key and not matcher.is_error():
            is_forced = matcher.compute_ff_bytes()  # forced text is tokenised together with the last token
            self._cache.keep((self._grammar, self._key, self._token) if is_forced else (self._grammar, self._key), mask)

    def _look_for(self, answer: Value, text: bytes, matcher: llguidance.LLMatcher) -> None:
        """Starts the cursor, if `text` holds the answer's first bracket."""
        of_byte = self._cache.of_byte
        for bracket in re.finditer(rb"[\[{]", text):
            trial = text[: bracket.end()] + _NOT_JSON
            if not of_byte.keys() >= {*trial}:
                self._answer = None
                return
            if matcher.validate_tokens([of_byte[byte] for byte in trial]) < len(trial):
                self._cursor = Cursor(answer, self._cache.reach)
                self._cursor.read(text[bracket.start() :])
                return
