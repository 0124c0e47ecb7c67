"""One device's profile, and which rank each capture belongs to."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import msgspec

from trainprobe.analysis.profile.account import OTHER_RANKS, mean_account
from trainprobe.analysis.profile.breakdown import Breakdown, summed
from trainprobe.analysis.profile.communication import added_totals
from trainprobe.analysis.profile.finding import Finding, averaged
from trainprobe.analysis.profile.kernels import LONGEST_GAPS, Gap
from trainprobe.analysis.profile.memory import Memory
from trainprobe.schema.profile import Table

BOUNDS = {
    "computing_us": "compute",
    "exposed_communication_us": "communication",
    "idle_us": "host",
    "copy_us": "copy",
}


class RankProfile(msgspec.Struct, kw_only=True):
    rank: int = 0
    is_rank_named: bool = True  # by the capture; if not, `rank` is a number of ours
    device: int
    path: str
    basis: str  # "events", "vendor's summary", or "host" where there are no device events
    shows_host_time: bool = False  # around the kernels of a step
    total: Breakdown
    steps: list[Breakdown]
    idle_us: dict[str, float]
    longest_gaps: list[Gap]
    account: dict[str, float] = {}  # of a mean step
    findings: list[Finding] = []
    plain_step_us: float | None = None  # what these steps would take without the profiler
    timed_step_us: float | None = None  # what steps before them took
    communication: dict[str, Any] = {}
    across_ranks: dict[str, Any] | None = None
    memory: Memory | None = None
    pipeline_stage: int | None = None

    def mean(self, name: str) -> float:
        """For a step, or for the whole capture if it marks none."""
        parts = self.counted()
        return float(sum(getattr(part, name) or 0.0 for part in parts) / len(parts))

    def parts(self) -> dict[str, float]:
        """They add up to a step's time."""
        return {name: self.mean(name) for name in BOUNDS}

    def step_time(self) -> float:
        return sum(self.parts().values()) or self.mean("host_us") or sum(self.account.values())

    def charge_waiting(self, total_us: float) -> None:
        """Of its time in collectives, it waited for so long. At most the exposed part counts."""
        exposed = self.account.get("communication", 0.0)
        if (waiting := min(total_us / len(self.counted()), exposed)) > 0:
            self.account |= {"communication": exposed - waiting, OTHER_RANKS: waiting}

    def counted(self) -> list[Breakdown]:
        """The steps of a mean. One without kernels counts too, since it takes time."""
        steps = [
            step
            for step in self.steps
            if (step.span_us or step.idle_after_us or self.basis == "host") and not step.is_stub
        ]
        return steps or [self.total]

    def extend(self, other: "RankProfile") -> None:
        """With other steps of the same device. The time between the captures counts nowhere."""
        counts = len(self.counted()), len(other.counted())
        self.findings = averaged(zip((self.findings, other.findings), counts, strict=True))
        self.account = mean_account(zip((self.account, other.account), counts, strict=True))
        self.total = summed([self.total, other.total])
        self.steps = sorted(self.steps + other.steps, key=lambda step: step.step or 0)
        idle = Counter(self.idle_us)
        idle.update(other.idle_us)
        self.idle_us = dict(idle)
        gaps = sorted(self.longest_gaps + other.longest_gaps, key=lambda gap: -gap.length_us)
        self.longest_gaps = gaps[:LONGEST_GAPS]
        self.communication = added_totals(self.communication, other.communication)
        memories = filter(None, (self.memory, other.memory))
        self.memory = max(memories, key=Memory.peak_bytes, default=None)


@dataclass
class Process:
    """All captures of one rank. A profiler's schedule writes one for each of its cycles."""

    position: int
    named_rank: int | None
    device: int | None  # as the names of its folders tell
    devices: list[RankProfile]
    is_repeated: bool  # another run of a rank that is there already
    warnings: list[str] = field(default_factory=list)
    timelines: list[tuple[str, Table]] = field(default_factory=list)  # of memory, by component

    @property
    def rank(self) -> int:
        return self.devices[0].rank

    def goes_on_in(self, devices: list[RankProfile]) -> bool:
        own, other = (
            {step.step for device in each for step in device.steps}
            for each in (self.devices, devices)
        )
        return bool(own and other) and own.isdisjoint(other)

    def extend(self, devices: list[RankProfile]) -> None:
        known = {(each.device, each.basis): each for each in self.devices}
        for each in devices:
            if own := known.get((each.device, each.basis)):
                own.extend(each)
            else:
                self.devices.append(each)


def number_ranks(processes: list[Process]) -> None:
    """Those that name no rank get their devices' numbers if these differ, or else free ones."""
    taken = {each.named_rank for each in processes}
    devices = [each.device for each in processes if each.named_rank is None]
    by_device = len(set(devices) - taken - {None}) == len(devices)
    free = (number for number in count() if number not in taken)
    for each in processes:
        rank = each.device if each.named_rank is None and by_device else each.named_rank
        rank = next(free) if rank is None else rank
        for device in each.devices:
            device.rank, device.is_rank_named = rank, each.named_rank is not None
