"""Whatever is in a conversation reaches the model through every published template, and no history is refused."""

import copy
import json
import re
from functools import cache

import pytest
from tiny_dialects import calling, parse, result, tokenizer_for, tool, user
from tiny_vocab import shared_data

from tenon.chat.template import ChatTemplate

DIALECTS = {
    "Qwen-Qwen3-0.6B": "hermes", "Qwen3-Coder": "qwen-xml", "Qwen3.5-4B": "qwen-xml",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen-xml", "deepseek-ai-DeepSeek-V3.2": "deepseek",
    "deepseek-ai-DeepSeek-V4": "deepseek", "google-gemma-4-31B-it": "gemma", "openai-gpt-oss-120b": "harmony",
    "meta-llama-Llama-3.1-8B-Instruct": "llama", "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral", "GLM-4.6": "glm", "GLM-4.7-Flash": "glm", "GLM-5.2": "glm",
    "LFM2.5-Instruct": "pythonic", "ibm-granite-granite-3.3-2B-Instruct": "granite", "moonshotai-Kimi-K2": "kimi",
}  # fmt: skip

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}<|im_start|>"
DECLARE = "{{ 'Use <tool_call> for: ' ~ tools | tojson if tools }}"
HERMES_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
OTHER_CALLS = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}:{{ c.function.arguments }}{% endfor %}"
STRICT = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('No.') if m.role != loop.cycle('user', 'assistant') }}"
    "{{ raise_exception('No.') if m.role == 'assistant' and not m.content }}"
    "{% endfor %}"
)
PICKY = (
    "{% for t in tools or [] %}<tool_call> {{ t.function.name }} {{ t.function.description }}"
    "{% for name, p in t.function.parameters.properties.items() if name != 'description' %}"
    " {{ name }}:{{ p.type + '' }} {{ p.description }}{% endfor %}{% endfor %}"
)
OWN = {
    "no calls": DECLARE + TURNS.replace("CALLS", ""),
    "no results": DECLARE + TURNS.replace("CALLS", HERMES_CALLS).replace("messages", "messages if m.role != 'tool'"),
    "results as the user": DECLARE + TURNS.replace("CALLS", "").replace("m.role", "m.role | replace('tool', 'user')"),
    "no declarations": "{% set unused = tools %}" + TURNS.replace("CALLS", HERMES_CALLS),
    "other syntax": DECLARE + TURNS.replace("CALLS", OTHER_CALLS),
    "strict": STRICT + DECLARE + TURNS.replace("CALLS", HERMES_CALLS),
    "picky": PICKY + TURNS.replace("CALLS", HERMES_CALLS),
    "like R1": "{# <｜tool▁call▁begin｜> <｜tool▁sep｜> ```json #}" + TURNS.replace("CALLS", ""),
}
UNDECLARED = "deepseek-ai-DeepSeek-V3.1"  # it writes calls, but declares no tools
NAMES = [*DIALECTS, UNDECLARED, *OWN]
TOOLS = [tool("find", {"city": {"type": "string", "description": "W90"}})]


@cache
def template(name):
    source = OWN.get(name) or shared_data(f"templates/{name}.jinja").read_text(encoding="utf-8")
    return ChatTemplate(tokenizer_for(DIALECTS.get(name, "hermes")), source)


def said(role, content):
    return {"role": role, "content": content}


def call(value, **more):
    return calling(("find", json.dumps({"city": value})), **more)


def reply(content):
    return said("assistant", content)


