from pathlib import Path

import pytest
from launching import torchrun
from long_runs import Stored, trend


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.heavy)])
def jobs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    done = torchrun(request.param, folder, Path(__file__).parent / "watched_jobs.py", folder)
    assert "TrainprobeWarning" not in done.stderr
    return folder, request.param - 1


def test_real_jobs(jobs):
    folder, odd = jobs
    for wrapper in "ddp", "fsdp":
        healthy = trend(folder / f"{wrapper}-none")
        assert (healthy["status"], healthy["notes"]) == ("healthy", [])
        culprit = trend(folder / f"{wrapper}-drift")["culprit"]
        assert (culprit["kind"], culprit["rank"]) == ("rank drifts", odd)
        assert 20 <= culprit["step"] <= 32
    culprit = trend(folder / "ddp-replica")["culprit"]
    found = [culprit[key] for key in ("kind", "rank", "step", "name")]
    assert found == ["replicas differ", odd, 5, "3.bias"]
    ddp, fsdp = (Stored(folder / f"{wrapper}-all", odd) for wrapper in ("ddp", "fsdp"))
    own = ddp("local_gradient", "3.weight")
    assert own == pytest.approx(fsdp("local_gradient", "3.weight"), rel=1e-4)
    assert own != ddp("gradient", "3.weight") == Stored(folder / "ddp-all")("gradient", "3.weight")
    sent, received = sorted(name for name in ddp.names("collective") if "watched_jobs.py" in name)
    assert ddp("collective", sent)[0] < ddp("collective", received)[0]
    assert any(name.startswith("reduce_scatter") for name in fsdp.names("collective"))
