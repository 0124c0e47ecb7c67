"""What must be left of a run or history after an accident."""

import numpy as np

from accidents import commands
from trainprobe import TrainprobeError
from trainprobe.store.history import open_stored_history
from trainprobe.store.reader import open_run


def contents(way, folder):
    """What each whole step holds, by its number, and whether the folder claims to be complete."""
    try:
        return _of_history(folder) if way == "monitor" else _of_run(folder)
    except TrainprobeError:
        return {}, False


def _of_run(folder):
    run, found = open_run(folder), {}
    for process in run.processes.values():
        for step in map(process.step, process.step_numbers):
            if step.end:
                saved = {value: step.tensor(value).tobytes() for value in step.tensors}
                found[step.number] = [value.fingerprint for value in step.values], saved
    return found, not (run.problems or any(each.problem for each in run.processes.values()))


def _of_history(folder):
    history, found = open_stored_history(folder), {}
    for own in history.ranks.values() if history else ():
        block = own.block(0, 1 << 40)
        for step, rows in zip(block.steps.tolist(), block.rows, strict=True):
            if len(measured := rows[np.flatnonzero(rows["count"])]):
                found[step] = measured.tobytes()
    return found, bool(found) and not any(own.problems for own in history.ranks.values())


class Judge:
    """Holds what an accident has left against the whole `reference`."""

    def __init__(self, findings, way, reference, scratch):
        self._findings, self._way, self._scratch = findings, way, scratch
        self.reference, (self._whole, is_complete) = reference, contents(way, reference)
        assert is_complete

    def __call__(self, folder, case, finished=0, commands_asked=None, is_cut=False):
        """The first `finished` steps must be there. Returns whether it claims to be complete."""
        findings, case = self._findings, f"{self._way}, {case}"
        findings.cases += 1
        found, is_complete = contents(self._way, folder)
        findings.require(set(range(finished)) <= found.keys(), "a finished step is lost", case)
        findings.require(all(found[n] == self._whole[n] for n in found), "a step is wrong", case)
        is_whole = found == self._whole and not is_cut
        findings.require(is_whole or not is_complete, "it claims to be complete", case)
        asked = self.commands(folder)
        findings.ask(commands_asked(asked) if commands_asked else asked, case, is_complete, False)
        return is_complete

    def has_no_wrong_step(self, folder):
        return contents(self._way, folder)[0].items() <= self._whole.items()

    def commands(self, folder):
        listing = commands.on_history if self._way == "monitor" else commands.on_run
        return listing(self.reference, folder, self._scratch)
