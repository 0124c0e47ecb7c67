"""The stand-in for text that can be compared but not read: `<hidden:DIGEST>`."""

import re

HIDDEN = "<hidden>"  # as it is shown
HIDDEN_START = "<hidden:"
# Also one that was cut short to fit a line.
_WITH_DIGEST = re.compile(r"<hidden:[0-9a-f]*>?")


def is_hidden(value: object) -> bool:
    return isinstance(value, str) and _WITH_DIGEST.fullmatch(value) is not None


def holds_hidden(value: object) -> bool:
    """Whether a stored scalar, or a list or mapping of them, has hidden text."""
    if isinstance(value, dict):
        return any(map(holds_hidden, value.values()))
    return any(map(holds_hidden, value)) if isinstance(value, list | tuple) else is_hidden(value)


def without_digests(text: str) -> str:
    """For all that is shown to people: a digest lets its reader test guesses of the text."""
    return _WITH_DIGEST.sub(HIDDEN, text) if HIDDEN_START in text else text
