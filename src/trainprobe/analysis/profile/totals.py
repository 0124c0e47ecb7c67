"""The costs of a job's devices, added up."""

from collections import defaultdict
from typing import Any

from msgspec import structs

from trainprobe.analysis.profile.costs import Cost, Costs, Forms
from trainprobe.analysis.profile.finding import stack_of
from trainprobe.analysis.profile.peaks import Peak
from trainprobe.analysis.profile.roofline import roofline
from trainprobe.analysis.profile.summary import Detail

_LISTED = 2000


class Totals:
    def __init__(self) -> None:
        self._costs: Costs = defaultdict(lambda: defaultdict(Cost))
        self._forms: Forms = {}
        self._peaks: dict[str, Peak] = {}  # by the devices' names
        self._steps = 0

    def add(self, detail: Detail, steps: int) -> None:
        self._steps += steps
        self._peaks[detail.name] = max(detail.peak, self._peaks.get(detail.name, Peak()))
        for key, named in detail.costs.items():
            for name, cost in named.items():
                self._costs[key][name].add(cost)
                if key == "modules":
                    self._costs["layers"][stack_of(name)].add(cost)
        for form, (count, time) in detail.forms.items():
            before = self._forms.get(form, (0, 0.0))
            self._forms[form] = before[0] + count, before[1] + time

    def listed(self, key: str) -> list[dict[str, Any]]:
        """For a mean step, the costliest first. A module's cost leaves out its children's."""
        rows: list[dict[str, Any]] = [
            {"name": name, "time_us": (cost.forward_us + cost.backward_us) / self._steps}
            | {field: value / self._steps for field, value in structs.asdict(cost).items()}
            for name, cost in self._costs[key].items()
        ]
        return sorted(rows, key=lambda row: -row["time_us"] - row["idle_us"])

    def to_dict(self, step_us: float, given: Peak) -> dict[str, Any]:
        known = next(iter(self._peaks.values())) if len(set(self._peaks.values())) == 1 else Peak()
        peak = Peak(*(own or other for own, other in zip(given, known, strict=True)))
        keys = "operators", "modules", "layers", "sources"
        return {key: self.listed(key)[:_LISTED] for key in keys} | {
            "devices": sorted(filter(None, self._peaks)),
            "roofline": roofline(self._forms, self._steps, step_us, peak),
        }
