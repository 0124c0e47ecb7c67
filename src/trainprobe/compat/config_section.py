"""The settings that msprobe's interface takes from files and keywords, as people type them."""

import difflib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from trainprobe.capture.options import Spans, parse_numbers
from trainprobe.formats.documents import read_document
from trainprobe.formats.text import read_text
from trainprobe.schema.errors import TrainprobeError, warn
from trainprobe.schema.paths import user_path

_MAX_BYTES = 16 << 20
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_NULLS = ("null", "none", "~")  # of YAML, whose scalars are read as text


class JsonObject(dict[str, Any]):
    """Its keys are in lower case, with underscores."""

    as_spelled: dict[str, Any]  # for keys that are the user's own names


def read_json_object(path: Path) -> JsonObject:
    """Reads a config.json as strictly as msprobe does, so that the file serves both tools."""
    try:
        document = json.loads(read_text(path, _MAX_BYTES), object_pairs_hook=partial(_folded, path))
    except json.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        raise TrainprobeError(
            f"{path}, line {error.lineno}: not JSON at {near!r} ({error.msg}). Use straight double "
            "quotes, / in paths, no comments, and no comma after the last item."
        ) from None
    except (RecursionError, ValueError):
        document = None
    if not isinstance(document, JsonObject):
        raise TrainprobeError(f'{path} must hold one object, such as {{"dump_path": "dump"}}.')
    return document


class Section:
    """Typed access to one object of settings. Null and blank values count as absent.

    `source` and `prefix` place a key in messages, and `form` is the remedy for a missing one.
    """

    def __init__(
        self, values: Mapping[str, Any], source: str, prefix: str = "", form: str = ""
    ) -> None:
        self.source, self._prefix, self._form, self._keys = source, prefix, form, list(values)
        self._values = {
            key: value.strip() if isinstance(value, str) else value
            for key, value in values.items()
            if value is not None and not (isinstance(value, str) and not value.strip())
        }

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def require(self, *keys: str) -> None:
        for key in keys:
            if key not in self:
                raise TrainprobeError(f"{self.place(key)} is missing. {self._form}")

    def place(self, key: str) -> str:
        return f"{self.source}: {self._prefix}{key}"

    def refuse(self, key: str, cause: str) -> NoReturn:
        raise TrainprobeError(f"{self.place(key)}: {cause}")

    def warn(self, key: str, text: str) -> None:
        warn(f"{self.place(key)}: {text}")

    def warn_of_unknown_keys(self, known: Collection[str], elsewhere: Mapping[str, str]) -> None:
        """`elsewhere` says where other keys belong."""
        for key in self._keys:
            if key in known:
                continue
            if key in elsewhere:
                hint = f"It belongs {elsewhere[key]}."
            else:
                hint = f"The nearest known key is {_nearest(key, known)!r}."
            self.warn(key, f"unknown key, which has no effect. {hint}")

    def only(self, keys: Collection[str]) -> "Section":
        values = {key: value for key, value in self._values.items() if key in keys}
        return Section(values, self.source, self._prefix)

    def section(self, key: str) -> "Section":
        return self._as_section(key, self._values.get(key, {}))

    def sections(self, key: str) -> list["Section"]:
        return [self._as_section(key, item) for item in self._items(key)]

    def text(self, key: str) -> str:
        return self._as_text(key, self._values.get(key, ""))

    def texts(self, key: str) -> tuple[str, ...]:
        given = (self._as_text(key, item) for item in self._items(key))
        parts = (part for text in given for part in _split(text))
        return tuple(part.strip() for part in parts if part.strip())

    def names(self, key: str) -> tuple[str, ...]:
        """A list, or the keys of an object."""
        value = self._values.get(key)
        if isinstance(value, JsonObject):
            return tuple(name.strip() for name in value.as_spelled)
        return self.texts(key)

    def path(self, key: str) -> Path | None:
        if "\0" in self.text(key):
            self.refuse(key, "a path cannot hold a NUL character. Remove it.")
        # Absolute, because the script may change its directory.
        return user_path(self.text(key)).absolute() if key in self else None

    def given_path(self, key: str) -> Path:
        """A path that must be there. A relative one stays so, for the messages of a command."""
        self.require(key)
        if not (text := self.text(key)).isprintable():
            self.refuse(key, f"{text!r} is no path. Write / or \\\\ between its parts.")
        return user_path(text)

    def choice(self, key: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        return self._chosen(key, self.text(key), choices) if key in self else choices[0]

    def choices(self, key: str, choices: tuple[str, ...]) -> set[str]:
        return {self._chosen(key, text, choices) for text in self.texts(key)}

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(key), list)

    def flag(self, key: str, default: bool) -> bool:
        value = self._values.get(key, default)
        if str(value).lower() not in _FLAGS:
            self.refuse(key, f"give true or false, not {value!r}.")
        return _FLAGS[str(value).lower()]

    def integer(self, key: str, default: int) -> int:
        value = self._values.get(key, default)
        if not (match := re.fullmatch(r"([-+]?\d{1,19})(\.0*)?", str(value))):
            self.refuse(key, f"give a whole number, not {value!r}.")
        return int(match[1])

    def at_least(self, key: str, least: int, default: int) -> int:
        if (count := self.integer(key, default)) < least:
            self.refuse(key, f"give a number from {least}, not {count}.")
        return count

    def between(self, key: str, least: int, most: int, default: int) -> int:
        if not least <= (count := self.integer(key, default)) <= most:
            self.refuse(key, f"give a whole number from {least:,} to {most:,}, not {count}.")
        return count

    def number(self, key: str, default: float) -> float:
        if (value := self._as_number(key, self._values.get(key, default))) < 0:
            self.refuse(key, f"give a number from 0, not {value}.")
        return value

    def rising_numbers(self, key: str) -> tuple[float, ...]:
        values = [self._as_number(key, item) for item in self._items(key)]
        if values != sorted(set(values)):
            self.refuse(key, f"give numbers that rise, not {values}.")
        return tuple(values)

    def limit(self, key: str) -> int:
        """How many times something may happen; -1 for no limit."""
        count = self.integer(key, 1)
        if count < 1 and count != -1:
            self.refuse(key, f"give a number from 1, or -1 for no limit, not {count}.")
        return count

    def numbers(self, key: str) -> Spans:
        items = [int(x) if isinstance(x, float) and x.is_integer() else x for x in self._items(key)]
        return parse_numbers(self.place(key), items or None)

    def _items(self, key: str) -> list[Any]:
        value = self._values.get(key, [])
        return list(value) if isinstance(value, list | tuple | range) else [value]

    def _as_section(self, key: str, value: Any) -> "Section":
        if not isinstance(value, Mapping):
            self.refuse(key, f"give an object in braces, not {value!r}.")
        return Section(value, self.source, f"{self._prefix}{key}.")

    def _as_number(self, key: str, value: Any) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value, bool) and math.isfinite(float(value)):
                return value if isinstance(value, int) else float(value)
        self.refuse(key, f"give a number, not {value!r}.")

    def _as_text(self, key: str, value: Any) -> str:
        if isinstance(value, bool) or not isinstance(value, str | int | Path):
            self.refuse(key, f"give text in quotes, not {value!r}.")
        return str(value)

    def _chosen(self, key: str, text: str, choices: tuple[str, ...]) -> str:
        for choice in choices:
            if _plain(choice) == _plain(text):
                return choice
        self.refuse(
            key,
            f"{text!r} is not one of {', '.join(choices)}. "
            f"The nearest is {_nearest(text, choices)!r}.",
        )


