"""How a reference declines a call."""


class Unsupported(Exception):
    """A call that its reference cannot predict. The message says why."""
