"""A mask from the cache is the one that llguidance would have made."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from llguidance import LLParserLimits

from tenon.frontend import grammar, mask_cache
from tenon.frontend.grammar import Compiler, grammar_of

LONGER = [
    *(" " * 19, "\n\t", "[[", "[{", '{"', '["', '[""', "[]", "{}", "]]", "}]", "]}", "},", "},{", '},{"', "],[", ",,"),
    *('":', '":"', '": "', '":[', '":{"', '",', '","', '"]', '"}', '"},', 'a"', 'ab",', 'abc"}', '""', ' "'),
    *("ab", "abc", "abcde", "a b", "é", "日本", "\\n", '\\"', "\\\\", "\\u00", "\\u0001", '\\",', "1,", ",1"),
    *('"a', '"b"', "1,1,1,1", "1,1]", "],", "12", " 1"),
    *("true", "null", "null,", "ru", "name", "am", "{x>[", ">", ">{", '>\n["'),
]  # fmt: skip
TOKENS = [*(bytes([byte]) for byte in range(256)), *map(str.encode, LONGER)]
END = len(TOKENS)


def encode(text):
    """The longest token each time, but bytes after a leading space: what is forced depends on the token before."""
    data, ids = text.encode(), []
    while data and not (ids and text[0] == " "):
        ids.append(max((id for id, one in enumerate(TOKENS) if data.startswith(one)), key=lambda id: len(TOKENS[id])))
        data = data[len(TOKENS[ids[-1]]) :]
    return [*ids, *data]


TOKENIZER = SimpleNamespace(controls={"</s>": SimpleNamespace(id=END)}, token_bytes=TOKENS.__getitem__, encode=encode)
LIKELY = {*range(256, END + 1), *b'[]{},:"\\ \n1ab\xc3\xa9'}
DIGIT = {"type": "integer", "minimum": 1, "maximum": 12}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def record(required="", closed=True, **properties):
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": not closed}


def string(**more):
    return {"type": "string", **more}


def integer(**more):
    return {"type": "integer", **more}


SCHEMAS = {
    "records": array(record("ab", a=string(maxLength=6), b={"type": "boolean"}, name=DIGIT), minItems=2),
    "counts": array(DIGIT, minItems=9, maxItems=22),
    "nested counts": array(array(DIGIT, maxItems=7), minItems=7, maxItems=9),
    "prefix": array(DIGIT, prefixItems=[string(), {"type": "null"}, array(DIGIT)], minItems=2),
    "lengths": record("ab", a=string(minLength=30, maxLength=70), b={"type": ["string", "null"], "minLength": 3}),
    "open strings": array(record("ab", a=string(), b=array(string(), maxItems=9)), minItems=3, maxItems=12),
    "listed": array({"enum": ["name", "nab", 'a"b', 1, 12]}, minItems=4),
    "pattern": array(string(pattern="^a+b?c$"), minItems=4),
    "string or constant": array({"anyOf": [string(maxLength=2), {"const": "abcde"}]}, minItems=9),
    "two strings": array({"anyOf": [string(maxLength=1), string(pattern="^a{2,4}$")]}, minItems=9),
    "two kinds": array({"anyOf": [record("ab", a={"const": 1}, b=DIGIT), record("ab", a=DIGIT, b=string()), DIGIT]}),
    "constants": array({"anyOf": [{"enum": [[1, "a"], {"a": 1}]}, array({"type": "null"}), record(b=DIGIT)]}),
    "free keys": array(record("a", closed=False, a=DIGIT, b=string()) | {"maxProperties": 3}),
    "odd keys": record(**{'a"': DIGIT, "a\\": string(), "": array(DIGIT), "a b": {"type": "null"}, "[": DIGIT}),
    "recursive": record(a={"$ref": "#"}, b=array({"$ref": "#"}, maxItems=2)),
    "numbers": array({"type": "number"}, prefixItems=[{"type": "integer"}, {"type": "number", "maximum": 12.1}]),
    "ranges": array(record("ab", a=integer(minimum=-121, exclusiveMaximum=1200), b=integer(exclusiveMinimum=111.5))),
    "other numbers": array(
        {"anyOf": [integer(minimum=0, maximum=999), {"const": 1211}]}, prefixItems=[integer(multipleOf=7)] * 3
    ),
    "unique": array(string(maxLength=2), uniqueItems=True, minItems=2),
}


def wander(cached, plain, seed):
    """A random reply, before each token of which both matchers allow the same."""
    rng, text = random.Random(seed), b""
    for _ in range(200):
        assert cached.mask().tobytes() == plain.mask().tobytes(), text
        allowed = np.flatnonzero(np.unpackbits(plain.mask().view(np.uint8), bitorder="little")).tolist()
        if (token := rng.choice(sorted(LIKELY.intersection(allowed)) or allowed)) == END:
            break
        cached = cached.copy() if rng.random() < 0.05 else cached
        cached.consume(token)
        plain.consume(token)
        text += TOKENS[token]


def compare(lark, answer, replies):
    compiler = Compiler(TOKENIZER, END + 1, [END])
    cached, plain = compiler.compile(lark, "test", "one", answer), compiler.compile(lark, "test", "other")
    for seed in range(replies):
        wander(cached.copy(), plain.copy(), seed)
    return compiler._masks.masks


@pytest.mark.parametrize("replies", [3, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SCHEMAS)
def test_every_kind_of_schema(name, replies):
    assert compare(*grammar_of("json_schema", SCHEMAS[name]), replies)


PATTERNS = [
    r"^(ab|abc|a)+(, ?[0-9]{1,3})*$",
    r"([a-c]{2,4}\.|\d\[\]){3}name",
    r"(a?b?){3}(c|)+1{2,}(ab){0}\n",
    r'"([^"\\]|\\.)*"|é{2}日本.\s\p{L}\x61\W',
    r"(?:(a|b)*a(a|b){3}|[^\x00-`b-\u{10ffff}]{9})\$",
    r"(a{1,3}){2,30}b",
    r"([ab]{2}(name|1), ){12,14}[ab]{45}",
    r"[ab](name){30}[abé]{1,3} name",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_regexes(pattern):
    assert compare(*grammar_of("regex", pattern), 8)


@pytest.mark.parametrize(
    "pattern", ["(?i)a", "a*?", "a{2}{3}", "[[:alpha:]]", "[]a]", "[^]a]", "a$|b", "(a", "a)", r"\ba", "[z-a]"]
)
def test_a_regex_that_is_not_plain_is_not_followed(pattern):
    assert grammar_of("regex", pattern).answer is None


def test_replies_in_one_state_share_one_mask():
    lark, answer = grammar_of("regex", "[a-c]+1")
    start = Compiler(TOKENIZER, END + 1, [END]).compile(lark, "test", answer=answer)
    one, other = start.copy(), start.copy()
    one.consume(ord("a"))
    other.consume(TOKENS.index(b"abc"))
    assert one.mask() is other.mask()
    for _ in range(1000):
        one.consume(ord("b"))
    assert one.mask() is other.mask() and len(one._tokens) == 1


def test_brackets_in_reasoning_or_in_a_string_do_not_begin_the_answer():
    lark, answer = grammar_of("json_schema", SCHEMAS["prefix"])
    assert compare(f"start: THOUGHT /\\n/? answer\nTHOUGHT: /[^>]*>/\nanswer: %lark {{\n{lark}\n}}", answer, 40)
    assert not compare(*grammar_of("json_schema", {"anyOf": [string(), array(DIGIT)]}), 10)


def masks_made(compiler, owner, value):
    """How many masks llguidance has to make for a reply."""
    schema = array(record("ab", a=string(), b=string(maxLength=9)), minItems=50)
    return masks_made_for(compiler, grammar_of("json_schema", schema), json.dumps(value, indent=1)[:-1], owner)


def masks_made_for(compiler, grammar, text, owner=""):
    matcher, made = compiler.compile(grammar.lark, "test", owner, grammar.answer), 0
    for token in encode(text):
        matcher.consume(token)
        made += matcher._mask is None
        matcher.mask()
    return made


def test_later_items_and_replies_reuse_masks_but_another_owner_does_not():
    compiler = Compiler(TOKENIZER, END + 1, [END])
    first = masks_made(compiler, "one", [{"a": "xyz", "b": "xyz"}] * 2)
    assert masks_made(compiler, "one", [{"a": "x" * length, "b": "123"} for length in range(1, 20)]) == 0
    assert masks_made(compiler, "other", [{"a": "xyz", "b": "xyz"}] * 2) == first > 0


@pytest.mark.parametrize(
    ("kind", "given", "first", "later"),
    [
        ("json_schema", array(integer(minimum=0, maximum=999)), "[345,567]", "[678,   456,\n\n789]"),
        ("json_schema", array({"type": "number"}), "[3.5,4.7]", "[657.25,89.334]"),
        ("regex", r"([d-z]{2}: name,){90}", "de: name,", "xy: name," * 20),
    ],
)
def test_other_digits_blanks_and_far_counts_need_no_new_mask(kind, given, first, later):
    compiler, own = Compiler(TOKENIZER, END + 1, [END]), grammar_of(kind, given)
    assert masks_made_for(compiler, own, first) > 0 == masks_made_for(compiler, own, later)


def compare_texts(lark, answer, texts):
    compiler = Compiler(TOKENIZER, END + 1, [END])
    starts = compiler.compile(lark, "test", "one", answer), compiler.compile(lark, "test", "other")
    for text in texts:
        cached, plain = (start.copy() for start in starts)
        for token in encode(text):
            cached.consume(token)
            plain.consume(token)
            assert cached.mask().tobytes() == plain.mask().tobytes(), text


@pytest.mark.parametrize(
    ("item", "numbers"),
    [
        (integer(minimum=-50, maximum=350), range(-50, 351)),
        (integer(exclusiveMinimum=-120, exclusiveMaximum=-7.5), range(-119, -7)),
        (integer(minimum=118, exclusiveMaximum=1200), [*range(118, 140), *range(995, 1005), *range(1180, 1200)]),
        ({"type": "number"}, [0, 3, 30, 0.5, 0.05, -0.0, 1e-07, 1.5e30]),
        ({"type": "number", "maximum": 500}, [123, 1.2, 1.25]),
        ({"anyOf": [integer(minimum=0, maximum=99), {"const": 345}]}, [33, 34, 345]),
    ],
)
def test_numbers(item, numbers):
    compare_texts(*grammar_of("json_schema", array(item)), [f"[{number}" for number in numbers])


def test_counts_that_come_within_reach():
    compare_texts(*grammar_of("regex", "[ab]{60}c"), ["a" * 60, "abab" * 15])
    compare_texts(*grammar_of("regex", "(1 {50}|2 {60}|3 {55})c"), ["1" + " " * 50, "2" + " " * 60])


def test_what_follows_the_answer_is_not_named():
    lark, answer = grammar_of("json_schema", array(DIGIT))
    compare_texts(
        f"start: answer /(,| )a?b?1/\nanswer: %lark {{\n{lark}\n}}", answer, ["[1]", "[],ab1", "[1],a1", "[2] b1"]
    )


def test_a_long_run_of_hits_does_not_exhaust_the_lexer(monkeypatch):
    monkeypatch.setattr(grammar, "LIMITS", LLParserLimits(initial_lexer_fuel=20_000, step_lexer_fuel=20_000))
    lark, answer = grammar_of("json_schema", array(string(maxLength=9000)))
    matcher = Compiler(TOKENIZER, END + 1, [END]).compile(lark, "test", answer=answer)
    for token in b'["' + b"x" * 3000 + b'"':
        matcher.consume(token)
        matcher.mask()
    assert matcher._consumed > 3000 and matcher._compile  # it never had to start afresh


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(mask_cache, "MAX_BYTES", 500)
    masks = compare(*grammar_of("json_schema", SCHEMAS["records"]), 3)
    assert 400 < sum(mask.nbytes for mask in masks.values()) <= 500
    assert all(mask.base is None for mask in masks.values())


def test_so_is_the_forced_text_that_it_keeps(monkeypatch):
    monkeypatch.setattr(mask_cache, "MAX_MASKS", 3)
    compiler = Compiler(TOKENIZER, END + 1, [END])
    masks_made_for(compiler, grammar_of("regex", "([xy]name){6}"), "xname" * 6)
    assert len(compiler._masks.forced) == 3
