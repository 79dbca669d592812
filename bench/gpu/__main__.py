"""Checks and times the CUDA back end on this machine's GPU.

    python -m bench.gpu                                                # speed, tests and sanitizer, within ten minutes
    python -m bench.gpu families attention fp8_accuracy speculation option_tests    # the others

It needs the `cuda` and `test` extras, a GPU of 80 GB, and compute-sanitizer on PATH. The exit status is 1 if a check
fails, a target is missed, or the time runs out.
"""

import argparse
import json
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import recording
from bench.gpu.families import families
from bench.gpu.report import Report
from bench.gpu.speed import speed
from bench.results import ROOT
from tenon.util import machine

PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb", "short", "-p", "no:cacheprovider"]
ALONE = "tests/cuda/test_cuda_device.py"  # it fills the GPU's memory
# The delay test, and the tests of what a user has to ask for, or has only with a model larger than the card.
OPTIONS = [f"tests/cuda/test_cuda_{name}.py" for name in ("delays", "deterministic", "tuning", "offload", "ranks")]
WORKERS = "-n", str(machine.cores()), "--dist", "worksteal", "--durations", "10"
# Between them these launch every kernel, in each of its ways of working.
SANITISED = {
    "test_cuda_attention.py": (
        "(ragged and (qwen3 or odd-window or fp8 or unfused or compressed or odd-wide or shared)) or drafts_share or "
        "(taken_back and (odd-window or compressed)) or spans or (indexer and not 512) or chosen_rows or "
        "whole_pages or second_cache"
    ),
    "test_cuda_flash_attention.py": "(ragged and (128 or 64 or 512)) or (short and 128) or (several and wgmma-64)",
    "test_cuda_matmul.py": "(gated and (bf16 or q4_k or q6_k)) or (comes_back and (q3_k or fp8)) or 54x75 or share",
    "test_cuda_fp8_matmul.py": "blocks or ((gated or half_a_block) and wgmma) or cublas",
    "test_cuda_adapters.py": "mixed_batches and odd",
    "test_cuda_state.py": "not drift and not without_a_log",
    "test_cuda_rows.py": "(each_op and not own) or ties or the_host or many_rows or (router and 150x101)",
    "test_cuda_experts.py": (
        "(every_format and (mxfp4 or bf16)) or fill_no_tile or input_of_its_own or absent or (every_size and 672x160) "
        "or several_blocks"
    ),
    "test_cuda_horizontal_fusion.py": "qwen3.5 or gemma",
    "test_cuda_packed_bf16.py": "comes_back or both_forms",
    "test_cuda_sampling.py": "323 or candidates or not_finite",
    "test_cuda_deterministic.py": "(attention and qwen3 and not spans) or (spread and q4_k) or (family and gpt-oss)",
}
ACCURACY_METHOD = (
    "Mean KL divergence from the f32 reference back end on the same weights, for the first 12 layers of SmolLM2-135M "
    "and 768 tokens of text."
)
FP8_METHOD = (
    "Mean KL divergence from the unquantised model, for the first 12 layers of SmolLM2-135M and 8 texts of up to 768 "
    "tokens, each in one step. Torch works in f32, but for the roundings of the checkpoint's own scheme."
)
CARD = "from tenon.backends.cuda.runtime.driver import Gpu; print(Gpu().card.name)"
TOOLS = "memcheck", "racecheck", "synccheck"


def tests(report: Report) -> None:
    others = [f"--ignore={file}" for file in (ALONE, *OPTIONS)]
    output = report.pytest("tests", [*PYTEST, *WORKERS, "-rfEP", "tests/cuda", *others])
    report.pytest("tests that fill the memory", [*PYTEST, ALONE])
    _accuracy(report, [json.loads(line) for line in re.findall("^KL (.*)", output, re.MULTILINE)])
    rows = [json.loads(line) for line in re.findall("^FAMILY (.*)", output, re.MULTILINE)]
    report.table(["tiny model", "KL", "transformers in bf16"], sorted([x, f"{a:.1e}", f"{b:.1e}"] for x, a, b in rows))


def _accuracy(report: Report, rows: list[dict]) -> None:
    """Records what test_cuda_real_weights.py printed."""
    # In a process of its own, so that this one holds none of the card's memory.
    if not rows or not (card := report.run("the card's name", [sys.executable, "-c", CARD]).strip()):
        return
    titles = {"prefill": "prefill", "decode": "decode", "batch": "12 sequences", "transformers": "transformers in bf16"}
    table = report.recorder("gpu-accuracy", ACCURACY_METHOD, "tests")
    for row in rows:
        figures = {title: f"{row[key]:.1e}" for key, title in titles.items() if key in row}
        table.add(row["weights"], recording.gpu(card), figures)
    report.say(table)


def fp8_accuracy(report: Report) -> None:
    output = report.pytest("FP8 on real weights", [*PYTEST, "-s", "tests/cuda/test_cuda_fp8_real_weights.py"])
    table = report.recorder("gpu-fp8-accuracy", FP8_METHOD, "fp8_accuracy")
    for row in map(json.loads, re.findall("^FP8 (.*)", output, re.MULTILINE)):
        ours, theirs = row["tenon"], row["torch"]
        figures = {"Tenon": f"{ours:.4f} ({ours / theirs:.2f}x)", "torch": f"{theirs:.4f}"}
        table.add(row["scheme"], recording.gpu(row["card"]), figures)
    report.say(table)


def option_tests(report: Report) -> None:
    report.pytest("tests of the options", [*PYTEST, *WORKERS, *OPTIONS])


def sanitizer(report: Report) -> None:
    if not shutil.which("compute-sanitizer"):
        report.failures.append("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
        return

    def run(tool: str, file: str) -> None:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        report.pytest(f"{tool}, {file}", [*command, *PYTEST, "-s", f"tests/cuda/{file}", "-k", SANITISED[file]])

    with ThreadPoolExecutor(len(TOOLS) * len(SANITISED)) as pool:
        list(pool.map(lambda job: run(*job), [(tool, file) for tool in TOOLS for file in SANITISED]))


def attention(report: Report) -> None:
    flags = ["--record", str(report.record.resolve())] if report.record else []
    report.say(report.run("attention", [sys.executable, "-m", "bench.gpu.attention", *flags]))


def speculation(report: Report) -> None:
    flags = ["--record", str(report.record.resolve())] if report.record else []
    report.say(report.run("speculation", [sys.executable, "-m", "bench.gpu.speculation", *flags]))


def main() -> None:
    every = speed, tests, sanitizer, families, attention, fp8_accuracy, speculation, option_tests
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=["speed", "tests", "sanitizer"])
    parser.add_argument("--output", type=Path, default=ROOT / "build", help="where gpu.md and gpu.log go")
    parser.add_argument(
        "--seconds", type=float, default=1800, help="what is not done by then is left out; by default 1800"
    )
    recording.add_flag(parser)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    report, started = Report(options.output, options.seconds, options.record), time.perf_counter()
    for name in options.parts:
        begun = time.perf_counter()
        parts[name](report)
        report.say(f"({name}: {time.perf_counter() - begun:.0f} s)")
    report.say("", f"This took {time.perf_counter() - started:.0f} s.", *report.failures)
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
