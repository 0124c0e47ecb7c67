"""What was not checked never passes, but a finding outranks incompleteness."""

import pytest
import torch
from torch import nn

import trainprobe
from support.toy import Toy, assert_blames, assert_inconclusive, compare, rewrite, train


def cut_short(folder):
    file = folder / "rank0.trainprobe"
    file.write_bytes(file.read_bytes()[:-40])
    return folder


def test_cut_short(tmp_path):
    verdict = trainprobe.compare(train(tmp_path / "a"), cut_short(train(tmp_path / "b")))
    assert_inconclusive(verdict, "cut short")


def test_cut_short_run_still_names_a_culprit(tmp_path):
    suspect = train(tmp_path / "b", lambda model: setattr(model.blocks[0].norm, "eps", 0.1))
    verdict = trainprobe.compare(train(tmp_path / "a"), cut_short(suspect))
    assert_blames(verdict, "blocks.0.norm", "forward")
    assert "cut short" in str(verdict)


def test_empty_runs(tmp_path):
    with pytest.warns(trainprobe.TrainprobeWarning):
        assert_inconclusive(compare(tmp_path, {}, steps=0), "is empty")


def test_fewer_steps(tmp_path):
    verdict = compare(tmp_path, {"steps_recorded": 0})
    assert_inconclusive(verdict, "only the reference has step 1")


def test_structure_only(tmp_path):
    assert_inconclusive(compare(tmp_path, {}, depth="structure"), "holds no values")


def test_no_backward_in_one_run(tmp_path):
    verdict = compare(
        tmp_path,
        {"backward": lambda *_: None},
        {"backward": lambda loss, _: loss.backward()},
        steps=1,
    )
    assert_inconclusive(verdict, "only the reference has a backward pass")


def test_unrelated_models(tmp_path):
    def other():
        return nn.Sequential(nn.Linear(8, 11), nn.Tanh(), nn.Linear(11, 7))

    assert_inconclusive(compare(tmp_path, {"build": other}), "unrelated models")


def test_meta_tensors(tmp_path):
    for name in "ab":
        with torch.device("meta"):
            model = Toy()
            with trainprobe.record(model, tmp_path / name):
                model(torch.ones(4, 8))
    assert_inconclusive(trainprobe.compare(tmp_path / "a", tmp_path / "b"), "no values")


def test_runs_that_parted_before_the_recorded_steps(tmp_path):
    suspect = {"optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=5e-3)}
    verdict = compare(tmp_path, suspect, steps=4, steps_recorded=3, phases="parameter,forward")
    assert_inconclusive(verdict, "diverged in steps that were not compared")


def test_fault_in_calls_that_were_not_selected(tmp_path):
    suspect = {"change": lambda model: model.embed.weight.data.mul_(2)}
    verdict = compare(tmp_path, suspect, modules="blocks.2")
    assert verdict.status == "diverged" and verdict.culprit.kind == "unrecorded code"


def test_chaotic_model_cannot_be_judged(tmp_path):
    def chaotic(self, x):
        for _ in range(12):
            x = torch.tanh(8 * self.down(self.up(x)))
        return x

    verdict = compare(
        tmp_path, {"precision": "bf16"}, change=lambda m: rewrite(m.blocks[1], chaotic)
    )
    assert_inconclusive(verdict, "too far apart to judge")


def test_exception_is_the_culprit(tmp_path):
    def mismatched(self, x):
        return x @ x

    with pytest.raises(RuntimeError):
        train(tmp_path / "b", lambda model: rewrite(model.blocks[1], mismatched))
    verdict = trainprobe.compare(train(tmp_path / "a"), tmp_path / "b")
    assert_blames(verdict, "blocks.1", "forward", "exception")
    assert "cannot be multiplied" in verdict.culprit.reason


PARTS = [{"modules": "blocks.1"}, {"phases": "forward"}, {"scope": ["blocks.1", "blocks.2"]}]


@pytest.mark.parametrize("part", [*PARTS, {"phases": "optimizer"}], ids=str)
@pytest.mark.parametrize("other", [{}, {"modules": "head"}], ids=str)
def test_runs_that_hold_different_parts_neither_pass_nor_alarm(tmp_path, part, other):
    runs = train(tmp_path / "a", **other), train(tmp_path / "b", precision="bf16", **part)
    for pair in runs, runs[::-1]:
        assert_inconclusive(trainprobe.compare(*pair), "the runs hold different parts")


@pytest.mark.parametrize("part", PARTS, ids=str)
def test_a_part_against_a_whole_reference_stops_only_for_a_fault(tmp_path, part):
    live = {"against": train(tmp_path / "a"), "stop": True, **part}
    with pytest.warns(trainprobe.TrainprobeWarning, match="different parts"):
        train(tmp_path / "b", **live)
    with pytest.raises(trainprobe.DivergenceError) as stopped:
        train(tmp_path / "c", lambda model: setattr(model.blocks[1].norm, "eps", 0.1), **live)
    assert_blames(stopped.value.verdict, "blocks.1.norm", "forward")


def test_a_noise_run_that_is_cut_short_is_named(tmp_path):
    reference, noise = train(tmp_path / "a"), cut_short(train(tmp_path / "noise"))
    assert "noise is incomplete" in str(trainprobe.compare(reference, reference, noise=noise))
