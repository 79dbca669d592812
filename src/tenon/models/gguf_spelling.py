"""Respells a GGUF's settings and tensor names as transformers spells them, so that a family knows one spelling."""

import re
from typing import Any

from tenon.errors import TenonError
from tenon.formats.checkpoint import Checkpoint
from tenon.formats.weight import Weight

SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "rope.freq_base": "rope_theta",
    "rope.scaling.attn_factor": "rope.scaling.attn_factor",  # transformers has no such setting
}
ROPE_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
TENSORS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def translate(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Weight]]:
    architecture = checkpoint.config.get("general.architecture")
    prefix, weights = f"{architecture}.", checkpoint.weights
    own = {key.removeprefix(prefix): value for key, value in checkpoint.config.items() if key.startswith(prefix)}
    config = {SETTINGS[key]: value for key, value in own.items() if key in SETTINGS}
    scaling = {name: own[key] for short, name in ROPE_SCALING.items() if (key := f"rope.scaling.{short}") in own}
    if factor := scaling.get("factor") or own.get("rope.scale_linear"):  # the second is the older key
        config["rope_scaling"] = (
            None if scaling.get("rope_type") == "none" else {"rope_type": "linear", **scaling, "factor": factor}
        )
    embedding = weights.get("token_embd.weight")
    config |= {
        "model_type": architecture,
        "vocab_size": embedding.rows if embedding else own.get("vocab_size"),
        "tie_word_embeddings": "output.weight" not in weights,
        "attention_bias": "blk.0.attn_output.bias" in weights,
        "mlp_bias": "blk.0.ffn_down.bias" in weights,
        "rope_adjacent_pairs": architecture == "llama",  # its converter reorders the rows of q and k within each head
        "rotary_dim": own.get("rope.dimension_count"),
        "num_experts": own.get("expert_count"),
    }
    renamed = {_rename(name): weight for name, weight in weights.items()}
    if len(renamed) < len(weights):
        raise TenonError(f"{checkpoint.path} holds one tensor under two names. Convert or download it again.")
    return config, renamed


def _rename(name: str) -> str:
    match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    if not match or match[2] not in TENSORS:
        return name
    return (f"model.layers.{match[1]}." if match[1] else "") + f"{TENSORS[match[2]]}.{match[3]}"
