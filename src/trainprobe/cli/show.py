"""Show what a run holds: its steps, its tree of calls, one call, or one tensor."""

import argparse

from trainprobe.cli.output import Progress, add_json_option, print_json, print_text
from trainprobe.cli.pages import add_html_option, hand_over, wants_page

EXAMPLES = """\
  trainprobe show runs/suspect
  trainprobe show runs/suspect --step 1 --module 'blocks.1.attn'
  trainprobe show runs/suspect --call 212
  trainprobe show runs/suspect --tensor 530 --out scores.npy"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="a recorded run, a dump of msprobe, or tensor files")
    add("--rank", type=int, help="default: the first that was recorded")
    add("--step", type=int, help="default: the first that was recorded")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--module", metavar="PATTERN", help="list the calls inside matching modules; '*' for all")
    add("--call", type=int, metavar="N", help="one call: arguments, tensors and stack")
    add("--tensor", metavar="N|NAME", help="one tensor, by number, weight name or saved name")
    parser.add_argument("-o", "--out", metavar="FILE", help="write that tensor as a .npy file")
    add_html_option(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.analysis import contents
    from trainprobe.formats.runs import open_run
    from trainprobe.formats.tensor_files import SUFFIXES
    from trainprobe.report import contents as text
    from trainprobe.schema.errors import TrainprobeError
    from trainprobe.store.tensors import write_npy

    run = open_run(options.run)
    if run.path.is_file() and run.path.suffix.lower() in SUFFIXES and options.call is None:
        options.tensor = options.tensor or "0"
    if options.out and options.tensor is None:
        raise TrainprobeError("--out writes one tensor: choose it with --tensor.")
    if options.call is None and options.tensor is None and options.module is None:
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
                write_npy(contents.saved_tensor(graph, data["value"]), Path(options.out))
    if wants_page(options):
        from trainprobe.analysis.ranks.spreading import Workforce
        from trainprobe.viewer.one_run import searched

        hand_over(options, searched(run, Progress("searched"), Workforce())[1])
    if options.json:
        print_json(text.strict(data))
    else:
        print_text(text.joined(render(data)))
    return 0
