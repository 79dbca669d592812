"""Whole models through `LLM`: every family's accuracy, and the engine's ways of batching, reusing and preempting."""

import copy
import threading

import numpy as np
import pytest
import tiny
import tiny_gguf
from platforms import cases, everywhere, open_llm

import tenon
from tenon.backends.cuda import backend
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.reference import log_softmax
from tenon.core.kv_cache.spec import PAGE_TOKENS

F16 = 0.02  # how far f16 matmuls and an f16 cache move a log-probability of these models; a wrong page moves it by 1
OPTIONS = {"temperature": 1.0, "ignore_eos": True, "logprobs": 3}


def assert_follows_reference(model, prompts, replies, tolerance=F16):
    """Every step's log-probabilities are those that the reference gives for the same tokens in one pass."""
    with tenon.LLM(model, device="reference") as reference:
        for prompt, reply in zip(prompts, replies, strict=True):
            expected = log_softmax(reference.logits(prompt + reply.token_ids[:-1])[len(prompt) - 1 :])
            for row, token, report in zip(expected, reply.token_ids, reply.logprobs, strict=True):
                for candidate, logprob in [(token, report.logprob), *report.top]:
                    assert abs(logprob - row[candidate]) < tolerance


@pytest.mark.parametrize(("platform", "name"), cases(*tiny.FAMILIES, quick=["llama-odd"]))
def test_each_family_in_ragged_batches(platform, name, tiny_folder):
    lengths = [1, 40, 3] if platform == "emulator" else [1, 350, 3, 33, 64, 100, 7, 2, 31, 32, 500]
    prompts = [tiny.ids(length, seed=length) for length in lengths]
    with open_llm(platform, tiny_folder(name)) as llm:
        replies = llm.generate(prompts, 4 if platform == "emulator" else 40, seed=1, **OPTIONS)
    assert_follows_reference(tiny_folder(name), prompts, replies)


@pytest.mark.parametrize(("platform", "name"), cases(*tiny.FAMILIES, quick=[]))
def test_each_family_in_bf16_is_as_exact_as_transformers(platform, name, tmp_path):
    rounded, ids = copy.deepcopy(tiny.oracle(name)), tiny.ids(400)
    for parameter in rounded.parameters():  # not the rotary frequencies, which transformers also keeps in f32
        parameter.data = parameter.data.bfloat16()
    rounded.save_pretrained(tmp_path)
    with tenon.LLM(tmp_path, device="reference") as reference, open_llm(platform, tmp_path) as llm:
        truth, ours = reference.logits(ids), llm.logits(ids)
        reply = llm.generate(ids[:30], 40, seed=1, **OPTIONS)
    assert tiny.mean_kl(truth, ours) <= 1.5 * tiny.mean_kl(truth, tiny.logits(rounded, ids))
    assert_follows_reference(tmp_path, [ids[:30]], [reply], 8 * F16)


@pytest.mark.parametrize(
    ("platform", "formats"), cases("q4_k q4_k q4_k q6_k q4_k q5_k q4_k q6_k", "q8_0 mxfp4 iq3_s f32", quick=())
)
def test_a_gguf_that_mixes_formats(platform, formats, tmp_path):
    path = tiny_gguf.write_random(tmp_path / "mixed.gguf", formats.split())
    with open_llm(platform, path) as llm:
        for prompts in [tiny.ids(20)], [tiny.ids(3), tiny.ids(300 if platform == "gpu" else 9, seed=1)]:
            assert_follows_reference(path, prompts, llm.generate(prompts, 3, seed=1, **OPTIONS))


@everywhere
def test_prefix_hits_and_preemption(platform, tiny_folder):
    folder, shared = tiny_folder("llama-odd"), tiny.ids(PAGE_TOKENS + 2)
    prompts = [shared + tiny.ids(26, seed=seed) for seed in range(1, 4)]
    with open_llm(platform, folder, cache_bytes=4 * 3 * 4096, context=96) as llm:  # four pages
        llm.generate(shared, 1)
        replies = llm.generate(prompts, 7, seed=2, **OPTIONS)
        assert llm._runtime.engine.scheduler.preemptions > 0
    assert [reply.cached_tokens for reply in replies] == [PAGE_TOKENS] * 3
    assert_follows_reference(folder, prompts, replies)


