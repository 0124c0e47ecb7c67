"""A warning never reaches the training as an exception."""

import io
import sys
import warnings

import pytest

from trainprobe.schema.errors import warn


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_closed_stderr_raises_nothing(action, monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed)
    with warnings.catch_warnings():
        warnings.simplefilter(action)
        warnings.showwarning = lambda message, *_: closed.write(str(message))  # pytest's only lists
        warn("something was not recorded")
