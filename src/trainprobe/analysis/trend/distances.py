"""Measures how far apart the results of two monitored runs are, step by step.

A distance is the norm of the difference over the smaller of the two norms. So a tensor that is
negated or tripled is 2 away, and an unrelated one 1.4.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainprobe.analysis.trend.levels import Flags, Floats, Numbers, UsualSize, median
from trainprobe.analysis.trend.pairing import Pairing, Table
from trainprobe.analysis.trend.survey import windows
from trainprobe.schema import history
from trainprobe.schema.dtypes import is_discrete, roundoff
from trainprobe.schema.history import BUFFER, GRADIENT, OPTIMIZER_STATE, WEIGHT, Block, Key

FARTHEST = 1000.0  # stands for a tensor that is zero in only one run
# As a share of the largest gradient, in full and in half precision. Below it a gradient may be
# what is left of a cancellation, such as that of a bias before a normalisation.
NEGLIGIBLE = 1e-4, 2e-2
_FEW_ELEMENTS = 8  # so few can all be near zero by chance
_SKETCH_ROUNDING = 2.0**-20  # twice the floor in docs/fingerprint.md
_CONSTANTS = 1e-4, 3e-2  # one may have been computed, in full or in half precision
_FILL = -1e4  # masks have the lowest number of their dtype, or this
_SETTING_TOLERANCE, _FLOAT32 = 1e-4, 2.0**-23  # one framework keeps a setting as float32

# What is measured of each step. All but SCALE and RATE are distances.
GRADIENTS, TYPICAL = "gradients", "typical"  # of the farthest gradient, and the median
STATISTICS = "statistics"  # the farthest by norm and extremes alone, which have more digits
SCALE, RATE = "scale", "rate"  # the median logarithm of the ratio of gradients, and of updates
UPDATES, TYPICAL_UPDATE = "updates", "typical_update"
BUFFERS, STATE = "buffers", "state"
SETTINGS, NONFINITE = "settings", "nonfinite"  # 1 where they differ
MEASURES = (GRADIENTS, TYPICAL, STATISTICS, SCALE, RATE, UPDATES, TYPICAL_UPDATE, BUFFERS, STATE)
_STEP = np.dtype(
    [
        ("step", "i8"),
        ("size", "f8"),  # the norm of the reference's largest gradient
        *((name, "f8") for name in (*MEASURES, SETTINGS, NONFINITE)),  # NaN where not measured
        *((f"{name}_at", "i4") for name in (*MEASURES, SETTINGS, NONFINITE)),  # in `keys`
        *((name, "?") for name in ("differs", "gradients_differ", "locals_agree", "is_broken")),
        ("has_bad_gradient", "?"),  # NaN or Inf, in either run
    ]
)


@dataclass
class Distances:
    """Of one rank."""

    steps: Any  # a row for each step that both runs took, and one for their close
    keys: dict[str, list[Key]]  # by measure
    has_close: bool
    is_exact: bool  # whether hashes are those of the elements
    is_single_process: bool
    is_half: bool  # one of the runs computes with 16 bits, or in TF32
    compared: set[str]  # kinds of series
    lone_skips: list[int]  # updates that a gradient scaler skipped in only one run
    unpaired: list[Key]  # results that only one run has
    differing_at_close: list[Key]
    other_constants: list[Key] = field(default_factory=list)  # buffers that never change


class Meter:
    def __init__(self, pairing: Pairing, is_exact: bool, is_single_process: bool = True) -> None:
        self._is_single_process = is_single_process
        self._pairing, self._is_exact = pairing, is_exact
        self.gradients, self._unpaired = pairing.shared(GRADIENT)
        self._weights = [key._replace(kind=WEIGHT) for key in self.gradients]
        self._buffers, self._lone_buffers = pairing.shared(BUFFER)
        self._state = pairing.shared(OPTIMIZER_STATE)[0] if pairing.have_like_optimizers() else []
        self._settings = pairing.settings()  # those that the steps have come first
        theirs, ours = pairing.columns
        self._group_settings = [key for key in self._settings if key in theirs and key in ours]
        self._results = [*self._buffers, *self.gradients, *self._state, *self._weights]
        self._roundoffs = np.array([self._roundoff(key) for key in self._weights])
        sizes = [np.prod(pairing.series_of(1, key).shape) for key in self.gradients]
        self._is_tiny = np.array(sizes) < _FEW_ELEMENTS
        self._usual_gradient, self._usual_update = UsualSize(), UsualSize()
        self._halves: list[bool] = []
        self._compared: set[str] = set()
        self._lone_hashes: dict[Key, set[int]] = defaultdict(set)
        self._first_hashes = np.zeros((2, len(self._buffers)), np.uint64)
        self._has_first = np.zeros(len(self._buffers), bool)
        self._is_constant = np.ones(len(self._buffers), bool)
        self._buffers_apart = np.zeros(len(self._buffers))
        # Of the last step that was measured:
        self._sketches: Any = np.zeros((2, len(self._weights), history.FOLDED))
        self._matters: Any = np.ones(len(self._weights), bool)
        self._last_step, self._has_agreed = -1, False

    def measure(self, steps: Numbers) -> Distances:
        pairing, parts, lone_skips = self._pairing, [np.zeros(0, _STEP)], []
        steps = steps if self.gradients else steps[:0]
        for window in windows(steps, 4 * sum(len(side.series) for side in pairing.sides)):
            blocks = pairing.blocks(window)
            lone_skips += window[blocks[0].skipped != blocks[1].skipped].tolist()
            if not self._halves:
                self._halves = [pairing.is_half_precision(*each) for each in enumerate(blocks)]
            if len(taken := window[~(blocks[0].skipped | blocks[1].skipped)]):
                parts.append(self._of_steps([block.at(taken) for block in blocks]))
        rows = np.concatenate(parts)
        rows = rows[~np.isnan(rows[GRADIENTS])]
        closing, differing = self._at_close() if len(rows) else (rows[:0], [])
        keys = dict.fromkeys((GRADIENTS, TYPICAL, STATISTICS, SCALE), self.gradients)
        keys |= dict.fromkeys((RATE, UPDATES, TYPICAL_UPDATE), self._weights)
        keys |= {BUFFERS: self._buffers, STATE: self._state}
        keys |= {SETTINGS: self._settings, NONFINITE: self._results}
        # A constant, such as a table of positions, is no result of a step.
        changing = [key for key, hashes in self._lone_hashes.items() if len(hashes) > 1]
        return Distances(
            steps=np.append(rows, closing),
            keys=keys,
            has_close=bool(len(closing)),
            is_exact=self._is_exact,
            is_single_process=self._is_single_process,
            is_half=any(self._halves),
            compared=self._compared,
            lone_skips=lone_skips,
            unpaired=[*self._unpaired, *changing],
            differing_at_close=differing,
            other_constants=self._other_constants(rows),
        )

    def of_gradients(
        self, blocks: Sequence[Block], usual_size: UsualSize | None = None
    ) -> tuple[Floats, Floats, Floats, Flags]:
        """By step and parameter: distances, those of the statistics, cosines, and which matter."""
        a, b = self._pairing.tables(blocks, self.gradients)
        norms = a.rows["norm"], b.rows["norm"]
        smaller, larger = np.fmin(*norms), np.fmax(*norms)
        usual = (usual_size or UsualSize())(smaller)
        largest = np.fmax.reduce(usual, axis=1, keepdims=True)
        # The more precise run tells which gradients are only rounding.
        is_negligible = usual < NEGLIGIBLE[all(self._halves)] * largest
        least = NEGLIGIBLE[any(self._halves)] * largest * (is_negligible | self._is_tiny)
        cosines = _cosines(a, b)
        signs = np.cos(np.pi * (1 - self.sign_agreement(blocks)))
        turned = np.nan_to_num(1 - np.where(np.isnan(cosines), signs, cosines))
        plain = _by_statistics(a.rows, b.rows)
        whole = np.sqrt((norms[0] - norms[1]) ** 2 + 2 * smaller * larger * turned)
        scale, is_known = np.fmax(usual, least), _are_finite(a.rows, b.rows)
        is_same = (a.rows["hash"] == b.rows["hash"]) & self._is_exact
        distances, statistics = (
            np.where(is_known, _over(np.where(is_same, 0, part), scale), np.nan)
            for part in (np.fmax(whole, plain), plain)
        )
        return distances, statistics, cosines, ~is_negligible & is_known

    def sign_agreement(self, blocks: Sequence[Block]) -> Floats:
        keys = [key._replace(metric=history.SIGNS) for key in self.gradients]
        if not all(any(key in own for key in keys) for own in self._pairing.columns):
            return np.full((len(blocks[0].steps), len(keys)), np.nan)
        a, b = self._pairing.tables(blocks, keys)
        x, y = (table.vectors[..., None].view(np.uint8) for table in (a, b))
        others, count = np.unpackbits(x ^ y, axis=-1).sum(axis=-1), a.rows["count"]
        return np.where(count == b.rows["count"], 1 - others / count, np.nan)

    def _of_steps(self, blocks: Sequence[Block]) -> Any:
        found, tables = blank_steps(blocks[0].steps), self._pairing.tables
        distances, statistics, _, matters = self.of_gradients(blocks, self._usual_gradient)
        a, b = (table.rows for table in tables(blocks, self.gradients))
        is_shared = _are_shared(a, b)
        found["has_bad_gradient"] = (is_shared & ~_are_finite(a, b)).any(axis=1)
        distances[is_shared & np.isnan(distances)] = 0  # NONFINITE or `is_broken` has those
        _put_largest(found, GRADIENTS, distances)
        _put_largest(found, STATISTICS, statistics)
        _put_median(found, TYPICAL, np.where(matters, distances, np.nan))
        _put_median(found, SCALE, np.where(matters, np.log(b["norm"] / a["norm"]), np.nan))
        # Gradients that have all but vanished differ by large factors, and by little.
        found[SCALE] = found[SCALE].clip(-found[TYPICAL], found[TYPICAL])
        found["size"] = np.fmax.reduce(a["norm"], axis=1)
        found["gradients_differ"] = self._differ(a, b).any(axis=1)
        keys = [key._replace(kind=history.LOCAL_GRADIENT) for key in self.gradients]
        a, b = (table.rows for table in tables(blocks, keys))
        found["locals_agree"] = _are_shared(a, b).any(axis=1) & ~self._differ(a, b).any(axis=1)
        a, b = (table.rows for table in tables(blocks, self._group_settings))
        _put_largest(found, SETTINGS, _other_settings(self._group_settings, a, b))
        self._of_persistent(found, blocks, matters, None)
        self._note_lone_buffers(blocks)
        return found

    def _at_close(self) -> tuple[Any, list[Key]]:
        """Nothing unless both ended in good order after the same step."""
        pairing = self._pairing
        blocks, columns = pairing.closings()
        if len(blocks) < 2 or not blocks[0].steps[0] == blocks[1].steps[0] >= self._last_step:
            return np.zeros(0, _STEP), []
        found = blank_steps(blocks[0].steps)
        self._of_persistent(found, blocks, self._matters[None], columns)
        if self._group_settings:
            self._of_members(found, *pairing.tables(blocks, self._settings, columns))
        shared = [key for key in columns[1] if key in columns[0] and key.kind != history.SETTING]
        if not pairing.have_like_optimizers():
            shared = [key for key in shared if key.kind != OPTIMIZER_STATE]
        a, b = (table.rows for table in pairing.tables(blocks, shared, columns))
        return found, [shared[n] for n in np.flatnonzero(self._differ(a, b)[0])]

    def _of_members(self, found: Any, a: Table, b: Table) -> None:
        """Each parameter's settings. A scheduler may have set some for a step that never came."""
        differs = _other_settings(self._settings, a.rows, b.rows)
        groups = zip(self._group_settings, differs[0], strict=False)
        ahead = {key.metric for key, flag in groups if flag}
        _put_largest(found, SETTINGS, differs * [key.metric not in ahead for key in self._settings])

    def _of_persistent(self, found: Any, blocks: Sequence[Block], matters: Flags, at: Any) -> None:
        def tables(keys: Sequence[Key]) -> tuple[Table, Table]:
            return self._pairing.tables(blocks, keys, at)

        a, b = (table.rows for table in tables(self._results))
        is_shared = _are_shared(a, b)
        self._compared |= {self._results[n].kind for n in np.flatnonzero(is_shared.any(axis=0))}
        is_bad = a["nonfinite"] > 0, b["nonfinite"] > 0
        found["differs"] = self._differ(a, b).any(axis=1)
        found["is_broken"] = (is_bad[0] & is_bad[1]).any(axis=1)
        _put_largest(found, NONFINITE, (is_shared & (is_bad[0] != is_bad[1])).astype(float))
        # Where gradients agree bit for bit, so must the updates that are made of mere rounding.
        counts = matters & ~(self._is_tiny & (matters & ~self._is_tiny).any(axis=1, keepdims=True))
        is_unchanged = self._has_agreed and found["step"][0] == self._last_step
        counts |= ~found["gradients_differ"][:, None] & (at is None or is_unchanged)
        apart = self._of_weights(found, blocks, *tables(self._weights), counts, at is None)
        buffers = tables(self._buffers)
        distances = _of_buffers(self._buffers, *buffers, apart)
        have_changed = self._have_changed(*buffers)
        _put_largest(found, BUFFERS, np.where(have_changed, distances, np.nan))
        self._is_constant &= ~have_changed.any(axis=0)
        self._buffers_apart = np.fmax.reduce([self._buffers_apart, *_of_constants(*buffers)])
        _put_largest(found, STATE, self._of_state(*tables(self._state)))
        self._matters, self._last_step = matters[-1], int(found["step"][-1])
        self._has_agreed = not found["differs"][-1]

    def _other_constants(self, rows: Any) -> list[Key]:
        """Under 16 bits, another table of positions may move no gradient beyond rounding."""
        if len(rows) < 2 or not rows["gradients_differ"].any():
            return []
        least = _CONSTANTS[any(self._halves)]
        limits = [max(least, 4 * self._roundoff(key)) for key in self._buffers]
        is_other = self._is_constant & (self._buffers_apart > np.array(limits))
        return [self._buffers[n] for n in np.flatnonzero(is_other)]

    def _have_changed(self, a: Table, b: Table) -> Flags:
        """A constant buffer is no result, and has no part in the drift."""
        is_shared, hashes = _are_shared(a.rows, b.rows), np.array([a.rows["hash"], b.rows["hash"]])
        is_new = is_shared.any(axis=0) & ~self._has_first
        firsts = hashes[:, is_shared.argmax(axis=0), np.arange(len(self._buffers))]
        self._first_hashes[:, is_new] = firsts[:, is_new]
        self._has_first |= is_new
        return np.asarray(is_shared & (hashes != self._first_hashes[:, None]).any(axis=0))

    def _of_weights(
        self, found: Any, blocks: Sequence[Block], a: Table, b: Table, counts: Flags, is_step: bool
    ) -> Floats:
        """By what has changed since the last step that both measured.

        Returns each step's largest difference of weights, as a root mean square.
        """
        steps, is_known = found["step"], _are_finite(a.rows, b.rows)
        sketches = np.array([_sketches(a), _sketches(b)])
        is_zero = np.array([a.rows["norm"], b.rows["norm"]]) == 0
        has_sketch = np.all(sketches.any(axis=-1) | is_zero, axis=0)
        sketches[:, ~(is_known & has_sketch)] = np.nan
        moves = np.diff(sketches, axis=1, prepend=self._sketches[:, None])
        self._sketches, gaps = sketches[:, -1], np.diff(steps, prepend=self._last_step)
        sizes, norms = np.linalg.norm(moves, axis=-1), np.fmax(a.rows["norm"], b.rows["norm"])
        # Each update is rounded into the weight, and can be lost there.
        turns = np.maximum(gaps, 1)[:, None]
        slack = (_SKETCH_ROUNDING + 2 * self._roundoffs * turns) * norms
        apart = np.linalg.norm(moves[0] - moves[1], axis=-1)
        smaller = sizes.min(axis=0)
        # The first is the weight itself, and the close comes after another number of steps.
        is_update = is_step & (np.append(self._last_step, steps[:-1]) >= 0)[:, None]
        usual = self._usual_update(np.where(is_update, smaller, np.nan))
        scale = np.fmax(np.where(is_update, usual, smaller), slack)
        distances = _over(np.maximum(apart - slack, 0), scale)
        plain = _over(np.maximum(_by_statistics(a.rows, b.rows) - slack, 0), norms)
        distances = np.where(np.isnan(apart), plain, distances)
        distances = np.where(is_known & counts, distances, np.nan)
        _put_largest(found, UPDATES, distances)
        _put_median(found, TYPICAL_UPDATE, distances)
        ratios = np.where(sizes.max(axis=0) > 10 * slack, np.log(sizes[1] / sizes[0]), np.nan)
        if is_step and np.isnan(apart).any():
            ratios = np.where(np.isnan(apart), self._stored_ratios(blocks), ratios)
        _put_median(found, RATE, np.where(counts, ratios, np.nan))
        differences = np.linalg.norm(sketches[0] - sketches[1], axis=-1) / np.sqrt(b.rows["count"])
        return np.fmax.reduce(differences, axis=1, keepdims=True, initial=0)

    def _stored_ratios(self, blocks: Sequence[Block]) -> Floats:
        """Without sketches of weights: where both runs took their updates over the same steps."""
        keys = [key._replace(metric=history.UPDATE) for key in self._weights]
        a, b = (table.rows["mean"] for table in self._pairing.tables(blocks, keys))
        theirs, ours = (
            side.steps[np.searchsorted(side.steps, blocks[0].steps) - 1]
            for side in self._pairing.sides
        )
        is_clear = np.fmin(a, b) > 10 * (_SKETCH_ROUNDING + 2 * self._roundoffs)
        return np.where((theirs == ours)[:, None] & is_clear, np.log(b / a), np.nan)

    def _of_state(self, a: Table, b: Table) -> Floats:
        """Against the largest of its kind at least, as the gradients that it is made of."""
        parts = [key.name.rpartition(":")[2] for key in self._state]
        smaller = np.fmin(a.rows["norm"], b.rows["norm"])
        shares = np.where(b.rows["count"] < _FEW_ELEMENTS, 1, NEGLIGIBLE[True])
        least = shares * _largest_of_each(parts, smaller)
        return _over(_between(a, b), np.fmax(smaller, least))

    def _differ(self, a: Any, b: Any) -> Flags:
        differs = a["hash"] != b["hash"]
        if not self._is_exact:
            differs |= _by_statistics(a, b) > 0
        return np.asarray(differs & _are_shared(a, b))

    def _roundoff(self, key: Key) -> float:
        pairing = self._pairing
        sides = [n for n, own in enumerate(pairing.columns) if key in own]
        return max(
            (roundoff(pairing.series_of(n, key).dtype or "float32") for n in sides), default=0
        )

    def _note_lone_buffers(self, blocks: Sequence[Block]) -> None:
        pairing = self._pairing
        closed = all(side.closing for side in pairing.sides)
        for side, block in enumerate(blocks if closed else ()):
            other = pairing.sides[1 - side].closing
            known = pairing.numbered(1 - side, other.series if other else ())
            for key in self._lone_buffers:
                if key in pairing.columns[side] and key not in known:
                    if not is_discrete(pairing.series_of(side, key).dtype):
                        rows = block.rows[:, pairing.columns[side][key]]
                        self._lone_hashes[key].update(
                            np.unique(rows["hash"][rows["count"] > 0])[:2]
                        )


