"""Puts the CPU back end together: lower the model, compile its kernels, pack its weights, and run steps."""

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tenon.backends import step_costs
from tenon.backends.cpu import choices, compiler, lowering, packing, thread_pool
from tenon.backends.cpu import target as targets
from tenon.backends.cpu.ceiling import read_ceiling
from tenon.backends.cpu.host_call import HostCall
from tenon.backends.cpu.lowering import SEGMENT_TOKENS, STEP_OUTPUTS, Operand, Phase, Program, SplitKvScratch, TensorRef
from tenon.backends.cpu.memory import Region
from tenon.backends.cpu.packing import Matrix, Vector
from tenon.backends.passes import plan_buffers
from tenon.backends.tuned import wisdom
from tenon.backends.tuned.keys import BUCKETS, PREFILL, Selection, bucket_of, placement_of, summary
from tenon.core.backend import Backend, PendingResults
from tenon.core.chunk import Chunk, ChunkResult
from tenon.core.ir import ops
from tenon.core.ir.graph import MAIN_PASS, Model, trace
from tenon.core.kv_cache.spec import PAGE_TOKENS, ConvState, Paged, RecurrentState, lay_out
from tenon.core.step_time import StepTime
from tenon.errors import TenonError
from tenon.util import machine, numa
from tenon.util.log import notice, size_text
from tenon.util.maths import ceil_div, round_up

# What a recent core sustains: operations a second in matmuls and in attention, and bytes a second up to the memory's.
MATMUL_RATE, ATTENTION_RATE, READ_RATE, MEMORY_RATE = 150e9, 45e9, 12e9, 100e9
KEY_BLOCK = 32  # as in kernels/kv_cache.h
SMALLER_STEPS = 66, 132  # whole tiles of six tokens, like a full step
# A lone prefill's step grows until reading the weights takes a small share of it, as far as the other limits allow.
READING_SHARE, LEAST_READING_SECONDS, LONGEST_STEP_SECONDS = 0.08, 0.02, 2.5
MOST_PREFILL_TOKENS = 4 * lowering.STEP_TOKENS


def _step_time(model: Model, threads: int, q8_cache: bool) -> StepTime:
    """A prefill that runs alone keeps whole steps, as even those only just pay for reading the weights."""
    matmul = MATMUL_RATE * threads
    rates = step_costs.Rates(matmul, matmul, ATTENTION_RATE * threads, min(READ_RATE * threads, MEMORY_RATE))
    return replace(step_costs.step_time(trace(model), rates, 1 if q8_cache else 2, SMALLER_STEPS), lone_limit=math.inf)


