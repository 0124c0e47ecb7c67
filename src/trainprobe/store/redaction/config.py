"""Hides the credentials and the text in a configuration."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from trainprobe.schema.config import (
    CREDENTIAL,
    KEPT_FILE,
    OWN_FOLDER,
    REDACTED,
    Configuration,
    Settings,
    is_shell_script,
)
from trainprobe.schema.hidden import is_hidden
from trainprobe.store.redaction.credentials import (
    is_credential,
    paired_name,
    redact_text,
    stand_in,
)
from trainprobe.store.redaction.digests import hide
from trainprobe.store.redaction.scalars import redact_key, redact_path
from trainprobe.store.redaction.shell import named_values
from trainprobe.store.redaction.source import redact_frame, redact_message, redact_source
from trainprobe.store.redaction.words import is_option, names_text

_SHORTEST_SECRET = 6  # a shorter text turns up in harmless places
_MOST_REPLACED = 100  # each takes a pass over a script
_ITEM = re.compile(r"[^\s,()\[\]'\"]+")
_LIST = re.compile(r"[\[(].*[\])]|[\w.-]+(, ?[\w.-]+)+", re.DOTALL)
_NAMES_A_LIST = re.compile(
    r"(?i)(modules|layers|names|keys|columns|metrics|tasks|types|splits|target|report.to)$"
)
_PLAIN_WORD = re.compile(r"[^\W\d_]+[.:;?!]?")
_SENTENCE_WORDS = 3
_OTHER_SCRIPT = re.compile(r"[^\W\x00-\u024f]{4}")  # such as Chinese, which has no spaces
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|\?")
_PYTHON = re.compile(r"(?i)\.py( \(\d+\))?$")


def redact_config(config: Configuration) -> Configuration:
    replaced: Settings = {}
    changes: dict[str, object] = {"gaps": list(map(redact_message, config.gaps))}
    if sources := config.hyperparameters:
        changes["hyperparameters"] = {k: _settings(own, replaced) for k, own in sources.items()}
    if config.scripts:
        changes["scripts"] = {k: _script(k, text, replaced) for k, text in config.scripts.items()}
    if config.optimizers:
        changes["optimizers"] = dict(_of_optimizer(*item) for item in config.optimizers.items())
    for part in "environment", "packages":
        if table := getattr(config, part):
            changes[part] = _each(table, redact_text)
    if config.random_calls:
        changes["random_calls"] = {
            name: [replace(each, stack=tuple(map(redact_frame, each.stack))) for each in draws]
            for name, draws in config.random_calls.items()
        }
    if config.batches:
        changes["batches"] = [replace(each, name=redact_path(each.name)) for each in config.batches]
    return replace(config, **changes)


def _script(name: str, text: str, replaced: Settings) -> str:
    if _PYTHON.search(name):
        return redact_source(text)
    if is_shell_script(name):  # a secret may reach any flag, or any command, through a variable
        replaced = dict(replaced)
        for label, value in named_values(text):
            _settings({label: value}, replaced)
    return redact_text(_replace_all(text, replaced))


def _settings(settings: Settings, replaced: Settings) -> Settings:
    """Adds to `replaced` the values that were hidden as a whole, with their stand-ins."""
    found = {}
    for name, value in settings.items():
        new = _value(name, value, paired_name(name, settings))
        if new != value and (new in (REDACTED, CREDENTIAL) or is_hidden(new)):
            replaced[value] = new if is_hidden(new) else CREDENTIAL
        found[hide(name) if _is_sentence(name) else redact_text(name)] = new
    return found


def _value(name: str, value: str, label: str) -> str:
    if value in (OWN_FOLDER, KEPT_FILE, REDACTED, CREDENTIAL) or is_hidden(value):
        return value
    new = stand_in(label, value) or redact_text(value)
    if new == REDACTED:
        return REDACTED if is_credential(name) else CREDENTIAL
    is_text = names_text(name) and not is_option(new) and not re.fullmatch(r"\S*/\S*|\$\w+", new)
    if (is_text or _is_sentence(new)) and not _NAMES_A_LIST.search(name):
        # `[a, b, c]` equals `a b c`, as it does where both can be read.
        words = " ".join(_ITEM.findall(new)) if _LIST.fullmatch(new) else new
        return new if is_hidden(new) or new == CREDENTIAL or _are_numbers(words) else hide(words)
    return new


def _is_sentence(text: str) -> bool:
    if text.startswith(("/", "./", "~/")):
        return False
    words = sum(bool(_PLAIN_WORD.fullmatch(item)) for item in _ITEM.findall(text))
    return words >= _SENTENCE_WORDS or bool(_OTHER_SCRIPT.search(text) and "/" not in text)


def _are_numbers(text: str) -> bool:
    return all(map(_NUMBER.fullmatch, text.split()))


def _of_optimizer(name: str, value: str) -> tuple[str, str]:
    """A group may hold anything, as a call's arguments may."""
    group, colon, key = name.partition(": ")
    if not colon:
        return name, value
    new = _value(key, value, key)
    if new == value and value not in (REDACTED, CREDENTIAL) and not is_hidden(value):
        is_plain = is_option(value) and not names_text(key)
        are_switches = all(word in ("True", "False", "None") for word in value.split())
        new = value if is_plain or are_switches or _are_numbers(value) else hide(value)
    return f"{group}: {redact_key(key)}", new


def _each(table: Settings, change: Callable[[str], str]) -> Settings:
    return {name: change(value) for name, value in table.items()}


def _replace_all(text: str, replaced: Settings) -> str:
    for old in sorted(replaced, key=len, reverse=True)[:_MOST_REPLACED]:
        if len(old) >= _SHORTEST_SECRET and not old.startswith("$"):
            text = text.replace(old, replaced[old])
    return text
