"""Kernels and blocks that wait for each other give the same bits, however they are held up.

No block waits for another of its kernel: the last to arrive finishes for all. So none can hang, however few of them a
card runs at once. The emulator, which runs one block after another, holds every kernel to that.
"""

import functools
import math
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
from platforms import HOPPER, both_backends, cases, open_llm
from sequences import sequences
from test_cuda_attention import indexed
from test_cuda_families import FAMILIES
from test_cuda_matmul import logits, matrix, mlp
from test_cuda_models import OPTIONS

from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime import nvrtc
from tenon.backends.cuda.runtime.kernel import SOURCES

# The kernels whose blocks count their arrivals, by the test that has them.
OF_MODELS = {False: {"attention_decode", "sample"}, True: {"attention_decode_invariant", "sample"}}
OF_INDEXER, OF_SPLIT_K = {"index_topk"}, {"matmul_wgmma"}


def folder_of(name, tiny_folder, tmp_path):
    if name in tiny.FAMILIES:
        return tiny_folder(name)
    FAMILIES[name]().make().save_pretrained(tmp_path)
    return tmp_path


def with_and_without_delays(run):
    """What `run` returns each way, and the kernels that a card was given. FMA contraction could differ between them."""
    binaries, kernels = nvrtc.binaries, []

    def results(prefix):
        def altered(wanted, architecture):
            kernels.extend(wanted)
            return binaries([replace(x, source=prefix + x.source, strict=True) for x in wanted], architecture)

        with mock.patch.object(nvrtc, "binaries", altered):
            return run()

    return results("#define RANDOM_DELAYS\n"), results(""), kernels


def test_every_kernel_that_counts_arrivals_is_delayed_here():
    counting = {path.stem for path in SOURCES.glob("*.cu") if re.search(r"args\.arrivals", path.read_text())}
    assert counting == OF_MODELS[False] | OF_MODELS[True] | OF_INDEXER | OF_SPLIT_K


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "gpt-oss", "deepseek-v4", "qwen3.5-moe"])
def test_random_delays_change_no_bit_in_10000_steps(name, deterministic, tiny_folder, tmp_path):
    """Contexts have KV splits from 32 tokens on. The steps of models with experts have horizontal fusion."""
    tuning, folder = Tuning(split_pages=1, deterministic=deterministic), folder_of(name, tiny_folder, tmp_path)

    def replies():
        with open_llm("gpu", folder, tuning, draft=None) as llm:
            steps = min(llm.context - 100, 500)
            run = functools.partial(llm.generate, max_tokens=steps, seed=3, **OPTIONS)
            batches = [
                [tiny.ids(90, seed=3 * i + j) for j in range(1 + i % 3)] for i in range(math.ceil(10_000 / steps))
            ]
            return [run(prompts) for prompts in batches]

    delayed, usual, kernels = with_and_without_delays(replies)
    assert delayed == usual
    assert name == "deepseek-v4" or OF_MODELS[deterministic] <= {x.name for x in kernels}


@pytest.mark.parametrize(("platform", "steps"), cases(1000, quick=[]))
def test_the_splits_of_an_indexer(platform, steps):
    """A context has a split for each 1,024 tokens."""

    def chosen():
        with sequences(platform, indexed(3, 24, 40, attends=False), [4096 + steps]) as both:
            holder = both.holders[0]
            chunks = [both.chunk(0, 2048), both.chunk(2048, 2048), *(both.chunk(4096 + i, 1) for i in range(steps))]
            return np.concatenate([both.cuda.launch([holder.with_pages(0, chunk)])()[0].rows for chunk in chunks])

    delayed, usual, kernels = with_and_without_delays(chosen)
    assert np.array_equal(delayed, usual) and {x.name for x in kernels} >= OF_INDEXER


@pytest.mark.parametrize(("platform", "steps"), cases(1000, quick=[]))
def test_blocks_that_share_the_sum_of_a_row(platform, steps):
    model = mlp(matrix("q4_k", 300, 1280), "q4_k", inner=256)
    batches = np.random.default_rng(0).integers(300, size=(steps, 20)).tolist()

    def rows():
        with both_backends(platform, *model, card=replace(HOPPER, processors=132)) as (cuda, _):
            if not cuda.device.card.has_warpgroups:
                pytest.skip("only Hopper splits a sum between blocks")
            return np.concatenate([logits(cuda, tokens) for tokens in batches])

    delayed, usual, kernels = with_and_without_delays(rows)
    assert np.array_equal(delayed, usual)
    assert {x.name for x in kernels if "SPLIT_K = 1" in x.source} >= OF_SPLIT_K
