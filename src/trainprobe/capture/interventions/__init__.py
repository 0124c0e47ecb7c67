"""All that changes a training. Each is opt-in."""
