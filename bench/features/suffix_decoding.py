"""Suffix decoding beside n-gram lookup, and its cost where nothing repeats.

    python -m bench.features.suffix_decoding gains MODEL [--workload editing]
    python -m bench.features.suffix_decoding cost MODEL

The exit status is 1 if it gains nothing over n-gram lookup, or costs over 2%.
"""

import argparse
import random
import statistics
import sys
import time
from collections import defaultdict
from itertools import product, takewhile
from operator import eq

import tenon
from bench import recording
from bench.features.speculation import WORKLOADS, ids_of, timed
from bench.gpu.speculation import VerifyEveryDraft
from tenon.core.kv_cache.spec import PAGE_TOKENS
from tenon.core.request import Request
from tenon.core.speculative.draft_length import DraftLengthPolicy
from tenon.core.speculative.drafters import NgramDrafter
from tenon.core.speculative.speculator import Draft, Drafter, Proposal, Speculator
from tenon.llm import runtime_of
from tenon.util.suffixes import CLIENT_TOKENS, EDIT_TOKENS, LONG_COPY, RESUME_BONUS, SUFFIX_SIZES, text_of

MOST_COST = 0.02
NOISE_TOKENS, TURN_STEPS = 1024, 8
GAINS_METHOD = (
    "Tokens/s, and in brackets tokens a step, in greedy replies to the same prompts. N-gram lookup copies from the "
    "one best place in the request's own tokens, up to 15 of them. The two take turns on one model. The last column "
    "has tokens a step if every draft token is verified, as pays where memory and not arithmetic sets a step's time."
)
COST_METHOD = (
    f"The share of decode speed that is lost in replies of {NOISE_TOKENS:,} uniformly random tokens, after "
    f"{CLIENT_TOKENS:,} such tokens of earlier replies: over all steps, in turns of {TURN_STEPS} with the drafter and "
    "without."
)


class Lookup:
    """The place where a text last ended as it does now, or where a long copy goes on after an edit."""

    def __init__(self) -> None:
        self.text = ""
        self.matched = self.source = self._left_at = 0

    def extend(self, new: str) -> None:
        self.text = text = self.text + new
        copied = sum(takewhile(bool, map(eq, new, text[self.source :]))) if self.matched else 0
        if self.matched + copied >= LONG_COPY:
            self._left_at = self.source + copied
        found = [(size, at + size) for size in SUFFIX_SIZES if (at := text.rfind(text[-size:], 0, -1)) >= 0]
        stop = min(self._left_at + EDIT_TOKENS, len(text) - 1)
        for size in SUFFIX_SIZES if self._left_at else ():
            if (at := text.find(text[-size:], max(self._left_at - size, 0), stop)) >= 0:
                found.append((size + RESUME_BONUS, at + size))
        self.matched, self.source = max(found, default=(0, 0))


class LookupDrafter(Drafter):
    """The baseline: the drafter that suffix decoding replaced."""

    name = "n-gram lookup"
    max_drafts = 15

    def __init__(self) -> None:
        self._lookups: dict[Request, Lookup] = defaultdict(Lookup)

    def propose(self, drafts: list[Draft]) -> list[Proposal | None]:
        return [self._propose(draft, self._lookups[draft.request]) for draft in drafts]

    def _propose(self, draft: Draft, lookup: Lookup) -> Proposal | None:
        tokens, index = draft.request.tokens, len(draft.proposals)
        if index == 0:
            lookup.extend(text_of(tokens[len(lookup.text) :]))
        if not lookup.matched:
            return None
        matched = lookup.matched + index
        return Proposal(tokens[lookup.source + index % (len(tokens) - lookup.source)], matched / (matched + 3))

    def on_finish(self, request: Request) -> None:
        self._lookups.pop(request, None)

    def reset(self) -> None:
        self._lookups.clear()


def speculator_of(llm: tenon.LLM) -> Speculator:
    [speculator] = (one for one in runtime_of(llm).engine.extensions if isinstance(one, Speculator))
    return speculator


