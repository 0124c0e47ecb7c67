import os

import pytest

from support.paths import BENCHMARKS, TESTS

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and start processes
# Those processes import what the tests do, and read sitecustomize.py.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(TESTS), str(BENCHMARKS), os.environ.get("PYTHONPATH")])
)


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run slow tests and downloads")


def pytest_collection_modifyitems(config, items):
    # Slow files go first, so that no worker is left alone with one at the end.
    slow = {item.path for item in items if "heavy" in item.keywords}
    items.sort(key=lambda item: item.path not in slow)
    if not config.getoption("--heavy"):
        skip = pytest.mark.skip(reason="is slow, or downloads something: add --heavy")
        for item in items:
            if "heavy" in item.keywords:
                item.add_marker(skip)


def pytest_runtest_setup(item):
    if item.get_closest_marker("stand_in"):
        from torch.utils import backend_registration

        if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
            pytest.skip("needs a newer PyTorch, in which Python can stand in for a device")
