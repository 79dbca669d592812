"""The tuner's CUDA adapter. The emulator shows that it chooses and checks rightly, but nothing about its timing."""

import dataclasses
import json

import numpy as np
import pytest
import test_cuda_experts as experts
import test_cuda_flash_attention as flash
from command import run, write_model
from platforms import cases, error, open_device, open_llm, read_model
from sequences import lengths_of, sequences

from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.choices import parameter_of, tuned
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.kernel import SOURCES
from tenon.backends.cuda.spaces import FILES, SPACES, UNTUNED
from tenon.backends.tuned import sources, wisdom
from tenon.backends.tuned.keys import EVERY_STEP, Choice
from tenon.config import EngineConfig
from tenon.core.chunk import Chunk
from tenon.tools.tune import benchmarker, cuda, profile_text
from tenon.tools.tune.benchmarker import Benchmarker
from tenon.tools.tune.cuda import CudaAdapter
from tenon.tools.tune.steps import Workload


class SmallSteps(CudaBackend):
    step_tokens, step_outputs = 128, 16


def open_model(config):
    """As the tuner does, but `config.device` is a platform."""
    model, platform = read_model(config.model), config.device
    backend = SmallSteps(model, open_device(platform), 2, False)
    return str(config.model), model, CudaAdapter(backend, model, lambda: open_device(platform))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TENON_CACHE", str(tmp_path / "cache"))
    return write_model(tmp_path / "model")


def test_every_field_is_in_a_space_or_has_a_reason_not_to_be():
    searched = {name for space in SPACES.values() for name in space}
    declared = [*searched, *(name for names in UNTUNED.values() for name in names)]
    assert sorted(declared) == sorted(field.name for field in dataclasses.fields(Tuning)), "see cuda/spaces.py"


def test_the_spaces_name_real_fields_and_files_and_hold_the_defaults():
    for space in SPACES.values():
        assert all(parameter_of(Tuning(), name) in parameter.values for name, parameter in space.items())
    assert all((SOURCES / name).exists() for names in FILES.values() for name in names)


@pytest.mark.parametrize(("platform", "index"), cases(1, 2, 3, quick=[]))
def test_the_other_shapes_of_experts_groups_are_right(platform, index):
    tuning = tuned(experts.MMA, {"small_groups": index, "large_groups": index})
    experts.check(platform, experts.mixture("q4_0", 512, 512), [13, 150], tuning=tuning)


@pytest.mark.parametrize(("platform", "case"), cases((1, 32), (1, 64), (2, 32), quick=[]), ids=str)
def test_the_other_blocks_of_flash_attention_are_right(platform, case):
    tuning = Tuning(wgmma_attention=False, flash_mma_row_tiles=case[0], flash_mma_keys=case[1])
    steps = [(170, 9), (100, 33)]
    with sequences(platform, flash.model_with(flash.LAYERS["128"]), lengths_of(steps), tuning=tuning) as both:
        assert error(*both.follow(steps)) < flash.BOUND


@pytest.mark.parametrize(
    "platform", [pytest.param("emulator", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_choices_are_profiled_checked_timed_and_recalled(platform, model, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarker, "PROFILE_STEPS", 1)
    monkeypatch.setattr(benchmarker, "open_model", open_model)
    monkeypatch.setattr(cuda, "SPAN_SECONDS", 0)
    monkeypatch.setattr(CudaBackend, "read_ceiling", lambda *_: 1e9)
    one = Benchmarker(EngineConfig(str(model), platform), 0, lambda backend: [Workload(1, 1, 40)])
    survey, [[profile]] = one.survey(), one.profiles([{}])
    lines = {line.kernel_key.title: line for line in profile.lines}
    assert sum(line.work.bytes for x, line in lines.items() if "matmul" in x) == 4 * (1504 * 64 + 7 * 64 * 64)
    assert {"attention 2/2x32", "sample"} <= lines.keys() and "16-bit" in profile_text.report(
        [[profile]], one.ceilings()
    )

    one.learn_reference(tmp_path / "reference.npy")
    assert one.learn_defaults("decode", False).matches_reference
    head, attention = lines["matmul f32 1504x64"].kernel_key, lines["attention 2/2x32"].kernel_key
    text = sources.shipped(SOURCES, "matmul.cu")
    right = {
        (attention, "decode"): Choice({"small_batch_decode_warps": 2}),
        (head, "decode"): Choice({"dense_ring_bytes": 32 << 10}, {"matmul.cu": f"// mine\n{text}"}),
    }
    wrong = {(head, "decode"): Choice({}, {"matmul.cu": f'#include "common.cuh"\n#define formula -formula\n{text}'})}
    changes = [*right.items(), ((head, "decode"), Choice({"wgmma_dense_tokens": 0})), next(iter(right.items()))]
    changes += [((survey.weights, EVERY_STEP), Choice(x)) for x in ({"split_pages": 4}, {"packed_rows": 0})]
    assert one.prepare({}, changes) == [True, True, False, False, True, False]
    one.compile([(right, "decode")])
    assert one.check(right, "decode", False).matches_reference
    assert not one.check(wrong, "decode", False).matches_reference
    assert one.check({(survey.weights, EVERY_STEP): Choice({"split_pages": 4})}, "decode", False).matches_reference
    pairs = one.kernel_pairs(({}, right), head, "decode") + one.step_pairs(({}, right), "decode")
    assert np.min(pairs) > 0
    one.close()

    wisdom.adopt("cuda", survey.hardware, right | {(survey.weights, EVERY_STEP): Choice({"pdl": 0})})
    with open_llm(platform, model) as llm:
        backend = llm._runtime.engine.backend
        assert backend.describe()["tuned choices"] == "3 from wisdom, 1 of them with edited source"
        assert not backend._targets[0].tuning.pdl
        for tokens, is_tuned in (1, True), (2, False):
            chunks = [Chunk([0], 0, [0], 1, ())] * tokens
            kernels = [launch.work for launch in backend.lowering(chunks, backend.choices).launches(0)]
            assert sum("// mine" in kernel.source for kernel in kernels) == is_tuned
            assert [kernel.threads == 64 for kernel in kernels if kernel.name == "attention_decode"] == [is_tuned]


@pytest.mark.gpu
def test_the_commands_on_a_card(model, tmp_path, capsys):
    open_device("gpu").close()
    arguments = "tune", model, "--device", "cuda"
    result = json.loads(run(capsys, *arguments, "--budget", 5, "--json").out)
    assert result["tried"] and not result["failures"]
    assert run(capsys, *arguments, "--export", tmp_path / "kernels").status == 0
    path = tmp_path / "kernels/kernels/matmul.cu"
    text = path.read_text()
    for edit, verdicts in ("// the same", ["no gain", "slower"]), ("nonsense", ["does not build"]):
        path.write_text(f"{edit}\n{text}")
        assert json.loads(run(capsys, "tune", "--try", tmp_path / "kernels", "--budget", 2).out)["verdict"] in verdicts
