"""Checks and times the CUDA back end on this machine's GPU, and writes the tables of docs/gpu.md.

    python bench/gpu.py [tests] [families] [speed] [sanitizer] [speculation] [variants] [--output FOLDER] [--seconds N]

It needs the `cuda` and `test` extras, a GPU of 80 GB (40 for `speed`), and compute-sanitizer on PATH. The
exit status is 1 if a check fails, a target is missed, or the time runs out.
"""

import argparse
import json
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_families import families, variants
from gpu_report import ROOT, Report

from tenon import machine

PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb", "short", "-p", "no:cacheprovider"]
ALONE = "tests/cuda/test_cuda_device.py"  # it fills the GPU's memory
# Between them these launch every kernel, in each of its ways of working.
SANITISED = {
    "test_cuda_attention.py": (
        "(ragged and (qwen3 or odd-window or fp8 or unfused or compressed or odd-wide or shared)) or drafts_share or "
        "(taken_back and (odd-window or compressed)) or blocks or (indexer and not 512) or chosen_rows or "
        "whole_pages"
    ),
    "test_cuda_products.py": "(gated and (bf16 or q4_k or q6_k)) or (comes_back and (q3_k or fp8)) or 54x75 or share",
    "test_cuda_state.py": "not drift and not without_a_log",
    "test_cuda_rows.py": "(each_op and not own) or ties or the_host",
    "test_cuda_experts.py": "(every_format and (mxfp4 or bf16)) or fill_no_tile or input_of_its_own or absent",
    "test_cuda_sampling.py": "323 or candidates or not_finite",
    "test_cuda_deterministic.py": "(test_attention and qwen3 and not spans) or (spread and q4_k) or (family and gpt-oss)",
    "test_cuda_persistent.py": "separate_launches and (llama-odd or gpt-oss)",
}
TOOLS = "memcheck", "racecheck", "synccheck"

# column: (the flags of `tenon bench`, the key of its result)
MEASURES = {
    "decode": ("--prompt 2048 --gen 128", "decode_tok_s"),
    "decode at depth 8,192": ("--prompt 0 --gen 128 --depth 8192", "decode_tok_s"),
    "prefill 2,048": ("--prompt 2048 --gen 128", "prefill_tok_s"),
    "64 sequences at depth 512": ("--prompt 0 --gen 128 --depth 512 --batch 64", "decode_tok_s"),
}
MODELS = {
    "Qwen3-0.6B bf16": "shape:qwen3-0.6b",
    "Llama-3.2-1B bf16": "shape:llama-3.2-1b",
    "Qwen3-8B bf16": "shape:qwen3-8b",
    "Qwen3-8B Q4_K": "shape:qwen3-8b --quant q4_k",
    "Qwen3-8B FP8": "shape:qwen3-8b --quant fp8 --kv-dtype fp8",
}
# llama.cpp (llama-cpp-python 0.3.36) on the same shapes, in the order of MEASURES. From separate runs on each card,
# with flash attention on and without sampling.
PEER = {
    "H100": {
        "Qwen3-0.6B bf16": (666, 530, 69900, 10570),
        "Llama-3.2-1B bf16": (708, 633, 66400, 14090),
        "Qwen3-8B bf16": (162, 147, 23250, 4940),
        "Qwen3-8B Q4_K": (271, 231, 9940, 3830),
    },
    "H200": {
        "Qwen3-0.6B bf16": (658, 536, 52200, 11550),
        "Llama-3.2-1B bf16": (750, 657, 49400, 14910),
        "Qwen3-8B bf16": (198, 179, 21120, 5830),
        "Qwen3-8B Q4_K": (271, 233, 8980, 3750),
    },
}
# On those two cards: (model, column): the least ratio to llama.cpp, or the least tokens/s.
LEAST_RATIO = {
    ("Qwen3-0.6B bf16", "decode"): 1.25,
    ("Llama-3.2-1B bf16", "decode"): 1.25,
    ("Qwen3-8B bf16", "decode"): 1.05,
    ("Qwen3-8B Q4_K", "decode"): 1.25,
    ("Qwen3-8B bf16", "64 sequences at depth 512"): 1.35,
    ("Qwen3-8B Q4_K", "64 sequences at depth 512"): 1.35,
}
LEAST_RATE = {("Qwen3-8B bf16", "prefill 2,048"): 32000, ("Qwen3-8B Q4_K", "prefill 2,048"): 24000}
MOST_START_SECONDS = 15
START = "import tenon; print(tenon.LLM('shape:qwen3-8b', device='cuda').generate(list(range(512)), max_tokens=2))"


