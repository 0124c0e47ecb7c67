"""Run a command of msprobe 8 or 26, and get its result files with trainprobe's verdict."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from trainprobe.cli.output import Progress, add_json_option, print_json, print_text
from trainprobe.schema.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.compat.results.findings import Report

EXAMPLES = """\
  trainprobe msprobe compare -tp npu/step0 -gp gpu/step0 -o results
  trainprobe msprobe -f pytorch compare -i compare.json -o results -hl
  trainprobe msprobe acc_check -api_info npu/step0/rank0/dump.json -o results"""

_ASCEND = "needs Ascend's own runtime. Run it with msprobe"
_GRAPHS = "draws msprobe's graphs, which is not supported. Use `trainprobe show DUMP` for the tree"
_REFUSED_COMMANDS = {
    "graph": _GRAPHS,
    "graph_visualize": _GRAPHS,
    "monitor": "belongs to msprobe's monitor, which is not supported. Run it with msprobe",
    "config_check": "compares set-ups, which is not supported. Run it with msprobe",
    "data2db": "fills TensorBoard's database, which is not supported. Use `trainprobe export`",
    "code_mapping": "reads MindSpore's graph mode, which is not supported. Run it with msprobe",
    "offline_dump": _ASCEND,
    "install_deps": f"installs a part that {_ASCEND}",
}
_VERL = "pairs verl's training with its inference, which is not supported. Use -cm or -dm"
_REFUSED_OPTIONS = {
    "config": "post-processes tensors, which is not supported. Leave it out",
    "consistent_check": _VERL,
    "backend": _VERL,
}


def _path(text: str) -> Path:
    return Path(text).expanduser()


def declare(parser: argparse.ArgumentParser) -> None:
    frameworks = ("pytorch", "mindspore")
    parser.add_argument(
        "-f", "--framework", type=str.lower, choices=frameworks, help="write msprobe 8's files"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    def command(
        names: str, run: Callable[[argparse.Namespace], "Report"], text: str, output: str
    ) -> argparse.ArgumentParser:
        name, *aliases = names.split()
        sub = commands.add_parser(
            name, aliases=aliases, help=text, description=text, allow_abbrev=False
        )
        spellings = "-o", "--output_path", "--output_dir", "--out_path", "--api_output_path"
        sub.add_argument(spellings[0], spellings[1], dest="output", type=_path, default=output,
                         metavar="DIR", help=f"the folder for the results ({output})")  # fmt: skip
        sub.add_argument(*spellings[2:], dest="output", type=_path, help=argparse.SUPPRESS,
                         default=argparse.SUPPRESS)  # fmt: skip
        add_json_option(sub)
        sub.set_defaults(run=run)
        return sub

    _declare_compare(command("compare", _compare, "compare two dumps", "./output"))
    add = command("nan_analyze overflow_check", _nan, "find the first NaN", "./output").add_argument
    add("-i", "--input_path", type=_path, required=True, help="a dump, usually a step folder")
    add = command(
        "merge_result", _merge, "set ranks' results side by side", "./output"
    ).add_argument
    add("-i", "--input_dir", type=_path, required=True, help="the output folder of compare")
    add("-config", "--config-path", "--config_path", dest="config", type=_path, required=True,
        help="YAML with api and compare_index")  # fmt: skip
    for name in _REFUSED_COMMANDS:
        # No option is one of these commands', so that each reaches its refusal.
        commands.add_parser(name, prefix_chars="\0", add_help=False).add_argument("rest", nargs="*")
    parser.set_defaults(print_help=parser.print_help)


def _declare_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def flag(*names: str, help: str) -> None:
        add(*names, action="store_true", help=help)

    add("-tp", "--target_path", type=_path, help="the dump in question (26)")
    add("-gp", "--golden_path", type=_path, help="the dump that is trusted (26)")
    add("-i", "--input_path", type=_path, help="JSON with npu_path and bench_path (8)")
    flag("--xlsx", help="write a workbook, as 8 always does, instead of CSV")
    flag("-hl", "--highlight", help="colour rows by the rules of 8")
    flag("-c", "--compare_only", help="leave out the advisor's file (8)")
    flag("-s", "--stack_mode", help="stacks are written whenever the dump has them")
    flag("-f", "-fm", "--fuzzy_match", help="pair calls by shapes and order, not by number")
    flag("-da", "--diff_analyze", help="write the first difference as JSON")
    flag("-tensor_log", "--is_print_compare_log", help="print a line for each finished table")
    add("--rank", help="only these ranks, such as 0,4-6")
    add("--step", help="only these steps")
    add("-dm", "--data_mapping", metavar="FILE", help="YAML: the target's items to the reference's")
    for short, kind in ("-cm", "cell"), ("-am", "api"), ("-lm", "layer"):
        text = f"YAML: msprobe's {kind} mapping"
        add(short, f"--{kind}_mapping", metavar="FILE", nargs="?", const=True, help=text)
    add("-m", "--mode", type=str.lower, default="auto", help="only auto")
    for name in _REFUSED_OPTIONS:
        add(f"--{name}", nargs="?", const=True, help=argparse.SUPPRESS)


def execute(options: argparse.Namespace) -> int:
    if options.command is None:
        options.print_help()
        return 2
    if reason := _REFUSED_COMMANDS.get(options.command):
        raise TrainprobeError(f"msprobe {options.command} {reason}.")
    report = options.run(options)
    if options.json:
        print_json(report.to_dict())
    elif text := str(report):
        print_text(text)
    return 0  # whatever was found: scripts written for msprobe rely on it


def _compare(options: argparse.Namespace) -> "Report":
    from trainprobe.compat.results import api
    from trainprobe.compat.results.comparison import Request, compare_dumps
    from trainprobe.compat.results.mappings import read_mappings
    from trainprobe.compat.results.settings import read_settings

    for name, reason in _REFUSED_OPTIONS.items():
        if getattr(options, name):
            raise TrainprobeError(f"--{name} {reason}.")
    if options.mode != "auto":
        raise TrainprobeError(f"--mode {options.mode} {_ASCEND}, or leave the option out.")
    paths = options.target_path, options.golden_path
    if options.input_path and not any(paths):
        inputs = read_settings(options.input_path, api.INPUT_KEYS, api.INPUT_FORM)
        request = api.request_from(inputs, options.output)
    elif all(paths) and not options.input_path:
        request = Request(*paths, options.output, 8 if options.framework else 26)
    else:
        raise TrainprobeError("compare needs two dumps. Give either -tp and -gp, or -i FILE.")
    request.xlsx = options.xlsx or options.highlight or request.version == 8
    request.advisor = request.version == 8 and not options.compare_only
    request.highlight, request.fuzzy = options.highlight, options.fuzzy_match
    request.first_difference = options.diff_analyze
    request.ranks, request.steps = _chosen("--rank", options.rank), _chosen("--step", options.step)
    request.mappings = read_mappings(
        options.data_mapping, options.cell_mapping, options.api_mapping, options.layer_mapping
    )
    request.progress = _log_table if options.is_print_compare_log else Progress("tables")
    return compare_dumps(request)


def _log_table(done: int, total: int) -> None:
    import sys

    print(f"tables: {done:,} of {total:,}", file=sys.stderr)


def _chosen(option: str, text: str | None) -> Callable[[int], bool] | None:
    import re

    if text is None:
        return None
    parts = [
        re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", x.strip()) for x in text.strip("[]").split(",")
    ]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(ranges) < len(parts):
        raise TrainprobeError(f"{option} is {text!r}. Give numbers and ranges, such as 0,4-6.")
    return lambda number: any(number in each for each in ranges)


def _nan(options: argparse.Namespace) -> "Report":
    from trainprobe.compat.results.findings import analyze_nonfinite

    return analyze_nonfinite(options.input_path, options.output)


def _merge(options: argparse.Namespace) -> "Report":
    from trainprobe.compat.results.merging import merge_results

    return merge_results(options.input_dir, options.config, options.output)
