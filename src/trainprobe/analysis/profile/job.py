"""Sums each capture up, and gathers the summaries of a job."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from trainprobe.analysis.profile.arrivals import Arrivals, Key, collectives_of, slowest
from trainprobe.analysis.profile.breakdown import Breakdown, breakdowns, busy
from trainprobe.analysis.profile.communication import link_matrix, totals
from trainprobe.analysis.profile.kernels import (
    Gap,
    Tally,
    host_tallies,
    idle_gaps,
    launchers,
    tallies,
)
from trainprobe.analysis.profile.links import Links
from trainprobe.analysis.profile.memory import Memory, memory_of
from trainprobe.schema.profile import Capture, MatrixRow

_LISTED = 50  # of names, which may be as many as kernels
_BOUNDS = {
    "computing_us": "compute",
    "exposed_communication_us": "communication",
    "idle_us": "host",
    "copy_us": "copy",
}


class RankProfile(msgspec.Struct, kw_only=True):
    rank: int
    device: int
    path: str
    basis: str  # "events", "vendor's summary", or "host" where there are no device events
    total: Breakdown
    steps: list[Breakdown]
    idle_us: dict[str, float]
    longest_gaps: list[Gap]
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
        idle = self.mean("free_us") + self.mean("idle_before_us")
        return {name: idle if name == "idle_us" else self.mean(name) for name in _BOUNDS}

    def counted(self) -> list[Breakdown]:
        return [step for step in self.steps if step.span_us or self.basis == "host"] or [self.total]


@dataclass
class Summary:
    rank: int | None
    devices: list[RankProfile]
    tallies: list[dict[str, dict[str, Tally]]]
    collectives: list[tuple[Key, int]]
    exchange_groups: set[str]
    links: list[MatrixRow]
    groups: dict[str, tuple[int, ...]]
    is_ascend: bool
    warnings: list[str]
    kernel_us: float  # of all kernels, added up
    host_span_us: float


def summarise(capture: Capture) -> Summary:
    devices, tallied = [], []
    for device in np.unique(capture.kernels["device"]).tolist() or [0]:
        kernels = capture.kernels[capture.kernels["device"] == device]
        launched_by, (total, steps) = launchers(capture, kernels), breakdowns(capture, kernels)
        idle, gaps = idle_gaps(capture, kernels, launched_by)
        basis = "events" if len(kernels) else "vendor's summary" if capture.given_steps else "host"
        devices.append(
            RankProfile(
                rank=0,
                device=device,
                path=str(capture.path),
                basis=basis,
                total=total,
                steps=steps,
                idle_us=idle,
                longest_gaps=gaps,
            )
        )
        tallied.append(
            host_tallies(capture) if basis == "host" else tallies(capture, kernels, launched_by)
        )
    devices[0].communication, devices[0].memory = totals(capture), memory_of(capture)
    if capture.rank in (pipeline := capture.groups.get("pp", ())) and len(pipeline) > 1:
        devices[0].pipeline_stage = pipeline.index(capture.rank)
    links = [row for row in link_matrix(capture) if row.pick == "total"]
    groups = {each.group for each in capture.exchanges}
    return Summary(
        capture.rank,
        devices,
        tallied,
        collectives_of(capture),
        groups,
        links,
        capture.groups,
        capture.is_ascend,
        capture.warnings,
        int((capture.kernels["end"] - capture.kernels["start"]).sum()) / 1000,
        busy(capture.host).span / 1000,
    )


@dataclass
class Job:
    ranks: list[RankProfile] = field(default_factory=list)
    kernels: dict[str, dict[str, Tally]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Tally))
    )
    tallied_steps: Counter[str] = field(default_factory=Counter)  # over the ranks, by basis
    vendors: set[bool] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    _taken: set[int] = field(default_factory=set)
    _kernel_us: float = 0.0
    _host_span_us: float = 0.0
    _firsts: list[RankProfile] = field(default_factory=list)  # of each capture
    _arrivals: Arrivals = field(default_factory=Arrivals)
    _links: Links = field(default_factory=Links)

    def add(self, summary: Summary) -> int:
        """Returns its rank. A capture that names none gets the first that is free."""
        rank, taken = summary.rank, self._taken
        if rank is None:
            rank = next(number for number in range(len(taken) + 1) if number not in taken)
        for device, tallied in zip(summary.devices, summary.tallies, strict=True):
            device.rank = rank
            self.tallied_steps[device.basis] += len(device.counted())
            for key, name, tally in (
                (k, n, t) for k, own in tallied.items() for n, t in own.items()
            ):
                self.kernels[key][name].add(tally)
        self._host_span_us = max(self._host_span_us, summary.host_span_us)
        self._kernel_us += summary.kernel_us
        self.ranks += summary.devices
        self._firsts.append(summary.devices[0])
        self.vendors.add(summary.is_ascend)
        self.warnings += [f"rank {rank}: {text}" for text in summary.warnings]
        if rank in taken:
            self.warnings.append(
                f"{summary.devices[0].path} is another capture of rank {rank}, "
                "and is not held against the others"
            )
        self._arrivals.add(
            *(([], set()) if rank in taken else (summary.collectives, summary.exchange_groups))
        )
        taken.add(rank)
        self._links.add(rank, summary.links, summary.groups)
        return rank

    def parts(self) -> dict[str, float]:
        """Of a step, over the ranks that show their device's time."""
        own = [each.parts() for each in self.ranks if each.basis != "host"]
        return {name: sum(parts[name] for parts in own) / max(len(own), 1) for name in _BOUNDS}

    def step_time(self) -> float:
        return sum(self.parts().values()) or self._mean("host_us")

    def _mean(self, name: str) -> float:
        ranks = [each for each in self.ranks if each.basis != "host"] or self.ranks
        return sum(each.mean(name) for each in ranks) / len(ranks)

    def to_dict(self) -> dict[str, Any]:
        lateness, parts, links = self._arrivals.lateness(), self.parts(), self._links.listed()
        for first, late in zip(self._firsts, lateness, strict=True):
            first.across_ranks = late._asdict() if late else None
        steps = max(len(each.counted()) for each in self.ranks)
        slow = slowest(lateness, self.step_time() * steps or self._host_span_us)
        bound = _BOUNDS[max(parts, key=parts.__getitem__)] if any(parts.values()) else None
        if bound:
            status = f"{bound}-bound"
        elif self.step_time() or self.kernels.get("host_operator") or any(lateness):
            status = "host only"
        else:
            status = "memory only" if any(each.memory for each in self.ranks) else "inconclusive"
        members = self._arrivals.members()
        return {
            "status": status,
            "bound_by": bound,
            "step": {"time_us": self.step_time(), **parts, "bubble_us": self._mean("bubble_us")},
            "slow_rank": None if slow is None else self._firsts[slow].rank,
            "slow_rank_excess_us": None if slow is None else self._excess(self._firsts[slow]),
            "slow_links": sorted(
                (link for link in links if link["lost_ms"]), key=lambda link: -link["lost_ms"]
            ),
            "ranks": msgspec.to_builtins(
                sorted(self.ranks, key=lambda each: (each.rank, each.device))
            ),
            "groups": {
                group: sorted(self._firsts[n].rank for n in own) for group, own in members.items()
            },
            "links": links,
            "kernels": {
                f"by_{key}": _listed(own, _LISTED if key in ("name", "scope") else len(own))
                for key, own in self.kernels.items()
            },
            "flops": self._flops(),
            "warnings": self.warnings,
        }

    def _excess(self, slow: RankProfile) -> dict[str, float]:
        """What it spends in a step beyond the median of the other ranks of its stage."""
        peers = [
            each.parts()
            for each in self._firsts
            if each is not slow
            and each.basis != "host"
            and each.pipeline_stage == slow.pipeline_stage
        ]
        return {
            name: time - statistics.median(parts[name] for parts in peers)
            for name, time in slow.parts().items()
            if peers and slow.basis != "host" and name != "exposed_communication_us"
        }

    def _flops(self) -> dict[str, float] | None:
        """Total work over the total time of all kernels, and over that of the computing ones."""
        total = Tally()
        for tally in self.kernels.get("name", {}).values():
            total.add(tally)
        if not (total.total_us and (total.cube_flop or total.vector_flop)):
            return None
        found = {}
        for unit, flop in ("cube", total.cube_flop), ("vector", total.vector_flop):
            found[f"{unit}_flop"] = flop
            found[f"{unit}_gflops"] = flop / self._kernel_us / 1000
            found[f"{unit}_gflops_while_computing"] = flop / total.total_us / 1000
        return found


def _listed(tallied: dict[str, Tally], count: int) -> list[dict[str, Any]]:
    largest = sorted(tallied.items(), key=lambda item: -item[1].total_us)[:count]
    return [{"name": name, **msgspec.structs.asdict(tally)} for name, tally in largest]
