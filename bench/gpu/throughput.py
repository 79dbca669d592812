"""Times many requests at once on a GPU: whole calls, and throughput against the speed that each user sees.

    python -m bench.gpu.throughput calls [--only llama-3.1-8b:128/128 ...]    # about three minutes
    python -m bench.gpu.throughput curve [--only gpt-oss-20b ...]             # about half a minute

The exit status is 1 if a target is missed.
"""

import argparse
import sys
import time
from functools import partial
from typing import NamedTuple, cast

import numpy as np

import tenon
from bench import recording
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.runtime.device import Fence
from tenon.llm import runtime_of
from tenon.tools.benchmark import WHOLE_VOCABULARY

CALLS_METHOD = (
    "Output tokens a second over one whole call of `generate`, with every request queued at once, random ids, exact "
    "lengths, sampling and default settings, after a server's warm-up. The host is idle while Python has done its "
    "part of a step and waits for the GPU. TensorRT-LLM's figures were not measured here: they are from its "
    "performance overview, for the same model of card."
)
PROMPT_TOKENS, SETTLING_STEPS, TIMED_STEPS = 128, 4, 24
USERS = 1024, 512, 256, 128, 64, 16, 4, 1
CURVE_METHOD = (
    f"Tokens a second for all users together, and in brackets for each, over {TIMED_STEPS} steps in which all of them "
    f"decode, with sampling. Prompts have {PROMPT_TOKENS} random ids. A gap means that memory holds fewer sequences."
)
SAMPLING = {"temperature": 1.0, "ignore_eos": True, **WHOLE_VOCABULARY}
# For each shape: its name in the tables, and the arguments of `LLM`.
MODELS = {
    "llama-3.1-8b": ("Llama-3.1-8B FP8, FP8 cache", {"quant": "fp8", "kv_dtype": "fp8"}),
    "gpt-oss-20b": ("gpt-oss-20b Q8_0", {"quant": "q8_0"}),
    "qwen3.5-35b-a3b": ("Qwen3.5-35B-A3B Q4_0", {"quant": "q4_0"}),
}


class Call(NamedTuple):
    shape: str
    prompt_tokens: int
    reply_tokens: int
    requests: int
    published: dict[str, int]  # TensorRT-LLM's tokens a second, by card
    targets: dict[str, int]

    @property
    def name(self) -> str:
        return f"{self.shape}:{self.prompt_tokens}/{self.reply_tokens}"


CALLS = [
    Call("llama-3.1-8b", 128, 128, 2048, {"H100": 28_312, "H200": 27_911}, {"H100": 28_500, "H200": 28_500}),
    Call("llama-3.1-8b", 1000, 1000, 768, {"H100": 15_220, "H200": 17_744}, {"H100": 15_300, "H200": 17_900}),
    Call("llama-3.1-8b", 2048, 128, 512, {"H100": 3_450, "H200": 3_538}, {"H100": 3_500, "H200": 3_500}),
    Call("gpt-oss-20b", 1000, 1000, 768, {"H100": 11_557, "H200": 13_858}, {"H100": 17_000, "H200": 19_900}),
    Call("gpt-oss-20b", 8192, 1024, 128, {"H100": 3_366, "H200": 4_015}, {"H100": 4_400, "H200": 5_150}),
]


def load(shape: str) -> tuple[tenon.LLM, recording.Hardware]:
    llm = tenon.LLM(f"shape:{shape}", "cuda", **MODELS[shape][1])
    return llm, recording.hardware_of(runtime_of(llm).engine.backend.describe())


def random_prompts(llm: tenon.LLM, count: int, tokens: int) -> list[list[int]]:
    return np.random.default_rng().integers(runtime_of(llm).loaded.model.vocab, size=(count, tokens)).tolist()


def timed_waits(backend: CudaBackend) -> list[float]:
    """A list that gets, from now on, the seconds for which the host waits for the end of each step."""
    waits = []

    def wait_for(fence: Fence) -> None:
        started = time.perf_counter()
        fence.wait()
        waits.append(time.perf_counter() - started)

    backend._slots = [(staged, Fence(done.record, partial(wait_for, done))) for staged, done in backend._slots]
    return waits


