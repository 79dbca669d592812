"""Reads along in a JSON answer, and names the state that its grammar is in. llguidance does not show its own.

Two texts have one key only if the rules of json_rules.py allow the same tokens after both. A key leaves out what those
rules forget: finished values, earlier white space, the characters of a plain string, most digits of a plain number, and
counts that are out of any token's reach of their bounds. Where the rules may remember more, as between two kinds of
object, there is no key.
"""

import codecs
import functools
import math
import numbers
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tenon.chat.structured.json_rules import MAX_BLANKS
from tenon.chat.structured.values import Array, Object, Scalar, Value

Key = tuple[str, str, int, bool]

_PIECES = re.compile(r'[ \t\n]+|[^ \t\n"\\\[\]{},:]+|.')
_PLAIN_KEYWORDS = {"type", "minLength", "maxLength"}
_RANGE_KEYWORDS = {"type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_NUMBER_STARTS = frozenset("-0123456789")
_DIGITS = re.compile("[1-9][0-9]*")
_MAX_EXACT = 2**53  # llguidance rounds a larger bound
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

    __slots__ = (
        "_bounds", "_count", "_escaped", "_has_ended", "_in_string", "_level", "_may_be_empty", "_outline", "_partial",
        "_reach", "_scalar", "_value",
    )  # fmt: skip

    def __init__(self, answer: Value, reach: Reach) -> None:
        self._reach = reach
        self._level: _Level | None = None
        self._outline: str | None = ""  # the open brackets, each with its item's number or its keys so far
        self._value: Value | None = answer  # that is due or under way; None for a key
        self._scalar: str | None = ""  # its text so far
        self._count = 0  # in a string, its characters, and elsewhere the white space at the end
        self._bounds: tuple[float, float] | None = None  # of the length, in a plain string
        self._may_be_empty = False  # only white space has followed the bracket of a container that needs no item
        self._in_string = self._escaped = self._has_ended = False
        self._partial = b""  # the start of a character

    def key(self) -> Key | None:
        scalar, count, bounds = self._scalar, self._count, self._bounds
        if self._outline is None or scalar is None or self._partial or self._escaped:
            return None
        if bounds and bounds[0] <= count < bounds[1] - self._reach.characters:
            count = _FAR
        elif scalar and scalar[0] in _NUMBER_STARTS and self._value:
            scalar = _number_name(self._value, scalar)
        return self._outline, scalar, count, self._may_be_empty

    @property
    def blanks_left(self) -> int:
        return MAX_BLANKS - self._count

    def roomier_keys(self) -> Iterator[Key]:
        """Those of the states that allow the same tokens, and also some that start with more than `blanks_left`.

        With none left, text may be forced. An empty container has room for more than one run of white space.
        """
        if (key := self.key()) and not (self._in_string or self._may_be_empty) and self.blanks_left > 0:
            for count in reversed(range(self._count)):
                yield key[0], key[1], count, False

    def read(self, data: bytes) -> bool:
        """Returns whether that changed nothing, as whole characters do in a string of any length."""
        if self._has_ended:
            self._outline = None
            return False
        if not self._in_string and data.isspace():
            self._read_blanks(len(data))
            return False
        is_open = self._bounds == _ANY_LENGTH and not (self._partial or self._escaped)
        pieces, self._partial = _split(self._partial + data)
        for piece in pieces:
            if self._in_string:
                self._read_string(piece)
            elif self._has_ended:
                self._outline = None
            elif piece[0] in " \t\n":
                self._read_blanks(len(piece))
            else:
                self._count, self._may_be_empty = 0, False
                self._read_syntax(piece)
        return is_open and not (self._partial or self._escaped or '"' in pieces)

    def _read_blanks(self, count: int) -> None:
        if self._scalar != "" and self._value:
            self._scalar = _FINISHED
        self._count += count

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
        self._may_be_empty = container is None or not _needs_items(container)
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
            self._outline, self._has_ended = level.outline, level.outer is None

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
    has_constants = len(value.options) > 1 and any(isinstance(one, list | tuple | dict) for one in _constants(value))
    return options[0] if len(options) == 1 and not has_constants else None


def _needs_items(container: Array | Object) -> bool:
    return container.min_count > 0 or (isinstance(container, Object) and bool(container.required))


def _plain_bounds(value: Value) -> tuple[float, float] | None:
    """The least and the greatest length, if nothing else is asked of a string."""
    schema = _only_schema(value, ("string",), str)
    if schema is None or not schema.keys() <= _PLAIN_KEYWORDS:
        return None
    return schema.get("minLength", 0), schema.get("maxLength", math.inf)


def _number_name(value: Value, text: str) -> str:
    """The same for beginnings of a number that the same digits can follow.

    In a range, those are the ones of one sign and length that compare alike with the start of each bound, and with 0.
    """
    schema = _only_schema(value, ("integer", "number"), numbers.Number)
    if schema is None or not schema.keys() <= _RANGE_KEYWORDS:
        return text
    if not (bounds := [bound for keyword, bound in schema.items() if keyword != "type"]):
        return _DIGITS.sub("1", text)
    if schema["type"] == "number" or max(map(abs, bounds)) >= _MAX_EXACT:
        return text
    digits = text.removeprefix("-")
    starts = [str(abs(int(bound)))[: len(digits)] for bound in (0, *bounds)]
    orders = "".join(["=" if digits == start else "<" if digits < start else ">" for start in starts])
    return f"{text[0] == '-'}{len(digits)}{orders}"


def _only_schema(value: Value, types: tuple[str, ...], constants: type) -> dict[str, Any] | None:
    """That of the one option of these types, unless a constant of the same kind is listed too."""
    schemas = [one.schema for one in value.options if isinstance(one, Scalar) and one.schema.get("type") in types]
    if len(value.options) > 1 and any(isinstance(one, constants) for one in _constants(value)):
        return None
    return schemas[0] if len(schemas) == 1 else None


def _constants(value: Value) -> list[object]:
    return [item for one in value.options if isinstance(one, Scalar) for item in one.schema.get("enum", ())]
