"""Compare two checkpoints."""

import argparse

from trainprobe.cli.options import add_input, add_own, add_reports, add_shared, switch
from trainprobe.cli.output import Progress
from trainprobe.cli.row_reports import present

EXAMPLES = """\
  trainprobe diff-weights original/ converted/model.safetensors
  trainprobe diff-weights model.pt model.ckpt --mapping names.yaml --csv weights.csv"""


def declare(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "reference", "the checkpoint that is trusted: a file or a folder")
    add_input(parser, "suspect", "the one in question")
    add_shared(parser, "--mapping")
    add_own(parser, {"--training-state": switch("also compare the optimizer's and other state")})
    add_reports(parser, "weight")


def execute(options: argparse.Namespace) -> int:
    from trainprobe.analysis.weights.comparison import compare_weights
    from trainprobe.formats.checkpoints.opening import open_checkpoint
    from trainprobe.formats.mapping import read_mapping
    from trainprobe.report.weights import WEIGHT_COLUMNS, WeightsReport

    mapping = options.mapping and read_mapping(options.mapping)
    paths = options.reference, options.suspect
    reference, suspect = (open_checkpoint(path, options.training_state) for path in paths)
    return present(
        options,
        paths,
        WEIGHT_COLUMNS,
        lambda: WeightsReport(compare_weights(reference, suspect, mapping, Progress("compared"))),
    )
