"""Hides the text in Python source, where it stands in string literals, and in error messages."""

import re
from functools import lru_cache

from trainprobe.schema.config import CREDENTIAL, REDACTED
from trainprobe.schema.hidden import HIDDEN, is_hidden, without_digests
from trainprobe.store.redaction.credentials import (
    MAY_BE_SECRET,
    SHAPES,
    is_credential,
    is_secret,
    redact_text,
    stand_in,
)
from trainprobe.store.redaction.digests import hide
from trainprobe.store.redaction.words import (
    RANDOM_RUN,
    has_only_words,
    is_equation,
    is_option,
    names_text,
)

# Not `tokenize`: one line of a statement, or one that was cut, is not valid Python.
_TOKEN = re.compile(
    r"(?P<comment>#[^\n]*)"
    r"|(?P<long>\"{3}|'{3})(?P<lines>(?:\\.|[^\\])*?)(?:(?P=long)|\\?\Z)"
    r"|(?P<quote>[\"'])(?P<body>(?:\\.|[^\\\n])*?)(?:(?P=quote)|\\?$)",
    re.DOTALL | re.MULTILINE,
)
_ENDS_A_LITERAL = re.compile(r"^[^\"'#]*(?:\w{3}|[.?!])(?:\"{3}|'{3})(?=[),.\]])")
_CONTEXT = 200  # characters before a literal in which its name is looked for
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,100})"
_ASSIGNED = re.compile(_NAME + r"""["']?\]?\s*(?::[\w |\[\]]{1,30}=|[=!]?=|:)\s*[bfru]{0,2}\Z""")
# Places in which only a name that is surely a credential's counts.
_NEAR = [
    re.compile(pattern)
    for pattern in (
        _NAME + r"""["'](?:,|\)\s*or)\s*[bfru]{0,2}\Z""",  # environ.get("API_KEY", "...")
        r"""["']--(?P<name>[\w.-]{1,100})["'][^()]*default\s*=\s*\Z""",
        _NAME + r"""["'],\s*["']?(?i:value)["']?\s*[=:]\s*\Z""",
        _NAME + r"""["']?\s*[=:]\s*[\w.]*[(\[][^()\[\]]*\Z""",  # auth=("me", "...")
        _NAME + r"\([^()]*(?<![=\w])[bfru]{0,2}\Z",  # HTTPBasicAuth("me", "...")
    )
]
_NUMBER_AS_PASSWORD = re.compile(r"(?i)((?:password|passwd|passcode|pwd)[\"']?\s*[=:]\s*)\d+")
_FORMATTING = re.compile(r"\{[\w.\[\]():!%<>+ -]{0,80}\}|%[-\d.]{0,5}[a-zA-Z]|\\[a-zA-Z]")
_ONE_TERM = re.compile(r"[\w.:/+*?=,()\[\]<>^$|~\\-]{0,160}", re.ASCII)
_QUOTED = re.compile(r"""(?<!\w)b?(["'])((?:\\.|(?!\1)[^\\])*)(?:\1|\Z)""", re.DOTALL)
_FRAME = re.compile(r"(File .*?, line \d+, in .*?, \n)(.*)", re.DOTALL)
# A script's text only has to show that a line differs, and 4,096 values single out no password.
_SCRIPT_DIGITS = 3


@lru_cache(8)  # every rank has the same script
def redact_source(source: str) -> str:
    """A whole script keeps its line numbers, and two can still be compared."""

    def replaced(match: re.Match[str]) -> str:
        if match["comment"]:
            return redact_message(match["comment"])
        quote = match["long"] or match["quote"]
        body = match["lines"] if match["long"] else match["body"]
        new = _literal(body, source[max(match.start() - _CONTEXT, 0) : match.start()])
        if new is None:
            return match[0]
        return (
            new if new in (REDACTED, CREDENTIAL) else f"{quote}{new}{quote}"
        ) + "\n" * body.count("\n")

    return _NUMBER_AS_PASSWORD.sub(rf"\1{REDACTED}", _TOKEN.sub(replaced, source))


@lru_cache(8192)
def redact_line(line: str) -> str:
    line = _ENDS_A_LITERAL.sub(HIDDEN, line)
    return SHAPES.sub(REDACTED, without_digests(redact_source(line)))


@lru_cache(8192)
def redact_frame(frame: str) -> str:
    """One frame of a stack, as msprobe writes it."""
    match = _FRAME.fullmatch(frame)
    return match[1] + redact_line(match[2]) if match else redact_message(frame)


def redact_message(message: str) -> str:
    """An exception quotes the value that it refuses."""

    def replaced(match: re.Match[str]) -> str:
        return match[0] if _is_readable(match[2]) else f"{match[1]}{HIDDEN}{match[1]}"

    return without_digests(redact_text(_QUOTED.sub(replaced, message)))


def _literal(body: str, before: str) -> str | None:
    """What replaces a literal, or None if it may stay."""
    if is_hidden(body) or not body:
        return None
    assigned = before.rstrip("bfru \t\n").endswith(("=", ":")) and _ASSIGNED.search(before)
    name = assigned["name"] if assigned else ""
    is_lookup = is_secret(body) and has_only_words(body)  # os.environ["API_KEY"]
    if is_credential(name):
        return REDACTED
    if SHAPES.fullmatch(body) or (not is_lookup and _is_near(before)):
        return CREDENTIAL
    if (new := stand_in(name, body)) == CREDENTIAL:
        return new
    is_data = names_text(name) or (new and not is_option(body))
    is_equation_of_call = before.rstrip().endswith("einsum(")
    if not is_data and (_is_readable(body) or is_equation_of_call):
        return None
    return hide(body, digits=_SCRIPT_DIGITS)


def _is_near(before: str) -> bool:
    if not (MAY_BE_SECRET.search(before) or "login" in before):
        return False
    names = (match["name"] for near in _NEAR if (match := near.search(before)))
    return any(is_credential(name) or name.endswith("login") for name in names)


def _is_readable(literal: str) -> bool:
    """An option, a flag, a pattern, a path or a format, as opposed to a sentence or a key."""
    plain = _FORMATTING.sub("_", literal).strip(" _")
    if is_equation(literal) or not re.search(r"[^\W\d_]|\d{7}", plain):
        return True
    if not _ONE_TERM.fullmatch(plain) or redact_text(plain) != plain:
        return False
    return not RANDOM_RUN.search(plain) if "/" in plain or "_" in plain else has_only_words(plain)