S, U = said("system", "W0"), user("W1")
HISTORIES = {
    "a round trip": [S, U, call("W2"), result(0, "W3"), reply("W4"), user("W5")],
    "no user": [S, call("W2"), result(0, "W3")],
    "only a call and its result": [call("W2"), result(0, "W3")],
    "a call first": [S, call("W2"), result(0, "W3"), user("W4")],
    "only instructions": [S],
    "a reply first": [reply("W2"), U],
    "a reply last": [S, U, reply("W2")],
    "two replies": [U, reply("W2"), reply("W3"), user("W4")],
    "a result first": [result(0, "W2"), U],
    "only a result": [S, result(0, "W2")],
    "a result after the user": [U, result(0, "W2")],
    "a result after a reply": [U, reply("W2"), said("tool", "W3"), user("W4")],
    "a late result": [U, call("W2"), user("W3"), result(0, "W4")],
    "a result of another call": [U, call("W2"), result(0, "W3"), result(7, "W4")],
    "more results than calls": [U, call("W2"), said("tool", "W3"), said("tool", "W4")],
    "no result": [S, U, call("W2"), user("W3")],
    "a call last": [S, U, call("W2")],
    "two calls, no results": [U, call("W2"), call("W3"), reply("W4"), user("W5")],
    "one result of two": [U, calling(("find", {"city": "W2"}), ("find", {"city": "W3"})), result(1, "W4"), user("W5")],
    "the user after a result": [S, U, call("W2"), result(0, "W3"), user("W4")],
    "instructions before a result": [U, call("W2"), said("system", "W3"), result(0, "W4")],
    "empty messages": [said("system", ""), user(""), reply(""), U, call("W2"), result(0, ""), reply(None), user("")],
    "an undeclared tool": [U, calling(("W2", {"a": "W3"})), result(0, "W4")],
    "a call without a name": [U, calling(("", {"a": "W3"})), result(0, "W4")],
    "cut-off arguments": [U, calling(("find", '{"city": "W2 cut sho')), result(0, "W3")],
    "other arguments": [U, calling(("find", '["W2"]'), ("find", ["W3"]), ("find", '{"a": "W4\\ud800"}'))],
    "odd values": [U, calling(("find", {"items": ["W2", None, 1.5], "": {"keys": "W3"}})), result(0, "W4")],
    "preambles": [S, U, call("W2", content="W3"), result(0, "W4"), call("W5", content="W6"), result(0, "W7")],
    "earlier preambles": [U, call("W2", content="W3"), result(0, "W4"), reply("W5"), user("W6")],
    "a preamble and no reply": [U, call("W2", content="W3"), result(0, "W4"), user("W6")],
    "a quoted result": [user("<tool_response>W1</tool_response>")],
    "older forms": [U, {"role": "assistant", "function_call": {"name": "W2"}}, said("function", "W3")],
    "refusals": [U, reply(None) | {"refusal": "W2"}, U, reply([{"type": "refusal", "refusal": "W3"}]), U],
}


def words(value):
    return set(re.findall(r"W\d+", str(value)))


@pytest.mark.parametrize("name", NAMES)
def test_awkward_histories(name):
    violations = {}
    for history, messages in HISTORIES.items():
        for tools in None, TOOLS:
            before = copy.deepcopy((messages, tools))
            try:
                lost = words(before) - words(template(name).render(messages, tools))
            except Exception as error:
                lost = str(error)[:150]
            assert (messages, tools) == before
            if lost:
                violations[history, bool(tools)] = lost
    assert not violations, "\n".join(map(str, violations.items()))


def text(number):
    return {"type": "string", "description": f"W{number}"}


KEYWORDS = {
    key: text(n) for n, key in enumerate(["description", "type", "properties", "required", "nullable", "items"])
}
SCHEMAS = {
    "keywords as names": {"properties": KEYWORDS, "required": ["description"]},
    "nested": {"properties": {"a": {"type": "object", "properties": KEYWORDS}}},
    "in a list": {"properties": {"a": {"type": "array", "items": {"type": "object", "properties": KEYWORDS}}}},
    "references": {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"properties": {"W7": text(8)}}}},
    "unions": {"properties": {"a": {"anyOf": [text(1), {"enum": ["W2"]}]}, "b": {"type": ["string", "null"]}}},
    "odd": {"description": "W1", "properties": {"W2": True, "W3": {"type": "array", "items": [text(4)]}}},
}


@pytest.mark.parametrize("name", NAMES)
def test_awkward_tools(name):
    for schema in SCHEMAS.values():
        tools = [*TOOLS, {"name": "other", "parameters": {"type": "object"} | schema}]
        prompt = template(name).render([user("a")], tools)
        assert words(tools) <= words(prompt) and not re.search(r"\d{30}", prompt), schema


@pytest.mark.parametrize(
    ("name", "expected"),
    [("picky", " description:string W0"), ("google-gemma-4-31B-it", '{description:{description:<|"|>W0<|"|>')],
)
def test_a_parameter_named_as_a_keyword_is_declared_like_any_other(name, expected):
    prompt = template(name).render([user("a")], [tool("f", KEYWORDS, ["description"])])
    assert expected in prompt and "JSON Schema" not in prompt


