"""How a running CUDA graph has the host run an offloaded subgraph.

A kernel posts a job in pinned memory, a native thread runs it, and a later kernel waits for the results. So a step is
one graph, with neither Python nor the driver in its way.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenon.backends.cpu import compiler
from tenon.backends.cpu.target import Target
from tenon.backends.cpu.thread_pool import ThreadPool
from tenon.backends.cuda.lowering.emitter import ROW_THREADS, Emitter, StatefulOp, TensorRef
from tenon.backends.cuda.runtime.device import Device, Type
from tenon.backends.cuda.runtime.kernel import Kernel, specialise
from tenon.backends.cuda.runtime.piecewise_graph import MappedBuffer
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.backends.cuda.stateful.host_calls import SelfLowering, copy_to, tensor_in
from tenon.core.ir.graph import Value
from tenon.util.maths import ceil_div

SERVER = compiler.source("serve_gpu.c")
MAX_ROWS = 256  # of a job
WAITING_ROWS = 4  # that have blocks of their own, each of which asks across the bus again and again


class Job(NamedTuple):
    """A subgraph for some number of rows, as in cpu/kernels/serve_gpu.c."""

    phase_table: int
    phases: int
    message: int
    results: int
    rows: int
    width: int
    stride: int
    padded_width: int


def job_number(subgraph: int, rows: int) -> int:
    """No job has the number 0."""
    return subgraph * MAX_ROWS + rows


class Mailbox:
    """kernels/mailbox.cuh, the rows that go each way, and the thread that answers."""

    address = 0
    sent: MappedBuffer
    received: MappedBuffer

    def open(self, device: Device, pool: ThreadPool, target: Target, jobs: dict[int, Job]) -> None:
        self._fields = device.allocate_host(8).view(np.int32)
        self._fields[:] = 0
        self._jobs = np.zeros((max(jobs) + 1, len(Job._fields)), np.int64)
        self._jobs[list(jobs)] = list(jobs.values())
        arguments = self._fields.ctypes.data, self._jobs.ctypes.data, self.received.address, *pool.native_entry()
        serve = compiler.load([SERVER], target)[SERVER].serve
        self._thread = threading.Thread(target=serve, args=[*map(ctypes.c_void_p, arguments)], daemon=True)
        self._process = os.getpid()
        self._thread.start()
        self.address = self._fields.ctypes.data
        atexit.register(self.close)  # the driver unmaps pinned memory before the process ends

    def close(self) -> None:
        """Must come before the device closes. A graph that is still running goes on without its results."""
        if self.address and self._process == os.getpid():
            self._fields[1] = -1
            self._thread.join()
            self.address = 0
            atexit.unregister(self.close)


def await_kernel(width: int, output: TensorRef, own: TensorRef | None) -> Kernel:
    return specialise(
        "await_job",
        ROW_THREADS,
        width=width,
        output=output.type,
        stride=output.stride,
        results_stride=padded(width),
        own=own.type if own else Type.F32,
        own_stride=own.stride if own else 0,
    )


@dataclass(frozen=True)
class SendToHost(SelfLowering):
    """Writes its input to the host's memory, and posts a subgraph's job."""

    mailbox: Mailbox
    subgraph: int

    def fuse(self, output: Value, inputs: Sequence[Value]) -> StatefulOp:
        return _Send(output, self, inputs[0])


@dataclass(frozen=True)
class ReceiveFromHost(SelfLowering):
    """What the host makes of the job that the op of the first input has posted, plus the second if there is one."""

    mailbox: Mailbox

    def fuse(self, output: Value, inputs: Sequence[Value]) -> StatefulOp:
        return _Receive(output, self.mailbox, inputs[1:])


@dataclass(eq=False)
class _Send(StatefulOp):
    op: SendToHost
    source: Value

    def reads(self) -> Sequence[Value]:
        return [self.source]

    def lower(self, emit: Emitter) -> None:
        copy_to(emit, tensor_in(self.op.mailbox.sent, self.source.width), self.source)
        arguments = self.op.mailbox.address, emit.real_rows(self.source), job_number(self.op.subgraph, 1)
        emit.call(specialise("post_job", 32), (1, 1), arguments)


@dataclass(eq=False)
class _Receive(StatefulOp):
    mailbox: Mailbox
    own: Sequence[Value]  # the GPU's part of the sum, if it has one

    def reads(self) -> Sequence[Value]:
        return self.own

    def lower(self, emit: Emitter) -> None:
        output, rows, width = emit.tensor(self.output), emit.rows(self.output), self.output.width
        own = emit.tensor(self.own[0]) if self.own else None
        kernel = await_kernel(width, output, own)
        arguments = output, self.mailbox.address, self.mailbox.received.address, own or 0, rows
        emit.call(kernel, (ceil_div(width, ROW_THREADS), min(rows, WAITING_ROWS)), arguments)
