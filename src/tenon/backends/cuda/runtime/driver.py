"""A real GPU, through the CUDA driver's API and cuBLAS.

It uses ctypes, not NVIDIA's `cuda-bindings`. That package (13.5) would replace two small structs and some constants,
but takes 46 ms of every start to import and 31 MB to install, and has no cuBLAS, for which ctypes would have to stay.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon.backends.cuda.runtime import cublas, libraries, nvrtc, virtual_memory
from tenon.backends.cuda.runtime.device import Card, CudaGraph, Device, ExternalCall, Fence, Gemm, Launch
from tenon.backends.cuda.runtime.kernel import Kernel
from tenon.errors import TenonError
from tenon.util import machine
from tenon.util.log import size_text

# Numbers from cuda.h.
OUT_OF_MEMORY, NOT_READY = 2, 600
PROCESSOR_COUNT, BLOCK_SHARED_BYTES = 16, 97
DYNAMIC_SHARED_BYTES, SHARED_CARVEOUT = 8, 9
NON_BLOCKING_STREAM = 1
BLOCKING_EVENT, UNTIMED_EVENT = 1, 2
RELAXED_CAPTURE = 2
DEPENDENT_LAUNCH = 6
MAPPED_MEMORY = 2

MAX_ARGUMENTS = 64
PDL_IN_GRAPHS = 12, 3  # the first driver that can capture it
# Every step makes these calls, which do not wait for the device. They keep the GIL, since a busy server would hand it
# back only after a millisecond each time.
QUICK_CALLS = "cuCtxSetCurrent", "cuMemcpyHtoDAsync_v2", "cuGraphLaunch", "cuEventRecord", "cuEventQuery"
QUICK_BYTES = 2 << 20  # a larger upload is of weights or images, from pageable memory, and does wait

# Waiting for the whole device, as freeing memory does, is an error while any stream is being captured.
_exclusive = threading.RLock()


class _LaunchAttribute(ctypes.Structure):
    _fields_ = ("id", c_uint64), ("value", c_uint64 * 8)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Gpu(Device):
    def __init__(self, index: int = 0) -> None:
        self._cuda, self._index = libraries.require_gpu(index), index
        self._quick = {name: getattr(ctypes.PyDLL(libraries.DRIVER), name) for name in QUICK_CALLS}
        self._context = self._make("cuDevicePrimaryCtxRetain", index)
        self.enter()
        numbers = libraries.CAPABILITY_MAJOR, libraries.CAPABILITY_MINOR, PROCESSOR_COUNT, BLOCK_SHARED_BYTES
        major, minor, processors, shared_bytes = (libraries.attribute(number, index) for number in numbers)
        unified_memory = bool(libraries.attribute(libraries.INTEGRATED, index))
        self.card = Card(libraries.gpu_name(index), f"sm_{major}{minor}", processors, shared_bytes, unified_memory)
        self._has_pdl = major >= 9 and libraries.driver_version() >= PDL_IN_GRAPHS
        self._stream = self._make("cuStreamCreate", NON_BLOCKING_STREAM)
        self._functions: dict[Kernel, c_void_p] = {}
        self._owned: dict[int, str] = {}  # each handle or address, oldest first, and the function that releases it
        self._blas: cublas.Cublas | None = None
        self._sizes: dict[int, int] = {}
        self._ranges: list[virtual_memory.VirtualRange] = []
        self._pinned: list[NDArray[Any]] = []

    @property
    def held_bytes(self) -> int:
        return sum(self._sizes.values()) + sum(one.held_bytes for one in self._ranges)

    def enter(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    def free_bytes(self) -> int:
        if self.card.unified_memory:  # the driver would count the page cache as used, though it gives way
            return machine.free_memory()
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        address = c_void_p()
        status = self._cuda.cuMemAlloc_v2(byref(address), c_size_t(size))
        if status == OUT_OF_MEMORY:
            raise TenonError(
                f"The GPU has {size_text(self.free_bytes())} free, too little for another {size_text(size)}. Close "
                "other programs that use it, give each LLM a cache_bytes, or use a smaller model or format."
            )
        self._check("cuMemAlloc", status)
        owned = self._own(address, "cuMemFree_v2")
        self._sizes[owned] = size
        self._call("cuMemsetD8Async", address, 0, c_size_t(size), self._stream)
        return owned

    def reserve(self, size: int) -> int:
        if not libraries.attribute(virtual_memory.SUPPORT_ATTRIBUTE, self._index):
            return 0
        self._ranges.append(virtual_memory.VirtualRange(self._cuda, self._index, size))
        return self._ranges[-1].address

    def commit(self, address: int, size: int) -> bool:
        [holder] = [one for one in self._ranges if one.address <= address < one.address + one.size]
        with _exclusive:
            return holder.commit(address, size)

    def free(self, address: int) -> None:
        self._call("cuStreamSynchronize", self._stream)
        self._release(address)
        del self._sizes[address]

    def allocate_host(self, size: int) -> NDArray[Any]:
        address = self._own(self._make("cuMemAllocHost_v2", c_size_t(size)), "cuMemFreeHost")
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def pin(self, data: NDArray[Any]) -> int:
        address = c_void_p(data.ctypes.data)
        if self._cuda.cuMemHostRegister_v2(address, c_size_t(data.nbytes), MAPPED_MEMORY):
            return 0
        self._own(address, "cuMemHostUnregister")
        self._pinned.append(data)
        return self._make("cuMemHostGetDevicePointer_v2", address, 0).value or 0

    def upload(self, address: int, data: NDArray[Any]) -> None:
        data = np.ascontiguousarray(data)
        source, size = c_void_p(data.ctypes.data), c_size_t(data.nbytes)
        copy = self._quick["cuMemcpyHtoDAsync_v2"] if data.nbytes <= QUICK_BYTES else self._cuda.cuMemcpyHtoDAsync_v2
        self._check("cuMemcpyHtoDAsync", copy(c_void_p(address), source, size, self._stream))

    def download(self, data: NDArray[Any], address: int) -> None:
        target, size = c_void_p(data.ctypes.data), c_size_t(data.nbytes)
        self._call("cuMemcpyDtoHAsync_v2", target, c_void_p(address), size, self._stream)
        self._call("cuStreamSynchronize", self._stream)

    def read(self, data: NDArray[Any], address: int) -> None:
        self._call("cuMemcpyDtoH_v2", c_void_p(data.ctypes.data), c_void_p(address), c_size_t(data.nbytes))

    def load(self, kernels: Sequence[Kernel]) -> None:
        new = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._functions]
        for kernel, binary in zip(new, nvrtc.binaries(new, self.card.architecture), strict=True):
            with _exclusive:
                module = self._make("cuModuleLoadData", binary)
            self._own(module, "cuModuleUnload")
            function = self._make("cuModuleGetFunction", module, kernel.name.encode())
            self._call("cuFuncSetAttribute", function, DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
            # Kernels can share a multiprocessor only if they agree on how its memory is divided.
            self._call("cuFuncSetAttribute", function, SHARED_CARVEOUT, 100)
            self._functions[kernel] = function

    def run(self, launch: Launch) -> None:
        self._prepare([launch])
        self._queue(launch, pdl=False)

    def capture(self, launches: Sequence[Launch], pdl: bool) -> CudaGraph:
        self._prepare(launches)
        graph = c_void_p()
        with _exclusive:
            self._call("cuStreamBeginCapture_v2", self._stream, RELAXED_CAPTURE)
            try:
                for index, launch in enumerate(launches):
                    # An external call may end in a copy, which nothing can overlap.
                    follows_external = isinstance(launches[index - 1].work, ExternalCall)
                    self._queue(launch, pdl and self._has_pdl and not follows_external)
            finally:
                status = self._cuda.cuStreamEndCapture(self._stream, byref(graph))
        self._check("cuStreamEndCapture", status)
        try:
            executable = self._make("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        finally:
            self._cuda.cuGraphDestroy(graph)
        owned = self._own(executable, "cuGraphExecDestroy")
        replay = functools.partial(self._call, "cuGraphLaunch", executable, self._stream)
        return CudaGraph(replay, functools.partial(self._release, owned))

    def fence(self, sleeps: bool = False) -> Fence:
        event = self._make("cuEventCreate", UNTIMED_EVENT | BLOCKING_EVENT * sleeps)
        self._own(event, "cuEventDestroy_v2")

        def wait() -> None:
            if (status := self._quick["cuEventQuery"](event)) == NOT_READY:
                status = self._cuda.cuEventSynchronize(event)
            self._check("cuEventSynchronize", status)

        return Fence(functools.partial(self._call, "cuEventRecord", event, self._stream), wait)

    def close(self) -> None:
        """Frees everything. Ignores errors: after a fault on the device, every call would report it again."""
        with _exclusive:
            self._cuda.cuCtxSetCurrent(self._context)
            self._cuda.cuStreamSynchronize(self._stream)
            if self._blas:
                self._blas.close()
            for handle in reversed(list(self._owned)):
                self._release(handle)
            while self._ranges:
                self._ranges.pop().close()
            self._cuda.cuStreamDestroy_v2(self._stream)
            self._cuda.cuDevicePrimaryCtxRelease_v2(self._index)
            self._pinned.clear()
            self._sizes.clear()

    def _prepare(self, launches: Sequence[Launch]) -> None:
        self.load([launch.work for launch in launches if isinstance(launch.work, Kernel)])
        if self._blas is None and any(isinstance(launch.work, Gemm) for launch in launches):
            workspace = self.allocate(cublas.WORKSPACE_BYTES)
            with _exclusive:
                self._blas = cublas.Cublas(self._stream, workspace)

    def _queue(self, launch: Launch, pdl: bool) -> None:
        work = launch.work
        if isinstance(work, ExternalCall):
            return work.queue(self._stream.value, *launch.arguments)
        if isinstance(work, Gemm):
            assert self._blas
            return self._blas.queue(work, launch.arguments)
        assert isinstance(work, Kernel)
        attribute = ctypes.pointer(_LaunchAttribute(DEPENDENT_LAUNCH, (1,)))
        config = _LaunchConfig((*launch.grid, 1), (work.threads, 1, 1), work.shared_bytes, self._stream, attribute, pdl)
        arguments = (c_uint64 * MAX_ARGUMENTS)(*launch.arguments)
        parameters = (c_void_p * 1)(ctypes.addressof(arguments))
        self._call("cuLaunchKernelEx", byref(config), self._functions[work], parameters, None)

    def _make(self, function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self._call(function, byref(handle), *arguments)
        return handle

    def _own(self, handle: c_void_p, release: str) -> int:
        assert handle.value
        self._owned[handle.value] = release
        return handle.value

    def _release(self, handle: int) -> None:
        with _exclusive:
            getattr(self._cuda, self._owned.pop(handle))(c_void_p(handle))

    def _call(self, function: str, *arguments: Any) -> None:
        self._check(function, (self._quick.get(function) or getattr(self._cuda, function))(*arguments))

    def _check(self, function: str, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._cuda.cuGetErrorString(c_int(status), byref(text))
            remedy = (
                "Close other programs that use it, or lower cache_bytes."
                if status == OUT_OF_MEMORY
                else "Start the program again, and please report it if it recurs."
            )
            raise TenonError(f"The GPU failed in {function}: {(text.value or b'unknown error').decode()}. {remedy}")
