"""msprobe's comparison of checkpoints, which writes ckpt_similarity.json."""

import json
import math
from pathlib import Path
from typing import Any

from trainprobe.analysis.weights.comparison import compare_weights
from trainprobe.formats.checkpoints.opening import open_checkpoint
from trainprobe.report.weights import WeightsReport
from trainprobe.store.atomic import JSON_END, write_text


def compare_checkpoints(bench: Path, other: Path, output: Path) -> WeightsReport:
    """`output` is the JSON file. What was not measured is null there."""
    report = WeightsReport(compare_weights(open_checkpoint(bench), open_checkpoint(other)))
    entries: dict[str, Any] = {}
    for pair in report.to_dict()["pairs"]:
        is_part = "split" in pair["explained"] or pair["reference"] is None
        side = "suspect" if is_part or pair["reference"] in entries else "reference"
        entries.setdefault(
            pair[side],
            {
                "l2": pair["distance"],
                "cos": pair["cosine"],
                "numel": None if (shape := pair[f"{side}_shape"]) is None else math.prod(shape),
                "shape": shape,
            },
        )
    write_text(output, json.dumps(entries, indent=4, allow_nan=False) + JSON_END)
    return report
