"""Record an unedited script or module."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe run -o runs/reference --steps 0-2 train.py --lr 1e-4
  trainprobe run -o runs/attention --modules 'blocks.*.attn' --tensors '*' -m mypackage.train
  torchrun --nproc-per-node 2 -m trainprobe run -o runs/two train.py
  trainprobe run -o runs/long --monitor --every 10 train.py
  trainprobe run -o runs/graph --graph-dump tensors --steps 0-1 mindspore_train.py
  trainprobe run script_that_imports_msprobe.py"""

# Each of these is the keyword of record() with the same name.
_CHOICES = {
    "depth": ("DEPTH", "operators (the default), modules, or structure"),
    "steps": ("N", "steps to record, from 0: 3, 4-6, 10- or 0,4-6"),
    "ranks": ("N", "ranks to record, written like steps"),
    "tokens": ("N", "which model calls of each step to record, from 0; for generation"),
    "scope": ("FROM,TO", "record from the call that matches FROM to the one that matches TO"),
    "values": ("SIDE", "fingerprint all values (the default), or only inputs or outputs"),
    "tensor_budget": ("SIZE", "the most that one rank spends on saved tensors (10GB)"),
    "layout": ("LAYOUT", "a file, or sizes such as tensor=2,pipeline=2; to compare across layouts"),
}
_LISTS = {
    "modules": "record only inside modules that match",
    "operators": "record only operators that match",
    "phases": "record only these of input, parameter, forward, backward and optimizer",
    "tensors": "save the tensors of modules, operators and weights that match; '*' saves all",
    "widen": "compute modules and operators that match in the next wider type",
    "on_cpu": "compute modules and operators that match on the CPU",
    "inputs_of": "with --inputs-from: the modules that get that run's inputs",
}
_OTHERS = (
    "overwrite",
    "check",
    "against",
    "stop",
    "watch",
    "window",
    "dropout",
    "random_on_cpu",
    "save_start",
    "start_from",
    "inputs_from",
    "inside_compiled",
)
_OF_MONITOR = ("measures", "targets", "every", "record_on_alert", "csv", "tensorboard", "resume")
_OF_BOTH = ("steps", "ranks", "overwrite")
_OF_GRAPH_DUMP = (*_OF_BOTH, "modules", "operators", "values")


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "trainprobe run [-o DIR] [options] (script.py | -m module) [arguments ...]"
    add = parser.add_argument
    add("-o", "--out", metavar="DIR", help="where to record; a script that uses msprobe needs none")
    add("--overwrite", action="store_true", help="replace a run that is already there")
    add("--seed", type=int, help="seed everything and ask for deterministic kernels first")
    text = "the script's framework, where its imports do not show it"
    add("--framework", choices=("torch", "mindspore"), help=text)
    add("--check", action="store_true", help="recompute each operator in float64; slow")
    add("--against", metavar="RUN", help="compare while running; save tensors where the runs part")
    add("--stop", action="store_true", help="with --against: end the script there")
    add("--watch", type=int, metavar="N", help="store only the steps around the first N NaNs")
    add("--window", type=int, metavar="N", help="with --watch: steps to store before each (2)")
    add("--no-dropout", dest="dropout", action="store_false", help="turn all dropout off")
    add("--random-on-cpu", action="store_true", help="draw all random numbers on the CPU")
    add("--save-start", action="store_true", help="save the first weights and every batch")
    add("--start-from", metavar="RUN", help="use that run's first weights and batches")
    add("--inputs-from", metavar="RUN", help="take the inputs of --inputs-of from that run")
    add("--inside-compiled", action="store_true", help="record modules inside torch.compile too")
    for name, (metavar, text) in _CHOICES.items():
        add(f"--{name.replace('_', '-')}", metavar=metavar, help=text)
    for name, text in _LISTS.items():
        add(f"--{name.replace('_', '-')}", action="append", metavar="A,B", help=text)
    text = "for MindSpore's graph mode: dump kernels' tensors, statistics or exceptions"
    add("--graph-dump", metavar="KIND", help=text)
    _declare_monitor(parser.add_argument_group("watching a long run").add_argument)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="the script and its own arguments")


