"""A dialect's grammar, run by llguidance, admits what the model would write, and only what the parser reads back."""

import itertools
import json
import random
import re
from functools import cache

import numpy as np
import pytest
from tiny_dialects import FAMILIES, OSLO, SOME_SLOW, THINKERS, TOOLS, parse, short_template, tail_of, tool

from tenon.chat.template import ChatTemplate
from tenon.errors import TenonError
from tenon.frontend.grammar import Compiler, grammar_of

ANSWER = grammar_of("json_schema", {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}).lark
RAW_VALUES = ["qwen-xml", "deepseek", "gemma", "glm", "minimax"]
each_tokenizer = pytest.mark.parametrize("special", [True, False], ids=["controls", "added"])


@cache
def compiler(tokenizer):
    return Compiler(tokenizer, tokenizer.size, [tokenizer.controls["</s>"].id])


class Constrained:
    def __init__(self, name, tools=None, choice=None, parallel=True, answer=None, think=True, special=True):
        template = short_template(name, special)
        self.dialect, self.tail, self.tools = template.dialect, tail_of(template, think), tools
        self.tokenizer = self.dialect.tokenizer
        lark = self.dialect.grammar(self.tail, tools, choice, parallel, answer, think=think)
        self.matcher = compiler(self.tokenizer).compile(lark, "The grammar")
        self.end = self.tokenizer.controls["</s>"].id

    def allowed(self, matcher):
        return np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")).tolist()

    def accepts(self, text):
        inner = self.matcher.copy()._inner
        return inner.consume_tokens(self.tokenizer.encode_prompt(text)) and inner.is_accepting()

    def wander(self, seed):
        """A random reply, parsed. It leans towards tags and punctuation, which end things and confuse parsers."""
        rng, matcher, ids = random.Random(seed), self.matcher.copy(), []
        tags = [*self.dialect.tags(), "\n</parameter>", *'"]},0 \n']
        plan = []
        while ids[-1:] != [self.end]:
            assert len(ids) < 5000
            allowed = self.allowed(matcher)
            if not plan or plan[0] not in allowed:
                tag = self.tokenizer.encode_prompt(rng.choice([*tags, "</s>"]))
                plan = tag if tag[0] in allowed else [rng.choice(allowed)]
            ids.append(plan.pop(0))
            matcher.consume(ids[-1])
        text = b"".join(map(self.dialect.token_bytes, ids)).decode()
        return text, parse(self.dialect, self.tail, [text], self.tools)


def choose(name):
    return {"type": "function", "function": {"name": name}}


@each_tokenizer
@pytest.mark.parametrize("name", SOME_SLOW)
def test_forced_calls(name, special):
    family = FAMILIES[name]
    thought = family.thought.format("Any <text> {at all}.")
    required = Constrained(name, TOOLS, "required", special=special)
    assert required.accepts(thought + family.call)
    for wrong in (
        family.answer.format("No."),
        family.call.replace("3", "three"),
        family.call.replace("city", "town"),
        family.call.replace("weather", "other"),
        family.call + " and more",
    ):
        assert not required.accepts(thought + wrong)
    assert not Constrained(name, TOOLS, choose("now"), special=special).accepts(thought + family.call)
    if family.two_calls:
        assert required.accepts(thought + family.two_calls)
        assert not Constrained(name, TOOLS, "required", False, special=special).accepts(thought + family.two_calls)


@each_tokenizer
@pytest.mark.parametrize("name", SOME_SLOW)
def test_an_answer_follows_free_reasoning_or_starts_at_once(name, special):
    family = FAMILIES[name]
    thought, answer = family.thought.format("Not JSON."), family.answer.format('{"n": 1}')
    thinking = Constrained(name, answer=ANSWER, special=special)
    at_once = Constrained(name, answer=ANSWER, think=False, special=special)
    assert thinking.accepts(thought + answer) and at_once.accepts(answer)
    assert not thinking.accepts(thought + family.answer.format("One."))
    if name in THINKERS:
        assert not at_once.accepts(thought + answer)
    digits = Constrained(name, answer=grammar_of("regex", "[0-9]{3}").lark, special=special)
    for seed in range(4):
        text, (_, content, calls) = digits.wander(seed)
        assert re.fullmatch("[0-9]{3}", content) and not calls, text


