"""Offloaded experts that change places: which the GPU keeps, and that the results do not depend on it."""

import contextlib
import time

import numpy as np
import pytest
from platforms import both_backends, cases, error, rows_of
from test_cuda_experts import choices, mixture
from test_cuda_matmul import F16, logits
from test_cuda_offload import offload, refuse_to_pin  # noqa: F401

from tenon.backends.cuda.offload import expert_cache
from tenon.core.chunk import Chunk

EXPERTS, TOP_K = 12, 3
CHOSEN = choices(EXPERTS, TOP_K).values().astype(int)


@contextlib.contextmanager
def offloaded(platform):
    """Gives the back end, and a function that runs some tokens on it and checks their rows."""
    with both_backends(platform, *mixture("f16", 96, 224, EXPERTS, TOP_K)) as (cuda, reference):
        expected = rows_of(reference, [Chunk(list(range(64)), 0, [0] * 8, 64, ())])

        def step(*tokens):
            assert error(logits(cuda, tokens), expected[list(tokens)]) < F16

        yield cuda, step


def cache_of(backend):
    [cache] = set(backend._streaming.host.caches.values())
    return cache


def on_gpu(backend):
    """The experts in the order of their slots, each of which must have one."""
    cache, entries = cache_of(backend), np.empty((EXPERTS, 4), np.int32)
    backend.device.download(entries, cache.entries)
    assert sorted(entries[entries[:, 0] >= 0, 0]) == list(range(cache.kept))
    return np.argsort(entries[:, 0])[-cache.kept :].tolist()


@pytest.mark.parametrize(("platform", "cached"), cases(1, 0.5, quick=()))
def test_the_least_recently_used_expert_makes_way(platform, cached, offload):  # noqa: F811
    offload("half", cached)
    with offloaded(platform) as (cuda, step):
        fixed, last_used, arrivals = cache_of(cuda).fixed, np.full(EXPERTS, -1), 0
        assert (fixed > 0) == (cached < 1)
        for token in range(20):
            before = on_gpu(cuda)
            step(token)
            last_used[CHOSEN[token]], after = token, on_gpu(cuda)
            left, came = list(set(before) - set(after)), set(after) - set(before)
            assert came <= set(CHOSEN[token]) and after[:fixed] == list(range(fixed))
            assert last_used[left].max(initial=-1) <= min(last_used[after[fixed:]]) and token not in last_used[left]
            arrivals += len(came)
        assert arrivals > 3
        step(*range(5))
        step(*range(40))  # a long step reads the slots as they are now


@pytest.mark.parametrize(("platform", "_"), cases("", quick=()))
def test_experts_that_are_chosen_again_and_again_all_arrive_however_slow_the_bus(platform, _, offload, monkeypatch):  # noqa: F811
    offload("half")
    monkeypatch.setattr(expert_cache, "CORE_RATE", 1e12)
    with offloaded(platform) as (cuda, step):
        first = on_gpu(cuda)
        token = next(token for token in range(64) if len(set(CHOSEN[token]) - set(first)) == 2)
        for _ in range(expert_cache.RECENT_USES):
            step(token)
        assert on_gpu(cuda) == first
        step(token)
        step(token)
        assert set(CHOSEN[token]) <= set(on_gpu(cuda))


@pytest.mark.parametrize(("platform", "_"), cases("", quick=()))
def test_a_step_is_one_graph_which_a_napping_host_answers_and_a_closed_one_lets_end(platform, _, offload):  # noqa: F811
    offload("half")
    with offloaded(platform) as (cuda, step):
        step(0)
        [graph] = cuda._graphs.values()
        assert len(graph._parts) == 1
        time.sleep(0.15)
        step(1)
        cuda._streaming.host.mailbox.close()
        logits(cuda, [2])


@pytest.mark.parametrize(
    ("platform", "case"), cases("half 200000", "half 20000", "all 20000", quick=(), gpu_only=["all 20000"])
)
def test_memory_that_cannot_be_pinned_passes_through_the_gpu_in_pieces(platform, case, offload, monkeypatch, caplog):  # noqa: F811
    """A piece is a few experts, or a part of one."""
    what, size = case.split()
    made = offload(what)
    refuse_to_pin(monkeypatch, int(size))
    with offloaded(platform) as (_, step):
        for tokens in [0], [1], range(5), range(40), [2]:
            step(*tokens)
    assert "would not pin" in caplog.text and any(made[0].kept.values()) == (what == "half")