def blank_steps(steps: Numbers) -> Any:
    found = np.zeros(len(steps), _STEP)
    found["step"] = steps
    for name in (*MEASURES, SETTINGS, NONFINITE):
        found[name] = np.nan
    return found


def _put_largest(found: Any, name: str, values: Floats) -> None:
    if values.shape[1]:
        found[name] = np.fmax.reduce(values, axis=1)
        found[f"{name}_at"] = np.nan_to_num(values, nan=-1).argmax(axis=1)


def _put_median(found: Any, name: str, values: Floats) -> None:
    if values.shape[1]:
        values = values.clip(-FARTHEST, FARTHEST)
        found[name] = median(values.T)
        found[f"{name}_at"] = (values == found[name][:, None]).argmax(axis=1)


def _are_shared(a: Any, b: Any) -> Flags:
    return np.asarray((a["count"] > 0) & (b["count"] > 0))


def _are_finite(a: Any, b: Any) -> Flags:
    return np.asarray(_are_shared(a, b) & (a["nonfinite"] == 0) & (b["nonfinite"] == 0))


def _over(difference: Floats, scale: Floats) -> Floats:
    return np.where(difference == 0, 0.0, np.minimum(difference / scale, FARTHEST))


def _by_statistics(a: Any, b: Any) -> Floats:
    """A lower bound on the norm of the difference."""
    differences = [np.abs(a[name] - b[name]) for name in ("norm", "min", "max")]
    return np.asarray(np.nan_to_num(np.fmax.reduce(differences)))


