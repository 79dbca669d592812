"""A schema's grammar admits the valid answers, and no others. A token here is a byte, or one of a few longer ones."""

import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest

from tenon.chat.dialects.tools import Tool
from tenon.chat.structured.gbnf import MAX_CHAIN
from tenon.chat.structured.nodes import SchemaReader
from tenon.chat.structured.validation import violation
from tenon.errors import TenonError
from tenon.frontend.grammar import Compiler, grammar_of

TOKENS = [
    *(bytes([byte]) for byte in range(256)),
    b"[[",
    b'["',
    b'",',
    b'","',
    b'"]',
    b"],[",
    b"1,",
    b",1",
    b"ab",
    b" 1",
]
END = len(TOKENS)
TOKENIZER = SimpleNamespace(
    controls={"</s>": SimpleNamespace(id=END)}, token_bytes=TOKENS.__getitem__, encode=lambda text: [*text.encode()]
)
COMPILER = Compiler(TOKENIZER, END + 1, [END])
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def compiled(schema):
    lark, answer = grammar_of("json_schema", schema)
    return COMPILER.compile(lark, "json_schema", answer=answer)


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()


def accepts(start, value):
    """Bytes are the answer's own text."""
    matcher = start.copy()
    for token in [*(value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()), END]:
        if token not in allowed(matcher):
            return False
        matcher.consume(token)
    return True


def wander(start, seed):
    rng, matcher, text = random.Random(seed), start.copy(), b""
    while (token := rng.choice(sorted({*allowed(matcher)} - {*b" \t\n"}) or allowed(matcher))) != END:
        matcher.consume(token)
        text += TOKENS[token]
    return json.loads(text)


def record(keys, required="", **more):
    return {"type": "object", "properties": dict.fromkeys(keys, INTEGER), "required": list(required), **more}


def closed(keys, required="", **more):
    return record(keys, required, additionalProperties=False, **more)


@pytest.mark.parametrize(
    ("schema", "holds"),
    [
        (closed("abc"), lambda keys: True),
        (closed("abc", "b"), lambda keys: "b" in keys),
        (closed("abc", "ac"), lambda keys: keys.replace("b", "") == "ac"),
        (closed("abc", minProperties=1), lambda keys: len(keys) >= 1),
        (closed("abc", minProperties=2), lambda keys: len(keys) >= 2),
        (closed("abc", maxProperties=1), lambda keys: len(keys) <= 1),
        (closed("abc", "a", minProperties=2, maxProperties=2), lambda keys: "a" in keys and len(keys) == 2),
        (record("a", maxProperties=2), lambda keys: len(keys) <= 2),
        (record("", minProperties=2), lambda keys: len(keys) >= 2),
        (closed("abc", dependencies={"a": ["b", "c"]}), lambda keys: "a" not in keys or len(keys) == 3),
        (closed("abc", oneOf=[{"required": ["a"]}, {"required": ["b"]}]), lambda keys: ("a" in keys) != ("b" in keys)),
        (closed("abc", **{"not": {"required": ["a", "b"]}}), lambda keys: not {"a", "b"} <= set(keys)),
        ({"oneOf": [closed("ab"), closed("bc")]}, lambda keys: ("a" in keys) != ("c" in keys)),
    ],
)
def test_every_order_of_keys(schema, holds):
    matcher = compiled(schema)
    for keys in ("".join(some) for count in range(4) for some in itertools.product("abc", repeat=count)):
        text = ("{" + ",".join(f'"{key}":1' for key in keys) + "}").encode()
        if len(set(keys)) == len(keys):
            assert accepts(matcher, text) == holds(keys), keys
        elif keys.count("a") > 1 or "additionalProperties" in schema:
            assert not accepts(matcher, text), keys


def test_more_optional_keys_than_bits():
    keys = [f"k{n}" for n in range(70)]
    matcher = compiled(closed(keys, ["k3", "k69"]))
    assert accepts(matcher, {"k68": 1, "k3": 1, "k0": 1, "k69": 1, "k67": 1})
    assert not accepts(matcher, {"k68": 1, "k3": 1})
    assert not accepts(matcher, b'{"k68":1,"k3":1,"k69":1,"k68":1}')


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


