"""Find where the step time goes, and which rank is slow."""

import argparse

from trainprobe.cli.output import (
    Progress,
    add_json_option,
    add_worker_options,
    print_json,
    print_text,
)
from trainprobe.cli.pages import add_html_option, hand_over, wants_page
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe profile captures/
  trainprobe profile today/ --against yesterday/ --threshold 5
  trainprobe profile captures/ --out results/ --trace-steps 12 --trace-ranks 0-3"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        help="a capture of torch.profiler, msprof, torch_npu or MindSpore, or a folder of them",
    )
    add("--against", metavar="PATH", help="a baseline: show what takes longer than there")
    add(
        "--threshold",
        metavar="PERCENT",
        help="with --against: exit with 1 if a step is this much slower",
    )
    add("-o", "--out", metavar="DIR", help="write the vendor's files, Parquet and one merged trace")
    add(
        "--trace-size",
        metavar="SIZE",
        help="the most that the trace may take (500MB; in a page, 60MB)",
    )
    add("--trace-steps", metavar="N", help="only these steps go into the trace: 3, 4-6")
    add("--trace-ranks", metavar="N", help="only these ranks go into the trace")
    add_worker_options(parser)
    add_html_option(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from dataclasses import replace
    from pathlib import Path

    from trainprobe.analysis.ranks.spreading import Workforce
    from trainprobe.capture.options import parse_count, parse_numbers, parse_size
    from trainprobe.profiling import Output, profile_data, profile_job, refuse_output_inside
    from trainprobe.report import contents, profile

    threshold = _threshold(options)
    paths = [
        Path(path).expanduser() for path in (options.path, options.against) if path is not None
    ]
    workers = Workforce(
        options.workers
        if options.workers is None
        else parse_count("--workers", options.workers, 1),
        options.scheduler,
    )
    output = Output(
        Path(options.out or "").expanduser(),
        parse_size("--trace-size", options.trace_size or "500MB"),
        parse_numbers("--trace-steps", options.trace_steps),
        parse_numbers("--trace-ranks", options.trace_ranks),
    )
    if options.out:
        refuse_output_inside(output.folder, *paths)
    elif (options.trace_steps or options.trace_ranks) and not options.html:
        raise TrainprobeError(
            "--trace-steps and --trace-ranks cut the trace that --out writes. Add --out DIR."
        )
    baseline = (
        profile_job(paths[1], workers, None, Progress("baseline read")) if paths[1:] else None
    )
    job = profile_job(paths[0], workers, output if options.out else None, Progress("captures read"))
    data = profile_data(job, baseline, threshold)
    if wants_page(options):
        from trainprobe.viewer.profiles import FILE_TRACE_BYTES, Profile

        if options.html and not options.trace_size:
            output = replace(output, trace_bytes=FILE_TRACE_BYTES)
        hand_over(options, Profile(paths[::-1], job, data, workers, output))
    if options.json:
        print_json(contents.strict(data))
    else:
        print_text(contents.joined(profile.lines(data)))
    return profile.exit_code(data)


def _threshold(options: argparse.Namespace) -> float | None:
    if options.threshold is None:
        return None
    if options.against is None:
        raise TrainprobeError("--threshold needs a baseline: give it with --against.")
    try:
        if 0 <= (percent := float(options.threshold.removesuffix("%"))) < 1e9:
            return percent
    except ValueError:
        pass
    raise TrainprobeError(
        f"--threshold: cannot read {options.threshold!r}. Give a percentage, such as 5."
    )
