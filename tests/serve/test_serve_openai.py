"""What is particular to /v1/chat/completions, /v1/completions, and the small routes."""

import json
import re

import numpy as np
import openai
import pytest
from conversations import WEATHER
from harness import CONTEXT, HELLO, VOCAB, events_of, refusal, scripted_llm, serving, write_model

import tenon

CHAT, RAW = "/v1/chat/completions", "/v1/completions"
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "%s"}}</tool_call>'


def texts_of(site, route, streamed, **fields):
    """By the choices' indices."""
    response = site.post(route, stream=streamed, **fields)
    texts = {}
    for chunk in events_of(response) if streamed else [response.json()]:
        for choice in chunk["choices"]:
            text = choice["text"] if route == RAW else choice["delta" if streamed else "message"].get("content", "")
            texts[choice["index"]] = texts.get(choice["index"], "") + text
    return [texts[index] for index in range(len(texts))]


@pytest.fixture(scope="module")
def real(model_folder):
    """Random weights, really computed."""
    with serving(tenon.LLM(model_folder, device="reference")) as site:
        yield site


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("route", [CHAT, RAW])
@pytest.mark.parametrize(
    ("said", "stop", "text"),
    [
        ("one two three four five six", "four five", "one two three "),
        ("Why?!\nBecause.", ["!", "\n"], "Why?"),
        ("one two three four fi", ["four five"], "one two three four fi"),
    ],
)
def test_stop_strings(site, route, streamed, said, stop, text):
    site.says(said)
    assert texts_of(site, route, streamed, stop=stop) == [text]


@pytest.mark.parametrize("route", [CHAT, RAW])
def test_choices_differ_and_follow_from_the_seed(real, route):
    fields = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 12, "ignore_eos": True}
    texts = texts_of(real, route, False, **fields)
    assert len(set(texts)) == 3
    assert texts_of(real, route, True, **fields) == texts
    assert texts_of(real, route, False, **fields | {"n": 1}) == texts[:1]  # alone as among others
    usage = real.post(route, **fields).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(real.prompts[-1]), 36)


@pytest.mark.parametrize(
    "setting",
    [{"top_k": 2}, {"top_p": 0.1}, {"min_p": 0.9}, {"repetition_penalty": 0.02}, {"presence_penalty": -20},
     {"frequency_penalty": -20}, {"temperature": 0.05}, {"logit_bias": {77: 100}}, {"seed": 2}],
    ids=lambda setting: next(iter(setting)),
)  # fmt: skip
def test_each_sampling_setting_reaches_the_model(real, setting):
    base = {"seed": 1, "temperature": 1, "max_tokens": 8, "ignore_eos": True}
    served = real.post(RAW, return_token_ids=True, **base | setting).json()["choices"][0]["token_ids"]
    assert served == real.llm.generate("Hello", **base | setting).token_ids
    assert served != real.llm.generate("Hello", **base).token_ids


