"""Runs a command in this process."""

import contextlib
import io

from trainprobe.cli.main import main


def run(words):
    """The exit code, and the errors that were printed. Output is encoded as for a terminal."""
    printed, errors = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(errors):
        return main(words), errors.getvalue()
