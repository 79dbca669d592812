"""A device that compiles the CUDA kernels as C++ and runs them on the CPU, so that they are tested without a GPU.

It shows wrong arithmetic, indices, alignment and most missing barriers. It cannot show races between blocks or kernels.
"""

import atexit
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tenon.backends.cuda.runtime.device import Card, CudaGraph, Device, ExternalCall, Fence, Gemm, Type
from tenon.backends.cuda.runtime.kernel import SOURCES, Kernel
from tenon.util import machine

HERE = Path(__file__).parent / "emulator"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
FLAGS = [
    "-std=c++20",
    "-O1",
    "-shared",
    "-fPIC",
    "-w",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
    f"-I{HERE}",
    f"-I{SOURCES}",
]
CHECKS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
SMALL_CARD = Card("emulator", "sm_86", 2, 99 << 10)

_entries = {}


class Emulator(Device):
    def __init__(self, card=SMALL_CARD, memory=2 << 30):
        self.card, self._memory, self._blocks = card, memory, {}
        self.loaded, self.ran, self._on_host = set(), set(), set()

    @property
    def held_bytes(self):
        return sum(block.nbytes for address, block in self._blocks.items() if address not in self._on_host)

    def enter(self):
        pass

    def free_bytes(self):
        return self._memory - self.held_bytes

    def allocate(self, size):
        self._on_host.remove(address := self.allocate_host(size).ctypes.data)
        return address

    def free(self, address):
        del self._blocks[address]

    def allocate_host(self, size):
        block = np.zeros(size + 256, np.uint8)
        block = block[-block.ctypes.data % 256 :][:size]
        self._keep(block)
        return block

    def pin(self, data):
        return self._keep(data)

    def _keep(self, data):
        self._blocks[data.ctypes.data] = data
        self._on_host.add(data.ctypes.data)
        return data.ctypes.data

    def upload(self, address, data):
        data = np.ascontiguousarray(data)
        self._bytes(address, data.nbytes)[:] = data.reshape(-1).view(np.uint8)

    def download(self, data, address):
        data.reshape(-1).view(np.uint8)[:] = self._bytes(address, data.nbytes)

    def load(self, kernels):
        self.loaded.update(kernels)  # compiled when they are first used, as most never are

    def run(self, launch, must_wait=False):
        work = launch.work
        if isinstance(work, Gemm):
            return self._multiply(work, *launch.arguments)
        if isinstance(work, ExternalCall):
            return work.queue(0, *launch.arguments)
        assert work.shared_bytes <= self.card.block_shared_bytes
        _compile([work])
        self.ran.add(work)
        arguments = (ctypes.c_uint64 * 64)(*launch.arguments)
        fault = _runtime().run_grid(_entries[work], arguments, *launch.grid, work.threads, work.shared_bytes, must_wait)
        assert not fault, f"{work.name}: {fault.decode()}"

    def capture(self, launches, pdl):
        _compile([launch.work for launch in launches if isinstance(launch.work, Kernel)])
        return CudaGraph(lambda: [self.run(launch, must_wait=True) for launch in launches], lambda: None)

    def fence(self, sleeps=False):
        return Fence(lambda: None, lambda: None)

    def close(self):
        self._blocks.clear()

    def _bytes(self, address, size):
        start = max(start for start in self._blocks if start <= address)
        assert address + size <= start + self._blocks[start].nbytes, "outside every allocation"
        return self._blocks[start][address - start :][:size]

    def _multiply(self, gemm, output, matrix, inputs):
        import torch

        def view(address, type, rows, columns, stride):
            flat = torch.from_numpy(self._bytes(address, ((gemm.batch * rows - 1) * stride + columns) * type.size))
            dtype = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}.get(
                type, torch.float8_e4m3fn
            )
            return flat.view(dtype).as_strided((gemm.batch, rows, columns), (rows * stride, stride, 1))

        left = view(inputs, gemm.half, gemm.tokens, gemm.columns, gemm.input_stride).float()
        right = view(matrix, gemm.half, gemm.rows, gemm.columns, gemm.matrix_stride).float()
        sums = view(output, gemm.output, gemm.tokens, gemm.rows, gemm.output_stride)
        sums.copy_(gemm.factor * left @ right.mT + (sums if gemm.adds else 0))


@functools.cache
def _folder():
    folder = tempfile.mkdtemp(prefix="tenon-emulator-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _build(name, source, *flags):
    path = _folder() / f"{name}.so"
    command = [COMPILER, *FLAGS, *flags, "-o", path, "-x", "c++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return str(path)


@functools.cache
def _runtime():
    runtime = ctypes.CDLL(_build("runtime", '#include "runtime.cpp"', "-O2"), ctypes.RTLD_GLOBAL)
    runtime.run_grid.restype = ctypes.c_char_p
    return runtime


def _compile(kernels):
    def build(numbered):
        number, kernel = numbered
        entry = 'extern "C" void entry(const void* args) { NAME(*static_cast<const Args*>(args)); }'
        return _build(number, f'#include "builtins.h"\nnamespace {{\n{kernel.source}}}\n{entry}', *CHECKS)

    if new := [kernel for kernel in dict.fromkeys(kernels) if kernel not in _entries]:
        _runtime()
        with ThreadPoolExecutor(machine.cores()) as pool:
            for kernel, path in zip(new, pool.map(build, enumerate(new, len(_entries))), strict=True):
                _entries[kernel] = ctypes.CDLL(path).entry
