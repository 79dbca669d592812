"""The parts of gpu.py that time the sparse and hybrid families, and the choices in `Tuning` that concern experts.

Each model is timed in a process of its own, which is this file:

    python bench/gpu_families.py gpt-oss-20b [--quant q8_0] [--tuning '{"expert_warps": 8}'] [--only decode] [--routing]
"""

import argparse
import dataclasses
import json
import sys
import time
from unittest import mock

import numpy as np
from gpu_report import Report

import tenon
from tenon import benchmark, models
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.driver import Gpu
from tenon.backends.cuda.tiling import Tuning
from tenon.core import ops
from tenon.core.graph import Model, Value, trace

BATCH, CONTEXT = 64, 4096
DECODE, PREFILL, FEW, MANY = "decode", "prefill 2,048", "8 sequences", f"{BATCH} sequences at depth 512"
MEASURES = {
    DECODE: {"prompt": 0, "gen": 128},
    PREFILL: {"prompt": 2048, "gen": 0},
    FEW: {"prompt": 0, "gen": 32, "batch": 8},
    MANY: {"prompt": 0, "gen": 64, "depth": 512, "batch": BATCH},
}
GPT_OSS = "gpt-oss-20b --quant q8_0"
# Each model's columns. Beside those of a dense hybrid, the snapshots of 64 sequences do not fit a card.
MODELS = {
    GPT_OSS: [*MEASURES],
    "qwen3.8-27b": [DECODE, PREFILL],
    "gemma-3-27b": [DECODE, PREFILL],
    "gpt-oss-120b --quant q8_0": [DECODE, PREFILL, FEW],
    "deepseek-v4-flash-6-layers": [DECODE, PREFILL],
    "inkling-small-6-layers": [DECODE, PREFILL],
    "qwen3-30b-a3b --quant q4_0": [*MEASURES],
    "qwen3.5-35b-a3b --quant q4_0": [DECODE, PREFILL],
    "gemma-4-26b-a4b --quant q4_0": [DECODE, PREFILL],
}
BY_LAYER = "deepseek-v4-flash-6-layers", "inkling-small-6-layers"
# For gpt-oss-20b: llama.cpp, measured as in gpu.py, and our targets.
PEER = {"H100": {DECODE: 319, PREFILL: 12860, MANY: 2240}, "H200": {DECODE: 319, PREFILL: 11320, MANY: 2150}}
LEAST_RATE = {"H100": {DECODE: 520, PREFILL: 40000, MANY: 7000}, "H200": {DECODE: 560, PREFILL: 40000, MANY: 8500}}
LEAST_SHARE = {"qwen3.8-27b": 0.75, "gemma-3-27b": 0.75}  # of the card's read bandwidth, in decoding
LEAST_SPREAD = 0.85  # a batch must touch this share of the experts that uniform routing would, or its figure flatters

# A line changes one thing for each column, so that one load times several choices.
VARIANTS = [
    {},
    {"expert_ring_bytes": 48 << 10, "large_groups": (8, 2, 3), "small_groups": (8, 2, 3)},
    {"expert_ring_bytes": 160 << 10, "large_groups": (8, 2, 4), "narrow_group_tokens": 128, "small_groups": (4, 2, 8)},
    {"expert_warps": 8, "large_groups": (4, 4, 3), "small_groups": (4, 4, 3)},
    {"expert_warps": 32, "large_groups": (8, 4, 3), "ungrouped_tokens": 8, "own_exact_tokens": 64},
]


def families(report: Report) -> None:
    rows, notes, card = [], [], "no GPU"
    for model, columns in MODELS.items():
        result = _run(report, model, "--only", *columns, *["--routing"] * (MANY in columns))
        if not result:
            continue
        card, rates, share = result["gpu"], result["rates"], result["ceiling_share"]
        kind = next((name for name in PEER if name in card and model == GPT_OSS), "")
        peer, least = PEER.get(kind, {}), LEAST_RATE.get(kind, {})
        cells = {x: f"{rate:,.0f}" + (f" ({rate / peer[x]:.2f}x)" if x in peer else "") for x, rate in rates.items()}
        rows.append([model, *(cells.get(x, "") for x in MEASURES), f"{share:.0%}", f"{result['load_seconds']:.0f} s"])
        report.failures += [
            f"{model}, {x}: {rates[x]:,.0f} tokens/s, and the target is {rate:,}"
            for x, rate in least.items()
            if rates[x] < rate
        ]
        if share < LEAST_SHARE.get(model, 0):
            report.failures.append(
                f"{model} decodes at {share:.0%} of the bandwidth; the target is {LEAST_SHARE[model]:.0%}"
            )
        if model in BY_LAYER:
            notes.append(
                f"{model}: a layer takes {result['layer_us']:.0f} us, and its bytes {result['floor_us']:.0f} us."
            )
        if routing := result.get("routing"):
            notes.append(
                f"{model}: {BATCH} sequences touch {routing['touched']:.1f} of a layer's {routing['experts']} experts; "
                f"uniform routing would touch {routing['uniform']:.1f}."
            )
            if routing["touched"] < LEAST_SPREAD * routing["uniform"]:
                report.failures.append(f"{model} routes too unevenly for the figure of its batch to count")
    report.say("", f"{card}, tokens/s:")
    report.table(["shape", *MEASURES, "decode reads", "load"], rows)
    report.say(*notes)


