"""Models whose weights are partly in the host's memory: run by the CPU in short steps, and fetched in long ones."""

import functools
import inspect
import re
from dataclasses import replace
from unittest import mock

import near_ties
import numpy as np
import pytest
import test_cuda_engine
import tiny
from emulated import SMALL_CARD, Emulator
from platforms import cases, open_device, open_llm, read_model
from test_cuda_engine import steady  # noqa: F401
from test_cuda_families import BF16, FAMILIES, errors, prompts_for
from test_cuda_matmul import FORMATS, matrix
from test_cuda_models import F16, OPTIONS, assert_follows_reference
from test_cuda_real_weights import decoded_logits, in_bf16, real  # noqa: F401

import tenon
from tenon import models
from tenon.backends.budget import DRIVER_BYTES, LEAN_RESERVED_BYTES, RESERVED_BYTES, Budget
from tenon.backends.cpu import compiler, packing
from tenon.backends.cpu import target as cpu_targets
from tenon.backends.cuda import backend, planning
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.offload import host, moving, placement, streaming, tables
from tenon.backends.cuda.runtime.device import Launch, Type
from tenon.backends.cuda.runtime.driver import Gpu
from tenon.backends.cuda.runtime.kv_cache import KVCachePool
from tenon.backends.cuda.runtime.weights import stack_bytes, upload_matrices
from tenon.backends.cuda.trimming import trim
from tenon.backends.shards import some_rows
from tenon.formats.quant import blocks
from tenon.formats.weight import Weight
from tenon.models.common.shapes import RandomTensors

FEW = {"num_hidden_layers": 4, "vocab_size": 512}


@pytest.fixture
def offload(monkeypatch):
    """Moves half of the experts or all that can move, whatever the room. Steps of over 16 rows count as long."""

    def arrange(what, cached=1):
        def fit(plans, targets, *_):
            stacks = planning.stacks_of(targets)
            experts = [stack_bytes(stack) for stack in stacks if len(stack[0].shape) == 3]
            room = sum(map(stack_bytes, stacks)) - sum(experts) // 2 + max(experts) if what == "half" else 0
            made.append(replace(placement.choose_placement(plans, stacks, room), cached=cached))
            return made[-1]

        def start(*arguments, **options):
            given = inspect.signature(original).bind(*arguments, **options).arguments
            original(**given | {"budget": given.get("budget") or Budget()})

        made, original = [], backend.CudaBackend.__init__
        monkeypatch.setattr(backend, "fit", fit)
        monkeypatch.setattr(backend.CudaBackend, "__init__", start)
        monkeypatch.setattr(host, "MAX_ROWS", 16)
        return made

    return arrange


def refuse_to_pin(monkeypatch, staging_bytes):
    """A real driver refuses memory of which a page is pinned already."""
    pin = Gpu.pin

    def pin_twice(device, data):
        assert pin(device, data[:4096])
        address = pin(device, data)
        device._release(data.ctypes.data)
        return address

    monkeypatch.setattr(Gpu, "pin", pin_twice)
    monkeypatch.setattr(Emulator, "pin", lambda device, data: 0)
    monkeypatch.setattr(streaming, "STAGING_BYTES", staging_bytes)


