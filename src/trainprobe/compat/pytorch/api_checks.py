"""The tasks acc_check, run_ut and free_benchmark: operator checks, reported by API."""

import bisect
import csv
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace

from trainprobe.capture.journal import Journal
from trainprobe.capture.torch.context import Conclude
from trainprobe.capture.torch.operator_traits import OperatorTraits, take_apart
from trainprobe.capture.torch_base import private
from trainprobe.capture.torch_base.unwrapping import copy_to_host, from_host
from trainprobe.compat.config import PERTURBATIONS
from trainprobe.compat.dump_writer import tensor_file_name
from trainprobe.compat.pt_files import save_tensor
from trainprobe.compat.pytorch.dumper import Dumper
from trainprobe.compat.selection import Call
from trainprobe.replay import standards
from trainprobe.replay.examination import KEPT_FAILURES, verdict
from trainprobe.replay.invocation import Invocation
from trainprobe.replay.perturbation import perturbed
from trainprobe.replay.torch import online
from trainprobe.replay.torch.kernel import TorchKernel, is_replayable
from trainprobe.schema.errors import warn
from trainprobe.schema.records import Check, Signature
from trainprobe.store.atomic import atomic_output
from trainprobe.store.files import make_folder

_BENCHMARK_COLUMNS = "rank pert_mode stage step api_name max_rel dtype shape output_index".split()
_CHECK_COLUMNS = ["API name", "Forward Test Success", "Backward Test Success", "Message"]


@dataclass
class _Finding:
    stage: str
    operator: str
    check: Check
    results: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)  # dtypes and shapes


