"""Reads along in a JSON answer, and names the state that its grammar is in. llguidance does not show its own.

Two texts have one key only if the rules of json_rules.py allow the same tokens after both. A key leaves out what those
rules forget: finished values, earlier white space, the characters of a plain string, and counts that are out of any
token's reach of their bounds. Where the rules may remember more, as between two kinds of object, there is no key.
"""

import codecs
import functools
import math
import re
from typing import NamedTuple

from tenon.chat.structured.values import Array, Object, Scalar, Value

Key = tuple[str, str, int, bool]

_PIECES = re.compile(r'[ \t\n]+|[^ \t\n"\\\[\]{},:]+|.')
_PLAIN_KEYWORDS = {"type", "minLength", "maxLength"}
_MAX_OUTLINE, _MAX_SCALAR = 2048, 64  # characters: longer ones seldom come again
_FINISHED, _PLAIN = "$", "~"  # stand for a scalar
_ANY_LENGTH = 0, math.inf
_FAR = -1  # stands for a count


class Reach(NamedTuple):
    """The most that one token holds."""

    characters: int
    commas: int


class _Level(NamedTuple):
    """An open array or object."""

    outer: "_Level | None"
    outline: str | None  # of all before its bracket
    container: Array | Object | None
    commas: int


class Cursor:
    """Starts before the answer's first bracket, and must be shown only text that the grammar allows.

    Its fields are immutable, so a shallow copy is independent.
    """

    def __init__(self, answer: Value, reach: Reach) -> None:
        self._reach = reach
        self._level: _Level | None = None
        self._outline: str | None = ""  # the open brackets, each with its item's number or its keys so far
        self._value: Value | None = answer  # that is due or under way; None for a key
        self._scalar: str | None = ""  # its text so far
        self._count = 0  # in a string, its characters, and elsewhere the white space at the end
        self._bounds: tuple[float, float] | None = None  # of the length, in a plain string
        self._is_empty = False  # only white space has followed an opening bracket
        self._in_string = self._escaped = False
        self._partial = b""  # the start of a character

    def key(self) -> Key | None:
        if self._outline is None or self._scalar is None or self._partial or self._escaped:
            return None
        count, bounds = self._count, self._bounds
        if bounds and bounds[0] <= count < bounds[1] - self._reach.characters:
            count = _FAR
        return self._outline, self._scalar, count, self._is_empty

    def read(self, data: bytes) -> bool:
        """Returns whether that changed nothing, as whole characters do in a string of any length."""
        is_open = self._bounds == _ANY_LENGTH and not (self._partial or self._escaped)
        pieces, self._partial = _split(self._partial + data)
        for piece in pieces:
            if self._in_string:
                self._read_string(piece)
            elif piece[0] in " \t\n":
                if self._scalar != "" and self._value:
                    self._scalar = _FINISHED
                self._count += len(piece)
            else:
                self._count, self._is_empty = 0, piece in "[{"
                self._read_syntax(piece)
        return is_open and not (self._partial or self._escaped or '"' in pieces)

    def _read_syntax(self, piece: str) -> None:
        if piece in "[{":
            self._open(piece)
        elif piece in "]},:":
            if self._level:
                self._punctuate(self._level, piece)
        else:
            self._in_string = piece == '"'
            self._bounds = _plain_bounds(self._value) if self._in_string and self._value else None
            self._spell(_PLAIN if self._bounds else piece)

    def _read_string(self, piece: str) -> None:
        if not self._bounds:
            self._spell(piece)
        if self._escaped:
            self._escaped = False
            self._count += len(piece)
            if piece[0] == "u":  # how such escapes count is llguidance's affair
                self._scalar = None
        elif piece == "\\":
            self._escaped = True
        elif piece == '"':
            self._in_string, self._bounds, self._count = False, None, 0
            if self._value:
                self._scalar = _FINISHED
        else:
            self._count += len(piece)

    def _spell(self, piece: str) -> None:
        scalar = self._scalar
        self._scalar = scalar + piece if scalar is not None and len(scalar) < _MAX_SCALAR else None

    def _open(self, bracket: str) -> None:
        container = _only_container(self._value, Array if bracket == "[" else Object) if self._value else None
        self._level = _Level(self._level, self._outline, container, 0)
        self._extend(bracket, None)
        self._start_item(self._level)

    def _punctuate(self, level: _Level, mark: str) -> None:
        container, key = level.container, self._scalar
        if mark == ":":
            if isinstance(container, Object) and key and "\\" not in key and key[1:-1] in container.declared:
                self._extend(key, container.declared[key[1:-1]])
            else:
                self._outline = self._value = None
        elif mark == ",":
            self._level = _Level(level.outer, level.outline, container, level.commas + 1)
            self._extend(mark, None)
            self._start_item(self._level)
        else:
            self._level, self._scalar, self._value = level.outer, _FINISHED, None
            self._outline = level.outline if level.outer else None

    def _extend(self, text: str, value: Value | None) -> None:
        outline = self._outline
        self._outline = outline + text if outline is not None and len(outline) < _MAX_OUTLINE else None
        self._value, self._scalar = value, ""

    def _start_item(self, level: _Level) -> None:
        array, index = level.container, level.commas
        if array is None:
            self._outline = None
        elif isinstance(array, Array) and level.outline is not None:
            self._outline = level.outline
            value = array.prefix[index] if index < len(array.prefix) else array.rest
            self._extend(f"[{_item_name(array, index, self._reach.commas)}", value)


@functools.lru_cache(4096)
def _split(data: bytes) -> tuple[list[str], bytes]:
    """Runs of white space, marks and runs of other characters; and the start of a character."""
    text, used = codecs.utf_8_decode(data, "replace")
    return _PIECES.findall(text), data[used:]


def _item_name(array: Array, index: int, reach: int) -> str:
    """The same for all the items from which each bound is passed, or out of reach."""
    ahead = index + reach + 2
    is_near = index < array.min_count <= ahead or (array.max_count is not None and array.max_count <= ahead)
    if is_near or index < len(array.prefix):
        return str(index)
    return "<" if index < array.min_count else ">"


def _only_container(value: Value, kind: type[Array | Object]) -> Array | Object | None:
    """The one option that an opening bracket can begin."""
    options = [one for one in value.options if isinstance(one, kind)]
    has_constants = any(isinstance(one, list | tuple | dict) for one in _constants(value))
    return options[0] if len(options) == 1 and not has_constants else None


def _plain_bounds(value: Value) -> tuple[float, float] | None:
    """The least and the greatest length, if nothing else is asked of a string."""
    schemas = [one.schema for one in value.options if isinstance(one, Scalar) and one.schema.get("type") == "string"]
    if len(schemas) != 1 or schemas[0].keys() - _PLAIN_KEYWORDS or any(isinstance(x, str) for x in _constants(value)):
        return None
    return schemas[0].get("minLength", 0), schemas[0].get("maxLength", math.inf)


def _constants(value: Value) -> list[object]:
    return [item for one in value.options if isinstance(one, Scalar) for item in one.schema.get("enum", ())]
