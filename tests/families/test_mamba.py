"""The families with Mamba-2 layers: Nemotron and Granite 4."""

import copy
import math

import pytest
import test_like_llama
import torch
from converting import with_each_expert_apart
from drafter_suite import DrafterSuite
from family_suite import Lean, Suite, gguf_names, randomise, write_folder, write_gguf
from transformers.models.nemotron_h import modeling_nemotron_h as modeling

MTP_NAMES = {
    "enorm": "nextn.enorm", "hnorm": "nextn.hnorm", "eh_proj": "nextn.eh_proj",
    "final_layernorm": "nextn.shared_head_norm",
}  # fmt: skip


def with_long_memories(model):
    """With the usual random values, every head would forget within a few tokens."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
    return model


def as_the_converter_leaves_mamba(tensors, groups):
    result = {}
    for name, x in tensors.items():
        if name.endswith("conv1d.weight"):
            x = x.squeeze(1)
        elif name.endswith((".A_log", ".D")):
            x = (-x.exp() if name.endswith("A_log") else x)[:, None]
        elif name.endswith(("mixer.norm.weight", "mamba.norm.weight")):
            x = x.reshape(groups, -1).squeeze(0)  # llama-quantize drops a first dimension of 1
        result[name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")] = x
    return result


def ssm_settings(*sizes):
    keys = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"
    return {f"ssm.{key}": size for key, size in zip(keys, sizes, strict=True)}


def nemotron_mtp(model):
    """The drafter's two layers, with the names that they have in a checkpoint."""
    config, hidden = copy.deepcopy(model.config), model.config.hidden_size
    config.layers_block_type = ["full_attention", "moe"]
    first, second = blocks = torch.nn.ModuleList(modeling.NemotronHBlock(config, index) for index in range(2))
    first.enorm, first.hnorm, second.final_layernorm = (
        modeling.NemotronHRMSNorm(hidden, config.layer_norm_epsilon) for _ in range(3)
    )
    first.eh_proj = torch.nn.Linear(2 * hidden, hidden, bias=False)
    blocks.generation_config = copy.deepcopy(model.generation_config)
    return randomise(blocks.eval(), seed=1)


