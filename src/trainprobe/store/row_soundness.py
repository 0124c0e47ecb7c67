"""What the records of `per_token` must satisfy before an analysis sees them."""

import numpy as np

from trainprobe.schema.records import (
    FITS,
    LOOSE,
    MARGINS,
    NONE,
    ROW_SKETCH,
    Rows,
    StepPart,
    Tokens,
)
from trainprobe.schema.run import Step
from trainprobe.store.frames import DamageError


def check_rows(part: StepPart, step: Step, calls: int) -> None:
    """`step` holds the parts before this one, and `calls` counts this one's too."""
    if not (part.tokens or part.rows):
        return
    modules, batches = len(step.tables.modules), step.tokens + part.tokens
    is_sound = all(
        NONE <= each.call < calls and 0 <= each.module < modules and _are_sound(each)
        for each in part.tokens
    )
    for index, each in enumerate(part.rows):
        # Rows that share a sketch are of one model call, and so of one part.
        same = each.same - len(step.rows)
        is_sound = is_sound and (each.same == NONE or 0 <= same < index)
        is_sound = is_sound and 0 <= each.call < calls and 0 <= each.tokens < len(batches)
        if is_sound and each.same != NONE:
            first = part.rows[same]
            is_sound = first.same == NONE and first.slot != MARGINS != each.slot
            is_sound = is_sound and first.tokens == each.tokens and first.count == each.count
        elif is_sound:
            is_sound = _fit(each, batches[each.tokens])
    if not is_sound:
        raise DamageError("the rows of its tokens do not fit them")


def _are_sound(tokens: Tokens) -> bool:
    count, size = tokens.rows * tokens.columns, 4 * (ROW_SKETCH if tokens.width else 1)
    if min(tokens.rows, tokens.columns) < 1 or len(tokens.kept or b"") % 4:
        return False
    kept = np.frombuffer(tokens.kept or b"", "<i4")
    return (
        len(tokens.contents) == count * size
        and len(tokens.positions) in (0, 4 * count)
        and len(tokens.padding) in (0, count)
        and bool(((kept >= 0) & (kept < count)).all() and (np.diff(kept) > 0).all())
    )


def _fit(rows: Rows, tokens: Tokens) -> bool:
    stored, rest = divmod(len(rows.sketch), 4 * (1 if rows.slot == MARGINS else ROW_SKETCH))
    if rest or not stored or not FITS <= rows.fit <= LOOSE:
        return False
    if rows.fit == LOOSE:
        return stored <= rows.count
    count = tokens.rows * tokens.columns
    return rows.count == count and stored in (count, len(tokens.kept or b"") // 4)
