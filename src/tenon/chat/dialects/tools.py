"""Declared tools, and the little that dialects must know of JSON Schema."""

import re
from dataclasses import dataclass
from typing import Any

from tenon.chat.messages import clean_tools

Schema = dict[str, Any]

# Keywords that describe a value and do not restrict it.
ANNOTATIONS = frozenset({
    "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description", "example", "examples",
    "nullable", "readOnly", "title", "writeOnly",
})  # fmt: skip
_BEYOND_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # lookaround, back references and word boundaries
_MAX_ALTERNATIVES = 256  # references can loop, or double at every step


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    def enforceable(self) -> "Tool":
        """Unless it is strict, without the patterns that a grammar cannot follow."""
        return self if self.strict else Tool(self.name, _without_hard_patterns(self.parameters))

    def resolve(self, schema: object) -> Schema:
        """`schema`, or what it refers to if it is nothing but a reference into this tool's parameters."""
        for _ in range(16):
            if not isinstance(schema, dict):
                return {} if schema else {"enum": []}
            if keywords(schema) == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
                schema = schema["allOf"][0]
            elif keywords(schema) == {"$ref"} and (target := self._target(schema["$ref"])) is not None:
                schema = target
            else:
                return schema
        return {"allOf": [schema]}

    def alternatives(self, schema: object) -> list[Schema]:
        """`schema` taken apart at each `anyOf` and each list of types."""
        found: list[Schema] = []
        pending = [schema]
        for _ in range(_MAX_ALTERNATIVES):
            if not pending:
                return found
            one = self.resolve(pending.pop(0))
            if keywords(one) == {"anyOf"} and isinstance(one["anyOf"], list):
                pending += one["anyOf"]
            elif isinstance(one.get("type"), list):
                pending += [one | {"type": kind} for kind in one["type"]]
            else:
                found.append(one)
        return [self.resolve(schema)]

    def types(self, schema: object) -> set[str]:
        """The JSON types that `schema` declares. Empty if it leaves the type open."""
        types = set()
        for one in self.alternatives(schema):
            branches = [branch for key in ("oneOf", "anyOf", "allOf") for branch in _list(one.get(key))]
            for branch in [one, *(each for other in branches for each in self.alternatives(other))]:
                if (values := constants(branch)) is not None:
                    types |= {type_of(value) for value in values}
                elif isinstance(branch.get("type"), str):
                    types.add(branch["type"])
                if branch.get("nullable") is True:
                    types.add("null")
        return types

    def parameter(self, key: str) -> object:
        """The schema of one argument."""
        root = self.resolve(self.parameters)
        for one in [root, *(branch for name in ("oneOf", "anyOf", "allOf") for branch in _list(root.get(name)))]:
            if key in (declared := properties(self.resolve(one))):
                return declared[key]
        return root.get("additionalProperties") or {}

    def has_shape(self, value: object, schema: object) -> bool:
        """Whether every key is where the schema expects it. A hint for mending a call, not a validator."""
        one = self.resolve(schema)
        if isinstance(value, list):
            return all(self.has_shape(item, one.get("items", {})) for item in value)
        if not isinstance(value, dict) or not (declared := properties(one)):
            return True
        return all(key in declared and self.has_shape(item, declared[key]) for key, item in value.items())

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        target: object = self.parameters
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


Tools = dict[str, Tool]


def read_tools(tools: object) -> Tools:
    """From OpenAI's list of function descriptions."""
    functions = [tool["function"] for tool in clean_tools(tools) or []]
    return {
        function["name"]: Tool(
            function["name"],
            function.get("parameters") or {"type": "object", "properties": {}},
            function.get("strict") is True,
        )
        for function in functions
    }


def keywords(schema: Schema) -> set[str]:
    return {key for key in schema if key not in ANNOTATIONS and not str(key).startswith("x-")}


def properties(schema: Schema) -> dict[str, Any]:
    declared = schema.get("properties")
    return {str(key): value for key, value in declared.items()} if isinstance(declared, dict) else {}


def constants(schema: Schema) -> list[Any] | None:
    """The values that an `enum` or a `const` allows."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def type_of(value: object) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _without_hard_patterns(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_hard_patterns(item) for item in value]
    if not isinstance(value, dict):
        return value
    hard = isinstance(value.get("pattern"), str) and _BEYOND_REGULAR.search(value["pattern"])
    return {key: _without_hard_patterns(item) for key, item in value.items() if not (hard and key == "pattern")}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