def test_a_stream_has_the_shape_of_openais(site):
    site.says(CALL % "Paris" + CALL % "Oslo")
    response = site.post(CHAT, stream=True, tools=TOOLS, stream_options={"include_usage": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("\n\ndata: [DONE]\n\n")
    *chunks, last = events_of(response)
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == len(site.model.script) + 1
    assert len({chunk["id"] for chunk in [*chunks, last]}) == 1 and not any(chunk["usage"] for chunk in chunks)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"]["role"] == "assistant"
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert [call["index"] for call in calls] == [0, 1] and calls[0]["id"] != calls[1]["id"]
    assert all(chunk["choices"] for chunk in events_of(site.post(CHAT, stream=True)))  # no usage unless asked for


def test_call_indices_go_on_from_chunk_to_chunk(site):
    site.says(f"{CALL % 'Paris'} and {CALL % 'Oslo'}")
    site.model.hold()
    calls = []
    with site.openai.chat.completions.create(model="any", messages=HELLO, tools=TOOLS, stream=True) as stream:
        site.model.allow(len(site.model.script))  # the first may come while the second is still being written
        for chunk in stream:
            calls += chunk.choices[0].delta.tool_calls or []
            if calls:
                site.model.release()
    assert [call.index for call in calls] == [0, 1]


@pytest.mark.parametrize("streamed", [False, True])
def test_chat_logprobs_cover_every_token(site, streamed, monkeypatch):
    monkeypatch.setattr(site.model, "lead", 12)  # so that a logprob is not rounded to 0
    site.says("Hi 🙂")
    reply = site.openai.chat.completions.create(
        model="any", messages=HELLO, logprobs=True, top_logprobs=3, stream=streamed
    )
    choices = [chunk.choices[0] for chunk in reply] if streamed else reply.choices
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Hi 🙂<|im_end|>"
    assert any(entry.token.startswith("bytes:\\x") for entry in entries)
    for entry in entries:
        assert len(entry.top_logprobs) == 3 and -0.01 < entry.logprob < 0
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


def test_effort_verbosity_and_template_variables_reach_the_prompt(site):
    site.says("<think>abc</think>Yes.")
    reply = site.post(CHAT, reasoning_effort="low", verbosity="low", chat_template_kwargs={"mood": "calm"}).json()
    assert "[effort low][mood calm]" in site.prompt and "system\nKeep your answers brief." in site.prompt
    assert 0 < reply["usage"]["completion_tokens_details"]["reasoning_tokens"] < reply["usage"]["completion_tokens"]


def test_allowed_tools_narrow_the_tools(site):
    clock = {"type": "function", "function": {"name": "get_time"}}
    site.post(CHAT, tools=[*TOOLS, clock], tool_choice={"type": "allowed_tools", "allowed_tools": {"tools": [clock]}})
    assert "get_time" in site.prompt and "get_weather" not in site.prompt


def test_a_reply_can_be_continued(site):
    site.post(CHAT, messages=[*HELLO, {"role": "assistant", "content": "Well,"}], continue_final_message=True)
    assert site.prompt.endswith("Well,")


@pytest.mark.parametrize("route", [CHAT, RAW])
def test_regex_grammar_and_json_object(real, route):
    off = {"reasoning_effort": "none"} if route == CHAT else {}
    assert re.fullmatch(r"[0-9]{3}", texts_of(real, route, True, regex="[0-9]{3}", **off)[0])
    assert texts_of(real, route, False, grammar='start: "yes" | "no"', **off)[0] in ("yes", "no")
    close = {str(real.llm.tokenizer.encode("}")[0]): 100}
    text = texts_of(real, route, False, response_format={"type": "json_object"}, logit_bias=close, **off)[0]
    assert json.loads(text) == {}


def test_a_sampled_reply_keeps_to_the_script(site):
    assert texts_of(site, CHAT, False, temperature=1, n=64, seed=0) == ["Fine, thanks."] * 64


def test_a_request_like_opencodes(site):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'}}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "system", "content": "One."},
        {"role": "system", "content": [{"type": "text", "text": "Two.", "cache_control": {"type": "ephemeral"}}]},
        {"role": "user", "content": [{"type": "text", "text": "Weather?"}], "id": 17},
        {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "Snow"}, image, {"type": "x"}]},
    ]
    extras = {"promptCacheKey": "s", "store": False, "user": "u", "max_tokens": 32000, "top_k": -1, "seed": None}
    assert texts_of(site, CHAT, True, messages=messages, tools=TOOLS, tool_choice="auto", **extras) == ["Fine, thanks."]
    assert re.search(r"One\..*Two\..*Weather.*<think>Ask\..*Oslo.*Snow\n\[image omitted", site.prompt, re.DOTALL)


