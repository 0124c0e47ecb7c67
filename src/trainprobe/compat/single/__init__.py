"""msprobe's SingleSave and SingleComparator."""
