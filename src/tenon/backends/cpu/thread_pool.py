"""The Python side of kernels/thread_pool.c: its threads, its table of phases, and a step's message and results."""

import ctypes
import itertools
import os
import struct
from array import array
from collections.abc import Iterable, Sequence
from ctypes import c_int, c_int64, c_void_p
from typing import NamedTuple

import numpy as np

from tenon.backends.cpu.compiler import source
from tenon.backends.cpu.memory import Region
from tenon.core.chunk import TOKEN_LOGPROB, Chunk, Sample
from tenon.core.sampling import ENTRY, MAX_LOGPROBS, TOKEN_BYTES, Sampler
from tenon.errors import TenonError
from tenon.util import numa
from tenon.util.maths import round_up

SOURCE = source("thread_pool.c")
MAX_PHASES = 2**16 - 1  # what a queue can name
# As in kernels/step.h.
SAMPLER = struct.Struct("Q4P2d7i4f0Q")
ADDRESS = struct.Struct("ii")
OUTPUT_BYTES = (1 + MAX_LOGPROBS) * TOKEN_LOGPROB.size


class Upcoming(NamedTuple):
    """Weights that threads should fetch as they wait: see kernels/thread_pool.c."""

    weights: int = 0
    groups: int = 0
    streams: int = 0
    panels: int = 0
    panel_bytes: int = 0


NOTHING = Upcoming()


class PhaseTable:
    """The phases of a step, as the pool reads them."""

    def __init__(self) -> None:
        self.words, self.length = array("Q"), 0
        self._operands: list[array[int]] = []

    def add(self, kernel: ctypes.CDLL, operands: Sequence[int], upcoming: Upcoming = NOTHING) -> None:
        if self.length == MAX_PHASES:
            raise TenonError("This model has too many layers for the CPU back end. Check its configuration.")
        self._operands.append(array("Q", operands))
        functions = [ctypes.cast(function, c_void_p).value or 0 for function in (kernel.count_tasks, kernel.run_task)]
        self.words.extend([*functions, _address(self._operands[-1]), *upcoming])
        self.length += 1

    @property
    def address(self) -> int:
        return _address(self.words)


class Message(NamedTuple):
    """A step's chunks, as the pool reads them. Inputs that are contiguous f32 are read only when the step runs."""

    words: "array[int]"
    samplers: bytes
    buffers: list[object]  # what the words point to

    @property
    def address(self) -> int:
        return _address(self.words)


