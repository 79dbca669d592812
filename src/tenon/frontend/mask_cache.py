"""Keeps masks by their grammar's state, which a reply comes to again and again, and other replies too."""

import copy
import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from tenon.chat.structured.cursor import Cursor, Reach
from tenon.chat.structured.json_rules import MAX_BLANKS
from tenon.chat.structured.regex_cursor import Automaton, RegexCursor
from tenon.chat.structured.values import Scalar, Value

MAX_BYTES = 32 << 20  # of masks
MAX_MASKS = 8192
_NOT_JSON = b"\r"  # free text may hold it, but no answer


class MaskCache:
    """The latest masks of one model's grammars. Only steps use it, and they run one at a time."""

    def __init__(
        self,
        tokens: Sequence[bytes],
        specials: Collection[int],
        of_byte: Mapping[int, int],
        spell: Callable[[str], list[int]],
    ) -> None:
        """`spell` tokenises forced text, as it does for llguidance."""
        self.texts = [b"" if token in specials else text for token, text in enumerate(tokens)]
        self.of_byte = of_byte
        self.spell = spell
        self.reach = Reach(max(map(len, tokens)), max(text.count(b",") for text in tokens))
        counts = Counter(text for text in tokens if len(text) == 1)
        self.spelt_one_way = {b"", *(text for text, count in counts.items() if count == 1)}
        self.masks: OrderedDict[Hashable, NDArray[np.uint32]] = OrderedDict()
        self.forced: OrderedDict[Hashable, bytes] = OrderedDict()  # by state, if there are several ways to spell it
        blanks = np.pad([len(text) - len(text.lstrip(b" \t\n")) for text in self.texts], (0, -len(tokens) % 32))
        # For each number, the mask of the tokens that start with no more white space.
        self.fitting = [np.packbits(blanks <= most, bitorder="little").view(np.uint32) for most in range(MAX_BLANKS)]

    def keep(self, key: Hashable, mask: NDArray[np.uint32]) -> NDArray[np.uint32]:
        self.masks[key] = mask
        if len(self.masks) > min(MAX_BYTES // mask.nbytes, MAX_MASKS):
            self.masks.popitem(last=False)
        return mask

    def keep_forced(self, state: Hashable, text: bytes) -> None:
        self.forced[state] = text
        if len(self.forced) > MAX_MASKS:
            self.forced.popitem(last=False)


class MaskReuse:
    """Follows one reply, to find its masks in the cache. Those of one `owner` serve no other, who could time them.

    An `Automaton` must be the whole grammar. Before a JSON `answer`, the grammar may allow opening brackets only in
    free text, such as reasoning.
    """

    __slots__ = "_awaited", "_cache", "_cursor", "_grammar", "_token", "is_loop", "state"

    def __init__(self, cache: MaskCache, owner: str, lark: str, answer: Value | Automaton) -> None:
        self.state: Hashable = None  # None if it has no name
        self.is_loop = False  # the last token certainly left the grammar where it was, so llguidance may skip it
        self._cache = cache
        self._grammar = hashlib.sha256(ascii((owner, lark)).encode()).digest()
        self._token = 0  # the last
        self._cursor: Cursor | RegexCursor | None = None
        self._awaited: Value | None = None  # an answer that will begin with a bracket
        if isinstance(answer, Automaton):
            self._cursor = RegexCursor(answer, 2 * cache.reach.characters)  # forced text, and then a token
        elif not any(isinstance(one, Scalar) for one in answer.options):
            self._awaited = answer

    def copy(self) -> "MaskReuse":
        twin = copy.copy(self)
        twin._cursor = copy.copy(self._cursor)
        return twin

    def read(self, token: int, matcher: llguidance.LLMatcher) -> NDArray[np.uint32] | None:
        """Takes the next token, and returns the mask after it, if that can be found.

        Until a state has had a name, `matcher` must have consumed all the tokens before.
        """
        if self._cursor:
            self.is_loop = self._cursor.read(self._cache.texts[token])
        elif self._awaited:
            self._look_for(self._awaited, self._cache.texts[token], matcher)
        key = self._cursor.key() if self._cursor else None
        self.state, self._token = None if key is None else (self._grammar, key), token
        return None if key is None else self.find()

    def find(self) -> NDArray[np.uint32] | None:
        cache, cursor = self._cache, self._cursor
        if (mask := cache.masks.get(self.state)) is not None:
            return mask
        if forced := cache.forced.get(self.state):
            return cache.masks.get((self.state, self._spelling(forced)))
        if isinstance(cursor, Cursor):
            for key in cursor.roomier_keys():
                if (mask := cache.masks.get((self._grammar, key))) is not None:
                    return cache.keep(self.state, mask & cache.fitting[cursor.blanks_left])
        return None

    def keep(self, mask: NDArray[np.uint32], matcher: llguidance.LLMatcher) -> NDArray[np.uint32]:
        """Takes the mask that `matcher` has just made, and returns it as `find` will."""
        cache = self._cache
        if self.state is None or len(forced := matcher.compute_ff_bytes()) > cache.reach.characters:
            return mask
        if forced in cache.spelt_one_way:
            return cache.keep(self.state, mask.copy())
        cache.keep_forced(self.state, forced)
        return cache.keep((self.state, self._spelling(forced)), mask.copy())

    def _spelling(self, forced: bytes) -> Hashable:
        """What a mask takes from the last token. llguidance spells forced text after that, or alone if they merge."""
        try:
            ids = self._cache.spell((self._cache.texts[self._token] + forced).decode())
        except (UnicodeDecodeError, KeyError):  # part of a character, or a byte that has no token
            return self._token
        return tuple(ids[1:]) if ids[0] == self._token else ()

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
