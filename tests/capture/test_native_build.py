"""How the native recorder is built and kept, with compilers that only hand over a finished file."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import trainprobe
from support.processes import needs_compiler, python
from support.runs import record_training
from trainprobe.capture.native import build
from trainprobe.capture.torch import native_recorder
from trainprobe.schema.errors import TrainprobeError, TrainprobeWarning

pytestmark = needs_compiler
TRAINING = "import sys; from support.runs import record_training; record_training(sys.argv[1])"


@pytest.fixture(scope="module")
def finished():
    return build.library()


@pytest.fixture
def compiler(tmp_path, monkeypatch, finished):
    """Sets what the compiler does, and returns the file in which it notes each build."""
    monkeypatch.setenv("TRAINPROBE_BUILDS", str(tmp_path / "builds"))
    monkeypatch.delenv("TRAINPROBE_RECORDER", raising=False)
    # Each test starts as a new process would.
    monkeypatch.setattr(build, "loaded", build.loaded.__wrapped__)
    monkeypatch.setattr(
        native_recorder, "_default_twins", native_recorder._default_twins.__wrapped__
    )
    script, calls = tmp_path / "compiler", tmp_path / "calls"

    def set_up(action=f'cp "{finished}" "$out"', version="1", checks=False):
        script.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && exec echo {version}\n'
            f'for out; do :; done\necho >> "{calls}"\n{action}\n'
        )
        script.chmod(0o700)
        monkeypatch.setenv("CXX", str(script))
        if not checks:
            monkeypatch.setattr(build, "_CHECK", "print('check passed')")
        return calls

    return set_up


def assert_twin_records(folder, cause):
    with pytest.warns(TrainprobeWarning, match=f"native recorder is not used: .*{cause}") as caught:
        assert len(record_training(folder / "run", overwrite=True)) == 2
    assert len(caught) == 1


def test_it_is_built_once_for_each_compiler_with_a_line(compiler, capsys):
    calls = compiler()
    assert build.library() == build.library()
    assert capsys.readouterr().err.count("building the native recorder") == 1
    compiler(version="2")
    build.library()
    assert calls.read_text() == "\n\n"


def test_another_torch_gets_another_build(compiler, monkeypatch):
    compiler()
    first = build.library()
    monkeypatch.setattr("torch.__version__", "9.0")
    assert build.library() != first


def test_without_a_compiler(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_twin_records(tmp_path, "no C.. compiler was found")


def test_a_node_without_a_compiler_takes_what_another_has_built(compiler, monkeypatch):
    compiler()
    built = build.library()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.library() == built


def test_a_failed_build_is_logged_and_not_repeated_that_day(compiler, tmp_path):
    calls = compiler("echo 'error: no Python.h'; exit 1")
    for _ in range(2):
        assert_twin_records(tmp_path, "its build failed. See .*log")
    (log,) = (tmp_path / "builds").glob("*.log")
    assert "no Python.h" in log.read_text() and calls.read_text() == "\n"
    os.utime(log, (0, 0))
    compiler()
    assert build.library().exists() and not log.exists()


def test_a_compiler_that_hangs_is_ended(compiler, tmp_path, monkeypatch):
    compiler("sleep 100")
    monkeypatch.setattr(build, "BUILD_SECONDS", 0.2)
    assert_twin_records(tmp_path, "its build took over")
    assert not list((tmp_path / "builds").glob("building-*"))


@pytest.mark.heavy
def test_a_build_that_crashes_does_so_in_the_child(compiler, tmp_path):
    (tmp_path / "crash.cpp").write_text("struct A { A() { __builtin_trap(); } } a;")
    real = " ".join(build.find_compiler())
    compiler(f'{real} -shared -fPIC "{tmp_path}/crash.cpp" -o "$out"', checks=True)
    assert_twin_records(tmp_path, "its check failed")
    assert not list((tmp_path / "builds").glob("*.so"))


def test_a_file_that_was_cut_short_is_not_loaded(compiler):
    calls = compiler()
    built = build.library()
    size = built.stat().st_size
    os.truncate(built, size // 2)
    assert build.library().stat().st_size == size and calls.read_text() == "\n\n"


def test_a_home_that_cannot_be_written(compiler, tmp_path, monkeypatch):
    compiler()
    (tmp_path / "home").touch()  # root may write to any folder
    monkeypatch.delenv("TRAINPROBE_BUILDS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert_twin_records(tmp_path, "cannot be built in .*Set TRAINPROBE_BUILDS")


def test_a_file_system_without_locks(compiler, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    compiler()
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert_twin_records(tmp_path, "could not be locked.*trainprobe selftest")
    assert build.library(insist=True) == build.library()


def test_the_twin_can_be_chosen_without_a_note(compiler, tmp_path, monkeypatch):
    calls = compiler()
    monkeypatch.setenv("TRAINPROBE_RECORDER", "python")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        record_training(tmp_path / "run")
    assert not calls.exists()
    monkeypatch.setenv("TRAINPROBE_RECORDER", "rust")
    with pytest.raises(TrainprobeError, match=r"TRAINPROBE_RECORDER: 'rust' is not one of"):
        record_training(tmp_path / "other")


@pytest.mark.heavy
def test_processes_that_start_together_share_one_build(compiler, tmp_path, finished):
    calls = compiler(f'sleep 2; cp "{finished}" "$out"', checks=True)
    commands = [[sys.executable, "-c", TRAINING, tmp_path / str(rank)] for rank in range(3)]
    ranks = [subprocess.Popen(each, stderr=subprocess.PIPE, text=True) for each in commands]
    said = "".join(each.communicate()[1] for each in ranks)
    assert calls.read_text() == "\n" and len(said.splitlines()) == 1, said
    assert trainprobe.compare(tmp_path / "0", tmp_path / "2").status == "identical"


@pytest.mark.heavy
def test_another_user_of_the_dispatch_key_is_left_alone(tmp_path):
    taken = "import torch; own = torch.library.Library('_', 'IMPL'); own.fallback(print, 'Fake'); "
    said = python("-c", taken + TRAINING, tmp_path, variables={"TRAINPROBE_RECORDER": "native"})
    assert "another library uses the dispatch key" in said.stderr


@pytest.mark.heavy
def test_selftest_builds_it_and_tries_a_failure_again(compiler, tmp_path):
    compiler("exit 1", checks=True)
    failed = python("-m", "trainprobe", "selftest", check=False)
    assert failed.returncode == 3 and "not used: its build failed" in failed.stdout
    compiler(checks=True)
    report = json.loads(python("-m", "trainprobe", "selftest", "--json").stdout)
    assert Path(report["recorder"]["file"]).parent == tmp_path / "builds"
