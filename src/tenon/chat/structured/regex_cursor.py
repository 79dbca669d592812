"""Reads along in the answer to a regex, and names its state, as cursor.py does for JSON.

A state is what may still follow: the pattern's partial derivatives by the text so far. Only groups, choices and repeats
are read here. What a class or an escape matches is left to llguidance. A name leaves out counts that are out of reach.
"""

import codecs
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import llguidance

MAX_PATTERN, MAX_DEPTH, MAX_RESTS = 512, 16, 32  # these bound the time that a new state takes
MAX_REMEMBERED = 4096  # steps between states, and characters

_ESCAPE = r"\\(?:[pPxu]\{[^{}]*\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[dDwWsSnrtfv]|[^0-9A-Za-z<>])"
_ATOM = rf"\[\^?+(?:{_ESCAPE}|[^][\\])+\]|{_ESCAPE}|[^][\\(){{}}|*+?^$]"
_COUNT = r"[*+?]|\{[0-9]+(?:,[0-9]*)?\}"
_PARTS = re.compile(rf"(?:({_ATOM})|(\)))({_COUNT})?|(\((?:\?:)?|\|)")
_COUNTS = {"": (1, 1), "?": (0, 1), "*": (0, math.inf), "+": (1, math.inf)}
_UNLIMITED_FUEL = llguidance.LLParserLimits(precompute_large_lexemes=False)  # for a matcher that makes no mask
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class _Group:
    branches: tuple["_Rest", ...]

    @functools.cached_property
    def shortest(self) -> int:
        return min(sum(one.least * _shortest(one.body) for one in rest) for rest in self.branches)


class _Repeat(NamedTuple):
    body: str | _Group  # an atom matches one character
    least: int  # 0 if the body can be empty
    most: float


_Rest = tuple[_Repeat, ...]


@dataclass(frozen=True, eq=False)
class _State:
    rests: frozenset[_Rest]
    number: int = field(default_factory=_numbers.__next__)


class _Atoms:
    """Tells which of a pattern's atoms match a character."""

    def __init__(self, atoms: set[str]) -> None:
        classes = [atom for atom in atoms if len(atom) > 1 or atom == "."]
        self._literals = atoms.difference(classes)
        self._labels = {atom: f"{index}:" for index, atom in enumerate(classes)}  # so that one matcher serves for all
        lark = regex_lark("|".join(label + atom for atom, label in self._labels.items()))
        self.matcher = llguidance.LLMatcher(_bytes(), lark, log_level=0, limits=_UNLIMITED_FUEL)

    def of(self, character: str) -> frozenset[str]:
        trials = {atom: [*(label + character).encode()] for atom, label in self._labels.items()}
        classes = [atom for atom, data in trials.items() if self.matcher.validate_tokens(data) == len(data)]
        return frozenset([*classes, *self._literals & {character}])


class Automaton:
    """A pattern's states, made as its replies come to them."""

    def __init__(self, branches: list[_Rest], atoms: _Atoms) -> None:
        self._atoms_of = functools.lru_cache(MAX_REMEMBERED)(atoms.of)
        self._state = functools.lru_cache(MAX_REMEMBERED)(_State)
        self._step = functools.lru_cache(MAX_REMEMBERED)(self._derive)
        self._name = functools.lru_cache(MAX_REMEMBERED)(self._find_name)
        self.after = functools.lru_cache(MAX_REMEMBERED)(self._read)
        self.start = self._state(frozenset(branches))
        alike = {self._atoms_of(chr(byte)): byte for byte in range(128)}
        # Turns ASCII characters that the same atoms match into one of them, so that many tokens become the same.
        self.simplifying = bytes([*(alike[self._atoms_of(chr(byte))] for byte in range(128)), *range(128, 256)])

    def _read(self, state: _State | None, data: bytes, horizon: int) -> tuple[_State | None, bytes, int | None]:
        """The next state, the start of a character, and their name. None if there are too many ways on, or none."""
        text, used = codecs.utf_8_decode(data, "replace")
        for character in text:
            state = state and self._step(state, self._atoms_of(character))
        return state, data[used:], self._name(state, horizon) if state and used == len(data) else None

    def _find_name(self, state: _State, horizon: int) -> int:
        """The same for states that no text of up to `horizon` characters tells apart."""
        rests = (tuple(_clipped(one, horizon) for one in rest) for rest in state.rests)
        return self._state(frozenset(rests)).number

    def _derive(self, state: _State, atoms: frozenset[str]) -> _State | None:
        found = (after for rest in state.rests for after in _derivatives(rest, atoms))
        rests = list(itertools.islice(found, MAX_RESTS + 1))
        return self._state(frozenset(rests)) if 0 < len(rests) <= MAX_RESTS else None


