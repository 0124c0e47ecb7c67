import shutil
from pathlib import Path

import pytest

from support.long_runs import Stored, cause, trend
from support.processes import needs_fsdp, torchrun, warm

pytestmark = [warm, needs_fsdp]
HERE, ODD = Path(__file__).parent, 2


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    done = torchrun(ODD + 1, folder, HERE / "watched_jobs.py", folder)
    assert "TrainprobeWarning" not in done.stderr
    return folder


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_healthy_ranks(jobs, wrapper):
    healthy = trend(jobs / f"{wrapper}-none")
    assert (healthy["status"], healthy["notes"]) == ("healthy", [])


@pytest.mark.parametrize("left_out", [(), ["rank1.*"]], ids=["of three", "of two"])
@pytest.mark.parametrize(
    ("job", "kind", "steps"),
    [
        ("ddp-drift", "rank drifts", range(32, 37)),
        ("fsdp-drift", "rank drifts", range(32, 37)),
        ("ddp-replica", "replicas differ", [2]),
    ],
)
def test_the_odd_rank(jobs, job, kind, steps, left_out, tmp_path):
    shutil.copytree(jobs / job, tmp_path / job, ignore=shutil.ignore_patterns(*left_out))
    culprit = trend(tmp_path / job)["culprit"]
    assert (culprit["kind"], culprit["rank"]) == (kind, ODD)
    assert culprit["step"] in steps
    assert kind == "rank drifts" or culprit["name"] == "3.bias"


def test_replicas_that_part_unobserved_or_never_meet(jobs):
    assert "replicas differ at the end" in trend(jobs / "ddp-tail")["gaps"][0]
    assert cause(trend(jobs / "ddp-bypass"))[:2] == ("replicas differ", 0)


def test_gradients_and_collectives(jobs):
    ddp, fsdp = (Stored(jobs / f"{wrapper}-all", ODD) for wrapper in ("ddp", "fsdp"))
    own = ddp("local_gradient", "3.weight")
    assert own == pytest.approx(fsdp("local_gradient", "3.weight"), rel=1e-4)
    assert own != ddp("gradient", "3.weight") == Stored(jobs / "ddp-all")("gradient", "3.weight")
    sent, received = sorted(name for name in ddp.names("collective") if "watched_jobs.py" in name)
    assert ddp("collective", sent)[0] < ddp("collective", received)[0]
    assert any(name.startswith("reduce_scatter") for name in fsdp.names("collective"))
