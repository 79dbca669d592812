"""The CPU's choices for a whole model, such as the thread count."""

import dataclasses

import pytest

import tenon
from tenon.backends.cpu.spaces import SPACES
from tenon.backends.cpu.target import Target
from tenon.backends.tuned import wisdom
from tenon.backends.tuned.keys import EVERY_STEP, Choice
from tenon.config import EngineConfig
from tenon.tools.tune.opening import open_model
from tenon.util import machine


@pytest.fixture(autouse=True)
def two_cores_of_three_processors(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine, "allowed_cpus", lambda: frozenset(range(3)))


def test_every_field_of_a_target_is_a_fact_about_its_instructions_or_is_in_a_space():
    facts = {"name", "title", "features", "lanes", "int_matmul", "has_tiles", "signed_bytes", "bf16_matmuls", "proven"}
    chosen = {
        field.name.upper().replace("_TILE", "_WIDE") for field in dataclasses.fields(Target) if field.name not in facts
    }
    assert chosen <= {name for space in SPACES.values() for name in space}, "see cpu/spaces.py"


@pytest.mark.parametrize(("given", "searched", "used"), [(None, {75, 100, 150}, 3), (2, {100}, 2)])
def test_each_count_is_tried_once_and_the_users_own_prevails(model, given, searched, used):
    _, _, adapter = open_model(EngineConfig(str(model), "cpu", threads=given))
    adapter.backend.close()
    assert set(adapter.weights.searched["THREAD_PERCENT"]) == searched
    wisdom.adopt("cpu", adapter.hardware, {(adapter.weights, EVERY_STEP): Choice({"THREAD_PERCENT": 200})})
    with tenon.LLM(model, "cpu", threads=given) as llm:
        assert llm._runtime.engine.backend.threads == used