class RegexCursor:
    """Starts before the answer's first token. A shallow copy is independent."""

    __slots__ = "_automaton", "_horizon", "_key", "_partial", "_state"

    def __init__(self, automaton: Automaton, horizon: int) -> None:
        self._automaton = automaton
        self._horizon = horizon
        self._state: _State | None = automaton.start
        self._partial = b""  # the start of a character
        self._key: int | None = None

    def key(self) -> int | None:
        return self._key

    def read(self, data: bytes) -> bool:
        """Returns whether that changed nothing."""
        automaton, state, partial = self._automaton, self._state, self._partial
        data = partial + data.translate(automaton.simplifying)
        self._state, self._partial, self._key = automaton.after(state, data, self._horizon)
        return self._state is state and not (partial or self._partial)


def automaton_of(pattern: str) -> Automaton | None:
    """None for a long pattern, and for any syntax but the plainest, such as flags."""
    if len(pattern) > MAX_PATTERN:
        return None
    groups: list[list[_Rest]] = [[()]]  # the branches of each open one
    atoms: set[str] = set()
    at = int(pattern.startswith("^"))
    while pattern[at:] not in ("", "$"):
        if not (part := _PARTS.match(pattern, at)) or len(groups) > MAX_DEPTH or (part[2] and len(groups) == 1):
            return None
        at, (atom, _, count, mark) = part.end(), part.groups("")
        if mark == "|":
            groups[-1].append(())
        elif mark:
            groups.append([()])
        else:
            body = atom or _Group(tuple(groups.pop()))
            groups[-1][-1] += _repeated(body, count)
            atoms.add(atom)
    found = _Atoms(atoms)
    return None if len(groups) > 1 or found.matcher.is_error() else Automaton(groups[0], found)


def _repeated(body: str | _Group, count: str) -> _Rest:
    if count in _COUNTS:
        least, most = _COUNTS[count]
    else:
        bounds = count[1:-1].split(",")
        least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1] else math.inf
    return (_Repeat(body, least if _shortest(body) else 0, most),) if most else ()


def _shortest(body: str | _Group) -> int:
    return body.shortest if isinstance(body, _Group) else 1


def _clipped(repeat: _Repeat, horizon: int) -> _Repeat:
    far = horizon // max(_shortest(repeat.body), 1) + 2
    return _Repeat(repeat.body, min(repeat.least, far), min(repeat.most, far))


def _derivatives(rest: _Rest, atoms: frozenset[str]) -> Iterator[_Rest]:
    """What may be left of `rest` after a character, which `atoms` match."""
    for index, first in enumerate(rest):
        heads: Iterable[_Rest] = [()] if first.body in atoms else []
        if isinstance(first.body, _Group):
            heads = (head for branch in first.body.branches for head in _derivatives(branch, atoms))
        for head in heads:
            again = (_Repeat(first.body, max(first.least - 1, 0), first.most - 1),) if first.most > 1 else ()
            yield head + again + rest[index + 1 :]
        if first.least:
            return


def regex_lark(pattern: str) -> str:
    return f"start: /{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""'


@functools.cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
