"""Find where the step time goes, and what to change."""

import argparse
import os
import sys
from pathlib import Path

from trainprobe.cli import values
from trainprobe.cli.options import (
    add_executor,
    add_input,
    add_own,
    add_reports,
    add_shared,
    executor_of,
    one,
    ranges,
    refuse,
)
from trainprobe.cli.output import Progress, print_answer
from trainprobe.cli.pages import hand_over, wants_page

EXAMPLES = """\
  trainprobe profile captures/
  trainprobe profile today/ --against yesterday/ --threshold 5
  trainprobe profile captures/ -o results/ --trace-steps 12 --trace-ranks 0-3"""

_TRACE_BYTES = 500_000_000
_OF_DEVICE = {
    "--peak-tflops": one("N", values.positive, "the device's peak, where its name does not tell"),
    "--peak-bandwidth": one("GB/S", values.positive, "and that of its memory"),
}
_OF_TRACE = {
    "--trace-steps": ranges("only these steps"),
    "--trace-ranks": ranges("only these ranks"),
    "--trace-size": one("SIZE", values.size, "its largest size (default: 500MB; in a page, 60MB)"),
}


def declare(parser: argparse.ArgumentParser) -> None:
    text = "a capture of torch.profiler, msprof, torch_npu or MindSpore, or a folder of them"
    add_input(parser, "path", text)
    add_shared(parser, "--against", detail="(shows what takes longer than there)")
    text = "with --against: exit with 1 if a step is this much slower"
    add_own(parser, {"--threshold": one("PERCENT", values.percent, text)})
    add_own(parser, _OF_DEVICE)
    add_shared(parser, "--out", detail="the vendor's files, Parquet and one merged trace")
    add_executor(parser)
    add_reports(parser)
    add_own(parser.add_argument_group("the merged trace, for -o and --html"), _OF_TRACE)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.graph.garbage import collection_paused

    if "numpy" not in sys.modules:  # nothing here needs its threads, which spin as they start
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with collection_paused():
        return _profile(options)


def _profile(options: argparse.Namespace) -> int:
    from dataclasses import replace

    from trainprobe.analysis.profile.peaks import Peak
    from trainprobe.api.profiling import (
        Output,
        output_files,
        profile_data,
        profile_job,
        refuse_output_inside,
    )
    from trainprobe.capture.options import parse_numbers
    from trainprobe.report import contents, profile

    if options.against is None:
        refuse(options, ["--threshold"], "needs a baseline. Give it with --against")
    paths = [path for path in (options.against, options.path) if path is not None]
    if options.out is not None:
        refuse_output_inside(options.out, *paths)
        options.outputs.claim("--out", *output_files(options.out))
    elif options.html is None:
        refuse(options, _OF_TRACE, "cuts the merged trace. Add --out DIR or --html FILE")
    output = Output(
        options.out or Path(),
        _TRACE_BYTES if options.trace_size is None else options.trace_size,
        parse_numbers("--trace-steps", options.trace_steps),
        parse_numbers("--trace-ranks", options.trace_ranks),
    )
    workers, against = executor_of(options), options.against
    baseline = against and profile_job(against, workers, None, Progress("baseline read"), False)
    progress, has_page = Progress("captures read"), wants_page(options)
    job = profile_job(options.path, workers, options.out and output, progress, has_page)
    tflops = options.peak_tflops or 0.0
    peak = Peak(tflops, tflops, tflops, tflops, options.peak_bandwidth or 0.0)
    data = profile_data(job, baseline, options.threshold, peak)
    if has_page:
        from trainprobe.viewer.profiles import FILE_TRACE_BYTES, Profile

        if options.html and options.trace_size is None:
            output = replace(output, trace_bytes=FILE_TRACE_BYTES)
        hand_over(options, Profile(paths, job, data, workers, output))
    text = contents.joined(profile.lines(data))
    return print_answer(options, contents.strict(data), text, profile.exit_code(data))
