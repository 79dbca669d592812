"""Grammar rules for the values of a schema, written as JSON. A subclass can write them in another syntax."""

import json
from collections.abc import Callable
from typing import Any

from tenon.chat.structured.members import MAX_REQUIRED_IN_ANY_ORDER, Members
from tenon.chat.structured.rules import NEVER, Rules, literal, scalar_rule, separated
from tenon.chat.structured.unique import capture_name
from tenon.chat.structured.values import Array, Object, Scalar, Value

MAX_BLANKS = 40  # in a row, or a small model may write blank lines for ever
_BLANK = rf"[ \t\n]{{0,{MAX_BLANKS}}}"
_PLAIN_KEY = r'/[^"\\\x00-\x1f\x7f]*/'
_ANY_KEY = r'/([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*/'  # each key has one encoding, so a declared one can be ruled out


def answer_grammar(answer: Value) -> str:
    """Lark for a JSON answer. Its required keys keep their order, which may put reasons first.

    cursor.py relies on what these rules remember of a text, and on the white space that they allow after each mark.
    """
    rules = Rules()
    return rules.source(JsonRules(rules, spacious=True, in_order=True).rule(answer))


def members_of(option: Object, member: Callable[[str | list[str], Value], str], free: bool, in_order: bool) -> Members:
    """An object's members. `member` writes one, from a declared key or the expressions that a free key must match."""
    declared = {key: member(key, value) for key, value in option.declared.items() if value.options}
    required = [key for key in declared if key in option.required]
    loose = [key for key in required if not (in_order and key in option.ordered)][:MAX_REQUIRED_IN_ANY_ORDER]
    if len(required) == 1:
        loose = []  # there is only one order, and its rule is simpler
    return Members(
        ordered=[declared[key] for key in required if key not in loose],
        required=[declared[key] for key in loose],
        optional=[one for key, one in declared.items() if key not in option.required],
        free=[member(demands, value) for demands, value in option.free if free and value.options],
        min_count=option.min_count,
        max_count=option.max_count,
    )


class JsonRules:
    """Writes the rules for values into `rules`."""

    def __init__(self, rules: Rules, spacious: bool = False, in_order: bool = False) -> None:
        """Unless `spacious` is set, the only white space is one optional space after a comma or a colon."""
        self._rules = rules
        self._in_order = in_order
        self._before, self._after = (_BLANK, _BLANK) if spacious else ("", " ?")
        self._names: dict[Value, str] = {}
        self._unwritten: list[Value] = []

    def rule(self, value: Value) -> str:
        name = self._name(value)
        self._write()
        return name

    def arguments(self, value: Value) -> str:
        """A rule for a tool's arguments. JSON Schema allows undeclared keys, but no tool wants any unless it says
        so."""
        options = [self._object(one, one.invites_keys) for one in value.options if isinstance(one, Object)]
        self._write()
        return self._rules.rule(" | ".join(filter(None, options)) or NEVER)

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._rules.new_name()
            self._unwritten.append(value)
        return self._names[value]

    def _write(self) -> None:
        while self._unwritten:
            value = self._unwritten.pop()
            options = self._scalars([one.schema for one in value.options if isinstance(one, Scalar)])
            options += [self._array(one) for one in value.options if isinstance(one, Array)]
            objects = (self._object(one, self._has_free_keys(one)) for one in value.options if isinstance(one, Object))
            self._rules.define(self._names[value], " | ".join([*options, *filter(None, objects)]) or NEVER)

    def _scalars(self, schemas: list[dict[str, Any]]) -> list[str]:
        return [self._rules.rule(scalar_rule(_any_of(schemas)))] if schemas else []

    def _array(self, array: Array) -> str:
        possible = [bool(value.options) for value in (*array.prefix, array.rest)]
        limits = [array.max_count, None if all(possible) else possible.index(False)]
        max_count = min((limit for limit in limits if limit is not None), default=None)
        prefix = array.prefix[:max_count]
        comma = self._separator(",")
        count = len(prefix)
        items = ""
        if max_count != count:
            items = separated(
                self._name(array.rest), comma, max(array.min_count - count, 1), max_count and max_count - count
            )
        for index, value in reversed(list(enumerate(prefix))):
            rest = f"({comma} {items}){'' if array.min_count > index + 1 else '?'}" if items else ""
            items = self._rules.rule(f"{self._name(value)} {rest}")
        watched = None
        if array.unique:
            items_of = [one for value in (*prefix, array.rest) for one in value.options]
            scalars = [one.schema for one in items_of if isinstance(one, Scalar)]
            containers = [{"type": "array"}] if len(scalars) < len(items_of) else []  # of which some are always left
            watched = _any_of(scalars + containers) if scalars else {}
        return self._enclose("[]", f"({items}){'' if array.min_count else '?'}" if items else "", watched)

    def _object(self, option: Object, free: bool) -> str | None:
        members = members_of(option, self._member, free, self._in_order)
        if (body := members.rule(self._rules, self._separator(","))) is None:
            return None
        watched = None
        if members.may_repeat or (members.free and option.min_count > len(option.required) + 1):
            watched = {} if members.free else {"enum": [key for key, one in option.declared.items() if one.options]}
        return self._enclose("{}", body, watched)

    def _has_free_keys(self, option: Object) -> bool:
        return True

    def _member(self, key: str | list[str], value: Value) -> str:
        if isinstance(key, str):
            written = literal(json.dumps(key, ensure_ascii=False))
        else:
            only_names = all(demand.startswith('~("') and "\\" not in demand for demand in key)
            text = " & ".join([_ANY_KEY if only_names else _PLAIN_KEY, *key])
            written = self._rules.rule(rf'"\"" ({text}) "\""', "KEY")
        return f"{written} {self._separator(':')} {self._name(value)}"

    def _separator(self, mark: str) -> str:
        return self._rules.rule(f"/{self._before}{mark}{self._after}/", "MARK")

    def _enclose(self, brackets: str, body: str, watched: dict[str, Any] | None) -> str:
        """Puts brackets round `body`. If `watched`, the schema of the items or keys, is given, none may come twice."""
        opening = literal(brackets[0])
        if watched is not None:
            name = self._rules.new_name()
            self._rules.define(f"{name}[capture={literal(capture_name(watched))}]", opening)
            # llguidance reads ahead through text that leaves no choice, and would report the capture too early.
            opening = name if self._before else f'" "? {name}'
        blank = self._rules.rule(rf"/[ \t\n]{{1,{MAX_BLANKS}}}/", "BLANK") + "?" if self._before else ""
        closing = self._rules.rule(f"/{self._before}\\{brackets[1]}/", "MARK")
        return f"{opening} {blank} {body} {closing}"


def _any_of(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
