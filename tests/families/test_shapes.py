"""`shape:` presets have the sizes of the published models, and behave like them where timing depends on it."""

import numpy as np
import pytest
import tiny
from family_suite import watched
from loading import load

import tenon
from tenon import models
from tenon.core.ir.graph import trace
from tenon.load.reading import build_model, read_source

BILLIONS = {
    "gpt-oss-20b": 20.9, "gpt-oss-120b": 116.8, "qwen3-30b-a3b": 30.5, "qwen3-235b-a22b": 235.1, "qwen3.8-27b": 26.9,
    "qwen3.5-35b-a3b": 34.7, "qwen3.5-0.8b": 0.8, "qwen3.5-4b": 4.2, "qwen3.5-9b": 9.0, "gemma-3-270m": 0.3,
    "gemma-3-1b": 1.0, "gemma-3-4b": 3.9, "gemma-3-12b": 11.8, "gemma-3-27b": 27.0, "gemma-4-e2b": 4.6,
    "gemma-4-e4b": 7.5, "gemma-4-26b-a4b": 25.2, "gemma-4-31b": 30.7, "deepseek-v4-flash": 284.3,
    "llama-3.2-3b": 3.2, "qwen2.5-3b": 3.1, "qwen3-4b": 4.0,
    "inkling-small": 263.7, "smollm3-3b": 3.1, "granite-3.3-2b": 2.5, "granite-3.3-8b": 8.2,
    "granite-3.1-3b-a800m": 3.3, "ministral-3-3b": 3.4, "ministral-3-8b": 8.5, "mistral-small-3.2": 23.6,
    "qwen3-vl-4b": 4.0, "qwen3-vl-30b-a3b": 30.5, "gemma-4-12b": 11.9,
    "phi-3.5-mini": 3.8, "phi-4-mini": 3.8, "phi-4": 14.7, "glm-4.5-air": 106.9, "glm-4.7": 352.8, "minimax-m2": 228.7,
    "lfm2-350m": 0.4, "lfm2-1.2b": 1.2, "lfm2-8b-a1b": 8.3, "qwen3-next-80b-a3b": 79.7,
    "nemotron-3-nano-30b-a3b": 31.6, "nemotron-3-super-120b-a12b": 120.7, "granite-4.0-h-micro": 3.2,
    "granite-4.0-h-tiny": 6.9, "granite-4.0-h-small": 32.2,
    # Latent attention pads its matrices, which adds up to 0.4.
    "deepseek-v3": 671.4, "deepseek-v3.2": 672.3,
    "kimi-k2": 1026.6, "glm-4.7-flash": 30.0, "glm-5": 744.2, "glm-5.3-flash": 313.3,
}  # fmt: skip


@pytest.mark.parametrize("name", BILLIONS)
def test_size(name):
    model = load(f"shape:{name}", None).model
    assert trace(model).nodes
    assert round(sum(weight.rows * weight.columns for weight in model.weights) / 1e9, 1) == BILLIONS[name]
    assert all(weight.repetition for weight in model.weights if weight.rows > 1 and "tid2eid" not in weight.name)


@pytest.mark.parametrize("quant", [None, "q8_0", "q4_0"])
def test_quant_leaves_routers_and_gpt_oss_experts_alone(quant):
    formats = {weight.name: weight.format for weight in load("shape:gpt-oss-20b", quant).model.weights}
    assert formats["model.layers.0.mlp.experts.up_proj.weight"] == "mxfp4"
    assert formats["model.layers.0.mlp.router.weight"] == "bf16"
    assert formats["model.layers.0.self_attn.q_proj.weight"] == (quant or "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss-20b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gemma-4-26b-a4b"])
def test_experts_get_nearly_equal_loads(name, monkeypatch):
    """At the true width, with fewer and thinner parts."""
    thin = {"vocab_size": 1024, "intermediate_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 4}
    thin |= {"num_experts": 32, "num_local_experts": 32}
    monkeypatch.setitem(models.SHAPES, name, models.SHAPES[name] | thin)
    with tenon.LLM(f"shape:{name}", "reference", context=512, cache_bytes=1 << 27) as llm:
        logits, choices = watched(llm, tiny.ids(400, vocab=1024))
    assert np.isfinite(logits).all() and len(choices) == 4
    for scores, k in choices:
        loads = np.bincount(np.argsort(scores)[:, -k:].ravel(), minlength=32)
        print(f"loads from {loads.min() / loads.mean():.2f} to {loads.max() / loads.mean():.2f} of the mean")
        assert loads.mean() / 2 < loads.min() and loads.max() < 2 * loads.mean()


def test_a_shape_can_borrow_a_tokenizer(chat_folder):
    loaded = build_model(read_source("shape:gemma-3-270m", None, tokenizer=chat_folder))
    assert loaded.tokenizer.controls["<|im_end|>"].id in loaded.end_ids
