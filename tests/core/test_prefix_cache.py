"""What the prefix cache promises for models that forget, in pools of a modest size, on a back end that checks pages."""

import random

import pytest
from fakes import Exacting, hashed_logits
from workloads import VOCAB, Case, drain, make_engine

from tenon.core.kv_cache import snapshot_positions
from tenon.core.kv_cache.sizing import USUAL_SNAPSHOTS, plan_memory
from tenon.core.kv_cache.spec import CacheLayout, pages_for
from tenon.core.sampling import Sampling
from tenon.errors import TenonError

# In the proportions of real models.
LAYOUTS = {
    "qwen3.8": CacheLayout(slot_pages=75),
    "gpt-oss": CacheLayout(windows=(128,)),
    "gemma": CacheLayout(windows=(1024, 1024)),
    "inkling": CacheLayout(windows=(512, 512), slot_pages=2),
    "mistral": CacheLayout(has_full_attention=False, windows=(512,)),
}
DEVICES = {"cpu": {"step_tokens": 258}, "cuda": {"step_tokens": 2048, "overlaps": True}}
OPEN, THINK = [0, 1, 0], [2, 2]  # the generation prompt; only the newest turn keeps the second part


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture(params=DEVICES)
def limits(request):
    return DEVICES[request.param]


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


def modest_engine(layout, limits, tokens, snapshots):
    """Has room for one sequence of `tokens`, and so many snapshots."""
    return make_engine(
        layout.sequence_pages(tokens) + snapshots * layout.snapshot_pages(tokens), True, layout, **limits
    )


def run(engine, *cases):
    for case in cases:
        engine.submit(case.request)
    while engine.busy:
        engine.advance()
    drain(engine)
    for case in cases:
        case.check()


class Chat:
    def __init__(self, engine):
        self.engine, self.seen, self.redone = engine, [], []

    def ask(self, history, message, new):
        """Returns the reply, and notes how many tokens were computed that an earlier request had computed."""
        prompt = history + message + OPEN + THINK
        case = Case(prompt, new, Sampling(seed=len(self.seen)))
        case.request.last_message = len(history) - 20
        run(self.engine, case)
        unchanged = max((common_length(prompt, earlier) for earlier in self.seen), default=0)
        self.redone.append(unchanged - case.request.cached_tokens)
        self.seen.append(case.expected)
        return case.expected[len(prompt) :]


