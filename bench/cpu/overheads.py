"""The parts that measure start-up, memory, Python's share of a step, and the effect of a busy neighbour."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import decoders

import tenon
from bench.cpu.steps import backend_of
from tenon.config import EngineConfig
from tenon.llm import runtime_of
from tenon.load.model import load_model
from tenon.tools import benchmark

QUESTION = "What is the capital of France?"


def quant(model: str, options: argparse.Namespace) -> dict[str, str]:
    """The seconds that opening a model takes, plainly and with each `quant`. A first round compiles the kernels."""

    def seconds(format: str | None) -> float:
        started = time.perf_counter()
        with tenon.LLM(model, device="cpu", quant=format, threads=options.threads):
            return time.perf_counter() - started

    formats = None, "q8_0", "q4_k"
    _, *rounds = [{format: seconds(format) for format in formats} for _ in range(1 + options.rounds)]
    return {format or "no quant": f"{statistics.median(one[format] for one in rounds):.1f}" for format in formats}


def start(model: str, options: argparse.Namespace) -> dict[str, str]:
    """From starting `tenon run` to its first output, and its peak memory over a short reply."""
    # A child's peak would count the copy of this process that it starts as, so it reports its own program's.
    program = (
        "import atexit, sys, tenon.cli\n"
        "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr))\n"
        "tenon.cli.main()"
    )

    def run(cache: str) -> tuple[float, int]:
        command = [sys.executable, "-c", program, "run", model, QUESTION, "--max-tokens", "20", "--device", "cpu"]
        command += ["--threads", str(options.threads)]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | {"TENON_CACHE": cache}, bufsize=0, **pipes) as child:
            child.stdout.read(1)
            seconds = time.perf_counter() - started
            report = child.communicate()[1].decode()
        if child.returncode:
            raise RuntimeError(report)
        return seconds, int(report.split("VmHWM:")[1].split()[0]) * 1024

    with tempfile.TemporaryDirectory() as cache:
        (first, _), *warm = [run(cache) for _ in range(1 + options.rounds)]
    weights = load_model(EngineConfig(model)).target.model.weights
    return {
        "first start, s": f"{first:.1f}",
        "later starts, s": f"{statistics.median(seconds for seconds, _ in warm):.2f}",
        "tensors, MB": f"{sum(weight.nbytes for weight in weights) / 1e6:,.0f}",
        "peak memory, MB": f"{max(peak for _, peak in warm) / 1e6:,.0f}",
    }


def tokenizer(model: str, options: argparse.Namespace) -> dict[str, str]:
    """The seconds that a new process takes to load a GGUF's tokenizer and encode a question; and as tokenizer.json."""
    program = (
        "import sys, time\nfrom tenon import load_tokenizer\nstarted = time.perf_counter()\n"
        "load_tokenizer(sys.argv[1]).encode(sys.argv[2])\nprint(time.perf_counter() - started)"
    )
    whole = tenon.load_tokenizer(model)
    whole.warm_up()
    backend = whole._vocabulary.backend
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        backend.save(os.path.join(folder, "tokenizer.json"))
        Path(folder, "config.json").write_text("{}")

        def seconds(path: str) -> float:
            command = [sys.executable, "-c", program, path, QUESTION]
            return float(subprocess.check_output(command, env=os.environ | {"TENON_CACHE": cache}))

        first = seconds(folder)
        from_gguf, later = (statistics.median(seconds(path) for _ in range(options.rounds)) for path in (model, folder))
    return {"GGUF": f"{from_gguf:.2f}", "tokenizer.json": f"{later:.2f}", "its first start": f"{first:.2f}"}


def python(model: str, options: argparse.Namespace) -> dict[str, str]:
    """The share of a streamed reply's time that is spent outside the native call."""
    with tenon.LLM(model, device="cpu", threads=options.threads, draft=None) as llm:
        library, native_seconds = backend_of(llm)._pool._library, []
        stream = llm.stream(QUESTION, max_tokens=8 * options.gen, temperature=1, ignore_eos=True)
        next(stream)
        run_step = library.run_step

        def timed(*arguments: object) -> None:
            started = time.perf_counter()
            run_step(*arguments)
            native_seconds.append(time.perf_counter() - started)

        library.run_step, started = timed, time.perf_counter()
        steps = sum(1 for _ in stream)
        seconds = time.perf_counter() - started
    outside = seconds - sum(native_seconds)
    return {"Python, µs a step": f"{outside / steps * 1e6:.0f}", "share": f"{outside / seconds:.1%}"}


def busy(model: str, options: argparse.Namespace) -> dict[str, str]:
    """Beside one process that never sleeps. A fair share of n cores is n / (n + 1) of the speed."""
    with tenon.LLM(model, device="cpu", threads=options.threads, draft=None) as llm:
        alone = benchmark.measure(runtime_of(llm), options.prompt, options.gen, runs=options.rounds)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                beside = benchmark.measure(runtime_of(llm), options.prompt, options.gen, runs=options.rounds)
            finally:
                neighbour.kill()
    return {
        "decode, of its speed alone": f"{beside.decode_tok_s / alone.decode_tok_s:.0%}",
        "prefill, of its speed alone": f"{beside.prefill_tok_s / alone.prefill_tok_s:.0%}",
    }
