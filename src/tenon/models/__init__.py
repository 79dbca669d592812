"""One short file for each family of models, found by the checkpoint's model type."""

from collections.abc import Callable

from tenon.core.graph import Model
from tenon.errors import TenonError
from tenon.formats import fp8
from tenon.formats.checkpoint import Checkpoint
from tenon.models import gguf_spelling, llama, qwen
from tenon.models.source import Config, Tensors

FAMILIES: dict[str, Callable[[Config, Tensors], Model]] = {
    "llama": llama.decoder,
    "mistral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
}


def sources(checkpoint: Checkpoint, quant: str | None) -> tuple[Config, Tensors]:
    config, weights = (
        gguf_spelling.translate(checkpoint) if checkpoint.is_gguf else (checkpoint.config, checkpoint.weights)
    )
    quantization = Config(config).section("quantization_config").settings
    if quantization.get("quant_method") == "fp8":
        weights = fp8.join_scales(weights, quantization)
    return Config(config), Tensors(weights, quant)


def family_of(config: Config) -> Callable[[Config, Tensors], Model]:
    """Refuses what the configuration alone shows that we cannot run."""
    kind = config.settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise TenonError(f"The architecture {kind!r:.80} is not supported. Tenon runs: {', '.join(FAMILIES)}.")
    config.choice("num_experts", [0], 0)
    method = config.section("quantization_config").settings.get("quant_method")
    if "quantization_config" in config and method != "fp8":
        raise TenonError(f"Checkpoints quantised by {method!r:.80} are not supported. Use the original, or a GGUF.")
    return FAMILIES[kind]


def build(config: Config, tensors: Tensors) -> Model:
    model = family_of(config)(config, tensors)
    tensors.finish()
    return model