def test_prompts_as_texts_or_ids_one_or_many(real):
    tokenizer, fields = real.llm.tokenizer, {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
    prompts = ["Hello", "<|im_start|>world"]
    ids = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    first, second = (reply.text for reply in real.llm.generate(prompts, **fields))
    for given in prompts, ids:
        assert texts_of(real, RAW, False, prompt=given[1], **fields) == [second]
        assert real.prompts[-1] == ids[1]
        assert texts_of(real, RAW, True, prompt=given, n=2, **fields) == [first, first, second, second]


def test_a_raw_completion_stops_at_sixteen_tokens_by_default(site):
    site.says("abcdefghijklmnopqrstuvwxyz" * 2)
    reply = openai.types.Completion.model_validate(site.post(RAW, max_tokens=None).json())
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (16, "length")


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
@pytest.mark.parametrize("streamed", [False, True])
def test_echo_scores_the_whole_prompt_even_when_it_is_cached(real, streamed, max_tokens):
    prompt = "Hello 🙂 world, it's 2024! " * 5
    ids = real.llm.tokenizer.encode_prompt(prompt)
    real.post(RAW, prompt=prompt, max_tokens=1)
    assert real.post(RAW, prompt=prompt, max_tokens=1).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    response = real.post(RAW, prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, stream=streamed)
    choices = [chunk["choices"][0] for chunk in (events_of(response) if streamed else [response.json()])]
    scored = {key: [x for choice in choices for x in choice["logprobs"][key]] for key in choices[0]["logprobs"]}
    assert "".join(choice["text"] for choice in choices) == prompt + real.llm.generate(prompt, max_tokens).text
    assert {len(values) for values in scored.values()} == {len(ids) + max_tokens} and len(scored) == 4
    assert scored["token_logprobs"][0] is None and scored["top_logprobs"][0] is None
    logits = real.llm.logits(ids)[:-1]
    truth = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert scored["token_logprobs"][1 : len(ids)] == pytest.approx(truth[range(len(ids) - 1), ids[1:]], abs=1e-4)
    assert [max(top.values()) for top in scored["top_logprobs"][1 : len(ids)]] == pytest.approx(truth.max(-1), abs=1e-4)
    for token, offset in list(zip(scored["tokens"], scored["text_offset"], strict=True))[1 : len(ids)]:
        assert prompt[offset:].startswith("🙂" if token.startswith("bytes:") else token)
    assert scored["text_offset"][len(ids) :][:1] == [len(prompt)][:max_tokens]


def test_echo_without_logprobs(site):
    assert texts_of(site, RAW, True, prompt=site.llm.tokenizer.encode("Well? "), echo=True) == ["Well? Fine, thanks."]


def test_a_model_without_a_tokenizer_works_on_ids(start, model_folder, tmp_path):
    for name in "config.json", "model.safetensors":
        (tmp_path / name).write_bytes((model_folder / name).read_bytes())
    site = start(tenon.LLM(tmp_path, device="reference"))
    chunks = events_of(site.post(RAW, prompt=[5, 6], max_tokens=4, logprobs=0, stream=True))
    ids = site.llm.generate([5, 6], 4).token_ids
    assert [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]] == ids
    assert chunks[0]["choices"][0]["logprobs"]["tokens"][0] == f"token_id:{ids[0]}"
    for response in (
        site.post(RAW),
        site.post(CHAT),
        site.post("/tokenize", prompt="a"),
        site.post("/detokenize", tokens=[]),
    ):
        assert "no tokenizer" in refusal(response)


def test_tokenize_gives_the_ids_that_the_model_gets(site):
    for route, fields in (RAW, {"prompt": "<s><|im_start|>Hi 🙂"}), (CHAT, {"messages": HELLO, "tools": TOOLS}):
        site.post(route, **fields)
        ids = site.prompts[-1]
        assert site.post("/tokenize", **fields).json() == {"tokens": ids, "count": len(ids), "max_model_len": CONTEXT}
        assert site.post("/detokenize", tokens=ids).json() == {"prompt": site.prompt}
        assert site.prompt.count("<s>") == 1
    bare = site.post("/tokenize", prompt="Hi", add_special_tokens=False).json()["tokens"]
    assert bare == site.llm.tokenizer.encode("Hi")


@pytest.mark.parametrize("token", [-1, VOCAB, 1.5, True, "7", None, [1], 2**64 - 1])
def test_a_bad_token_id_is_refused(site, token):
    assert "token id" in refusal(site.post("/detokenize", tokens=[5, token]))
    assert "token id" in refusal(site.post(RAW, prompt=[5, token]))


def test_each_client_lists_the_model(site):
    assert [(model.id, model.max_model_len) for model in site.openai.models.list()] == [("tiny", CONTEXT)]
    assert [(model.id, model.max_input_tokens) for model in site.anthropic.models.list()] == [("tiny", CONTEXT)]
    assert site.openai.models.retrieve("org/other").id == site.anthropic.models.retrieve("tiny").id == "tiny"


def test_forty_strict_functions_with_patterns_and_long_limits(start, tmp_path):
    site = start(scripted_llm(write_model(tmp_path, context=32768)))
    inner = {"id": {"type": "string", "pattern": "^([a-z]+-)*[0-9]+$"}, "text": {"type": "string", "maxLength": 50_000}}
    schema = {"type": "object", "properties": {"a": {"type": "object", "properties": inner}}}
    tools = [
        {"type": "function", "function": {"name": f"f{n}", "strict": True, "parameters": schema}} for n in range(40)
    ]
    site.says('<tool_call>\n{"name": "f39", "arguments": {"a": {"id": "ab-1", "text": "Hi"}}}\n</tool_call>')
    reply = site.openai.chat.completions.create(model="any", messages=HELLO, tools=tools, tool_choice="required")
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f39", {"a": {"id": "ab-1", "text": "Hi"}})
