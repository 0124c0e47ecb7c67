"""msprobe's Python interface."""
