"""Lists of prompts and conversations, the asyncio calls, classes as schemas, and plugins that bring experiments."""

import asyncio
import enum
import json
import pickle
import threading

import numpy as np
import pydantic
import pytest
from command import assert_refused, run, write_model

import tenon
from tenon import TenonError, ops
from tenon.chat.structured.classes import schema_of
from tenon.errors import PromptTooLong
from tenon.llm import runtime_of

CHATS = [[{"role": "user", "content": text}] for text in ("one", "two and two", "three")]
SHORT = {"max_tokens": 5, "temperature": 1, "seed": 3}
ENDLESS = {"ignore_eos": True}
EXPERIMENT = """
from tenon import ops

def only_seven(tokens, logits):
    logits[7] += 1000

HOOKS = {"flip": {"layers.0": lambda x: ops.rowwise(lambda y: -y, x)}}
TRANSFORMS = {"lm_head.weight": lambda name, weight: 2 * weight}
LOGIT_PROCESSORS = {"seven": only_seven}
SAMPLERS = {"worst": lambda tokens, logits: logits.argmin()}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("batches"))


@pytest.fixture(scope="module")
def llm(folder):
    with tenon.LLM(folder, "reference", context=4096, prefix_cache=False, draft=None) as llm:
        yield llm


def fails_late(tokens, logits):
    raise ValueError("no")


def assert_idle(llm):
    for thread in threading.enumerate():
        if thread.name == "tenon-steps":
            thread.join(60)
    engine = runtime_of(llm).engine
    before = engine.stats().generated_tokens
    engine.advance()
    assert not engine.busy and engine.stats().generated_tokens == before
    engine.scheduler.pool.check([])


def test_a_list_of_conversations_gives_what_each_gives_alone(llm):
    own = [{}, {"max_tokens": 2, "seed": None}, {"seed": 9}]
    alone = [llm.chat(CHATS[0], **SHORT), llm.chat(CHATS[1], **SHORT | {"max_tokens": 2})]
    alone.append(llm.chat(CHATS[2], **SHORT | {"seed": 9}))
    assert llm.chat(CHATS, item_options=own, **SHORT) == alone
    assert asyncio.run(llm.achat(CHATS, item_options=own, **SHORT)) == alone


def test_prompts_share_a_seed_only_if_it_is_given(llm):
    def replies(**options):
        return {tuple(reply.token_ids) for reply in llm.generate([[7]] * 4, 8, temperature=50, **options)}

    assert len(replies(ignore_eos=True)) == 4 and len(replies(seed=3)) == 1


def test_an_item_can_have_its_own_tools(llm):
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
    plain, armed = llm.chat([CHATS[0]] * 2, item_options=[{}, {"tools": tools}], max_tokens=0)
    assert plain.prompt_tokens < armed.prompt_tokens == llm.chat(CHATS[0], tools, max_tokens=0).prompt_tokens


@pytest.mark.parametrize("call", [tenon.LLM.generate, lambda *a, **k: asyncio.run(tenon.LLM.agenerate(*a, **k))])
def test_errors_name_their_item_and_need_not_lose_the_others(llm, call):
    prompts, own = ["a", [1] * 5000, "b", "c"], [{}, {}, {"logit_processors": [fails_late]}, {}]
    first, too_long, late, last = call(llm, prompts, item_options=own, errors="return", **SHORT)
    assert [first, last] == llm.generate(["a", "c"], **SHORT)
    assert isinstance(too_long, PromptTooLong) and str(too_long).startswith("Item 1: The prompt has 5000")
    assert str(pickle.loads(pickle.dumps(too_long))) == str(too_long)
    assert late.item == 2 and isinstance(late.__cause__, ValueError)

    before = runtime_of(llm).engine.stats().generated_tokens
    with pytest.raises(PromptTooLong, match=r"^Item 1: "):
        call(llm, prompts, **SHORT)
    assert runtime_of(llm).engine.stats().generated_tokens == before
    with pytest.raises(TenonError, match=r"^Item 0: A logit processor"):
        call(llm, ["b", "c"], item_options=own[2:], **ENDLESS)
    assert_idle(llm)
    with pytest.raises(TenonError, match=r"^The prompt has"):
        call(llm, prompts[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"errors": "ignore"}, "Choose 'raise' or 'return'"),
        ({"item_options": [{}]}, "3 items but 1 item_options"),
        ({"item_options": {"seed": 1}}, "must be a list"),
        ({"item_options": [{}, {"colour": 1}, {}]}, "Item 1: There is no option colour"),
        ({"progress": "yes"}, "progress"),
    ],
)
def test_bad_options_of_a_list_are_refused(llm, options, message):
    with pytest.raises(TenonError, match=message):
        llm.chat(CHATS, **options)


@pytest.mark.parametrize(("is_terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_only_a_terminal_is_shown_progress(llm, monkeypatch, capsys, is_terminal, wanted):
    monkeypatch.setattr("tenon.util.log.QUIET_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    llm.chat(CHATS, progress=wanted, **SHORT)
    assert ("Generating" in capsys.readouterr().err) == (is_terminal and wanted)


def test_coroutines_share_steps_that_run_off_the_loop(llm):
    threads = set()

    async def streamed(messages):
        note = [lambda tokens, logits: threads.add(threading.get_ident())]
        pieces = [piece async for piece in llm.astream(messages, logit_processors=note, **SHORT)]
        assert "".join(pieces) == pieces[-1].completion.text
        return pieces[-1].completion

    async def main():
        return await asyncio.gather(*map(streamed, CHATS))

    assert asyncio.run(main()) == llm.chat(CHATS, **SHORT)
    assert threads and threading.get_ident() not in threads
    assert_idle(llm)


@pytest.mark.parametrize("how", ["cancel", "close", "drop"])
def test_leaving_a_coroutine_cancels_its_request(llm, how):
    engine = runtime_of(llm).engine
    before = engine.stats().generated_tokens

    async def main():
        if how == "cancel":
            task = asyncio.create_task(llm.agenerate(["a", "b"], **ENDLESS))
            while engine.stats().generated_tokens == before:
                await asyncio.sleep(0.001)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        else:
            stream = llm.astream("a", **ENDLESS)
            await anext(stream)
            if how == "close":
                await stream.aclose()
            del stream
        while engine.stats().running and any(thread.name == "tenon-steps" for thread in threading.enumerate()):
            await asyncio.sleep(0.001)

    asyncio.run(main())
    assert_idle(llm)
    assert engine.stats().generated_tokens - before < 4000


def test_closing_the_model_ends_its_coroutines(folder):
    async def main():
        llm = tenon.LLM(folder, "reference", context=4096)
        stream = llm.astream("a", **ENDLESS)
        await anext(stream)
        llm.close()
        with pytest.raises(TenonError, match="closed"):
            async for _ in stream:
                pass

    asyncio.run(main())


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Part(pydantic.BaseModel):
    mood: Mood


class Label(pydantic.BaseModel):
    properties: bool
    part: Part | None


class Roomy(pydantic.BaseModel, extra="allow"):
    settings: dict[str, Part] = {"properties": {"mood": "good"}}


def test_a_class_allows_only_its_own_keys(llm):
    commas = dict.fromkeys(llm.tokenizer.encode(","), 100)  # so that the model adds a key wherever it may
    for seed in range(3):
        reply = llm.chat(CHATS[0], json_schema=Label, logit_bias=commas, seed=seed, max_tokens=200)
        assert Label.model_validate_json(reply.text).model_dump(mode="json") == json.loads(reply.text)
    assert schema_of(pydantic.TypeAdapter(list[Part]))["$defs"]["Part"]["additionalProperties"] is False
    roomy, written = schema_of(Roomy), Roomy.model_json_schema()
    assert roomy["additionalProperties"] is True and roomy["properties"] == written["properties"]


def test_a_plugin_brings_an_experiment(llm, folder, tmp_path, capsys):
    (plugin := tmp_path / "experiment.py").write_text(EXPERIMENT)
    ids, plain = [5, 6, 7], llm.logits([5, 6, 7])
    own = {"same": {"embedding": lambda x: ops.rowwise(lambda y: y, x)}}
    with tenon.LLM(folder, "reference", context=64, plugins=[plugin], hooks=own) as served:
        np.testing.assert_allclose(served.logits(ids, hooks={"same": 1}), 2 * plain, atol=1e-5)
        np.testing.assert_allclose(served.logits(ids, hooks={"flip": 1}), -2 * plain, atol=1e-5)
        assert served.generate(ids, 2, logit_processors=["seven"]).token_ids == [7, 7]
        assert served.generate(ids, 1, sampler="worst").token_ids == [plain[-1].argmin()]
        with pytest.raises(TenonError, match=r"no sampler 'seven'\. Choose from: worst"):
            served.generate(ids, sampler="seven")
    with pytest.raises(TenonError, match="no logit processor 'seven'"):
        llm.generate(ids, logit_processors=["seven"])
    for arguments, message in ({"plugins": [plugin] * 2}, "twice"), ({"plugins": plugin, "tp": 2}, "Leave tp out"):
        with pytest.raises(TenonError, match=message):
            tenon.LLM(folder, **arguments)

    command = "run", folder, "hi", "--device", "reference", "--context", 64, "--plugin", plugin, "--max-tokens", 2
    outcome = run(capsys, *command, "--json", "--logit-processor", "seven", "--hook", "flip=0.25")
    assert json.loads(outcome.out)["token_ids"] == [7, 7]
    assert_refused(run(capsys, *command, "--hook", "flip"), "a name and a strength")
    plugin.write_text("SAMPLERS = {'worst': 3}")
    assert_refused(run(capsys, *command), "SAMPLERS in the plugin")