def tests(report: Report) -> None:
    workers = "-n", str(machine.cores()), "--dist", "worksteal", "--durations", "10"
    output = report.pytest("tests", [*PYTEST, *workers, "-rfEP", "tests/cuda", "--ignore", ALONE])
    report.pytest("tests that fill the memory", [*PYTEST, ALONE])
    columns = ["prefill", "decode", "batch", "transformers"]
    rows = [json.loads(line) for line in re.findall("^KL (.*)", output, re.MULTILINE)]
    cells = [[row["weights"], *(f"{row[key]:.1e}" if key in row else "" for key in columns)] for row in rows]
    report.table(["weights", "prefill", "decode", "12 sequences", "transformers in bf16"], cells)
    rows = [json.loads(line) for line in re.findall("^FAMILY (.*)", output, re.MULTILINE)]
    report.table(["tiny model", "KL", "transformers in bf16"], sorted([x, f"{a:.1e}", f"{b:.1e}"] for x, a, b in rows))


def sanitizer(report: Report) -> None:
    if not shutil.which("compute-sanitizer"):
        report.failures.append("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
        return

    def run(tool: str, file: str) -> None:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        report.pytest(f"{tool}, {file}", [*command, *PYTEST, "-s", f"tests/cuda/{file}", "-k", SANITISED[file]])

    with ThreadPoolExecutor(len(TOOLS) * len(SANITISED)) as pool:
        list(pool.map(lambda job: run(*job), [(tool, file) for tool in TOOLS for file in SANITISED]))


def speed(report: Report) -> None:
    rows, card = [], "no GPU"
    for model, arguments in MODELS.items():
        command = [sys.executable, "-m", "tenon", "bench", *arguments.split(), "--device", "cuda", "--json"]
        results = {
            flags: json.loads(report.run(f"{model} {flags}", [*command, *flags.split()]) or "null")
            for flags in dict.fromkeys(flags for flags, _ in MEASURES.values())
        }
        if not all(results.values()):
            continue
        first = results[MEASURES["decode"][0]]
        card = first["backend"]["gpu"]
        peer = next((figures.get(model) for name, figures in PEER.items() if name in card), None)
        rows.append([model])
        for index, (column, (flags, key)) in enumerate(MEASURES.items()):
            rate = results[flags][key]
            rows[-1].append(f"{rate:,.0f}" + (f" ({rate / peer[index]:.2f}x)" if peer else ""))
            least = (
                max(LEAST_RATIO.get((model, column), 0) * peer[index], LEAST_RATE.get((model, column), 0))
                if peer
                else 0
            )
            if rate < least:
                report.failures.append(f"{model}, {column}: {rate:,.0f} tokens/s, and the target is {least:,.0f}")
        rows[-1].append(f"{first['ceiling_share']:.0%} of {first['ceiling_gb_s']:,.0f} GB/s")
    report.say("", f"{card}, tokens/s:")
    report.table(["shape", *MEASURES, "decode reads"], rows)

    started = time.perf_counter()
    if not report.run("start", [sys.executable, "-c", START]):
        return
    seconds = time.perf_counter() - started
    report.say(f"With a warm cache, a process loads Qwen3-8B's shape, answers a prompt and ends in {seconds:.1f} s.")
    if seconds > MOST_START_SECONDS:
        report.failures.append(f"The start took over {MOST_START_SECONDS} s")


def speculation(report: Report) -> None:
    report.say(report.run("speculation", [sys.executable, "bench/gpu_speculation.py"]))


def main() -> None:
    parts = {part.__name__: part for part in (tests, families, speed, sanitizer, speculation, variants)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all, in the order above")
    parser.add_argument("--output", type=Path, default=ROOT / "build", help="where gpu.md and gpu.log go")
    parser.add_argument(
        "--seconds", type=float, default=570, help="what is not done by then is left out; by default 570"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    report, started = Report(options.output, options.seconds), time.perf_counter()
    for name in options.parts or parts:
        begun = time.perf_counter()
        parts[name](report)
        report.say(f"({name}: {time.perf_counter() - begun:.0f} s)")
    report.say("", f"This took {time.perf_counter() - started:.0f} s.", *report.failures)
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
