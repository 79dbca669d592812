"""The host's side of sampling on the GPU: the kernels' launches, their parameters, and their results.

Most outputs are sampled at the end of their step's CUDA graph. But a mask depends on the token before, which in an
overlapped step the host has not yet seen. Such outputs are deferred: the host reads that token and makes their masks
while the device runs the model, and then queues the same kernels once more, for them alone.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.backends.cuda.runtime.batch import bucket_size
from tenon.backends.cuda.runtime.device import CudaGraph, Device, Launch
from tenon.backends.cuda.runtime.kernel import specialise
from tenon.backends.cuda.runtime.sampling_data import STEP_BYTES, DeviceBuffer, Masks, Staging, Tables
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.core.chunk import TOKEN_LOGPROB, Chunk, Sample
from tenon.core.sampling import MAX_LOGPROBS, SETTINGS, TOKEN_BYTES, Sampler, Sampling
from tenon.util.maths import ceil_div

# As in kernels/sampling.cuh. A step's are filled in a field at a time, which leaves little for Python to do by row.
PARAMS = np.dtype(
    [
        ("output", "<i8"),
        ("settings", f"V{SETTINGS.size}"),
        *((name, "<i8") for name in ("bias", "counts", "recent", "allowed")),
        *((name, "<i4") for name in ("row", "position", "recent_size")),
        *((name, "<i2") for name in ("pending", "more_pending")),
    ]
)
Params = NDArray[np.void]
OUTPUT_BYTES = (1 + MAX_LOGPROBS) * TOKEN_LOGPROB.size
WORKSPACE_BYTES = 24 * 1024 + 16
DRAFT_PLACES = 32  # for a token and its drafts. `sampled_tokens` has a step's, and two more of draft_queue.py's.
CHUNK_WARPS, THRESHOLD_WARPS = 8, 16
ENOUGH_BLOCKS = 4096  # to keep a card busy. Beyond these, each takes more of its row.

_UNUSED = Sampler(Sampling(), [], 1)  # stands in a row that nothing is sampled from


class _Slot:
    """What the host keeps of a step until its results are read."""

    def __init__(self, device: Device, outputs: int) -> None:
        self.results = device.allocate_host(outputs * OUTPUT_BYTES)  # the kernels write straight to it
        self.blank_params = np.zeros(outputs, PARAMS)
        self.blank_params["row"] = np.arange(outputs)
        self.blank_params["output"] = self.results.ctypes.data + OUTPUT_BYTES * np.arange(outputs)
        self.staging = Staging(device)
        self.logprobs: list[int | None] = []  # for each output, how many of the best
        self.deferred: tuple[Params, list[Sampler]] | None = None


class DeviceSampler:
    """Samples on the GPU, with two slots that steps take in turn."""

    def __init__(self, device: Device, vocab: int, outputs: int) -> None:
        self._device = device
        self._vocab = vocab
        self._outputs = outputs
        self._chunk = 32 * ceil_div(vocab, 32 * 1024)  # of the vocabulary: whole warps, and at most 1,024 chunks
        self.logits = device.allocate(4 * outputs * padded(vocab))
        self.sampled_tokens = device.allocate(4 * max(outputs, 3 * DRAFT_PLACES))
        self._scores = device.allocate(4 * outputs * padded(vocab))
        self._workspaces = device.allocate(outputs * WORKSPACE_BYTES)
        self._arrivals = device.allocate(4 * outputs)
        self._slots = [_Slot(device, outputs) for _ in range(2)]
        self._tables = Tables(device, vocab, self._chunk * CHUNK_WARPS)
        self._masks = Masks(device)
        self._recents = DeviceBuffer(device, STEP_BYTES)
        self.last_params = np.zeros(0, PARAMS)  # what they point to lasts until the next step
        self._deferred_graphs: dict[int, CudaGraph] = {}
        self._deferred_params = device.allocate(bucket_size(outputs) * PARAMS.itemsize)

    def launches(self, outputs: int, params: int) -> list[Launch]:
        """The sampler's three launches. `params` is the address of so many `SamplingParams`."""
        arguments = self.logits, self._scores, params, self._workspaces, self._arrivals, self.sampled_tokens
        by_chunk = min(ceil_div(self._vocab, self._chunk * CHUNK_WARPS), ceil_div(ENOUGH_BLOCKS, outputs)), outputs

        def launch(name: str, warps: int, grid: tuple[int, int]) -> Launch:
            kernel = specialise(
                name,
                32 * warps,
                vocab=self._vocab,
                stride=padded(self._vocab),
                chunk=self._chunk,
                max_logprobs=MAX_LOGPROBS,
                span_tokens=self._chunk * CHUNK_WARPS,
                workspace_bytes=WORKSPACE_BYTES,
            )
            return Launch(kernel, grid, arguments)

        return [
            launch("process_logits", CHUNK_WARPS, by_chunk),
            launch("top_k_top_p", THRESHOLD_WARPS, (outputs, 1)),
            launch("sample", CHUNK_WARPS, by_chunk),
        ]

    def prepare(self, chunks: list[Chunk], slot: int, earlier_outputs: list[int]) -> bytes:
        """The `SamplingParams` of each of a step's outputs. Uploads the tables and masks that they point to.

        The last step that had this slot must have ended. `earlier_outputs` has, for each chunk of the step before, the
        index of its output.
        """
        own = self._slots[slot]
        own.staging.reset()
        samplers = [one for chunk in chunks for one in chunk.samplers or [_UNUSED] * chunk.num_outputs]
        own.logprobs = [one.settings.logprobs for one in samplers]
        self.last_params = params = own.blank_params[: len(samplers)].copy()
        params["settings"] = np.frombuffer(b"".join([one.packed for one in samplers]), PARAMS["settings"])
        counts = np.array([chunk.num_outputs for chunk in chunks])
        stops = np.array([chunk.start + len(chunk.tokens) + chunk.noise_offset for chunk in chunks])
        params["position"] = (stops - counts.cumsum()).repeat(counts) + params["row"]
        if _UNUSED in samplers:
            params["output"][[one is _UNUSED for one in samplers]] = 0
        own.deferred = None
        if not any(one.follows_reply or one.bias or one.allowed is not None for one in samplers):
            return params.tobytes()

        firsts = np.array([chunk.tokens[0] for chunk in chunks]).repeat(counts).tolist()
        if deferred := [row for row, one in enumerate(samplers) if one.must_observe and firsts[row] < 0]:
            own.deferred = params.take(deferred), [samplers[row] for row in deferred]
            params["output"][deferred] = 0
            if len(deferred) == len(samplers):
                return params.tobytes()
        if pending := [row for row, one in enumerate(samplers) if one.penalised and firsts[row] < 0]:
            params["pending"][pending] = [~earlier_outputs[~firsts[row]] for row in pending]
        elif (lone := chunks[0].tokens)[-1] < 0 <= lone[0] and samplers[0].penalised:  # its drafts were queued
            params["pending"][1:], params["more_pending"][1:] = lone[1], range(len(lone) - 1)
        for row in deferred:
            samplers[row] = _UNUSED
        self._adjust(params, samplers, own.staging)
        return params.tobytes()

    def launch_deferred(self, slot: int) -> bool:
        """Queues the sampling of the outputs that `prepare` deferred, and says whether there were any."""
        own = self._slots[slot]
        if own.deferred is None:
            return False
        (params, samplers), own.deferred = own.deferred, None
        self._adjust(params, samplers, own.staging)
        outputs = bucket_size(len(samplers))
        own.staging.upload(self._deferred_params, params.tobytes().ljust(outputs * PARAMS.itemsize, b"\0"))
        self._deferred_graph(outputs).replay()
        return True

    def warm_up(self) -> None:
        """Captures the CUDA graphs for every number of deferred outputs."""
        for outputs in {bucket_size(count) for count in range(1, self._outputs + 1)}:
            self._deferred_graph(outputs)

    def _deferred_graph(self, outputs: int) -> CudaGraph:
        if outputs not in self._deferred_graphs:
            launches = self.launches(outputs, self._deferred_params)
            self._deferred_graphs[outputs] = self._device.capture(launches, pdl=True)
        return self._deferred_graphs[outputs]

    def results(self, slot: int) -> list[Sample]:
        """For each output of a step that has ended, its token, and its logprobs if they were asked for."""
        own = self._slots[slot]
        counts = own.logprobs

        def column(dtype: str) -> list[Any]:
            """The start of each output."""
            return list(np.ndarray(len(counts), dtype, own.results.data, strides=OUTPUT_BYTES).tolist())

        if counts.count(None) == len(counts):
            return list(zip(column("<i4"), itertools.repeat(None)))
        packed = {count: column(f"V{(1 + count) * TOKEN_LOGPROB.size}") for count in set(counts) if count is not None}
        rows = enumerate(zip(column("<i4"), counts, strict=True))
        return [(token, None if count is None else packed[count][row]) for row, (token, count) in rows]

    def _adjust(self, params: Params, samplers: list[Sampler], staging: Staging) -> None:
        """Fills in what adjusts each sampler's logits, and uploads that."""
        tables = {"bias": [one.bias for one in samplers], "counts": [one.counts for one in samplers]}
        if tables := {name: own for name, own in tables.items() if any(own)}:
            self._tables.keep(set(itertools.chain(*tables.values())), staging)
            for name, own in tables.items():
                params[name] = [*map(self._tables.addresses.__getitem__, own)]
        masks = [one.allowed for one in samplers]
        if any(mask is not None for mask in masks):
            params["allowed"] = self._masks.addresses(masks, staging)
        if any(recents := [one.recent for one in samplers]):
            sizes, joined = np.array([*map(len, recents)]), b"".join(recents)
            self._recents.require(len(joined))
            staging.upload(self._recents.address, joined)
            params["recent"] = self._recents.address + sizes.cumsum() - sizes
            params["recent_size"] = sizes // TOKEN_BYTES
