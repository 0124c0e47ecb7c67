"""What saved tensors add to a comparison: exact metrics, and a test for single elements."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainprobe import operators
from trainprobe.analysis.graph.dataflow import Graph
from trainprobe.numerics.elements import ElementMetrics, as_real, compare_elements, locate_errors
from trainprobe.schema.errors import TrainprobeError

CONVOLUTIONS = operators.names_with(operators.Role.CONVOLUTION)
MATRIX_PRODUCTS = operators.names_with(operators.Role.MATRIX_PRODUCT)

# A Gaussian's largest of a billion errors is 1.2 times the 17th largest. Real activations have
# heavier tails, so an element must also be wrong by far more than its own size explains.
_STANDS_OUT = 8.0
_BEYOND_ITS_SIZE = 16.0
_ENOUGH_ELEMENTS = 256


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
        return [
            f"cosine {found.cosine:.6f}, distance {found.distance:.3g}, largest error "
            f"{found.max_abs_error:.3g} (relative {found.max_rel_error:.3g}, "
            f"{found.max_ulp:.3g} ULP)",
            f"{found.within_0_1_percent:.1%} within 0.1%, {found.within_0_5_percent:.1%} within "
            f"0.5%; {locate_errors(*arrays, found)}",
        ]

    def has_stray_element(
        self, call: int, values: tuple[int, int], inputs: list[tuple[int, int]], error: float
    ) -> bool:
        """Whether a few elements are wrong in a result whose L2 error looks like rounding.

        A matrix product spreads an odd input over a row, so it cannot inherit such elements.
        A custom operator can, so its inputs must be free of them.
        """
        role = self._graphs[1].roles[call]
        mixes = role.standard and role.name in MATRIX_PRODUCTS | CONVOLUTIONS
        if (
            not (mixes or not role.standard)
            or self._graphs[1].elements[values[1]].size < _ENOUGH_ELEMENTS
        ):
            return False
        found = self.metrics(*values)
        if found is None or not _stands_out(found, _STANDS_OUT):
            return False
        if found.max_abs_error <= _BEYOND_ITS_SIZE * error * abs(found.worst_reference):
            return False
        for a, b in inputs:
            if self._graphs[0].hashes[a] != self._graphs[1].hashes[b]:
                inherited = self.metrics(a, b)
                if inherited is None or _stands_out(inherited, _STANDS_OUT / 2):
                    return False
        return True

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


def _stands_out(found: ElementMetrics, factor: float) -> bool:
    return found.max_abs_error > factor * found.runner_up > 0
