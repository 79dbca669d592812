"""Can the tuner fit hardware that the defaults were not made for? This spoils the defaults, tunes, and compares.

    python -m bench.features.tune_recovery MODEL [--device cuda] [--quant q4_k] [--budget 270] [--older-card]

The search sees nothing of the shipped values. Its wisdom goes to a temporary file.
"""

import argparse
import contextlib
import functools
import math
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import tenon
from bench import recording
from tenon.backends.cpu import choices, lowering, target
from tenon.backends.cuda.choices import parameter_of, tuned
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime import driver
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.cuda.spaces import SPACES
from tenon.backends.tuned import wisdom
from tenon.config import EngineConfig
from tenon.llm import runtime_of
from tenon.tools import benchmark
from tenon.tools.tune import worker
from tenon.tools.tune.evaluator import Evaluator
from tenon.tools.tune.search import Search

ROUNDS = 5
METHOD = (
    "Speed as a share of the shipped defaults', from spoilt defaults and after tuning from those. On the CPU they are "
    "half the threads, tiles of two rows, one stream and no prefetching. On a GPU every parameter has the value that "
    f"is farthest from its default. Medians of {ROUNDS} rounds, taken in turn, of whole calls."
)


def spoil(device: str) -> None:
    """Changes this process's defaults."""
    if device == "cuda":
        poor = {}
        for name, parameter in (item for space in SPACES.values() for item in space.items()):
            values, usual = parameter.values, parameter.values.index(parameter_of(Tuning(), name))
            poor[name] = values[0 if 2 * usual >= len(values) - 1 else -1]
        Tuning.__init__ = functools.partialmethod(Tuning.__init__, **vars(tuned(Tuning(), poor)))
        return
    usual, thread_count = target.choose(), choices.thread_count
    tiles = {"int_tile": (usual.int_tile[0], 2), "float_tile": (usual.float_tile[0], 2)}
    target.choose = lambda: replace(usual, **tiles, streams=1, prefetch_bytes=0)
    choices.thread_count = lambda percent=100: thread_count(percent // 2)
    lowering.ATTENTION_TILE = 2


def take_for_an_older_card() -> None:
    """The kernels of the cards before Hopper, which have no warpgroups, no fused launches and no PDL."""
    driver.PDL_IN_GRAPHS = (math.inf, 0)
    Card.has_warpgroups = Card.is_hopper_or_later = False


def tune(config: EngineConfig, budget: float, older_card: bool) -> tuple[int, float]:
    """How many candidates were tried, and the seconds that it took, with loading."""
    changes = (
        f"own.wisdom.stored = list; own.spoil({config.device!r}); " + "own.take_for_an_older_card(); " * older_card
    )
    start, started = f"import bench.features.tune_recovery as own; {changes}{worker.START}", time.monotonic()
    with mock.patch.object(worker, "START", start), worker.Worker(config) as process:
        search = Search(
            Evaluator(process), budget, lambda x: print(f"{time.monotonic() - started:4.0f} s {x}", flush=True), int
        )
        search.run()
    return search.findings.tried, time.monotonic() - started


def shares(shipped: tenon.LLM, others: list[tenon.LLM], **sizes: int) -> list[float]:
    def seconds(llm: tenon.LLM) -> float:
        return sequences[llm].seconds(sizes["prompt"], sizes["gen"])

    every = [shipped, *others]
    sequences = {llm: benchmark._Sequences(runtime_of(llm), sizes["depth"], sizes["batch"], 1) for llm in every}
    _, *rounds = ([seconds(llm) for llm in every] for _ in range(1 + ROUNDS))
    return [statistics.median(times[0] / times[index] for times in rounds) for index in range(1, len(every))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--quant")
    parser.add_argument("--budget", type=float, default=270)
    parser.add_argument("--older-card", action="store_true", help="on Hopper, force the path of the other cards")
    recording.add_flag(parser)
    options = parser.parse_args()
    if options.older_card:
        take_for_an_older_card()
    config = EngineConfig(options.model, options.device, quant=options.quant, draft=None)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        own_files = property(lambda store: folder / f"{store.kind}{store.suffix}")
        stack.enter_context(mock.patch.object(wisdom.Store, "path", own_files))

        def load() -> tenon.LLM:
            llm = tenon.LLM(options.model, options.device, options.quant, 4096, draft=None)
            return stack.enter_context(llm)

        shipped = load()
        hardware = recording.hardware_of(runtime_of(shipped).engine.backend.describe())
        spoil(options.device)
        poor = load()
        tried, seconds = tune(config, options.budget, options.older_card)
        recovered = load()
        prompt, depth = (2048, 256) if options.device == "cuda" else (256, 64)
        workloads = {
            "decode": {"prompt": 1, "gen": 64, "depth": 512, "batch": 1},
            "16 sequences": {"prompt": 1, "gen": 16, "depth": depth, "batch": 16},
            "prefill": {"prompt": prompt, "gen": 1, "depth": 0, "batch": 1},
        }
        figures = {x: "{:.0%} to {:.0%}".format(*shares(shipped, [poor, recovered], **y)) for x, y in workloads.items()}
    row = recording.model_label(options.model, options.quant) + ", as on an older card" * options.older_card
    table = recording.Recorder("tuning-recovery", METHOD, options.record)
    table.add(row, hardware, figures | {"candidates": str(tried), "seconds": f"{seconds:.0f}"})
    print(table)


if __name__ == "__main__":
    main()
