"""`compare` and `compare_distributed` of msprobe 8's Python interface."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainprobe.compat.config_section import Section, section_of
from trainprobe.compat.results.comparison import Request, compare_dumps
from trainprobe.compat.results.mappings import read_mappings
from trainprobe.report.verdict import Verdict
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.paths import user_path

_Path = str | os.PathLike[str]
INPUT_FORM = 'Write {"npu_path": "...", "bench_path": "..."}, each a dump.json or a step folder.'
_ELSEWHERE = {
    "parallel_merge": "merges ranks",
    "common": "compares the static saves of MindSpore's graph mode",
    "map_dict": "compares the static saves of MindSpore's graph mode",
}
_SIDES = ("npu", "bench", "stack")
INPUT_KEYS = (
    *(f"{side}_{ending}" for side in _SIDES for ending in ("path", "json_path")),
    "is_print_compare_log",
    *_ELSEWHERE,
)
_MAPPINGS = ("data_mapping", "cell_mapping", "api_mapping", "layer_mapping")
_OPTIONS = (
    *("stack_mode", "auto_analyze", "fuzzy_match", "highlight", "first_diff_analyze"),
    *("is_print_compare_log", *_MAPPINGS),
)


def request_from(inputs: Section, output: Path) -> Request:
    """From the keys of the input file or of `input_param`."""
    for key, reason in _ELSEWHERE.items():
        if inputs.get(key) and str(inputs.get(key)).lower() != "false":
            raise TrainprobeError(
                f"{inputs.source}: {key} {reason}, which is not supported. Remove the key."
            )
    target, reference, stack = (
        f"{side}_json_path" if inputs.get(f"{side}_json_path") else f"{side}_path"
        for side in _SIDES
    )
    request = Request(inputs.given_path(target), inputs.given_path(reference), output, 8, xlsx=True)
    request.stack_file = inputs.given_path(stack) if inputs.get(stack) else None
    return request


def compare(
    input_param: Mapping[str, Any],
    output_path: _Path,
    stack_mode: bool = False,
    auto_analyze: bool = True,
    fuzzy_match: bool = False,
    **options: Any,
) -> Verdict:
    """Write msprobe's workbook and advisor for two dumps. Prints the verdict, and returns it.

    Args:
        input_param: `npu_json_path` (the target), `bench_json_path`, and `stack_json_path`
            if the stacks do not lie beside the target.
        output_path: The folder for the results.
        stack_mode: Stacks are written whenever the dump has them.
        auto_analyze: Write the advisor's file.
        fuzzy_match: Pair calls whatever their numbers.
        options: `highlight`, `first_diff_analyze`, and `data_mapping`, `cell_mapping`,
            `api_mapping` and `layer_mapping`, each a file.
    """
    inputs = section_of(input_param, INPUT_KEYS, "input_param", INPUT_FORM)
    request = request_from(inputs, user_path(output_path))
    given = section_of({"highlight": True, **options}, _OPTIONS, "compare", "Correct the keyword.")
    request.advisor, request.fuzzy = bool(auto_analyze), bool(fuzzy_match)
    request.highlight = given.flag("highlight", False)
    request.first_difference = given.flag("first_diff_analyze", False)
    request.mappings = read_mappings(*map(given.get, _MAPPINGS))
    report = compare_dumps(request)
    print(report)
    return report.verdicts[0]


def compare_distributed(
    npu_dump_dir: _Path, bench_dump_dir: _Path, output_path: _Path, **options: Any
) -> Verdict:
    """The same for two step folders, with a workbook for each rank and one verdict."""
    folders = {"npu_path": os.fspath(npu_dump_dir), "bench_path": os.fspath(bench_dump_dir)}
    return compare(folders, output_path, **options)
