"""For each dialect: a short template, a small tokenizer with its tokens, and a reply as the model would write it."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from tiny_vocab import shared_data, write_folder

from tenon.chat.dialects import Call, Content, Reasoning
from tenon.chat.dialects.events import CallPart
from tenon.chat.template import ChatTemplate
from tenon.formats.text.tokenizer import load_tokenizer


def tool(name, properties=None, required=(), strict=None, **more):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required), **more}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def user(content):
    return {"role": "user", "content": content}


def calling(*calls, **more):
    """An assistant message, from (name, arguments) pairs."""
    listed = [
        {"id": f"toolu_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": listed, **more}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"toolu_{number}", "content": content}


TOOLS = [tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, ["city"]), tool("now")]
OSLO, NOW = ("weather", '{"city": "Oslo", "days": 3}'), ("now", "{}")


@dataclass(frozen=True)
class Family:
    turn_tokens: tuple  # always control tokens
    own_tokens: tuple  # control tokens in some releases, and ordinary added tokens in others
    turn: str  # Jinja for the message `m`
    opening: str  # Jinja for the start of the reply
    thought: str  # from here on: what the model writes, with {} for the text
    answer: str
    call: str  # OSLO
    two_calls: str | None  # OSLO and NOW
    published: str | None = None
    signs: str = ""  # what the real template's instructions mention


CHATML = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>"), ("<think>", "</think>", "<tool_call>", "</tool_call>")
HERMES_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>"
)
DSML_CALL = (
    '\n\n<Dtool_calls>\n<Dinvoke name="weather">\n<Dparameter name="city" string="true">Oslo</Dparameter>\n'
    '<Dparameter name="days" string="false">3</Dparameter>\n</Dinvoke>\n{}</Dtool_calls>'
)
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>'
INKLING_CALL = 'weather<|content_invoke_tool_json|>{"name":"weather","args":{"city":"Oslo","days":3}}<|end_message|>'
GLM_CALL = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n</tool_call>"
)
MINIMAX_CALL = (
    '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n{}</minimax:tool_call>'
)
KIMI_TOKENS = tuple(
    f"<|tool_{x}|>"
    for x in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
)
KIMI_CALL = '{0}{1}functions.weather:0{2}{{"city": "Oslo", "days": 3}}{3}{more}{4}'
R1_TOKENS = tuple(f"<｜tool▁{x}｜>" for x in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"))
R1_CALL = '{0}{1}function{2}weather\n```json\n{{"city": "Oslo", "days": 3}}\n```{3}{more}{4}'
MISTRAL_TURN = "{{ '[INST]' ~ m.content ~ '[/INST]' if m.role == 'user' else m.content ~ '</s>' }}"

FAMILIES = {
    "hermes": Family(
        *CHATML_TOKENS,
        CHATML,
        "<|im_start|>assistant\n{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
        "<think>\n{}\n</think>\n\n",
        "{}",
        HERMES_CALL,
        HERMES_CALL + '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
        "Qwen-Qwen3-0.6B",
        "<tool_call>",
    ),
    "qwen-xml": Family(
        *CHATML_TOKENS,
        CHATML,
        "<|im_start|>assistant\n<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}",
        "{}\n</think>\n\n",
        "{}",
        XML_CALL,
        XML_CALL + "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        "Qwen3.5-4B",
        "<tool_call><function=><parameter=>",
    ),
    "harmony": Family(
        ("<|call|>", "<|return|>"),
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>",
        "<|start|>assistant",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo","days":3}',
        None,
        "openai-gpt-oss-120b",
        "<|channel|>",
    ),
    "gemma": Family(
        ("<|turn>", "<turn|>", "<|think|>", "<|tool>", "<tool|>", "<|tool_response>", "<tool_response|>"),
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        "<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n",
        "<|turn>model\n{{ '<|channel>thought\n<channel|>' if not enable_thinking }}",
        "<|channel>thought\n{}\n<channel|>",
        "{}",
        GEMMA_CALL,
        GEMMA_CALL + "<|tool_call>call:now{}<tool_call|>",
        "google-gemma-4-31B-it",
        "<|tool_call>",
    ),
    "deepseek": Family(
        ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"),
        ("<think>", "</think>", "｜DSML｜"),
        "{{ '<｜User｜>' if m.role == 'user' else '<｜Assistant｜>' }}{{ m.content }}",
        "<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}",
        "{}</think>",
        "{}",
        DSML_CALL.format("").replace("D", "｜DSML｜"),
        DSML_CALL.format('<Dinvoke name="now">\n</Dinvoke>\n').replace("D", "｜DSML｜"),
        "deepseek-ai-DeepSeek-V4",
        "｜DSML｜",
    ),
    "inkling": Family(
        ("<|message_user|>", "<|message_system|>", "<|content_model_end_sampling|>", "<|unused_200024|>"),
        ("<|message_model|>", "<|content_text|>", "<|content_thinking|>", "<|content_invoke_tool_json|>",
         "<|end_message|>"),
        "<|message_{{ m.role | replace('assistant', 'model') }}|><|content_text|>{{ m.content }}<|end_message|>",
        "<|message_model|>",
        "<|content_thinking|>{}<|end_message|><|message_model|>",
        "<|content_text|>{}<|end_message|>",
        INKLING_CALL,
        INKLING_CALL + '<|message_model|>now<|content_invoke_tool_json|>{"name":"now","args":{}}<|end_message|>',
    ),
    "llama": Family(
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
        ("<|python_tag|>",),
        "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "",
        "{}",
        '{"name": "weather", "parameters": {"city": "Oslo", "days": 3}}',
        None,
        "meta-llama-Llama-3.1-8B-Instruct",
        "ipython",
    ),
    "mistral": Family(
        ("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
        ("[TOOL_CALLS]",),
        MISTRAL_TURN,
        "",
        "",
        "{}",
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}]',
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}, {"name": "now", "arguments": {}}]',
        "mistralai-Mistral-Nemo-Instruct-2407",
        "[TOOL_CALLS]",
    ),
    "mistral-args": Family(
        ("[INST]", "[/INST]"),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        MISTRAL_TURN,
        "",
        "[THINK]{}[/THINK]",
        "{}",
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo", "days": 3}',
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo", "days": 3}[TOOL_CALLS]now[ARGS]{}',
        None,
        "[TOOL_CALLS][ARGS][THINK]",
    ),
    "glm": Family(
        ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>",
         "</arg_value>"),
        "<|{{ m.role }}|>\n{{ m.content }}",
        "<|assistant|>{{ '\n<think></think>' if enable_thinking is false }}",
        "\n<think>{}</think>\n",
        "{}",
        GLM_CALL,
        GLM_CALL + "\n<tool_call>now\n</tool_call>",
        "GLM-4.6",
        "<tool_call><arg_key></arg_key>\n",
    ),
    "minimax": Family(
        ("]~b]", "[e~["),
        ("<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"),
        "]~b]{{ m.role }}\n{{ m.content }}[e~[\n",
        "]~b]ai\n<think>\n",
        "{}\n</think>\n\n",
        "{}",
        MINIMAX_CALL.format(""),
        MINIMAX_CALL.format('<invoke name="now">\n</invoke>\n'),
        None,
        "<minimax:tool_call>",
    ),
    "pythonic": Family(
        ("<|im_start|>", "<|im_end|>"),
        ("<|tool_call_start|>", "<|tool_call_end|>"),
        CHATML,
        "<|im_start|>assistant\n",
        "",
        "{}",
        '<|tool_call_start|>[weather(city="Oslo", days=3)]<|tool_call_end|>',
        '<|tool_call_start|>[weather(city="Oslo", days=3), now()]<|tool_call_end|>',
        "LFM2.5-Instruct",
        "<|tool_call_start|>",
    ),
    "granite": Family(
        ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"),
        ("<|tool_call|>",),
        "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n",
        "<|start_of_role|>assistant<|end_of_role|>",
        "",
        "{}",
        '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}]',
        '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}, '
        '{"name": "now", "arguments": {}}]',
        "ibm-granite-granite-3.3-2B-Instruct",
        "<|tool_call|>",
    ),
    "kimi": Family(
        ("<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>"),
        KIMI_TOKENS,
        "<|im_user|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>",
        "<|im_assistant|>assistant<|im_middle|>",
        "",
        "{}",
        KIMI_CALL.format(*KIMI_TOKENS, more=""),
        KIMI_CALL.format(*KIMI_TOKENS, more="{1}functions.now:1{2}{{}}{3}".format(*KIMI_TOKENS)),
        "moonshotai-Kimi-K2",
        "".join(KIMI_TOKENS),
    ),
    "deepseek-r1": Family(
        ("<｜User｜>", "<｜Assistant｜>"),
        ("<think>", "</think>", *R1_TOKENS),
        "{{ '<｜Assistant｜>' if m.role == 'assistant' else '<｜User｜>' }}{{ m.content }}",
        "<｜Assistant｜>",
        "",
        "{}",
        R1_CALL.format(*R1_TOKENS, more=""),
        R1_CALL.format(*R1_TOKENS, more="\n{1}function{2}now\n```json\n{{}}\n```{3}".format(*R1_TOKENS)),
        signs="```json" + "".join(R1_TOKENS),
    ),
}  # fmt: skip
SLOW = "glm", "minimax", "pythonic", "granite", "kimi", "deepseek-r1"  # in the tests that take long
SOME_SLOW = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in FAMILIES]
THINKERS = [name for name, family in FAMILIES.items() if family.thought]
PUBLISHED = [name for name, family in FAMILIES.items() if family.published]


@cache
def tokenizer_for(name, special=True):
    family = FAMILIES[name]
    controls = ("<s>", "</s>", *family.turn_tokens, *(family.own_tokens if special else ()))
    with tempfile.TemporaryDirectory() as folder:
        write_folder(Path(folder), controls, () if special else family.own_tokens)
        return load_tokenizer(folder)


@cache
def short_template(name, special=True):
    family = FAMILIES[name]
    head = "{# " + family.signs + " #}{{ tools | tojson if tools }}"
    source = head + "{% for m in messages %}" + family.turn + "{% endfor %}" + family.opening + "{# the end #}"
    return ChatTemplate(tokenizer_for(name, special), source)


@cache
def published_template(name):
    source = shared_data(f"templates/{FAMILIES[name].published}.jinja").read_text(encoding="utf-8")
    return ChatTemplate(tokenizer_for(name), source)


@cache
def tail_of(template, think=True):
    return template.dialect.tail(template.encode([user("Hello")], think=think))


def parse(dialect, tail, pieces, tools=TOOLS, cut=False):
    """(reasoning, content, [(name, arguments)])"""
    parser = dialect.parser(tail, tools)
    events = [event for piece in pieces for event in parser.push(piece)] + parser.finish(cut)
    calls = [event for event in events if isinstance(event, Call)]
    assert len({call.id for call in calls}) == len(calls)
    for call in calls:
        assert call.arguments.startswith(
            "".join(e.arguments for e in events if isinstance(e, CallPart) and e.id == call.id)
        )
    reasoning, content = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content))
    return reasoning, content, [(call.name, call.arguments) for call in calls]


def read(name, reply, tools=TOOLS, think=True, cut=False):
    """Whole and character by character, which must agree."""
    template = short_template(name)
    whole = parse(template.dialect, tail_of(template, think), [reply], tools, cut)
    assert parse(template.dialect, tail_of(template, think), reply, tools, cut) == whole
    return whole
