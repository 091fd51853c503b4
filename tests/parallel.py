"""A pytest plugin that divides the tests among the suites, and among pytest-xdist's workers."""

import itertools
import os

import pytest

from chiasm.runtime.host import machine

# These fixtures start servers that serve a whole folder of tests.
FOLDER_FIXTURES = {"stack", "tiny_stack", "scripted", "running_stack", "running_cluster"}


def pytest_configure(config):
    """Two workers must not pick the same free port, so they search from places far apart."""
    if worker := getattr(config, "workerinput", None):
        number = int(worker["workerid"].removeprefix("gw"))
        share = len(machine.QUIET_PORTS) // worker["workercount"]
        machine._port_numbers = itertools.count(os.getppid() + number * share)


def _needs_another_model(item):
    """The main suite has one engine, which is tests/system/staging's, and no real weights."""
    return not {"tiny_stack", "smolvlm"}.isdisjoint(item.fixturenames)


def _folder_with_conftest(path):
    folder = next(parent for parent in path.parents if (parent / "conftest.py").exists())
    return path.parent if folder.name == "tests" else folder


@pytest.hookimpl(tryfirst=True)  # before -m and xdist read the marks
def pytest_collection_modifyitems(config, items):
    """Keeps the tests that share servers on one worker, and starts with those that take longest."""
    for item in filter(_needs_another_model, items):
        item.add_marker(pytest.mark.models)
    if not hasattr(config, "workerinput"):
        return
    sharing = {item.path for item in items if FOLDER_FIXTURES.intersection(item.fixturenames)}
    with_engine = {item.path for item in items if item.get_closest_marker("engine")}
    for item in items:
        group = _folder_with_conftest(item.path) if item.path in sharing else item.path
        item.add_marker(pytest.mark.xdist_group(str(group.relative_to(config.rootpath))))
    items.sort(key=lambda item: (item.path not in sharing, item.path not in with_engine))
