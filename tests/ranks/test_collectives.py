"""Collectives are recorded, matched across ranks, and followed back to where a fault began."""

import csv
import shutil

import pytest

import trainprobe
from support.checks import command
from support.pages import contents, written
from support.paths import JOBS
from support.processes import torchrun, warm
from support.runs import stats, steps_of
from support.toy import assert_healthy
from trainprobe.store import frames

pytestmark = warm


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.heavy)])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    done = torchrun(request.param, folder, JOBS / "collective_jobs.py", folder)
    return folder, request.param - 1, done.stderr


def test_every_kind_is_recorded_with_its_group_and_result(job):
    folder, last, _ = job
    (step,) = steps_of(folder / "every kind", last)
    found = [(t.pattern, t.reduction, t.peer, t.tag) for t in step.transfers]
    plain = [(name, "", -1, 0) for name in ("all_gather", "all_to_all", "barrier")]
    assert found == [
        *(("all_reduce", "max", -1, 0), ("all_reduce", "sum", -1, 0), ("broadcast", "", 1, 0)),
        *(("reduce", "sum", 1, 0), plain[0], plain[0], ("reduce_scatter", "sum", -1, 0)),
        *(("gather", "", 0, 0), ("scatter", "", 0, 0), plain[1], plain[2], plain[0], plain[0]),
        *(("broadcast", "", last, 0), ("send", "", 0, 7), ("recv", "", last - 1, 7)),
        ("all_reduce", "sum", -1, 0),
    ]
    assert step.tables.groups[step.transfers[13].group].ranks == (last - 1, last)
    largest = [stats(step, t.received[0]).maximum for t in step.transfers if t.received]
    offsets = 10 * sum(range(last + 1))
    assert largest[:3] == [3 + 10 * last, 199_999 * (last + 1) + offsets, 13]
    assert largest[-2:] == [3 + 10 * (last - 1), 3 * (last + 1) + offsets]


def test_healthy_jobs_raise_no_alarm(job, capsys):
    folder = job[0]
    assert_healthy(trainprobe.compare(folder / "every kind", folder / "every kind again"))
    assert_healthy(trainprobe.compare(folder / "relay", folder / "relay bf16"))
    for name in "every kind", "ddp", "manual", "relay":
        code, verdict = command(capsys, "ranks", folder / name)
        assert (code, verdict["status"]) == (0, "consistent"), verdict
        assert verdict["coverage"]["compared"] == verdict["coverage"]["calls"] > 0


@pytest.mark.parametrize("name", ["ddp", "manual"])
def test_nan_is_followed_to_its_rank(job, name):
    folder, last, _ = job
    verdict = trainprobe.find_nonfinite(folder / f"{name} nan")
    assert (verdict.culprit.rank, verdict.culprit.step, verdict.culprit.op) == (
        last,
        1,
        "aten.sqrt",
    )
    assert "it reaches rank" in str(verdict) and not verdict.further


def test_a_page_follows_a_nan_across_ranks(job, tmp_path):
    folder, last, _ = job
    origin, *reached = contents(written(tmp_path / "p.html", "nan", folder / "ddp nan"))[0][
        "trails"
    ]
    assert (origin["rank"], origin["isOrigin"], origin["stops"][0]["op"]) == (
        last,
        True,
        "aten.sqrt",
    )
    assert [(each["rank"], each["isOrigin"]) for each in reached] == [(0, False)]


def test_what_a_rank_only_sends_is_still_its_fault(job):
    folder = job[0]
    origin = trainprobe.find_nonfinite(folder / "relay nan").culprit
    assert (origin.rank, origin.op) == (0, "aten.log")
    verdict = trainprobe.compare(folder / "relay", folder / "relay scale")
    assert (verdict.culprit.rank, verdict.culprit.op) == (0, "aten.mul"), verdict


@pytest.mark.parametrize(
    ("name", "module", "phase", "step"),
    [
        ("ddp flip", "0", "parameter", 2),
        ("manual flip", "0", "parameter", 2),
        ("manual unreduced", "2", "backward", 0),
    ],
)
def test_replicas_that_part_show_in_one_run(job, capsys, name, module, phase, step):
    code, verdict = command(capsys, "ranks", job[0] / name)
    found = verdict["culprit"]
    assert (code, found["kind"], found["rank"]) == (1, "replicas differ", job[1]), verdict
    assert (found["module"], found["phase"], found["step"]) == (module, phase, step)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other reduction", "all_reduce(max, 4 x float32) on rank"),
        ("spoiled", "off the sum of what was sent"),
        ("absent", "never arrived at all_reduce(sum, 6 x float32)"),
    ],
)
def test_collective_that_went_wrong(job, capsys, name, words):
    folder, last, _ = job
    found = command(capsys, "ranks", folder / name)[1]["culprit"]
    assert found["rank"] == last and words in found["reason"]
    assert found["file"].endswith("collective_jobs.py")
    assert words in trainprobe.compare(folder / name, folder / name).culprit.reason
    verdict = trainprobe.find_nonfinite(folder / name)
    assert verdict.status == "inconclusive" and words in str(verdict)


def test_killed_rank_is_named_but_not_blamed(job, tmp_path, capsys):
    folder, last, _ = job
    path = shutil.copytree(folder / "absent", tmp_path / "run") / f"rank{last}.trainprobe"
    with path.open("rb") as file:
        end = list(frames.scan(file, frames.PREAMBLE.size, path.stat().st_size))[-1]
    path.write_bytes(path.read_bytes()[: end.offset])
    code, verdict = command(capsys, "ranks", tmp_path / "run")
    assert code == 3 and f"rank {last} never arrived" in verdict["gaps"][0]


def test_missing_rank_never_passes(job, tmp_path):
    folder, last, _ = job
    for name in "ddp", "ddp nan":
        (shutil.copytree(folder / name, tmp_path / name) / f"rank{last}.trainprobe").unlink()
    verdict = trainprobe.compare(folder / "ddp", tmp_path / "ddp")
    assert verdict.status == "inconclusive" and f"no file for rank {last}" in str(verdict)
    assert "another rank" in trainprobe.find_nonfinite(tmp_path / "ddp nan").culprit.reason


def test_warning_appears_once(job):
    assert job[2].count("modules='no_such_module' matched nothing") == 1


def test_table_has_a_column_for_each_rank(job, tmp_path, capsys):
    folder, last, _ = job

    def table(*options):
        command(capsys, "ranks", folder / "ddp flip", "--csv", tmp_path / "t.csv", *options)
        with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
            return {(r["step"], r["phase"], r["module"], r["op"]): r for r in csv.DictReader(file)}

    row = table("--against", folder / "ddp")["2", "parameter", "0", "weight"]
    assert float(row["rank 0"]) == 0 < float(row[f"rank {last}"])
    row = table("--metric", "max")["0", "forward", "", "aten.arange"]
    assert [float(row[f"rank {rank}"]) for rank in range(last + 1)] == [3] * (last + 1)
    assert (
        command(capsys, "ranks", folder / "ddp", "--metric", "cosine", "--csv", tmp_path / "u")[0]
        == 2
    )


def test_a_message_to_a_rank_that_was_not_recorded_is_no_fault(job):
    for rank in range(job[1] + 1):
        alone = job[0] / "every kind" / f"rank{rank}.trainprobe"
        assert trainprobe.compare(alone, alone).culprit is None
        assert trainprobe.find_nonfinite(alone).culprit is None
