"""One rank of a kernel dump, as analyses read it. An iteration is a step."""

import os
import re
from collections import Counter
from pathlib import Path

from trainprobe.formats.mindspore.base_process import STATISTICS, BaseKernelProcess
from trainprobe.formats.mindspore.dataflow import Dataflow
from trainprobe.formats.mindspore.dumped import PARAMETER, Kernel, executions, gather, kernel_counts
from trainprobe.formats.mindspore.folders import (
    KernelDump,
    earlier_ir_files,
    ir_file,
    is_selective,
    read_iteration,
)
from trainprobe.formats.mindspore.ir import Ir, Node, read_ir
from trainprobe.formats.mindspore.placing import Placed, place_nodes
from trainprobe.formats.mindspore.translation import Translation
from trainprobe.formats.mindspore.values import Values
from trainprobe.formats.tensor_files import read_tensor
from trainprobe.operators.mindspore import operator_of
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import COLLECTIVE, VIEW, Header, Note, Origin, StepEnd
from trainprobe.schema.run import Run, Step

_UNSEEN = "a kernel dump leaves out all that ran outside compiled graphs"
_NO_IR = "without the IR in graphs/, kernels have no source lines, and weights are not told apart"
_NO_TENSOR = re.compile("Shape|Tuple|List|Sequence|Scalar$|^Scalar|Print|Dump|Summary|^Stream")


class KernelProcess(BaseKernelProcess[Path]):
    def __init__(self, folders: dict[int, list[Path]], header: Header) -> None:
        super().__init__(folders, header, next(iter(folders.values()))[0])
        self._graphs: dict[Path | None, tuple[Ir, dict[Node, Placed], Counter[str]]] = {}
        self._counts: dict[Path, Counter[str]] = {}

    @property
    def size(self) -> int:
        first = sum(entry.stat().st_size for entry in os.scandir(self.path) if entry.is_file())
        return first * len(self._parts)

    def step(self, number: int) -> Step:
        step = Step(number, self.header.rank, self.tables, lambda s: read_tensor(Path(s.key)))
        step.is_dump, values, problems = True, Values(step, self._tables), list[str]()
        graphs: list[tuple[Path, list[Kernel]]] = []
        for folder in self._parts[number]:
            try:
                tensors, problem = read_iteration(folder)
            except OSError as error:
                raise TrainprobeError(
                    f"cannot read {folder}: {error.strerror}. Check its permissions."
                ) from None
            graphs += [(folder, kernels) for kernels in executions(gather(tensors))]
            problems.append(problem)
        for folder, kernels in sorted(graphs, key=lambda each: [k.time for k in each[1][:1]]):
            problems.append(self._add(step, values, folder, kernels))
        if values.counts.unreadable:
            counts = f"{values.counts.unreadable:,} of {values.counts.files:,}"
            problems.append(f"{counts} tensor files are unreadable")
        if problem := next(filter(None, problems), ""):
            self._problems[number] = f"in step {number}, {problem}"
        else:
            step.end = StepEnd()
        step.notes.append(Note("unseen", _UNSEEN))
        step.notes += [STATISTICS] * bool(values.counts.statistics)
        return step

    def _add(self, step: Step, values: Values, folder: Path, kernels: list[Kernel]) -> str:
        """Returns what the graph's dump lacks."""
        if all(kernel.operator == PARAMETER for kernel in kernels):
            return f"{folder} holds no kernel: none was selected, or none failed"
        ir, placed, taken = self._graph(folder)
        origin = Origin.CARRIED if step.number else Origin.EXTERNAL
        flow = Dataflow(values, ir, placed, origin)
        flow.add(kernels, taken)
        Translation(step, self._tables, flow).write()
        if not ir.nodes and Note("unseen", _NO_IR) not in step.notes:
            step.notes.append(Note("unseen", _NO_IR))
        if ir.subgraphs != 1 or not ir.is_whole or is_selective(folder):
            return ""
        seen = {each.node for each in kernels if each.outputs}
        missing = [node.name for node in placed if node not in seen and _is_dumped(node.operator)]
        return f"{folder} lacks the output of {missing[0]}: it was cut short" if missing else ""

    def _graph(self, folder: Path) -> tuple[Ir, dict[Node, Placed], Counter[str]]:
        path = ir_file(folder)
        if path not in self._graphs:
            ir = read_ir(path) if path else Ir()
            taken = Counter[str]()
            for earlier in earlier_ir_files(path) if path else ():
                if earlier not in self._counts:
                    self._counts[earlier] = kernel_counts([read_ir(earlier)])
                taken.update(self._counts[earlier])
            self._graphs[path] = ir, place_nodes(ir), taken
        return self._graphs[path]

    def unread(self) -> "KernelProcess":
        return KernelProcess(self._parts, self.header)


def _is_dumped(operator: str) -> bool:
    """Views may need no kernel, and the others make no tensor."""
    is_plain = not operator_of(operator).traits & (VIEW | COLLECTIVE)
    return is_plain and not _NO_TENSOR.search(operator)


def open_kernel_dump(path: Path, found: KernelDump) -> Run:
    ranks = found.ranks("kernels", "mindspore")
    processes = {own.rank: KernelProcess(folders, own) for folders, own in ranks}
    return Run(path, processes)
