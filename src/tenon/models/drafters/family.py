"""How the drafters' checkpoints are recognised and read. Their `model_type` is only that of their layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tenon.formats.weight import Weight
from tenon.models.common.family import DRAFTER, Family, join_fp8, renamed
from tenon.models.common.source import Config, Weights
from tenon.models.drafters import gemma
from tenon.models.drafters.block import attach_block_drafter
from tenon.models.drafters.eagle3 import attach_eagle3

KINDS = {
    "DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash2", "Qwen3DSparkModel": "dspark",
    "LlamaForCausalLMEagle3": "eagle3", "Eagle3LlamaForCausalLM": "eagle3", "Eagle3Speculator": "eagle3",
    "Eagle3DraftModel": "eagle3", "Qwen3Eagle3Model": "eagle3",
    "Gemma4DSparkModel": "dspark", "Gemma4Eagle3Model": "eagle3",
}  # fmt: skip
SECTIONS = "transformer_layer_config", "dflash_config", "eagle_config"
NAMES = {r"^(model\.)?": DRAFTER, r"\.midlayer\.": ".layers.0.", r"(?<=_codebook)\.weight$": ""}


def recognised(config: Config) -> Config:
    """A drafter's config with its kind as `model_type` and its sections' settings at the top; any other as it is."""
    listed = config.settings.get("architectures")
    name = listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], str) else ""
    is_eagle_as_llama = name == "LlamaForCausalLM" and "draft_vocab_size" in config
    if not (kind := "eagle3" if is_eagle_as_llama else KINDS.get(name)):
        return config
    settings: dict[str, Any] = {"norm_before_residual": True} if "speculators_model_type" in config else {}
    settings |= config.settings
    for section in SECTIONS:
        settings |= config.section(section).settings
    config = Config(settings | {"model_type": kind})
    return gemma.with_defaults(config) if name.startswith("Gemma4") else config


def respell(config: Config, weights: Weights) -> Weights:
    return renamed(join_fp8(config, weights), NAMES)


KEYS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim",
    "vocab_size", "rope_theta",
)  # fmt: skip
QWEN3_8B = dict(zip(KEYS, (4096, 12288, 5, 32, 8, 128, 151936, 1e6), strict=True))
QWEN3_8B_BLOCK = QWEN3_8B | {"target_layer_ids": [1, 9, 17, 25, 33], "mask_token_id": 151669}
EAGLE3 = {"model_type": "eagle3", "num_hidden_layers": 1, "draft_vocab_size": 32000}
SHAPES: Mapping[str, Mapping[str, Any]] = {  # each is named after its model's shape
    "qwen3-8b-dflash": QWEN3_8B_BLOCK | {"model_type": "dflash", "block_size": 16},
    "qwen3-8b-dspark": QWEN3_8B_BLOCK | {
        "model_type": "dspark", "block_size": 7, "markov_rank": 256, "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
    "qwen3.8-27b-dflash2": dict(zip(KEYS, (5120, 17408, 5, 32, 8, 128, 248320, 1e7), strict=True)) | {
        "model_type": "dflash2", "block_size": 8, "target_layer_ids": [5, 19, 33, 47, 61], "mask_token_id": 248070,
        "conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16, "is_causal": False,
        "layer_types": ["sliding_attention"] * 5, "sliding_window": 2048,
    },
    "qwen3-8b-eagle3": QWEN3_8B | EAGLE3,
    "gpt-oss-20b-eagle3": dict(zip(KEYS, (2880, 17280, 1, 64, 8, 64, 201088, 1e6), strict=True)) | EAGLE3,
}  # fmt: skip


def _first_tokens(name: str, shape: tuple[int, ...]) -> Weight:
    """A shape's d2t: its small head has the model's first tokens."""
    return Weight(name, shape, "i32", lambda start, stop: np.zeros((1, 4 * shape[0]), np.uint8))


DRAFTERS = Family(
    builds={},
    respell=respell,
    initializers={r"\.d2t$": _first_tokens},
    assistants=dict.fromkeys(("dflash", "dflash2", "dspark"), attach_block_drafter) | {"eagle3": attach_eagle3},
    harmless=(
        "use_cache", "use_sliding_window", "sliding_window", "max_window_layers", "num_anchors", "ttt_length",
        "step_loss_decay", "draft_num_hidden_layers", "target_model_name_or_path", "speculators_config",
        "speculators_model_type", "embed_requires_grad", "has_no_defaults_at_init", "enable_confidence_head",
        "target_model_type", "target_text_model_type", "layer_types", "head_dim", "num_kv_shared_layers",
        "hidden_size_per_layer_input", "vocab_size_per_layer_input", "use_bidirectional_attention",
        "use_double_wide_mlp", "num_experts", "top_k_experts", "moe_intermediate_size",
    ),
)  # fmt: skip
