"""Keeps a layer's recently used experts on the GPU, since neighbouring tokens choose many of the same.

The host has all of those experts, so one that is evicted need not travel. The GPU runs the cache by itself: see
kernels/moe_lookup.cu.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tenon.backends.cpu.packing import Matrix
from tenon.backends.cuda.lowering.emitter import Emitter, StatefulOp, TensorRef
from tenon.backends.cuda.offload.mailbox import Mailbox
from tenon.backends.cuda.offload.moving import ENTRY_BYTES, MOVE_BYTES, copy_kernel, repack_kernel
from tenon.backends.cuda.runtime.device import Card, Device
from tenon.backends.cuda.runtime.kernel import Kernel, specialise
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.cuda.runtime.weights import stack_bytes
from tenon.backends.cuda.stateful.host_calls import SelfLowering
from tenon.core.ir.graph import Value
from tenon.formats.weight import Weight

MAX_EXPERTS = 1024  # the threads of a block
MAX_FETCHES = 16  # for a layer in one step
RECENT_STEPS, RECENT_USES = 8, 2  # an expert is in demand if so many of the recent steps chose it
MAX_AGE = 1 << 14
# The bytes that each reads of the host's memory in a second. In steps this short, a Xeon's core reads 5 to 12 GB.
CORE_RATE, PCIE_4_RATE, PCIE_5_RATE = 6.5e9, 22e9, 44e9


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

    def lookup_kernel(self, top_k: int, stride: int, ids_stride: int, routing_stride: int, host_stride: int) -> Kernel:
        return specialise(
            "moe_lookup",
            max(1 << (self.experts - 1).bit_length(), 32),
            experts=self.experts,
            fixed=self.fixed,
            top_k=top_k,
            recent_steps=RECENT_STEPS,
            recent_uses=RECENT_USES,
            max_age=MAX_AGE,
            stride=stride,
            weights_at=padded(top_k),
            ids_stride=ids_stride,
            routing_stride=routing_stride,
            host_stride=host_stride,
        )

    def fetch(self, emit: Emitter, moves: TensorRef, count: int, entries: TensorRef) -> None:
        """Emits the launches that bring experts into their slots, and that put the new `entries` in force."""
        for stack, address in emit.resident.matrices.items():
            for index, slots in enumerate(stack):
                if matrix := self.parts.get(slots):
                    kernel, blocks = repack_kernel(matrix, emit.half(stack), follows_post=True)
                    source = self.pinned[matrix.weights[0]] - self.fixed * matrix.size // (self.experts - self.fixed)
                    emit.call(kernel, (blocks, count), (address + stack_bytes(stack[:index]), source, moves, 0))
        kernel, blocks = copy_kernel(ENTRY_BYTES * self.experts)
        emit.call(kernel, (blocks, 1), (self.entries, entries, 0))
        for slots, table in self.tables.items():
            kernel, blocks = copy_kernel(4 * table.columns)
            emit.call(kernel, (blocks, count), (emit.tensor((slots,)), emit.tensor((table,)), moves))


@dataclass(frozen=True)
class LookUpExperts(SelfLowering):
    """Divides a step's experts between the GPU and the host, and then posts the host's job.

    It takes a `SendToHost`'s output, in which the ids start at `ids_column`, the ids, and the routing weights. It gives
    the GPU's slots, and from the next whole tile on their routing weights.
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
        return [self.ids, self.routing_weights]

    def lower(self, emit: Emitter) -> None:
        cache, mapped = self.op.cache, emit.resident.mapped_buffers["sent"]
        rows, top_k = emit.rows(self.output), self.ids.width
        routed, ids, routing_weights = map(emit.tensor, (self.output, self.ids, self.routing_weights))
        fetches = min(max(int((rows * top_k + 1) * cache.share), 1), MAX_FETCHES) if cache.share else 0
        kernel = cache.lookup_kernel(top_k, routed.stride, ids.stride, routing_weights.stride, padded(self.sent.width))
        moves, entries = emit.scratch(MOVE_BYTES * MAX_FETCHES), emit.scratch(ENTRY_BYTES * cache.experts)
        outputs = routed, moves, entries, mapped.address + 4 * self.op.ids_column
        inputs = cache.entries, ids, routing_weights, emit.real_rows(self.ids), rows, fetches, round(100 * cache.share)
        emit.call(kernel, (1, 1), (*outputs, *inputs))
        self.op.mailbox.post(emit, self.op.subgraph, self.ids)
        if fetches:
            cache.fetch(emit, moves, fetches, entries)
