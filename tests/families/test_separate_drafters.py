"""DFlash, DFlash 2, dense DSpark and EAGLE-3, whose checkpoints draft for a model of any family."""

import functools
import json

import numpy as np
import pytest
import tiny
import torch
import torch_drafters as drafters
from drafter_suite import logits_of_drafts
from every_family import MODELS
from family_suite import EXACT
from scripted_drafts import script_drafts

import tenon
from tenon.config import EngineConfig
from tenon.core.ir.graph import trace
from tenon.load.model import load_model
from tenon.models.drafters.family import SHAPES

MAIN_KINDS = drafters.DFlash, drafters.DFlash2, drafters.DSpark, drafters.Eagle3
OF_GEMMA = drafters.GemmaDSpark, drafters.GemmaEagle3
VARIANTS = drafters.DeepSeeksDFlash, drafters.SpeculatorsEagle31, drafters.DeepSeeksEagle3, *OF_GEMMA
OPTIONS = {"max_tokens": 30, "ignore_eos": True, "logprobs": 2, "temperature": 1, "seed": 1}


@functools.cache
def four_layers():
    return tiny.make("qwen3", head_dim=32, num_hidden_layers=4)


def published(kind, folder, target=None):
    """The oracle, and the arguments of an LLM that drafts with it."""
    target = target or four_layers()
    target.save_pretrained(folder / "model")
    with torch.no_grad():
        draft = (oracle := kind(target)).save(folder / "drafter")
    return oracle, {"model": folder / "model", "draft": draft, "draft_quant": "none", "cache_bytes": 1 << 26}


def assert_agrees_with_torch(oracle, arguments, prompt, count):
    with tenon.LLM(device="reference", **arguments) as llm:
        drafts, stats = logits_of_drafts(llm, prompt, count), llm._runtime.engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    longest = {tuple(tokens): before for tokens, before, _ in drafts}
    with torch.no_grad():
        truth = {ids: list(oracle.logits(list(ids), [*before, 0])) for ids, before in longest.items()}
    for tokens, before, row in drafts:
        expected = truth[tuple(tokens)][len(before)].numpy()
        np.testing.assert_allclose(np.where(row < -1e20, -np.inf, row), expected, atol=EXACT)


@pytest.mark.parametrize("kind", [*MAIN_KINDS, *(pytest.param(x, marks=pytest.mark.slow) for x in VARIANTS)])
def test_the_logits_are_those_of_torch(kind, tmp_path, capsys):
    """The reply crosses a page, and the prompt is longer than a window."""
    oracle, arguments = published(kind, tmp_path)
    assert_agrees_with_torch(oracle, arguments, tiny.ids(55), 16)
    assert "ignores" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt-oss", "qwen3.5", "gemma-4"])
def test_a_family_needs_no_code_for_them(family, tmp_path):
    class Early(drafters.DFlash):
        outputs = 0, 1

    assert_agrees_with_torch(*published(Early, tmp_path, MODELS[family]()), tiny.ids(40), 12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MAIN_KINDS, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in OF_GEMMA)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_replies_keep_their_bits_and_proposals_are_the_references(kind, device, tmp_path):
    _, arguments = published(kind, tmp_path)
    arguments["deterministic"], prompts = device == "cuda", [tiny.ids(70), tiny.ids(3, seed=1)]
    with tenon.LLM(device=device, **arguments | {"draft": None, "draft_quant": None}) as llm:
        plain = llm.generate(prompts, **OPTIONS)
    texts, asked = [prompt + reply.token_ids for prompt, reply in zip(prompts, plain, strict=True)], []
    for backend in "reference", device:
        with tenon.LLM(device=backend, **arguments) as llm:
            asked.append(script_drafts(llm._runtime.engine, texts, tiny.VOCAB))
            replies = llm.generate(prompts, **OPTIONS)
    assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in plain]
    expected, got = ({(*tokens, None, *before): own for tokens, before, own in one} for one in asked)
    same = [got[key] == (x.token, pytest.approx(x.confidence, rel=0.05)) for key, x in expected.items() if key in got]
    assert len(same) > 50 and np.mean(same) > 0.9  # rounding may flip a near-tie


@pytest.mark.slow
@pytest.mark.parametrize("kind", MAIN_KINDS)
def test_by_default_a_drafter_is_rounded_which_changes_few_drafts_and_no_reply(kind, tmp_path):
    _, arguments = published(kind, tmp_path)
    replies, firsts, sizes = [], [], []
    for draft_quant in "none", None:
        with tenon.LLM(device="reference", **arguments | {"draft_quant": draft_quant}) as llm:
            asked = script_drafts(llm._runtime.engine, [], tiny.VOCAB)
            replies.append(llm.generate(tiny.ids(5), **OPTIONS).logprobs)
            firsts.append([own.token for _, before, own in asked if not before])
            sizes.append(sum(weight.nbytes for weight in llm._runtime.loaded.model.weights))
    assert replies[0] == replies[1] and sizes[1] < sizes[0]
    assert np.mean(np.equal(*firsts)) > 0.8


def test_dsparks_confidence_is_its_heads(tmp_path):
    oracle, arguments = published(drafters.DSpark, tmp_path)
    with tenon.LLM(device="reference", **arguments) as llm, torch.no_grad():
        asked = script_drafts(llm._runtime.engine, [], tiny.VOCAB)
        llm.generate(tiny.ids(5), 5, temperature=0, ignore_eos=True)
        tokens, before, proposal = asked[1]
        list(oracle.logits(tokens, [*before, 0]))
        weights = llm._runtime.loaded.model.weights
    assert proposal.confidence == pytest.approx(oracle.confidence, abs=EXACT)
    assert sum(weight.shape == (tiny.VOCAB, drafters.WIDTH) for weight in weights) == 2  # its copies are left out


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_target_layers": 36}, "36 layers, but this one has 4"),
        ({"vocab_size": 500}, "500 tokens"),
        ({"hidden_size": 128}, "128 channels"),
        ({"target_layer_ids": [0, 4]}, r"layers \[0, 4\]"),
        ({"mask_token_id": tiny.VOCAB}, "mask_token_id"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(changes, words, tmp_path):
    oracle, arguments = published(drafters.DSpark, tmp_path)
    (arguments["draft"] / "config.json").write_text(json.dumps(oracle.config | changes))
    with pytest.raises(tenon.TenonError, match=words):
        tenon.LLM(device="reference", **arguments)


def test_a_draft_quant_that_cannot_apply_is_refused(tmp_path):
    _, arguments = published(drafters.Eagle3, tmp_path)
    for changes, words in ({"draft": "ngram"}, "draft names no model"), ({"draft_quant": "q9"}, "no quant format 'q9'"):
        with pytest.raises(tenon.TenonError, match=words):
            tenon.LLM(device="reference", **arguments | changes)


def test_a_drafter_cannot_run_by_itself(tmp_path):
    with pytest.raises(tenon.TenonError, match="cannot run by itself"):
        tenon.LLM(published(drafters.Eagle3, tmp_path)[1]["draft"], device="reference")


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_fits_its_model(shape):
    model = load_model(EngineConfig(f"shape:{shape.rpartition('-')[0]}", draft=f"shape:{shape}")).target.model
    assert model.draft_module.name == shape.rpartition("-")[2] and all(trace(model, name) for name in model.passes)
