"""The members of `Phase`, for code that runs for every call: an enum is slow to look up."""

from trainprobe.schema.records import Phase

INPUT = Phase.INPUT
PARAMETER = Phase.PARAMETER
FORWARD = Phase.FORWARD
BACKWARD = Phase.BACKWARD
OPTIMIZER = Phase.OPTIMIZER
