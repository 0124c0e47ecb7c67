"""Exact metrics, where both runs have saved a tensor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe.analysis.graph.completeness import counted
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.elements import ElementMetrics, as_real, compare_elements, locate_errors
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.numerals import cosine, percent


class SavedTensors:
    def __init__(self, graphs: tuple[Graph, Graph]) -> None:
        self._graphs = graphs
        self.exist = all(graph.step.tensors for graph in graphs)
        self.problems: list[str] = []
        for graph in graphs:
            # One tensor of each file shows whether the file is there.
            by_size = sorted(graph.step.tensors, key=lambda value: -graph.elements[value].size)
            for value in {graph.step.tensors[value].file: value for value in by_size}.values():
                self._load(graph, value)

    def has(self, a: int, b: int) -> bool:
        reference, suspect = self._graphs
        return bool(self.exist and reference.step.saved(a) and suspect.step.saved(b))

    def metrics(self, a: int, b: int) -> ElementMetrics | None:
        arrays = self._both(a, b)
        return compare_elements(*arrays) if arrays else None

    def describe(self, a: int, b: int) -> list[str]:
        arrays = self._both(a, b)
        if arrays is None:
            return []
        found = compare_elements(*arrays)
        figures = (
            f"cosine {cosine(found.cosine)}, distance {found.distance:.3g}, largest error "
            f"{found.max_abs_error:.3g} (relative {found.max_rel_error:.3g}, "
            f"{found.max_ulp:.3g} ULP)"
        )
        if count := found.nonfinite_mismatches:
            figures = f"NaN or Inf on one side only, in {counted(count, 'element')}"
        return [
            figures,
            f"{percent(found.within_0_1_percent, 1)} within 0.1%, "
            f"{percent(found.within_0_5_percent, 1)} within 0.5%; {locate_errors(*arrays, found)}",
        ]

    def _both(self, a: int, b: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
        if not self.has(a, b):
            return None
        left, right = self._load(self._graphs[0], a), self._load(self._graphs[1], b)
        return None if left is None or right is None or left.size != right.size else (left, right)

    def _load(self, graph: Graph, value: int) -> NDArray[Any] | None:
        try:
            array = graph.step.tensor(value)
        except TrainprobeError as error:
            self.problems = self.problems or [str(error).rstrip(".")]
            return None
        return None if array is None else as_real(np.asarray(array))
