"""Run a command of msprobe 8 or 26, and get its result files with trainprobe's verdict."""

import argparse

from trainprobe.cli import values
from trainprobe.cli.options import add_shared
from trainprobe.cli.output import print_json, print_text
from trainprobe.cli.values import path
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe msprobe compare -tp npu/step0 -gp gpu/step0 -o results
  trainprobe msprobe -f pytorch compare -i compare.json -o results -hl
  trainprobe msprobe acc_check -api_info npu/step0/rank0/dump.json -o results"""

_ASCEND = "needs Ascend's own runtime. Run it with msprobe"
_REFUSED_COMMANDS = {
    "monitor": "is not supported. Use `trainprobe trend`, or TrainerMon under `trainprobe run`",
    "offline_dump": _ASCEND,
    "install_deps": f"installs a part that {_ASCEND}",
}
# By a command's first name. Each follows `trainprobe msprobe`.
_OWN_EXAMPLES = {
    "compare": [
        "compare -tp npu/step0 -gp gpu/step0 -o results",
        "-f pytorch compare -i compare.json -o results -hl",
    ],
    "merge_result": ["merge_result -i results -config merge.yaml -o merged"],
    "nan_analyze": ["nan_analyze -i dump/step0 -o results"],
    "run_ut": ["run_ut -api_info dump/step0/rank0/dump.json -o results"],
    "multi_run_ut": ["multi_run_ut -api_info dump/step0/rank0/dump.json -n 4 -d 0 1 -o results"],
    "api_precision_compare": ["api_precision_compare -npu npu_details.csv -gpu gpu_details.csv"],
    "run_overflow_check": ["run_overflow_check -api_info dump/step0/rank0/dump.json"],
    "op_generate": ["op_generate -i config_op.json -o scripts"],
    "parse": ["parse -d dump/step0/rank0/dump_tensor_data -t npy -o converted", "parse"],
    "graph": ["graph -tp npu/step0 -gp gpu/step0 -o pages"],
    "config_check": [
        "config_check -d launch.sh -o a.zip",
        "config_check -c a.zip b.zip -o results",
    ],
    "data2db": ["data2db --data monitor_output --db results"],
    "code_mapping": ["code_mapping --ir graph_0.ir --dump_data dump --output results"],
}


def declare(parser: argparse.ArgumentParser) -> None:
    frameworks = ("pytorch", "mindspore")
    parser.add_argument(
        "-f", "--framework", type=str.lower, choices=frameworks, help="write msprobe 8's files"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")

    def command(names: str, text: str, output: str | None = "output") -> argparse.ArgumentParser:
        name, *aliases = names.split()
        epilog = "\n  trainprobe msprobe ".join(["examples:", *_OWN_EXAMPLES[name]])
        sub = commands.add_parser(name, aliases=aliases, help=text, description=text, epilog=epilog)
        add, folder = sub.add_argument, f"the folder for the results ({output or 'none'})"
        add("-o", "--output_path", dest="output", type=values.output, default=output, help=folder)
        others = "--output_dir", "--out_path", "--api_output_path"
        add(
            *others,
            dest="output",
            type=values.output,
            help=argparse.SUPPRESS,
            default=argparse.SUPPRESS,
        )
        add_shared(sub, "--json", "--overwrite")
        sub.set_defaults(action=name)
        return sub

    _declare_compare(command("compare", "compare two dumps"))
    add = command("merge_result", "set the ranks' results side by side").add_argument
    add("-i", "--input_dir", type=path, required=True, help="the output folder of compare")
    names = "-config", "--config_path", "--config-path"
    add(*names, type=path, required=True, help="YAML with api and compare_index")
    add = command("nan_analyze overflow_check", "find the first NaN or Inf").add_argument
    add("-i", "--input_path", type=path, required=True, help="a dump, usually a step folder")
    _declare_precheck(command("run_ut acc_check", "check each call's accuracy", "."))
    many = command("multi_run_ut multi_acc_check", "the same, in several processes", ".")
    _declare_precheck(many)
    many.add_argument("-n", "--num_splits", type=int, help="processes on each device, 1 to 64")
    add = command("api_precision_compare", "compare two devices' checks", ".").add_argument
    for device in "npu", "gpu":
        text = "its accuracy_checking_details file"
        add(f"-{device}", f"--{device}_csv_path", type=path, required=True, help=text)
    _declare_calls(command("run_overflow_check", "run the calls that overflowed again", None))
    script = command("op_generate", "write a script for one call", ".")
    script.add_argument("-i", "--config_input", type=path, required=True, help="JSON: which call")
    _declare_device(script)
    add = command("parse", "convert dumped tensors, or without -d look into them").add_argument
    add("-d", "--dump_path", type=path, help="a file or a folder")
    add("-t", "--type", type=str.lower, choices=("npy", "pt"), help="what to convert to (pt)")
    _declare_graph(command("graph graph_visualize", "write a page that shows one dump, or two"))
    _declare_config_check(command("config_check", "pack or compare configurations", None))
    _declare_data2db(command("data2db", "put a monitor's files or a dump into SQLite", "."))
    mapping = command("code_mapping", "find the source lines of a MindSpore graph's kernels", ".")
    add = mapping.add_argument
    add("--ir", type=path, required=True, help="the graph's IR file")
    add("--dump_data", type=path, required=True, help="a .npy file, statistic.csv, or a folder")
    add(
        "--output",
        dest="output",
        type=values.output,
        default=argparse.SUPPRESS,
        help="the same as -o",
    )
    for name in _REFUSED_COMMANDS:
        # These take anything, so that each use reaches its refusal.
        commands.add_parser(name, prefix_chars="\0", add_help=False).add_argument("rest", nargs="*")


def _declare_graph(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-tp", "--target_path", type=path, help="the dump in question (26)")
    add("-gp", "--golden_path", type=path, help="the dump that is trusted (26)")
    add("-i", "--input_path", type=path, help="JSON with npu_path, and perhaps bench_path (8)")
    text = "YAML: msprobe's layer mapping"
    add("-lm", "--layer_mapping", metavar="FILE", nargs="?", const=True, help=text)
    add("-f", "-fm", "--fuzzy_match", action="store_true", help="pair by shapes and order")
    add("-oc", "--overflow_check", action="store_true", help="also show the NaN search of two")
    for name in "rank_size", "tp", "pp", "vpp", "order":
        add(f"--{name}", nargs="+", default=[], help="the target's, then the reference's")
    # The page always has the stacks, and one format.
    for names in (
        ("-cs", "--complete_stack"),
        ("-tensor_log", "--is_print_compare_log"),
        ("-progress_log", "--is_print_progress_log"),
    ):
        add(*names, action="store_true", help=argparse.SUPPRESS)
    add("--file_type", help=argparse.SUPPRESS)


def _declare_config_check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "write a pack to -o, with these launch scripts or YAML files"
    add("-d", "--dump", type=path, nargs="*", metavar="FILE", help=text)
    text = "two packs, or two checkpoints"
    add("-c", "--compare", type=path, nargs=2, metavar=("BENCH", "CMP"), help=text)
    add(
        "--output",
        dest="output",
        type=values.output,
        help=argparse.SUPPRESS,
        default=argparse.SUPPRESS,
    )
    for short, name in ("vc", "verl-compare"), ("vv", "verl-verify"), ("sc", "slime-compare"):
        # Refused by name.
        add(f"-{short}", f"--{name}", dest="trainer_logs", nargs="*", help=argparse.SUPPRESS)


def _declare_data2db(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--db", dest="output", type=values.output, default=argparse.SUPPRESS, help="the same as -o")
    add("--data", type=path, required=True, help="a monitor's output folder, or a dump")
    kinds = "auto", "dump", "monitor"
    add("--format", type=str.lower, choices=kinds, default="auto", help="what --data holds")
    add("--mapping", type=path, help="JSON of replacements within names")
    add("--micro_step", type=str.lower, default="false", help="only false")
    add("--process_num", type=int, help="files are parsed on all cores anyway")


def _declare_device(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", "--device", nargs="+", default=["0"], help="numbers, or names such as cpu or cuda:1")
    add_shared(parser, "--import", "--timeout")


def _declare_calls(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-api_info", "--api_info_file", type=path, required=True, help="a dump.json of L1 or mix")
    add("-j", "--jit_compile", action="store_true", help=argparse.SUPPRESS)
    _declare_device(parser)


def _declare_precheck(parser: argparse.ArgumentParser) -> None:
    _declare_calls(parser)
    add = parser.add_argument
    add("-save_error_data", action="store_true", help="keep the tensors of calls that fail")
    add("-csv_path", "--result_csv_path", type=path, help="go on with this result file")
    add("-f", "--filter_api", action="store_true", help="one call for each API and its shapes")
    add("-config", "--config_path", type=path, help="JSON with white_list and black_list")


def _declare_compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument

    def flag(*names: str, help: str) -> None:
        add(*names, action="store_true", help=help)

    add("-tp", "--target_path", type=path, help="the dump in question (26)")
    add("-gp", "--golden_path", type=path, help="the dump that is trusted (26)")
    add("-i", "--input_path", type=path, help="JSON with npu_path and bench_path (8)")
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
    flag("--consistent_check", help="the target trains and the other infers: pair them by value")
    add("--backend", type=str.lower, choices=("fsdp", "megatron"), help="accepted, and not needed")
    add("--config", nargs="?", const=True, help=argparse.SUPPRESS)  # refused by name


def execute(options: argparse.Namespace) -> int:
    if options.command is None:
        options.parser.print_help()
        return 2
    if reason := _REFUSED_COMMANDS.get(options.command):
        raise TrainprobeError(f"msprobe {options.command} {reason}.")
    from trainprobe.cli.msprobe_actions import ACTIONS

    report = ACTIONS[options.action](options)
    if options.json:
        print_json(report.to_dict())
    elif text := str(report):
        print_text(text)
    return 0  # whatever was found: scripts written for msprobe rely on it
