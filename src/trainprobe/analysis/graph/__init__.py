"""A step as a dataflow graph, and what every analysis needs of it."""
