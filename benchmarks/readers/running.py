"""Runs a command in this process."""

import contextlib
import functools
import io
from unittest import mock

from trainprobe.cli import parser
from trainprobe.cli.main import main

_build_parser_once = functools.cache(parser.build_parser)  # it takes longer than a small input


def run(words):
    """The exit code, and the errors that were printed. Output is encoded as for a terminal."""
    printed, errors = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with (
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(errors),
        mock.patch.object(parser, "build_parser", _build_parser_once),
    ):
        return main(words), errors.getvalue()