class TestNemotron3(Lean, DrafterSuite, Suite):
    """As Super, with experts in a latent space and a drafter."""

    kind, architecture = "nemotron_h", "nemotron_h_moe"
    settings = {
        "layers_block_type": ["mamba", "moe", "mamba", "attention", "moe"], "num_hidden_layers": 5, "head_dim": 32,
        "mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 4, "ssm_state_size": 16, "chunk_size": 16,
        "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 96, "routed_scaling_factor": 1.5, "layer_norm_epsilon": 0.01,
        "time_step_min": 1e-9,  # which transformers alone takes for a limit
    }  # fmt: skip
    tie_free_length = 70
    inherited = Lean.inherited | {"test_the_drafter_of_a_gguf": "slow"}

    def make(self):
        return with_long_memories(super().make())

    def tensors(self, model):
        tensors = model.state_dict()
        if "moe" in model.config.layers_block_type:
            tensors |= nemotron_mtp(model).state_dict(prefix="mtp.layers.")
        return {
            name.replace("model.", "backbone.") + ".weight" * name.endswith("_proj"): x for name, x in tensors.items()
        }

    def publish(self, model, folder):
        unused = "layers_block_type", "mtp_layers_block_type", "rms_norm_eps", "rope_parameters"
        config = {key: value for key, value in model.config.to_dict().items() if key not in unused} | {
            "hybrid_override_pattern": model.config.hybrid_override_pattern, "mtp_hybrid_override_pattern": "*E",
            "num_nextn_predict_layers": int("moe" in model.config.layers_block_type),
            "num_hidden_layers": model.config.num_hidden_layers, "time_step_limit": [0.0, math.inf],
            "rope_theta": 10000, "partial_rotary_factor": 1.0, "time_step_min": 0.001,
            "norm_eps": model.config.layer_norm_epsilon,
        }  # fmt: skip
        write_folder(folder, config, with_each_expert_apart(self.tensors(model)))

    def convert(self, model, path):
        config, has_experts = model.config, self.architecture.endswith("moe")
        count, pattern = config.num_hidden_layers, [*config.hybrid_override_pattern, *["*E"] * has_experts]
        name_of, tensors = gguf_names(self.architecture, len(pattern)), {}
        for name, x in as_the_converter_leaves_mamba(self.tensors(model), config.n_groups).items():
            if name.startswith("mtp."):
                _, _, layer, module, *rest = name.split(".")
                special = "post_attention_norm" if (layer, module) == ("1", "norm") else MTP_NAMES.get(module)
                if special:
                    tensors[f"blk.{count}.{special}.weight"] = x
                    continue
                name = ".".join([f"backbone.layers.{count}", module, *rest])
            if ".experts." in name:
                name = name.replace("backbone", "model").replace("mixer", "mlp")
            tensors[name_of(name.replace("dt_proj", "dt"))] = x
        inner = config.mamba_num_heads * config.mamba_head_dim
        size = config.moe_intermediate_size if has_experts else config.intermediate_size
        settings = ssm_settings(4, config.ssm_state_size, config.n_groups, inner, config.mamba_num_heads) | {
            "block_count": len(pattern), "context_length": 2**20, "embedding_length": config.hidden_size,
            "attention.head_count": config.num_attention_heads, "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim, "attention.layer_norm_epsilon": config.layer_norm_epsilon,
            "attention.head_count_kv": [config.num_key_value_heads * ("*" in kind) for kind in pattern],
            "feed_forward_length": [size * (kind[-1] in "E-") for kind in pattern], "rope.scaling.finetuned": False,
        }  # fmt: skip
        if has_experts:
            settings |= {
                "expert_count": config.n_routed_experts, "expert_used_count": config.num_experts_per_tok,
                "expert_feed_forward_length": size, "expert_shared_count": 1, "expert_weights_norm": True,
                "expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
                "expert_weights_scale": config.routed_scaling_factor, "expert_group_count": 1,
                "moe_latent_size": config.moe_latent_size, "nextn_predict_layers": 1,
            }  # fmt: skip
        write_gguf(path, self.architecture, settings, tensors)

    def draft_logits(self, model, ids, drafted):
        (first, second), text = nemotron_mtp(model), model.model
        states, following = text(torch.tensor([ids[:-1]])).last_hidden_state, ids[1:]
        for proposal in drafted:
            embedding = first.enorm(text.embeddings(torch.tensor([following])))
            x = first.eh_proj(torch.cat([embedding, first.hnorm(states)], -1))
            mask = torch.full((len(following),) * 2, -torch.inf).triu(1)
            last = second.final_layernorm(second(first(x, attention_mask=mask)))[:, -1:]
            yield model.lm_head(last)[0, 0]
            states, following = torch.cat([states, last], dim=1), [*following, proposal]

    @pytest.mark.slow
    def test_as_nano_has_no_latent_space(self, ids, tmp_path):
        self.check_with({"moe_latent_size": None}, ids, tmp_path)

    @pytest.mark.slow
    def test_dense_mlps(self, ids, tmp_path):
        self.settings = self.settings | {"layers_block_type": ["mamba", "mlp", "attention", "mamba", "mlp"]}
        self.settings |= {"routed_scaling_factor": 1.0, "moe_latent_size": None}
        self.architecture, model = "nemotron_h", self.make()
        self.publish(model, tmp_path)
        self.convert(model, tmp_path / "model.gguf")
        for path in tmp_path, tmp_path / "model.gguf":
            self.check(path, model, ids)


class TestGraniteHybrid(test_like_llama.TestGraniteMoe):
    kind, architecture = "granitemoehybrid", "granitehybrid"
    settings = test_like_llama.TestGraniteMoe.settings | {
        "layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope", "mamba_n_heads": 8,
        "mamba_d_state": 16, "mamba_chunk_size": 16,
    }  # fmt: skip

    def make(self):
        return with_long_memories(super().make())

    def with_experts(self, config, tensors, settings):
        settings |= ssm_settings(4, config.mamba_d_state, 1, 2 * config.hidden_size, config.mamba_n_heads) | {
            "attention.head_count_kv": [0, config.num_key_value_heads, 0],
            "rope.scaling.finetuned": False,
        }
        return super().with_experts(config, as_the_converter_leaves_mamba(tensors, groups=1), settings)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "changes",
        [{"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False},
         {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}],
        ids=["groups and biases", "no mamba"],
    )  # fmt: skip
    def test_with_no_experts(self, changes, ids, tmp_path):
        self.check_with(changes | {"num_local_experts": 0, "num_experts_per_tok": 0}, ids, tmp_path)
