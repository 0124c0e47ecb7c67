"""Stands in for `python`: the program runs in a fork of a process that has imported PyTorch.

    warm_python.py SOCKET                             serves, until its stdin ends
    warm_python.py SOCKET [-u] [-c | -m] PROGRAM ...  runs a program there

The program gets the caller's streams, folder and variables, and ends as an interpreter does. The
caller ends with its exit code or signal, and killing the caller kills the program.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import types
from contextlib import suppress
from importlib import import_module
from select import select

# Nothing of trainprobe, so that tests still see what it imports.
PRELOADED = ("ml_dtypes", "torch", "torch._dynamo", "torch.distributed.run")


def call(address, arguments):
    if len(os.listdir("/dev/fd")) > 4:  # pools hand their workers further pipes
        os.execv(sys.executable, [sys.executable, *arguments])
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        request = arguments, os.getcwd(), dict(os.environ), os.getppid()
        server.sendall(json.dumps(request).encode() + b"\n")
        code = int(server.makefile().readline())
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def serve(address):
    """Returns a request, and only in the fork that is to run it."""
    listener = socket.create_server(address, family=socket.AF_UNIX)
    for name in PRELOADED:
        import_module(name)
    gc.freeze()
    print("ready", flush=True)
    while sys.stdin not in select([listener, sys.stdin], [], [])[0]:
        caller = listener.accept()[0]
        if not os.fork():
            listener.close()
            return _supervise(caller)
        caller.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _supervise(caller):
    streams = socket.recv_fds(caller, 1, 3)[1]
    with caller.makefile() as lines:
        request = json.loads(lines.readline())
    program = os.fork()
    for number, stream in enumerate(streams):
        if not program:
            os.dup2(stream, number)
        os.close(stream)
    if not program:
        caller.close()
        return request

    def end_with_the_caller():
        caller.recv(1)
        os.kill(program, signal.SIGKILL)

    threading.Thread(target=end_with_the_caller, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
    with suppress(OSError):
        caller.sendall(b"%d\n" % code)
    os._exit(0)


def run(arguments, folder, variables, parent):
    # The product's workers end unless their parent is the process that started them.
    own, real_parent = os.getpid(), os.getppid
    os.getppid = lambda: parent if os.getpid() == own else real_parent()
    standard = [path for path in sys.path[1:] if path not in _search_path()]
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["tempfile"].tempdir = None
    if arguments[0] == "-u":
        sys.stdout.reconfigure(write_through=True)
        del arguments[0]
    kind, *sys.argv = arguments if arguments[0] in ("-c", "-m") else ["", *arguments]
    first = folder if kind else os.path.dirname(os.path.abspath(sys.argv[0]))
    sys.path[:] = [first, *_search_path(), *standard]
    if kind == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif kind == "-c":
        source, sys.argv[0] = sys.argv[0], "-c"
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(source, "<string>", "exec"), vars(main))
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def _search_path():
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(path) for path in paths if path]


if __name__ == "__main__":
    if sys.argv[2:]:
        call(sys.argv[1], sys.argv[2:])
    run(*serve(sys.argv[1]))
