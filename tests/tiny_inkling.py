"""A tiny Inkling in transformers, and writers of its published layout and its GGUF. Nothing here is the loader's."""

import copy
import functools
import json

import gguf
import numpy as np
import safetensors.torch
import tiny_gguf
import torch
import transformers
from tiny_deepseek_v4 import FP4

# In the published spelling, where `intermediate_size` is an expert's width.
PUBLISHED = {
    "vocab_size": 330, "unpadded_vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 32, "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2, "swa_head_dim": 32, "sliding_window_size": 45, "local_layer_ids": [0, 2],
    "d_rel": 16, "rel_extent": 70, "log_scaling_n_floor": 50, "log_scaling_alpha": 0.1, "sconv_kernel_size": 4,
    "dense_mlp_idx": 1, "dense_intermediate_size": 160, "intermediate_size": 64, "n_routed_experts": 8,
    "num_experts_per_tok": 3, "n_shared_experts": 2, "route_scale": 8.0, "logits_mup_width_multiplier": 16.0,
    "rms_norm_eps": 1e-6, "model_max_length": 1024, "gate_activation": "sigmoid", "shared_expert_sink": True,
    "norm_after_topk": True, "use_embed_norm": True, "use_sconv": True, "use_gate_bias": True,
    "use_global_scale": True, "q_bias": False, "o_bias": False, "final_logit_softcapping": None,
}  # fmt: skip
END = 6


def make(**settings):
    """Every parameter and buffer is random. This is the text class: the multimodal one norms the embedding twice."""
    settings = PUBLISHED | settings
    config = transformers.InklingTextConfig(**settings, moe_intermediate_size=settings["intermediate_size"])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("rel_logits_proj.proj"):
            tensor.copy_(noise / len(tensor) ** 0.5)
        elif tensor.ndim > 1:
            tensor.copy_(noise / tensor.shape[-1] ** 0.5 * (16 if name == "lm_head.weight" else 1))
        elif name.endswith(("q_norm.weight", "k_norm.weight")):  # scores are divided by the head size, not its root
            tensor.copy_((1 + 0.3 * noise) * len(tensor) ** 0.25)
        elif name.endswith("global_scale"):
            tensor.copy_(0.4 + 0.05 * noise)
        else:
            tensor.copy_(0.3 * noise + ("norm" in name))
    return model


@functools.cache
def oracle():
    return make()


def tensors_of(model):
    """(published name, {GGUF name: the model's own tensor}). A gate and its up are published as one tensor."""
    body = model.model
    yield "embed.weight", {"token_embd.weight": body.embed_tokens.weight}
    yield "embed_norm.weight", {"token_embd_norm.weight": body.embed_norm.weight}
    yield "norm.weight", {"output_norm.weight": body.norm.weight}
    yield "unembed.weight", {"output.weight": model.lm_head.weight}
    for index, layer in enumerate(body.layers):
        for name, parts in _layer(layer):
            suffix = ".bias" if name.endswith("bias") else ".weight"
            yield f"layers.{index}.{name}", {f"blk.{index}.{short}{suffix}": x for short, x in parts.items()}


def _layer(layer):
    attention, mlp = layer.self_attn, layer.mlp
    yield "attn_norm.weight", {"attn_norm": layer.input_layernorm.weight}
    yield "mlp_norm.weight", {"ffn_norm": layer.post_attention_layernorm.weight}
    yield "attn.wq_du.weight", {"attn_q": attention.q_proj.weight}
    yield "attn.wk_dv.weight", {"attn_k": attention.k_proj.weight}
    yield "attn.wv_dv.weight", {"attn_v": attention.v_proj.weight}
    yield "attn.wr_du.weight", {"attn_r": attention.r_proj.weight}
    yield "attn.wo_ud.weight", {"attn_output": attention.o_proj.weight}
    yield "attn.q_norm.weight", {"attn_q_norm": attention.q_norm.weight}
    yield "attn.k_norm.weight", {"attn_k_norm": attention.k_norm.weight}
    yield "attn.rel_logits_proj.proj", {"attn_rel_proj": attention.rel_logits_proj.proj}
    yield "attn.k_sconv.weight", {"shortconv_k": attention.k_sconv.conv1d.weight}
    yield "attn.v_sconv.weight", {"shortconv_v": attention.v_sconv.conv1d.weight}
    yield "attn_sconv.weight", {"shortconv_attn": layer.attn_sconv.conv1d.weight}
    yield "mlp_sconv.weight", {"shortconv_mlp": layer.mlp_sconv.conv1d.weight}
    if not hasattr(mlp, "experts"):
        yield "mlp.w13_dn.weight", {"ffn_gate": mlp.gate_proj.weight, "ffn_up": mlp.up_proj.weight}
        yield "mlp.w2_md.weight", {"ffn_down": mlp.down_proj.weight}
        yield "mlp.global_scale", {"ffn_gscale": mlp.global_scale}
        return
    shared, (gate, up) = mlp.shared_experts, mlp.experts.gate_up_proj.data.chunk(2, dim=1)
    yield "mlp.gate.weight", {"ffn_gate_inp": mlp.gate.weight}
    yield "mlp.gate.bias", {"exp_probs_b": mlp.gate.e_score_correction_bias}
    yield "mlp.gate.global_scale", {"ffn_gscale": mlp.gate.global_scale}
    yield "mlp.experts.w13_weight", {"ffn_gate_exps": gate, "ffn_up_exps": up}
    yield "mlp.experts.w2_weight", {"ffn_down_exps": mlp.experts.down_proj}
    yield "mlp.shared_experts.shared_w13_weight", {"ffn_gate_shexp": shared.gate_proj, "ffn_up_shexp": shared.up_proj}
    yield "mlp.shared_experts.shared_w2_weight", {"ffn_down_shexp": shared.down_proj}