@pytest.mark.parametrize(("platform", "format"), cases(*FORMATS, "f32", "tq1_0", quick=["mxfp4"]))
def test_the_cpus_panels_become_the_bytes_that_the_file_would(platform, format):
    columns = 768 if blocks.SIZES[format][0] == 256 else 384 if blocks.SIZES[format][0] == 128 else 320
    flat = matrix(format, 3 * 72, columns)
    weight, device = Weight("experts", (3, 72, columns), format, flat.read), open_device(platform)
    try:
        expected, got = np.empty((2, 3, stack_bytes((weight,)) // 3), np.uint8)
        device.download(expected, upload_matrices(device, {(weight,): Type.F16}, 1)[weight,])
        expected = np.stack([expected[2], 0 * expected[1], expected[0]])
        device.upload(moves := device.allocate(24), np.array([[0, 2], [-1, 1], [2, 0]], np.int32))
        for target in {(x.lanes, x.signed_bytes, x.int_tile[0]): x for x in cpu_targets.supported()}.values():
            panels = packing.Matrix((weight,), target)
            region, _ = packing.load_weights([panels], compiler.load([panels.packer], target), 1)
            arguments = device.allocate(got.nbytes), device.pin(region.bytes), moves, 0
            kernel, blocks_each = moving.repack_kernel(panels, Type.F16)
            device.run(Launch(kernel, (blocks_each, 3), arguments))
            device.download(got, arguments[0])
            assert np.array_equal(got, expected), target.name
    finally:
        device.close()


LARGER = "deepseek-v4 half", "deepseek-v4 all", "inkling half", "inkling all", "gemma-4-moe half", "gemma-4-small all"


@pytest.mark.parametrize(("platform", "case"), cases("gpt-oss half", *LARGER, quick=(), gpu_only=LARGER))
def test_each_family_keeps_the_bound_that_it_has_on_the_gpu_alone(platform, case, offload, tmp_path):
    name, what = case.split()
    FAMILIES[name]().make().save_pretrained(tmp_path)
    made, bound = offload(what), BF16 if "gemma" in name else F16
    assert errors(platform, tmp_path, prompts_for(platform), bound)[0].max() < bound
    assert any(made[0].kept.values()) == (what == "half") and ("dense" in made[0].summary) == (what == "all")


@pytest.mark.parametrize(("platform", "name"), cases("gpt-oss", "deepseek-v4", quick=[]))
def test_4_bit_experts_keep_the_bound_that_they_have_on_the_cpu(platform, name, offload, tmp_path, monkeypatch):
    suite, made = FAMILIES[name](), offload("half")
    suite.publish(suite.make(), tmp_path)
    monkeypatch.setattr(planning, "half_type", lambda matrices: Type.F16)  # as at the true size
    monkeypatch.setattr("tenon.backends.cuda.runtime.driver.Gpu", lambda index: open_device(platform))
    near_ties.check_against_reference(tmp_path, tiny.ids(16), "cuda")
    assert {weight.format for weight in made[0].kept} == {"mxfp4"}


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "quant"), [("bf16", None), ("f32", "q8_0"), ("f32", "q4_k")])
def test_real_weights_keep_the_bound_of_whichever_processor_multiplies_them(real, source, quant, offload):  # noqa: F811
    folder, model, ids = real
    ids, arguments = ids[:256], {"quant": quant, "cache_bytes": 1 << 28, "threads": 2}
    with tenon.LLM(folder / source, "reference", **arguments) as llm:
        truth = llm.logits(ids)
        bound = 1.5 * tiny.mean_kl(truth, tiny.logits(in_bf16(model, llm._runtime.loaded.model.weights), ids))
    with tenon.LLM(folder / source, "cpu", **arguments) as llm:
        on_cpu = tiny.mean_kl(truth, llm.logits(ids))
    made = offload("all")
    with open_llm("gpu", folder / source, **arguments) as llm:
        long, short = (tiny.mean_kl(truth, x) for x in (llm.logits(ids), decoded_logits(llm, ids, 1)))
    print(f"\nKL of {quant or source}: long {long:.2g}, short {short:.2g}, CPU {on_cpu:.2g}, bound {bound:.2g}")
    assert made[0].summary.startswith("84 of") and long <= bound and short <= max(bound, 1.1 * on_cpu)


@pytest.mark.gpu
def test_a_step_of_twice_the_usual_length_agrees_with_the_whole_model(monkeypatch):
    monkeypatch.setitem(models.SHAPES, "few", models.SHAPES["gpt-oss-20b"] | FEW)
    prompt, replies = tiny.ids(4000), []
    for cap in 6e9, 2.3e9:
        with open_llm("gpu", "shape:few", gpu_memory=cap, threads=2, context=4096, cache_bytes=None) as llm:
            replies.append(dict(llm.generate(prompt, 1, logprobs=20).logprobs[0].top))
            assert llm._runtime.engine.backend.step_tokens == (2048 if cap == 6e9 else 4096)
    assert max(abs(replies[1][token] - logprob) for token, logprob in list(replies[0].items())[:10]) < F16


@pytest.mark.parametrize(("platform", "memory"), cases("pinned", "pageable", quick=()))
def test_a_dense_model_samples_in_ragged_batches(platform, memory, offload, tiny_folder, monkeypatch):
    made, folder, prompts = offload("all"), tiny_folder("llama-odd"), [tiny.ids(n, seed=n) for n in (1, 40, 3)]
    if memory == "pageable":
        refuse_to_pin(monkeypatch, 1)
    with open_llm(platform, folder) as llm:
        replies = llm.generate(prompts, 3, seed=1, **OPTIONS)
    assert_follows_reference(folder, prompts, replies)
    assert made[0].summary == "21 of the layers' 21 dense matrices"


