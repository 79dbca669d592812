"""How large a GPU's steps may be, and that a warmed-up back end has a graph for each. This needs no GPU."""

import random
from unittest import mock

import pytest
from test_cuda_compile import CARDS, Listener, backend_of_shape, two_layers

from tenon import models
from tenon.backends.budget import Budget
from tenon.backends.cuda.backend import MAX_GRAPHS, CudaBackend
from tenon.backends.cuda.runtime.batch import Bucket
from tenon.backends.cuda.runtime.device import CudaGraph, Fence, Launch
from tenon.backends.cuda.runtime.kernel import Kernel
from tenon.core.chunk import Chunk
from tenon.core.ir.graph import MAX_DRAFT_ROWS
from tenon.models.common.source import Config


class Recorder(Listener):
    """Refuses to capture a kernel that loading did not compile."""

    def capture(self, launches, pdl):
        assert {launch.work for launch in launches if isinstance(launch.work, Kernel)} <= self.loaded
        return CudaGraph(lambda: None, lambda: None)


def backend_of(model, **budget):
    device = Recorder(CARDS["sm_90"], memory=80 << 30)
    return CudaBackend(model, device, 1, False, budget=Budget(**budget), fp8_activations=True)


@pytest.mark.parametrize(
    ("budget", "tokens", "outputs"),
    [
        ({}, 8192, 2048),
        ({"context": 2048}, 8192, 2048),
        ({"gpu_memory": 20 << 30}, 8192, 512),
        ({"gpu_memory": 3 << 30}, 0, 256),
        ({"large_steps": False}, 0, 256),
    ],
    ids=["roomy", "short context", "less memory", "little memory", "a draft model"],
)
def test_steps_are_larger_where_there_is_memory_to_spare(budget, tokens, outputs):
    backend = backend_of(two_layers("q4_k"), **budget)
    assert (backend.step_tokens, backend.prefill_step_tokens, backend.step_outputs) == (2048, tokens, outputs)


@pytest.mark.parametrize("outputs", [0, 1])
def test_the_host_goes_on_before_the_tail_of_a_step_that_ends_no_prompt(outputs, monkeypatch):
    queue, waited = [], []

    def fence(self, sleeps=False):
        own = object()
        return Fence(lambda: queue.append(own), lambda: own in queue and waited.append(queue.index(own)))

    monkeypatch.setattr(Recorder, "fence", fence)
    monkeypatch.setattr(Recorder, "capture", lambda self, launches, pdl: CudaGraph(lambda: queue.extend(launches), int))
    backend = backend_of(two_layers("q4_k"), large_steps=False)
    backend.allocate(8, 256)
    backend.launch([Chunk([1] * 256, 0, list(range(8)), outputs, ())])
    backend.wait_until_nearly_done()
    left = sum(isinstance(x, Launch) for x in queue[waited[-1] :])
    assert left == 0 if outputs else 0 < left < len(queue) / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quant", "with_mtp"),
    [("gpt-oss-20b", "q8_0", False), ("qwen3.5-0.8b", None, True), ("llama-3.1-8b", "fp8", False)],
)
def test_after_warming_up_no_batch_needs_a_new_graph(name, quant, with_mtp):
    config, tensors = models.random_sources(name, quant)
    backend = backend_of(models.build(Config(config.settings | {"num_hidden_layers": 1}), tensors, with_mtp))
    arena_bytes = backend._arena_bytes
    backend.warm_up()
    assert backend._arena_bytes <= 1.1 * arena_bytes
    rng = random.Random(0)
    for index, one in enumerate(backend._passes):
        assert len(backend.buckets(index)) < MAX_GRAPHS
        most_rows = MAX_DRAFT_ROWS if one.is_draft else backend.prefill_step_tokens
        for _ in range(150):
            count = min(int(2 ** rng.uniform(0, 11.1)), backend.step_outputs, most_rows)
            lengths = [rng.choice([1, 1, min(3, most_rows // count)])] * count
            if rng.random() < 0.6:
                lengths[0] += int((most_rows - sum(lengths)) * rng.random() ** 3)
            outputs = rng.choice([0, 1, 1])
            chunks = [Chunk([0] * length, 0, [], outputs) for length in lengths]
            bucket = backend._buckets(index).of(chunks)
            assert bucket.rows >= sum(lengths) and count - 1 <= bucket.outputs <= backend.step_outputs
            with mock.patch.object(backend.device, "capture", None):
                backend._graph(index, bucket, backend.choices)


def test_a_step_with_no_outputs_only_stores_in_its_last_layer():
    backend = backend_of_shape("sm_90", "qwen3-0.6b", 2)
    for outputs in 0, 1:
        launches = backend._lowering(0, Bucket(2048, outputs, mixed=True), backend.choices).launches(0)
        names = [getattr(launch.work, "name", "") for launch in launches]
        assert (names.count("store_kv"), names.count("flash_attention_wgmma")) == (2, 1 + outputs)


def test_fp8_matmuls_fill_the_card_at_each_size_of_step_with_kernels_that_loading_compiled():
    config, tensors = models.random_sources("llama-3.1-8b", "fp8")
    model = models.build(Config(config.settings | {"num_hidden_layers": 1}), tensors)
    card = CARDS["sm_90"]
    backend = CudaBackend(model, Recorder(card, memory=80 << 30), 1, True, budget=Budget(), fp8_activations=True)
    for rows in range(640, 2048, 128):
        launches = backend._lowering(0, Bucket(rows, rows, mixed=False), backend.choices).launches(0)
        matmuls = [x for x in launches if isinstance(x.work, Kernel) and x.work.name == "matmul_fp8_wgmma"]
        assert len(matmuls) == 4 and {x.work for x in matmuls} <= backend.device.loaded
        assert min(x.grid[0] for x in matmuls) > 0.8 * card.processors