def write_published(folder, nvfp4=True, change=lambda config, tensors: None):
    """Writes the release's names and precisions, with towers and a drafter. Returns an oracle with the rounded weights."""
    model, tensors = copy.deepcopy(oracle()), {}
    for name, parts in tensors_of(model):
        name, own = f"model.llm.{name}", [tensor.data for tensor in parts.values()]
        values = torch.stack(own, dim=-2).flatten(-3, -2) if len(own) == 2 else own[0]  # rows alternate gate, up
        if nvfp4 and ".experts." in name and ".layers.1." not in name:  # the first experts stay in bf16
            packed, values = _round_to_nvfp4(values)
            tensors |= {name + suffix: tensor for suffix, tensor in packed.items()}
        else:
            tensors[name] = values = values.bfloat16()
        for first, tensor in enumerate(own):
            tensor.copy_(values[..., first::2, :] if len(own) == 2 else values)
    for name in "visual.layers.linear_0.weight", "audio.encoder.weight", "mtp.layers.0.input_proj.weight":
        tensors[f"model.{name}"] = torch.ones(4, 4, dtype=torch.bfloat16)
    config = {
        "model_type": "inkling_mm_model", "eos_token_id": END, "text_config": dict(PUBLISHED), "audio_config": {},
        "vision_config": {}, "mtp_config": {"num_nextn_predict_layers": 1},
    }  # fmt: skip
    change(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return model


def _round_to_nvfp4(values):
    groups = values.reshape(*values.shape[:2], -1, 16)
    outer = values.abs().amax((1, 2)) / (6 * 448) * torch.linspace(1, 5, len(values))
    inner = (groups.abs().amax(-1) / 6 / outer[:, None, None]).to(torch.float8_e4m3fn)
    scales = (inner.float() * outer[:, None, None])[..., None]
    codes = ((groups / scales)[..., None] - FP4).abs().argmin(-1)
    pairs = codes.reshape(*values.shape[:2], -1, 2)
    packed = {
        "": (pairs[..., 0] + 16 * pairs[..., 1]).to(torch.uint8), ".scale": inner, ".scale2": outer,
        ".input_amax": torch.ones(1), ".original_shape": torch.tensor(values.shape),
    }  # fmt: skip
    return packed, (FP4[codes] * scales).flatten(2)


def write_gguf(path, extra=None):
    """As llama.cpp's converter would, with Q8_0 experts. Returns an oracle with the rounded weights."""
    model, c = copy.deepcopy(oracle()), PUBLISHED
    local = [index in c["local_layer_ids"] for index in range(c["num_hidden_layers"])]
    writer = gguf.GGUFWriter(path, "inkling")
    metadata = {
        "block_count": len(local), "context_length": c["model_max_length"], "embedding_length": c["hidden_size"],
        "feed_forward_length": c["dense_intermediate_size"], "attention.head_count": c["num_attention_heads"],
        "attention.head_count_kv": [c["swa_num_key_value_heads" if x else "num_key_value_heads"] for x in local],
        "attention.key_length": c["head_dim"], "attention.value_length": c["head_dim"],
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"], "attention.sliding_window": c["sliding_window_size"],
        "attention.sliding_window_pattern": local, "vocab_size": c["vocab_size"],
        "expert_count": c["n_routed_experts"], "expert_used_count": c["num_experts_per_tok"],
        "expert_feed_forward_length": c["intermediate_size"], "expert_shared_count": c["n_shared_experts"],
        "expert_weights_scale": c["route_scale"], "expert_gating_func": 2, "d_rel": c["d_rel"],
        "rel_extent": c["rel_extent"], "rel_extent_swa": c["sliding_window_size"],
        "shortconv_kernel": c["sconv_kernel_size"], "dense_block_count": c["dense_mlp_idx"],
        "logit_scale_denom": c["logits_mup_width_multiplier"], "log_scaling_n_floor": c["log_scaling_n_floor"],
        "log_scaling_alpha": c["log_scaling_alpha"], "unpadded_vocab_size": c["unpadded_vocab_size"],
    }  # fmt: skip
    for _, parts in tensors_of(model):
        for name, tensor in parts.items():
            values, kind = tensor.data.numpy(), tiny_gguf.kind("q8_0" if "_exps" in name else "f32")
            values = values[:, 0] if "shortconv" in name else values
            stored = gguf.quantize(np.ascontiguousarray(values), kind)
            values[:] = gguf.dequantize(stored, kind)
            writer.add_tensor(name, stored, raw_dtype=kind)
    writer.add_tokenizer_model("none")
    writer.add_eos_token_id(END)
    tiny_gguf._save(writer, {f"inkling.{key}": value for key, value in (metadata | (extra or {})).items()})
    return model
