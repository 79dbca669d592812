"""The formats of integer checkpoints on a GPU: biases, zero points, and scales in bf16 and f32."""

from functools import partial

import numpy as np
import pytest
import quantised_folders as write
import test_cuda_experts as experts
import test_cuda_matmul as matmul
import test_cuda_offload as offload
from platforms import both_backends, cases

from tenon.core.ir import ops
from tenon.formats.files.checkpoint import open_checkpoint
from tenon.formats.quant import methods

FORMATS = (
    "q6_affine",
    "q8_affine",
    "q8_zero",
    "q4_k128_bf16",
    "q4_k128_f32",
    "q4_1_bf16",
    "q8_0_bf16",
    "q8_zero_f32",
    "q5_1_f32",
)
WRITERS = {
    "gptq 4": write.gptq,
    "gptq 8": partial(write.gptq, bits=8),
    "gptq 8z": partial(write.gptq, bits=8, symmetric=False),
    "awq 128": write.awq,
    "awq 64": partial(write.awq, group=64),
    **{f"mlx {bits}": partial(write.mlx, bits=bits) for bits in (4, 5, 6, 8)},
}
CHECKPOINTS = [f"{name} {scale_type}" for name in WRITERS for scale_type in ("f16", "bf16", "f32")]
EMULATED = "gptq 8z f16", "awq 128 bf16", "mlx 8 f32"


@pytest.mark.parametrize(("platform", "case"), cases(*CHECKPOINTS, quick=(), gpu_only={*CHECKPOINTS} - {*EMULATED}))
def test_each_weight_is_the_checkpoints_rounded_once_to_f16(platform, case, tmp_path):
    method, variant, scale_type = case.split()
    tensors, values = WRITERS[f"{method} {variant}"](np.random.default_rng(0), (40, 384), scale_type=scale_type)
    stored = open_checkpoint(write.save(tmp_path, {}, {f"m.{part}": x for part, x in tensors.items()})).weights
    [table] = methods.joined(stored, {"quant_method": method, "group_size": 64 if method == "mlx" else None}).values()
    with both_backends(platform, lambda x: ops.select_outputs(ops.embed(x, table)), [table], 384) as (cuda, _):
        np.testing.assert_array_equal(matmul.logits(cuda, range(40)), values.astype(np.float16))


@pytest.mark.parametrize(("platform", "format"), cases(*FORMATS, quick=[]))
def test_matmuls_experts_and_offloading(platform, format):
    matmul.test_a_gated_block_in_every_format(platform, format)
    experts.test_a_mixture_in_every_format(platform, format)
    offload.test_the_cpus_panels_become_the_bytes_that_the_file_would(platform, format)
