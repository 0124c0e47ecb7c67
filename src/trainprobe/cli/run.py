"""Record, monitor or profile an unedited script or module."""

import argparse
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainprobe.capture.frameworks import FRAMEWORKS, MINDSPORE
from trainprobe.cli import values
from trainprobe.cli.options import (
    Declaration,
    add_own,
    add_shared,
    given,
    keyword_of,
    one,
    patterns,
    ranges,
    refuse,
    several,
    switch,
)
from trainprobe.cli.output import print_aside
from trainprobe.cli.values import Words
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.launching.job import Job

EXAMPLES = """\
  trainprobe run -o runs/reference --steps 0-2 train.py --lr 1e-4
  trainprobe run -o runs/attention --modules 'blocks.*.attn' --tensors '*' -m mypackage.train
  torchrun --nproc-per-node 2 -m trainprobe run -o runs/two train.py
  trainprobe run -o runs/long --monitor --every 10 train.py
  trainprobe run -o runs/slow --profile --steps 5-7 train.py
  trainprobe run -o runs/graph --graph-dump tensors --steps 0-1 mindspore_train.py
  trainprobe run script_that_imports_msprobe.py"""


def _phases() -> list[str]:
    from trainprobe.schema.records import Phase

    return [phase.label for phase in Phase]


def _measures() -> tuple[str, ...]:
    from trainprobe.capture.monitor.plan import MEASURES

    return ("default", "all", "none", *MEASURES)


_DEPTHS = Words(lambda: ("operators", "modules", "structure"))
_SIDES = Words(lambda: ("all", "inputs", "outputs"))
_OF_LAUNCH = {
    "--seed": one("N", values.number, "first seed everything, and ask for deterministic kernels"),
    "--framework": one(
        "NAME",
        Words(lambda: tuple(FRAMEWORKS)),
        f"{' or '.join(FRAMEWORKS)}, where the script's imports do not show it",
    ),
}
# Under each title of the help. A flag is the keyword of record() with the same name.
_OF_RECORDING: dict[str, dict[str, Declaration]] = {
    "what to record": {
        "--steps": ranges("only these steps, from 0"),
        "--first-step": one("N", values.number, "the number of the first step, when resuming"),
        "--every": one("N", values.count, "only every Nth step"),
        "--on-request": one(
            "N", values.count, "wait, and record N steps at each `touch RUN/record` or SIGUSR2"
        ),
        "--ranks": ranges("only these ranks"),
        "--modules": patterns("only inside modules that match, such as 'blocks.*.attn'"),
        "--operators": patterns("only operators that match"),
        "--depth": one("DEPTH", _DEPTHS, "operators (the default), modules, or structure"),
        "--scope": one(
            "FROM,TO", str, "from the call that matches FROM to the one that matches TO"
        ),
        "--tokens": ranges("only these model calls of each step, for generation"),
        "--phases": several(
            "PHASES",
            Words(_phases, is_list=True),
            "only these of input, parameter, forward, backward and optimizer",
        ),
        "--values": one(
            "SIDE", _SIDES, "fingerprint all (the default), only inputs or only outputs"
        ),
        "--tensors": patterns("save tensors of modules, operators and weights that match; '*' all"),
        "--tensor-budget": one("SIZE", values.size, "the most that a rank saves (default: 10GB)"),
        "--per-token": switch("sketch each token, to compare runs that batch or decode otherwise"),
        "--inside-compiled": switch("record the modules inside torch.compile too"),
    },
    "judging while it runs": {
        "--probe": switch("test each model once for leaks between tokens or samples, for diagnose"),
        "--stop": switch("with --against: end the script where the runs diverge"),
        "--check": switch("recompute each operator in float64; slow"),
        "--watch": one("N", values.count, "store only the steps around the first N NaNs"),
        "--window": one("N", values.count, "with --watch: steps to store before each (default: 2)"),
    },
    "an equal start (these change the training)": {
        "--no-dropout": switch("turn all dropout off"),
        "--random-on-cpu": switch("draw all random numbers on the CPU"),
        "--save-start": switch("save the first weights and every batch"),
        "--start-from": one("RUN", values.path, "use that run's first weights and batches"),
        "--save-lockstep": one(
            "N", values.count, "save samples and routing, and weights and state every N steps"
        ),
        "--lockstep": one("RUN", values.path, "replay that run's choices, and take over its state"),
    },
    "what if (these change the training)": {
        "--widen": patterns(
            "compute modules and operators that match in the next higher precision"
        ),
        "--on-cpu": patterns("compute modules and operators that match on the CPU"),
        "--inputs-from": one("RUN", values.path, "take the inputs of --inputs-of from that run"),
        "--inputs-of": patterns("with --inputs-from: the modules that get that run's inputs"),
    },
}
# And here of monitor().
_OF_MONITOR = {
    "--measures": several(
        "MEASURES", Words(_measures, is_list=True), "default, all, activations, moments, ..."
    ),
    "--record-on-alert": one("N", values.count, "after an alert, record N steps in full"),
    "--csv-log": switch("also write each rank's rows as CSV, in the run's folder"),
    "--tensorboard": switch("also write them for TensorBoard"),
}
_OF_GRAPH_MODE = {
    "--graph-dump": one(
        "KIND",
        Words(lambda: ("tensors", "statistics", "exceptions")),
        "dump kernels' tensors, statistics or exceptions instead of recording",
    )
}

