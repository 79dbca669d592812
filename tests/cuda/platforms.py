"""Each test of the CUDA back end runs on two platforms: the emulator, and with `pytest -m gpu` a real GPU."""

import contextlib
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from emulated import COMPILER, Emulator

import tenon
from tenon.backends.cuda.backend import CudaBackend
from tenon.backends.cuda.lowering.tuning import Tuning
from tenon.backends.cuda.runtime import libraries
from tenon.backends.cuda.runtime.device import Card
from tenon.backends.cuda.runtime.driver import Gpu
from tenon.backends.cuda.runtime.kernel import Kernel
from tenon.backends.reference import ReferenceBackend
from tenon.core.ir.graph import Model
from tenon.formats.weight import Weight
from tenon.load.reading import build_model, read_source

HOPPER = Card("emulator", "sm_90", 3, 227 << 10)
ADA = Card("emulator", "sm_89", 3, 99 << 10)


def cases(*values, quick=None, gpu_only=()):
    """(platform, value) for each. On the emulator, those not in `quick` are slow, or left out if it is empty."""
    emulated = [
        pytest.param("emulator", value, marks=() if quick is None or value in quick else pytest.mark.slow)
        for value in values
        if quick != [] and value not in gpu_only
    ]
    return emulated + [pytest.param("gpu", value, marks=pytest.mark.gpu) for value in values]


everywhere = pytest.mark.parametrize("platform", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])


class LazyGpu(Gpu):
    """Compiles a kernel when it is first used. A back end asks for all that any step could need, and a test has few."""

    def load(self, kernels):
        pass

    def _prepare(self, launches):
        super().load([launch.work for launch in launches if isinstance(launch.work, Kernel)])
        super()._prepare(launches)


def open_device(platform, card=None):
    if platform == "gpu":
        if not libraries.driver():
            pytest.skip("there is no GPU")
        return LazyGpu()
    if not COMPILER:
        pytest.skip("the emulator needs a C++ compiler")
    return Emulator(card) if card else Emulator()


def backends_in(platform, tuning=None):
    """While this lasts, an LLM opens every back end there. It opens an encoder's only when a request needs it."""

    def open_backend(device, model, threads, kv_dtype=None, deterministic=False, budget=None, fp8_activations=False):
        own = replace(tuning or Tuning(), deterministic=True) if deterministic else tuning
        return CudaBackend(
            model,
            open_device(platform),
            threads,
            kv_dtype == "fp8",
            own,
            budget=budget,
            fp8_activations=fp8_activations,
        )

    return mock.patch("tenon.load.engine.open_backend", open_backend)


def open_llm(platform, model, tuning=None, cache_bytes=64 << 20, fp8_activations=False, **arguments):
    """Most tests hold the logits to the reference, which does not round activations."""
    with backends_in(platform, tuning):
        return tenon.LLM(model, cache_bytes=cache_bytes, fp8_activations=fp8_activations, **arguments)


def read_model(name):
    """A checkpoint's or a shape's model, on no device."""
    return build_model(read_source(name, None)).model


def rows_of(backend, chunks):
    """Runs a step. Returns the rows of all its outputs."""
    return np.concatenate([result.rows for result in backend.launch(chunks)()])


@contextlib.contextmanager
def both_backends(platform, forward, weights, width, states=(), pages=1, fp8_cache=False, tuning=None, card=None):
    """A few ops as a model of their own: on the CUDA back end, and on the reference."""
    model = Model(forward, list(states), list(weights), width, 1 << 16)
    backends = CudaBackend(model, open_device(platform, card), 2, fp8_cache, tuning), ReferenceBackend(model)
    try:
        for backend in backends:
            backend.allocate(pages, 32 * pages)
        yield backends
    finally:
        backends[0].close()


def stored(raw, format, columns):
    return Weight(format, (len(raw), columns), format, lambda start, stop: raw[start:stop])


def random_f16(rows, columns, seed, deviation=1.0):
    values = np.random.default_rng(seed).normal(0, deviation, (rows, columns)).astype(np.float16)
    return stored(values.view(np.uint8), "f16", columns)


def random_vector(width, seed):
    return Weight.of("vector", np.random.default_rng(seed).normal(1, 0.3, width))


def error(got, expected):
    """The worst row's distance from what is expected, relative to that row's length. NaN fails every comparison."""
    assert got.shape == expected.shape
    return np.max(np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1))
