import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and start processes


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run tests that download or build")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--heavy"):
        skip = pytest.mark.skip(reason="downloads a model or builds the package: add --heavy")
        for item in items:
            if "heavy" in item.keywords:
                item.add_marker(skip)
