"""Compares a fast back end with the reference on a model that makes too many choices for an input to avoid near-ties.

Rounding may flip a near-tie between experts, or between rows to attend to. That is no fault, yet it moves the logits by
more than the faults that we look for. So the reference follows the device's choices, and each choice is judged apart.
"""

import dataclasses
import itertools
from unittest import mock

import gguf
import numpy as np

import tenon
from tenon import models
from tenon.backends import reference
from tenon.core.ir import ops
from tenon.core.ir.graph import trace

EXACT = 1e-4
CHOOSING = ops.TopK | ops.IndexTopK
SMALL = {"prefix_cache": False, "cache_bytes": 1 << 26}


def check_against_reference(path, ids, device):
    """Logits and scores may be off by twice what rounding does to the reference, as two back ends round differently."""
    logits, choices = logits_and_choices(path, ids, device)
    with tenon.LLM(path, "reference", **SMALL) as llm:
        has_mxfp4 = any(weight.format == "mxfp4" for weight in llm._runtime.loaded.model.weights)
        truth, scores = _following(llm, ids, choices, rounds=False)
        rounded, rounded_scores = _following(llm, ids, choices, rounds=True)
    flips = 0
    for op_choices, exact, inexact in zip(choices, scores, rounded_scores, strict=True):
        slack = EXACT + 2 * max(np.abs(a - b).max(initial=0) for a, b in zip(exact, inexact, strict=True))
        for chosen, row in zip(op_choices, exact, strict=True):
            taken = chosen[chosen >= 0]
            assert len(set(taken)) == len(taken) == min(len(chosen), len(row))
            regret = np.delete(row, taken).max(initial=-np.inf) - row[taken].min(initial=np.inf)
            assert regret < 2 * slack, "a choice was no near-tie"  # each of the two scores may be off
            flips += regret > 0
    error, rounding = np.abs(logits - truth).max(), np.abs(rounded - truth).max()
    print(f"largest error {error:.2g}, bound {EXACT + 2 * rounding:.2g}, {flips} near-ties flipped")
    assert EXACT < rounding < (0.1 if has_mxfp4 else 0.02), "the bound would mean little"
    assert error < EXACT + 2 * rounding


def logits_and_choices(path, ids, device):
    """The model is made to give its choices as more columns of its logits."""
    build, widths = models.build, []

    def build_telling(config, tensors, *_):
        model = build(config, tensors)
        widths[:] = model.vocab, *(node.output.width for node in trace(model).nodes if isinstance(node.op, CHOOSING))

        def forward(tokens):
            logits = model.forward(tokens)
            made = [node.output for node in tokens.graph.nodes if isinstance(node.op, CHOOSING)]
            return ops.concat(logits, *map(ops.select_outputs, made))

        return dataclasses.replace(model, forward=forward, vocab=sum(widths))

    with mock.patch.object(models, "build", build_telling), tenon.LLM(path, device, **SMALL) as llm:
        logits, *choices = np.split(llm.logits(ids), np.cumsum(widths)[:-1], axis=1)
    return logits, [ids.astype(int) for ids in choices]


def _following(llm, ids, choices, rounds):
    """The reference's logits under `choices`, and its scores for each op that chooses and each token.

    If it `rounds`, keys and values are kept in f16, and MXFP4 experts get 8-bit inputs as they do in llama.cpp.
    """
    add, write, scores = reference.Eager.add, reference.Memory.write, [[] for _ in choices]
    op_indices = itertools.cycle(range(len(choices)))

    def follow(graph, node):
        x, positions = node.inputs[0].data, graph.memory.positions
        if rounds and isinstance(node.op, ops.Experts) and node.op.weights[0].format == "mxfp4":
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            coarse = dataclasses.replace(node.inputs[0], data=gguf.dequantize(gguf.quantize(x, q8_0), q8_0))
            node = dataclasses.replace(node, inputs=(coarse, *node.inputs[1:]))
        add(graph, node)
        if isinstance(node.op, ops.IndexTopK):
            weights, (written, keys, _) = node.inputs[1].data, graph.memory.read(node.op.cache, 0, positions[-1])
            x = (weights[:, :, None] * np.maximum(x.reshape(*weights.shape, -1) @ keys[:, 0].T, 0)).sum(axis=1)
            x = [row[written <= position] for row, position in zip(x, positions, strict=True)]
        if isinstance(node.op, ops.TopK) and (groups := node.op.groups) > 1:
            x = x.reshape(len(x), groups, -1)  # groups can be compared once each one's k-th best is 0
            x = (x - np.sort(x)[:, :, -node.output.width // groups, None]).reshape(len(x), -1)
        if isinstance(node.op, CHOOSING):
            index = next(op_indices)
            scores[index].extend(x)
            node.output.data = choices[index][positions].astype(np.float32)

    def keep(memory, cache, rows):
        write(memory, cache, rows.astype(np.float16).astype(np.float32) if rounds else rows)

    with mock.patch.object(reference.Eager, "add", follow), mock.patch.object(reference.Memory, "write", keep):
        return llm.logits(ids), scores
