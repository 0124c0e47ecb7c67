"""Runs the `check` and `repro` commands, and reads stored checks."""

import json

from trainprobe.cli.main import main
from trainprobe.store.reader import open_run


def command(capsys, *arguments):
    capsys.readouterr()
    code = main([*map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out)


def stored(folder):
    """Each checked call's operator and check."""
    process = open_run(folder).processes[0]
    assert not process.problem
    steps = map(process.step, process.step_numbers)
    return [(step.signature(i).name, check) for step in steps for i, check in step.checks.items()]
