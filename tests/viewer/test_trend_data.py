"""The columns of a trend's page, where the runs have not measured the same steps."""

import base64
import math

import numpy as np
import pytest

from support.histories import LAYERS, gradients, write_history
from support.pages import contents, written
from trainprobe.schema.history import GRADIENT, Key
from trainprobe.viewer.step_axis import BETWEEN, GAP, MEASURED, StepAxis


def answers(folder, reference, suspect, theirs=gradients):
    """The table of gradient norms and the distances, over all steps."""
    runs = write_history(folder / "a", reference, theirs), write_history(folder / "b", suspect)
    index, parts = contents(written(folder / "p.html", "trend", *runs))
    whole = "0/{}/{}".format(*index["stretches"][0])
    return parts[f"table/{whole}/0/0"], parts[f"distances/{whole}"]


def test_runs_are_compared_in_the_steps_that_both_measured(tmp_path):
    table, distances = answers(tmp_path, range(0, 500, 10), 500)
    assert table["runs"][0]["ends"] != table["runs"][1]["ends"]
    assert table["shared"][0] == table["shared"][1] == table["runs"][1]
    assert set(distances["runs"][0]["states"][:-5]) == {MEASURED, BETWEEN}


def test_a_gap_has_columns_in_which_only_the_reference_has_values(tmp_path):
    table, distances = answers(tmp_path, 60, [*range(20), *range(40, 60)])
    assert table["firsts"] == table["lasts"] == list(range(60))
    states = [MEASURED] * 20 + [GAP] * 20 + [MEASURED] * 20
    assert table["runs"][0]["states"] == distances["runs"][0]["states"] == states
    ours, theirs = (np.frombuffer(base64.b64decode(x["ends"][0]), "<f4") for x in table["runs"])
    assert np.isnan(ours[20:40]).all() and np.isfinite(theirs).all()


def test_the_distances_tell_whose_nan_it_is(tmp_path):
    def broken(step):
        return gradients(step) | ({Key(GRADIENT, LAYERS[0]): math.nan} if step > 7 else {})

    assert answers(tmp_path, 10, 10, broken)[1]["broken"] == [[], [8, 9]]


@pytest.mark.parametrize(
    ("steps", "gaps"),
    [
        ([5], []),
        ([*range(0, 3000, 7), 2999], []),
        ([*range(537), *range(600, 3000, 100), *range(3000, 3010)], []),
        ([*range(1000), *range(1500, 3000)], [(1000, 1499)]),
        ([*range(0, 100, 10), 500, *range(900, 990, 10)], [(100, 499), (510, 899)]),
    ],
)
def test_only_steps_that_a_regular_spacing_would_have_are_a_gap(steps, gaps):
    steps = np.array(steps)
    columns = StepAxis([steps]).columns(0, 10**6)
    spans = zip(columns.firsts, columns.lasts, columns.states(steps), strict=True)
    assert [(first, last) for first, last, state in spans if state != MEASURED] == gaps
    assert columns.hold(steps).all() and len(columns.firsts) < 410
