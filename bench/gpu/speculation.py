"""Times a step that drafts some tokens and checks them, beside a plain decode step of the same model.

    python -m bench.gpu.speculation [shape:qwen3.8-27b] [--depths 128 8192]
    python -m bench.gpu.speculation shape:qwen3-8b --draft shape:qwen3-8b-dflash --drafts 7

Random weights say nothing about acceptance, so these are step costs, and the speed is for a simulated acceptance. The
plain step is that of the model without its drafter, with the next step queued before the last is read. The exit status
is 1 if a dense model's drafting step costs over 1.35 plain ones with its MTP module, or 1.3 with another drafter.
"""

import argparse
import contextlib
import statistics
import sys
import time
from typing import Any
from unittest import mock

import numpy as np

import tenon
from bench import recording
from tenon.core.ir import ops
from tenon.core.ir.graph import trace
from tenon.core.speculative.draft_length import DraftLengthPolicy
from tenon.core.speculative.queued import QueuedLengthPolicy, QueuingSpeculator
from tenon.llm import runtime_of

MOST_MTP_COST, MOST_COST, ACCEPTANCE = 1.35, 1.3, 0.75
METHOD = (
    "A step that drafts tokens and verifies them, beside a plain decode step: 3 by the model's MTP module, unless a "
    "drafter is named. A request with a grammar or an image has its drafts pass through the host. Random weights say "
    "nothing about acceptance, so the last column is simulated: each draft token is right with a probability of "
    f"{ACCEPTANCE}, if all before it are."
)
WARM_UP_STEPS, STEPS, STEPS_TIMED_TOGETHER = 8, 64, 4
REPLY_TOKENS = 8 * (WARM_UP_STEPS + STEPS + 2)


class VerifyEveryDraft(DraftLengthPolicy):
    """Drafts in every step and verifies every draft token, however few are accepted. It still takes time to decide."""

    def chance(self, confidence: float) -> float:
        return ACCEPTANCE

    def is_due(self, *arguments: Any) -> bool:
        super().is_due(*arguments)
        return True

    def is_worth_more(self, *arguments: Any) -> bool:
        super().is_worth_more(*arguments)
        return True

    def choose(self, rows: int, spare: int, drafts: list[list[float]], spent: float) -> list[int]:
        super().choose(rows, spare, drafts, spent)
        return [len(chances) for chances in drafts]


class QueueEveryDraft(QueuedLengthPolicy):
    """The same for a lone request."""

    def length(self, most: int) -> int:
        super().length(most)
        return most


def step_seconds(llm: tenon.LLM, depth: int) -> tuple[float, int]:
    """The median step after a prompt of `depth` tokens, and how many draft tokens the timed steps verified."""
    runtime = runtime_of(llm)
    engine = runtime.engine
    prompt = np.random.default_rng(depth).integers(runtime.loaded.model.vocab, size=depth).tolist()
    stream = llm.stream(prompt, max_tokens=REPLY_TOKENS, temperature=1, ignore_eos=True)
    next(stream)
    for _ in range(WARM_UP_STEPS):
        engine.advance()
    drafted_before = engine.stats().drafted_tokens
    steps = []
    for _ in range(STEPS // STEPS_TIMED_TOGETHER):
        started = time.perf_counter()
        for _ in range(STEPS_TIMED_TOGETHER):
            engine.advance()
        steps.append((time.perf_counter() - started) / STEPS_TIMED_TOGETHER)
    stream.close()
    return statistics.median(steps), engine.stats().drafted_tokens - drafted_before


def drafting_seconds(llm: tenon.LLM, depth: int, drafts: int, queued: bool) -> float:
    """The median step with drafts, which are `queued` behind each step, or else pass through the host."""
    engine = runtime_of(llm).engine
    [speculator] = (one for one in engine.extensions if isinstance(one, QueuingSpeculator))
    speculator.policy, speculator.lengths = VerifyEveryDraft(engine.backend.overlaps), QueueEveryDraft()
    with contextlib.nullcontext() if queued else mock.patch.object(speculator, "is_lone", lambda requests: False):
        step, drafted = step_seconds(llm, depth)
    if drafted < 0.9 * drafts * STEPS:  # a snapshot cuts a few short
        sys.exit(f"Only {drafted} draft tokens were verified in {STEPS} steps, so their time means nothing.")
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="shape:qwen3.8-27b")
    parser.add_argument("--draft", default="mtp")
    parser.add_argument("--drafts", type=int, default=3, help="tokens a step")
    parser.add_argument("--quant")
    parser.add_argument("--depths", type=int, nargs="+", default=[128, 8192])
    recording.add_flag(parser)
    options = parser.parse_args()
    arguments = {"device": "cuda", "quant": options.quant, "context": max(options.depths) + 2 * REPLY_TOKENS}
    with tenon.LLM(options.model, draft=None, **arguments) as llm:
        plain = {depth: step_seconds(llm, depth)[0] for depth in options.depths}
        hardware = recording.hardware_of(runtime_of(llm).engine.backend.describe())
        is_dense = not any(isinstance(node.op, ops.Experts) for node in trace(runtime_of(llm).loaded.model).nodes)
    table = recording.Recorder("gpu-speculation", METHOD, options.record)
    costs = []
    with tenon.LLM(options.model, draft=options.draft, draft_tokens=options.drafts, **arguments) as llm:
        for depth in options.depths:
            step, through_host = (drafting_seconds(llm, depth, options.drafts, queued) for queued in (True, False))
            tokens = sum(ACCEPTANCE**count for count in range(1 + options.drafts))
            costs.append(step / plain[depth])
            figures = {
                "plain step, ms": f"{1e3 * plain[depth]:.2f}",
                "with drafts, ms": f"{1e3 * step:.2f}",
                "cost in plain steps": f"{costs[-1]:.2f}",
                "through the host": f"{through_host / plain[depth]:.2f}",
                "simulated tokens/s": f"{tokens / step:,.0f} ({tokens / costs[-1]:.2f}x)",
            }
            drafter = "" if options.draft == "mtp" else f", {options.drafts} by {options.draft.rpartition('-')[2]}"
            label = recording.model_label(options.model, options.quant)
            table.add(f"{label}{drafter}, depth {depth:,}", hardware, figures)
    print(table)
    target = MOST_MTP_COST if options.draft == "mtp" else MOST_COST
    if is_dense and max(costs) > target:
        sys.exit(f"A drafting step costs {max(costs):.2f} plain ones, and the target is {target}.")


if __name__ == "__main__":
    main()
