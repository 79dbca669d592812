"""All that the core asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from tenon.core.chunk import Chunk, ChunkResult, Rows
from tenon.core.ir.graph import MAIN_PASS
from tenon.core.kv_cache.spec import CacheLayout, ConvState
from tenon.core.step_time import StepTime
from tenon.formats.weight import Weight

PendingResults = Callable[[], list[ChunkResult]]  # waits for a launched step, and returns a result for each chunk


class DraftQueue(ABC):
    """Drafts for the lone chunk of the step that was launched last, without waiting for that step.

    It names tokens that are still on the device by negative numbers, which that request's next chunks may hold. Each of
    such a chunk's samplers counts the draft tokens up to its own row in its penalties.
    """

    @abstractmethod
    def start(self, verified: int) -> int:
        """Starts a draft after a step that verifies so many of the last. Names the last token that it will accept."""

    @abstractmethod
    def launch(self, chunk: Chunk, pass_name: str) -> list[int]:
        """Queues a pass, which is moved back by the draft tokens that the step rejects. Names its samples."""

    @abstractmethod
    def read(self, pending: Sequence[int]) -> list[int]:
        """A draft's first tokens, once the step that verifies them has ended."""


class Backend(ABC):
    """Runs one model's steps. Every token id and page number that reaches it is in range."""

    device_type: str  # "cpu", "cuda" or "reference"
    step_tokens: int  # the most tokens in a step
    prefill_step_tokens = 0  # if prefills fill it, a step may have a multiple of `step_tokens`, up to this
    step_time = StepTime()
    step_outputs: int  # the most outputs in a step, and so the most running requests
    page_bytes: int
    layout = CacheLayout()  # by default, one block table holds every layer's keys and values
    usual_tokens: int | None = None  # by default the KV cache holds this many, or one context; None: all spare memory
    overlaps = False  # the next step may be launched before this one's results are read
    draft_queue: DraftQueue | None = None  # once the KV cache is made
    packed_weights: Collection[Weight] = ()  # the bf16 weights that a decode step reads in 12 bits
    survives_fork = True  # a child process can go on using it

    @abstractmethod
    def spare_bytes(self) -> int:
        """How much memory the KV cache could take, now that the weights are loaded."""

    @abstractmethod
    def allocate(self, pages: int, context: int) -> None:
        """Makes the KV cache. Called once, before the first step. No sequence will be longer than `context`."""

    def reserve(self, pages: int, context: int) -> None:
        """In place of `allocate`, for a pool that grows: a page need have memory only once it is committed."""
        self.allocate(pages, context)

    def commit(self, pages: int) -> bool:
        """Gives memory to so many of the first pages. False if there is too little."""
        return True

    @abstractmethod
    def launch(self, chunks: list[Chunk], pass_name: str = MAIN_PASS) -> PendingResults:
        """Starts a step through one of the model's passes."""

    def warm_up(self) -> None:  # noqa: B027
        """Does now whatever a first step of some size would otherwise wait for."""

    def launch_sampling(self) -> None:  # noqa: B027
        """Follows an overlapped `launch`, once the samplers have seen the tokens that were pending in it.

        Until then, a back end runs the model, but holds back each output whose sampler `must_observe` them.
        """

    def wait_until_nearly_done(self) -> None:  # noqa: B027
        """Waits until what is left of an overlapped step takes about as long as making the next."""

    def require_alive(self) -> None:  # noqa: B027
        """Raises TenonError if a process that it depends on has ended. Any thread may call it."""

    def read_page(self, page: int, data: NDArray[np.uint8]) -> None:
        """Fills `data` from a page that no step is writing. Any thread may call it, and it waits for no step."""
        raise NotImplementedError

    def write_page(self, page: int, data: NDArray[np.uint8]) -> None:
        """Fills a page, after the steps that have been launched."""
        raise NotImplementedError

    def read_conv_state(self, state: ConvState, state_slot: Sequence[int], position: int) -> Rows:
        """The row of a conv state for `position`, as the steps so far have left it."""
        raise NotImplementedError

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The hardware and the kernels, for people to read."""

    @abstractmethod
    def read_ceiling(self, working_set: int | None = None) -> float:
        """Measures how many bytes a second this back end's processor can read from its memory.

        With a `working_set`, it reads only so many bytes again and again, which its caches may partly hold.
        """

    @abstractmethod
    def close(self) -> None:
        """Gives back threads and memory."""
