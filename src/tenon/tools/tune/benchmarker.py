"""Everything that runs a kernel. In the tuner it lives in a child process, and so takes and returns only plain data."""

import contextlib
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tenon.backends.tuned.keys import (
    BUCKETS,
    EVERY_STEP,
    Choice,
    ChoiceKey,
    KernelKey,
    Parameters,
    Selection,
    placement_of,
)
from tenon.config import EngineConfig
from tenon.core.backend import Backend
from tenon.core.chunk import Chunk, Rows
from tenon.errors import TenonError
from tenon.tools.tune import accuracy
from tenon.tools.tune.accuracy import Accuracy, Logits
from tenon.tools.tune.adapter import BackendAdapter, Outline, Span, timed_pair
from tenon.tools.tune.opening import open_model
from tenon.tools.tune.profile import Profile
from tenon.tools.tune.ratio import Pair
from tenon.tools.tune.steps import Steps, Workload, usual_workloads
from tenon.tools.tune.work import Ceilings

ROUND_SECONDS = 0.015  # of timing, for each call from the parent
PROFILE_STEPS = 3
PROFILE_SECONDS = 0.5
MAX_PROFILE_STEPS = 25


@dataclass(frozen=True)
class Survey:
    name: str
    device: str
    hardware: str
    exact: bool
    folder: Path
    contract: str
    selection: Selection  # that wisdom gives
    weights: KernelKey