def variants(report: Report) -> None:
    rows = []
    for changes in VARIANTS:
        if result := _run(report, GPT_OSS, "--tuning", json.dumps(changes)):
            label = ", ".join(f"{key}={value}" for key, value in changes.items()) or "the defaults"
            rows.append([label, *(f"{result['rates'][column]:,.0f}" for column in MEASURES)])
    report.table([GPT_OSS, *MEASURES], rows)


def _run(report: Report, model: str, *flags: str) -> dict | None:
    output = report.run(" ".join([model, *flags]), [sys.executable, __file__, *model.split(), *flags])
    return json.loads(output or "null")


def open_llm(shape: str, quant: str | None, tuning: Tuning) -> tenon.LLM:
    def open_backend(device: str, model: Model, threads: int | None, *_: object) -> CudaBackend:
        return CudaBackend(model, Gpu(), threads, False, tuning)

    with mock.patch("tenon.llm.open_backend", open_backend):
        return tenon.LLM(f"shape:{shape}", "cuda", quant=quant, context=CONTEXT)


def measure(shape: str, quant: str | None, tuning: Tuning, columns: list[str]) -> dict:
    started = time.perf_counter()
    with open_llm(shape, quant, tuning) as llm:
        figures = {"load_seconds": time.perf_counter() - started}
        results = {column: benchmark.measure(llm, **MEASURES[column]) for column in columns}
        head = [node.op for node in trace(llm._loaded.model).nodes if isinstance(node.op, ops.Linear)][-1].weights[0]
    figures["gpu"] = results[columns[0]].backend["gpu"]
    figures["rates"] = {column: one.decode_tok_s or one.prefill_tok_s for column, one in results.items()}
    if decode := results.get(DECODE):
        # The head is taken to run at the ceiling, so the layers are charged with all that it and the sampling lose.
        layers, head_us = models.SHAPES[shape]["num_hidden_layers"], head.nbytes / decode.ceiling_gb_s / 1e3
        step_us = 1e6 / decode.decode_tok_s
        figures["ceiling_share"] = decode.ceiling_share
        figures["layer_us"] = (step_us - head_us) / layers
        figures["floor_us"] = (step_us * decode.ceiling_share - head_us) / layers
    return figures


def routing(shape: str, quant: str | None) -> dict:
    """How many experts of a layer the last tokens of a batch choose between them. They come out after the logits."""
    build, found = models.build, []

    def build_telling(*arguments: object) -> Model:
        model = build(*arguments)
        found.extend((x.inputs[0].width, x.output.width) for x in trace(model).nodes if isinstance(x.op, ops.TopK))

        def forward(tokens: Value) -> Value:
            logits = model.forward(tokens)
            chosen = [node.output for node in tokens.graph.nodes if isinstance(node.op, ops.TopK)]
            return ops.concat(logits, *map(ops.take_rows, chosen))

        return dataclasses.replace(model, forward=forward, vocab=model.vocab + sum(k for _, k in found))

    with mock.patch.object(models, "build", build_telling), open_llm(shape, quant, Tuning()) as llm:
        (experts, k), layers = found[0], len(found)
        prompts = np.random.default_rng(0).integers(models.SHAPES[shape]["vocab_size"], size=(BATCH, 8))
        chosen = np.array([llm.logits(ids)[-1, -layers * k :] for ids in prompts]).reshape(BATCH, layers, k)
    touched = np.mean([len(np.unique(chosen[:, layer])) for layer in range(layers)])
    return {"experts": experts, "touched": touched, "uniform": experts * (1 - (1 - k / experts) ** BATCH)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=models.SHAPES, metavar="SHAPE")
    parser.add_argument("--quant")
    parser.add_argument("--tuning", type=json.loads, default={}, help="fields of Tuning, as JSON")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=[*MEASURES], metavar="COLUMN")
    parser.add_argument("--routing", action="store_true", help="also count the experts that a batch touches")
    options = parser.parse_args()
    tuning = Tuning(**{key: tuple(x) if isinstance(x, list) else x for key, x in options.tuning.items()})
    figures = measure(options.shape, options.quant, tuning, options.only)
    print(json.dumps(figures | ({"routing": routing(options.shape, options.quant)} if options.routing else {})))


if __name__ == "__main__":
    main()
