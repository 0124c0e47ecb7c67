"""Accidents to finished files: one is cut short, or a byte of it is flipped."""

import shutil

from accidents.survival import Judge
from accidents.training import train
from trainprobe.store import frames
from trainprobe.store.frames import FrameType


def _copies(findings, scratch):
    for way, name in ("tensors", "rank0.trainprobe"), ("monitor", "rank0.0.monitor"):
        train(way, scratch / way, width=2, calls_in_a_frame=2)
        copy = shutil.copytree(scratch / way, scratch / f"{way}-copy")
        yield Judge(findings, way, scratch / way, scratch), copy, copy / name


def _some(random, share):
    return lambda asked: [command for command in asked if random.random() < share]


def truncations(findings, scratch, random, stride):
    """At every `stride`th offset the file is read, and a sample of the commands runs."""
    for judge, copy, path in _copies(findings, scratch):
        whole = path.read_bytes()
        with path.open("rb") as file:
            listed = list(frames.scan(file, frames.PREAMBLE.size, len(whole)))
        ends = {f.step: f.offset + f.length for f in listed if f.type == FrameType.STEP}
        edges = {frame.offset + frame.length for frame in listed[:-1]}
        for length in sorted({*range(random.randrange(stride), len(whole), stride), *edges, 0}):
            path.write_bytes(whole[:length])
            finished = sum(end <= length for end in ends.values())
            asked = _some(random, 1 if length in edges or not length else 0.004 * stride**0.5)
            judge(copy, f"cut at {length}", finished, asked, is_cut=True)
        path.write_bytes(whole)
        for other in _other_files(copy):
            whole = other.read_bytes()
            for length in random.sample(range(len(whole)), 1 + 20 // stride):
                other.write_bytes(whole[:length])
                findings.cases += 1
                findings.ask(judge.commands(copy), f"{other.name} cut at {length}")
            other.write_bytes(whole)


def flips(findings, scratch, random, count):
    for judge, copy, path in _copies(findings, scratch):
        for target in path, *_other_files(copy):
            whole = target.read_bytes()
            for _ in range(count if target == path else 1 + count // 30):
                damaged, at = bytearray(whole), random.randrange(len(whole))
                damaged[at] ^= 1 << random.randrange(8)
                target.write_bytes(damaged)
                case = f"{target.name} flipped at {at}"
                if target == path:
                    judge(copy, case, 0, _some(random, 0.15), is_cut=True)
                else:
                    _judge_other(findings, judge, copy, case)
            target.write_bytes(whole)


def _other_files(folder):
    return [*folder.glob("*.setup.json"), *sorted(folder.glob("*.tensors/*"))]


def _judge_other(findings, judge, copy, case):
    """The steps are whole, and tensors are read on demand: those that are read must be right."""
    findings.cases += 1
    findings.require(judge.has_no_wrong_step(copy), "a step is wrong", case)
    findings.ask(judge.commands(copy), case)
