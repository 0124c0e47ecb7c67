"""The files of SingleSave and SingleComparator. Packs have the same statistics."""

import json
import math

import numpy as np
import pytest

from trainprobe.compat import SingleComparator, SingleSave
from trainprobe.compat.config_check.packing import statistics_of
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.config import Sample


@pytest.mark.parametrize(
    "values", [[1, -2], [1, math.nan], [1, math.inf], [math.inf], [-math.inf, math.inf, 1]]
)
def test_nan_and_inf_spread_as_in_numpy(tmp_path, values):
    array = np.array(values, np.float64)
    SingleSave(tmp_path).save({"x": array})
    saved = json.loads(next(tmp_path.rglob("x.json")).read_text())["data"]
    packed = statistics_of(Sample(0, "x", fingerprint_array(array)))
    with np.errstate(invalid="ignore"):
        expected = [array.max(), array.min(), array.mean(), np.linalg.norm(array)]
    for found in saved, packed:
        np.testing.assert_allclose([found[key] for key in ("max", "min", "mean", "norm")], expected)


def test_sheets_go_into_the_home_folder_for_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    SingleSave("~/saved").save({"x": [1.0]})
    SingleComparator.compare("~/saved", "~/saved", "~/sheets")
    assert (tmp_path / "home/sheets/x.xlsx").is_file()
