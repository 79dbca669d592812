"""The CPU's figures. Run it on an idle machine: python -m bench.cpu PART [MODEL ...]

A MODEL is like 135M-Q8_0 or 1.7B-safetensors for SmolLM2, or qwen3-0.6b-Q4_K for a shape with random weights, and is
made on first use. Quantised files with real weights, and the parts `speed`, `grids`, `large` and `accuracy`, need
`pip install llama-cpp-python==0.3.36`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bench import recording
from bench.cpu import accuracy, kv_cache, overheads, shape_files, smol_files, steps, throughput
from bench.results import ROOT
from tenon.backends.grid_formats import GRID_FORMATS
from tenon.util import machine


class Part(NamedTuple):
    measure: Callable[[str, argparse.Namespace], dict[str, str]]  # one model's figures
    table: str
    models: list[str]
    method: str


SHAPE_TITLES = {
    "smollm2-1.7b": "SmolLM2-1.7B",
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-8b": "Qwen3-8B",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
}
USUAL_PROMPT = 512
GEMMA_VOCABULARY = "ggml-vocab-gemma-4.gguf"
FORMATS = "F16 BF16 Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 IQ4_NL IQ4_XS MXFP4"
PARTS = {
    "speed": Part(
        throughput.speed,
        "cpu-speed",
        ["135M-Q8_0", "qwen3-0.6b-Q4_K", "1.7B-Q8_0", "1.7B-Q4_K_M"],
        "Tokens/s in decoding and for a prompt of 512, as the medians of rounds in which the engines take turns on the "
        "same file. llama.cpp does not sample, and gets the better of flash attention on and off.",
    ),
    "grids": Part(
        throughput.speed,
        "cpu-grids",
        [f"smollm2-1.7b-{format.upper()}" for format in GRID_FORMATS],
        "As `speed`, with random blocks of one format in every matrix.",
    ),
    "large": Part(
        throughput.large,
        "cpu-speed",
        ["gpt-oss-20b-Q8_0"],
        "`large` runs one engine after the other, so its ratios are the least certain.",
    ),
    "xeon": Part(
        throughput.xeon,
        "cpu-xeon",
        list(throughput.XEON_TARGETS),
        "Tokens/s in decoding and for a prompt of 512 unless the row says otherwise, with random weights.",
    ),
    "rows": Part(
        steps.rows,
        "cpu-rows",
        ["1.7B-Q8_0", "1.7B-Q4_K_M"],
        "The time of a step that gives logits for several tokens of one sequence, over that of one token.",
    ),
    "baked": Part(
        steps.baked,
        "cpu-constants",
        ["135M-Q8_0", "qwen3-0.6b-Q4_K"],
        "The time of a step if the quantised matmuls read their width and strides from variables, over the time with "
        "constants. Formats, tiles and the other kernels stay constant.",
    ),
    "formats": Part(
        throughput.formats,
        "cpu-formats",
        ["1.7B-safetensors", *(f"smollm2-1.7b-{kind}" for kind in FORMATS.split())],
        "The share of the read ceiling at which a model decodes, in short replies that take turns with readings of the "
        "ceiling. The safetensors are its own, in bf16. The others are its shape with random blocks of one format.",
    ),
    "accuracy": Part(
        accuracy.accuracy,
        "cpu-accuracy",
        ["135M-Q8_0", "135M-Q4_K_M", "135M-Q4_0", "135M-IQ", "1.7B-Q8_0", "1.7B-Q4_K_M"],
        "Mean KL divergence from the unquantised model in float32, over 2,048 tokens of Python's language reference. "
        "Both engines round a matmul's inputs to 8 bits. IQ is Q8_0 with IQ1 to IQ3 in turn in the down projections.",
    ),
    "cache": Part(
        kv_cache.speed,
        "cpu-cache",
        ["qwen3-0.6b-Q4_K"],
        "Tokens/s in decoding at depth 4,096 with each `kv_dtype`, as the medians of rounds in which they take turns.",
    ),
    "cache-accuracy": Part(
        accuracy.cache,
        "cpu-cache-accuracy",
        ["135M-safetensors", "360M-safetensors"],
        'Mean KL divergence with `kv_dtype="q8_0"` from f16, over 2,048 tokens of Python\'s language reference.',
    ),
    "start": Part(
        overheads.start,
        "cpu-start",
        ["135M-safetensors", "135M-Q8_0", "1.7B-Q4_K_M", "1.7B-safetensors"],
        "From starting `tenon run` to its first token, with the file already there. The first start compiles the "
        "kernels. Memory is the process's peak over a short reply.",
    ),
    "quant": Part(
        overheads.quant,
        "cpu-quant",
        ["1.7B-safetensors"],
        "Seconds to open a model with each `quant`, with the file and the kernels in their caches.",
    ),
    "tokenizer": Part(
        overheads.tokenizer,
        "cpu-tokenizer",
        [GEMMA_VOCABULARY],
        "Seconds for a new process to load the tokenizer and encode a question. The GGUF is from the `models` folder "
        "of llama.cpp's source, to be put in `--files`, and the tokenizer.json is made from it.",
    ),
    "python": Part(
        overheads.python,
        "cpu-python",
        ["135M-Q8_0"],
        "The time of a streamed decode step that is spent outside the native call.",
    ),
    "busy": Part(
        overheads.busy,
        "cpu-busy",
        ["135M-Q8_0"],
        "Beside one process that never sleeps. A fair share of two cores among three threads is 67%.",
    ),
}


def model_file(name: str, options: argparse.Namespace) -> str:
    if name == GEMMA_VOCABULARY:
        return str(options.files / name)
    if name.rpartition("-")[0] in shape_files.SHAPES:
        return shape_files.model(options.files, name, options.layers)
    return smol_files.model(options.files, name)


def titles(name: str, options: argparse.Namespace) -> tuple[str, str]:
    """For a table: the model's name, with the settings that make it a row of its own; and its format."""
    if name == GEMMA_VOCABULARY:
        return "Gemma 4", ""
    model, _, kind = name.rpartition("-")
    model = f"SmolLM2-{model}" if model[0].isdigit() else SHAPE_TITLES.get(model, model)
    settings = ""
    if options.layers:
        settings += f", {options.layers} layers only"
    if options.batch > 1:
        settings += f", {options.batch} sequences"
    if options.depth:
        settings += f", depth {options.depth:,}"
    if options.prompt not in (0, USUAL_PROMPT):
        settings += f", prompt {options.prompt:,}"
    if options.part == "formats":
        return model + settings, kind
    return f"{model} {kind}{settings}", kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--files", type=Path, default=ROOT / "bench/files", help="where the GGUF files are kept")
    parser.add_argument("--layers", type=int, help="for a quick trial: a shape's file with only this many")
    defaults = {"threads": machine.cores(), "rounds": 3, "prompt": USUAL_PROMPT, "gen": 128, "depth": 0, "batch": 1}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    recording.add_flag(parser)
    options = parser.parse_intermixed_args()
    part = PARTS[options.part]
    models = {
        name: name if options.part == "xeon" else model_file(name, options) for name in options.models or part.models
    }
    table = recording.Recorder(part.table, part.method, options.record)
    rows: dict[str, dict[str, str]] = {}
    for name, model in models.items():
        row, kind = titles(name, options)
        figures = part.measure(model, options)
        if options.part == "formats":  # a model's formats are the columns of one row
            figures = rows[row] = rows.get(row, {}) | {kind: figures["of the read ceiling"]}
        table.add(row, recording.cpu(options.threads), figures)
    print(table)


if __name__ == "__main__":
    main()
