"""A model split between ranks on GPUs. There is one card at most, so they share it, or NCCL has a world of one."""

import contextlib
import datetime
import threading
import time
from unittest import mock

import numpy as np
import pytest
import tiny
from emulated import Emulator
from every_family import LEAN_MODELS
from platforms import both_backends, cases, error, open_device, random_f16, rows_of
from test_cuda_families import FAMILIES, errors
from test_cuda_lean_families import check as check_lean_family
from test_cuda_models import F16, OPTIONS, assert_follows_reference

import tenon
from tenon.backends.cuda.backend import CudaBackend
from tenon.config import EngineConfig
from tenon.core.chunk import Chunk
from tenon.core.ir import ops
from tenon.parallel import group, ranks
from tenon.parallel.sharding import shard


@pytest.fixture
def two_threads(monkeypatch):
    """Every CUDA back end becomes two shards. They take turns, as the emulator runs one kernel at a time."""
    start, allocate, launch = CudaBackend.__init__, CudaBackend.allocate, CudaBackend.launch
    barrier, parts, turn = threading.Barrier(2, timeout=300), [None, None], threading.Lock()

    def add_up(rank, rows):
        parts[rank] = rows.copy()
        turn.release()
        barrier.wait()
        rows[:] = parts[0] + parts[1]
        barrier.wait()
        turn.acquire()

    def start_both(self, model, device, *more, **named):
        shards = [shard(model, rank, 2, lambda rows, rank=rank: add_up(rank, rows)) for rank in range(2)]
        start(self, shards[0], device, *more, **named)
        self.other = object.__new__(CudaBackend)
        start(self.other, shards[1], Emulator() if isinstance(device, Emulator) else open_device("gpu"), *more, **named)

    def step(backend, *arguments):
        with turn:
            return launch(backend, *arguments)

    def launch_both(self, *arguments):
        following = threading.Thread(target=step, args=(self.other, *arguments), daemon=True)
        following.start()
        results = step(self, *arguments)
        following.join()
        return results

    monkeypatch.setattr(CudaBackend, "__init__", start_both)
    monkeypatch.setattr(CudaBackend, "allocate", lambda self, *sizes: [allocate(x, *sizes) for x in (self, self.other)])
    monkeypatch.setattr(CudaBackend, "launch", launch_both)


@pytest.mark.parametrize(
    ("platform", "name"), cases("gpt-oss", "deepseek-v4", "inkling", quick=(), gpu_only=["deepseek-v4", "inkling"])
)
def test_two_shards_keep_the_bound_of_the_whole_model(platform, name, two_threads, tmp_path):
    FAMILIES[name]().make().save_pretrained(tmp_path)
    prompts = [tiny.ids(length, seed=length) for length in ([9, 1] if platform == "emulator" else [150, 1, 7])]
    assert errors(platform, tmp_path, prompts)[0].max() < F16


@pytest.mark.parametrize(("platform", "name"), cases(*LEAN_MODELS, quick=[]))
def test_two_shards_of_each_lean_family(platform, name, two_threads, tmp_path):
    check_lean_family(platform, name, tmp_path)


@pytest.mark.gpu
def test_two_processes_share_a_card_over_gloo(tiny_folder, monkeypatch):
    open_device("gpu").close()
    monkeypatch.setattr("tenon.backends.cuda.runtime.libraries.gpu_count", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    folder, prompts = tiny_folder("mistral"), [tiny.ids(length, seed=length) for length in (1, 150, 3)]
    with tenon.LLM(folder, "cuda", tp=2, cache_bytes=1 << 26, draft="ngram") as llm:
        assert llm._runtime.engine.backend.describe()["ranks"].startswith("2, over Gloo")
        replies = llm.generate(prompts, 20, seed=1, **OPTIONS)
    assert_follows_reference(folder, prompts, replies)


@pytest.mark.gpu
def test_nccl_runs_inside_the_graph(tmp_path):
    """A sum over one rank changes nothing, so NCCL is asked to double each term first."""
    open_device("gpu").close()
    from tenon.parallel import nccl

    table, matrix, queued = random_f16(50, 40, 0), random_f16(40, 40, 1), []

    class Doubling(nccl.Nccl):
        def __call__(self, rows):  # for the reference alone
            rows *= 2

        def queue(self, *arguments):
            queued.append(arguments)
            super().queue(*arguments)

    def forward(tokens):
        x = ops.all_reduce(ops.linear(ops.embed(tokens, table), matrix), line)
        return ops.select_outputs(ops.all_reduce(ops.linear(x, matrix), line))

    with contextlib.closing(Doubling(group.in_folder(str(tmp_path), 0, 1), 0)) as line:
        line.options.reduceOp = nccl.api._make_nccl_premul_sum(2.0)
        with both_backends("gpu", forward, [table, matrix], 40) as (cuda, reference):
            for seed in range(5):
                chunks = [Chunk(np.random.default_rng(seed).integers(50, size=11).tolist(), 0, [0], 11, ())]
                with line.watched():
                    got = rows_of(cuda, chunks)
                assert error(got, rows_of(reference, chunks)) < 2e-3
            [step] = cuda._graphs.values()
            assert len(queued) == 2 and len(step._parts) == 1


@pytest.mark.gpu
def test_a_single_rank_serves_over_nccl_and_gives_up_on_a_late_step(tiny_folder, monkeypatch):
    open_device("gpu").close()
    from tenon.parallel import nccl

    def open_backend(device, model, threads, kv_dtype, deterministic, budget, fp8_activations):
        return ranks.open_split(model, EngineConfig(folder, device, threads=2), budget, lambda: None)

    folder, prompts = tiny_folder("mistral"), [tiny.ids(length, seed=length) for length in (1, 150, 3)]
    with (
        mock.patch("tenon.load.engine.open_backend", open_backend),
        tenon.LLM(folder, "cuda", cache_bytes=1 << 26) as llm,
    ):
        leader = llm._runtime.engine.backend
        assert leader.describe()["ranks"].startswith("1, over NCCL")
        replies, launch = llm.generate(prompts, 20, seed=1, **OPTIONS), leader._own.launch

        def late(*arguments):
            results = launch(*arguments)
            time.sleep(4 * nccl.POLL_SECONDS)
            return results

        monkeypatch.setattr(nccl, "STEP_TIMEOUT", datetime.timedelta(seconds=nccl.POLL_SECONDS))
        monkeypatch.setattr(leader._own, "launch", late)
        with pytest.raises(tenon.TenonError, match="A rank has ended or does not answer"):
            llm.generate([5], 2)
    assert_follows_reference(folder, prompts, replies)
