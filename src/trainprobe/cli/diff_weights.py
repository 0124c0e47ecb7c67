"""Compare two checkpoints."""

import argparse

from trainprobe.cli.output import Progress, add_json_option, add_table_options, open_tables
from trainprobe.cli.pages import add_html_option
from trainprobe.cli.row_reports import fill_tables, print_report, show_report

EXAMPLES = """\
  trainprobe diff-weights original/ converted/model.safetensors
  trainprobe diff-weights model.pt model.ckpt --mapping names.yaml --csv weights.csv"""


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", help="the checkpoint that is trusted: a file or a folder")
    add("suspect", help="the checkpoint in question")
    add("--mapping", metavar="FILE", help="YAML or JSON: the suspect's names to the reference's")
    add("--all", action="store_true", help="also compare the optimizer's and other training state")
    add_table_options(parser, "every weight")
    add_html_option(parser)
    add_json_option(parser)


def execute(options: argparse.Namespace) -> int:
    from pathlib import Path

    from trainprobe.analysis.weights.comparison import compare_weights
    from trainprobe.formats.checkpoints.opening import open_checkpoint
    from trainprobe.formats.mapping import read_mapping
    from trainprobe.report.weights import WEIGHT_COLUMNS, WeightsReport

    mapping = read_mapping(Path(options.mapping).expanduser()) if options.mapping else None
    reference = open_checkpoint(options.reference, options.all)
    suspect = open_checkpoint(options.suspect, options.all)
    with open_tables(options, WEIGHT_COLUMNS) as tables:
        report = WeightsReport(compare_weights(reference, suspect, mapping, Progress("compared")))
        fill_tables(report, tables)
    show_report(options, (options.reference, options.suspect), report, WEIGHT_COLUMNS)
    return print_report(report, options.json)
