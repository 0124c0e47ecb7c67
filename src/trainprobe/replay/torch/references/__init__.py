"""References for fused operators that have no CPU float64 form.

A reference takes every argument of the operator's schema by keyword, under the schema's names. It
returns a tensor, or a tuple in the schema's order that may stop early and that holds None for a
result it does not predict. It writes in place what the operator writes in place, computes in the
dtype that it is handed, and uses neither autograd nor random numbers.

A backward that is handed a rounded forward result uses it as given, so that the forward's rounding
is not charged to the backward kernel.
"""

from collections.abc import Callable
from typing import Any

from trainprobe.replay.torch.references import accelerator, ascend, ascend_attention, recurrent
from trainprobe.replay.torch.references.limits import Unsupported

__all__ = ["SHIPPED", "Unsupported"]

# Keyed by operator name without overload.
SHIPPED: dict[str, Callable[..., Any]] = {
    **accelerator.REFERENCES,
    **ascend.REFERENCES,
    **ascend_attention.REFERENCES,
    **recurrent.REFERENCES,
}
