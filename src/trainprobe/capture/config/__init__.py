"""Takes the parts of a set-up that need no framework."""
