"""The `trainprobe` command. Only here do errors become a line on stderr and an exit code."""

import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from trainprobe.schema.errors import TrainprobeError

_BAD_INPUT = 2
_INTERRUPTED, _BROKEN_PIPE, _TERMINATED = 130, 141, 143  # as a shell reports those signals


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    is_host = given[:1] == ["run"]  # then signals, stdout and --json are the script's
    for name in () if is_host else ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell, as with >&-
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    try:
        with nullcontext() if is_host else _unwinding_on_sigterm():
            return _execute(given)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # `trainprobe show ... | head`
        _drop_unwritten_output()
        return _BROKEN_PIPE
    except TrainprobeError as error:
        problem = str(error)
    except MemoryError:
        problem = "there is not enough memory. Give fewer steps or ranks, or use a larger machine."
    except OSError as error:
        where = f"cannot use {error.filename}" if error.filename else "cannot read or write"
        problem = f"{where}: {error.strerror or error}. Check the disk and its free room."
    print(f"trainprobe: {problem}", file=sys.stderr)
    if "--json" in given and not is_host:
        from trainprobe.cli.output import print_json

        with suppress(OSError):
            print_json({"status": "error", "culprit": None, "error": problem})
    _drop_unwritten_output()
    return _BAD_INPUT


def _execute(arguments: list[str]) -> int:
    from trainprobe.cli.parser import parse  # here, so that an early Ctrl-C is caught too

    options = parse(arguments)
    if options.execute is None:
        options.parser.print_help()
        return _BAD_INPUT
    code: int = options.execute(options)
    if sys.stdout is not None:
        sys.stdout.flush()
    return code


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C, so that scratch files and workers go."""
    is_ours = False
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
            is_ours = True
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _drop_unwritten_output() -> None:
    """Or Python would try again at exit, and print a traceback."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
