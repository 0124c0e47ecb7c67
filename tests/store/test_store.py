import shutil
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import pytest

import trainprobe
from trainprobe import TrainprobeError
from trainprobe.numerics.fingerprint import decode
from trainprobe.numerics.scan import fingerprint_array
from trainprobe.schema.records import Call, Header, Kind, Phase, RunEnd, Spec, StepPart, Value
from trainprobe.store import frames
from trainprobe.store.frames import FrameType
from trainprobe.store.reader import open_run
from trainprobe.store.tensors import TensorReader, TensorWriter
from trainprobe.store.writer import ProcessWriter

V1 = Path(__file__).parent / "fixtures" / "v1"
WHOLE = (V1 / "rank0.trainprobe").read_bytes()


def read_all(folder):
    process = open_run(folder).processes[0]
    return [process.step(number) for number in process.step_numbers], process.problem


def write(folder, rank, world_size, overwrite=False, parts=()):
    writer = ProcessWriter(folder, Header(rank, world_size, "torch", {}, {}, 0.0), overwrite)
    for part in parts:
        writer.append(FrameType.STEP, part)
    writer.append(FrameType.END, RunEnd())
    writer.close()


def frame_list():
    with (V1 / "rank0.trainprobe").open("rb") as file:
        return list(frames.scan(file, frames.PREAMBLE.size, len(WHOLE)))


def positions():
    """Every byte around each frame's head, and a spread of the others."""
    heads = {frame.offset + shift for frame in frame_list() for shift in range(-22, 2)}
    return sorted({*range(16), *heads, *range(0, len(WHOLE), 211)} & set(range(len(WHOLE))))


def assert_is_beginning(steps, whole):
    for step in steps:
        original = whole[step.number]
        assert step.calls == original.calls[: len(step.calls)]
        assert step.end is None or (step.calls, step.values) == (original.calls, original.values)


@pytest.mark.parametrize("version", range(1, frames.VERSION + 1))
def test_every_version_opens_whole(version):
    steps, problem = read_all(V1.with_name(f"v{version}"))
    assert [step.end.closed for step in steps] == [False, True]
    assert (problem, [step.number for step in steps if step.end]) == ("", [0, 1])
    for step in steps:
        by_name = {
            (step.signature(i).kind, step.signature(i).name): i for i in range(len(step.calls))
        }
        saved = by_name[Kind.SAVED, "kept"]
        _, odd, count = step.calls[saved].inputs
        assert step.signature(saved).arguments == {"kept.step": step.number}
        assert step.tensor(count) == decode(step.values[count].fingerprint).maximum == 2**62 + 1
        assert (step.tensor(odd).dtype, step.tensor(odd)[0]) == (ml_dtypes.bfloat16, 1.5)
        backward = by_name[Kind.OPERATOR, "aten.tanh_backward"]
        assert (step.module_path(backward), step.calls[backward].phase) == ("2", Phase.BACKWARD)
        assert [(place.file, place.line) for place in step.stack(backward)] == [("train.py", 10)]
        for value in step.tensors:
            stored, fresh = step.values[value].fingerprint, fingerprint_array(step.tensor(value))
            assert decode(stored).hash == decode(fresh).hash
            assert decode(stored).sketch == pytest.approx(decode(fresh).sketch)
    assert steps[0].tensor(steps[0].calls[-1].inputs[0]) == 1  # BatchNorm's count of batches


def test_runs_of_two_versions_compare_as_identical():
    runs = V1, V1.with_name("v2")
    assert [trainprobe.compare(*pair).status for pair in (runs, runs[::-1])] == ["identical"] * 2


def test_truncated_file_keeps_its_finished_steps(tmp_path):
    whole, _ = read_all(V1)
    ends = {f.step: f.offset + f.length for f in frame_list() if f.type == FrameType.STEP}
    for length in positions():
        (tmp_path / "rank0.trainprobe").write_bytes(WHOLE[:length])
        run = open_run(tmp_path)
        if not run.processes:
            assert "cut short" in run.problems[0]
            continue
        steps, problem = read_all(tmp_path)
        assert "cut short" in problem
        assert [s.number for s in steps if s.end] == [n for n, end in ends.items() if end <= length]
        assert_is_beginning(steps, whole)


def test_flipped_byte_never_goes_unnoticed(tmp_path):
    whole, _ = read_all(V1)
    for position in positions():
        damaged = bytearray(WHOLE)
        damaged[position] ^= 0x10
        (tmp_path / "rank0.trainprobe").write_bytes(damaged)
        if position < frame_list()[1].offset - 21:
            with pytest.raises(TrainprobeError, match=r"rank0\.trainprobe"):
                open_run(tmp_path)
        else:
            steps, problem = read_all(tmp_path)
            assert "damaged" in problem
            assert_is_beginning(steps, whole)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x55"),
        lambda path: path.write_bytes(b"\xff" * 20),
    ],
)
def test_damaged_tensor_file_is_named(tmp_path, damage):
    shutil.copytree(V1, tmp_path / "run")
    damage(tmp_path / "run" / "rank0.tensors" / "000000.safetensors")
    step = read_all(tmp_path / "run")[0][0]
    with pytest.raises(TrainprobeError, match=r"000000\.safetensors"):
        [step.tensor(value) for value in step.tensors]


@pytest.mark.parametrize(
    "part",
    [
        StepPart(values=[Value(0)]),
        StepPart(calls=[Call(0, Phase.FORWARD, -1, -1, -1, ())]),
        StepPart(fingerprints=[(0, b"")]),
    ],
)
def test_dangling_reference_is_damage(tmp_path, part):
    write(tmp_path, 0, 1, parts=[part])
    assert "damaged in step 0" in read_all(tmp_path)[1]


def test_newer_version_names_both(tmp_path):
    (tmp_path / "rank0.trainprobe").write_bytes(frames.PREAMBLE.pack(frames.MAGIC, 99))
    with pytest.raises(TrainprobeError, match=f"version 99.*reads 1 to {frames.VERSION}"):
        open_run(tmp_path)


def test_later_fields_and_frame_types_are_passed_over(tmp_path):
    end = frame_list()[-1].offset - 21
    extra = frames.pack(FrameType.TABLES, msgspec.msgpack.encode({"later": [1]}))
    extra += frames.pack(77, b"later")
    (tmp_path / "rank0.trainprobe").write_bytes(WHOLE[:end] + extra + WHOLE[end:])
    assert read_all(tmp_path)[1] == ""


def test_ranks_share_a_folder_and_runs_do_not(tmp_path):
    write(tmp_path, 2, 3)
    write(tmp_path, 0, 3)
    assert open_run(tmp_path).problems == ("it has no file for rank 1 of 3",)
    with pytest.raises(TrainprobeError, match="already holds a run"):
        write(tmp_path, 1, 2)
    write(tmp_path, 0, 1, overwrite=True)
    assert (list(open_run(tmp_path).processes), open_run(tmp_path).problems) == ([0], ())


def test_equal_tensors_are_written_once(tmp_path):
    (file := tmp_path / "rank0.trainprobe").touch()
    writer = TensorWriter(file, 10**6)
    arrays = [np.zeros(1000, np.float32), np.zeros(1000, np.float32), np.zeros(1000, np.int32)]
    saved = []
    for value, array in enumerate(arrays):
        saved.append(writer.add(value, array))
        writer.flush()
    assert [entry.file for entry in saved] == [0, 0, 1]
    assert [TensorReader(file)(e, Spec("", (1000,), (1,), "")).dtype for e in saved] == [
        a.dtype for a in arrays
    ]
