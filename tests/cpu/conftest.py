import os
import shutil

import foreign
import pytest

from tenon.backends.cpu import target

FOREIGN = os.environ.get("TENON_TEST_TARGET")  # see test_foreign_targets.py
TARGETS = [FOREIGN] if FOREIGN else [one.name for one in target.supported()]


@pytest.fixture(
    params=[
        *(pytest.param((name, None), id=name) for name in TARGETS),
        *(pytest.param((name, "gcc"), id=f"{name}-gcc", marks=pytest.mark.slow) for name in TARGETS),
    ],
)
def toolchain(request, monkeypatch, use_foreign):
    name, compiler = request.param
    if FOREIGN:
        use_foreign(name)
    else:
        monkeypatch.setenv("TENON_CPU", name)
    if compiler:
        if not shutil.which(compiler):
            pytest.skip(f"{compiler} is not installed")
        monkeypatch.setenv("CC", compiler)


@pytest.fixture(scope="session")
def guest(tmp_path_factory):
    guest = foreign.Guest(tmp_path_factory.mktemp("guest"))
    yield guest
    guest.close()


@pytest.fixture
def use_foreign(request, monkeypatch):
    def use(name):
        if foreign.TARGETS[name].is_arm:
            request.getfixturevalue("guest").use(name, monkeypatch)
        else:
            foreign.use_stand_ins(name, monkeypatch)

    return use
