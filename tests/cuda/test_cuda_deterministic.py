"""Batch invariance: with `deterministic`, a token has the same bits in any step. Every check is an equality."""

from dataclasses import replace

import numpy as np
import pytest
import test_cuda_attention as attention
import tiny
from platforms import HOPPER, both_backends, cases, error, open_device, open_llm, random_f16, read_model
from sequences import DRAFTED, DRAFTS, LONG, RAGGED, TOKENS, Holder, lengths_of, worst_error
from test_cuda_families import FAMILIES, ONLY_ON_A_GPU
from test_cuda_matmul import BF16, F16, FORMATS, logits, matrix, mlp
from test_cuda_models import OPTIONS, assert_follows_reference

from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.lowering.tiling import WGMMA_SHAPES, tile_wgmma
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime.weight_layouts import layout_of
from tenon.core.chunk import Chunk
from tenon.core.kv_cache.spec import PAGE_TOKENS

FIXED = Tuning(deterministic=True)


def rows_by_position(platform, model, steps, tuning=FIXED, fp8_cache=False, card=HOPPER):
    """`steps` is as for `Sequences.follow`. A token depends on its position alone, but for rejected drafts."""
    backend, rows = CudaBackend(model, open_device(platform, card), 2, fp8_cache, tuning), {}
    try:
        holder, starts = Holder(backend, lengths_of(steps)), [0] * len(steps[0])
        backend.device.upload(backend._resident.pool._address, np.full(holder.pages * backend.page_bytes, 255, "u1"))
        for step in steps:
            chunks = {}
            for sequence, entry in enumerate(step):
                count, drafts, kept = (
                    (1 + entry[0], entry[0], 1 + entry[1]) if type(entry) is tuple else (entry, 0, entry)
                )
                start, starts[sequence] = starts[sequence], starts[sequence] + kept
                tokens = [hash((sequence, start + i, i < kept)) % TOKENS for i in range(count)]
                if count:
                    chunks[sequence] = Chunk(tokens, start, [], min(count, 80), (), num_drafts=drafts)
            results = backend.launch([holder.with_pages(*item) for item in chunks.items()])()
            for (sequence, chunk), result in zip(chunks.items(), results, strict=True):
                positions = range(chunk.end - len(result.rows), starts[sequence])
                rows |= {(sequence, position): row for position, row in zip(positions, result.rows, strict=False)}
    finally:
        backend.close()
    return rows


def assert_chunking_changes_nothing(platform, model, steps, chunk=80, **options):
    """Against each sequence by itself, in chunks of one size."""
    model = replace(model, max_drafts=DRAFTS) if any(type(x) is tuple for step in steps for x in step) else model
    lengths = lengths_of(steps)
    alone = [
        [min(chunk, length - start) * (other == sequence) for other in range(len(lengths))]
        for sequence, length in enumerate(lengths)
        for start in range(0, length, chunk)
    ]
    ragged, whole = (rows_by_position(platform, model, x, **options) for x in (steps, alone))
    assert len(ragged) > len(steps) and not [at for at, row in ragged.items() if not np.array_equal(row, whole[at])]


def assert_batches_change_nothing(platform, model, counts, tuning=FIXED, bound=F16, card=HOPPER):
    with both_backends(platform, *model, tuning=tuning, card=card) as (cuda, reference):
        together = logits(cuda, range(counts[-1]))
        assert error(together, logits(reference, range(counts[-1]))) < bound
        for count in counts[:-1]:
            assert np.array_equal(logits(cuda, range(3, 3 + count)), together[3 : 3 + count]), count


@pytest.mark.parametrize(("platform", "format"), cases(*FORMATS, quick=["q4_k"]))
def test_matmuls_in_every_format(platform, format):
    model = mlp(matrix(format, 300, 256), format, inner=768 if platform == "emulator" else 2560)
    counts = [1, 5, 40] if platform == "emulator" else [1, 5, 13, 30, 64, 100, 256]
    assert_batches_change_nothing(platform, model, counts, bound=BF16 if format == "bf16" else F16)


@pytest.mark.parametrize(("platform", "shape"), cases(*WGMMA_SHAPES, quick=()))
def test_every_shape_of_block_on_sizes_that_fill_no_tile(platform, shape):
    model = mlp(random_f16(300, 54, 0), "f16", inner=1195)
    assert_batches_change_nothing(platform, model, [1, 3, 200], replace(FIXED, wgmma_shape=shape))


@pytest.mark.parametrize(("platform", "format"), cases("q4_k", "bf16", quick=()))
def test_k_slices_that_are_spread_over_blocks(platform, format):
    model, card = mlp(matrix(format, 300, 2048), format, inner=256), replace(HOPPER, processors=132)
    assert tile_wgmma(card, FIXED, layout_of(format), 2048, 2, 16, 40).split_k
    assert_batches_change_nothing(platform, model, [1, 40], bound=BF16 if format == "bf16" else F16, card=card)


