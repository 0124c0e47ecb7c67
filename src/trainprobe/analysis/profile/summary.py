"""Sums one capture up, so that a job of many need not hold their events."""

from dataclasses import dataclass

import numpy as np

from trainprobe.analysis.profile.account import account, idle_times
from trainprobe.analysis.profile.activities import Activity
from trainprobe.analysis.profile.arrivals import Key, collectives_of
from trainprobe.analysis.profile.breakdown import breakdowns, busy
from trainprobe.analysis.profile.calls import Calls
from trainprobe.analysis.profile.communication import link_matrix, totals
from trainprobe.analysis.profile.costs import Computing, Costs, Forms
from trainprobe.analysis.profile.finding import ranked
from trainprobe.analysis.profile.findings.device import DeviceFindings
from trainprobe.analysis.profile.findings.dispatch import dispatching
from trainprobe.analysis.profile.findings.host_time import HostTime
from trainprobe.analysis.profile.findings.pauses import pauses
from trainprobe.analysis.profile.kernels import Tally, host_tallies, idle_gaps, launchers, tallies
from trainprobe.analysis.profile.memory import memory_of, timelines
from trainprobe.analysis.profile.peaks import Peak, peak_of
from trainprobe.analysis.profile.ranks import RankProfile
from trainprobe.analysis.profile.steps import Steps
from trainprobe.schema.profile import OPERATOR, UNKNOWN, Capture, MatrixRow, Table


@dataclass
class Detail:
    """Of one device. A job adds these up, and keeps none."""

    tallies: dict[str, dict[str, Tally]]
    costs: Costs
    forms: Forms
    peak: Peak
    name: str


@dataclass
class Summary:
    rank: int | None
    devices: list[RankProfile]
    details: list[Detail]
    missing: dict[str, str]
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
    devices, details, calls, unplaced = list[RankProfile](), [], Calls(capture), 0
    numbers = {*np.unique(capture.kernels["device"]).tolist(), *capture.given_steps} - {UNKNOWN}
    for device in sorted(numbers) or [0]:
        kernels = capture.kernels
        kernels = kernels[kernels["device"] == device] if len(numbers) > 1 else kernels
        launched_by = launchers(calls, kernels)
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
        tallied = (
            host_tallies(capture) if basis == "host" else tallies(capture, kernels, launched_by)
        )
        counted = Steps(calls, kernels, devices[-1].counted(), device)
        unplaced += counted.unplaced
        # ROCm's events number their devices otherwise than its list of them.
        name = capture.device_names.get(device) or min(capture.device_names.values(), default="")
        peak = peak_of(name := name * (basis == "events"), capture.cube_flops)
        details.append(Detail(tallied, *_explain(counted, devices[-1], peak), peak, name))
        if len(devices) == 1:
            devices[0].memory = memory_of(capture, counted.host)
    devices[0].communication = totals(capture)
    if capture.rank in (pipeline := capture.groups.get("pp", ())) and len(pipeline) > 1:
        devices[0].pipeline_stage = pipeline.index(capture.rank)
    return Summary(
        rank=capture.rank,
        devices=devices,
        details=details,
        missing=_missing(capture, calls, unplaced),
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


def _explain(steps: Steps, profile: RankProfile, peak: Peak) -> tuple[Costs, Forms]:
    """Gives the profile its account and its findings."""
    idle, computing = idle_times(steps), Computing(steps)
    time = profile.step_time() or steps.windows.length / 1000
    profile.account = account(steps, idle, profile.parts(), time)
    if steps.timed_us:
        profile.plain_step_us, profile.timed_step_us = time - steps.profiler_us, steps.timed_us
    on_device = DeviceFindings(steps, computing, peak, idle[1][Activity.COMPILATION.label])
    host = HostTime(steps, computing, idle[0], on_device.pageable)
    if profile.basis != "vendor's summary":
        # Half the bar, since the job's own is for the mean over its ranks.
        found = [*on_device, *pauses(host), *dispatching(host)]
        profile.findings = ranked(found, steps.whole / 2000 / steps.count)
    return computing.costs(idle[0]), computing.forms()


def _missing(capture: Capture, calls: Calls, unplaced: int) -> dict[str, str]:
    """What the capture lacks, and the setting that would add it."""
    if not (len(capture.kernels) or len(capture.host)):
        return {}
    has_operators = (capture.host["kind"] == OPERATOR).any()
    has_units = not (capture.is_ascend and len(capture.kernels)) or capture.kernels["inputs"].any()
    lacks = {
        "operators": ("ProfilerActivity.CPU", has_operators or unplaced),
        "stacks": ("with_stack=True", calls.sources.any() or calls.modules.any()),
        "shapes": (
            "record_shapes=True",
            len(capture.inputs) > 1 or (unplaced and not has_operators),
        ),
        "memory": ("profile_memory=True", capture.usage or len(capture.blocks)),
        "kernel details": ("profiler_level=ProfilerLevel.Level1", has_units),
        "the operators of its CUDA graphs": (
            "one eager step, or the graph's capture",
            not unplaced,
        ),
    }
    return {name: setting for name, (setting, is_there) in lacks.items() if not is_there}
