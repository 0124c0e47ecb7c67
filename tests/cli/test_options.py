"""An option means one thing in every command and in Python, and none is passed over."""

import argparse
import csv
import inspect
import os
import signal
import subprocess
import sys
from collections import defaultdict

import pytest

import trainprobe
from support.command_lines import all_parsers, own_arguments
from support.pages import contents, record
from trainprobe.capture import options as recording
from trainprobe.cli import nan, run
from trainprobe.cli.main import main
from trainprobe.cli.options import SHARED, keyword_of
from trainprobe.cli.parser import parse

PARSERS = all_parsers()
OWN = {name: parser for name, parser in PARSERS.items() if "msprobe" not in name}


def actions_of(parser):
    return [action for action in parser._actions if action.option_strings and action.dest != "help"]


def flags_of(name):
    return {action.option_strings[-1]: action for action in actions_of(OWN[f"trainprobe {name}"])}


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}


def test_a_flag_has_one_meaning():
    uses = defaultdict(list)
    for parser in OWN.values():
        for action in actions_of(parser):
            for flag in action.option_strings:
                uses[flag].append(action)
    shared = {flag: actions for flag, actions in uses.items() if len(actions) > 1}
    assert {"-o", "--json", "--against", "--workers"} <= shared.keys()
    for flag, actions in shared.items():
        forms = {
            (type(a), *a.option_strings, a.dest, a.nargs, a.type, a.metavar, a.default)
            for a in actions
        }
        assert len(forms) == 1, flag
        declared = SHARED[actions[0].option_strings[-1]]
        assert all(action.help.startswith(declared["help"]) for action in actions), flag


def test_flags_are_the_keywords_of_python():
    recorded = {keyword_of(flag).removeprefix("no_") for flag in run.RECORD_FLAGS}
    assert recorded == keywords_of(trainprobe.record)
    of_python_alone = {"metrics", "callback", "alerts", "on_alert"}
    monitored = set(map(keyword_of, run.MONITOR_FLAGS))
    assert monitored == keywords_of(trainprobe.monitor) - of_python_alone
    for name, function in ("compare", trainprobe.compare), ("nan", trainprobe.find_nonfinite):
        assert keywords_of(function) <= set(map(keyword_of, flags_of(name)))
    ways = {"--out", "-m", "--seed", "--framework", "--monitor", "--profile", "--graph-dump"}
    assert flags_of("run").keys() == {*run.RECORD_FLAGS, *run.MONITOR_FLAGS, *ways}
    for flag, words in ("--depth", recording.DEPTHS), ("--values", recording.SIDES):
        assert set(flags_of("run")[flag].type.load()) == set(words)


@pytest.mark.parametrize("name", [name for name, parser in PARSERS.items() if parser.add_help])
def test_every_help_has_examples_that_parse(name):
    text = PARSERS[name].format_help()
    assert all(
        action.help
        for action in PARSERS[name]._actions
        if action.dest not in ("command", argparse.SUPPRESS)
    )
    examples = text.partition("\nexamples:\n")[2].splitlines()
    assert examples
    for line in examples:
        assert parse(own_arguments(line)).parser.prog.startswith(name), line


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    record(folder / "run")
    (folder / "a.yaml").write_text("lr: 0.1\n")
    (folder / "b.yaml").write_text("lr: 0.2\n")
    return folder


