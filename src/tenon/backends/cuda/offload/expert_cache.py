"""Keeps a layer's recently used experts on the GPU, since neighbouring tokens choose many of the same.

The host has all of those experts, so one that is evicted need not travel. The GPU runs the cache by itself: see
kernels/moe_lookup.cu.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tenon.backends.cpu.packing import Matrix
from tenon.backends.cuda.lowering.emitter import Emitter, StatefulOp, TensorRef
from tenon.backends.cuda.offload.mailbox import Mailbox, job_number
from tenon.backends.cuda.offload.moving import MOVE_BYTES, copy_kernel, repack_kernel
from tenon.backends.cuda.runtime.device import Card, Device
from tenon.backends.cuda.runtime.kernel import Kernel, specialise
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.cuda.runtime.weights import stack_bytes
from tenon.backends.cuda.stateful.host_calls import SelfLowering
from tenon.core.ir.graph import Value
from tenon.formats.weight import Weight
from tenon.util.maths import next_power_of_two

MAX_EXPERTS = 1024  # the threads of a block
MAX_FETCHES = 16  # for a layer in one step
RECENT_STEPS, RECENT_USES = 8, 2  # an expert is in demand if so many of the recent steps chose it
MAX_AGE = 1 << 14
# The bytes that each reads of the host's memory in a second. In steps this short, a Xeon's core reads 5 to 12 GB.
CORE_RATE, PCIE_4_RATE, PCIE_5_RATE = 8e9, 22e9, 44e9


def bus_share(card: Card, threads: int) -> float:
    """The share of the missing experts that the bus can bring while the CPU runs the others."""
    bus = PCIE_5_RATE if card.is_hopper_or_later else PCIE_4_RATE
    return bus / (bus + CORE_RATE * threads)


@dataclass(eq=False)
class ExpertCache:
    """The GPU has slots for `kept` of a layer's experts, at first the lowest. The host lacks the `fixed` lowest."""

    experts: int
    kept: int
    fixed: int
    parts: dict[Weight, Matrix] = field(default_factory=dict)  # for each weight's slots, the host's experts
    tables: dict[Weight, Weight] = field(default_factory=dict)  # for each table's slots, the whole table of biases
    entries: int = 0  # the address of a `CacheEntry` for each expert
    share: float = 0  # see `bus_share`
    pinned: Mapping[Weight, int] = field(default_factory=dict)  # the addresses of the host's experts

    def start(self, device: Device, pinned: Mapping[Weight, int], share: float) -> None:
        """With a `share` of 0, nothing is ever fetched."""
        self.pinned, self.share = pinned, share
        entries = np.array([(x if x < self.kept else -1, MAX_AGE, 0, 0) for x in range(self.experts)], np.int32)
        self.entries = device.allocate(entries.nbytes)
        device.upload(self.entries, entries)

    def lookup_kernel(self, top_k: int, **strides: int) -> Kernel:
        return specialise(
            "moe_lookup",
            max(next_power_of_two(self.experts), 32),
            experts=self.experts,
            fixed=self.fixed,
            top_k=top_k,
            recent_steps=RECENT_STEPS,
            recent_uses=RECENT_USES,
            max_age=MAX_AGE,
            weights_at=padded(top_k),
            **strides,
        )

    def fetch(self, emit: Emitter, moves: TensorRef, count: int) -> None:
        """Emits the launches that bring experts into their slots."""
        own = [(stack, index) for stack in emit.resident.matrices for index, x in enumerate(stack) if x in self.parts]
        for stack, index in own:
            matrix, address = self.parts[stack[index]], emit.resident.matrices[stack] + stack_bytes(stack[:index])
            kernel, blocks = repack_kernel(matrix, emit.half(stack), leader=(stack, index) == own[0])
            source = self.pinned[matrix.weights[0]] - self.fixed * matrix.size // (self.experts - self.fixed)
            emit.call(kernel, (blocks, count), (address, source, moves, 0))
        for slots, table in self.tables.items():
            kernel, blocks = copy_kernel(4 * table.columns)
            emit.call(kernel, (blocks, count), (emit.tensor((slots,)), emit.tensor((table,)), moves))


@dataclass(frozen=True)
class LookUpExperts(SelfLowering):
    """Divides a step's experts between the GPU and the host, and posts the host's job.

    It takes the job's inputs, in which the ids start at `ids_column`, the ids, and the routing weights. It gives the
    GPU's slots, and from the next whole tile on their routing weights.
    """

    cache: ExpertCache
    ids_column: int
    mailbox: Mailbox
    subgraph: int

    def fuse(self, output: Value, inputs: Sequence[Value]) -> StatefulOp:
        sent, ids, routing_weights = inputs
        return _LookUp(output, self, sent, ids, routing_weights)


@dataclass(eq=False)
class _LookUp(StatefulOp):
    op: LookUpExperts
    sent: Value
    ids: Value
    routing_weights: Value

    def reads(self) -> Sequence[Value]:
        return [self.sent, self.ids, self.routing_weights]

    def lower(self, emit: Emitter) -> None:
        op, cache = self.op, self.op.cache
        rows, top_k = emit.rows(self.output), self.ids.width
        routed, sent, ids, routing_weights = map(emit.tensor, (self.output, *self.reads()))
        fetches = min(max(int((rows * top_k + 1) * cache.share), 1), MAX_FETCHES) if cache.share else 0
        kernel = cache.lookup_kernel(
            top_k,
            stride=routed.stride,
            ids_stride=ids.stride,
            routing_stride=routing_weights.stride,
            input=sent.type,
            input_stride=sent.stride,
            sent_width=self.sent.width,
            sent_stride=padded(self.sent.width),
            sent_ids_at=op.ids_column,
        )
        moves = emit.scratch(MOVE_BYTES * MAX_FETCHES)
        outputs = routed, moves, cache.entries, op.mailbox.sent.address, op.mailbox.address
        counts = rows, fetches, round(100 * cache.share), job_number(op.subgraph, 1)
        emit.call(kernel, (1, 1), (*outputs, sent, ids, routing_weights, emit.real_rows(self.ids), *counts))
        if fetches:
            cache.fetch(emit, moves, fetches)
