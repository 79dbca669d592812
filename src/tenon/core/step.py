"""What the core hands to a back end for one step, and what comes back. Plain lists: the core holds no tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tenon.core.layout import Layout
from tenon.core.sampling import Sampler

NO_TOKEN = -1  # chosen when the logits are not finite


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A prefill, a piece of one and a decode differ only in their length."""

    tokens: list[int]  # on a back end that overlaps, [~i] stands for the choice of chunk i of the step before
    start: int  # the position of the first
    pages: list[int]  # the sequence's pages, from position 0 to the chunk's end at least; read them during `launch`
    outputs: int  # how many of its last rows need logits
    sampler: Sampler | None  # chooses from its one output; None: the logits themselves are returned
    windows: Sequence[list[int]] = ()  # like `pages`, for each window table. Entries behind the window mean nothing.
    slot: Sequence[int] = ()  # its pages of tails and recurrent state. At position 0, what they hold means nothing.
    copies: Sequence[tuple[int, int]] = ()  # (from, to) pages. All of a step's are made in order, before anything else.


@dataclass(frozen=True, slots=True)
class Logprob:
    """A chosen token's log-probability under the model's own distribution, and the likeliest tokens', best first."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]


# For each chunk: a choice if it had a sampler, else its [outputs, vocab] logits, or None if it had no outputs.
Result = tuple[int, Logprob | None] | NDArray[np.float32] | None


class Backend(ABC):
    """Runs one model's steps. Every token id and page number that reaches it is in range."""

    step_tokens: int  # the most rows in a step
    step_outputs: int  # the most rows with logits in a step, and so the most running requests
    page_bytes: int
    layout = Layout()  # by default, one table keeps every layer's whole history
    usual_tokens: int | None = None  # by default the pool holds this many, or one context; None: all spare memory
    overlaps = False  # the next step may be launched before this one's results are read

    @abstractmethod
    def spare_bytes(self) -> int:
        """How much memory the state could take, now that the weights are loaded."""

    @abstractmethod
    def allocate(self, pages: int, context: int) -> None:
        """Called once, before the first step. No sequence will be longer than `context`."""

    @abstractmethod
    def launch(self, chunks: list[Chunk]) -> Callable[[], list[Result]]:
        """Starts a step, and returns the function that waits for its results."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware and the kernels, for people to read."""

    @abstractmethod
    def read_ceiling(self) -> float:
        """Measures how many bytes a second this back end's processor can read from its memory."""

    @abstractmethod
    def close(self) -> None:
        """Gives back threads and memory."""
