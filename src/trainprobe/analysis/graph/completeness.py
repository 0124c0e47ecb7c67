"""What keeps runs from being checked in full, whatever their values are."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from trainprobe.analysis.graph.selections import FILTERS
from trainprobe.schema.run import Run, Status
from trainprobe.store.layout import unrecorded_mark

_CHOOSERS = ("modules=", "operators=", "scope=", "tokens=")


def spans(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] as "0-2, 5"."""
    runs = [
        [n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])
    ]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts[:8]) + (", ..." if len(texts) > 8 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def is_filtered(run: Run) -> bool:
    """Whether some of a step's calls were left out."""
    options = next((process.header.options for process in run.processes.values()), {})
    return any(name in options for name in FILTERS) or bool(options.get("watch"))


def gaps_of(run: Run, name: str) -> list[str]:
    """Call this after reading the steps: damage shows only then."""
    gaps = [f"{name} is incomplete: {problem}" for problem in run.problems]
    by_problem: dict[str, list[int]] = {}
    statuses = {rank: run.status_of(rank) for rank in run.processes}
    for rank, status in statuses.items():
        by_problem.setdefault(status.problem, []).append(rank)
    for problem, ranks in by_problem.items():
        where = f" on rank {spans(ranks)}" if len(run.processes) > 1 else ""
        if problem:
            remedy = ". Choose steps that end before you stop it" * ("KeyboardInterrupt" in problem)
            gaps.append(f"{name} is incomplete{where}: {problem}{remedy}")
    if not any(status.step_numbers for status in statuses.values()):
        gaps.append(f"{name} is empty")
    gaps += [f"in {name}, {text}" for text in _selections_without_match(statuses.values())]
    if any(p.header.options.get("depth") == "structure" for p in run.processes.values()):
        gaps.append(f"{name} holds no values: it was recorded with depth='structure'")
    return gaps


def _selections_without_match(statuses: Iterable[Status]) -> list[str]:
    """What was asked for and not found on any rank. A pipeline's ranks hold different modules."""
    texts = [
        {n.text for n in status.notes if n.topic == "unmatched" and n.text.startswith(_CHOOSERS)}
        for status in statuses
    ]
    return sorted(set.intersection(*texts)) if texts else []


def gaps_between(reference: Run, suspect: Run) -> list[str]:
    gaps = gaps_of(reference, "the reference") + gaps_of(suspect, "the suspect")
    for name, run, other in (("reference", reference, suspect), ("suspect", suspect, reference)):
        if ranks := run.processes.keys() - other.processes.keys():
            gaps.append(f"only the {name} has rank {spans(ranks)}")
        steps: set[int] = set()
        for rank in run.processes.keys() & other.processes.keys():
            steps |= set(run.status_of(rank).step_numbers) - set(other.status_of(rank).step_numbers)
        if steps:
            gaps.append(f"only the {name} has step {spans(steps)}")
    return gaps


def what_if_notes(options: Mapping[str, Any]) -> list[str]:
    changes = {
        "widen": "computed in a higher precision",
        "on_cpu": "computed on the CPU",
        "inputs_of": f"got the inputs of {options.get('inputs_from')}",
    }
    return [
        f"the training was changed ({name}): {', '.join(map(repr, options[name]))} {change}"
        for name, change in changes.items()
        if name in options
    ]


def notes_on(*runs: Run) -> list[str]:
    notes = []
    for run in runs:
        if unrecorded_mark(Path(run.path)).is_file():
            notes.append("another process of the script used a model too, and was not recorded")
        for process in map(run.status_of, list(run.processes)[:1]):
            options = process.header.options
            if chosen := [f"{name}={options[name]}" for name in FILTERS if name in options]:
                notes.append(f"only a part was recorded: {', '.join(chosen)}")
            if options.get("depth") == "modules":
                notes.append(
                    "only modules' edges were recorded, not operators, nor a loss or a moving "
                    "average outside the models"
                )
            if options.get("no_dropout"):
                notes.append("dropout was turned off for the recording")
            if options.get("lockstep"):
                notes.append(
                    f"the training was changed (lockstep): it took over samples, routing, weights "
                    f"and optimizer state from {options['lockstep']}"
                )
            notes += what_if_notes(options)
            notes += [note.text for note in process.notes if note.topic != "event"]
    return list(dict.fromkeys(notes))
