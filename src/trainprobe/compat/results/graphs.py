"""msprobe's `graph` and `graph_visualize`, which write the viewer's page."""

from pathlib import Path
from typing import Any

from trainprobe.api.verdicts import comparison_options
from trainprobe.compat.config_section import read_section, section_of
from trainprobe.compat.results.api import INPUT_FORM, INPUT_KEYS
from trainprobe.compat.results.comparison import Request, moved_modules
from trainprobe.compat.results.reports import Report, free_stamp
from trainprobe.formats.runs import open_run
from trainprobe.schema.errors import TrainprobeError
from trainprobe.viewer.comparison import compared
from trainprobe.viewer.one_run import searched
from trainprobe.viewer.page import write_page
from trainprobe.workers.executor import Executor

LAYOUT_DEFAULTS = {"rank_size": "", "tp": "1", "pp": "1", "vpp": "1", "order": "tp-cp-ep-dp-pp"}
_MERGE_FORM = 'Write "parallel_merge": {"npu": {"rank_size": 8, "tp": 2}, "bench": {...}}.'


def read_inputs(file: Path) -> tuple[Path, Path | None, list[dict[str, Any]]]:
    """The target, the reference if there is one, and their layouts."""
    inputs = read_section(file, INPUT_KEYS, INPUT_FORM)
    sides = section_of(inputs.get("parallel_merge") or {}, ("npu", "bench"), str(file), _MERGE_FORM)
    layouts = [
        section_of(sides.get(side) or {}, LAYOUT_DEFAULTS, str(file), _MERGE_FORM)
        for side in ("npu", "bench")
    ]
    return (
        inputs.given_path("npu_path"),
        inputs.given_path("bench_path") if inputs.get("bench_path") else None,
        [{key: own.get(key) for key in LAYOUT_DEFAULTS if own.get(key)} for own in layouts],
    )


def draw_one(target: Path, output: Path) -> Report:
    verdict, subject = searched(open_run(target), None, Executor())
    write_page(path := output / f"build_{free_stamp(output)}.html", subject)
    return Report([verdict], [path])


def draw_two(request: Request) -> Report:
    reference, suspect = open_run(request.reference), open_run(request.target)
    is_renamed = request.fuzzy or request.mappings.given
    options = comparison_options(
        (reference, suspect), (), (is_renamed and moved_modules(request)) or None
    )
    verdict, subject = compared(reference, suspect, options)
    path = request.output / f"compare_{free_stamp(request.output)}.html"
    write_page(path, subject)
    return Report([verdict], [path], request.mappings.unused())


def merging_notes(layouts: list[dict[str, Any]]) -> list[str]:
    """`layouts` are the target's and the reference's. Equal ones need no merging."""
    filled = [
        [str(each.get(key) or default) for key, default in LAYOUT_DEFAULTS.items()]
        for each in layouts
    ]
    if any(each != filled[0] for each in filled):
        raise TrainprobeError(
            "dumps of two parallel layouts cannot be merged, since statistics do not say where a "
            "shard lies. Record both jobs with `trainprobe run`, and use `trainprobe view`."
        )
    return ["the ranks are shown one by one, not merged"] * any(layouts)
