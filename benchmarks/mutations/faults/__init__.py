"""Each fault changes a job from its first step on, and says which verdicts on it are fair."""

from mutations.faults import collectives, data, model, operators, state, updates  # noqa: F401
from mutations.faults.planting import FAULTS, Blame, Fault

__all__ = ["FAULTS", "Blame", "Fault"]
