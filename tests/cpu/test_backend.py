"""The CPU back end around its kernels: compilers, threads and processes."""

import gc
import os
import re
import signal

import numpy as np
import psutil
import pytest
import tiny_gguf
from probe import Probe, random, random_weight

from tenon import TenonError
from tenon.backends.cpu import compiler, target, thread_pool
from tenon.backends.cpu.layouts import LAYOUTS
from tenon.backends.cpu.lowering import lower
from tenon.backends.grid_formats import GRID_FORMATS
from tenon.core.ir import ops
from tenon.formats.quant import blocks
from tenon.load.reading import build_model, read_source


def deep_probe(threads):
    weight = random_weight("q8_0", 256, 256)

    def fn(x):
        for _ in range(40):
            x = ops.linear(x, weight)
        return x

    return Probe(random(64, 256), fn, 256, threads=threads)


@pytest.mark.parametrize("threads", [2, 5, 33])
def test_more_threads_than_cores_or_tasks(threads):
    expected, probe = deep_probe(1).run(), deep_probe(threads)
    for _ in range(5):
        np.testing.assert_array_equal(probe.run(sizes=(1, 2, 9)), expected)


@pytest.mark.parametrize("end", ["close", "drop"])
def test_threads_end_with_the_back_end(end):
    probe, process = deep_probe(6), psutil.Process()
    before = {thread.id for thread in process.threads()}
    probe.run()
    workers = {thread.id for thread in process.threads()} - before
    assert len(workers) == 5
    if end == "close":
        probe.backend.close()
    else:
        del probe
        gc.collect()
    for _ in range(10_000):  # the system lists a thread for a moment after it was joined
        if workers.isdisjoint(thread.id for thread in process.threads()):
            return
    pytest.fail("a worker is still there")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own():
    probe = deep_probe(3)
    expected = probe.run()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            same = np.array_equal(probe.run(), expected)
            probe.backend.close()
            os._exit(0 if same else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(probe.run(), expected)


def test_more_phases_than_a_queue_can_name_are_refused(monkeypatch):
    monkeypatch.setattr(thread_pool, "MAX_PHASES", 50)
    with pytest.raises(TenonError, match="too many layers"):
        deep_probe(2)


@pytest.mark.parametrize(
    "variable, value, message",
    [
        ("TENON_CPU", "sse9", "this processor runs .*portable"),
        ("CC", "no-such-compiler", "no such program"),
        ("CC", "cc 'unclosed", "no such program"),
        ("CC", "false", "could not compile"),
        ("CC", "true", "wrote no library"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(TenonError, match=message):
        deep_probe(1)


def test_only_numbers_become_constants():
    for value in "1; abort()", ("1",), b"1", None:
        with pytest.raises((ValueError, TypeError)):
            compiler.source("read.c", TASKS=value)


def test_layers_share_their_kernels_and_no_name_reaches_them(tmp_path):
    model = build_model(read_source(tiny_gguf.write_random(tmp_path / "model.gguf", "q4_k"), None)).model
    assert not any(re.search("blk|weight|llama", phase.source) for phase in lower(model, target.choose()).phases)
    shapes = (build_model(read_source(f"shape:qwen3-{size}", None)).model for size in ("0.6b", "32b"))
    small, large = (lower(shape, target.choose()).phases for shape in shapes)
    assert len(large) > 2 * len(small) > 500
    assert len({phase.source for phase in large}) == len({phase.source for phase in small}) < 25


@pytest.mark.parametrize("format", [format for format in LAYOUTS if format not in GRID_FORMATS])
def test_packing_adds_at_most_two_percent(format):
    values, size = blocks.SIZES[format]
    size += 4 * format.startswith("q4_k128")  # Q4_K's kernels want a byte for each 32 columns
    assert LAYOUTS[format].row_bytes(256) <= 1.02 * 256 / values * size
