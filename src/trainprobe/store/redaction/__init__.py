"""Keeps credentials and training text out of runs, configurations and dumps, which get shared.

Writers and readers call the same functions, and a second call changes nothing. So a file that holds
plain text shows no more than one that does not, and the two compare as equal.
"""

from trainprobe.store.redaction.config import redact_config
from trainprobe.store.redaction.credentials import redact_text
from trainprobe.store.redaction.records import (
    redact_end,
    redact_part,
    redact_signature,
    redact_tables,
)
from trainprobe.store.redaction.source import redact_frame, redact_line, redact_message

__all__ = [
    "redact_config",
    "redact_end",
    "redact_frame",
    "redact_line",
    "redact_message",
    "redact_part",
    "redact_signature",
    "redact_tables",
    "redact_text",
]
