"""The engine's work on the CUDA back end, on the families' tiny models: snapshots, preemption, drafters and encoders.

Each model takes the emulator a while to compile, so it leaves out those that add no way of working.
"""

import itertools
from unittest import mock

import numpy as np
import pytest
import test_deepseek_v4
import test_deepseek_v4_drafters
import test_gemma
import test_gemma_assistant
import test_gemma_vision
import test_gpt_oss
import test_inkling
import test_inkling_drafter
import test_inkling_multimodal
import test_latent
import test_mamba
import test_more_vision
import test_qwen
import test_qwen3_next
import test_qwen_vision
import test_siglip
import test_sigmoid_routed
import tiny
from internals import extension_of, speculator_of
from media_suite import scores
from platforms import backends_in, cases, error, open_llm
from scripted_drafts import always_draft, script_drafts
from test_cuda_models import F16, OPTIONS

import tenon
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.fusion import precision
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.reference import ReferenceBackend, log_softmax
from tenon.core.ir import ops
from tenon.core.ir.graph import trace
from tenon.core.multimodal.encoder import EncoderRunner

# Rounding moves a few tokens by as much as a fault, where it flips an indexer's near-tie or a tiny delta net norms an
# output that is nearly zero. But a fault in the state moves every token after it.
MOST = 0.8
# The emulator leaves these out: their ops are emulated alone.
LEAN_DRAFTERS = {
    "deepseek-v3": test_latent.TestDeepSeekV3,
    "glm-4-moe": test_sigmoid_routed.TestGlm4Moe,
    "glm-5.3-flash": test_latent.TestGlm53Flash,
    "nemotron-3": test_mamba.TestNemotron3,
    "qwen3-next": test_qwen3_next.TestQwen3Next,
}
LEAN_HYBRIDS = {
    "glm-5": test_latent.TestGlm5,
    "granite-hybrid": test_mamba.TestGraniteHybrid,
    "lfm2": test_sigmoid_routed.TestLfm2,
}
HYBRIDS = {
    "qwen3.5": test_qwen.TestQwen35,
    "gemma-4": test_gemma.TestGemma4Small,
    "gpt-oss": test_gpt_oss.TestGptOss,
    "deepseek-v4": test_deepseek_v4.TestDeepSeekV4,
    "inkling": test_inkling.TestInkling,
    **LEAN_HYBRIDS,
}
MTP_MODULES = {
    "qwen3.5": test_qwen.TestQwen35,
    "deepseek-v4": test_deepseek_v4_drafters.TestMtp,
    "dspark": test_deepseek_v4_drafters.TestDspark,
    "inkling": test_inkling_drafter.TestMtp,
    **LEAN_DRAFTERS,
}
ASSISTANTS = {
    "gemma-4": test_gemma_assistant.TestLargeAssistant,
    "gemma-4-small": test_gemma_assistant.TestSmallAssistant,
}
DRAFTERS = *MTP_MODULES, *ASSISTANTS, "smaller", "ngram"
ENCODERS = {
    "smolvlm": test_siglip.TestSmolVlm,
    "gemma-3": test_siglip.TestGemma3,
    "gemma-4": test_gemma_vision.TestLarge,
    "gemma-4-small": test_gemma_vision.TestSmall,
    "qwen3.5": test_qwen_vision.TestQwen35,
    "qwen3-vl": test_more_vision.TestQwen3VL,
    "qwen3-vl-moe": test_more_vision.TestQwen3VLMoe,
    "mistral-3": test_more_vision.TestMistral3,
    "glm-5.3-flash": test_more_vision.TestGlm53Flash,
    "gemma-4-12b": test_more_vision.TestGemma4Unified,
    "inkling-images": test_inkling_multimodal.TestImages,
    "inkling-audio": test_inkling_multimodal.TestAudio,
}
ENCODERS_FOR_A_CARD = (
    "glm-5.3-flash",
    "gemma-3",
    "gemma-4-small",
    "inkling-images",
    "qwen3-vl",
    "qwen3-vl-moe",
    "mistral-3",
    "gemma-4-12b",
)


@pytest.fixture
def steady(name, monkeypatch):
    """Takes away two things that would need a bound under which a fault could hide. test_cuda_families.py has both.

    One is Gemma's bf16 matmuls. The other is a router's near-ties: a flip moves every later token, as a fault would.
    """
    monkeypatch.setattr(precision, "unbounded_weights", lambda plan: set())
    if name != "gemma-4-small":  # it has no router, and its assistant's choices leave no trace
        topk = ops.topk
        monkeypatch.setattr(ops, "topk", lambda x, *sizes: topk(ops.rowwise(lambda score: 0 * score, x), *sizes))
    if name == "glm-5.3-flash":  # a delta net after its indexer passes that one's flips on too
        choose = ops.index_topk
        monkeypatch.setattr(ops, "index_topk", lambda q, w, *more: choose(q, ops.rowwise(lambda w: 0 * w, w), *more))


