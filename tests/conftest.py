import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and start processes


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run slow tests and downloads")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--heavy"):
        skip = pytest.mark.skip(reason="is slow, or downloads something: add --heavy")
        for item in items:
            if "heavy" in item.keywords:
                item.add_marker(skip)
