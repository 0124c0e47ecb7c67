"""Write a standalone script that shows an inaccurate operator."""

import argparse

from trainprobe.cli.check import declare_replay, replay_options
from trainprobe.cli.output import add_json_option, print_json, print_text

EXAMPLES = """\
  trainprobe repro runs/suspect
  trainprobe repro runs/suspect --step 2 --call 212 -o report/matmul.py
  trainprobe repro runs/suspect --reference runs/reference"""


def declare(parser: argparse.ArgumentParser) -> None:
    declare_replay(parser)
    add = parser.add_argument
    add("-o", "--out", metavar="FILE", default="repro.py", help="the script (repro.py)")
    add("--overwrite", action="store_true", help="replace a file that is already there")
    add("--rank", type=int, help="of --call (default: the first that was recorded)")
    add("--step", type=int, help="of --call (default: the first that was recorded)")
    add("--no-shrink", dest="shrink", action="store_false", help="keep the recorded shapes")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--call", type=int, metavar="N", help="this call, instead of the culprit of `check`")
    add("--reference", metavar="RUN", help="the culprit of `compare` against this run")
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    import shlex
    from pathlib import Path

    from trainprobe.analysis.contents import open_step
    from trainprobe.formats.runs import open_run
    from trainprobe.questions import compare
    from trainprobe.replay.jobs import Job
    from trainprobe.replay.reproduction import find_culprit, reproduce, script_path
    from trainprobe.report.verdict import Verdict, exit_code, printable
    from trainprobe.schema.errors import TrainprobeError

    if options.call is None and (options.rank, options.step) != (None, None):
        raise TrainprobeError("--rank and --step say where a call is. Give its number with --call.")
    run, chosen = open_run(options.run), replay_options(options, None)
    path = script_path(Path(options.out).expanduser(), options.overwrite)
    if options.call is not None:
        step = open_step(run, options.rank, options.step).step
        job = Job(step.number, options.call, step.rank)
    else:
        given = options.reference
        verdict = compare(given, options.run) if given else Verdict(find_culprit(run, chosen))
        if (culprit := verdict.culprit) is None:
            text = f"{verdict}\nThere is no culprit to reproduce. Name a call with --call."
            print_json(verdict.to_dict()) if options.json else print_text(text)
            return exit_code(verdict)
        job = Job(culprit.step, culprit.call, culprit.rank)
    made = reproduce(run, job, chosen, path, options.shrink)
    if options.json:
        print_json(made)
        return 0
    shapes = ", ".join(map(str, made["shapes"]))
    outcome = f"It fails: {made['reason']}." if made["fails"] else "It does not fail here."
    lines = (
        f"Wrote {path} and {path.with_suffix('.safetensors').name}: {made['op']} on "
        f"{made['device']}, with {made['inputs']} inputs {shapes}.",
        outcome,
        f"Run it with: python {shlex.quote(str(path))}",
    )
    print_text("\n".join(map(printable, lines)))
    return 0