def bound_of(llm):
    """On a log-probability. A checkpoint that is published in bf16 has its matmuls in that."""
    return 8 * F16 if "bf16" in llm._runtime.engine.backend.describe()["kernels"] else F16


def assert_follow_reference(path, prompts, replies, bound=F16):
    with tenon.LLM(path, "reference", draft=None, cache_bytes=1 << 26) as reference:
        nodes = trace(reference._runtime.loaded.model).nodes
        magnifies = any(isinstance(node.op, ops.IndexTopK | ops.DeltaRule) for node in nodes)
        for prompt, reply in zip(prompts, replies, strict=True):
            truth = log_softmax(reference.logits(prompt + reply.token_ids[:-1])[len(prompt) - 1 :])
            ids, ours = scores(reply)
            errors = np.abs(np.take_along_axis(truth, ids, 1) - ours).max(axis=1)
            print(f"errors: median {np.median(errors):.2g}, largest {errors.max():.2g}")
            assert np.mean(errors < bound) >= (MOST if magnifies else 1)


@pytest.mark.parametrize(
    ("platform", "name"),
    cases(*HYBRIDS, quick=(), gpu_only=["gpt-oss", "deepseek-v4", "inkling", "gemma-4", *LEAN_HYBRIDS]),
)
def test_snapshots_and_preemption(platform, name, tmp_path, steady):
    """Three requests start from one snapshot. As they near the end of a page, the pool's spare pages are taken away."""
    HYBRIDS[name]().make().save_pretrained(tmp_path)
    shared = tiny.ids(73)
    prompts = [shared + tiny.ids(count, seed=count) for count in (12, 14, 16)]
    with open_llm(platform, tmp_path, draft=None, context=128) as llm:
        llm.generate(shared, 1)
        streams = [llm.stream(prompt, max_tokens=14, seed=1, **OPTIONS) for prompt in prompts]
        for stream in streams:
            next(stream)
        pool = llm._runtime.engine.scheduler.pool
        pool.take(pool.available)
        replies = [list(stream)[-1].completion for stream in streams]
        assert llm._runtime.engine.stats().preemptions and [reply.cached_tokens for reply in replies] == [64] * 3
    assert_follow_reference(tmp_path, prompts, replies)


def drafting(name, folder):
    """The arguments of an LLM with that drafter."""
    target, draft = folder / "target", folder / "draft"
    target.mkdir()
    if name in ASSISTANTS:
        models = ASSISTANTS[name].make()
        models.target.save_pretrained(target)
        models.assistant.save_pretrained(draft)
        return {"model": target, "draft": draft}
    suite = MTP_MODULES.get(name, test_qwen.TestQwen35)()
    suite.publish(suite.make(), target)
    return {"model": target, "draft": {"ngram": "ngram", "smaller": target}.get(name, "mtp")}


@pytest.mark.parametrize(
    ("platform", "name"), cases(*DRAFTERS, quick=(), gpu_only=["deepseek-v4", "inkling", "gemma-4", *LEAN_DRAFTERS])
)
def test_each_drafter(platform, name, tmp_path, steady, monkeypatch):
    """Its own proposals are the reference's, after steps that kept all, some and none of their drafts."""

    def wrong_at(position):
        return position % 16 in (0, 1, 3, 6)

    # Only proposals for the same tokens can be compared, and where drafts start depends on how the prompts were cut.
    monkeypatch.setattr(ReferenceBackend, "step_tokens", CudaBackend.step_tokens)
    arguments, greedy = drafting(name, tmp_path) | {"cache_bytes": 1 << 26}, OPTIONS | {"temperature": 0}
    lengths, count = ([27, 2], 9) if platform == "emulator" else ([110, 1, 250, 31, 64], 40)
    prompts = [tiny.ids(length, seed=length) for length in lengths]
    with tenon.LLM(device="reference", **arguments | {"draft": None}) as llm:
        texts = [prompt + llm.generate(prompt, count, **greedy).token_ids for prompt in prompts]
    with tenon.LLM(device="reference", **arguments) as llm:
        expected = script_drafts(llm._runtime.engine, texts, tiny.VOCAB, wrong_at=wrong_at)
        llm.generate(prompts, count, **greedy)
    with open_llm(platform, **arguments) as llm:
        got = script_drafts(llm._runtime.engine, texts, tiny.VOCAB, wrong_at=wrong_at)
        replies, stats = llm.generate(prompts, count, **greedy), llm._runtime.engine.stats()
        bound = bound_of(llm)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert_follow_reference(arguments["model"], prompts, replies, bound)
    got, expected = (
        {(*tokens, None, *before): proposal for tokens, before, proposal in one} for one in (got, expected)
    )
    pairs = [(got[key], expected[key]) for key in expected if key in got]
    same = [
        a == b or (None not in (a, b) and a[0] == b[0] and a[1] == pytest.approx(b[1], rel=bound)) for a, b in pairs
    ]
    print(f"{sum(same)} of {len(same)} proposals are the same")
    assert len(same) >= count and np.mean(same) >= MOST