@pytest.mark.parametrize(("platform", "memory"), cases("pinned", "pageable", quick=()))
def test_the_embeddings_leave_first_if_they_can_be_pinned(platform, memory, offload, tiny_folder, monkeypatch, caplog):
    offload("all")
    monkeypatch.setattr(tables, "LEAST_BYTES", 0)
    monkeypatch.setattr(Budget, "kv_cache_bytes", lambda *_: 1 << 40)
    if memory == "pageable":
        refuse_to_pin(monkeypatch, 1)
    folder, prompts = tiny_folder("llama-odd"), [tiny.ids(40)]
    with open_llm(platform, folder) as llm:
        replies = llm.generate(prompts, 3, seed=1, **OPTIONS)
    assert_follows_reference(folder, prompts, replies)
    assert ("keeps the embeddings" in caplog.text) == (memory == "pinned")


@pytest.mark.parametrize(("platform", "name"), cases("deepseek-v4", "inkling", quick=[]))
def test_a_checkpoints_own_drafter_is_placed_like_its_model(platform, name, offload, tmp_path, steady, monkeypatch):  # noqa: F811
    made = offload("half")
    test_cuda_engine.test_each_drafter(platform, name, tmp_path, steady, monkeypatch)
    # Inkling's drafter has no experts, and dense weights leave only after all of those.
    assert made[0].kept and any("mtp" in weight.name for weight in made[0].kept) == (name == "deepseek-v4")


@pytest.fixture
def open_shape(monkeypatch):
    """At its true width, with few layers, on a card that computes nothing."""

    class Counter(Emulator):
        held_bytes = property(lambda self: sum(self.loaded_sizes))
        run = upload = download = free = lambda *_: None

        def allocate(self, size):
            self.loaded_sizes.append(size)
            return 256

    def open_backend(device, model, threads, kv_dtype, deterministic, budget, fp8_activations):
        card = Counter(open_llm.card, memory=80 << 30)
        card.loaded_sizes = []
        return backend.CudaBackend(model, card, threads, False, Tuning(deterministic=deterministic), budget=budget)

    monkeypatch.setattr("tenon.load.engine.open_backend", open_backend)
    monkeypatch.setitem(models.SHAPES, "few", models.SHAPES["gpt-oss-20b"] | FEW)
    open_llm = functools.partial(tenon.LLM, model="shape:few", context=4096)
    open_llm.card = SMALL_CARD
    return open_llm


@pytest.mark.parametrize(
    ("room", "settings", "step", "tokens", "told"),
    [
        (12_000, {}, 2048, 8192, ""),
        (10_500, {}, 2048, 8192, "leaves free."),
        (9000, {}, 512, 8192, "steps to 512 tokens."),
        (3000, {}, 512, 2048, "default context."),
        (2000, {}, 2048, 8192, ""),
        (3000, {"context": 4096}, 2048, 4096, ""),
        (3000, {"cache_bytes": 4096}, 2048, 4096, ""),
    ],
)
def test_the_least_is_trimmed_and_never_a_setting(room, settings, step, tokens, told, caplog):
    """A token takes a byte, in a step or in the cache, and the reserve takes 1,000."""
    layout = mock.Mock(sequence_pages=lambda tokens: tokens)

    def fits(budget, rows):
        return budget.kv_cache_bytes(layout, 1, 1 << 20) + rows + (0 if budget.is_lean else 1000) <= room

    budget, rows = trim(Budget(**settings), 2048, 64, fits)
    assert (rows, budget.kv_cache_bytes(layout, 1, 1 << 20), budget.is_lean) == (step, tokens, room < 12_000)
    assert told in caplog.text and bool(caplog.text) == bool(told)


@pytest.mark.slow
def test_a_model_of_5_gb_stays_whole_on_a_card_of_7(open_shape, caplog):
    with open_shape(model="shape:qwen3-8b", quant="q4_k", context=None, gpu_memory=(cap := 7e9)) as llm:
        own = llm._runtime.engine.backend
        assert (own.step_tokens, own.step_outputs) == (512, 64) and 4096 <= llm.context < 8192
        assert own.device.held_bytes + DRIVER_BYTES + LEAN_RESERVED_BYTES <= cap and "host memory" not in own.describe()
    assert "at most 64 sequences" in caplog.text and "has trimmed" in caplog.text


