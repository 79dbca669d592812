"""On real weights, FP8 arithmetic costs at most 1.1 times what a plain version of the checkpoint's own scheme does."""

import copy
import json
import os

import numpy as np
import pytest
import real_weights
import tiny
import torch
import transformers
from platforms import open_device, open_llm
from safetensors.torch import save_file

pytestmark = pytest.mark.gpu

WIDER = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4}
STARTS = range(0, 512, 64)  # of the texts. Each rounds the same tokens in another way, which averages out luck.
# The rows and columns that share a scale, of the weights and of the activations. None stands for all.
SCHEMES = {
    "block": ((128, 128), (1, 128)),
    "per-channel": ((1, None), (1, None)),
    "per-tensor": ((None, None), (None, None)),
}


def widened(model):
    """The same function, padded with zeros until every matrix has whole blocks of 128 x 128."""
    ratio = model.config.hidden_size / WIDER["hidden_size"]
    settings = model.config.to_dict() | WIDER | {"rms_norm_eps": model.config.rms_norm_eps * ratio}
    wide = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(settings)).eval()
    for own, given in zip(wide.parameters(), model.parameters(), strict=True):
        own.data.zero_()[tuple(map(slice, given.shape))] = given.data * (ratio**0.5 if given.ndim == 1 else 1)
    return wide


def quantised(matrix, block):
    """Its e4m3 codes, and the scale of each."""
    rows, columns = (size or whole for size, whole in zip(block, matrix.shape, strict=True))
    blocks = matrix.reshape(-1, rows, matrix.shape[1] // columns, columns)
    scales = (blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448).expand_as(blocks).reshape(matrix.shape)
    return (matrix / scales).to(torch.float8_e4m3fn), scales


def rounded(values, block):
    codes, scales = quantised(values.flatten(0, -2), block)
    return (codes.float() * scales).reshape(values.shape)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def plain_version(model, scheme):
    """In f32, but for the scheme's own roundings."""
    model, (weights, activations) = copy.deepcopy(model), SCHEMES[scheme]
    for module in projections(model).values():
        module.weight.data = rounded(module.weight.data, weights)
        module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], activations))
    return model


def logits_of(model, texts):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = copy.deepcopy(model).to(device)
    with torch.no_grad():
        return np.concatenate([model(torch.tensor([text], device=device)).logits[0].cpu().numpy() for text in texts])


def write_checkpoint(folder, model, block):
    """With a scale for each 128 x 128, which are all the same if `block` is the whole matrix."""
    tensors = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, module in projections(model).items():
        tensors[f"{name}.weight"], scales = quantised(module.weight.data, block)
        tensors[f"{name}.weight_scale_inv"] = scales[::128, ::128].contiguous()
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": quantization}))


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The model, its texts, and its logits for them."""
    open_device("gpu").close()  # skips before anything is downloaded
    if not (path := os.environ.get("TENON_REAL_WEIGHTS")):
        real_weights.build(path := tmp_path_factory.mktemp("real") / "weights.npz")
    model, ids = real_weights.load(path)
    texts = [ids[start:] for start in STARTS]
    return widened(model), texts, logits_of(model, texts)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_kl_from_the_unquantised_model(real, scheme, tmp_path):
    model, texts, truth = real
    plain, quant = plain_version(model, scheme), "fp8" if scheme == "per-channel" else None
    theirs = tiny.mean_kl(truth, logits_of(plain, texts))
    if quant:
        model.save_pretrained(tmp_path)
    else:
        write_checkpoint(tmp_path, model, SCHEMES[scheme][0])
    with open_llm("gpu", tmp_path, quant=quant, fp8_activations=True, cache_bytes=1 << 28) as llm:
        if not (card := llm._runtime.engine.backend.device.card).has_fp8:
            pytest.skip("this GPU has no FP8")
        ours = tiny.mean_kl(truth, np.concatenate([llm.logits(text) for text in texts]))
    print(f"\nFP8 {json.dumps({'scheme': scheme, 'card': card.name, 'tenon': ours, 'torch': theirs})}")
    assert ours <= 1.1 * theirs
