"""Which of a device's switches lets an operator compute fp32 with fewer bits."""

from collections.abc import Collection

from trainprobe.operators.entry import Role
from trainprobe.operators.table import lookup


def is_reduced(name: str, device: str, switches: Collection[str]) -> bool:
    """`switches` are those that are on, as "cuda.conv"; `device` is a type."""
    roles = lookup(name.removesuffix("_backward")).roles
    if Role.CONVOLUTION in roles:
        return f"{device}.conv" in switches
    is_recurrent = "rnn" in name
    if is_recurrent and f"{device}.rnn" in switches:
        return True
    is_product = bool(roles & (Role.MATRIX_PRODUCT | Role.ATTENTION)) or is_recurrent
    return is_product and f"{device}.matmul" in switches
