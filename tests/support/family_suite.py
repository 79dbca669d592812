"""The checks that every sparse or hybrid family passes. A family joins with a subclass of `Suite`, in tests/families.

Nothing here or there that writes a checkpoint shares code with the loader.
"""

import copy
import dataclasses
import json
from typing import ClassVar
from unittest import mock

import gguf
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from loading import load

import tenon
from tenon import models
from tenon.backends import reference
from tenon.core.ir import ops
from tenon.core.ir.graph import trace
from tenon.core.kv_cache.spec import PAGE_TOKENS
from tenon.formats.files.checkpoint import open_checkpoint
from tenon.util import log

EXACT = 1e-4
OPTIONS = {"max_tokens": 40, "temperature": 1, "top_p": 0.9, "seed": 7, "ignore_eos": True, "logprobs": 20}
OTHERS = [tiny.ids(count, seed=count) for count in (1, 70, 31, 150, 2)]
ON_THE_CPU = {"test_the_cpu_agrees_with_the_reference": "slow"}  # for `Lean.inherited`
TIE_MARGIN = 8  # a choice is a near-tie if it wins by less than this many times the usual rounding error of its scores


def randomise(model, seed=0):
    """Every parameter and stored float buffer, since initial values hide faults. A matmul keeps its input's size."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1 and "bias" not in name:
                tensor.copy_(noise / tensor.shape[-1] ** 0.5)
            else:
                tensor.copy_(0.3 * noise + any(word in name for word in ("norm", "scale", "scalar")))
    return tiny.greedy(model)


def write_folder(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if not (folder / "generation_config.json").exists():  # as `tiny.greedy` does
        (folder / "generation_config.json").write_text('{"do_sample": false}')
    tensors = {name: torch.as_tensor(tensor).contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


def read_folder(folder):
    return json.loads((folder / "config.json").read_text()), safetensors.torch.load_file(folder / "model.safetensors")


def write_gguf(path, architecture, settings, tensors):
    """`settings` lack the architecture's prefix. A tensor is float values, or (blocks, their type's name)."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, np.ascontiguousarray(tensor[0]), raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        else:
            writer.add_tensor(name, np.ascontiguousarray(np.asarray(tensor, np.float32)))
    writer.add_tokenizer_model("none")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_sizes(config):
    """What llama.cpp's converter writes for every model."""
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }


def gguf_names(architecture, layers):
    """transformers' name of a tensor -> GGUF's, by the converter's own table."""
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(arch, layers)

    def name_of(name):
        found = table.get_name(name, (".weight", ".bias"))
        assert found, name
        return found

    return name_of


def damaged(config):
    """`config` with one setting at a time, at any depth, replaced by something that it should not be."""
    for key, value in config.items():
        bad_values = [None, 0, 3, 10**6, "x", [{}]]
        if isinstance(value, dict):
            bad_values += damaged(value)
        for bad in bad_values:
            yield config | {key: bad}


def logits_of(path, ids, device="reference", **arguments):
    with tenon.LLM(path, device, **{"cache_bytes": 1 << 26, "draft": None} | arguments) as llm:
        return llm.logits(ids)


def watched(llm, ids, half_cache=False):
    """The reference's logits, and (scores, k) for each op that chooses: experts, or rows to attend to.

    With `half_cache`, keys and values are rounded to f16 as the CPU keeps them.
    """
    add, write, index_topk = reference.Eager.add, reference.Memory.write, reference.index_topk
    choices, count = {}, iter(())

    def record(scores, k):
        choices.setdefault(next(count), ([], k))[0].extend(scores)

    def watch_add(graph, node):
        nonlocal count
        if not hasattr(graph, "watched"):  # the first op of a chunk
            graph.watched, count = True, iter(range(1 << 20))
        if isinstance(node.op, ops.TopK):
            for scores in np.split(node.inputs[0].data, node.op.groups, axis=1):
                record(scores, node.output.width // node.op.groups)
        add(graph, node)

    def watch_index(queries, weights, keys, seen, k):
        scores = (weights[:, :, None] * np.maximum(queries.reshape(*weights.shape, -1) @ keys.T, 0)).sum(axis=1)
        record([row[visible] for row, visible in zip(scores, seen, strict=True)], k)
        return index_topk(queries, weights, keys, seen, k)

    def watch_write(memory, cache, rows):
        write(memory, cache, rows.astype(np.float16).astype(np.float32) if half_cache else rows)

    with (
        mock.patch.object(reference.Eager, "add", watch_add),
        mock.patch.object(reference, "index_topk", watch_index),
        mock.patch.object(reference.Memory, "write", watch_write),
    ):
        return llm.logits(ids), list(choices.values())


def without_near_ties(path, ids):
    """`ids` with each token replaced whose choice rounding could flip; their logits; and the CPU's bound on them.

    A flipped choice is no fault, yet it changes the logits by far more than any fault that we want to see. So the input
    avoids them, judged by the reference alone, and the bound stays what f16 keys and values do to a dense model: twice
    their effect, since two back ends round slightly different numbers.
    """
    ids, rng = np.array(ids), np.random.default_rng(0)
    with tenon.LLM(path, "reference", prefix_cache=False, cache_bytes=1 << 26) as llm:
        truth, exact = watched(llm, ids.tolist())
        margins = [
            TIE_MARGIN * np.median([np.abs(a - b).max() for a, b in zip(one, other, strict=True) if len(a)])
            for (one, _), (other, _) in zip(exact, watched(llm, ids.tolist(), half_cache=True)[1], strict=True)
        ]
        for _ in range(2 * len(ids)):
            close = np.zeros(len(ids), bool)
            for (rows, k), margin in zip(exact, margins, strict=True):
                close |= [len(row) > k and np.diff(np.sort(row))[-k] < margin for row in rows]
            if not close.any():
                rounding = np.abs(watched(llm, ids.tolist(), half_cache=True)[0] - truth).max()
                assert EXACT < rounding < 0.05
                return ids.tolist(), truth, EXACT + 2 * rounding
            ids[close] = rng.integers(3, tiny.VOCAB, close.sum())
            truth, exact = watched(llm, ids.tolist())
    raise AssertionError("no input without near-ties was found")


class Oracle:
    """The fixtures of a class that can `make` a model in transformers."""

    length = 300  # several pages, more than one step, and well past every window

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls):
        return cls().make()

    @pytest.fixture(scope="class")
    @classmethod
    def ids(cls):
        return tiny.ids(cls.length)


