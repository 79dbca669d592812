"""Structured output, reasoning and tool calls through the Python API. A random model obeys only because it must."""

import json
import re
import signal
import threading
from unittest import mock

import llguidance
import numpy as np
import pytest
import tiny_chat
import tiny_vocab
from internals import choices, prepared
from tiny_chat import HELLO, Puppet

import tenon
from tenon import TenonError
from tenon.frontend import grammar

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 31}, "maxItems": 3},
        "unit": {"enum": ["°C", "°F"]},
    },
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}
ARGUMENTS = '{"city": "Oslo", "days": [1], "unit": "°C"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
RANDOM = {"temperature": 1, "max_tokens": 600}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("weather", SCHEMA), tool("time", {"type": "object", "properties": {}})]


def check_fits_schema(text):
    value = json.loads(text)
    assert sorted(value) == ["city", "days", "unit"]
    assert len(value["city"]) <= 12 and value["unit"] in ("°C", "°F")
    assert len(value["days"]) <= 3 and set(value["days"]) <= set(range(1, 32))


@pytest.fixture(scope="module")
def llm(chat_folder, device):
    with tenon.LLM(chat_folder, device) as llm:
        yield llm


@pytest.fixture(scope="module", params=["tags as text", "tags as control tokens"])
def folder(request, tmp_path_factory):
    return tiny_chat.write(tmp_path_factory.mktemp("chat"), tags_are_controls="control" in request.param)


@pytest.fixture
def puppet(folder, monkeypatch):
    return Puppet(folder, monkeypatch, overlaps=True)


def test_json_schema(llm):
    outs = llm.generate(["Go"] * 6, seed=range(6), json_schema=SCHEMA, **RANDOM)
    outs.append(llm.chat(HELLO, think=False, seed=0, json_schema=SCHEMA, **RANDOM))
    for out in outs:
        assert out.finish_reason == "stop"
        check_fits_schema(out.text)
        assert list(json.loads(out.text)) == SCHEMA["required"]
    assert len({out.text for out in outs}) == len(outs)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}/[a-f]{2,5} (🦙|日本)\n"}, r"[0-9]{3}/[a-f]{2,5} (🦙|日本)\n"),
        ({"regex": "^(yes|no)$"}, "yes|no"),
        ({"regex": ""}, ""),
        ({"grammar": 'start: "(" item ")"\nitem: "x" | "[" /[1-3]/ "]"'}, r"\((x|\[[1-3]\])\)"),
        ({"grammar": 'root ::= pair "," pair\npair ::= [ab] [01]'}, "[ab][01],[ab][01]"),
    ],
    ids=["regex", "anchors", "empty", "lark", "gbnf"],
)
def test_regex_and_grammar(llm, options, pattern):
    for out in llm.generate(["Go"] * 4, seed=range(4), **options, **RANDOM):
        assert re.fullmatch(pattern, out.text) and out.finish_reason == "stop"


def test_each_choice_follows_the_grammar_by_itself_and_a_free_neighbour_does_not(llm):
    free = llm.generate("Go", max_tokens=20, seed=1, temperature=1)
    handles = [
        prepared(llm, "Go", max_tokens=20, seed=1, temperature=1),
        *choices(llm, 3, "Go", regex="[a-z]{9}", seed=1, **RANDOM),
    ]
    first, *held = llm._runtime.complete(handles)
    assert first == free
    assert len({re.fullmatch("[a-z]{9}", out.text)[0] for out in held}) == 3


def test_an_answer_reuses_masks_unless_a_call_could_take_its_place(llm):
    masks = llm._runtime.processor.grammar_compiler()._masks.masks
    options = {"json_schema": SCHEMA, "max_tokens": 5, "cache_salt": "new"}
    before = len(masks)
    llm.chat(HELLO, TOOLS, think=False, **options)
    assert len(masks) == before
    llm.chat(HELLO, think=False, **options)
    assert len(masks) > before


def test_white_space_cannot_go_on_for_ever(llm):
    blank = {token: 50 for token in range(tiny_chat.VOCAB) if llm.tokenizer.token_bytes(token).isspace()}
    out = llm.generate("Go", json_schema={"const": {"a": [1]}}, logit_bias=blank, seed=0, **RANDOM)
    assert json.loads(out.text) == {"a": [1]}


