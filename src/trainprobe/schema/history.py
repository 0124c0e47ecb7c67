"""What a monitor keeps: one row of statistics for each series and step."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

# In the order in which a step computes them.
ACTIVATION, VALUE, ACTIVATION_GRADIENT = "activation", "value", "activation_gradient"
MICRO_GRADIENT, LOCAL_GRADIENT = "micro_gradient", "local_gradient"
COLLECTIVE, GRADIENT, WEIGHT = "collective", "gradient", "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
WEIGHT_BEFORE = "weight_before"
BUFFER = "buffer"  # or a parameter that never required a gradient
OPTIMIZER_STATE = "optimizer_state"  # named as `fc.weight:exp_avg`
SETTING = "setting"  # named after a group's first parameter, as `fc.weight:group`; metric `SGD.lr`
KINDS = (
    *(ACTIVATION, BUFFER, VALUE, ACTIVATION_GRADIENT, MICRO_GRADIENT, LOCAL_GRADIENT, COLLECTIVE),
    *(GRADIENT, WEIGHT_BEFORE, SETTING, *MOMENTS, OPTIMIZER_STATE, WEIGHT),
)
PERSISTENT = (WEIGHT, BUFFER, OPTIMIZER_STATE)  # they outlive a step
UPDATE, SIGNS, ROUNDOFF = "update", "signs", "roundoff"  # metrics that analyses use
# Marks of a step: its model is wrapped for replicas; the training threw away a NaN or Inf gradient.
REPLICATED, DISCARDED = "replicated", "discarded"
DATA_GROUP = "data_group"  # the lowest rank that does the same work on other data, says a trainer
FLAT = "optimizer."  # begins the names of what an optimizer holds outside the models
NOT_REQUIRED = "not_required"  # a series without rows: the optimizer holds a frozen parameter

# A `count` of 0 means that the series was not measured. A metric's value is its `mean`.
ROW = np.dtype(
    [
        *(("count", "<f4"), ("nonfinite", "<f4"), ("zeros", "<f4")),
        *((name, "<f8") for name in ("norm", "min", "max", "mean")),
        ("hash", "<u8"),
    ]
)
STATISTICS = ("norm", "min", "max", "mean", "nonfinite", "zeros")
# A gradient's sketch over its norm, as 64 float16; or the signs of 1,024 elements; or the sketch
# of a persistent tensor, folded into 32 float32, since an update is a small difference of two.
VECTOR = np.dtype("V128")
FOLDED = VECTOR.itemsize // 4


class Key(NamedTuple):
    kind: str
    name: str
    micro: int = 0
    metric: str = ""  # none for the tensor's own statistics

    @property
    def is_loss(self) -> bool:
        return self.kind == VALUE and "loss" in self.name

    @property
    def is_number(self) -> bool:
        """A metric or a logged value. It is its row's `mean`, since a norm has no sign."""
        return bool(self.metric) or self.kind == VALUE

    @property
    def owner(self) -> str:
        """The name of the tensor, or of the parameter that a state or a setting belongs to."""
        return (
            self.name.rpartition(":")[0] if self.kind in (OPTIMIZER_STATE, SETTING) else self.name
        )


class Series(Struct, frozen=True, array_like=True):
    key: Key
    shape: tuple[int, ...] = ()  # when it was first measured
    dtype: str = ""
    is_shard: bool = False
    first_replica: int = -1  # of a weight: the lowest rank that has it too, if a trainer says so


@dataclass
class Block:
    """Consecutive measured steps of one rank. Tables are indexed by step and series."""

    steps: NDArray[np.int64]
    rows: NDArray[np.void]
    skipped: NDArray[np.bool_]  # by a gradient scaler
    vectors: NDArray[np.void] | None = None

    def at(self, steps: NDArray[np.int64]) -> "Block":
        if np.array_equal(self.steps, steps):
            return self
        chosen = np.searchsorted(self.steps, steps)
        vectors = None if self.vectors is None else self.vectors[chosen]
        return Block(steps, self.rows[chosen], self.skipped[chosen], vectors)


@dataclass
class Closing:
    """Every persistent tensor when the monitor closed. The block's step is the last that ended."""

    series: list[Series]
    block: Block

    @property
    def step(self) -> int:
        return int(self.block.steps[0])


class RankHistory(Protocol):
    series: list[Series]
    steps: NDArray[np.int64]  # rising
    problems: list[str]  # each rules out a pass
    closing: Closing | None

    def block(self, first: int, last: int, with_vectors: bool = False) -> Block: ...


@dataclass
class History:
    path: Path
    ranks: dict[int, RankHistory]
    world_size: int = 1
    is_exact: bool = True  # whether hashes are those of the elements
    problems: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)  # the patterns that narrowed its steps
    unmatched: list[str] = field(default_factory=list)  # those that matched on no rank
    missing_ranks: list[int] = field(default_factory=list)  # were selected, and have no file


def sign_places(count: int) -> NDArray[np.int64]:
    """The elements whose signs are kept. The stride is a prime, so no column is favoured."""
    places = np.arange(min(count, 8 * VECTOR.itemsize), dtype=np.int64)
    return places * 2_147_483_659 % max(count, 1)
