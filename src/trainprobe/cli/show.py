"""Show what a run holds: its steps, its tree of calls, one call, or one tensor."""

import argparse
from typing import Any

from trainprobe.cli.options import add_input, add_own, add_reports, add_shared, given, one, refuse
from trainprobe.cli.output import Progress, print_answer
from trainprobe.cli.pages import hand_over, wants_page

EXAMPLES = """\
  trainprobe show runs/suspect
  trainprobe show runs/suspect --step 1 --module 'blocks.1.attn'
  trainprobe show runs/suspect --call 212
  trainprobe show runs/suspect --tensor 530 -o scores.npy"""

_OWN = {
    "--module": one("PATTERN", str, "the calls inside modules that match; '*' for all"),
    "--tensor": one("N|NAME", str, "one tensor, by number, weight's name or saved name"),
}


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "run", "a recorded run, a dump, or tensor files")
    add_shared(parser, "--step", "--rank")
    either = parser.add_mutually_exclusive_group()
    add_shared(either, "--call")
    add_own(either, _OWN)
    add_shared(parser, "--out", detail="that tensor, as a .npy file")
    add_reports(parser)


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.graph import contents
    from trainprobe.formats.runs import open_run
    from trainprobe.formats.tensor_files import SUFFIXES
    from trainprobe.report import contents as text
    from trainprobe.store.tensors import write_npy

    options.outputs.claim("--out", *filter(None, [options.out]))
    run, is_chosen = open_run(options.run), bool(given(options, ("--call", *_OWN)))
    if not is_chosen and run.path.is_file() and run.path.suffix.lower() in SUFFIXES:
        options.tensor, is_chosen = "0", True
    if options.tensor is None:
        refuse(options, ["--out"], "writes one tensor. Choose it with --tensor")
    if not is_chosen:
        data, render = contents.overview(run, options.rank, options.step), text.overview
    else:
        graph = contents.open_step(run, options.rank, options.step)
        if options.module is not None:
            data, render = contents.calls_in(graph, options.module), text.calls
        elif options.call is not None:
            data, render = contents.one_call(graph, options.call), text.one_call
        else:
            data, render = contents.one_tensor(graph, options.tensor), text.one_tensor
            if options.out:
                write_npy(contents.saved_tensor(graph, data["value"]), options.out, is_marked=True)
    if wants_page(options):
        from trainprobe.viewer.one_run import searched
        from trainprobe.workers.executor import Executor

        subject = searched(run, Progress("searched"), Executor())[1]
        if "step" in data and (is_chosen or given(options, ("--step", "--rank"))):
            rank = min(run.processes) if options.rank is None else options.rank
            subject.start_at(rank, data["step"], _call_of(data))
        hand_over(options, subject)
    return print_answer(options, text.strict(data), text.joined(render(data)))


def _call_of(data: dict[str, Any]) -> int | None:
    """The call that stands for what is shown: a module's first, or a tensor's maker or reader."""
    calls = sorted(data.get("calls", ()), key=lambda call: call["phase"] == "parameter")
    own = data.get("call"), data.get("producer"), *data.get("read_by", ())
    return next((n for n in (*own, *(call["call"] for call in calls)) if n is not None), None)
