"""How a reply becomes text: whole characters, stop strings, the reasons to end, and pieces that add up."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internals import prepared
from tiny_chat import HELLO, Puppet

import tenon
from tenon.core.detokenizer import Detokenizer


@pytest.fixture(params=[False, True], ids=["plain", "overlapping"])
def puppet(chat_folder, monkeypatch, request):
    return Puppet(chat_folder, monkeypatch, overlaps=request.param)


def streamed(llm, prompt="Go", **options):
    """The pieces, which must add up to the completion on the last of them, and that to the same call unstreamed."""
    pieces = list(llm.stream(prompt, logprobs=1, **options))
    out = pieces[-1].completion
    assert [piece.finish_reason for piece in pieces[:-1]] == [None] * (len(pieces) - 1)
    assert "".join(pieces) == out.text
    assert [token for piece in pieces for token in piece.token_ids] == out.token_ids
    assert [entry for piece in pieces for entry in piece.logprobs] == out.logprobs
    assert [entry.token_id for entry in out.logprobs] == out.token_ids
    assert llm.generate(prompt, logprobs=1, **options) == out
    return pieces, out


def test_a_character_whose_bytes_are_in_different_tokens_comes_whole(puppet):
    pieces, _ = streamed(puppet.will_say(puppet.bytewise("a🦙日".encode())))
    assert pieces == ["a", "", "", "", "🦙", "", "", "日", ""]


def test_a_reply_that_is_cut_inside_a_character_ends_in_a_replacement(puppet):
    _, out = streamed(puppet.will_say(puppet.bytewise("a🦙".encode())), max_tokens=3)
    assert (out.text, out.finish_reason) == ("a\ufffd", "length")


@pytest.mark.parametrize(
    ("parts", "stop", "text", "stop_string"),
    [
        (["three ", "four", " ", "five", " six"], "four five", "three ", "four five"),
        (["Hello", "?!\n", "world"], ["x", "\n"], "Hello?!", "\n"),
        (["three ", "four", " fi"], "four five", "three four fi", None),
        (["a", "a", "a", "b", "c"], "aab", "a", "aab"),
        (["Hello"], ["Hello", "el"], "H", "el"),
        (["Hello"], "H", "", "H"),
    ],
)
def test_stop_strings(puppet, parts, stop, text, stop_string):
    _, out = streamed(puppet.will_say(*parts), stop=stop)
    assert (out.text, out.finish_reason, out.stop_string) == (text, "stop", stop_string)


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab🦙", max_size=12), st.lists(st.text("ab🦙", min_size=1, max_size=4), max_size=3), st.data())
def test_text_does_not_depend_on_how_it_is_cut_into_tokens(text, stops, data):
    raw = text.encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=10)))
    tokens = [raw[start:end] for start, end in zip([0, *cuts], [*cuts, len(raw)], strict=True)]
    stream = Detokenizer(tokens.__getitem__, stops)
    stopped = any(stream.push(token) for token in range(len(tokens)))
    stream.flush()
    ends = (text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    head = next(ends, None)
    assert stopped == (head is not None)
    assert "".join(stream.pieces) == (min((head.removesuffix(stop) for stop in stops), key=len) if stopped else text)


@pytest.mark.parametrize("end", ["</s>", "<|im_end|>"], ids=["of the config", "of the tokenizer"])
def test_every_end_token_ends_a_reply_and_is_not_text(puppet, end):
    llm = puppet.will_say("Hello", end, "world")
    _, out = streamed(llm)
    assert (out.text, out.finish_reason, out.token_ids) == ("Hello", "stop", llm.tokenizer.encode_prompt("Hello" + end))
    _, out = streamed(llm, ignore_eos=True, max_tokens=9)
    assert (out.text, out.finish_reason, len(out.token_ids)) == ("Helloworld", "length", 9)


def test_no_room_and_no_tokens(chat_folder, device):
    with tenon.LLM(chat_folder, device, context=40) as llm:
        for prompt_tokens, max_tokens, made in (35, 100, 5), (35, None, 5), (39, 1, 1), (40, 1, 0), (3, 0, 0):
            out = llm.generate([7] * prompt_tokens, max_tokens, ignore_eos=True)
            assert (len(out.token_ids), out.finish_reason, out.prompt_tokens) == (made, "length", prompt_tokens)
        assert [piece.finish_reason for piece in llm.stream(HELLO[0]["content"], max_tokens=0)] == ["length"]


def test_sampling_defaults_and_end_tokens_come_from_the_checkpoint(chat_folder, tmp_path):
    def reply(generation, **options):
        (folder / "generation_config.json").write_text(json.dumps(generation))
        with tenon.LLM(folder, "reference") as llm:
            return llm.generate("Hello", max_tokens=12, **options).token_ids

    folder = shutil.copytree(chat_folder, tmp_path / "model")
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.5}
    greedy, sampled = reply({}), reply({}, seed=1, **settings)
    assert reply({"temperature": 0.6}) == reply({"do_sample": True}, temperature=0) == greedy
    assert reply({"do_sample": True, **settings}, seed=1) == sampled != greedy
    assert reply({"eos_token_id": [0, greedy[1]]}) == greedy[:2]


def test_a_request_can_be_polled_at_any_pace(puppet):
    llm = puppet.will_say("<think>", "Hello world", "</think>", "it's 7")
    wanted, handle = llm.chat(HELLO), prepared(llm, HELLO)
    assert handle.poll() is None
    handle.submit()
    while llm._runtime.engine.busy:
        llm._runtime.engine.advance()
    assert handle.ended and not handle.done and handle.generated_tokens == len(wanted.token_ids)
    piece = handle.poll()
    assert (piece.reasoning, piece.text, piece.completion) == ("Hello world", "it's 7", wanted)
    assert handle.done and handle.poll() is None


def test_a_cancelled_request_gives_what_it_had(puppet):
    llm = puppet.will_say(puppet.bytewise(b"abcdefgh"))
    handle = prepared(llm, "Go")
    handle.submit()
    while handle.generated_tokens < 3:
        llm._runtime.engine.advance()
    handle.cancel()
    piece = handle.poll()
    assert (piece.text, piece.finish_reason) == ("abc", "cancelled")


@pytest.mark.parametrize("how", ["close", "drop"])
def test_leaving_a_stream_frees_its_pages(puppet, how):
    llm = puppet.will_say([7] * 100)
    stream = llm.stream("Go")
    next(stream)
    assert llm._runtime.engine.stats().held_pages == 1
    if how == "close":
        stream.close()
    del stream
    steps = len(puppet.backend.steps)
    llm._runtime.engine.advance()
    assert llm._runtime.engine.stats().held_pages == 0 and len(puppet.backend.steps) == steps


TOOLS = [{"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}]
LONG = "Hello world " * 40


def call_of(text):
    return f"<tool_call>\n{json.dumps({'name': 'note', 'arguments': {'text': text}})}\n</tool_call>"


def test_the_deltas_of_a_call_add_up_to_it(puppet):
    taken_back = call_of(LONG).replace("}}", ', "text": "b"}}')
    llm = puppet.will_say(call_of("a"), call_of(LONG), taken_back)
    pieces = list(llm.stream(HELLO, tools=TOOLS))
    deltas, calls = [delta for piece in pieces for delta in piece.tool_call_deltas], pieces[-1].completion.tool_calls
    by_index = [[delta for delta in deltas if delta.index == index] for index in range(4)]
    assert [len(same) > 1 for same in by_index] == [False, True, True, False]
    assert [call for piece in pieces for call in piece.tool_calls] == calls
    for call, same in zip(calls, [by_index[0], by_index[1], by_index[3]], strict=True):
        assert {(delta.id, delta.name) for delta in same} == {(call["id"], "note")}
        assert "".join(delta.arguments for delta in same) == call["function"]["arguments"]
    assert [call["function"] for call in llm.chat(HELLO, TOOLS).tool_calls] == [call["function"] for call in calls]


def test_stop_strings_apply_to_the_answer_alone(puppet):
    said = "<think>", "Hello world", "</think>", call_of("Hello world"), "it's world"
    llm = puppet.will_say(*said, " and more")
    pieces = list(llm.stream(HELLO, tools=TOOLS, stop=["world", "think"]))
    out = pieces[-1].completion
    assert (out.reasoning, out.text, out.stop_string, len(out.tool_calls)) == ("Hello world", "it's ", "world", 1)
    assert out.token_ids == [token for part in said for token in llm.tokenizer.encode_prompt(part)]
    assert "".join(pieces) == out.text


def test_a_raw_prompt_has_no_reasoning_to_spare(puppet):
    assert puppet.will_say("<think>", "Hello world").generate("Go", stop="world").text == "<think>Hello "
