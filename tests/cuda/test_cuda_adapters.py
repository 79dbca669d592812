"""LoRA adapters on the CUDA back end, against the reference."""

import sys

import numpy as np
import pytest
import tiny
import tiny_lora
from platforms import cases, open_llm
from test_cuda_compile import CARDS, Listener, assert_they_fit
from test_cuda_offload import offload  # noqa: F401

import tenon
from tenon import models
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.runtime.batch import Bucket
from tenon.core.adapters import Adapters
from tenon.formats.files.adapter_files import LowRank
from tenon.formats.weight import Weight
from tenon.load.adapter_stacks import changes_of, linears_of
from tenon.models.common.source import Config

SIZES = {
    "odd": {"hidden_size": 54, "intermediate_size": 75, "num_attention_heads": 3, "num_key_value_heads": 1},
    "wide": {"hidden_size": 1152, "intermediate_size": 2176, "num_attention_heads": 9, "num_key_value_heads": 3},
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA back end is for Linux")


def write(folder, size):
    model = tiny.make("llama", num_hidden_layers=2, attention_bias=True, **SIZES[size])
    model.save_pretrained(folder / "base")
    pairs = {"all": tiny_lora.pairs_for(model), "some": tiny_lora.pairs_for(model, r"[qv]_proj|lm_head", 20, seed=1)}
    return {name: tiny_lora.write_peft(folder / name, pairs[name]) for name in pairs}


def logprobs(llm, names, length):
    """Of a batch's first token, and of a second after the same first."""
    prompts = [tiny.ids(length + index, seed=index) for index in range(len(names))]
    options = {"max_tokens": 2, "logprobs": 3, "logit_bias": {7: 100}, "item_options": [{"adapter": x} for x in names]}
    return np.array([[x.logprob for x in reply.logprobs] for reply in llm.generate(prompts, **options)])


@pytest.mark.parametrize(("platform", "size"), cases(*SIZES, quick=(), gpu_only=["wide"]))
def test_mixed_batches(platform, size, tmp_path):
    adapters, mixed = write(tmp_path, size), ["all", None, "some", "all"]
    batches = [(mixed, 3)] + [(["some"], 5), (mixed * 5, 40)] * (platform == "gpu")
    with (
        open_llm(platform, tmp_path / "base", adapters=adapters) as llm,
        tenon.LLM(tmp_path / "base", "reference", adapters=adapters, cache_bytes=64 << 20) as reference,
    ):
        for names, length in batches:
            np.testing.assert_allclose(logprobs(llm, names, length), logprobs(reference, names, length), atol=0.01)


@pytest.mark.parametrize(("platform", "size"), cases("odd", quick=[]))
def test_with_the_base_in_host_memory(platform, size, tmp_path, offload):  # noqa: F811
    made = offload("all")
    test_mixed_batches(platform, size, tmp_path)
    assert made[0].kept


@pytest.mark.gpu
def test_deterministic_steps_keep_their_bits(tmp_path):
    adapters = write(tmp_path, "wide")
    with open_llm("gpu", tmp_path / "base", adapters=adapters, deterministic=True, prefix_cache=False) as llm:
        for name in "all", None:
            together = logprobs(llm, [name, "some", "all", None] * 5, 30)
            np.testing.assert_array_equal(together[:1], logprobs(llm, [name], 30))


def adapted_shape(name, quant, layers, wanted=lambda weight: True, architecture="sm_90"):
    """A back end that does nothing, for a shape with an adapter that is never read."""
    config, tensors = models.random_sources(name, quant)
    model = models.build(Config(config.settings | {"num_hidden_layers": layers}), tensors)
    siblings = linears_of(model)
    change = LowRank(Weight.of("down", np.ones((16, 1))), Weight.of("up", np.ones((1, 16))), 1)
    adapter = {weight: change for group in siblings[:-1] for weight in group if wanted(weight)}
    model = Adapters(model, changes_of(siblings, [adapter]), hooks=0).model
    return CudaBackend(model, Listener(CARDS[architecture], memory=1 << 40), 1, False)


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("shape", ["qwen3-0.6b", "qwen3.5-0.8b", "gpt-oss-20b"])
def test_the_adapted_pass_needs_no_second_copy_of_a_matrix(shape):
    backend = adapted_shape(shape, "q8_0", 4, lambda weight: "k_proj" not in weight.name)
    plain, adapted = (
        {x for fused in target.program.fused_ops for x in fused.matrices()} for target in backend._targets
    )
    assert {stack for stack in adapted if "adapters" not in stack[0].name} == plain


@on_linux
def test_adapters_add_two_kernels_to_each_matmul():
    backend = adapted_shape("qwen3-0.6b", None, 1)
    kernels = [x.work for x in backend._lowering(1, Bucket(1, 1, False), backend.choices).launches(0)]
    names = [kernel.name for kernel in kernels]
    matmul = ["lora_down", "lora_up", "gemv_registers"]
    assert names[names.index("lora_down") :][:14] == [*matmul, "attention_decode", *matmul * 3, "matmul"]
    assert_they_fit([kernel for kernel in kernels if "lora" in kernel.name][:2], "sm_90")
