"""Follows the calls of all Cells, for recorder, monitor and msprobe's interface alike."""

from mindspore import nn

from trainprobe.capture.patching import Around, Patch, wrap


def follow_cell_calls(around: Around) -> Patch:
    """The Cell is the first of the arguments that `around` is given.

    The method is wrapped on its class, since jit would compile a Cell's hooks into the graph.
    """
    return wrap(nn.Cell, "__call__", around)
