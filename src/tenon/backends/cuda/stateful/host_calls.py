"""The fused ops whose work is not a kernel of ours: Python's on the host, or an all-reduce."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tenon.backends.cuda.fusion.row_ops import IDENTITY
from tenon.backends.cuda.lowering.emitter import Emitter, StatefulOp, TensorRef
from tenon.backends.cuda.lowering.row_emitter import RowEmitter
from tenon.backends.cuda.runtime.device import ExternalCall, GraphBreak, Type
from tenon.backends.cuda.runtime.piecewise_graph import MappedBuffer
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.core.chunk import Rows
from tenon.core.ir.graph import Op, Value


class SelfLowering(Op):
    """An op that only plans with offloaded weights have."""

    def fuse(self, output: Value, inputs: Sequence[Value]) -> StatefulOp:
        raise NotImplementedError


@runtime_checkable
class OnDevice(Protocol):
    """A change to rows that can also be queued on a stream, and so needs no graph break."""

    def queue(self, stream: int, address: int, count: int) -> None:
        """Queues the change of `count` values of f32, in place."""


@dataclass(eq=False)
class HostCall(StatefulOp):
    """Runs `change` in place, on the step's real rows."""

    source: Value
    change: Callable[[Rows], None]

    def reads(self) -> Sequence[Value]:
        return [self.source]

    @property
    def mapped_buffer(self) -> str | None:
        return None if isinstance(self.change, OnDevice) else "call"

    def lower(self, emit: Emitter) -> None:
        assert isinstance(emit, RowEmitter)
        rows, width = emit.rows(self.output), self.output.width
        if isinstance(self.change, OnDevice):
            tensor = emit.buffer(rows, width, Type.F32)
            copy_to(emit, tensor, self.source)
            emit.call(ExternalCall(self.change.queue), (1, 1), (tensor, rows * tensor.stride))
        else:
            mapped = emit.resident.mapped_buffers["call"]
            tensor = tensor_in(mapped, width)
            copy_to(emit, tensor, self.source)

            def call(rows: int, outputs: int) -> None:
                mapped.written.record()
                mapped.written.wait()
                self.change(mapped.rows(outputs if self.output.outputs_only else rows, width))

            emit.call(GraphBreak(call), (1, 1), ())
        emit.map(self.output, IDENTITY, [tensor])


def tensor_in(mapped: MappedBuffer, width: int) -> TensorRef:
    return TensorRef(None, mapped.address, Type.F32, padded(width))


def copy_to(emit: Emitter, tensor: TensorRef, source: Value) -> None:
    assert isinstance(emit, RowEmitter)
    copy = Value(source.graph, source.width, source.outputs_only)
    emit.bind(copy, tensor)
    emit.map(copy, IDENTITY, [emit.tensor(source)])
