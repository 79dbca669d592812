"""SmolLM2-135M-Instruct, from the hub, against transformers in fp32."""

import json

import pytest
import tiny
import torch
import transformers
from tiny_vocab import SMOL

import tenon

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = """A mortise and tenon joint connects two pieces of wood, usually at a right angle. The tenon, cut on the end of
one piece, fits into a hole in the other, and is then glued, pinned or wedged in place. Joiners have used it for some
7,000 years: it holds together well linings in Saxony, the Khufu ship, and the lintels of Stonehenge.

def tenon_thickness(stock_mm: float) -> float:
    # A third of the stock leaves both cheeks of the mortise as strong as the tenon itself.
    return round(stock_mm / 3, 1)

Q: A rail is 24 mm thick. How thick should its tenon be?
A: 24 / 3 = 8, so 8 mm. En français, on parle d'un assemblage à tenon et mortaise ; 日本語では「ほぞ」と呼ぶ。
"""


@pytest.fixture(scope="module")
def truth():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    ids = tokenizer.encode(TEXT)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=30, do_sample=False)[0, prompt["input_ids"].shape[1] :].tolist()
    return ids, tiny.logits(model, ids), reply


@pytest.fixture(scope="module")
def llm(device):
    with tenon.LLM(SMOL, device=device) as llm:
        yield llm


def test_mean_kl_from_transformers(llm, truth):
    ids, logits, _ = truth
    assert llm.tokenizer.encode(TEXT) == ids and len(ids) > 200
    assert tiny.mean_kl(logits, llm.logits(ids)) < 1e-3


def test_chat_gives_the_reply_of_transformers_and_ends_by_itself(llm, truth):
    out = llm.chat(QUESTION)
    assert (out.token_ids, out.finish_reason) == (truth[2], "stop")
    assert "Paris" in out.text and "<|im_end|>" not in out.text
    follow_up = [*QUESTION, {"role": "assistant", "content": out.text}, {"role": "user", "content": "And of Spain?"}]
    pieces = list(llm.stream(follow_up, max_tokens=12))
    assert "Madrid" in "".join(pieces) and pieces[-1].completion.cached_tokens == 32


def test_a_json_answer(llm):
    schema = {"properties": {"capital": {"type": "string"}}, "required": ["capital"], "additionalProperties": False}
    assert json.loads(llm.chat(QUESTION, json_schema={"type": "object", **schema}).text) == {"capital": "Paris"}