def time_call(llm: tenon.LLM, call: Call, waits: list[float]) -> tuple[float, float]:
    """Returns the tokens a second, and the share of the call for which the host waited for the GPU."""
    prompts = random_prompts(llm, call.requests, call.prompt_tokens)
    waits.clear()
    started = time.perf_counter()
    replies = llm.generate(prompts, max_tokens=call.reply_tokens, progress=False, **SAMPLING)
    seconds = time.perf_counter() - started
    return sum(len(reply.token_ids) for reply in replies) / seconds, sum(waits) / seconds


def calls(only: list[str], table: recording.Recorder) -> list[str]:
    """Returns the targets that were missed."""
    chosen, misses = [call for call in CALLS if not only or call.name in only or call.shape in only], []
    for shape in dict.fromkeys(call.shape for call in chosen):
        llm, hardware = load(shape)
        with llm:
            engine = runtime_of(llm).engine
            engine.warm_up()
            waits = timed_waits(cast(CudaBackend, engine.backend))
            for call in (call for call in chosen if call.shape == shape):
                rate, idle = time_call(llm, call, waits)
                print(f"{call.name}: {rate:,.0f} tokens/s", flush=True)
                figures = {"requests": f"{call.requests:,}", "tokens/s": f"{rate:,.0f}", "host idle": f"{idle:.0%}"}
                if published := call.published.get(hardware.platform):
                    figures["TensorRT-LLM, published"] = f"{published:,}"
                table.add(f"{MODELS[shape][0]}, {call.prompt_tokens} / {call.reply_tokens}", hardware, figures)
                if rate < (target := call.targets.get(hardware.platform, 0)):
                    misses.append(f"{call.name} gives {rate:,.0f} tokens/s, but the target is {target:,}.")
    return misses


def rates_by_users(llm: tenon.LLM) -> dict[int, float]:
    """Starts as many replies as fit, and then cancels more and more of them. Returns the tokens a second of all."""
    runtime = runtime_of(llm)
    engine = runtime.engine
    max_tokens = len(USERS) * (SETTLING_STEPS + TIMED_STEPS) + 128  # the first decode while the last are prefilled
    fitting = engine.stats().pages // engine.backend.layout.sequence_pages(PROMPT_TOKENS + max_tokens)
    counts = [users for users in USERS if users <= min(fitting, engine.backend.step_outputs)]
    options = {"max_tokens": max_tokens, **SAMPLING}
    handles = [runtime.prepare(prompt, None, options)[0] for prompt in random_prompts(llm, counts[0], PROMPT_TOKENS)]
    for handle in handles:
        handle.submit(call=id(handles))
    while not all(handle.generated_tokens for handle in handles):
        engine.advance()
    rates = {}
    for users in counts:
        for handle in handles[:-users]:
            handle.cancel()
        for _ in range(SETTLING_STEPS):
            engine.advance()
        before, started = engine.stats().generated_tokens, time.perf_counter()
        for _ in range(TIMED_STEPS):
            engine.advance()
        rates[users] = (engine.stats().generated_tokens - before) / (time.perf_counter() - started)
    return rates


def curve(only: list[str], table: recording.Recorder) -> list[str]:
    for shape in only or MODELS:
        llm, hardware = load(shape)
        with llm:
            rates = sorted(rates_by_users(llm).items())
        figures = {f"{users:,}": f"{rate:,.0f} ({rate / users:,.0f})" for users, rate in rates}
        print(shape, figures, flush=True)
        table.add(MODELS[shape][0], hardware, figures)
    return []


def main() -> None:
    parts = {"calls": (calls, "gpu-throughput", CALLS_METHOD), "curve": (curve, "gpu-curve", CURVE_METHOD)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, *(call.name for call in CALLS)], metavar="NAME")
    recording.add_flag(parser)
    options = parser.parse_args()
    if options.part == "curve" and set(options.only or ()) - MODELS.keys():
        parser.error(f"a curve is for one of {', '.join(MODELS)}")
    run, key, method = parts[options.part]
    table = recording.Recorder(key, method, options.record)
    misses = run(options.only or [], table)
    print(table)
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
