"""Recordings that last for a whole training: every Nth step, on request, and with a watch."""

import os
import signal

import pytest
import torch

import trainprobe
from support.paths import JOBS
from support.processes import python, torchrun
from support.runs import mlp, process_of, record_training, steps_of, train
from trainprobe.analysis.nonfinite.search import NonfiniteSearch
from trainprobe.capture import requests, supervision
from trainprobe.schema.errors import TrainprobeError, TrainprobeWarning


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(requests, "_POLL_SECONDS", 1e-9)


def recorded_steps(folder, ask, **options):
    """`ask` is called during step 2 of 10."""
    model = mlp()
    with trainprobe.record(model, folder, **options):
        train(model, 3)
        ask()
        train(model, 7)
    return [step.number for step in steps_of(folder)]


def test_every_nth_step(tmp_path):
    for name in "ab":
        steps = record_training(tmp_path / name, 8, every=3, steps="1-")
    assert [step.number for step in steps] == [3, 6]
    assert trainprobe.compare(tmp_path / "a", tmp_path / "b").status == "identical"
    with pytest.raises(TrainprobeError, match="every: give a whole number from 1"):
        trainprobe.record(None, tmp_path, every=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"on_request": 2}, [3, 4]),
        ({"on_request": 1, "steps": 0}, [0, 3]),
        ({"every": 9}, [0, 3, 4, 5, 9]),
        ({"steps": 4}, [3, 4, 5]),
        ({"watch": 1, "window": 1}, [3, 4, 5, 9]),
    ],
    ids=str,
)
def test_a_file_starts_a_recording(tmp_path, options, expected):
    assert recorded_steps(tmp_path, (tmp_path / "record").touch, **options) == expected
    assert not (tmp_path / "record").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["1,5-6,8\n", "5 - 6\r\n8\r\n", " 8, 5-6 "])
def test_the_file_may_name_steps(tmp_path, text, encoding):
    def ask():
        (tmp_path / "record").write_bytes(text.encode(encoding))

    assert recorded_steps(tmp_path, ask, on_request=1) == [5, 6, 8]


@pytest.mark.parametrize(("text", "cause"), [("now", "cannot read 'now'"), ("0-1", "are past")])
def test_a_request_that_cannot_be_met_is_named(tmp_path, text, cause):
    with pytest.warns(TrainprobeWarning, match=f"record is ignored: .*{cause}"):
        found = recorded_steps(tmp_path, lambda: (tmp_path / "record").write_text(text), steps=9)
    assert found == [9]


def test_an_earlier_jobs_requests_do_not_count(tmp_path):
    recorded_steps(tmp_path, (tmp_path / "record").touch, on_request=1)
    with pytest.warns(TrainprobeWarning, match="no step was requested"):
        assert recorded_steps(tmp_path, list, on_request=1, overwrite=True) == []
    assert not trainprobe.find_nonfinite(tmp_path).passed


def test_a_signal_starts_a_recording_and_reaches_the_scripts_own_handler(tmp_path):
    heard = []
    before = signal.signal(signal.SIGUSR2, own := lambda *_: heard.append(1))
    try:
        found = recorded_steps(tmp_path, lambda: os.kill(os.getpid(), signal.SIGUSR2), on_request=2)
        assert (found, heard, signal.getsignal(signal.SIGUSR2)) == ([3, 4], [1], own)
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_a_monitored_run_is_recorded_on_request(tmp_path):
    model = mlp()
    with trainprobe.monitor(model, None, tmp_path):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(9):
            model(torch.ones(4)).sum().backward()
            if step == 2:
                (tmp_path / "record").touch()
            optimizer.step()
    assert [step.number for step in steps_of(tmp_path / "after-step-2")] == [1, 2, 3]


@pytest.mark.heavy
def test_a_signal_to_one_rank_has_all_record_the_same_steps(tmp_path):
    run = "-m", "trainprobe", "run", "-o", tmp_path / "run", "--on-request", 2
    done = torchrun(2, tmp_path, *run, JOBS / "signalled_job.py", tmp_path)
    first, second = (process_of(tmp_path / "run", rank).step_numbers for rank in (0, 1))
    assert first == second == [first[0], first[0] + 1], done.stderr
    python("-m", "trainprobe", "ranks", tmp_path / "run")


class Masked(torch.nn.Linear):
    def forward(self, x, keep):
        return super().forward(x).masked_fill(~keep, -torch.inf).softmax(-1)


@pytest.mark.parametrize("all_masked_in", [None, 7])
def test_a_watch_searches_only_steps_unlike_earlier_ones(tmp_path, monkeypatch, all_masked_in):
    searched, add = [], NonfiniteSearch.add
    monkeypatch.setattr(NonfiniteSearch, "add", lambda *a: searched.append(1) or add(*a))
    model = Masked(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainprobe.record(model, tmp_path, watch=1) as run:
        for step in range(12):
            keep = torch.arange(4) < (step % 3 + 1) * (step != all_masked_in)
            optimizer.zero_grad()
            model(torch.ones(4), keep).square().sum().backward()
            optimizer.step()
    assert len(searched) <= 4
    if all_masked_in is None:
        assert run.verdict.passed and "in 12 steps" in str(run.verdict)
    else:
        assert (run.verdict.culprit.step, run.verdict.culprit.op) == (7, "aten._softmax")


def test_a_watch_packs_old_signatures_and_still_names_them(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "_BLOCK", 8)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with trainprobe.record(model, tmp_path, watch=1) as run:
        for step in range(60):
            (model(torch.ones(4)).square() / torch.tensor(float(step != 55))).sum().backward()
            optimizer.step()
            if step == 50:
                kept = run._session.recorder._recording.journal.supervision.tables.signatures
                assert len(kept) > 100 and len(set(map(id, kept))) < 60
    assert (run.verdict.culprit.step, run.verdict.culprit.op) == (55, "aten.div")


def test_a_watch_that_has_had_its_events_still_takes_requests(tmp_path):
    def ask():
        (tmp_path / "record").write_text("7")

    model = mlp()
    with trainprobe.record(model, tmp_path, watch=1, on_request=1):
        model[0].bias.data[0] = torch.nan
        train(model, 4)
        ask()
        train(model, 6)
    assert process_of(tmp_path).step_numbers[-1] == 7
