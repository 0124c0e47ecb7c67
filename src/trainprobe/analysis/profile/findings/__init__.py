"""What to change in a step, and what it would gain."""