def read_section(path: Path, known: Collection[str], form: str) -> Section:
    """Reads a command's input file, which may be JSON or YAML, as `section_of` does."""
    try:
        # Strict JSON first: the lenient reader would change full-width letters in a path.
        given = json.loads(read_text(path, _MAX_BYTES))
    except (ValueError, RecursionError):
        given = read_document(path, _MAX_BYTES, form)
    return section_of(given, known, str(path), form)


def section_of(given: Any, known: Collection[str], source: str, form: str) -> Section:
    """Takes keys in any letter case, and warns of those not `known`, unless none are."""
    if not isinstance(given, Mapping):
        raise TrainprobeError(f"{source} holds no keys and values. {form}")
    values = _folded(source, ((str(key), value) for key, value in given.items()))
    for key, value in values.items():
        if value in ([], {}) or (isinstance(value, str) and value.strip().lower() in _NULLS):
            values[key] = None
    section = Section(values, source, form=form)
    if known:
        section.warn_of_unknown_keys(known, {})
    return section


def _folded(source: object, pairs: Iterable[tuple[str, Any]]) -> JsonObject:
    found, pairs = JsonObject(), list(pairs)
    found.as_spelled = dict(pairs)
    for key, value in pairs:
        if _plain(key) in found and found[_plain(key)] != value:
            raise TrainprobeError(f"{source}: {key!r} is given twice. Keep one.")
        found[_plain(key)] = value
    return found


def _plain(word: str) -> str:
    return re.sub(r"[-\s]", "_", word.strip().lower())


def _split(text: str) -> list[str]:
    return [text] if text.startswith("name-regex(") else re.split("[,\uff0c]", text)


def _nearest(word: str, known: Collection[str]) -> str:
    return max(known, key=lambda k: difflib.SequenceMatcher(None, _plain(word), _plain(k)).ratio())