def _declare_monitor(add: Callable[..., object]) -> None:
    add("--monitor", action="store_true", help="monitor instead of recording; see `trend`")
    add("--measures", action="append", metavar="A,B", help="default, all, activations, moments...")
    add("--targets", action="append", metavar="A,B", help="only modules and parameters that match")
    add("--every", type=int, metavar="N", help="measure only every Nth step")
    add("--record-on-alert", type=int, metavar="N", help="after an alert, record N steps in full")
    add("--csv", action="store_true", help="also write the rows as CSV")
    add("--tensorboard", action="store_true", help="also write them for TensorBoard")
    add("--resume", action="store_true", help="go on in a folder that holds a monitored run")


def execute(options: argparse.Namespace) -> int:
    from trainprobe.compat import importable
    from trainprobe.launcher import launch

    is_module = options.module is not None
    program = [*(options.module or ()), *options.script]
    if program[:1] == ["--"]:
        del program[0]
    if not program:
        raise TrainprobeError("name a script, or a module with -m. See `trainprobe run --help`.")
    given = {name: getattr(options, name) for name in (*_CHOICES, *_LISTS, *_OTHERS)}
    given = {name: value for name, value in given.items() if value is not None}
    start = _monitor if options.monitor else _recorder
    recorder = (start if options.graph_dump is None else _graph_dump)(options, given)
    sys.path.insert(0, os.path.dirname(importable.__file__))  # where `import msprobe` leads
    code = launch(recorder, program[0], is_module, program[1:], options.seed, options.framework)
    if recorder is None and not code and "msprobe" not in sys.modules:
        print(
            f"trainprobe: nothing was recorded here: {program[0]} did not import msprobe. "
            "Name a folder with -o.",
            file=sys.stderr,
        )
    return code


def _recorder(options: argparse.Namespace, given: dict[str, Any]) -> Any:
    from trainprobe.session import record

    _refuse({name: getattr(options, name) for name in _OF_MONITOR}, "of --monitor. Add that")
    if options.out is None:
        _refuse(given, "of a recording. Name its folder with -o")
        return None
    return record(None, options.out, **given)


def _monitor(options: argparse.Namespace, given: dict[str, Any]) -> Any:
    from trainprobe.monitoring import monitor

    _refuse(
        {n: v for n, v in given.items() if n not in _OF_BOTH}, "of a recording, not of --monitor"
    )
    if options.out is None:
        raise TrainprobeError("--monitor needs a folder. Name it with -o.")
    own = {name: getattr(options, name) for name in (*_OF_MONITOR, *_OF_BOTH)}
    return monitor(None, None, options.out, **{n: v for n, v in own.items() if v is not None})


def _graph_dump(options: argparse.Namespace, given: dict[str, Any]) -> Any:
    from trainprobe.capture.mindspore.graph_dump import chosen_dump, dumping

    others = {name: getattr(options, name) for name in ("monitor", *_OF_MONITOR)} | given
    _refuse({n: v for n, v in others.items() if n not in _OF_GRAPH_DUMP}, "that --graph-dump lacks")
    if options.out is None:
        raise TrainprobeError("--graph-dump needs a folder. Name it with -o.")
    own = {name: value for name, value in given.items() if name in _OF_GRAPH_DUMP}
    return dumping(chosen_dump(options.out, options.graph_dump, **own))


def _refuse(given: dict[str, Any], belonging: str) -> None:
    for name, value in given.items():
        is_set = not value if name == "dropout" else value is not False and value is not None
        if is_set:
            flag = "no-dropout" if name == "dropout" else name.replace("_", "-")
            raise TrainprobeError(f"--{flag} is an option {belonging}.")
