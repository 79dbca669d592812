"""The families with latent attention: DeepSeek-V3 and GLM-4.7-Flash, and the sparse DeepSeek-V3.2 and GLM-5."""

import copy

import numpy as np
import pytest
import tiny
import tiny_gguf
import torch
import transformers
from converting import stored_tensors, with_each_expert_apart, write_converted, write_release
from drafter_suite import DrafterSuite
from family_suite import Lean, Suite, gguf_names, logits_of, randomise, read_folder, write_folder
from loading import load
from scripted_drafts import always_draft
from test_sigmoid_routed import as_the_converter_names_biases, routing_settings

import tenon
from tenon.formats.weight import Weight
from tenon.models.common import latent
from tenon.models.common.source import Config

LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32,
    "v_head_dim": 24, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "rms_norm_eps": 1e-6,
}  # fmt: skip
YARN = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64, "mscale": 1.0,
    "mscale_all_dim": 1.0,
}  # fmt: skip
INDEXER = {"index_n_heads": 16, "index_head_dim": 48, "index_topk": 40}
GLM_53_NAMES = {
    **{f"{part}_proj": f"ssm_{part}.weight" for part in ("f_a", "f_b", "g_a", "g_b")},
    **{f"compress_{part}": f"indexer_compressor_{part}.weight" for part in ("gate", "ape")},
    "k_proj": "attn_k.weight", "v_proj": "attn_v.weight", "q_proj": "attn_q.weight",
    "b_proj": "ssm_beta.weight", "A_log": "ssm_a", "dt_bias": "ssm_dt.bias", "o_norm": "ssm_norm.weight",
}  # fmt: skip


def mtp_of(model):
    """One more block like the last that has all its parts, between the norms of an MTP module."""
    mtp, hidden = torch.nn.Module(), model.config.hidden_size
    mtp.block = copy.deepcopy(model.model.layers[-1])
    mtp.enorm, mtp.hnorm, mtp.last_norm = (copy.deepcopy(model.model.norm) for _ in range(3))
    mtp.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)
    mtp.generation_config = copy.deepcopy(model.generation_config)
    return randomise(mtp, seed=1)


class LatentSuite(Lean, Suite):
    architecture = "deepseek2"
    tie_free_length = 50

    def with_drafter(self, model):
        own = {name.removeprefix("block."): x for name, x in mtp_of(model).state_dict().items()}
        own["shared_head.norm.weight"] = own.pop("last_norm.weight")
        extended = copy.copy(model)
        extra = {f"model.layers.{model.config.num_hidden_layers}.{name}": x for name, x in own.items()}
        extended.state_dict = lambda: model.state_dict() | extra
        return stored_tensors(extended)

    def publish(self, model, folder):
        more = {
            "num_nextn_predict_layers": 1,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        }
        write_release(folder, model, with_each_expert_apart(self.with_drafter(model)), **more)

    def convert(self, model, path):
        self.write(path, model.config, self.with_drafter(model), {}, {})

    def write(self, path, config, tensors, own_settings, own_tensors):
        tensors = as_the_converter_names_biases(tensors)
        for name in [name for name in tensors if ".kv_b_proj." in name]:
            heads = tensors.pop(name).unflatten(0, (config.num_attention_heads, -1))
            keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
            tensors |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
        settings = routing_settings(config) | {
            "block_count": config.num_hidden_layers + 1, "nextn_predict_layers": 1, "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.q_lora_rank, "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank, "attention.value_length_mla": config.v_head_dim,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "rope.dimension_count": config.qk_rope_head_dim, "expert_count": config.n_routed_experts,
            "expert_shared_count": 1, "expert_group_count": config.n_group, "leading_dense_block_count": 1,
            "expert_group_used_count": config.topk_group, "expert_weights_scale": config.routed_scaling_factor,
            "expert_weights_norm": True,
        }  # fmt: skip
        if config.rope_parameters["rope_type"] == "yarn":
            scaling = {"type": "yarn", "factor": 16.0, "original_context_length": 64, "yarn_log_multiplier": 0.1}
            settings |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
        if "index_topk" in self.settings:
            indexer = {
                "head_count": config.index_n_heads,
                "key_length": config.index_head_dim,
                "top_k": config.index_topk,
            }
            if "indexer_types" in self.settings:
                indexer["types"] = [kind == "full" for kind in config.indexer_types]
            settings |= {f"attention.indexer.{key}": value for key, value in indexer.items()}
        name_of = gguf_names("glm-dsa", config.num_hidden_layers + 1)  # whose table has every name of the others
        named = {name_of(name): tensor for name, tensor in tensors.items()}
        write_converted(path, self.architecture, config, {}, settings | own_settings, named | own_tensors)


