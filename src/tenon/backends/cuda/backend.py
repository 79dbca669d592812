"""Runs a model's steps on a GPU: one upload of the batch's description, then one replay of its bucket's CUDA graph."""

import functools
import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tenon.backends.budget import Budget
from tenon.backends.cpu.memory import Region
from tenon.backends.cuda import planning, step_sizes
from tenon.backends.cuda.choices import Choices, TunedLowering, graph_key, hardware, key_of, tuned
from tenon.backends.cuda.fusion.program import matrix_types
from tenon.backends.cuda.lowering.fp8_tiling import TILED_STEPS, fp8_part_tiles, has_fp8_arithmetic
from tenon.backends.cuda.lowering.resident import Resident
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.offload import tables
from tenon.backends.cuda.offload.placement import Placement, fit
from tenon.backends.cuda.runtime import batch
from tenon.backends.cuda.runtime.batch import BatchSpec, Bucket
from tenon.backends.cuda.runtime.buckets import Buckets
from tenon.backends.cuda.runtime.device import Device, GraphBreak, Launch, Type
from tenon.backends.cuda.runtime.draft_queue import DeviceDraftQueue
from tenon.backends.cuda.runtime.fp8_scaling import find_scalings
from tenon.backends.cuda.runtime.kernel import Kernel, specialise
from tenon.backends.cuda.runtime.kv_cache import KVCachePool
from tenon.backends.cuda.runtime.packed_bf16 import PackedMatrices, header_bytes
from tenon.backends.cuda.runtime.piecewise_graph import MappedBuffer, PiecewiseGraph
from tenon.backends.cuda.runtime.sampler import DeviceSampler
from tenon.backends.cuda.runtime.small_scales import with_small_scales
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.cuda.runtime.weights import Stack, stack_bytes, upload_matrices
from tenon.backends.cuda.step_sizes import MAX_PREFILL_STEP_TOKENS, MEMORY_SHARE
from tenon.backends.cuda.trimming import trim
from tenon.backends.tuned import wisdom
from tenon.backends.tuned.keys import Selection, placement_of, summary
from tenon.core.backend import Backend, PendingResults
from tenon.core.chunk import Chunk, ChunkResult, Rows
from tenon.core.ir.graph import MAIN_PASS, MAX_DRAFT_ROWS, Model, Plan
from tenon.core.kv_cache.spec import ConvState, Paged
from tenon.errors import TenonError
from tenon.util import machine
from tenon.util.log import notice, size_text

if TYPE_CHECKING:
    from tenon.backends.cuda.offload.streaming import Streaming

MAX_GRAPHS = 256  # that are kept captured for each pass: more than it has buckets, but the tuner makes others
CEILING_BYTES = 2 << 30  # read to measure the bandwidth: far more than the L2 cache holds
TAIL_SHARE = 1 / 24  # of a long step's launches, which run while the host makes the next step
HEADERS_SHARE = 1 / 20  # the most of the spare memory that packing bf16 matrices may take