class ThreadPool:
    def __init__(self, library: ctypes.CDLL, kernels: Sequence[ctypes.CDLL], threads: int, samples: int) -> None:
        self.threads, self._library = threads, library
        self._scratch_bytes = self._process = 0
        self.make_room(kernels)
        self._results = array("i", bytes(samples * OUTPUT_BYTES))
        library.start_pool.argtypes = c_void_p, c_int, c_void_p, c_int64, c_int
        library.stop_pool.argtypes = (c_void_p,)
        library.run_step.argtypes = c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int, c_void_p
        library.set_pages.argtypes = c_void_p, c_void_p, c_int64
        self.places = numa.thread_places(threads)
        self.pages = (0, 0)  # the address and size of the KV cache's pages, to be set before the first step

    def make_room(self, kernels: Iterable[ctypes.CDLL]) -> None:
        """Gives each thread the scratch memory that these kernels need."""
        needed = round_up(max(c_int64.in_dll(one, "scratch_bytes").value for one in kernels) + 64, 4096)
        if needed > self._scratch_bytes:
            self.stop()
            self._scratch_bytes = needed
            self._scratch = Region(self.threads * needed)

    def run(self, table: PhaseTable, chunks: list[Chunk]) -> None:
        """Runs a step in one native call, during which other Python threads run."""
        message = encode(chunks)
        samplers = message.samplers, len(message.samplers) // SAMPLER.size, _address(self._results)
        self._library.run_step(self._running(), table.address, table.length, message.address, *samplers)

    def native_entry(self) -> tuple[int, int]:
        """For native code that runs steps in place of `run`: the address of `run_step`, and its first argument."""
        return ctypes.cast(self._library.run_step, c_void_p).value or 0, self._running()

    def _running(self) -> int:
        if self._process != os.getpid():  # the first step, or the first after a fork, which threads do not survive
            self._start()
        return self._state.address

    def result(self, index: int, logprobs: int | None) -> Sample:
        """The token and the logprobs of the last step's `index`th sampler."""
        first = index * OUTPUT_BYTES // 4
        if logprobs is None:
            return self._results[first], None
        return self._results[first], self._results[first : first + 2 * (1 + logprobs)].tobytes()

    def stop(self) -> None:
        process, self._process = self._process, 0
        if process == os.getpid():
            self._library.stop_pool(self._state.address)

    def _start(self) -> None:
        self._state = Region(c_int64.in_dll(self._library, "pool_bytes").value)
        self._library.set_pages(self._state.address, *self.pages)
        arguments, error = (self._state.address, self.threads, self._scratch.address, self._scratch_bytes), 0
        try:
            for end, place in enumerate(self.places, 1):
                with numa.confined(place):
                    error = error or self._library.start_pool(*arguments, end)
        finally:  # even if Ctrl-C arrives here, the threads are running and must be stopped one day
            self._process = os.getpid()
        if error:
            self.stop()
            raise TenonError(f"Cannot start {self.threads} threads: {os.strerror(error)}. Ask for fewer.")

    def __del__(self) -> None:
        """Threads must not outlive the memory that they wait on."""
        if getattr(self, "_process", 0):
            self.stop()


def encode(chunks: list[Chunk]) -> Message:
    message = [len(chunks)]
    samplers = b""
    outputs = 0
    buffers: list[object] = []
    for chunk in chunks:
        block_tables = chunk.state_slot, chunk.block_table, *chunk.window_tables
        *starts, size = itertools.accumulate(map(len, block_tables), initial=len(block_tables))
        counts = size, len(chunk.checkpoints), len(chunk.bidirectional), len(chunk.inputs)
        message += (
            chunk.start,
            len(chunk.tokens),
            chunk.num_outputs,
            chunk.num_drafts,
            *counts,
            *chunk.tokens,
            *starts,
        )
        for pages in block_tables:
            message += pages
        for position, state_slot in chunk.checkpoints:
            message += position, 1, *state_slot  # like block tables that have only a state slot
        for span in chunk.bidirectional:
            message += span.start, span.stop
        for kind, first, rows in chunk.inputs:
            buffers.append(values := np.ascontiguousarray(rows, np.float32))
            message += kind, first, *values.shape, *ADDRESS.unpack(struct.pack("P", values.ctypes.data))
        for output, (position, sampler) in enumerate(chunk.samplers_by_position(), outputs):
            samplers += _sampler_record(sampler, position, output)
        outputs += chunk.num_outputs
    return Message(array("i", message), samplers, buffers)


def _sampler_record(sampler: Sampler, position: int, output: int) -> bytes:
    """A `Sampler` of kernels/step.h. It points to the sampler's own tables and mask."""
    settings, tables = sampler.settings, (sampler.bias, sampler.counts, sampler.recent)
    return SAMPLER.pack(
        sampler.seed,
        *[ctypes.cast(ctypes.c_char_p(table), c_void_p).value if table else 0 for table in tables],
        0 if sampler.allowed is None else sampler.allowed.ctypes.data,
        settings.presence_penalty,
        settings.frequency_penalty,
        len(sampler.bias) // ENTRY.itemsize,
        len(sampler.counts) // ENTRY.itemsize,
        len(sampler.recent) // TOKEN_BYTES,
        output,
        position,
        sampler.top_k,
        -1 if settings.logprobs is None else settings.logprobs,
        sampler.temperature,
        settings.top_p,
        settings.min_p,
        settings.repetition_penalty,
    )


def _address(words: "array[int]") -> int:
    return words.buffer_info()[0]
