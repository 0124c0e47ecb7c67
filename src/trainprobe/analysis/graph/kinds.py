"""The members of `Kind`, for code that runs for every call: an enum is slow to look up."""

from trainprobe.schema.records import Kind

OPERATOR = Kind.OPERATOR
ENTER = Kind.ENTER
EXIT = Kind.EXIT
PARAMETER = Kind.PARAMETER
BUFFER = Kind.BUFFER
GRADIENT = Kind.GRADIENT
BOUNDARY_GRADIENT = Kind.BOUNDARY_GRADIENT
SAVED = Kind.SAVED
SAVED_GRADIENT = Kind.SAVED_GRADIENT
OPTIMIZER = Kind.OPTIMIZER
STATE = Kind.STATE
# Calls that list one tensor by its name.
LISTINGS = (PARAMETER, BUFFER, GRADIENT, STATE)