def _prefill_step_tokens(costs: StepTime, step_tokens: int) -> int:
    """Many cores and many experts need larger steps, as each expert gets only a few of a step's tokens."""
    seconds = costs.token * step_tokens
    if costs.weights < LEAST_READING_SECONDS or not seconds:
        return 0
    wanted = math.ceil(costs.weights / (READING_SHARE * seconds))
    return step_tokens * min(wanted, int(LONGEST_STEP_SECONDS / seconds), MOST_PREFILL_TOKENS // step_tokens)


class CpuBackend(Backend):
    device_type = "cpu"
    step_outputs = STEP_OUTPUTS
    usual_tokens = 32768

    def __init__(
        self, model: Model, threads: int | None, selection: Selection | None = None, q8_cache: bool = False
    ) -> None:
        """The tuner gives a `selection`. Otherwise it is what the stored wisdom has for this model."""
        self.usual_target = self._choose_target()
        self.q8_cache = q8_cache
        if q8_cache and any(isinstance(state, Paged) and not state.values for state in model.states):
            notice("Keys that are their own values stay in 16 bits, whatever kv_dtype says.")
        self.step_tokens = lowering.step_tokens(model)
        if len(targets.supported()) == 1:
            notice("Tenon has no kernels for this processor's vector instructions, and uses slower, portable ones.")
        self.given_threads = threads
        self.hardware = choices.hardware(self.usual_target, threads or choices.thread_count())
        entries = wisdom.stored() if selection is None else []
        self.selection = dict(selection or {})
        if entries:
            self.selection = wisdom.select(entries, self.hardware, [choices.weights_key(model, self.usual_target)])
        percent = placement_of(self.selection).get("THREAD_PERCENT", 100)
        self.threads = threads = threads or choices.thread_count(percent)
        self.step_time = _step_time(model, threads, q8_cache)
        self.prefill_step_tokens = _prefill_step_tokens(self.step_time, self.step_tokens)
        self.target, huge_pages = choices.placement(self.usual_target, self.selection)
        places = numa.thread_places(threads)
        if len(set(places)) > 1:  # a thread's streams would lie on several nodes
            self.target = replace(self.target, streams=1)
        self.programs = [
            lowering.lower(model, self.target, name, q8_cache, self.prefill_step_tokens) for name in model.passes
        ]
        self._pass_index = {name: index for index, name in enumerate(model.passes)}
        self._phases = phases = [phase for program in self.programs for phase in program.phases]
        if entries:
            self.selection |= wisdom.select(entries, self.hardware, choices.keys_of(phases).values())

        operands = dict.fromkeys(operand for phase in phases for operand in phase.operands)
        stored = [operand for operand in operands if isinstance(operand, Matrix | Vector)]
        matrices = [operand for operand in stored if isinstance(operand, Matrix)]
        arena_bytes = plan_buffers([[x.buffer for x in phase.operands if isinstance(x, TensorRef)] for phase in phases])
        self._weight_bytes = sum(item.size for item in stored)
        self.packed_weights = {x for matrix in matrices if matrix.is_packed for x in matrix.weights}
        packing.announce_decoded(matrices)
        machine.require_memory(self._weight_bytes + arena_bytes)

        kernels = dict.fromkeys(phase.source for phase in phases)
        self._libraries = compiler.load(
            [*kernels, *(matrix.packer for matrix in matrices), thread_pool.SOURCE], self.target
        )
        weights, self._addresses = packing.load_weights(stored, self._libraries, threads, huge_pages, places)
        self._regions = {"weights": weights, "arena": Region(arena_bytes)}
        self._pool = thread_pool.ThreadPool(
            self._libraries[thread_pool.SOURCE], [self._libraries[text] for text in kernels], threads, STEP_OUTPUTS
        )

        # A page's size is an odd multiple of 4 KiB, or a layer's pages would all fall on the same sets of the cache.
        self.layout, page_bytes = lay_out(model.states, self._paged_bytes, model.max_drafts, model.bidirectional_tokens)
        self.page_bytes = round_up(page_bytes, 4096) | 4096
        self._locations = {state: np.array(locations, np.int64) for state, locations in self.layout.offsets.items()}

    def _choose_target(self) -> targets.Target:
        return targets.choose()

    def spare_bytes(self) -> int:
        return machine.spare_memory()

    def allocate(self, pages: int, context: int) -> None:
        split_bytes = [
            x.segment_bytes for phase in self._phases for x in phase.operands if isinstance(x, SplitKvScratch)
        ]
        self._regions["kv_cache"] = Region(pages * self.page_bytes)
        self._pool.pages = self._regions["kv_cache"].address, self.page_bytes
        self._regions["splits"] = Region(max(split_bytes, default=0) * (context // SEGMENT_TOKENS + 1))
        try:
            self._kernels = self.kernels(self.selection)
        except TenonError as error:
            self.selection, self._kernels = wisdom.give_up(self.selection, error), self.kernels({})
        self._tables: dict[str, list[thread_pool.PhaseTable]] = {}
        self._tables_for(PREFILL)

    def _tables_for(self, bucket: str) -> list[thread_pool.PhaseTable]:
        """Each pass's phase table for a bucket, made on first use so that wisdom does not delay the first token."""
        if bucket not in self._tables:
            own = self._kernels[bucket]
            alike = next((tables for other, tables in self._tables.items() if self._kernels[other] == own), None)
            self._tables[bucket] = alike or [
                self.table((phase, own[phase.source]) for phase in program.phases) for program in self.programs
            ]
        return self._tables[bucket]

    def kernels(self, selection: Selection) -> dict[str, dict[str, ctypes.CDLL]]:
        """For each bucket, the library that stands for each default source."""
        chosen: dict[str, dict[str, str]] = {bucket: {} for bucket in BUCKETS}
        kernel_keys = choices.keys_of(self._phases) if selection else {}
        for text, kernel_key in kernel_keys.items():
            for bucket in BUCKETS:
                if choice := selection.get((kernel_key, bucket)):
                    chosen[bucket][text] = choices.chosen_source(text, choice)
        if missing := {text for texts in chosen.values() for text in texts.values()} - self._libraries.keys():
            loaded = compiler.load(missing, self.target)
            self._pool.make_room(loaded.values())
            self._libraries |= loaded
        defaults = {phase.source for phase in self._phases}
        return {bucket: {x: self._libraries[texts.get(x, x)] for x in defaults} for bucket, texts in chosen.items()}

    def launch(self, chunks: list[Chunk], pass_name: str = MAIN_PASS) -> PendingResults:
        pass_index = self._pass_index[pass_name]
        bucket = bucket_of(sum(len(chunk.tokens) for chunk in chunks))
        results = self.run(self._tables_for(bucket)[pass_index], chunks, pass_index)
        return lambda: results

    def run(self, table: thread_pool.PhaseTable, chunks: list[Chunk], pass_index: int = 0) -> list[ChunkResult]:
        for chunk in chunks:
            for source, destination in chunk.page_copies:
                self._pages[destination] = self._pages[source]
        self._pool.run(table, chunks)
        program, sampled = self.programs[pass_index], self._pool.result
        results: list[ChunkResult] = []
        samples = outputs = rows = 0
        for chunk in chunks:
            outputs += chunk.num_outputs
            rows += len(chunk.tokens)
            if chunk.samplers:
                own = enumerate(chunk.samplers, samples)
                results.append(ChunkResult([sampled(index, sampler.settings.logprobs) for index, sampler in own]))
                samples += chunk.num_outputs
            else:
                results.append(
                    self._result(program, outputs if program.result.outputs_only else rows, chunk.num_outputs)
                )
        return results

    def read_page(self, page: int, data: NDArray[np.uint8]) -> None:
        data[:] = self._pages[page]

    def write_page(self, page: int, data: NDArray[np.uint8]) -> None:
        self._pages[page][:] = data

    def read_conv_state(self, state: ConvState, state_slot: Sequence[int], position: int) -> NDArray[np.float32]:
        page, offset = self._locations[state][position % len(self._locations[state])]
        row: NDArray[np.float32] = (
            self._pages[state_slot[page], offset : offset + 4 * state.width].view(np.float32).copy()
        )
        return row

    def describe(self) -> dict[str, str]:
        return {
            "device": self.device_type,
            **compiler.describe_toolchain(),
            "kernels": f"{self.target.title}, {len({phase.source for phase in self._phases})} for this model",
            "threads": str(self._pool.threads),
            **({"keys and values": "q8_0"} if self.q8_cache else {}),
            "weights": size_text(self._weight_bytes),
            **summary(self.selection),
        }

    def read_ceiling(self, working_set: int | None = None) -> float:
        return read_ceiling(self.target, self._pool.threads, working_set)

    def close(self) -> None:
        self._pool.stop()
        self._tables = {}
        self.programs = []
        self._regions = {}
        self._phases = []
        self._addresses = {}

    def _paged_bytes(self, cache: Paged) -> int:
        """A layer's bytes in a page of the KV cache: see kernels/kv_cache.h."""
        assert cache.stride == 1 or not cache.values
        padded = round_up(cache.dim, self.target.lanes)
        if self.q8_cache and cache.values:
            return cache.heads * PAGE_TOKENS * (cache.dim + padded + 2 * (ceil_div(cache.dim, KEY_BLOCK) + 1))
        return 2 * cache.heads * (PAGE_TOKENS * (cache.dim + padded) if cache.values else cache.page_rows * padded)

    def _address(self, operand: Operand) -> int:
        match operand:
            case TensorRef(buffer, offset):
                return self._regions["arena"].address + buffer.offset + offset
            case Paged() | ConvState() | RecurrentState():
                return int(self._locations[operand].ctypes.data)
            case None:
                return 0
            case SplitKvScratch():
                return self._regions["splits"].address
            case HostCall():
                return operand.address
        return self._addresses[operand]

    def table(
        self,
        kernels: Iterable[tuple[Phase, ctypes.CDLL]],
        between: Callable[[thread_pool.PhaseTable], None] | None = None,
    ) -> thread_pool.PhaseTable:
        """A pass's phases, each with the library that runs it. `between` may add something ahead of each."""
        phases, libraries = zip(*kernels, strict=True)
        table = thread_pool.PhaseTable()
        for phase, library, upcoming in zip(phases, libraries, self._upcoming(phases, libraries), strict=True):
            if between:
                between(table)
            table.add(library, [self._address(x) for x in phase.operands], upcoming)
        return table

    def _upcoming(self, phases: Sequence[Phase], libraries: Sequence[ctypes.CDLL]) -> list[thread_pool.Upcoming]:
        """For each phase, the first matrix that is streamed after it, in this step or the next."""
        found, following = [], thread_pool.NOTHING
        # Walk backwards twice, so that the last kernels prefetch the next step's first weights.
        backwards = list(zip(phases, libraries, strict=True))[::-1]
        for phase, library in backwards + backwards:
            found.append(following)
            if matrix := phase.streams:
                streams = ctypes.c_int64.in_dll(library, "streams").value
                experts = matrix.weights[0].shape[0] if phase.groups else 1
                sizes = streams, matrix.panels // streams // experts, matrix.size // matrix.panels
                following = thread_pool.Upcoming(self._addresses[matrix], self._address(phase.groups), *sizes)
            elif any(isinstance(node.op, ops.Experts) for node in phase.nodes):  # which experts is not known yet
                following = thread_pool.NOTHING
        return found[len(phases) :][::-1]

    @property
    def _pages(self) -> NDArray[np.uint8]:
        return self._regions["kv_cache"].bytes.reshape(-1, self.page_bytes)

    def _result(self, program: Program, stop: int, count: int) -> ChunkResult:
        if not count:
            return ChunkResult()
        tensor, column = program.tensor, program.tensor.offset // 4
        start = tensor.buffer.offset + (stop - count) * tensor.stride
        rows = self._regions["arena"].bytes[start : start + count * tensor.stride]
        matrix = rows.view(np.float32).reshape(count, -1)
        return ChunkResult(rows=matrix[:, column : column + program.result.width].copy())