class CudaBackend(Backend):
    device_type = "cuda"
    step_tokens = 2048
    step_outputs = 256  # more where the KV cache will hardly miss the memory for their logits
    prefill_step_tokens = 0
    overlaps = True
    survives_fork = False

    def __init__(
        self,
        model: Model,
        device: Device,
        threads: int | None,
        fp8_cache: bool,
        tuning: Tuning | None = None,
        selection: Selection | None = None,
        budget: Budget | None = None,
        returns_rows: bool = True,
        fp8_activations: bool = False,
        compiles_ahead: bool = True,
    ) -> None:
        """Takes over `device`, and closes it even if loading fails. With no `tuning` or `selection`, wisdom rules.

        With a `budget`, the weights that do not fit it stay in the host's memory. Without one, they are an error.
        Without `returns_rows`, no logits are downloaded: nobody reads those of a rank that only follows.
        `fp8_activations` sets that field of any tuning, wisdom's too. The tuner runs few kinds of step, and so does
        without `compiles_ahead`.
        """
        self._returns_rows = returns_rows
        self._compiles_ahead = compiles_ahead
        self._budget = budget or Budget()
        self._host_memory = ExitStack()
        self._budget.devices.append(device)
        self._streaming: Streaming | None = None
        self._model = model
        self._passes = list(model.passes.values())
        self._pass_index = {name: index for index, name in enumerate(model.passes)}
        self._device = device
        self.fp8_cache = fp8_cache
        self.hardware = hardware(device.card, fp8_cache)
        self.choices = Choices(dict(selection or {}))
        try:
            pool = KVCachePool(model, device, fp8_cache)
            self.layout, self.page_bytes = pool.layout, pool.page_bytes
            if budget:
                self._size_steps(budget)
            self.usual_tokens = self.step_outputs * model.context  # the most that running requests could hold
            self._least_step_tokens = batch.bucket_size(model.bidirectional_tokens + self.step_outputs)
            self.step_tokens = max(self.step_tokens, self._least_step_tokens)
            self._largest = Bucket(self.step_tokens, self.step_outputs, mixed=True)
            entries = wisdom.stored() if tuning is None and selection is None else []
            if entries:
                self.choices.selection = wisdom.select(entries, self.hardware, [graph_key(model)])
            tuning = tuned(tuning or Tuning(), placement_of(self.choices.selection))
            tuning = replace(tuning, fp8_activations=True) if fp8_activations else tuning
            self.fp8_activations = has_fp8_arithmetic(device.card, tuning)
            plans = planning.plans_of(model)
            self._targets = planning.targets_of(plans, pool.layout, device.card, tuning)
            if entries:
                kernel_keys = (key_of(fused) for target in self._targets for fused in target.program.fused_ops)
                self.choices.selection |= wisdom.select(entries, self.hardware, kernel_keys)
            self._resident = self._reserve(pool)
            self._load(plans if budget else [], threads or machine.cores())
            if not self._streaming:
                self.step_time = step_sizes.step_time(plans[0], device.card, fp8_cache, self.fp8_activations)
                scheduled = [plan for plan, one in zip(plans, self._passes, strict=True) if not one.is_draft]
                if self._budget.large_steps and all(map(planning.suits_large_steps, scheduled)):
                    self._allow_larger_prefills()
            try:
                self._prepare_kernels()
            except TenonError as error:
                self.choices = Choices(wisdom.give_up(self.choices.selection, error))
                self._prepare_kernels()
        except BaseException:
            self.close()
            raise
        if fp8_cache and "f16" in self._cache_types():
            notice("Keys that are their own values stay in 16 bits, whatever kv_dtype says.")
        # The least recently used comes first.
        self._graphs: OrderedDict[tuple[int, Bucket, Choices, bool], PiecewiseGraph] = OrderedDict()
        self._slot = 0  # of the last step
        self._earlier_outputs: list[int] = []

    def _size_steps(self, budget: Budget) -> None:
        """Sets a step's limits, by the memory that the weights will leave."""
        model, spare = self._model, budget.spare_bytes(self._device)
        room = spare - sum(weight.nbytes for weight in model.weights)
        if room < 0:
            self.step_tokens *= 2  # the host's weights cross the bus once a step, however long that is
        left = room - budget.later_bytes - self._kv_cache_bytes(budget)
        if (outputs := step_sizes.outputs_on_a_small_card(model, spare, left, self.step_outputs)) < self.step_outputs:
            self.step_outputs = outputs
            notice(f"The GPU's memory is tight, so at most {outputs} sequences run at once.")
        elif budget.large_steps:
            cache_bytes = min(room - budget.later_bytes, budget.cache_bytes or room)
            self.step_outputs = step_sizes.most_outputs(model, cache_bytes, self.step_outputs, self.step_tokens)

    def _reserve(self, pool: KVCachePool) -> Resident:
        """Allocates all that stays on the device, but for the matrices and the KV cache."""
        device = self._device
        targets = self._targets
        rows = self.step_tokens
        programs = [target.program for target in targets]
        splits = max(batch.sections_of(self._largest, target.batch_spec).split_count for target in targets)
        heads = [fused.query_heads for program in programs for fused in planning.attentions_of(program)]
        made = [
            self._most_rows(i) * padded(x.result.width) for i, x in enumerate(programs) if not x.result.outputs_only
        ]
        resident = Resident(
            sampler=DeviceSampler(device, self._model.vocab, self.step_outputs),
            pool=pool,
            matrices={},
            arrivals=device.allocate(4 * max(splits * max(heads, default=0), rows, MAX_PREFILL_STEP_TOKENS)),
            token_inputs=device.allocate(size) if (size := self._token_input_bytes(rows)) else 0,
            rows=device.allocate(4 * max(made)) if made else 0,
        )
        resident.upload_small_weights(device, programs)
        return resident

    def _token_input_bytes(self, rows: int) -> int:
        return 4 * rows * max(sum(target.batch_spec.input_widths) for target in self._targets)

    def _load(self, plans: list[Plan], threads: int) -> None:
        """Uploads the matrices. If `plans` are given, what does not fit is offloaded to the host."""
        device = self._device
        resident = self._resident
        whole = self._targets
        types = matrix_types([target.program for target in whole], whole[0].half)
        placement = self._place(plans, types, threads) if plans else None
        if placement:
            from tenon.backends.cuda.offload.host import Host
            from tenon.backends.cuda.offload.streaming import Streaming

            host = self._host_memory.enter_context(closing(Host(plans, placement, threads)))
            self._targets = host.targets_like(whole)
            types = matrix_types([target.program for target in self._targets], whole[0].half)
            resident.upload_small_weights(device, [target.program for target in self._targets])
        resident.matrices |= upload_matrices(
            device, {x: types[x] for x in types if x not in resident.matrices}, threads
        )
        resident.scalings = find_scalings(device, resident.matrices, fp8_part_tiles(self._targets))
        resident.small_scales = set() if placement else with_small_scales(device, resident.matrices)
        packable = [] if placement else planning.packable_matrices(whole)
        if sum(map(header_bytes, packable)) > HEADERS_SHARE * self._budget.spare_bytes(device):
            packable = []
        self._packing = PackedMatrices(device, {x: resident.matrices[x] for x in packable}, whole[0].tuning.pdl)
        self.packed_weights = {weight for stack in self._packing.headers for weight in stack}
        self._map_buffers()
        if placement:
            self._streaming = Streaming(device, host, whole, resident.matrices)

    def _map_buffers(self) -> None:
        sizes = planning.mapped_buffer_sizes(self._targets, self._largest)
        self._resident.mapped_buffers = {name: MappedBuffer(self._device, size) for name, size in sizes.items()}

    def _place(self, plans: list[Plan], types: dict[Stack, Type], threads: int) -> Placement | None:
        """Trims what it takes for the matrices to fit. If that is not enough, says which of them are offloaded."""
        matrices = sum(map(stack_bytes, planning.stacks_of(self._targets)))
        mapped = MappedBuffer(self._device, 1)
        unloaded = replace(self._resident, matrices=defaultdict(int), mapped_buffers=defaultdict(lambda: mapped))

        @functools.cache
        def arena_bytes(rows: int) -> int:
            return TunedLowering(
                self._targets[0], unloaded, replace(self._largest, rows=rows), self.choices
            ).arena_bytes

        def room(budget: Budget, rows: int) -> int:
            """What the matrices and the KV cache can have between them."""
            return budget.spare_bytes(self._device) - budget.later_bytes - 5 * arena_bytes(rows) // 4

        def fits(budget: Budget, rows: int) -> bool:
            return matrices + self._kv_cache_bytes(budget) <= room(budget, rows)

        self._budget, self.step_tokens = trim(self._budget, self.step_tokens, self._least_step_tokens, fits)
        self._largest = replace(self._largest, rows=self.step_tokens)
        spare = room(self._budget, self.step_tokens)
        if not fits(self._budget, self.step_tokens) and not self._device.card.unified_memory:
            self._resident.matrices = tables.move_to_host(self._device, self._targets, types, spare, threads)
        moved = sum(map(stack_bytes, self._resident.matrices))
        return fit(plans, self._targets, spare, self._kv_cache_bytes(self._budget), moved)

    def _kv_cache_bytes(self, budget: Budget) -> int:
        return budget.kv_cache_bytes(self.layout, self.page_bytes, self._model.context)

    def _allow_larger_prefills(self) -> None:
        """Sets `prefill_step_tokens`, if the KV cache will hardly miss the memory that those steps take.

        They give each expert more tokens, and dequantise each matrix less often.
        """
        device, resident, budget = self._device, self._resident, self._budget
        spare = budget.spare_bytes(device) - budget.later_bytes
        needed = self._kv_cache_bytes(budget)
        usual = self._activation_bytes(self.step_tokens)
        affordable = min(MEMORY_SHARE * spare, spare - usual - needed)
        for rows in reversed(range(2 * self.step_tokens, MAX_PREFILL_STEP_TOKENS + 1, self.step_tokens)):
            if self._activation_bytes(rows) - usual <= affordable:
                self.prefill_step_tokens = rows
                self._largest = replace(self._largest, rows=rows)
                self._map_buffers()
                if resident.token_inputs:
                    device.free(resident.token_inputs)
                    resident.token_inputs = device.allocate(self._token_input_bytes(rows))
                return

    def _activation_bytes(self, rows: int) -> int:
        """The memory that a step of so many rows needs."""
        lowering = self._lowering(0, replace(self._largest, rows=rows), self.choices)
        return lowering.arena_bytes + self._token_input_bytes(rows)

    def _most_rows(self, pass_index: int) -> int:
        if self._passes[pass_index].is_draft:
            return min(self.step_outputs, MAX_DRAFT_ROWS)
        return max(self.step_tokens, self.prefill_step_tokens)

    def _prepare_kernels(self) -> None:
        """Compiles what any step could need, so that no request waits for it, and sizes the arena for the largest."""
        kernels = [self._resident.pool.copy_kernel] if self.layout.slot_pages else []
        self._arena_bytes = 1
        more_rows = list(range(self.step_tokens, self.prefill_step_tokens, self.step_tokens))
        if self._resident.scalings:
            more_rows += TILED_STEPS
        if self._streaming:
            more_rows.append(self._streaming.host.most_rows)
        for pass_index, target in enumerate(self._targets if self._compiles_ahead else []):
            most_rows = self._most_rows(pass_index)
            for bucket in planning.edge_buckets(target, most_rows, min(self.step_outputs, most_rows), more_rows):
                for packed in self._forms(bucket):
                    lowering = self._lowering(pass_index, bucket, self.choices, packed)
                    kernels += [launch.work for launch in lowering.launches(0) if isinstance(launch.work, Kernel)]
                    self._arena_bytes = max(self._arena_bytes, lowering.arena_bytes)
        self._device.load(kernels)
        self._arena = self._device.allocate(self._arena_bytes)

    def spare_bytes(self) -> int:
        self._device.enter()
        return max(self._budget.spare_bytes(self._device), 0)

    def allocate(self, pages: int, context: int) -> None:
        self._allocate(pages, context, grows=False)

    def reserve(self, pages: int, context: int) -> None:
        self._allocate(pages, context, grows=True)

    def commit(self, pages: int) -> bool:
        self._device.enter()
        return self._resident.pool.commit(pages)

    def _allocate(self, pages: int, context: int, grows: bool) -> None:
        device, resident = self._device, self._resident
        device.enter()
        resident.pool.allocate(pages, grows)
        step_bytes = 4 * max(batch.most_words(self._largest, target.batch_spec, context) for target in self._targets)
        resident.step = device.allocate(step_bytes)
        # While the device works from one slot, the host reads the other's results and then fills it again.
        sleeps = self._streaming is not None  # the host's threads need the cores
        self._slots = [(device.allocate_host(step_bytes).view(np.int32), device.fence(sleeps)) for _ in range(2)]
        self._nearly_done = self._tail_reached = device.fence(sleeps)
        if self._model.draft_module and self.overlaps:
            self.draft_queue = DeviceDraftQueue(device, resident.step, resident.sampler, context, self._prepare_draft)

    def _prepare_draft(self, chunk: Chunk, pass_name: str) -> tuple[Bucket, BatchSpec, PiecewiseGraph]:
        pass_index = self._pass_index[pass_name]
        bucket = self._buckets(pass_index).of([chunk])
        self._packing.prepare_step(self._is_small(bucket), is_decode=not bucket.has_long_chunks)
        graph = self._graph(pass_index, bucket, self.choices, self._packing.is_packed)
        return bucket, self._targets[pass_index].batch_spec, graph

    def launch(self, chunks: list[Chunk], pass_name: str = MAIN_PASS, choices: Choices | None = None) -> PendingResults:
        """Queues a step. The tuner gives other `choices` than the back end's own."""
        device = self._device
        resident = self._resident
        pass_index = self._pass_index[pass_name]
        batch_spec = self._targets[pass_index].batch_spec
        device.enter()
        sampler = resident.sampler
        bucket = self._buckets(pass_index).of(chunks)
        self._slot = slot = 1 - self._slot
        if choices:  # the tuner's steps come in no natural order
            self._packing.set_form(packed=self._is_small(bucket))
        else:
            self._packing.prepare_step(self._is_small(bucket), is_decode=not bucket.has_long_chunks)
        graph = self._graph(pass_index, bucket, choices or self.choices, self._packing.is_packed)
        staged, done = self._slots[slot]
        done.wait()  # over long ago, unless that step's results were never read
        sampling_params = sampler.prepare(chunks, slot, self._earlier_outputs) if batch_spec.gives_logits else b""
        words = batch.describe(chunks, bucket, batch_spec, self._earlier_outputs, sampling_params)
        if copies := [copy for chunk in chunks for copy in chunk.page_copies]:
            resident.pool.copy(copies)
        if any(batch_spec.input_widths) and (inputs := batch.index_token_inputs(chunks, bucket, batch_spec, words)):
            device.upload(resident.token_inputs, np.concatenate(inputs))
        staged[: len(words)] = words
        device.upload(resident.step, staged[: len(words)])
        outputs = [0, *itertools.accumulate([chunk.num_outputs for chunk in chunks])]
        self._nearly_done = done  # unless the graph marks its tail
        try:
            graph.replay(sum([len(chunk.tokens) for chunk in chunks]) if bucket.mixed else len(chunks), outputs[-1])
        finally:  # the host's part of it may raise
            done.record()
        self._earlier_outputs = outputs
        unsampled = [index for index, chunk in enumerate(chunks) if not chunk.samplers]
        rows = self._rows(pass_index, chunks, unsampled) if self._returns_rows else {}  # the next step overwrites them

        def results() -> list[ChunkResult]:
            device.enter()
            done.wait()
            samples = sampler.results(slot)
            by_chunk = [samples[a:b] for a, b in itertools.pairwise(outputs)] if bucket.mixed else zip(samples)
            made = [ChunkResult(own) for own in by_chunk]
            for index in unsampled:
                made[index] = ChunkResult(rows=rows.get(index))
            return made

        return results

    def launch_sampling(self) -> None:
        if self._resident.sampler.launch_deferred(self._slot):
            _, done = self._slots[self._slot]
            done.record()

    def wait_until_nearly_done(self) -> None:
        self._nearly_done.wait()

    def _mark_tail(self, rows: int, outputs: int) -> None:
        self._tail_reached.record()
        self._nearly_done = self._tail_reached

    def read_page(self, page: int, data: NDArray[np.uint8]) -> None:
        self._device.enter()
        self._resident.pool.read_page(page, data)

    def write_page(self, page: int, data: NDArray[np.uint8]) -> None:
        self._device.enter()
        self._resident.pool.write_page(page, data)

    def read_conv_state(self, state: ConvState, state_slot: Sequence[int], position: int) -> Rows:
        self._device.enter()
        return self._resident.pool.read_conv_state(state, state_slot, position)

    @property
    def device(self) -> Device:
        return self._device

    @property
    def targets(self) -> list[Target]:
        return self._targets

    def lowering(self, chunks: list[Chunk], choices: Choices) -> TunedLowering:
        """The lowering of a batch under some tuning choices, for the tuner to inspect."""
        bucket = self._buckets(0).of(chunks)
        return self._lowering(0, bucket, choices, self._forms(bucket)[-1])

    def _lowering(self, pass_index: int, bucket: Bucket, choices: Choices, packed: bool = False) -> TunedLowering:
        if self._streaming and bucket.rows > self._streaming.host.most_rows:
            return self._streaming.lowering(pass_index, self._resident, bucket, choices)
        resident = replace(self._resident, unit_headers=self._packing.headers) if packed else self._resident
        return TunedLowering(self._targets[pass_index], resident, bucket, choices)

    def capture(self, chunks: list[Chunk], choices: Choices) -> None:
        """Captures a batch's CUDA graph ahead of its launch."""
        self._device.enter()
        bucket = self._buckets(0).of(chunks)
        self._graph(0, bucket, choices, self._forms(bucket)[-1])

    def warm_up(self) -> None:
        """Captures the CUDA graph of every bucket."""
        self._device.enter()
        buckets = [(index, bucket) for index in range(len(self._passes)) for bucket in self.buckets(index)]
        keys = [(index, bucket, self.choices, packed) for index, bucket in buckets for packed in self._forms(bucket)]
        while missing := [key for key in keys if key not in self._graphs]:  # again, if the arena had to grow
            for key in missing:
                self._graph(*key)
        if self._targets[0].batch_spec.gives_logits:
            self._resident.sampler.warm_up()

    def buckets(self, pass_index: int) -> list[Bucket]:
        """Every bucket that a step of a pass can have. An encoder's steps have one chunk."""
        most_rows = self._most_rows(pass_index)
        is_encoder = not (self._targets[pass_index].batch_spec.gives_logits or self._passes[pass_index].is_draft)
        return self._buckets(pass_index).every(most_rows, 1 if is_encoder else min(self.step_outputs, most_rows))

    def _buckets(self, pass_index: int) -> Buckets:
        return Buckets(self._targets[pass_index].batch_spec, self.step_tokens, self.step_outputs)

    def _is_small(self, bucket: Bucket) -> bool:
        """Whether all of a step's bf16 matmuls are matmul.cu, which can read packed matrices."""
        tuning = self._targets[0].tuning
        return bucket.rows <= min(tuning.packed_rows, tuning.mma_dense_tokens)

    def _forms(self, bucket: Bucket) -> tuple[bool, ...]:
        """Whether the bf16 matrices are packed, for each form in which a bucket's step may find them."""
        return (False, True) if self._packing.headers and self._is_small(bucket) else (False,)

    def _graph(self, pass_index: int, bucket: Bucket, choices: Choices, packed: bool = False) -> PiecewiseGraph:
        """The CUDA graph of a pass and a bucket, captured when it is first needed."""
        if (key := (pass_index, bucket, choices, packed)) not in self._graphs:
            assert bucket.rows <= self._most_rows(pass_index)
            lowering = self._lowering(pass_index, bucket, choices, packed)
            if lowering.arena_bytes > self._arena_bytes:  # a smaller step's buffers can happen to pack worse
                self._discard_graphs(keep=0)
                smaller = self._arena
                self._arena = self._device.allocate(lowering.arena_bytes)
                self._arena_bytes = lowering.arena_bytes
                self._device.free(smaller)
            self._discard_graphs(keep=MAX_GRAPHS * len(self._passes) - 1)
            launches, target = lowering.launches(self._arena), lowering.target
            if target.batch_spec.gives_logits and not bucket.outputs:  # so more of its prompt will follow
                launches.insert(int((1 - TAIL_SHARE) * len(launches)), Launch(GraphBreak(self._mark_tail), (1, 1), ()))
            self._graphs[key] = PiecewiseGraph(self._device, launches, target.tuning.pdl)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _discard_graphs(self, keep: int) -> None:
        while len(self._graphs) > keep:
            self._graphs.popitem(last=False)[1].discard()

    def _rows(self, pass_index: int, chunks: list[Chunk], unsampled: list[int]) -> dict[int, Rows]:
        """Downloads a pass's result for the chunks that do not sample, by their index. Neighbours come in one copy."""
        if not (wanted := [index for index in unsampled if chunks[index].num_outputs]):
            return {}
        result = self._targets[pass_index].program.result
        stops = list(itertools.accumulate(x.num_outputs if result.outputs_only else len(x.tokens) for x in chunks))
        counts = [chunks[index].num_outputs for index in wanted]
        shape = sum(counts), padded(result.width)
        is_scoring = result.outputs_only and max(counts) > 1  # malloc would keep tens of MB of such logits for good
        values = Region(4 * math.prod(shape)).bytes.view(np.float32) if is_scoring else np.empty(shape, np.float32)
        rows = values.reshape(shape)
        found: dict[int, Rows] = {}
        runs: dict[int, list[int]] = {}  # their first row here and their stop, by how many rows are left out before
        for index, count, stop in zip(wanted, counts, itertools.accumulate(counts), strict=True):
            found[index] = rows[stop - count : stop, : result.width]
            runs.setdefault(stops[index] - stop, [stop - count, stop])[1] = stop
        for skipped, (first, stop) in runs.items():
            self._device.download(rows[first:stop], self._resident.result(result) + (skipped + first) * rows[0].nbytes)
        return found

    def _cache_types(self) -> list[str]:
        caches = [state for state in self._model.states if isinstance(state, Paged)]
        return sorted({"fp8" if self._resident.pool.is_fp8(cache) else "f16" for cache in caches})

    def describe(self) -> dict[str, str]:
        card = self._device.card
        matmuls = self._targets[0].half.name.lower() + (" and fp8" if self._resident.scalings else "")
        return {
            "device": self.device_type,
            "gpu": f"{card.name} ({card.architecture}, {card.processors} multiprocessors)",
            "kernels": f"NVRTC and cuBLAS; {matmuls} matmuls, f32 sums",
            "weights": size_text(sum(map(stack_bytes, self._resident.matrices))),
            **(self._streaming.host.stats() if self._streaming else {}),
            "keys and values": " and ".join(self._cache_types()) or "none",
            **summary(self.choices.selection),
        }

    def read_ceiling(self, working_set: int | None = None) -> float:
        if self._streaming:
            raise TenonError("Some weights are in the host's memory, so there is no one ceiling.")
        device, threads = self._device, 256
        device.enter()
        size = max(min(device.free_bytes() // 2, working_set or CEILING_BYTES, CEILING_BYTES) >> 20, 1) << 20
        memory = device.allocate(size)
        read = Launch(specialise("read_bandwidth", threads), (size // (64 * threads), 1), (memory, size // 16, memory))
        seconds = device.best_seconds(read, runs=4, repeats=20)
        device.free(memory)
        return size / seconds

    def close(self) -> None:
        if self._streaming:
            self._streaming.host.mailbox.close()
        self._device.close()
        self._host_memory.close()  # after the device, which may be reading it
