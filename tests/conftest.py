"""The suite runs on the GPU if there is one, and otherwise on the simulator."""

import contextlib
import fcntl
import itertools
import os
import time

import pytest
from cuda.bindings import driver


def _has_gpu():
    try:
        return not driver.cuInit(0)[0]
    except RuntimeError:
        return False


if not _has_gpu():
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
HUGE_AT_ONCE = 2
"""Tests, in all the workers together. Each takes up to a third of an 80 GB GPU."""


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "huge: takes many gigabytes on a real GPU")
    config.addinivalue_line("markers", "alone: fills a real GPU, so no other test may be running")
    config.addinivalue_line("markers", "spawns: starts Python processes of its own")


@pytest.fixture
def stall(monkeypatch):
    """A function that holds the current stream back, so that work which fails to wait for it overtakes it."""
    import stalling

    yield from stalling.on_simulator(monkeypatch) if SIMULATED else stalling.on_gpu()


@pytest.fixture(autouse=True)
def _huge_tests_take_turns(request):
    if request.node.get_closest_marker("huge"):
        request.getfixturevalue("turn_to_be_huge")


@pytest.fixture
def turn_to_be_huge(tmp_path_factory):
    import nbkern as nk

    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    for slot in itertools.cycle(range(HUGE_AT_ONCE)):
        with open(shared / f"huge-{slot}", "w") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
            nk.empty_cache()
            return
        time.sleep(0.02)


def pytest_collection_modifyitems(items):
    """The longest first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: "compile_cleanly" not in item.name)


def pytest_report_header():
    return f"nbkern runs on {'the simulator' if SIMULATED else 'the GPU'}"


def pytest_runtest_setup(item):
    if SIMULATED and any(map(item.get_closest_marker, ("gpu", "huge", "alone"))):
        pytest.skip("needs a GPU")
    if item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself: scripts/test -n0 -m alone")
