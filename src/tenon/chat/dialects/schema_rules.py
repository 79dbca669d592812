"""Grammar rules for arguments in the dialects that do not write them as JSON, where `%json` cannot help."""

import re
from collections.abc import Callable

from tenon.chat.dialects.lark import OBJECT_KEYWORDS, Lark, either, is_closed, literal
from tenon.chat.dialects.tools import Schema, Tool, constants, keywords, properties
from tenon.errors import TenonError

FREE_KEY = r"/[A-Za-z_][A-Za-z0-9_.\-]*/"  # for an object that declares no keys
_STRING_KEYWORDS = frozenset({"type", "enum", "const", "minLength", "maxLength", "pattern"})
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # JSON Schema's meaning; llguidance's takes in all scripts


def is_plain_string(schema: Schema) -> bool:
    """Whether `string_shape` can express all that `schema` demands."""
    values = constants(schema)
    if values is not None:
        return bool(values) and all(isinstance(value, str) for value in values)
    return schema.get("type") == "string" and keywords(schema) <= _STRING_KEYWORDS


def string_shape(schema: Schema) -> str:
    """An expression for the string's bare text, with no quotes or escapes."""
    if (values := constants(schema)) is not None:
        return either(map(literal, values))
    shape = f"/(?s:.{bounds(schema, 'minLength', 'maxLength')})/"
    return f"({shape} & {_pattern(schema['pattern'])})" if "pattern" in schema else shape


def bounds(schema: Schema, least_key: str, most_key: str) -> str:
    least, most = schema.get(least_key, 0), schema.get(most_key)
    if not all(type(count) is int and 0 <= count < 2**31 for count in (least, most or 0)):
        raise TenonError(f"A tool's {least_key} and {most_key} must be whole numbers from 0. Fix its parameters.")
    return "*" if least == 0 and most is None else f"{{{least},{'' if most is None else most}}}"


def _pattern(pattern: object) -> str:
    """A schema's pattern may match anywhere in a string, whereas a lexeme is matched whole."""
    if not isinstance(pattern, str):
        raise TenonError(f"A tool's pattern must be a string, not {pattern!r:.40}. Fix its parameters.")
    atoms = re.findall(r"\\.|.", pattern, re.DOTALL)
    written, anchors, in_class = [], set(), False
    for atom in atoms:
        in_class = atom == "[" or (in_class and atom != "]")
        if atom[-1] in "/\n\r" or atom == "\\":  # any of these could end the grammar's own /.../
            written.append(f"\\x{ord(atom[-1]):02x}")
        elif atom in ("^", "$") and not in_class:
            anchors.add(atom)  # an anchor in one branch then holds for all, which only narrows the choice
        else:
            written.append(_ASCII_CLASSES.get(atom, atom))
    before, after = ("" if anchor in anchors else "(?s:.*)" for anchor in "^$")
    return f"/{before}(?:{''.join(written)}){after}/"


def members(schema: Schema, sort_keys: bool) -> list[tuple[str, object, bool]]:
    """(key, schema, required) for each key that an object declares or requires."""
    required = schema.get("required")
    required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
    declared = properties(schema)
    declared |= {key: schema.get("additionalProperties", {}) for key in required if key not in declared}
    keys = sorted(declared, key=str.lower) if sort_keys else list(declared)
    return [(key, declared[key], key in required) for key in keys if declared[key] is not False]


def free_members(schema: Schema) -> object | None:
    """The schema of the values, if the model may choose the keys."""
    if is_closed(schema) or members(schema, False):
        return None
    values = schema.get("additionalProperties", {})
    return None if values is False else values


def parameters_rule(lark: Lark, tool: Tool, banned: str, parameter: Callable[[str, object], str]) -> str:
    """One element for each argument. `parameter` is given an expression for the key, and the value's schema."""
    options = []
    for schema in tool.alternatives(tool.parameters):
        if tool.strict and (beyond := keywords(schema) - OBJECT_KEYWORDS):
            raise TenonError(
                f"The strict tool {tool.name!r} has {min(beyond)!r} at the top of its parameters, which cannot be "
                "enforced in this model's syntax. Move it into a property, or leave strict out."
            )
        elements = []
        for key, value, required in members(schema, lark.sort_keys):
            if not key or re.search(banned, key):
                raise TenonError(f"This model cannot write the parameter {key!r:.80} of {tool.name!r}. Rename it.")
            elements.append(f"({parameter(key, value)}){'' if required else '?'}")
        if (values := free_members(schema)) is not None:
            elements.append(f"({parameter('', values)})*")
        options.append(" ".join(elements) or '""')
    return lark.rule(either(options))


def key_rule(lark: Lark, key: str, then: str) -> str:
    """A key, or any key if it is empty, as one lexeme with the text after it: one key may begin another."""
    return literal(key + then) if key else lark.rule(f"{FREE_KEY} {literal(then)}", "KEY")