@each_tokenizer
@pytest.mark.parametrize("name", SOME_SLOW)
def test_calls_that_the_model_may_choose(name, special):
    family = FAMILIES[name]
    thought, bad = family.thought.format("Hm."), family.call.replace("city", "town")
    call = "<|python_tag|>" + family.call if name == "llama" else family.call
    either = Constrained(name, TOOLS, "auto", answer=ANSWER, special=special)
    assert either.accepts(thought + call) and either.accepts(thought + family.answer.format('{"n": 1}'))
    assert not either.accepts(thought + family.answer.format("Prose."))
    assert not Constrained(name, TOOLS, "none", answer=ANSWER, special=special).accepts(thought + call)

    strict = Constrained(name, [{"function": TOOLS[0]["function"] | {"strict": True}}], special=special)
    assert strict.accepts(thought + family.call) and strict.accepts(thought + family.answer.format("a < b"))
    assert not strict.accepts(thought + bad)

    single = Constrained(name, TOOLS, parallel=False, special=special)
    assert single.accepts(thought + bad) and not (family.two_calls and single.accepts(thought + family.two_calls))
    assert single.dialect.grammar("", TOOLS, "auto", True, None) is None
    assert single.dialect.grammar("", TOOLS, "none", False, None) is None


@each_tokenizer
@pytest.mark.parametrize("name", SOME_SLOW)
def test_masks_are_reused_from_the_answers_first_bracket(name, special):
    family, template = FAMILIES[name], short_template(name, special)
    dialect, own = template.dialect, compiler(template.dialect.tokenizer)
    lark, answer = grammar_of("json_schema", {"type": "array", "items": {"type": "array", "items": {"enum": [1]}}})
    lark = dialect.grammar(tail_of(template, True), answer_grammar=lark)
    reusing, plain = own.compile(lark, "", "a", None if dialect.writes_brackets else answer), own.compile(lark, "", "b")
    hits = 0
    for token in dialect.tokenizer.encode_prompt(family.thought.format("[[1, {") + family.answer.format([[1, 1]] * 3)):
        assert reusing.mask().tolist() == plain.mask().tolist()
        reusing.consume(token)
        plain.consume(token)
        hits += reusing._mask is not None
    assert not plain._inner.is_error() and bool(hits) != dialect.writes_brackets


def test_a_model_that_never_learnt_tools_is_held_to_one_call():
    tokenizer, family = short_template("hermes").dialect.tokenizer, FAMILIES["hermes"]
    lark = ChatTemplate(tokenizer, "{{ messages }}").dialect.grammar("", TOOLS, "required", True, None)
    constrained = Constrained("hermes", TOOLS, "required")
    constrained.matcher = compiler(tokenizer).compile(lark, "The grammar")
    assert constrained.accepts(family.call) and not constrained.accepts(family.two_calls)


def is_text(value, pattern=".*"):
    return isinstance(value, str) and re.fullmatch(pattern, value, re.DOTALL)


def is_tree(value):
    return type(value["leaf"]) is bool and (value.keys() == {"leaf"} or is_tree(value["next"]))


