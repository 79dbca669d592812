"""What the back end asks of a GPU. `driver.py` is the real one, and the tests have one that runs on the CPU."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from numpy.typing import NDArray

from tenon.backends.cuda.runtime.kernel import Kernel


class Type(IntEnum):
    """The element type of activations. The numbers are those of `Type` in kernels/common.cuh."""

    F32 = 0
    F16 = 1
    BF16 = 2
    FP8_LINES = 3  # with scales, for FP8 matmuls alone: see kernels/fp8_activations.cuh

    @property
    def size(self) -> int:
        return {Type.F32: 4, Type.FP8_LINES: 1}.get(self, 2)


@dataclass(frozen=True)
class Card:
    """What the kernels' tilings need to know of a GPU."""

    name: str
    architecture: str  # such as "sm_90"
    processors: int  # streaming multiprocessors (SMs)
    block_shared_bytes: int  # the most shared memory that one block can have
    unified_memory: bool = False  # its memory is the host's, as on a DGX Spark or a Jetson

    @property
    def is_hopper_or_later(self) -> bool:
        return int(self.architecture.removeprefix("sm_")) >= 90

    @property
    def has_fp8(self) -> bool:
        return int(self.architecture.removeprefix("sm_")) >= 89

    @property
    def has_warpgroups(self) -> bool:
        return self.architecture == "sm_90"


@dataclass(frozen=True)
class Gemm:
    """A cuBLAS GEMM: output[tokens, rows] = input[tokens, columns] times matrix[rows, columns] transposed.

    Strides count values.
    """

    tokens: int
    rows: int
    columns: int
    half: Type  # of the input and the matrix. FP8_LINES stands for bare codes, in plain rows.
    output: Type
    output_stride: int
    matrix_stride: int
    input_stride: int
    adds: bool = False  # to what the output holds
    # Only in FP8:
    batch: int = 1  # so many GEMMs, whose matrices lie one after another
    factor: float = 1  # of the product


@dataclass(frozen=True)
class ExternalCall:
    """Work that another library queues, given the stream's handle and then the launch's arguments."""

    queue: Callable[..., None]


@dataclass(frozen=True)
class GraphBreak:
    """Work for the host between two CUDA graphs, given the step's rows and outputs. See piecewise_graph.py."""

    work: Callable[[int, int], None]


Work = Kernel | Gemm | ExternalCall | GraphBreak


@dataclass(frozen=True)
class Launch:
    """Work with its grid and its arguments. Those of a `Gemm` are (output, matrix, input)."""

    work: Work
    grid: tuple[int, int]
    arguments: Sequence[int]  # addresses and counts, in the order of the kernel's `Args`


class Device(ABC):
    """One stream of work, and the memory that it uses. Calls are queued in order, and return before they are done."""

    card: Card

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """The bytes that `allocate` has given, and that are not yet freed."""

    @abstractmethod
    def enter(self) -> None:
        """Lets the calling thread use the device."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> int:
        """The address of new memory, all zero."""

    def reserve(self, size: int) -> int:
        """The address of a range that has no memory until `commit`, or 0 if the device cannot do that."""
        return 0

    def commit(self, address: int, size: int) -> bool:
        """Gives memory, which holds anything, to part of a reserved range. False if there is too little."""
        raise NotImplementedError

    @abstractmethod
    def free(self, address: int) -> None:
        """Frees memory, once the queue is done."""

    @abstractmethod
    def allocate_host(self, size: int) -> NDArray[Any]:
        """Pinned memory of the host's, which kernels can reach at the same address."""

    @abstractmethod
    def pin(self, data: NDArray[Any]) -> int:
        """Lets kernels read whole pages of the host's memory until the device closes.

        Returns their address there, or 0 if the system refuses.
        """

    @abstractmethod
    def upload(self, address: int, data: NDArray[Any]) -> None:
        """Copies to the device. Pinned `data` is read when the queue gets there, any other at once."""

    @abstractmethod
    def download(self, data: NDArray[Any], address: int) -> None:
        """Waits for the queue, and fills `data`."""

    def read(self, data: NDArray[Any], address: int) -> None:
        """Fills `data` from memory that the queue does not write, without waiting for it. Any thread may call it."""
        self.download(data, address)

    @abstractmethod
    def load(self, kernels: Sequence[Kernel]) -> None:
        """Compiles kernels ahead of their first use."""

    @abstractmethod
    def run(self, launch: Launch) -> None: ...

    @abstractmethod
    def capture(self, launches: Sequence[Launch], pdl: bool) -> "CudaGraph":
        """Captures a CUDA graph. With `pdl`, programmatic dependent launch, a kernel may start before the last ends."""

    @abstractmethod
    def fence(self, sleeps: bool = False) -> "Fence":
        """A fence at which a thread waits by spinning, unless it `sleeps`."""

    @abstractmethod
    def close(self) -> None: ...

    def best_seconds(self, launch: Launch, runs: int, repeats: int) -> float:
        """What one launch takes, in the fastest of several runs of `repeats` in a row."""
        done, seconds = self.fence(), []
        for _ in range(runs):
            started = time.perf_counter()
            for _ in range(repeats):
                self.run(launch)
            done.record()
            done.wait()
            seconds.append(time.perf_counter() - started)
        return min(seconds) / repeats


@dataclass(frozen=True)
class CudaGraph:
    """A captured sequence of launches."""

    replay: Callable[[], None]
    discard: Callable[[], None]


@dataclass(frozen=True)
class Fence:
    """A CUDA event."""

    record: Callable[[], None]  # at the end of the queue
    wait: Callable[[], None]  # until the queue has reached where it was last recorded