@pytest.mark.parametrize(("platform", "name"), cases("qwen3.5", quick=()))
def test_steps_with_drafts_between_steps_that_are_queued_ahead(platform, name, tmp_path):
    arguments, prompts = drafting(name, tmp_path), [tiny.ids(27), tiny.ids(2)]
    with open_llm(platform, **arguments) as llm:
        greedy, turns = OPTIONS | {"temperature": 0}, itertools.cycle([True, False, False, False])
        texts = [prompt + llm.generate(prompt, 14, **greedy).token_ids for prompt in prompts]
        script_drafts(llm._runtime.engine, texts, tiny.VOCAB)
        speculator_of(llm._runtime.engine).policy.is_due = lambda *_: next(turns)
        before = llm._runtime.engine.stats().accepted_tokens
        replies = llm.generate(prompts, 14, **greedy)
        assert llm._runtime.engine.stats().accepted_tokens > before
    assert_follow_reference(arguments["model"], prompts, replies)


@pytest.mark.parametrize(("platform", "name"), cases(*DRAFTERS, quick=[]))
def test_drafts_beside_a_prefill(platform, name, tmp_path, steady):
    arguments, greedy = drafting(name, tmp_path), OPTIONS | {"temperature": 0, "presence_penalty": 0.5}
    prompts = [tiny.ids(2), tiny.ids(110)]
    with open_llm(platform, prefix_cache=False, **arguments) as llm:
        engine = llm._runtime.engine
        engine.scheduler.step_tokens, engine.scheduler.prefill_step_tokens = 32, 0
        texts = [prompts[0] + llm.generate(prompts[0], 8, **greedy).token_ids]
        script_drafts(engine, texts, tiny.VOCAB, rights=(99, 0, 1))
        with mock.patch.object(engine.backend, "launch", wraps=engine.backend.launch) as launch:
            replies, bound = llm.generate(prompts, 8, **greedy), bound_of(llm)
    steps = [call.args[0] for call in launch.call_args_list]
    assert any(len(step) == 2 and step[0].num_drafts and len(step[1].tokens) > 16 for step in steps)
    assert_follow_reference(arguments["model"], prompts, replies, bound)


@pytest.mark.parametrize(("platform", "name"), cases(*ENCODERS, quick=(), gpu_only=ENCODERS_FOR_A_CARD))
def test_each_encoder(platform, name, tmp_path, steady):
    """The encoder's rows, and the scores of a reply that is forced to be the same."""
    suite, results = ENCODERS[name](), []
    suite.write(tmp_path)
    turns = [("user", "Hello", suite.items()[2], "What's this?")] if platform == "emulator" else suite.turns()

    def chat(device):
        with suite.open(tmp_path, device) as llm:
            reply = llm.chat(suite.messages(turns), max_tokens=3, logprobs=20, logit_bias={7: 100})
            results.append(
                (np.concatenate([*extension_of(llm._runtime.engine, EncoderRunner)._cache.values()]), scores(reply)[1])
            )

    with backends_in(platform):
        chat("cuda")
    chat("reference")
    (rows, ours), (true_rows, truth) = results
    print(f"error of the rows {error(rows, true_rows):.2g}, of the scores {np.abs(ours - truth).max():.2g}")
    assert error(rows, true_rows) < 2**-7  # a few layers of f16 matmuls
    assert np.abs(ours - truth).max() < F16


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "draft"),
    [
        ("qwen3.5-0.8b", "mtp"),
        ("gemma-4-e2b", None),
        ("deepseek-v4-flash-6-layers", "mtp"),
        ("inkling-small-6-layers", None),
    ],
)
def test_pdl_changes_no_bit(shape, draft):
    """A kernel that touched state too early would show here. The prompts pass several snapshots and windows."""
    replies = []
    for pdl in True, False:
        with open_llm("gpu", f"shape:{shape}", Tuning(pdl=pdl), 8 << 30, draft=draft, context=4096) as llm:
            if draft:
                always_draft(llm._runtime.engine)
            batches = [[tiny.ids(2500)], [tiny.ids(50, seed=seed) for seed in range(5)], [tiny.ids(20)] * 40]
            replies.append([llm.generate(prompts, 200 // len(prompts), seed=3, **OPTIONS) for prompts in batches])
    assert replies[0] == replies[1]