@pytest.mark.parametrize(
    ("line", "words"),
    [
        # It would do nothing.
        ("demo --overwrite", "--overwrite needs a folder"),
        ("run --steps 0 a.py", "--steps is an option of a recording"),
        ("run --no-dropout a.py", "--no-dropout is an option of a recording"),
        ("run -o x --window 3 a.py", "--watch"),
        ("run -o x --csv-log a.py", "--csv-log is an option of --monitor"),
        ("run -o x --monitor --tensors * a.py", "--tensors does not apply to --monitor"),
        ("run --profile a.py", "--profile needs a folder"),
        ("run -o x --profile --every 2 a.py", "--every does not apply to --profile"),
        ("run -o x --profile --monitor a.py", "--monitor does not apply to --profile"),
        ("run -o x --graph-dump tensors --profile a.py", "--profile does not apply"),
        ("run -o x --graph-dump tensors --monitor a.py", "--monitor does not apply"),
        ("run -o x --graph-dump tensors --check a.py", "--check does not apply"),
        ("compare run run --saved-values --workers 2", "--workers does not apply"),
        ("compare run run --mask m --noise run", "--noise does not apply"),
        ("ranks run --against run", "--against is for a table"),
        ("repro run --rank 0", "--rank says where a call is"),
        ("repro run --call 0 --include mm", "--include is for finding the culprit"),
        ("show run --call 0 -o x.npy", "--out writes one tensor"),
        ("diff-config --save x --html x.html", "--html does not apply to --save"),
        ("profile x --trace-size 1MB", "--trace-size cuts the merged trace"),
        ("profile x --threshold 0", "--threshold needs a baseline"),
        ("view run --port 1 --html x.html", "not allowed with argument --port"),
        ("view run --noise run", "--noise does not apply"),
        # A value is read one way, and the error names the flag.
        ("run -o x --steps 3-1 a.py", "--steps: cannot read '3-1'"),
        ("profile x -o y --trace-steps 3-1", "--trace-steps: cannot read '3-1'"),
        ("run -o x --tensor-budget much a.py", "--tensor-budget: cannot read 'much'"),
        ("run -o x --phases forward,up a.py", "--phases: 'up' is not one of input,"),
        ("run -o x --depth modules,operators a.py", "--depth: give only one of"),
        *(
            (f"{c} run --workers 0", "--workers: cannot read '0'")
            for c in ("nan", "check", "profile")
        ),
        ("show run --step=-1", "--step: cannot read '-1'"),
        ("check run --timeout nan", "--timeout: cannot read 'nan'"),
        ("nan run --html=", "--html: the path is empty"),
        ("nan run --scheduler=", "--scheduler: it is empty"),
        ("show run --steps 0", "Did you mean --step? See `trainprobe show --help`."),
        *((f"{c} ~nobody-at-all/run", "~nobody-at-all") for c in ("nan", "trend", "profile")),
        ("diff-weights ~nobody-at-all/a run", "~nobody-at-all"),
        ("nan run --scheduler 127.0.0.1:::", "no host with a port"),
        ("nan run run", "'run' is one argument too many"),
        # Something would be lost.
        ("diff-config a.yaml b.yaml --csv ./b.yaml", "b.yaml is also an input"),
        ("nan run --html run/rank0.trainprobe", "is also a file of an input"),
        ("show run --tensor 0 -o run/rank0.setup.json", "is also a file of an input"),
        ("compare run run --csv x --html x", "x is also the file of --html"),
    ],
)
def test_refusals(folder, line, words, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    before = sorted(folder.rglob("*"))
    assert main(line.split()) == 2
    assert words in capsys.readouterr().err
    assert sorted(folder.rglob("*")) == before


def test_repeated_ranges_add_up_and_a_home_folder_is_expanded(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = parse(["run", "--out=~/x", "--steps", "0", "--steps", "4-", "a.py", "--steps", "2"])
    assert str(recording.parse_numbers("steps", options.steps)) == "0,4-"
    assert options.out == tmp_path / "x" and options.script == ["a.py", "--steps", "2"]


def test_differences_of_set_ups_make_a_table(folder, tmp_path):
    paths = folder / "a.yaml", folder / "b.yaml", "--csv", tmp_path / "t.csv"
    assert main(["diff-config", *map(str, paths)]) == 1
    (row,) = csv.DictReader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())
    assert (row["name"], row["A"], row["B"]) == ("lr", "0.1", "0.2")


@pytest.mark.parametrize(
    ("choice", "module", "name"),
    [
        ("--module last", "last", "Block input"),
        ("--tensor last.linear.bias", "last.linear", "bias"),
        ("--call 8", "first.linear", "Linear input"),
    ],
)
def test_a_page_opens_on_what_is_shown(folder, tmp_path, choice, module, name):
    page = tmp_path / "page.html"
    assert (
        main(["show", str(folder / "run"), "--step", "1", *choice.split(), f"--html={page}"]) == 0
    )
    index, parts = contents(page)
    assert index["start"] == [0, 1] and next(iter(parts)) == "step/0/1"
    side, call = parts["step/0/1"]["sides"][0], index["startCall"]
    assert side["modules"][side["module"][call]]["path"] == module
    assert side["names"][side["name"][call]] == name


def test_a_link_in_a_run_does_not_choose_where_a_check_writes(tmp_path, capsys):
    (record(tmp_path / "run") / "check").symlink_to(tmp_path)
    assert main(["check", str(tmp_path / "run")]) == 2
    assert "is a symbolic link" in capsys.readouterr().err


def test_sigterm_unwinds_a_command(monkeypatch):
    def terminated(options):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(nan, "execute", terminated)
    before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="143"):
            main(["nan", "run"])
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGTERM, before)


def test_running_out_of_memory_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr(nan, "execute", lambda options: bytes(2**62))
    assert main(["nan", "run"]) == 2
    assert "not enough memory" in capsys.readouterr().err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_behind_stdout_is_one_line(folder):
    command = [sys.executable, "-m", "trainprobe", "show", folder / "run", "--json"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "No space left" in line


def test_closed_outputs_leave_the_exit_code_as_it_is(folder):
    line = '"$0" -m trainprobe compare run run >&- 2>&-'
    assert subprocess.run(["sh", "-c", line, sys.executable], cwd=folder).returncode == 0
