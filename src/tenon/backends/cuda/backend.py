"""Runs a model's steps on a GPU: one copy of the step's description, then one replay of its bucket's graph."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tenon import machine
from tenon.backends import passes
from tenon.backends.cuda import batch, fusion
from tenon.backends.cuda.batch import Bucket, Geometry
from tenon.backends.cuda.device import Device, Launch, Recording
from tenon.backends.cuda.kernel import Kernel, specialise
from tenon.backends.cuda.layouts import padded
from tenon.backends.cuda.lowering import Lowering
from tenon.backends.cuda.resident import Resident, head_page_bytes, matrices_of
from tenon.backends.cuda.sampler import DeviceSampler
from tenon.backends.cuda.stages import Program, matrix_types
from tenon.backends.cuda.stateful import Attention
from tenon.backends.cuda.target import Target
from tenon.backends.cuda.tiling import Tuning
from tenon.backends.cuda.weights import half_type, stack_bytes, upload_matrices
from tenon.core.graph import Model, trace
from tenon.core.layout import Paged
from tenon.core.state import pages_for
from tenon.core.step import Backend, Chunk, Result
from tenon.errors import TenonError
from tenon.report import size_text

MAX_GRAPHS = 96
MAX_HEAD = 256
COUNTER_BYTES = 64 << 10
# Left free beside the state: for graphs, cuBLAS's own kernels and other programs.
RESERVED_BYTES, RESERVED_SHARE = 512 << 20, 0.05


class CudaBackend(Backend):
    step_tokens, step_outputs, overlaps = 2048, 256, True

    def __init__(
        self, model: Model, device: Device, threads: int | None, fp8_cache: bool, tuning: Tuning | None = None
    ) -> None:
        """Takes over `device`, and closes it even if loading fails."""
        self._model, self._device = model, device
        self._caches = [state for state in model.states if isinstance(state, Paged)]  # all of them: see coverage.py
        self.usual_tokens = self.step_outputs * model.context  # the most that running requests could hold
        try:
            self._target = target = _target(model, device, fp8_cache, tuning or Tuning())
            self.page_bytes = sum(cache.heads * head_page_bytes(cache, fp8_cache) for cache in self._caches)
            matrices = upload_matrices(device, matrix_types([target.program], target.half), threads or machine.cores())
            self._largest = batch.sections_of(Bucket(self.step_tokens, self.step_outputs, True), target.geometry)
            arrivals = device.allocate(4 * self._largest.split_count * max(_heads(target.program), default=1))
            sampler = DeviceSampler(device, model.vocab, self.step_outputs)
            self._resident = Resident(sampler, matrices, arrivals, device.allocate(COUNTER_BYTES))
            self._resident.upload_small_weights(device, target.program)
            self._prepare_kernels()
        except BaseException:
            device.close()
            raise
        self._graphs: OrderedDict[Bucket, Recording] = OrderedDict()  # least recently used first
        self._turns = itertools.cycle(range(2))
        self._earlier_outputs: list[int] = []

    def _prepare_kernels(self) -> None:
        """Compiles what any step could need, so that no request waits for it, and sizes the arena for the largest."""
        edges = sorted({*self._target.tuning.edges(), self.step_outputs})
        counts = [count for count in edges if count <= self.step_outputs]
        buckets = [Bucket(count, count, False) for count in counts]
        buckets += [Bucket(max(count, 8), 1, True) for count in edges]
        buckets += [Bucket(self.step_tokens, count, True) for count in counts]
        lowerings = [Lowering(self._target, self._resident, bucket) for bucket in buckets]
        launches = [launch for lowering in lowerings for launch in lowering.launches(0)]
        self._device.load([launch.work for launch in launches if isinstance(launch.work, Kernel)])
        self._arena_bytes = max(lowering.arena_bytes for lowering in lowerings)
        self._arena = self._device.allocate(self._arena_bytes)

    def spare_bytes(self) -> int:
        self._device.enter()
        return max(int(self._device.free_bytes() * (1 - RESERVED_SHARE)) - RESERVED_BYTES, 0)

    def allocate(self, pages: int, context: int) -> None:
        device, resident = self._device, self._resident
        device.enter()
        address = device.allocate(max(pages * self.page_bytes, 1))
        for cache in self._caches:
            resident.caches[cache] = address
            address += pages * cache.heads * head_page_bytes(cache, self._target.fp8_cache)
        step_bytes = 4 * (self._largest.tables + (self.step_outputs + 1) * pages_for(context))
        resident.step = device.allocate(step_bytes)
        # While the device works from one slot, the host reads the other's answers and then fills it again.
        self._slots = [(device.allocate_host(step_bytes).view(np.int32), device.fence()) for _ in range(2)]

    def launch(self, chunks: list[Chunk], which: int = 0) -> Callable[[], list[Result]]:
        device, sampler = self._device, self._resident.sampler
        device.enter()
        bucket, slot = batch.bucket_of(chunks), next(self._turns)
        graph, (staged, done) = self._graph(bucket), self._slots[slot]
        words = batch.describe(
            chunks, bucket, self._target.geometry, self._earlier_outputs, sampler.prepare(chunks, slot)
        )
        done.wait()  # over long ago, unless that step's results were never read
        staged[: len(words)] = words
        device.upload(self._resident.step, staged[: len(words)])
        graph.replay()
        done.place()
        self._earlier_outputs = outputs = [0, *itertools.accumulate(chunk.outputs for chunk in chunks)]
        logits = {  # now, as the next step overwrites them
            index: self._logits(outputs[index], chunk.outputs)
            for index, chunk in enumerate(chunks)
            if chunk.outputs and not chunk.samplers
        }

        def results() -> list[Result]:
            device.enter()
            done.wait()
            return [
                [sampler.answer(slot, row, one) for row, one in enumerate(chunk.samplers, outputs[index])]
                or logits.get(index)
                for index, chunk in enumerate(chunks)
            ]

        return results

    def _graph(self, bucket: Bucket) -> Recording:
        if bucket not in self._graphs:
            lowering = Lowering(self._target, self._resident, bucket)
            if lowering.arena_bytes > self._arena_bytes:  # a smaller step's buffers can happen to pack worse
                self._discard_graphs(keep=0)
                smaller, self._arena = self._arena, self._device.allocate(lowering.arena_bytes)
                self._arena_bytes = lowering.arena_bytes
                self._device.free(smaller)
            self._discard_graphs(keep=MAX_GRAPHS - 1)
            self._graphs[bucket] = self._device.record(lowering.launches(self._arena), self._target.tuning.overlapped)
        self._graphs.move_to_end(bucket)
        return self._graphs[bucket]

    def _discard_graphs(self, keep: int) -> None:
        while len(self._graphs) > keep:
            self._graphs.popitem(last=False)[1].discard()

    def _logits(self, first: int, count: int) -> NDArray[np.float32]:
        logits = np.empty((count, padded(self._model.vocab)), np.float32)
        self._device.download(logits, self._resident.sampler.logits + first * logits[0].nbytes)
        return logits[:, : self._model.vocab]

    def describe(self) -> dict[str, str]:
        target, card = self._target, self._device.card
        return {
            "device": "cuda",
            "gpu": f"{card.name} ({card.architecture}, {card.processors} multiprocessors)",
            "kernels": f"NVRTC and cuBLAS; {target.half.name.lower()} products, f32 sums",
            "weights": size_text(sum(map(stack_bytes, self._resident.matrices))),
            "keys and values": "fp8" if target.fp8_cache else "f16",
        }

    def read_ceiling(self) -> float:
        device, repeats, threads = self._device, 20, 256
        device.enter()
        size = min(device.free_bytes() // 2 >> 20, 2048) << 20
        memory, done = device.allocate(size), device.fence()
        read = Launch(specialise("read", threads), (size // (64 * threads), 1), (memory, size // 16, memory))
        seconds = []
        for _ in range(4):
            started = time.perf_counter()
            for _ in range(repeats):
                device.run(read)
            done.place()
            done.wait()
            seconds.append(time.perf_counter() - started)
        device.free(memory)
        return size * repeats / min(seconds)

    def close(self) -> None:
        self._device.close()


def _heads(program: Program) -> list[int]:
    return [s.output.width // s.op.cache.dim for s in program.stages if isinstance(s, Attention)]


def _target(model: Model, device: Device, fp8_cache: bool, tuning: Tuning) -> Target:
    plan = trace(model)
    passes.take_rows_early(plan)
    program = fusion.fuse(plan, tuning.fused)
    caches = [stage.op.cache for stage in program.stages if isinstance(stage, Attention)]
    group = max((heads // cache.heads for heads, cache in zip(_heads(program), caches, strict=True)), default=1)
    dim, tile_queries = max((cache.dim for cache in caches), default=0), 16 * tuning.tile_warps
    if dim > MAX_HEAD or group > tile_queries:
        raise TenonError(
            f"This model has heads of {dim} values, {group} to a KV head, but the GPU's kernels take at most "
            f"{MAX_HEAD} values and {tile_queries} heads. Use device='cpu'."
        )
    spare_splits = max(device.card.processors // max((cache.heads for cache in caches), default=1), 1)
    geometry = Geometry(tile_queries // group, spare_splits, tuning.split_pages)
    return Target(program, device.card, tuning, geometry, half_type(matrices_of(program)), fp8_cache)
