"""Completion as a user gets it: typed into a real shell, on a terminal."""

import contextlib
import io
import os
import pty
import re
import select
import shutil
import subprocess

import pytest

from trainprobe.cli.main import main

# What is typed before the tab key, and the word that then stands last.
CASES = {
    "diff-w": "diff-weights",
    "compare --map": "--mapping",
    "compare refe": "reference.npy",
    "compare reference.npy runs/su": "runs/suspect.npy",
    "compare a b --noise refe": "reference.npy",
    "nan --workers 2 refe": "reference.npy",
    "run --depth st": "structure",
    "run -o x --measures underf": "underflow",
    "run -o x tra": "train.py",
    "check x --perturb sw": "swap",
    "msprobe acc_": "acc_check",
    "msprobe compare -tensor_l": "-tensor_log",
    "msprobe compare -tp refe": "reference.npy",
    "completion f": "fish",
}
# Each shell's arguments, and how it loads the script. `trainprobe` only says what it was given.
STARTS = {
    "bash": (["--norc", "-i"], 'source ./script; trainprobe() { echo "<${@: -1}>"; }'),
    "zsh": (
        ["-f", "-i"],
        "mkdir f; cp script f/_trainprobe; fpath=($PWD/f $fpath); "
        'autoload -U compinit; compinit -u -D; trainprobe() { echo "<${@: -1}>"; }',
    ),
    "fish": (
        ["--no-config", "-i"],
        'source ./script; function trainprobe; echo "<$argv[-1]>"; end',
    ),
}


def read_until(terminal, pattern):
    text = ""
    while not (found := re.search(pattern, text)):
        assert select.select([terminal], [], [], 60)[0], text
        text += os.read(terminal, 65536).decode(errors="replace")
    return found


@pytest.mark.parametrize("shell", STARTS)
def test_the_tab_key_completes_commands_options_words_and_paths(shell, tmp_path):
    for program in shell, "setsid":
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    with contextlib.redirect_stdout(io.StringIO()) as script:
        assert main(["completion", shell]) == 0
    (tmp_path / "script").write_text(script.getvalue())
    (tmp_path / "runs").mkdir()
    for name in "reference.npy", "runs/suspect.npy", "train.py":
        (tmp_path / name).touch()
    (arguments, start), (terminal, other_end) = STARTS[shell], pty.openpty()
    (tmp_path / "start").write_text(start)
    process = subprocess.Popen(
        ["setsid", "--ctty", shell, *arguments],
        stdin=other_end,
        stdout=other_end,
        stderr=other_end,
        cwd=tmp_path,
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TERM": "dumb"},
    )
    try:
        os.write(terminal, b"source ./start; trainprobe ready\n")
        read_until(terminal, "<ready>")
        found = {}
        for typed in CASES:
            os.write(terminal, f"trainprobe {typed}\t\n".encode())
            found[typed] = read_until(terminal, r"<(\S*)>")[1]
        assert found == CASES
    finally:
        process.kill()
        process.wait()
        os.close(terminal)
        os.close(other_end)
