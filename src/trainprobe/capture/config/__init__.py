"""Takes the parts of a configuration that need no framework."""
