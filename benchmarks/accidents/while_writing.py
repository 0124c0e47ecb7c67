"""Accidents during a training: a kill, a full disk, a reader, and a second job."""

import itertools
import os
import resource
import shutil
import time

from accidents import commands
from accidents.children import Child
from accidents.survival import Judge, contents
from accidents.training import WAYS, train

STEPS = 6


def _references(findings, scratch, steps=STEPS):
    judges = {}
    for way, by_hand in itertools.product(WAYS, (True, False)):
        folder = scratch / f"{way}-{by_hand}"
        train(way, folder, steps, by_hand=by_hand)
        judges[way, by_hand] = Judge(findings, way, folder, scratch)
    return itertools.cycle(judges.items())


def kills(findings, scratch, random, count):
    folder, references = scratch / "killed", _references(findings, scratch)
    for _, ((way, by_hand), judge) in zip(range(count), references, strict=False):
        shutil.rmtree(folder, ignore_errors=True)
        child = Child(way, folder, STEPS, by_hand=by_hand)
        # By the child's own progress, so that the moments are spread on any machine.
        child.await_steps(after := random.randrange(STEPS))
        time.sleep(delay := random.random() * (0.015 if after else 0.1))
        child.kill()
        judge(folder, f"killed {delay:.4f} s after {after} steps", child.steps)


def full_disks(findings, scratch, random, count, small_disk=None):
    """Files cannot grow past a limit; or they fill `small_disk`, a folder on a tiny file system."""
    folder, references = (small_disk or scratch) / "full", _references(findings, scratch)
    weights = train(None, None, STEPS)
    for _, ((way, by_hand), judge) in zip(range(count), references, strict=False):
        shutil.rmtree(folder, ignore_errors=True)
        sizes = [path.stat().st_size for path in judge.reference.rglob("*") if path.is_file()]
        room = int((sum(sizes) if small_disk else max(sizes)) * random.random() ** 2)

        def limit(room=room):
            if small_disk:
                (small_disk / "filler").write_bytes(b"")
                free = shutil.disk_usage(small_disk).free
                (small_disk / "filler").write_bytes(bytes(max(free - room, 0)))
            else:
                resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))

        child = Child(way, folder, STEPS, by_hand=by_hand, prepare=limit)
        outcome, case = child.finish(), f"room for {room} bytes"
        is_refused = outcome == "refused" and not child.steps
        findings.require(outcome == weights or is_refused, "the training changed", (case, outcome))
        findings.require(not list(folder.rglob("*.partial")), "a scratch file is left", case)
        judge(folder, case)


def readers(findings, scratch, random, count):
    """Commands run while the training goes on. It is held before its end, so none may pass."""
    folder, steps = scratch / "growing", 40
    references, weights = _references(findings, scratch, steps), train(None, None, steps)
    for _, ((way, by_hand), judge) in zip(range(count), references, strict=False):
        shutil.rmtree(folder, ignore_errors=True)
        waiting, releasing = os.pipe()

        def pause(step, waiting=waiting):
            os.read(waiting, 1) if step == steps - 2 else time.sleep(0.02)

        child = Child(way, folder, steps, by_hand=by_hand, pause=pause)
        child.await_steps(random.randrange(3))
        for turn in range(3):
            judge(folder, f"read in turn {turn}", child.steps, lambda all: random.sample(all, 3))
        os.write(releasing, b".")
        findings.require(child.finish() == weights, "the training changed", way)
        findings.require(judge(folder, "read", steps, lambda all: all[:1]), "it is not whole", way)
        os.close(waiting), os.close(releasing)


def as_rank(rank, size, port):
    return lambda: os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))


def second_jobs(findings, scratch, random, count):
    """Two jobs with other weights. The folder may pass only if it holds one of them, whole."""
    folder, weights = scratch / "shared", [train(None, None, STEPS, seed=job) for job in (0, 1)]
    alone = {}
    for way, job in itertools.product(WAYS, (0, 1)):
        train(way, scratch / f"{way}-{job}", STEPS, seed=job)
        alone[way, job] = contents(way, scratch / f"{way}-{job}")[0]
    for number in range(count):
        shutil.rmtree(folder, ignore_errors=True)
        way, sizes = WAYS[number % len(WAYS)], [random.choice([1, 1, 2, 3]) for _ in range(2)]
        overwrite, at_once = random.random() < 0.6, random.random() < 0.6
        starts = [(job, rank) for job in (0, 1) for rank in random.sample(range(3), 3)]
        starts = [(job, rank) for job, rank in starts if rank < sizes[job]]
        if at_once:
            random.shuffle(starts)
        children = []
        for job, rank in starts:
            prepare = as_rank(rank, sizes[job], 29500 + job)
            child = Child(way, folder, STEPS, seed=job, overwrite=overwrite, prepare=prepare)
            child.await_steps(random.randrange(3) if at_once else STEPS + 1)
            children.append(child)
        outcomes = [child.finish() for child in children]
        case = f"{way}, {sizes=}, {overwrite=}, {at_once=}, {starts}"
        for (job, _), outcome in zip(starts, outcomes, strict=True):
            may_be_refused = at_once or (job and not overwrite)
            is_right = outcome == weights[job] or (outcome == "refused" and may_be_refused)
            findings.require(is_right, "the training changed", f"{case}: {outcome}")
        _judge_shared(findings, way, folder, scratch, case, alone, sizes, at_once, overwrite)


def _judge_shared(findings, way, folder, scratch, case, alone, sizes, at_once, overwrite):
    findings.cases += 1
    owners = []
    for path in sorted(folder.glob("*.monitor" if way == "monitor" else "*.trainprobe")):
        own = scratch / "one-rank"
        shutil.rmtree(own, ignore_errors=True)
        others = f"rank[!{path.name[4]}]*"
        shutil.copytree(folder, own, ignore=shutil.ignore_patterns(others))
        found = contents(way, own)[0]
        owners.append(next((job for job in (0, 1) if _agree(found, alone[way, job])), None))
    holds = next((job for job in (0, 1) if owners == [job] * sizes[job]), None)
    findings.require(at_once or holds == overwrite, "a whole job is lost", f"{case}: {owners}")
    # A monitor may watch some ranks only, so it is enough that it mixes no jobs.
    may_pass = holds is not None or (way == "monitor" and len(set(owners)) == 1)
    listing = commands.on_history if way == "monitor" else commands.on_run
    findings.ask(listing(folder, folder, scratch, thorough=False), f"{case}: {owners}", may_pass)


def _agree(found, alone):
    """A rank of a job has more values than a process alone, but its saved tensors are the same."""
    return found.keys() == alone.keys() and all(
        set(alone[n][0]) <= set(found[n][0]) and len(alone[n][1]) == len(found[n][1])
        if isinstance(alone[n], tuple)
        else alone[n] == found[n]
        for n in alone
    )