class TestDeepSeekV3(DrafterSuite, LatentSuite):
    kind = "deepseek_v3"
    settings = LATENT | {"n_group": 2, "rope_parameters": YARN}
    inherited = Lean.inherited | {"test_the_drafter_agrees_with_torch[110]": "slow"}

    def draft_logits(self, model, ids, drafted):
        mtp, text = mtp_of(model), model.model
        states, following = text(torch.tensor([ids[:-1]])).last_hidden_state, ids[1:]
        for proposal in drafted:
            x = mtp.eh_proj(torch.cat([mtp.enorm(text.embed_tokens(torch.tensor([following]))), mtp.hnorm(states)], -1))
            angles = text.rotary_emb(x, torch.arange(len(following))[None])
            mask = torch.full((len(following),) * 2, -torch.inf).triu(1)
            last = mtp.last_norm(mtp.block(x, position_embeddings=angles, attention_mask=mask))[:, -1:]
            yield model.lm_head(last)[0, 0]
            states, following = torch.cat([states, last], dim=1), [*following, proposal]

    def test_the_cache_holds_one_latent_row_for_a_token(self, folder):
        assert [state.row_values for state in load(folder, None).model.states] == [64 + 32] * 3

    @pytest.mark.slow
    def test_with_plain_queries_and_rope_by_halves(self, ids, tmp_path):
        self.check_with({"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}, ids, tmp_path)

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_16_bits_lose_nothing_more(self, model, ids, tmp_path, dtype):
        rounded = copy.deepcopy(model)
        for parameter in rounded.parameters():
            parameter.data = parameter.data.to(dtype)
        rounded.save_pretrained(tmp_path)
        assert np.abs(logits_of(tmp_path, ids) - tiny.logits(rounded.float(), ids)).max() < 1e-4


class TestGlm4MoeLite(LatentSuite):
    kind, settings = "glm4_moe_lite", LATENT
    inherited = {"test_the_published_layout": "slow"}


class TestDeepSeekV32(LatentSuite):
    kind, architecture = "deepseek_v32", "deepseek32"
    settings = LATENT | INDEXER | {"rope_parameters": YARN}
    inherited = {"test_gguf": "slow"}


class TestGlm5(LatentSuite):
    """As 5.2, where a layer may attend to what the one before it chose."""

    kind, architecture = "glm_moe_dsa", "glm-dsa"
    settings = LATENT | INDEXER | {"indexer_types": ["full", "shared", "full"]}
    inherited = dict.fromkeys(Lean.inherited, "slow")

    @pytest.mark.slow
    def test_its_drafter_changes_no_reply(self, model, ids, tmp_path):
        self.publish(model, tmp_path)
        replies = []
        for draft in None, "mtp":
            with tenon.LLM(tmp_path, "reference", draft=draft, cache_bytes=1 << 26) as llm:
                if draft:
                    always_draft(llm._runtime.engine)
                replies.append(llm.generate(ids[:60], 12, temperature=0, ignore_eos=True))
                drafted = llm._runtime.engine.stats().drafted_tokens
        assert drafted and replies[0].token_ids == replies[1].token_ids


class TestGlm53Flash(DrafterSuite, LatentSuite):
    architecture = "glm5-next"
    settings = LATENT | INDEXER | {
        "qk_rope_head_dim": 0, "index_kpool": 4, "linear_num_heads": 4, "linear_head_dim": 16, "swiglu_limit": 1.0,
        "linear_lower_bound": -0.5, "hc_mult": 3, "hc_sinkhorn_iters": 4,
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    }  # fmt: skip
    inherited = dict.fromkeys(["test_what_transformers_saves", "test_gguf", "test_the_drafter_of_a_gguf"], "slow")
    inherited["test_the_drafter_agrees_with_torch[110]"] = "slow"

    encoder = {
        "depth": 2, "hidden_size": 48, "num_heads": 4, "intermediate_size": 80, "patch_size": 4, "out_hidden_size": 64,
        "projection_intermediate_size": 96, "swiglu_limit": 1.0, "rms_norm_eps": 0.01,
    }  # fmt: skip

    def make(self, **ids):
        config = transformers.Glm5NextConfig(text_config=tiny.BASE | self.settings, vision_config=self.encoder, **ids)
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return randomise(transformers.AutoModelForImageTextToText.from_config(config, **options).eval())

    @staticmethod
    def mtp_of(model):
        """Its block is a sparse one without the hyper-connections."""
        text, mtp = model.model.language_model, torch.nn.Module()
        for part in "input_layernorm", "self_attn", "post_attention_layernorm", "mlp":
            setattr(mtp, part, copy.deepcopy(getattr(text.layers[1], part)))
        mtp.enorm, mtp.hnorm, mtp.last_norm = (copy.deepcopy(text.norm) for _ in range(3))
        mtp.eh_proj = torch.nn.Linear(2 * 64, 64, bias=False)
        return randomise(mtp, seed=1)

    def drafter_tensors(self, model):
        own, layer = stored_tensors(self.mtp_of(model)), "model.language_model.layers.3."
        return {layer + name.replace("last_norm", "shared_head.norm"): x for name, x in own.items()}

    def draft_logits(self, model, ids, drafted):
        """Sparse attention cannot leave position 0 out, where the first token has a hidden state of zeros."""
        mtp, text = self.mtp_of(model), model.model.language_model
        states, following = torch.nn.functional.pad(text(torch.tensor([ids[:-1]]))[0], (0, 0, 1, 0)), ids
        for proposal in drafted:
            x = mtp.eh_proj(torch.cat([mtp.enorm(text.embed_tokens(torch.tensor([following]))), mtp.hnorm(states)], -1))
            x = x + mtp.self_attn(mtp.input_layernorm(x), torch.ones(x.shape[:2], dtype=torch.bool))[0]
            last = mtp.last_norm(x + mtp.mlp(mtp.post_attention_layernorm(x)))[:, -1:]
            yield model.lm_head(last)[0, 0]
            states, following = torch.cat([states, last], dim=1), [*following, proposal]

    def publish(self, model, folder):
        model.save_pretrained(folder)
        config, tensors = read_folder(folder)
        write_folder(folder, config, tensors | with_each_expert_apart(self.drafter_tensors(model)))

    def convert(self, model, path):
        config, named, tensors = model.config.text_config, {}, {}
        for name, x in (stored_tensors(model) | self.drafter_tensors(model)).items():
            name = name.replace("language_model.", "").replace("forget_gate.", "")
            layer, _, part = name.removeprefix("model.layers.").partition(".")
            module = part.removeprefix("self_attn.").removeprefix("indexer.index_kpool_").removesuffix(".weight")
            if module == "conv1d":
                named |= {
                    f"blk.{layer}.ssm_conv1d_{p}.weight": own[None] for p, own in zip("qkv", x.chunk(3), strict=True)
                }
            elif "_hc." in part:
                named[f"blk.{layer}.hc_{part.replace('_hc.', '_')}.weight"] = x
            elif module in GLM_53_NAMES:
                named[f"blk.{layer}.{GLM_53_NAMES[module]}"] = -x.exp() if module == "A_log" else x
            elif "visual" not in name:
                tensors[name] = x
        config.rope_parameters = {"rope_type": "default", "rope_theta": 1e4}
        settings = {
            "attention.head_count_kv": [0, 1, 0, 1], "ssm.conv_kernel": 4,
            "kda.head_dim": 16, "kda.gate_lower_bound": -0.5, "attention.indexer.kpool": 4, "hyper_connection.count": 3,
            "attention.indexer.kpool_select_tail": True, "hyper_connection.sinkhorn_iterations": 4,
            "hyper_connection.epsilon": 1e-6, "swiglu_clamp_exp": [1.0] * 4, "swiglu_clamp_shexp": [1.0] * 4,
        }  # fmt: skip
        self.write(path, config, tensors, settings, named)


@pytest.mark.parametrize("format", ["q5_0", "q4_k"])
def test_a_quantised_half_is_rearranged_within_half_a_step_of_q8_0(format):
    sizes = {"kv_lora_rank": 256, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 8}
    raw = tiny_gguf.random_blocks(format, 2 * 8, 256, 0)
    stored = Weight("attn_v_b", (2, 8, 256), format, lambda start, stop: raw[start:stop])
    config = Config(sizes | {"num_attention_heads": 2})
    [got] = latent.with_row_matrices(config, {"layer.v_b_proj.weight": stored}).values()
    expected = np.pad(stored.values(), ((0, 0), (0, 32))).reshape(-1, 32)
    steps = np.abs(expected).max(axis=1, keepdims=True) / 127
    assert (np.abs(got.values().reshape(-1, 32) - expected) <= (0.5 + 127 * 2**-11) * steps).all()  # with an f16 scale
