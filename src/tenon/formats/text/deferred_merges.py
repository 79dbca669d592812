"""Puts off giving the library a huge vocabulary. Gemma's, with half a million merges, takes over a second.

A text can only meet the merges whose results it contains. So the first texts are encoded with those alone, which gives
the same ids, and the whole list goes in once that has cost about as much as it would.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import tokenizers
from tokenizers import models

from tenon.util.forking import ForkSafeLock

Pairs = list[tuple[str, str]]
MergesFor = Callable[[Collection[str] | None], Pairs]  # the merges that make some tokens, or all, in their order

MIN_TOKENS = 100_000  # a smaller vocabulary is built at once
MAX_TOKEN_CHARACTERS = 64  # and so is one with a longer token
BUDGET = 200_000  # characters to search for tokens
BUILD_COST = 8_000  # of one partial model, as so many characters
SPACE_MARK = "▁"  # how SentencePiece writes a space
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class DeferredMerges:
    """Gives a backend's BPE model its tokens and merges as they are needed. The model has only its options at first."""

    def __init__(
        self, backend: tokenizers.Tokenizer, tokens: Sequence[str], merges_for: MergesFor, longest: int
    ) -> None:
        self._backend = backend
        self._tokens = tokens
        self._merges_for = merges_for
        self._longest = longest
        self._options = {name: getattr(backend.model, name) for name in ("unk_token", "fuse_unk", "byte_fallback")}
        self._named = {token.content: id for id, token in backend.get_added_tokens_decoder().items()}
        self._searched: set[str] = set()
        self._met: dict[str, int] = {}
        self._budget = BUDGET
        self._is_whole = False
        self._lock = ForkSafeLock()

    def name(self, tokens: Iterable[str], new: Sequence[str] = ()) -> None:
        """Before any text: lets the backend look these tokens up, or add them. `new` ones get the next free ids."""
        self._named |= self._ids_among({*tokens, *new})
        first_free = max(len(self._tokens), max(self._named.values(), default=0) + 1)
        self._named |= dict(zip([token for token in new if token not in self._named], itertools.count(first_free)))
        self._swap(self._named, [])

    @contextmanager
    def ready_for(self, text: str) -> Iterator[None]:
        """While this lasts, the backend has every token and merge that `text` can meet."""
        if not self._is_whole:
            with self._lock:
                self._extend(text)
                if not self._is_whole:  # no other thread may swap the model meanwhile
                    yield
                    return
        yield

    def complete(self) -> None:
        """Gives the backend everything now."""
        with self._lock:
            self._budget = -1
            self._extend("")

    def _extend(self, text: str) -> None:
        if self._is_whole:
            return
        self._budget -= len(text)
        if self._budget < 0:
            self._swap(ids_of(self._tokens), self._merges_for(None))
            self._is_whole = True
            return
        text = text.replace(" ", SPACE_MARK)
        pieces = {text[at : at + size] for size in range(1, self._longest + 1) for at in range(len(text) - size + 1)}
        pieces.update(BYTE_TOKENS, [self._options["unk_token"] or ""])
        if pieces := pieces - self._searched:
            self._budget -= BUILD_COST
            met = self._met | self._ids_among(pieces)
            self._swap(met, self._merges_for(met))
            self._met = met
            self._searched |= pieces

    def _ids_among(self, pieces: set[str]) -> dict[str, int]:
        """A pass over the tokens takes a tenth of the time that a dictionary of them would."""
        ids = itertools.compress(itertools.count(), map(pieces.__contains__, self._tokens))
        return {self._tokens[id]: id for id in ids}

    def _swap(self, ids: dict[str, int], merges: Pairs) -> None:
        options = {name: value for name, value in self._options.items() if value is not None}
        self._backend.model = models.BPE(ids, merges, **options)


def ids_of(tokens: Sequence[str]) -> dict[str, int]:
    """Each token's id, by its entry."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        # Text gets the last of a repeated token. The others need a name too, or the library would reuse their ids.
        # No text reaches a name with a space in it, since both alphabets write spaces in another way.
        ids |= {f"repeated {id}": id for id, token in enumerate(tokens) if ids[token] != id}
    return ids


def pairs_of(merges: Iterable[str]) -> Pairs:
    """Merges as pairs. Each is written as two tokens with a space between them."""
    return [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]


def listed(merges: Sequence[str]) -> MergesFor:
    """Chooses among merges that a file lists."""

    def merges_for(tokens: Collection[str] | None) -> Pairs:
        if tokens is None:
            return pairs_of(merges)
        wanted = {
            f"{token[:cut]} {token[cut:]}"
            for token in tokens
            for cut in range(1, len(token))
            if token[:cut] in tokens and token[cut:] in tokens
        }
        return pairs_of(filter(wanted.__contains__, merges))

    return merges_for
