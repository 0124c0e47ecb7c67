"""The rules that tell rounding from a fault, on made-up distances."""

import numpy as np
import pytest

from trainprobe.analysis.trend import bounds, distances
from trainprobe.analysis.trend.distances import Distances, blank_steps


def judged(farthest, is_half=True, every=1, lone_skips=(), sizes=1.0):
    """The rule and step of the divergence, and those of the doubts."""
    rows = blank_steps(np.arange(len(farthest)) * every)
    rows[distances.GRADIENTS], rows[distances.TYPICAL] = farthest, np.array(farthest) / 2
    rows["size"] = sizes
    rows["differs"] = rows["gradients_differ"] = np.array(farthest) > 0
    found = Distances(rows, {}, False, True, True, is_half, set(), list(lone_skips), [], [])
    divergence, doubts, _ = bounds.judge(found)
    return divergence and (divergence.rule, divergence.at), {mark.rule: mark.at for mark in doubts}


QUIET = [0.02] * 20


def test_slow_drift_passes_until_a_fault_could_hide_in_it():
    drift = 0.01 * 1.1 ** np.arange(60)
    assert judged(drift[:40]) == (None, {})
    assert judged(drift) == (None, {"drifted": 42})


def test_a_distance_that_stays_up_is_a_fault_and_one_that_fades_is_not():
    assert judged([*QUIET, 0.4, 0.2, 0.2, 0.3, 0.2])[0] == ("shift", 20)
    assert judged([*QUIET, 0.4, 0.03, 0.04, 0.03, 0.04]) == (None, {})


def test_rounding_that_came_in_late_may_still_flip_a_router():
    grown, flipped = [0.0] * 20 + list(np.geomspace(1e-4, 0.02, 12)), [0.4, 0.2, 0.2, 0.3, 0.2]
    assert judged(grown + flipped) == (None, {"unexplained": 32})
    assert judged(grown + QUIET + flipped)[0] == ("shift", 52)


@pytest.mark.parametrize(("after", "every"), [([0.3, 0.3], 1), ([0.3] * 8, 10)])
def test_a_shift_that_cannot_be_followed_step_by_step_is_no_pass(after, every):
    assert judged([*QUIET, *after], every=every) == (None, {"unexplained": 20})


def test_one_negated_gradient_is_a_fault_unless_the_runs_have_drifted():
    assert judged([*QUIET, 2.0, *QUIET])[0] == ("jump", 20)
    assert judged([0.3] * 20 + [2.0]) == (None, {"drifted": 20, "unexplained": 20})


def test_rounding_that_explodes_is_not_called_a_fault():
    divergence, doubts = judged([1e-5, 0.07, 1.8, 1.8, 2.0, 1.9, 1.7], is_half=False)
    assert (divergence, doubts) == (None, {"unexplained": 1, "drifted": 2})


def test_fp32_is_judged_more_loosely_once_its_rounding_has_grown():
    assert judged([1e-5] * 20 + [0.02] * 6, is_half=False)[0] == ("shift", 20)
    assert judged([1e-3] * 20 + [0.02] * 6, is_half=False) == (None, {"unexplained": 20})


def test_a_shift_soon_after_a_flip_convicts_no_fp32_run():
    distances = [1e-5] * 20 + [0.05, 1e-4] + [0.4] * 6
    assert judged(distances, is_half=False) == (None, {"unexplained": 20})


def test_a_distance_that_goes_on_growing_is_not_called_a_fault():
    assert judged([*QUIET, 0.12, 0.15, 0.2, 0.3, 0.45]) == (None, {"unexplained": 20})


def test_gradients_that_have_all_but_vanished_convict_no_run():
    sizes = [1.0] * 20 + [1e-3] * 6
    assert judged([*QUIET, *[0.3] * 6], sizes=sizes) == (None, {"unexplained": 20})


def test_a_run_that_is_behind_by_a_skipped_update_is_not_convicted():
    assert judged([*QUIET, *[0.3] * 6], lone_skips=[20])[0] is None
