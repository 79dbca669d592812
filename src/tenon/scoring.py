"""The log-probabilities of a prompt's own tokens, from logits that arrive a step's worth at a time."""

import numpy as np
from numpy.typing import NDArray

from tenon.core.engine import NOT_FINITE
from tenon.core.step import Logprob
from tenon.errors import TenonError


class PromptScores:
    """Keeps a few numbers for each token and never its logits, so a prompt of any length needs little memory."""

    def __init__(self, prompt: list[int], top: int) -> None:
        self.logprobs: list[Logprob] = []  # from the second token on: nothing predicts the first
        self._prompt, self._top = prompt, top

    def add(self, first: int, logits: NDArray[np.float32]) -> None:
        for position, row in enumerate(logits, first + 1):
            if not np.isfinite(row).all():
                raise TenonError(NOT_FINITE)
            shifted = row - row.max()
            logprobs = shifted - np.log(np.exp(shifted).sum())
            token, top = self._prompt[position], [(best, float(logprobs[best])) for best in _best(row, self._top)]
            self.logprobs.append(Logprob(token, float(logprobs[token]), top))


def _best(row: NDArray[np.float32], count: int) -> list[int]:
    """As the samplers rank them: of equal logits, the lower id comes first."""
    if not count:
        return []
    candidates = np.flatnonzero(row >= np.partition(row, -count)[-count])
    best: list[int] = candidates[np.argsort(-row[candidates], kind="stable")[:count]].tolist()
    return best
