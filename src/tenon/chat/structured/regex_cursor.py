"""Reads along in the answer to a regex, and names its state, as cursor.py does for JSON.

A state is what may still follow: the pattern's partial derivatives by the text so far. Only groups, choices and repeats
are read here. What a class or an escape matches is left to llguidance.
"""

import codecs
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import llguidance

MAX_PATTERN, MAX_DEPTH, MAX_RESTS = 512, 16, 32  # these bound the time that a new state takes
MAX_REMEMBERED = 4096  # steps between states, and characters

_ESCAPE = r"\\(?:[pPxu]\{[^{}]*\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|[dDwWsSnrtfv]|[^0-9A-Za-z<>])"
_ATOM = rf"\[\^?+(?:{_ESCAPE}|[^][\\])+\]|{_ESCAPE}|[^][\\(){{}}|*+?^$]"
_COUNT = r"[*+?]|\{[0-9]+(?:,[0-9]*)?\}"
_PARTS = re.compile(rf"(?:({_ATOM})|(\)))({_COUNT})?|(\((?:\?:)?|\|)")
_COUNTS = {"": (1, 1), "?": (0, 1), "*": (0, math.inf), "+": (1, math.inf)}
_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class _Group:
    branches: tuple["_Rest", ...]


@dataclass(frozen=True)
class _Repeat:
    body: str | _Group  # an atom matches one character
    least: int  # 0 if the body can be empty
    most: float


_Rest = tuple[_Repeat, ...]


@dataclass(frozen=True, eq=False)
class _State:
    rests: frozenset[_Rest]
    number: int = field(default_factory=_numbers.__next__)


class Automaton:
    """A pattern's states, made as its replies come to them."""

    def __init__(self, branches: list[_Rest], atoms: set[str]) -> None:
        self._classes = {atom: _matcher_of(atom) for atom in atoms if len(atom) > 1 or atom == "."}
        self._literals = atoms - self._classes.keys()
        self._atoms_of = functools.lru_cache(MAX_REMEMBERED)(self._find_atoms)
        self._state = functools.lru_cache(MAX_REMEMBERED)(_State)
        self._step = functools.lru_cache(MAX_REMEMBERED)(self._derive)
        self.start = self._state(frozenset(branches))

    def after(self, state: _State | None, text: str) -> _State | None:
        """None once there are too many ways to go on, or none."""
        for character in text:
            state = state and self._step(state, self._atoms_of(character))
        return state

    def _find_atoms(self, character: str) -> frozenset[str]:
        data = [*character.encode()]
        classes = [atom for atom, matcher in self._classes.items() if matcher.validate_tokens(data) == len(data)]
        return frozenset([*classes, *self._literals & {character}])

    def _derive(self, state: _State, atoms: frozenset[str]) -> _State | None:
        found = (after for rest in state.rests for after in _derivatives(rest, atoms))
        rests = list(itertools.islice(found, MAX_RESTS + 1))
        return self._state(frozenset(rests)) if 0 < len(rests) <= MAX_RESTS else None


class RegexCursor:
    """Starts before the answer's first token. A shallow copy is independent."""

    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._state: _State | None = automaton.start
        self._partial = b""  # the start of a character

    def key(self) -> int | None:
        return self._state.number if self._state and not self._partial else None

    def read(self, data: bytes) -> bool:
        """Returns whether that changed nothing."""
        state, partial = self._state, self._partial
        data = partial + data
        text, used = codecs.utf_8_decode(data, "replace")
        self._partial = data[used:]
        self._state = self._automaton.after(state, text)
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
    return Automaton(groups[0], atoms) if len(groups) == 1 else None


def _repeated(body: str | _Group, count: str) -> _Rest:
    if count in _COUNTS:
        least, most = _COUNTS[count]
    else:
        bounds = count[1:-1].split(",")
        least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1] else math.inf
    can_be_empty = isinstance(body, _Group) and any(not any(one.least for one in rest) for rest in body.branches)
    return (_Repeat(body, 0 if can_be_empty else least, most),) if most else ()


def _derivatives(rest: _Rest, atoms: frozenset[str]) -> Iterator[_Rest]:
    """What may be left of `rest` after a character, which `atoms` match."""
    for index, first in enumerate(rest):
        heads: Iterable[_Rest] = [()] if first.body in atoms else []
        if isinstance(first.body, _Group):
            heads = (head for branch in first.body.branches for head in _derivatives(branch, atoms))
        for head in heads:
            again = (replace(first, least=max(first.least - 1, 0), most=first.most - 1),) if first.most > 1 else ()
            yield head + again + rest[index + 1 :]
        if first.least:
            return


def regex_lark(pattern: str) -> str:
    return f"start: /{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""'


def _matcher_of(atom: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(_bytes(), regex_lark(atom), log_level=0)


@functools.cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
