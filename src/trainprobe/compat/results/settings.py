"""Reads the small JSON and YAML files that msprobe's commands take, as people save them."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trainprobe.compat.config_section import FLAGS
from trainprobe.formats.documents import read_document
from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path

_MAX_BYTES = 4_000_000


class Settings:
    """Keys in any letter case. `origin` names the file in messages, and `form` is the remedy."""

    def __init__(self, given: Any, known: Collection[str], origin: str, form: str) -> None:
        self.origin, self._form = origin, form
        if not isinstance(given, Mapping):
            raise TrainprobeError(f"{origin} holds no keys and values. {form}")
        self._values: dict[str, Any] = {}
        for key, value in given.items():
            name = re.sub(r"[\s-]+", "_", str(key).strip().lower())
            if name not in known and known:
                nearest = difflib.get_close_matches(name, known, 1)
                hint = f" Did you mean {nearest[0]}?" if nearest else ""
                warn(f"{origin}: the key {key!r} is not known, and has no effect.{hint}")
            if str(self._values.setdefault(name, value)) != str(value):
                raise TrainprobeError(f"{origin}: {name} is given twice. Keep one.")

    def get(self, key: str) -> Any:
        """None if the key is absent, null or empty."""
        value = self._values.get(key)
        is_empty = isinstance(value, str) and value.strip().lower() in ("", "null", "none", "~")
        return None if is_empty or value in ([], {}) else value

    def refuse(self, key: str, expected: str) -> TrainprobeError:
        value = self.get(key)
        found = "is missing" if value is None else f"is {value!r}, not {expected}"
        return TrainprobeError(f"{self.origin}: {key} {found}. {self._form}")

    def text(self, key: str, default: str | None = None) -> str:
        value = default if self.get(key) is None else self.get(key)
        if not isinstance(value, str | Path):
            raise self.refuse(key, "text")
        return str(value).strip()

    def path(self, key: str) -> Path:
        text = self.text(key)
        if not text.isprintable():
            raise self.refuse(key, "a path: write / or \\\\ between its parts")
        return user_path(text)

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """The first is the default."""
        if (value := self.text(key, choices[0]).lower()) not in choices:
            raise self.refuse(key, " or ".join(choices))
        return value

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if (truth := FLAGS.get(str(value or False).strip().lower())) is None:
            raise self.refuse(key, "true or false")
        return truth

    def count(self, key: str, default: int, least: int, most: int) -> int:
        value = self.get(key)
        match = re.fullmatch(
            r"\+?(\d{1,20})(\.0*)?", str(default if value is None else value).strip()
        )
        if not match or not least <= int(match[1]) <= most:
            raise self.refuse(key, f"a whole number from {least:,} to {most:,}")
        return int(match[1])

    def texts(self, key: str) -> list[str]:
        value = self.get(key)
        values = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(each, str | int) for each in values):
            raise self.refuse(key, "a list of names")
        return [part.strip() for each in values for part in str(each).split(",") if part.strip()]


def read_settings(path: Path, known: Collection[str], form: str) -> Settings:
    """With no `known` keys, all are taken."""
    text = read_text(path, _MAX_BYTES)
    try:
        # Strict JSON first: the lenient reader would change full-width letters in a path.
        given = json.loads(text)
    except (ValueError, RecursionError):
        given = read_document(path, _MAX_BYTES, form)
    return Settings(given, known, str(path), form)