class ApiChecks:
    def __init__(self, dumper: Dumper) -> None:
        self._dumper, self._config = dumper, dumper.config
        self._perturbs = self._config.task == "free_benchmark"
        self._kernels: dict[OperatorTraits, TorchKernel] = {}
        self._failures: dict[str, int] = {}
        self._started = time.strftime("%Y%m%d%H%M%S")
        self.next_step()

    def next_step(self) -> None:
        self._findings: dict[str, list[_Finding]] = {}  # by API, for the chosen ones
        # Which API made the autograd nodes from each number on.
        self._first_nodes: list[int] = []
        self._makers: list[str | None] = []

    def enter_api(self, call: Call) -> None:
        config, bare = self._config, call.stem.partition(".")[2]
        allowed = bare not in config.black_list and bare in (config.white_list or [bare])
        if allowed and self._dumper.selection.selects(call):
            self._findings[_name(call)] = []
            self._mark(_name(call))

    def leave_api(self, call: Call) -> None:
        self._mark(None)

    def __call__(
        self, traits: OperatorTraits, signature: Signature, args: Any, kwargs: dict[str, Any]
    ) -> Conclude | None:
        api, stage = self._present_api()
        if api not in self._findings or not standards.computes(signature):
            return None
        if self._perturbs and stage == "backward" and self._config.fuzz_stage == "forward":
            return None
        tensors: list[torch.Tensor] = []
        take_apart((*args, *kwargs.values()), tensors, [])
        finding = _Finding(stage, signature.name, verdict("unchecked", "").check)
        self._findings[api].append(finding)
        dumper, exemption = self._dumper, standards.exemption(signature)
        call, effects = None, None
        if reason := exemption or dumper.guarded(online.obstacle, traits, tensors):
            finding.check = verdict("exempt" if exemption else "unchecked", reason).check
        elif call := dumper.guarded(online.snapshot, signature, tensors, kwargs.get("device")):
            effects = dumper.guarded(online.side_effects, call)

        def conclude(result: Any, index: int, values: tuple[int, ...], journal: Journal) -> None:
            if call is not None:
                dumper.guarded(self._judge, finding, traits, call, result, tensors, effects)
                if finding.check.result == "failed":
                    dumper.guarded(self._keep_inputs, api, finding, call, values, journal)
            journal.add_check(replace(finding.check, call=index))

        return conclude

    def write(self) -> None:
        if self._dumper.folder is None:
            return
        folder = self._dumper.make_step_folder(self._config.dump_path)
        name = "free_benchmark" if self._perturbs else f"accuracy_checking_result_{self._started}"
        rows = self._benchmark_rows() if self._perturbs else self._check_rows()
        with (
            atomic_output(folder / f"{name}.csv") as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            csv.writer(file).writerows(rows)

    def _mark(self, api: str | None) -> None:
        number = private.next_sequence_number()
        if not self._first_nodes or number >= self._first_nodes[-1]:  # other threads count apart
            self._first_nodes.append(number)
            self._makers.append(api)

    def _present_api(self) -> tuple[str, str]:
        if not self._dumper.is_watching():
            return "", ""
        if call := self._dumper.thread.api:
            return _name(call), "forward"
        node = None if private.graph_task() == -1 else private.current_node()
        at = node and bisect.bisect_right(self._first_nodes, private.sequence_number(node))
        return (self._makers[at - 1] if at else None) or "", "backward"

    def _judge(
        self,
        finding: _Finding,
        traits: OperatorTraits,
        call: Invocation,
        result: Any,
        tensors: list[torch.Tensor],
        effects: Any,
    ) -> None:
        kernel = self._kernels.get(traits) or self._kernels.setdefault(traits, TorchKernel(traits))
        try:
            results = kernel.results(result, call.signature, dict(enumerate(tensors)))
            finding.results = [(str(x.dtype), tuple(x.shape)) for x in results.values()]
            # Repeating an operator that draws or communicates would change the training.
            is_pure = effects == online.side_effects(call)
            if self._perturbs and is_pure and all(map(is_replayable, results.values())):
                actual = {name: copy_to_host(tensor) for name, tensor in results.items()}
                found = perturbed(kernel, call, actual, PERTURBATIONS[self._config.pert_mode])
                finding.check = (found or verdict("exempt", "the perturbation shows nothing")).check
            else:
                finding.check = online.examined(kernel, call, result, tensors, effects)
        except Exception as error:  # one odd call is no reason to stop
            finding.check = verdict("unchecked", f"checking it raised {type(error).__name__}").check

    def _keep_inputs(
        self,
        api: str,
        finding: _Finding,
        call: Invocation,
        values: tuple[int, ...],
        journal: Journal,
    ) -> None:
        dumper, operator = self._dumper, finding.operator
        count = self._failures[operator] = self._failures.get(operator, 0) + 1
        if count == 1:
            warn(
                f"{api}.{finding.stage} fails in step {dumper.step}: {operator}: "
                f"{finding.check.reason}. See `trainprobe check {self._config.dump_path}`."
            )
        for slot, each in call.inputs.items() if count <= KEPT_FAILURES else ():
            if slot not in call.signature.unread and journal.has_room(each.array.nbytes):
                journal.add_tensor(values[slot], each.array)
                if not self._perturbs:
                    own = "error_data", f"step{dumper.step}", f"rank{dumper.rank}"
                    folder = make_folder(self._config.error_data_path, *own)
                    name = tensor_file_name(f"{api}.{finding.stage}.{operator}.input.{slot}")
                    save_tensor(from_host(each.array), folder / name)

    def _benchmark_rows(self) -> list[list[Any]]:
        rows: list[list[Any]] = [list(_BENCHMARK_COLUMNS)]
        rank, mode, step = self._dumper.rank, self._config.pert_mode, self._dumper.step
        for api, findings in self._findings.items():
            for found in findings:
                if found.check.result == "failed":
                    dtype, shape = found.results[0] if found.results else ("", ())
                    name, error, size = f"{api}.{found.stage}", found.check.error, torch.Size(shape)
                    rows.append([rank, mode, found.stage, step, name, error, dtype, size, ""])
        return rows

    def _check_rows(self) -> list[list[Any]]:
        rows: list[list[Any]] = [list(_CHECK_COLUMNS)]
        for api, findings in self._findings.items():
            stages = [
                [f for f in findings if f.stage == stage] for stage in ("forward", "backward")
            ]
            reasons = [
                f"{found.operator}: {found.check.reason}"
                for found in findings
                if found.check.result != "passed"
            ]
            if not findings:
                reasons.append("it computes nothing")
            rows.append([api, *map(_status, stages), "; ".join(dict.fromkeys(reasons))])
        return rows


def _name(call: Call) -> str:
    return f"{call.stem}.{call.number}"


def _status(findings: list[_Finding]) -> str:
    results = {found.check.result for found in findings}
    if "failed" in results:
        return "error"
    return "pass" if "passed" in results and "unchecked" not in results else "SKIP"
