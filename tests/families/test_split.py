"""Every family and drafter, split between ranks that are threads. tests/parallel has processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import test_deepseek_v4_drafters
import test_gemma_assistant
import test_inkling_drafter
import test_latent
import test_mamba
import test_qwen
import test_qwen3_next
import test_sigmoid_routed
import tiny
from every_family import KEY_HEADS, LEAN_AND_SLOW, LEAN_MODELS, MODELS, suite_model
from loading import load
from scripted_drafts import script_drafts

import tenon
from tenon.backends import open_backend
from tenon.core.ir.graph import MAIN_PASS
from tenon.core.kv_cache.spec import Paged, RecurrentState
from tenon.parallel.messages import Order, chunks_of, words_of
from tenon.parallel.plans import plan_of_rank, require_divisible
from tenon.parallel.sharding import shard

SMALL = {"cache_bytes": 1 << 25, "threads": 1}


def split(path, device, ranks, **arguments):
    """An LLM that runs each step on every shard, with the chunks as the other ranks would hear them."""
    barrier, workers = threading.Barrier(ranks, timeout=600), ThreadPoolExecutor(ranks)
    parts = [None] * ranks

    def add_up(rank, rows):
        parts[rank] = rows.copy()
        barrier.wait()
        rows[:] = sum(parts)
        barrier.wait()

    def open_all(device, model, *_):
        shards = [shard(model, rank, ranks, lambda rows, rank=rank: add_up(rank, rows)) for rank in range(ranks)]
        first, *others = [open_backend(device, own, 1) for own in shards]
        launch, allocate = first.launch, first.allocate

        def launch_all(chunks, pass_name=MAIN_PASS):
            heard = words_of(Order.STEP, chunks=chunks).tolist()[1:]
            following = [workers.submit(other.launch, chunks_of(heard), pass_name) for other in others]
            try:
                return launch(chunks, pass_name)
            except BaseException:
                barrier.abort()
                raise
            finally:
                [one.result() for one in following]

        first.launch = launch_all
        first.allocate = lambda *sizes: [allocate(*sizes), *(other.allocate(*sizes) for other in others)]
        return first

    with mock.patch("tenon.load.engine.open_backend", open_all):
        return tenon.LLM(path, device, **SMALL | arguments)


def check(path, device, ranks):
    ids = tiny.ids(140)
    with tenon.LLM(path, device, draft=None, **SMALL) as whole, split(path, device, ranks, draft=None) as llm:
        assert tiny.mean_kl(whole.logits(ids), llm.logits(ids)) < 1e-6
        prompts, options = [ids[:70], ids[:5], ids[:80]], {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
        assert llm.generate(prompts, **options) == whole.generate(prompts, **options)
    model = load(path, None).model
    whole_bytes = plan_of_rank(model, 0, 1).weight_bytes
    plans = [plan_of_rank(model, rank, ranks) for rank in range(ranks)]
    assert all(plan.weight_bytes < whole_bytes * (1 / ranks + 0.25) for plan in plans)


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_two_and_four_ranks_agree_with_one(name, device, tmp_path):
    MODELS[name]().save_pretrained(tmp_path)
    for ranks in 2, 4:
        check(tmp_path, device, ranks)


@pytest.mark.parametrize("name", LEAN_AND_SLOW)
def test_the_families_that_add_no_op(name, tmp_path):
    LEAN_MODELS[name]().save_pretrained(tmp_path)
    check(tmp_path, "reference", 2)


def test_the_value_heads_of_a_gguf_take_turns(tmp_path):
    suite = test_qwen.TestQwen35()
    suite.convert(suite_model(suite, **KEY_HEADS), tmp_path / "model.gguf")
    check(tmp_path / "model.gguf", "reference", 2)


def own_drafter(suite):
    def write(folder):
        suite.publish(suite.make(), folder)
        return {"draft": "mtp"}

    return write


def assistant(folder):
    pair = test_gemma_assistant.TestLargeAssistant.__dict__.get("model") or test_gemma_assistant.AssistantSuite.model
    models = pair.__wrapped__.__func__(test_gemma_assistant.TestLargeAssistant)
    models.target.save_pretrained(folder)
    models.assistant.save_pretrained(folder / "assistant")
    return {"draft": folder / "assistant"}


DRAFTERS = {
    "qwen3.5": own_drafter(test_qwen.TestQwen35()),
    "deepseek-v4": own_drafter(test_deepseek_v4_drafters.TestMtp()),
    "dspark": own_drafter(test_deepseek_v4_drafters.TestDspark()),
    "inkling": own_drafter(test_inkling_drafter.TestMtp()),
    "glm-4-moe": own_drafter(test_sigmoid_routed.TestGlm4Moe()),
    "glm-5.3-flash": own_drafter(test_latent.TestGlm53Flash()),
    "deepseek-v3": own_drafter(test_latent.TestDeepSeekV3()),
    "nemotron-3": own_drafter(test_mamba.TestNemotron3()),
    "qwen3-next": own_drafter(test_qwen3_next.TestQwen3Next()),
    "gemma-4": assistant,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafter_is_split_too(name, tmp_path):
    arguments, prompt, proposals = DRAFTERS[name](tmp_path), tiny.ids(50), []
    with tenon.LLM(tmp_path, "reference", draft=None, **SMALL) as plain:
        reply = plain.generate(prompt, 16, 0, ignore_eos=True).token_ids
    for llm in tenon.LLM(tmp_path, "reference", **SMALL | arguments), split(tmp_path, "reference", 2, **arguments):
        with llm:
            asked = script_drafts(llm._runtime.engine, [prompt + reply], tiny.VOCAB)
            assert llm.generate(prompt, 16, 0, ignore_eos=True).token_ids == reply
            proposals.append(np.array([proposal for _, _, proposal in asked]))
    assert len(proposals[0]) > 10
    np.testing.assert_allclose(*proposals, rtol=1e-3)


@pytest.mark.parametrize(
    ("shape", "quant", "ranks", "most"),
    [("qwen3-8b", "q4_k", 4, 1.01), ("gpt-oss-120b", None, 8, 1.05), ("deepseek-v4-flash-6-layers", None, 4, 1.05)],
)
def test_a_rank_holds_little_more_than_its_share(shape, quant, ranks, most):
    model = load(f"shape:{shape}", quant).model
    whole, share = plan_of_rank(model, 0, 1), plan_of_rank(model, ranks - 1, ranks)
    assert share.weight_bytes < most * whole.weight_bytes / ranks
    assert {weight.format for weight in share.model.weights} == {weight.format for weight in whole.model.weights}


def test_ranks_beyond_the_kv_heads_keep_one_each():
    states = plan_of_rank(load("shape:qwen3.8-27b", None).model, 5, 8).model.states
    assert {x.heads for x in states if isinstance(x, Paged)} == {1}
    assert {x.parts for x in states if isinstance(x, RecurrentState)} == {6}


@pytest.mark.parametrize(
    ("shape", "quant", "ranks", "refusal"),
    [
        ("smollm2-135m", None, 2, "its 9 attention heads. Choose tp from: 1, 3, 9."),
        (
            "llama-3.2-1b",
            "q4_k",
            16,
            r"o_proj.weight, which is in Q4_K blocks of 256 values. Choose tp from: 1, 2, 4, 8.",
        ),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(shape, quant, ranks, refusal):
    with pytest.raises(tenon.TenonError, match=f"{refusal}$"):
        require_divisible(load(f"shape:{shape}", quant).model, ranks)


def test_a_rank_reads_only_its_own_rows_and_experts():
    model, reads = load("shape:gpt-oss-20b", None).model, []
    for weight in model.weights:
        read = weight.read
        object.__setattr__(weight, "read", lambda a, b, read=read: reads.append((a, b)) or read(a, b))
    weights = {weight.name: weight for weight in plan_of_rank(model, 1, 4).model.weights}
    for name, first, rows in ("self_attn.q_proj", 1024, 1024), ("mlp.experts.up_proj", 8 * 2880, 8 * 2880):
        weight = weights[f"model.layers.0.{name}.weight"]
        reads.clear()
        weight.read(0, 10), weight.read(weight.rows - 10, weight.rows)
        assert [span for span in reads if span != (0, 0)] == [(first, first + 10), (first + rows - 10, first + rows)]