class Benchmarker:
    """A loaded model, on which selections are built, checked and timed."""

    def __init__(
        self, config: EngineConfig, seed: int, workloads: Callable[[Backend], list[Workload]] = usual_workloads
    ) -> None:
        name, self._model, adapter = open_model(config)
        self._seed = seed
        self._rng = random.Random()
        self._first_adapter = adapter
        try:
            self.workloads = workloads(adapter.backend)
            steps = Steps(adapter.backend, self._model, self.workloads, seed)
            self._adapters = [(self._at_loading(adapter.selection), adapter, steps)]
        except BaseException:
            adapter.backend.close()
            raise
        facts = adapter.device, adapter.hardware, adapter.exact, adapter.folder, adapter.contract
        self._survey = Survey(name, *facts, adapter.selection, adapter.weights)
        self._defaults: dict[tuple[str, bool], tuple[Logits, Accuracy]] = {}

    def survey(self) -> Survey:
        return self._survey

    def learn_reference(self, kept: Path) -> None:
        """Computes the reference's logits, or reads them from `kept`, where an earlier process left them."""
        if not kept.exists():
            np.save(kept, accuracy.reference_logits(self._model, self._adapters[0][2].text))
        self._reference: Rows = np.load(kept, mmap_mode="r")

    def learn_defaults(self, bucket: str, thorough: bool) -> Accuracy:
        if (bucket, thorough) not in self._defaults:
            placement, adapter, _ = self._adapters[0]
            defaults = {(adapter.weights, EVERY_STEP): Choice(placement)}
            self.compile([(defaults, bucket)], thorough)
            logits = self._logits(defaults, bucket, thorough)
            self._defaults[bucket, thorough] = logits, accuracy.baseline(logits, self._reference)
        return self._defaults[bucket, thorough][1]

    def prepare(self, baseline: Selection, candidates: Sequence[tuple[ChoiceKey, Choice]]) -> list[bool]:
        """Compiles the timed steps of several changes at once. Says of each whether it is worth timing.

        It is not if it runs as the baseline or an earlier one does: many parameters mean nothing at a given shape.
        """
        adapter, steps = self._adapter(baseline)
        timed = {workload.bucket: steps.timed(workload) for workload in self.workloads}

        def outline(selection: Selection, key: ChoiceKey) -> Outline:
            own = [chunks for bucket, chunks in timed.items() if key[1] in (bucket, EVERY_STEP)]
            return tuple(x for chunks in own for x in adapter.outline(selection, chunks, key[0]))

        known = {key: {outline(baseline, key)} for key in dict(candidates)}
        are_new = []
        for key, choice in candidates:
            count = len(known[key])
            known[key].add(outline(baseline | {key: choice}, key))
            are_new.append(len(known[key]) > count)
        with contextlib.suppress(TenonError):  # `build` will say whose fault it is
            adapter.compile([one for outlines in known.values() for one in outlines])
        return are_new

    def compile(self, candidates: Sequence[tuple[Selection, str]], thorough: bool = False) -> None:
        """Compiles all the steps of several selections, each for a bucket, ahead of `build`."""
        adapter, steps = self._adapter(candidates[0][0])
        with contextlib.suppress(TenonError):
            own = [(one, x) for one, bucket in candidates for x in self._steps(steps, bucket, thorough)]
            adapter.compile([adapter.outline(*step) for step in own])

    def build(self, selection: Selection, bucket: str, thorough: bool | None) -> None:
        """Builds the timed step, and unless `thorough` is None, those of the check too."""
        adapter, steps = self._adapter(selection)
        for chunks in self._steps(steps, bucket, thorough):
            adapter.runner(selection, chunks)

    def check(self, selection: Selection, bucket: str, thorough: bool) -> Accuracy:
        defaults, usual = self._defaults[bucket, thorough]
        return accuracy.compare(self._logits(selection, bucket, thorough), defaults, usual, self._reference)

    def kernel_pairs(self, ab_pair: tuple[Selection, Selection], kernel_key: KernelKey, bucket: str) -> list[Pair]:
        adapter, steps = self._adapter(ab_pair[0])
        return _round(lambda: adapter.kernel_pairs(ab_pair, kernel_key, steps.timed(self._workload(bucket)), self._rng))

    def share_weights(self, ab_pair: tuple[Selection, Selection]) -> bool:
        return self._at_loading(ab_pair[0]) == self._at_loading(ab_pair[1])

    def load(self, ab_pair: tuple[Selection, Selection]) -> None:
        """Loads both sides' weights ahead of `step_pairs`, whose time is limited."""
        for variant in ab_pair:
            self._adapter(variant, keep=ab_pair)

    def step_pairs(self, ab_pair: tuple[Selection, Selection], bucket: str) -> list[Pair]:
        """Times whole steps as generation runs them: with sampling, and without timers."""
        adapters = [self._adapter(variant, keep=ab_pair) for variant in ab_pair]
        tokens = adapters[0][1].timed(self._workload(bucket))  # every `Steps` numbers its pages alike
        timers = [adapter.timer(variant, tokens) for variant, (adapter, _) in zip(ab_pair, adapters, strict=True)]
        return _round(lambda: [timed_pair(timers, self._rng)])

    def profiles(self, selections: Sequence[Selection]) -> list[list[Profile]]:
        """For each workload, a profile of each selection. They take turns, so that they can be compared."""
        adapters = [self._adapter(selection, keep=selections) for selection in selections]
        profiles = []
        for workload in self.workloads:
            measured: list[list[list[Span]]] = [[] for _ in selections]
            end = time.monotonic() + PROFILE_SECONDS * len(selections)
            while len(measured[0]) < (MAX_PROFILE_STEPS if time.monotonic() < end else PROFILE_STEPS):
                chunks = adapters[0][1].timed(workload)
                for index in self._rng.sample(range(len(selections)), len(selections)):
                    measured[index].append(adapters[index][0].spans(selections[index], chunks))
            profiles.append([Profile(workload, steps) for steps in measured])
        return profiles

    def ceilings(self) -> Ceilings:
        return self._first_adapter.ceilings()

    def stubs(self, kernel_key: KernelKey) -> dict[str, list[str]]:
        _, adapter, steps = self._adapters[0]
        choices = {bucket: self._survey.selection.get((kernel_key, bucket), Choice()) for bucket in BUCKETS}
        return {
            bucket: adapter.stubs(kernel_key, x, steps.timed(self._workload(bucket))) for bucket, x in choices.items()
        }

    def close(self) -> None:
        for _, adapter, _ in self._adapters:
            adapter.backend.close()

    def _workload(self, bucket: str) -> Workload:
        return next(workload for workload in self.workloads if workload.bucket == bucket)

    def _steps(self, steps: Steps, bucket: str, thorough: bool | None) -> list[list[Chunk]]:
        return [steps.timed(self._workload(bucket)), *(() if thorough is None else steps.checked(bucket, thorough))]

    def _logits(self, selection: Selection, bucket: str, thorough: bool) -> Logits:
        adapter, steps = self._adapter(selection)
        positions = []
        rows = []
        for chunks in steps.checked(bucket, thorough):
            positions += [at for chunk in chunks for at in range(chunk.end - chunk.num_outputs, chunk.end)]
            rows += [result.rows for result in adapter.runner(selection, chunks)() if result.rows is not None]
        return Logits(np.array(positions), np.concatenate(rows))

    def _at_loading(self, selection: Selection) -> Parameters:
        return self._first_adapter.at_loading(placement_of(selection))

    def _adapter(self, selection: Selection, keep: Sequence[Selection] = ()) -> tuple[BackendAdapter, Steps]:
        """The adapter for a selection's placement. Each is a copy of the weights, so unwanted ones are closed first."""
        wanted = self._at_loading(selection)
        for placement, adapter, steps in self._adapters:
            if placement == wanted:
                return adapter, steps
        for unwanted in [x for x in self._adapters[1:] if x[0] not in map(self._at_loading, keep)]:
            self._adapters.remove(unwanted)
            unwanted[1].backend.close()
        adapter = self._first_adapter.reopened({(self._first_adapter.weights, EVERY_STEP): Choice(wanted)})
        self._adapters.append((wanted, adapter, Steps(adapter.backend, self._model, self.workloads, self._seed)))
        return self._adapters[-1][1:]


def _round(measure: Callable[[], list[Pair]]) -> list[Pair]:
    end, pairs = time.monotonic() + ROUND_SECONDS, measure()
    while time.monotonic() < end:
        pairs += measure()
    return pairs