def common_length(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


@pytest.mark.parametrize(("keeps_reasoning", "limits"), [(False, "cpu"), (True, "cuda")], indirect=["limits"])
def test_five_turns_each_regenerated_and_edited(layout, limits, keeps_reasoning):
    chat, history = Chat(modest_engine(layout, limits, 3500, snapshots=7)), text(300, "system")
    for turn, (asked, answered) in enumerate([(12, 40), (900, 257), (5, 600), (300, 20), (60, 9)]):
        chat.ask(history, text(asked, turn), answered)
        chat.ask(history, text(asked, turn), 9)
        message = text(asked, f"edited {turn}")
        reply = chat.ask(history, message, answered)
        history += message + OPEN + (THINK + reply if keeps_reasoning else [3, *reply[answered // 2 :]])
    assert max(chat.redone) <= 256


@pytest.mark.parametrize("reply", range(214, 230, 3))
def test_a_reply_that_ends_near_a_cut_and_loses_its_last_tokens(limits, reply):
    chat, history = Chat(modest_engine(LAYOUTS["qwen3.8"], limits, 600, snapshots=4)), text(30, 0)
    history += [1] * 5 + OPEN + THINK + chat.ask(history, [1] * 5, reply)[:-3]
    chat.ask(history, text(20, 1), 1)
    assert max(chat.redone) <= 256


@pytest.mark.parametrize("limits", ["cpu"], indirect=True)
def test_an_edit_anywhere_in_a_long_message(layout, limits):
    history, message = text(500, "history"), text(2000, "message")
    for at in 0, 267, 1035, 1700, 1999:
        chat = Chat(modest_engine(layout, limits, 5000, snapshots=USUAL_SNAPSHOTS))
        chat.ask(history, message, 140)
        chat.ask(history, [*message[:at], message[at] ^ 1, *message[at + 1 :]], 1)
        assert max(chat.redone) <= 256


def test_a_very_long_message_is_replaced(layout, limits):
    chat, history = Chat(modest_engine(layout, limits, 7000, snapshots=4)), text(1000, "history")
    for seed in 1, 2:
        chat.ask(history, text(5500, seed), 3)
    assert max(chat.redone) <= 64


@pytest.mark.parametrize("limits", ["cuda"], indirect=True)
def test_chats_that_take_turns_in_a_pool_full_of_old_ones(layout, limits):
    engine = modest_engine(layout, limits, 4 * 2000, snapshots=24)
    for seed in range(30):
        run(engine, Case(text(900, f"old {seed}"), 1))
    chats = {Chat(engine): text(100, seed) for seed in range(4)}
    for turn in range(3):
        for chat, history in chats.items():
            message = text(200, turn)
            history += message + OPEN + THINK + chat.ask(history, message, 150)
    assert max(max(chat.redone) for chat in chats) <= 256


def test_short_prompts_resume_too(layout, limits):
    engine, prompt = modest_engine(layout, limits, 200, snapshots=3), text(45, 0)
    cases = [Case(prompt, 5), Case(prompt, 5), Case(prompt[:-4] + text(30, 1), 5)]
    for case in cases:
        run(engine, case)
    assert [case.request.cached_tokens for case in cases] == [0, 32, 32]


@pytest.mark.parametrize("together", [1, 3, 12])
@pytest.mark.parametrize(("system", "own"), [(310, 20), (1500, 400)])
@pytest.mark.parametrize("layout", [CacheLayout(), *LAYOUTS.values()], ids=["plain", *LAYOUTS])
def test_a_shared_system_prompt_is_computed_at_most_twice(layout, limits, system, own, together):
    engine = modest_engine(layout, limits, system + 4 * (own + 40), snapshots=5)
    cases = [Case(text(system, "system") + text(own, seed), 4 + seed) for seed in range(12)]
    for first in range(0, len(cases), together):
        run(engine, *cases[first : first + together])
    chunks = [chunk for step in engine.backend.steps for chunk in step]
    for position in range(0, system - 31, 32):
        assert sum(0 <= position - chunk.start < len(chunk.tokens) for chunk in chunks) <= 2


def test_snapshots_shorten_no_chunk(layout):
    engine, prompt = modest_engine(layout, DEVICES["cuda"], 9000, 2 * USUAL_SNAPSHOTS), text(3000, 0)
    run(engine, Case(prompt, 1))
    assert [len(chunk.tokens) for [chunk] in engine.backend.steps] == [2048, 952]
    run(engine, again := Case(prompt, 1))
    run(engine, edited := Case(prompt[:1300] + text(9, 1), 1))
    assert (again.request.cached_tokens, edited.request.cached_tokens) == (2976, 1280)


def test_the_snapshots_of_one_long_chunk_do_not_flush_the_cache():
    engine = modest_engine(LAYOUTS["qwen3.8"], {"step_tokens": 4096}, 4500, snapshots=8)
    prompts = [text(100, seed) for seed in range(4)]
    for prompt in *prompts, text(4000, "long"):
        run(engine, Case(prompt, 1))
    run(engine, again := Case(prompts[-1], 1))
    assert again.request.cached_tokens == 64


def test_a_prompt_that_shares_half_of_one_three_windows_long(limits):
    layout, prompt = CacheLayout(windows=(128,)), text(3 * 128, 0)
    for pages in range(layout.sequence_pages(400), 40):
        engine, second = make_engine(pages, True, layout, **limits), Case(prompt[:192] + text(50, 1), 5)
        run(engine, Case(prompt, 5))
        run(engine, second)
        assert second.request.cached_tokens == 0


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_only_history_grows_with_the_context(layout, limits, prefix_cache, monkeypatch):
    """Counts the pages that were ever written, which is what a back end's resident memory follows."""
    beside_history = []
    monkeypatch.setattr(snapshot_positions, "EDITABLE_TOKENS", 512)  # scaled down, like the steps, to level off sooner
    for tokens in 4096, 6144:
        engine = make_engine(5000, prefix_cache, layout, **limits | {"step_tokens": min(limits["step_tokens"], 512)})
        run(engine, Case(text(tokens, 0), 2))
        beside_history.append(len(engine.backend.touched) - layout.has_full_attention * pages_for(tokens + 1))
    assert beside_history[1] <= beside_history[0] + 1


def test_the_planned_context_runs_in_the_planned_pages(layout, limits):
    backend = Exacting(hashed_logits, layout)
    for pages in layout.sequence_pages(1), layout.sequence_pages(700), layout.sequence_pages(1500) + 1:
        planned, context = plan_memory(backend, 4000, None, pages)
        assert planned == pages and (context == 4000 or layout.sequence_pages(context + 1) > pages)
        engine = make_engine(pages, True, layout, **limits)
        run(engine, *(Case(text(context - 9, 0), 9) for _ in range(2)))
    with pytest.raises(TenonError, match="The KV cache for 32 tokens takes"):
        plan_memory(backend, 4000, None, layout.sequence_pages(1) - 1 or 0.5)


def test_a_default_pool_has_room_for_snapshots_but_not_for_every_window_page(layout):
    backend = Exacting(hashed_logits, layout)
    backend.usual_tokens, backend.spare_bytes = 8192, lambda: 1 << 40
    pages, context = plan_memory(backend, 1 << 17, None, None)
    beside_history = pages - pages_for(context if layout.has_full_attention else 8192)
    assert context == 1 << 17 and beside_history // layout.snapshot_pages(context) in range(16, 21)


@pytest.mark.parametrize("shared_pages", [0, 1, 3, 4, 20])
def test_a_prompt_is_hashed_little_beyond_its_first_miss(shared_pages):
    engine, first = make_engine(256), text(32 * 64, 0)
    run(engine, Case(first, 1))
    request = Case(first[: 32 * shared_pages] + text(32 * 64, 1), 1).request
    assert engine.scheduler.prefix_cache.find(request).tokens == 32 * shared_pages
    assert len(request.page_keys(0)) <= 2 * shared_pages + 1
