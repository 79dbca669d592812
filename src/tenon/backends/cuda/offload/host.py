"""The host's part of a model: a model of its own for the CPU back end, with a pass for each offloaded subgraph."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tenon.backends.cpu import target as cpu_targets
from tenon.backends.cpu.backend import CpuBackend
from tenon.backends.cpu.packing import Matrix
from tenon.backends.cpu.thread_pool import encode
from tenon.backends.cuda.fusion import patterns
from tenon.backends.cuda.fusion.row_ops import F32Matmul
from tenon.backends.cuda.lowering.target import Target
from tenon.backends.cuda.offload.expert_cache import MAX_EXPERTS, ExpertCache
from tenon.backends.cuda.offload.mailbox import MAX_ROWS, Job, Mailbox, job_number
from tenon.backends.cuda.offload.placement import Placement
from tenon.backends.cuda.offload.subgraphs import Split, Subgraph, delegate, subgraphs_in
from tenon.backends.cuda.runtime.batch import bucket_size
from tenon.backends.cuda.runtime.device import Device
from tenon.backends.cuda.runtime.piecewise_graph import MappedBuffer
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.cuda.stateful.dispatch import match_stateful
from tenon.backends.shards import some_rows
from tenon.backends.tuned.keys import bucket_of
from tenon.core.chunk import Chunk, InputKind, TokenInput
from tenon.core.ir.graph import Forward, Plan, model_of_passes
from tenon.formats.weight import Weight
from tenon.util.log import size_text

ROWS_A_WEIGHT = 16  # the CPU multiplies a weight by about so many rows in the time that it would take to cross the bus


class Host(CpuBackend):
    """Holds the offloaded weights, and runs their subgraphs in short steps."""

    def __init__(self, plans: Sequence[Plan], placement: Placement, threads: int) -> None:
        self._summary = placement.summary
        self._kept = dict(placement.kept)
        self._fixed: dict[Weight, int] = {}  # how many of each weight's first experts only the GPU has
        self._slices = functools.cache(_slice_experts)
        self._plans_left: list[Plan] = []
        self.caches: dict[Weight, ExpertCache] = {}
        self.mailbox = Mailbox()
        self._input_widths: list[int] = []
        passes: list[Forward] = []
        use: dict[Weight, float] = {}  # the fraction of each weight that one token reads
        for plan in plans:
            splits = {}
            for subgraph in subgraphs_in(plan, placement.movable):
                if moved := [placement.kept[weight] for weight in subgraph.weights if weight in placement.kept]:
                    cache = self._divide(subgraph, moved[0], placement.cached)
                    use |= dict.fromkeys(subgraph.weights, subgraph.use)
                    splits[subgraph] = Split(moved[0], self.mailbox, len(passes), cache)
                    self._input_widths.append(sum(x.width for x in subgraph.inputs))
                    own_experts = range(self._fixed[subgraph.weights[0]], subgraph.experts)
                    passes.append(subgraph.on_host(own_experts, self._slices))
            self._plans_left.append(delegate(plan, splits, self._slices))
        own = {part: fraction for weight, fraction in use.items() if (part := self.host_part(weight))}
        rows = ROWS_A_WEIGHT * sum(x.nbytes for x in own) / sum(x.nbytes * fraction for x, fraction in own.items())
        self.most_rows = min(bucket_size(int(rows)), MAX_ROWS)  # a longer step is sooner done by the GPU
        super().__init__(model_of_passes(passes, [], [*own], MAX_ROWS), threads)
        self.allocate(1, MAX_ROWS)

    def _divide(self, subgraph: Subgraph, kept: int, cached: float) -> ExpertCache | None:
        """Notes which experts are where. Passes that share a layer share its cache."""
        fixed = kept - int(cached * kept) if subgraph.experts <= MAX_EXPERTS else kept
        self._kept |= dict.fromkeys(subgraph.weights, kept)
        self._fixed |= dict.fromkeys(subgraph.weights, fixed)
        if fixed < kept and subgraph.weights[0] not in self.caches:
            slots, own, target = range(kept), range(fixed, subgraph.experts), self._choose_target()
            parts = {self._slices(x, slots): Matrix((self._slices(x, own),), target) for x in subgraph.weights}
            tables = {self._slices(table, slots): table for table in subgraph.tables}
            self.caches |= dict.fromkeys(subgraph.weights, ExpertCache(subgraph.experts, kept, fixed, parts, tables))
        return self.caches.get(subgraph.weights[0])

    def _choose_target(self) -> cpu_targets.Target:
        return replace(cpu_targets.choose(), packs_bf16=False)  # the GPU reads these panels too

    def targets_like(self, whole: Sequence[Target]) -> list[Target]:
        """The targets of what is left for the GPU, in the types that the `whole` model would have there."""
        targets = []
        routers = {x.weights: x for one in whole for x in one.program.fused_ops if isinstance(x, F32Matmul)}
        for plan, target in zip(self._plans_left, whole, strict=True):
            program = patterns.fuse(plan, match_stateful, target.tuning.fused)
            program.unbounded = {part for weight in target.program.unbounded if (part := self.gpu_part(weight))}
            for fused in program.fused_ops:
                if isinstance(fused, F32Matmul) and (first := routers.get(fused.weights)):  # to share its memory
                    fused.table, fused.small_table = first.table, first.small_table
            targets.append(replace(target, program=program))
        return targets

    def stats(self) -> dict[str, str]:
        weights = size_text(self.memory.nbytes)
        return {"host memory": f"{weights}: {self._summary}", "threads": f"{self.threads}, {self.target.title}"}

    def gpu_part(self, weight: Weight) -> Weight | None:
        """What the GPU keeps of a weight: all of it, its first experts, or nothing."""
        kept = self._kept.get(weight, weight.shape[0])
        return self._slices(weight, range(kept)) if kept else None

    def host_part(self, weight: Weight) -> Weight | None:
        """What the host keeps of a weight: all of it, its last experts, or nothing."""
        return self._slices(weight, range(self._fixed[weight], weight.shape[0])) if weight in self._fixed else None

    @property
    def memory(self) -> NDArray[np.uint8]:
        """The memory that holds all of the host's weights."""
        return self._regions["weights"].bytes

    def offsets(self) -> dict[Weight, int]:
        """Where each weight's panels start in `memory`."""
        return {
            weight: address - self.memory.ctypes.data + Matrix(matrix.weights[:index], self.target).rows * row_bytes
            for matrix, address in self._addresses.items()
            if isinstance(matrix, Matrix) and (row_bytes := matrix.layout.row_bytes(matrix.columns))
            for index, weight in enumerate(matrix.weights)
        }

    def serve(self, device: Device) -> None:
        """Starts to answer the mailbox, with a job ready for each subgraph and number of rows."""
        self.mailbox.sent = sent = MappedBuffer(device, self.most_rows * padded(max(self._input_widths)))
        widest = max(program.result.width for program in self.programs)
        self.mailbox.received = MappedBuffer(device, self.most_rows * padded(widest))

        def step(rows: int, width: int) -> list[Chunk]:
            inputs = [TokenInput(InputKind.EMBEDS, 0, sent.rows(rows, padded(width)))]
            return [Chunk([0] * rows, 0, [], num_outputs=rows, inputs=inputs)]

        counts, jobs = range(1, self.most_rows + 1), {}
        self._messages = {(x, width): encode(step(x, width)) for width in set(self._input_widths) for x in counts}
        for index, program in enumerate(self.programs):
            tensor, width = program.tensor, program.result.width
            for rows in counts:
                table = self._tables_for(bucket_of(rows))[index]
                message = self._messages[rows, self._input_widths[index]]
                work = table.address, table.length, message.address, self._address(tensor)
                jobs[job_number(index, rows)] = Job(*work, rows, width, tensor.stride, padded(width))
        self.mailbox.open(device, self._pool, self.target, jobs)


def _slice_experts(weight: Weight, kept: range) -> Weight:
    return weight if len(kept) == weight.shape[0] else some_rows(weight, np.array(kept))
