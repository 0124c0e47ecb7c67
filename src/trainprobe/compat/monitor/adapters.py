"""What a session needs of the framework that it watches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from trainprobe.capture.monitor.watch import Owner
from trainprobe.compat.monitor.requests import Names, Request
from trainprobe.schema.history import Key

PlaceRows = Callable[[list[Key]], None]  # puts rows next in the step's order


class Chosen(NamedTuple):
    forward: Names
    backward: Names
    linear: Names
    attention: Names


class Pipeline(NamedTuple):
    stage: int
    mates: list[int]


class Sides(Protocol):
    """Measures what modules take and give."""

    stacks: dict[str, str]

    def look(self, models: Sequence[Any], chosen: Chosen, request: Request) -> None: ...

    def remove(self) -> None: ...


class Adapter(Protocol):
    models: list[Any]
    watch: Any

    @property
    def sides(self) -> Sides: ...

    def rank(self) -> int: ...

    def pipeline(self, group: Any) -> Pipeline: ...

    def names(self) -> list[str]:
        """Of the modules, and then of the parameters."""

    def states(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        """The name of each target, with its optimizer's state and group under PyTorch's names."""

    def floats(self, tensor: Any, dense: bool = False) -> Any:
        """A measured tensor in a dtype that has arithmetic, or None unless it is floating.

        With `dense` it is float32, and a sparse one is filled in.
        """

    def norm(self, values: Any) -> float: ...

    def on_host(self, values: Any) -> NDArray[Any]: ...

    def scalar(self, value: float) -> Any: ...

    def type_name(self, tensor: Any) -> str: ...

    def close(self) -> None: ...


NewAdapter = Callable[[Any, Any, Owner, PlaceRows], Adapter]  # from the model and the optimizer
