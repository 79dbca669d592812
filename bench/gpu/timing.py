"""Times one shape on the GPU, as `tenon bench` does. `bench.gpu` runs this for each model, in a process of its own.

python -m bench.gpu.timing gpt-oss-20b [--quant q8_0] [--tuning '{"expert_warps": 8}'] [--only decode]
"""

import argparse
import json
import sys
import time
from unittest import mock

import tenon
from bench.gpu.report import Report
from tenon import models
from tenon.backends.cuda import backend
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.llm import runtime_of
from tenon.tools import benchmark

BATCH, DEPTH, GEN = 64, 8192, 128
DECODE, DEEP, FEW = "decode", f"decode at depth {DEPTH:,}", "8 sequences"
PREFILL, MANY = "prefill 2,048", f"{BATCH} sequences at depth 512"
MEASURES = {
    DECODE: {"prompt": 0, "gen": GEN},
    DEEP: {"prompt": 0, "gen": GEN, "depth": DEPTH},
    FEW: {"prompt": 0, "gen": 32, "batch": 8},
    PREFILL: {"prompt": 2048, "gen": 0},
    MANY: {"prompt": 0, "gen": GEN, "depth": 512, "batch": BATCH},
}


def timed(report: Report, arguments: str, columns: list[str], **tuning: object) -> dict | None:
    """What `measure` returns, or None if it failed."""
    flags = [*arguments.split(), "--tuning", json.dumps(tuning), "--only", *columns]
    return json.loads(report.run(" ".join(flags), [sys.executable, "-m", "bench.gpu.timing", *flags]) or "null")


def measure(shape: str, quant: str | None, kv_dtype: str | None, tuning: dict, columns: list[str]) -> dict:
    started = time.perf_counter()
    with mock.patch.object(backend, "Tuning", lambda: Tuning(**tuning)):
        llm = tenon.LLM(f"shape:{shape}", "cuda", quant, 2 * DEPTH, kv_dtype=kv_dtype, draft=None)
    with llm:
        figures = {"load_seconds": time.perf_counter() - started}
        results = {column: benchmark.measure(runtime_of(llm), **MEASURES[column]) for column in columns}
        if DECODE in results and DEEP in results:
            near, deep = (_step_us(llm, results[x].decode_tok_s, depth) for x, depth in [(DECODE, 0), (DEEP, DEPTH)])
            figures["depth_us"] = deep - near
        model, own = runtime_of(llm).loaded.model, runtime_of(llm).engine.backend
    figures["gpu"] = results[columns[0]].backend["gpu"]
    figures["rates"] = {column: one.decode_tok_s or one.prefill_tok_s for column, one in results.items()}
    if decode := results.get(DECODE):
        near, deep = (benchmark.kv_bytes(model, own, depth, GEN) for depth in (0, DEPTH))
        figures |= {
            "ceiling_share": decode.ceiling_share,
            "ceiling_gb_s": decode.ceiling_gb_s,
            "depth_floor_us": (deep - near) / decode.ceiling_gb_s / 1e3,
        }
    return figures


def _step_us(llm: tenon.LLM, rate: float, depth: int) -> float:
    """A call also finds its prompt in the cache, once. So a reply of one token is taken off the long one."""
    first = benchmark.measure(runtime_of(llm), prompt=0, gen=1, depth=depth, runs=5).decode_tok_s
    return (GEN / rate - 1 / first) / (GEN - 1) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=models.SHAPES, metavar="SHAPE")
    parser.add_argument("--quant")
    parser.add_argument("--kv-dtype")
    parser.add_argument("--tuning", type=json.loads, default={}, help="fields of Tuning, as JSON")
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=[*MEASURES], metavar="COLUMN")
    options = parser.parse_args()
    tuning = {key: tuple(x) if isinstance(x, list) else x for key, x in options.tuning.items()}
    print(json.dumps(measure(options.shape, options.quant, options.kv_dtype, tuning, options.only)))


if __name__ == "__main__":
    main()
