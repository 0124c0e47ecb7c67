"""Find where the step time goes, and which rank is slow."""

import argparse

from trainprobe.cli.output import (
    Progress,
    add_json_option,
    add_worker_options,
    print_json,
    print_text,
)
from trainprobe.schema.errors import TrainprobeError

EXAMPLES = """\
  trainprobe profile captures/
  trainprobe profile today/ --against yesterday/ --threshold 5
  trainprobe profile captures/ --out results/ --trace-steps 12 --trace-ranks 0-3"""

_EXIT_CODES = {"slower": 1, "inconclusive": 3}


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
        default="500MB",
        metavar="SIZE",
        help="the most that the trace may take (500MB)",
    )
    add("--trace-steps", metavar="N", help="only these steps go into the trace: 3, 4-6")
    add("--trace-ranks", metavar="N", help="only these ranks go into the trace")
    add_worker_options(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.analysis.profile.slowdown import slowdown
    from trainprobe.analysis.ranks.spreading import Workforce
    from trainprobe.capture.options import parse_count, parse_numbers, parse_size
    from trainprobe.profiling import Output, profile_job, refuse_output_inside
    from trainprobe.report import contents, profile

    threshold, output = _threshold(options), None
    paths = [
        Path(path).expanduser() for path in (options.path, options.against) if path is not None
    ]
    workers = Workforce(
        options.workers
        if options.workers is None
        else parse_count("--workers", options.workers, 1),
        options.scheduler,
    )
    if options.out:
        output = Output(
            Path(options.out).expanduser(),
            parse_size("--trace-size", options.trace_size),
            parse_numbers("--trace-steps", options.trace_steps),
            parse_numbers("--trace-ranks", options.trace_ranks),
        )
        refuse_output_inside(output.folder, *paths)
    elif options.trace_steps or options.trace_ranks:
        raise TrainprobeError(
            "--trace-steps and --trace-ranks cut the trace that --out writes. Add --out DIR."
        )
    baseline = (
        profile_job(paths[1], workers, None, Progress("baseline read")) if paths[1:] else None
    )
    job = profile_job(paths[0], workers, output, Progress("captures read"))
    data = job.to_dict()
    if baseline is not None:
        data["against"] = slowdown(baseline, job, threshold)
        data["warnings"] += [f"in the baseline, {text}" for text in baseline.warnings]
    if options.json:
        print_json(contents.strict(data))
    else:
        print_text(contents.joined(profile.lines(data)))
    return _EXIT_CODES.get(data.get("against", data)["status"], 0)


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