# What each way of running takes.
_OF_ALL = ("--overwrite", "--steps", "--ranks", "--modules")
RECORD_FLAGS = (
    "--overwrite",
    "--against",
    "--layout",
    *(f for g in _OF_RECORDING.values() for f in g),
)
_SHARED_BY_MONITOR = (*_OF_ALL, "--every", "--on-request")
MONITOR_FLAGS = (*_SHARED_BY_MONITOR, *_OF_MONITOR, "--resume")
_PROFILE_FLAGS = ("--overwrite", "--steps", "--ranks")
_GRAPH_DUMP_FLAGS = (*_OF_ALL, "--operators", "--values")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "trainprobe run [-o PATH] [options] (SCRIPT | -m MODULE) [arguments ...]"
    add, rest = parser.add_argument, argparse.REMAINDER
    add("script", metavar="SCRIPT", nargs=rest, help="the script; all that follows is its own")
    add("-m", dest="module", nargs=rest, help="run a module instead, as python -m does")
    add_shared(parser, "--out", detail="the run; a script that uses msprobe needs none")
    add_shared(parser, "--overwrite")
    add_own(parser, _OF_LAUNCH)
    groups = selection, judging, *_ = [parser.add_argument_group(t) for t in _OF_RECORDING]
    add_shared(judging, "--against", detail="(tensors are saved where the runs diverge)")
    for group, declarations in zip(groups, _OF_RECORDING.values(), strict=True):
        add_own(group, declarations)
    add_shared(selection, "--layout", detail="(to compare across layouts)")
    group = parser.add_argument_group("watching a long run", _also(_SHARED_BY_MONITOR[1:]))
    add_own(group, {"--monitor": switch("monitor instead of recording; see `trend`")} | _OF_MONITOR)
    add_shared(group, "--resume")
    group = parser.add_argument_group("finding what is slow", _also(_PROFILE_FLAGS[1:]))
    add_own(group, {"--profile": switch("profile steps 5-7 instead of recording; see `profile`")})
    group = parser.add_argument_group("MindSpore's graph mode", _also(_GRAPH_DUMP_FLAGS[1:]))
    add_own(group, _OF_GRAPH_MODE)


def _also(flags: tuple[str, ...]) -> str:
    return f"{', '.join(flags[:-1])} and {flags[-1]} apply too."


def execute(options: argparse.Namespace) -> int:
    from dataclasses import replace

    from trainprobe.compat import importable
    from trainprobe.launching.job import Job
    from trainprobe.launching.launcher import launch

    is_module = options.module is not None
    program = [*(options.module or ()), *options.script]
    if program[:1] == ["--"]:
        del program[0]
    if not program:
        raise TrainprobeError("name a script, or a module with -m. See `trainprobe run --help`.")
    dump = _graph_dump(options) if options.graph_dump else None
    job = Job(seed=options.seed) if dump else _job(options)
    job = replace(job, import_first=os.path.dirname(importable.__file__))  # for `import msprobe`
    sys.path.insert(0, job.import_first)
    code = launch(job, program[0], is_module, program[1:], options.framework, dump)
    if options.out is None and not code and "msprobe" not in sys.modules:
        print_aside(
            f"nothing was recorded here: {program[0]} did not import msprobe. "
            "Name a folder with -o."
        )
    return code


def _job(options: argparse.Namespace) -> "Job":
    from trainprobe.launching.job import Job, Way

    way = Way.PROFILE if options.profile else Way.MONITOR if options.monitor else Way.RECORD
    if way is Way.PROFILE:
        refuse(options, ["--monitor"], reason := "does not apply to --profile. Leave it out")
        keywords = _keywords(options, _PROFILE_FLAGS, reason)
        if options.out is None:
            raise TrainprobeError("--profile needs a folder. Name it with -o.")
    elif way is Way.MONITOR:
        keywords = _keywords(options, MONITOR_FLAGS, "does not apply to --monitor. Leave it out")
        if options.out is None:
            raise TrainprobeError("--monitor needs a folder. Name it with -o.")
    else:
        keywords = _keywords(options, RECORD_FLAGS, "is an option of --monitor. Add that")
        if options.out is None:
            refuse(options, RECORD_FLAGS, "is an option of a recording. Name its folder with -o")
            return Job(seed=options.seed)
    if keywords.pop("no_dropout", False):
        keywords["dropout"] = False
    for name, value in keywords.items():
        if isinstance(value, Path) or (name == "layout" and os.path.exists(value)):
            keywords[name] = Path(value).absolute()
    directory = None
    with suppress(OSError):  # it has been removed
        directory = Path.cwd()
    folder = Path(options.out).absolute()
    return Job(folder, way, keywords, options.seed, directory=directory)


def _graph_dump(options: argparse.Namespace) -> Any:
    from trainprobe.capture.mindspore.graph_dump import chosen_dump, dumping

    reason = "does not apply to --graph-dump. Leave it out"
    refuse(options, ["--monitor", "--profile"], reason)
    keywords = _keywords(options, _GRAPH_DUMP_FLAGS, reason)
    if options.framework not in (None, MINDSPORE.name):
        raise TrainprobeError(
            f"--graph-dump is for MindSpore. Leave it out, or --framework {options.framework}."
        )
    if options.out is None:
        raise TrainprobeError("--graph-dump needs a folder. Name it with -o.")
    return dumping(chosen_dump(options.out, options.graph_dump, **keywords))


def _keywords(options: argparse.Namespace, own: Iterable[str], reason: str) -> dict[str, Any]:
    """The flags of another way of running are refused for `reason`."""
    chosen = given(options, own)
    refuse(options, (f for f in (*RECORD_FLAGS, *MONITOR_FLAGS) if f not in chosen), reason)
    return {keyword_of(flag): value for flag, value in chosen.items()}