def test_forced_calls(llm):
    for seed in range(3):
        out = llm.chat(HELLO, TOOLS, tool_choice=tool("weather", {}), think=False, seed=seed, **RANDOM)
        (call,) = out.tool_calls
        assert (out.text, out.finish_reason, call["function"]["name"]) == ("", "tool_calls", "weather")
        check_fits_schema(call["function"]["arguments"])
    required = {"tool_choice": "required", "parallel_tool_calls": False, "think": False}
    outs = llm._runtime.complete(choices(llm, 12, HELLO, TOOLS, seed=0, **required, **RANDOM))
    assert {tuple(call["function"]["name"] for call in out.tool_calls) for out in outs} == {("weather",), ("time",)}


def test_a_model_that_would_repeat_an_item_cannot(llm):
    digits = {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 3}, "minItems": 3}
    schema = {"type": "object", "properties": {"x": digits | {"uniqueItems": True}}, "required": ["x"]}
    options = {"logit_bias": {llm.tokenizer.encode("1")[0]: 50}, "think": False, "seed": 0, **RANDOM}
    (call,) = llm.chat(HELLO, [tool("f", schema)], tool_choice=tool("f", {}), **options).tool_calls
    answer = llm.chat(HELLO, json_schema=schema | {"additionalProperties": False}, **options).text
    assert sorted(json.loads(call["function"]["arguments"])["x"]) == sorted(json.loads(answer)["x"]) == [1, 2, 3]


def test_a_forced_call_that_breaks_what_no_grammar_can_follow_is_an_error(puppet):
    tools = [tool("weather", {"type": "object", "properties": {"city": {"type": "string", "pattern": "^(?!Os)"}}})]
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert puppet.will_say(call.replace("Oslo", "Rome")).chat(HELLO, tools, tool_choice="required").tool_calls
    assert puppet.will_say(call).chat(HELLO, tools).tool_calls
    with pytest.raises(TenonError, match=r"break pattern at parameters\.properties\.city"):
        puppet.will_say(call).chat(HELLO, tools, tool_choice="required")
    assert puppet.llm._runtime.engine.stats().held_pages == 0


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_forty_functions_with_nested_patterns_and_huge_string_limits(folder, monkeypatch, tool_choice):
    def parameters(n):
        path = {"type": "string", "pattern": rf"^([a-z]+(-[a-z0-9]{{1,{n + 2}}})*/)+\w+$", "maxLength": 30000 + n}
        edit = {"type": "object", "properties": {"path": path, "text": {"type": "string", "maxLength": 65536}}}
        return {"type": "object", "properties": {"edits": {"type": "array", "items": edit}}, "required": ["edits"]}

    tools = [tool(f"f{n}", parameters(n), strict=True) for n in range(40)]
    arguments = {"edits": [{"path": "src/my-lib/main", "text": "Hello world\n" * 20}]}
    puppet = Puppet(folder, monkeypatch, chat_template=tiny_chat.TEMPLATE.replace("| tojson", "| length"))
    llm = puppet.will_say(f"<tool_call>\n{json.dumps({'name': 'f37', 'arguments': arguments})}\n</tool_call>")
    (call,) = llm.chat(HELLO, tools, tool_choice=tool_choice, max_tokens=600).tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("f37", arguments)


