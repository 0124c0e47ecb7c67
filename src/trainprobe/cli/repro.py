"""Write a standalone script that shows an inaccurate operator."""

import argparse
from pathlib import Path

from trainprobe.cli.check import claim_results, declare_replay, open_replay
from trainprobe.cli.options import add_own, add_shared, refuse, switch
from trainprobe.cli.output import print_answer

EXAMPLES = """\
  trainprobe repro runs/suspect
  trainprobe repro runs/suspect --step 2 --call 212 -o report/matmul.py
  trainprobe repro runs/suspect --against runs/reference"""


def declare(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "--out", detail="the script (default: repro.py)")
    add_shared(parser, "--overwrite", "--json")
    add_own(parser, {"--no-shrink": switch("keep the recorded shapes")})
    group = parser.add_argument_group("which call", "By default, the culprit of `check`.")
    either = group.add_mutually_exclusive_group()
    add_shared(either, "--against", detail="(takes the culprit of `compare`)")
    add_shared(either, "--call")
    add_shared(group, "--step", "--rank")
    declare_replay(parser)


def execute(options: argparse.Namespace) -> int:
    import shlex

    from trainprobe.analysis.graph.contents import open_step
    from trainprobe.api.verdicts import compare
    from trainprobe.replay.jobs import Job
    from trainprobe.replay.reproduction import find_culprit, reproduce, script_files
    from trainprobe.report.verdict import Verdict, exit_code, printable

    if options.call is None:
        refuse(options, ("--step", "--rank"), "says where a call is. Give its number with --call")
    if options.call is not None or options.against:
        unused = ["--include", "--exclude"] + ["--workers"] * (not options.against)
        refuse(options, unused, "is for finding the culprit of `check`. Leave it out")
    run, chosen = open_replay(options, None)
    path, tensors = script_files(options.out or Path("repro.py"))
    options.outputs.claim("--out", path, tensors)
    if options.call is not None:
        step = open_step(run, options.rank, options.step).step
        job = Job(step.number, options.call, step.rank)
    else:
        if options.against:
            verdict = compare(options.against, options.run, workers=options.workers)
        else:
            claim_results(options, Path(chosen.settings.folder))
            verdict = Verdict(find_culprit(run, chosen))
        if (culprit := verdict.culprit) is None:
            text = f"{verdict}\nThere is no culprit to reproduce. Name a call with --call."
            return print_answer(options, verdict.to_dict(), text, exit_code(verdict))
        job = Job(culprit.step, culprit.call, culprit.rank)
    made = reproduce(run, job, chosen, path, not options.no_shrink)
    shapes = ", ".join(map(str, made["shapes"]))
    outcome = f"It fails: {made['reason']}." if made["fails"] else "It does not fail here."
    lines = (
        f"Wrote {path} and {tensors.name}: {made['op']} on "
        f"{made['device']}, with {made['inputs']} inputs {shapes}.",
        outcome,
        f"Run it with: python {shlex.quote(str(path))}",
    )
    return print_answer(options, made, "\n".join(map(printable, lines)))