def rates(
    llm: tenon.LLM, workload: str, policy: type[DraftLengthPolicy], rounds: int, options: argparse.Namespace
) -> list[tuple[float, float]]:
    """(tokens a second, tokens a step) with n-gram lookup, and with suffix decoding. Each round has new drafters."""
    speculator, backend = speculator_of(llm), runtime_of(llm).engine.backend
    names = "n-gram lookup", "suffix decoding"
    policies = {name: policy(backend.overlaps) for name in names}
    replies: dict[str, list[tenon.Completion]] = {name: [] for name in names}
    seconds = dict.fromkeys(names, 0.0)
    for _ in range(rounds):
        drafters = LookupDrafter(), NgramDrafter(backend.layout.max_drafts)
        for prompt, (name, drafter) in product(WORKLOADS[workload], zip(names, drafters, strict=True)):
            speculator.drafter, speculator.policy = drafter, policies[name]
            own, taken = timed(llm, [prompt] if isinstance(prompt, str) else prompt, options)
            replies[name] += own
            seconds[name] += taken
    if options.device == "cpu" and ids_of(replies["n-gram lookup"]) != ids_of(replies["suffix decoding"]):
        sys.exit("A reply changed with its drafter.")  # a GPU's last bits depend on the size of a step
    tokens = {name: sum(len(reply.token_ids) - 1 for reply in own) for name, own in replies.items()}
    steps = {name: tokens[name] - sum(reply.accepted_tokens for reply in own) for name, own in replies.items()}
    return [(tokens[name] / seconds[name], tokens[name] / steps[name]) for name in names]


def gains(llm: tenon.LLM, workload: str, options: argparse.Namespace) -> tuple[dict[str, str], float]:
    """One workload's row, and how many times faster suffix decoding is."""
    (_, before), (_, after) = rates(llm, workload, VerifyEveryDraft, 1, options)  # which warms up too
    lookup, suffix = rates(llm, workload, DraftLengthPolicy, options.rounds, options)
    gain = suffix[0] / lookup[0]
    cells = {
        "n-gram lookup": f"{lookup[0]:.1f} ({lookup[1]:.2f})",
        "suffix decoding": f"{suffix[0]:.1f} ({suffix[1]:.2f})",
        "gain": f"{gain:.2f}x",
        "with every draft verified": f"{before:.2f} to {after:.2f} ({after / before:.2f}x)",
    }
    return cells, gain


def cost(llm: tenon.LLM, replies: int) -> float:
    """The share of its speed that a reply which never repeats itself loses to the drafter."""
    runtime, speculator = runtime_of(llm), speculator_of(llm)
    engine, vocab = runtime.engine, runtime.loaded.model.vocab
    earlier = Request([0], 0)
    earlier.tokens += random.Random(0).choices(range(vocab), k=CLIENT_TOKENS)
    speculator.drafter.on_finish(earlier)
    both = [one for one in engine.extensions if one is not speculator], list(engine.extensions)
    costs = []
    for seed in range(replies):
        stream = llm.stream("Once", max_tokens=NOISE_TOKENS + 2, temperature=1e6, seed=seed, ignore_eos=True)
        next(stream)
        seconds = [0.0, 0.0]
        for turn in range(NOISE_TOKENS // TURN_STEPS):
            side = (turn + turn * TURN_STEPS // PAGE_TOKENS) % 2  # or one side would start every page, which is slow
            engine.extensions = both[side]
            started = time.perf_counter()
            for _ in range(TURN_STEPS):
                engine.advance()
            seconds[side] += time.perf_counter() - started
        stream.close()
        costs.append(1 - seconds[0] / seconds[1])
    print("Each reply's cost:", *(f"{one:.1%}" for one in costs))
    return statistics.median(costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["gains", "cost"])
    parser.add_argument("model")
    parser.add_argument("--quant")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="by default, editing and the tool loop")
    parser.add_argument("--rounds", type=int, default=8, help="through each workload, for the gains")
    parser.add_argument("--replies", type=int, default=5, help="for the cost, which is their median")
    parser.set_defaults(max_tokens=128, temperature=0)
    recording.add_flag(parser)
    options = parser.parse_args()
    label, misses = recording.model_label(options.model, options.quant), []
    with tenon.LLM(options.model, options.device, options.quant, 2048, draft="ngram", cache_bytes=10**9) as llm:
        hardware = recording.hardware_of(runtime_of(llm).engine.backend.describe())
        if options.part == "cost":
            table = recording.Recorder("suffix-cost", COST_METHOD, options.record)
            table.add(label, hardware, {"cost": f"{(share := cost(llm, options.replies)):.1%}"})
            misses += [f"It costs over {MOST_COST:.0%}."] if share > MOST_COST else []
        else:
            table = recording.Recorder("suffix-gains", GAINS_METHOD, options.record)
            for workload in options.workload or ["editing", "tool loop"]:
                cells, gain = gains(llm, workload, options)
                table.add(f"{label}, {workload}", hardware, cells)
                misses += [f"It gains nothing in {workload}."] if gain <= 1 else []
    print(table)
    sys.exit("\n".join(misses) or None)


if __name__ == "__main__":
    main()