def _cosines(a: Table, b: Table) -> Floats:
    x, y = (table.vectors[..., None].view("<f2").astype(np.float32) for table in (a, b))
    x, y = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (x, y))
    return np.asarray(1 - np.square(x - y).sum(axis=-1).astype(np.float64) / 2)


def _sketches(table: Table) -> Floats:
    return np.asarray(table.vectors[..., None].view("<f4").astype(np.float64))


def _between(a: Table, b: Table) -> Floats:
    """The norm of the difference of persistent tensors, beyond the sketches' own rounding."""
    apart = np.linalg.norm(_sketches(a) - _sketches(b), axis=-1)
    apart = np.fmax(apart, np.abs(a.rows["norm"] - b.rows["norm"]))
    apart = np.maximum(apart - _SKETCH_ROUNDING * np.fmax(a.rows["norm"], b.rows["norm"]), 0)
    return np.where(_are_finite(a.rows, b.rows), apart, np.nan)


def _largest_of_each(groups: Sequence[str], values: Floats) -> Floats:
    """For each column, the largest value of the step among the columns of its group."""
    names, inverse = np.unique(np.array(groups, str), return_inverse=True)
    largest = np.zeros((len(names), len(values)))
    np.fmax.at(largest, inverse, values.T)
    return largest[inverse].T


