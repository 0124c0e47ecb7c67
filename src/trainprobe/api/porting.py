"""Gives a model the weights of another, whichever frameworks the two are written in."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from trainprobe.analysis.weights.for_copying import Described, must_transpose, pair_for_copying
from trainprobe.capture import frameworks
from trainprobe.capture.backend import Weight
from trainprobe.formats.mapping import given_mapping
from trainprobe.schema.errors import TrainprobeError


def copy_weights(
    source: Any,
    target: Any,
    mapping: str | os.PathLike[str] | Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Overwrite the weights and running statistics of `target` with those of `source`.

    Unless every weight of both finds its counterpart, nothing is copied. Returns the target's
    names, each with the source's.

    Args:
        source: A torch.nn.Module or a mindspore.nn.Cell.
        target: One of either framework, which is changed in place.
        mapping: The target's modules or weights to the source's, as a dictionary or a file.
            Needed only where names, order and shapes do not show it.
    """
    given = given_mapping(mapping)
    theirs, ours = dict(_weights(source, "source")), dict(_weights(target, "target"))
    left, right = _described(theirs), _described(ours)
    pairs = pair_for_copying(left, right, given)
    turns = {name: must_transpose(left[other], right[name], name) for name, other in pairs.items()}
    for name, other in pairs.items():
        values = theirs[other].read()
        ours[name].write((values.T if turns[name] else values).reshape(right[name].shape).copy())
    return pairs


def _weights(model: Any, role: str) -> Iterator[tuple[str, Weight]]:
    for framework in frameworks.owners_of(model):
        if (weights := framework.backend().weights(model)) is not None:
            return weights
    classes = " or a ".join(each.model_class for each in frameworks.FRAMEWORKS.values())
    raise TrainprobeError(f"the {role} must be a {classes}, not {type(model).__name__}.")


def _described(weights: Mapping[str, Weight]) -> dict[str, Described]:
    return {name: Described(w.shape, w.is_needed, w.is_transposed) for name, w in weights.items()}
