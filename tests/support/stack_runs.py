"""Runs the jobs of Megatron, DeepSpeed and FSDP1, and reads what they leave."""

import json

import trainprobe
from support.paths import JOBS
from support.processes import torchrun
from support.toy import assert_healthy
from trainprobe.cli.main import main
from trainprobe.schema.run import bare_path


def run_jobs(folder, script, cases_by_ranks):
    """Fresh memory holds junk, as it does on a device."""
    for ranks, cases in cases_by_ranks.items():
        (folder / f"{ranks}.json").write_text(json.dumps(cases))
        (meeting := folder / f"meeting {ranks}").mkdir()
        program = JOBS / script, folder, f"{ranks}.json"
        done = torchrun(ranks, meeting, *program, variables={"MALLOC_PERTURB_": "128"})
        assert "TrainprobeWarning" not in done.stderr
    return folder


def results(folder, name):
    return [json.loads(each.read_text()) for each in sorted(folder.glob(f"{name}.?.json"))]


def assert_no_alarm(folder, reference, suspect):
    """From `compare`, `nan` or `ranks`. Returns the comparison's verdict."""
    assert_healthy(verdict := trainprobe.compare(folder / reference, folder / suspect))
    assert trainprobe.find_nonfinite(folder / suspect).status == "clean"
    assert main(["ranks", str(folder / suspect)]) == 0
    return verdict


def culprit(folder, reference, suspect):
    verdict = trainprobe.compare(folder / reference, folder / suspect)
    assert verdict.status == "diverged", verdict
    return verdict.culprit


def place(found):
    return bare_path(found.module), found.phase
