"""Kernels that share a launch give the bits that they give one by one, and a layer of experts takes few launches."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from platforms import HOPPER, cases, read_model
from test_cuda_compile import backend_of_shape
from test_cuda_delays import folder_of
from test_cuda_deterministic import rows_by_position

from tenon.backends.cuda.lowering import horizontal_fusion
from tenon.backends.cuda.lowering.launches import Lowering
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime import nvrtc
from tenon.backends.cuda.runtime.batch import Bucket

NAMES = "qwen3.5-moe", "gemma-4-moe", "gpt-oss", "deepseek-v4", "inkling"
FUSING = Tuning(fused_launch_rows=16)


@pytest.mark.parametrize(("platform", "name"), cases(*NAMES, quick=(), gpu_only=NAMES[1:]))
def test_the_same_bits_as_separate_launches(platform, name, tiny_folder, tmp_path):
    """In strict arithmetic, or the compiler could round the two differently."""
    model, card = read_model(folder_of(name, tiny_folder, tmp_path)), replace(HOPPER, processors=16)
    steps = (
        [(1, 0, 0), (1, 1, 0), (1, 0, 0)] if platform == "emulator" else [(1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 0, 0)]
    )
    options, tuning = nvrtc._options, FUSING
    with mock.patch.object(nvrtc, "_options", lambda kernel, card: options(replace(kernel, strict=True), card)):
        with mock.patch.object(horizontal_fusion, "_kernel", wraps=horizontal_fusion._kernel) as fuse:
            fused = rows_by_position(platform, model, steps, tuning, card=card)
        with mock.patch.object(Lowering, "_fuses_launches", return_value=False):
            separate = rows_by_position(platform, model, steps, tuning, card=card)
    assert fuse.called and all(np.isfinite(row).all() for row in fused.values())
    assert not [at for at, row in separate.items() if not np.array_equal(row, fused[at])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "launches"),
    {
        "qwen3-30b-a3b": 6, "gpt-oss-20b": 6, "qwen3.5-35b-a3b": 7, "gemma-4-26b-a4b": 6, "minimax-m2": 6,
        "ministral-3-3b": 5, "granite-4.0-h-micro": 6,
    }.items(),
)  # fmt: skip
def test_the_launches_of_a_layer(shape, launches):
    def count(layers):
        backend = backend_of_shape("sm_90", shape, layers, "q4_0")
        target = replace(backend._targets[0], tuning=FUSING)
        return len(Lowering(target, backend._resident, Bucket(1, 1, mixed=False)).launches(0))

    assert count(3) - count(2) == launches