def test_reasoning_text_and_calls_come_apart(puppet):
    llm = puppet.will_say("<think>", "Hello world", "</think>\n\nit's", f"\n{CALL}\n{CALL}")
    pieces = list(llm.stream(HELLO, TOOLS))
    out = pieces[-1].completion
    assert (out.reasoning, out.text, out.finish_reason) == ("Hello world", "it's", "tool_calls")
    assert out.reasoning_tokens == 1 + len(llm.tokenizer.encode("Hello world"))
    assert ("".join(piece.reasoning for piece in pieces), "".join(pieces)) == (out.reasoning, out.text)
    assert [call for piece in pieces for call in piece.tool_calls] == out.tool_calls
    assert len({call.pop("id") for call in out.tool_calls}) == 2
    assert out.tool_calls == [{"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}] * 2


@pytest.mark.parametrize("options", [{"tools": TOOLS, "tool_choice": "none"}, {}], ids=["none", "no tools"])
def test_a_call_that_is_not_allowed_is_text(puppet, options):
    out = puppet.will_say(CALL).chat(HELLO, **options)
    assert (out.text, out.tool_calls, out.finish_reason) == (CALL, [], "stop")


def test_a_call_that_is_cut_short_is_not_mended(puppet):
    begun = CALL.partition(', "unit"')[0]
    limit = len(puppet.llm.tokenizer.encode_prompt(begun))
    out = puppet.will_say(begun, CALL.removeprefix(begun)).chat(HELLO, TOOLS, max_tokens=limit)
    assert (out.text, out.tool_calls) == (begun, [])


@pytest.mark.parametrize(("think", "reasoning"), [(True, "Hello {world"), (False, None)])
def test_a_structure_begins_where_the_reasoning_ends(folder, monkeypatch, think, reasoning):
    template = tiny_chat.TEMPLATE + "{% if enable_thinking %}<think>\n{% endif %}"
    llm = Puppet(folder, monkeypatch, chat_template=template).will_say("Hello {world", "</think>", "no JSON")
    out = llm.chat(HELLO, json_schema={"const": [7]}, think=think)
    assert (out.reasoning, json.loads(out.text)) == (reasoning, [7])


def test_template_options_and_effort_reach_the_template(chat_folder):
    template = "{{ messages[0].content }} {{ style }} {{ reasoning_effort if reasoning_effort in ('low', 'high') }}"
    with tenon.LLM(chat_folder, "reference", chat_template=template) as llm:
        handle = prepared(llm, HELLO, reasoning_effort="high", template_options={"style": "terse"})
        assert llm.tokenizer.decode(handle.prompt_ids) == "Hello terse high"


def test_the_model_continues_a_final_message(puppet):
    begun = [*HELLO, {"role": "assistant", "content": "it's"}]
    handle = prepared(puppet.will_say(" 7"), begun, continue_final_message=True, think=False)
    assert puppet.llm.tokenizer.decode(handle.prompt_ids).endswith("it's")
    assert puppet.llm._runtime.complete([handle])[0].text == " 7"


@pytest.mark.parametrize("options", [{"json_schema": {"type": "object"}}, {"regex": "a"}, {"tool_choice": "required"}])
def test_a_constrained_reply_cannot_continue_a_message(puppet, options):
    begun, tools = [*HELLO, {"role": "assistant", "content": "{"}], [tool("f", {"type": "object"})]
    with pytest.raises(TenonError, match="cannot continue a message"):
        puppet.will_say("a").chat(begun, tools, continue_final_message=True, **options)


def nested(part):
    return {"type": "object", "properties": {"fine": {"type": "string"}, "list": {"type": "array", "items": part}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"json_schema": nested({"type": "array", "contains": {"const": 1}})},
            r"json_schema.properties.list.items .*contains",
        ),
        (
            {"json_schema": nested({"anyOf": [{"type": "null"}, {"pattern": "(?=a)"}]})},
            r"items.anyOf\[1\] .*look-ahead",
        ),
        ({"json_schema": nested({"$ref": "#/nowhere"})}, "list.items .*nowhere"),
        ({"json_schema": {"contains": {"const": 1}, "x-guidance": {"lenient": True}}}, "contains"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "minimum"),
        ({"json_schema": {"minimum": float("nan")}}, "not JSON"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"regex": "(a"}, "regex cannot be compiled.*unclosed group"),
        ({"regex": r"[^\s\S]"}, "no token can follow"),
        ({"regex": re.compile("a")}, "regex must be a string"),
        ({"grammar": "start: thing"}, "grammar cannot be compiled.*thing"),
        ({"grammar": "a sentence"}, "neither Lark"),
        ({"regex": "a", "json_schema": {}}, "only one structure"),
        ({"regex": "a", "ignore_eos": True}, "Leave ignore_eos out"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": tool("absent", {})}, "absent"),
        (
            {"tools": [*TOOLS, tool("odd", nested({"contains": {"const": 1}}), strict=True)]},
            "odd: parameters.properties.list.items .*contains",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_part(chat_folder, monkeypatch, options, message):
    with pytest.raises(TenonError, match=message):
        Puppet(chat_folder, monkeypatch).llm.stream(HELLO, think=False, **options)


@pytest.mark.parametrize("trouble", ["dead end", "too complex"])
def test_a_grammar_that_fails_on_the_way_fails_only_its_own_request(llm, trouble, monkeypatch):
    lark = 'start: "a" /[0-9]/ loop\nloop: "b" loop2\nloop2: loop2 "c"'
    if trouble == "too complex":
        monkeypatch.setattr(grammar, "LIMITS", llguidance.LLParserLimits(max_items_in_row=20, verbose_errors=False))
        lark = 'start: tree "!"\ntree: tree tree | /[ab]/'
    wanted = llm.generate("Go", max_tokens=60, ignore_eos=True)
    neighbour = llm.stream("Go", max_tokens=60, ignore_eos=True)
    first = next(neighbour)
    with pytest.raises(TenonError, match="no token can follow" if trouble == "dead end" else trouble):
        llm.generate("Go", grammar=lark, logit_bias={llm.tokenizer.encode("!")[0]: -100})
    assert first + "".join(neighbour) == wanted.text
    assert llm._runtime.engine.stats().held_pages == 0


def test_other_requests_run_while_a_grammar_is_compiled(llm, monkeypatch):
    compiling, others_done, original = threading.Event(), threading.Event(), llguidance.LLMatcher

    def slow(*arguments, **options):
        if not compiling.is_set():
            compiling.set()
            assert others_done.wait(60)
        return original(*arguments, **options)

    monkeypatch.setattr(llguidance, "LLMatcher", slow)
    texts = []
    thread = threading.Thread(target=lambda: texts.append(llm.generate("Go", regex="slow").text))
    thread.start()
    assert compiling.wait(60)
    texts.append(llm.generate("Go", regex="quick").text)
    others_done.set()
    thread.join()
    assert texts == ["quick", "slow"]


def test_fixed_text_gains_no_space_from_a_sentencepiece_tokenizer():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab", "!"]
    fields = {"tokens": tokens, "token_type": [2, 3, 3] + [6] * 256 + [1] * 6, "scores": [0.0] * len(tokens)}
    tokenizer = tiny_vocab.gguf_tokenizer(model="llama", pre=None, merges=None, **fields)
    assert [tokens[id] for id in tokenizer.encode("ab")] == ["▁ab"]
    assert [tokens[id] for id in forced_tokens(tokenizer, "ab ab!", end=2)] == ["ab", "▁ab", "!"]


def test_fixed_text_is_not_normalised():
    tokenizer, text = tiny_vocab.gguf_tokenizer([("</s>", 3)], pre="qwen2"), "cafe\u0301!"
    assert tokenizer.decode(tokenizer.encode(text)) != text
    assert tokenizer.decode(forced_tokens(tokenizer, text, end=tokenizer.size - 1)) == text


def test_ctrl_c_is_not_swallowed_by_llguidance(llm, monkeypatch):
    def interrupt(text):
        signal.raise_signal(signal.SIGINT)
        return encode(text)

    encode = llm.tokenizer.encode
    monkeypatch.setattr(llm.tokenizer, "encode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([7], regex="[0-9]Hello")


def test_masks_made_together_are_those_made_alone(llm, monkeypatch):
    """All but the first are made on several cores. The one whose grammar leads nowhere fails alone."""
    monkeypatch.setattr(grammar, "_pays_for_threads", lambda *_: True)
    forms = [{"json_schema": SCHEMA}, {"regex": "[a-z]{3}: [0-9]+"}, {"json_schema": {"uniqueItems": True}}] * 2
    options = [{"temperature": 1, "max_tokens": 12, "seed": seed} | form for seed, form in enumerate(forms)]
    doomed = prepared(llm, [7], regex="[0-9]{9}", max_tokens=9)
    doomed._request.sampler.constraint.consume(llm.tokenizer.encode("x")[-1])
    doomed.submit()
    together = llm._runtime.complete([prepared(llm, [7], **one) for one in options])
    assert [reply.token_ids for reply in together] == [llm.generate([7], **one).token_ids for one in options]
    with pytest.raises(TenonError, match="grammar"):
        doomed.wait()


def test_a_reply_that_exhausts_a_shared_lexer_fails_alone(llm, monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=300, precompute_large_lexemes=False, verbose_errors=False)
    monkeypatch.setattr(grammar, "LIMITS", limits)
    compiler, lark = llm._runtime.processor.grammar_compiler(), grammar.grammar_of("regex", "a{1,999}|b{1,999}").lark
    with mock.patch.object(llguidance, "LLMatcher", wraps=llguidance.LLMatcher) as compiled:
        long, short, later = (compiler.compile(lark, "regex", owner="one") for _ in range(3))
        assert compiled.call_count == 1
        alone = compiler.compile(lark, "regex", owner="other")
        assert compiled.call_count == 2
    [a], [b] = map(llm.tokenizer.encode, "ab")
    short.consume(b)
    with pytest.raises(TenonError, match="too complex"):
        for _ in range(900):
            long.consume(a)
            long.mask()
    for matcher in short, later, later, alone, alone:
        matcher.consume(b)
    assert short.mask().tolist() == later.mask().tolist() == alone.mask().tolist()
    assert short._compile is later._compile is None is not alone._compile


def forced_tokens(tokenizer, text, end):
    matcher = grammar.Compiler(tokenizer, tokenizer.size, [end]).compile(
        grammar.grammar_of("regex", text).lark, "regex"
    )
    tokens = []
    while (token := np.flatnonzero(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little"))[-1]) != end:
        matcher.consume(token)
        tokens.append(int(token))
    return tokens