@pytest.mark.slow
def test_no_weight_leaves_a_gpu_whose_memory_is_the_hosts(open_shape):
    open_shape.card = replace(SMALL_CARD, unified_memory=True)
    with pytest.raises(tenon.TenonError, match="no other than the host's"):
        open_shape(gpu_memory=2.3e9)


def test_gpu_memory_caps_what_is_taken_and_the_placement_is_told(open_shape, caplog):
    with open_shape(gpu_memory=6e9) as llm:
        assert "host memory" not in llm._runtime.engine.backend.describe() and "host's memory" not in caplog.text
    with open_shape(gpu_memory=(cap := 2.3e9)) as llm:
        held, described = llm._runtime.engine.backend.device.held_bytes, llm._runtime.engine.backend.describe()
        assert llm._runtime.engine.backend.step_tokens == 4096
        assert llm._runtime.engine.backend._streaming.host.most_rows == 16 * 32 // 4
        assert (
            held + DRIVER_BYTES + LEAN_RESERVED_BYTES == pytest.approx(cap, abs=1e6) and llm.context == 4096
        )  # steps use the reserve
    assert re.search(r"host's memory keeps \d+ of 128 experts\.", caplog.text) and "of 128" in described["host memory"]
    with pytest.raises(tenon.TenonError, match=r"needs [\d.]+ [MG]B more GPU memory.*Raise gpu_memory"):
        open_shape(gpu_memory=RESERVED_BYTES)
    with pytest.raises(tenon.TenonError, match="Leave deterministic out"):
        open_shape(gpu_memory=cap, deterministic=True)


@pytest.mark.parametrize(
    ("size", "cause"), [(0, "gpu_memory must be"), ("24GB", "gpu_memory must be"), (1e9, "not run on a GPU")]
)
def test_a_cap_that_makes_no_sense_is_refused(size, cause):
    with pytest.raises(tenon.TenonError, match=cause):
        tenon.LLM("shape:smollm2-135m", "cpu", gpu_memory=size)


@pytest.mark.parametrize(
    "name", ["deepseek-v4-flash-6-layers", "inkling-small-6-layers", "gemma-4-26b-a4b", "qwen3.5-35b-a3b", "qwen3-32b"]
)
def test_every_layers_matrices_can_leave_and_experts_go_first(name):
    model = read_model(f"shape:{name}")
    plans = planning.plans_of(model)
    targets = planning.targets_of(plans, KVCachePool(model, None, False).layout, SMALL_CARD, Tuning())
    stacks = planning.stacks_of(targets)
    staying = {weight for stack in stacks for weight in stack} - placement.choose_placement(
        plans, stacks, 0
    ).kept.keys()
    assert all(weight.rows >= model.vocab or "wo_a" in weight.name for weight in staying)
    whole = sum(map(stack_bytes, stacks))
    some = placement.choose_placement(plans, stacks, room := int(0.7 * whole))
    assert room - 0.02 * whole < some.gpu_bytes <= room
    assert all(re.search(r"\.experts\." if name != "qwen3-32b" else "mlp", weight.name) for weight in some.kept)
    assert max(some.kept.values()) - min(some.kept.values()) <= 1


def test_random_weights_that_are_copied_are_those_that_would_be_packed():
    weight = RandomTensors("q4_0", {}).matrix("experts", 20, 256, 4096)
    part = some_rows(weight, np.arange(3, 20))
    plain, target = Weight("plain", part.shape, part.format, part.read), cpu_targets.choose()
    assert packing._period(part) and np.array_equal(part.read(0, 9), weight.read(3 * 256, 3 * 256 + 9))
    assert np.array_equal(
        part.read(0, 1)[0], np.roll(part.repetition.pattern, -part.repetition.offset)[: part.row_bytes]
    )
    libraries = compiler.load([packing.Matrix((part,), target).packer], target)
    copied, packed = (packing.load_weights([packing.Matrix((x,), target)], libraries, 2)[0] for x in (part, plain))
    assert np.array_equal(copied.bytes, packed.bytes)
