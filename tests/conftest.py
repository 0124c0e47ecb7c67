import gc
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.paths import BENCHMARKS, TESTS

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and start processes
# Those processes import what the tests do, and read sitecustomize.py.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(TESTS), str(BENCHMARKS), os.environ.get("PYTHONPATH")])
)


os.environ.setdefault("TRAINPROBE_BUILDS", str(TESTS.parent / "build" / "native"))


def pytest_configure(config):
    """Or the first test that records would print a line, and the others would wait for it."""
    if not hasattr(config, "workerinput"):
        code = "from trainprobe.capture.native import build; build.library(insist=True)"
        subprocess.run([sys.executable, "-c", code], check=False)


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run slow tests and downloads")


def is_heavy(item):
    """`heavy(but={"dtype": ["bf16"]})` leaves the cases with these parameters as default tests."""
    for mark in item.iter_markers("heavy"):
        quick = mark.kwargs.get("but")
        if not quick or any(item.callspec.params[name] not in quick[name] for name in quick):
            return True
    return False


def pytest_collection_modifyitems(config, items):
    heavy = set(filter(is_heavy, items))
    if config.getoption("--heavy"):
        # Slow files go first, so that no worker is left alone with one at the end.
        slow = {item.path for item in heavy}
        items.sort(key=lambda item: item.path not in slow)
    else:
        config.hook.pytest_deselected(items=list(heavy))
        items[:] = [item for item in items if item not in heavy]


def pytest_report_header(config):
    return [] if config.getoption("--heavy") else "slow tests are deselected: add --heavy"


def pytest_collection_finish():
    gc.freeze()  # see sitecustomize.py
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("stand_in"):
        from torch.utils import backend_registration

        if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
            pytest.skip("needs a newer PyTorch, in which Python can stand in for a device")


@pytest.fixture(scope="session")
def warm_executable():
    """Serves support/warm_python.py, and yields an executable that calls it."""
    with tempfile.TemporaryDirectory() as folder:  # with a short path, as a socket needs
        words = [str(TESTS / "support" / "warm_python.py"), f"{folder}/socket"]
        executable = Path(folder, "python")
        executable.write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", *words])} "$@"\n'
        )
        executable.chmod(0o700)
        pipe = subprocess.PIPE
        with subprocess.Popen([sys.executable, *words], stdin=pipe, stdout=pipe) as server:
            assert server.stdout.readline() == b"ready\n"
            yield str(executable)


@pytest.fixture(scope="module")
def warm_python(warm_executable):
    """Makes it `sys.executable`, until the end of the file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", warm_executable)
        yield
