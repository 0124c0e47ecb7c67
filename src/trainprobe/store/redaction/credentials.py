"""Finds credentials by their names and shapes, in settings and in any text."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from trainprobe.schema.config import CREDENTIAL, REDACTED
from trainprobe.schema.hidden import HIDDEN, HIDDEN_START
from trainprobe.schema.setting_names import words_of
from trainprobe.store.redaction.digests import hide
from trainprobe.store.redaction.words import RANDOM_RUN, is_option

_SERVICES = (
    "api|access|secret|private|auth|oauth|bearer|refresh|license|ssh|encryption|signing|db|smtp"
    "|proxy|redis|mysql|hf|hub|huggingface|wandb|comet|neptune|swanlab|mlflow|openai|anthropic|gh"
    "|github|gitlab|slack|aws|azure|oss|kaggle"
)
_SECRETS = "pass(word|wd|phrase|code)s?|secrets?|credentials?|authorization|cookies?|webhook"
_CREDENTIAL = re.compile(
    rf"(^|_)({_SECRETS}|pwd?|auth|dsn|sas|wandb_api|obs_[as]k)(_url)?(_?\d+)?$"
    r"|(password|passwd|secret|(api|access|secret|private)_?keys?(_id)?)(_?\d+)?$"
    rf"|(^|_)({_SERVICES})_?(key|token|pass|ak|sk|pat)$"
    r"|(amz|goog)_(signature|security_token)$"
)
# `monitor_key` and `response_token` are settings, and `service_key` may be a credential.
_PERHAPS_CREDENTIAL = re.compile(rf"token$|(^|_)(key|pass|signature|ak|sk|pat)$|(^|_)({_SECRETS})_")
# A language model's tokens, and the keys of a data set or of attention.
_HARMLESS = re.compile(
    r"(^|_)(bos|eos|eod|eot|pad|unk|sep|cls|mask|image|video|audio|start|end|stop|special|next|per"
    r"|max|min|num|first|last|new|response|instruction|placeholder)_token$"
    r"|(^|_)(json|input|output|text|label|prompt|response|sort|reward|data|image|metric|model"
    r"|query|monitor|target|loss)_key$|(^|_)(forward|backward|single|first|second)_pass$"
)
MAY_BE_SECRET = re.compile(
    r"(?i)pass|pw|secret|token|key|cred|auth|cookie|hook|dsn|sas|sig|api|(ak|sk|pat)(?![a-z])"
)
# A short number is a size or a weight, as in `d_key: 64`, unless its name says password.
_SHORT_NUMBER = re.compile(r"-?(\d{1,6}|\d{0,6}\.\d{1,9})(e-?\d{1,3})?,?")
_PASSWORD = re.compile(r"(?i)(pass(word|wd|phrase|code)?|pwd|secret)\d*$")
_KEY_START = re.compile(r"hf_|sk-|gh[pousr]_")
_TOKEN_LIKE = re.compile(r"[\w.+/=-]{8,}", re.ASCII)
SHAPES = re.compile(
    r"(?<=://)(?:[^\s/\"']{1,500}|[^\s/:\"']{1,100}:(?!\d{1,5}/)[^\s@\"']{1,500})(?=@)"
    r"|(?<![\w.:/@-])[\w.-]{1,100}:[^\s:@/\"']{1,200}(?=@(?!sha256)[A-Za-z0-9][\w-]*[.:]\w)"
    r"|(?:(?<=[?&]sig=)|(?<=[Bb]earer )|(?<=ion: Basic )|(?<=ion: token )|(?<=hooks\.slack\.com/))"
    r"[^\s&\"']{6,}"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_)[\w-]{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)
_VALUE = (
    r"""(?P<value>\"{3}(?s:.*?)\"{3}|"[^"\n]*"|'[^'\n]*'|\([^()\n]{0,500}\)|\[[^][\n]{0,500}\]"""
    r"""|(?:\\ |[^\s"'&;])+)"""
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,100})"
_IS = r"""["']?[ \t]*[=:][ \t]*"""
# Each ends where the value would begin, so that a harmless value is searched in its turn.
_NAMINGS = [
    re.compile(f"{naming}(?={_VALUE})")
    for naming in (
        _NAME + r"""(?:["']?\]?[ \t]*(?::[ \t]*str[ \t]*=|:-|[=:](?!=))|["'],)[ \t]*"""
        r"""(?:default=)?(?:[bfr](?=["']))?""",
        r"(?<![\w-])(?P<name>--?[\w.-]{1,100})(?:[ \t]|\\\n)+(?!-)",
        r"\b(?:set|setenv)[ \t]+(?P<name>[\w.-]{1,100})[ \t]+",
        rf"""\b(?i:name|key){_IS}["']?(?P<name>[\w.-]{{1,100}})["',\s]{{1,100}}(?i:value){_IS}""",
    )
]
# Commands that take a secret without naming it.
_LOGINS = [
    re.compile(pattern)
    for pattern in (
        r"""\blogin\((?=["'])""" + _VALUE,
        r"(?<![\w-])login[ \t]+(?P<value>(?:\\\n|[^\n;&|])+)",
        r"\becho[ \t]+(?P<value>[^\n|]{1,500})\|[^\n|]{0,200}\blogin\b",
        r"\b(?:sshpass|mysql)\b[^\n]{0,200}?[ \t]-p[ \t]*" + _VALUE,
        r"""\bcurl\b[^\n]{0,500}?[ \t](?:-u|--user)[ \t=]*""" + _VALUE,
    )
]
_BEFORE_BRACKET = re.compile(rf"({REDACTED}|{CREDENTIAL}|\$[A-Z_]+|\$\{{\w+\}})[)}}]+")
_STAND_INS = (REDACTED, CREDENTIAL, HIDDEN, HIDDEN_START)


