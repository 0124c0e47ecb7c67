"""NCCL's and HCCL's ways of running a collective."""

import pytest

import trainprobe
from support.checks import command
from support.processes import torchrun, warm
from support.runs import calls, stats
from trainprobe.store.reader import open_run

pytestmark = [warm, pytest.mark.heavy]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collectives")
    torchrun(2, folder, "-m", "support.jobs.vendor_jobs", folder)
    return folder


@pytest.mark.parametrize("name", ["past_the_dispatcher", "through_its_own_operator"])
def test_a_batch_that_the_dispatcher_misses_is_recorded_as_on_gloo(runs, name, capsys):
    for run in "gloo", name:
        step = open_run(runs / run).processes[0].step(0)
        assert [(each.pattern, each.peer) for each in step.transfers] == [("send", 1), ("recv", 1)]
    assert trainprobe.compare(runs / "gloo", runs / name).status == "identical"
    assert command(capsys, "ranks", runs / name)[0] == 0


def test_a_wrong_message_in_such_a_batch_is_found(runs, capsys):
    assert command(capsys, "ranks", runs / "corrupt")[1]["culprit"]["op"] == "c10d.recv_"


def test_a_result_without_a_work_is_fingerprinted_and_freed(runs):
    step = open_run(runs / "nccl").processes[0].step(0)
    assert [stats(step, x.outputs[0]).mean for x in calls(step, "c10d.allreduce_")] == [1] * 40
