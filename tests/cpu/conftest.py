import shutil

import pytest

from tenon.backends.cpu import target

TARGETS = [one.name for one in target.supported()]


@pytest.fixture(
    params=[
        *(pytest.param((name, None), id=name) for name in TARGETS),
        *(pytest.param((name, "gcc"), id=f"{name}-gcc", marks=pytest.mark.slow) for name in TARGETS),
    ],
)
def toolchain(request, monkeypatch):
    name, compiler = request.param
    monkeypatch.setenv("TENON_CPU", name)
    if compiler:
        if not shutil.which(compiler):
            pytest.skip(f"{compiler} is not installed")
        monkeypatch.setenv("CC", compiler)
