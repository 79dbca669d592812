"""Tiny models of every family, through llama.cpp's own converter and quantiser.

The other tests write their GGUFs themselves, and so share our assumptions. To run these, set TENON_LLAMA_CPP to a
checkout of llama.cpp, and TENON_LLAMA_QUANTIZE to its llama-quantize program.
"""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import run_converter
import test_deepseek_v4
import test_gpt_oss
import test_latent
import test_mamba
import test_sigmoid_routed
import tiny
import tokenizers
import torch
from every_family import LEAN_MODELS, MODELS, suite_model
from family_suite import EXACT, logits_of, read_folder, write_folder
from tokenizers import decoders, models, normalizers, pre_tokenizers

import tenon
from tenon.formats.files.checkpoint import open_checkpoint
from tenon.models.common import latent

CHECKOUT, QUANTIZE = os.environ.get("TENON_LLAMA_CPP"), os.environ.get("TENON_LLAMA_QUANTIZE")
pytestmark = pytest.mark.skipif(not (CHECKOUT and QUANTIZE), reason="set TENON_LLAMA_CPP and TENON_LLAMA_QUANTIZE")

FAMILIES = MODELS | LEAN_MODELS | {name: partial(tiny.oracle, name) for name in ("llama3", "llama-yarn")}
FAMILIES["mistral"] = partial(tiny.make, "mistral", sliding_window=None)  # the converter leaves a window out
FAMILIES["deepseek-v4"] = test_deepseek_v4.make
# llama.cpp takes no other sizes.
FAMILIES["nemotron-3"] = lambda: suite_model(test_mamba.TestNemotron3(), mamba_head_dim=16)
FAMILIES["glm-5.3-flash"] = lambda: suite_model(test_latent.TestGlm53Flash(), hc_mult=4)
del FAMILIES["inkling"]  # llama.cpp has no converter for it


def publish_deepseek(model, folder):
    """With its FP8 matrices as floats, since the converter would round them again, to Q8_0."""
    config, tensors = test_deepseek_v4.published(model)
    for name, _, values in test_deepseek_v4.tensors_of(model):
        if tensors[name].dtype == torch.float8_e4m3fn:
            tensors[name] = values.data
            del tensors[name.removesuffix("weight") + "scale"]
    write_folder(folder, config, tensors)


def publish_glm_53(model, folder):
    test_latent.TestGlm53Flash().publish(model, folder)
    config, tensors = read_folder(folder)
    text = config["text_config"]
    names = {"num_heads": "num_heads", "head_dim": "head_dim", "short_conv_kernel_size": "conv_kernel_dim"}
    linear = {key: text.pop(f"linear_{own}") for key, own in (names | {"gate_lower_bound": "lower_bound"}).items()}
    text |= {"linear_attn_config": linear, "mla_use_nope": True, "num_nextn_predict_layers": 1}
    text["first_k_dense_replace"] = text.pop("mlp_layer_types").count("dense")
    write_folder(folder, config, tensors)


def publish_granite_hybrid(model, folder):
    model.save_pretrained(folder)
    config, tensors = read_folder(folder)
    write_folder(folder, config | {"layer_types": test_mamba.TestGraniteHybrid.settings["layer_types"]}, tensors)


# The converter reads these only as their makers publish them.
PUBLISHERS = {
    "deepseek-v4": publish_deepseek,
    "glm-4-moe": test_sigmoid_routed.TestGlm4Moe().publish,
    "glm-5.3-flash": publish_glm_53,
    "gpt-oss": test_gpt_oss.TestGptOss().publish,
    "granite-hybrid": publish_granite_hybrid,
    "minimax-m2": test_sigmoid_routed.TestMiniMaxM2().publish,
    "nemotron-3": test_mamba.TestNemotron3().publish,
}
NO_DRAFTER = {"qwen3.5", "qwen3-next"}  # which it must be told
FUSES_EXPERTS = {"qwen3.5", "qwen3-next", "gemma-4"}
IDS = tiny.ids(70)
TEXT = "abab b, and é"


@pytest.fixture(scope="module")
def convert():
    command = [sys.executable, run_converter.__file__, CHECKOUT]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **options) as process:

        def run(folder, name, *flags):
            arguments = [str(folder), "--outfile", str(folder / name), "--outtype", "f32", *flags]
            arguments += ["--no-mtp"] if folder.name in NO_DRAFTER else []
            print(json.dumps(arguments), file=process.stdin, flush=True)
            if failure := json.loads(process.stdout.readline()):
                pytest.fail(failure, pytrace=False)
            return folder / name

        yield run


def write_tokenizer(folder, like_gemma):
    special = ["<pad>", "<bos>", "<eos>", "<|endoftext|>", "[gMASK]", "<|user|>", "<|observation|>"]
    alphabet = [f"<0x{byte:02X}>" for byte in range(256)] + ["a", "b", "▁"]
    tokens = [*special, *(alphabet if like_gemma else sorted(pre_tokenizers.ByteLevel.alphabet())), "ab", "abab"]
    tokens += [f"unused{id}" for id in range(len(tokens), tiny.VOCAB)]
    ids = {token: id for id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.BPE(ids, [("a", "b"), ("ab", "ab")], byte_fallback=like_gemma))
    if like_gemma:
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.save(str(folder / "tokenizer.json"))
    kind = "PreTrainedTokenizerFast" if like_gemma else "GPT2Tokenizer"
    config = {"tokenizer_class": kind, "bos_token": "<bos>", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    path, model = tmp_path_factory.mktemp("converted") / request.param, FAMILIES[request.param]()
    path.mkdir()
    PUBLISHERS.get(request.param, type(model).save_pretrained)(model, path)
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"architectures": [type(model).__name__]}))
    write_tokenizer(path, like_gemma=request.param.startswith("gemma-4"))
    return path


@pytest.mark.parametrize("fuses", [False, True], ids=["apart", "fused"])
def test_a_conversion_gives_the_folders_logits(convert, folder, fuses, caplog):
    flags = ["--fuse-qkv", "--fuse-gate-up-exps"] if folder.name in FUSES_EXPERTS else ["--fuse-qkv"]
    path = convert(folder, "model.gguf", *(flags if fuses else []))
    assert np.abs(logits_of(path, IDS) - logits_of(folder, IDS)).max() < EXACT
    assert tenon.load_tokenizer(path).encode(TEXT) == tenon.load_tokenizer(folder).encode(TEXT)
    assert "ignores these settings" not in caplog.text


def test_a_quantised_file_gives_the_logits_of_its_values(convert, folder, monkeypatch):
    monkeypatch.setattr(latent, "quantized", lambda weight, format: weight)  # which rounds two stacks again, to Q8_0
    exact, small, widened = convert(folder, "exact.gguf"), folder / "small.gguf", folder / "widened.gguf"
    for source, target, kind in (exact, small, "Q4_K_M"), (small, widened, "F32"):
        result = subprocess.run([QUANTIZE, "--allow-requantize", source, target, kind, "1"], capture_output=True)
        if b"unknown model architecture" in result.stderr:
            pytest.skip("this llama-quantize is older than the family")
        assert result.returncode == 0, result.stderr[-2000:]
    assert any(weight.format.startswith("q") for weight in open_checkpoint(small).weights.values())
    assert np.abs(logits_of(small, IDS) - logits_of(widened, IDS)).max() < EXACT
