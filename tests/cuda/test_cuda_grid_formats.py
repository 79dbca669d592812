"""IQ1 to IQ3 on a GPU. They differ from the other formats only in grid_layout.cuh, so these reuse their checks."""

import sys

import pytest
import test_cuda_compile as compiling
import test_cuda_deterministic as deterministic
import test_cuda_experts as experts
import test_cuda_matmul as matmul
import test_cuda_offload as offload
from platforms import both_backends, cases, error

from tenon.backends.cuda.runtime.weights import stack_bytes
from tenon.backends.grid_formats import GRID_FORMATS
from tenon.core.ir import ops


@pytest.mark.parametrize(("platform", "format"), cases(*GRID_FORMATS, quick=["iq2_xs"]))
def test_every_weight_comes_back_from_the_device(platform, format):
    matmul.test_every_weight_comes_back_from_the_device(platform, format)


@pytest.mark.parametrize("format", GRID_FORMATS)
def test_formats_stay_about_their_size(format):
    weight = matmul.matrix(format, 16, 1024)
    assert stack_bytes((weight,)) <= 1.15 * weight.nbytes


@pytest.mark.parametrize(("platform", "format"), cases("iq2_xxs", "iq3_s", quick=()))
def test_one_token_and_several(platform, format):
    table, weight = matmul.matrix(format, 37, 512), matmul.matrix(format, 48, 512, seed=1)

    def forward(tokens):
        return ops.linear(ops.select_outputs(ops.embed(tokens, table)), weight)

    with both_backends(platform, forward, [table, weight], 48) as (cuda, reference):
        for tokens in [7], range(5):
            assert error(matmul.logits(cuda, tokens), matmul.logits(reference, tokens)) < matmul.F16


@pytest.mark.parametrize(("platform", "format"), cases(*GRID_FORMATS, quick=[]))
def test_a_gated_block(platform, format):
    matmul.test_a_gated_block_in_every_format(platform, format)


@pytest.mark.parametrize(("platform", "format"), cases("iq1_m", "iq2_xxs", "iq3_s", quick=[]))
def test_experts(platform, format):
    experts.test_a_mixture_in_every_format(platform, format)
    experts.test_wgmma_in_every_format(platform, format)


@pytest.mark.parametrize(("platform", "format"), cases("iq2_s", quick=[]))
def test_a_token_gets_the_same_bits_in_any_step(platform, format):
    deterministic.test_matmuls_in_every_format(platform, format)


@pytest.mark.parametrize(
    ("platform", "format"),
    cases(*GRID_FORMATS, quick=(), gpu_only=["iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]),
)
def test_the_cpus_panels_become_the_bytes_that_the_file_would(platform, format):
    offload.test_the_cpus_panels_become_the_bytes_that_the_file_would(platform, format)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA back end is for Linux")
def test_nvrtc_compiles_them():
    kernels = [kernel for kernel in compiling.kernels_of("sm_90", "iq3_s") if "int INDEX_BITS = 9" in kernel.source]
    assert "pack_grid" in {kernel.name for kernel in kernels}
    compiling.assert_they_fit(compiling.one_of_each(kernels), "sm_90")
