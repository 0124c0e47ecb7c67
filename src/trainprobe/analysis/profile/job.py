"""Gathers the summaries of a job's captures."""

import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from trainprobe.analysis.profile.account import mean_account
from trainprobe.analysis.profile.across_ranks import of_job, of_links
from trainprobe.analysis.profile.arrivals import Arrivals, late_together, slowest
from trainprobe.analysis.profile.finding import Finding, ranked
from trainprobe.analysis.profile.kernels import Tally
from trainprobe.analysis.profile.links import Links
from trainprobe.analysis.profile.peaks import Peak
from trainprobe.analysis.profile.ranks import BOUNDS, Process, RankProfile, number_ranks
from trainprobe.analysis.profile.summary import Summary
from trainprobe.analysis.profile.totals import Totals
from trainprobe.schema.profile import UNKNOWN, Table

_LISTED = 50  # of names, which may be as many as kernels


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
    slow: list[RankProfile] = field(default_factory=list)
    _details: dict[str, Totals] = field(default_factory=dict)  # by basis
    _missing: dict[str, str] = field(default_factory=dict)
    _kernel_us: float = 0.0
    _host_span_us: float = 0.0
    _processes: list[Process] = field(default_factory=list)
    _by_name: dict[object, list[Process]] = field(default_factory=lambda: defaultdict(list))
    _arrivals: Arrivals = field(default_factory=Arrivals)
    _links: Links = field(default_factory=Links)

    def add(self, summary: Summary, worker: str, device: int | None) -> Process:
        """`worker` and `device` tell captures apart that name no rank."""
        for own, detail in zip(summary.devices, summary.details, strict=True):
            self.tallied_steps[own.basis] += len(own.counted())
            for key, named in detail.tallies.items():
                for name, tally in named.items():
                    self.kernels[key][name].add(tally)
            self._details.setdefault(own.basis, Totals()).add(detail, len(own.counted()))
        self._missing |= summary.missing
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
        lateness = self._arrivals.lateness(len(self._firsts))
        for first, late in zip(self._firsts, lateness, strict=True):
            first.across_ranks = late._asdict() if late else None
            if late:
                first.charge_waiting(late.waiting_us)
        steps = max((len(each.counted()) for each in self.ranks), default=0)
        span = (self.step_time() * steps or self._host_span_us) if steps else 0.0
        slow = slowest(lateness, span)
        positions = late_together(lateness, span) if slow is None else [slow]
        self.slow = [self._firsts[position] for position in positions]

    @property
    def totals(self) -> Totals:
        """Of the ranks that have kernels, if any has."""
        return self._details.get("events") or self._details.get("host") or Totals()

    def _timed(self) -> list[RankProfile]:
        """The ranks of a mean step."""
        return [each for each in self.ranks if each.basis != "host"] or self.ranks

    def account(self) -> dict[str, float]:
        return mean_account((each.account, 1) for each in self._timed())

    def findings(self) -> list[Finding]:
        steps = max(len(each.counted()) for each in self.ranks)
        found = of_job(self._timed(), self.slow) + of_links(
            self._listed_links(), steps, self.account()
        )
        return ranked(found, self.plain_step_time() or self.step_time())

    def plain_step_time(self) -> float | None:
        times = [each.plain_step_us for each in self.ranks if each.plain_step_us]
        return statistics.mean(times) if times else None

    def _listed_links(self) -> list[dict[str, Any]]:
        return self._links.listed([each.rank for each in self._firsts])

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
        return sum(self.parts().values()) or statistics.fmean(r.step_time() for r in self.ranks)

    def time_after_kernels(self) -> float | None:
        """The part of a mean step after the last kernel. None where no capture shows the host."""
        is_shown = any(rank.shows_host_time for rank in self.ranks)
        return self._mean("idle_after_us") if is_shown else None

    def _mean(self, name: str) -> float:
        return statistics.fmean(each.mean(name) for each in self._timed())

    def to_dict(self, peak: Peak) -> dict[str, Any]:
        """`peak` is as far as the user gives it."""
        firsts, parts, links = self._firsts, self.parts(), self._listed_links()
        slow = self.slow[0] if len(self.slow) == 1 else None
        is_compared = any(each.across_ranks for each in firsts)
        bound = BOUNDS[max(parts, key=parts.__getitem__)] if any(parts.values()) else None
        if bound:
            status = f"{bound}-bound"
        elif self.step_time() or self.kernels.get("host_operator") or is_compared:
            status = "host only"
        else:
            status = "memory only" if any(each.memory for each in self.ranks) else "inconclusive"
        members = self._arrivals.members()
        return {
            "status": status,
            "bound_by": bound,
            "step": {"time_us": self.step_time(), **parts, "bubble_us": self._mean("bubble_us")},
            "plain_step_us": self.plain_step_time(),
            "account": [{"kind": kind, "time_us": time} for kind, time in self.account().items()],
            "findings": msgspec.to_builtins(self.findings()),
            **self.totals.to_dict(self.plain_step_time() or self.step_time(), peak),
            "missing": self._missing,
            "idle_after_us": self.time_after_kernels(),
            "slow_rank": None if slow is None else slow.rank,
            "slow_ranks": sorted(each.rank for each in self.slow),
            "slow_rank_excess_us": None if slow is None else self._excess(slow),
            "slow_links": sorted(
                (link for link in links if link["lost_ms"]), key=lambda link: -link["lost_ms"]
            ),
            "ranks": [_rank_data(each) for each in self.ranks],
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


def _rank_data(rank: RankProfile) -> dict[str, Any]:
    mean = {"time_us": rank.step_time(), **rank.parts()}
    mean["communication_us"] = rank.mean("communication_us")
    return {**msgspec.to_builtins(rank), "mean_step": mean}


def _listed(tallied: dict[str, Tally], count: int) -> list[dict[str, Any]]:
    largest = sorted(tallied.items(), key=lambda item: -item[1].total_us)[:count]
    return [{"name": name, **msgspec.structs.asdict(tally)} for name, tally in largest]