@pytest.mark.parametrize(("platform", "name"), cases(*attention.SHAPES, quick=["odd-window"]))
def test_attention(platform, name):
    shape = attention.SHAPES[name]
    model, steps = attention.attention(shape), RAGGED[:4] if (platform, name) == ("emulator", "deepseek") else RAGGED
    assert_chunking_changes_nothing(platform, model, steps, fp8_cache=shape.fp8)
    assert worst_error(platform, model, steps, fp8_cache=shape.fp8, tuning=FIXED, card=HOPPER) < shape.bound


@pytest.mark.parametrize(("platform", "name"), cases("qwen3", "gpt-oss", "qwen3.5", "shared", "odd-wide", quick=[]))
def test_attention_over_more_spans_than_fixed_splits(platform, name):
    shape, steps = attention.SHAPES[name], [*LONG, ((5, 2), (1, 0), (3, 3)), (1, 0, 0)]
    model = attention.attention(replace(shape, window=shape.window and 33 * shape.window))
    assert_chunking_changes_nothing(platform, model, steps, fp8_cache=shape.fp8)
    assert worst_error(platform, model, steps, fp8_cache=shape.fp8, tuning=FIXED) < shape.bound


@pytest.mark.parametrize(("platform", "dim"), cases(32, 128, 256, quick=(), gpu_only=[256]))
def test_heads_are_normed_alike_in_steps_of_whole_pages(platform, dim):
    shape = attention.Heads(4, 2, dim, normed="qk", rope={"adjacent": dim == 32})
    assert_chunking_changes_nothing(platform, attention.attention(shape), [(1,), (64,), (1,)], chunk=33)


@pytest.mark.parametrize(
    ("platform", "name"), cases(*attention.WITH_ROW_FACTORS, quick=(), gpu_only=attention.WITH_ROW_FACTORS)
)
def test_heads_are_scaled_alike_in_any_step(platform, name):
    model = attention.attention(attention.WITH_ROW_FACTORS[name])
    assert_chunking_changes_nothing(platform, model, [(1,), (32,), (1,)], chunk=17)


@pytest.mark.slow
def test_attention_over_several_fixed_splits():
    model, steps = attention.attention(attention.Heads(2, 1, 32, sinks=True)), [(511, 300), (1, 1), (1, 0), (3, 20)]
    assert_chunking_changes_nothing("emulator", model, steps)
    assert worst_error("emulator", model, steps, tuning=FIXED, card=HOPPER) < attention.F16


@pytest.mark.parametrize(("platform", "name"), cases(*FAMILIES, quick=(), gpu_only=ONLY_ON_A_GPU))
def test_each_family(platform, name, tmp_path):
    FAMILIES[name]().make().save_pretrained(tmp_path)
    steps = (
        [(1, 0), (36, 2), ((3, 1), 1), (1, 1), (1, 0)] if platform == "emulator" else [*DRAFTED, *RAGGED, (300, 1, 70)]
    )
    assert_chunking_changes_nothing(platform, read_model(tmp_path), steps)


@pytest.mark.parametrize(("platform", "name"), cases("llama-odd", quick=()))
def test_prefix_hits_preemption_and_drafts(platform, name, tiny_folder):
    folder, shared = tiny_folder(name), tiny.ids(PAGE_TOKENS + 2)
    prompts = [shared + tiny.ids(13, seed=seed) * 2 for seed in range(1, 4)]
    with open_llm(platform, folder, FIXED, prefix_cache=False, draft=None) as llm:
        alone = [llm.generate(prompt, 7, seed=2, **OPTIONS) for prompt in prompts]
    with open_llm(platform, folder, FIXED, cache_bytes=4 * 3 * 4096, context=96, draft="ngram") as llm:  # four pages
        llm.generate(shared, 1)
        replies = llm.generate(prompts, 7, seed=2, **OPTIONS)
        assert llm._runtime.engine.scheduler.preemptions > 0 and all(reply.cached_tokens for reply in replies)
    assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in alone]
    assert_follows_reference(folder, prompts, replies)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "quant"), [("shape:qwen3-0.6b", None), ("shape:qwen3-1.7b", "q4_k")])
def test_a_full_sized_model(name, quant):
    prompts = [tiny.ids(length, seed=length) for length in (5000, 1, 700, *range(20, 90))]
    with open_llm("gpu", name, FIXED, 4 << 30, quant=quant, context=8192, prefix_cache=False) as llm:
        together = llm.generate(prompts, 20, seed=3, **OPTIONS)
        for prompt, reply in zip(prompts[:4], together, strict=False):
            assert llm.generate(prompt, 20, seed=3, **OPTIONS).logprobs == reply.logprobs
            resumed = llm.generate(prompt + reply.token_ids[:-1], 1, seed=3, **OPTIONS)
            assert resumed.logprobs[0].top == reply.logprobs[-1].top
