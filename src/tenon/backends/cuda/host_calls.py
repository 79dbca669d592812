"""The stages whose work is not a kernel's of ours: Python's on the host, or a sum between GPUs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from tenon.backends.cuda.device import Foreign, Pause, Type
from tenon.backends.cuda.emitter import Emitter, Place, Stateful
from tenon.backends.cuda.layouts import padded
from tenon.backends.cuda.row_stages import IDENTITY
from tenon.backends.cuda.rows import RowEmitter
from tenon.backends.cuda.segments import Mailbox
from tenon.core.graph import Value
from tenon.core.step import Rows


@runtime_checkable
class OnDevice(Protocol):
    """A change to rows that can also be queued on a stream, and so needs no pause."""

    def queue(self, stream: int, address: int, count: int) -> None:
        """For `count` values of f32, in place."""


@dataclass(eq=False)
class HostCall(Stateful):
    """`change` works in place, on the step's real rows."""

    source: Value
    change: Callable[[Rows], None]

    def reads(self) -> Sequence[Value]:
        return [self.source]

    def mail(self) -> dict[str, int]:
        return {} if isinstance(self.change, OnDevice) else {"call": self.output.width}

    def lower(self, emit: Emitter) -> None:
        assert isinstance(emit, RowEmitter)
        rows, width = emit.rows(self.output), self.output.width
        if isinstance(self.change, OnDevice):
            place = emit.buffer(rows, width, Type.F32)
            copy_to(emit, place, self.source)
            emit.call(Foreign(self.change.queue), (1, 1), (place, rows * place.stride))
        else:
            box = emit.resident.mailboxes["call"]
            copy_to(emit, place := place_in(box, width), self.source)

            def call(rows: int, outputs: int) -> None:
                box.written.place()
                box.written.wait()
                self.change(box.rows(outputs if self.output.taken else rows, width))

            emit.call(Pause(call), (1, 1), ())
        emit.map(self.output, IDENTITY, [place])


def place_in(box: Mailbox, width: int) -> Place:
    return Place(None, box.address, Type.F32, padded(width))


def copy_to(emit: RowEmitter, place: Place, source: Value) -> None:
    copy = Value(source.graph, source.width, source.taken)
    emit.put(copy, place)
    emit.map(copy, IDENTITY, [emit.place(source)])
