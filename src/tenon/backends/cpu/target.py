"""The instruction sets that kernels are generated for, and which of them this processor gets."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from tenon import machine
from tenon.errors import TenonError


@dataclass(frozen=True)
class Target:
    name: str
    title: str
    features: tuple[str, ...]  # as compilers spell them
    lanes: int  # floats in a vector
    # A tile of a product is `wide` vectors of outputs for up to `rows` tokens, and its sums must fit the registers.
    int_tile: tuple[int, int]  # (wide, rows)
    float_tile: tuple[int, int]
    streams: int = 1  # that each thread of a product reads its weights in
    prefetch_bytes: int = 8192  # how far ahead of itself a stream asks for them
    int_product: str = "linear_int.c"
    signed_bytes: bool = False  # it cannot multiply by unsigned codes of 8 bits, so those stay signed


AVX2 = ("avx2", "fma", "f16c")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
TARGETS = (  # the fastest first
    Target("avx512", "AVX-512 with VNNI", AVX512, 16, (2, 6), (4, 6)),
    Target(
        "avx2",
        "AVX2",
        AVX2,
        8,
        (1, 8),
        (2, 6),
        streams=4,
        prefetch_bytes=640,
        int_product="linear_avx2.c",
        signed_bytes=True,
    ),
    Target("portable", "portable C", (), 4, (1, 4), (2, 4)),
)


def supported() -> list[Target]:
    """NumPy has already asked both the processor and the operating system."""
    from numpy._core._multiarray_umath import __cpu_features__

    present = {name.lower().replace("fma3", "fma") for name, is_present in __cpu_features__.items() if is_present}
    return [target for target in TARGETS if present.issuperset(target.features)]


def choose() -> Target:
    targets = {target.name: target for target in supported()}
    name = os.environ.get("TENON_CPU") or next(iter(targets))
    if name not in targets:
        raise TenonError(
            f"TENON_CPU is {name!r}, but this processor runs {', '.join(targets)}. Choose one, or unset it."
        )
    return targets[name]


def processor_name() -> str:
    named = re.search(r"^model name\s*: (.+)", machine.read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return named[1] if named else platform.machine()


def describe() -> dict[str, str]:
    from tenon.backends.cpu.compiler import find_compiler

    return {"processor": processor_name(), "kernels": choose().title, "compiler": find_compiler().title}
