"""Hides the text among the scalars of a call or a module, and in the keys that lead to them."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from trainprobe.schema.hidden import HIDDEN_START, is_hidden
from trainprobe.schema.optimizer_formulas import FORMULAS
from trainprobe.store.redaction.credentials import (
    SHAPES,
    is_credential,
    is_secret,
    paired_name,
    redact_text,
)
from trainprobe.store.redaction.digests import hide
from trainprobe.store.redaction.words import RANDOM_RUN, has_only_words, is_option, names_text

_INDICES = re.compile(r"(?:\[\d+\])+")
_POSITION = re.compile(r"^(?:args|out|param_groups)\[\d+\]")  # these lists hold no data
_ROOT = re.compile(r"[^\W\d]\w*(?:\[\d+\])*(?=\.|$)")
_LAST_INDICES = re.compile(r"(?:\[\d+\]){1,8}$")
_KEY = re.compile(r"[\w:+-]*(?:/[\w:+-]+)?(?:\[\d+\])*|[\d(), -]*(?:\[\d+\])*", re.ASCII)
_NUMERIC_PASSWORD = re.compile(r"(?i)(password|passwd|passcode|pwd)$")
_CODE = ("equation", "func_name")  # an operator's arguments that are part of the program


def redact_scalars(scalars: Mapping[str, Any], operator: str = "") -> dict[str, Any]:
    """By the same names. `operator` is the name of the one that takes them, if any."""
    return {
        name: redact_scalar(paired_name(name, scalars), value, operator)
        for name, value in scalars.items()
    }


def redact_scalar(path: str, value: Any, operator: str = "") -> Any:
    kind = type(value)
    if kind is str:
        return value if is_hidden(value) or _may_stay(path, value, operator) else _hide(path, value)
    if kind is list:
        return [redact_scalar(path, item, operator) for item in value]
    if kind is dict and len(value) == 1:
        ((key, content),) = value.items()
        if key == "bytes" and type(content) is str and not is_hidden(content):
            return {key: _hide(path, content)}
        if key == "cycle" and type(content) is str:
            return {key: redact_path(content)}
        return {key: redact_scalar(path, content)} if key == "slice" else value
    return _hide(path, str(value)) if kind is int and _is_password(path) else value


def is_saved_in_full(path: str, value: Any) -> bool:
    """Text that was saved on purpose is kept, unless it is a credential."""
    is_text = isinstance(value, str) or (isinstance(value, dict) and "bytes" in value)
    if not is_text or is_credential(_INDICES.sub("", path)):
        return False
    return not isinstance(value, str) or not (is_hidden(value) or SHAPES.search(value))


@lru_cache(8192)
def redact_path(path: str, root: str = "") -> str:
    """Keys may hold dots, so all are hidden if one is text: `batch.<hidden:...>[3]`.

    `root` is a start of the path that the user chose as a name.
    """
    if not (root and path.startswith(root)):
        root = match[0] if (match := _ROOT.match(path)) else ""
    keys = path[len(root) :]
    if HIDDEN_START in keys or all(map(_is_name, keys.split("."))):
        return path
    indices = match[0] if (match := _LAST_INDICES.search(keys)) else ""
    return f"{root}{'.' * bool(root)}{hide(keys.removeprefix('.').removesuffix(indices))}{indices}"


def redact_key(key: str) -> str:
    """One key of a dictionary."""
    return redact_path(f"key.{key}").removeprefix("key.")


def _is_name(key: str) -> bool:
    if not _KEY.fullmatch(key) or RANDOM_RUN.search(key):
        return False
    return has_only_words(re.sub(r"\d+", "0", key)) and redact_text(key) == key


def _may_stay(path: str, text: str, operator: str) -> bool:
    if operator and (path in _CODE or "einsum" in operator.lower()):
        return redact_text(text) == text
    if text in FORMULAS.values():
        return True
    return (not text or not _is_data(path)) and is_option(text)


@lru_cache(8192)
def _is_data(path: str) -> bool:
    """Whether even one word is hidden there. A list of words is a sentence or a batch of labels."""
    is_listed = _POSITION.sub("", path).endswith("]")
    is_under_text = HIDDEN_START in redact_path(path)
    return is_listed or is_under_text or is_secret(_INDICES.sub("", path)) or names_text(path)


@lru_cache(8192)
def _is_password(path: str) -> bool:
    return bool(_NUMERIC_PASSWORD.search(path))


def _hide(path: str, text: str) -> str:
    return hide(text, is_password=is_credential(_INDICES.sub("", path)))
