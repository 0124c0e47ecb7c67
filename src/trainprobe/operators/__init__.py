"""All that is known of each operator, in one table. It imports no framework."""

from trainprobe.operators.entry import Op, Role
from trainprobe.operators.table import lookup, short_name

__all__ = ["Op", "Role", "lookup", "short_name"]
