"""Takes secrets out of settings and scripts, because runs get shared."""

import re

from trainprobe.schema.setting_names import words_of
from trainprobe.schema.setup import REDACTED

_SECRET = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secrets?|credentials?|authorization|cookies?|webhook)(_|$)"
    r"|(password|passwd|secret|token|(api|access|secret|private)_?keys?(_id)?)$"
    r"|(^|_)(key|pass|pwd|auth|dsn|sas|signature|ak|sk|pat|wandb_api)$"
)
# A language model's tokens, and the keys of a data set or of attention.
_HARMLESS = re.compile(
    r"(^|_)(bos|eos|eod|eot|pad|unk|sep|cls|mask|image|video|audio|start|end|stop|special|next|per"
    r"|max|min|num|first|last|new)_token$"
    r"|(^|_)(json|input|output|text|label|prompt|response|sort|reward|data|image|metric|model"
    r"|query)_key$|(^|_)(forward|backward|single|first|second)_pass$"
)
_MAY_BE_SECRET = re.compile(
    r"(?i)pass|pwd|secret|token|key|cred|auth|cookie|hook|dsn|sas|sig|api|(ak|sk|pat)(?![a-z])"
)
# A short number is a size or a weight, as in `d_key: 64`, unless its name says password.
_SHORT_NUMBER = re.compile(r"-?(\d{1,6}|\d{0,6}\.\d{1,9})(e-?\d{1,3})?,?")
_PASSWORD = re.compile(r"(?i)pass|pwd|secret")
_SHAPES = re.compile(
    r"(?<=://)(?:[^\s/\"']{1,500}|[^\s/:\"']{1,100}:(?!\d{1,5}/)[^\s@\"']{1,500})(?=@)"
    r"|(?:(?<=[?&]sig=)|(?<=[Bb]earer )|(?<=ion: Basic )|(?<=ion: token )|(?<=hooks\.slack\.com/))"
    r"[^\s&\"']{6,}"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_)[\w-]{16,}"
    r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)
_VALUE = r"""(?P<value>\"{3}(?s:.*?)\"{3}|"[^"\n]*"|'[^'\n]*'|(?:\\ |[^\s"'&;])+)"""
_NAME = r"(?<![\w.-])(?P<name>[\w.-]{1,100})"
# Each ends where the value would begin, so that a harmless value is searched in its turn.
_NAMINGS = [
    re.compile(f"{naming}(?={_VALUE})")
    for naming in (
        _NAME + r"""(?:["']?\]?[ \t]*(?::[ \t]*str[ \t]*=|:-|[=:](?!=))|["'],)[ \t]*"""
        r"""(?:\(\s*)?(?:default=)?(?:[bfr](?=["']))?""",
        r"(?<![\w-])(?P<name>--?[\w.-]{1,100})(?:[ \t]|\\\n)+(?!-)",
        r"\b(?:set|setenv)[ \t]+(?P<name>[\w.-]{1,100})[ \t]+",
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


def is_secret(name: str) -> bool:
    """A nested name such as `hub.credentials.user` is secret if any of its parts is."""
    if not _MAY_BE_SECRET.search(name):
        return False
    *outer, last = name.split(".")
    # `attention.key.bias` and `token.dim` are groups of settings.
    parts = [part for part in map(words_of, outer) if part not in ("key", "token")]
    parts.append(words_of("_".join([*outer[-1:], last])))
    return any(_SECRET.search(part) and not _HARMLESS.search(part) for part in parts)


def redact_setting(name: str, value: str) -> str:
    is_switch = value.lower() in ("true", "false", "null", "none", "")
    return REDACTED if _hides(name, value) and not is_switch else redact_text(value)


def _hides(name: str, value: str) -> bool:
    return is_secret(name) and not (_SHORT_NUMBER.fullmatch(value) and not _PASSWORD.search(name))


def redact_text(text: str) -> str:
    """Values of secret-looking names, credentials in URLs, and tokens of well-known shapes."""
    text = _SHAPES.sub(REDACTED, text)
    spans = [match.span("value") for login in _LOGINS for match in login.finditer(text)]
    if _MAY_BE_SECRET.search(text):
        for naming in _NAMINGS:
            found = naming.finditer(text)
            spans += [m.span("value") for m in found if _hides(m["name"], m["value"])]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join(pieces) + text[done:]
