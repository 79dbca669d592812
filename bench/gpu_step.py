"""The parts of gpu.py that set other ways of running a step against the default: deterministic, and persistent.

Each model is timed in a process of its own, which is this file:

    python bench/gpu_step.py qwen3-8b [--quant q4_k] [--ways default deterministic persistent]
"""

import argparse
import json
import sys
from unittest import mock

from gpu_report import Report

import tenon
from tenon import benchmark
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.driver import Gpu
from tenon.backends.cuda.tiling import Tuning

MODELS = "qwen3-0.6b", "llama-3.2-1b", "qwen3-8b", "qwen3-8b --quant q4_k", "gpt-oss-20b --quant q8_0"
DECODE, DEEP, FEW = "decode", "decode at depth 8,192", "8 sequences"
PREFILL, MANY = "prefill 2,048", "64 sequences at depth 512"
MEASURES = {
    DECODE: {"prompt": 0, "gen": 128},
    DEEP: {"prompt": 0, "gen": 128, "depth": 8192},
    FEW: {"prompt": 0, "gen": 32, "batch": 8},
    PREFILL: {"prompt": 2048, "gen": 0},
    MANY: {"prompt": 0, "gen": 64, "depth": 512, "batch": 64},
}
WAYS = {
    "default": (Tuning(), [*MEASURES]),
    "deterministic": (Tuning(deterministic=True), [DECODE, PREFILL, MANY]),
    "persistent": (Tuning(persistent_rows=8), [DECODE, DEEP, FEW]),
}
MOST_COST = 0.2  # of deterministic steps, in tokens/s
LEAST_DEPTH_SHARE = 0.7  # of the read bandwidth, at which the extra keys and values of a deep step must be read


def ways(report: Report) -> None:
    results = {}
    for model in MODELS:
        if output := report.run(model, [sys.executable, __file__, *model.split()]):
            results[model] = json.loads(output)
    for way, (_, columns) in WAYS.items():
        rows = []
        for model, result in results.items():
            rates, usual = result["rates"][way], result["rates"]["default"]
            changes = {x: rates[x] / usual[x] - 1 for x in columns if way != "default"}
            rows.append([model, *(f"{rates[x]:,.0f}" + (f" ({changes[x]:+.0%})" if changes else "") for x in columns)])
            report.failures += [
                f"{model}, {column}: deterministic steps cost {-change:.0%}, and the target is {MOST_COST:.0%}"
                for column, change in changes.items()
                if way == "deterministic" and -change > MOST_COST
            ]
        report.table([way, *columns], rows)

    rows = []
    for model, result in results.items():
        rates = result["rates"]["default"]
        extra, allowed = 1e6 / rates[DEEP] - 1e6 / rates[DECODE], result["deep_us"] / LEAST_DEPTH_SHARE
        rows.append([model, f"{extra:.0f} us", f"{allowed:.0f} us"])
        if extra > allowed:
            report.failures.append(f"{model}: depth 8,192 adds {extra:.0f} us to a step; the target is {allowed:.0f}")
    report.table(["shape", "depth 8,192 adds", "its bytes at 70% of the ceiling"], rows)
    report.say(*{result["gpu"] for result in results.values()})


def measure(name: str, quant: str | None, way: str) -> dict:
    tuning, columns = WAYS[way]

    def open_backend(device: str, model: object, threads: int | None, *_: object, **__: object) -> CudaBackend:
        return CudaBackend(model, Gpu(), threads, False, tuning)

    with mock.patch("tenon.llm.open_backend", open_backend):
        llm = tenon.LLM(f"shape:{name}", "cuda", quant, context=16384, cache_bytes=12 << 30)
    with llm:
        timed = {column: benchmark.measure(llm, **MEASURES[column]) for column in columns}
        backend = llm._engine.backend
        near, deep = (benchmark.state_bytes(llm._loaded.model, backend, depth, 128) for depth in (0, 8192))
    return {
        "gpu": timed[DECODE].backend["gpu"],
        "deep_us": (deep - near) / timed[DECODE].ceiling_gb_s / 1e3,
        "rates": {column: x.decode_tok_s or x.prefill_tok_s for column, x in timed.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape")
    parser.add_argument("--quant")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=[*WAYS])
    options = parser.parse_args()
    results = {way: measure(options.shape, options.quant, way) for way in options.ways}
    print(json.dumps(results[options.ways[0]] | {"rates": {way: x["rates"] for way, x in results.items()}}))


if __name__ == "__main__":
    main()
