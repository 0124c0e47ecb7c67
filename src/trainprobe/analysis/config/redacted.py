"""What a comparison makes of values that were not kept.

A credential is passed over. Release 0.1 also wrote `<redacted>` under names such as `monitor_key`,
which need not be credentials: such a value is lost, and rules out a pass.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainprobe.analysis.config.samples import listed
from trainprobe.schema.config import CREDENTIAL, REDACTED, Settings
from trainprobe.schema.setting_names import words_of
from trainprobe.store.redaction.credentials import is_credential, redacted_names

# Release 0.1.0 replaced the quotes around some values too.
_QUOTED_DIGEST = re.compile(r"""(["'])(<hidden:\w*>)\1""")


class Kept(NamedTuple):
    """A value as one side stored it."""

    place: str  # for the message
    name: str  # empty for a line of a script
    value: str
    other: str | None  # what the other side stored there


def is_not_kept(name: str, value: str) -> bool:
    return value in (REDACTED, CREDENTIAL) or _is_lost(name, value)


def lost_values(values: Iterable[Kept]) -> Iterator[str]:
    """Yields a gap if any is lost, unless the other side shows that it was a credential."""
    lost = (x.place for x in values if _is_lost(x.name, x.value) and x.other != CREDENTIAL)
    if places := list(dict.fromkeys(lost)):
        yield f"an earlier release did not keep {listed(places, 'value')}"


def redacted_lines(lines: Iterable[tuple[str, str]], others: Iterable[str]) -> Iterator[Kept]:
    """`lines` are places and lines of one side's scripts, and `others` the other side's texts."""
    shown = [line.strip() for text in others for line in text.split("\n") if CREDENTIAL in line]
    for place, line in lines:
        start, is_redacted, _ = line.partition(REDACTED)
        if is_redacted:
            is_shown = any(other.startswith(start.strip()) for other in shown)
            yield Kept(place, "", line, CREDENTIAL if is_shown else None)


def credential_notes(sources: Iterable[Settings]) -> Iterator[str]:
    values = (item for settings in sources for item in settings.items())
    dropped = (k for k, v in values if v in (REDACTED, CREDENTIAL) and not _is_lost(k, v))
    if names := list(dict.fromkeys(dropped)):
        yield f"{listed(names, 'credential')} may differ: credentials are not kept"


def lines_agree(a: str, b: str) -> bool:
    """Whether two lines are equal but for what was taken out of one."""
    a, b = (_QUOTED_DIGEST.sub(r"\2", line) for line in (a, b))
    return a == b or _stands_for(a, b) or _stands_for(b, a)


def _stands_for(redacted: str, line: str) -> bool:
    first, *others = redacted.replace(CREDENTIAL, REDACTED).split(REDACTED)
    if not (others and line.startswith(first) and line.endswith(others[-1])):
        return False
    at = len(first)
    for part in others:
        if (at := line.find(part, at)) < 0:
            return False
        at += len(part)
    return True


def _is_lost(name: str, value: str) -> bool:
    if REDACTED not in value or is_credential(name):
        return False
    return value == REDACTED or any(
        words_of(inner).endswith(("key", "token")) and not is_credential(inner)
        for inner in redacted_names(value)
    )
