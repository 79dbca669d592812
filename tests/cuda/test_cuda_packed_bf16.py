"""bf16 matrices in 12 bits: every weight comes back, a matmul keeps its bits, and the form follows the steps' sizes."""

from dataclasses import replace

import numpy as np
import pytest
from platforms import HOPPER, both_backends, everywhere, open_device, stored
from test_cuda_matmul import logits, mlp

from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime import packed_bf16
from tenon.backends.cuda.runtime.packed_bf16 import LONG_RUN_STEPS, PackedMatrices
from tenon.core.ir import ops

PACKING = Tuning(packed_rows=16, least_packed_bytes=0, packed_ring_bytes=0)  # so that the shortest ring wraps round
ON_A_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def bits(rows, columns, seed=0):
    """Normal weights, of which about one in 250 is far smaller, or zero."""
    random = np.random.default_rng(seed)
    values = random.normal(0, 0.02, (rows, columns)) * random.choice(
        [1, 1e-6, 0], (rows, columns), p=[0.996, 0.002, 0.002]
    )
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def bf16(bits):
    return stored(bits.view(np.uint8), "bf16", bits.shape[1])


def surveyed(device, *matrices):
    addresses = {(bf16(x),): device.allocate(x.nbytes) for x in matrices}
    for address, values in zip(addresses.values(), matrices, strict=True):
        device.upload(address, values)
    return PackedMatrices(device, addresses, pdl=True), addresses


@pytest.fixture
def any_overflows(monkeypatch):
    monkeypatch.setattr(packed_bf16, "MAX_OVERFLOW_SHARE", 1)


@everywhere
def test_every_value_comes_back(platform, any_overflows):
    every = np.arange(1 << 16, dtype=np.uint16)
    spiked = bits(64, 1024, seed=1)
    spiked.reshape(-1)[::1500] = np.resize([0x7F80, 0xFFC1, 0x7F7F, 0x4700, 0x3F80], 44)  # infinity, NaN, large
    in_order = every.reshape(4, 16, 16, 64).transpose(0, 2, 1, 3).reshape(64, 1024)  # no unit has an outlier
    shuffled = np.random.default_rng(0).permutation(every).reshape(64, 1024)
    matrix, device = np.vstack([bits(64, 1024), spiked, in_order, shuffled]), open_device(platform)
    packing, addresses = surveyed(device, matrix)
    [(stack, address)] = addresses.items()
    got, headers = np.empty_like(matrix), np.empty((256, 16), np.uint8)
    device.download(headers, packing.headers[stack])
    assert {*headers[:, 1]} == {*range(8), 255}

    packing.prepare_step(is_small=True, is_decode=True)
    device.download(got, address)
    lines = got.reshape(16, 16, 16, 64).transpose(0, 2, 1, 3)
    assert packing.is_packed and not np.array_equal(got, matrix)
    lines[headers[:, 1].reshape(16, 16) < 255, 12:] = 0  # so 12 bits and the header must be enough for these
    device.upload(address, got)
    packing.prepare_step(is_small=False, is_decode=False)
    device.download(got, address)
    device.close()
    assert np.array_equal(got, matrix)


@pytest.mark.parametrize("platform", [pytest.param("emulator", marks=pytest.mark.slow), ON_A_GPU])
def test_a_model_has_the_same_bits_in_both_forms(platform, any_overflows):
    table = bf16(bits(70, 200))
    block, weights, _ = mlp(table, "bf16", inner=328 if platform == "emulator" else 5000)
    model = lambda tokens: ops.linear(block(tokens), table), weights, 70
    counts = (1, 5, 1, 40) if platform == "emulator" else (1, 5, 16, 40, 1)
    results = []
    for tuning in replace(PACKING, packed_rows=0), PACKING:
        with both_backends(platform, *model, tuning=tuning, card=HOPPER) as (cuda, _):
            results.append([logits(cuda, range(70 - count, 70)) for count in counts])
            assert len(cuda._packing.headers) == (3 if tuning.packed_rows else 0)
            assert any(packed for *_, packed in cuda._graphs) == bool(tuning.packed_rows)
    assert all(map(np.array_equal, *results))


def test_a_pruned_matrix_is_left_as_it_is():
    usual = (np.random.default_rng(0).normal(0, 0.02, (16, 256)).astype(np.float32).view(np.uint32) >> 16).astype("u2")
    packing, addresses = surveyed(open_device("emulator"), usual, usual * (np.arange(256) % 2).astype("u2"))
    assert list(packing.headers) == list(addresses)[:1]


def test_short_runs_of_decodes_are_not_packed_for(any_overflows):
    packing, _ = surveyed(open_device("emulator"), bits(16, 64))

    def packed_steps(decodes):
        packing.prepare_step(is_small=False, is_decode=False)
        packing.prepare_step(is_small=True, is_decode=False)
        assert not packing.is_packed
        return sum(packing.prepare_step(is_small=True, is_decode=True) or packing.is_packed for _ in range(decodes))

    assert [packed_steps(x) for x in (100, 5, 5, 100, 100)] == [100, 5, 0, 100 - LONG_RUN_STEPS, 100]