KIND = {"properties": {"kind": {"enum": ["a", "b"]}, "n": INTEGER}, "required": ["kind"], "type": "object"}
UUID4 = "0f8fad5b-d9cb-469f-a165-70867728950e"
CASES = {
    "unique numbers": (unique({"type": "number"}), [[1, 11, 1.5], []], [[1, 1, 1], [1, 2, 1.0], b"[1 , 1 ]"]),
    "unique strings": (unique(STRING), [["a", "ab", 'a"', "]", ","]], [["a", "b", "a"], ["", ""], ['"', '"']]),
    "unique objects": (unique(closed("ab")), [[{"a": 1}, {"a": 2}]], [[{"a": 1, "b": 2}, {"b": 2, "a": 1}]]),
    "unique anything": (unique({}), [[1, True, "1", [1], None]], [[None, None], [[1], [1]]]),
    "unique outside": (unique({"type": "array"}), [[[1, 1], [1]]], [[[1, 1], [1, 1]]]),
    "unique inside": ({"type": "array", "items": unique(INTEGER)}, [[[1], [1]]], [[[1], [2, 2]]]),
    "not unique": ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
    "unknown format": ({"type": "string", "format": "path", "maxLength": 3}, ["a/b"], ["a/bc", 1]),
    "uuid4": ({"type": "string", "format": "uuid4"}, [UUID4], ["x", UUID4.replace("-4", "-1")]),
    "regex": (
        {"type": "string", "format": "regex"},
        [r"^(a|[^b-]+?)\.\d{2,4}$", "[a-z0-9_]*"],
        ["*", "\\", "(", "[z-a]"],
    ),
    "no quotes": ({"type": "string", "pattern": r'^[^-"]*[^\\]$'}, ['\\\n"', "é"], ['"a', "-a", "a\\"]),
    "iri": ({"type": "string", "format": "iri"}, ["http://é.fr/a?b#c"], ["no scheme"]),
    "uri-reference": ({"type": "string", "format": "uri-reference"}, ["../a?b#c", "http://a.b/c"], ["a b"]),
    "inherited order": ({"allOf": [record("a", "a")], **record("b", "b")}, [{"a": 1, "b": 1}], [{"b": 1}]),
    "unset keywords": ({"type": None, "required": None, "enum": None, "items": INTEGER}, [[1], {}], [[""]]),
    "nested order": ({"type": "array", "items": closed("ab")}, [[{"b": 1, "a": 1}]], [[{"c": 1}]]),
    "free keys": (record("ab", "a"), [{"b": 1, "a": 1, "x\n": ""}], [{"a": 1, "b": ""}, rb'{"a":1,"\u0062":""}']),
    "patterns": (
        {
            "type": "object",
            "patternProperties": {"^a|z$": INTEGER, "b": {"minimum": 5}},
            "additionalProperties": STRING,
        },
        [{"a": 1, "yz": 1, "ab": 5, "za": ""}],
        [{"a": ""}, {"yz": ""}, {"ab": 1}, {"c": 1}],
    ),
    "key names": ({"propertyNames": {"pattern": "^a", "maxLength": 2}}, [{"ab": 1}], [{"b": 1}, {"abc": 1}]),
    "listed keys": ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]),
    "tuple": (
        {"type": "array", "items": [INTEGER, STRING], "additionalItems": False, "minItems": 1},
        [[1], [1, ""]],
        [[], [""], [1, "", 1]],
    ),
    "prefix": ({"prefixItems": [STRING], "items": INTEGER, "minItems": 2, "maxItems": 3}, [["", 1, 1]], [[""], [1, 1]]),
    "overlapping constants": ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, [1, 3], [2]),
    "overlapping ranges": ({"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
    "overlapping arrays": ({"type": "array", "oneOf": [{"items": INTEGER}, {"items": STRING}]}, [[1], [""]], [[]]),
    "untyped branches": ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}], [1, "", None, []]),
    "if": (
        KIND | {"if": {"properties": {"kind": {"const": "a"}}}, "then": {"required": ["n"]}},
        [{"kind": "a", "n": 1}, {"kind": "b"}],
        [{"kind": "a"}],
    ),
    "enum and more": ({"enum": ["a", "bcd", 1], "type": "string", "maxLength": 2}, ["a"], ["bcd", 1]),
    "draft 4": (
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "id": "http://example.com/a.json",
            "items": {"id": "item", "$ref": "#/definitions/n"},
            "definitions": {"n": {"type": "integer", "minimum": 1, "exclusiveMinimum": True}},
        },
        [[2]],
        [[1]],
    ),
    "anchor": ({"items": {"$ref": "#n"}, "$defs": {"n": INTEGER | {"$anchor": "n"}}}, [[1]], [[""]]),
    "recursive": (closed("") | {"properties": {"a": {"$ref": "#"}}}, [{"a": {"a": {}}}], [{"a": 1}]),
    "impossible property": ({"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}}}, [{}], [{"a": 1}]),
}


@pytest.mark.parametrize("name", CASES)
def test_grammar_and_check_agree_with_the_standard(name):
    schema, valid, invalid = CASES[name]
    matcher, node = compiled(schema), SchemaReader(schema, "schema").read(schema)
    for value in valid:
        assert accepts(matcher, value) and violation(value, node) is None, value
    for value in invalid:
        assert not accepts(matcher, value), value
        if name != "uri-reference":  # the check leaves this format to the grammar
            assert violation(json.loads(value) if isinstance(value, bytes) else value, node), value


@pytest.mark.parametrize(
    ("items", "count"),
    [
        ({"enum": ["a", "ab", "abc", "b"]}, 4),
        ({"type": "integer", "minimum": 1, "maximum": 12}, 12),
        ({"type": "string", "pattern": "^[ab]{2}$"}, 4),
        ({"type": ["boolean", "null"]}, 3),
    ],
)
def test_unique_items_never_lead_to_a_dead_end(items, count):
    nested = compiled({"type": "array", "items": unique(items, minItems=count), "minItems": 2, "maxItems": 2})
    for seed in range(6):
        for values in wander(nested, seed):
            assert len(values) == len(set(values)) == count


def test_a_repeat_that_cannot_be_avoided_is_an_error():
    with pytest.raises(TenonError, match="repeating an item"):
        wander(compiled(unique({"enum": ["a", "b"]}, minItems=3)), 0)


def test_pydantic_types():
    class Job(pydantic.BaseModel):
        path: Path
        id: pydantic.UUID4
        tags: set[str] = set()

    matcher = compiled(Job.model_json_schema())
    assert accepts(matcher, {"tags": ["a"], "path": "/a", "id": UUID4})
    assert not accepts(matcher, {"path": "/a", "id": UUID4, "tags": ["a", "a"]})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"oneOf": [INTEGER, {"type": "number"}]}, r"oneOf cannot be enforced.*oneOf\[0\]"),
        ({"type": "string", "not": {"const": "a"}}, "not cannot be enforced"),
        (record("a") | {"properties": {"a": STRING}, "not": {"properties": {"a": {"const": "x"}}}}, "not cannot"),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"contains": INTEGER}}}, r"\$defs.a cannot .*contains"),
        ({"$ref": "#"}, "circle"),
        ({"anyOf": [{"$ref": "#"}, STRING]}, "circle"),
        (closed("", "a") | {"properties": {"a": {"$ref": "#"}}}, "no value can meet it"),
        ({"$ref": "http://example.com/a.json"}, "not in this schema"),
        ({"type": "text"}, "not a JSON type"),
        ({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]}, "cases"),
    ],
)
def test_refusals(schema, message):
    with pytest.raises(TenonError, match=message):
        compiled(schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^(?!\.)[a-z.]+\b$"}, "a.b", ".a"),
        ({"pattern": r"^\d$"}, "1", "1\n"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, 1),
        ({"contains": INTEGER, "maxContains": 1}, ["", 1], [1, 2]),
        ({"multipleOf": 0.1}, 0.3, 0.35),
        ({"type": "string", "nullable": True}, None, 1),
        ({"allOf": [record("a")], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    ],
)
def test_a_finished_call_is_checked(schema, good, bad):
    tool = Tool("f", {"properties": {"x": schema}})
    assert tool.enforceable().arguments().options
    tool.check(json.dumps({"x": good}))
    with pytest.raises(TenonError, match=r"called 'f' with arguments that break \w+ at parameters.properties.x"):
        tool.check(json.dumps({"x": bad}))


def test_endless_backtracking_is_given_up():
    with pytest.raises(TenonError, match="cannot be checked"):
        Tool("f", {"properties": {"x": {"pattern": r"^(?=(a|aa)+\1$)"}}}).check(json.dumps({"x": "a" * 80 + "b"}))


def test_a_chain_of_gbnf_rules():
    def chain(length):
        return "root ::= r1\n" + "".join(f'r{n} ::= "a" r{n + 1}?\n' for n in range(1, length)) + f'r{length} ::= "b"'

    assert accepts(COMPILER.compile(grammar_of("grammar", chain(1000)).lark, "grammar"), b"aaa")
    with pytest.raises(TenonError, match="chain of more than"):
        grammar_of("grammar", chain(MAX_CHAIN + 1))


def test_a_long_chain_overflows_no_stack():
    lark = "start: R0\n" + "".join(f"R{n}: /[ab]/ R{n + 1}?\n" for n in range(20_000)) + 'R20000: "b"'
    assert accepts(COMPILER.compile(lark, "grammar"), b"aaa")
