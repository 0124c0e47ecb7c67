"""Carries out the commands that `msprobe.py` declares. It is imported only when one runs."""

import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

from trainprobe.capture.options import parse_numbers
from trainprobe.cli.output import Progress, print_text
from trainprobe.compat.config_section import read_section
from trainprobe.compat.results import api, graphs
from trainprobe.compat.results.code_mapping import map_code
from trainprobe.compat.results.comparison import Request, compare_dumps
from trainprobe.compat.results.conversion import convert
from trainprobe.compat.results.findings import analyze_nonfinite
from trainprobe.compat.results.mappings import read_mappings
from trainprobe.compat.results.merging import merge_results
from trainprobe.compat.results.precheck.calls import Way
from trainprobe.compat.results.precheck.checking import Precheck, check_calls, check_overflows
from trainprobe.compat.results.precheck.scripts import generate_script
from trainprobe.compat.results.precheck.second_stage import compare_prechecks
from trainprobe.compat.results.prompt import prompt
from trainprobe.compat.results.reports import Claim, Report
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.machine import usable_cores

_REFUSED_OPTIONS = {
    "config": "post-processes tensors, which is not supported. Leave it out",
    "jit_compile": "sets a mode of Ascend's own runtime. Leave it out, or set it with --import",
}


def _refuse_options(options: Namespace) -> None:
    for name, reason in _REFUSED_OPTIONS.items():
        if getattr(options, name, None):
            raise TrainprobeError(f"--{name} {reason}.")


def _claim(options: Namespace) -> Claim:
    return partial(options.outputs.claim, "-o")


def _compare(options: Namespace) -> Report:
    _refuse_options(options)
    if options.mode != "auto":
        raise TrainprobeError(
            f"--mode {options.mode} needs Ascend's own runtime. Run it with msprobe."
        )
    target, reference = paths = options.target_path, options.golden_path
    if options.input_path and not any(paths):
        inputs = read_section(options.input_path, api.INPUT_KEYS, api.INPUT_FORM)
        request = api.request_from(inputs, options.output)
    elif all(paths) and not options.input_path:
        request = Request(target, reference, options.output, 8 if options.framework else 26)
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
    request.by_value = options.consistent_check
    if options.backend and not request.by_value:
        raise TrainprobeError("--backend belongs to --consistent_check. Add that, or leave it out.")
    if request.by_value and request.mappings.given:
        raise TrainprobeError("--consistent_check pairs modules by value. Leave the mapping out.")
    request.progress = _log_table if options.is_print_compare_log else Progress("tables")
    return compare_dumps(request)


def _graph(options: Namespace) -> Report:
    target, reference = options.target_path, options.golden_path
    given = {name: getattr(options, name) for name in graphs.LAYOUT_DEFAULTS}
    layouts = [{name: own[side] for name, own in given.items() if own} for side in (0, -1)]
    if options.input_path and not (target or reference):
        target, reference, layouts = graphs.read_inputs(options.input_path)
    elif options.input_path or not target:
        raise TrainprobeError("graph needs a dump. Give either -tp, or -i FILE.")
    notes = graphs.merging_notes(layouts[: 1 + bool(reference)])
    reports = []
    if reference:
        request = Request(target, reference, options.output, 26, fuzzy=options.fuzzy_match)
        request.mappings = read_mappings(None, None, None, options.layer_mapping)
        reports.append(graphs.draw_two(request))
    if options.overflow_check or not reference:
        reports.append(graphs.draw_one(target, options.output))
    verdicts, files = [r.verdicts[0] for r in reports], [r.files[0] for r in reports]
    return Report(verdicts, files, notes + reports[0].notes)


def _log_table(done: int, total: int) -> None:
    print(f"tables: {done:,} of {total:,}", file=sys.stderr)


def _chosen(option: str, text: str | None) -> Callable[[int], bool] | None:
    return None if text is None else parse_numbers(option, text.strip("[]")).__contains__


def _replaying(options: Namespace) -> Precheck:
    _refuse_options(options)
    if options.framework == "mindspore":
        raise TrainprobeError(
            f"{options.command} cannot run MindSpore's operators. Run it with msprobe."
        )
    return Precheck(
        getattr(options, "api_info_file", None) or options.config_input,
        options.output,
        tuple(device.strip().lower() for device in options.device),
        imports=tuple(options.imports or ()),
        timeout=options.timeout,
        progress=Progress("calls replayed"),
    )


def _precheck(options: Namespace) -> Report:
    request = _replaying(options)
    request.config, request.resume = options.config_path, options.result_csv_path
    request.once_each, request.save_errors = options.filter_api, options.save_error_data
    if "num_splits" in options:
        default = min(usable_cores(), 8)
        request.processes = default if options.num_splits is None else options.num_splits
        if not 1 <= request.processes <= 64:
            raise TrainprobeError(f"-n is {request.processes}. Give a number from 1 to 64.")
    return check_calls(request)


def _script(options: Namespace) -> Report:
    request = _replaying(options)
    if len(request.devices) > 1:
        raise TrainprobeError("a script is written on one device. Give -d only one.")
    way, claim = Way(request.devices[0], request.imports), _claim(options)
    return generate_script(options.config_input, options.output, way, request.timeout, claim)


def _parse(options: Namespace) -> Report:
    if options.dump_path:
        return convert(options.dump_path, options.type or "pt", options.output, _claim(options))
    if options.type or options.json:
        raise TrainprobeError("-t and --json are for converting. Give the files with -d.")
    prompt(sys.stdin, print_text, partial(options.outputs.claim, "-out"))
    return Report()


def _config_check(options: Namespace) -> Any:
    from trainprobe.compat.config_check import commands

    if options.trainer_logs is not None:
        raise TrainprobeError(
            "--verl-compare, --verl-verify and --slime-compare read those trainers' logs, which "
            "is not supported. Give the two YAML files or scripts to `trainprobe diff-config`."
        )
    if (options.dump is None) == (options.compare is None):
        raise TrainprobeError("config_check packs or compares. Give either -d, or -c BENCH CMP.")
    if options.compare is None:
        return commands.dump_pack(options.dump, options.output, _claim(options))
    bench, other = options.compare
    return commands.compare(bench, other, options.output, _claim(options))


def _data2db(options: Namespace) -> Report:
    from trainprobe.compat.monitor.databases import data2db

    if options.micro_step != "false":
        raise TrainprobeError(
            "--micro_step splits a dump's steps, which is not supported. Leave it out: each "
            "call's number is in the column micro_step."
        )
    given = options.data, options.output, options.format, options.mapping
    return Report(files=[data2db(*given, _claim(options))])


ACTIONS: dict[str, Callable[[Namespace], Report]] = {
    "config_check": _config_check,
    "compare": _compare,
    "graph": _graph,
    "data2db": _data2db,
    "merge_result": lambda given: merge_results(given.input_dir, given.config_path, given.output),
    "nan_analyze": lambda given: analyze_nonfinite(given.input_path, given.output),
    "run_ut": _precheck,
    "multi_run_ut": _precheck,
    "api_precision_compare": lambda given: compare_prechecks(
        given.npu_csv_path, given.gpu_csv_path, given.output
    ),
    "run_overflow_check": lambda given: check_overflows(_replaying(given)),
    "op_generate": _script,
    "parse": _parse,
    "code_mapping": lambda given: map_code(given.ir, given.dump_data, given.output),
}