TREE = {"type": "object", "properties": {"leaf": {"type": "boolean"}, "next": {"$ref": "#/$defs/tree"}}}
CASES = {
    "text": ({"type": "string"}, is_text),
    "short": ({"type": "string", "minLength": 2, "maxLength": 4}, lambda v: is_text(v, ".{2,4}")),
    "zip": ({"type": "string", "pattern": r"^\d{5}(/[^\W/])?$"}, lambda v: is_text(v, "[0-9]{5}(/.)?")),
    "link": ({"type": "string", "pattern": "^a:", "maxLength": 6}, lambda v: is_text(v, "a:.{0,4}")),
    "date": ({"type": "string", "format": "date"}, lambda v: is_text(v, r"\d{4}-\d\d-\d\d")),
    "unit": ({"enum": ["1", "12", 'a"b', "true"]}, lambda v: v in ("1", "12", 'a"b', "true")),
    "mixed": ({"enum": [1, "x", None]}, lambda v: v in (1, "x", None)),
    "count": ({"type": "integer", "minimum": 3, "maximum": 12}, lambda v: v in range(3, 13)),
    "count2": ({"type": "number"}, lambda v: type(v) in (int, float)),
    "maybe": ({"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]}, lambda v: v is None or len(v) <= 3),
    "list": (
        {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 3},
        lambda v: isinstance(v, list) and 1 <= len(v) <= 3 and all(is_text(item, ".{0,2}") for item in v),
    ),
    "tree": ({"$ref": "#/$defs/tree"}, is_tree),
    "odd key: é": ({"type": "boolean"}, lambda v: type(v) is bool),
}
REQUIRED = ["count", "unit", "tree"]


@each_tokenizer
@pytest.mark.parametrize("name", SOME_SLOW)
def test_what_the_grammar_admits_is_parsed_as_a_valid_call(name, special):
    definitions = {"$defs": {"tree": TREE | {"required": ["leaf"], "additionalProperties": False}}}
    rich = tool("a.b-c", {key: schema for key, (schema, _) in CASES.items()}, REQUIRED, strict=True, **definitions)
    constrained = Constrained(name, [rich, tool("a")], choose("a.b-c"), special=special)
    seen = set()
    for seed in range(8):
        text, (_, content, calls) = constrained.wander(seed)
        assert not content and [name for name, _ in calls] == ["a.b-c"], text
        arguments = json.loads(calls[0][1])
        assert arguments.keys() >= set(REQUIRED), text
        for key, value in arguments.items():
            assert CASES[key][1](value), (key, text)
        seen |= arguments.keys()
    assert len(seen) > len(CASES) // 2


def call_with(name, *pairs):
    """A call of `weather`, from its keys with their values as JSON."""
    call = FAMILIES[name].call
    if name == "qwen-xml":
        old = call[call.index("<parameter=") : call.index("</function>")]
        return call.replace(old, "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs))
    if name == "deepseek":
        old, tag = call[call.index("<｜DSML｜parameter") : call.index("</｜DSML｜invoke")], "｜DSML｜parameter"
        return call.replace(old, "".join(f'<{tag} name="{k}" string="false">{v}</{tag}>\n' for k, v in pairs))
    if name == "glm":
        old = call[call.index("<arg_key>") : call.index("</tool_call>")]
        return call.replace(old, "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in pairs))
    if name == "minimax":
        old = call[call.index("<parameter") : call.index("</invoke>")]
        return call.replace(old, "".join(f'<parameter name="{k}">{v}</parameter>\n' for k, v in pairs))
    if name == "pythonic":
        return re.sub("city.*3", ", ".join(f"{key}={value}" for key, value in pairs), call)
    body = ",".join(f"{key if name == 'gemma' else json.dumps(key)}:{value}" for key, value in pairs)
    return re.sub(r'"?city"?:.*3', body, call)


@pytest.mark.parametrize("name", SOME_SLOW)
def test_arguments_come_in_any_order_and_once_each(name):
    keys = ["file", "mode", "offset", "limit"]
    tools = [tool("weather", {key: {"type": "integer"} for key in keys}, keys[:2])]
    constrained = Constrained(name, tools, "required", think=False)
    for some in (some for count in range(1, 5) for some in itertools.permutations(keys, count)):
        pairs = [(key, 1) for key in some]
        assert constrained.accepts(call_with(name, *pairs)) == ({"file", "mode"} <= set(some)), some
        assert not constrained.accepts(call_with(name, *pairs, pairs[0])), some


@pytest.mark.parametrize("name", SOME_SLOW)
def test_nested_keys_come_in_any_order(name):
    inner = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    constrained = Constrained(name, [tool("weather", {"x": inner})], "required", think=False)
    good, bad = ('{"b":1,"a":2}', '{"b":1,"b":2}') if name != "gemma" else ("{b:1,a:2}", "{b:1,b:2}")
    assert constrained.accepts(call_with(name, ("x", good))) and not constrained.accepts(call_with(name, ("x", bad)))


@pytest.mark.parametrize("name", SOME_SLOW)
def test_unique_items_in_a_forced_call(name):
    items = {"type": "array", "items": {"enum": [1, 12, "a"]}, "uniqueItems": True, "minItems": 3}
    constrained = Constrained(name, [tool("f", {"x": items}, ["x"])], choose("f"), think=False)
    for seed in range(3):
        text, (_, _, [(_, arguments)]) = constrained.wander(seed)
        assert sorted(json.loads(arguments)["x"], key=str) == [1, 12, "a"], text


@pytest.mark.parametrize("name", SOME_SLOW)
def test_annotations_change_nothing(name):
    notes = {"id": "city", "format": "path", "markdownDescription": "A city.", "contentMediaType": "text/plain"}
    properties = {"city": {"$ref": "#/definitions/text", **notes}, "days": {"type": "integer", "format": "int32"}}
    more = {"definitions": {"text": {"type": "string", **notes}}, "id": "http://example.com/a#", "version": 1}
    tools = [tool("weather", properties, ["city"], strict=True, **more)]
    constrained = Constrained(name, tools, "required", think=False)
    assert constrained.accepts(FAMILIES[name].call)
    assert parse(constrained.dialect, constrained.tail, [FAMILIES[name].call], tools)[2] == [OSLO]


@pytest.mark.parametrize("name", SOME_SLOW)
def test_a_choice_between_arguments(name):
    choice = {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    tools = [tool("weather", {key: {"type": "integer"} for key in "ab"}, strict=True, **choice)]
    constrained = Constrained(name, tools, "required", think=False)
    accepted = [constrained.accepts(call_with(name, *((key, 1) for key in keys))) for keys in ("a", "b", "ab")]
    assert accepted == [True, True, False]


@pytest.mark.parametrize("name", SOME_SLOW)
def test_open_schemas(name):
    tools = [{"name": "a", "parameters": {"type": "object"}}, tool("ab", {"x": {}}, ["x"]), {"name": "abc"}]
    constrained = Constrained(name, tools, "required", parallel=False, think=False)
    for seed in range(8):
        text, (_, content, calls) = constrained.wander(seed)
        assert not content and len(calls) == 1, text


@pytest.mark.parametrize("name", SOME_SLOW)
def test_names_and_schemas_are_data(name):
    nasty = '"\\/ | %json {} \x7f\nstart: /.*/'
    tools = [tool("a/*|b\\'%:)é", {"k/\\ |": {"const": nasty, "description": nasty}}, ["k/\\ |"], strict=True)]
    _, (_, _, [(called, arguments)]) = Constrained(name, tools, "required", parallel=False, think=False).wander(0)
    assert (called, json.loads(arguments)) == ("a/*|b\\'%:)é", {"k/\\ |": nasty})

    spelled = 'x" <|end|> </s>\n'
    try:
        constrained = Constrained(name, [tool(spelled)], "required", parallel=False, think=False)
    except TenonError as error:
        assert "cannot write the tool name" in str(error) and name not in ("hermes", "llama", "mistral", "granite")
    else:
        assert constrained.wander(0)[1][2] == [(spelled, "{}")]


@pytest.mark.parametrize("name", RAW_VALUES)
def test_a_pattern_cannot_leave_its_slashes(name):
    tools = [tool("f", {"x": {"type": "string", "pattern": '^a/ "b" \\/\n#$'}}, ["x"])]
    _, (_, _, calls) = Constrained(name, tools, "required", parallel=False, think=False).wander(0)
    assert calls == [("f", json.dumps({"x": 'a/ "b" /\n#'}))]


@each_tokenizer
@pytest.mark.parametrize("name", SOME_SLOW)
def test_forty_tools_with_patterns_and_long_strings(name, special):
    def big(number):
        text = {"type": "string", "minLength": 1, "maxLength": 50_000 + number}
        inner = {
            "type": "object",
            "properties": {"id": {"type": "string", "pattern": "^([a-z]+-){1,3}\\d+$"}, "s": text},
        }
        return {"city": text, "days": {"type": "integer"}, "items": {"type": "array", "items": inner}}

    tools = [tool(f"tool_{n}", big(n), strict=True) for n in range(39)] + [tool("weather", big(39), strict=True)]
    constrained = Constrained(name, tools, "required", think=False, special=special)
    matcher = constrained.matcher.copy()
    for token in [*constrained.tokenizer.encode_prompt(FAMILIES[name].call), constrained.end]:
        assert token in constrained.allowed(matcher)
        matcher.consume(token)


@pytest.mark.parametrize("name", SOME_SLOW)
def test_a_keyword_that_cannot_be_enforced(name):
    schema = {"city": {"type": "array", "items": {"type": "integer"}, "contains": {"const": 1}}}
    with pytest.raises(TenonError, match=r"f: parameters.properties.city .*contains"):
        Constrained(name, [tool("f", schema, strict=True)], "auto")
    email = {"email": {"type": "string", "pattern": "^(?!\\.)[a-z.]+@x$"}}
    with pytest.raises(TenonError, match="look-around"):
        Constrained(name, [tool("f", email, strict=True)], "required")
    _, (_, _, calls) = Constrained(name, [tool("f", schema | email)], choose("f"), think=False).wander(0)
    assert [called for called, _ in calls] == ["f"]


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        (None, "required", "no tools"),
        (TOOLS, choose("other"), "not among the tools"),
        (TOOLS, "any", "tool_choice must be"),
        (TOOLS, {"type": "function"}, "tool_choice must be"),
        ([TOOLS[0], TOOLS[0]], "required", "Two tools"),
        ([{"name": "f", "parameters": "x"}], "required", "JSON Schema"),
        ([tool("f", {"a>": {}})], "required", "cannot write the parameter"),
        ([tool("f", {"a": {"type": "string", "maxLength": "1}/"}})], "required", "whole numbers"),
        ([tool("f", {"a": {"type": "string", "pattern": 1}})], "required", "pattern must be"),
        ([tool("f", {"a": {"type": "number", "maximum": float("nan")}})], "required", "not JSON"),
    ],
)
def test_refusals(tools, choice, cause):
    with pytest.raises(TenonError, match=cause):
        Constrained("qwen-xml", tools, choice)