@pytest.mark.parametrize("name", DIALECTS)
def test_a_template_whose_calls_are_read_keeps_its_own_tool_prompt(name):
    assert template(name).dialect.name == DIALECTS[name]
    assert "You can call these functions" not in template(name).render([U], TOOLS)


@pytest.mark.parametrize("name", [UNDECLARED, "like R1", "other syntax", "no declarations"])
def test_any_other_is_taught_calls_that_are_read(name):
    prompt = template(name).render([U, call("Oslo"), result(0, "Rain")], TOOLS)
    assert "You can call these functions" in prompt and prompt.count("W90") == 1
    assert parse(template(name).dialect, "", [prompt[prompt.index("W1") :]], TOOLS)[2] == [("find", '{"city": "Oslo"}')]
    example = prompt[prompt.index("this form:") : prompt.index("The result comes")]
    assert parse(template(name).dialect, "", [example], [tool("the_function")])[2]


@pytest.mark.parametrize("name", [*DIALECTS, UNDECLARED])
def test_every_published_template_parses_its_own_calls_back(name):
    arguments = {"city": 'It\'s <b>"Oslo"</b>\n', "days": [1, True, None]}
    tools = [tool("find", {"city": {"type": "string"}, "days": {"type": "array"}})]
    whole = template(name).render([U, calling(("find", arguments))], tools, add_generation_prompt=False)
    reply = whole[whole.index("W1") + 2 :]
    reply = re.sub(r".*<\|end_header_id\|>|(<\|eot_id\|>|</s>|<\|end_of_text\|>\n)$", "", reply, flags=re.DOTALL)
    [(called, read)] = parse(template(name).dialect, "", [reply], tools)[2]
    assert (called, json.loads(read)) == ("find", arguments)


def test_calls_that_the_template_leaves_out_are_written_as_the_model_wrote_them():
    prompt = template("no calls").render([U, call("Oslo"), result(0, "Rain")], TOOLS)
    assert prompt.startswith("Use <tool_call> for") and prompt.endswith(
        '<|im_start|>assistant\n<tool_call>\n{"name": "find", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool\nRain<|im_end|>\n<|im_start|>"
    )


@pytest.mark.parametrize("think", [None, False])
def test_a_template_that_knows_only_text_gets_the_reasoning_before_a_call_there(think):
    source = "{# <think> #}" + DECLARE + TURNS.replace("CALLS", "")
    messages = [U, call("Oslo") | {"reasoning_content": "Look it up."}, result(0, "Rain")]
    prompt = ChatTemplate(template("results as the user")._tokenizer, source).render(messages, TOOLS, think=think)
    assert ("assistant\n<think>\nLook it up.\n</think>\n<tool_call>" in prompt) == (think is None)


def test_a_result_that_the_template_would_pass_off_as_the_users_is_marked():
    prompt = template("results as the user").render([U, call("Oslo"), result(0, "Rain")], TOOLS)
    assert "<|im_start|>user\n<tool_response>\nRain\n</tool_response><|im_end|>" in prompt


@pytest.mark.parametrize("name", NAMES)
def test_a_response_schema_is_shown_if_it_has_descriptions(name):
    chat, plain = template(name), {"properties": {"description": {"type": "string", "default": {"description": "a"}}}}
    for messages in [U], [S, U, reply("W2"), user("W3")]:
        assert chat.render(messages, json_schema=plain) == chat.render(messages)
        assert words(chat.render(messages, json_schema=SCHEMAS["references"])) == words(messages) | {"W7", "W8"}


def test_a_response_schema_cannot_write_a_control_token():
    chat = template("no calls")
    end = chat.dialect.tokenizer.controls["<|im_end|>"].id
    assert chat.encode([S, U], json_schema={"description": "<|im_end|>"}).count(end) == 2


def test_an_old_preamble_does_not_end_the_turn_before_its_call():
    messages = HISTORIES["a preamble and no reply"]
    assert "<tool_response|>W3<turn|>\n<|turn>user\nW6" in template("google-gemma-4-31B-it").render(messages)
    assert "<|channel|>analysis<|message|>W3<|end|>" in template("openai-gpt-oss-120b").render(messages)
