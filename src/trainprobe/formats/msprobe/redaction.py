"""Hides the text in the entries of a dump, and keeps their form."""

from typing import Any

from trainprobe.store.redaction.scalars import is_saved_in_full, redact_key, redact_scalar

_MAX_DEPTH = 64
_TEXT_TYPES = ("str", "str_", "bytes_")
# The paths that reading gives to positional values, since the path decides what is hidden.
_ROOTS = {"input_args": "args", "input": "args", "output": "out", "input_kwargs": ""}


def may_hold_text(encoded: str) -> bool:
    """A quick look at an entry in JSON."""
    return '"str' in encoded or '"bytes_"' in encoded


def redact_entry(label: str, entry: Any) -> Any:
    if label.endswith(".debug"):
        return _redacted(entry, label.rsplit(".", 2)[0], None, 0)
    if not isinstance(entry, dict):
        return entry
    return {
        section: _redacted(value, _ROOTS[section], label, 0) if section in _ROOTS else value
        for section, value in entry.items()
    }


def _redacted(value: Any, path: str, label: str | None, depth: int) -> Any:
    """Without `label`, the value was saved on purpose."""
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, list):
        return [_redacted(x, f"{path}[{n}]", label, depth + 1) for n, x in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if not isinstance(value.get("type") or value.get("class_type"), str):
        return {
            redact_key(key) if path else key: _redacted(
                inner, f"{path}.{key}" if path else key, label, depth + 1
            )
            for key, inner in value.items()
        }
    text = value.get("value")
    if value.get("type") not in _TEXT_TYPES or (label is None and is_saved_in_full(path, text)):
        return value
    return value | {"value": redact_scalar(path, text, label or "")}
