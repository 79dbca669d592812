"""A family that Tenon does not have: IBM's Granite, which is Llama with four multipliers.

    tenon run GRANITE_MODEL --plugin examples/new_family.py

Run as a script, with a Granite model's name or folder, it checks itself against transformers, which needs torch.
"""

import sys

import tenon
from tenon import ops, plugin


def times(factor, layer):
    return lambda x: ops.rowwise(lambda y: y * factor, layer(x))


def granite(config, tensors):
    heads, kv_heads = config.count("num_attention_heads"), config.count("num_key_value_heads")
    dim = config.count("hidden_size") // heads
    rope, caches = plugin.rotation(config, tensors, dim), []
    scale, residual = config.number("attention_multiplier", 1), config.number("residual_multiplier", 1)

    def sublayers(index, name):
        caches.append(cache := plugin.Paged(kv_heads, dim))
        attention = plugin.attention(config, tensors, f"{name}.self_attn", cache, rope, scale=scale)
        return times(residual, attention), times(residual, plugin.swiglu(config, tensors, f"{name}.mlp"))

    embed, head = plugin.embedding_and_head(config, tensors)
    embed = times(config.number("embedding_multiplier", 1), embed)
    head = times(1 / config.number("logits_scaling", 1), head)
    return plugin.decoder(config, tensors, sublayers, caches, ends=(embed, head))


FAMILY = plugin.Family({"granite": granite})

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    import torch
    import transformers

    with tenon.LLM(sys.argv[1], plugins=[__file__]) as llm:
        ids = llm.tokenizer.encode("The capital of France is")
        reply = llm.generate(ids, max_tokens=12, temperature=0)
        ours = torch.tensor(llm.logits(ids + reply.token_ids)).log_softmax(-1)
    oracle = transformers.GraniteForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    theirs = oracle(torch.tensor([ids + reply.token_ids])).logits[0].detach().log_softmax(-1)
    print(f"The capital of France is{reply.text}")
    print(f"Largest KL from transformers: {(theirs.exp() * (theirs - ours)).sum(-1).max():.1e}")
