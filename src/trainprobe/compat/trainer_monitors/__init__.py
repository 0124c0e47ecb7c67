"""msprobe's two monitor classes, each of which takes a model of either framework."""