@pytest.mark.parametrize(("platform", "name"), cases("qwen3", quick=[]))
def test_every_bucket_as_a_batch_drains(platform, name, tiny_folder, monkeypatch):
    monkeypatch.setattr(backend, "MAX_GRAPHS", 3)
    prompts = [tiny.ids(1 + index % 23, seed=index) for index in range(270)]
    with open_llm(platform, tiny_folder(name)) as llm:
        streams = [llm.stream(prompt, max_tokens=2 + index // 6, **OPTIONS) for index, prompt in enumerate(prompts)]
        for stream in streams:
            next(stream)
        replies = [list(stream)[-1].completion for stream in streams]
        batched = llm.generate(prompts, 3, **OPTIONS)
    assert_follows_reference(tiny_folder(name), prompts + prompts, replies + batched)


@pytest.mark.parametrize(("platform", "name"), cases("qwen3", quick=[]))
def test_thousands_of_sequences_in_large_steps(platform, name, tiny_folder):
    prompts = [tiny.ids(1 + index % 40, seed=index) for index in range(2100)]
    with open_llm(platform, tiny_folder(name), cache_bytes=512 << 20) as llm:
        assert llm._runtime.engine.backend.step_outputs == 2048
        replies = llm.generate(prompts, 12, **OPTIONS)
    assert_follows_reference(tiny_folder(name), prompts[::97], replies[::97])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "quant"), [("shape:qwen3-0.6b", None), ("shape:qwen3-1.7b", "q4_k")])
def test_pdl_changes_no_bit(name, quant):
    """A kernel that touched its inputs too early would show here, in thousands of steps of a full-sized model."""
    replies = []
    for pdl in True, False:
        with open_llm("gpu", name, Tuning(pdl=pdl), 1 << 30, quant=quant, context=2048) as llm:
            batches = [[tiny.ids(9)], [tiny.ids(50)] * 5, [tiny.ids(20)] * 70]
            replies.append([llm.generate(prompts, 1500 // len(prompts), seed=3, **OPTIONS) for prompts in batches])
    assert replies[0] == replies[1]


@pytest.mark.parametrize(("platform", "name"), cases("qwen3", quick=[]))
def test_penalties_and_an_fp8_cache(platform, name, tiny_folder):
    prompts = [tiny.ids(50), tiny.ids(5)]
    with open_llm(platform, tiny_folder(name), kv_dtype="fp8") as llm, open_llm(platform, tiny_folder(name)) as exact:
        assert 2 * llm._runtime.engine.backend.page_bytes == exact._runtime.engine.backend.page_bytes
        replies = llm.generate(prompts, 60, presence_penalty=100, **OPTIONS)
    assert all(len(set(reply.token_ids)) == 60 for reply in replies)
    assert_follows_reference(tiny_folder(name), prompts, replies, 32 * F16)


@pytest.mark.gpu
def test_two_models_in_several_threads(tiny_folder):
    folder, prompts, replies = tiny_folder("llama"), [tiny.ids(10 + 20 * i, seed=i) for i in range(6)], {}

    def work(llm, index):
        replies[index] = llm.generate(prompts[index], 30, **OPTIONS)

    with open_llm("gpu", folder) as first, open_llm("gpu", folder) as second:
        threads = [threading.Thread(target=work, args=((first, second)[i % 2], i)) for i in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_follows_reference(folder, prompts, [replies[index] for index in range(6)])


@pytest.mark.parametrize(("platform", "quant"), cases("q4_k", "fp8", quick=[]))
def test_random_weights_are_made_on_the_device(platform, quant):
    name, ids = "shape:smollm2-135m", tiny.ids(12)
    with tenon.LLM(name, device="reference", quant=quant) as reference, open_llm(platform, name, quant=quant) as llm:
        assert np.abs(llm.logits(ids) - reference.logits(ids)).max() < F16
