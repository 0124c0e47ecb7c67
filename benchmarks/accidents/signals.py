"""Interrupts and kills commands that have workers, and looks at what is left of them."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

WAYS = {
    "Ctrl-C": (os.killpg, signal.SIGINT),
    "SIGINT": (os.kill, signal.SIGINT),
    "SIGTERM": (os.kill, signal.SIGTERM),
    "SIGKILL": (os.kill, signal.SIGKILL),
}
# Like a kernel that hangs: it holds the interpreter's lock, so no thread can end the process.
HANG = "import ctypes, pathlib; pathlib.Path('busy').touch(); ctypes.PyDLL(None).sleep(600)"
TRAINING = """
import pathlib, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(10**9):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    if step == 3:
        pathlib.Path('busy').touch()
"""
_SECONDS = 60


def members(session):
    """The living processes of a session that was started here."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[3]) == session and fields[0] != "Z":
                found.append(int(path.parent.name))
    return found


def _until(holds):
    deadline = time.monotonic() + _SECONDS
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.02)
    return holds()


def stop(findings, command, folder, way, processes=0, delay=0.0):
    """The signal comes `delay` after there are so many processes, or else once one is busy."""
    (folder / "busy").unlink(missing_ok=True)
    case, log = f"{way} after {delay:.2f} s: {command}", folder / "log"
    with log.open("w") as file:
        parent = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            stdout=file,
            stderr=file,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
        )

    def is_ready():
        is_busy = (folder / "busy").exists() or "Ctrl-C ends it" in log.read_text()
        return len(members(parent.pid)) >= processes if processes else is_busy

    try:
        _until(lambda: is_ready() or parent.poll() is not None)
        findings.require(parent.poll() is None, "it ended by itself", (case, log.read_text()))
        time.sleep(delay)
        if parent.poll() is None:
            findings.cases += 1
            send, number = WAYS[way]
            send(parent.pid, number)
        findings.require(_until(lambda: not members(parent.pid)), "a process is left", case)
    finally:
        for pid in members(parent.pid):
            os.kill(pid, signal.SIGKILL)
        parent.wait()
    findings.require("Traceback" not in log.read_text(), "a traceback", (case, log.read_text()))
    is_tidy = way == "SIGKILL" or "run" in command[:3] or not list(folder.rglob("*.partial"))
    findings.require(is_tidy, "a scratch file is left", case)


def interruptions(findings, scratch, random, count):
    from accidents.children import Child
    from accidents.training import train
    from accidents.while_writing import as_rank
    from support.captures import gpu_job
    from support.dumping import dump

    for rank in 0, 1:
        Child("run", scratch / "job", 150, prepare=as_rank(rank, 2, 1)).finish()
    train("tensors", scratch / "small")
    dump(scratch / "dump", level="L1")
    gpu_job(scratch / "captures", 2, 3000)
    (scratch / "hang.py").write_text(HANG)
    (scratch / "train.py").write_text(TRAINING)
    # Each with the number of processes at which its first worker is starting.
    commands = {
        "compare job job --workers 2": 4,
        "ranks job --workers 2": 4,
        "profile captures --workers 2 -o tables": 4,
        "check small --workers 2 --import hang.py": 2,
        "repro small --call 16 --import hang.py": 2,
        "msprobe multi_run_ut -api_info dump -n 2 --import hang.py": 4,
        "view small": 0,
        "run -o recorded --overwrite --check train.py": 0,
    }
    cases = [(command, way) for command in commands for way in WAYS]
    for command, way in (cases * count)[:count]:
        shutil.rmtree(scratch / "tables", ignore_errors=True)
        for path in scratch.rglob("*.partial"):
            path.unlink()
        processes = commands[command] * ("hang.py" not in command or random.random() < 0.5)
        arguments = ["-m", "trainprobe", *command.split()]
        stop(findings, arguments, scratch, way, processes, random.random() ** 2)