def is_credential(name: str) -> bool:
    """A nested name such as `hub.credentials.user` is one if any of its parts is."""
    return _matches(_CREDENTIAL, name)


def is_secret(name: str) -> bool:
    """Whether it names a credential, or may."""
    return is_credential(name) or _matches(_PERHAPS_CREDENTIAL, name)


@lru_cache(4096)
def _matches(pattern: re.Pattern[str], name: str) -> bool:
    if not MAY_BE_SECRET.search(name):
        return False
    *outer, last = name.split(".")
    # `attention.key.bias` and `token.dim` are groups of settings.
    parts = [part for part in map(words_of, outer) if part not in ("key", "token")]
    parts.append(words_of("_".join([*outer[-1:], last])))
    return any(pattern.search(part) and not _HARMLESS.search(part) for part in parts)


def paired_name(name: str, siblings: Mapping[str, object]) -> str:
    """For the `value` of `{name: API_KEY, value: ...}`, that name. For any other, its own."""
    if name[-5:].lower() == "value":
        for key in "name", "key", "Name", "Key":
            label = siblings.get(name[:-5] + key)
            if isinstance(label, str) and is_secret(label):
                return label
    return name


def stand_in(name: str, value: str) -> str | None:
    """What replaces a value because of its name, or None if it may stay.

    A credential is dropped, since two runs of one training may well use different ones. What only
    may be one is kept as a digest, since it may as well be a setting that matters.
    """
    is_switch = value.lower() in ("true", "false", "null", "none", "")
    is_size = _SHORT_NUMBER.fullmatch(value) and not _PASSWORD.search(name)
    if not is_secret(name) or is_switch or is_size or value == CREDENTIAL:
        return None
    if is_credential(name):
        return REDACTED
    if value.startswith(_STAND_INS):
        return None
    is_token = name.lower().endswith("token") and _TOKEN_LIKE.fullmatch(value)
    is_generated = "/" not in value and (RANDOM_RUN.search(value) or _KEY_START.match(value))
    if is_generated or SHAPES.fullmatch(value) or (is_token and not is_option(value)):
        return CREDENTIAL
    is_listed = re.search(r"\.\d+\.", name)  # a list of records may have thousands of keys
    return hide(value, is_password=not is_listed)


def redact_text(text: str) -> str:
    """Values of secret-looking names, credentials in URLs, and keys of known or random shapes."""
    spans = [(*_value_span(match), new) for match, new in _named_values(text)]
    spans += [(*m.span("value"), REDACTED) for login in _LOGINS for m in login.finditer(text)]
    spans += [(*match.span(), REDACTED) for match in SHAPES.finditer(text)]
    # It may as well be a commit or a checksum.
    spans += [(*match.span(), hide(match[0])) for match in RANDOM_RUN.finditer(text)]
    pieces, done = [], 0
    for start, end, new in sorted(spans, key=lambda span: span[0]):
        if start >= done:
            pieces += [text[done:start], new]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def redacted_names(text: str) -> Iterator[str]:
    """Yields the names whose value in `text` is `<redacted>`."""
    return (match["name"] for match in _namings(text) if match["value"].startswith(REDACTED))


def _value_span(match: re.Match[str]) -> tuple[int, int]:
    """Leaves the bracket that ends a shell's array or default, where it is no part of a secret."""
    start, end = match.span("value")
    inner = _BEFORE_BRACKET.fullmatch(match["value"])
    return start, start + inner.end(1) if inner else end


def _namings(text: str) -> Iterator[re.Match[str]]:
    for naming in _NAMINGS if MAY_BE_SECRET.search(text) else ():
        yield from naming.finditer(text)


def _named_values(text: str) -> Iterator[tuple[re.Match[str], str]]:
    hidden = range(0)
    for match in _namings(text):
        start, end = match.span("value")
        if is_secret(match["name"]) and not (start in hidden and end - 1 in hidden):
            if new := stand_in(match["name"], match["value"].strip("\"'")):
                hidden = range(start, end)
                yield match, new
