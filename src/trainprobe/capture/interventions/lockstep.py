"""Keeps a run in step with another: it replays that one's choices, and takes over its state.

The leader only saves, and trains as it would without. Both act in the steps that they record.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainprobe.capture.journal import SAVE
from trainprobe.capture.module_tree import Entry, Member
from trainprobe.capture.torch.context import Choosing, Context
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import copy_to_host, from_host, has_data, unwrap
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, RECOMPUTED
from trainprobe.schema.run import Process, Step, bare_path
from trainprobe.store.reader import open_run

_MASTER = "master"
_NEAR_TIE = 0.25  # of the scores' usual size. A router that is further off keeps its own choice.


def open_leader(folder: Path, rank: int) -> Process:
    process = open_run(folder).processes.get(rank)
    if process is None or not process.step_numbers:
        raise TrainprobeError(f"lockstep: {folder} has no steps of rank {rank}. Record it first.")
    if not process.header.options.get("save_lockstep"):
        raise TrainprobeError(
            f"lockstep: {folder} does not hold its choices and its state. "
            "Record it with save_lockstep=1 (--save-lockstep 1)."
        )
    return process


class _Lockstep(ABC):
    """Gives the same tensor of both runs the same name."""

    def __init__(self, context: Context) -> None:
        self._context, self._number = context, NONE
        self._is_due = False
        self._visited: set[int] = set()  # modules
        self._choices = Counter[str]()
        context.on_choice.insert(0, self._on_choice)

    def before_forward(self) -> None:
        self._follow_steps()
        models = self._context.models
        if self._is_due:
            members = [m for buffers in (False, True) for m in models.tensors(buffers)]
            for entry, name, tensor in [m for m in members if m[0].index not in self._visited]:
                self._visited.add(entry.index)
                self._tensor([f"{_name(entry)} {name}"], tensor)

    def before_update(self, optimizer: Any, members: list[Member]) -> None:
        self._follow_steps()
        state = getattr(optimizer, "state", None)
        for entry, name, weight in members if self._is_due else ():
            name = f"{_name(entry)} {name}"
            if id(weight) not in self._context.models.owners:
                self._tensor([f"{name} {_MASTER}", name], weight)
            for key, each in state.get(weight, {}).items() if isinstance(state, Mapping) else ():
                if isinstance(each, torch.Tensor):
                    self._tensor([f"{name} {key}"], each)

    def _follow_steps(self) -> None:
        if (number := self._context.journal.step) != self._number:
            self._is_due = self._begin(number, self._number == NONE or number > self._number + 1)
            self._number = number
            self._visited.clear()
            self._choices.clear()

    def _on_choice(self, choosing: Choosing) -> None:
        result, call = choosing.result, choosing.call
        indices = result if isinstance(result, torch.Tensor) else result[1]
        if type(choosing.scores) is torch.Tensor and not indices.is_meta:
            self._follow_steps()
            entry = None if call.module == NONE else self._context.models.by_index[call.module]
            name = f"{_name(entry)} {choosing.signature.name}"
            self._choices[name] += not call.flags & RECOMPUTED
            self._choice(name, self._choices[name], choosing, indices)

    @abstractmethod
    def _begin(self, number: int, is_after_a_gap: bool) -> bool:
        """Whether weights and state are handed over in this step."""

    @abstractmethod
    def _tensor(self, names: list[str], tensor: torch.Tensor) -> None:
        """`names` are its own, and then those of others that may stand in for it."""

    @abstractmethod
    def _choice(self, name: str, count: int, choosing: Choosing, indices: torch.Tensor) -> None: ...


class Leader(_Lockstep):
    def _begin(self, number: int, is_after_a_gap: bool) -> bool:
        return is_after_a_gap or not number % self._context.recording.options.save_lockstep

    def _tensor(self, names: list[str], tensor: torch.Tensor) -> None:
        local, form = unwrap(tensor)
        if has_data(form) and self._context.journal.has_room(local.numel() * local.element_size()):
            with private.unobserved():
                array = copy_to_host(local)
            self._context.journal.add_for_lockstep(
                names[0], self._context.values.array(array, SAVE)
            )

    def _choice(self, name: str, count: int, choosing: Choosing, indices: torch.Tensor) -> None:
        if not choosing.call.flags & RECOMPUTED:
            self._tensor([f"{name} {count}"], indices)


class Follower(_Lockstep):
    def __init__(self, context: Context, leader: Process) -> None:
        super().__init__(context)
        self._leader, self._numbers = leader, set(leader.step_numbers)
        self._step: Step | None = None
        # What took the place of each choice, for a checkpoint that makes it again.
        self._replayed: dict[tuple[str, bytes], torch.Tensor] = {}

    def _begin(self, number: int, is_after_a_gap: bool) -> bool:
        self._replayed.clear()
        self._step = self._leader.step(number) if number in self._numbers else None
        if self._step is None:
            self._keeps_own("some of its steps")
            return False
        interval = self._leader.header.options["save_lockstep"]
        return number - 1 not in self._numbers or not number % interval

    def _saved(self, names: list[str], shape: torch.Size) -> torch.Tensor | None:
        step = self._step
        values = [step.lockstep[name] for name in names if name in step.lockstep] if step else []
        array = step.tensor(values[0]) if step and values else None
        return from_host(array) if array is not None and array.shape == tuple(shape) else None

    def _tensor(self, names: list[str], tensor: torch.Tensor) -> None:
        local, form = unwrap(tensor)
        with private.unobserved():
            saved = self._saved(names, local.shape) if has_data(form) else None
            if saved is not None and 0 not in local.stride():
                local.data.copy_(saved)
        if saved is None:
            self._keeps_own("some weights, buffers or optimizer state in this shape")
        else:
            self._context.values.replaced(tensor)

    def _choice(self, name: str, count: int, choosing: Choosing, indices: torch.Tensor) -> None:
        scores, dim = choosing.scores, choosing.signature.arguments.get("dim", -1)
        with private.unobserved():
            key = name, copy_to_host(indices).tobytes()
            if choosing.call.flags & RECOMPUTED:
                theirs = self._replayed.get(key)
            else:
                theirs = self._saved([f"{name} {count}"], indices.shape)
            most = scores.numel() if dim is None or not scores.ndim else scores.shape[dim]
            if theirs is None or not bool(((theirs >= 0) & (theirs < most)).all()):
                self._keeps_own("some samples or routing choices in this shape")
                return
            self._replayed[key] = theirs = theirs.to(indices.device)
            if dim is not None and scores.ndim:
                own, theirs = (
                    x if x.ndim == scores.ndim else x.unsqueeze(dim) for x in (indices, theirs)
                )
                if choosing.call.module != NONE and "multinomial" not in name:
                    theirs = torch.where(_is_near_tie(scores, own, theirs, dim), theirs, own)
                if indices is not choosing.result:
                    values = choosing.result[0]
                    values.copy_(scores.gather(dim, theirs).reshape(values.shape))
            indices.copy_(theirs.reshape(indices.shape))

    def _keeps_own(self, what: str) -> None:
        text = f"lockstep: the other run has not saved {what}, so this run keeps its own there"
        self._context.recording.warn_once("changed", text)


def _is_near_tie(
    scores: torch.Tensor, own: torch.Tensor, theirs: torch.Tensor, dim: int
) -> torch.Tensor:
    """For each row. Replaying more than rounding can explain would hide a fault, or make one."""
    scores = scores.float()
    ours, others = scores.gather(dim, own), scores.gather(dim, theirs)
    size = scores.nan_to_num(0.0, 0.0, 0.0).square().mean(dim, keepdim=True).sqrt()
    gap = (ours.sum(dim, keepdim=True) - others.sum(dim, keepdim=True)).abs()
    return gap <= _NEAR_TIE * torch.maximum(size, ours.abs().amin(dim, keepdim=True))


def _name(entry: Entry | None) -> str:
    return "" if entry is None else f"{entry.model} {bare_path(entry.path)}"
