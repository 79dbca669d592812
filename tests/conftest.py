import functools
import random
import types
from unittest import mock

import pytest

pytest.register_assert_rewrite("family_suite", "drafter_suite", "media_suite", "workloads", "fakes")


def pytest_addoption(parser):
    parser.addoption(
        "--whole-suite", action="store_true", help="also run exhaustive tests, and those that a family omits"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Applies the `inherited` of each class in tests/families: see `family_suite.Lean`."""
    is_whole = config.getoption("--whole-suite")
    left_out = {item for item in items if item.get_closest_marker("exhaustive") and not is_whole}
    for item in items:
        choices = getattr(item.cls, "inherited", None)
        if choices is None or not item.function.__module__.endswith("_suite"):
            continue
        choice = choices.get(item.name, choices.get(item.originalname))
        if choice != "default":
            item.add_marker(pytest.mark.slow)
        if choice is None and not is_whole:
            left_out.add(item)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def default_drafts():
    """The clock decides how many draft tokens a step has, and many tests count steps. So in this process the CPU
    drafts only when a test asks it to. Yields the function that this replaces."""
    from tenon.load import engine

    real = engine._default_drafts
    with mock.patch.object(engine, "_default_drafts", lambda config, target: 0):
        yield real


@pytest.fixture(autouse=True)
def repeatable_seeds(request):
    """Replies that are given no seed still differ from each other, but not between two runs of a test."""
    source = types.SimpleNamespace(randbits=random.Random(request.node.nodeid).getrandbits)
    with mock.patch("tenon.frontend.params.secrets", source):
        yield


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """name in tiny.FAMILIES -> the folder that save_pretrained wrote."""
    import tiny

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        tiny.oracle(name).save_pretrained(path)
        return path

    return folder


@pytest.fixture(scope="session", params=["reference", "cpu"])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory):
    import tiny_chat

    return tiny_chat.write(tmp_path_factory.mktemp("chat"))
