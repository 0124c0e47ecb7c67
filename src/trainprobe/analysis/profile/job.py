"""Sums each capture up, and gathers the summaries of a job."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from trainprobe.analysis.profile.arrivals import Arrivals, Key, collectives_of, slowest
from trainprobe.analysis.profile.breakdown import breakdowns, busy
from trainprobe.analysis.profile.communication import link_matrix, totals
from trainprobe.analysis.profile.kernels import (
    Tally,
    host_tallies,
    idle_gaps,
    launchers,
    tallies,
)
from trainprobe.analysis.profile.links import Links
from trainprobe.analysis.profile.memory import memory_of, timelines
from trainprobe.analysis.profile.ranks import BOUNDS, Process, RankProfile, number_ranks
from trainprobe.schema.profile import UNKNOWN, Capture, MatrixRow, Table

_LISTED = 50  # of names, which may be as many as kernels


@dataclass
class Summary:
    rank: int | None
    devices: list[RankProfile]
    tallies: list[dict[str, dict[str, Tally]]]
    collectives: list[tuple[Key, int]]
    collective_groups: set[str]
    links: list[MatrixRow]
    groups: dict[str, tuple[int, ...]]
    is_ascend: bool
    is_partial: bool
    warnings: list[str]
    kernel_us: float  # of all kernels, added up
    host_span_us: float
    timelines: dict[str, Table]


def summarise(capture: Capture, with_timelines: bool) -> Summary:
    devices, tallied = [], []
    numbers = {*np.unique(capture.kernels["device"]).tolist(), *capture.given_steps} - {UNKNOWN}
    for device in sorted(numbers) or [0]:
        kernels = capture.kernels[capture.kernels["device"] == device]
        launched_by = launchers(capture, kernels)
        total, steps = breakdowns(capture, kernels, device)
        idle, gaps = idle_gaps(capture, kernels, launched_by)
        has_host = any(step.host_us for step in steps) if steps else bool(len(capture.host))
        is_given = device in capture.given_steps
        basis = "events" if len(kernels) else "vendor's summary" if is_given else "host"
        devices.append(
            RankProfile(
                device=device,
                path=str(capture.path),
                basis=basis,
                shows_host_time=basis == "events" and has_host,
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
    return Summary(
        rank=capture.rank,
        devices=devices,
        tallies=tallied,
        collectives=collectives_of(capture),
        collective_groups={each.group for each in capture.collectives},
        links=[row for row in link_matrix(capture) if row.pick == "total"],
        groups=capture.groups,
        is_ascend=capture.is_ascend,
        is_partial=capture.is_partial,
        warnings=capture.warnings,
        kernel_us=int((capture.kernels["end"] - capture.kernels["start"]).sum()) / 1000,
        host_span_us=busy(capture.host).span / 1000,
        timelines=timelines(capture) if with_timelines else {},
    )


@dataclass
class Job:
    """`add` each capture, then `finish`."""

    ranks: list[RankProfile] = field(default_factory=list)
    kernels: dict[str, dict[str, Tally]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(Tally))
    )
    tallied_steps: Counter[str] = field(default_factory=Counter)  # over the ranks, by basis
    vendors: set[bool] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    is_partial: bool = False  # some of its time could not be read
    _kernel_us: float = 0.0
    _host_span_us: float = 0.0
    _processes: list[Process] = field(default_factory=list)
    _by_name: dict[object, list[Process]] = field(default_factory=lambda: defaultdict(list))
    _arrivals: Arrivals = field(default_factory=Arrivals)
    _links: Links = field(default_factory=Links)

    def add(self, summary: Summary, worker: str, device: int | None) -> Process:
        """`worker` and `device` tell captures apart that name no rank."""
        for own, tallied in zip(summary.devices, summary.tallies, strict=True):
            self.tallied_steps[own.basis] += len(own.counted())
            for key, named in tallied.items():
                for name, tally in named.items():
                    self.kernels[key][name].add(tally)
        self._host_span_us = max(self._host_span_us, summary.host_span_us)
        self._kernel_us += summary.kernel_us
        self.vendors.add(summary.is_ascend)
        self.is_partial |= summary.is_partial

        namesakes = self._by_name[(worker, device) if summary.rank is None else summary.rank]
        process = next((each for each in namesakes if each.goes_on_in(summary.devices)), None)
        collectives = summary.collectives
        if process is None:
            is_repeated = bool(namesakes) and summary.rank is not None
            position = len(self._processes)
            process = Process(position, summary.rank, device, summary.devices, is_repeated)
            namesakes.append(process)
            self._processes.append(process)
        else:
            process.extend(summary.devices)
            # Outside the steps, nothing says to which cycle a collective belongs.
            collectives = [(key, length) for key, length in collectives if key[1] != UNKNOWN]
        process.warnings += summary.warnings
        process.timelines += summary.timelines.items()
        if not process.is_repeated:
            self._arrivals.add(process.position, collectives, summary.collective_groups)
        self._links.add(process.position, summary.links, summary.groups)
        return process

    def finish(self) -> None:
        number_ranks(self._processes)
        for process in sorted(self._processes, key=lambda each: each.rank):
            self.ranks += sorted(process.devices, key=lambda each: each.device)
            self.warnings += [f"rank {process.rank}: {text}" for text in process.warnings]
            if process.is_repeated:
                self.warnings.append(
                    f"{process.devices[0].path} is another run of rank {process.rank}, "
                    "and is not compared with the others"
                )

    def memory_timelines(self) -> dict[int, list[tuple[str, Table]]]:
        return {each.rank: each.timelines for each in self._processes if not each.is_repeated}

    @property
    def _firsts(self) -> list[RankProfile]:
        return [each.devices[0] for each in self._processes]

    def parts(self) -> dict[str, float]:
        """Of a step, over the ranks that show their device's time."""
        own = [each.parts() for each in self.ranks if each.basis != "host"]
        return {name: sum(parts[name] for parts in own) / max(len(own), 1) for name in BOUNDS}

    def step_time(self) -> float:
        return sum(self.parts().values()) or self._mean("host_us")

    def time_after_kernels(self) -> float | None:
        """The part of a mean step after the last kernel. None where no capture shows the host."""
        is_shown = any(rank.shows_host_time for rank in self.ranks)
        return self._mean("idle_after_us") if is_shown else None

    def _mean(self, name: str) -> float:
        ranks = [each for each in self.ranks if each.basis != "host"] or self.ranks
        return sum(each.mean(name) for each in ranks) / len(ranks)

    def to_dict(self) -> dict[str, Any]:
        firsts, parts = self._firsts, self.parts()
        lateness = self._arrivals.lateness(len(firsts))
        links = self._links.listed([each.rank for each in firsts])
        for first, late in zip(firsts, lateness, strict=True):
            first.across_ranks = late._asdict() if late else None
        steps = max(len(each.counted()) for each in self.ranks)
        slow = slowest(lateness, self.step_time() * steps or self._host_span_us)
        bound = BOUNDS[max(parts, key=parts.__getitem__)] if any(parts.values()) else None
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
            "idle_after_us": self.time_after_kernels(),
            "slow_rank": None if slow is None else firsts[slow].rank,
            "slow_rank_excess_us": None if slow is None else self._excess(firsts[slow]),
            "slow_links": sorted(
                (link for link in links if link["lost_ms"]), key=lambda link: -link["lost_ms"]
            ),
            "ranks": msgspec.to_builtins(self.ranks),
            "groups": {
                group: sorted(firsts[n].rank for n in own) for group, own in members.items()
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
