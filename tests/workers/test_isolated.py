"""A request that crashes or hangs its worker loses only itself."""

import os
from functools import partial

import pytest

from trainprobe.schema.errors import TrainprobeError
from trainprobe.workers.isolated import Lost, Worker, ask_all

# Workers cannot import a test's module, so what they start is built from `eval`.
SERVE = partial(eval, "lambda code: (eval(code), 'unsound' not in code)", {})
PID = "__import__('os').getpid()"


def answers(*requests, workers=1, timeout=60.0, start=SERVE):
    started = [Worker(start, timeout) for _ in range(workers)]
    return [answer for _, answer in ask_all(started, requests, in_order=True)]


def test_a_crash_loses_one_request_and_printing_none():
    found = answers("print('x') or 1", "__import__('os').abort()", "3", "4", workers=2)
    assert found == [1, Lost("it crashed (SIGABRT)", True), 3, 4]


def test_a_hang_is_ended():
    (lost,) = answers("__import__('time').sleep(600)", timeout=0.2)
    assert "did not finish in 0.2 s" in lost.reason and not lost.is_crash


def test_an_unsound_process_is_replaced_and_none_is_left():
    first, same, other = answers(PID, f"{PID} # unsound", PID)
    assert first == same != other
    with pytest.raises(ProcessLookupError):
        os.kill(other, 0)


def test_a_worker_that_cannot_start_says_why():
    with pytest.raises(TrainprobeError, match=r"could not start \(exit code 1\)\. ZeroDivision"):
        answers("1", start=partial(eval, "1 / 0"))