def _of_buffers(keys: Sequence[Key], a: Table, b: Table, weights_apart: Floats) -> Floats:
    """A running mean follows the biases before it, and may be near zero beside its variance."""
    root = np.sqrt(b.rows["count"])
    smaller = np.fmin(a.rows["norm"], b.rows["norm"]) / root
    modules = [key.name.rpartition(".")[0] + "#" * key.name.endswith("_tracked") for key in keys]
    least = 0.1 * _largest_of_each(modules, np.sqrt(smaller).clip(max=smaller * 1e3))
    return _over(np.maximum(_between(a, b) / root - 2 * weights_apart, 0), np.fmax(smaller, least))


def _of_constants(a: Table, b: Table) -> Floats:
    """Masks are alike if they leave as many elements open."""
    is_mask = (a.rows["min"] <= _FILL) & (b.rows["min"] <= _FILL)
    apart = _over(_between(a, b), np.fmin(a.rows["norm"], b.rows["norm"]))
    return np.where(is_mask, np.abs(a.rows["zeros"] - b.rows["zeros"]), apart)


def _other_settings(keys: Sequence[Key], a: Any, b: Any) -> Floats:
    """A decay rate such as 0.999 acts through its distance from 1."""
    is_rate = np.array([key.metric.endswith(("beta1", "beta2", "alpha")) for key in keys], bool)
    x, y = a["mean"], b["mean"]
    size = np.where(is_rate, 1 - np.fmin(x, y), np.fmax(np.abs(x), np.abs(y)))
    differs = np.abs(x - y) > _SETTING_TOLERANCE * size + _FLOAT32 * np.abs(x)
    return np.asarray((differs & _are_shared(a, b)).astype(float))