class Lean:
    """For a family that is made of parts which others test already, and so runs only some of the tests it inherits.

    `inherited` says of each whether it is a "default" or a "slow" test. The others run with `-m slow --whole-suite`.
    """

    inherited: ClassVar = {
        "test_the_published_layout": "default",
        "test_gguf": "slow",
        "test_a_bad_setting_is_refused_or_harmless[publish]": "slow",
    }


class Suite(Oracle):
    """Set `kind` and `settings`, and write `publish` and `convert`. Override `make` for a model that needs more."""

    kind: str  # the oracle's model_type
    settings: dict  # what differs from tiny.BASE
    tie_free_length = 150  # still past every window; the search for such an input takes time as its square
    cpu_is_slow = False  # True for a variant that adds no kind of kernel: only `-m slow` then compiles it

    def pytest_generate_tests(self, metafunc):
        if "device" in metafunc.fixturenames:
            marks = [pytest.mark.slow] if self.cpu_is_slow else []
            metafunc.parametrize("device", [pytest.param("cpu", marks=marks)], scope="class")

    def make(self):
        config = transformers.AutoConfig.for_model(self.kind, **copy.deepcopy(tiny.BASE | self.settings))
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return randomise(transformers.AutoModelForCausalLM.from_config(config, **options).eval())

    def publish(self, model, folder):
        """Writes `model` as its publisher would. If that rounds weights, it rounds those of `model`, a copy, too."""
        raise NotImplementedError

    def convert(self, model, path):
        """Writes `model` as llama.cpp's converter would, under the same rule."""
        raise NotImplementedError

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, model, tmp_path_factory):
        path = tmp_path_factory.mktemp("saved")
        model.save_pretrained(path)
        return path

    def check(self, path, model, ids):
        truth = tiny.logits(model, ids)
        assert 0.3 < truth.std() < 3
        with mock.patch.object(log.log, "warning") as notices:
            error = np.abs(logits_of(path, ids) - truth).max()
        assert not [call for call in notices.call_args_list if "settings of the model" in call.args[0]]
        print(f"largest error {error:.2g}")
        assert error < EXACT

    def check_with(self, changes, ids, folder):
        self.settings = self.settings | changes
        model = self.make()
        model.save_pretrained(folder)
        self.check(folder, model, ids)

    def check_within(self, config, model, ids, folder):
        """`model` as the text part of a multimodal one."""
        whole = transformers.AutoModelForImageTextToText.from_config(config)
        whole.model.language_model.load_state_dict(model.model.state_dict())
        whole.lm_head.load_state_dict(model.lm_head.state_dict())
        whole.save_pretrained(folder)
        self.check(folder, model, ids)

    def test_what_transformers_saves(self, folder, model, ids):
        self.check(folder, model, ids)

    def test_the_published_layout(self, model, ids, tmp_path):
        model = copy.deepcopy(model)
        self.publish(model, tmp_path)
        self.check(tmp_path, model, ids)

    def test_gguf(self, model, ids, tmp_path):
        model = copy.deepcopy(model)
        self.convert(model, tmp_path / "model.gguf")
        self.check(tmp_path / "model.gguf", model, ids)

    def test_decoding_scores_each_token_as_transformers_does(self, folder, model, ids):
        with tenon.LLM(folder, "reference", cache_bytes=1 << 26) as llm:
            out = llm.generate(ids[:100], **OPTIONS)
        truth = torch.tensor(tiny.logits(model, ids[:100] + out.token_ids)[99:-1]).log_softmax(-1)
        errors = [entry.logprob - float(row[entry.token_id]) for entry, row in zip(out.logprobs, truth, strict=True)]
        assert np.abs(errors).max() < EXACT

    @pytest.mark.slow
    def test_each_missing_misshapen_or_unexpected_tensor_is_named(self, model, tmp_path):
        self.publish(copy.deepcopy(model), tmp_path)
        config, tensors = read_folder(tmp_path)
        needed = [name for name in tensors if ".layers.1." in f".{name}" and self.is_needed(name)]
        assert len(needed) > 5
        for name in needed:
            words = [word for word in name.split("layers.1.")[1].split(".") if word != "weight"]
            wider = torch.cat([tensors[name], tensors[name]], dim=-1)
            absent = {key: tensor for key, tensor in tensors.items() if key != name}
            for changed in absent, tensors | {name: wider}, tensors | {f"{name}_extra": wider}:
                with pytest.raises(tenon.TenonError, match=r"layers\.1\.") as refusal:
                    load(write_folder(tmp_path, config, changed), None)
                assert self.is_named(words, str(refusal.value)), (name, str(refusal.value))

    @pytest.mark.parametrize("writer", ["publish", pytest.param("convert", marks=pytest.mark.slow)])
    def test_a_bad_setting_is_refused_or_harmless(self, writer, model, tmp_path):
        path = tmp_path if writer == "publish" else tmp_path / "model.gguf"
        getattr(self, writer)(copy.deepcopy(model), path)
        checkpoint, refused = open_checkpoint(path), 0
        for config in damaged(checkpoint.config):
            try:
                trace(models.build(*models.sources(dataclasses.replace(checkpoint, config=config), None)))
            except tenon.TenonError:
                refused += 1
        assert refused > min(50, 5 * sum(not key.startswith(("general.", "tokenizer.")) for key in checkpoint.config))

    def is_needed(self, name):
        return not any(word in name for word in ("mtp.", "vis", "audio"))

    def is_named(self, words, message):
        """A fused tensor is missed under the name of a part, so one word of its own name is enough."""
        return any(word in message for word in words)

    def test_the_cpu_agrees_with_the_reference(self, folder, ids, device):
        ids, truth, bound = without_near_ties(folder, ids[: self.tie_free_length])
        error = np.abs(logits_of(folder, ids, device) - truth).max()
        print(f"largest error {error:.2g}, bound {bound:.2g}")
        assert error < bound

    @pytest.fixture(scope="class")
    @classmethod
    def alone(cls, folder, ids, device):
        """On the CPU, with nothing else going on: the prompt's logits, and its reply."""
        with cls.open(folder, prefix_cache=False) as llm:
            return llm.logits(ids), llm.generate(ids, **OPTIONS)

    @staticmethod
    def open(folder, **arguments):
        return tenon.LLM(folder, "cpu", **{"threads": 2, "cache_bytes": 1 << 26} | arguments)

    def test_same_bits_in_any_chunks_on_any_threads(self, folder, ids, alone):
        with self.open(folder, prefix_cache=False, threads=1) as llm:
            for size in 1, 3, 33, 100:
                llm._runtime.engine.scheduler.step_tokens = size
                np.testing.assert_array_equal(llm.logits(ids), alone[0])
            out = llm.generate(ids + alone[1].token_ids[:30], **OPTIONS | {"max_tokens": 10})
            assert out.logprobs == alone[1].logprobs[30:]

    def test_same_bits_in_a_batch(self, folder, ids, alone):
        with self.open(folder, prefix_cache=False) as llm:
            assert llm.generate([*OTHERS[:3], ids, *OTHERS[3:]], **OPTIONS)[3].logprobs == alone[1].logprobs

    def test_same_bits_after_a_prefix_hit(self, folder, ids, alone):
        with self.open(folder) as llm:
            llm.generate(ids[:170], max_tokens=1)
            for min_cached in 128, len(ids) - 2 * PAGE_TOKENS:
                out = llm.generate(ids, **OPTIONS)
                assert out.cached_tokens >= min_cached
                assert out.logprobs == alone[1].logprobs

    @pytest.mark.parametrize("prefix_cache", [pytest.param(False, marks=pytest.mark.slow), True])
    def test_same_bits_after_preemption(self, folder, ids, alone, prefix_cache):
        """The pool shrinks until the newest request, ours, has to give way."""
        context, crowd = len(ids) + 2 * PAGE_TOKENS, [tiny.ids(count, seed=count) for count in (20, 25, 30)]
        with self.open(folder) as llm:
            page_bytes = llm._runtime.engine.backend.page_bytes
        pages, preempted = 4, 0
        while not preempted:
            pages += max(pages // 8, 1)
            assert pages < 1000, "nothing was ever preempted"
            try:
                llm = self.open(folder, cache_bytes=pages * page_bytes, context=context, prefix_cache=prefix_cache)
            except tenon.TenonError:  # too small for one request
                continue
            with llm:
                streams = [llm.stream(other, max_tokens=250, ignore_eos=True) for other in crowd]
                for stream in streams:
                    next(stream)
                assert llm.generate(ids, **OPTIONS).logprobs == alone[1].logprobs
                preempted = llm._runtime.engine.stats().preemptions
